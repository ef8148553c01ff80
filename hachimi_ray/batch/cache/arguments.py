"""What a trainer's config decides, and how the trainers' modules find their model."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from hachimi_ray.checkpoint.fetch.locate import Fetched, fetch_model
from hachimi_ray.checkpoint.formats.folder_layout import QUANTIZED_INDEX, WEIGHT_SUFFIXES
from hachimi_ray.checkpoint.matching import choose_family
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.checkpoint.scan import Contents, scan
from hachimi_ray.errors import InputError
from hachimi_ray.families.family import Family
from hachimi_ray.location import redact
from hachimi_ray.options import ModelOptions, flag_name
from hachimi_ray.prompts.formats.configs import Config

T = TypeVar("T")


@dataclass(frozen=True)
class Arguments:
    """Those of `extract` and `export`."""

    model: ModelOptions
    family: Family
    variants: int | None = None
    max_tokens: int | None = None
    length_setting: str = ""  # what keeps more of a long caption, if the trainer can read more
    needs_launcher: list[str] = field(default_factory=list)  # the settings that change a caption during training
    notes: list[str] = field(default_factory=list)  # what the user must know before training


def setting(config: Config, name: str, kind: type[T]) -> list[T]:
    """The values of a training config's setting, which may be a list, a single value or absent."""
    value = config.settings.get(name, [])
    values = value if isinstance(value, list) else [value]
    if not all(type(each) is kind or (type(each), kind) == (int, float) for each in values):
        wanted = {str: "text", float: "numbers", bool: "true or false"}[kind]
        raise InputError(f"{config.files[0]}: {name} takes {wanted}.")
    return values


def existing_path(config: Config, name: str, path: str, fix: str) -> str:
    """Where the path in this setting leads. A hub id stays as it is."""
    if (found := config.locate(path)).exists():
        return path if found.has_settings else str(found)
    if path.count("/") == 1 and not path.startswith((".", "/")) and not path.endswith(WEIGHT_SUFFIXES):
        return path
    raise InputError(f"{config.files[0]} has the {name} {redact(path)}, which does not exist. Correct it{fix}.")


def find_family(options: ModelOptions, supported: Collection[str], trainer: str) -> tuple[Family, Contents | None]:
    """The model's family, and what it holds. None stands for a quantized folder, whose encoders are final."""

    def vetted(family: Family) -> Family:
        if family.name not in supported:
            raise InputError(
                f"{redact(options.model)} is a {family.name} model. The caches of {trainer} are written for "
                f"{', '.join(supported)}. If this is one of those, pass its --family."
            )
        return family

    def vet(index: Fetched) -> None:
        vetted(choose_family(scan(index), options))

    model = fetch_model(options.model, "--model", vet=vet)
    if (model.path / QUANTIZED_INDEX).exists():
        return vetted(open_checkpoint(options).family), None
    contents = scan(model)
    return vetted(choose_family(contents, options)), contents


def refuse_other_values(given: Mapping[str, Any], trainers: Mapping[str, Any], reason: str) -> None:
    """Raises if the user gave one of these options another value than the trainer has."""
    for name, value in trainers.items():
        if given.get(name, value) not in (None, value):
            raise InputError(f"{flag_name(name)} would give other embeddings than {reason}. Leave it out.")
