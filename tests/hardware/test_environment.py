import pytest

from hachimi_ray.hardware import auto_all_gpus_by_default, resolve_gpu_indices


@pytest.mark.parametrize("value", [None, "0", "junk"])
def test_no_gpu_gives_no_indices(value):
    assert resolve_gpu_indices(0, value) == []


@pytest.mark.parametrize("value", [None, "", "  "])
def test_no_choice_gives_all_gpus_or_the_first(value):
    assert resolve_gpu_indices(3, value) == [0, 1, 2]
    assert resolve_gpu_indices(3, value, auto_all=False) == [0]


def test_a_list_keeps_its_order_and_drops_repeats():
    assert resolve_gpu_indices(4, " 3, 0,3,1,", auto_all=False) == [3, 0, 1]


@pytest.mark.parametrize("value", ["a", "0,x", "2", "-1", "0.5", ",", "0 1", "0_1"])
def test_junk_or_a_missing_gpu_is_refused_with_the_valid_choices(value):
    with pytest.raises(ValueError, match=r"HACHIMIMT_GPU_INDICES.*0,1, or unset"):
        resolve_gpu_indices(2, value)


def test_a_workstation_does_not_take_all_gpus_unasked():
    assert auto_all_gpus_by_default() is False


@pytest.mark.parametrize("marker", ["KAGGLE_KERNEL_RUN_TYPE", "KAGGLE_URL_BASE", "COLAB_GPU"])
def test_a_notebook_takes_all_gpus(monkeypatch, marker):
    monkeypatch.setenv(marker, "1")
    assert auto_all_gpus_by_default() is True


@pytest.mark.parametrize(("yes", "no"), [("1", "0"), ("True", "FALSE"), ("yes", "no"), (" on", "off ")])
def test_the_switch_beats_the_kind_of_machine(monkeypatch, yes, no):
    monkeypatch.setenv("HACHIMIMT_AUTO_ALL_GPUS", yes)
    assert auto_all_gpus_by_default() is True
    monkeypatch.setenv("COLAB_GPU", "1")
    monkeypatch.setenv("HACHIMIMT_AUTO_ALL_GPUS", no)
    assert auto_all_gpus_by_default() is False


def test_an_unknown_switch_value_is_ignored_with_a_warning(monkeypatch, caplog):
    monkeypatch.setenv("HACHIMIMT_AUTO_ALL_GPUS", "maybe")
    monkeypatch.setenv("COLAB_GPU", "1")
    assert auto_all_gpus_by_default() is True
    assert "HACHIMIMT_AUTO_ALL_GPUS" in caplog.text
