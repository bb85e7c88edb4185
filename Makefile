PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow lint test-engines bench

demo: .venv/installed  ## the demo study, into out/demo
	$(BIN)/caft study demo

test: lint  ## lint, types and tests; downloads no model
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: .venv/installed  ## whole studies, TRL, sae-lens, bitsandbytes, the notebook and Chromium; downloads no model
	$(INSTALL) --editable '.[dev-slow]'
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m slow

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test-engines:  ## vLLM and verl on a CPU, in an environment of their own
	bash tests/engines/run.sh

bench: .venv/installed  ## against TRL, into bench.json
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python experiments/bench.py $(BENCH)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@
