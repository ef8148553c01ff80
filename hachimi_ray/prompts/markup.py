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
    """Looks at the first caption of each row."""

    def note(found: pa.Array, message: str, warning: bool) -> None:
        if found.true_count:
            row = batch.slice(pc.index(found, True).as_py(), 1).to_pylist()[0]
            notices.count(message, unit.format(row=row["source_row"], id=row["id"]), found.true_count, warning=warning)

    first = pc.list_element(batch["prompts"], 0)
    note(pc.or_(pc.equal(first, ""), pc.utf8_is_space(first)), "kept blank captions as the empty prompt", False)
    if pc.match_substring_regex(first, _ANY).true_count:
        for pattern, message in _MARKUP:
            note(pc.match_substring_regex(first, pattern), message, True)
