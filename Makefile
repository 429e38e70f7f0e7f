# Each target makes the environment that it needs, in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SANITIZED := build/sanitized
SANITIZERS := -fsanitize=address,undefined -fno-sanitize-recover=all
SANITIZED_TESTS ?= tests/executor tests/faults tests/isa tests/kernel
NATIVE := $(shell find csrc -type f)

.PHONY: demo test sanitize lint format benchmark clean

$(VENV)/installed: pyproject.toml setup.py $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	JAX_NKI_WERROR=$(CI) $(BIN)/python -m pip install --quiet --editable ".[test,lint]"
	touch $@

demo: $(VENV)/installed
	$(BIN)/python -m jax_nki demo

test: $(VENV)/installed
	$(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4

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
	rm -rf $(VENV) build dist *.egg-info
	find jax_nki -name '*.so' -delete
