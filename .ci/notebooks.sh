#!/usr/bin/env bash
# notebooks.sh VENV NOTEBOOK...: runs notebooks outside the checkout, on the package in VENV.
set -euo pipefail
bin=$(cd "$1/bin" && pwd)
shift
if [ $# -eq 0 ]; then
  echo "There is no notebook to run." >&2
  exit 1
fi
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cp -R "$(dirname "$0")/../notebooks/." "$scratch"
cd "$scratch"
unset PYTHONPATH

# The environment's own `python3` kernel, whatever the user has registered under that name.
export PATH=$bin:$PATH JUPYTER_PREFER_ENV_PATH=1
for notebook in "$@"; do
  SECONDS=0
  jupyter-execute --kernel_name=python3 --timeout=900 "$(basename "$notebook")"
  echo "$notebook ran in $SECONDS s"
done
