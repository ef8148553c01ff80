"""The text encoder cache of kohya's sd-scripts: an `.npz` file beside each image.

What kohya makes of the store's checkpoint is told from its headers, or from its name if it is not on this machine.
"""

import contextlib
import json
import logging
import os
import posixpath
import re
import shlex
import zipfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np

from hachimi_ray.checkpoint.fetch.locate import Fetched
from hachimi_ray.checkpoint.formats.folder_layout import TRANSFORMER_CONFIG
from hachimi_ray.checkpoint.scan import scan
from hachimi_ray.errors import InputError
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.formats.kohya_arrays import ARRAYS, CLIP_MASK, Extras
from hachimi_ray.exports.formats.kohya_caches import CACHES
from hachimi_ray.exports.images import Images, find_images, image_rows
from hachimi_ray.exports.plan import ExportPlan, examples, is_too_long, read_safetensors_header, read_zip_comment
from hachimi_ray.exports.view import Output, StoreView, command
from hachimi_ray.families.registry import family_named
from hachimi_ray.location import Location, spelled_out
from hachimi_ray.options import InputOptions, ModelOptions
from hachimi_ray.prompts.formats.configs import read_config
from hachimi_ray.prompts.formats.kohya import IMAGE_SUFFIXES
from hachimi_ray.prompts.image_paths import image_stem, is_mask
from hachimi_ray.store.read.rows import Place, Row
from hachimi_ray.store.write.encoder_record import open_for_store
from hachimi_ray.text.clip_tokenizer import ROWS
from hachimi_ray.text.clip_windows import clip_windower

log = logging.getLogger(__name__)

FAMILIES = tuple(CACHES)
_SINGLE_FILES = (".safetensors", ".ckpt", ".pt", ".pth", ".bin")


def plan(stored: StoreView, out: Location | None, max_tokens: int | None, *, as_stored: bool) -> ExportPlan:
    cache, outputs = CACHES[stored.family], DiskDict[Output]()
    _check_encoder(stored)
    stated = _stated_length(stored, max_tokens, as_stored=as_stored)
    # A length other than the default was asked for, even if the store has no record of that.
    length = stored.layout.max_length or max_tokens or stated or cache.default_length
    is_asked = bool(max_tokens or stored.model_options.get("max_length")) or length != cache.default_length
    if not stored.layout.max_length:  # a caption may have several windows, and kohya takes a fixed number
        max_tokens = length
    images = find_images(stored, out, as_stored=as_stored)
    latents, follows_latents = _latent_caches(images, f"_{cache.name}.npz"), False
    extras_of = _extras(stored, images)
    for row in image_rows(stored):
        image = images.of(row)
        stems = [image_stem(image.name)]
        if _may_follow_latents(stored, images, row):
            follows_latents = True
            stems += [name.removesuffix(".npz") for name in latents.get(image_stem(image.path), ())]
        places, extras = stored.places(row, max_tokens), extras_of(row)
        own = extras._replace(tokens=0, masks=())  # those two follow from the windows
        texts = [] if own == Extras() else [repr(own)]
        for stem in stems:
            if is_too_long(name := stem + cache.suffix):
                raise InputError(f"The name of {row.id!r} is too long for kohya to name its cache. Shorten it.")
            output = stored.output(image.parent / name, places, *texts, rows=[row], content=(places, extras))
            if (outputs.add(output.file, output) or output).digest != output.digest:
                raise _shared_cache(stored, row, output.file)

    listed = images.names.items()
    whole = ((folder, names) for folder, names in listed if folder in images.whole)
    reserved = [file for folder, names in whole for file in _other_caches(stored, folder, names, outputs)]
    present = (folder / name for folder, names in listed for name in names if name.endswith(cache.suffix))
    if not (stated or stored.replaces):  # `hachimi cache` has settled the length before it encoded
        if not is_asked:
            _refuse_schnell(stored, length)
        _check_length(stored, out, (file for file in present if file in outputs), length, is_asked=is_asked)
    settings = _settings(stored, length, beside=out is None, follows_latents=follows_latents)
    fields: dict[str, Any] = {"nested": True, "reserved": reserved, "max_tokens": max_tokens}
    return ExportPlan(images.folders, outputs, _write, cache.suffix, read_zip_comment, settings, **fields)


