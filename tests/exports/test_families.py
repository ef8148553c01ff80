"""Exports of the families other than SDXL. test_own_caches.py runs the trainers' own code on them."""

import functools
import io
import json
import shutil
import tarfile
from collections import ChainMap

import numpy as np
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
import safetensors.torch
from safetensors import safe_open
from tokenizers import Tokenizer

from hachimi_ray import Encoder, Store
from hachimi_ray.cli import main
from hachimi_ray.errors import InputError
from hachimi_ray.exports.export import export
from hachimi_ray.exports.formats import musubi, parquet
from hachimi_ray.integrations.kohya.matching import StoredCaptions
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from tests.compatibility.test_families import UNKNOWN, WAN
from tests.exports.expected import assert_close
from tests.exports.repairs import refusal, run
from tests.stores import build_store, encode_here

pytestmark = pytest.mark.slow

FAMILIES = ("sd15", "sd3", "flux1", "wan", "z-image", "qwen-image")
LONG = "an old lake with quiet trees, " * 200
CAPTIONS = {"a.png": "a fox", "b.v2.png": "a boat in deep fog at dawn"}


@pytest.fixture(scope="module")
def store_of(family_model, tmp_path_factory):
    """A family's store of three rows, of which the last is truncated."""

    @functools.cache
    def build(family):
        out = tmp_path_factory.mktemp(family) / "store"
        build_store([*CAPTIONS.values(), LONG], out=out, model=family_model(family))
        return out

    return build


@pytest.fixture
def extract(extracted, family_model):
    return lambda family, *inputs, **options: extracted(*inputs, model=family_model(family), **options)


def tensors(item):
    return {name: item[name].numpy() for name in ("text_embeds", "pooled_text_embeds") if name in item}


def assert_same(got, wanted):
    assert got.keys() == wanted.keys()
    for name, array in wanted.items():
        np.testing.assert_array_equal(got[name], array, strict=True)


def read_files(folder):
    files = sorted(folder.iterdir())
    return [{name: array[0] for name, array in safetensors.numpy.load_file(file).items()} for file in files]


def read_parquet(folder):
    table = pq.read_table(folder).drop_columns(["id", "prompt"])
    dtype = table.schema[0].type.value_type.value_type.to_pandas_dtype()
    return [{name.replace("prompt", "text"): np.array(row[name], dtype) for name in row} for row in table.to_pylist()]


def read_webdataset(folder):
    (file,), rows = folder.iterdir(), {}
    with tarfile.open(file) as tar:
        for member in (member for member in tar if member.name.endswith(".npy")):
            key, name, _ = member.name.split(".")
            rows.setdefault(key, {})[name] = np.load(io.BytesIO(tar.extractfile(member).read()))
    return list(rows.values())


def read_musubi(folder):
    caches = {}
    for file in folder.glob("*_te.safetensors"):
        with safe_open(file, "np") as opened:
            caches[file.name] = opened.metadata(), safetensors.numpy.load_file(file)
    return caches


def musubi_captions(folder):
    return {name: metadata["caption1"] for name, (metadata, _) in read_musubi(folder).items()}


def token_ids(folder, text):
    from transformers import CLIPTokenizer

    return CLIPTokenizer.from_pretrained(folder)(text, verbose=False).input_ids


def write_table(file, rows):
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    ("format", "read"), [("files", read_files), ("parquet", read_parquet), ("webdataset", read_webdataset)]
)
def test_a_generic_format_holds_what_the_store_gives_and_forecasts_its_size(store_of, tmp_path, family, format, read):
    totals, wanted = [], [tensors(item) for item in Store(store_of(family))]
    export(store_of(family), format, tmp_path, progress=lambda _, total: totals.append(total))
    for got, row in zip(read(tmp_path), wanted, strict=True):
        assert_same(got, row)
        assert ("pooled_text_embeds" in got) == (family in ("sd3", "flux1"))
        assert got["text_embeds"].dtype == (np.float32 if family == "z-image" else np.float16)
    assert len({len(row["text_embeds"]) for row in wanted}) == (3 if family in ("wan", "z-image", "qwen-image") else 1)
    assert set(totals) == {sum(array.nbytes for row in wanted for array in row.values())}


