PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: demo test lint test-gpu test-install accuracy clean

demo: $(READY)
	$(BIN)/samerun train classify
	@echo
	@echo "To use these commands, first run: . $(BIN)/activate"

test: $(READY)
	$(BIN)/pytest -n 2

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-gpu: $(READY)
	TEST_ON_GPU=1 $(BIN)/pytest -m gpu

# Builds a wheel, and installs it and the last commit in new environments.
test-install: $(READY)
	$(BIN)/pytest -m install

# The figures in docs/classify.md.
accuracy: $(READY)
	$(BIN)/python benchmarks/accuracy.py

clean:
	rm -rf .venv dist

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
