"""`hachimi extract`."""

from typing import TYPE_CHECKING, Annotated

import typer

from hachimi_ray.cli.console import stop_signals_interrupt
from hachimi_ray.cli.flags import with_options
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions

if TYPE_CHECKING:
    from hachimi_ray.batch.run import Summary


@with_options
def command(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Prompt files, folders of captioned images, glob patterns or URIs."),
    ],
    out: Annotated[
        str, typer.Option(metavar="STORE", help="The store to write: a folder, or a URI such as s3://bucket/name.")
    ],
    model: ModelOptions,
    reading: InputOptions,
    run: RunOptions,
) -> None:
    """Encode prompts and save their embeddings in a store.

    A store is a folder on disk or on object storage. Only prompts that it does not have yet are encoded, so you
    can run the same command again to resume an interrupted run, or to update the store after editing the prompts.
    """
    from hachimi_ray.batch.run import run_extract
    from hachimi_ray.cli.progress import show_progress

    try:
        with stop_signals_interrupt(), show_progress() as on_progress:
            summary = run_extract(inputs, out, model, reading, run, on_progress=on_progress, edits_in_process=True)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Stopped. The finished shards are kept. Run the same command to resume.") from None
    print(describe(summary))


def describe(summary: "Summary") -> str:
    from rich.filesize import decimal

    dry = summary.version is None
    state = (
        "dry run, nothing written" if dry else f"version {summary.version}{'' if summary.committed else ', unchanged'}"
    )
    rate = f", {summary.steady_rate:,.2f} windows per second while encoding" if summary.steady_rate else ""
    cut = (
        f"  (over {summary.max_tokens} tokens; a higher {summary.length_flag} keeps more)" if summary.truncated else ""
    )
    lines = {
        "rows": f"{summary.rows:,}",
        "to encode" if dry else "encoded": f"{summary.encoded:,}",
        "reused": f"{summary.reused:,}",
        "duplicate": f"{summary.duplicate:,}",
        "truncated": f"{summary.truncated:,}{cut}",
        "skipped": f"{summary.skipped:,}  (`hachimi inspect` lists them)" if summary.skipped else "",
        "disk needed" if dry else "written": decimal(summary.bytes),
        "time": "" if dry else f"{summary.seconds:,.1f} s{rate}",
    }
    return "\n".join([f"{summary.out}: {state}", *(f"  {name:<12}{value}" for name, value in lines.items() if value)])
