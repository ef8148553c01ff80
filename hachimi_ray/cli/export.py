"""`hachimi export`."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from hachimi_ray.cli.console import stop_signals_interrupt
from hachimi_ray.cli.flags import one_of
from hachimi_ray.errors import InputError

if TYPE_CHECKING:
    from hachimi_ray.exports.plan import ExportPlan
    from hachimi_ray.exports.sync import ExportResult, ProgressCallback


def command(
    store: Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URI.")],
    format: Annotated[
        str,
        typer.Option(
            "--format",
            help="The trainer or file format to export for.",
            **one_of(("files", "kohya", "musubi", "ai-toolkit", "simpletuner", "webdataset", "parquet")),
        ),
    ],
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="The folder or URI to write to. The default is STORE/exports/FORMAT, except that the files of "
            "kohya and ai-toolkit go next to the images, and those of musubi-tuner's config to its cache folders.",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            help="For SDXL and SD 1.5, truncate or pad every caption to this many tokens. The default is the last "
            "value for this format and folder, or else 75 for kohya, ai-toolkit and SimpleTuner, and the stored length "
            "for other formats.",
            **one_of((75, 150, 225)),
        ),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Rewrite every file, and replace files that other stores or programs wrote."),
    ] = False,
    as_stored: Annotated[
        bool,
        typer.Option(
            "--as-stored",
            help="Export what the store holds, without checking whether the captions have been edited since. "
            "It also lets a trainer's cache hold prompt weights.",
        ),
    ] = False,
    address: Annotated[
        str | None,
        typer.Option(
            "--address",
            metavar="ADDRESS",
            help="Write the files on this Ray cluster. `auto` finds the one on this machine, and `local` starts one. "
            "By default, this process writes them.",
        ),
    ] = None,
) -> None:
    """Export a store in the format that your trainer reads.

    If you run it again, it writes only the files that have changed. Each `hachimi extract` or `hachimi update` on
    the store runs it again for you.
    """
    from hachimi_ray.batch.export import run_export
    from hachimi_ray.exports.export import BESIDE_IMAGES
    from hachimi_ray.location import Location
    from hachimi_ray.store.record import describe_copied_input

    checks_own_folder = out is not None and format in BESIDE_IMAGES
    if not (as_stored or checks_own_folder) and (problem := describe_copied_input(Location(store))):
        raise InputError(f"{problem} To export the store's captions as they are, pass --as-stored.")
    with stop_signals_interrupt(), show_progress() as progress:
        options = {"max_tokens": max_tokens, "overwrite": overwrite, "as_stored": as_stored, "progress": progress}
        result, plan = run_export(store, format, out, address=address, **options)
    typer.echo(describe(result, plan))
    typer.echo(plan.settings)


@contextlib.contextmanager
def show_progress() -> Iterator["ProgressCallback"]:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    console = Console(stderr=True)
    columns = ("Exporting", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def describe(result: "ExportResult", plan: "ExportPlan") -> str:
    from rich.filesize import decimal

    from hachimi_ray.exports.plan import examples

    return (
        f"{result.written:,} written ({decimal(result.bytes)}), {result.unchanged:,} unchanged, "
        f"{result.removed:,} removed in {examples(plan.folders)} ({result.family} embeddings of {result.model})"
    )
