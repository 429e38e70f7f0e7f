"""`Value`: a matrix with Python's operators, each of which is one instruction or a few.

Floats are computed in float32, and truth values are uint8, 0 or 1. Integers are exact and wrap.
The engines round them through float32, except in the slower add, subtract and multiply of
`tensor_tensor`. So the quick way is taken only where a value's bounds show that nothing is lost.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jax_nki.codegen.graph import Node, graph, ops
from jax_nki.codegen.graph.shapes import Bounds, block_height, range_of
from jax_nki.ir.dtypes import DType, float32, int16, int32, uint8, uint32
from jax_nki.kernels.lib.integers import EXACT

from . import matrices


def _in_numpy(*names: str) -> dict[str, np.ufunc]:
    return {name: getattr(np, name) for name in names}


_COMPARISONS = _in_numpy("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_ARITHMETIC = _in_numpy("add", "subtract", "multiply", "power")
_BITWISE = _in_numpy("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
_ON_CONSTANTS = _COMPARISONS | _ARITHMETIC | _in_numpy("maximum", "minimum")


class Value:
    """Wraps a node. The other operand of an operator may be a Python number."""

    __slots__ = ("node",)

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def bounds(self) -> Bounds:
        return self.node.bounds

    @property
    def is_float(self) -> bool:
        return self.node.dtype.family == "float"

    @property
    def is_small(self) -> bool:
        """Whether float32 holds every integer within its bounds."""
        return _are_small(self.node.bounds)

    @property
    def constant(self) -> Any:
        """The value of every element, if that is known, and otherwise None."""
        return self.node.value if self.node.is_constant else None

    def like(self, other: Operand) -> Value:
        return other if isinstance(other, Value) else constant(other, self.dtype)

    def __add__(self, other: Operand) -> Value:
        return arithmetic("add", self, self.like(other))

    def __sub__(self, other: Operand) -> Value:
        return arithmetic("subtract", self, self.like(other))

    def __rsub__(self, other: Operand) -> Value:
        return arithmetic("subtract", self.like(other), self)

    def __mul__(self, other: Operand) -> Value:
        return arithmetic("multiply", self, self.like(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return self * -1.0 if self.is_float else 0 - self

    def __and__(self, other: Operand) -> Value:
        return bitwise("bitwise_and", self, self.like(other))

    def __or__(self, other: Operand) -> Value:
        return bitwise("bitwise_or", self, self.like(other))

    def __xor__(self, other: Operand) -> Value:
        return bitwise("bitwise_xor", self, self.like(other))

    def __lshift__(self, other: Operand) -> Value:
        """A shift by 0 to 31 places."""
        return bitwise("left_shift", self, self.like(other))

    def __rshift__(self, other: Operand) -> Value:
        """A logical shift, by 0 to 31 places."""
        return bitwise("right_shift", self, self.like(other))

    def __lt__(self, other: Operand) -> Value:
        return compare("less", self, other)

    def __le__(self, other: Operand) -> Value:
        return compare("less_equal", self, other)

    def __gt__(self, other: Operand) -> Value:
        return compare("greater", self, other)

    def __ge__(self, other: Operand) -> Value:
        return compare("greater_equal", self, other)

    def equals(self, other: Operand) -> Value:
        return compare("equal", self, other)

    def differs(self, other: Operand) -> Value:
        return compare("not_equal", self, other)

    def __bool__(self) -> bool:
        raise TypeError("a Value is not known until the kernel runs")

    def to(self, dtype: DType) -> Value:
        """Casts as the chip does: through float32, rounding to even, and saturating."""
        node = self.node
        if dtype is node.dtype:
            return self
        if node.is_constant:
            return constant(_cast_constant(self.constant, dtype), dtype)
        if node.dtype is float32 and dtype.family == "float" and _computes_in_float32(node):
            return _make(node.op, node.operands, dtype)
        kept = not self.is_float and self.is_small and _fits(node.bounds, dtype)
        return _make(ops.Copy(), [_unwidened(node)], dtype, node.bounds if kept else None)

    def view(self, dtype: DType) -> Value:
        """The same bits as another dtype of the same size."""
        node = self.node
        if dtype is node.dtype:
            return self
        if node.is_constant:
            cast = np.array(self.constant, node.dtype.storage).view(dtype.storage).item()
            if not math.isnan(cast):  # A Python float would lose a NaN's payload.
                return constant(cast, dtype)
        if isinstance(node.op, ops.Bitcast):
            return Value(node.operands[0]).view(dtype)
        kept = not self.is_float and _fits(node.bounds, dtype)
        return _make(ops.Bitcast(), [node], dtype, node.bounds if kept else None)


Operand = Value | float


def constant(value: float, dtype: DType) -> Value:
    """`value` rounded to a float type, or wrapped into an integer one."""
    if dtype.is_integer:
        low, high = range_of(dtype)
        return Value(matrices.fill((int(value) - low) % (high - low + 1) + low, dtype))
    with np.errstate(all="ignore"):
        return Value(matrices.fill(float(dtype.storage.type(value)), dtype))


def _cast_constant(value: float, dtype: DType) -> float:
    value = float(np.float32(value))
    if not dtype.is_integer:
        return value
    low, high = range_of(dtype)
    return 0 if math.isnan(value) else round(min(max(value, low), high))


def _are_small(bounds: Bounds) -> bool:
    return bounds[0] > -EXACT and bounds[1] < EXACT


def _fits(bounds: Bounds, dtype: DType) -> bool:
    low, high = range_of(dtype)
    return dtype.is_integer and low <= bounds[0] and bounds[1] <= high


def _computes_in_float32(node: Node) -> bool:
    """Whether one instruction computes the node, and so can round it into any float type."""
    is_arithmetic = isinstance(node.op, ops.Binary | ops.WithScalars | ops.Unary)
    return is_arithmetic and node.op != ops.Unary("flush")


def _unwidened(node: Node) -> Node:
    """Skips a cast to float32, which the engines do at no cost as they read an operand."""
    is_widened = isinstance(node.op, ops.Copy) and node.dtype is float32
    return node.operands[0] if is_widened and node.operands[0].shape2d == node.shape2d else node


def _make(op: ops.Op, nodes: Sequence[Node], dtype: DType, bounds: Bounds | None = None) -> Value:
    if bounds is not None and bounds[0] == bounds[1]:
        return constant(bounds[0], dtype)
    sized = [node for node in nodes if not node.is_constant] or nodes
    shape2d = max(node.rows for node in sized), max(node.columns for node in sized)
    tile = (block_height(shape2d[0]), 1)
    nodes = [matrices.broadcast(node, tile) if node.is_constant else node for node in nodes]
    return Value(graph().add(op, nodes, shape2d, dtype, bounds))


def _with_constant(op: str, x: Node, y: Node, dtype: DType, bounds: Bounds | None) -> Value:
    """An operator with a constant. It joins the operand's own instruction if that has room."""
    data, scalar = (y, x) if x.is_constant else (x, y)
    stage = ops.ScalarStage(op, ops.Fill(scalar.value), x.is_constant)
    if isinstance(data.op, ops.WithScalars) and len(data.op.stages) == 1:
        (first,) = data.op.stages
        if first.operator in _BITWISE if op in _BITWISE else data.dtype is float32:
            return _make(ops.WithScalars((first, stage)), data.operands, dtype, bounds)
    return _make(ops.WithScalars((stage,)), [data], dtype, bounds)


