"""Times SDXL on the same captions alone, after five quality tags, and after Pony's score tags, in turns.

encoder  `Encoder.encode`, on 24 new captions in each round, or 1,536 on a GPU
extract  the whole command, with its start-up, on 150 captions, or 20,000 on a GPU
"""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks import targets
from benchmarks.cache import CAPTIONS, model_of
from benchmarks.processes import in_fresh_process, run_python
from benchmarks.race import Result, say
from benchmarks.report import print_heading, print_table, shown_rate
from benchmarks.targets import Target
from hachimi_ray import Encoder
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from testbed.prompts import captions

SECTIONS = ("encoder", "extract")
PLAIN, QUALITY, PONY = "no prefix", "quality tags", "Pony's tags"
# With their lengths under SDXL's tokenizers. Another tokenizer gets as much of them as makes that many tokens.
_TAGS = {
    PLAIN: ("", 0),
    QUALITY: ("masterpiece, best quality, amazing quality, very aesthetic, absurdres, ", 14),
    PONY: ("score_9, score_8_up, score_7_up, score_6_up, score_5_up, score_4_up, ", 34),
}
ENCODER_COUNTS, JOB_COUNTS = (24, 1536), (150, 20_000)  # on a CPU and on a GPU


def _tags(model: str) -> dict[str, str]:
    windower = open_checkpoint(ModelOptions(model=model)).windower(None, 1)

    def cut(text: str, tokens: int) -> str:
        starts = [text[:length] for length in range(len(text), -1, -1)]
        return next(start for start, own in zip(starts, windower(starts).tokens, strict=True) if own <= tokens)

    return {name: f"{cut(text, tokens).rstrip()} ".lstrip() for name, (text, tokens) in _TAGS.items()}


def _in_turns(model: str, sets: Sequence[list[str]], seconds: Callable[[list[str]], float]) -> dict[str, Result]:
    """Each set of captions is one round."""
    tags, names, results = _tags(model), list(_TAGS), {name: Result(name) for name in _TAGS}
    for number, texts in enumerate(sets):
        for name in names[:: -1 if number % 2 else 1]:
            results[name].rates.append(len(texts) / seconds([tags[name] + text for text in texts]))
        say(f"round {number + 1}: " + ", ".join(f"{name} {shown_rate(results[name].rates[-1])}" for name in names))
    return results


def in_encoder(model: str, file: Path | None, count: int, rounds: int) -> dict[str, Result]:
    """No caption comes twice after the same tags, so nothing but a true prefix can be reused."""
    encoder, texts = Encoder.load(model), captions(file, count * (rounds + 1))

    def seconds(prompts: list[str]) -> float:
        start = time.perf_counter()
        encoder.encode(prompts)
        return time.perf_counter() - start

    # A GPU captures a graph on its first use, and a CPU keeps a prefix once it has met it twice.
    warm_up = texts[-count:] if detect_hardware_profile().has_cuda else texts[-2:]
    for tags in _tags(model).values():
        encoder.encode([tags + text for text in warm_up])
    return _in_turns(model, [texts[n * count : (n + 1) * count] for n in range(rounds)], seconds)


def in_jobs(model: str, file: Path | None, count: int, rounds: int, scratch: Path) -> dict[str, Result]:
    source, store = scratch / "prefixed.txt", scratch / "prefixed"

    def seconds(prompts: list[str]) -> float:
        source.write_text("\n".join(prompts) + "\n", encoding="utf-8")
        timed = run_python("-m", "hachimi_ray", "extract", source, "--out", store, "--model", model)
        shutil.rmtree(store)
        return timed.seconds

    return _in_turns(model, [captions(file, count)] * rounds, seconds)


def leads(results: dict[str, Result]) -> dict[str, float]:
    return {name: result.lead(results[PLAIN]) for name, result in results.items() if name != PLAIN}


def _report(where: str, results: dict[str, Result]) -> Iterator[Target]:
    ratios = {name: result.ratios(results[PLAIN]) for name, result in results.items()}
    rows = [(name, shown_rate(results[name].rate), " ".join(f"{x:.2f}" for x in each)) for name, each in ratios.items()]
    print_table([where, "prompts/s", "over no prefix, by round"], rows)
    yield from targets.prefixes(where, leads(results)[PONY], leads(results)[QUALITY])


def run(
    *,
    only: Sequence[str] = SECTIONS,
    model: str | None = None,
    size: str = "full",
    prompts: Path = CAPTIONS,
    count: int | None = None,
    rounds: int = 3,
    scratch: Path,
) -> Iterator[Target]:
    captions(prompts, 1)  # a wrong file is refused before a model is generated
    print_heading(model := model_of(model, size))
    on_gpu = detect_hardware_profile().has_cuda
    if "encoder" in only:
        results = in_fresh_process(in_encoder, model, prompts, count or ENCODER_COUNTS[on_gpu], rounds)
        yield from _report("`Encoder`", results)
    if "extract" in only:
        yield from _report("`hachimi extract`", in_jobs(model, prompts, count or JOB_COUNTS[on_gpu], rounds, scratch))
