# Each target sets up what it needs in .venv. For a GPU add GPU=auto, GPU=cuda12 or GPU=cuda13.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

# CUDA 12 needs driver 525. CUDA 13 needs 580 and, like cuDNN from 9.11, compute capability 7.5.
ifeq ($(GPU),auto)
FOUND := $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>&1 | awk -F, '\
	NR == 1 && $$1 + 0 >= 525 { print ($$2 + 0 < 7.5 ? "cuda12 old" : $$1 + 0 < 580 ? "cuda12" : "cuda13") }')
override GPU := $(firstword $(FOUND))
PINS := $(if $(filter old,$(FOUND)),"nvidia-cudnn-cu12<9.11")
$(info GPU=auto: $(or $(GPU),nvidia-smi shows no GPU with driver 525 or later so this uses the CPU))
else ifneq ($(filter-out cuda12 cuda13,$(GPU)),)
$(error GPU must be auto, cuda12 or cuda13, not $(GPU))
endif
WITH := $(if $(GPU),-$(GPU))
comma := ,

.PHONY: demo doctor test lint tutorials docs

demo: $(VENV)/with-demo$(WITH)
	$(BIN)/python -m renomlike.demo $(ARGS)

doctor: $(VENV)/with-demo$(WITH)
	$(BIN)/python -m renomlike.doctor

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
	$(BIN)/pip install -q -e ".[$(subst -,$(comma),$*)]" $(PINS)
	touch $@
