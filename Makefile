# Each target makes the environment that it needs: $(VENV), or one beside it for the wheel.
PYTHON ?= python3
VENV ?= .venv
JAX ?= newest
PYTEST_ARGS ?= --numprocesses=auto --maxprocesses=4
NOTEBOOKS ?= $(wildcard notebooks/*.ipynb)
BIN := $(VENV)/bin
SANITIZED := build/sanitized
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED_TESTS ?= tests/executor tests/faults tests/isa tests/kernel
NATIVE := $(shell find csrc -type f)
PACKAGED := pyproject.toml setup.py MANIFEST.in README.md $(NATIVE) $(shell find jax_nki -name '*.py')
JAX_VENV := $(VENV)-jax-$(JAX)
JAX_PYTHON = $(if $(filter 0.10.%,$(JAX)),$(PYTHON),$$(PYTHON=$(PYTHON) .ci/find-python.sh))
export PIP_DISABLE_PIP_VERSION_CHECK := 1
# The tests start many interpreters, each of which would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# $(call install-wheel,VENV,EXTRA,OTHER REQUIREMENTS). pip would keep an older build of one version.
install-wheel = $(1)/bin/python -m pip uninstall --quiet --quiet --yes jax_nki && \
  $(1)/bin/python -m pip install --quiet --upgrade "$$(echo dist/*.whl)[$(2)]" $(3)

.PHONY: demo test test-jax test-install notebooks dist sanitize lint format benchmark clean

$(VENV)/installed: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	JAX_NKI_WERROR=$(CI) $(BIN)/python -m pip install --quiet --editable ".[test,lint]"
	touch $@

demo: $(VENV)/installed
	$(BIN)/python -m jax_nki demo

test: $(VENV)/installed
	$(BIN)/python -m pytest $(PYTEST_ARGS)

# The sdist, and the wheel built from it.
dist: dist/.built
dist/.built: $(PACKAGED)
	$(PYTHON) -m venv $(VENV)-dist
	$(VENV)-dist/bin/python -m pip install --quiet 'build>=1.4'
	rm -rf dist
	JAX_NKI_WERROR=$(CI) $(VENV)-dist/bin/python -m build --quiet
	touch $@

# The one wheel is tested on every JAX and Python. PYTHONSAFEPATH keeps the checkout off the path.
test-jax: dist
	python=$(JAX_PYTHON) && "$$python" -m venv $(JAX_VENV)
	$(call install-wheel,$(JAX_VENV),test,jax$(addprefix ==,$(filter-out newest,$(JAX))))
	PYTHONSAFEPATH=1 $(JAX_VENV)/bin/python -m pytest $(PYTEST_ARGS)

test-install: dist
	PYTHON=$(PYTHON) .ci/install.sh

notebooks: dist
	$(PYTHON) -m venv $(VENV)-notebooks
	$(call install-wheel,$(VENV)-notebooks,notebooks)
	.ci/notebooks.sh $(VENV)-notebooks $(NOTEBOOKS)

# Builds a second executor, with g++, and leaves the one in place alone. Python is not built with
# the sanitizers, so their run-time is preloaded, and C++'s with it for the sake of exceptions.
sanitize: $(VENV)/installed
	$(BIN)/python -c 'import setuptools.command.bdist_wheel' 2>/dev/null || \
	  $(BIN)/python -m pip install --quiet --upgrade setuptools
	CXX=g++ CXXFLAGS="-O1 -g1 $(SANITIZERS)" \
	  $(BIN)/python setup.py --quiet build_ext --build-lib $(SANITIZED)
	JAX_NKI_EXECUTOR=$(abspath $(SANITIZED))/jax_nki/backends/cpu/libexecutor.so \
	  LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 $(BIN)/python -m pytest --capture=sys $(SANITIZED_TESTS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(NATIVE)

format: $(VENV)/installed
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(NATIVE)

benchmark: $(VENV)/installed
	$(BIN)/python -m benchmarks

clean:
	rm -rf $(VENV) $(VENV)-* build dist *.egg-info
	find jax_nki -name '*.so' -delete
