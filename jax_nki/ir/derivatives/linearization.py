"""What a derivative rule is given: the tangents of its operands, and places for its results'."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, NoReturn

from jax_nki.ir import dtypes, views
from jax_nki.ir.derivatives.calculus import Dual
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.expressions import Tangent, Value, widened
from jax_nki.ir.dtypes import DType
from jax_nki.ir.errors import KernelError
from jax_nki.ir.values import Shape, View

OWN_RULE = "give jax_nki.kernel a reference=, or wrap the call in jax.custom_vjp"

# Sends the cotangents of what arrived back where it came from, and returns those of what was sent.
# Its last argument allocates a buffer of the same kind as theirs.
Return = Callable[[Emitter, Sequence[View], Callable[[Shape], View]], Sequence[View]]


class Assignment(NamedTuple):
    dst: View
    tangent: Tangent | None


class Exchange(NamedTuple):
    """A linear instruction between cores or ranks. Each destination has a tuple of sources."""

    sources: Sequence[Sequence[View]]
    destinations: Sequence[View]
    transpose: Return


def float_type(dtype: DType) -> DType | None:
    """The type under which elements of `dtype` have tangents. Integers have none."""
    return None if dtype.is_integer else dtypes.float32 if dtype is dtypes.tfloat32 else dtype


def refuse(problem: str, remedy: str | None = None) -> NoReturn:
    raise KernelError(f"{problem}; {f'{remedy}, or ' if remedy else ''}{OWN_RULE}")


class Linearization:
    """The derivative of one call, as its rule describes it.

    Attributes:
      varying: Gives the float types under which part of a view may now have a tangent.
      reads: Each use of an operand's tangent.
    """

    def __init__(self, varying: Callable[[View], list[DType]]) -> None:
        self.varying = varying
        self.assignments: list[Assignment] = []
        self.exchange: Exchange | None = None
        self.reads: list[View] = []
        self._leaves: list[Tangent] = []

    def tangent(self, view: View) -> Tangent | None:
        types = self.varying(view)
        for dtype in types:
            if dtype is not float_type(view.dtype):
                refuse(
                    f"it reads the bits of {dtype} values as {view.dtype}, which would lose their "
                    "derivative",
                    f"compute on them as {dtype}",
                )
        if not types:
            return None
        self.reads.append(view)
        for leaf in self._leaves:
            if leaf.of == view:
                return leaf
        self._leaves.append(Tangent(view.columns, of=view))
        return self._leaves[-1]

    def read(self, operand: View | float) -> Dual:
        if not isinstance(operand, View):
            return Dual(operand)
        return Dual(Value.of(operand), self.tangent(operand))

    def read_optional(self, operand: View | float | None) -> Dual | None:
        return None if operand is None else self.read(operand)

    def write(self, dst: View | None, result: Dual) -> None:
        if dst is not None:
            self.assign(dst, widened(result.tangent, dst.columns))

    def assign(self, dst: View, tangent: Tangent | None) -> None:
        """Sets the tangent of `dst`, in element order. A result left unset has none."""
        if float_type(dst.dtype) is not None:
            self.assignments.append(Assignment(dst, tangent))

    def as_floats(self, dst: View, src: View) -> list[tuple[View, View]]:
        """The operands of a copy. If it moves floats as other bits, they are retyped as those."""
        pairs = []
        for dtype in self.varying(src) if dst.dtype is src.dtype else ():
            first, second = views.retyped(dst, dtype), views.retyped(src, dtype)
            if first is None or second is None:
                refuse(f"it copies parts of {dtype} values as {src.dtype}", "copy whole ones")
            pairs.append((first, second))
        return pairs or [(dst, src)]

    def communicate(
        self, sources: Sequence[Sequence[View]], destinations: Sequence[View], transpose: Return
    ) -> None:
        """Says that the instruction is linear, so that it can itself move the tangents."""
        for view in (*destinations, *(view for each in sources for view in each)):
            if float_type(view.dtype) is None or set(self.varying(view)) - {float_type(view.dtype)}:
                refuse(f"it sends floats as {view.dtype}, or with it", "send each type alone")
        self.exchange = Exchange(sources, destinations, transpose)
