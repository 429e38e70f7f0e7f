"""Makes subnormal floats count as zero, as they do in XLA's arithmetic on a CPU.

The vector engine keeps them, and flushing every result would triple the instructions. So a value
is flushed only where the difference could grow: in a comparison, a product, a quotient, or a
function that jumps at zero. Often the operations that made a node show that it has none.
"""

import math
from collections.abc import Sequence

from jax_nki.codegen import tuning
from jax_nki.codegen.graph import Array, Node, ops
from jax_nki.codegen.graph.ops import SMALLEST_NORMAL
from jax_nki.ir.dtypes import float16, float32

from . import layout, values
from .arrays import elementwise
from .values import Value

_CHOICES = ("maximum", "minimum", "abs")
_SUMS = ("add", "subtract")
_MAY_UNDERFLOW = (*_SUMS, "multiply", "power", "exp", "sigmoid", "reciprocal")
_WITHIN_ONE = ("tanh", "sigmoid", "erf")
_LOOK_BACK = 6  # Nodes. Knowing less only costs instructions.
_MIRRORED = {"less": "greater", "less_equal": "greater_equal"}
_MIRRORED |= {b: a for a, b in _MIRRORED.items()}
# A comparison with zero, as one with the nearest normal number.
_AT_ZERO = {
    "greater": ("greater_equal", SMALLEST_NORMAL),
    "greater_equal": ("greater", -SMALLEST_NORMAL),
    "less": ("less_equal", -SMALLEST_NORMAL),
    "less_equal": ("less", SMALLEST_NORMAL),
}


def flushed(x: Value) -> Value:
    """`x`, with a zero of the same sign for each subnormal. It may be widened to float32."""
    if _is_never_subnormal(x.node):
        return x
    return values.unary("flush", x) if x.constant is None else x.like(math.copysign(0, x.constant))


def flushed_array(x: Array) -> Array:
    """Flushes an array's subnormals, and keeps its dtype."""
    if _is_never_subnormal(x.node):
        return x
    return elementwise(lambda value: flushed(value).to(x.dtype), x)


def _is_computed(x: Array) -> bool:
    """Whether `x` may hold subnormals, and any that it holds are results that XLA would flush.

    XLA does not flush a value that is only copied or selected.
    """
    return not _is_never_subnormal(x.node) and _is_never_moved_subnormal(x.node)


def is_worth_flushing(result: Array) -> bool:
    """Whether to flush a kernel's result. One that SBUF cannot hold is not worth another pass."""
    return layout.could_fit(result.size, result.dtype) and result.size > 0 and _is_computed(result)


def flushed_if_small(x: Array) -> Array:
    """Flushes a matmul's operand, unless it is so large that this would rival the matmul."""
    return flushed_array(x) if x.node.size <= tuning.TILE_SIZE else x


def flushed_if_computed(x: Array) -> Array:
    """Flushes what XLA would have, before an operation that exposes a value's bits."""
    return flushed_array(x) if _is_computed(x) else x


def ready_to_mix(xs: Sequence[Array]) -> list[Array]:
    """Flushes the cases of a select, if afterwards computed and copied ones would be mixed."""
    is_uniform = all(_is_never_moved_subnormal(x.node) for x in xs)
    return list(xs) if is_uniform else list(map(flushed_if_computed, xs))


def flushed_where(condition: Value, x: Value) -> Value:
    smallest = condition.to(float32) * SMALLEST_NORMAL
    return (x * (values.unary("abs", x) >= smallest).to(float32)).to(x.dtype)


def product(x: Value, y: Value) -> Value:
    """Multiplies. A factor is flushed unless the other is too small to lift it to normal."""
    if x.node is y.node:
        return x * y
    a = x if _is_within_one(y.node) else flushed(x)
    return a * (y if _is_within_one(x.node) else flushed(y))


def compare(op: str, x: Value, y: Value) -> Value:
    if x.constant is not None and y.constant is None:
        op, x, y = _MIRRORED.get(op, op), y, x
    y = flushed(y)
    if y.constant == 0 and op in _AT_ZERO and not _is_never_subnormal(x.node):
        op, threshold = _AT_ZERO[op]
        return values.compare(op, x, threshold)
    return values.compare(op, x if y.constant else flushed(x), y)


def _operators(node: Node) -> list[tuple[str | None, float | None]]:
    """The operators that a node applies, in order, each with its constant if it has one."""
    if isinstance(node.op, ops.WithScalars):
        return [(stage.operator, stage.constant.value) for stage in node.op.stages]
    if isinstance(node.op, ops.Binary | ops.Unary | ops.Scan | ops.Reduction | ops.ReduceRows):
        return [(node.op.operator, None)]
    return [(None, None)]


def _sources(node: Node) -> tuple[Node, ...]:
    """The nodes whose elements this one moves, chooses among or changes the sign of, if any."""
    if isinstance(node.op, ops.Select):
        return node.operands[1:]
    op, constant = _operators(node)[-1]
    if len(_operators(node)) > 1:
        return ()
    only_signs = op in _CHOICES or (op == "multiply" and constant == -1)
    return node.operands if isinstance(node.op, ops.Move) or only_signs else ()


def _before_moves(node: Node) -> Node:
    """Skips changes of layout, which would otherwise use up `_LOOK_BACK`."""
    while (
        isinstance(node.op, ops.Move)
        and not isinstance(node.op, ops.Copy)
        and not node.operands[1:]
    ):
        (node,) = node.operands
    return node


def _is_never_subnormal(node: Node, depth: int = _LOOK_BACK) -> bool:
    node = _before_moves(node)
    if node.dtype.is_integer or node.dtype is float16:  # Float32 holds float16's as normals.
        return True
    if node.is_constant:
        return not 0 < abs(node.value) < SMALLEST_NORMAL
    op, constant = _operators(node)[-1]
    # A sum with a constant is either zero or no smaller than that constant's last bit.
    if op == "flush" or (op in _SUMS and abs(constant or 0) > SMALLEST_NORMAL * 2**25):
        return True
    sources = _sources(node) if depth else ()
    return bool(sources) and all(_is_never_subnormal(each, depth - 1) for each in sources)


def _is_never_moved_subnormal(node: Node, depth: int = _LOOK_BACK) -> bool:
    if sources := _sources(node := _before_moves(node)):
        return depth > 0 and all(_is_never_moved_subnormal(each, depth - 1) for each in sources)
    may_underflow = any(op in _MAY_UNDERFLOW for op, _ in _operators(node))
    return may_underflow or isinstance(node.op, ops.Matmul) or _is_never_subnormal(node, 0)


def _is_within_one(node: Node) -> bool:
    if node.is_constant:
        return bool(abs(node.value) <= 1)
    if node.dtype.is_integer:
        return max(map(abs, node.bounds)) <= 1
    if isinstance(node.op, ops.Copy):
        return _is_within_one(node.operands[0])
    return isinstance(node.op, ops.Unary) and node.op.operator in _WITHIN_ONE
