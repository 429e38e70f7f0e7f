"""Stands in for `neuronxcc.nki`, the namespace of NKI 0.1 that AWS has retired."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import NoReturn

from jax_nki.lang import nki as our_nki
from jax_nki.lang.calls import MissingNameError

_ADVICE = (
    "belongs to NKI 0.1, which AWS has retired, and jax_nki does not implement it; port the kernel "
    "to the nki package, as AWS's migration guide describes: "
    "https://awsdocs-neuron.readthedocs-hosted.com/en/latest/nki/migration/index.html"
)


class _RetiredModules(importlib.abc.MetaPathFinder):
    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if f"{name}.".startswith("neuronxcc.nki."):
            # With `name=`, `from neuronxcc.nki import x` would replace this with Python's message.
            raise ModuleNotFoundError(f"{name} {_ADVICE}")


def _retired_name(name: str) -> NoReturn:
    raise MissingNameError(f"neuronxcc.nki.{name} {_ADVICE}")


def install_neuronxcc() -> None:
    """Provides `neuronxcc.nki.typing`, which AWS's kernels still import, and explains the rest."""
    if "neuronxcc" not in sys.modules and importlib.util.find_spec("neuronxcc") is None:
        sys.modules["neuronxcc"] = _package("neuronxcc")
        sys.modules["neuronxcc.nki"] = nki = _package("neuronxcc.nki")
        sys.modules["neuronxcc.nki.typing"] = our_nki.typing
        vars(sys.modules["neuronxcc"]).update(nki=nki)
        vars(nki).update(typing=our_nki.typing, __getattr__=_retired_name)
    sys.meta_path.append(_RetiredModules())  # Last, so that any real module is found first.


def _package(name: str) -> ModuleType:
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    return importlib.util.module_from_spec(spec)
