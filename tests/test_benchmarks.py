import math
import os
import re
import sys
import threading
from types import SimpleNamespace

import psutil
import pytest

from benchmarks import contenders, families, machine, race, serving, targets
from benchmarks.__main__ import BENCHMARKS, OPTIONS, parse
from benchmarks.machine import FAMILY_STEPS, OPTIONAL_STEPS, STEPS, Measurements, evaluate_targets
from benchmarks.steps import Record, Row, Step, run_steps
from hachimi_ray import Encoder
from hachimi_ray.actor import EncoderActor
from hachimi_ray.checkpoint.opening import open_checkpoint
from hachimi_ray.errors import HachimiError, InputError
from hachimi_ray.options import FAMILY_NAMES, ModelOptions
from hachimi_ray.text.clip_windows import ClipWindower
from testbed.prompts import captions
from tests.conftest import ROOT
from tests.processes import is_alive, wait_for


def shell(name, script, share=1, optional=False):
    return Step(name, ["sh", "-c", script], share, optional)


def reporting(record, step):
    return f"""echo '{{"step": "{step}", "name": "rate", "value": 7}}' >> {record.file}"""


def test_a_failing_step_keeps_its_rows_and_the_next_one_runs(tmp_path, capsys):
    record = Record(tmp_path)
    steps = [shell("a", f"{reporting(record, 'a')}; echo no memory >&2; exit 3"), shell("b", reporting(record, "b"))]
    assert run_steps(steps, 120, record, os.environ) == ["a"]
    saved = Record(tmp_path).rows()
    assert [(row.step, row.name) for row in saved] == [("a", "rate"), ("a", "FAILED"), ("b", "rate"), ("b", "done")]
    assert saved[1].note == "no memory"
    assert capsys.readouterr().out.splitlines() == [str(row) for row in saved]


@pytest.mark.slow
def test_a_hanging_step_is_ended_with_its_descendants_and_later_steps_keep_their_time(tmp_path):
    record, pid, seconds = Record(tmp_path), tmp_path / "pid", tmp_path / "seconds"
    detached = f"{sys.executable} -S -c 'import os, time; os.setsid(); time.sleep(300)' & echo $! > {pid}"
    steps = [
        shell("a", f"trap '' TERM; {detached}; sleep 300"),
        shell("b", f"echo $BENCH_STEP_SECONDS > {seconds}", 59),
    ]
    assert run_steps(steps, 120, record, os.environ) == ["a"]
    assert record.rows()[0].note == "out of time"
    assert float(seconds.read_text()) > 60
    left = int(pid.read_text())
    wait_for(lambda: not (psutil.pid_exists(left) and is_alive(psutil.Process(left))), 30)


def test_an_optional_step_that_runs_out_of_time_is_skipped_and_no_failure(tmp_path):
    record = Record(tmp_path)
    steps = [shell("a", "sleep 300", optional=True), shell("b", "true", 199, optional=True)]
    assert run_steps(steps, 120, record, os.environ) == []
    assert [row.name for row in record.rows()] == ["skipped", "done"]


def test_the_help_lists_every_module_that_can_run(capsys):
    with pytest.raises(SystemExit):
        parse(["--help"])
    listed = re.findall(r"^  ([a-z-]+)  ", capsys.readouterr().out, re.MULTILINE)
    runnable = [file.stem for file in ROOT.glob("benchmarks/*.py") if "\ndef run(" in file.read_text()]
    assert sorted(listed) == sorted(name.replace("_", "-") for name in runnable)


@pytest.mark.slow
def test_every_benchmark_declares_its_options_and_none_is_unused(capsys):
    for name in BENCHMARKS:
        with pytest.raises(SystemExit) as stop:
            parse([name, "--help"])
        assert stop.value.code == 0
    shown = capsys.readouterr().out
    assert [flag for flag in OPTIONS if flag.startswith("--") and flag not in shown] == ["--step"]


def test_options_replace_the_benchmarks_own_defaults():
    benchmark, options = parse(["machine", "--only", "ours", "wan", "--seconds", "0.5"])
    assert benchmark is machine
    assert (options["only"], options["seconds"], options["minutes"]) == (["ours", "wan"], 0.5, 9.4)


