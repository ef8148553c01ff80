"""`hachimi update`."""

import gc
import sys
from typing import Annotated, Any

import typer

from hachimi_ray.cli import export, extract
from hachimi_ray.cli.console import stop_signals_interrupt
from hachimi_ray.cli.flags import with_changes
from hachimi_ray.errors import HachimiError
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions


@with_changes(ModelOptions, InputOptions, RunOptions)
def command(
    store: Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URI.")],
    changes: dict[str, Any],
) -> None:
    """Bring a store and its exports up to date, after you have edited its inputs.

    It repeats the last `hachimi extract` with the same inputs, model and options, from any folder, and then each
    `hachimi export` that was made from the store.

    It also takes every option of `hachimi extract`, such as --dry-run, --verify, --model or --address. One that you
    pass replaces the recorded value.
    """
    gc.set_threshold(50_000)  # at the default, a tenth of a small update goes to collections that free nothing
    from hachimi_ray.batch.refresh import exports_to_refresh, refresh_export
    from hachimi_ray.batch.update import update_store
    from hachimi_ray.cli.progress import show_progress

    try:
        with stop_signals_interrupt():
            with show_progress() as on_progress:
                root, store_id, summary = update_store(store, changes, on_progress=on_progress, edits_in_process=True)
            print(extract.describe(summary), flush=True)
            failed = []
            for record in [] if changes.get("no_exports") else exports_to_refresh(root, store_id):
                if changes.get("dry_run"):
                    print(f"Would refresh: {record.command(root)}")
                    continue
                try:
                    with export.show_progress() as progress:
                        result, plan = refresh_export(root, record, changes, progress)
                    print(f"{record.format}: {export.describe(result, plan)}", flush=True)
                except (HachimiError, OSError) as error:  # the other exports should not stay outdated because of it
                    print(f"Error in the {record.format} export: {error}", file=sys.stderr)
                    failed.append(f"\n  {record.command(root)}\n  To forget it, delete {record.file(root)}")
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Stopped. The finished files are kept. Run the same command to resume.") from None
    if failed:
        raise HachimiError(f"The store is up to date, but {len(failed)} export(s) are not:{''.join(failed)}")
