PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL ?= $(BIN)/pip install
# One thread for each worker, or they fight over the cores.
THREADS := OMP_NUM_THREADS=1 POLARS_MAX_THREADS=1
# glibc then keeps freed arrays' pages, which it would otherwise fault in again for each new array.
MEMORY := MALLOC_TRIM_THRESHOLD_=268435456 MALLOC_MMAP_THRESHOLD_=33554432
PYTEST := $(THREADS) $(MEMORY) $(BIN)/pytest -q -n 2 --dist worksteal --durations=15

.PHONY: demo test quick calibrate lint docs pictures bench clean

demo: $(VENV)/installed
	$(BIN)/linbayes demo

test: $(VENV)/installed-test
	$(PYTEST)

quick: $(VENV)/installed-test
	$(PYTEST) -m "not slow and not calibration"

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
	$(INSTALL) -q -e .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/pip
	$(INSTALL) -q -e ".[$*]"
	touch $@ $(VENV)/installed
