"""Checking the token ids that a request sends in place of text."""

import numpy as np

from hachimi_ray.serve.models.catalog import Variant
from hachimi_ray.serve.refusal import Refusal
from hachimi_ray.text.windows import Windows


def given_windows(input_ids: list[list[list[list[int]]]], variant: Variant) -> Windows:
    """`input_ids` is nested by prompt, encoder and window."""
    encoders, length = variant.model.spec.family.encoders, variant.windower.empty.shape[1]
    if variant.model.spec.layout.max_length:
        raise _invalid(f" does not apply to a {variant.model.spec.family.name} model. Send prompts")
    prompts = []
    for row, prompt in enumerate(input_ids):
        if len(prompt) != len(encoders):
            names = ", ".join(encoders)
            raise _invalid(f"[{row}] has ids for {len(prompt)} encoder(s), but the model has {len(encoders)}: {names}")
        if len(counts := {len(windows) for windows in prompt}) > 1:
            raise _invalid(
                f"[{row}] has {min(counts)} window(s) for one encoder and {max(counts)} for another. "
                "Add empty windows to the shorter one"
            )
        for encoder, windows in enumerate(prompt):
            for number, window in enumerate(windows):
                place = f"[{row}][{encoder}][{number}]"
                if len(window) != length:
                    raise _invalid(f"{place} has {len(window)} ids, but a window has {length}, with its padding")
                if problem := variant.windower.fault(encoder, window):
                    raise _invalid(f"{place} {problem}")
        prompts.append(np.array(prompt, np.int32).swapaxes(0, 1))  # [windows, encoders, length]
    lengths = np.array([len(prompt) for prompt in prompts], np.int32)
    # Padding is not told apart from text, so `tokens` is the most that the windows can hold.
    return Windows(
        np.concatenate(prompts), lengths, lengths * variant.model.spec.layout.tokens, np.full_like(lengths, -1)
    )


def _invalid(problem: str) -> Refusal:
    return Refusal(422, "invalid_request", f"input_ids{problem}.", param="input_ids")
