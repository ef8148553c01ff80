"""The text encoder cache of kohya's sd-scripts: `<image without extension>_te_outputs.npz`."""

import contextlib
import io
import logging
import posixpath
import re
import shlex
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import IO

import numpy as np

from hachimi_ray.errors import InputError
from hachimi_ray.exports.dialects import warn_of_another_dialect
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.formats.kohya_arrays import kohya_arrays
from hachimi_ray.exports.images import Images, find_images
from hachimi_ray.exports.plan import ExportPlan, examples, is_too_long
from hachimi_ray.exports.stamps import read_zip_comment, stamp_of
from hachimi_ray.exports.stored import Output, Stored
from hachimi_ray.location import Location, spelled_out
from hachimi_ray.prompts.formats.kohya import IMAGE_SUFFIXES
from hachimi_ray.prompts.image_paths import is_mask
from hachimi_ray.prompts.rows import image_stem
from hachimi_ray.store.read.rows import Place, Row
from hachimi_ray.text.clip import WINDOW_TOKENS

log = logging.getLogger(__name__)

SUFFIX = "_te_outputs.npz"
_LATENTS = re.compile(r"(.+)_[0-9]+x[0-9]+_sdxl\.npz")


def plan(stored: Stored, out: Location | None, max_tokens: int | None, *, as_stored: bool) -> ExportPlan:
    stored.require_base_model("kohya")
    max_tokens, outputs = max_tokens or WINDOW_TOKENS, DiskDict[Output]()
    images = find_images(stored, out, as_stored=as_stored)
    latents, follows_latents = _latent_caches(images), False
    for row in stored.rows:
        image = images.of(row)
        names = [_cache_name(image.name)]
        if _may_follow_latents(stored, images, row):
            follows_latents = True
            names += [name.removesuffix(".npz") + SUFFIX for name in latents.get(image_stem(image.path), ())]
        for name in names:
            if is_too_long(name):
                raise InputError(f"The name of {row.id!r} is too long for kohya to name its cache. Shorten it.")
            output = stored.output(image.parent / name, stored.places(row, max_tokens))
            if (outputs.add(output.file, output) or output).digest != output.digest:
                raise _shared_cache(stored, row, output.file)

    listed = images.names.items()
    reserved = [cache for f, names in listed if f in images.whole for cache in _other_caches(f, names, outputs)]
    present = (folder / name for folder, names in listed for name in names if name.endswith(SUFFIX))
    _warn_of_another_length((file for file in present if file in outputs), max_tokens)
    warn_of_another_dialect(stored, "kohya", "kohya")
    settings = _settings(stored, max_tokens, beside=out is None, follows_latents=follows_latents)
    return ExportPlan(
        images.folders, outputs, _write, SUFFIX, read_zip_comment, settings, nested=True, reserved=reserved
    )


def _cache_name(image: str) -> str:
    return image_stem(image) + SUFFIX


def _may_follow_latents(stored: Stored, images: Images, row: Row) -> bool:
    """If a metadata file names an image by its absolute path, kohya names its cache after its cached latents."""
    source = stored.manifest.sources[row.source]
    if source.kind == "images" or not posixpath.isabs(row.id):
        return False
    if source.kind != "kohya":
        return True
    return images.of(row).parent not in images.whole and any(subset["metadata_file"] for subset in source.subsets)


def _latent_caches(images: Images) -> dict[str, list[str]]:
    """The names of kohya's files of latents, by the path of their image without its extension."""
    found = defaultdict(list)
    for folder, names in images.names.items():
        for match in filter(None, map(_LATENTS.fullmatch, names)):
            found[f"{folder.path}/{match[1]}"].append(posixpath.basename(match[0]))
    return found


def _shared_cache(stored: Stored, row: Row, file: Location) -> InputError:
    if stored.manifest.sources[row.source].kind == "kohya" and re.search("#[0-9]+$", row.id):
        return InputError(
            f"Two subsets give {row.id.rpartition('#')[0]!r} different captions, and kohya has one cache per image, "
            f"{file}. Give one of the subsets its own copy of the images."
        )
    return InputError(f"{row.id!r} and an image with another caption would share {file}. Rename one of them.")


def _warn_of_another_length(caches: Iterable[Location], max_tokens: int) -> None:
    """The trainer is probably still configured for the token length of the last export."""
    before = max_tokens
    if ours := next((cache for cache in caches if stamp_of(cache, read_zip_comment)), None):
        with contextlib.suppress(zipfile.BadZipFile, ValueError), np.load(io.BytesIO(ours.read())) as arrays:
            before = len(arrays["hidden_state1"]) - 2
    if before != max_tokens:
        log.warning(
            "The last export was for %d tokens, and this one is for %d. Change kohya's --max_token_length "
            "to match, or export again with --max-tokens %d.",
            before,
            max_tokens,
            before,
        )


def _other_caches(folder: Location, names: Collection[str], outputs: DiskDict[Output]) -> list[Location]:
    """The caches of images that are not in the store. kohya uses any cache that it finds, and creates the others."""
    images = [name for name in names if name.lower().endswith(IMAGE_SUFFIXES) and not is_mask(name)]
    others = sorted(name for name in images if folder / _cache_name(name) not in outputs)
    if others:
        log.warning(
            "%s image(s) in %s are not in the store, and kohya will encode their captions itself: %s. "
            "Run `hachimi extract` again to add them.",
            f"{len(others):,}",
            folder,
            spelled_out(examples(others)),
        )
    return [folder / _cache_name(name) for name in others if _cache_name(name) in names]


def _write(stored: Stored, places: list[Place], stream: IO[bytes], stamp: str) -> None:
    arrays = kohya_arrays(stored.windows.read(places), stored.windows.layout)
    with zipfile.ZipFile(stream, "w") as archive:  # np.savez has no way to set the comment
        archive.comment = stamp.encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, np.ascontiguousarray(array))


def _settings(stored: Stored, max_tokens: int, *, beside: bool, follows_latents: bool) -> str:
    length = "Leave --max_token_length unset" if max_tokens == WINDOW_TOKENS else f"--max_token_length {max_tokens}"
    lines = [
        "kohya reads these files only with:",
        "  --cache_text_encoder_outputs --cache_text_encoder_outputs_to_disk",
        "  --network_train_unet_only (for a LoRA)",
        f"  {length}: kohya does not check a cache's length.",
        "Turn off shuffle_caption, caption_dropout_rate, caption_tag_dropout_rate and token_warmup_step.",
        "To keep shuffling and dropout, train through the launcher instead: see docs/kohya.md.",
    ]
    if all(source.kind == "kohya" for source in stored.manifest.sources):
        lines.append("The files include the config's prefix and suffix, and the first choice of each wildcard.")
    else:
        lines.append("kohya's caption_prefix, caption_suffix and wildcards have no effect on a cache.")
    lines += [
        "Export every image that you train on. From a single-file checkpoint, kohya computes a pooled vector that is",
        "unrelated to this one (cosine 0.03), because it does not transpose text_projection as diffusers does.",
    ]
    if follows_latents:
        lines += [
            "If a metadata file has absolute paths, kohya looks for other file names once it has cached the latents.",
            "Run this export again after that, or give each image its image_size in the metadata file.",
        ]
    if not beside:
        lines.append("Each file must be in the same folder as its image.")
    return "\n".join([*lines, f"After editing captions, run: {shlex.join(['hachimi', 'update', str(stored.root)])}"])
