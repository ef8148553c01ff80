"""Renders the report as one self-contained HTML page without scripts."""

from importlib.resources import files
from typing import Any

import jinja2
from rich.filesize import decimal

from hachimi_ray.location import Location
from hachimi_ray.report.captions import caption_statistics, strongest_weights
from hachimi_ray.report.summary import encoder_facts, family_title, run_facts, skipped_records
from hachimi_ray.store.manifest import Manifest
from hachimi_ray.store.read.rows import RowReader

MAX_LISTED = 50  # sources, skipped records and damaged files


def render(root: Location, manifest: Manifest, summary: dict[str, Any]) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": "{:,}".format, "size": decimal}
    template = environment.from_string((files(__package__) / "page.html").read_text(encoding="utf-8"))
    window = manifest.encoder.layout.tokens
    rows = RowReader(root, manifest)
    captions, limit = caption_statistics(rows), manifest.max_windows * window
    return template.render(
        name=root.name,
        store=summary,
        limit=limit,
        window=window,
        max_length=manifest.encoder.layout.max_length,
        only_clip_cuts=manifest.encoder.layout.only_clip_cuts,
        has_weights=manifest.has_weights,
        weighted=strongest_weights(rows) if manifest.has_weights else [],
        family=family_title(manifest),
        captions=captions,
        bars=captions.bars(limit, window),
        encoder=encoder_facts(manifest, summary),
        run=run_facts(manifest.run),
        fidelity=manifest.encoder.fidelity,
        skipped=skipped_records(root, manifest, MAX_LISTED),
        max_listed=MAX_LISTED,
    )
