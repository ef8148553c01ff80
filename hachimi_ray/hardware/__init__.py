"""Detects a machine's hardware and recommends settings for it. Importing this does not load torch."""

from hachimi_ray.hardware.profile import (
    HardwareProfile,
    auto_all_gpus_by_default,
    detect_hardware_profile,
    recommend_batch_size,
    recommend_ct2_threads,
    recommend_tokenize_workers,
    resolve_gpu_indices,
)

__all__ = [
    "HardwareProfile",
    "auto_all_gpus_by_default",
    "detect_hardware_profile",
    "recommend_batch_size",
    "recommend_ct2_threads",
    "recommend_tokenize_workers",
    "resolve_gpu_indices",
]
