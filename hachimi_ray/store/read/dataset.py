"""`Store`: a store's rows as a torch dataset."""

from __future__ import annotations

import functools
import logging
import math
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import pyarrow as pa
import torch
import xxhash
from torch.utils.data import Dataset, IterableDataset, default_collate

from hachimi_ray.conditioning import assemble, converted
from hachimi_ray.errors import InputError, WeightError
from hachimi_ray.families.family import LENGTHS, TEXT
from hachimi_ray.families.registry import family_named
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.read.rows import IMAGE_PATH, Place, Row, RowReader
from hachimi_ray.store.read.streaming import Order, Origin, Passes, Stream, process_group
from hachimi_ray.store.read.windows import REMOTE_READS, WindowReader

log = logging.getLogger(__name__)

Item = dict[str, Any]
Choice = int | str | Mapping[str, Any]  # a row number, a stored prompt, or an item
Index = int | tuple[int, int]  # a row number, alone or with the number of its repeat within the epoch
_NO_EPOCH = -1
_READERS = 1024  # ranks and workers whose streams count their passes apart


class Store(Dataset[Item]):
    """The rows of a store, in input order.

    An item has "id", "prompt", any kept columns and the model's outputs in fp16. For SDXL those are "text_embeds"
    [77 * windows, 2048] and "pooled_text_embeds" [1280]. In a family that ignores padding, "text_embeds" has only the
    prompt's own rows. It is fp32 in a family whose values may be too large for fp16, and Anima's items also have
    "token_ids". A `Store` stays at the version that it opened (by default the newest) while later runs commit. Prompt
    weights are already applied.

    With `dropout`, that fraction of the rows loses its caption in each epoch, and gets the empty
    prompt's embedding, or zeros with `dropout_to="zeros"`. `seed` fixes which rows those are,
    which variant of a caption an epoch gets, and the order of a shuffled stream. Until `set_epoch`
    is called, each pass over the rows draws the dropout and the order anew.
    `store[row, repeat]` draws the variant and the dropout anew for each repeat of a row within an epoch.

    With `image_paths`, each item also has "image_path": see the method of that name.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        version: int | None = None,
        *,
        dropout: float = 0.0,
        dropout_to: Literal["empty", "zeros"] = "empty",
        seed: int = 0,
        image_paths: bool = False,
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
        self._image_paths = image_paths
        if image_paths and IMAGE_PATH in self._rows.kept.names:
            raise InputError(
                f"The store has a kept column named {IMAGE_PATH}, which image_paths=True would hide. Leave that "
                "argument out, and use the column or call store.image_path(row)."
            )
        # In shared memory, so that persistent DataLoader workers see `set_epoch`.
        self._epoch = torch.tensor(_NO_EPOCH, device="cpu").share_memory_()
        self._epoch_view = self._epoch.numpy()  # every row reads it, and a tensor is slower to read
        self._row_passes, self._stream_passes = Passes(len(self) if dropout else 0), Passes(_READERS)
        if absent := self._windows.absent():
            log.warning("%d shard(s) can't be read. %s", len(absent), self._windows.error(absent[0]))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._epoch_view = self._epoch.share_memory_().numpy()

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
        """Names the encoder: at one `max_length`, equal identities give interchangeable embeddings."""
        return self._manifest.encoder.identity

    @property
    def epoch(self) -> int | None:
        epoch = int(self._epoch_view)
        return None if epoch == _NO_EPOCH else epoch

    def set_epoch(self, epoch: int | None) -> None:
        """Call this before each epoch, so that rows cycle through their variants. Until then, each has its first.

        It also makes the dropout and the order of a stream depend only on the seed and the epoch.
        """
        if epoch is not None and operator.index(epoch) < 0:
            raise InputError(f"Epochs count from 0, so {epoch} is not one.")
        self._epoch.fill_(_NO_EPOCH if epoch is None else epoch)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: Index) -> Item:
        return self._drawn(*self._find(row), is_look=True)

    def __getitems__(self, rows: Sequence[Index]) -> list[Item]:
        """A DataLoader fetches each batch through this."""
        return self._fetch(rows)

    def __iter__(self) -> Iterator[Item]:
        return (self._drawn(self._row(row)) for row in range(len(self)))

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
        return self._drawn(row, is_look=True)

    def by_prompt(self, prompt: str) -> Item:
        """The first row with exactly this prompt among its variants. Every store has "", whose id is None."""
        if prompt == "":
            return self._item(None, "", [self._windows.empty]) | self._extras(None)
        row = next(self._rows.with_prompt(prompt), None)
        if row is None:
            raise KeyError(
                f"{self.path} does not hold the prompt {prompt!r}. Put it in a file, and add that with "
                "`hachimi extract FILE --model MODEL --out STORE --append`."
            )
        return self._item(row.id, prompt, row.places[row.prompts.index(prompt)]) | self._extras(row)

    def image_path(self, row: int) -> str | None:
        """The path or URI that the row's image had when it was extracted, or None if the input named no image file."""
        return self._image_path(self._row(row))

    def collate(self, items: Sequence[Mapping[str, Any]], *, windows: int | None = None) -> Item:
        """A `collate_fn` that pads prompts to the longest with the empty prompt's window, and adds `windows` [B].

        With `windows`, prompts are padded or cut to that many instead, so that all batches have the same length.
        In a family that ignores padding, the padding is zeros, and `text_lengths` [B] counts each prompt's own rows.
        Keys that a wrapping dataset added to the items are collated with torch's `default_collate`.
        """
        if windows is not None and operator.index(windows) < 1:
            raise InputError(f"windows must be at least 1, not {windows}.")
        rows = self._layout.rows
        texts = [item[TEXT][: windows * rows] if windows else item[TEXT] for item in items]
        length = windows * rows if windows else max(1, *map(len, texts))
        listed = ("id", "prompt", IMAGE_PATH) if self._image_paths else ("id", "prompt")
        kept = {field.name: field for field in self._rows.kept if field.name in items[0]}
        batch = {
            key: [item[key] for item in items] if key in listed else default_collate([i[key] for i in items])
            for key in items[0]
            if key != TEXT and key not in kept
        }
        batch |= {name: _collate_kept([item[name] for item in items], field) for name, field in kept.items()}
        if self._layout.trimmed:
            batch[TEXT] = default_collate([torch.nn.functional.pad(t, (0, 0, 0, length - len(t))) for t in texts])
            batch[LENGTHS] = torch.tensor([len(text) for text in texts], dtype=torch.int32)
        else:
            batch[TEXT] = default_collate(texts) if set(map(len, texts)) == {length} else self._padded(texts, length)
        batch["windows"] = torch.tensor([-(-len(text) // rows) or 1 for text in texts], dtype=torch.int32)
        return batch

    def stream(
        self, *, shuffle: bool = False, rank: int | None = None, world_size: int | None = None, even: bool = False
    ) -> IterableDataset[Item]:
        """An iterable dataset that yields each row once over all ranks and workers, reading adjacent rows together.

        `rank` and `world_size` default to torch.distributed's. Ranks differ by at most one row; `even`
        drops that remainder, so that all ranks take the same number of steps. Its `state_dict` and `load_state_dict`
        resume an epoch, as torchdata's `StatefulDataLoader` expects.
        """
        seed = self._seed if shuffle else None
        # The digests are of the rows as they were read, so a repair or another precision leaves them as they are.
        origin = Origin(len(self), self.version, digest([source.digest for source in self._manifest.sources]))
        passes = self._stream_passes
        return Stream(origin, self._fetch, self._order, passes, seed=seed, rank=rank, world_size=world_size, even=even)

    def pipeline_kwargs(
        self,
        prompts: Choice | Sequence[Choice],
        negative: Choice | Sequence[Choice | None] | None = None,
        *,
        refiner: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> dict[str, Any]:
        """Keyword arguments for the model's diffusers pipeline: `pipe(**store.pipeline_kwargs("a red fox"))`.

        Prompts and negatives are row numbers, stored prompts or items; a single negative applies to all prompts.
        A missing negative gets the pipeline's default: zeros for SDXL's base model, none for FLUX.1 and Qwen-Image,
        and otherwise "". In the comfyui dialect it is always "", and in a1111 both a missing negative and "" give
        SDXL zeros. `device` and `dtype` convert the tensors, which most pipelines leave to their caller.
        """
        positives, negatives = _listed(prompts), _listed(negative)
        if not positives or len(negatives) not in (1, len(positives)):
            raise InputError(
                f"Give some prompts, and one negative or one per prompt, not {len(positives)} and {len(negatives)}."
            )
        family = family_named(self._manifest.encoder.family_name, refiner=refiner)
        count, layout = len(positives), self._layout
        sides = [[*map(self._chosen, positives)]]
        if negative is not None or family.needs_negative:
            against = [self._negative(family.default_negative if choice is None else choice) for choice in negatives]
            sides.append(against * (count // len(against)))
        # Both sides have the same number of windows. Trimmed prompts are padded only within their own side.
        windows = None if layout.trimmed else max(len(item[TEXT]) for side in sides for item in side) // layout.rows

        def batch(items: list[Item]) -> dict[str, torch.Tensor]:
            tensors = self.collate([{name: item[name] for name in layout.outputs} for item in items], windows=windows)
            return converted({name: tensor for name, tensor in tensors.items() if name != "windows"}, device, dtype)

        return family.pipeline_kwargs(batch(sides[0]), batch(sides[1]) if sides[1:] else None, layout.max_length)

    def _row(self, number: int) -> Row:
        number, count = operator.index(number), len(self._rows)
        if not -count <= number < count:
            raise IndexError(f"There is no row {number}: the store has {count:,} rows.")
        return self._rows[number % count]

    def _find(self, index: Index) -> tuple[Row, int]:
        number, repeat = index if isinstance(index, tuple) else (index, 0)
        if operator.index(repeat) < 0:
            raise InputError(f"Repeats count from 0, so {repeat} is not one.")
        return self._row(number), operator.index(repeat)

    def _draw(self, *cause: object) -> int:
        """64 random bits that depend only on the seed and `cause`, not on the worker or the order of reading."""
        return xxhash.xxh3_64_intdigest(" ".join(map(str, (self._seed, *cause))).encode())

    def _order(self) -> Order:
        epoch = self.epoch
        return Order(epoch, self._draw("order", epoch or 0))

    def _fetch(self, rows: Sequence[Index], stream_pass: int | None = None) -> list[Item]:
        found = [(*self._find(row), stream_pass) for row in rows]
        if self._root.is_local:
            return [self._drawn(*each) for each in found]
        with ThreadPoolExecutor(REMOTE_READS) as pool:
            return list(pool.map(lambda each: self._drawn(*each), found))

    def _drawn(self, row: Row, repeat: int = 0, stream_pass: int | None = None, *, is_look: bool = False) -> Item:
        """The row with this epoch's variant and dropout."""
        epoch, which = self.epoch, f"{row.number}/{repeat}" if repeat else row.number
        if self._dropout:
            when: object = stream_pass if epoch is None else epoch
            if when is None:
                when = self._row_passes.look(row.number, repeat) if is_look else self._row_passes.begin(row.number)
                if rank := process_group()[0]:  # each rank counts alone, and a row may go to another in each pass
                    when = f"{when}/{rank}"
            if self._draw("dropout", when, which) < self._dropout * 2**64:
                places = [self._windows.empty] if self._dropout_to == "empty" else None
                return self._item(row.id, "", places) | self._extras(row)
        start = 0 if epoch is None else self._draw("variant", row.id) + epoch
        variant = (start + repeat) % len(row.prompts)
        return self._item(row.id, row.prompts[variant], row.places[variant]) | self._extras(row)

    def _extras(self, row: Row | None) -> Item:
        """What an item has beside its caption. All values are None for the empty prompt, which belongs to no row."""
        kept = row.kept_values if row else dict.fromkeys(self._rows.kept.names)
        return kept | {IMAGE_PATH: self._image_path(row) if row else None} if self._image_paths else kept

    def _image_path(self, row: Row) -> str | None:
        return self._manifest.sources[row.source].image_path(row.id)

    def _item(self, id: str | None, prompt: str, places: list[Place] | None) -> Item:
        try:
            outputs = self._windows.read(places)
        except WeightError as error:
            raise WeightError(f"Can't read the row {id!r} of {self.path}. {error}") from None
        return {"id": id, "prompt": prompt, **{name: torch.from_numpy(output) for name, output in outputs.items()}}

    def _negative(self, choice: Choice | None) -> Item:
        if choice is None or isinstance(choice, str):
            choice = family_named(self._manifest.encoder.family_name).dialect(self._manifest.dialect).negative(choice)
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

    def _padded(self, texts: list[torch.Tensor], length: int) -> torch.Tensor:
        rows, empty = self._layout.rows, self._empty.to(texts[0])
        # A caption that was dropped to zeros is padded with zeros. For most others, the first row settles it.
        prompts = [
            [{TEXT: window} for window in text.split(rows)] if text[0].any() or text.any() else None for text in texts
        ]
        shape, parts = assemble(prompts, {TEXT: torch.zeros_like(empty)}, {TEXT: empty}, length // rows)[TEXT]
        return default_collate(parts).view(shape)


def _listed(choices: Any) -> list[Any]:
    if hasattr(choices, "tolist"):  # row numbers from numpy or torch
        choices = choices.tolist()
    return list(choices) if isinstance(choices, Sequence) and not isinstance(choices, str) else [choices]


def _collate_kept(values: list[Any], field: pa.Field) -> torch.Tensor | list[Any]:
    """A tensor of the column's own type if all of the store's values fit one, and otherwise a list.

    The column decides, not the batch, so that all batches have the same form.
    """
    if pa.types.is_floating(field.type):
        values = [math.nan if value is None else value for value in values]
    elif field.nullable or None in values or not (pa.types.is_integer(field.type) or pa.types.is_boolean(field.type)):
        return values
    names = {"halffloat": "half"}  # Arrow's other names for numbers are also torch's
    return torch.tensor(values, dtype=getattr(torch, names.get(str(field.type), str(field.type))))
