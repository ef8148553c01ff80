"""The peers of a family that has a language model: diffusers, and transformers and OpenVINO on sorted batches.

They share one process and one copy of the weights, apart from OpenVINO's own. Each rate is in rows of output a second.
"""

import inspect
import itertools
import random
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from hachimi_ray.checkpoint.configs import is_t5
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends.load import DTYPES
from hachimi_ray.encoder.check.reference import Reference
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.windows import ABSENT

DIFFUSERS, TRANSFORMERS, OPENVINO = "diffusers", "transformers", "OpenVINO"
# By whether there is a GPU: the prompts in a batch of diffusers, and the tokens in a sorted batch.
_PADDED_BATCHES = {False: (1, 2), True: (8, 16, 32)}
_SORTED_BATCHES = {False: (256, 512, 1024), True: (4096, 8192, 16384)}
_PADDED_TO_LONGEST = ("anima",)  # by diffusers, which pads the others to --max-length
_OPENVINO_PRECISIONS = {"fp32": "f32", "bf16": "bf16"}

Setting = tuple[int, int]  # the size of a batch, and the number of batches that run at once


class _Taken(nn.Module):
    """What a family takes from transformers' model, given the tokens' embeddings."""

    def __init__(self, model: Any, layers: tuple[int, ...]) -> None:
        super().__init__()
        self.model, self.layers = model, layers

    def forward(self, embeds: Tensor, mask: Tensor) -> Tensor:
        out = self.model(
            inputs_embeds=embeds, attention_mask=mask, use_cache=False, output_hidden_states=bool(self.layers)
        )
        return torch.cat([out.hidden_states[n] for n in self.layers], -1) if self.layers else out.last_hidden_state


