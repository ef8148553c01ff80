"""COCO's annotation files: a list of `images`, and a list of `annotations` that each hold one caption of an image.

An image's captions can be anywhere in the file. They are grouped in a temporary SQLite database, which keeps only a
small cache in memory and deletes its file when it is closed.
"""

import contextlib
import dataclasses
import itertools
import pickle
import sqlite3
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from hachimi_ray.errors import InputError
from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.columns import choose, normalized
from hachimi_ray.prompts.formats import objects
from hachimi_ray.prompts.formats.json_cursor import Cursor
from hachimi_ray.prompts.formats.objects import Item, by_name
from hachimi_ray.prompts.notices import Notices
from hachimi_ray.prompts.rows import BadRecord, Record, printable

_TABLES = """
    PRAGMA journal_mode = OFF;
    CREATE TABLE images (id TEXT, name TEXT, fields BLOB);
    CREATE TABLE annotations (image TEXT, captions BLOB);
"""
_INDEXES = "CREATE INDEX by_id ON images (id); CREATE INDEX by_image ON annotations (image);"
_AMBIGUOUS = "SELECT id FROM images GROUP BY id HAVING count(DISTINCT name) > 1"
_DROP_REPEATS = (
    "DELETE FROM images WHERE EXISTS (SELECT 1 FROM images i WHERE i.id = images.id AND i.rowid < images.rowid)"
)
_ADD_UNLISTED = """
    INSERT INTO images (id) SELECT image FROM annotations WHERE image NOT IN (SELECT id FROM images)
    GROUP BY image ORDER BY min(rowid)
"""
_JOINED = """
    SELECT images.rowid, id, fields, captions FROM images LEFT JOIN annotations ON image = id
    ORDER BY images.rowid, annotations.rowid
"""


def is_list(key: str, first: Any) -> bool:
    """Whether a list with this key and this first item is one of COCO's two."""
    needed = {"images": {"id", "file_name"}, "annotations": {"image_id"}}.get(normalized(key))
    return bool(needed and isinstance(first, dict) and needed <= by_name(first).keys())


def records(cursor: Cursor, options: InputOptions, notices: Notices) -> Iterator[Record]:
    """A record for each image, in the order of `images`. Its columns are the image's keys and its captions."""
    try:
        with contextlib.closing(sqlite3.connect("", check_same_thread=False)) as database:
            columns = _load(cursor, database, options)
            options = dataclasses.replace(options, column=columns[0], id_column=options.id_column or "file_name")
            yield from objects.records(_items(database, columns, notices), options, notices, "record")
    except sqlite3.OperationalError as error:
        raise InputError(
            f"Can't group the captions of {cursor.source} in a temporary file: {error}. "
            "Set TMPDIR to a folder with room."
        ) from None


def _load(cursor: Cursor, database: sqlite3.Connection, options: InputOptions) -> list[str]:
    """Returns the annotations' keys for the prompt and, if there is one, the second prompt."""
    database.executescript(_TABLES)
    columns: list[str] = []
    for key in map(normalized, cursor.keys()):
        if key == "images" and cursor.peek() == "[":
            rows = ((id, ascii(each.get("file_name")), pickle.dumps(each)) for id, each in _objects(cursor, key, "id"))
            database.executemany("INSERT INTO images VALUES (?, ?, ?)", rows)
        elif key == "annotations" and cursor.peek() == "[":
            annotations = _objects(cursor, key, "image_id")
            ahead = list(itertools.islice(annotations, objects.LOOK_AHEAD))
            columns = _prompt_keys([each for _, each in ahead], options, cursor.source) if ahead else columns
            rest = itertools.chain(ahead, annotations)
            values = ((id, pickle.dumps([each.get(name) for name in columns])) for id, each in rest)
            database.executemany("INSERT INTO annotations VALUES (?, ?)", values)
        else:
            cursor.skip()
    cursor.require_end("object")
    if not columns:
        raise InputError(f"{cursor.source} lists images as COCO does, but has no annotations with their captions.")
    database.executescript(_INDEXES)
    if ambiguous := database.execute(_AMBIGUOUS).fetchone():
        raise InputError(f"{cursor.source} gives the id {ambiguous[0]} to several images. Give each its own id.")
    database.execute(_DROP_REPEATS)
    return columns


def _prompt_keys(annotations: list[dict[str, Any]], options: InputOptions, source: str) -> list[str]:
    names = list(dict.fromkeys(name for each in annotations for name in each))
    chosen = choose(names, dataclasses.replace(options, id_column=None), f"The list of annotations in {source}")
    return [names[i] for i in (chosen.prompt, chosen.prompt_2) if i is not None]


def _objects(cursor: Cursor, name: str, id_key: str) -> Iterator[tuple[str, dict[str, Any]]]:
    for value, _ in cursor.items():
        fields = by_name(value) if isinstance(value, dict) else {}
        if not isinstance(id := fields.get(id_key), str | int | float) or not (text := objects.identifier(id)):
            cursor.fail(f"an item of {name!r} has no {id_key!r}: {objects.excerpt(value)}")
        yield printable(text), fields


def _items(database: sqlite3.Connection, columns: list[str], notices: Notices) -> Iterator[Item]:
    lists_images = database.execute("SELECT 1 FROM images").fetchone()
    database.execute(_ADD_UNLISTED)
    for number, (_, group) in enumerate(itertools.groupby(database.execute(_JOINED), itemgetter(0)), 1):
        rows = list(group)
        _, id, image, first = rows[0]
        fields = pickle.loads(image) if image else {}
        fields.setdefault("file_name", id)
        if first is None:
            notices.count("left out images that have no annotation", printable(str(fields["file_name"])), warning=True)
        elif lists_images and not image:
            yield number, BadRecord(f"an annotation has the image_id {id}, which is not in 'images'"), 0
        else:
            captions = zip(*(pickle.loads(row[3]) for row in rows), strict=True)
            yield number, fields | dict(zip(columns, captions, strict=True)), sum(len(row[3]) for row in rows)
