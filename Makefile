# Each target makes .venv and installs what it lacks.
PYTHON ?= python3 python3.13 python3.12 python3.11 python
# Debian's Python lacks ensurepip until python3-venv is installed, and would leave half a .venv.
USABLE := import ensurepip, sys; sys.exit(not (3, 11) <= sys.version_info[:2] <= (3, 13))
BIN := .venv/bin
# A laptop may have no compiler, so an older wheel is better than a newer version that must be built.
INSTALL := $(BIN)/python -m pip install --quiet --prefer-binary --constraint constraints.txt --editable
# With two workers, BLAS threads would only spin.
PYTEST := OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

.PHONY: demo test quick lint notebooks bench gpu

demo: .venv/.has-core
	@$(BIN)/us130 compare --out runs/demo $(ARGS)

test: .venv/.has-dev
	$(PYTEST) $(ARGS)

# The mathematics, bad payloads, privacy, and what the releases promised, without the slowest tests of those.
# Windows has no make, so the list is in a file that pytest reads by itself, one argument a line.
quick: .venv/.has-dev
	$(PYTEST) @tests/quick.txt $(ARGS)

lint: .venv/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

notebooks: .venv/.has-notebooks
	$(BIN)/jupyter lab notebooks $(ARGS)

# All three run even if one misses a floor. With ARGS, only those parts of the first run.
bench: .venv/.has-fast
	missed=0; for benchmark in speed $(if $(ARGS),,against_release rounds); do \
	  $(BIN)/python benchmarks/$$benchmark.py $(ARGS) || missed=1; \
	done; exit $$missed

gpu: .venv/.has-dev
	$(BIN)/python benchmarks/gpu.py $(ARGS)

$(BIN)/python:
	@for python in $(PYTHON); do \
	  if $$python -c '$(USABLE)' 2>/dev/null; then exec $$python -m venv .venv; fi; \
	done; \
	echo "No usable Python among: $(PYTHON). Install Python 3.11, 3.12 or 3.13 (on Debian or Ubuntu, with its" \
	  "venv package), or name yours: make PYTHON=/path/to/python3.12" >&2; \
	exit 1

.venv/.has-core: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	@touch $@

.venv/.has-%: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) '.[$*]'
	@touch $@ .venv/.has-core
