import copy
import pickle
from collections import OrderedDict

import pytest
import torch
from torch import nn

from hachimi_ray import QuantizationConfig, Quantizer
from hachimi_ray.quantization.fp8 import Fp8Linear
from hachimi_ray.quantization.int4 import Int4Linear, import_bitsandbytes
from hachimi_ray.quantization.int8 import Int8Linear
from hachimi_ray.quantization.linear import QuantizedLinear
from tests.quantization.conftest import relative

pytestmark = pytest.mark.usefixtures("simulated_fp8")

KINDS = {"int8": Int8Linear, "int4": Int4Linear, "fp8": Fp8Linear}
LIMITS = {"int8": 0.03, "int4": 0.2, "fp8": 0.08}
every_method = pytest.mark.parametrize("method", KINDS)


def mlp(width=64):
    return nn.Sequential(nn.Linear(width, 128), nn.GELU(), nn.Linear(128, 32, bias=False))


def quantized(model, data=None, **config):
    return Quantizer(QuantizationConfig(**config)).quantize(copy.deepcopy(model), data)


def with_outliers(*shape):
    data = torch.randn(*shape, 64)
    data[..., 3] = 60 * data[..., 3] + 300
    return data


def test_the_defaults_are_those_documented():
    expected = QuantizationConfig("int8", "per_channel", 128, 4, ["lm_head", "embed_tokens"])
    assert Quantizer().config == QuantizationConfig(skip_layers=None) == expected
    assert Quantizer(expected).config is expected


@pytest.mark.parametrize(
    "bad",
    [
        {"method": "int2"},
        {"granularity": "row"},
        {"calibration_samples": 0},
        {"calibration_batches": 1.5},
        {"skip_layers": "fc1"},
    ],
)
def test_a_bad_field_is_a_value_error_that_names_it(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        QuantizationConfig(**bad)


@every_method
@pytest.mark.parametrize("width", [64, 37])
def test_a_model_is_quantized_in_place_and_takes_any_shape(method, width):
    model, x = mlp(width), torch.randn(3, 5, width)
    before, exact = x.clone(), model(x)
    assert Quantizer(QuantizationConfig(method)).quantize(model) is model
    assert type(model[0]) is type(model[2]) is KINDS[method]
    assert 0 < relative(model(x), exact) < LIMITS[method]
    assert torch.equal(x, before)
    assert relative(model(x[0, 0]), exact[0, 0]) < 2 * LIMITS[method]
    assert model(x[:0]).shape == (0, 5, 32)
    assert model(torch.zeros(1, width)).isfinite().all()


def test_a_bare_layer_and_a_shared_one_are_quantized_and_keep_their_hooks():
    layer, calls = nn.Linear(8, 8), []
    layer.register_forward_hook(lambda *_: calls.append(1))
    assert isinstance(Quantizer().quantize(layer), Int8Linear)
    layer(torch.ones(8))
    assert calls == [1]
    assert all(isinstance(part, Int8Linear) for part in quantized(nn.Sequential(*[nn.Linear(8, 8)] * 2)))


@every_method
def test_modules_that_read_their_layers_weights_stay_runnable(method):
    model, x = nn.TransformerEncoderLayer(64, 2, 128, batch_first=True).eval(), torch.randn(4, 6, 64) + 1
    with torch.no_grad():
        assert 0 < relative(quantized(model, x, method=method)(x), model(x)) < LIMITS[method]


@every_method
def test_skip_layers_matches_whole_parts_of_a_name(method):
    def group():
        return nn.Sequential(OrderedDict((name, nn.Linear(8, 8)) for name in ("fc1", "fc10", "lm_head")))

    def left(**config):
        model = quantized(nn.Sequential(OrderedDict(a=group(), b=group())), method=method, **config)
        return {name for name, module in model.named_modules() if isinstance(module, nn.Linear)}

    assert left(skip_layers=["fc1"]) == {"a.fc1", "b.fc1"}
    assert left(skip_layers=["a", "b.fc1"]) == {"a.fc1", "a.fc10", "a.lm_head", "b.fc1"}
    assert left() == {"a.lm_head", "b.lm_head"}
    assert left(skip_layers=[]) == set()


@every_method
def test_calibration_lowers_the_error_on_inputs_with_outliers(method):
    model, x = mlp(), with_outliers(50)
    plain, calibrated = (quantized(model, data, method=method) for data in (None, with_outliers(128)))
    assert relative(calibrated(x), model(x)) < 0.5 * relative(plain(x), model(x))


@every_method
def test_a_scale_a_channel_saves_small_channels_that_one_for_the_tensor_loses(method):
    layer, x = nn.Linear(64, 8, bias=False), torch.randn(20, 64)
    layer.weight.data[0] *= 1e5
    errors = [
        relative(quantized(layer, method=method, granularity=granularity)(x)[:, 1:], layer(x)[:, 1:])
        for granularity in ("per_channel", "per_tensor")
    ]
    assert errors[0] < LIMITS[method] < errors[1]


def test_calibration_runs_the_samples_and_batches_asked_for_and_leaves_the_mode_alone():
    model, seen = mlp(), []
    model.register_forward_pre_hook(lambda module, inputs: seen.append((len(inputs[0]), module.training)))
    Quantizer(QuantizationConfig(calibration_samples=10, calibration_batches=3)).quantize(model, torch.randn(50, 64))
    assert seen == [(4, False), (3, False), (3, False)]
    assert model.training and not model[0]._forward_hooks


@pytest.mark.parametrize("data", [[1, 2], torch.empty(0, 64), torch.full((4, 64), torch.nan)])
def test_unusable_calibration_data_is_refused_before_anything_changes(data):
    model = mlp()
    with pytest.raises(ValueError, match="calibration_data"):
        Quantizer().quantize(model, data)
    assert type(model[0]) is type(model[2]) is nn.Linear


@every_method
def test_a_constant_first_row_stays_exact_and_another_is_computed(method):
    model, data = mlp(), torch.randn(20, 6, 64)
    data[:, 0] = 800 * torch.randn(64)
    ours = quantized(model, data[:16], method=method)
    assert relative(ours(data[16:])[:, 0], model(data[16:])[:, 0]) < 1e-6
    assert relative(ours(data[16:])[:, 1:], model(data[16:])[:, 1:]) < LIMITS[method]
    other = torch.randn(4, 6, 64)
    assert relative(ours(other)[:, 0], model(other)[:, 0]) < LIMITS[method]


@every_method
def test_a_model_that_has_run_can_be_copied_saved_and_cast(method):
    x = torch.randn(20, 64)
    model, other = (quantized(mlp(), x, method=method) for _ in range(2))
    expected, _ = model(x), other(x)
    assert torch.equal(copy.deepcopy(model)(x), expected)
    if method != "fp8":  # plain pickle can't carry torch's fp8 storage
        assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)
    model(x)
    other.load_state_dict(model.state_dict())
    assert torch.equal(other(x), expected)
    assert model.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(model.float()(x), expected)


