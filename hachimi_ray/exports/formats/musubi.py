"""musubi-tuner's text encoder cache: `<name of the image or video>_<architecture>_te.safetensors`."""

import functools
import json
import logging
import posixpath
import re
import shlex
from typing import IO, Any, NamedTuple

import pyarrow as pa

from hachimi_ray.errors import InputError
from hachimi_ray.exports.caption_check import check_captions, read_entries
from hachimi_ray.exports.disk_dict import DiskDict
from hachimi_ray.exports.plan import ExportPlan, Tally, inside, is_too_long, read_safetensors_header
from hachimi_ray.exports.view import Output, StoreView
from hachimi_ray.families.family import TEXT
from hachimi_ray.location import Location, locate, redact, spelled_out
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.formats.configs import read_config
from hachimi_ray.prompts.formats.musubi import dataset_of
from hachimi_ray.safetensors_header import array_entry, encode_header
from hachimi_ray.store.read.rows import Place, Row

log = logging.getLogger(__name__)


class _Architecture(NamedTuple):
    code: str  # in file names
    name: str  # in a file's metadata
    script: str  # how the names of its scripts start
    key: str  # of the tensor, without the dtype
    max_length: int  # which musubi-tuner has no option to change
    keeps_spacing: bool = True  # whether line breaks and the spaces around a caption reach the encoder
    stacks_layers: bool = False  # whether the tensor has an axis for the layers, which a store has side by side
    control_is_encoded: bool = False  # whether control images mean a variant of the model that has other caches
    least_width: int = 0  # of the encoder, where a family has several sizes

    @property
    def suffix(self) -> str:
        return f"_{self.code}_te.safetensors"


ARCHITECTURES = {
    "wan": [_Architecture("wan", "wan", "wan", "varlen_t5", 512, keeps_spacing=False)],
    "z-image": [_Architecture("zi", "z_image", "zimage", "varlen_llm_embed", 512)],
    "qwen-image": [_Architecture("qi", "qwen_image", "qwen_image", "varlen_vl_embed", 1024, control_is_encoded=True)],
    "flux2-klein": [
        _Architecture("f2k4b", "flux_2_klein_4b", "flux_2", "ctx_vec", 512),
        _Architecture("f2k9b", "flux_2_klein_9b", "flux_2", "ctx_vec", 512, least_width=4096),
    ],
    "krea2": [_Architecture("kr2", "krea2", "krea2", "varlen_krea2_vl_embed", 512, stacks_layers=True)],
}
FAMILIES = tuple(ARCHITECTURES)
_LABEL = "hachimi-musubi"  # not the key of `--format files`, or each would remove the other's files as outdated
# The fingerprint that earlier releases recorded for umT5's tokenizer, when they gave unknown characters <s> for <unk>.
_UMT5_WITH_WRONG_UNKNOWN = "828a54015244bb6fedd9bd65ca87806e"
_PATH_KEYS = ("image_path", "video_path")  # of its JSONL files
_EXTENSION = re.compile(r"\.[A-Za-z][A-Za-z0-9]{2,3}(#[0-9]+)?$")  # kohya's dataset config may add a subset's number


def plan(stored: StoreView, out: Location | None, max_tokens: None, *, as_stored: bool) -> ExportPlan:
    """Without `out`, the store's inputs are dataset configs, and each file goes to its dataset's cache folder."""
    architecture, outputs = _architecture(stored), DiskDict[Output]()
    folders = {} if out else _cache_folders(stored, as_stored=as_stored)
    joins = {folder: inside(folder) for folder in ([out] if out else folders.values())}
    if not as_stored:
        for number, location in stored.reachable_sources.items():
            if (kind := stored.manifest.sources[number].kind) == "images":
                _check_lines(stored, number, location)
            elif kind == "jsonl":
                _check_ids(stored, number, location)
        check_captions(stored, stored.reachable_sources)
    _check_lengths(stored, architecture)
    _check_unknown_characters(stored)
    for row in stored.rows:
        if is_too_long(name := _stem(_path(stored, row)) + architecture.suffix):
            raise InputError(f"The name of {row.id!r} is too long for musubi-tuner to name its cache. Shorten it.")
        folder = out or folders[_dataset(stored, row)["cache_directory"]]
        file, content = joins[folder](name), (row.places[0], row.prompts[0])
        output = stored.output(file, *content, rows=[row], content=content)
        if (outputs.add(file, output) or output).digest != output.digest:
            raise _shared_cache(stored, row, file)
    reserved = [file for folder in joins for file in _other_caches(folder, architecture, outputs)]
    read_label, settings = functools.partial(_read_label, _key(stored)), _settings(stored, out)
    frees = f" Or run {architecture.script}_cache_latents.py first, which removes the latents of such images."
    fields: dict[str, Any] = {"reserved": reserved, "frees_reserved": frees}
    return ExportPlan(list(joins), outputs, _write, architecture.suffix, read_label, settings, **fields)


