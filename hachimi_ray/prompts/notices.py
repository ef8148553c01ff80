"""What is said to the user about an input that is read right, but perhaps not as they meant."""

import itertools
import logging
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

logger = logging.getLogger(__name__)

_MOST_SHOWN = 20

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

COMPARED_IDS = 200_000  # per run, so that the check needs the same memory for any input


class Notices:
    def __init__(self, source: str, *, quiet: bool = False) -> None:
        self.source, self._quiet = source, quiet
        self._seen: dict[tuple[str, bool], tuple[int, str]] = {}

    def say(self, message: str, level: int = logging.INFO) -> None:
        if not self._quiet:
            logger.log(level, "%s: %s", self.source, message)

    def warn(self, message: str) -> None:
        """For something that probably makes the prompts differ from what the user meant."""
        self.say(message, logging.WARNING)

    def count(self, message: str, where: str, times: int = 1, *, warning: bool = False) -> None:
        """Note something that may happen in many rows; `flush` reports how often, and the first place."""
        before, first = self._seen.get((message, warning), (0, where))
        self._seen[message, warning] = (before + times, first)

    def flush(self) -> None:
        # Some messages quote the input, so there may be any number of them.
        for (message, warning), (times, first) in itertools.islice(self._seen.items(), _MOST_SHOWN):
            more = f" and {times - 1:,} more" if times > 1 else ""
            (self.warn if warning else self.say)(f"{message} ({first}{more}).")
        if len(self._seen) > _MOST_SHOWN:
            self.warn(f"{len(self._seen) - _MOST_SHOWN:,} more notices are not shown.")
        self._seen.clear()


def note_doubtful(batch: pa.RecordBatch, notices: Notices, unit: str) -> None:
    """Point out blank prompts, and text that was probably meant for another program but is encoded like any other."""
    captions, owners = pc.list_flatten(batch["prompts"]), pc.list_parent_indices(batch["prompts"])

    def note(found: pa.Array, message: str, warning: bool) -> None:
        if rows := pc.unique(owners.filter(found)):
            row = batch.slice(rows[0].as_py(), 1).to_pylist()[0]
            notices.count(message, unit.format(row=row["source_row"], id=row["id"]), len(rows), warning=warning)

    note(pc.or_(pc.equal(captions, ""), pc.utf8_is_space(captions)), "kept blank captions as the empty prompt", False)
    if pc.match_substring_regex(captions, _ANY).true_count:
        for pattern, message in _MARKUP:
            note(pc.match_substring_regex(captions, pattern), message, True)


def warn_of_repeated_ids(names: Sequence[str], ids: Sequence[pa.Array]) -> None:
    """Look-ups and most exports will refuse them later. `ids` holds the first ids of each of the named inputs."""
    counts = pc.value_counts(pa.chunked_array(ids, pa.string()))
    repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
    if not len(repeated):
        return
    first, *others = (name for name, own in zip(names, ids, strict=True) if pc.index(own, repeated[0]).as_py() >= 0)
    logger.warning(
        "Several rows have the id %r, in %s%s. They are all stored, but looking up a repeated id is an error, and so "
        "is an export that names files by id. %s",
        repeated[0].as_py(),
        " and ".join([first, *others[:1]]),
        f", and at least {len(repeated) - 1:,} more id(s) are repeated" if len(repeated) > 1 else "",
        "Extract each input into a store of its own to avoid that."
        if others
        else "To avoid that, pass another --id-column, or give each image one row with a list of captions.",
    )
