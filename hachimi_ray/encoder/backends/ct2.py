"""The CTranslate2 back end. It computes the hidden state, and torch computes the pooled vector from that."""

from __future__ import annotations

import logging
import os
import shutil
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import safetensors.torch
import torch
import xxhash
from filelock import FileLock
from torch import Tensor, nn

from hachimi_ray.cache import cache_dir
from hachimi_ray.encoder.backends.ct2_convert import convert
from hachimi_ray.encoder.backends.ct2_cuda import ct2_device
from hachimi_ray.encoder.quantize.folder import restore_tower
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.models.clip import Tower
from hachimi_ray.models.text_model import Encoded

if TYPE_CHECKING:
    from hachimi_ray.checkpoint.stored import StoredEncoder
    from hachimi_ray.encoder.identity import EncoderSpec

log = logging.getLogger(__name__)

# Increase this whenever the output of `convert` changes, so that older conversions are not reused.
_CONVERSION = 1
_CONVERSIONS_KEPT = 3
_SECONDS_IN_USE = 600


def converted(spec: EncoderSpec, towers: Iterable[Tower]) -> Path:
    """Return this node's cached conversion of the encoder. `towers` is consumed only if there is none yet."""
    figures = xxhash.xxh3_64_hexdigest(spec.calibration or b"")
    folder = cache_dir() / "ctranslate2" / f"{spec.identity}-{figures}-v{_CONVERSION}"
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.is_dir():
            log.info("Converting the encoder for CTranslate2, once, into %s.", folder)
            draft = folder.with_suffix(".partial")
            shutil.rmtree(draft, ignore_errors=True)  # left by a process that was killed
            draft.mkdir()
            try:
                for tower in towers:
                    convert(tower, spec.calibration, draft / tower.config.name)
                draft.rename(folder)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
        folder.touch()
    _prune(folder.parent)
    return folder


def _prune(cache: Path) -> None:
    """Delete old conversions, which take a gigabyte each. A recently used one stays, since it may be loading."""
    with FileLock(cache / "prune.lock"):
        folders = sorted((path for path in cache.glob("*-v*") if not path.suffix), key=os.path.getmtime)
        for folder in folders[:-_CONVERSIONS_KEPT]:
            with FileLock(folder.with_suffix(".lock")):
                if time.time() - folder.stat().st_mtime > _SECONDS_IN_USE:
                    shutil.rmtree(folder.with_suffix(".partial"), ignore_errors=True)
                    shutil.rmtree(folder.rename(folder.with_suffix(".partial")))


class Ct2Tower(nn.Module):
    def __init__(
        self, folder: Path, stored: StoredEncoder, method: str | None, device: torch.device, threads: int
    ) -> None:
        super().__init__()
        import ctranslate2

        path, where = folder / stored.slot.kind, ct2_device(device)
        try:
            state = safetensors.torch.load((path / "tail.safetensors").read_bytes())
            self.generator = ctranslate2.Generator(
                str(path),
                device=where,
                device_index=(device.index or 0) if where == "cuda" else 0,
                compute_type="int8_float32" if method else "float32",
                intra_threads=threads,
            )
        except (OSError, RuntimeError, ValueError, safetensors.SafetensorError) as error:
            raise HachimiError(
                f"CTranslate2 can't load {folder} on the {where}: {error}. "
                "Delete that folder to convert the encoder again, or use --backend torch."
            ) from None
        self.tail = restore_tower(stored, method, {name: value.to(device) for name, value in state.items()})

    def forward(self, ids: Tensor, count: None = None) -> Encoded:
        """CTranslate2 computes whole windows, so it shares no prefix."""
        import ctranslate2

        tail, windows = self.tail, ids.cpu()
        # CTranslate2 does not check token ids, and would read past the end of its embedding table.
        if windows.min() < 0 or windows.max() >= tail.config.vocab:
            raise InputError(f"A token id is outside {tail.config.name}'s vocabulary of {tail.config.vocab} tokens.")
        logits = self.generator.forward_batch(windows.tolist())
        if logits.device != "cpu":
            logits = logits.to_device(ctranslate2.Device.cpu)
        hidden = torch.from_numpy(np.array(logits)).to(ids.device)  # [B, 77, width]
        return tail.outputs(hidden[:, 1:], ids)
