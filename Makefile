# Each target makes the environment that it needs. By default that is $(VENV), which imports the
# checkout. With JAX=0.11.2, or JAX=newest, it is one beside it, with that release and the wheel.
PYTHON ?= python3
VENV ?= .venv
PYTEST := -m pytest --numprocesses=auto --maxprocesses=4 $(if $(OPTIMIZED),,--quick-xla)
NOTEBOOKS ?= $(wildcard notebooks/*.ipynb)
ENVIRONMENT := $(VENV)$(addprefix -jax-,$(JAX))
BIN := $(ENVIRONMENT)/bin
TOOLS := test,lint
SANITIZED := build/sanitized
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED_TESTS ?= tests/executor tests/faults tests/isa tests/kernel
NATIVE := $(shell find csrc -type f)
PACKAGED := pyproject.toml setup.py MANIFEST.in README.md $(NATIVE) $(shell find jax_nki -name '*.py')
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# The tests start many interpreters, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# Compiling every module of every package takes longer than compiling those that get imported.
INSTALL := $(BIN)/python -m pip install --quiet --no-compile

.PHONY: demo test test-install notebooks dist sanitize lint format benchmark clean

ifndef JAX
package = --editable ".[$(1)]"

$(ENVIRONMENT)/installed: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(ENVIRONMENT)
	JAX_NKI_WERROR=$(CI) $(INSTALL) $(call package,$(TOOLS))
	touch $@
else
# One wheel serves every JAX and Python. PYTHONSAFEPATH keeps the checkout off the path.
export PYTHONSAFEPATH := 1
package = "$$(echo dist/*.whl)[$(1)]"
JAX_PYTHON = $(if $(filter 0.10.%,$(JAX)),$(PYTHON),$$(PYTHON=$(PYTHON) .ci/find-python.sh))
JAX_RELEASE := $(addprefix ==,$(filter-out newest,$(JAX)))

$(ENVIRONMENT)/installed: dist/.built
	python=$(JAX_PYTHON) && "$$python" -m venv $(ENVIRONMENT)
	$(BIN)/python -m pip uninstall --quiet --quiet --yes jax_nki  # pip would keep an older build.
	$(INSTALL) --upgrade $(call package,$(TOOLS)) jax$(JAX_RELEASE) jaxlib$(JAX_RELEASE)
	touch $@
endif

demo: $(ENVIRONMENT)/installed
	$(BIN)/python -m jax_nki demo

test: $(ENVIRONMENT)/installed
	$(BIN)/python $(PYTEST) $(PYTEST_ARGS)

# The sdist, and the wheel built from it.
dist: dist/.built
dist/.built: $(PACKAGED)
	$(PYTHON) -m venv $(VENV)-dist
	$(VENV)-dist/bin/python -m pip install --quiet 'build>=1.4'
	rm -rf dist
	JAX_NKI_WERROR=$(CI) $(VENV)-dist/bin/python -m build --quiet
	touch $@

test-install: dist
	PYTHON=$(PYTHON) .ci/install.sh

notebooks: $(ENVIRONMENT)/installed
	$(INSTALL) $(call package,notebooks)
	.ci/notebooks.sh $(ENVIRONMENT) $(NOTEBOOKS)

# Builds a second executor, with g++, and leaves the one in place alone. Python is not built with
# the sanitizers, so their run-time is preloaded, and C++'s with it for the sake of exceptions.
sanitize: $(ENVIRONMENT)/installed
	$(BIN)/python -c 'import setuptools.command.bdist_wheel' 2>/dev/null || \
	  $(BIN)/python -m pip install --quiet --upgrade setuptools
	CXX=g++ CXXFLAGS="-O1 -g1 $(SANITIZERS)" \
	  $(BIN)/python setup.py --quiet build_ext --build-lib $(SANITIZED)
	JAX_NKI_EXECUTOR=$(abspath $(SANITIZED))/jax_nki/backends/cpu/libexecutor.so \
	  LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 $(BIN)/python $(PYTEST) --capture=sys $(SANITIZED_TESTS)

lint: $(ENVIRONMENT)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(ENVIRONMENT)/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

benchmark: $(ENVIRONMENT)/installed
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) $(VENV)-* build dist *.egg-info
	find jax_nki -name '*.so' -delete
