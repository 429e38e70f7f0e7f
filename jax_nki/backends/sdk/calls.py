"""Calls AWS's `nki.jit`, and converts between its objects and ours."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any

import jax

from jax_nki.backends.sdk.environment import using_aws
from jax_nki.backends.sdk.modules import aws_nki, nki_lock
from jax_nki.backends.sdk.redirection import belongs_to_aws
from jax_nki.ir.chips import Target
from jax_nki.ir.dtypes import DType, bool_
from jax_nki.ir.enums import MemoryRegion, NkiEnum, nc_version
from jax_nki.lang import nki as our_nki
from jax_nki.lang.operations import Operation


def unwrap(fn: Callable[..., Any]) -> tuple[Callable[..., Any], int | None]:
    """The function under any `@nki.jit`, ours or AWS's, and the LNC degree in its brackets."""
    if isinstance(fn, our_nki.Kernel):
        inner, lnc = fn.func, fn.lnc
    elif belongs_to_aws(type(fn)) and hasattr(fn, "func"):
        inner, lnc = fn.func, getattr(fn, "lnc", None)
        # AWS's default degree is not a choice that the user made.
        aws = aws_nki()
        if aws is not None and lnc == getattr(aws.jit(inner), "lnc", None):
            lnc = None
    else:
        return fn, None
    function, inner_lnc = unwrap(inner)
    return function, lnc or inner_lnc


def launch(
    function: Callable[..., Any], target: Target, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[jax.Array]:
    """Calls a plain function through AWS's `nki.jit`, and flattens whatever that returns."""
    with using_aws(target):
        kernel = importlib.import_module("nki").jit(function)
        return jax.tree.leaves(kernel[target.lnc](*args, **kwargs))


def to_aws(value: Any) -> Any:
    """AWS's counterpart of one of our dtypes, enumerators, operators or groups; else `value`."""
    if isinstance(value, DType):
        return getattr(_module("language"), "bool_" if value is bool_ else value)
    if isinstance(value, MemoryRegion):
        return getattr(_module("language"), value.name)
    if isinstance(value, NkiEnum | nc_version):
        return getattr(getattr(_module("isa"), type(value).__name__), value.name)
    if isinstance(value, Operation):
        return getattr(_module("language"), value.__name__)
    if isinstance(value, our_nki.MODULES["nki.collectives"].ReplicaGroup):
        return _module("collectives").ReplicaGroup([list(group) for group in value._groups])
    return value


def _module(name: str) -> ModuleType:
    with nki_lock:
        return importlib.import_module(f"nki.{name}")
