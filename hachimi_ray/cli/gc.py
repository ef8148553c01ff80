"""`hachimi gc`."""

from typing import Annotated

import typer


def command(
    store: Annotated[str, typer.Argument(metavar="STORE", help="A folder or URI.")],
    keep: Annotated[int, typer.Option(min=1, metavar="N", help="Keep what the last N versions use.")] = 2,
    yes: Annotated[bool, typer.Option("--yes", help="Remove the files. Without it they are only listed.")] = False,
) -> None:
    """Remove shards, tables and versions that are no longer used."""
    from rich.filesize import decimal

    from hachimi_ray.location import Location
    from hachimi_ray.store.write.gc import collect

    garbage = collect(Location(store), keep=keep, delete=yes)
    for file in garbage:
        print(file.path)
    total = f"{len(garbage):,} file{'s' * (len(garbage) != 1)}, {decimal(sum(file.size for file in garbage))}"
    print("Nothing to remove." if not garbage else f"Removed {total}." if yes else f"--yes would remove {total}.")
