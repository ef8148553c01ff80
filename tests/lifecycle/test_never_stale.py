"""Whatever happens to the captions and the store, a command that succeeds gives today's captions' embeddings.

The captions are kept here as well as on disk, and the fake encoder spells out its input, so what is expected
never comes from the store. When a command refuses, its advice is followed and must lead to success.
`pytest tests/lifecycle --sequences 2000` runs many more sequences than the default.
"""

import contextlib
import dataclasses
import functools
import hashlib
import json
import logging
import os
import posixpath
import random
import re
import shutil
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, Phase, note, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from hachimi_ray import Store
from hachimi_ray.batch import run as batch_run
from hachimi_ray.batch.run import StaleExportsError
from hachimi_ray.batch.scratch import Piece, Scratch
from hachimi_ray.batch.steps import commit
from hachimi_ray.batch.update import update_store
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.encoder.request import plan_request
from hachimi_ray.errors import DamageError, HachimiError, StoreError
from hachimi_ray.exports.export import export
from hachimi_ray.hashing import digest
from hachimi_ray.location import Location
from hachimi_ray.options import ModelOptions
from hachimi_ray.store.manifest import read_manifest
from hachimi_ray.store.write.gc import collect
from hachimi_ray.workers import in_threads
from tests.batch.conftest import other_model  # noqa: F401
from tests.batch.fakes import Spelling, flip, mark, other_tokenizer, shard_files, to_format_1
from tests.lifecycle import exported
from tests.stores import build_store

pytestmark = pytest.mark.slow

# The first five have one length, so that replacing one by another keeps a file's size.
CAPTIONS = ["a fox", "a dog", "a cat", "a hen", "A FOX", "a red boat", "a (cat:2)", "[dog]!", "(fox:3) " * 79 + "dog"]
IDS = ["a.png", "b.png", "cats/a.png", "cats/c.png"]
FOLDERS, TABLES = ["one", "two", "three"], ["first.jsonl", "second.jsonl"]
STORE_FOLDERS = ["manifests", "index", "keys", "exports", "shards", "commands"]
FOLLOW_UPS = ["append", "append", None, "files", "kohya", "extract", "gc", "update", "update"]

WEIGHTED = ("comfyui", "a1111")

STEPS = []

picks, either, rarely = range(12), [False, True], [False, False, False, True]
changes = [None] * 4 + ["prefix", "max_windows", "model", "tokenizer", "precision", "dialect", "dialect"]
opened = functools.cache(open_checkpoint)


def command(**choices):
    """Declares a step, with the values that each of its arguments may take."""

    def declare(step):
        STEPS.append((step, choices))
        return step

    return declare


def change(**choices):
    """A step that changes files. A command mostly follows at once: left to chance, the two too seldom meet."""
    return command(then=FOLLOW_UPS, **choices)


def pick(items, number):
    items = sorted(items)
    return items[number % len(items)]


@functools.cache
def fresh(prompt, model, tokenizer, max_windows, dialect):
    """What the spelling encoder gives for a prompt, with its weights applied as `Encoder` applies them."""
    checkpoint = opened(ModelOptions(model=model, tokenizer=tokenizer))
    request = plan_request(checkpoint.windower(dialect, max_windows), prompt)
    text = np.zeros((len(request.ids), 77, checkpoint.layout.width), np.float16)
    text[:, :, :2] = request.ids.transpose(0, 2, 1)
    text[:, :, 2], text[:, :, -1] = mark(digest(checkpoint.identity_parts)), 1
    [windows] = request.weighted([{"text_embeds": window} for window in text])[""]
    return np.concatenate([window["text_embeds"] for window in windows])


def encoded(prompt, options):
    return fresh(prompt, options["model"], options["tokenizer"], options["max_windows"], options["dialect"])


def comparable(rows):
    return [(id, hashlib.md5(np.ascontiguousarray(text)).hexdigest()) for id, text in rows]


@dataclasses.dataclass
class Held:
    """A source that the store should list, as it was last read."""

    name: str
    prefix: str
    rows: list  # of (id, prompt)


def exports_of(run):
    try:
        summary = run()
    except StaleExportsError as error:
        return error.summary.exports
    assert "failed" not in [each.status for each in summary.exports]
    return summary.exports


def interrupting(module, name, after):
    """Presses Ctrl-C just before or just after the first call of a function."""
    function = getattr(module, name)

    def interrupted(*arguments, **keywords):
        if after:
            function(*arguments, **keywords)
        raise KeyboardInterrupt

    return mock.patch.object(module, name, interrupted)


