"""`neuronxcc.nki.typing`, which some of AWS's kernels still import for their annotations."""

from __future__ import annotations

import importlib.machinery
import importlib.util
import sys
from types import ModuleType

from jax_nki.lang.nki import typing


def install_neuronxcc_typing() -> None:
    """Makes that one module importable, unless AWS's compiler is installed."""
    if "neuronxcc" in sys.modules or importlib.util.find_spec("neuronxcc") is not None:
        return
    child: ModuleType = typing
    sys.modules["neuronxcc.nki.typing"] = child
    for name, attribute in (("neuronxcc.nki", "typing"), ("neuronxcc", "nki")):
        spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
        package = sys.modules[name] = importlib.util.module_from_spec(spec)
        setattr(package, attribute, child)
        child = package