def in_float32(op: str, x: Value, y: Value, dtype: DType, bounds: Bounds | None = None) -> Value:
    """One of the vector engine's arithmetic operators, which compute in float32."""
    a, b = _unwidened(x.node), _unwidened(y.node)
    if a.is_constant and b.is_constant:
        with np.errstate(all="ignore"):
            result = _ON_CONSTANTS[op](np.float32(a.value), np.float32(b.value))
        return constant(float(result), dtype)
    if (a.is_constant or b.is_constant) and op != "power":
        return _with_constant(op, a, b, dtype, bounds)
    return _make(ops.Binary(op), [a, b], dtype, bounds)


def unary(name: str, x: Value) -> Value:
    """An activation or the reciprocal. The caller must keep `x` within the valid range."""
    if x.constant is not None and name in ("abs", "reciprocal"):
        with np.errstate(all="ignore"):
            return constant(getattr(np, name)(np.float32(x.constant)), float32)
    return _make(ops.Unary(name), [_unwidened(x.node)], float32)


def arithmetic(op: str, x: Value, y: Value) -> Value:
    """Adds, subtracts or multiplies."""
    if x.is_float:
        if op == "multiply" and 1 in (x.constant, y.constant):
            return (y if x.constant == 1 else x).to(float32)
        return in_float32(op, x, y, float32)
    identity = int(op == "multiply")
    if y.constant == identity:
        return x
    if x.constant == identity and op != "subtract":
        return y
    ends = [_ARITHMETIC[op](a, b, dtype=object) for a in x.bounds for b in y.bounds]
    bounds = (min(ends), max(ends))
    if bounds[0] == bounds[1]:
        return constant(bounds[0], x.dtype)
    if not _fits(bounds, x.dtype):
        bounds = range_of(x.dtype)
    if x.is_small and y.is_small and _are_small(bounds):
        return in_float32(op, x, y, x.dtype, bounds)
    return _make(ops.Binary(op, is_exact=True), [x.node, y.node], x.dtype, bounds)


