PYTHON ?= python3
BIN := .venv/bin
LIBRARY_ROOTS := common featurestore model service trainer
PYTHON_VERSION_ERROR := Python 3.15 or later is required. Select it with make PYTHON=python3.15.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --constraints constraints.txt
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo lint test test-unit soak bench fuzz install pin

demo: install
	$(BIN)/bayesctr demo $(ARGS)

lint: install .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/python -m tests.support.kernel_warmup
	$(PYTEST) $(ARGS)

# The source directories contribute their doctests.
test-unit: install .venv/.test
	$(PYTEST) tests/unit bayesctr $(LIBRARY_ROOTS) $(ARGS)

soak: install
	$(BIN)/python -m tests.soak $(ARGS)

bench: install .venv/.test .venv-baselines/.installed
	$(BIN)/python -m benchmarks $(ARGS)

fuzz: install .venv/.test .venv/checked-kernels
	NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=.venv/checked-kernels $(BIN)/python -m tests.fuzz $(ARGS)

install: .venv/.installed .venv/.kernels

# Upgrade constraints.txt. It also covers the baselines, which run on Python 3.14.
pin: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.14 --no-header \
		--no-annotate --all-extras --group test --group baselines pyproject.toml --output-file constraints.txt

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 15) and "$(PYTHON_VERSION_ERROR)")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --python .venv --editable .
	touch $@

.venv/.test: .venv/.installed
	$(INSTALL) --python .venv --editable '.[spark]' --group test
	touch $@

# CatBoost and Vowpal Wabbit have no builds for Python 3.15, so the baselines run in a Python 3.14
# environment without bayesctr. xLearn builds from source, with the CMake of the baselines group.
.venv-baselines/.installed: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --no-project --python 3.14 .venv-baselines
	$(INSTALL) --python .venv-baselines --group baselines
	PATH="$(CURDIR)/.venv-baselines/bin:$$PATH" $(INSTALL) --python .venv-baselines xlearn==0.40a1
	touch $@

# Numba's cache does not detect an edit to a function that a kernel in another file calls, so any
# edit clears the cache.
.venv/.kernels: $(shell find $(LIBRARY_ROOTS) -name '*.py') | $(BIN)/uv
	@find $(LIBRARY_ROOTS) -name '*.nb[ic]' -delete
	@touch $@

# Numba's cache does not distinguish kernels with bounds checks, so the fuzzer has a separate one.
.venv/checked-kernels: .venv/.kernels
	rm -rf $@ && mkdir $@