def traits(sources, with_rows=True):
    """What two versions of a store must have in common to count as the same store."""
    rows = {(posixpath.basename(id), prompt) for held in sources for id, prompt in held.rows if with_rows}
    return {held.name for held in sources} | rows


class Dataset(RuleBasedStateMachine):
    """The user's files."""

    def __init__(self, top):
        super().__init__()
        self.top = Path(tempfile.mkdtemp(dir=top))
        self.store = self.top / "store"
        self.today = {
            "one": dict(zip(IDS[:3], CAPTIONS, strict=False)),
            "first.jsonl": {"x": "a hen", "y": CAPTIONS[-1]},
        }
        for name, captions in self.today.items():
            for id in captions:
                self.save(name, id)

    def teardown(self):
        shutil.rmtree(self.top)

    def save(self, name, id, keep_time=False):
        file, captions = self.top / name, self.today[name]
        if name in TABLES:
            text = "".join(json.dumps({"id": id, "text": captions[id]}) + "\n" for id in sorted(captions))
        else:
            image, file, text = file / id, (file / id).with_suffix(".txt"), captions.get(id)
            if text is None:
                image.unlink()
                file.unlink()
                return
            image.parent.mkdir(parents=True, exist_ok=True)
            image.write_bytes(b"pixels")
        time = file.stat().st_mtime_ns if keep_time and file.exists() else None
        file.write_text(text)
        if time:
            os.utime(file, ns=(time, time))

    def rows(self, name, prefix):
        return [(id, prefix + caption) for id, caption in sorted(self.today[name].items())]

    @change(source=picks, id=IDS, caption=CAPTIONS, keep_time=either)
    def write_caption(self, source, id, caption, keep_time):
        name = pick(self.today, source)
        self.today[name][id] = caption
        self.save(name, id, keep_time)

    @change(source=picks, row=picks, keep_time=either)
    def change_weight(self, source, row, keep_time):
        """In a dialect with weights, this leaves the caption's windows as they were."""
        name = pick(self.today, source)
        caption = self.today[name][id := pick(self.today[name], row)]
        edited = re.sub(r":(\d)\)", lambda weight: f":{int(weight[1]) % 4 + 1})", caption)
        self.today[name][id] = f"({caption}:2)" if edited == caption else edited
        self.save(name, id, keep_time)

    @change(source=picks, row=picks)
    def remove_caption(self, source, row):
        name = pick(self.today, source)
        if len(self.today[name]) > 1:
            del self.today[name][id := pick(self.today[name], row)]
            self.save(name, id)

    @change(source=picks, row=picks)
    def swap_captions_and_keep_their_times(self, source, row):
        name = pick(self.today, source)
        captions = self.today[name]
        first, second = pick(captions, row), pick(captions, row + 1)
        captions[first], captions[second] = captions[second], captions[first]
        for id in (first, second):
            self.save(name, id, keep_time=True)

    @change(source=picks, target_name=picks, copy=either)
    def rename_or_copy_source(self, source, target_name, copy):
        old = pick(self.today, source)
        if not (free := set(TABLES if old in TABLES else FOLDERS) - self.today.keys()):
            return
        new = pick(free, target_name)
        self.today[new] = dict(self.today[old]) if copy else self.today.pop(old)
        (os.rename if not copy else shutil.copy2 if old in TABLES else shutil.copytree)(self.top / old, self.top / new)
        if not copy and self.store.is_relative_to(self.top / old):
            self.store = self.top / new / "cats"

    @change(source=picks, among_images=either, copy=either)
    def rename_or_copy_store(self, source, among_images, copy):
        new = self.top / pick(self.today.keys() - TABLES, source) / "cats"
        if not among_images or (new / "shards").exists():
            new = Path(tempfile.mkdtemp(dir=self.top))
        new.mkdir(exist_ok=True)
        for name in STORE_FOLDERS:
            if (self.store / name).exists() and copy:  # like `cp -r`, which gives each file a new time
                shutil.copytree(self.store / name, new / name, copy_function=shutil.copy)
            elif (self.store / name).exists():
                (self.store / name).rename(new / name)
        self.store = new