def _architecture(stored: StoreView) -> _Architecture:
    return [each for each in ARCHITECTURES[stored.family] if each.least_width <= stored.layout.widths[-1]][-1]


def require_cache_folder(config: object, number: int, folder: str | None) -> None:
    if not folder:
        raise InputError(f"{config}: dataset {number} has a JSONL file, so it needs a cache_directory. Give it one.")


def _cache_folders(stored: StoreView, *, as_stored: bool) -> dict[str, Location]:
    """By their names in the store. The config must still name them, since the trainer looks where it says."""
    folders = {}
    for number, source in enumerate(stored.manifest.sources):
        if not as_stored and (file := stored.reachable_sources.get(number)):
            config = read_config(file, InputOptions(**source.options))
            base_dir = config.base_dir and redact(config.base_dir)
            now = [each.as_record(base_dir).get("cache_directory") for each in config.subsets]
            if now != [dataset["cache_directory"] for dataset in source.subsets]:
                raise InputError(f"The datasets of {file} have changed since the store was made. {stored.repair()}.")
        for dataset in source.subsets:
            require_cache_folder(source.name, dataset["number"], name := dataset["cache_directory"])
            folders[name] = locate(name, stored.reachable_sources.values()) or Location(name)
    return folders


def _dataset(stored: StoreView, row: Row) -> dict[str, Any]:
    source = stored.manifest.sources[row.source]
    return dataset_of(source.subsets, row.id, source.options.get("base_dir"))


def _stem(path: str) -> str:
    return posixpath.splitext(re.split(r"[/\\]", path)[-1])[0]  # a table may come from Windows


def _path(stored: StoreView, row: Row) -> str:
    """The path of the row's image or video, or of its caption file, which has the same stem."""
    source = stored.manifest.sources[row.source]
    if source.kind == "musubi":
        return source.image_path(row.id) or row.id
    if source.kind == "text":
        if source.rows == 1 and not _architecture(stored).keeps_spacing:
            return source.name
        raise InputError(
            f"musubi-tuner names a cache after its image or video, but {source.name} was read as a list of prompts. "
            "Extract the folder of the images, or the dataset's JSONL file. For Wan, you can also extract caption "
            "files that have one line each, with no blank line after it."
        )
    # A video may be a folder of frames, so an id without an extension is a path too if the user chose it.
    if not (_EXTENSION.search(row.id) or source.options.get("id_column")):
        raise InputError(
            f"musubi-tuner names a cache after its image or video, but the id {row.id!r} in {source.name} is not the "
            "path of one. Extract a table with --id-column naming the column of paths, such as video_path, which "
            "encodes nothing again."
        )
    return row.id


def _shared_cache(stored: StoreView, row: Row, file: Location) -> InputError:
    path = _path(stored, row)
    first = next(other for each in stored.rows if _stem(other := _path(stored, each)) == _stem(path))
    return InputError(
        f"{first!r} and {path!r} have different captions and would share {file}, because musubi-tuner ignores folders "
        "and extensions. Rename one of them. If they are in different datasets, use its dataset config with "
        "`hachimi cache`."
    )


def _check_lengths(stored: StoreView, architecture: _Architecture) -> None:
    """Where a model ignores padding, another --max-length matters only to the captions that reach a limit."""
    layout, limit = stored.layout, architecture.max_length
    if layout.max_length == limit:
        return
    rows = (row for row in stored.rows if not layout.trimmed or row.truncated[0] or stored.real_rows(row) > limit)
    if differing := Tally(_path(stored, row) for row in rows):
        raise InputError(
            f"musubi-tuner cuts a caption at {limit:,} tokens and this store at {layout.max_length:,}, which changes "
            f"{len(differing):,} caption(s): {differing}. {stored.repair(max_length=limit)}, and export again."
        )


def _check_unknown_characters(stored: StoreView) -> None:
    """Only the tokenizer knows which characters it lacks, but it has all of ASCII."""
    if stored.manifest.tokenizers != _UMT5_WITH_WRONG_UNKNOWN:
        return
    if unsure := Tally(_path(stored, row) for row in stored.rows if not row.prompts[0].isascii()):
        raise InputError(
            "An earlier release gave the characters that umT5 lacks another token than musubi-tuner does, which may "
            f"affect {len(unsure):,} caption(s): {unsure}. {stored.repair()}, which encodes only the affected ones, "
            "and export again."
        )


