"""What is public keeps working. Lines may be added to surface.txt, and none may go or change."""

import dataclasses
import inspect
from pathlib import Path
from unittest import mock

import typer

import hachimi_ray
from hachimi_ray import hardware
from hachimi_ray.cli import build_app
from hachimi_ray.conditioning import Conditioning
from hachimi_ray.families.registry import SDXL
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from hachimi_ray.serve.http.routes import create_api
from hachimi_ray.serve.options import ServeOptions
from hachimi_ray.text.dialects.registry import dialect_named


def parameters(name, function):
    for position, parameter in enumerate(inspect.signature(function).parameters.values()):
        place = f" #{position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
        if parameter.name != "self":
            yield f"{name}({parameter.name}{default}){place}"


def python_names():
    public = {name: getattr(hachimi_ray, name) for name in hachimi_ray.__all__}
    public |= {f"hardware.{name}": getattr(hardware, name) for name in hardware.__all__}
    for name, thing in (public | {"Conditioning": Conditioning}).items():
        yield name
        if thing not in (hachimi_ray.HachimiError, hachimi_ray.Encoder):  # users don't construct these
            yield from parameters(name, thing)
        for member in vars(thing) if inspect.isclass(thing) else ():
            if not member.startswith("_"):
                yield f"{name}.{member}"
                if callable(value := getattr(thing, member)):
                    yield from parameters(f"{name}.{member}", value)
    for options in (ModelOptions, InputOptions, RunOptions, ServeOptions):
        for field in dataclasses.fields(options):
            yield f"option {field.name}={field.default!r}"
            yield from (f"option {field.name} takes {choice}" for choice in field.metadata["choices"])
    # The dialect chooses this when it is not given, and the default dialect must choose as before.
    yield f"option max_windows={dialect_named(ModelOptions().dialect).window_limit(ModelOptions().max_windows)}"
    yield f"option layer={SDXL.slots[0].layer}"  # likewise the family


def flags():
    root = typer.main.get_command(build_app())
    for name, command in {"": root, **root.commands}.items():
        yield from (" ".join(f"hachimi {name} {flag}".split()) for each in command.params for flag in each.opts)


def routes():
    app = create_api(mock.MagicMock(options=ServeOptions()))
    description = app.openapi()
    yield from (f"{method.upper()} {path}" for path, methods in description["paths"].items() for method in methods)


def surface():
    return sorted({*python_names(), *flags(), *routes()})


def test_the_public_names_flags_and_routes_are_the_pinned_ones():
    assert surface() == Path(__file__).with_name("surface.txt").read_text().splitlines()


def test_help_and_version_load_neither_torch_nor_ray(hachimi):
    for flag, shown in (("--help", "extract"), ("--version", f"hachimi {hachimi_ray.__version__}")):
        result = hachimi(flag, env={"PYTHONPROFILEIMPORTTIME": "1"})
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert shown in result.stdout and "typer" in imported and not {"torch", "ray"} & imported
