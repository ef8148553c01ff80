"""An encoder whose output spells its input, so that a row shows exactly which window it was given."""

import json
import os
import shutil

import numpy as np

from hachimi_ray import Store
from hachimi_ray.batch.steps.encode import unpack
from hachimi_ray.batch.tracker import EncodeStats
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.hashing import digest
from hachimi_ray.options import ModelOptions
from hachimi_ray.store.shard import write_shard
from hachimi_ray.text.clip_windows import ClipWindower


class Spelling:
    """An `encode` for build_store that counts its windows. It is interrupted once it has written `stop_at` of them."""

    def __init__(self, shard_windows=4, stop_at=None):
        self.shard_windows, self.stop_at = shard_windows, stop_at
        self.windows = 0

    def __call__(self, work, session):
        spec, stats = work.spec, EncodeStats()
        precision = spec.options.precision.replace("auto", "fp16")
        for part in np.flatnonzero(work.missing):
            for batch in work.batches(int(part), self.shard_windows):
                keys, ids = unpack(batch, spec.layout)
                text = np.zeros((len(ids), 77, spec.layout.width), np.float16)
                text[:, :, :2] = ids.transpose(0, 2, 1)
                text[:, :, 2] = mark(spec.identity)
                text[:, :, -1] = 1  # A1111's weighting divides by the mean of each encoder's channels
                pooled = np.zeros((len(ids), spec.layout.pooled_width), np.float16)
                outputs = {"text_embeds": text, "pooled_text_embeds": pooled}
                stats.bytes += write_shard(work.root, spec.identity, precision, work.storage, keys, outputs)
                self.windows += len(ids)
                if self.stop_at is not None and self.windows >= self.stop_at:
                    raise KeyboardInterrupt
        return stats


def mark(identity):
    return int(identity[:8], 16) % 2048


def assert_spells(out, prompts, model, *, version=None, max_windows=1):
    store = Store(out, version=version)
    windower = ClipWindower(open_checkpoint(ModelOptions(model=model)).tokenizers, max_windows)
    assert [store[row]["prompt"] for row in range(len(store))] == prompts
    for row, prompt in enumerate(prompts):
        text = store[row]["text_embeds"].numpy()
        assert (text[:, :2] == windower([prompt]).ids.transpose(0, 2, 1).reshape(-1, 2)).all()
        assert (text[:, 2] == mark(store.identity)).all()


def write_lines(path, prompts):
    path.write_text("".join(f"{prompt}\n" for prompt in prompts))
    return path


def numbered(count, word="fox"):
    return [f"a {word} number {number}" for number in range(count)]


def shard_files(out):
    return sorted(out.glob("shards/*/*.safetensors"))


def swap(first, second):
    """Exchange two files' contents, and leave their times of modification as they were."""
    contents = first.read_bytes(), second.read_bytes()
    for file, content in zip((second, first), contents, strict=True):
        before = file.stat()
        file.write_bytes(content)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def captioned(folder, captions):
    folder.mkdir(parents=True, exist_ok=True)
    for name, caption in captions.items():
        (folder / f"{name}.png").write_bytes(b"pixels")
        (folder / f"{name}.txt").write_text(caption)
    return folder


def other_tokenizer(model, folder, words=("fox</w>", "dog</w>")):
    """The model's tokenizers with the ids of two words exchanged, so that no count of tokens changes."""
    for name in ("tokenizer", "tokenizer_2"):
        file = shutil.copytree(model / name, folder / name) / "vocab.json"
        vocab = json.loads(file.read_text())
        vocab[words[0]], vocab[words[1]] = vocab[words[1]], vocab[words[0]]
        file.write_text(json.dumps(vocab))
    return folder


def edit_json(file, change):
    data = json.loads(file.read_text())
    change(data)
    file.write_text(json.dumps(data, indent=1))


def to_format_1(out):
    """Leave in each manifest only what format 1 has."""
    fields = "version created encoder max_windows storage sources counts empty index keys shards skipped run"
    for file in out.glob("manifests/*.json"):
        data = json.loads(file.read_text())
        data = {"format_version": 1} | {name: data[name] for name in fields.split()}
        names = ("name", "kind", "rows", "digest", "stamp", "options")
        data["sources"] = [{name: source[name] for name in names} for source in data["sources"]]
        file.write_text(json.dumps(data, indent=1))


def without_recipe(out):
    """Leave the manifests in format 2, without the record of their runs."""
    for file in out.glob("manifests/*.json"):
        data = json.loads(file.read_text())
        del data["recipe"], data["checksum"]
        file.write_text(json.dumps(data | {"checksum": digest(data)}, indent=1))


def flip(file, share=0.5):
    """Change one bit, this far into the file."""
    data = bytearray(file.read_bytes())
    data[int(share * (len(data) - 1))] ^= 1
    file.write_bytes(data)
