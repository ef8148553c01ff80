"""ai-toolkit's text embedding cache: `_t_e_cache/<image's stem>_<hash of its caption>.safetensors`."""

import base64
import contextlib
import functools
import hashlib
import json
import posixpath
import re
from typing import IO

import pyarrow as pa
import safetensors.numpy

from hachimi_ray.errors import InputError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.images import Images, find_images, image_rows
from hachimi_ray.exports.plan import ExportPlan, Tally, is_too_long, read_safetensors_header
from hachimi_ray.exports.view import Output, StoreView
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats.images import caption_extensions
from hachimi_ray.prompts.image_paths import image_stem
from hachimi_ray.store.manifest import SourceRecord
from hachimi_ray.store.read.rows import Place, Row
from hachimi_ray.text.clip_tokenizer import WINDOW_TOKENS
from hachimi_ray.workers import in_threads

FAMILIES = ("sdxl",)
SUFFIX = ".safetensors"
FOLDER = "_t_e_cache"
_LABEL = "hachimi-ai-toolkit"  # not the key of `--format files`, or each would remove the other's files as outdated
_MISMATCH = (
    "ai-toolkit takes the whole caption file, adds a space after every comma, replaces [trigger] and [name], and "
    "puts its trigger word only before captions that lack it. Extract with --caption-lines whole and no --suffix, "
    "and leave out --prefix if the captions hold the trigger word."
)


def plan(stored: StoreView, out: Location | None, max_tokens: int | None, *, as_stored: bool) -> ExportPlan:
    stored.require_default_layer("ai-toolkit")
    if max_tokens not in (None, WINDOW_TOKENS):
        raise InputError(f"ai-toolkit caches {WINDOW_TOKENS} tokens of an SDXL caption. Leave out --max-tokens.")
    images, outputs, missed = find_images(stored, out, as_stored=as_stored), DiskDict[Output](), Tally()
    for row, caption in in_threads(functools.partial(_caption, stored, images), image_rows(stored)):
        if _words(caption) != _words(row.prompts[0]):
            missed.add(row.id)
            continue
        image = images.of(row)
        file = image.parent / FOLDER / f"{image_stem(image.name)}_{_hash(caption)}{SUFFIX}"
        if is_too_long(file.name):
            raise InputError(f"The name of {row.id!r} is too long for ai-toolkit to name its cache. Shorten it.")
        output = stored.output(file, stored.places(row, WINDOW_TOKENS), rows=[row])
        if (outputs.add(file, output) or output).digest != output.digest:
            raise InputError(f"{row.id!r} and an image with another second prompt would share {file}. Rename one.")
    if not len(outputs) and not as_stored:
        raise InputError(f"ai-toolkit would ask for none of the store's captions ({missed}). {_MISMATCH}")
    if missed:
        stored.leave_to_trainer(
            f"For {len(missed):,} image(s), ai-toolkit will ask for a caption that the store lacks, and encode it "
            f"itself ({missed}).",
            _MISMATCH,
        )
    return ExportPlan(images.folders, outputs, _write, SUFFIX, _read_label, _settings(stored), nested=True)


def _caption(stored: StoreView, images: Images, row: Row) -> str:
    """The exact text that ai-toolkit hashes and encodes for a row."""
    source = stored.manifest.sources[row.source]
    trigger, image = _trigger(source), images.of(row)
    text = row.prompts[0].removeprefix(f"{trigger} ") if trigger else row.prompts[0]
    for extension in caption_extensions(InputOptions(**source.options)):
        with contextlib.suppress(FileNotFoundError):
            # The stored prompt has lost the file's byte order mark and outer white space, which ai-toolkit keeps.
            data = (image.parent / f"{posixpath.splitext(image.name)[0]}.{extension}").read()
            text = re.sub("\r\n?", "\n", data.decode(errors="replace"))
            break
    text = text.replace(",", ", ").replace("[name]", trigger).replace("[trigger]", trigger)
    return text if trigger in text or trigger.isspace() else f"{trigger} {text}"


def _trigger(source: SourceRecord) -> str:
    """ai-toolkit joins its trigger word to a caption with a space, as --prefix does."""
    return source.options.get("prefix", "").removesuffix(" ")


def _words(caption: str) -> list[str]:
    """Captions with the same words have the same tokens. CLIP splits a comma from a letter, but not from a bracket."""
    return re.sub(r"(?<=,)(?=[^\W_])", " ", caption.replace("\ufeff", "", 1)).split()


def _hash(caption: str) -> str:
    key = {"caption": caption, "text_embedding_space_version": "sdxl", "text_embedding_version": 1}
    digest = hashlib.md5(json.dumps(key, sort_keys=True).encode(), usedforsecurity=False).digest()
    return base64.urlsafe_b64encode(digest).decode().rstrip("=")


def _write(stored: StoreView, places: list[Place], stream: IO[bytes], label: str) -> None:
    text, pooled = stored.read(places)
    stream.write(safetensors.numpy.save({"text_embed": text[None], "pooled_embed": pooled[None]}, {_LABEL: label}))


def _read_label(file: pa.NativeFile) -> str | None:
    return read_safetensors_header(file).metadata.get(_LABEL)


def _settings(stored: StoreView) -> str:
    lines = ["ai-toolkit reads these files only with `cache_text_embeddings: true`, and the model's `arch: sdxl`."]
    for trigger in sorted(set(map(_trigger, stored.manifest.sources))):
        if trigger:
            setting = f"trigger_word: {json.dumps(trigger, ensure_ascii=False)}"
            lines.append(f"For the captions that were extracted with --prefix, set `{setting}`.")
        else:
            lines.append("Without --prefix, leave trigger_word unset, unless every caption already holds it.")
    lines.append("Turn off shuffle_tokens and random_triggers. ai-toolkit silently encodes what it does not find.")
    return "\n".join(lines)
