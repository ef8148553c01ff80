"""Variants, affixes and second prompts multiply a row's text. Memory stays bounded, or the row is refused."""

import re
import resource
import sys

import pytest

from hachimi_ray.cli.console import run_guarded
from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts import checks
from hachimi_ray.prompts.read import read_list
from tests.batch.fakes import write_lines


def tags(size):
    return ", ".join(f"tag {number}".ljust(98, "x") for number in range(size // 100))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the cap")
def test_huge_captions_with_many_variants_get_one_message_under_a_memory_cap(hachimi, out, tmp_path, tiny_model):
    file = write_lines(tmp_path / "p.txt", [f"{number}, {tags(10**6)}" for number in range(3)])
    result = hachimi(
        *("extract", file, "--out", out, "--model", tiny_model, "--variants", 1024, "--shuffle-tags"),
        env={"OMP_NUM_THREADS": "1"},  # each thread of a large machine would take address space
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (3 << 30, 3 << 30)),
    )
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and re.match(r"Error: .*p\.txt, line 1: .*--variants \d+", line)


def test_the_advised_number_of_variants_is_the_most_that_fit(monkeypatch):
    monkeypatch.setattr(checks, "MAX_ROW_BYTES", 1 << 20)

    def variants(count):
        (batch,) = read_list([tags(10_000)], InputOptions(variants=count, shuffle_tags=True, prefix="ohwx, " * 100))
        return batch["prompts"][0]

    with pytest.raises(InputError, match="item 1") as refusal:
        variants(1024)
    advised = int(re.search(r"--variants (\d+)", str(refusal.value))[1])
    assert len(variants(advised)) == advised
    with pytest.raises(InputError):
        variants(advised + 1)


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"text": ["a"] * 5000, "g": "x" * 10**6}, {"column_2": "g"}),
        ({"text": ["a"] * 50_000}, {"prefix": "x" * 100_000}),
        ({"text": [""] * 10_000}, {"variants": 1024, "shuffle_tags": True}),
    ],
    ids=["second prompt", "prefix", "count"],
)
def test_a_row_that_would_grow_too_large_is_skipped_and_its_neighbours_are_kept(row, options):
    small = {"text": "a fox", "g": "a hen"}
    batches = read_list([small, row, small], InputOptions(on_error="skip", **options))
    first, error, last = [error for batch in batches for error in batch["error"].to_pylist()]
    assert first is last is None and "item 2" in error and "over the limit" in error


def test_a_few_long_captions_among_many_short_ones_do_not_make_a_large_batch():
    captions = ["a"] * 4000 + [f"{number}, {'x' * 50_000}" for number in range(40)]
    batches = list(read_list(captions, InputOptions(variants=32, shuffle_tags=True)))
    assert max(batch.nbytes for batch in batches) < 2 * (8 << 20)
    assert [row[0].as_py() for batch in batches for row in batch["prompts"]] == captions


def test_running_out_of_memory_is_one_message(capsys):
    with pytest.raises(SystemExit, match="1"):
        run_guarded(lambda: bytearray(1 << 60))
    assert capsys.readouterr().err.startswith("Error: Out of memory.")
