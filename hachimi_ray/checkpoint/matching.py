"""Finds the encoders that a family needs in a diffusers folder, a single file, or a folder of loose files."""

import contextlib
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

from hachimi_ray.checkpoint.blueprint import CLIP_KINDS, LANGUAGE_WIDTHS, TITLES, Blueprint
from hachimi_ray.checkpoint.configs import TowerName
from hachimi_ray.checkpoint.encoders.config import T5_KINDS, language_kind, read_config
from hachimi_ray.checkpoint.scan import Candidate, Stored, is_telling, language_keys, scan
from hachimi_ray.checkpoint.stored import LanguageKeys, StoredLanguageModel
from hachimi_ray.checkpoint.fetch.locate import Fetched, fetch_file_option
from hachimi_ray.checkpoint.formats.marks import diffusion_model
from hachimi_ray.checkpoint.formats.files import TensorFile, read_json
from hachimi_ray.checkpoint.formats.folder import encoder_files, read_encoder_config, read_tower_folder
from hachimi_ray.checkpoint.formats.folder_layout import MODEL_INDEX, WAN_ENCODER, weight_sets
from hachimi_ray.checkpoint.notices import warn_once
from hachimi_ray.errors import CheckpointError

_REMOTE = "Of a remote folder's loose files, only clip_l.safetensors and clip_g.safetensors are fetched."
_NARROWEST = 1024  # no diffusion model has a narrower language model, so such a one is a stand-in for trying things out
_LOOSE_SUFFIXES = (".safetensors", ".sft", ".pth", ".pt", ".bin", ".ckpt")


def recognizes(blueprint: Blueprint, model: Fetched) -> bool:
    """Whether the model says that it is of this family. Loose CLIP files do not, since several families use them."""
    with contextlib.suppress(CheckpointError):
        if not model.path.is_dir():
            if title := diffusion_model(TensorFile(model.path, model.name).shapes)[0]:
                return title == blueprint.title
            found = _in_file(model)
            kinds, needed = {each.kind for each in found}, set(blueprint.encoders)
            is_whole = kinds == needed or (blueprint.language_optional and kinds == needed - {blueprint.language_kind})
            return is_whole and any(each.is_telling for each in found)
        if pipeline := _index(model).get("_class_name"):
            has_more = (model.path / f"text_encoder_{len(blueprint.encoders) + 1}").is_dir()
            return bool(re.fullmatch(blueprint.pipelines, str(pipeline))) and not has_more
        if (kind := blueprint.language_kind) == "umt5" and (model.path / WAN_ENCODER).exists():
            return True
        if kind:
            config = read_json(model.path / blueprint.folder(kind) / "config.json")
            return language_kind(config) == kind and is_telling(kind, config.get("hidden_size"))
    return False


def refuse_other_size(blueprint: Blueprint, model: Fetched, named_files: Sequence[str]) -> None:
    """Raise if the language model is not the one that the family's transformer takes, which it would not notice."""
    kind = blueprint.language_kind
    if not kind or (_index(model) and not named_files and recognizes(blueprint, model)):
        return  # a pipeline's own encoder fits its transformer
    stored = find_encoders(blueprint, model, named_files).get(kind)
    if stored and _NARROWEST <= stored.config.width != LANGUAGE_WIDTHS[kind]:
        raise CheckpointError(
            f"{stored.origin} is a {TITLES[kind]} that is {stored.config.width} wide, and {blueprint.title}'s is "
            f"{LANGUAGE_WIDTHS[kind]}. It belongs to a model that is not supported. Use {blueprint.title}'s own."
        )


def is_collection(model: Fetched) -> bool:
    """Whether it is a folder of loose files, which may hold the encoders of several families."""
    return model.path.is_dir() and not _index(model) and not any(model.path.glob("text_encoder*/"))


def encoders_in(model: Fetched) -> list[str]:
    """The kinds of encoder in a file or among a folder's loose files, for an error message."""
    with contextlib.suppress(CheckpointError):
        found = _candidates(model)[0]
        return list(dict.fromkeys(each.kind for each in found))
    return []


