"""SimpleTuner's text embed cache: `<md5 of the caption>-sdxl.pt`."""

import hashlib
import io
import json
import pickle
import posixpath
import zipfile
from typing import IO

from hachimi_ray.errors import InputError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.plan import ExportPlan, Tally, read_zip_comment
from hachimi_ray.exports.view import Output, StoreView
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import SourceRecord
from hachimi_ray.store.read.rows import Place, Row
from hachimi_ray.text.clip_tokenizer import WINDOW_TOKENS

FAMILIES = ("sdxl", "sdxl-refiner")
SUFFIX = "-sdxl.pt"
# The relative errors within which an encoder agrees with itself in any precision and storage type.
ROUNDING = 0.03  # over a whole embedding
ROUNDING_PER_TOKEN = 0.1  # one changed token near the end of a long caption barely moves the whole


def plan(stored: StoreView, out: Location, max_tokens: int | None) -> ExportPlan:
    stored.require_default_layer("SimpleTuner")
    if max_tokens not in (None, WINDOW_TOKENS):
        raise InputError(f"SimpleTuner reads {WINDOW_TOKENS} tokens of an SDXL caption. Leave out --max-tokens.")
    outputs, missed, lines = DiskDict[Output](), Tally(), 0
    empty = _output(stored, out, "", stored.windows.empty)
    outputs[empty.file] = empty._replace(trainer_rewrites=True)  # SimpleTuner writes it again every time it starts
    for row in stored.rows:
        captions = _captions(stored, row)
        if lacking := list(captions.values()).count(None):
            missed.add(row.id)
            lines += lacking
        for caption, variant in captions.items():
            if variant is None:
                continue
            output = _output(stored, out, caption, row.places[variant][0])
            if (outputs.add(output.file, output) or output).content != output.content:
                raise InputError(
                    f"The caption of {row.id!r} has two embeddings in the store, and SimpleTuner finds an embedding "
                    "by its caption alone. Extract without --column-2."
                )
    if missed:
        stored.leave_to_trainer(
            f"SimpleTuner will ask for {lines:,} caption line(s) that the store lacks, and encode them itself "
            f"({missed}).",
            f"It takes every line of a caption file, without a suffix. {stored.repair(caption_lines='variants')}, "
            'adding --suffix "" if the store has one.',
        )
    settings = _settings(stored, out)
    return ExportPlan([out], outputs, _write, SUFFIX, read_zip_comment, settings, has_our_values=_has_our_values)


def _output(stored: StoreView, out: Location, caption: str, place: Place) -> Output:
    name = hashlib.md5(caption.encode(), usedforsecurity=False).hexdigest() + SUFFIX
    return stored.output(out / name, [place], rows=[])


def _has_our_values(stored: StoreView, output: Output) -> bool:
    import torch

    ours = torch.from_numpy(stored.read(output.content)[0])[1:].float()  # row 0 would dominate the norm
    try:
        theirs = torch.load(io.BytesIO(output.file.read()), weights_only=True)["prompt_embeds"][0, 1:].float()
        error = theirs - ours
        per_token = error.norm(dim=1) <= ROUNDING_PER_TOKEN * ours.norm(dim=1)
        return bool(error.norm() <= ROUNDING * ours.norm() and per_token.all())
    except (RuntimeError, KeyError, pickle.UnpicklingError):  # another width, or a damaged file
        return False


def _captions(stored: StoreView, row: Row) -> dict[str, int | None]:
    """The exact strings that SimpleTuner will hash for a row, each with its variant, or None if the store lacks it.

    SimpleTuner keeps a caption file's byte order mark, carriage returns and outer spaces. The stored prompts do not,
    so the file is read again if it is available.
    """
    variants: dict[str, int | None] = {prompt: row.prompts.index(prompt) for prompt in row.prompts}
    source = stored.manifest.sources[row.source]
    if source.kind != "images" or row.source not in stored.reachable_sources:
        # Recent releases strip a caption first.
        return {prompt.strip(): variant for prompt, variant in variants.items() if prompt.strip()} | variants
    try:
        text = (stored.reachable_sources[row.source] / (posixpath.splitext(row.id)[0] + ".txt")).read().decode()
    except (FileNotFoundError, UnicodeDecodeError):  # SimpleTuner can't read it either
        return variants
    prefix = f"{instance} " if (instance := _instance_prompt(source)) else ""
    captions: dict[str, int | None] = {row.prompts[0]: 0}
    for line in filter(None, text.split("\n")):
        if clean := line.removeprefix("\ufeff").strip():
            captions[prefix + line] = variant = variants.get(prefix + clean)
            if variant is not None:  # recent releases strip the line first
                captions[(prefix + line).strip()] = captions[prefix + line.strip()] = variant
    return captions


def _instance_prompt(source: SourceRecord) -> str:
    """SimpleTuner joins this to a caption with a space, as --prefix does."""
    return source.options.get("prefix", "").removesuffix(" ")


def _write(stored: StoreView, places: list[Place], stream: IO[bytes], label: str) -> None:
    import torch

    text, pooled = map(torch.from_numpy, stored.read(places))
    buffer = io.BytesIO()
    torch.save({"prompt_embeds": text[None], "pooled_prompt_embeds": pooled}, buffer)
    with zipfile.ZipFile(buffer, "a") as archive:  # a .pt file is a zip archive; its dict may hold only tensors
        archive.comment = label.encode()
    stream.write(buffer.getbuffer())


def _settings(stored: StoreView, out: Location) -> str:
    backend: dict[str, object] = {"id": "text-embeds", "dataset_type": "text_embeds", "default": True}
    if out.is_local:
        backend |= {"type": "local", "cache_dir": out.path}
    else:
        bucket, _, prefix = out.path.partition("/")
        backend |= {"type": "aws", "aws_bucket_name": bucket, "cache_dir": prefix}
    lines = ["Add this to SimpleTuner's dataloader configuration:", f"  {json.dumps(backend)}"]
    for prompt in sorted(set(map(_instance_prompt, stored.manifest.sources))):
        if prompt:
            dataset = json.dumps({"prepend_instance_prompt": True, "instance_prompt": prompt}, ensure_ascii=False)
            lines.append(f"For the captions that were extracted with --prefix, set {dataset[1:-1]}.")
        else:
            lines.append("Leave prepend_instance_prompt off for captions that were extracted without --prefix.")
    lines.append("Leave compress_disk_cache off. SimpleTuner silently encodes any caption that it does not find.")
    return "\n".join(lines)
