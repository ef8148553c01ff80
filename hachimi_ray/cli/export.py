"""`hachimi export`."""

from typing import Annotated

import typer

from hachimi_ray.cli.flags import one_of


def command(
    store: Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URI.")],
    format: Annotated[
        str,
        typer.Option(
            "--format",
            help="What will read the files.",
            **one_of(("files", "kohya", "simpletuner", "webdataset", "parquet")),
        ),
    ],
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="By default STORE/exports/FORMAT, or for kohya beside the images."),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            help="Cut or pad every caption to this length. By default 75 for kohya and SimpleTuner, else as stored.",
            **one_of((75, 150, 225)),
        ),
    ] = None,
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Write every file again, and replace those of other stores and programs."),
    ] = False,
    as_stored: Annotated[
        bool, typer.Option("--as-stored", help="Export the stored captions without comparing them with the inputs.")
    ] = False,
) -> None:
    """Write a store in a trainer's format. Run again, it writes only what changed."""
    from rich.console import Console
    from rich.filesize import decimal
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn, TransferSpeedColumn

    from hachimi_ray.exports.export import export

    console = Console(stderr=True)
    columns = ("Exporting", BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        outcome, plan = export(
            store,
            format,
            out,
            max_tokens=max_tokens,
            overwrite=overwrite,
            as_stored=as_stored,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    typer.echo(
        f"{outcome.written:,} written ({decimal(outcome.bytes)}), {outcome.unchanged:,} unchanged, "
        f"{outcome.removed:,} removed in {', '.join(map(str, plan.folders))}"
    )
    typer.echo(plan.settings)
