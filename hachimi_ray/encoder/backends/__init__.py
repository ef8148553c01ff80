"""The back ends that run a model: torch on a CPU, fused kernels on a GPU, fp8 and CTranslate2."""
