import threading
from unittest import mock

import pytest

from hachimi_ray.batch.run import run_extract
from hachimi_ray.batch.steps.encode import FEW_WINDOWS
from hachimi_ray.encoder.backends.runners import CpuRunner
from hachimi_ray.options import InputOptions, ModelOptions, RunOptions
from tests.batch.fakes import numbered
from tests.stores import build_store


class OnRay(Exception):
    pass


@pytest.fixture
def edit(out, tiny_model, monkeypatch):
    monkeypatch.setattr("hachimi_ray.batch.steps.encode.encode_on_ray", mock.Mock(side_effect=OnRay))
    build_store(["a first prompt"], out=out, model=tiny_model)

    def edit(count, out=out, edits_in_process=True, **options):
        groups = ModelOptions(model=tiny_model), InputOptions(), RunOptions(**options)
        return run_extract([numbered(count)], out, *groups, edits_in_process=edits_in_process)

    return edit


def test_only_a_few_edits_that_may_run_anywhere_do_without_ray(edit, tmp_path):
    for count, options in [
        (FEW_WINDOWS + 1, {}),
        (1, {"out": tmp_path / "new"}),
        (1, {"edits_in_process": False}),
        (1, {"actors": 1}),
        (1, {"gpus_per_actor": 0}),
        (1, {"address": "auto"}),
    ]:
        with pytest.raises(OnRay):
            edit(count, **options)
    assert edit(FEW_WINDOWS).encoded == FEW_WINDOWS


def test_they_are_encoded_in_the_thread_that_ctrl_c_reaches(edit, monkeypatch):
    threads, submit = set(), CpuRunner.submit
    monkeypatch.setattr("hachimi_ray.hardware.probe.cuda_device_count", lambda: 0)
    monkeypatch.setattr(CpuRunner, "submit", lambda *given: threads.add(threading.current_thread()) or submit(*given))
    edit(2)
    assert threads == {threading.current_thread()}
