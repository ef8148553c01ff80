"""Windows that start alike share CLIP's rows, and give what they give alone."""

import random
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from hachimi_ray import Encoder
from hachimi_ray.encoder.backends import cuda_sharing, runners
from hachimi_ray.encoder.backends.cuda_sharing import Sharing, self_test
from hachimi_ray.encoder.backends.outputs import Outputs
from hachimi_ray.errors import HachimiError
from hachimi_ray.models import clip_rows
from hachimi_ray.models.clip_rows import KeptPrefixes, SharedRows, common_positions
from hachimi_ray.models.encoders import Encoders
from hachimi_ray.models.text_model import Encoded
from hachimi_ray.text.windows import MASKED
from tests.checkpoint.test_lora import lora
from tests.encoder.fake_cuda import FakeCuda
from tests.encoder.test_adaptation import adaptations_of
from tests.encoder.test_engine import engine_of
from tests.encoder.towers import cpu_towers, fused_backend, half_towers, some_ids
from tests.reference import reference_encode, reference_pipeline, worst_row_error

TAGS = ("score_9, score_8_up, score_7_up, ", "masterpiece, best quality, ", "")
SUBJECTS = ("a fox", "two cats!", "", "a fox in snow", "one boat", "many small shops, " * 20)
MIXED = [tags + subject for subject in SUBJECTS for tags in TAGS]
ROUNDING = 1e-5


def towers_of(engine):
    return engine._runner.backend.towers


def counted(tower):
    """A list that gets the number of rows of each call of the tower's first block."""
    rows = []
    tower.blocks[0].norm1.register_forward_pre_hook(lambda _, inputs: rows.append(inputs[0][..., 0].numel()))
    return rows


def unshared(engine):
    for tower in towers_of(engine):
        tower.kept = None
    return engine


def floats(engine, ids, **options):
    return engine.encode_windows(ids, torch.float32, **options)


def worst(ours, theirs):
    return max(map(worst_row_error, ours, theirs))


def branching(chance, empty, count):
    """Windows from so few tokens that they share prefixes of every length, and differently in each encoder."""
    ids = empty.repeat(count, 1, 1)
    for window in ids:
        for row, blank in zip(window, empty, strict=True):
            length = chance.choice([0, 1, 20, 40, 74, 75])
            row[1 : length + 1] = torch.tensor(chance.choices([5, 6], [20, 1], k=length))
            row[length + 1 :] = blank[1 : 77 - length]
    return ids


@pytest.fixture(scope="module")
def empty(tiny_model):
    return some_ids(tiny_model)[2]


@pytest.mark.slow
@pytest.mark.parametrize("layer", [-1, -3])
def test_several_prefixes_among_prompts_without_one_match_diffusers(tiny_model, layer):
    seconds = [prompt + "x" if n % 4 else "a hat" for n, prompt in enumerate(MIXED)]
    encoder = Encoder.load(tiny_model, precision="fp32", layer=layer, batch_size=4)
    rows, out = counted(towers_of(encoder._engine)[1]), encoder.encode(MIXED, seconds)
    expected = reference_encode(reference_pipeline(tiny_model), MIXED, seconds, layer=layer)
    assert worst((out.text_embeds, out.pooled_text_embeds), expected) < ROUNDING
    assert sum(rows) < 0.9 * 76 * len(MIXED)


def test_prompts_that_come_one_at_a_time_share_from_the_third_on(tiny_model):
    engine = engine_of(tiny_model)
    ids = engine.windower([tags + word for word in ("fox", "cat", "owl") for tags in TAGS[:2]]).ids
    lengths, rows = [np.argmax(ids[n, 1] != ids[n + 2, 1]) - 1 for n in (0, 1)], counted(towers_of(engine)[1])
    ours = [torch.cat(parts) for parts in zip(*(floats(engine, window[None]) for window in ids), strict=True)]
    assert min(lengths) > 5 and rows == [76] * 4 + [76 - length for length in lengths]
    assert worst(ours, floats(unshared(engine), ids)) < ROUNDING


