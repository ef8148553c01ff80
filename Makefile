# make setup | demo [MODEL=...] | test | test-fast | lint. Each does the set-up that it needs.
# make bench [ARGS=...] installs nothing, so that it also runs offline: without the set-up, it uses $(PYTHON).
PYTHON ?= python3
VENV ?= .venv

TORCH := torch==2.13.0
BIN := $(VENV)/bin
# Python compiles a module when it is first imported, and most of these never are.
INSTALL := $(BIN)/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test test-fast lint bench

setup: $(VENV)/.installed

# PyPI's torch for Linux brings several GB of libraries for CUDA 13, and needs NVIDIA driver 580 or later. Other
# machines take another build: from pip's configured sources if they hold it, else from PyTorch's index.
TORCH_BUILD ?= $(shell $(PYTHON) -m hachimi_ray.hardware.torch_build)
install_torch = $(INSTALL) --no-deps $(TORCH)$(if $(filter-out default,$1),+$1 2>/dev/null || \
	$(INSTALL) --no-deps $(TORCH)+$1 --index-url https://download.pytorch.org/whl/$1)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: name one, as in `make setup PYTHON=python3.12`.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/pip
	@$(call install_torch,$(TORCH_BUILD))
	$(INSTALL) --editable '.[dev]'
	@touch $@

demo: setup
	@$(BIN)/python examples/demo.py $${MODEL:+--model "$$MODEL"}

test: setup
	$(BIN)/pytest -n 3

# Leaves out the tests that start Ray, download a model or are slow (see tests/fast/plugin.py).
test-fast: setup
	$(BIN)/pytest -n 2 --fast

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy hachimi_ray

bench:
	@$(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON)) -m benchmarks machine $(ARGS)