def find_encoders(blueprint: Blueprint, model: Fetched, named_files: Sequence[str]) -> dict[str, Stored]:
    """Each of the family's encoders by its kind. A file that the user named comes before those of `model`."""
    named = [each for text in named_files for each in _named(blueprint, text)]
    index, is_folder = _index(model), model.path.is_dir()
    is_diffusers = is_folder and any((model.path / blueprint.folder(kind)).is_dir() for kind in blueprint.encoders)
    own: list[Candidate] = []
    unread: list[str] = []
    if not is_diffusers and {each.kind for each in named} != set(blueprint.encoders):
        own, unread = _candidates(model)
    # Among loose files, an encoder that is not found may only have been overlooked.
    is_searched = is_collection(model) and {each.kind for each in named} != set(blueprint.encoders[:-1])
    notes = [*unread, *[_REMOTE] * bool(is_searched and (model.snapshot or "://" in model.name))]
    found: dict[str, Stored] = {}
    for kind in blueprint.encoders:
        folder = blueprint.folder(kind)
        if candidates := [each for each in named if each.kind == kind] or [each for each in own if each.kind == kind]:
            found[kind] = _only(candidates, "--encoder-file names" if candidates[0] in named else f"{model.name} has")
        elif (model.path / folder).is_dir() or index.get(folder) not in (None, [None, None]):
            found[kind] = _from_folder(kind, model.path / folder, f"{model.name.rstrip('/')}/{folder}", blueprint)
        elif kind == blueprint.language_kind and blueprint.language_optional and not is_searched:
            warn_once(
                f"{model.name} has no {TITLES[kind]} encoder, so its rows are zeros, as in diffusers without "
                "one. To use one, name it with --encoder-file."
            )
        else:
            raise CheckpointError(
                f"{model.name} has no {TITLES[kind]} encoder, which {blueprint.title} needs. Name its file "
                f"with --encoder-file. {' '.join(notes)}".strip()
            )
    for problem in unread:
        warn_once(f"A file was left out of the search for encoders. {problem}")
    return found


def _index(model: Fetched) -> dict[str, Any]:
    return read_json(model.path / MODEL_INDEX) if (model.path / MODEL_INDEX).exists() else {}


def _named(blueprint: Blueprint, text: str) -> list[Candidate]:
    fetched = fetch_file_option(text, "--encoder-file")
    if found := [each for each in _in_file(fetched) if each.kind in blueprint.encoders]:
        return found
    wanted = " or ".join(TITLES[kind] for kind in blueprint.encoders)
    raise CheckpointError(f"--encoder-file {fetched.name} does not hold an encoder of {blueprint.title}: {wanted}.")


def _in_file(file: Fetched) -> list[Candidate]:
    """The weights in a language model's own transformers folder are read with its config.json, which says more."""
    folder, origin = file.path.parent, file.name.removesuffix(file.path.name).rstrip("/") or "."
    has_config = weight_sets([file.path.name]) and (folder / "config.json").exists()
    if has_config and (kind := language_kind(config := read_json(folder / "config.json"))):
        opener = partial(_language_folder, folder, origin, file.path.name)
        return [Candidate(kind, origin, is_telling(kind, config.get("hidden_size")), opener)]
    return scan(TensorFile(file.path, file.name))


def _candidates(model: Fetched) -> tuple[list[Candidate], list[str]]:
    """The encoders in a file or in a folder's own files, and what is wrong with those files that can't be read."""
    if not model.path.is_dir():
        return _in_file(model), []
    found, unread = [], []
    for path in sorted(model.path.iterdir()):
        if path.suffix.lower() in _LOOSE_SUFFIXES and not path.name.startswith("."):
            try:
                found += _in_file(Fetched(path, f"{model.name.rstrip('/')}/{path.name}"))
            except CheckpointError as error:
                unread.append(str(error))
    return list({(each.kind, each.name): each for each in found}.values()), unread  # shards give the same one


def _only(candidates: list[Candidate], subject: str) -> Stored:
    if len(candidates) > 1:
        raise CheckpointError(
            f"{subject} {len(candidates)} {TITLES[candidates[0].kind]} encoders: "
            f"{', '.join(each.name for each in candidates)}. Name the one to use with --encoder-file."
        )
    return candidates[0].open()


def _from_folder(kind: str, folder: Path, origin: str, blueprint: Blueprint) -> Stored:
    values = read_encoder_config(folder, origin)
    if kind in CLIP_KINDS:
        if values.get("hidden_size") == 1024:
            raise CheckpointError(f"{origin} is the encoder of Stable Diffusion 2, which is not supported.")
        return read_tower_folder(folder, origin, cast(TowerName, kind))
    if language_kind(values) != kind:
        raise CheckpointError(
            f"{origin} is a {values.get('model_type')} model, but {blueprint.title} needs {TITLES[kind]} there."
        )
    return _language_folder(folder, origin)


def _language_folder(folder: Path, origin: str, member: str | None = None) -> StoredLanguageModel:
    config, files = read_config(read_encoder_config(folder, origin), origin), encoder_files(folder, origin, member)
    kind = config.kind
    keys = next(language_keys(files), None) or LanguageKeys("t5" if kind in T5_KINDS else "qwen", "", files)
    if (keys.scheme == "qwen") == (kind in T5_KINDS):
        raise CheckpointError(f"The weights in {origin} are not those of its config.json. Download it again.")
    return StoredLanguageModel(config, keys, origin)
