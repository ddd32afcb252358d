PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
BENCH := .venv-bench/bin
BENCH_READY := .venv-bench/.ready
OLDEST_TORCH := 2.11.0
NEWEST_TORCH := 2.16.0
# With a bundle, the GPU targets use it and the torch that $(PYTHON) has.
GPU := $(if $(wildcard gpu-bundle/wheels),.venv-gpu,.venv-cuda)

.PHONY: demo demo-chat test lint docs test-long gauntlet test-torch test-gpu gpu-bundle test-hosts test-install accuracy figures clean
.PHONY: bench bench-gpu bench-scale bench-memory bench-long-run

demo: $(READY)
	$(BIN)/samerun train classify
	@echo
	@echo "To use these commands, first run: . $(BIN)/activate"

demo-chat: $(READY)
	$(BIN)/samerun train dialogue
	$(BIN)/samerun chat runs/latest

test: $(READY)
	$(BIN)/pytest -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, in site/. A broken link fails it.
docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

# Some of these need Chromium and llama.cpp on the PATH, and skip without them.
test-long: $(READY)
	$(BIN)/pytest -n 2 -m long

gauntlet: $(READY)
	FULL_GAUNTLET=1 $(BIN)/pytest -n 2 -rP --show-capture=stdout tests/project/test_gauntlet.py tests/readers/test_any_input.py

test-torch: .venv-torch-$(OLDEST_TORCH)/.ready .venv-torch-$(NEWEST_TORCH)/.ready
	.venv-torch-$(OLDEST_TORCH)/bin/pytest -n 2
	.venv-torch-$(NEWEST_TORCH)/bin/pytest -n 2

test-gpu: $(GPU)/.ready
	TEST_ON_GPU=1 $(GPU)/bin/python -m pytest -n 8 -m gpu tests/gpu

# For a GPU machine with no network. BUNDLE takes the options in benchmarks/bundle.py.
gpu-bundle: $(READY)
	$(BIN)/python benchmarks/bundle.py pack $(BUNDLE)

# Two hosts made from network namespaces. It needs root and iproute2.
test-hosts: $(READY)
	$(BIN)/pytest -m hosts

# Builds a wheel, and installs it and the last commit in new environments.
test-install: $(READY)
	$(BIN)/pytest -m install

# The figures in docs/classify.md.
accuracy: $(READY)
	$(BIN)/python benchmarks/accuracy.py

# The figures in docs/speed.md. The last three read the real data sets.
bench: $(BENCH_READY)
	$(BENCH)/python benchmarks/updates.py
	$(BENCH)/python benchmarks/scale.py speed
	$(BENCH)/python benchmarks/bitwise.py
	$(BENCH)/python benchmarks/plumbing.py
	$(BENCH)/python benchmarks/batch_loss.py
	$(BENCH)/python benchmarks/waiting.py
	$(BENCH)/python benchmarks/growth.py
	$(BENCH)/python benchmarks/tables.py
	CUDA_VISIBLE_DEVICES= $(BENCH)/python benchmarks/dialogue.py
	CUDA_VISIBLE_DEVICES= $(BENCH)/python benchmarks/fine_tuning.py
	CUDA_VISIBLE_DEVICES= $(BENCH)/python benchmarks/post_training.py

bench-gpu: $(GPU)/.ready
	$(GPU)/bin/python benchmarks/gpu.py

# The memory in docs/scale.md.
bench-scale: $(READY)
	$(BIN)/python benchmarks/scale.py memory

# The memory in docs/dialogue.md.
bench-memory: $(READY)
	$(BIN)/python benchmarks/memory.py

# The long run in docs/guarantees.md.
bench-long-run: $(READY)
	$(BIN)/python benchmarks/long_run.py

# The pictures in docs/, and the figures beside them.
figures: $(READY)
	OMP_NUM_THREADS=1 $(BIN)/python benchmarks/figures.py

clean:
	rm -rf .venv .venv-* dist gpu-bundle site

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

$(BENCH_READY): pyproject.toml constraints.txt benchmarks/peers.txt
	$(PYTHON) -m venv .venv-bench
	$(BENCH)/pip install --quiet --constraint constraints.txt --editable ".[text]" --requirement benchmarks/peers.txt
	touch $@

# These are CUDA builds of several gigabytes, which uv installs far sooner than pip.
.venv-torch-%/.ready: pyproject.toml constraints.txt | $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	grep -v '^torch==' constraints.txt > $(@D)/constraints.txt
	$(BIN)/uv pip install --quiet --python $(@D) --constraint $(@D)/constraints.txt --editable ".[dev]" torch==$*
	touch $@

.venv-cuda/.ready: pyproject.toml constraints.txt | $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --constraint constraints.txt --editable ".[dev]" liger-kernel
	touch $@

.venv-gpu/.ready: $(wildcard gpu-bundle/wheels/*)
	$(PYTHON) benchmarks/bundle.py install
	touch $@
