PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# One BLAS thread for each worker, or they fight over the cores.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist worksteal --durations=15

.PHONY: demo test calibrate lint docs pictures bench clean

demo: $(VENV)/installed
	$(BIN)/linbayes demo

test: $(VENV)/installed-test
	$(PYTEST)

calibrate: $(VENV)/installed-test
	$(PYTEST) -m calibration

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/installed-docs
	$(BIN)/sphinx-build -q -E -W --keep-going docs build/site

pictures: $(VENV)/installed
	$(BIN)/python docs/pictures.py

bench: $(VENV)/installed-bench
	$(BIN)/python -m benchmarks $(GROUPS)

clean:
	rm -rf $(VENV) build dist

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$*]"
	touch $@ $(VENV)/installed
