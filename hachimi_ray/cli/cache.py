"""`hachimi cache`."""

import dataclasses
import functools
from typing import Annotated, Any

import typer

from hachimi_ray.cli.extract import AsJson, run_and_report
from hachimi_ray.cli.flags import with_typed
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions

_OPTIONS = (
    *(field.name for field in dataclasses.fields(ModelOptions)),
    *("base_dir", "encoding", "on_error"),
    *("dry_run", "verify", "overwrite", "actors", "gpus_per_actor", "address"),
)


@with_typed(ModelOptions, InputOptions, RunOptions, only=_OPTIONS, show_default=False)
def command(
    config: Annotated[
        str,
        typer.Argument(
            metavar="CONFIG", help="kohya's training config or dataset config, or musubi-tuner's dataset config."
        ),
    ],
    typed: dict[str, Any],
    out: Annotated[
        str | None,
        typer.Option(metavar="STORE", help="The store to keep. The default is NAME.hachimi, beside NAME.toml."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write the text encoder caches that kohya's sd-scripts or musubi-tuner would write for a config.

    The model and its settings come from the config, and what that lacks from the options. Run it again before each
    training: it encodes only what has changed, and follows another checkpoint or setting. For a dataset config
    without --model, the model options of the last run apply.
    """
    from hachimi_ray.batch.cache.run import run_cache

    run_and_report(functools.partial(run_cache, config, out, typed), as_json)
