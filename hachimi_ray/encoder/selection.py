"""From the model options and a checkpoint to the spec of the encoder that a job runs."""

from collections.abc import Sequence

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.encoder.backends.choose import check_backend, check_recorded_backend
from hachimi_ray.encoder.identity import make_spec, recorded_spec
from hachimi_ray.encoder.quantize.fidelity import check_fidelity
from hachimi_ray.encoder.spec import EncoderSpec, Recorded
from hachimi_ray.options import ModelOptions


def needs_device(options: ModelOptions, checkpoint: Checkpoint, recorded: Recorded | None = None) -> bool:
    """Whether `resolve_spec` must run where the actors will, to see their hardware or to run the encoder."""
    check_backend(options)
    return bool(options.quantize or checkpoint.quantized) and recorded_spec(options, checkpoint, recorded) is None


def resolve_spec(
    options: ModelOptions,
    checkpoint: Checkpoint,
    *,
    prompts: Sequence[str] = (),
    recorded: Recorded | None = None,
) -> EncoderSpec:
    """Choose the quantization method and back end, calibrate on `prompts`, and report the quantization error."""
    if needs_device(options, checkpoint, recorded):
        from hachimi_ray.encoder.calibrate import quantized_spec  # it imports torch

        spec = quantized_spec(options, checkpoint, prompts, recorded)
    else:
        spec = recorded_spec(options, checkpoint, recorded) or make_spec(options, checkpoint)
    check_recorded_backend(spec)
    if spec.fidelity:
        check_fidelity(spec.fidelity, options.max_error)
    return spec
