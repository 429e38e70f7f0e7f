#!/usr/bin/env bash
# Installs the package in each way that a user might, and runs the demo from outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
"${PYTHON:-python3}" -m venv "$scratch/env"
cd "$scratch"
unset PYTHONPATH

# pip keeps the wheels that it builds, by the path of their source, and this path is new.
cp "$checkout"/dist/*.tar.gz .
sdist=$(echo "$PWD"/*.tar.gz)

echo "Installing without a compiler"
if CXX=no-such-compiler env/bin/python -m pip install "$sdist" >log 2>&1; then
  echo "The build should have failed." >&2
  exit 1
fi
grep "needs a C++17 compiler" log

packages=$(echo env/lib/python*/site-packages)
for source in "$checkout"/dist/*.whl "$sdist" "git+file://$checkout"; do
  echo "Installing $source"
  env/bin/python -m pip install --quiet "$source"
  env/bin/python -m jax_nki demo
  test -f "$packages/jax_nki/py.typed"
  test ! -e "$packages/nki"
  env/bin/python -m pip uninstall --quiet --yes jax_nki
done
