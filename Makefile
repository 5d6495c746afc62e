# `make help` lists the targets. Each area adds its own in ci/*.mk.
VENV ?= .venv
BIN := $(VENV)/bin
PYTHON := $(BIN)/python
INSTALLED := $(VENV)/.installed
export QRUNTIME_REQUIRE_NATIVE := 1
# Runs two lists of targets at once. The second takes only the processor time that the first leaves.
side_by_side = $(MAKE) $(1) & first=$$!; nice -n 19 $(MAKE) $(2); second=$$?; wait $$first && exit $$second

.DEFAULT_GOAL := help
.NOTPARALLEL:
.PHONY: help setup demo test lint format ci check-all

help:
	@grep -hE '^[a-z0-9-]+:.*## ' $(MAKEFILE_LIST) | sed -E 's/:.*## /\t/' | expand -t 20

setup: $(INSTALLED) ## Create .venv, and build the native kernels into it

$(INSTALLED): pyproject.toml constraints.txt CMakeLists.txt $(shell find backends -name '*.cpp' -o -name '*.h')
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet -c constraints.txt scikit-build-core
	$(PYTHON) -m pip install --quiet -c constraints.txt --no-build-isolation --editable '.[dev]'
	touch $@

demo: setup ## Quantize a small language model and ask it a question
	$(BIN)/qruntime generate HuggingFaceTB/SmolLM2-135M-Instruct --prompt "What is the capital of France?"

test: setup ## Run the tests, a sample of each area
	$(PYTHON) -m pytest -q

lint: setup ## Run ruff, mypy, clang-format and import-linter
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	git ls-files -z '*.cpp' '*.h' | xargs -0 $(BIN)/clang-format --dry-run --Werror
	PYTHONPATH=backends $(BIN)/lint-imports
	$(BIN)/mypy

format: setup ## Format the Python and the C++
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	git ls-files -z '*.cpp' '*.h' | xargs -0 $(BIN)/clang-format -i

# Most checks keep only one core busy, so they run in pairs. Triton is installed while nothing else uses .venv.
ci: lint check-pins ## Everything that CI runs
	$(call side_by_side,test,check-cpu-kernels)
	$(MAKE) triton
	$(call side_by_side,check-cuda,check-ascend)

check-all: lint ## The whole matrix of every area
	$(PYTHON) -m pytest -q --full

include $(wildcard ci/*.mk)