def _check_encoder(stored: StoreView) -> None:
    """Raises if kohya would encode in another way than the store's encoder did."""
    stored.require_default_layer("kohya")
    if len(stored.layout.widths) < len(family_named(stored.family).slots):
        raise InputError(
            "This store was made without T5, but kohya always trains SD3 with it and would not notice the zeros in "
            "its place. Extract another store, and name T5's file with --encoder-file."
        )


def _stated_length(stored: StoreView, max_tokens: int | None, *, as_stored: bool) -> int | None:
    """The length in the store's training config, if it has one. Raises if the files would not fit that config."""
    cache, parts, length = CACHES[stored.family], stored.manifest.encoder.parts, None
    ours: dict[str, Any] = {name: parts.get(name, False) for name in cache.masks}
    if tokens := stored.layout.max_length or max_tokens:
        ours[cache.length_option] = tokens // cache.length_unit
    for number, file in stored.reachable_sources.items():
        if (source := stored.manifest.sources[number]).kind != "kohya":
            continue
        settings = {}
        with contextlib.suppress(InputError):  # the check of the captions reports a config that can't be read
            settings = read_config(file, InputOptions(**source.options)).settings
        for name, value in () if as_stored else cache.stated(settings).items():
            if ours.get(name, value) != value:
                setting = name if name in cache.masks else cache.length
                # A mask makes another encoder. With other inputs, --overwrite would also drop their rows.
                overwrite = (name in cache.masks and len(stored.manifest.sources) == 1) or None
                raise InputError(
                    f"{file} has {setting} = {json.dumps(settings[setting])}, which these files would not fit. "
                    f"Run {command('cache', file, out=stored.root, overwrite=overwrite)}, which follows the config."
                )
        length = settings.get(cache.length, length)
    return length


def _extras(stored: StoreView, images: Images) -> Callable[[Row], Extras]:
    cache = CACHES[stored.family]
    masks = tuple(name for name in cache.masks if stored.manifest.encoder.parts.get(name))
    count_clip_ids = _clip_counter(stored) if CLIP_MASK in cache.masks else None

    def of(row: Row) -> Extras:
        extras = Extras(stored.tokens(row), masks)
        if cache.holds_dropout:
            extras = extras._replace(dropout_rate=_dropout_rate(stored, row, images.of(row)))
        return extras._replace(clip_ids=count_clip_ids(row.prompts[0])) if count_clip_ids else extras

    return of


def _clip_counter(stored: StoreView) -> Callable[[str], tuple[int, ...]] | None:
    """A store lacks CLIP's token counts, so they come from its model, if that is on this machine.

    Otherwise CLIP's masks are all ones, which trains alike: kohya requires them, but never reads their values.
    """
    if not (stored.replaces or os.path.exists(stored.model_options["model"])):
        return None
    try:
        checkpoint = open_for_store(ModelOptions(**stored.model_options), stored.manifest)
    except InputError:
        return None
    dialect = checkpoint.family.dialect(stored.manifest.dialect)
    windowers = [clip_windower({each.slot.kind: each.tokenizer}, (), dialect, 1, {}) for each in checkpoint.towers]
    return lambda caption: tuple(min(int(each.cut([caption], None).tokens[0]) + 2, ROWS) for each in windowers)


