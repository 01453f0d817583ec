PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
FUZZ_SCALE ?= 20
BIN := .venv/bin

MAKEFLAGS += --jobs=2
# The tests import a small part of what they install, so that is compiled as it is imported, and kept.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test lint pytest fuzz lock

serve: .venv/.serve
	$(BIN)/forerun serve --model-path $(MODEL) $(ARGS)

test: lint pytest

lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

pytest: .venv/.test
	$(BIN)/pytest -q -n 2 --dist worksteal

# The fuzzers of `make test` at a larger scale, with 8 GiB of address space. FUZZ_SEED selects other cases.
fuzz: .venv/.test
	ulimit -v 8388608 && FUZZ_SCALE=$(FUZZ_SCALE) $(BIN)/pytest -q tests/fuzz

# Pins every package, for all platforms, and keeps the present pins. `make lock ARGS=--upgrade` moves them.
lock: | $(BIN)/pip
	$(BIN)/pip install -q uv
	$(BIN)/uv pip compile -q pyproject.toml --extra dev --extra router --extra chart --universal --python-version 3.11 \
		--no-annotate --custom-compile-command "make lock" --output-file constraints.txt $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.serve: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.test: pyproject.toml constraints.txt tests/drafters/oracles.txt | $(BIN)/pip
	$(BIN)/pip install --no-compile -c constraints.txt -e '.[dev]'
	$(BIN)/pip install --no-compile --no-deps -r tests/drafters/oracles.txt
	touch $@ .venv/.serve
