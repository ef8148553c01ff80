"""An opened checkpoint: a family and its stored encoders, and all that follows from them without loading a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from hachimi_ray.checkpoint.adapters.inversion import unloaded_bundles
from hachimi_ray.checkpoint.adapters.lora import Lora, in_merge_order, open_local_lora, place_lora
from hachimi_ray.checkpoint.adapters.lora_file import LoraFile
from hachimi_ray.checkpoint.configs import Config, LanguageConfig, is_t5
from hachimi_ray.checkpoint.fetch.hub import Snapshot
from hachimi_ray.checkpoint.fingerprints import Identity, identity_of, weights_hash
from hachimi_ray.checkpoint.formats.files import read_json
from hachimi_ray.checkpoint.formats.folder_layout import QUANTIZED_INDEX, QUANTIZED_REMEDY
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.errors import CheckpointError
from hachimi_ray.families.family import KINDS, POOLED, TEXT, TOKEN_IDS, Family, Layout
from hachimi_ray.text.clip_tokenizer import ROWS, WINDOW_TOKENS
from hachimi_ray.text.clip_windows import clip_windower
from hachimi_ray.text.dialects.dialect import Loras
from hachimi_ray.text.language import LanguageTokenizer
from hachimi_ray.text.language_windows import LanguageWindower, window_shape
from hachimi_ray.text.windows import Windower

_QUANTIZED_BYTES = {"int8": 1.0, "fp8": 1.0, "int4": 0.6}  # per parameter


class ModelSize(NamedTuple):
    """Estimates that decide how many actors fit on a node and how many windows go in a shard."""

    parameters: int
    window_flops: int  # of a window of full length
    token_bytes: int = 0  # the working memory per token of a language model, whose batches are sized in tokens
    unquantized: int = 0  # the parameters that --quantize leaves in 16 bits

    def quantized_bytes(self, method: str) -> int:
        return round((self.parameters - self.unquantized) * _QUANTIZED_BYTES[method]) + 2 * self.unquantized


def model_size(configs: Sequence[Config], max_length: int = 0) -> ModelSize:
    parameters = flops = token_bytes = unquantized = 0
    for config in configs:
        linear, table = config.layers * config.block_parameters, config.vocab * config.width
        rows = ROWS
        if isinstance(config, LanguageConfig):
            rows, unquantized = max_length, parameters + table
            # In fp32: the feed-forward layer's three intermediate values, copies of the hidden state, and the scores.
            token_bytes = 4 * (3 * config.mlp_width + 6 * config.width + 2 * config.heads * rows)
        parameters, flops = parameters + linear + table, flops + 2 * rows * linear
    return ModelSize(parameters, flops, token_bytes, unquantized)


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A model whose files are on this node and have been checked."""

    family: Family = field(repr=False)
    source: Path  # the local folder or file
    encoders: tuple[StoredEncoder, ...]  # one for each of the family's slots, except an optional one that is absent
    identity: Identity
    max_length: int = 0  # 0 in a family that has no language model
    id_tokenizer: LanguageTokenizer | None = field(default=None, repr=False)  # see `Family.id_tokenizer`
    id_tokenizer_folder: Path | None = None
    random_weights: bool = False
    quantized: Path | None = None  # the folder, if it was written by `hachimi quantize`
    snapshots: tuple[Snapshot, ...] = ()  # what was fetched from the hub
    lora_scales: dict[str, float] = field(default_factory=dict)  # of every --lora, by the name that prompts use for it
    given_loras: tuple[tuple[LoraFile, float], ...] = field(default=(), repr=False)  # even if unused at this layer
    added_loras: tuple[Lora, ...] = field(default=(), repr=False)  # by `adapted`

    @property
    def identity_parts(self) -> dict[str, Any]:
        return self.identity.parts

    @property
    def tokenizer_fingerprint(self) -> str:
        return self.identity.tokenizers

    def has_tokenizer(self, fingerprint: str) -> bool:
        """Whether a store that records this fingerprint was made with this checkpoint's tokenizer files."""
        return fingerprint in (self.identity.tokenizers, self.identity.former_tokenizers)

    @cached_property
    def quantization(self) -> dict[str, Any]:
        """How a quantized folder was made. Its format version was checked when it was opened."""
        assert self.quantized is not None
        found = read_json(path := self.quantized / QUANTIZED_INDEX).get("quantization")
        kinds = {"method": str, "calibration": str, "fidelity": dict, "held_out_prompts": list, "checksums": dict}
        if not isinstance(found, dict) or not all(isinstance(found.get(key), kind) for key, kind in kinds.items()):
            raise CheckpointError(f"{path} does not say how the folder was quantized. {QUANTIZED_REMEDY}")
        if found["method"] not in _QUANTIZED_BYTES:
            raise CheckpointError(f"{path} names an unknown method, {found['method']!r}. Upgrade hachimi-ray.")
        return found

    @property
    def towers(self) -> tuple[StoredEncoder, ...]:
        """The CLIP encoders."""
        return tuple(encoder for encoder in self.encoders if encoder.slot.is_clip)

    @property
    def language(self) -> StoredEncoder | None:
        return None if self.encoders[-1].slot.is_clip else self.encoders[-1]

    @property
    def quantizable(self) -> tuple[StoredEncoder, ...]:
        """The encoders that --quantize applies to. CLIP encoders are too small to matter beside a language model."""
        return self.encoders[len(self.towers) :] if self.family.language else self.encoders

    @property
    def tokenizers(self) -> tuple[Any, ...]:
        return tuple(encoder.tokenizer for encoder in self.encoders)

    @property
    def triggers(self) -> dict[str, tuple[int, ...]]:
        """The trigger words of textual inversions, each with its first id in every CLIP encoder."""
        ids = [{token.text: token.ids[0] for token in tower.tokenizer.added} for tower in self.towers]
        tokens = (token for inversion in self.encoders[0].inversions for token in inversion.tokens)
        return {token: tuple(each[token] for each in ids) for token in tokens}

    @property
    def size(self) -> ModelSize:
        configs = [each.extended_config for each in self.towers]
        if self.language:
            configs.append(replace(self.language.config, layers=self.language.blocks))
        return model_size(configs, self.max_length)

    @cached_property
    def layout(self) -> Layout:
        family, towers, language = self.family, self.towers, self.language
        widths = tuple(encoder.config.width for encoder in self.encoders)
        clip_width = sum(tower.config.width for tower in towers if tower.slot.layer)
        pooled = [
            tower.shapes.get("projection.weight", [tower.config.width])[0] for tower in towers if tower.slot.pooled
        ]
        others = {POOLED: (sum(pooled),)} if pooled else {}
        if not family.language:
            return Layout((len(towers), ROWS), WINDOW_TOKENS, widths, {TEXT: (ROWS, clip_width), **others})
        template, width = family.language.template, widths[-1] if language else KINDS[family.language.kind].width
        if width < clip_width:
            title = family.language.title
            raise CheckpointError(f"This {title} is {width} wide, which is too narrow for {family.title}. Use its own.")
        width *= len(family.language.layers) or 1
        others |= {TOKEN_IDS: (self.max_length,)} if self.id_tokenizer else {}
        return Layout(
            ids=window_shape(len(towers), template, self.max_length, self.id_tokenizer is not None),
            tokens=self.max_length - language.tokenizer.overhead(template) if language else WINDOW_TOKENS,
            widths=widths,
            outputs={TEXT: (ROWS * bool(clip_width) + self.max_length, width), **others},
            max_length=self.max_length,
            trimmed=template.padding == "ignored",
            dtype=family.dtype,
            kept_padding=template.kept_padding,
        )

    def windower(
        self, dialect: str | None = None, max_windows: int | None = None, loras: Loras | None = None
    ) -> Windower:
        """None stands for the plain dialect, the dialect's own limit on windows, and the checkpoint's own LoRAs."""
        family, chosen = self.family, self.family.dialect(dialect)
        limit, loras = chosen.window_limit(max_windows), self.lora_scales if loras is None else loras
        tokenizers = {tower.slot.kind: tower.tokenizer for tower in self.towers}
        if not family.language:
            return clip_windower(tokenizers, self.layout.widths, chosen, limit, loras)
        clip = [clip_windower({kind: data}, (), chosen, limit, loras) for kind, data in tokenizers.items()]
        template = family.language.template
        if chosen.t5_text and is_t5(family.language.kind):
            template = replace(template, clean=chosen.t5_text)
        second = next((n for n, slot in enumerate(family.slots) if slot.reads_prompt_2), None)
        tokenizer = self.language.tokenizer if self.language else None
        masks_clip = any(slot.is_clip and slot.is_masked for slot in family.slots)
        return LanguageWindower(
            clip, tokenizer, template, self.max_length, second, chosen, masks_clip, self.id_tokenizer
        )

    def adapted(self, loras: Sequence[tuple[Path, float]], layer: int | None) -> "Checkpoint":
        """The checkpoint as it was opened, with more LoRAs and another layer of its CLIP encoders."""
        encoders, hashes = self.encoders, self.identity.hashes
        if layer not in (None, encoders[0].slot.layer):
            towers = [tower.at_layer(layer, "layer") for tower in self.towers]
            encoders, hashes = (*towers, *encoders[len(towers) :]), (*map(weights_hash, towers), *hashes[len(towers) :])
        targets = tuple(encoder.lora_target for encoder in encoders)
        added = [open_local_lora(path, scale, self.family, targets) for path, scale in loras]
        for message in unloaded_bundles([lora.file for lora in added if lora.scale], encoders[0].inversions):
            raise CheckpointError(f"{message} (when the server starts: a request can't add tokens)")
        merged = in_merge_order([*(place_lora(*each, targets) for each in self.given_loras), *added])
        encoders = tuple(replace(encoder, loras=tuple(merged)) for encoder in encoders)
        identity = identity_of(self.family, encoders, hashes, self.id_tokenizer)
        return replace(self, encoders=encoders, identity=identity, added_loras=tuple(in_merge_order(added)))