def _dropout_rate(stored: StoreView, row: Row, image: Location) -> float:
    """That of the row's subset. A row does not name its subset, so all that it may belong to must agree."""
    subsets = stored.manifest.sources[row.source].subsets
    if numbered := re.search("#([0-9]+)$", row.id):
        own = [each for each in subsets if each["number"] == int(numbered[1])]
    else:
        own = [each for each in subsets if not each["metadata_file"] and each["image_dir"] == str(image.parent)][:1]
        described = [each for each in subsets if each["metadata_file"]]
        own = own or [each for each in described if str(image).startswith(f"{each['image_dir']}/")] or described
    if len(rates := {each["caption_dropout_rate"] for each in own} or {0}) > 1:
        raise InputError(
            f"The subsets that may hold {row.id!r} differ in caption_dropout_rate, which is kept in its cache. "
            "Give them one rate, or each an image_dir of its own."
        )
    return float(rates.pop())


def _may_follow_latents(stored: StoreView, images: Images, row: Row) -> bool:
    """If a metadata file names an image by its absolute path, kohya names its cache after its cached latents."""
    source = stored.manifest.sources[row.source]
    if source.kind == "images" or not posixpath.isabs(row.id):
        return False
    if source.kind != "kohya":
        return True
    return images.of(row).parent not in images.whole and any(subset["metadata_file"] for subset in source.subsets)


def _latent_caches(images: Images, suffix: str) -> dict[str, list[str]]:
    """The names of kohya's files of latents, by the path of their image without its extension."""
    found, pattern = defaultdict(list), re.compile(f"(.+)_[0-9]+x[0-9]+{re.escape(suffix)}")
    for folder, names in images.names.items():
        for match in filter(None, map(pattern.fullmatch, names)):
            found[f"{folder.path}/{match[1]}"].append(posixpath.basename(match[0]))
    return found


def _shared_cache(stored: StoreView, row: Row, file: Location) -> InputError:
    if stored.manifest.sources[row.source].kind == "kohya" and re.search("#[0-9]+$", row.id):
        return InputError(
            f"Two subsets give {row.id.rpartition('#')[0]!r} different captions or dropout rates, and kohya has one "
            f"cache per image, {file}. Give one of the subsets its own copy of the images."
        )
    return InputError(f"{row.id!r} and an image with another caption would share {file}. Rename one of them.")


def _refuse_schnell(stored: StoreView, length: int) -> None:
    if (own := family_named(stored.family).unguided_length) and is_schnell(model := stored.manifest.encoder.model):
        raise InputError(
            f"{model} is FLUX.1 schnell, which kohya trains on {own} tokens, and this store has {length}. "
            f"{stored.repair(max_length=own)}, and export again. "
            f"{stored.repair(max_length=length)} instead if you train with --t5xxl_max_token_length {length}."
        )


def _check_length(
    stored: StoreView, out: Location | None, files: Iterable[Location], length: int, *, is_asked: bool
) -> None:
    """The trainer is probably still configured for the length of the files that are there, whoever wrote them."""
    cache, file = CACHES[stored.family], next(iter(files), None)
    if not file or not (before := cache.length_of(file)) or before == length:
        return
    problem = f"The existing files are for {before} tokens, and this export is for {length}."
    if is_asked:
        log.warning("%s Change kohya's --%s to match.", problem, cache.length)
        return

    def choose(tokens: int) -> str:
        if stored.layout.max_length:
            return f"{stored.repair(max_length=tokens)} and export again"
        return f"Run {command('export', stored.root, format='kohya', out=out, max_tokens=tokens)}"

    raise InputError(
        f"{problem} {choose(before)} to keep their length. {choose(length)} to change it, along with kohya's "
        f"--{cache.length}."
    )


def _other_caches(
    stored: StoreView, folder: Location, names: Collection[str], outputs: DiskDict[Output]
) -> list[Location]:
    """The caches of images that are not in the store. kohya uses any cache that it finds, and creates the others."""
    images = (name for name in names if name.lower().endswith(IMAGE_SUFFIXES) and not is_mask(name))
    caches = {image: image_stem(image) + CACHES[stored.family].suffix for image in images}
    if others := sorted(image for image, cache in caches.items() if folder / cache not in outputs):
        problem = (
            f"{len(others):,} image(s) in {folder} are not in the store, and kohya will encode their captions itself: "
            f"{spelled_out(examples(others))}."
        )
        fix = f"{stored.repair()} once each has a caption in the store's input, or move them out of that folder."
        if stored.family == "sdxl" and _has_other_pooled_vectors(stored.manifest.encoder.model):
            raise InputError(
                f"{problem} From a single-file checkpoint, its pooled vectors are unrelated to the exported ones. "
                f"{fix} If kohya does not train on them, extract from its dataset config instead."
            )
        stored.leave_to_trainer(problem, fix)
    return [folder / caches[image] for image in others if caches[image] in names]


