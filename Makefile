PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt

# The tests start many processes, and each would compile caft anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-slow test-real lint test-engines test-gpu bench

demo: .venv/installed  ## the demo study, into out/demo
	$(BIN)/caft study demo

test: lint  ## lint, types and tests; downloads no model
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m 'not slow'

test-slow: .venv/installed  ## whole studies, TRL, sae-lens, bitsandbytes, lm-eval, the notebook and Chromium; downloads no model
	$(INSTALL) --editable '.[dev-slow]'
	$(BIN)/pytest --quiet --numprocesses 2 --dist loadfile -m slow

test-real: .venv/installed  ## steering on SmolLM2-135M-Instruct, which it downloads
	$(BIN)/python -c "import caft; caft.load_model('HuggingFaceTB/SmolLM2-135M-Instruct')"
	$(BIN)/pytest --quiet tests/real

lint: .venv/installed
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test-engines:  ## vLLM and verl on a CPU, in an environment of their own
	bash tests/engines/run.sh

# A machine with a GPU may have no network, so this installs nothing, and transformers fetches no kernels.
# It takes .venv if there is one.
test-gpu: RUN := PYTHONPATH=.:probes:experiments HF_HUB_OFFLINE=1 USE_HUB_KERNELS=NO $(or $(wildcard $(BIN)/python),$(PYTHON))
test-gpu:  ## bfloat16 on a GPU, or at a tiny size on a CPU; against TRL, if that is installed
	$(RUN) -m pytest --quiet tests/gpu
	$(RUN) -m pytest --quiet -m gpu tests/core/test_hook.py tests/core/test_grpo.py
	$(RUN) experiments/bench.py --parts full-size short precision --model random --device auto --dtypes bfloat16 --out $${OUT:-.}/bench.json

bench: .venv/installed  ## against TRL, into bench.json
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python experiments/bench.py $(BENCH)

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@
