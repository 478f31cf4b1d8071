PYTHON ?= python3
# Another supported version gets an environment of its own: make test TORCH=2.14.1
TORCH ?= 2.13.0
VENV ?= .venv$(addprefix -,$(filter-out 2.13.0,$(TORCH)))
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet torch==$(TORCH) --editable

.PHONY: demo test exhaustive lint benchmark gpu clean

demo: $(VENV)/installed
	$(BIN)/python examples/kinetic_energy.py

# One thread for each worker, or they would fight over the cores.
test: $(VENV)/tools
	PATH="$(abspath $(BIN)):$$PATH" OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 --dist loadfile -q

# `make test` runs a seeded third of the cases of each test that is marked as a sweep.
exhaustive: $(VENV)/tools
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 8 -q -m sweep --exhaustive

lint: $(VENV)/tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/installed
	$(INSTALL) ".[benchmarks]"
	$(BIN)/python benchmarks/compare.py --save
	$(BIN)/python benchmarks/training.py

# This installs nothing: it uses the environment of $(PYTHON), which has the machine's own PyTorch.
gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("make gpu: PyTorch finds no GPU")'
	PYTHONPATH="src:$$PYTHONPATH" OMP_NUM_THREADS=1 $(PYTHON) -m pytest -n auto --maxprocesses 8 -q tests/cuda; \
	tests=$$?; PYTHONPATH="src:$$PYTHONPATH" $(PYTHON) benchmarks/gpu.py --save && exit $$tests

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	touch $@

$(VENV)/tools: $(VENV)/installed
	$(INSTALL) ".[dev,examples]"
	touch $@

clean:
	rm -rf $(VENV) build src/*.egg-info