class Lifecycle(Dataset):
    def __init__(self, top, choices, seen):
        super().__init__(top)
        self.choices, self.seen = choices, seen
        self.options = {name: values[0] for name, values in choices.items()}  # of the last successful run
        self.held = []
        self.names = []  # of the inputs that the last run was given, and those that it appended to
        seen["sequences"] += 1
        self.harmed = False  # whether anything was ever damaged, or left by an interrupted run
        self.flipped = set()  # the identities with a changed byte in a shard, which only --verify must find
        self.strangers = False  # whether another store may have left exports
        self.appended = False  # whether the last run kept the earlier rows
        self.exports = set()  # the format and folder of each export that a run must refresh
        self.models = set()  # those that the store has been extracted with

    # Hypothesis gives only the seed. Its own draws vary earlier sequences, so that a short run would try few things.
    @initialize(seed=st.integers(0, 2**64))
    def first_run(self, seed):
        self.random = random.Random(seed)
        is_old = self.random.choice(rarely)
        self.options["dialect"] = None if is_old else self.random.choice(self.choices["dialect"])
        note(f"The dialect is {self.options['dialect']}.")
        self.extract_as_advised(["one", "first.jsonl"][: self.random.choice([1, 2])], self.options)
        if is_old:
            note("The store is in format 1.")
            to_format_1(self.store)

    @rule()
    def step(self):
        step, choices = self.random.choice(STEPS)
        arguments = {name: self.random.choice(values) for name, values in choices.items()}
        note(f"  {step.__name__} {arguments}")
        then = arguments.pop("then", None)
        store = self.store
        step(self, **arguments)
        if self.store != store:  # a copy leaves the exports of its original alone
            self.exports = {(format, out) for format, out in self.exports if out is None and format != "kohya"}
        self.follow_up(then)

    def follow_up(self, command):
        if command == "append":
            self.append(0, None, verify=False)
        elif command == "extract":
            self.extract_again()
        elif command == "kohya":
            self.export_for_kohya(0, beside=True)
        elif command == "update":
            self.update(verify=False)
        elif command == "gc":
            self.gc(keep=1)
        elif command:
            self.export(command, inside=False)

    # Extracting

    def run(self, names, options, encode, **flags):
        """Returns what the run did with the exports."""
        without = [name for name, value in options.items() if value is None]
        inputs = [self.top / name for name in names]
        return exports_of(
            lambda: build_store(*inputs, out=self.store, encode=encode, without=without, **options, **flags)
        )

    def extract_as_advised(self, names, options, **flags):
        flags = dict.fromkeys(("append", "verify", "overwrite"), False) | flags
        versions = set(self.store.glob("manifests/*"))
        for _ in range(4):
            try:
                is_old = self.held and flags["append"] and '"format_version": 1' in self.newest_manifest()
                exports = self.run(names, options, Spelling(2), **flags)
                break
            except HachimiError as error:
                message, before = str(error), dict(flags)
                self.assert_refusal_is_due(error, names, options)
                flags["verify"] = flags["verify"] or "--verify" in message
                flags["overwrite"] = flags["overwrite"] or "--overwrite" in message
                flags["append"] = flags["append"] and "without --append" not in message and not flags["overwrite"]
                assert flags != before, f"No way out of: {message}"
                self.seen["extract refused"] += 1
        else:
            raise AssertionError("The advice goes in a circle.")
        if flags["append"] and not (is_old and self.harmed):  # format 1 needs its tables to tell its tokenizer
            for _, prompt in (row for held in self.held for row in held.rows):
                assert np.array_equal(encoded(prompt, options), encoded(prompt, self.options)), "A kept row changed."
        was_appended = self.appended
        self.committed(names, options, flags["append"])
        if set(self.store.glob("manifests/*")) == versions:  # an --append that adds nothing is not recorded
            self.appended &= was_appended
        if flags["verify"]:
            self.flipped.discard(read_manifest(Location(self.store)).encoder.identity)
        self.assert_store_holds([row for held in self.held for row in held.rows])
        self.seen["append" if flags["append"] else "extract"] += 1
        if not flags.get("no_exports"):
            self.assert_refreshed(exports)

    def committed(self, names, options, append):
        is_repeated, self.names = set(self.names) & set(names), [*self.names * append, *names]
        before, self.held, self.options = self.held, self.listed_after(names, options["prefix"], append), options
        self.models.add(options["model"])
        self.appended = append
        # A store that keeps no source and no row becomes another store. After damage, its rows may be unknown.
        if before and not is_repeated and not traits(before, not self.harmed) & traits(self.held, not self.harmed):
            self.strangers, self.exports = True, set()

    def newest_manifest(self):
        return max(self.store.glob("manifests/*.json")).read_text(errors="replace")

    def assert_refusal_is_due(self, error, names, options):
        if isinstance(error, DamageError):
            assert self.harmed, error
        elif not self.harmed and options == self.options:
            prefixes = [options["prefix"] if held.name in names else held.prefix for held in self.held]
            present = [
                (held, prefix) for held, prefix in zip(self.held, prefixes, strict=True) if held.name in self.today
            ]
            assert any(self.rows(held.name, prefix) != held.rows for held, prefix in present), error

    def listed_after(self, names, prefix, append):
        """The sources that the store must list now, each with today's rows unless it has gone."""
        if not append:
            return [Held(name, prefix, self.rows(name, prefix)) for name in names]
        kept = [dataclasses.replace(held) for held in self.held]
        for held in kept:
            if held.name in self.today:
                held.rows = self.rows(held.name, prefix if held.name in names else held.prefix)
        known, added = {held.name for held in kept}, []
        for new in (Held(name, prefix, self.rows(name, prefix)) for name in names if name not in known):
            if moved := [held for held in kept if held.rows == new.rows and held.name not in self.today]:
                moved[0].name, moved[0].prefix = new.name, prefix
            else:
                added.append(new)
        return kept + added

    def assert_store_holds(self, rows):
        if self.flipped and read_manifest(Location(self.store)).encoder.identity in self.flipped:
            return
        store = Store(self.store)
        items = [*store, store.by_prompt("")]
        rows = [*rows, (None, "")]
        assert [(item["id"], item["prompt"]) for item in items] == rows
        found = comparable((item["id"], item["text_embeds"].numpy()) for item in items)
        assert found == comparable((id, encoded(prompt, self.options)) for id, prompt in rows)

    def changed(self, option):
        if not option:
            return self.options
        others = [value for value in self.choices[option] if value != self.options[option]]
        return self.options | {option: self.random.choice(others)}

    def named(self, sources):
        return list(dict.fromkeys(pick(self.today, source) for source in sources))

    @command(sources=[(0,), (1,), (2,), (0, 1), (1, 2), (2, 0)], option=changes, verify=rarely, no_exports=rarely)
    def extract(self, sources, option, verify, no_exports):
        self.extract_as_advised(self.named(sources), self.changed(option), verify=verify, no_exports=no_exports)

    @command(option=["prefix", "max_windows", "dialect"], append=either)
    def extract_and_forget_an_option(self, option, append):
        present = [held for held in self.held if held.name in self.today]
        had = any(held.prefix for held in present) if option == "prefix" else self.options[option] not in (None, 1)
        if (
            present
            and had
            and not self.harmed
            and not (option == "max_windows" and self.options["dialect"] in WEIGHTED)
        ):
            options = {name: value for name, value in self.options.items() if name != option}
            with pytest.raises(StoreError, match=f"made with .*--{option.replace('_', '-')}"):
                self.run([held.name for held in present], options, pytest.fail, append=append)
            self.assert_store_holds([row for held in self.held for row in held.rows])
            self.seen["option left out"] += 1

    @command(source=picks, option=changes, moment=["before the commit", "after it", "among the exports"], retry=either)
    def interrupt_a_commit(self, source, option, moment, retry):
        """What follows is the same command, or else `update`, which must know the last run that committed."""
        names, options, versions = self.named([source]), self.changed(option), set(self.store.glob("manifests/*"))
        where = (batch_run, "run_export") if moment == "among the exports" else (commit, "write_manifest")
        try:
            with interrupting(*where, after=moment != "before the commit"):
                self.run(names, options, Spelling(2), overwrite=True)
        except KeyboardInterrupt:
            self.seen[f"interrupted {moment}"] += 1
            self.harmed |= moment == "before the commit"
            if moment == "among the exports" or set(self.store.glob("manifests/*")) != versions:
                self.committed(names, options, append=False)
        except DamageError:
            assert self.harmed
        else:
            self.committed(names, options, append=False)
        if retry:
            self.extract_as_advised(names, options, overwrite=True)
        else:
            self.update(verify=False)

    @command(source=picks, row=picks, first=["run", "export"], format=["files", "parquet"])
    def overlap_a_run_and_an_export(self, source, row, first, format):
        """The second to start must be refused, and its retry must leave nothing outdated."""
        self.extract_again()
        out, overlapped = self.top / f"{format}-export", []

        def overlap(*others):
            for other in () if overlapped else others:
                with pytest.raises(StoreError, match="Wait for it to end"):
                    other()
                overlapped.append(other)

        def run():
            self.run(self.named([source]), self.options, pytest.fail)

        def gc():
            collect(Location(self.store), keep=1, delete=True)

        def workers(*arguments, **keywords):
            overlap(run, gc)
            return in_threads(*arguments, **keywords)

        def write_manifest(*arguments, write=commit.write_manifest):
            overlap(run, gc, lambda: export(self.store, format, out))
            write(*arguments)

        if first == "export":
            self.export_as_advised(format, out, self.extract_again, workers=workers)
        self.change_weight(source, row, keep_time=False)
        with (
            mock.patch.object(commit, "write_manifest", write_manifest) if first == "run" else contextlib.nullcontext()
        ):
            self.extract_again()
        if first == "run":
            self.export(format, inside=False)
        self.seen[f"overlapped, {first} first"] += bool(overlapped)

    @command(source=picks, option=changes, verify=rarely)
    def append(self, source, option, verify):
        self.extract_as_advised(self.named([source]), self.changed(option), verify=verify, append=True)

    @command(source=picks, option=changes, windows=[1, 2, 3])
    def extract_and_interrupt(self, source, option, windows):
        names, options = self.named([source]), self.changed(option)
        try:
            exports = self.run(names, options, Spelling(2, stop_at=windows), overwrite=True)
        except KeyboardInterrupt:
            self.harmed = True
            self.seen["interrupted"] += 1
        except DamageError:
            assert self.harmed
        else:  # it had less to do
            self.committed(names, options, append=False)
            self.assert_store_holds([row for held in self.held for row in held.rows])
            self.assert_refreshed(exports)

    @command(source=picks, option=changes)
    def start_another_store(self, source, option):
        self.store, self.strangers, self.flipped = Path(tempfile.mkdtemp(dir=self.top)), True, set()
        self.exports, self.names = set(), []
        self.extract_as_advised(self.named([source]), self.changed(option))

    def extract_again(self, **flags):
        present = [held.name for held in self.held if held.name in self.today]
        self.extract_as_advised(present or self.named([0]), self.options, **flags)

    # Updating

    @command(verify=rarely)
    def update(self, verify):
        gone = [held for held in self.held if held.name not in self.today]
        if keeps := bool(gone and self.appended):
            with pytest.raises(HachimiError):
                update_store(self.store, {})
        today = [h if h in gone else Held(h.name, h.prefix, self.rows(h.name, h.prefix)) for h in self.held]
        try:
            with mock.patch("hachimi_ray.batch.steps.encode.encode_on_ray", Spelling(2)):
                exports = exports_of(lambda: update_store(self.store, {"verify": verify, "append": keeps}))
        except HachimiError as error:
            is_stuck = gone and (not self.appended or today != self.held or gone == self.held)
            is_stuck = is_stuck or '"recipe"' not in self.newest_manifest()
            assert self.harmed if isinstance(error, DamageError) else is_stuck or (gone and self.harmed), error
            self.seen["update refused"] += 1
            return
        assert not gone or self.appended, "The rows of an input that has gone were kept."
        self.held = today
        if verify:
            self.flipped.discard(read_manifest(Location(self.store)).encoder.identity)
        self.assert_store_holds([row for held in self.held for row in held.rows])
        self.seen["update"] += 1
        self.assert_refreshed(exports)

    def assert_refreshed(self, exports):
        """Each export is up to date, unless the run has failed and named it."""
        due = set(self.exports)
        for each in (each for each in exports if each.status in ("refreshed", "failed")):
            out = None if each.out in (None, f"{self.store}/exports/{each.format}") else Path(each.out)
            due.discard((each.format, out))
            self.seen[f"{each.status} {each.format}"] += 1
            if each.status == "failed":  # the exports' own steps check that a refusal is due
                continue
            if each.format != "kohya":
                self.assert_exported(each.format, out)
            elif not {held.name for held in self.held} & set(TABLES) and (not out or out.name in self.today):
                self.assert_kohya_caches(out and out.name)
        assert not [out for _, out in due if out is None or out.exists()], "An export was left outdated."

    # Damage and `gc`

    @change(folder=["shards", "shards", "index", "keys"], number=picks, harm=range(41))
    def damage_file(self, folder, number, harm):
        found = sorted(shard_files(self.store) if folder == "shards" else self.store.glob(f"{folder}/*"))
        if not found or not (file := found[number % len(found)]).stat().st_size:
            return
        self.harmed = True
        if harm < 10:
            file.unlink()
        elif harm < 20:
            os.truncate(file, file.stat().st_size * (harm - 10) // 10)
        else:
            flip(file, ((harm - 20) / 20) ** 4 if folder == "shards" else (harm - 20) / 20)  # often in the header
            self.flipped |= {file.parent.name} if folder == "shards" else set()

    @change(age=[1, 1, 2], number=picks, cut=rarely)
    def damage_manifest(self, age, number, cut):
        file = sorted(self.store.glob("manifests/*.json"))[-age:][0]
        text, self.harmed = file.read_text(), True
        digits = [found.end() for found in re.finditer(r'"(offset|shard|rows)": ', text)]
        if cut or not digits:
            self.strangers |= '"store_id"' not in text  # format 1 takes its id from the whole manifest
            file.write_text(text[: max(len(text) // 2, 100)])
        else:
            at = pick(digits, number)
            file.write_text(text[:at] + str((int(text[at]) + 1) % 10) + text[at + 1 :])

    @command(keep=[1, 2])
    def gc(self, keep):
        for _ in range(3):
            try:
                collect(Location(self.store), keep=keep, delete=True)
                break
            except DamageError as error:
                assert self.harmed, error
                self.seen["gc refused"] += 1
                if fewer := re.search(r"gc --keep (\d+)", str(error)):
                    keep = int(fewer[1])
                else:
                    assert "extract --verify" in str(error)
                    self.extract_again(verify=True)
        else:
            raise AssertionError("The advice goes in a circle.")
        if not self.harmed:
            self.assert_store_holds([row for held in self.held for row in held.rows])
            on_disk = sum(file.stat().st_size for file in shard_files(self.store))
            assert keep > 1 or on_disk == read_manifest(Location(self.store)).counts["bytes"]
        self.seen["gc"] += 1

    # Exporting

    def todays_rows(self, held):
        """The store's rows with the captions that they have now."""
        now = dict(self.rows(held.name, held.prefix) if held.name in self.today else held.rows)
        assert all(id in now for id, _ in held.rows), "A row that has gone was exported."
        return [(id, now[id]) for id, _ in held.rows]

    def export_as_advised(self, format, out, again, **keywords):
        """`again` is the extraction that a user would run when told to."""
        overwrite = False
        for _ in range(6):
            try:
                export(self.store, format, out, overwrite=overwrite, **keywords)
                self.exports.add((format, out))
                self.seen[f"export {format}"] += 1
                return
            except HachimiError as error:
                message = str(error)
                self.seen["export refused"] += 1
                if isinstance(error, DamageError):
                    assert self.harmed and "extract --verify" in message, error
                    again(verify=True)
                elif "Pass --overwrite" in message:
                    assert not overwrite and (
                        self.strangers or ("another encoder" in message and len(self.models) > 1)
                    ), error
                    overwrite = True
                elif "can't be reached" in message:
                    assert {held.name for held in self.held} - self.today.keys(), error
                    keywords["as_stored"] = True
                elif "share the id" in message:
                    self.extract_as_advised(self.named([0]), self.options)
                elif "would tokenize" in message and "--as-stored" in message:
                    assert self.options["dialect"] in WEIGHTED, error
                    keywords["as_stored"] = True
                elif "would tokenize" in message:
                    self.options = self.options | {"dialect": re.search(r"--dialect (\w+)", message)[1]}
                    again()
                else:
                    assert "Run `hachimi update " in message or "into the store first" in message, error
                    again()
        raise AssertionError("The advice goes in a circle.")

    def assert_files(self, found, expected):
        found, expected = Counter(comparable(found)), Counter(comparable(expected))
        assert not expected - found, "A row's file is missing or wrong."
        assert self.strangers or not found - expected, "A file of no row was left."

    @command(format=["files", "parquet", "webdataset", "simpletuner"], inside=either)
    def export(self, format, inside):
        out = None if inside else self.top / f"{format}-export"
        self.export_as_advised(format, out, self.extract_again)
        self.assert_exported(format, out)

    def assert_exported(self, format, out):
        found = getattr(exported, format)(out or self.store / "exports" / format)
        rows = [row for held in self.held for row in self.todays_rows(held)]
        if format == "files" and len(dict(rows)) < len(rows):  # a table's image ids then give way to row numbers
            in_table = [held.name in TABLES for held in self.held for _ in held.rows]
            rows = [(str(n) if in_table[n] and id in IDS else id, prompt) for n, (id, prompt) in enumerate(rows)]
        if format != "simpletuner":
            self.assert_files(found, [(id, encoded(prompt, self.options)) for id, prompt in rows])
            return
        # The files of earlier captions stay in this cache, but never another encoder's.
        # The last channel that is spelled marks the encoder, and A1111's weights scale it along with the start token.
        start, _, mark_ = encoded("", self.options)[0, :3].astype(float)
        assert [text[0, 2] / text[0, 0] for _, text in found] == pytest.approx([mark_ / start] * len(found), rel=3e-3)
        for prompt in ["", *(prompt for _, prompt in rows)]:
            text = dict(found)[hashlib.md5(prompt.encode()).hexdigest()]
            assert np.array_equal(text, encoded(prompt, self.options)[:77])

    @command(source=picks, beside=either)
    def export_for_kohya(self, source, beside):
        folder = pick(self.today.keys() - TABLES, source)

        def again(**flags):
            self.extract_as_advised([folder], self.options, **flags)

        names = [held.name for held in self.held]
        if set(names) & set(TABLES) or (beside and set(names) - self.today.keys()) or (not beside and names[1:]):
            again()
        self.export_as_advised("kohya", None if beside else self.top / folder, again)
        self.assert_kohya_caches(None if beside else folder)

    def assert_kohya_caches(self, folder):
        for held in self.held:
            name = folder or held.name
            # The caption beside an image is the one that counts, wherever the store read its own.
            rows = dict(self.rows(name, held.prefix))
            found = exported.kohya(self.top / name)
            assert {id for id, _ in held.rows} <= {id for id, _ in found}
            for id, text in found:
                if id in rows:
                    assert np.array_equal(text, encoded(rows[id], self.options)[:77]), "An image has the wrong cache."
                else:
                    assert self.strangers or (folder and id in dict(held.rows)), "A cache of no row was left."


@pytest.fixture
def quick(monkeypatch):
    """Spares the runs what is not under test here and would take most of their time."""
    held = {}

    def put(_, kind, name, tables):
        pieces = [Piece(name, number, 0, len(table)) for number, table in enumerate(tables)]
        held[kind.prefix, name] = [pa.table(kind.conform(table)) for table in tables]
        return pieces

    def gather(_, kind, pieces):
        tables = [held[kind.prefix, piece.name][piece.offset] for piece in pieces]
        return pa.concat_tables(tables or [pa.schema(kind.columns).empty_table()])

    monkeypatch.setattr(Scratch, "put", put)
    monkeypatch.setattr(Scratch, "get", lambda _, kind, name: held[kind.prefix, name][0])
    monkeypatch.setattr(Scratch, "gather", gather)
    monkeypatch.setattr("hachimi_ray.store.write.encoder_record.open_checkpoint", opened)
    monkeypatch.setattr(ThreadPoolExecutor, "map", lambda _, *arguments: map(*arguments))
    monkeypatch.setattr(pq.ParquetFile, "read", functools.partialmethod(pq.ParquetFile.read, use_threads=False))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    logging.disable(logging.WARNING)
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.timeout(3600)  # for --sequences
def test_a_command_that_succeeds_gives_the_embeddings_of_todays_captions(
    tiny_model,
    other_model,  # noqa: F811
    tmp_path,
    quick,
    request,
):
    choices = {
        "prefix": ["", "ohwx "],
        "max_windows": [1, 2],
        "model": [str(tiny_model), str(other_model)],
        "tokenizer": [None, str(other_tokenizer(tiny_model, tmp_path / "tokenizer"))],
        "precision": ["auto", "fp32"],
        "dialect": [None, "kohya", "comfyui", "a1111"],
    }
    seen = Counter()
    limits = settings(
        max_examples=request.config.getoption("--sequences"),
        stateful_step_count=7,
        suppress_health_check=list(HealthCheck),
        phases=[Phase.generate],  # a sequence is short enough to read, and shrinking one takes minutes
    )
    run_state_machine_as_test(lambda: Lifecycle(tmp_path, choices, seen), settings=limits)
    print(dict(sorted(seen.items())))