class Peers:
    """Only diffusers tokenizes. The others get the best case: batches from all prompts, sorted by their length."""

    def __init__(self, model: str, precision: str, diffusers_layers: int) -> None:
        profile, self._checkpoint = detect_hardware_profile(), open_checkpoint(ModelOptions(model=model))
        self._threads, self._on_gpu, self._precision = profile.ct2_threads, profile.has_cuda, precision
        torch.set_num_threads(self._threads)
        self._reference = Reference(self._checkpoint, DTYPES[precision], "cuda" if self._on_gpu else "cpu")
        self._stored, pipeline = self._checkpoint.encoders[-1], self._reference.pipeline
        if layers := self._stored.slot.layers:  # those of the shortened model
            vars(pipeline)["text_encoder_select_layers"] = layers
            if "text_encoder_out_layers" in inspect.signature(pipeline.encode_prompt).parameters:
                pipeline.encode_prompt = partial(pipeline.encode_prompt, text_encoder_out_layers=layers)
        encoder = self._reference.encoders[-1]
        self._model = encoder.encoder if is_t5(self._stored.slot.kind) else encoder.get_decoder()
        self._whole = None if is_t5(self._stored.slot.kind) else (self._model.layers, self._model.norm)
        self._diffusers_layers, self._taken = diffusers_layers, _Taken(self._model, layers).eval()
        self._network = self._queue = None

    def names(self) -> list[str]:
        """Where the diffusion model reads the padding, sorting gains nothing."""
        has_openvino = find_spec("openvino") and not self._on_gpu
        return [DIFFUSERS, TRANSFORMERS, OPENVINO][: 1 + self._checkpoint.layout.trimmed * (1 + bool(has_openvino))]

    def use(self, prompts: list[str]) -> None:
        self._prompts, self._random = itertools.cycle(prompts), random.Random(0)
        ids = self._checkpoint.windower()(prompts).ids
        rows = self._checkpoint.layout.rows_in(ids)
        order = np.argsort(-rows, kind="stable")
        self._ids, self._rows = ids[order, -1], rows[order]

    def fastest(self, name: str, seconds: float) -> Setting:
        """OpenVINO's streams are tried at the best batch size of one stream, and at half of that."""
        sizes = (_PADDED_BATCHES if name == DIFFUSERS else _SORTED_BATCHES)[self._on_gpu]
        if name == DIFFUSERS and self._checkpoint.family.name in _PADDED_TO_LONGEST:
            sizes = tuple(tokens // int(self._rows.max()) for tokens in _SORTED_BATCHES[self._on_gpu])
        self.rate(name, (sizes[0], 1), 0)
        rates = {(size, 1): self.rate(name, (size, 1), seconds) for size in sizes}
        if name == OPENVINO and self._threads > 1:
            best, _ = max(rates, key=rates.__getitem__)
            for setting in (best // 2, self._threads), (best, self._threads):
                rates[setting] = self.rate(name, setting, seconds)
        return max(rates, key=rates.__getitem__)

    @torch.inference_mode()
    def rate(self, name: str, setting: Setting, seconds: float) -> float:
        """Every result is copied to host memory."""
        (size, streams), rows = setting, 0.0
        self._cut(name)
        queue = self._openvino(streams) if name == OPENVINO else None
        start, batches = time.perf_counter(), self._batches(size)
        while not rows or time.perf_counter() - start < seconds:
            if name == DIFFUSERS:
                self._reference.encode(list(itertools.islice(self._prompts, size)))
                rows += size * self._rows.mean()
                continue
            for batch in itertools.islice(batches, streams):
                rows += self._rows[batch].sum()
                if queue is None:
                    self._taken(*self._inputs(self._ids[batch])).cpu()
                else:
                    queue.start_async([each.numpy() for each in self._openvino_inputs(self._ids[batch])])
            if queue is not None:
                queue.get_idle_request_id()  # waits for one
        if queue is not None:
            queue.wait_all()
        return rows / (time.perf_counter() - start)

    @torch.inference_mode()
    def embeddings(self, name: str, ids: np.ndarray) -> np.ndarray:
        """The real rows of windows [N, length] from a sorted peer, to check that it does the same work."""
        self._cut(name)
        if name == OPENVINO:
            out = self._openvino(1)[0].infer([each.numpy() for each in self._openvino_inputs(ids)])[0]
        else:
            out = self._taken(*self._inputs(ids)).float().cpu().numpy()
        dropped = self._stored.slot.template.dropped
        return out[:, dropped:][ids[:, dropped : out.shape[1]] != ABSENT]

    def _cut(self, name: str) -> None:
        """A careful user leaves out the layers of a Qwen that are not used."""
        if self._whole:
            (layers, norm), is_whole = self._whole, name == DIFFUSERS
            self._model.layers = layers[: self._diffusers_layers if is_whole else self._stored.depth]
            self._model.norm = norm if is_whole or self._stored.slot.normed else nn.Identity()

    def _batches(self, tokens: int) -> Iterator[slice]:
        """Each starts at a random prompt, since a timing has room for only a few."""
        while True:
            start = self._random.randrange(len(self._ids))
            count = max(1, tokens // int((self._ids[start] != ABSENT).sum()))
            yield slice(max(0, min(start, len(self._ids) - count)), start + count)

    def _inputs(self, ids: np.ndarray) -> tuple[Tensor, Tensor]:
        own = torch.tensor(ids[:, : (ids != ABSENT).sum(1).max()], device=self._reference.device)
        return self._model.embed_tokens(own.where(own >= 0, self._stored.tokenizer.pad)), (own >= 0).long()

    def _openvino_inputs(self, ids: np.ndarray) -> tuple[Tensor, Tensor]:
        """The table stays in torch, which spares OpenVINO a copy of up to 4 GB."""
        embeds, mask = self._inputs(ids)
        return embeds.float(), mask

    def _openvino(self, streams: int) -> Any:
        import openvino

        if self._network is None:
            self._network = self._converted()
        if self._queue is None or len(self._queue) != streams:
            self._queue = None  # free the previous model first
            properties = {
                "INFERENCE_PRECISION_HINT": _OPENVINO_PRECISIONS[self._precision],
                "INFERENCE_NUM_THREADS": self._threads,
                "PERFORMANCE_HINT": "LATENCY" if streams == 1 else "THROUGHPUT",
                "NUM_STREAMS": str(streams),
            }
            self._queue = openvino.AsyncInferQueue(
                openvino.Core().compile_model(self._network, "CPU", properties), streams
            )
            for _ in range(streams):  # a request's first call repacks the weights
                self._queue.start_async([each.numpy() for each in self._openvino_inputs(self._ids[-2:])])
            self._queue.wait_all()
        return self._queue

    @torch.inference_mode(False)
    @torch.no_grad()
    def _converted(self) -> Any:
        """It is exported in fp32, and OpenVINO lowers the precision itself. The weights were bf16, so that is exact."""
        import openvino

        example, table = self._openvino_inputs(self._ids[[0, -1]]), self._model.embed_tokens
        dtypes = {name: each.dtype for name, each in self._model.named_parameters()}
        self._model.embed_tokens = None
        self._model.float()
        free = {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO}
        program = torch.export.export(self._taken, example, dynamic_shapes=(free, free))
        network = openvino.convert_model(program, input=[[-1, -1, example[0].shape[2]], [-1, -1]])
        for name, parameter in self._model.named_parameters():
            parameter.data = parameter.data.to(dtypes[name])
        self._model.embed_tokens = table
        return network
