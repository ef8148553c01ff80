"""Chooses a build of torch that this machine can run. `make setup` runs this before installing anything."""

import sys

from hachimi_ray.hardware import nvidia

_OLDEST_FOR_CUDA_13 = 7.5  # compute capability: Turing
_BLACKWELL = 10.0


def choose_build() -> tuple[str, str]:
    """Return the build ("default" for PyPI's, or a tag on PyTorch's own index) and the reason for it.

    A driver supports every minor version of its major CUDA version. CUDA 13 needs driver 580, and CUDA 12 needs
    525.
    """
    if sys.platform != "linux":
        return "default", "Installing PyPI's build of torch."
    if (gpu := nvidia.physical_gpu()) is None:
        return "cpu", "No NVIDIA GPU found: installing the CPU build of torch."
    if gpu.driver_cuda is None:
        return "default", "nvidia-smi names no CUDA version: installing PyPI's torch, which needs driver 580 or later."
    driver = "The NVIDIA driver goes up to CUDA {}.{}".format(*gpu.driver_cuda)
    if gpu.driver_cuda < (12, 0):
        return "cpu", (
            f"{driver}, and torch needs 12 or later: installing its CPU build. To use the GPU, update the driver "
            "to 580 or later, delete the virtual environment and run this again."
        )
    capabilities = nvidia.compute_capabilities()
    if any(capability < _OLDEST_FOR_CUDA_13 for capability in capabilities):
        return "cu126", "CUDA 13 does not support GPUs before Turing: installing torch for CUDA 12.6."
    if gpu.driver_cuda >= (13, 0):
        return "default", f"{driver}: installing PyPI's torch, which is built for CUDA 13."
    if any(capability >= _BLACKWELL for capability in capabilities):  # the 12.6 build has no kernels for it
        return "cu129", f"{driver}: installing torch for CUDA 12.9."
    return "cu126", f"{driver}: installing torch for CUDA 12.6."


if __name__ == "__main__":
    build, reason = choose_build()
    print(reason, file=sys.stderr)
    print(build)
