PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Installed first and alone, so that no other package picks the version.
TORCH := torch==2.13.0

.PHONY: demo test lint docs gpu-check

demo: $(VENV)/demo.stamp
	$(BIN)/gradhealth demo

# Many tests start a process, and each would compile the package again.
test: $(VENV)/dev.stamp
	PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest -n 2 --dist loadfile -rsfE $(ARGS)

lint: $(VENV)/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/dev.stamp
	$(BIN)/python -m tests.project.generated
	$(BIN)/python -m tests.store.reference

gpu-check: $(VENV)/gpu-check.stamp
	$(BIN)/python -m benchmarks.accelerator $(ARGS)
	$(BIN)/python -m pytest -n 4 tests/pytorch/test_kernels.py tests/pytorch/test_devices.py -k cuda

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/%.stamp: pyproject.toml | $(BIN)/python
	@echo "Installing into $(VENV). The first time, this takes a few minutes."
	$(PIP) $(TORCH)
	$(PIP) --editable '.[$*]'
	touch $@
