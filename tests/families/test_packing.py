"""T5 and Qwen on packed rows, against transformers' models on each window alone."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn

from hachimi_ray.checkpoint.configs import LanguageConfig, is_t5
from hachimi_ray.checkpoint.keys import KeyTable
from hachimi_ray.encoder.backends.cpu import pack_language_model
from hachimi_ray.encoder.sizing import TrimmedBatches
from hachimi_ray.families.family import NOMINAL_ROWS
from hachimi_ray.models.qwen import Qwen
from hachimi_ray.models.t5 import T5
from hachimi_ray.text.windows import ABSENT, MASKED

PAD, TEMPLATE, DROPPED, DEPTHS = 9, (1, 2, 3), 2, (1, 3)
CLASSES = {"t5": "T5EncoderModel", "umt5": "UMT5EncoderModel", "qwen3": "Qwen3Model", "qwen2_5_vl": "Qwen2Model"}


@functools.cache
def models(kind, seed=0):
    """Ours, and transformers' with the same weights and one more layer."""
    config = LanguageConfig(kind, 16, 4, 4 if is_t5(kind) else 2, 4, 24, 4, 10, buckets=8, max_distance=12)
    generator = torch.Generator().manual_seed(seed)
    weights = {name: 0.3 * torch.randn(shape, generator=generator) for name, shape in config.tensor_shapes().items()}
    weights |= {name: 1 + value for name, value in weights.items() if "norm" in name}
    theirs, table = getattr(transformers, CLASSES[kind]), KeyTable("t5" if is_t5(kind) else "qwen")
    theirs = theirs(theirs.config_class(**config.as_transformers())).eval()
    theirs.load_state_dict({table.keys(name)[0]: value for name, value in weights.items()}, strict=False)
    ours = T5(config, DEPTHS, False, PAD) if is_t5(kind) else Qwen(config, DEPTHS, False, PAD, TEMPLATE, DROPPED)
    ours.requires_grad_(False).load_state_dict(weights, strict=False)
    for n, block in enumerate(ours.blocks):
        ours.take_block(n, block)
    return ours, theirs


def batch_of(windows):
    ids = np.full((len(windows), max(DROPPED + 1, *map(len, windows))), ABSENT, np.int32)
    for row, window in zip(ids, windows, strict=True):
        row[: len(window)] = window
    return torch.from_numpy(ids)


@torch.no_grad()
def assert_same(ours, theirs, windows):
    got = ours(batch_of(windows)).hidden
    wanted = torch.zeros(len(windows), ours.dropped + got.shape[1], 2 * 16)
    for row, window in zip(wanted, windows, strict=True):
        if window:
            ids = torch.tensor([window])
            states = theirs(ids.where(ids >= 0, PAD), (ids >= 0).long(), output_hidden_states=True).hidden_states
            row[: len(window)] = torch.cat([states[depth][0] for depth in DEPTHS], dim=1)
    torch.testing.assert_close(got, wanted[:, ours.dropped :], rtol=1e-4, atol=1e-4)


def computed_rows(model, windows, layer):
    counts = []
    with model.blocks[0].get_submodule(layer).register_forward_pre_hook(lambda _, x: counts.append(len(x[0]))):
        model(batch_of(windows))
    return sum(counts)


_WINDOWS = st.builds(
    lambda start, text, padding: [*start, *text, *[MASKED] * padding * bool(start or text)],
    st.sampled_from([TEMPLATE, TEMPLATE, (*TEMPLATE, 4, 4, 4), TEMPLATE[:2], (), (5,) * 30]),
    st.lists(st.sampled_from([4, 5, PAD]), max_size=6),
    st.sampled_from([0, 0, 1, 20]),
)


@pytest.mark.parametrize("kind", CLASSES)
@settings(max_examples=15, deadline=None)
@given(st.lists(_WINDOWS, min_size=1, max_size=6))
@example([[]])
@example([[*TEMPLATE]])
@example([[4, 5, 6], [5, 6]])
@example([[4, 5, 6], [5, 6, 7]])
@example([[*TEMPLATE, 4, MASKED], [], [*TEMPLATE, 4, MASKED, MASKED], [5] * 40, [*TEMPLATE, 4, 5, *[MASKED] * 20]])
def test_each_window_has_its_own_rows_whatever_shares_its_batch(kind, windows):
    assert_same(*models(kind), windows)