@torch.no_grad()
@pytest.mark.parametrize("layer", [-1, -2, -3])
def test_any_sequence_of_batches_gives_what_whole_windows_give(tiny_model, empty, layer, monkeypatch):
    monkeypatch.setattr(clip_rows, "_KEPT_ROWS", 100)  # so that prefixes are dropped too
    chance, plain, shared = random.Random(layer), *(cpu_towers(tiny_model, torch.float32, layer=layer) for _ in "ab")
    for tower in shared:
        tower.kept = KeptPrefixes()
    rows, fused = counted(shared[1]), fused_backend(plain, (7, 0))
    for _ in range(8):
        ids = branching(chance, empty, 4)
        exact = Encoders(plain)(ids)
        assert worst(Encoders(shared)(ids), exact) < ROUNDING
        needed = max(int((76 - common_positions(ids[:, n, 1:])).sum()) for n in (0, 1))
        assert worst(fused(ids, needed + chance.choice([0, 9])), exact) < ROUNDING
        assert sum(len(steps[0]) for steps in shared[1].kept._kept.values()) <= 100
    assert sum(rows) < 0.9 * 8 * 4 * 76


@pytest.mark.parametrize(
    ("family", "options"), [("sd15", {}), ("flux1", {"max_length": 80}), ("sd3", {"apply_lg_attn_mask": True})]
)
def test_the_other_families_share_too(family_model, family, options):
    engine = engine_of(family_model(family), batch_size=3, **options)
    ids, tower = engine.windower(MIXED[:12]).ids, towers_of(engine)[0]
    rows, ours = counted(tower), floats(engine, ids)
    shared = sum(rows)
    assert worst(ours, floats(unshared(engine), ids)) < ROUNDING
    assert shared < 0.95 * (sum(rows) - shared)


@torch.no_grad()
@pytest.mark.parametrize(("dtype", "limit"), [(torch.float32, ROUNDING), (torch.float16, 1e-2)])
def test_masked_padding_is_what_transformers_attention_mask_gives(family_model, dtype, limit):
    from transformers import CLIPTextModelWithProjection

    model = family_model("sd3")
    engine = engine_of(model, apply_lg_attn_mask=True)
    ids = torch.from_numpy(engine.windower(SUBJECTS).ids[:, :2, :77])
    towers = half_towers(model, dtype, apply_lg_attn_mask=True)
    padded = engine_of(model).windower(SUBJECTS).ids[:, :2, :77]
    for n, (suffix, fused) in enumerate(zip(("", "_2"), fused_backend(towers, (7, 0)).towers, strict=True)):
        theirs = CLIPTextModelWithProjection.from_pretrained(model / f"text_encoder{suffix}", dtype=torch.float32)
        run = partial(theirs, torch.from_numpy(padded[:, n]).long(), output_hidden_states=True)
        out = run(attention_mask=(ids[:, n] != MASKED).long())
        assert worst_row_error(run().hidden_states[-2], out.hidden_states[-2]) > 0.1
        x, context = towers[n].begin(ids[:, n])
        for block in towers[n].blocks:
            x = towers[n].step(block, x, context)
        for ours in (towers[n](ids[:, n]), fused(ids[:, n]), fused(ids[:, n], 6 * 76), towers[n].end(x, context)):
            assert worst(ours, (out.hidden_states[-2], out.text_embeds)) < limit


@pytest.mark.slow
def test_int8_shares_too_in_both_of_its_storages(tiny_model):
    engine = engine_of(tiny_model, quantize="int8", backend="torch", batch_size=4)
    ids, rows = engine.windower(MIXED).ids, counted(towers_of(engine)[1])
    ours, stored = floats(engine, ids), engine.encode_int8(ids)
    assert sum(rows) < 0.9 * 2 * 76 * len(ids)
    assert worst(ours, floats(unshared(engine), ids)) < 2e-2
    assert worst_row_error(stored[2] * stored[1][:, None].float(), ours[0][:, 1:]) < 2e-2


def test_no_row_outlives_a_change_of_lora_or_layer(tiny_model, tmp_path):
    for seed in (1, 2):
        save_file(lora("kohya", seed), tmp_path / f"{seed}.safetensors")
    engine = engine_of(tiny_model, batch_size=2)
    ids, adaptations = engine.windower(MIXED[:12:3]).ids, adaptations_of(engine.spec)
    one, two = tmp_path / "1.safetensors", tmp_path / "2.safetensors"
    cases = [
        (None, {}),
        (adaptations.resolve([(one, 1)]), {"lora": one}),
        (adaptations.resolve([(two, 1)]), {"lora": two}),
        (adaptations.resolve([], -3), {"layer": -3}),
    ]
    expected = [floats(unshared(engine_of(tiny_model, **options)), ids) for _, options in cases]
    rows = counted(towers_of(engine)[1])
    for (adaptation, _), exact in zip(2 * cases, 2 * expected, strict=True):
        assert worst(floats(engine, ids, adaptation=adaptation), exact) < ROUNDING
        assert rows[-1] < 2 * 70, "the last batch had its prefix from the first"


