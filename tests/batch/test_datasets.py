"""What the actors of `encode_dataset` and the tasks of `read_store` compute. test_faults.py runs them on a cluster."""

import math
import shutil

import numpy as np
import pyarrow as pa
import pytest
import torch

from hachimi_ray import Encoder, Store, encode_dataset, read_store
from hachimi_ray.actor import EncoderActor
from hachimi_ray.batch.datasets.encode import EncodePrompts, Stage
from hachimi_ray.batch.datasets.read import plan_scan
from hachimi_ray.batch.datasets.tensors import TensorColumns
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.cluster.sizing import Pool
from hachimi_ray.encoder.selection import resolve_spec
from hachimi_ray.errors import DamageError, InputError, StoreError
from hachimi_ray.location import Location
from hachimi_ray.options import InputOptions, ModelOptions, fill
from tests.batch.fakes import captioned, numbered, shard_files
from tests.reference import reference_encode, reference_pipeline, worst_row_error
from tests.stores import build_store

pytestmark = pytest.mark.ray  # for its tensor types

UNEQUAL = ["a fox", "a dog in the snow, " * 20, "", "a (red:1.4) fox", "a fox"]


def worker(model, *, pad=True, make_actor=EncoderActor, **options):
    model, reading = fill({"model": model, **options}, ModelOptions, InputOptions)
    spec = resolve_spec(model, open_checkpoint(model))
    tensors = TensorColumns.up_to(spec.layout, spec.max_windows, pad=pad)
    return EncodePrompts(Stage(spec, reading, tensors, Pool(1, 1, 1, 1, 0), [], {}, make_actor))


def tensors(table, name):
    return [torch.tensor(row) for chunk in table[name].chunks for row in chunk.to_numpy()]


def blocks(out, block_bytes=math.inf, *, version=None, columns=None, variant=0, pad=True):
    scan = plan_scan(Location(out), version, columns, variant, pad)
    return list(scan.blocks(0, scan.rows, block_bytes))


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=2e-3, atol=1e-3)


def test_a_batch_keeps_its_columns_and_gains_the_embeddings_that_diffusers_gives(tiny_model):
    firsts, seconds = ["a fox", "", "a dog"], [None, "snow", "a cat"]
    batch = pa.table({"score": pa.array([1, None, 3], pa.int8()), "Caption": firsts, "style": seconds})
    result = worker(tiny_model, column_2="style", precision="fp32")(batch)
    assert result.column_names == [*batch.column_names, "text_embeds", "pooled_text_embeds"]
    assert result.select(batch.column_names).equals(batch)
    expected = reference_encode(reference_pipeline(tiny_model), firsts, ["a fox", "snow", "a cat"])
    for name, reference in zip(result.column_names[3:], expected, strict=True):
        assert worst_row_error(torch.stack(tensors(result, name)), reference) < 1e-3


def test_duplicates_in_a_batch_and_the_padding_of_all_batches_are_encoded_once(tiny_model):
    counts = []

    class Counting(EncoderActor):
        def encode(self, ids):
            counts.append(len(ids))
            return super().encode(ids)

    encode = worker(tiny_model, max_windows=2, make_actor=Counting)
    for prompts in (["a fox", "A  fox", "a dog", "a fox"], ["", "a cat"], [""]):
        assert len(encode(pa.table({"text": prompts}))) == len(prompts)
    assert counts == [1, 2, 1, 0]


@pytest.mark.parametrize(
    ("options", "length"),
    [
        ({"max_windows": 6}, 6),
        ({"max_windows": 6, "pad": False}, None),
        ({"dialect": "a1111", "max_windows": 6}, 6),
        ({"dialect": "comfyui"}, None),
    ],
)
def test_prompts_of_unequal_length_get_their_weights_and_one_type_in_every_batch(tiny_model, options, length):
    encode = worker(tiny_model, **options)
    encoder = Encoder.load(tiny_model, **{name: value for name, value in options.items() if name != "pad"})
    result = encode(pa.table({"text": UNEQUAL}))
    assert result.schema == encode(pa.table({"text": UNEQUAL[:1]})).schema
    assert len(set(result["windows"].to_pylist())) == 2
    empty = encoder.encode("").text_embeds[0]
    for row, prompt in enumerate(UNEQUAL):
        alone = encoder.encode(prompt)
        own = alone.windows.item()
        assert result["windows"][row].as_py() == own
        padding = [empty] * ((length or own) - own)
        assert_close(tensors(result, "text_embeds")[row], torch.cat([alone.text_embeds[0], *padding]))
        assert_close(tensors(result, "pooled_text_embeds")[row], alone.pooled_text_embeds[0])


