"""From what a scan found to a family, and to the encoder for each of its slots."""

import re
from collections.abc import Sequence
from pathlib import PurePath
from typing import NoReturn

from hachimi_ray.checkpoint.fetch.locate import fetch_file_option
from hachimi_ray.checkpoint.formats.folder_layout import LOOSE_FILES
from hachimi_ray.checkpoint.formats.marks import UNSUPPORTED, other_kind
from hachimi_ray.checkpoint.scan import SD2_WIDTH, Contents, Found, scan
from hachimi_ray.checkpoint.stored import StoredEncoder
from hachimi_ray.errors import CheckpointError, InputError, warn_once
from hachimi_ray.families.family import KINDS, Family, Slot
from hachimi_ray.families.registry import DEFAULT_FAMILY, FAMILIES
from hachimi_ray.options import FAMILY_NAMES, ModelOptions
from hachimi_ray.text.dialects.kohya import KOHYA

_REMOTE = f"Of a remote folder's loose files, only {' and '.join(LOOSE_FILES.values())} are fetched."
_NARROWEST = 1024  # no diffusion model has a narrower language model, so such a one is a stand-in for trying things out


def choose_family(contents: Contents, options: ModelOptions) -> Family:
    """--family chooses where the files don't tell, and is refused if they say that they are of another family."""
    name = contents.model.name
    if any(contents.title == title for title, _, _ in UNSUPPORTED):
        raise CheckpointError(
            f"{name} is a {contents.title} model, which is not supported: it reads prompts differently from every "
            f"family that is. Those are {', '.join(FAMILY_NAMES)}."
        )
    found = recognized_family(contents)
    if found and (layers := contents.index.get(found.layers_setting or "")) not in (None, list(found.slots[-1].layers)):
        raise CheckpointError(
            f"{name} takes the layers {layers} of its encoder, and {found.title} takes {list(found.slots[-1].layers)}. "
            "A model that takes others is not supported."
        )
    if not options.family:
        if not found or (contents.is_collection and found.is_assumed and options.encoder_file):
            _refuse_unrecognized(contents, options)
        return found
    if found and options.family in (found.name, found.refines):
        return found
    if found and not contents.is_collection:
        raise InputError(f"{name} is a {found.name} model, not {options.family}. Leave --family out.")
    return FAMILIES[options.family]


def recognized_family(contents: Contents) -> Family | None:
    """The family that the files themselves tell, if any."""
    path, families = contents.model.path, FAMILIES.values()
    if not path.is_dir():
        if contents.title:
            return next((each for each in families if each.title == contents.title), None)
        # Several models use each of T5 and Qwen3, but only one uses them beside the same CLIP encoders.
        told = (each for each in families if each.owns_encoder or (each.language and len(each.slots) > 1))
        return next((each for each in told if set(each.encoders) == contents.kinds), None)
    if contents.is_collection:
        is_usual = contents.kinds <= set(DEFAULT_FAMILY.encoders) and not contents.model.left_out
        told = (each for each in families if each.telling_file and (path / each.telling_file).exists())
        return next(told, DEFAULT_FAMILY if is_usual else None)
    folders, pipeline = contents.folders, contents.index.get("_class_name")
    if named := [each for each in families if re.fullmatch(each.pipelines, contents.class_name)]:
        fitting = [each for each in named if folders.keys() <= _kinds_by_folder(each).keys()]
        return min(fitting, key=lambda each: len(each.slots), default=None)
    for family in families:
        if family.is_assumed and _kinds_by_folder(family) == {name: each.kind for name, each in folders.items()}:
            return family
        slot = family.slots[-1]
        is_telling = family.owns_encoder or (family.language and slot.number > 1)
        if is_telling and not pipeline and slot.folder() in folders and folders[slot.folder()].kind == slot.kind:
            return family
    return None


