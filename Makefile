PYTHON ?= python3
BIN := .venv/bin
DEMO := runs/demo
SOURCES := pyproject.toml setup.py $(wildcard csrc/*.* csrc/*/*.* csrc/*/*/*.*)
# Triton is made for Linux only.
OLDEST_TRITON := $(if $(filter Linux,$(shell uname)),.venv/oldest-triton)
# A single-threaded worker for each core, up to four. Tests of threads set their own count.
# They keep the bytecode of what they import, which is far less than pip would compile.
PYTEST := OMP_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= $(BIN)/python -m pytest --numprocesses logical \
    --maxprocesses 4 --dist loadfile -p no:benchmark

.PHONY: demo test lint pytest test-wide bench gpu-check gpu-kit

# A second time, this finds the run finished and only answers.
demo: .venv/installed
	$(BIN)/aelfast train gan-ael demo --out $(DEMO) $(ARGS)
	@printf '%s\n' 'Hello' 'How are you?' 'Are you a robot?' 'What is AI?' 'What is a computer?' > $(DEMO).queries
	@$(BIN)/aelfast generate $(DEMO) $(DEMO).queries > $(DEMO).replies
	@echo; sed 's/^/> /' $(DEMO).queries | paste -d '\n' - $(DEMO).replies; echo
	@rm $(DEMO).queries $(DEMO).replies
	$(BIN)/aelfast evaluate $(DEMO) demo

test: lint pytest

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

pytest: .venv/installed-dev $(OLDEST_TRITON)
	$(PYTEST) $(ARGS)

test-wide: .venv/installed-dev $(OLDEST_TRITON)
	$(PYTEST) -m wide $(ARGS)

# With CORPORA, which are options of benchmarks.training, it also times whole trainings.
bench: .venv/installed-dev
	$(BIN)/python -m pytest benchmarks $(ARGS)
	$(if $(CORPORA),$(BIN)/python -m benchmarks.training build/training.json $(CORPORA))

# This one is for a machine with no network, so it uses the packages that are there.
gpu-check:
	$(PYTHON) -m tools.gpu_check $(PARTS) $(ARGS)

gpu-kit: $(BIN)/pip
	$(BIN)/python tools/gpu_kit.py $(CORPUS)

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "aelfast needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

.venv/installed: $(SOURCES) | $(BIN)/pip
	$(BIN)/python -m pip install --editable .
	@touch $@

.venv/installed-dev: $(SOURCES) | $(BIN)/pip
	AELFAST_STRICT_BUILD=1 $(BIN)/python -m pip install --no-compile --editable '.[dev]'
	@touch $@ .venv/installed

# The kernels are also compiled under the oldest Triton that pyproject.toml allows.
.venv/oldest-triton: | $(BIN)/pip
	$(BIN)/python -m pip install --no-deps --target $@ 'triton==3.6.*'
