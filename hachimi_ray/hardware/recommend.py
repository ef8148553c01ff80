"""Recommends settings for given hardware. These functions are pure, and do not inspect the machine."""

BATCH_SIZE_RANGE = (4, 128)
WORKER_RANGE = (1, 16)
WINDOW_ROWS = 77  # batch sizes are for windows of this length, and scale for a model with others
# Each thread reads all the weights, and this many windows amortize that. A multiple of 3 also fills oneDNN's tiles of
# 6 rows.
WINDOWS_PER_CPU_THREAD = 6


def clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))


def recommend_batch_size(cpu_logical: int, *, has_cuda: bool, vram_gb: float | None) -> int:
    """The profile's batch size: 8 per GiB of GPU memory, up to 96, or one per CPU core, rounded to a multiple of 4.

    On a CPU, the encoder uses `default_batch_size` instead.
    """
    if not has_cuda:
        size = cpu_logical
    elif vram_gb:
        size = min(int(8 * vram_gb), 96)
    else:
        size = 64
    return clamp(round(size / 4) * 4, *BATCH_SIZE_RANGE)


def recommend_ct2_threads(cpu_logical: int, *, has_cuda: bool) -> int:
    """Compute threads of one encoder: the core count, at most 12 with a GPU and 16 without."""
    return clamp(cpu_logical, 1, 12 if has_cuda else 16)


def recommend_tokenize_workers(cpu_logical: int) -> int:
    """Tokenizing tasks that may run at once: the core count, within 4..16."""
    return clamp(cpu_logical, 4, 16)
