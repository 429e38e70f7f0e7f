"""Turns each instruction's description into the function that kernels call."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from jax_nki.ir import instructions  # noqa: F401 (it fills SPECS)
from jax_nki.ir.findings import hazard
from jax_nki.ir.spec import SPECS, Spec
from jax_nki.lang.operations import OPERATIONS
from jax_nki.lang.recorder import current


class NkiInstruction:
    """What an instruction returns: a handle for scheduling hints."""

    def depends_on(self, *producers: NkiInstruction) -> NkiInstruction:
        """Asks AWS's scheduler to run this after `producers`. A recording is in order already."""
        return self


_HANDLE = NkiInstruction()


def described_by(spec: Spec, function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `function` the instruction's name, documentation and signature."""
    parameters = spec.signature.parameters.values()
    plain = [each.replace(annotation=inspect.Parameter.empty) for each in parameters]
    function.__name__ = function.__qualname__ = spec.name
    function.__doc__ = spec.describe.__doc__
    function.__signature__ = inspect.Signature(plain)  # type: ignore[attr-defined]
    return function


def recording(spec: Spec) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> NkiInstruction:
        current().emit(spec, *args, **kwargs)
        return _HANDLE

    return described_by(spec, call)


def ignoring_dtype(spec: Spec) -> Callable[..., Any]:
    """`recording`, for an instruction that AWS's library still calls with NKI 0.1's `dtype=`."""

    def call(*args: Any, **kwargs: Any) -> NkiInstruction:
        if "dtype" in kwargs:
            del kwargs["dtype"]
            current().rewritten = True
            current().report(hazard(f"{spec.name}: dtype= is ignored, for that of dst; omit it"))
        current().emit(spec, *args, **kwargs)
        return _HANDLE

    return described_by(spec, call)


def bypassing_none(spec: Spec) -> Callable[..., Any]:
    """`recording`, with `op0=None` as `nl.bypass`: AWS's library so leaves out a clamp."""

    def call(*args: Any, **kwargs: Any) -> NkiInstruction:
        if "op0" in kwargs and kwargs["op0"] is None:
            kwargs["op0"] = OPERATIONS["bypass"]
            current().rewritten = True
        current().emit(spec, *args, **kwargs)
        return _HANDLE

    return described_by(spec, call)


def export_instructions(module: str, namespace: dict[str, Any]) -> None:
    """Adds the instructions of `nki.<module>` that `namespace` does not define for itself."""
    for spec in SPECS.values():
        if spec.module == module:
            namespace.setdefault(spec.name, recording(spec))
