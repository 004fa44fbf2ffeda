# Each target sets up what it needs in .venv. For a GPU add GPU=cuda12 or GPU=cuda13.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
WITH := $(if $(GPU),-$(GPU))
comma := ,

.PHONY: demo test lint tutorials docs

demo: $(VENV)/with-demo$(WITH)
	$(BIN)/python -m renomlike.demo $(ARGS)

test: $(VENV)/with-dev$(WITH)
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 8 --dist worksteal $(ARGS)

lint: $(VENV)/with-dev$(WITH)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

tutorials: $(VENV)/with-tutorials$(WITH)
	$(BIN)/jupyter lab tutorials $(ARGS)

docs: $(VENV)/with-docs$(WITH)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml setup.py | $(BIN)/pip
	$(BIN)/pip install -q -e ".[$(subst -,$(comma),$*)]"
	touch $@
