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


def recording(
    spec: Spec, modernize: Callable[[dict[str, object]], None] = lambda _: None
) -> Callable[..., Any]:
    """Returns a function that records `spec`. `modernize` may first rewrite older keywords."""

    def call(*args: object, **kwargs: object) -> NkiInstruction:
        modernize(kwargs)
        current().emit(spec, *args, **kwargs)
        return _HANDLE

    return described_by(spec, call)


def drop_dtype(kwargs: dict[str, object]) -> None:
    """Accepts NKI 0.1's `dtype=`, which AWS's library still passes to `scalar_tensor_tensor`."""
    if "dtype" in kwargs:
        del kwargs["dtype"]
        current().rewritten = True
        message = "scalar_tensor_tensor: dtype= is ignored, since dst decides it; omit it"
        current().report(hazard(message))


def bypass_missing_op(kwargs: dict[str, object]) -> None:
    """Reads `op0=None` as `nl.bypass`, which is how AWS's library leaves out a clamp."""
    if "op0" in kwargs and kwargs["op0"] is None:
        kwargs["op0"] = OPERATIONS["bypass"]
        current().rewritten = True


def export_instructions(module: str, namespace: dict[str, Any]) -> None:
    """Adds the instructions of `nki.<module>` that `namespace` does not define for itself."""
    for spec in SPECS.values():
        if spec.module == module:
            namespace.setdefault(spec.name, recording(spec))
