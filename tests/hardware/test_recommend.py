import pytest

from hachimi_ray.hardware import (
    recommend_batch_size,
    recommend_ct2_threads,
    recommend_tokenize_workers,
)


@pytest.mark.parametrize(
    ("vram_gb", "size"),
    [(None, 64), (0, 64), (0.1, 4), (4, 32), (5.8, 48), (7.79, 64), (11.2, 88), (12, 96), (80, 96)],
)
def test_a_gpu_batch_follows_its_memory(vram_gb, size):
    assert recommend_batch_size(2, has_cuda=True, vram_gb=vram_gb) == size


@pytest.mark.parametrize(("cores", "size"), [(1, 4), (2, 4), (6, 8), (10, 8), (14, 16), (64, 64), (256, 128)])
def test_a_cpu_batch_is_the_core_count_rounded_to_four(cores, size):
    assert recommend_batch_size(cores, has_cuda=False, vram_gb=24) == size


@pytest.mark.parametrize(("cores", "gpu", "cpu"), [(1, 1, 1), (14, 12, 14), (64, 12, 16)])
def test_threads_are_the_core_count_up_to_a_cap(cores, gpu, cpu):
    assert recommend_ct2_threads(cores, has_cuda=True) == gpu
    assert recommend_ct2_threads(cores, has_cuda=False) == cpu


def test_tokenize_workers_stay_within_four_and_sixteen():
    assert [recommend_tokenize_workers(cores) for cores in (1, 9, 64)] == [4, 9, 16]
