"""The record of a run that has not committed. It is written before the first shard and removed at the commit.

It tells `inspect` how far the run got, and `gc` which shards belong to the run, without relying on file times.
"""

import dataclasses
import json
import shlex
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rich.filesize import decimal

from hachimi_ray.location import Location
from hachimi_ray.store.shard import SHARD_NAME, list_shards, read_header, shard_file
from hachimi_ray.text.display import escaped

SCRATCH = ".hachimi-scratch"  # the folder of a run's temporary files


@dataclass(frozen=True)
class UnfinishedRun:
    after: int  # the store's version when the run began, or 0. The record is stale once a later version exists.
    identity: str
    earlier: list[str]  # the checksums of the shards that existed before the run
    windows: int  # the total that the run has to write
    window_bytes: int | None  # None if windows differ in size
    arguments: list[str] | None  # of `hachimi extract`, without --out; None if no command can repeat the run

    def written(self, root: Location) -> dict[str, int]:
        """The size of each of the run's shards, by checksum."""
        earlier = set(self.earlier)
        return {name: size for name, size in list_shards(root, self.identity).items() if name not in earlier}

    def encoded(self, root: Location) -> int:
        if self.window_bytes is None:
            with ThreadPoolExecutor(32) as pool:
                return sum(
                    pool.map(_windows_in, [shard_file(root, self.identity, name) for name in self.written(root)])
                )
        # A shard's header is smaller than a window, so the file sizes give the count without opening any file.
        return sum(size // self.window_bytes for size in self.written(root).values())

    def command(self, root: Location) -> str | None:
        return shlex.join(["hachimi", "extract", *self.arguments, f"--out={root}"]) if self.arguments else None


def _windows_in(shard: Location) -> int:
    try:
        return shard.use(lambda file: read_header(file.read_at).windows)
    except (FileNotFoundError, ValueError):
        return 0


def _file(root: Location) -> Location:
    return root / "shards" / "unfinished.json"


def read_unfinished(root: Location, version: int) -> UnfinishedRun | None:
    """The run that began at the store's current `version`. A damaged record is ignored: no row depends on it."""
    try:
        run = UnfinishedRun(**json.loads(_file(root).read()))
        return run if run.after == version and (run.window_bytes is None or run.window_bytes > 0) else None
    except (FileNotFoundError, ValueError, TypeError):
        return None


def begin_run(
    root: Location, version: int, identity: str, missing: int, window_bytes: int | None, arguments: list[str] | None
) -> None:
    """Write the record. A run that resumes another one takes over its shards and its progress."""
    earlier, last = set(list_shards(root, identity)), read_unfinished(root, version)
    if last and last.identity == identity:
        earlier &= set(last.earlier)
    run = UnfinishedRun(version, identity, sorted(earlier), missing, window_bytes, arguments)
    run = dataclasses.replace(run, windows=missing + run.encoded(root))
    _file(root).write(json.dumps(dataclasses.asdict(run)).encode())


def end_run(root: Location) -> None:
    _file(root).delete()


def describe_progress(encoded: int, windows: int, command: str | None) -> str:
    resume = f"resume it with: {escaped(command)}" if command else "run the same command again to resume it."
    return f"It has stored {encoded:,} of {windows:,} windows. Unless it is still running, {resume}"


def describe_unfinished(root: Location) -> str | None:
    """How far the first run into a folder got, if there was one."""
    if run := read_unfinished(root, 0):
        return describe_progress(run.encoded(root), run.windows, run.command(root))
    sizes = [info.size for info in (root / "shards").list(recursive=True) if SHARD_NAME.fullmatch(info.base_name)]
    if sizes or (root / SCRATCH).exists():
        stored = f"{len(sizes):,} shard(s) ({decimal(sum(sizes))})"
        return f"It has stored {stored}. Unless it is still running, run the same command again to resume it."
    return None
