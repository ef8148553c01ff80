"""The ways of running a model: on a CPU, on a GPU, in fp8 and on CTranslate2."""