def default_length(family: Family, contents: Contents, options: ModelOptions) -> int:
    """The default of --max-length. diffusers has one for the whole family, where other tools tell its models apart."""
    is_as_in_diffusers = contents.model.path.is_dir() and options.dialect != KOHYA.name
    return (contents.lacks_guidance and not is_as_in_diffusers and family.unguided_length) or family.max_length


def _kinds_by_folder(family: Family) -> dict[str, str]:
    return {slot.folder(): slot.kind for slot in family.slots}


def _refuse_unrecognized(contents: Contents, options: ModelOptions) -> NoReturn:
    model, kinds = contents.model, contents.kinds
    others = kinds - set(DEFAULT_FAMILY.encoders)
    if others or options.encoder_file or (contents.is_collection and model.left_out):
        held = f"holds {_titles(kinds)}, and " if kinds else ""
        unseen = f" {_REMOTE}" * bool(contents.is_collection and model.left_out)
        raise InputError(
            f"{model.name} {held}does not say which kind of model it is for.{unseen} "
            f"Pass --family: {' or '.join(each.name for each in _offered(contents, options))}."
        )
    if not model.path.is_dir():
        raise other_kind(model.name, contents.keys)
    if pipeline := contents.index.get("_class_name"):
        titles = (each.title for each in FAMILIES.values() if re.fullmatch(each.pipelines, contents.class_name))
        more = f", as it has more encoders than {title}" if (title := next(titles, None)) else ""
        raise CheckpointError(
            f"{model.name} is a {pipeline} whose text encoding is not known{more}. If that is the same as in a "
            "supported family, pass --family."
        )
    folders = " and ".join(f"{name}/" for name in contents.folders) or "no text_encoder/"
    raise CheckpointError(f"{model.name} has {folders}, and does not say which kind of model it is for. Pass --family.")


def _titles(kinds: set[str]) -> str:
    return " and ".join(sorted(KINDS[kind].title for kind in kinds))


def _offered(contents: Contents, options: ModelOptions) -> list[Family]:
    """The families that have all their encoders here, or else those that could use what is here."""
    kinds, families = contents.kinds, [each for each in FAMILIES.values() if not each.refines]
    whole = [each for each in families if set(each.encoders) <= kinds]
    if whole and not options.encoder_file and not contents.model.left_out:
        fitting = [each for each in whole if any(_fits(each.slots[-1], found) for found in contents.encoders)]
        if not fitting:  # don't offer what would then be refused
            refuse_other_size(whole[0], contents, find_encoders(whole[0], contents, ()), ())
        return fitting or whole
    others = kinds - set(DEFAULT_FAMILY.encoders)
    return [each for each in families if not others or others & set(each.encoders)]


def find_encoders(family: Family, contents: Contents, named_files: Sequence[str]) -> list[StoredEncoder]:
    """The family's encoders. One in a file that the user named comes before the model's own."""
    named = [each for text in named_files for each in _named(family, text)]
    model, found = contents.model, []
    # Among loose files, an encoder that is not found may only have been overlooked.
    is_searched = contents.is_collection and {each.kind for each in named} != set(family.encoders[:-1])
    for slot in family.slots:
        if chosen := [each for each in named if each.kind == slot.kind]:
            found.append(_only(chosen, slot, "--encoder-file names"))
        elif own := _own(family, contents, slot):
            found.append(_only(own, slot, f"{model.name} has"))
        elif slot.optional and not is_searched:
            warn_once(
                f"{model.name} has no {slot.title} encoder, so its rows are zeros, as in diffusers without "
                "one. To use one, name it with --encoder-file."
            )
        else:
            raise CheckpointError(_lacking(family, contents, slot))
    _refuse_other_clip(found, contents)
    for problem in contents.unread:
        warn_once(f"A file was left out of the search for encoders. {problem}")
    return found


