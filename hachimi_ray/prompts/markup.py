"""Pointing out blank prompts, and text that was probably meant for another program but is encoded like any other."""

import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.prompts.notices import Notices

_FLAGS = "n|w|h|d|s|l|ar|v|no|prompt|negative_prompt|neg|seed|steps|width|height|cfg_scale"
_MARKUP = [
    (
        rf"(?i)(^|\s)--({_FLAGS})\s",
        "encoded options such as --n and --w as part of the prompt, like any # comments; remove them from the file",
    ),
    (
        r"\|\|\||;;;|\{[^{}]*\|[^{}]*\}",
        "encoded |||, ;;; or {a|b} as text; for kohya's meaning, extract a dataset config that sets "
        "keep_tokens_separator with shuffle_caption, secondary_separator or enable_wildcard",
    ),
]
_ANY = "|".join(f"({pattern})" for pattern, _ in _MARKUP)


def note_doubtful(batch: pa.RecordBatch, notices: Notices, unit: str) -> None:
    captions, owners = pc.list_flatten(batch["prompts"]), pc.list_parent_indices(batch["prompts"])

    def note(found: pa.Array, message: str, warning: bool) -> None:
        if rows := pc.unique(owners.filter(found)):
            row = batch.slice(rows[0].as_py(), 1).to_pylist()[0]
            notices.count(message, unit.format(row=row["source_row"], id=row["id"]), len(rows), warning=warning)

    note(pc.or_(pc.equal(captions, ""), pc.utf8_is_space(captions)), "kept blank captions as the empty prompt", False)
    if pc.match_substring_regex(captions, _ANY).true_count:
        for pattern, message in _MARKUP:
            note(pc.match_substring_regex(captions, pattern), message, True)