def test_a_window_that_gives_nan_does_not_spoil_the_prefix_for_later_ones(tiny_model):
    engine = engine_of(tiny_model)
    first, damaged, last = engine.windower([TAGS[0] + word for word in ("fox", "z", "cat")]).ids
    towers_of(engine)[1].token_embedding.weight[damaged[1, np.argmax(damaged[1] != first[1])]] = torch.nan
    floats(engine, first[None])
    with pytest.raises(HachimiError, match="NaN"):
        floats(engine, damaged[None])
    assert floats(engine, last[None])[0].isfinite().all()


# On a GPU


def tagged(count, prefix, groups=1):
    ids = torch.randint(1, 1000, (count, 2, 77), dtype=torch.int32, generator=torch.Generator().manual_seed(count))
    for group in ids.chunk(groups):
        group[1:, :, : prefix + 1] = group[0, :, : prefix + 1]
    return ids


def test_a_gpu_has_six_more_shapes_at_most_and_each_holds_its_batch():
    sharing, shapes = Sharing(2, 96, fixed_shapes=True, overhead=3), set()
    for count, prefix in ((count, prefix) for count in (49, 70, 96) for prefix in range(0, 77, 2)):
        if rows := sharing.rows(ids := tagged(count, prefix, groups=3), 96):
            assert rows >= (76 - common_positions(ids[:, 0, 1:])).sum()
            shapes.add(rows)
    assert len(shapes) == 6
    assert sharing.rows(tagged(96, 34), 96) == 54 * 76
    assert sharing.rows(tagged(96, 2), 96) is None and sharing.rows(tagged(8, 70), 8) is None
    (ids := tagged(96, 34))[:, 1, 1] = torch.arange(96)
    assert sharing.rows(ids, 96) is None, "the second encoder's prompts share nothing"


@pytest.mark.parametrize("fault", [None, "slower", "wrong row", "does not compile"])
def test_the_self_test_falls_back_to_whole_windows(tiny_model, empty, fault, monkeypatch, caplog):
    backend = fused_backend(half_towers(tiny_model, torch.float16), (7, 0))
    monkeypatch.setattr(cuda_sharing, "_seconds", lambda _, ids, rows: 8 if not rows else 9 if fault == "slower" else 6)
    if fault == "wrong row":
        monkeypatch.setattr(SharedRows, "spread", lambda self, x, queries=0: x[self.index.clamp_max(300)])
    if fault == "does not compile":
        monkeypatch.setattr(SharedRows, "spread", None)
    sharing = self_test(backend, Sharing(2, 8, fixed_shapes=True), empty, 0.02)
    assert sharing == (None if fault else Sharing(2, 8, True, overhead=1))
    assert ("computed in full" in caplog.text) == (fault in ("wrong row", "does not compile"))


class LookUp(torch.nn.Module):
    """A tower for the stand-in for CUDA. It also gives the number of rows that it was asked for."""

    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(1000, 1))

    def forward(self, ids, count):
        hidden = F.embedding(ids, self.table)
        return Encoded(hidden, hidden[:, 0] * 0 + (count or 0))


@pytest.mark.parametrize("capturable", [True, False])
def test_the_gpus_runner_shares_rows_where_that_pays(monkeypatch, capturable):
    cuda, backend = FakeCuda(monkeypatch), Encoders([LookUp(), LookUp()])
    backend.capturable = capturable
    monkeypatch.setattr(runners, "self_test", lambda run, untested, *_: untested)
    batches = [tagged(16, 40), tagged(16, 0), tagged(13, 50), tagged(3, 40), tagged(16, 42)]
    targets = [
        Outputs(torch.zeros(len(ids), 77, 2), torch.zeros(len(ids), 2), torch.zeros(len(ids))) for ids in batches
    ]
    with cuda:
        runner = runners.CudaRunner(backend, torch.device("cpu"), torch.zeros(2, 77, dtype=torch.int32), 0.02)
        runner.prepare(16)
        captured = len(cuda.pools)
        waits = [runner.submit(ids, into) for ids, into in zip(batches, targets, strict=True)]
    for ids, into, finish in zip(batches, targets, waits, strict=True):
        finish()
        assert torch.equal(into[0], backend(ids)[0])
    windows = [9, 0, 7, 0, 9] if capturable else [9, 0, 6, 0, 8]
    assert [into[1][0, 0] / 76 for into in targets] == windows
    if capturable:
        assert len(cuda.pools) == captured + 2
        assert (runner._graphs[16, 7 * 76].ids[12:] == batches[2][-1]).all(), "spare windows take no rows"
