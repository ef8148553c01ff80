"""The `hachimi` command. Each subcommand has its own module."""

import atexit
import functools
import gc as collector  # `gc` is a command, whose module takes that name here
import importlib
import os
import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import hachimi_ray
from hachimi_ray.cli.console import INTERRUPTED, run_guarded

COMMANDS = ("cache", "extract", "update", "serve", "inspect", "export", "quantize", "check", "hardware", "gc")
_START_UP_SECONDS = 10
_URI = re.compile(r"\w[\w+.-]*://\S+?(?=[')]?\.?(\s|$))")  # without the quote or bracket around it


def _show_version(asked: bool) -> None:
    if asked:
        print(f"hachimi {hachimi_ray.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compute the text embeddings of SDXL, FLUX.1, Wan and other models, in bulk for training or as an HTTP service.

    To train with kohya's sd-scripts or musubi-tuner, start with `hachimi cache CONFIG`. Otherwise, start with
    `hachimi extract prompts.txt --out store`, which saves the embeddings in a folder called a store.
    """


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def guarded(**arguments: Any) -> None:
        run_guarded(lambda: command(**arguments))

    return guarded


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """A usage error repeats the argument, which may be a URI with a secret."""
        try:
            return super().invoke(ctx)
        except Exception as error:  # Typer does not export the class of its usage errors
            if hasattr(error, "format_message") and "://" in (message := vars(error)["message"]):
                from hachimi_ray.location import redact

                vars(error)["message"] = _URI.sub(lambda found: redact(found[0]), message)
            raise


def build_app(names: Sequence[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(cls=_Commands, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in names:
        app.command(name)(_guarded(importlib.import_module(f"{__name__}.{name}").command))
    return app


def _spare_the_collector() -> None:
    """Imports create a million objects that stay, and collections would free none of them, at start-up or at exit."""
    restore = threading.Timer(_START_UP_SECONDS, collector.set_threshold, collector.get_threshold())
    restore.daemon = True
    restore.start()  # later garbage may hold large tensors
    collector.set_threshold(200_000)
    atexit.register(collector.freeze)


def main(arguments: Sequence[str] | None = None) -> None:
    """Without `arguments`, this is the program itself, and may tune the interpreter for a short life."""
    if arguments is None:
        _spare_the_collector()
    first = (sys.argv[1:] if arguments is None else arguments)[:1]
    try:
        build_app([name for name in COMMANDS if name in first] or COMMANDS)(arguments, prog_name="hachimi")
    except SystemExit as stop:
        if arguments is None and stop.code == INTERRUPTED:
            # The command has cleaned up. Python would now wait for the encoder's threads, whose batch can take minutes.
            sys.stdout.flush()
            os._exit(INTERRUPTED)
        raise