def _write(stored: StoreView, content: tuple[list[Place], Extras], stream: IO[bytes], label: str) -> None:
    places, extras = content
    arrays = ARRAYS[stored.family](stored.windows.read(places), stored.layout, extras)
    with zipfile.ZipFile(stream, "w") as archive:  # np.savez has no way to set the comment
        archive.comment = label.encode()
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w") as member:
                np.save(member, np.asarray(array, order="C"))


def _settings(stored: StoreView, length: int, *, beside: bool, follows_latents: bool) -> str:
    cache, parts = CACHES[stored.family], stored.manifest.encoder.parts
    lines = [
        "kohya reads these files only with:",
        "  --cache_text_encoder_outputs --cache_text_encoder_outputs_to_disk",
    ]
    if not cache.partial:
        lines.append("  --network_train_unet_only (for a LoRA)")
    is_unset = length == cache.length_unit  # kohya's command line does not take 75
    flag = f"Leave --{cache.length} unset" if is_unset else f"--{cache.length} {length}"
    lines.append(f"  {flag}: kohya does not check a cache's length.")
    lines += [f"  --{name}" for name in (*cache.needs, *filter(parts.get, cache.masks))]
    if unmasked := [f"--{name}" for name in cache.masks if not parts.get(name)]:
        lines.append(f"Leave out {' and '.join(unmasked)}, because these embeddings are unmasked.")
    dropout = "" if cache.holds_dropout else "caption_dropout_rate, "
    lines.append(f"Turn off shuffle_caption, {dropout}caption_tag_dropout_rate and token_warmup_step.")
    if cache.has_launcher:
        lines.append("To shuffle and drop captions, train through the launcher instead: see docs/kohya.md.")
    if all(source.kind == "kohya" for source in stored.manifest.sources):
        lines.append("The files include the config's prefix and suffix, and the first choice of each wildcard.")
    else:
        lines.append("kohya's caption_prefix, caption_suffix and wildcards have no effect on a cache.")
    if follows_latents:
        lines += [
            "If a metadata file has absolute paths, kohya looks for other file names once it has cached the latents.",
            "Run this export again after that, or give each image its image_size in the metadata file.",
        ]
    if not beside:
        lines.append("Each file must be in the same folder as its image.")
    return "\n".join([*lines, f"After editing captions, run: {shlex.join(['hachimi', 'update', str(stored.root)])}"])


def is_schnell(*models: str) -> bool:
    """FLUX.1 schnell has the same encoders as dev, so only its transformer, or else its name, tells it.

    Of several models, the first that has a transformer decides.
    """
    for model in filter(os.path.exists, models):
        with contextlib.suppress(InputError):
            contents = scan(Fetched(Path(model), model))
            if contents.title or os.path.exists(os.path.join(model, TRANSFORMER_CONFIG)):
                return contents.lacks_guidance
    return any("schnell" in Path(model).name.lower() for model in models)


def _has_other_pooled_vectors(model: str) -> bool:
    """Whether kohya's differ from those of diffusers, because it leaves a bare `text_projection` untransposed."""
    path = Path(model)
    if not (path.is_absolute() and os.path.exists(path)):
        return path.suffix.lower() in _SINGLE_FILES
    if os.path.isdir(path):  # kohya can't load any other folder, so it probably gets the file that this was made from
        return not os.path.isdir(path / "text_encoder_2")
    with contextlib.suppress(OSError):
        names = Location(path).use(read_safetensors_header).tensors
        return not any(name.endswith(".model.text_projection.weight") for name in names)
    return True
