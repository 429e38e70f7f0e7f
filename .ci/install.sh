#!/usr/bin/env bash
# Installs the package in each way that a user might, and runs the demo from outside the checkout.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

"${PYTHON:-python3}" -m venv env
for source in "$checkout"/dist/*.whl "$checkout"/dist/*.tar.gz "git+file://$checkout"; do
  echo "Installing $source"
  env/bin/python -m pip install --quiet --no-cache-dir "$source"
  env/bin/python -m jax_nki demo
  test -f env/lib/python*/site-packages/jax_nki/py.typed
  test ! -e env/lib/python*/site-packages/nki
  env/bin/python -m pip uninstall --quiet --yes jax_nki
done

echo "Installing without a compiler"
if CXX=no-such-compiler env/bin/python -m pip install --no-cache-dir "$checkout"/dist/*.tar.gz >log 2>&1; then
  echo "The build should have failed." >&2
  exit 1
fi
grep "needs a C++17 compiler" log