def test_a_parquet_file_has_fewer_rows_if_they_are_large(store_of, tmp_path, monkeypatch):
    wanted = [tensors(item) for item in Store(store_of("flux1"))]
    monkeypatch.setattr(parquet, "FILE_BYTES", 2 * sum(array.nbytes for array in wanted[0].values()))
    export(store_of("flux1"), "parquet", tmp_path)
    assert [pq.read_metadata(file).num_rows for file in sorted(tmp_path.iterdir())] == [2, 1]


@pytest.mark.parametrize(
    ("family", "format", "instead"),
    [
        ("sd15", "kohya", "files, webdataset or parquet"),
        ("wan", "kohya", "files, musubi, webdataset or parquet"),
        ("flux1", "musubi", "files, kohya, webdataset or parquet"),
        ("sd3", "ai-toolkit", "files, kohya, webdataset or parquet"),
        ("z-image", "simpletuner", "files, musubi, webdataset or parquet"),
    ],
)
def test_a_format_for_other_families_is_refused(store_of, tmp_path, family, format, instead):
    with pytest.raises(InputError, match=f"--format {format} is for .* holds {family} .* --format {instead}"):
        export(store_of(family), format, tmp_path)


def test_max_tokens_applies_only_to_a_family_of_clip_alone(store_of, tmp_path):
    for family in ("sd3", "wan"):
        with pytest.raises(InputError, match=f"--max-tokens .* {family} .*--max-length"):
            export(store_of(family), "files", tmp_path, max_tokens=75)
    assert export(store_of("sd15"), "files", tmp_path, max_tokens=75)[0].written == 3


def test_kohyas_launcher_refuses_another_family(store_of):
    with pytest.raises(InputError, match=r"trains SDXL.* holds wan "):
        StoredCaptions(str(store_of("wan")))


@pytest.mark.parametrize(("family", "tokenizer"), [("flux1", "tokenizer_2"), ("sd3", "tokenizer_3")])
def test_kohyas_cache_has_its_arrays_and_its_tokenizers_masks(images, extract, family_model, family, tokenizer):
    folder = images(CAPTIONS | {"c.png": LONG})
    store = extract(family, folder, max_length=40)
    assert "--t5xxl_max_token_length 40" in export(store, "kohya")[1].settings
    t5 = Tokenizer.from_file(str(family_model(family) / tokenizer / "tokenizer.json"))
    for item in Store(store):
        text, pooled = tensors(item).values()
        mask = (np.arange(40) < len(t5.encode(item["prompt"]))).astype(np.int64)
        wanted = {"t5_out": text[-40:], "t5_attn_mask": mask, "apply_t5_attn_mask": np.array(False)}
        if family == "flux1":
            wanted |= {"l_pooled": pooled, "txt_ids": np.zeros((40, 3), np.float32)}
        else:
            wanted |= {"lg_out": text[:77, text[0] != 0], "lg_pooled": pooled, "apply_lg_attn_mask": np.array(False)}
            for name, own in (("clip_l_attn_mask", "tokenizer"), ("clip_g_attn_mask", "tokenizer_2")):
                ids = token_ids(family_model(family) / own, item["prompt"])
                wanted[name] = (np.arange(77) < len(ids)).astype(np.int64)
        with np.load(folder / f"{item['id'].removesuffix('.png')}_{family.removesuffix('1')}_te.npz") as cache:
            assert_same(cache, wanted)


def test_kohya_is_refused_sd3_without_t5(images, extracted, family_model, tmp_path):
    model = shutil.copytree(family_model("sd3"), tmp_path / "model", ignore=shutil.ignore_patterns("*_3"))
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(
        json.dumps(index | dict.fromkeys(["text_encoder_3", "tokenizer_3"], [None] * 2))
    )
    with pytest.raises(InputError, match=r"without T5.*--encoder-file"):
        export(extracted(images(CAPTIONS), model=model), "kohya")
    shutil.rmtree(tmp_path / "store")
    shards = map(safetensors.torch.load_file, family_model("sd3").glob("text_encoder_3/*.safetensors"))
    safetensors.torch.save_file(dict(ChainMap(*shards)), tmp_path / "t5.safetensors")
    options = {"encoder_file": [tmp_path / "t5.safetensors"], "tokenizer": family_model("sd3")}
    assert export(extracted(images(CAPTIONS), model=model, **options), "kohya")[0].written == 2


