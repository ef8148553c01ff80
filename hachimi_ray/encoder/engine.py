"""An encoder loaded on this node's device. It runs windows in batches and checks the results."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from functools import partial

import numpy as np
import torch
from torch import Tensor

from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.adaptation import PREPARED_BYTES, Adaptation
from hachimi_ray.encoder.backends.adapted import AdaptedBackends
from hachimi_ray.encoder.backends.load import DTYPES, clip_dtype, load_backend, make_runner, usable_profile
from hachimi_ray.encoder.backends.outputs import Int8Outputs, Outputs
from hachimi_ray.encoder.backends.runners import Wait
from hachimi_ray.encoder.identity import EncoderSpec, require_same_encoder
from hachimi_ray.encoder.ordering import window_order
from hachimi_ray.encoder.sizing import (
    TrimmedBatches,
    batch_size_for,
    explaining_out_of_memory,
    is_out_of_memory,
    model_bytes,
    precision_of,
    require_room,
    too_small,
)
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.families.family import TEXT, Backend
from hachimi_ray.hardware import HardwareProfile
from hachimi_ray.location import redact

log = logging.getLogger(__name__)

_MOST_PINNED_BYTES = 1 << 30  # torch keeps page-locked memory for reuse, so it is never returned
_LEAST_GAIN = {"cpu": 0.01, "cuda": 0.05}  # for which windows are sorted. A GPU saves rows only in larger steps.

# From the number of windows that are done to the next batch's ids and the buffers for its results.
_NextBatch = Callable[[int], tuple[Tensor, Outputs]]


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
        self.windower = checkpoint.windower(spec.options.dialect, spec.options.max_windows)
        self.device = torch.device("cpu")
        if profile.has_cuda:
            self.device = torch.device("cuda", torch.cuda.current_device())
        self.precision = precision_of(spec, self.device)
        self._model_bytes = model_bytes(spec, profile)
        self.batch_size = batch_size_for(spec, profile, self._model_bytes)
        require_room(spec, profile, self._model_bytes)
        self._lock = threading.Lock()
        with explaining_out_of_memory(too_small("the text encoders")):
            backend = load_backend(spec, checkpoint, self.device, DTYPES[self.precision], threads, self.batch_size)
        filler = self.windower.empty[:, : spec.layout.ids_for(spec.layout.nominal_rows)]
        self._runner = make_runner(spec, backend, self.device, threads, torch.tensor(filler))
        while not self._fits(lambda: self._runner.prepare(self.batch_size)):
            self._halve()
        self._adapted_backends = AdaptedBackends(backend, adaptation_bytes)

    @property
    def nbytes(self) -> int:
        """The size of the model's weights, and of the adaptations that are prepared for it."""
        return self._model_bytes + self._adapted_backends.nbytes

    def encode(
        self,
        ids: np.ndarray,
        dtype: str,
        on_batch: Callable[[int], None] | None = None,
        adaptation: Adaptation | None = None,
    ) -> dict[str, np.ndarray | list[np.ndarray]]:
        """Each output by name, with an entry per window: an array, or for a trimmed layout a list of arrays."""
        if self.spec.layout.trimmed:
            texts = self._encode_trimmed(ids, getattr(torch, dtype), on_batch, adaptation)
            return {TEXT: texts, **self.spec.layout.copied(ids)}
        outputs = self.encode_windows(ids, dtype=getattr(torch, dtype), on_batch=on_batch, adaptation=adaptation)
        return {name: output.numpy() for name, output in zip(self.spec.layout.outputs, outputs, strict=True)}

    def encode_windows(
        self,
        ids: np.ndarray,
        dtype: torch.dtype = torch.float16,
        on_batch: Callable[[int], None] | None = None,
        adaptation: Adaptation | None = None,
    ) -> tuple[Tensor, ...]:
        """Encode ids [N, encoders, length] into one contiguous CPU tensor [N, ...] per output of a fixed layout.

        `on_batch` is called with the size of each finished batch. Calls from several threads run one
        after another, not interleaved, so that one thread can write its result while the next computes.
        """
        new = self._allocator(len(ids), dtype)
        result = Outputs(*(new(dtype, *shape) for shape in self.spec.layout.outputs.values()), new(torch.float32))
        self._fill(result, ids, on_batch, adaptation)
        return result[:-1]

    def encode_int8(self, ids: np.ndarray, on_batch: Callable[[int], None] | None = None) -> Int8Outputs:
        """Like `encode_windows`, but converts for `--storage int8` on the device. A CPU core is too slow for a GPU."""
        new, half = self._allocator(len(ids), torch.int8), torch.float16
        (rows, width), *others = self.spec.layout.outputs.values()
        text = new(half, width), new(half, width), new(torch.int8, rows - 1, width)
        result = Int8Outputs(*text, *(new(half, *shape) for shape in others), new(torch.float32))
        self._fill(result, ids, on_batch)
        return result

    def _encode_trimmed(
        self, ids: np.ndarray, dtype: torch.dtype, on_batch: Callable[[int], None] | None, adaptation: Adaptation | None
    ) -> list[np.ndarray]:
        """A batch is only as long as its longest window."""
        layout = self.spec.layout
        own_rows = layout.rows_in(ids)
        batches = TrimmedBatches(ids[:, -1], own_rows, self.spec.family.slots[-1].is_causal)
        sum_of_rows = 2 * int(own_rows.sum())  # every batch's buffer is kept until the end, with its padding
        texts: dict[int, np.ndarray] = {}

        def next_batch(done: int) -> tuple[Tensor, Outputs]:
            chosen = batches.take(done, self.batch_size)
            longest = int(own_rows[chosen].max(initial=1))
            new, length = self._allocator(len(chosen), dtype, sum_of_rows), layout.ids_for(longest)
            source = new(torch.int32, layout.ids[0], length)
            source.numpy()[:] = ids[chosen, :, :length]
            into = Outputs(new(dtype, longest, layout.width), new(torch.float32))
            texts.update((n, text[: own_rows[n]]) for n, text in zip(chosen.tolist(), into[0].numpy(), strict=True))
            return source, into

        self._run(len(ids), next_batch, dtype, on_batch, adaptation)
        return [texts[n] for n in range(len(ids))]

    def _allocator(self, count: int, text_dtype: torch.dtype, all_rows: int = 0) -> Callable[..., Tensor]:
        """Returns a function that allocates a host tensor for `count` windows, given a dtype and one window's shape."""
        size = (all_rows or count * self.spec.layout.rows) * self.spec.layout.width * text_dtype.itemsize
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
        order = window_order(self.spec.family, ids, _LEAST_GAIN[self.device.type])
        source = self._allocator(count, dtype)(torch.int32, *ids.shape[1:])
        source.numpy()[:] = ids if order is None else ids[order]
        unsorted: dict[int, Outputs] = {}  # the batches in flight, by their first window

        def next_batch(done: int) -> tuple[Tensor, Outputs]:
            rows = slice(done, done + self.batch_size)
            if order is None:
                return source[rows], result.rows(rows)
            new = self._allocator(len(source[rows]), dtype)
            unsorted[done] = type(result)(*(new(each.dtype, *each.shape[1:]) for each in result))
            return source[rows], unsorted[done]

        def finished(size: int) -> None:
            if order is not None:  # this copy overlaps with the next batch, as one at the end would not
                for target, batch in zip(result, unsorted.pop(first := min(unsorted)), strict=True):
                    target.numpy()[order[first : first + size]] = batch.numpy()
            if on_batch is not None:
                on_batch(size)

        self._run(count, next_batch, dtype, finished, adaptation)

    def _run(
        self,
        count: int,
        next_batch: _NextBatch,
        dtype: torch.dtype,
        on_batch: Callable[[int], None] | None,
        adaptation: Adaptation | None,
    ) -> None:
        if adaptation and adaptation.base != self.spec.identity:
            raise ValueError("The adaptation was resolved for another encoder.")
        pending: deque[tuple[Wait, Tensor]] = deque()

        def submit(ids: Tensor, into: Outputs, adapted: Backend | None) -> None:
            pending.append((self._runner.submit(ids, into, adapted), into.sums))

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
                done, adapted = 0, self._adapted(adaptation) if adaptation and adaptation.checkpoint else None
                while done < count:
                    ids, into = next_batch(done)
                    if self._fits(partial(submit, ids, into, adapted)):
                        done += len(ids)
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
            return self._runner.build(partial(self._adapted_backends.get, adaptation.identity, adaptation.checkpoint))

    @staticmethod
    def _fits(step: Callable[[], None]) -> bool:
        # Recovery is left to the caller: inside `except`, the traceback still holds the failed batch's memory.
        try:
            step()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            return False
        return True

    def _halve(self) -> None:
        if self.batch_size == 1:
            raise too_small("a single prompt")
        self.batch_size //= 2
        log.warning("Out of GPU memory. Continuing with batches of %d.", self.batch_size)
        self._runner.shrink(self.batch_size)

    def _non_finite_message(self, dtype: torch.dtype) -> str:
        has_clip = any(slot.is_clip for slot in self.spec.family.slots)
        clip = clip_dtype(self.spec, self.device, DTYPES[self.precision]) if has_clip else None
        if self.precision == "fp16" or clip == torch.float16:
            advice = "Try --precision bf16 or fp32; if those fail too, the weights are damaged."
        elif dtype == torch.float16:
            advice = "The weights or an adapter are damaged, or give values too large for fp16."
        else:
            advice = "The weights or an adapter are damaged."
        return f"{redact(self.spec.options.model)} gave NaN or infinity in {self.precision}. {advice}"
