# Each target installs what it needs into .venv.
PYTHON_VERSION := $(shell cat .python-version)
DATA ?= sum-of-squares
BENCH_DATA ?= ../shared/data
RUN ?= $(shell ls -dt results/runs/*/checkpoint 2>/dev/null | head -n 1 | xargs dirname 2>/dev/null)
BIN := .venv/bin
VENV_STAMP := .venv/.python-$(PYTHON_VERSION)
PIP_OPTIONS := --quiet --disable-pip-version-check --constraint constraints.txt
PIP_INSTALL := PIP_BUILD_CONSTRAINT=constraints.txt $(BIN)/python -m pip install $(PIP_OPTIONS)

# Given to the shell as one word, whatever it holds.
quoted = '$(subst ','\'',$(1))'
option = $(if $(value $(2)),--$(1) $(call quoted,$(value $(2))))
latest = $(call quoted,$(or $(RUN),$(error There is no run yet. Start one with: make evolve)))
unexport DATA TARGET

.PHONY: evolve resume plot report test test-quick bench bench-quick families experiments stress

evolve: .venv/.base
	@$(BIN)/evowire run $(call quoted,$(value DATA)) $(call option,target,TARGET) \
		$(call option,genome,GENOME) $(call option,engine,ENGINE) $(ARGS)

resume plot report: .venv/.base
	@$(BIN)/evowire $@ $(latest) $(ARGS)

test: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/python -c 'from evowire.training.compiled import engine; engine.load_kernels()' & \
		$(BIN)/mypy && wait $$!
	$(BIN)/pytest -q -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

test-quick: .venv/.test
	$(BIN)/python -c 'from evowire.training.compiled import engine; engine.load_kernels()'
	$(BIN)/pytest -q -n 2 --dist loadfile -m 'not (keras or browser or toolchain or slow)' $(ARGS)

bench: .venv/.bench
	$(BIN)/python -m experiments.bench --data $(BENCH_DATA) $(ARGS)

bench-quick: .venv/.bench
	$(BIN)/python -m experiments.bench --data $(BENCH_DATA) --quick $(ARGS)

families: .venv/.bench
	$(BIN)/python -m experiments.families --data $(BENCH_DATA) $(ARGS)

experiments: .venv/.base
	$(BIN)/python -m experiments.studies $(ARGS)

stress: .venv/.base
	$(BIN)/python -m experiments.stress $(ARGS)

# The first interpreter of that version, if one is installed. A pyenv shim may run another version.
find_python = for name in $(PYTHON) python$(PYTHON_VERSION) python3; do \
	$$name -V 2>/dev/null | grep -qF 'Python $(PYTHON_VERSION).' && echo $$name && break; done

# Replaces a .venv of another version. Without an interpreter, uv downloads one.
$(VENV_STAMP):
	@set -e; python=$$($(find_python); true); \
	if [ -n "$$python" ]; then \
		$$python -m venv --clear .venv; \
	else \
		echo "Python $(PYTHON_VERSION) is not installed. Obtaining it through uv." >&2; \
		uv=$$(command -v uv || true); \
		if [ -z "$$uv" ]; then \
			python3 -m venv --clear .uv; \
			.uv/bin/python -m pip install $(PIP_OPTIONS) uv; \
			uv=.uv/bin/uv; \
		fi; \
		"$$uv" venv --quiet --clear --seed --no-project --python $(PYTHON_VERSION) .venv; \
	fi
	@touch $@

.venv/.base: pyproject.toml constraints.txt $(VENV_STAMP)
	@echo "Installing evowire into .venv. The first time takes a few minutes." >&2
	@$(PIP_INSTALL) --editable .
	@touch $@

.venv/.test: pyproject.toml constraints.txt $(VENV_STAMP)
	$(PIP_INSTALL) --editable '.[test]'
	@touch $@ .venv/.base

# aeon's metadata excludes the current scikit-learn, with which its MiniRocket works.
.venv/.bench: pyproject.toml constraints.txt $(VENV_STAMP)
	$(PIP_INSTALL) --editable '.[bench]'
	$(PIP_INSTALL) --no-deps aeon
	@touch $@ .venv/.base