@pytest.mark.parametrize(
    ("family", "code", "name", "key"),
    [
        ("wan", "wan", "wan", "varlen_t5_float16"),
        ("z-image", "zi", "z_image", "varlen_llm_embed_float32"),
        ("qwen-image", "qi", "qwen_image", "varlen_vl_embed_float16"),
    ],
)
def test_musubis_cache_has_its_names_and_metadata(images, extract, tmp_path, family, code, name, key):
    store = extract(family, images(CAPTIONS))
    export(store, "musubi", tmp_path / "cache")
    caches = read_musubi(tmp_path / "cache")
    assert len(caches) == 2
    for item in Store(store):
        metadata, arrays = caches[f"{item['id'].removesuffix('.png')}_{code}_te.safetensors"]
        assert metadata.items() >= {"architecture": name, "caption1": item["prompt"], "format_version": "1.0.1"}.items()
        assert_same(arrays, {key: item["text_embeds"].numpy()})


def test_musubis_caches_are_named_after_videos_or_their_caption_files(extract, tmp_path):
    rows = [{"video_path": "C:\\clips\\a.mp4", "caption": "a fox"}, {"video_path": "/frames/b", "caption": "a lake"}]
    table, cache = write_table(tmp_path / "rows.jsonl", rows), tmp_path / "store/exports/musubi"
    with pytest.raises(InputError, match=r"--id-column video_path"):
        export(extract("wan", table), "musubi")
    export(extract("wan", table, id_column="video_path"), "musubi")
    assert musubi_captions(cache) == {"a_wan_te.safetensors": "a fox", "b_wan_te.safetensors": "a lake"}

    (tmp_path / "c.v2.txt").write_text("a boat\n")
    export(extract("wan", tmp_path / "*.txt"), "musubi")
    assert musubi_captions(cache) == {"c.v2_wan_te.safetensors": "a boat"}
    (tmp_path / "c.v2.txt").write_text("a boat\nin fog\n")
    with pytest.raises(InputError, match=r"c.v2.txt was read as a list of prompts.*JSONL"):
        export(extract("wan", tmp_path / "*.txt"), "musubi")


def test_a_folder_of_videos_is_read_like_one_of_images(extract, tmp_path):
    (videos := tmp_path / "videos").mkdir()
    for name, content in {"a.v2.MP4": "", "a.v2.txt": "a boat\nin fog"}.items():
        (videos / name).write_text(content)
    store = extract("wan", videos, caption_lines="join")
    export(store, "musubi")
    assert musubi_captions(tmp_path / "store/exports/musubi") == {"a.v2_wan_te.safetensors": "a boat in fog"}
    assert Store(store).image_path(0) == str(videos / "a.v2.MP4")
    (videos / "a.v2.txt").write_text("a ship")
    with pytest.raises(InputError, match=r"hachimi (extract|update)"):
        export(store, "musubi")
    table = write_table(videos / "rows.jsonl", [{"caption": "a fox"}])
    with pytest.raises(InputError, match="Name that file"):
        extract("wan", videos)
    assert Store(extract("wan", table))[0]["prompt"] == "a fox"


def test_ids_that_are_not_musubis_paths_are_refused(extract, tmp_path):
    rows = [{"n": n, "image_path": f"{1 - n}.png", "caption": f"fox {n}"} for n in range(2)]
    table = write_table(tmp_path / "rows.jsonl", rows)
    store = extract("wan", table, id_column="n")
    run(*refusal(r"'1.png' .* has the id '0'.*--id-column image_path", store, "musubi"))
    export(store, "musubi", tmp_path / "cache")
    assert musubi_captions(tmp_path / "cache") == {"1_wan_te.safetensors": "fox 0", "0_wan_te.safetensors": "fox 1"}
    with pytest.raises(InputError, match=r"the id '0' .* is not the path"):
        export(extract("wan", ["a fox"]), "musubi")


def test_two_captions_for_one_of_musubis_names_are_refused(images, extract):
    with pytest.raises(InputError, match=r"'a.png' and 'more/a.jpg' have different captions"):
        export(extract("wan", images({"a.png": "a fox", "more/a.jpg": "a lake"})), "musubi")


@pytest.mark.parametrize("lines", ["first", "join"])
def test_musubi_needs_every_line_and_line_break_of_a_caption_file(images, extract, tmp_path, lines):
    store = extract("z-image", images({"a.png": "a fox\nin snow\n", "b.png": "a lake\n"}), caption_lines=lines)
    run(*refusal(r"1 caption.*a\.png", store, "musubi"))
    export(store, "musubi", tmp_path / "cache")
    assert musubi_captions(tmp_path / "cache")["a_zi_te.safetensors"] == "a fox\nin snow"


