"""How close we come to the hardware's limit, beside diffusers, and whether the speed targets hold.

Sections:
  encoders  diffusers at its best, the plain script, and our encoder alone
  compile   the same, and diffusers under torch.compile
  extract   `hachimi extract` through Ray to disk
  start-up  a small job against an empty Ray Data job, and --help (tiny model)
  growth    memory against the number of prompts, and an unchanged rerun (tiny model)
"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path

from benchmarks import jobs
from benchmarks.jobs import Target
from benchmarks.setup import captions, make_parser, model_of, print_heading, print_table
from benchmarks.throughput import Results, Row, Throughput
from hachimi_ray.cli.console import run_guarded
from hachimi_ray.encoder.comparison import FP32_LIMIT, HALF_ALLOWANCE
from hachimi_ray.hardware import detect_hardware_profile

SECTIONS = ("encoders", "compile", "extract", "start-up", "growth")
_COLUMNS = ("", "setting", "prompts/s", "one prompt, ms", "host GB", "GPU GB", "error: text, pooled")


def cells(row: Row) -> list[str]:
    def shown(value: float | None, scale: float, form: str) -> str:
        return "" if value is None else format(value * scale, form)

    return [
        row.name,
        row.setting,
        f"{row.rate:,.2f}" if row.rate < 100 else f"{row.rate:,.0f}",
        shown(row.latency, 1e3, ",.1f"),
        shown(row.host_bytes, 1e-9, ".1f"),
        shown(row.device_bytes, 1e-9, ".1f"),
        ", ".join(f"{error:.1e}" for error in row.errors or ()),
    ]


def encoder_targets(results: Results, on_gpu: bool) -> Iterator[Target]:
    rows, ours = results.rows, results.rows["ours"]
    share = ours.rate / rows["matmul"].rate
    lead = ours.rate / max(rows[key].rate for key in ("eager", "compiled") if key in rows)
    measured = f"{lead:.2f} times diffusers' best, {share:.0%} of the ceiling"
    if on_gpu:
        yield "GPU, encoder alone", "1.2 times and 87%", measured, lead >= 1.2 and share >= 0.87
        yield "GPU, one prompt", "at most 2.5 ms", f"{ours.latency * 1e3:.2f} ms", ours.latency <= 2.5e-3
        used = results.small_gpu_bytes
        yield "GPU, an actor set for a 4 GB card", "at most 4 GB", f"{used / 1e9:.2f} GB", used <= 4e9
    elif results.precision == "bf16":
        yield "CPU with native bf16, encoder alone", "1.25 times or 88%", measured, lead >= 1.25 or share >= 0.88
    else:
        yield "CPU without native bf16, encoder alone", "no slower than diffusers", measured, lead >= 1
    if results.precision == "fp32":  # diffusers is the reference itself, and ours is rounded to fp16 for storage
        yield "Error as stored", f"at most {FP32_LIMIT:g}", f"{max(ours.errors):.1e}", max(ours.errors) <= FP32_LIMIT
    else:
        ratio = max(mine / theirs for mine, theirs in zip(ours.errors, results.their_errors, strict=True))
        yield "Error", f"at most {HALF_ALLOWANCE} times diffusers'", f"{ratio:.2f} times", ratio <= HALF_ALLOWANCE


def extract_targets(results: Results, on_gpu: bool) -> Iterator[Target]:
    rows, least = results.rows, 0.9 if on_gpu else 0.92
    steady, device = rows["steady"].rate, "GPU" if on_gpu else "CPU"
    share = steady / results.beside_extract
    slow_disk = " (the disk is the limit: try --scratch)" if rows["disk"].rate < results.beside_extract else ""
    yield (
        f"{device}, through Ray to disk",
        f"{least:.0%} of the encoder alone",
        f"{share:.0%}{slow_disk}",
        share >= least,
    )
    for key, times in (("script", 30), ("best_script", 3)):
        if on_gpu and key in rows:
            lead = steady / rows[key].rate
            yield f"GPU, through Ray, against {rows[key].name}", f"{times} times", f"{lead:.1f} times", lead >= times


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS, metavar="SECTION")
    parser.add_argument("--seconds", type=float, default=5, help="The least length of one timing.")
    parser.add_argument("--scratch", type=Path, help="A folder on the disk to write to. By default, the temporary one.")
    arguments = parser.parse_args()
    captions(arguments.prompts, 1)
    began, sections, on_gpu = time.perf_counter(), set(arguments.only), detect_hardware_profile().has_cuda
    timing_model = sections & {"encoders", "compile", "extract"}
    if not timing_model:
        arguments.model, arguments.size = None, "tiny"
    model = model_of(arguments)
    print_heading(model)

    targets: list[Target] = []
    with tempfile.TemporaryDirectory(dir=arguments.scratch) as folder:
        scratch = Path(folder)
        if timing_model:
            with ExitStack() as workers:
                race = Throughput(model, arguments.prompts, scratch, arguments.seconds, workers)
                # Printed even if a later step fails: the earlier ones took minutes.
                workers.callback(lambda: print_table(_COLUMNS, map(cells, race.results.rows.values())))
                if sections & {"encoders", "compile"}:
                    race.encoders(compile_too="compile" in sections)
                    targets += encoder_targets(race.results, on_gpu)
                if "extract" in sections:
                    race.extract()
                    targets += extract_targets(race.results, on_gpu)
        if "start-up" in sections:
            targets += jobs.start_up(arguments.prompts, scratch)
        if "growth" in sections:
            targets += jobs.growth(arguments.prompts, scratch)
    verdicts = [(*target, "yes" if holds else "NO") for *target, holds in targets]
    print_table(["", "target", "measured", "holds"], verdicts)
    if timing_model:
        print("The GPU targets are set for Hopper." if on_gpu else "Not measured: every GPU target.")
    print(f"This took {time.perf_counter() - began:.0f} s.")


if __name__ == "__main__":
    run_guarded(main)