@pytest.mark.parametrize(("method", "limit"), [("int8", 0.52), ("fp8", 0.52), ("int4", 0.29)])
def test_the_smallest_layer_of_sdxl_shrinks_as_promised_and_stays_so(method, limit):
    data = torch.randn(2, 4, 768)
    data[:, 0] = 1
    layer = quantized(nn.Linear(768, 768), data, method=method)
    layer(data)
    tensors = [*layer.buffers(), *layer.parameters(), *filter(torch.is_tensor, vars(layer).values())]
    assert sum(tensor.numel() * tensor.element_size() for tensor in tensors) <= limit * 2 * 768 * 768


@pytest.mark.parametrize("onednn", [True, False])
def test_int8_sums_are_exact_where_sixteen_bit_pairs_would_saturate(onednn, monkeypatch):
    if not onednn:
        monkeypatch.setattr("hachimi_ray.quantization.int8.has_onednn", lambda: False)
    weight = torch.cat([torch.ones(1, 71), -torch.ones(1, 71), torch.randn(9, 71)])
    x = torch.cat([torch.full((1, 71), 127.0), torch.randint(-127, 128, (4, 71)).float()])
    x[:, 0] = 127
    layer = Int8Linear.from_float(weight, None)
    assert layer.codes.dtype == torch.int8
    assert torch.allclose(layer(x), x @ layer.decode().T, rtol=1e-5, atol=1e-2)


def test_int4_holds_the_codes_that_bitsandbytes_would_choose():
    weight = torch.randn(16, 128).bfloat16().float()  # so that 16-bit scales lose nothing
    codes, state = import_bitsandbytes().functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
    layer = Int4Linear.from_float(weight, None)
    assert torch.equal(layer.codes.flatten(), codes.flatten())
    assert torch.equal(layer.scale.flatten().float(), state.absmax)


def test_the_fp8_units_path_computes_what_the_simulation_does(monkeypatch):
    layer, x = Fp8Linear.from_float(torch.randn(19, 37), torch.randn(19)), torch.randn(5, 37)
    simulated = layer(x)
    monkeypatch.setattr("hachimi_ray.quantization.fp8.has_fp8_units", lambda device: True)
    assert relative(layer(x), simulated) < 1e-5


@pytest.mark.parametrize(("method", "cause"), [("int4", "bitsandbytes"), ("fp8", "needs a GPU")])
def test_a_method_that_cannot_run_becomes_int8_with_a_warning(method, cause, no_bitsandbytes, monkeypatch, caplog):
    monkeypatch.delenv("HACHIMIMT_SIMULATE_FP8")
    assert type(quantized(mlp(), method=method)[0]) is Int8Linear
    assert cause in caplog.text and "Using int8" in caplog.text


def test_a_model_without_linear_layers_is_returned_with_a_warning(caplog):
    assert not any(isinstance(module, QuantizedLinear) for module in quantized(nn.Conv1d(2, 2, 1)).modules())
    assert "no nn.Linear" in caplog.text


def test_memory_estimates_count_bytes_a_parameter():
    assert Quantizer().estimate_memory_savings(nn.Embedding(1024, 1024)) == {
        "fp16_mb": 2,
        "int8_mb": 1,
        "int4_mb": 0.5,
        "fp8_mb": 1,
        "int8_savings_pct": 50,
        "int4_savings_pct": 75,
    }


def test_first_rows_that_share_a_large_offset_stay_distinct_and_the_keyword_of_linear_works():
    torch.manual_seed(0)
    model, data = torch.nn.Sequential(torch.nn.Linear(64, 64)), 100 + torch.randn(16, 4, 64)
    exact = model(data)[:, 0]
    quantized = Quantizer().quantize(model, data)[0](input=data)[:, 0]
    assert torch.dist(quantized, exact) < 0.2 * (exact - exact.mean(0)).norm()
