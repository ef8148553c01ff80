"""Runs steps one after another within a deadline, each in its own process, and keeps the rows that they report."""

import contextlib
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

_GRACE = 3.0  # seconds for a stopped step to clean up
_MAX_SHARE_FACTOR = 2  # so that a step that hangs does not take all the time that earlier ones saved


@dataclass(frozen=True)
class Row:
    step: str
    name: str
    value: float | None = None
    unit: str = ""
    note: str = ""

    def __str__(self) -> str:
        value = "" if self.value is None else f"{self.value:,.0f}" if self.value >= 1000 else f"{self.value:.4g}"
        return f"{self.step:<12}{self.name:<34}{value:>8} {self.unit:<11}{self.note}".rstrip()


class Record:
    """The results of one run. Any process may add a row, which is written to the file immediately."""

    def __init__(self, folder: Path) -> None:
        self.file, self.log, self._shown = folder / "rows.jsonl", folder / "steps.log", 0
        self.file.touch()

    def add(self, row: Row) -> None:
        with self.file.open("a") as file:
            file.write(json.dumps(asdict(row)) + "\n")

    def rows(self) -> list[Row]:
        return [Row(**json.loads(line)) for line in self.file.read_text().split("\n")[:-1]]

    def value(self, step: str, name: str) -> float | None:
        return next((row.value for row in self.rows() if (row.step, row.name) == (step, name)), None)

    def show_new(self) -> None:
        for row in self.rows()[self._shown :]:
            print(row, flush=True)
            self._shown += 1


@dataclass(frozen=True)
class Step:
    name: str
    command: Sequence[str]  # it reads its time limit from BENCH_STEP_SECONDS
    share: float  # of the whole time, relative to the other steps' shares
    optional: bool = False  # it gets only time that the others left over, and running out of that is no failure


def run_steps(steps: Sequence[Step], seconds: float, record: Record, environment: Mapping[str, str]) -> list[str]:
    """Returns the names of the steps that failed. Optional steps belong at the end."""
    deadline, failed = time.monotonic() + seconds, []
    per_share = seconds / (sum(step.share for step in steps if not step.optional) or 1)
    for number, step in enumerate(steps):
        left, later = deadline - time.monotonic(), steps[number + 1 :]
        if step.optional:
            limit = left * step.share / sum(each.share for each in (step, *later))
        else:
            reserved = per_share * sum(each.share for each in later if not each.optional)
            limit = min(left - reserved, _MAX_SHARE_FACTOR * per_share * step.share)
        began = time.monotonic()
        status, last_line = _run(step, limit, record, environment)
        took = time.monotonic() - began
        if status is None and step.optional:
            record.add(Row(step.name, "skipped", took, "s", "out of time: run it alone with --only"))
        elif status != 0:
            failed.append(step.name)
            record.add(Row(step.name, "FAILED", took, "s", "out of time" if status is None else last_line))
        else:
            record.add(Row(step.name, "done", took, "s"))
        record.show_new()
    return failed


def _run(step: Step, limit: float, record: Record, environment: Mapping[str, str]) -> tuple[int | None, str]:
    """Return the exit status, or None if the step ran out of time, and the last line of its output."""
    if limit <= 0:
        return None, ""
    grace = min(_GRACE, limit / 4)
    end, environment = time.monotonic() + limit - grace, {**environment, "BENCH_STEP_SECONDS": str(limit - grace)}
    with record.log.open("a+", errors="replace") as log:
        print(f"== {step.name}", file=log, flush=True)
        start = log.tell()
        process = psutil.Popen(
            step.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
        )
        try:
            while (status := process.poll()) is None and time.monotonic() < end:
                time.sleep(0.2)
                record.show_new()
        finally:
            _stop(process, grace)
        log.seek(start)
        return status, (log.read().strip().splitlines() or [f"exit status {status}"])[-1][:300]


def _stop(process: psutil.Popen, grace: float) -> None:
    """End the step and all that it started, which would otherwise hold the GPU or the cores."""
    descendants = []
    with contextlib.suppress(psutil.Error):
        descendants = process.children(recursive=True)  # some, such as Ray's workers, leave the process group
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGTERM)
        psutil.wait_procs([process, *descendants], grace)
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with contextlib.suppress(psutil.Error):
            descendant.kill()
