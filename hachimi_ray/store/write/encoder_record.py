"""Recording which encoder wrote a store, and refusing to write to it with a different one."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.checkpoint.fetch.hub import HubUnavailableError
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.identity import EncoderSpec, Recorded, differences
from hachimi_ray.errors import CheckpointError, DamageError, InputError, StoreError, warn_once
from hachimi_ray.families.registry import family_named, family_record
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location, is_uri
from hachimi_ray.options import ModelOptions, flag_name
from hachimi_ray.store.manifest import EncoderRecord, Manifest, list_versions
from hachimi_ray.store.tables import write_named
from hachimi_ray.store.unfinished import read_unfinished
from hachimi_ray.store.verify import checksum_problem

REPAIR_CALIBRATION = (
    "The store's encoder can't be rebuilt without its calibration. Restore that file, or run "
    "`hachimi extract --verify --overwrite` on all of the store's inputs to calibrate and encode again."
)
_PARTS = {
    "family": "the model family",
    "weights": "the weights",
    "lora": "--lora",
    "embedding": "--embedding",
    "layer": "--layer",
    "method": "--quantize",
    "backend": "--backend",
    "calibration": "the calibration",
    "padding": "the tokenizer's padding token",
}


def open_for_store(options: ModelOptions, manifest: Manifest | None) -> Checkpoint:
    """Open the model of a run that continues this version. The encoder that made it is never refused.

    An earlier release may have guessed its family, or only warned of its files, and a store keeps what it recorded.
    """
    try:
        return open_checkpoint(options)
    except InputError as refusal:
        if not manifest or isinstance(refusal, HubUnavailableError):
            raise
        encoder = manifest.encoder
        if options.family not in (None, encoder.family_name):
            raise
        try:
            checkpoint = open_checkpoint(options, family=family_named(encoder.family_name))
        except InputError:
            raise refusal from None
        has_other_tokenizer = manifest.tokenizers and not checkpoint.has_tokenizer(manifest.tokenizers)
        if has_other_tokenizer or differences(encoder.parts, checkpoint.identity_parts):
            raise
        if isinstance(refusal, CheckpointError):  # and not just a question that the store has answered
            warn_once(f"The store keeps its {encoder.family_name} encoder, which a new store would refuse: {refusal}")
        return checkpoint


def record_encoder(root: Location, spec: EncoderSpec) -> EncoderRecord:
    """Describe the encoder. A calibration is saved now, before any shard, so that a resumed run finds it."""
    model = spec.options.model
    record = EncoderRecord(
        identity=spec.identity,
        parts=spec.parts,
        model=str(Location(model)) if is_uri(model) else model,
        widths=list(spec.layout.widths),
        pooled_width=spec.layout.pooled_width,
        random_weights=spec.random_weights,
        backend=spec.backend,
        method=spec.method,
        calibration=write_named(root, "encoders", ".safetensors", spec.calibration) if spec.calibration else None,
        fidelity=spec.fidelity,
        family=family_record(spec.family, spec.layout),
    )
    if record.method:
        (root / "encoders" / f"{spec.identity}.json").publish(json.dumps(record.as_json()).encode())
    return record


def quantized_encoders(root: Location) -> Iterator[EncoderRecord]:
    """The quantized encoders that earlier runs used, finished or not. That of an unfinished run comes first."""
    run = read_unfinished(root, max(list_versions(root), default=0))
    names = [info.base_name for info in (root / "encoders").list() if info.base_name.endswith(".json")]
    for name in sorted(names, key=lambda name: not (run and name.startswith(run.identity))):
        try:
            record = EncoderRecord(**json.loads((root / "encoders" / name).read()))
        except (ValueError, TypeError):  # damaged: its run will calibrate again
            continue
        if digest(record.parts) == record.identity:
            yield record


def recall(root: Location, record: EncoderRecord) -> Recorded:
    if record.calibration and (problem := checksum_problem(root / record.calibration)):
        raise DamageError(f"{root / record.calibration} {problem}. {REPAIR_CALIBRATION}")
    return Recorded(record.parts, (root / record.calibration).read() if record.calibration else None, record.fidelity)


def refuse_other_encoder(root: Location, stored: EncoderRecord, asked: Mapping[str, Any]) -> None:
    """Raise if any of the given parts of the identity differs from the store's."""
    if not (differing := differences(stored.parts, asked)):
        return

    def describe(name: str) -> str:
        if name in ("layer", "method", "backend"):
            return f"{_PARTS[name]} ({stored.parts.get(name) or 'none'} there, {asked.get(name) or 'none'} here)"
        return _PARTS.get(name, flag_name(name))

    raise StoreError(
        f"{root} was made by another encoder, from {stored.model}. What differs: "
        f"{', '.join(map(describe, differing))}. Use the same model options, choose another --out, "
        "or pass --overwrite to rebuild it."
    )
