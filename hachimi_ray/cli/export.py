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
            help="The trainer or file format to export for.",
            **one_of(("files", "kohya", "simpletuner", "webdataset", "parquet")),
        ),
    ],
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="The folder or URI to write to. The default is STORE/exports/FORMAT, except that kohya's files go "
            "next to the images.",
        ),
    ] = None,
    max_tokens: Annotated[
        int | None,
        typer.Option(
            help="Truncate or pad every caption to this many tokens. The default is 75 for kohya and SimpleTuner. "
            "Other formats keep the stored length.",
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
            help="Export what the store holds, without checking whether the captions have been edited since.",
        ),
    ] = False,
) -> None:
    """Export a store in the format that your trainer reads.

    If you run it again, it writes only the files that have changed.
    """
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
