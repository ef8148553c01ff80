"""`--append` tokenizes the kept rows again, so it needs the tokenizers that they were stored with."""

import functools
import json
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hachimi_ray.batch.steps.append import WITHOUT_APPEND
from hachimi_ray.batch.steps.buckets import as_numpy, fixed_width, split
from hachimi_ray.batch.steps.catalog import StoredKeys
from hachimi_ray.batch.steps.plan import Plan
from hachimi_ray.checkpoint.memo import digest
from hachimi_ray.checkpoint.tokenizer import TokenizerData
from hachimi_ray.cluster.tasks import Mapper
from hachimi_ray.errors import StoreError
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import Manifest, TableFile
from hachimi_ray.store.tables import KEYS, read_table


def fingerprint(tokenizers: Sequence[TokenizerData]) -> str:
    """Of what decides the ids, however the files were saved. Stores record it: never change it."""
    vocabularies = {text: digest(json.loads(text)) for text in {data.vocab for data in tokenizers}}

    def facts(data: TokenizerData) -> list[object]:
        roles = (data.start, data.end, data.unknown, data.pad)
        added = [(t.text, t.ids, t.normalized, t.single_word) for t in data.added if t not in roles]
        foreign = data.foreign and json.loads(data.foreign)
        return [vocabularies[data.vocab], data.merges, [(t.text, t.ids) for t in roles], sorted(added), foreign]

    return digest([facts(data) for data in tokenizers])


def other_tokenizer(root: Location) -> StoreError:
    return StoreError(
        f"The rows of {root} were made with another tokenizer, and --append keeps them as they are. Use the same "
        f"--tokenizer and the same names of --embedding files, or run {WITHOUT_APPEND}."
    )


def refuse_other_ids(root: Location, kept: Manifest, plan: Plan, run: Mapper) -> None:
    """For a store that records no fingerprint: each kept window's new key must be the one stored at its place."""
    parts = [(part.name, part.kept) for part in plan.parts if part.kept]
    shards = read_table(root, kept.shards, ["shard"])["shard"].to_numpy()
    stored = StoredKeys(root, plan.scratch, plan.buckets, kept.keys, [], shards)
    if not all(run(functools.partial(_claim, root, plan), parts)):
        raise other_tokenizer(root)
    names = [f"claims-{name}" for name, _ in parts]
    if not all(run(functools.partial(_holds, stored, names), range(plan.buckets))):
        raise other_tokenizer(root)


def _claim(root: Location, plan: Plan, part: tuple[str, TableFile]) -> bool:
    """Pair one part's new keys with its old places. False if their numbers differ."""
    name, index = part
    keys = plan.scratch.get(f"windows-{name}")["key"]
    places = pc.list_flatten(pc.list_flatten(read_table(root, index, ["places"])["places"]))
    if len(places) == len(keys):
        plan.scratch.put(f"claims-{name}", split(pa.table([keys, *places.flatten()], KEYS), plan.buckets))
    return len(places) == len(keys)


def _holds(stored: StoredKeys, names: list[str], bucket: int) -> bool:
    claims = pa.concat_tables([KEYS.empty_table(), *stored.scratch.gather(names, bucket)])
    return bool(pc.all(pc.is_in(_whole_rows(claims), _whole_rows(stored.read(bucket))), min_count=0).as_py())


def _whole_rows(table: pa.Table) -> pa.Array:
    places = np.stack([table[name].to_numpy() for name in ("shard", "offset")], axis=1)
    return fixed_width(np.hstack([as_numpy(table["key"], np.int32), places]))
