"""From the model options and a checkpoint to the spec of the encoder that a job runs."""

from collections.abc import Sequence

from hachimi_ray.checkpoint.checkpoint import Checkpoint
from hachimi_ray.encoder.identity import EncoderSpec, Recorded, make_spec, recorded_spec
from hachimi_ray.encoder.quantize.fidelity import check_fidelity
from hachimi_ray.encoder.sizing import CT2_PRECISIONS, has_ctranslate2
from hachimi_ray.errors import InputError
from hachimi_ray.options import ModelOptions


def needs_device(options: ModelOptions, checkpoint: Checkpoint, recorded: Recorded | None = None) -> bool:
    """Whether `resolve_spec` must run where the actors will, to see their hardware or to run the encoder."""
    _check_backend(options)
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
    _check_recorded_backend(spec)
    if spec.fidelity:
        check_fidelity(spec.fidelity, options.max_error)
    return spec


def _check_backend(options: ModelOptions) -> None:
    """Refuse a `--backend` that can't run with the other options."""
    if options.backend != "ctranslate2":
        return
    if options.quantize not in (None, "int8"):
        raise InputError(f"CTranslate2 runs fp32 or int8, not {options.quantize}. Use --backend torch.")
    if options.precision not in CT2_PRECISIONS:
        raise InputError(f"CTranslate2 runs fp32 or int8, not {options.precision}. Use --backend torch.")
    if not has_ctranslate2():
        raise InputError("CTranslate2 is not installed. Run `pip install ctranslate2`, or use --backend torch.")


def _check_recorded_backend(spec: EncoderSpec) -> None:
    """Refuse a `--precision` that the back end taken over from a store can't run."""
    if spec.backend == "ctranslate2" and (precision := spec.options.precision) not in CT2_PRECISIONS:
        raise InputError(f"This store's encoder runs on CTranslate2, in fp32. Leave --precision {precision} out.")