@pytest.mark.parametrize(("family", "wrong", "right"), [("qwen-image", None, 1024), ("wan", 513, 512)])
def test_a_caption_that_musubi_would_cut_elsewhere_is_refused(images, extract, family, wrong, right):
    store = extract(family, images({"a.png": "a fox", "long.png": LONG}), max_length=wrong)
    run(*refusal(rf"1 caption\(s\): long.png.*--max-length {right}", store, "musubi"))
    assert export(store, "musubi")[0].written == 2
    assert export(store, "musubi")[0].written == 0  # the caption makes the header longer than one read


def test_musubi_gets_unknown_characters_only_as_its_own_tokenizer_reads_them(images, extracted, tmp_path, monkeypatch):
    tokenizer = shutil.copytree(UNKNOWN / "tokenizer", tmp_path / "tokenizer")
    definition = json.loads((tokenizer / "tokenizer.json").read_bytes())
    (tokenizer / "tokenizer.json").write_text(json.dumps(definition | {"model": definition["model"] | {"unk_id": 2}}))
    store = extracted(images({"a.png": "a fox", "b.png": "a 猞猁"}), tokenizer=tokenizer, **WAN)
    monkeypatch.setattr(musubi, "_UMT5_WITH_WRONG_UNKNOWN", read_manifest(Location(store)).tokenizers, raising=False)
    shutil.copy(UNKNOWN / "tokenizer" / "tokenizer.json", tokenizer)
    run(*refusal(r"1 caption\(s\): b\.png", store, "musubi"))
    export(store, "musubi", tmp_path / "cache")
    (got,) = read_musubi(tmp_path / "cache")["b_wan_te.safetensors"][1].values()
    assert_close(got, Encoder.load(**WAN, tokenizer=tokenizer).encode(["a 猞猁"]).text_embeds[0].numpy())


def test_musubi_gets_the_images_and_the_videos_of_one_folder(images, extract, tmp_path):
    export(extract("wan", images({"a.png": "a fox", "b.mp4": "a lake"})), "musubi", tmp_path / "cache")
    assert musubi_captions(tmp_path / "cache") == {"a_wan_te.safetensors": "a fox", "b_wan_te.safetensors": "a lake"}


def test_what_musubi_cached_itself_is_never_taken_for_current_or_mixed_in(images, extract, tmp_path):
    store, cache = extract("wan", images(CAPTIONS)), tmp_path / "cache"
    export(store, "musubi", cache)
    metadata, arrays = read_musubi(cache)["a_wan_te.safetensors"]
    safetensors.numpy.save_file({"varlen_t5_bfloat16": arrays.popitem()[1]}, cache / "a_wan_te.safetensors", metadata)
    assert export(store, "musubi", cache)[0].written == 1
    assert read_musubi(cache)["a_wan_te.safetensors"][1].keys() == {"varlen_t5_float16"}
    for name in ("a_0512x0512_wan", "b.v2_00000-081_0512x0512_wan", "c_00000-081_0512x0512_wan", "c_wan_te"):
        (cache / f"{name}.safetensors").touch()
    with pytest.raises(InputError, match=r"1 .* not in the store .*c_wan_te"):
        export(store, "musubi", cache, overwrite=True)


@pytest.mark.parametrize(
    ("family", "format", "suffix"), [("flux1", "kohya", "_flux_te.npz"), ("wan", "musubi", "_wan_te.safetensors")]
)
def test_an_edit_stops_an_export_until_update_refreshes_it(images, extract, monkeypatch, family, format, suffix):
    folder = images(CAPTIONS | {"c.png": "a cub"})
    store = extract(family, folder)
    export(store, format, folder)
    export(store, "parquet")
    before = {file.name: file.read_bytes() for file in folder.glob(f"*{suffix}")}
    images({"a.png": "a white fox in snow"})
    (folder / "c.png").unlink()
    with pytest.raises(InputError, match=r"'a.png' has changed"):
        export(store, format, folder)
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_on_ray", encode_here())
    with pytest.raises(SystemExit, match="0"):
        main(["update", str(store)])
    is_same = {file.name: file.read_bytes() == before[file.name] for file in folder.glob(f"*{suffix}")}
    assert is_same == {f"a{suffix}": False, f"b.v2{suffix}": True}
    for got, item in zip(read_parquet(store / "exports/parquet"), Store(store), strict=True):
        assert_same(got, tensors(item))
