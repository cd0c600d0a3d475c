# Every target but gpu sets up what it needs in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test integrations pictures docs gpu

demo: .venv/ready
	$(BIN)/python examples/digits.py

test: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal --part quick

integrations: .venv/extras
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal --part rest
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile tests/integrations/test_*.py

pictures: .venv/extras
	$(BIN)/python docs/pictures/draw.py

# It runs every tutorial and gallery script, and so checks what they assert.
docs: .venv/extras
	OMP_NUM_THREADS=1 PATH="$(abspath $(BIN)):$$PATH" $(BIN)/sphinx-build -q -W --keep-going -j 2 -c docs . build/site

# It installs nothing, and so runs on a machine with no network. DEVICE=cpu rehearses it, small.
DEVICE ?= cuda
GPU_PYTHON ?= $(firstword $(wildcard $(BIN)/python) $(PYTHON))
GPU_OPTIONS := --device $(DEVICE) $(if $(filter cpu,$(DEVICE)),--shrink 32)
gpu:
	$(GPU_PYTHON) -m benchmarks.devices $(GPU_OPTIONS); compared=$$?; \
	$(GPU_PYTHON) -m benchmarks.steps $(GPU_OPTIONS) && exit $$compared

# The tests use timm's optimizer modules alone, which need none of its dependencies.
.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable ".[dev]"
	$(BIN)/pip install --quiet --no-deps timm==1.0.32
	touch $@

.venv/extras: .venv/ready
	$(BIN)/pip install --quiet --editable ".[dev,integrations,docs]"
	touch $@
