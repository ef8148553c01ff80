"""An encoder loaded on this node's device. It runs windows in batches and checks the results."""

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hachimi_ray.encoder.adaptation import PREPARED_BYTES, Adaptation
from hachimi_ray.encoder.backends.load import load_backend, make_runner, usable_profile
from hachimi_ray.encoder.backends.outputs import Int8Outputs, Outputs
from hachimi_ray.encoder.backends.prepared import Prepared
from hachimi_ray.encoder.backends.runners import Wait
from hachimi_ray.encoder.identity import require_same_encoder
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.families.family import Backend
from hachimi_ray.families.registry import open_checkpoint
from hachimi_ray.hardware import HardwareProfile
from hachimi_ray.hardware.probe import native_bf16
from hachimi_ray.hardware.profile import default_batch_size

log = logging.getLogger(__name__)

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
_MOST_PINNED_BYTES = 1 << 30  # torch keeps page-locked memory for reuse, so it is never returned
_QUANTIZED_BYTES = {"int8": 1.0, "fp8": 1.0, "int4": 0.6}  # per parameter


class Engine:
    def __init__(
        self,
        spec: EncoderSpec,
        profile: HardwareProfile,
        submitter: Executor | None = None,
        adaptation_bytes: int = PREPARED_BYTES,
    ) -> None:
        """Batches are submitted to the device from `submitter`'s thread, or else from the caller's."""
        self._submitter = submitter
        checkpoint = open_checkpoint(spec.options, spec.snapshots, spec.family)
        require_same_encoder(spec, checkpoint)
        self.spec = spec
        self.profile = profile = usable_profile(spec, profile)
        threads = profile.ct2_threads
        torch.set_num_threads(threads)
        self.windower = spec.family.windower_for(checkpoint, spec.options.dialect, spec.options.max_windows)
        self.device = torch.device("cpu")
        if profile.has_cuda:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.precision = resolve_precision(spec.options.precision, self.device, spec.backend, spec.method)
        self.batch_size = spec.options.batch_size or default_batch_size(profile)
        self._lock = threading.Lock()
        with explaining_out_of_memory(_too_small("the text encoders")):
            backend = load_backend(spec, checkpoint, self.device, DTYPES[self.precision], threads, self.batch_size)
        self._runner = make_runner(spec, backend, self.device, threads, torch.tensor(self.windower.empty))
        while not self._fits(lambda: self._runner.prepare(self.batch_size)):
            self._halve()
        self._prepared = Prepared(backend, adaptation_bytes)
        self._model_bytes = model_bytes(spec, profile)

    @property
    def nbytes(self) -> int:
        """The size of the model's weights, and of the adaptations that are prepared for it."""
        return self._model_bytes + self._prepared.nbytes

    def encode_windows(
        self,
        ids: np.ndarray,
        dtype: torch.dtype = torch.float16,
        on_batch: Callable[[int], None] | None = None,
        adaptation: Adaptation | None = None,
    ) -> tuple[Tensor, ...]:
        """Encode ids [N, encoders, length] into one contiguous CPU tensor [N, ...] per output of the layout.

        `on_batch` is called with the size of each finished batch. Calls from several threads run one
        after another, not interleaved, so that one thread can write its result while the next computes.
        """
        new = self._allocator(len(ids), dtype)
        result = Outputs(*(new(dtype, *shape) for shape in self.spec.layout.outputs.values()), new(torch.float32))
        if adaptation and adaptation.base != self.spec.identity:
            raise ValueError("The adaptation was resolved for another encoder.")
        self._fill(result, ids, on_batch, adaptation if adaptation and adaptation.checkpoint else None)
        return result[:-1]

    def encode_int8(self, ids: np.ndarray, on_batch: Callable[[int], None] | None = None) -> Int8Outputs:
        """Like `encode_windows`, but converts for `--storage int8` on the device. A CPU core is too slow for a GPU."""
        new, half = self._allocator(len(ids), torch.int8), torch.float16
        (rows, width), *others = self.spec.layout.outputs.values()
        text = new(half, width), new(half, width), new(torch.int8, rows - 1, width)
        result = Int8Outputs(*text, *(new(half, *shape) for shape in others), new(torch.float32))
        self._fill(result, ids, on_batch)
        return result

    def _allocator(self, count: int, text_dtype: torch.dtype) -> Callable[..., Tensor]:
        """Returns a function that allocates a host tensor for `count` windows, given a dtype and one window's shape."""
        size = count * self.spec.layout.rows * self.spec.layout.width * text_dtype.itemsize
        pin = self.device.type == "cuda" and 0 < size <= _MOST_PINNED_BYTES
        return lambda dtype, *shape: torch.empty(count, *shape, dtype=dtype, pin_memory=pin)

    def _fill(
        self,
        result: Outputs,
        ids: np.ndarray,
        on_batch: Callable[[int], None] | None,
        adaptation: Adaptation | None = None,
    ) -> None:
        count, dtype = len(ids), result[0].dtype
        source = self._allocator(count, dtype)(torch.int32, *ids.shape[1:])
        source.numpy()[:] = ids
        pending: deque[tuple[Wait, Tensor]] = deque()

        def submit(rows: slice, adapted: Backend | None) -> None:
            part = result.rows(rows)
            pending.append((self._runner.submit(source[rows], part, adapted), part.sums))

        def finish_oldest() -> None:
            wait, sums = pending.popleft()
            wait()
            if not np.isfinite(sums.numpy()).all():
                if adaptation and adaptation.loras:
                    raise InputError(
                        f"With these loras the model gave NaN or infinity in {self.precision}. Use smaller scales."
                    )
                raise HachimiError(self._non_finite_message(dtype))
            if on_batch is not None:
                on_batch(len(sums))

        def submit_all() -> None:
            with self._lock:
                done, adapted = 0, self._adapted(adaptation) if adaptation else None
                while done < count:
                    rows = slice(done, min(done + self.batch_size, count))
                    if self._fits(partial(submit, rows, adapted)):
                        done = rows.stop
                    else:
                        self._halve()
                    while len(pending) > self._runner.batches_in_flight:
                        finish_oldest()

        if self._submitter:
            self._submitter.submit(submit_all).result()
        else:
            submit_all()
        # Another call can now queue its batches behind these.
        while pending:
            finish_oldest()

    def _adapted(self, adaptation: Adaptation) -> Backend:
        assert adaptation.checkpoint is not None
        with explaining_out_of_memory(
            HachimiError("The GPU has too little free memory for these loras or this layer.")
        ):
            return self._runner.build(partial(self._prepared.get, adaptation.identity, adaptation.checkpoint))

    @staticmethod
    def _fits(step: Callable[[], None]) -> bool:
        # Recovery is left to the caller: inside `except`, the traceback still holds the failed batch's memory.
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
        log.warning("Out of GPU memory. Continuing with batches of %d.", self.batch_size)
        self._runner.shrink(self.batch_size)

    def _non_finite_message(self, dtype: torch.dtype) -> str:
        if self.precision == "fp16":
            advice = "Try --precision bf16 or fp32; if those fail too, the weights are damaged."
        elif dtype == torch.float16:
            advice = "The weights or an adapter are damaged, or give values too large for fp16."
        else:
            advice = "The weights or an adapter are damaged."
        return f"{self.spec.options.model} gave NaN or infinity in {self.precision}. {advice}"


