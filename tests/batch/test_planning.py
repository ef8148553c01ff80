import random

import numpy as np
import pyarrow as pa
import pytest

from hachimi_ray.batch import scratch
from hachimi_ray.batch.scratch import shuffle
from hachimi_ray.batch.steps import read
from hachimi_ray.batch.steps.encode import unpack
from hachimi_ray.batch.steps.plan import place
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.location import Location
from hachimi_ray.options import ModelOptions
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.tables import KEY, KEYS
from tests.batch.fakes import Spelling, assert_spells


def test_each_key_gets_its_first_stored_copy_and_first_occurrences_are_marked():
    a, b, c = (letter * 16 for letter in (b"a", b"b", b"c"))
    stored = pa.table([[b, b, c], [7, 8, 9], [0, 1, 2], [True] * 3], KEYS)
    assert place(pa.chunked_array([[a, b], [a, c, b]], KEY), stored).to_pydict() == {
        "shard": [None, 7, None, 9, 7],
        "offset": [None, 0, None, 2, 0],
        "first": [True, True, False, True, False],
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_the_result_does_not_depend_on_how_parts_and_buckets_are_cut(run, out, tiny_model, monkeypatch, seed):
    chance, seen, bucket_counts = random.Random(seed), {""}, set()
    for bucket_keys in chance.sample([4, 16, 1000], 3):
        monkeypatch.setattr(scratch, "BUCKET_KEYS", bucket_keys)
        lists = [[f"fox {chance.randrange(60)}" for _ in range(chance.randrange(8, 16))] for _ in range(3)]
        prompts, encode = [prompt for group in lists for prompt in group], Spelling()
        summary = run(*lists, encode=encode)
        assert (summary.encoded, summary.duplicate) == (len(set(prompts) - seen), len(prompts) - len(set(prompts)))
        assert encode.windows == summary.encoded + (summary.version == 1)  # the empty prompt's
        assert_spells(out, prompts, tiny_model)
        seen |= set(prompts)
        bucket_counts.add(len(read_manifest(Location(out)).keys))
    assert len(bucket_counts) == 3


def test_a_large_source_is_cut_into_bounded_parts(run, tmp_path, monkeypatch, out):
    monkeypatch.setattr(read, "PART_PROMPTS", 1)
    (tmp_path / "p.txt").write_text("a fox\n" * 50_000)
    assert run(tmp_path / "p.txt").duplicate == 49_999
    rows = [table.rows for table in read_manifest(Location(out)).index]
    assert sum(rows) == 50_000 and max(rows) < 25_000


def test_a_scratch_file_holds_exactly_its_declared_columns(tmp_path):
    files = scratch.Scratch(Location(tmp_path))
    files.put(scratch.LENGTHS, "part", [pa.table({"cut": [7], "tokens": [2], "windows": [1], "other": [1]})])
    assert files.get(scratch.LENGTHS, "part").schema == pa.schema(scratch.LENGTHS.columns)
    with pytest.raises(KeyError, match="cut"):
        files.put(scratch.LENGTHS, "part", [pa.table({"tokens": [2], "windows": [1]})])


def shuffled(folder, sizes, count, seed=0):
    """Shuffles files of these sizes, checks the result, and returns the number of pieces that were read."""
    kind, files = scratch.FileKind("rows", {"number": pa.int32(), "to": pa.int32()}), scratch.Scratch(Location(folder))
    to, reads = np.random.default_rng(seed).integers(count, size=sum(sizes)), []
    table, starts = pa.table({"number": np.arange(len(to)), "to": to}), np.cumsum([0, *sizes])
    pieces = [files.put(kind, name, [table.slice(starts[name], size)])[0] for name, size in enumerate(sizes)]

    def mapper(step, tasks):
        reads.extend(piece for task in tasks for piece in task.pieces)
        return list(map(step, tasks))

    for destination, its_pieces in enumerate(shuffle(mapper, files, kind, pieces, count)):
        assert files.gather(kind, its_pieces)["number"].to_pylist() == np.flatnonzero(to == destination).tolist()
        reads += its_pieces
    return len(reads)


@pytest.mark.parametrize("seed", range(8))
def test_a_shuffle_gives_each_destination_its_rows_in_order(tmp_path, monkeypatch, seed):
    chance = random.Random(seed)
    monkeypatch.setattr(scratch, "BUCKET_KEYS", chance.choice([3, 20, 1000]))
    shuffled(tmp_path, [chance.randrange(12) for _ in range(chance.randrange(1, 20))], chance.randrange(1, 50), seed)


def test_the_reads_of_a_shuffle_do_not_grow_with_parts_times_buckets(tmp_path, monkeypatch):
    monkeypatch.setattr(scratch, "BUCKET_KEYS", 2000)
    parts, buckets = 320, 16
    assert shuffled(tmp_path, [100] * parts, buckets) <= 2 * parts
    assert shuffled(tmp_path, [2000] * buckets, parts) <= 3 * parts


@pytest.mark.parametrize("styles", [1, 4])
def test_windows_leave_the_inputs_order_only_to_share_long_prefixes(run, out, tiny_model, styles):
    prompts = [f"{'wxyz'[n % styles] * 5}, best quality, highly detailed, {'ponmlkjihgfedcba'[n]}" for n in range(16)]
    spell, shards = Spelling(), []

    def encode(work, session):
        shards.extend(unpack(batch, work.spec.layout)[1] for batch in work.batches(0, 4))
        return spell(work, session)

    run(prompts, encode=encode)
    assert_spells(out, prompts, tiny_model)
    if styles == 1:
        windower = open_checkpoint(ModelOptions(model=tiny_model)).windower(None, 1)
        assert np.array_equal(np.concatenate(shards), windower(prompts).ids)
    else:
        assert [len(np.unique(ids[:, :, :8], axis=0)) for ids in shards] == [1] * 4
