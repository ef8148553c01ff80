"""What a run did, in numbers."""

from dataclasses import dataclass
from typing import Any

from hachimi_ray.batch.steps.plan import Plan, Tally
from hachimi_ray.batch.steps.read import Reading
from hachimi_ray.location import Location


@dataclass(frozen=True)
class Summary:
    """Encoded, reused and duplicate count the rows' windows. In a dry run they are what a run would do."""

    out: str
    rows: int
    encoded: int
    reused: int
    duplicate: int
    truncated: int
    skipped: int
    bytes: int  # written, or needed
    seconds: float = 0.0
    version: int | None = None  # None in a dry run
    committed: bool = False
    steady_rate: float | None = None  # windows a second, from the first encoder being ready to the last shard

    def counts(self) -> dict[str, int]:
        """The manifest's `counts`: what the version holds."""
        distinct = self.encoded + self.reused
        windows = {"windows": distinct + self.duplicate, "distinct": distinct}
        return {"rows": self.rows, "truncated": self.truncated, "skipped": self.skipped, **windows}

    def figures(self) -> dict[str, Any]:
        """The manifest's `run`: how it came about."""
        return {name: getattr(self, name) for name in ("encoded", "reused", "duplicate", "seconds", "steady_rate")}


def forecast(root: Location, reading: Reading, plan: Plan, tally: Tally, needed: int) -> Summary:
    windows, distinct, missing = (int(count[:-1].sum()) for count in (tally.windows, tally.distinct, tally.missing))
    return Summary(
        out=str(root),
        rows=sum(part.rows for part in reading.parts),
        encoded=missing,
        reused=distinct - missing,
        duplicate=windows - distinct,
        truncated=plan.truncated,
        skipped=sum(part.skipped for part in reading.parts) + sum(table.rows for table in reading.skipped),
        bytes=needed,
    )
