"""Errors on trained weights with real outliers, through the product's own calibration and back ends."""

import pytest
import torch

from hachimi_ray import QuantizationConfig, Quantizer
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.backends.load import load_backend
from hachimi_ray.encoder.identity import make_spec
from hachimi_ray.encoder.quantize.calibration import run_calibration
from hachimi_ray.encoder.quantize.fidelity import measure
from hachimi_ray.encoder.quantize.samples import choose_sample
from hachimi_ray.models.loading import load_model
from hachimi_ray.options import ModelOptions
from hachimi_ray.text.clip_windows import ClipWindower
from tests.quantization.conftest import relative

pytestmark = pytest.mark.download

CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def calibrated(gpt2_model):
    options = ModelOptions(model=gpt2_model(pad="!"))
    checkpoint = open_checkpoint(options)
    sample = choose_sample(ClipWindower(checkpoint.tokenizers), [], 4)
    return options, checkpoint, sample, run_calibration(checkpoint, sample, CPU)


@pytest.mark.parametrize(
    ("method", "backend", "limit"),
    [("int8", "torch", 0.055), ("int8", "ctranslate2", 0.085), ("fp8", "torch", 0.12), ("int4", "torch", 0.28)],
)
def test_each_method_keeps_to_its_limit_on_unseen_prompts(calibrated, simulated_fp8, method, backend, limit):
    options, checkpoint, sample, observed = calibrated
    parts = {"method": method, "backend": backend, "calibration": sample.digest}
    spec = make_spec(options, checkpoint, parts, observed.calibration(method))
    encoder = load_backend(spec, checkpoint, CPU, torch.float32, torch.get_num_threads())
    assert 0.005 < measure(encoder, observed.reference, checkpoint, CPU)["outputs"]["clip_g"]["relative_l2"] <= limit


def test_calibration_and_granularity_each_matter_to_the_quantizer(calibrated):
    _, checkpoint, sample, observed = calibrated

    def error(data, **config):
        tower = load_model(checkpoint.towers[1], torch.float32, CPU)
        Quantizer(QuantizationConfig(**config)).quantize(tower, data)
        return relative(tower(observed.reference.ids[:2, 1])[0][:, 1:], observed.reference.hidden[:2, :, 768:])

    calibrated = error(torch.tensor(sample.calibration[:4, 1]))
    assert calibrated <= 0.055
    assert 1.5 * calibrated < error(None) < error(None, granularity="per_tensor") / 1.5
