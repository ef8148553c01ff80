"""Whatever is read from a store is what was written, or the read stops."""

import re
import shlex
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import torch
from torch.utils.data import DataLoader

from hachimi_ray import Store, cli
from hachimi_ray.batch.datasets.read import plan_scan
from hachimi_ray.errors import DamageError
from hachimi_ray.location import Location
from hachimi_ray.safetensors_header import decode_header, header_size
from hachimi_ray.store import shard
from hachimi_ray.store.manifest import read_manifest
from tests.batch.fakes import Spelling, assert_spells, numbered, shard_files, swap, write_lines
from tests.stores import build_store

RELEASED = Path(__file__).parent.parent / "compatibility"
OLD = {
    "format 1": RELEASED / "store-v1",
    "format 2": RELEASED / "store-v2",
    "old wan": RELEASED / "families-v1" / "wan" / "store",
    "old z-image": RELEASED / "families-v1" / "z-image" / "store",
}
NEW = ["fp16", "int8", "wan", "z-image"]
PROMPTS = ["a red fox", "a lake", "two boats"]
MISMATCH = r"\.safetensors does not match its checksum"


@pytest.fixture(scope="module")
def originals(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("damage")
    for kind in NEW:
        family = RELEASED / "families-v1" / kind / "model"
        options = {"model": family} if family.exists() else {"model": tiny_model, "storage": kind}
        build_store(PROMPTS, out=folder / kind, shard_windows=2, **options)
    return OLD | {kind: folder / kind for kind in NEW}


@pytest.fixture
def copy(originals, tmp_path, monkeypatch):
    """Copies a store to a machine that has never read it."""
    monkeypatch.setenv("HACHIMIMT_CACHE", str(tmp_path / "cache"))
    return lambda kind: shutil.copytree(originals[kind], tmp_path / "store")


@pytest.fixture
def scanned(monkeypatch, tmp_path):
    """Counts the times that any process has read a shard in full."""
    log, scan = tmp_path / "scans", shard.ShardReader.scan
    log.touch()

    def logged(reader, file):
        with log.open("a") as marks:
            marks.write(".")
        return scan(reader, file)

    monkeypatch.setattr(shard.ShardReader, "scan", logged)
    return lambda: len(log.read_text())


def everything(path):
    """The bytes of every window that the store uses."""
    store = Store(path)
    items = map(store.by_prompt, ["", *(prompt for row in store._rows for prompt in row.prompts)])
    return [value.numpy().tobytes() for item in items for value in item.values() if torch.is_tensor(value)]


def flipped(data, position, bits=1):
    return data[:position] + bytes([data[position] ^ bits]) + data[position + 1 :]


def damage_every_window(path):
    for file in shard_files(path):
        data = bytearray(file.read_bytes())
        for name, tensor in decode_header(data).tensors.items():
            if name not in ("keys", "text_embeds_starts"):
                for position in range(tensor.offset, tensor.offset + tensor.nbytes, 16):
                    data[position] ^= 1
        file.write_bytes(data)


@pytest.mark.parametrize("read_before", [False, True])
@pytest.mark.parametrize("kind", [*NEW, *OLD])
def test_one_changed_bit_in_any_tensor_stops_the_read(copy, kind, read_before):
    path = copy(kind)
    if read_before:
        everything(path)
    for file in shard_files(path):
        sound = file.read_bytes()
        for name, tensor in decode_header(sound).tensors.items():
            for position in (tensor.offset, tensor.offset + tensor.nbytes - 1) if name != "keys" else ():
                file.write_bytes(flipped(sound, position))
                with pytest.raises(DamageError, match=file.name):
                    everything(path)
        file.write_bytes(sound)


def scan_blocks(path):
    scan = plan_scan(Location(path), None, None, 0, True)
    return list(scan.blocks(0, scan.rows, 1e9))


READERS = {
    "a row": lambda path: Store(path)[0],
    "a batch": lambda path: next(iter(DataLoader(Store(path), batch_size=2))),
    "a stream": lambda path: next(iter(Store(path).stream(shuffle=True))),
    "an id": lambda path: Store(path).by_id("1"),
    "a dropped caption": lambda path: Store(path, dropout=1)[0],
    "a pipeline": lambda path: Store(path).pipeline_kwargs(0),
    "read_store": scan_blocks,
}


@pytest.mark.parametrize("kind", ["fp16", "format 2"])
def test_every_way_of_reading_is_checked(copy, kind):
    damage_every_window(path := copy(kind))
    for read in READERS.values():
        with pytest.raises(DamageError, match=MISMATCH):
            read(path)


@pytest.mark.parametrize("kind", ["int8", "z-image", "format 2", "old z-image"])
def test_a_change_anywhere_in_a_header_stops_the_read(copy, kind):
    path = copy(kind)
    file, reader = shard_files(path)[0], Store(path)._windows
    [number] = [number for number in reader._shards if reader.checksum(number) == file.stem]
    sound = file.read_bytes()
    reader._window(number, 0)
    changed = [flipped(sound, position) for position in range(header_size(sound))]
    changed += [sound.replace(b'"I8"', b'"U8"'), sound.replace(b'"format_version":"', b'"format_version":9"')]
    for data in {*changed} - {sound}:
        file.write_bytes(data)
        reader._pid = None  # as in a new process
        with pytest.raises(DamageError, match=file.name):
            reader._window(number, 0)


def test_a_sound_shard_under_anothers_name_stops_the_read(tiny_model, tmp_path):
    build_store(numbered(2), out=tmp_path, model=tiny_model, encode=Spelling(shard_windows=1))
    first, second, _ = shard_files(tmp_path)
    assert first.stat().st_size == second.stat().st_size
    swap(first, second)
    with pytest.raises(DamageError, match=MISMATCH):
        everything(tmp_path)


@pytest.mark.parametrize("kind", ["fp16", "format 2"])
def test_damage_to_a_shard_that_is_already_open_stops_the_read(copy, kind):
    store = Store(copy(kind))
    store[0]
    damage_every_window(Path(store.path))
    with pytest.raises(DamageError, match=MISMATCH):
        store[0]


def test_a_change_anywhere_in_the_index_stops_the_read(copy):
    path = copy("fp16")
    [file] = path.glob("index/*")
    sound = file.read_bytes()
    for position in range(0, len(sound), 41):
        file.write_bytes(flipped(sound, position))
        with pytest.raises(DamageError, match=file.name):
            Store(path)[0]


@pytest.mark.parametrize("damaged", ["shards/*/*", "index/*"])
def test_the_command_that_the_error_prints_repairs_the_store(tiny_model, tmp_path, damaged):
    path = tmp_path / "the fox's store"
    build_store(write_lines(tmp_path / "a.txt", PROMPTS), out=path, model=tiny_model, prefix="zorp, ")
    expected, file = everything(path), max(path.glob(damaged), key=lambda file: file.stat().st_size)
    file.write_bytes(flipped(file.read_bytes(), file.stat().st_size // 2))
    with pytest.raises(DamageError) as error:
        everything(path)
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main(shlex.split(re.search(r"`hachimi (.*?)`", str(error.value))[1]))
    assert everything(path) == expected


@pytest.mark.parametrize("kind", NEW)
def test_a_new_store_is_checked_without_reading_a_shard_in_full(copy, scanned, kind, tmp_path):
    assert everything(copy(kind)) and not scanned() and not (tmp_path / "cache").exists()


def test_an_old_shard_is_read_in_full_once_for_all_workers_and_passes(copy, scanned):
    path = copy("format 1")
    loader = DataLoader(Store(path), sampler=[0, 0, 2, 2, 3, 3], num_workers=2, multiprocessing_context="fork")
    assert len([*loader, *loader]) == 12
    everything(path)
    assert scanned() == len(shard_files(path))


@pytest.mark.parametrize("fault", ["damaged", "cut short", "unwritable"])
def test_a_faulty_cache_folder_costs_only_time(copy, tmp_path, fault):
    path = copy("format 2")
    expected, entries = everything(path), [file for file in tmp_path.glob("cache/*/*") if file.stat().st_size]
    assert len(entries) == 2
    for entry in entries:
        entry.write_bytes(flipped(entry.read_bytes(), 9) if fault == "damaged" else entry.read_bytes()[:-4])
    if fault == "unwritable":
        shutil.rmtree(tmp_path / "cache")
        (tmp_path / "cache").touch()
    assert everything(path) == expected
    damage_every_window(path)
    with pytest.raises(DamageError, match=MISMATCH):
        Store(path)[0]


def test_the_most_checksums_fit_in_the_header_that_earlier_releases_read(tmp_path):
    for count in (shard._MOST_CHECKSUMS, shard._MOST_CHECKSUMS + 1):
        outputs = {"text_embeds": torch.ones(count, 2, 1).half().numpy()}
        outputs["pooled_text_embeds"] = outputs["text_embeds"][:, 0]
        keys = torch.zeros(count, 16, dtype=torch.uint8).numpy()
        shard.write_shard(Location(tmp_path / str(count)), "0" * 32, "fp16", "int8", keys, outputs)
    assert [header_size(file.read_bytes()) < 1 << 16 for file in tmp_path.rglob("*.safetensors")] == [True, True]


def test_a_shard_with_too_many_windows_for_its_header_is_checked_like_an_old_one(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(shard, "_MOST_CHECKSUMS", 1)
    build_store(numbered(3), out=tmp_path, model=tiny_model, encode=Spelling())
    assert_spells(tmp_path, numbered(3), tiny_model)
    damage_every_window(tmp_path)
    with pytest.raises(DamageError, match=MISMATCH):
        Store(tmp_path)[0]


def test_an_old_store_that_is_continued_has_both_kinds_of_shard_checked(copy, scanned):
    path = copy("format 2")
    options = {"model": RELEASED / "quantized-v1" / "int8", "backend": "torch", "max_windows": 2}
    assert build_store(["a hen"], out=path, append=True, encode=Spelling(), **options).encoded == 1
    table = pq.read_table(path / read_manifest(Location(path)).shards.path)
    assert [bool(digest) for digest in table["header"].to_pylist()] == [False, False, True]
    assert everything(path) and scanned() == 2
    damage_every_window(path)
    for row in (0, 2):
        with pytest.raises(DamageError, match=MISMATCH):
            Store(path)[row]


@pytest.mark.parametrize("kind", ["int8", "old z-image"])
def test_reads_from_object_storage_are_checked(copy, s3, kind):
    path = copy(kind)

    def uploaded(name):
        for file in filter(Path.is_file, path.rglob("*")):
            (Location(s3) / name / str(file.relative_to(path))).write(file.read_bytes())
        return f"{s3}/{name}"

    assert everything(uploaded("sound")) == everything(path)
    damage_every_window(path)
    with pytest.raises(DamageError, match=f"s3://.*{MISMATCH}"):
        Store(uploaded("damaged")).__getitems__([0, 1])
