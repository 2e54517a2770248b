PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: demo test lint lab docs bench

demo: $(INSTALLED)
	$(BIN)/python scripts/run_notebook.py demo_notebooks/quickstart.ipynb

# The tests' models are too small to gain from threads, so the cores take tests side by side.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

lab: $(INSTALLED)
	$(BIN)/jupyter lab demo_notebooks

docs: $(INSTALLED)
	$(BIN)/python scripts/write_flags.py

# make bench DATA=folder runs every benchmark; make bench-finetune runs one file's.
bench: $(patsubst benchmarks/%.py,bench-%,$(filter-out benchmarks/common.py,$(wildcard benchmarks/*.py)))

bench-%: $(INSTALLED)
	$(if $(DATA),NBTRAIN_TEST_DATA=$(DATA)) $(BIN)/python benchmarks/$*.py $(ARGS)

$(INSTALLED): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
