import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from hachimi_ray import Encoder
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.errors import InputError
from hachimi_ray.options import ModelOptions
from hachimi_ray.text import lexicon
from hachimi_ray.text.clip_windows import ClipWindower
from hachimi_ray.text.windows import window_keys
from tests.reference import reference_pipeline, worst_row_error

AWKWARD = [" ", "  ", "\t", "\n", "\xa0", "\u2028", "\x1c", "!", "!,", "'s", "\u0301", "İ", "Σ", "猫", "🙂", "\0"]
PIECES = st.sampled_from([*AWKWARD, "<|endoftext|>", "<|STARTOFTEXT|>", "a red fox ", "cat " * 37, "zq" * 40])
PROMPTS = st.lists(PIECES | st.text(max_size=12), max_size=12).map("".join)


def windows_by_hand(references, texts, max_windows):
    """One prompt's windows [n, towers, 77] and token count, from transformers' ids for each tower's text."""
    ids = [each(text, add_special_tokens=False).input_ids for each, text in zip(references, texts, strict=True)]
    tokens = max(map(len, ids))
    windows = []
    for start in range(0, max(tokens, 1), 75)[:max_windows]:
        windows.append([])
        for each, own in zip(references, ids, strict=True):
            window = [each.bos_token_id, *own[start : start + 75], each.eos_token_id]
            windows[-1].append(window + [each.pad_token_id] * (77 - len(window)))
    return windows, tokens


@pytest.mark.slow
@settings(max_examples=120)
@given(pairs=st.lists(st.tuples(PROMPTS, st.none() | PROMPTS), max_size=5), max_windows=st.sampled_from([1, 2, 1024]))
@example(pairs=[("cat " * 75, None), ("cat " * 76, None), ("cat " * 150, ""), ("!" * 76, None)], max_windows=2)
def test_any_text_gives_transformers_tokens_and_loses_none_unreported(tokenizers, references, pairs, max_windows):
    result = ClipWindower(tokenizers, max_windows)([first for first, _ in pairs], [second for _, second in pairs])
    expected = [windows_by_hand(references, (first, second or first), max_windows) for first, second in pairs]
    assert result.ids.tolist() == [window for windows, _ in expected for window in windows]
    assert result.counts.tolist() == [len(windows) for windows, _ in expected]
    assert result.tokens.tolist() == [tokens for _, tokens in expected]
    assert result.truncated.tolist() == [tokens > 75 * max_windows for _, tokens in expected]


@pytest.mark.slow
@settings(max_examples=60)
@given(prompts=st.lists(PROMPTS, min_size=1, max_size=4))
def test_the_cut_is_where_the_first_lost_token_starts(tokenizers, references, prompts):
    expected = []
    for prompt in prompts:
        offsets = [each(prompt, add_special_tokens=False, return_offsets_mapping=True) for each in references]
        expected.append(min((o.offset_mapping[75][0] for o in offsets if len(o.input_ids) > 75), default=-1))
    assert ClipWindower(tokenizers)(prompts).cut.tolist() == expected


def test_text_lost_from_the_second_prompt_alone_cuts_at_the_prompts_end(tokenizers):
    long = "cat " * 80
    assert ClipWindower(tokenizers)(["a fox", long, long], [long, "a fox", None]).cut.tolist() == [5, 300, 300]


@pytest.mark.slow
def test_long_prompts_equal_a_window_by_window_run_of_transformers(tiny_model):
    prompts = ["a red fox in the snow, " * 25, "wow!!! " * 18 + "a boat", "a cat"]
    result = Encoder.load(tiny_model, precision="fp32", max_windows=3).encode(prompts)
    pipeline = reference_pipeline(tiny_model)
    references = [pipeline.tokenizer, pipeline.tokenizer_2]
    empty = windows_by_hand(references, ("", ""), 1)[0]
    assert result.windows.tolist() == [3, 2, 1]
    for row, prompt in enumerate(prompts):
        ids = torch.tensor((windows_by_hand(references, (prompt, prompt), 3)[0] + empty * 2)[:3])
        with torch.inference_mode():
            first = pipeline.text_encoder(ids[:, 0], output_hidden_states=True)
            second = pipeline.text_encoder_2(ids[:, 1], output_hidden_states=True)
        hidden = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1).flatten(0, 1)
        assert worst_row_error(result.text_embeds[row], hidden) < 2e-3
        assert worst_row_error(result.pooled_text_embeds[row], second.text_embeds[0]) < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("piece", "repeats"), [("q", 10**6), ("7", 10**5), ("!", 10**5), ("a\t", 10**5), ("a ", 10**5)]
)
def test_a_huge_prompt_is_counted_and_cut(tiny_model, piece, repeats):
    windower = ClipWindower(open_checkpoint(ModelOptions(model=tiny_model)).tokenizers)
    result = windower([piece * repeats])
    assert (result.tokens[0], result.cut[0]) == (repeats, 75 * len(piece))


def test_threads_agree_while_the_word_cache_keeps_filling_up(tokenizers, monkeypatch):
    windower = ClipWindower(tokenizers)
    batches = [[f"fox{batch}x{row} runs!" for row in range(50)] for batch in range(16)]
    expected = [windower(batch).ids for batch in batches]
    monkeypatch.setattr(lexicon, "_MOST_BYTES", 1)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(windower, batches))
    assert all(np.array_equal(result.ids, ids) for result, ids in zip(results, expected, strict=True))


def test_the_empty_window_is_the_empty_prompts_and_survives_pickling(tokenizers):
    windower = pickle.loads(pickle.dumps(ClipWindower(tokenizers)))
    assert np.array_equal(windower([""]).ids[0], windower.empty)


def test_half_a_surrogate_pair_is_refused_by_name(tokenizers):
    with pytest.raises(InputError, match=r"\\ud83d.*surrogate"):
        ClipWindower(tokenizers)(["a fox \ud83d"])


def test_a_windows_key_never_changes_and_depends_on_both_towers():
    ids = np.tile(np.arange(154).reshape(1, 2, 77), (3, 1, 1))
    ids[1, 0, 76] = ids[2, 1, 76] = 0
    keys = [key.tobytes().hex() for key in window_keys(ids)]
    assert keys[0] == "6d8d0a57dfba6ceaa6dfd6a65f8a524c"
    assert len(set(keys)) == 3
    assert window_keys(ids[:0]).shape == (0, 16)


def test_each_of_three_tokenizers_gives_its_own_ids(tokenizers):
    three, prompts = [tokenizers[1], tokenizers[0], tokenizers[1]], ["wow!!! a fox", "", "a hen " * 50]
    ids = ClipWindower(three, 2)(prompts).ids
    assert np.array_equal(ids, ClipWindower(tokenizers, 2)(prompts).ids[:, [1, 0, 1]])


def test_a_known_checkpoint_is_opened_and_prompts_are_tokenized_without_torch(tiny_model):
    open_checkpoint(ModelOptions(model=tiny_model))
    program = (
        "import sys; from hachimi_ray.checkpoint.opening import ModelOptions, open_checkpoint;"
        "from hachimi_ray.text.clip_windows import ClipWindower;"
        "ClipWindower(open_checkpoint(ModelOptions(model=sys.argv[1])).tokenizers)(['a fox']);"
        "assert not {'torch', 'transformers', 'pyarrow'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, tiny_model], check=True)
