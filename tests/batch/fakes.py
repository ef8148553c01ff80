"""An encoder whose output spells its input, so that a row shows exactly which window it was given."""

import numpy as np

from hachimi_ray import Store
from hachimi_ray.batch.ledger import Progress
from hachimi_ray.batch.worker import unpack
from hachimi_ray.checkpoint.open import open_checkpoint
from hachimi_ray.options import ModelOptions
from hachimi_ray.store.shard import write_shard
from hachimi_ray.text.windows import Windower


class Spelling:
    """An `encode` for build_store that counts its windows."""

    def __init__(self, shard_windows=4):
        self.shard_windows = shard_windows
        self.windows = 0

    def __call__(self, work, session):
        spec, progress = work.spec, Progress()
        precision = spec.options.precision.replace("auto", "fp16")
        for part in np.flatnonzero(work.missing):
            for batch in work.plan.work(int(part), self.shard_windows):
                keys, ids = unpack(batch)
                text = np.zeros((len(ids), 77, sum(spec.widths)), np.float16)
                text[:, :, :2] = ids.transpose(0, 2, 1)
                text[:, :, 2] = mark(spec.identity)
                pooled = np.zeros((len(ids), spec.pooled_width), np.float16)
                progress.written += write_shard(work.root, spec.identity, precision, work.storage, keys, text, pooled)
                self.windows += len(ids)
        return progress


def mark(identity):
    return int(identity[:8], 16) % 2048


def assert_spells(out, prompts, model, *, version=None, max_windows=1):
    store = Store(out, version=version)
    windower = Windower(open_checkpoint(ModelOptions(model=model)).tokenizers, max_windows)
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
