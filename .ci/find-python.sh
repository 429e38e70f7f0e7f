#!/usr/bin/env bash
# Prints the path of a Python that JAX 0.11 and later support, installing one if need be.
set -euo pipefail
shopt -s nullglob
own=$(cd "$(dirname "$0")/.." && pwd)/.venv-python

# A name on PATH may be a pyenv shim that fails, and Debian's Python may lack ensurepip.
usable() { "$1" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 12))' 2>/dev/null; }

for python in "${PYTHON:-python3}" python3.{12,13,14} \
  "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.1[2-9]*/bin/python "$own/bin/python"; do
  if usable "$python"; then
    command -v "$python"
    exit
  fi
done

if command -v micromamba >/dev/null; then
  echo "Installing Python 3.12 from conda-forge, in $own" >&2
  if micromamba create --quiet --yes --prefix "$own" --channel conda-forge python=3.12 >&2; then
    echo "$own/bin/python"
    exit
  fi
fi
echo "JAX 0.11 and later need Python 3.12 or later. None was found on PATH or in pyenv, and" \
  "micromamba could not supply one. Install it, or name it: make test JAX=newest PYTHON=..." >&2
exit 1
