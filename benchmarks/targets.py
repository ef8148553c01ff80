"""The project's speed and error targets, all with default settings."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from benchmarks.report import print_table


class Target(NamedTuple):
    what: str
    wanted: str
    measured: str
    holds: bool | None  # None: not measured


def at_least(what: str, least: float, value: float | None, note: str = "") -> Target:
    return _target(what, f"at least {least:g}", value, note, value is not None and value >= least)


def at_most(what: str, most: float, value: float | None, note: str = "") -> Target:
    return _target(what, f"at most {most:g}", value, note, value is not None and value <= most)


def _target(what: str, wanted: str, value: float | None, note: str, holds: bool) -> Target:
    if value is None:
        return Target(what, wanted, "not measured", None)
    return Target(what, wanted, f"{value:.3f}" + f" ({note})" * bool(note), holds)


def _least(what: str, least: float, leads: dict[str, float]) -> Target:
    closest = min(leads, key=leads.__getitem__, default="")
    return at_least(what, least, leads.get(closest), f"{closest}, of {len(leads)}")


def cpu_float(leads: dict[str, float]) -> Target:
    """`leads` holds the ratio of our rate to each peer's."""
    target = _least("CPU, float, over the fastest peer at the same precision", 1.05, leads)
    if target.holds and not any(name.startswith("openvino") for name in leads):  # it is the fastest known peer
        return target._replace(measured=f"{target.measured}; OpenVINO not measured", holds=None)
    return target


def cpu_int8(leads: dict[str, float], over_other_backend: dict[str, float]) -> Iterator[Target]:
    """`leads` holds the ratio of our rate to that of each int8 peer whose error is no larger than ours."""
    yield _least("CPU, int8, over the fastest int8 peer of equal or smaller error", 1, leads)
    yield _least("CPU, int8, over our other back end", 0.97, over_other_backend)


def prefixes(where: str, pony: float | None, quality: float | None) -> Iterator[Target]:
    yield at_least(f"{where}, captions after Pony's score tags over the same without", 1.6, pony)
    yield at_least(f"{where}, captions after five quality tags over the same without", 1.15, quality)


def hopper_fp16(of_ceiling: float | None, leads: dict[str, float]) -> Iterator[Target]:
    yield at_least("Hopper, fp16, share of the matmul ceiling", 0.82, of_ceiling)
    yield _least("Hopper, fp16, over diffusers' best", 1.15, leads)


def hopper_fp8(lead: float | None) -> Target:
    return at_least("Hopper, fp8 over our fp16", 1.3, lead)


def hopper_latency(milliseconds: float | None) -> Target:
    return at_most("Hopper, one prompt, ms", 2.5, milliseconds)


def new_shapes(family: str, share: float | None) -> Target:
    return at_least(f"Hopper, {family}, new batch shapes over known ones", 0.8, share)


def through_ray(on_gpu: bool, share: float | None, note: str = "") -> Target:
    what = "Hopper, through Ray" if on_gpu else "CPU, `hachimi extract`"
    return at_least(f"{what}, share of the encoder alone", 0.9 if on_gpu else 0.92, share, note)


def against_script(lead: float | None, share: float | None) -> Iterator[Target]:
    yield at_least("A first `extract` of 200 prompts, over a plain diffusers script", 1.5, lead)
    yield at_most("An unchanged `update` of 1,000 prompts, share of that script's time", 0.2, share)


def half_precision_error(precision: str, ratio: float | None) -> Target:
    return at_most(f"Error in {precision} on trained weights, over diffusers' own", 1.1, ratio)


def families(
    figures: dict[tuple[str, str], tuple[dict[str, float], float | None]],
    wan_share: float | None,
    int8_gb: float | None,
    on_gpu: bool,
) -> Iterator[Target]:
    """`figures` holds, by family and length of captions, our lead over each peer and our share of the best matmul."""

    def lead(family: str, peer: str) -> float | None:
        return figures.get((family, "short"), ({}, None))[0].get(peer)

    for family, least in (("wan", 20), ("z-image", 12), ("flux1", 1), ("flux2-klein", 1.4)):
        yield at_least(f"{family}, over diffusers' best", least, lead(family, "diffusers"))
    for family, captions in itertools.product(("wan", "z-image"), ("short", "long")):
        leads, share = figures.get((family, captions), ({}, None))
        target = _least(f"{family}, {captions} captions, over the fastest peer", 1.1, leads)
        if share is not None:
            is_ahead = target.holds and (on_gpu or "OpenVINO" in leads or None)  # None without the fastest known peer
            measured = f"{target.measured}; {share:.3f}"
            target = target._replace(measured=measured, holds=share >= 0.93 or is_ahead)
        yield target._replace(wanted=f"{target.wanted}, or 0.93 of {'cuBLAS' if on_gpu else 'oneDNN'}")
    for family in ("krea2", "anima", "chroma"):
        yield at_least(f"{family}, over transformers with sorted batches", 1, lead(family, "transformers"))
    yield at_most("wan, the store's share of the padded size", 1 / 20, wan_share)
    yield at_most("T5-XXL in int8, peak memory in GB", 8, int8_gb)


def print_targets(targets: Iterable[Target]) -> None:
    verdicts = {True: "yes", False: "NO", None: ""}
    print_table(["", "target", "measured", "holds"], [(*row, verdicts[holds]) for *row, holds in targets])
