"""Embeddings computed through transformers alone, to compare the reader and the exports with."""

import functools

import numpy as np
import torch

WORDS = ("red", "fox", "over", "a", "quiet", "blue", "lake", "with", "old", "trees", "and")


@functools.cache
def _parts(model):
    from transformers import CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

    kinds = (("", CLIPTextModel), ("_2", CLIPTextModelWithProjection))
    return [
        (
            CLIPTokenizer.from_pretrained(model, subfolder=f"tokenizer{suffix}"),
            kind.from_pretrained(model, subfolder=f"text_encoder{suffix}", dtype=torch.float32),
        )
        for suffix, kind in kinds
    ]


def token_count(model, text):
    return max(
        len(tokenizer(text, add_special_tokens=False, verbose=False).input_ids) for tokenizer, _ in _parts(model)
    )


def long_caption(model, tokens):
    """The shortest run of words that has at least this many tokens."""
    words = []
    while token_count(model, " ".join(words)) < tokens:
        words.append(WORDS[len(words) * (len(words) + 3) // 2 % len(WORDS)])
    return " ".join(words)


@torch.no_grad()
def states(model, caption, windows=1):
    """Each encoder's penultimate states [windows, 77, width], cut hard every 75 tokens, and the first pooled vector."""
    hidden = []
    for tokenizer, encoder in _parts(model):
        tokens = tokenizer(caption, add_special_tokens=False, verbose=False).input_ids
        chunks = [[tokenizer.bos_token_id, *tokens[75 * n :][:75], tokenizer.eos_token_id] for n in range(windows)]
        ids = torch.tensor([chunk + [tokenizer.pad_token_id] * (77 - len(chunk)) for chunk in chunks])
        output = encoder(ids, output_hidden_states=True)
        hidden.append(output.hidden_states[-2].numpy())
    return *hidden, output.text_embeds[0].numpy()


def assert_close(got, wanted):
    """Row by row, within what fp16 storage costs."""
    got = np.asarray(got)
    assert got.shape == wanted.shape
    assert got.dtype == np.float16
    assert (np.linalg.norm(got - wanted, axis=-1) / np.linalg.norm(wanted, axis=-1)).max() < 2e-3


def assert_encodes(model, caption, text, pooled, windows=1):
    first, second, vector = states(model, caption, windows)
    assert_close(text, np.concatenate([first, second], -1).reshape(77 * windows, -1))
    assert_close(pooled, vector)
