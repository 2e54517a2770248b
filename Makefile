PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
BUNDLES := labextension/bundle nbtrain/widgets/static

.PHONY: demo test test-wide test-quick test-gpu lint lab docs bench runtimes extension check-extension

demo: $(INSTALLED)
	$(BIN)/python scripts/run_notebook.py demo_notebooks/quickstart.ipynb

# The tests' models are too small to gain from threads, so the cores take tests side by side.
test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-wide:
	$(MAKE) test ARGS="-m wide $(ARGS)"

test-quick:
	$(MAKE) test ARGS="--ignore tests/e2e $(ARGS)"

# The CUDA path: on this machine's GPU, or else on a pretend one, as a T4 (fp16) and as a card with bf16.
GPU_TESTS = $(BIN)/pytest -m gpu tests/gpu
CARDS ?= T4 RTX4090
test-gpu: $(INSTALLED)
	if nvidia-smi >/dev/null 2>&1; then $(GPU_TESTS) $(ARGS); else for card in $(CARDS); do \
		PATH="$(CURDIR)/$(BIN):$$PATH" OMP_NUM_THREADS=1 tests/support/pretend_gpu/run $$card \
		$(GPU_TESTS) --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS) || exit; done; fi

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# What exports are tested in. Without these, those tests skip.
runtimes: .venv/runtimes/llama.cpp/bin .venv/runtimes/ollama/bin .venv/transformers-4/transformers

# Apart, since each has a ggml of its own and Ollama crashes on llama.cpp's.
.venv/runtimes/%/bin: | $(INSTALLED)
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --override-channels --channel conda-forge "$*=*=cpu*"

.venv/transformers-4/transformers: | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --target .venv/transformers-4 \
		"transformers==4.57.*" "tokenizers==0.22.*" "huggingface_hub==0.36.*"

lab: $(INSTALLED)
	$(BIN)/jupyter lab demo_notebooks

# These two need Node. The bundles that they build are committed, so that installing does not.
extension: $(INSTALLED) labextension/node_modules
	cd labextension && rm -rf lib && PATH="$(CURDIR)/$(BIN):$$PATH" npm run --silent build

check-extension: extension
	cd labextension && npm run --silent lint && npm run --silent test
	@test -z "$$(git status --porcelain $(BUNDLES))" || { echo "The bundles were stale. Commit $(BUNDLES)."; exit 1; }

labextension/node_modules: labextension/package-lock.json
	cd labextension && npm ci --no-audit --no-fund --ignore-scripts
	touch $@

docs: $(INSTALLED)
	$(BIN)/python scripts/write_flags.py

# make bench DATA=folder runs every benchmark; make bench-finetune runs one file's.
bench: $(patsubst benchmarks/%.py,bench-%,$(filter-out %/common.py %/random_models.py %/side_by_side.py,$(wildcard benchmarks/*.py)))

bench-%: $(INSTALLED)
	$(if $(DATA),NBTRAIN_TEST_DATA=$(DATA)) $(BIN)/python benchmarks/$*.py $(ARGS)

$(INSTALLED): pyproject.toml $(wildcard labextension/bundle/package.json)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