@pytest.mark.parametrize(
    "line", ["", "sped", "race", "race ours --rounds 0", "machine --only rows", "race ours --rank 4"]
)
def test_a_wrong_command_is_refused_before_any_work(line):
    with pytest.raises(SystemExit) as stop:
        parse(line.split())
    assert stop.value.code == 2


def test_tests_and_benchmarks_share_code_only_through_the_testbed():
    importing = re.compile(r"^\s*(?:from|import) (benchmarks|tests)\b", re.MULTILINE)
    crossing = {
        str(file.relative_to(ROOT))
        for folder in ("benchmarks", "testbed", "tests")
        for file in (ROOT / folder).rglob("*.py")
        if set(importing.findall(file.read_text())) - {folder}
    }
    assert crossing == {"tests/test_benchmarks.py"}


def test_every_step_has_a_measurement():
    methods = {name.replace("_", "-") for name in vars(Measurements) if not name.startswith("_")}
    assert methods == {"family" if name in FAMILY_NAMES else name for name in (*STEPS, *OPTIONAL_STEPS, *FAMILY_STEPS)}


def test_a_shortened_model_keeps_the_share_of_layers_that_its_family_uses():
    assert families.depth_for("flux2-klein", 1) == (3, (1, 2, 3), 4)
    assert families.depth_for("flux2-klein", 99) == (27, (9, 18, 27), 36)
    assert families.depth_for("krea2", 99) == (35, tuple(range(2, 36, 3)), 36)
    assert [families.depth_for("z-image", layers) for layers in (1, 99)] == [(1, (), 1), (35, (), 36)]


def test_a_family_meets_its_target_by_its_lead_over_the_fastest_peer_or_by_its_share_of_the_best_matmul(tmp_path):
    record = Record(tmp_path)
    for step, length, lead, share in (
        ("wan", "short", 1.2, 0.8),
        ("wan", "long", 1, 0.95),
        ("z-image", "long", 1, 0.9),
    ):
        record.add(Row(step, f"{length}, ours over diffusers", 30))
        record.add(Row(step, f"{length}, ours over transformers", lead))
        record.add(Row(step, f"{length}, share of the best matmul", share))
    verdicts = [each.holds for each in evaluate_targets(record, on_gpu=True) if "captions, over" in each.what]
    assert verdicts == [True, True, None, False]


def test_gpu_targets_are_judged_from_the_rows_that_exist(tmp_path):
    record = Record(tmp_path)
    record.add(Row("ceilings", "matmul", 5000, "prompts/s"))
    record.add(Row("diffusers", "diffusers-fp16", 3000, "prompts/s"))
    record.add(Row("ours", "ours", 4500, "prompts/s"))
    record.add(Row("quantized", "ours-int8", 9000, "prompts/s"))  # what fp8 fell back to
    record.add(Row("latency", "ours", 2.0, "ms"))
    record.add(Row("compiled", "compiled-fp16", 4000, "prompts/s"))
    assert [(target.measured, target.holds) for target in evaluate_targets(record, on_gpu=True)][:5] == [
        ("0.900", True),
        ("1.125 (compiled-fp16, of 2)", False),
        ("not measured", None),
        ("2.000", True),
        ("not measured", None),
    ]


def test_a_missing_peer_is_a_skipped_row(monkeypatch, tiny_model, capsys):
    monkeypatch.setattr(race, "find_spec", lambda package: None)
    with race.race(["openvino-w8a8", "diffusers-fp32"], str(tiny_model), ["a fox"]) as results:
        race.print_results(results)
    printed = capsys.readouterr().out
    assert "| openvino-w8a8 | skipped: openvino is not installed |" in printed
    assert "| diffusers-fp32 | skipped: diffusers is not installed |" in printed


@pytest.mark.parametrize("name", ["our", "diffusers", "ours:streams=2", "ours:batch=0", "openvino-w8:shape=round"])
def test_a_misspelt_contender_is_refused(name):
    with pytest.raises(InputError):
        race.parse(name)


def test_a_sweep_finds_settings_that_only_pay_together_and_times_none_twice():
    rates, tried = {("1", "8"): 3, ("2", "8"): 2, ("1", "4"): 4, ("2", "4"): 5}, []

    def measure(setting):
        tried.append(tuple(setting.values()))
        return rates[tried[-1]]

    choices = {"streams": ("1", "2"), "batch": ("8", "4")}
    assert race.sweep(choices, measure) == ({"streams": "2", "batch": "4"}, True)
    assert sorted(tried) == sorted(rates)
    assert race.sweep(choices, measure, limit=0) == ({"streams": "1", "batch": "8"}, False)


