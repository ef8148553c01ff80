"""`hachimi inspect`."""

from typing import Annotated

import typer


def command(
    store: Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URI.")],
    verify: Annotated[bool, typer.Option("--verify", help="Read every file and check its checksum.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the summary as JSON.")] = False,
    html: Annotated[
        str | None, typer.Option("--html", metavar="FILE", help="Also write a report as a self-contained HTML page.")
    ] = None,
) -> None:
    """Show what a store contains, and check it for damage.

    The exit status is 1 if the store is damaged.
    """
    import json

    from hachimi_ray.errors import DamageError, InputError
    from hachimi_ray.location import Location, redact
    from hachimi_ray.report.page import render
    from hachimi_ray.report.summary import as_text, summarize
    from hachimi_ray.store.manifest import read_manifest
    from hachimi_ray.store.record import repair_advice
    from hachimi_ray.store.write.encoder_record import REPAIR_CALIBRATION

    if html is not None and not redact(html).lower().endswith((".html", ".htm")):
        raise InputError(f"--html takes a file name that ends in .html, such as report.html, not {redact(html)!r}.")
    root = Location(store)
    manifest = read_manifest(root)
    summary = summarize(root, manifest, verify=verify)
    typer.echo(json.dumps(summary, indent=2) if as_json else as_text(root, manifest, summary))
    if html is not None:
        page, file = render(root, manifest, summary).encode(errors="replace"), Location(html)
        try:
            file.write(page)
        except OSError as error:
            raise InputError(f"Can't write {file}: {error.strerror or error}. Give --html another path.") from None
        typer.echo(f"Wrote {file}", err=True)
    if damage := summary["damage"]:
        calibration = manifest.encoder.calibration
        uncalibrated = calibration and any(entry["path"] == str(root / calibration) for entry in damage)
        raise DamageError(
            f"{len(damage):,} file(s) of the store are damaged; {damage[0]['path']} {damage[0]['problem']}. "
            + (REPAIR_CALIBRATION if uncalibrated else f"{repair_advice(root, manifest)} to repair it.")
        )
