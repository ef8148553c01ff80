"""The start-up choice between cuBLAS and the Triton matmuls, with a made-up clock."""

import pytest
import torch
from torch import nn

from hachimi_ray.encoder.backends import cuda_gelu
from hachimi_ray.encoder.backends.cuda_gelu import FastestGelu, linear_gelu

LINEAR = nn.Linear(64, 256).requires_grad_(False).bfloat16()


def right(x, linear):
    return linear_gelu(x, linear)


def also_right(x, linear):
    return linear_gelu(x, linear)


def one_row_misplaced(x, linear):
    return linear_gelu(torch.cat([x[:-1], x[:1]]), linear)


def too_large(x, linear):
    raise RuntimeError("out of resource: shared memory")


def chosen(fastest, rows):
    x = torch.ones(rows, 64).bfloat16()
    assert torch.equal(fastest(x, LINEAR), nn.functional.gelu(LINEAR(x)))
    return fastest.chosen[rows, 256, 64]


def test_the_fastest_kernel_is_chosen_for_each_batch_size_once(monkeypatch):
    times = {right: {76: 1.2, 152: 0.99, 304: 0.8}, also_right: {76: 1.1, 152: 1.3, 304: 0.7}}
    monkeypatch.setattr(
        cuda_gelu, "gpu_milliseconds", lambda step: times.get(step.func, {}).get(len(step.args[0]), 1.0)
    )
    fastest = FastestGelu([right, also_right])
    assert [chosen(fastest, rows) for rows in (304, 152, 76)] == [also_right, linear_gelu, linear_gelu]
    monkeypatch.delattr(cuda_gelu, "gpu_milliseconds")  # a graph's capture can't wait for a timer
    assert chosen(fastest, 304) is also_right


@pytest.mark.parametrize("faulty", [one_row_misplaced, too_large])
def test_a_kernel_that_is_wrong_or_cannot_run_is_not_used_however_fast(monkeypatch, caplog, faulty):
    monkeypatch.setattr(cuda_gelu, "gpu_milliseconds", lambda step: {faulty: 0.1, right: 0.5}.get(step.func, 1.0))
    assert chosen(FastestGelu([faulty]), 7296) is linear_gelu
    assert chosen(FastestGelu([faulty, right]), 7296) is right
    assert ("disagrees with torch" in caplog.text) == (faulty is one_row_misplaced)


def test_running_out_of_memory_is_left_to_the_engine():
    def hungry(x, linear):
        raise torch.OutOfMemoryError

    with pytest.raises(torch.OutOfMemoryError):
        chosen(FastestGelu([hungry]), 76)