def test_an_actor_warns_once_that_it_cut_a_prompt_and_that_it_takes_weights_as_text(tiny_model, caplog):
    encode = worker(tiny_model)
    for _ in range(2):
        encode(pa.table({"text": UNEQUAL}))
    assert caplog.text.count("cut at 75 tokens") == caplog.text.count("as in diffusers") == 1


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"text": ["a fox", None]}, r"'text' holds a null.*is_not_null"),
        ({"text": [b"\xff"]}, "not UTF-8"),
        ({"text": [1]}, "holds int64, not text"),
        ({"text": [["a", "b"]]}, "holds lists"),
        ({"url": ["a"], "alt": ["b"]}, "no column named prompt, caption or text.*'url', 'alt'"),
        ({"text": ["a"], "text_embeds": [1]}, "already has a column 'text_embeds'"),
    ],
)
def test_a_bad_batch_is_refused_before_the_encoder_is_loaded(tiny_model, columns, message):
    with pytest.raises(InputError, match=message):
        worker(tiny_model, make_actor=None)(pa.table(columns))


def test_only_a_dataset_can_be_encoded_and_only_a_store_read(tmp_path):
    with pytest.raises(InputError, match="takes a Ray Dataset, not 'list'"):
        encode_dataset(["a fox"])
    with pytest.raises(StoreError, match="There is no store"):
        read_store(tmp_path)


@pytest.mark.parametrize("options", [{}, {"max_windows": 9, "storage": "int8"}, {"dialect": "comfyui"}])
def test_a_store_is_read_as_its_items_or_padded_as_one_batch_of_them(out, tiny_model, options):
    records = [{"caption": prompt, "score": n / 2 or None} for n, prompt in enumerate(UNEQUAL)]
    build_store(records, out=out, model=tiny_model, keep_column="score", **options)
    items = list(store := Store(out))
    padded, own = (pa.concat_tables(blocks(out, 1, pad=pad)) for pad in (True, False))
    windows = ["windows"] if options else []
    assert padded.column_names == ["id", "prompt", "text_embeds", "pooled_text_embeds", *windows, "score"]
    for name in ("id", "prompt", "score"):
        assert padded[name].to_pylist() == [item[name] for item in items]
    batch = store.collate(items)
    for name in ("text_embeds", "pooled_text_embeds"):
        assert torch.equal(torch.stack(tensors(padded, name)), batch[name])
        assert all(torch.equal(got, item[name]) for got, item in zip(tensors(own, name), items, strict=True))
    (few,) = blocks(out, columns=["windows", "pooled_text_embeds"])
    assert few["windows"].to_pylist() == batch["windows"].tolist()
    assert torch.equal(torch.stack(tensors(few, "pooled_text_embeds")), batch["pooled_text_embeds"])


def test_blocks_are_sized_by_the_bytes_of_the_columns_asked_for_and_others_are_not_read(run, out):
    run(numbered(40))
    sizes = [block.nbytes for block in blocks(out, 200_000)]
    assert 160_000 < min(sizes[:-1]) <= max(sizes) <= 200_000
    for file in shard_files(out):
        file.unlink()
    (block,) = blocks(out, 200_000, columns=["prompt", "id"])
    assert block.to_pydict() == {"prompt": numbered(40), "id": [str(n) for n in range(40)]}
    with pytest.raises(DamageError, match="is missing"):
        blocks(out)
    with pytest.raises(InputError, match=r"has no column 'url'. Choose among 'id', 'prompt', 'text_embeds'"):
        read_store(out, columns=["id", "url"])


def test_a_store_on_s3_is_read_with_the_paths_of_its_images(run, s3, tmp_path):
    run(captioned(tmp_path / "train", {"dog": "a dog", "fox": "a fox"}), out=s3)
    (block,) = blocks(s3, columns=["image_path", "text_embeds"])
    assert block["image_path"].to_pylist() == [str(tmp_path / "train" / name) for name in ("dog.png", "fox.png")]
    assert torch.equal(tensors(block, "text_embeds")[1], Store(s3)[1]["text_embeds"])


def test_a_variant_is_chosen_by_number_and_wraps_around(run, out):
    run([["a fox", "a red fox"], ["a dog"]])
    for variant, prompts in enumerate([["a fox", "a dog"], ["a red fox", "a dog"], ["a fox", "a dog"]]):
        (block,) = blocks(out, variant=variant)
        assert block["prompt"].to_pylist() == prompts
        assert torch.equal(tensors(block, "text_embeds")[0], Store(out).by_prompt(prompts[0])["text_embeds"])


def test_a_dataset_stays_at_its_version_and_refuses_a_store_that_took_its_place(run, out):
    run(["a fox"])
    scan = plan_scan(Location(out), None, None, 0, True)
    run(["a dog"])
    assert next(scan.blocks(0, 1, math.inf))["prompt"].to_pylist() == ["a fox"]
    shutil.rmtree(out)
    run(["a cat"])
    with pytest.raises(StoreError, match="holds another store"):
        next(scan.blocks(0, 1, math.inf))


@pytest.mark.parametrize(("rows", "parallelism"), [(3, 200), (1000, 7), (10**9, 2_500_000)])
def test_the_read_tasks_cover_every_row_once(rows, parallelism):
    from hachimi_ray.batch.datasets.datasource import StoreDatasource

    source = StoreDatasource(rows, 100, pa.schema([]), lambda start, stop, _: [start, stop])
    starts, stops = np.array([list(task()) for task in source.get_read_tasks(parallelism)]).T
    assert [*starts, rows] == [0, *stops] and (starts < stops).all() and len(starts) <= 10_000
