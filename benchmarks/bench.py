"""`make bench`: the GPU tests and the main measurements, within ten minutes and without a network.

Without a GPU the same steps run on the CPU, with smaller counts. Each row is printed and saved as soon as it is
measured. A step that fails or runs out of time is reported, and the others still run; the exit status is then 1.
"""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

if missing := [package for package in ("psutil", "torch", "typer") if not find_spec(package)]:
    sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Run `make setup` first, or set PYTHON= to another one.")

from benchmarks import targets
from benchmarks.report import make_parser
from benchmarks.steps import Record, Row, Step, run_steps
from hachimi_ray.cli.console import run_guarded, stop_signals_interrupt
from hachimi_ray.hardware import detect_hardware_profile

# Each step's share of the time, on a GPU and on a CPU. Time that a step does not use goes to later steps.
STEPS = {
    "tests": (170, 30),
    "checkpoint": (25, 40),
    "ceilings": (25, 25),
    "diffusers": (65, 90),
    "ours": (40, 40),
    "shapes": (40, 40),
    "quantized": (60, 100),
    "extract": (75, 105),
    "latency": (35, 45),
    "server": (70, 95),
}
# These share the time that is left at the end.
OPTIONAL_STEPS = {"to-memory": (80, 20), "openvino": (20, 150), "trained": (60, 80), "compiled": (100, 60)}
# The other families need about as long again, so they run only with --families or --only.
FAMILY_STEPS = {"wan": (100, 100), "z-image": (100, 100), "flux1": (100, 100), "t5-int8": (100, 150)}
_OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "RAY_USAGE_STATS_ENABLED": "0", "PYTHONUNBUFFERED": "1"}


def evaluate_targets(record: Record, on_gpu: bool) -> Iterator[targets.Target]:
    """Evaluate the targets from the rows that were measured."""

    def ratio(above: float | None, below: float | None) -> float | None:
        return above / below if above and below else None

    ours = record.value("ours", "ours")
    peers = [row for row in record.rows() if row.step in ("diffusers", "compiled") and row.unit == "prompts/s"]
    leads = {row.name: lead for row in peers if (lead := ratio(ours, row.value))}
    if on_gpu:
        yield from targets.hopper_fp16(ratio(ours, record.value("ceilings", "matmul")), leads)
        yield targets.hopper_fp8(ratio(record.value("quantized", "ours-fp8"), ours))
        yield targets.hopper_latency(record.value("latency", "ours"))
    else:
        in_turns = record.value("openvino", "ours over OpenVINO")
        yield targets.cpu_float(leads | ({"openvino": in_turns} if in_turns else {}))
    in_memory = record.value("to-memory", "share of the encoder alone")
    on_disk = record.value("extract", "share of the encoder alone")
    yield targets.through_ray(on_gpu, in_memory or on_disk, "to memory" if in_memory else "to disk")
    for family in ("wan", "z-image") if on_gpu else ():
        yield targets.new_shapes(family, record.value("shapes", f"{family}, over known shapes"))
    for precision in ("fp16", "bf16") if on_gpu else ("bf16",):
        yield targets.half_precision_error(precision, record.value("trained", f"{precision} error over diffusers'"))
    family_leads = {name: record.value(name, "ours over diffusers") for name in FAMILY_STEPS}
    yield from targets.families(
        family_leads, record.value("wan", "stored share"), record.value("t5-int8", "peak memory")
    )


def drive(arguments: argparse.Namespace) -> None:
    began, on_gpu = time.monotonic(), detect_hardware_profile().has_cuda
    arguments.out.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=arguments.out))
    record = Record(folder)
    print(f"Saving the rows to {record.file}, and the steps' output to {record.log.name} beside it.\n", flush=True)
    # A stopped step can't remove its files, so they go in folders that this process removes.
    with tempfile.TemporaryDirectory() as temporary, tempfile.TemporaryDirectory(dir=arguments.scratch) as scratch:
        command = [sys.executable, "-m", "benchmarks.bench", *sys.argv[1:], "--out", str(folder), "--scratch", scratch]
        steps = [
            Step(name, [*command, "--step", name], shares[0 if on_gpu else 1], name in OPTIONAL_STEPS)
            for name, shares in (STEPS | FAMILY_STEPS | OPTIONAL_STEPS).items()
            if name in arguments.only
        ]
        environment = {"RAY_TMPDIR": tempfile.gettempdir(), **os.environ, **_OFFLINE, "TMPDIR": temporary}
        with stop_signals_interrupt():
            failed = run_steps(steps, 60 * arguments.minutes - (time.monotonic() - began), record, environment)
    print()
    targets.print_targets(found := list(evaluate_targets(record, on_gpu)))
    for what, wanted, measured, holds in found:
        record.add(Row("targets", what, note=f"{measured}; {wanted}" + ("; missed" if holds is False else "")))
    print("The GPU targets are set for Hopper." if on_gpu else "Not measured: every GPU target.")
    print(f"This took {time.monotonic() - began:.0f} s.")
    if failed:
        sys.exit(f"These steps failed: {', '.join(failed)}. See {record.log}.")


def main() -> None:
    names = [*STEPS, *OPTIONAL_STEPS]
    parser = make_parser(__doc__)
    parser.set_defaults(prompts=None)
    every = [*names, *FAMILY_STEPS]
    parser.add_argument("--only", nargs="+", choices=every, default=names, metavar="STEP", help=", ".join(every))
    parser.add_argument(
        "--families",
        action="store_const",
        const=list(FAMILY_STEPS),
        dest="only",
        help="Measure Wan, Z-Image and FLUX.1 in place of SDXL.",
    )
    parser.add_argument("--minutes", type=float, default=9.4, help="The time for all steps together.")
    parser.add_argument("--seconds", type=float, default=2, help="The minimum duration of one timing.")
    parser.add_argument("--out", type=Path, default=Path("bench-results"), help="Each run adds a folder here.")
    parser.add_argument("--scratch", type=Path, help="A folder on the disk to write to. By default, the temporary one.")
    parser.add_argument("--step", choices=every, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.step:
        return drive(arguments)
    deadline = time.monotonic() + float(os.environ["BENCH_STEP_SECONDS"])
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written cache entries are removed
    from benchmarks.machine import Measurements

    getattr(Measurements(arguments, deadline), arguments.step.replace("-", "_"))()


if __name__ == "__main__":
    run_guarded(main)
