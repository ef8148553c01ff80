"""Writing small inputs, and reading them back as plain values."""

import io
import logging
import tarfile

from hachimi_ray.options import InputOptions
from hachimi_ray.prompts.read import read_source
from hachimi_ray.prompts.rows import ROW_SCHEMA, with_image_ids
from hachimi_ray.prompts.sources import find_sources


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def tar_bytes(files):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def as_rows(batches):
    found = []
    for batch in batches:
        batch.validate(full=True)
        assert batch.schema == ROW_SCHEMA
        found += batch.to_pylist()
    for row in found:
        assert bool(row["prompts"]) != bool(row["error"])
        assert row["prompts_2"] is None or len(row["prompts_2"]) == len(row["prompts"])
    return found


def rows(*inputs, **options):
    options = InputOptions(**options)
    return [row for source in find_sources(inputs, options) for row in as_rows(read_source(source, options))]


def prompts(*inputs, **options):
    """Each row's first prompt, or None for a bad record."""
    return [row["prompts"] and row["prompts"][0] for row in rows(*inputs, **options)]


def warnings(notices):
    return [record.getMessage() for record in notices.records if record.levelno >= logging.WARNING]


def stored_pairs(*inputs, **options):
    """With the ids that a new store gives the rows."""
    options = InputOptions(**options)
    batches = (batch for source in find_sources(inputs, options) for batch in read_source(source, options))
    return [(row["id"], row["prompts"]) for row in as_rows(map(with_image_ids, batches))]


def pairs(*inputs, **options):
    return [(row["id"], row["prompts"]) for row in rows(*inputs, **options)]
