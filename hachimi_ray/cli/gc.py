"""`hachimi gc`."""

from typing import Annotated

import typer


def command(
    store: Annotated[str, typer.Argument(metavar="STORE", help="The store's folder or URI.")],
    keep: Annotated[
        int, typer.Option(min=1, metavar="N", help="Keep the files that the last N versions of the store use.")
    ] = 2,
    yes: Annotated[
        bool, typer.Option("--yes", help="Remove the files. Without this option, they are only listed.")
    ] = False,
) -> None:
    """Remove a store's old versions and unused files."""
    from rich.filesize import decimal

    from hachimi_ray.location import Location
    from hachimi_ray.store.write.gc import collect

    garbage = collect(Location(store), keep=keep, delete=yes)
    for file in garbage:
        print(file.path)
    total = f"{len(garbage):,} file{'s' * (len(garbage) != 1)}, {decimal(sum(file.size for file in garbage))}"
    print("Nothing to remove." if not garbage else f"Removed {total}." if yes else f"--yes would remove {total}.")
