"""A loaded encoder on this node's device: windows in, checked embeddings out."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from hachimi_ray.checkpoint.config import ROWS
from hachimi_ray.checkpoint.open import Checkpoint, open_checkpoint
from hachimi_ray.encoder.backends import ct2_cuda
from hachimi_ray.encoder.backends.cpu import tune_for_cpu
from hachimi_ray.encoder.backends.cpu_streams import in_streams
from hachimi_ray.encoder.backends.cuda import FusedTowers
from hachimi_ray.encoder.backends.outputs import AnyOutputs, Int8Outputs, Outputs
from hachimi_ray.encoder.backends.runners import CpuRunner, CudaRunner, Wait
from hachimi_ray.encoder.loading import load_tower
from hachimi_ray.errors import CheckpointError, HachimiError
from hachimi_ray.hardware.probe import native_bf16
from hachimi_ray.hardware.profile import default_batch_size
from hachimi_ray.models.clip import Backend, Towers
from hachimi_ray.text.windows import Windower

if TYPE_CHECKING:
    from hachimi_ray.encoder.spec import EncoderSpec
    from hachimi_ray.hardware import HardwareProfile

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_BATCHES_IN_FLIGHT = 2  # one running and one queued keep a GPU busy
_MOST_PINNED_BYTES = 1 << 30  # torch keeps page-locked memory for reuse, so it is never returned


class Engine:
    def __init__(self, spec: EncoderSpec, profile: HardwareProfile) -> None:
        checkpoint = open_checkpoint(spec.options, spec.snapshots)
        _require_same_encoder(spec, checkpoint)
        if spec.backend == "ctranslate2":
            profile = ct2_cuda.usable_profile(profile)
        self.profile = profile
        torch.set_num_threads(profile.ct2_threads)
        self.spec = spec
        self.windower = Windower(checkpoint.tokenizers, max_windows=spec.options.max_windows)
        self.device = torch.device("cpu")
        if profile.has_cuda:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.precision = resolve_precision(spec.options.precision, self.device, spec.backend, spec.method)
        self.batch_size = spec.options.batch_size or default_batch_size(profile)
        self._lock = threading.Lock()
        with explaining_out_of_memory(_too_small("the text encoders")):
            backend = self._load_backend(checkpoint, profile.ct2_threads)
        # CTranslate2 has threads of its own, and in int4 each stream would unpack the weights again.
        if not profile.has_cuda and spec.backend == "torch" and spec.method != "int4":
            backend = in_streams(backend, profile.ct2_threads)
        self._runner: CpuRunner | CudaRunner = CpuRunner(backend)
        if profile.has_cuda:
            self._runner = CudaRunner(backend, self.device, torch.tensor(self.windower.empty))
        while not self._fits(lambda: self._runner.prepare(self.batch_size)):
            self._halve()

    def encode_windows(
        self,
        ids: np.ndarray,
        dtype: torch.dtype = torch.float16,
        on_batch: Callable[[int], None] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """ids [N, towers, 77] to text [N, 77, D] and pooled [N, P], contiguous and on the CPU.

        `on_batch` is told the size of each finished batch. Calls from several threads take turns
        whole, so that one can write its result while the next computes.
        """
        new = self._allocator(len(ids), dtype)
        result = Outputs(
            text=new(dtype, ROWS, sum(self.spec.widths)),
            pooled=new(dtype, self.spec.pooled_width),
            sums=new(torch.float32),
        )
        self._fill(result, ids, on_batch)
        return result.text, result.pooled

    def encode_int8(self, ids: np.ndarray, on_batch: Callable[[int], None] | None = None) -> Int8Outputs:
        """As `encode_windows`, converted for `--storage int8` on the device: a CPU core can't keep up with a GPU."""
        new, width, half = self._allocator(len(ids), torch.int8), sum(self.spec.widths), torch.float16
        result = Int8Outputs(
            row0=new(half, width),
            scales=new(half, width),
            values=new(torch.int8, ROWS - 1, width),
            pooled=new(half, self.spec.pooled_width),
            sums=new(torch.float32),
        )
        self._fill(result, ids, on_batch)
        return result

    def _allocator(self, count: int, text_dtype: torch.dtype) -> Callable[..., Tensor]:
        """Makes host tensors of `count` windows, from a dtype and one window's shape."""
        size = count * ROWS * sum(self.spec.widths) * text_dtype.itemsize
        pin = self.device.type == "cuda" and 0 < size <= _MOST_PINNED_BYTES
        return lambda dtype, *shape: torch.empty(count, *shape, dtype=dtype, pin_memory=pin)

    def _fill(self, result: AnyOutputs, ids: np.ndarray, on_batch: Callable[[int], None] | None) -> None:
        count, dtype = len(ids), result.pooled.dtype
        source = self._allocator(count, dtype)(torch.int32, *ids.shape[1:])
        source.numpy()[:] = ids
        pending: deque[tuple[Wait, Tensor]] = deque()

        def submit(rows: slice) -> None:
            part = type(result)(*(tensor[rows] for tensor in result))
            pending.append((self._runner.submit(source[rows], part), part.sums))

        def finish_oldest() -> None:
            wait, sums = pending.popleft()
            wait()
            if not np.isfinite(sums.numpy()).all():
                raise HachimiError(self._non_finite_message(dtype))
            if on_batch is not None:
                on_batch(len(sums))

        in_flight = _BATCHES_IN_FLIGHT if self.device.type == "cuda" else 0
        with self._lock:
            done = 0
            while done < count:
                rows = slice(done, min(done + self.batch_size, count))
                if self._fits(partial(submit, rows)):
                    done = rows.stop
                else:
                    self._halve()
                while len(pending) > in_flight:
                    finish_oldest()
        while pending:
            finish_oldest()

    def _load_backend(self, checkpoint: Checkpoint, threads: int) -> Backend:
        device, dtype = self.device, DTYPES[self.precision]
        if self.spec.method or self.spec.backend == "ctranslate2":
            from hachimi_ray.encoder.backends.load import load_backend

            return load_backend(self.spec, checkpoint, device, dtype, threads)
        towers = [load_tower(checkpoint, i, dtype, device) for i in range(len(checkpoint.towers))]
        if device.type == "cuda" and dtype != torch.float32:
            return FusedTowers(towers, torch.cuda.get_device_capability(device))
        if device.type == "cpu":
            towers = [tune_for_cpu(tower, dtype, self.batch_size // threads) for tower in towers]
        return Towers(towers)

    @staticmethod
    def _fits(step: Callable[[], None]) -> bool:
        # The caller recovers, because in here the traceback still holds the failed batch's memory.
        try:
            step()
        except RuntimeError as error:
            if not _is_out_of_memory(error):
                raise
            return False
        return True

    def _halve(self) -> None:
        if self.batch_size == 1:
            raise _too_small("a single prompt")
        self.batch_size //= 2
        log.warning("Out of GPU memory: going on with batches of %d.", self.batch_size)
        self._runner.shrink(self.batch_size)

    def _non_finite_message(self, dtype: torch.dtype) -> str:
        if self.precision == "fp16":
            advice = "Try --precision bf16 or fp32; if those fail too, the weights are damaged."
        elif dtype == torch.float16:
            advice = "The weights or an adapter are damaged, or give values too large for fp16."
        else:
            advice = "The weights or an adapter are damaged."
        return f"{self.spec.options.model} gave NaN or infinity in {self.precision}. {advice}"


def resolve_precision(asked: str, device: torch.device, backend: str = "torch", method: str | None = None) -> str:
    """What `auto` means on this device. Any other choice stands, with a warning if it is slow."""
    if device.type == "cuda":
        fastest = "fp16" if backend == "torch" else "fp32"
        emulated = asked == "bf16" and torch.cuda.get_device_capability(device) < (8, 0)
    else:
        # An int8 product gives fp32 and its input is scaled in fp32, so bf16 between two would only add conversions.
        fastest = "bf16" if backend == "torch" and method != "int8" and native_bf16() else "fp32"
        emulated = asked not in ("auto", "fp32", fastest)
    if emulated:
        log.warning("%s is slow on this device. --precision auto would use %s.", asked, fastest)
    return fastest if asked == "auto" else asked


def _require_same_encoder(spec: EncoderSpec, checkpoint: Checkpoint) -> None:
    found = checkpoint.identity_parts
    if differing := [part for part, value in found.items() if spec.parts.get(part) != value]:
        raise CheckpointError(
            f"{spec.options.model} on this node is not the encoder that the job began with: it "
            f"differs in {', '.join(differing)}. Give every node the same files and start again."
        )


@contextlib.contextmanager
def explaining_out_of_memory(explanation: HachimiError) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        raise explanation from None


def _is_out_of_memory(error: RuntimeError) -> bool:
    # cuBLAS, the CUDA runtime and CTranslate2 each report it in words of their own.
    words = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)


def _too_small(what: str) -> HachimiError:
    return HachimiError(
        f"The GPU has too little free memory for {what}. Stop other programs that use it, "
        "or pass --quantize int8 or int4."
    )
