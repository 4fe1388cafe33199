PYTHON ?= python$(shell cat .python-version)
# ON, OFF, or AUTO: compile the CUDA kernels where nvcc is found.
CUDA ?= AUTO

BIN := .venv/bin
INSTALLED := .venv/.installed
SOURCES := pyproject.toml CMakeLists.txt $(wildcard $(addprefix cuda_ops/*/*.,cpp cu cuh h))
INSTALL = CUDA_OPS_CUDA=$(CUDA) $(BIN)/python -m pip install --editable '.[dev]' && touch $(INSTALLED)

.PHONY: setup demo test pytest lint

setup: | $(BIN)/python
	$(INSTALL)

demo: $(INSTALLED)
	$(BIN)/python src/train.py experiment=shapes_ptv3
	$(BIN)/python src/train.py experiment=demo_splat

test: lint pytest

pytest: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

$(INSTALLED): $(SOURCES) | $(BIN)/python
	$(INSTALL)

$(BIN)/python:
	$(PYTHON) -m venv .venv
