# make setup | demo [MODEL=...] | test | lint. Each does the set-up that it needs.
# make bench [ARGS=...] installs nothing, so that it also runs offline: without the set-up, it uses $(PYTHON).
PYTHON ?= python3
VENV ?= .venv

TORCH := torch==2.13.0
BIN := $(VENV)/bin
# Python compiles a module when it is first imported, and most of these never are.
INSTALL := $(BIN)/python -m pip install --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint bench

setup: $(VENV)/.installed

# PyPI's torch for Linux brings several GB of CUDA libraries, so a machine without an NVIDIA GPU takes
# the CPU build: from pip's configured sources if they hold it, else from PyTorch's index.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or later is needed: name one, as in `make setup PYTHON=python3.12`.")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@if [ "$$(uname)" != Linux ] || nvidia-smi -L >/dev/null 2>&1; then \
		$(INSTALL) --no-deps $(TORCH); \
	else \
		echo "No NVIDIA GPU found: installing the CPU build of torch."; \
		$(INSTALL) --no-deps $(TORCH)+cpu 2>/dev/null || \
		$(INSTALL) --no-deps $(TORCH)+cpu --index-url https://download.pytorch.org/whl/cpu; \
	fi
	$(INSTALL) --editable '.[dev]'
	@touch $@

demo: setup
	@$(BIN)/python examples/demo.py $${MODEL:+--model "$$MODEL"}

test: setup
	$(BIN)/pytest -n 3

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	$(BIN)/mypy hachimi_ray

bench:
	@$(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON)) -m benchmarks.bench $(ARGS)
