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


def _parameter(field: dataclasses.Field[Any], *, hidden: bool = False, show_default: bool = True) -> inspect.Parameter:
    repeated = get_origin(field.type) is tuple
    flag = typer.Option(
        flag_name(field.name),
        help=field.metadata["help"],
        hidden=hidden,
        show_default=show_default and bool(field.default),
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

    return _with_parameters(expanded, parameters)


def with_typed(
    *groups: type[Options], hidden: bool = False, only: Sequence[str] = (), show_default: bool = True
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Replace the parameter `typed` by the groups' flags, or `only` some. It receives those that the user typed."""
    fields = [field for group in groups for field in dataclasses.fields(group) if field.name in only or not only]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def expanded(context: typer.Context, **flags: Any) -> None:
            values = {field.name: flags.pop(field.name) for field in fields}
            sources = {name: context.get_parameter_source(name) for name in values}
            typed = [name for name, source in sources.items() if source and source.name == "COMMANDLINE"]
            command(**flags, typed={name: values[name] for name in typed})

        own = [each for each in inspect.signature(command, eval_str=True).parameters.values() if each.name != "typed"]
        own.append(inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))
        parameters = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in own]
        parameters += [_parameter(field, hidden=hidden, show_default=show_default) for field in fields]
        return _with_parameters(expanded, parameters)

    return decorate


def _with_parameters(command: Callable[..., None], parameters: list[inspect.Parameter]) -> Callable[..., None]:
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command
