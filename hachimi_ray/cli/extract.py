"""`hachimi extract`."""

import contextlib
import dataclasses
import functools
import json
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hachimi_ray.cli import export
from hachimi_ray.cli.console import stop_signals_interrupt
from hachimi_ray.cli.flags import with_typed
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions, fill

if TYPE_CHECKING:
    from hachimi_ray.batch.run import Summary

AsJson = Annotated[bool, typer.Option("--json", help="Print the summary as one JSON object.")]


@with_typed(ModelOptions, InputOptions, RunOptions)
def command(
    inputs: Annotated[
        list[str],
        typer.Argument(metavar="INPUT...", help="Prompt files, folders of captioned images, glob patterns or URIs."),
    ],
    out: Annotated[
        str, typer.Option(metavar="STORE", help="The store to write: a folder, or a URI such as s3://bucket/name.")
    ],
    typed: dict[str, Any],
    as_json: AsJson = False,
) -> None:
    """Encode prompts and save their embeddings in a store.

    A store is a folder on disk or on object storage. Only prompts that it does not have yet are encoded, so you
    can run the same command again to resume an interrupted run, or to update the store and its exports after editing
    the prompts.
    """
    groups = fill(typed, ModelOptions, InputOptions, RunOptions)
    from hachimi_ray.batch.run import run_extract

    run_and_report(functools.partial(run_extract, inputs, out, *groups, explicit=list(typed)), as_json)


def run_and_report(run: Callable[..., "Summary"], as_json: bool) -> None:
    """Show the run's progress, and print its summary even if an export fails."""
    from hachimi_ray.batch.run import StaleExportsError
    from hachimi_ray.cli.console import show_progress

    def report(summary: "Summary") -> None:
        print(json.dumps(dataclasses.asdict(summary)) if as_json else describe(summary), flush=True)

    def export_progress() -> contextlib.AbstractContextManager[Any]:
        encoding.close()  # a terminal shows one bar at a time
        return export.show_progress()

    try:
        # What Ray and other libraries print is no part of the result.
        with stop_signals_interrupt(), contextlib.redirect_stdout(sys.stderr), contextlib.ExitStack() as encoding:
            on_progress = encoding.enter_context(show_progress())
            summary = run(on_progress=on_progress, export_progress=export_progress, in_process=True)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("Stopped. The finished shards are kept. Run the same command to resume.") from None
    except StaleExportsError as error:
        report(error.summary)
        raise
    report(summary)


def describe(summary: "Summary") -> str:
    from rich.filesize import decimal

    from hachimi_ray.batch.run import BESIDE_DATA
    from hachimi_ray.text.windows import CLIP_ALONE

    dry = summary.version is None
    change = (
        "" if summary.changed else ", rows unchanged, new arguments recorded" if summary.committed else ", unchanged"
    )
    state = "dry run, nothing written" if dry else f"version {summary.version}{change}"
    rate = f", {summary.steady_rate:,.2f} windows per second while encoding" if summary.steady_rate else ""
    advice = f"; a higher {summary.length_flag} keeps more" if summary.length_flag else ""
    longer = f"over {summary.max_tokens} tokens{advice}"
    reasons = [longer] if summary.truncated > summary.clip_truncated else []
    reasons += [f"{summary.clip_truncated:,} {CLIP_ALONE}"] if summary.clip_truncated else []
    cut = f"  ({'; '.join(reasons)})" if reasons else ""
    lines = {
        "family": summary.family,
        "model": summary.model,
        "rows": f"{summary.rows:,}",
        "to encode" if dry else "encoded": f"{summary.encoded:,}",
        "reused": f"{summary.reused:,}",
        "duplicate": f"{summary.duplicate:,}",
        "truncated": f"{summary.truncated:,}{cut}",
        "skipped": f"{summary.skipped:,}  (`hachimi inspect` lists them)" if summary.skipped else "",
        "disk needed" if dry else "written": decimal(summary.bytes),
        "time": "" if dry else f"{summary.seconds:,.1f} s{rate}",
    }
    shown = [f"{summary.out}: {state}", *(f"  {name:<12}{value}" for name, value in lines.items() if value)]
    for each in summary.exports:
        where = each.out or BESIDE_DATA
        if each.status == "due":
            shown.append(f"Would refresh the {each.format} export in {where}")
        elif each.status == "refreshed":
            shown.append(
                f"{each.format}: {each.written:,} written ({decimal(each.bytes)}), {each.unchanged:,} unchanged, "
                f"{each.removed:,} removed in {where}"
            )
    return "\n".join(shown)
