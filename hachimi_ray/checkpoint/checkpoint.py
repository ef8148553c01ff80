"""What every opened checkpoint has, whatever its family."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from hachimi_ray.checkpoint.fetch.hub import Snapshot

_QUANTIZED_BYTES = {"int8": 1.0, "fp8": 1.0, "int4": 0.6}  # per parameter


class ModelSize(NamedTuple):
    """Estimates that decide how many actors fit on a node and how many windows go in a shard."""

    parameters: int
    window_flops: int  # of a window of full length
    token_bytes: int = 0  # the working memory per token of a language model, whose batches are sized in tokens
    unquantized: int = 0  # the parameters that --quantize leaves in 16 bits

    def quantized_bytes(self, method: str) -> int:
        return round((self.parameters - self.unquantized) * _QUANTIZED_BYTES[method]) + 2 * self.unquantized


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model whose files are on this node and have been checked."""

    source: Path  # the local folder or file
    identity_parts: dict[str, Any]  # everything that changes the function from ids to embeddings, as JSON
    tokenizer_fingerprint: str  # a hash of everything that changes the function from text to ids
    # What an earlier release recorded for the same files. Where it differs, that release gave some texts wrong ids.
    former_tokenizer_fingerprint: str | None = None
    size: ModelSize
    random_weights: bool = False
    quantized: Path | None = None  # the folder, if it was written by `hachimi quantize`
    snapshots: tuple[Snapshot, ...] = ()  # what was fetched from the hub
    # The trigger words of textual inversions, each with its first id in every encoder.
    triggers: dict[str, tuple[int, ...]] = field(default_factory=dict)
    lora_scales: dict[str, float] = field(default_factory=dict)  # of every --lora, by the name that prompts use for it
    # Why its embeddings would not be what the user means, each with the fix. `open_checkpoint` raises the first.
    objections: tuple[str, ...] = ()
    family: str | None = None  # its name, filled in by `open_checkpoint`

    def has_tokenizer(self, fingerprint: str) -> bool:
        """Whether a store that records this fingerprint was made with this checkpoint's tokenizer files."""
        return fingerprint in (self.tokenizer_fingerprint, self.former_tokenizer_fingerprint)

    def adapted(self, loras: Sequence[tuple[Path, float]], layer: int | None) -> "Checkpoint":
        """The checkpoint as it was opened, with more LoRAs and another layer, for a family that is `adaptable`."""
        raise NotImplementedError
