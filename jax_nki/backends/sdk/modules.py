"""Decides whose package `nki` names: AWS's if it is installed, or else ours."""

import contextlib
import importlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Any

from jax_nki.backends.sdk.redirection import Redirection, is_under_nki

# Held while `nki` means our `nki`, and while AWS's tracer runs, which needs it to mean theirs.
nki_lock = threading.RLock()
_redirection: Redirection | None = None
import_failure: Exception | None = None  # Why an installed `nki` could not be imported.


def import_aws() -> ModuleType | None:
    """Imports AWS's `nki` package, if it is installed and works."""
    global import_failure
    try:
        importlib.import_module("nki")
    except Exception as failure:  # A broken SDK must not stop CPU runs; `require` reports it.
        is_absent = isinstance(failure, ModuleNotFoundError) and failure.name == "nki"
        import_failure = None if is_absent else failure
    return aws_nki()


def install_nki(ours: Mapping[str, ModuleType]) -> None:
    """Makes `import nki` resolve to our `nki`, unless AWS's package has been imported."""
    if aws_nki() is None:
        replace_nki(ours)


def replace_nki(modules: Mapping[str, ModuleType]) -> dict[str, ModuleType]:
    """Makes `modules` all that is imported of `nki`, and returns what was."""
    before = {name: sys.modules.pop(name) for name in list(sys.modules) if is_under_nki(name)}
    sys.modules.update(modules)
    return before


def aws_nki() -> ModuleType | None:
    with nki_lock:
        module = _redirection.aws if _redirection else sys.modules.get("nki")
    return module if getattr(module, "__name__", "") == "nki" and hasattr(module, "jit") else None


@contextlib.contextmanager
def recording_with_our_nki(function: Callable[..., Any]) -> Iterator[Callable[[Any], Any]]:
    """While this lasts, `function` and its helpers call our `nki`, though they imported AWS's.

    Yields:
      A function that does the same for a value, such as the kernel's static arguments.
    """
    global _redirection
    aws = aws_nki()
    if aws is None:
        yield lambda value: value
        return
    with nki_lock:
        outer = _redirection  # It is set if one recording has started another.
        _redirection = current = outer or Redirection(aws)
        try:
            if outer is None:
                current.apply()
            current.reach(function)
            yield current.reach
        finally:
            _redirection = outer
            if outer is None:
                current.restore()
