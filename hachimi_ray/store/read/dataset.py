"""`Store`: a store's rows as a torch dataset."""

from __future__ import annotations

import functools
import logging
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import torch
import xxhash
from torch.utils.data import Dataset, IterableDataset, default_collate

from hachimi_ray.conditioning import assemble
from hachimi_ray.errors import InputError, WeightError
from hachimi_ray.families.family import TEXT
from hachimi_ray.families.registry import family_named
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.read.kept_batches import collate_kept
from hachimi_ray.store.read.rows import Place, Row, RowReader
from hachimi_ray.store.read.streaming import Stream
from hachimi_ray.store.read.windows import WindowReader
from hachimi_ray.text.dialects.registry import dialect_named

log = logging.getLogger(__name__)

Item = dict[str, Any]
Choice = int | str | Mapping[str, Any]  # a row number, a stored prompt, or an item
_NO_EPOCH = -1
_REMOTE_READS = 16  # in flight at once, to hide object storage's latency


class Store(Dataset[Item]):
    """The rows of a store, in input order.

    An item has "id", "prompt", any kept columns and the model's outputs in fp16. For SDXL those are "text_embeds"
    [77 * windows, 2048] and "pooled_text_embeds" [1280]. A `Store` stays at the version that it
    opened (by default the newest) while later runs commit. Prompt weights are already applied.

    With `dropout`, that fraction of the rows loses its caption in each epoch, and gets the empty
    prompt's embedding, or zeros with `dropout_to="zeros"`. `seed` fixes which rows those are,
    which variant of a caption an epoch gets, and the order of a shuffled stream.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        version: int | None = None,
        *,
        dropout: float = 0.0,
        dropout_to: Literal["empty", "zeros"] = "empty",
        seed: int = 0,
    ) -> None:
        if not 0 <= dropout <= 1:
            raise InputError(f"dropout is a probability from 0 to 1, not {dropout!r}.")
        if dropout_to not in ("empty", "zeros"):
            raise InputError(f"dropout_to takes 'empty' or 'zeros', not {dropout_to!r}.")
        self._dropout, self._dropout_to, self._seed = dropout, dropout_to, seed
        self._root = Location(path)
        self._manifest = read_manifest(self._root, version)
        self._rows = RowReader(self._root, self._manifest)
        self._windows = WindowReader(self._root, self._manifest)
        self._layout = self._windows.layout
        # In shared memory, so that persistent DataLoader workers see `set_epoch`.
        self._epoch = torch.tensor(_NO_EPOCH, device="cpu").share_memory_()
        if absent := self._windows.absent():
            log.warning("%d shard(s) can't be read. %s", len(absent), self._windows.error(absent[0]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch.share_memory_()

    def __repr__(self) -> str:
        return f"Store({self.path!r}, version={self.version}, {len(self):,} rows)"

    @property
    def path(self) -> str:
        return str(self._root)

    @property
    def version(self) -> int:
        return self._manifest.version

    @property
    def identity(self) -> str:
        """Names the encoder: equal identities give interchangeable embeddings."""
        return self._manifest.encoder.identity

    @property
    def epoch(self) -> int | None:
        epoch = int(self._epoch)
        return None if epoch == _NO_EPOCH else epoch

    def set_epoch(self, epoch: int) -> None:
        """Call this before each epoch, so that rows cycle through their variants. Until then, each has its first."""
        if operator.index(epoch) < 0:
            raise InputError(f"Epochs count from 0, so {epoch} is not one.")
        self._epoch.fill_(epoch)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Item:
        return self._drawn(self._row(row))

    def __getitems__(self, rows: Sequence[int]) -> list[Item]:
        """A DataLoader fetches each batch through this."""
        found = [self._row(row) for row in rows]
        if self._root.is_local:
            return list(map(self._drawn, found))
        with ThreadPoolExecutor(_REMOTE_READS) as pool:
            return list(pool.map(self._drawn, found))

    def __iter__(self) -> Iterator[Item]:
        return (self[row] for row in range(len(self)))

    def by_id(self, id: str) -> Item:
        """The row with this id, as `store[row]` gives it. The first call reads all ids."""
        rows = self._rows.with_id(str(id))
        row, other = next(rows, None), next(rows, None)
        if row is None:
            raise KeyError(f"{self.path} has no row with the id {id!r}.")
        if other is not None:
            raise InputError(
                f"Rows {row.number} and {other.number} share the id {id!r}. "
                "Take them by row, or extract with an --id-column that is unique."
            )
        return self._drawn(row)

    def by_prompt(self, prompt: str) -> Item:
        """The first row with exactly this prompt among its variants. Every store has "", whose id is None."""
        if prompt == "":
            return self._item(None, "", [self._windows.empty]) | dict.fromkeys(self._rows.kept.names)
        row = next(self._rows.with_prompt(prompt), None)
        if row is None:
            raise KeyError(f"{self.path} does not hold the prompt {prompt!r}. Add it with `hachimi extract --append`.")
        return self._item(row.id, prompt, row.places[row.prompts.index(prompt)]) | row.kept_values

    def collate(self, items: Sequence[Mapping[str, Any]]) -> Item:
        """A `collate_fn` that pads prompts to the longest with the empty prompt's window, and adds `windows` [B].

        Keys that a wrapping dataset added to the items are collated with torch's `default_collate`.
        """
        texts = [item[TEXT] for item in items]
        kept = {field.name: field for field in self._rows.kept if field.name in items[0]}
        batch = {
            key: [item[key] for item in items] if key in ("id", "prompt") else default_collate([i[key] for i in items])
            for key in items[0]
            if key != TEXT and key not in kept
        }
        batch |= {name: collate_kept([item[name] for item in items], field) for name, field in kept.items()}
        batch[TEXT] = default_collate(texts) if len(set(map(len, texts))) == 1 else self._padded(texts)
        batch["windows"] = torch.tensor([len(text) // self._layout.rows for text in texts], dtype=torch.int32)
        return batch

    def stream(
        self, *, shuffle: bool = False, rank: int | None = None, world_size: int | None = None, even: bool = False
    ) -> IterableDataset[Item]:
        """An iterable dataset that yields each row once over all ranks and workers, reading adjacent rows together.

        `rank` and `world_size` default to torch.distributed's. Ranks differ by at most one row; `even`
        drops that remainder, so that all ranks take the same number of steps.
        """
        return Stream(len(self), self.__getitems__, self._shuffle_seed if shuffle else None, rank, world_size, even)

    def pipeline_kwargs(
        self,
        prompts: Choice | Sequence[Choice],
        negative: Choice | Sequence[Choice | None] | None = None,
        *,
        refiner: bool = False,
    ) -> dict[str, torch.Tensor]:
        """Keyword arguments for the model's diffusers pipeline: `pipe(**store.pipeline_kwargs("a red fox"))`.

        Prompts and negatives are row numbers, stored prompts or items; a single negative applies to all prompts.
        A missing negative gets the pipeline's default: zeros for SDXL's base model, and "" for its refiner.
        In the comfyui dialect it is always "", and in a1111 both a missing negative and "" give zeros.
        """
        positives, negatives = _listed(prompts), _listed(negative)
        if not positives or len(negatives) not in (1, len(positives)):
            raise InputError(
                f"Give some prompts, and one negative or one per prompt, not {len(positives)} and {len(negatives)}."
            )
        family = family_named(self._manifest.encoder.family_name, refiner=refiner)
        count = len(positives)
        against = [self._negative(family.default_negative if choice is None else choice) for choice in negatives]
        names, items = self._layout.outputs, [*map(self._chosen, positives), *against * (count // len(against))]
        batch = self.collate([{name: item[name] for name in names} for item in items])
        return family.pipeline_kwargs({n: batch[n][:count] for n in names}, {n: batch[n][count:] for n in names})

    def _row(self, number: int) -> Row:
        number = operator.index(number)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no row {number}: the store has {len(self):,} rows.")
        return self._rows[number % len(self)]

    def _draw(self, *cause: object) -> int:
        """64 random bits that depend only on the seed and `cause`, not on the worker or the order of reading."""
        return xxhash.xxh3_64_intdigest(" ".join(map(str, (self._seed, *cause))).encode())

    def _shuffle_seed(self) -> int:
        return self._draw("order", self.epoch or 0)

    def _pick(self, row: Row) -> tuple[str, str, list[Place] | None]:
        """This epoch's id, prompt and places (None for zeros)."""
        epoch = self.epoch
        if self._dropout and self._draw("dropout", epoch or 0, row.number) < self._dropout * 2**64:
            return row.id, "", [self._windows.empty] if self._dropout_to == "empty" else None
        variant = 0 if epoch is None else (self._draw("variant", row.id) + epoch) % len(row.prompts)
        return row.id, row.prompts[variant], row.places[variant]

    def _drawn(self, row: Row) -> Item:
        return self._item(*self._pick(row)) | row.kept_values

    def _item(self, id: str | None, prompt: str, places: list[Place] | None) -> Item:
        try:
            outputs = self._windows.read(places)
        except WeightError as error:
            raise WeightError(f"Can't read the row {id!r} of {self.path}. {error}") from None
        return {"id": id, "prompt": prompt, **{name: torch.from_numpy(output) for name, output in outputs.items()}}

    def _negative(self, choice: Choice | None) -> Item:
        if choice is None or isinstance(choice, str):
            choice = dialect_named(self._manifest.dialect).negative(choice)
        return self._item(None, "", None) if choice is None else self._chosen(choice)

    def _chosen(self, choice: Choice) -> Item:
        if isinstance(choice, str):
            return self.by_prompt(choice)
        if isinstance(choice, Mapping):
            return {key: choice[key] for key in ("id", "prompt", *self._layout.outputs)}
        row = self._row(choice)
        return self._item(row.id, row.prompts[0], row.places[0])

    @functools.cached_property
    def _empty(self) -> torch.Tensor:
        return torch.from_numpy(self._windows.read([self._windows.empty])[TEXT])

    def _padded(self, texts: list[torch.Tensor]) -> torch.Tensor:
        rows, empty = self._layout.rows, self._empty.to(texts[0])
        # A caption that was dropped to zeros is padded with zeros. For most others, the first row settles it.
        prompts = [
            [{TEXT: window} for window in text.split(rows)] if text[0].any() or text.any() else None for text in texts
        ]
        longest = max(map(len, texts)) // rows
        shape, parts = assemble(prompts, {TEXT: torch.zeros_like(empty)}, {TEXT: empty}, longest)[TEXT]
        return default_collate(parts).view(shape)


def _listed(choices: Any) -> list[Any]:
    if hasattr(choices, "tolist"):  # row numbers from numpy or torch
        choices = choices.tolist()
    return list(choices) if isinstance(choices, Sequence) and not isinstance(choices, str) else [choices]
