"""Turns the option dataclasses into command-line flags."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Annotated, Any, get_origin

import typer

from hachimi_ray.options import Options, flag_name


def one_of(choices: Sequence[object]) -> dict[str, Any]:
    """Return `typer.Option` arguments that list and autocomplete the choices. The library validates the value."""
    words = [str(choice) for choice in choices]
    return {"metavar": "|".join(words), "autocompletion": lambda: words}


def _parameter(field: dataclasses.Field[Any]) -> inspect.Parameter:
    repeated = get_origin(field.type) is tuple
    flag = typer.Option(
        flag_name(field.name),
        help=field.metadata["help"],
        show_default=bool(field.default),
        **(one_of(choices) if (choices := field.metadata["choices"]) else {"metavar": field.metadata["metavar"]}),
    )
    kind = list[str] | None if repeated else field.type
    return inspect.Parameter(
        field.name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None if repeated else field.default,
        annotation=Annotated[kind, flag],
    )


def with_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each parameter that is annotated with an `Options` class by a flag for each of its fields."""
    groups: dict[str, type[Options]] = {}
    parameters = []
    for name, parameter in inspect.signature(command, eval_str=True).parameters.items():
        if isinstance(parameter.annotation, type) and issubclass(parameter.annotation, Options):
            groups[name] = parameter.annotation
            parameters += [_parameter(field) for field in dataclasses.fields(parameter.annotation)]
        else:
            parameters.append(parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY))

    @functools.wraps(command)
    def expanded(**flags: Any) -> None:
        for name, cls in groups.items():
            flags[name] = cls(**{field.name: flags.pop(field.name) for field in dataclasses.fields(cls)})
        command(**flags)

    expanded.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    expanded.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return expanded