def refuse_other_size(
    family: Family, contents: Contents, encoders: Sequence[StoredEncoder], named_files: Sequence[str]
) -> None:
    """Raise if the language model is not the one that the family's transformer takes, which it would not notice."""
    if contents.index and not named_files and recognized_family(contents) is FAMILIES[family.name]:
        return  # a pipeline's own encoder fits its transformer
    for encoder in encoders:
        slot, width = encoder.slot, encoder.config.width
        if not _takes_width(slot, width):
            raise CheckpointError(
                f"{encoder.origin} is a {slot.title} that is {width} wide, and {family.title}'s is "
                f"{' or '.join(map(str, _widths(slot)))}. It belongs to another model. Use {family.title}'s own."
            )


def _widths(slot: Slot) -> tuple[int, ...]:
    return slot.widths or (KINDS[slot.kind].width,)


def _takes_width(slot: Slot, width: object) -> bool:
    return slot.is_clip or not isinstance(width, int) or width < _NARROWEST or width in _widths(slot)


def _fits(slot: Slot, found: Found) -> bool:
    return found.kind == slot.kind and _takes_width(slot, found.width)


def _named(family: Family, text: str) -> list[Found]:
    file = fetch_file_option(text, "--encoder-file")
    contents = scan(file)
    if found := [each for each in contents.encoders if each.kind in family.encoders]:
        return found
    wanted = " or ".join(slot.title for slot in family.slots)
    held = f" It holds {_titles(contents.kinds)}." if contents.kinds else ""
    raise CheckpointError(f"--encoder-file {file.name} does not hold an encoder of {family.title}: {wanted}.{held}")


def _own(family: Family, contents: Contents, slot: Slot) -> list[Found]:
    found = [each for each in contents.encoders if each.kind == slot.kind]
    if _takes_usual_files(family, contents):
        found = [each for each in found if PurePath(each.name).name.lower() == LOOSE_FILES[slot.kind]]
    found = [each for each in found if _fits(slot, each)] or found  # a folder may have Qwen3 in several sizes
    return found or [each for name, each in contents.folders.items() if name == slot.folder()]


def _takes_usual_files(family: Family, contents: Contents) -> bool:
    """A folder may be taken for this family unasked, so among its files only those with the usual names count."""
    return contents.model.path.is_dir() and family.is_assumed


def _only(found: list[Found], slot: Slot, subject: str) -> StoredEncoder:
    if len(found) > 1:
        raise CheckpointError(
            f"{subject} {len(found)} {slot.title} encoders: {', '.join(each.name for each in found)}. "
            "Name the one to use with --encoder-file."
        )
    return found[0].open(slot)


def _lacking(family: Family, contents: Contents, slot: Slot) -> str:
    model = contents.model
    sentences = [f"{model.name} has no {slot.title} encoder, which {family.title} needs."]
    if family.is_assumed and contents.is_collection:
        sentences.append(f"It has no {LOOSE_FILES[slot.kind]} that holds one, and no {slot.folder()}/.")
        wholes = [
            each.name for each in contents.encoders if PurePath(each.name).name.lower() not in LOOSE_FILES.values()
        ]
        sentences += [f"For a single-file checkpoint, name the file, such as {name}." for name in wholes[:1]]
        sentences.append("For a model of another family, pass --family.")
    sentences.append("To add it, name its file with --encoder-file.")
    return " ".join([*sentences, *contents.unread, *[_REMOTE] * bool(contents.is_collection and model.left_out)])


def _refuse_other_clip(encoders: Sequence[StoredEncoder], contents: Contents) -> None:
    """The CLIP encoders all have the same tensors, so one in another's place would load."""
    by_kind = {encoder.slot.kind: encoder for encoder in encoders}
    if len(encoders) == 1 and encoders[0].slot.is_clip and encoders[0].config.width == SD2_WIDTH:
        raise CheckpointError(f"{encoders[0].origin} has the encoder of Stable Diffusion 2, which is not supported.")
    small, large = by_kind.get("clip_l"), by_kind.get("clip_g")
    if contents.is_collection and small and large and small.config.width >= large.config.width:
        raise CheckpointError(
            f"{large.origin} is not bigG, which is wider than the encoder in {small.origin}. "
            "Check the two files' names."
        )
