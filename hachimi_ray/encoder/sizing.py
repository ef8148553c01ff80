"""The memory that an encoder needs, and the errors for when a device has too little."""

import contextlib
from collections.abc import Iterator

import torch
from rich.filesize import decimal

from hachimi_ray.encoder.precision import DTYPES, precision_of
from hachimi_ray.encoder.spec import EncoderSpec
from hachimi_ray.errors import HachimiError
from hachimi_ray.hardware import HardwareProfile
from hachimi_ray.hardware.probe import available_memory


def model_bytes(spec: EncoderSpec, profile: HardwareProfile) -> int:
    """The size of the encoder's weights on this hardware, estimated from their number."""
    if spec.method:
        return spec.size.quantized_bytes(spec.method)
    precision = spec.options.precision
    if precision == "auto":
        precision = precision_of(spec, torch.device("cuda" if profile.has_cuda else "cpu"))
    return spec.size.parameters * DTYPES[precision].itemsize


def require_room(spec: EncoderSpec, profile: HardwareProfile, needed: int) -> None:
    """A CPU gives no error when a language model does not fit: after minutes of loading, the process is killed."""
    if profile.has_cuda or not spec.size.token_bytes:
        return
    if needed > (free := available_memory()):
        smaller = {None: "pass --quantize int8 or int4, ", "int8": "pass --quantize int4, "}.get(spec.method, "")
        raise HachimiError(
            f"The text encoders need {decimal(needed)} of memory, and {decimal(free)} is free. "
            f"Stop other programs, {smaller}or use a larger machine."
        )


@contextlib.contextmanager
def explaining_out_of_memory(explanation: HachimiError) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise explanation from None


def is_out_of_memory(error: RuntimeError) -> bool:
    # cuBLAS, the CUDA runtime and CTranslate2 each use their own wording.
    words = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(word in str(error) for word in words)


def too_small(what: str) -> HachimiError:
    return HachimiError(
        f"The GPU has too little free memory for {what}. Stop other programs that use it, "
        "or pass --quantize int8 or int4."
    )
