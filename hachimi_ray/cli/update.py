"""`hachimi update`."""

import functools
from typing import Annotated, Any

import typer

from hachimi_ray.cli.extract import AsJson, run_and_report
from hachimi_ray.cli.flags import with_typed
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions


@with_typed(ModelOptions, InputOptions, RunOptions, hidden=True)
def command(
    store: Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URI.")],
    typed: dict[str, Any],
    as_json: AsJson = False,
) -> None:
    """Bring a store and its exports up to date, after you have edited its inputs.

    It repeats the last `hachimi extract` with the same inputs, model and options, from any folder, and then each
    `hachimi export` that was made from the store.

    It also takes every option of `hachimi extract`, such as --dry-run, --verify, --no-exports or --model. One that
    you pass replaces the recorded value.
    """
    from hachimi_ray.batch.update import update_store

    run_and_report(functools.partial(update_store, store, typed), as_json)