def _check_lines(stored: StoreView, number: int, folder: Location) -> None:
    """musubi-tuner encodes a caption file as a whole."""
    lines = stored.manifest.sources[number].options["caption_lines"]
    if lines == "whole" or (lines == "join" and not _architecture(stored).keeps_spacing):
        return
    entries = read_entries(stored, number, folder, caption_lines="variants")
    if longer := Tally(entry.id for entry in entries if entry.caption and len(entry.caption[0]) > 1):
        raise InputError(
            "musubi-tuner encodes a caption file with all of its lines and line breaks, which the store lacks for "
            f"{len(longer):,} caption(s) in {folder}: {longer}. "
            f"{stored.repair(caption_lines='whole')}, and export again."
        )


def _check_ids(stored: StoreView, number: int, table: Location) -> None:
    """Ids from another column, such as 1 for 2.png, could give a caption to another image."""
    if stored.manifest.sources[number].options.get("id_column") in _PATH_KEYS:
        return
    for key in _PATH_KEYS:
        pairs = zip(
            read_entries(stored, number, table), read_entries(stored, number, table, id_column=key), strict=True
        )
        paths = ((own.id or "", named.id or "") for own, named in pairs if own.caption and named.caption)
        try:
            differing = next(((id, path) for id, path in paths if _stem(id) != _stem(path)), None)
        except InputError:  # the file has no such key
            continue
        if differing:
            raise InputError(
                f"musubi-tuner names a cache after {key}, but the row for {differing[1]!r} in {table} has the id "
                f"{differing[0]!r}. {stored.repair(id_column=key)}, which encodes nothing."
            )


def _other_caches(out: Location, architecture: _Architecture, outputs: DiskDict[Output]) -> list[Location]:
    """The caches of what is not in the store. musubi-tuner trains on all latents in the folder that have one."""
    latents = re.compile(rf"((.*?)(?:_[0-9]{{5,}}-[0-9]{{3,}})?)_[0-9]+x[0-9]+_{architecture.code}\.safetensors")
    names, others = {info.base_name for info in out.list()}, set()
    for match in filter(None, map(latents.fullmatch, names)):
        # What looks like a video's range of frames may be the end of an image's name.
        if not any(out / (stem + architecture.suffix) in outputs for stem in match.groups()):
            others.add(match[2])
    if others:
        log.warning(
            "%s has latents of %s image(s) or video(s) that are not in the store: %s. musubi-tuner leaves out those "
            "that have no text cache.",
            out,
            f"{len(others):,}",
            spelled_out(str(Tally(sorted(others)))),
        )
    return [out / name for stem in sorted(others) if (name := stem + architecture.suffix) in names]


def _key(stored: StoreView) -> str:
    return f"{_architecture(stored).key}_{stored.layout.dtype}"


def _write(stored: StoreView, content: tuple[list[Place], str], stream: IO[bytes], label: str) -> None:
    places, caption = content
    text, architecture = stored.windows.read(places)[TEXT], _architecture(stored)  # [L, D]
    if architecture.stacks_layers:
        text = text.reshape(len(text), -1, stored.layout.widths[-1])  # [L, layers, D]
    metadata = {"architecture": architecture.name, "caption1": caption, "format_version": "1.0.1", _LABEL: label}
    # The safetensors library would write the metadata in a different order each time.
    stream.write(encode_header({_key(stored): array_entry(text.dtype, text.shape, text.nbytes)}, metadata))
    stream.write(text.tobytes())


def _read_label(key: str, file: pa.NativeFile) -> str | None:
    """When musubi-tuner encodes a caption again, it keeps our metadata, but its tensor's key ends in bfloat16."""
    header = read_safetensors_header(file)
    return header.metadata.get(_LABEL) if header.tensors.keys() == {key} else None


def next_step(family: str) -> str:
    script = ARCHITECTURES[family][0].script
    return f"Run {script}_cache_latents.py as usual, and skip {script}_cache_text_encoder_outputs.py."


def _settings(stored: StoreView, out: Location | None) -> str:
    folder = f"In musubi-tuner's dataset config, set cache_directory = {json.dumps(str(out), ensure_ascii=False)}"
    update = f"After editing captions, run: {shlex.join(['hachimi', 'update', str(stored.root)])}"
    return "\n".join([*[folder] * bool(out), next_step(stored.family), update])
