# Sourced by the scripts beside it. They need Python 3.11 or later, git, make and a C++17 compiler;
# make installs the rest. Newer JAX needs Python 3.12, which find-python.sh finds or installs.
set -euo pipefail
cd "$(dirname "$0")/.."

step() {
  local began=$SECONDS
  echo "==> make $*"
  make "$@"
  echo "==> make $* took $((SECONDS - began)) s"
}

.ci/find-python.sh # If there is none, fail now and not after the slow steps.