def bitwise(op: str, x: Value, y: Value) -> Value:
    is_shift = op.endswith("shift")
    if x.constant is not None and y.constant is not None:
        mask = 2 ** (8 * x.dtype.itemsize) - 1
        return constant(_BITWISE[op](x.constant & mask, y.constant & mask, dtype=object), x.dtype)
    if x.constant is not None and not is_shift:
        x, y = y, x
    if y.constant == 0:
        return y if op == "bitwise_and" else x
    if y.constant == 1 and op == "bitwise_and" and x.bounds == (0, 1):
        return x
    bounds = _bitwise_bounds(op, x, y)
    if y.constant is not None:
        return _with_constant(op, x.node, y.node, x.dtype, bounds)
    return _make(ops.Binary(op), [x.node, y.node], x.dtype, bounds)


def _bitwise_bounds(op: str, x: Value, y: Value) -> Bounds | None:
    highs = [each.bounds[1] for each in (x, y) if each.bounds[0] >= 0]
    if op == "bitwise_and" and highs:
        return 0, min(highs)
    if op in ("bitwise_or", "bitwise_xor") and len(highs) == 2:
        return 0, 2 ** max(highs).bit_length() - 1
    if op == "right_shift" and y.constant:
        return 0, (x.bounds[1] if x.bounds[0] >= 0 else 2**32 - 1) >> y.constant
    return None


def compare(op: str, x: Value, other: Operand) -> Value:
    y = x.like(other)
    if not x.is_float:
        low, high = x.bounds[0] - y.bounds[1], x.bounds[1] - y.bounds[0]
        possible = {bool(_COMPARISONS[op](d, 0)) for d in (low, high, min(max(0, low), high))}
        if len(possible) == 1:
            return constant(possible.pop(), uint8)
        # Rounding keeps order, so one small side is enough for float32 to tell.
        if not (x.is_small or y.is_small):
            x = x ^ y if op in ("equal", "not_equal") else _signed_like_difference(x, y)
            y = x.like(0)
    return in_float32(op, x, y, uint8, (0, 1))


def _signed_like_difference(x: Value, y: Value) -> Value:
    """A float with the sign of `x - y`.

    In float32 the difference has the right sign, or is zero. In integers it is right unless it
    wraps, and then it is so large that the float32 one, scaled up, outweighs it.
    """
    return (x.to(float32) - y.to(float32)) * 4.0 + (x - y).view(int32).to(float32)


def order_key(x: Value) -> Value:
    """An integer that sorts as `x` does in IEEE 754's total order: -NaN, -inf, -0, 0, inf, NaN."""
    if not x.is_float:
        return x
    bits = x.view(int32) if x.dtype.itemsize == 4 else x.view(int16).to(int32)
    return select(bits < 0, bits ^ (2 ** (8 * x.dtype.itemsize - 1) - 1), bits)


def negation(truth: Value) -> Value:
    return truth ^ 1


def select(predicate: Value, on_true: Operand, on_false: Operand) -> Value:
    """Chooses bit for bit. Two Python numbers are taken as float32."""
    typed = on_true if isinstance(on_true, Value) else on_false
    typed = typed if isinstance(typed, Value) else constant(typed, float32)
    x, y = typed.like(on_true), typed.like(on_false)
    if predicate.constant is not None or x.node is y.node:
        return x if predicate.constant else y
    bounds = None if x.is_float else matrices.hull([x.node, y.node])
    return _make(ops.Select(), [predicate.node, x.node, y.node], x.dtype, bounds)


def extremum(op: str, x: Value, other: Operand) -> Value:
    """The "maximum" or the "minimum". It is NaN if either operand is."""
    y = x.like(other)
    if x.is_float:
        return in_float32(op, x, y, float32)
    pick = max if op == "maximum" else min
    bounds = (pick(x.bounds[0], y.bounds[0]), pick(x.bounds[1], y.bounds[1]))
    if x.bounds[0] >= y.bounds[1] or y.bounds[0] >= x.bounds[1]:
        return x if (x.bounds[0] >= y.bounds[1]) == (op == "maximum") else y
    if _are_small(bounds):
        return in_float32(op, x, y, x.dtype, bounds)
    first_wins = x > y if op == "maximum" else x < y
    chosen = select(first_wins, x, y)
    chosen.node.narrow(*bounds)
    return chosen


maximum = functools.partial(extremum, "maximum")
minimum = functools.partial(extremum, "minimum")


def clamp_index(x: Value, highest: int) -> Value:
    """Clamps an integer of any type to an int32 from 0 to `highest`."""
    if x.dtype.itemsize < 4:
        x = x.to(int32)
    if highest < EXACT and x.bounds[0] < 0 < highest:
        raised = in_float32("maximum", x, x.like(0), float32)
        bounds = (0, max(0, min(highest, x.bounds[1])))
        return in_float32("minimum", raised, raised.like(highest), int32, bounds)
    return minimum(maximum(x, 0), highest).view(int32)


def bits_of(x: Value) -> Value:
    return x.to(float32).view(uint32)
