"""Summarizes a store's manifest and integrity, as JSON and as text."""

import dataclasses
import itertools
from typing import Any

from rich.filesize import decimal

from hachimi_ray.encoder.quantize.fidelity import describe
from hachimi_ray.families.registry import FAMILIES
from hachimi_ray.location import Location
from hachimi_ray.store.manifest import Manifest, list_versions
from hachimi_ray.store.read.rows import RowReader
from hachimi_ray.store.tables import read_table
from hachimi_ray.store.unfinished import describe_progress, read_unfinished
from hachimi_ray.store.verify import Damage, find_damage
from hachimi_ray.text.display import escaped, shortened
from hachimi_ray.text.windows import CLIP_ALONE

SHOWN = 5  # entries of each list in the text


def summarize(root: Location, manifest: Manifest, *, verify: bool) -> dict[str, Any]:
    damage = find_damage(root, manifest, checksums=verify)
    if not verify:
        tables = {root / path for path in manifest.table_paths}
        found = {folder / info.base_name for folder in {file.parent for file in tables} for info in folder.list()}
        damage += [Damage(name, "is missing") for name in sorted(map(str, tables - found))]
    summary = {
        "path": str(root),
        "store_id": manifest.store_id,
        "version": manifest.version,
        "versions": list_versions(root),
        "created": manifest.created,
        "family": manifest.encoder.family_name,
        "clip_truncated": 0,  # a manifest has this count only in a family that has both CLIP and a language model
        **manifest.counts,
        "dialect": manifest.dialect,
        "max_windows": manifest.max_windows,
        "storage": manifest.storage,
        "encoder": manifest.encoder.as_json(),
        "sources": [dataclasses.asdict(source) for source in manifest.sources],
        "run": manifest.run,
        "verified": verify,
        "damage": [dataclasses.asdict(entry) for entry in dict.fromkeys(damage)],
        "precisions": [],
        "shards": None,
        "unfinished": None,
    }
    if run := read_unfinished(root, manifest.version):
        summary["unfinished"] = {"encoded": run.encoded(root), "windows": run.windows, "command": run.command(root)}
    if all(entry.path != str(root / manifest.shards.path) for entry in damage):
        shards = read_table(root, manifest.shards, ["precision", "used"])
        precisions = shards.filter(shards["used"])["precision"]
        summary |= {"shards": len(precisions), "precisions": sorted(precisions.unique().to_pylist())}
    return summary


def family_title(manifest: Manifest) -> str:
    name = manifest.encoder.family_name
    return FAMILIES[name].title if name in FAMILIES else name  # a later release may have made the store


def encoder_facts(manifest: Manifest, summary: dict[str, Any]) -> list[tuple[str, str]]:
    encoder = summary["encoder"]
    arithmetic = ", ".join(summary["precisions"]) or "unknown"
    random = f" (random weights: meaningless to {family_title(manifest)})" if encoder["random_weights"] else ""
    text, *others = (f"{name} {list(shape)}" for name, shape in manifest.encoder.layout.outputs.items())
    extent = "at most, without padding" if manifest.encoder.layout.trimmed else "per window"
    weights = f", with prompt weights in {summary['weighted']:,} row(s)" if manifest.has_weights else ""
    facts = [
        ("Model", encoder["model"] + random),
        ("Family", summary["family"]),
        ("Identity", encoder["identity"]),
        *([("Layer", str(encoder["parts"]["layer"]))] if "layer" in encoder["parts"] else []),
        ("Dialect", manifest.dialect + weights),
        ("Arithmetic", f"{encoder['method']} on {encoder['backend']}" if encoder["method"] else arithmetic),
        ("Tensors", ", ".join([f"{text} {extent}", *others])),
    ]
    adapters = [f"{len(encoder['parts'][key])} {key}" for key in ("lora", "embedding") if encoder["parts"].get(key)]
    return [*facts, ("Adapters", ", ".join(adapters))] if adapters else facts


def run_facts(run: dict[str, Any]) -> list[tuple[str, str]]:
    """Labelled facts about the run that committed this version."""
    if not run:
        return []
    facts = [("Windows", ", ".join(f"{run[key]:,} {key}" for key in ("encoded", "reused", "duplicate")))]
    facts.append(("Time", f"{run['seconds']:,.1f} s"))
    if run["encoded"] and run["seconds"]:
        steady = f", {_rate(run['steady_rate'])} while encoding" if run.get("steady_rate") else ""
        facts.append(("Throughput", f"{_rate(run['encoded'] / run['seconds'])} windows per second overall{steady}"))
    if run["hardware"]:
        facts.append(("Hardware", "; ".join(run["hardware"])))
    return facts


def _rate(rate: float) -> str:
    return f"{rate:,.1f}" if rate >= 1 else f"{rate:.2g}"


def skipped_records(root: Location, manifest: Manifest, limit: int) -> list[str]:
    """The error messages of the first `limit` skipped records. Each names its file and line."""
    tables = (read_table(root, table, ["error"]).slice(0, limit) for table in manifest.skipped)
    return list(itertools.islice((error for table in tables for error in table["error"].to_pylist()), limit))


def as_text(root: Location, manifest: Manifest, summary: dict[str, Any]) -> str:
    limit, fidelity = summary["max_windows"] * manifest.encoder.layout.tokens, manifest.encoder.fidelity
    shards = f" in {summary['shards']:,} shard(s)" if summary["shards"] else ""
    clip = summary["clip_truncated"]
    cut = f"{summary['truncated'] - clip:,} truncated at {limit} tokens" + f", and {clip:,} {CLIP_ALONE}" * bool(clip)
    facts = [
        ("Store", f"{summary['path']}, version {summary['version']} ({summary['created']})"),
        ("Rows", f"{summary['rows']:,}, of which {cut}"),
        (
            "Stored",
            f"{summary['distinct']:,} distinct windows, {decimal(summary['bytes'])} of {summary['storage']}{shards}",
        ),
        *encoder_facts(manifest, summary),
        *run_facts(summary["run"]),
        *_listed("Fidelity", describe(fidelity).split("\n") if fidelity else []),
        *_listed(
            "Sources",
            [f"{s.name} ({s.kind}, {s.rows:,} rows)" for s in manifest.sources[:SHOWN]],
            len(manifest.sources),
        ),
    ]
    if summary["unfinished"]:
        facts.append(("Unfinished", f"A later run has not committed. {describe_progress(**summary['unfinished'])}"))
    if damage := summary["damage"]:
        facts += _listed(
            "Damage", [f"{entry['path']} {entry['problem']}" for entry in damage[: 4 * SHOWN]], len(damage)
        )
    else:
        rows = itertools.islice(RowReader(root, manifest), SHOWN)
        facts += _listed("First rows", [f"{row.id}  " + (shortened(row.prompts[0]) or '""') for row in rows])
        facts += _listed("Skipped", skipped_records(root, manifest, SHOWN), summary["skipped"])
        facts.append(
            (
                "Checked",
                "every checksum matches" if summary["verified"] else "sizes only; --verify checks every checksum",
            )
        )
    return "\n".join(f"{label:<12}{escaped(text)}" for label, text in facts)


def _listed(label: str, entries: list[str], total: int = 0) -> list[tuple[str, str]]:
    more = [f"and {total - len(entries):,} more"] if total > len(entries) else []
    return [("" if number else label, entry) for number, entry in enumerate(entries + more)]