def model_bytes(spec: EncoderSpec, profile: HardwareProfile) -> int:
    """The size of the encoder's weights on this hardware, estimated from their number."""
    if spec.method:
        return round(spec.size.parameters * _QUANTIZED_BYTES[spec.method])
    precision = spec.options.precision
    if precision == "auto":
        precision = resolve_precision(precision, torch.device("cuda" if profile.has_cuda else "cpu"), spec.backend)
    return spec.size.parameters * DTYPES[precision].itemsize


def resolve_precision(asked: str, device: torch.device, backend: str = "torch", method: str | None = None) -> str:
    """Resolve `auto` for this device. Any other choice is kept, with a warning if it is slow."""
    if device.type == "cuda":
        fastest = "fp16" if backend == "torch" else "fp32"
        emulated = asked == "bf16" and torch.cuda.get_device_capability(device) < (8, 0)
    else:
        # An int8 matmul scales its input in fp32 and returns fp32, so bf16 in between would only add conversions.
        fastest = "bf16" if backend == "torch" and method != "int8" and native_bf16() else "fp32"
        emulated = asked not in ("auto", "fp32", fastest)
    if emulated:
        log.warning("%s is slow on this device. --precision auto would use %s.", asked, fastest)
    return fastest if asked == "auto" else asked


@contextlib.contextmanager
def explaining_out_of_memory(explanation: HachimiError) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not _is_out_of_memory(error):
            raise
        raise explanation from None


def _is_out_of_memory(error: RuntimeError) -> bool:
    # cuBLAS, the CUDA runtime and CTranslate2 each use their own wording.
    words = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)


def _too_small(what: str) -> HachimiError:
    return HachimiError(
        f"The GPU has too little free memory for {what}. Stop other programs that use it, "
        "or pass --quantize int8 or int4."
    )
