# `make train ARGS="data=cifar10"` passes overrides on. PYTHON chooses the interpreter of a new environment.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: train test lint docs check-cuda

train: .venv/.installed
	$(BIN)/python scripts/train.py $(ARGS)

# Most of the time goes to compiling, on one thread. Each worker repeats some of it, so there is at most one for a core.
# The tests of parallel kernels set their own thread counts. Their threads would spin while they wait for a core.
# Without bytecode, each process would compile snn again.
test: .venv/.installed-dev
	OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive PYTHONDONTWRITEBYTECODE= \
		$(BIN)/python -m pytest -n logical --maxprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.installed-dev
	$(BIN)/zensical build --clean --strict

check-cuda: .venv/.installed-dev
	$(BIN)/python scripts/check_cuda.py $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# An environment that was set up by hand needs no pip, and so no network.
.venv/.installed: pyproject.toml | $(BIN)/pip
	@if [ -e $@ ] || [ ! -x $(BIN)/snn ]; then $(BIN)/pip install -e .; fi
	@touch $@

# Few of the tools' modules are ever imported, so each is compiled at its first import.
.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet "pip>=25.1"
	$(BIN)/pip install --no-compile -e ".[dev]" --group peers --group docs
	@touch $@ .venv/.installed