def test_a_lead_pairs_the_timings_of_each_round():
    assert race.Result("a", rates=[2, 8, 3]).lead(race.Result("b", rates=[1, 4, 6])) == 2


def test_generated_captions_stay_distinct_under_the_small_tokenizer(tiny_model):
    ids = ClipWindower(open_checkpoint(ModelOptions(model=str(tiny_model))).tokenizers)(captions(None, 2000)).ids
    assert len({window.tobytes() for window in ids}) == 2000


def test_the_cpu_target_can_be_missed_but_not_met_without_openvino():
    assert targets.cpu_float({"diffusers-bf16": 1.3}).holds is None
    assert targets.cpu_float({"diffusers-bf16": 1.0}).holds is False
    assert targets.cpu_float({"diffusers-bf16": 1.3, "openvino-bf16": 1.06}).holds is True


@pytest.mark.parametrize(("limit", "marked"), [(0, True), (math.inf, False)])
def test_a_peer_whose_sweep_ran_out_of_time_is_marked(monkeypatch, tiny_model, tmp_path, limit, marked):
    class Peer(contenders.Contender):
        def choices(self):
            return {"batch": ("4", "8")}

        def configure(self, setting):
            self.setting = setting

        def rate(self, seconds):
            return 1.0

        embeddings = close = lambda *_: []

    monkeypatch.setenv("HACHIMIMT_CACHE", str(tmp_path))
    monkeypatch.setattr(race, "Worker", lambda *_: Peer())
    monkeypatch.setattr(race, "_exact_embeddings", lambda *_: [])
    with race.race(["diffusers-fp32"], str(tiny_model), ["a fox"], rounds=1, sweep_seconds=limit) as results:
        assert ("sweep=unfinished" in race.shown_setting(results["diffusers-fp32"].setting)) == marked


@pytest.fixture
def steps_on_a_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "detect_hardware_profile", lambda: SimpleNamespace(has_cuda=True))
    return lambda step: Measurements(step, Record(tmp_path), math.inf, None, "tiny", None, 1, tmp_path)


def test_the_tests_step_fails_on_a_gpu_if_every_test_was_skipped(steps_on_a_gpu, monkeypatch):
    monkeypatch.setattr(pytest, "main", lambda *_, **__: 0)
    with pytest.raises(HachimiError, match="no GPU test ran"):
        steps_on_a_gpu("tests").tests()


def test_a_containers_small_shared_memory_gives_a_skipped_row(steps_on_a_gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(machine, "_MEMORY", tmp_path)
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    steps_on_a_gpu("to-memory").to_memory()
    (row,) = Record(tmp_path).rows()
    assert row.value is None and "--shm-size" in row.note


@pytest.mark.slow
def test_new_shapes_come_from_several_threads_which_each_repeat_their_own(family_model, monkeypatch):
    encode, calls = EncoderActor.encode, {}

    def recording(actor, ids):
        calls.setdefault(threading.get_ident(), []).append(tuple(actor.spec.layout.rows_in(ids)))
        return encode(actor, ids)

    ours = families.Ours(str(family_model("wan")))
    ours.use(captions(None, 500))
    monkeypatch.setattr(EncoderActor, "encode", recording)
    ours.shapes(0)
    assert len(calls) > 1 and all(new == repeated for _, new, repeated in calls.values())
    assert len({new for _, new, _ in calls.values()}) == len(calls)
    assert all(max(new) > 4 * max(warm_up) for warm_up, new, _ in calls.values())


def test_the_servers_baseline_encodes_whole_default_batches(monkeypatch, tiny_model):
    encode, sizes = Encoder.encode, set()

    def recording(encoder, prompts):
        sizes.add(len(prompts := list(prompts)))
        return encode(encoder, prompts)

    monkeypatch.setattr("hachimi_ray.hardware.probe.cuda_device_count", lambda: 0)
    monkeypatch.setattr(Encoder, "encode", recording)
    serving.in_process_rate(str(tiny_model), ["a fox"], 0)
    assert sizes == {1, Encoder.load(tiny_model)._engine.batch_size}
