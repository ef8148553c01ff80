"""OpenVINO as a contender on the CPU, in float and with NNCF's two kinds of int8. The product does not use it."""

import tempfile
import time
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.cache import cache_folder, model_digest
from benchmarks.contenders import CPU_BATCHES, BothEncoders, Contender, Setting, batches, token_ids
from benchmarks.processes import in_fresh_process
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.check.reference import Reference
from hachimi_ray.encoder.quantize.samples import BUILT_IN, CALIBRATION_WINDOWS
from hachimi_ray.hardware import detect_hardware_profile
from hachimi_ray.hardware.probe import native_bf16
from hachimi_ray.options import ModelOptions

_PRECISIONS = {"fp32": "f32", "bf16": "bf16"}


class OpenVino(Contender):
    """`variant` is fp32, bf16, w8 (int8 weights, activations quantized at run time) or w8a8 (static, SmoothQuant)."""

    def __init__(self, model: str, prompts: list[str], variant: str) -> None:
        self.prompts, self.variant, self.ids = prompts, variant, token_ids(model, prompts)
        self.file = converted(model, "float" if variant in _PRECISIONS else variant)
        self.threads = detect_hardware_profile().ct2_threads

    def choices(self) -> dict[str, Sequence[str]]:
        choices: dict[str, Sequence[str]] = {}
        if self.variant == "w8a8":  # the precision of all that is not int8
            choices["precision"] = ("bf16", "fp32") if native_bf16() else ("fp32",)
        # In bf16, OpenVINO would dequantize the weights. `group` is the number of activations per scale.
        if self.variant == "w8":
            choices |= {"precision": ("fp32",), "group": ("128", "32", "256")}
        # One stream is the latency hint. More are the throughput hint, with a request in flight for each.
        streams = dict.fromkeys(str(count) for count in (1, self.threads, max(1, self.threads // 4)))
        return choices | {"streams": tuple(streams), "batch": CPU_BATCHES, "shape": ("static", "dynamic")}

    def configure(self, setting: Setting) -> None:
        import openvino

        self.queue = self.compiled = None  # free the previous model first
        self.setting = {"precision": self.variant} | setting
        self.size, streams = int(setting["batch"]), int(setting["streams"])
        core = openvino.Core()
        network = core.read_model(self.file)
        network.reshape([self.size if setting["shape"] == "static" else -1, *self.ids.shape[1:]])
        properties = {
            "INFERENCE_PRECISION_HINT": _PRECISIONS[self.setting["precision"]],
            "INFERENCE_NUM_THREADS": self.threads,
            "PERFORMANCE_HINT": "LATENCY" if streams == 1 else "THROUGHPUT",
            "NUM_STREAMS": str(streams),
            **({"DYNAMIC_QUANTIZATION_GROUP_SIZE": setting["group"]} if "group" in setting else {}),
        }
        self.compiled = core.compile_model(network, "CPU", properties)
        self.queue = openvino.AsyncInferQueue(self.compiled, streams)
        self.rate(0)

    def embeddings(self, count: int) -> list[np.ndarray]:
        request = self.queue[0]
        outputs = [request.infer(self.ids[n : n + self.size]).to_tuple() for n in range(0, count, self.size)]
        return [np.concatenate(parts)[:count] for parts in zip(*outputs, strict=True)]

    def rate(self, seconds: float) -> float:
        """Every stream gets the same number of requests, so that none is idle at the end."""
        calls, start, sent = batches(self.ids, self.size), time.perf_counter(), 0
        while not sent or time.perf_counter() - start < seconds:
            for _ in range(len(self.queue)):
                self.queue.start_async(next(calls))
                sent += self.size
            self.queue.get_idle_request_id()  # waits for one
        self.queue.wait_all()
        return sent / (time.perf_counter() - start)


def converted(model: str, form: str) -> Path:
    """The model in OpenVINO's format, as float, w8 or w8a8. It is made once and cached."""
    folder = cache_folder() / f"openvino-{version('openvino')}-{model_digest(model)}-{form}"
    if not folder.exists():
        source = None if form == "float" else converted(model, "float")
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            (made := Path(scratch) / form).mkdir()
            in_fresh_process(_write, model, form, source, made / "model.xml")
            made.rename(folder)
    return folder / "model.xml"


def _write(model: str, form: str, source: Path | None, out: Path) -> None:
    import openvino

    ids = token_ids(model, BUILT_IN)
    network = _export(model, ids) if source is None else _quantize(openvino.Core().read_model(source), form, ids)
    openvino.save_model(network, out, compress_to_fp16=False)


@torch.no_grad()
def _export(model: str, ids: np.ndarray) -> Any:
    import openvino

    encoders = BothEncoders(Reference(open_checkpoint(ModelOptions(model=model)), torch.float32, "cpu").encoders).eval()
    program = torch.export.export(encoders, (torch.from_numpy(ids[:4]),), dynamic_shapes=({0: torch.export.Dim.AUTO},))
    return openvino.convert_model(program, input=[-1, *ids.shape[1:]])


def _quantize(network: Any, form: str, ids: np.ndarray) -> Any:
    import nncf

    if form == "w8":
        return nncf.compress_weights(network, mode=nncf.CompressWeightsMode.INT8_ASYM)
    # As many built-in prompts as our own calibration takes. The transformer model type turns SmoothQuant on.
    samples = [window[None] for window in ids[:: len(ids) // CALIBRATION_WINDOWS]]
    return nncf.quantize(
        network, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(samples)
    )