def test_qwen_computes_each_node_of_the_batchs_trie_once_and_no_keys_for_padding():
    windows = [[*TEMPLATE, *text] for text in ([4, 4, 5, 6], [7, 8], [4, 4, 6], [7, 8, MASKED, MASKED], [4, 4, 5, 7])]
    assert computed_rows(models("qwen3")[0], windows, "mlp.up_proj") == 10
    assert computed_rows(models("qwen3")[0], windows, "self_attn.k_proj") == 8


def test_t5_computes_masked_padding_only_as_far_as_its_position_bias_changes():
    # With 8 buckets up to a distance of 12, the last one starts at 5.
    assert computed_rows(models("t5")[0], [[4, 5, *[MASKED] * 30], [6]], "layer.1.DenseReluDense.wo") == 2 + 5 + 1


@pytest.mark.parametrize("kind", ["umt5", "qwen3"])
def test_calibration_counts_a_row_for_each_window_that_has_it(kind):
    ours, windows = models(kind)[0], [[*TEMPLATE, 4, 5], [*TEMPLATE, 4, 6, *[MASKED] * 9]]
    x, context = ours.begin(batch_of(windows))
    ids = torch.tensor([token for window in windows for token in window[0 if is_t5(kind) else len(TEMPLATE) :]])
    assert torch.equal(ours.observed(x, context), ours.embed(ids))


@pytest.mark.parametrize("kind", ["umt5", "qwen3"])
def test_a_model_with_other_layers_keeps_no_row_of_the_first_and_leaves_that_as_it_was(kind):
    (ours, theirs), (other, their_other) = models(kind), models(kind, seed=1)
    leaves = {
        name: each for name, each in other.named_modules() if isinstance(getattr(each, "weight", 0), nn.Parameter)
    }
    windows = [[*TEMPLATE, 4, 4, 5], [*TEMPLATE, 4, 4, 6]]
    assert_same(ours, theirs, windows)
    assert_same(ours.with_layers(leaves), their_other, windows)
    assert_same(ours, theirs, windows)


def planned(windows, batch_size, causal=True):
    ids = batch_of(windows).numpy()
    plan, batches = TrimmedBatches(ids, (ids != ABSENT).sum(1), causal), []
    while (done := sum(map(len, batches))) < len(windows):
        batches.append(plan.take(done, batch_size).tolist())
        assert batches[-1]
    return batches


@given(st.lists(st.integers(0, 512), min_size=1, max_size=100), st.integers(1, 64), st.booleans())
def test_a_batch_keeps_to_its_rows_and_every_window_is_in_one(lengths, batch_size, causal):
    batches = planned([[n] * length for n, length in enumerate(lengths)], batch_size, causal)
    assert sorted(n for batch in batches for n in batch) == list(range(len(lengths)))
    for rows in ([lengths[n] for n in batch] for batch in batches if len(batch) > 1):
        assert sum(rows) <= batch_size * NOMINAL_ROWS and len(rows) * max(rows) <= 3 * batch_size * NOMINAL_ROWS


def test_windows_that_start_alike_share_a_batch_whose_size_counts_their_common_rows_once():
    windows = [[n % 2] * 12 + [10 + n] * 8 for n in range(20)]  # two prefixes in turns, each with 12 + 10 x 8 rows
    assert [sorted(batch) for batch in planned(windows, 6)] == [list(range(0, 20, 2)), list(range(1, 20, 2))]


def test_the_last_batch_is_no_smaller_than_the_others():
    assert list(map(len, planned([[1] * NOMINAL_ROWS] * 12, 10, causal=False))) == [6, 6]


@pytest.mark.parametrize("rows", [16, 512])
@pytest.mark.parametrize("kind", ["umt5", "qwen2_5_vl"])
def test_the_cpus_layouts_for_few_and_for_many_rows_give_the_same_values(kind, rows, monkeypatch):
    monkeypatch.setattr("hachimi_ray.encoder.backends.cpu._STRIP", 5)
    ours, theirs = models(kind)
    pack_language_model(packed := copy.deepcopy(ours), rows)
    assert_same(packed, theirs, [[*TEMPLATE, 4, 4, 5], [*TEMPLATE, 4, MASKED]])
