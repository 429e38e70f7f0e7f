"""Calls AWS's `nki.jit` for a chip and LNC degree, and converts between its objects and ours."""

import contextlib
import dataclasses
import enum
import importlib
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any, cast

import jax

from jax_nki.backends.sdk.modules import aws_nki, nki_lock
from jax_nki.backends.sdk.redirection import belongs_to_aws
from jax_nki.ir.chips import Target
from jax_nki.ir.dtypes import DType, bool_
from jax_nki.ir.enums import MemoryRegion, NkiEnum, nc_version
from jax_nki.lang import nki as our_nki
from jax_nki.lang.operations import Operation

# AWS's tools take the chip and the LNC degree from the environment.
_CHIP_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
_LNC_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
_CHIP_BY_SETTING = {
    **dict.fromkeys(("trn1", "inf2", "gen2"), "trn1"),
    **dict.fromkeys(("trn2", "gen3"), "trn2"),
    **dict.fromkeys(("trn3", "gen4"), "trn3"),
}


def device_target() -> tuple[str | None, int | None]:
    """The chip and LNC degree of the Neuron device, or else of AWS's environment variables."""
    try:
        kind = jax.devices("neuron")[0].device_kind
    except RuntimeError:  # There is no such back end.
        kind = ""
    if match := re.fullmatch(r"nc_v([234])(d?)", kind, re.IGNORECASE):
        return _CHIP_BY_SETTING[f"gen{match[1]}"], 2 if match[2] else 1
    with nki_lock:
        return _setting(_CHIP_VARIABLE, _CHIP_BY_SETTING), _setting(_LNC_VARIABLE, {"1": 1, "2": 2})


def _setting(variable: str, meanings: Mapping[str, Any]) -> Any:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in meanings:
        raise ValueError(
            f"{variable} is {os.environ[variable]!r}; unset it, or use one of {', '.join(meanings)}"
        )
    return meanings.get(value)


@contextlib.contextmanager
def using_aws(target: Target) -> Iterator[None]:
    """While this lasts, `nki` is AWS's package on every thread, and compiles for `target`."""
    if os.environ.get("NKI_SIMULATOR") == "1":
        raise ValueError(
            "NKI_SIMULATOR is '1', which sends kernels to AWS's simulator, outside XLA; "
            "unset it to lower for Neuron"
        )
    with nki_lock:
        before = os.environ.get(_CHIP_VARIABLE)
        os.environ[_CHIP_VARIABLE] = target.chip.name  # nki.jit takes the chip in no other way.
        try:
            yield
        finally:
            if before is None:
                del os.environ[_CHIP_VARIABLE]
            else:
                os.environ[_CHIP_VARIABLE] = before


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
    function: Callable[..., Any],
    original: object,
    target: Target,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> list[jax.Array]:
    """Calls a plain function through AWS's `nki.jit`, and flattens whatever that returns.

    `original` is the kernel as the user gave it. If that is an `@nki.jit`, its options are kept.
    """
    with using_aws(target):
        if belongs_to_aws(type(original)):
            kernel = dataclasses.replace(cast(Any, original), func=function)
        else:
            options = original._options if isinstance(original, our_nki.Kernel) else {}
            kernel = importlib.import_module("nki").jit(function, **_all_to_aws(options))
        return jax.tree.leaves(kernel[target.lnc](*args, **kwargs))


def _all_to_aws(options: Mapping[str, object]) -> dict[str, Any]:
    return {name: to_aws(value) for name, value in options.items()}


def to_aws(value: Any) -> Any:
    """AWS's counterpart of one of our dtypes, enumerators, operators, groups or configurations.

    Anything else is returned as it is.
    """
    if type(value).__module__ == our_nki.compiler.__name__:
        theirs = getattr(_module("compiler"), type(value).__name__)
        is_member = isinstance(value, enum.Enum)
        return theirs[value.name] if is_member else theirs(**_all_to_aws(vars(value)))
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
