"""Checks a graph's invariants, so that a faulty rule is caught before it becomes a wrong kernel."""

from jax_nki.codegen.graph import ops
from jax_nki.codegen.graph.builder import Graph
from jax_nki.codegen.graph.nodes import Carry, Loop, LoopResult, Node, Scope
from jax_nki.codegen.graph.shapes import AccessPattern, block_height, length
from jax_nki.ir.chips import PARTITIONS


class InvalidGraphError(AssertionError):
    """A fault in the compiler, and not in the user's program."""


def verify(graph: Graph) -> None:
    """Raises `InvalidGraphError` unless each node follows its operands and has a fitting type."""
    _verify_scope(graph.top, graph.outputs, set())


def _verify_scope(scope: Scope, results: list[Node], defined: set[Node]) -> None:
    for node in scope.nodes:
        operands = list(node.operands)
        if isinstance(node.op, Loop):
            starts = (node.op.count, *(carry.initial for carry in node.op.carries))
            operands += filter(None, starts)
            _verify_scope(node.op.body, [carry.next_value for carry in node.op.carries], defined)
        if node.scope is not scope or not defined.issuperset(operands):
            raise InvalidGraphError(f"{node}, from {node.location}, is outside its operands' scope")
        if not (node.size and _is_well_typed(node)):
            raise InvalidGraphError(f"{node}, from {node.location}, does not fit {operands}")
        defined.add(node)
    if not defined.issuperset(results):
        raise InvalidGraphError(f"{results} are used outside their scope")
    defined.difference_update(scope.nodes)


def _is_well_typed(node: Node) -> bool:
    """Whether the node's shape and dtype follow from those of its operands."""
    xs = node.operands
    if isinstance(node.op, ops.Elementwise) and not all(_broadcasts(x, node) for x in xs):
        return False
    match node.op, xs:
        case ops.Fill() | ops.Iota() | ops.Input() | ops.Constant() | ops.Fence() | Loop(), ():
            return True
        case (ops.Copy() | ops.Unary(), [_]) | (ops.Binary(), [_, _]):
            return True
        case ops.WithScalars(stages), [_]:
            return 1 <= len(stages) <= 2
        case ops.Bitcast(), [x]:
            return x.dtype.itemsize == node.dtype.itemsize
        case ops.Select(), [predicate, *cases]:
            return predicate.dtype.is_integer and len(cases) == 2 and _moves(node, *cases)
        case ops.StridedCopy(columns), _:
            pairs = list(zip(xs, columns, strict=True))
            fits = all(x.rows == node.rows and _end(*view) <= x.columns for x, view in pairs)
            return fits and _moves(node, *xs) and sum(length(d) for _, d in columns) == node.columns
        case ops.Window() as window, [x, *shift]:
            return _is_window(window, x, node, shift)
        case ops.UpdateWindow(window), [x, update, *shift]:
            return _is_window(window, x, update, shift) and _is_like(x, node)
        case ops.ReduceColumns(), [x]:
            return x.rows == node.rows and x.columns % node.columns == 0
        case ops.ReduceBlocks(), [x]:
            return node.shape2d == (block_height(x.rows), x.columns)
        case ops.ReduceRows(), [x]:
            return node.shape2d == (x.columns, 1) and max(x.shape2d) <= PARTITIONS
        case ops.ConcatFlat(runs), _:
            fits = all(sum(run) <= x.size for x, run in zip(xs, runs, strict=True))
            return fits and _moves(node, *xs) and sum(count for _, count in runs) == node.size
        case ops.OwnPart(window), [part]:
            return _is_window(window, node, part, [])
        case ops.Transpose(batch), [x]:
            return (x.columns, node.columns) == (batch * node.rows, batch * x.rows) and _moves(
                node, x
            )
        case ops.Reblock(), [x]:
            height = block_height(x.rows)
            is_even = (
                block_height(node.rows) == height and x.rows % height == node.rows % height == 0
            )
            return is_even and x.size == node.size and _moves(node, x)
        case ops.Exchange(), [x]:
            return node.shape2d == (x.rows, 2 * x.columns) and _moves(node, x)
        case ops.ByCore(), [_, _]:
            return _moves(node, *xs)
        case ops.Matmul(batch, transposes_x, stacks_rows), [x, y]:
            depth, rows = x.shape2d[::-1] if transposes_x else x.shape2d
            shape2d = (rows, y.columns // batch) if stacks_rows else (rows // batch, y.columns)
            return depth == y.rows and node.shape2d == shape2d and rows % batch == 0
        case ops.Largest(), [x]:
            return x.rows == node.rows and x.columns >= node.columns and node.columns % 8 == 0
        case ops.Scan(), [x]:
            return x.shape2d == node.shape2d
        case ops.Take(), [x, indices]:
            return _moves(node, x) and _broadcasts(indices, node)
        case ops.GatherRows(), [table, numbers]:
            return _moves(node, table) and numbers.shape2d == (node.rows, 1)
        case ops.ScatterRows(), [table, rows, numbers]:
            return _is_like(table, node) and _moves(node, rows) and numbers.size == rows.rows
        case Carry() as carry, ():
            return _is_like(carry.initial or node, node) and _is_like(carry.next_value, node)
        case LoopResult(carry), [Node(op=Loop(carries=carries))]:
            return carry in carries and _is_like(carry.node, node)
        case (ops.CallResult(), [Node(op=ops.Call())]) | (ops.RankEntry(), [_]):
            return True
    return isinstance(node.op, ops.Call | ops.HostCall)


def _broadcasts(x: Node, to: Node) -> bool:
    return x.rows in (to.rows, block_height(to.rows)) and x.columns in (to.columns, 1)


def _moves(node: Node, *sources: Node) -> bool:
    return all(source.dtype is node.dtype for source in sources)


def _is_like(x: Node, y: Node) -> bool:
    return x.shape2d == y.shape2d and x.dtype is y.dtype


def _end(offset: int, dims: AccessPattern) -> int:
    """One more than the last position that an access pattern visits."""
    return offset + 1 + sum((count - 1) * stride for count, stride in dims)


def _is_window(window: ops.Window, whole: Node, part: Node, shift: list[Node]) -> bool:
    fits = (
        _end(window.offset + window.core_step, window.row_dims + window.column_dims) <= whole.size
    )
    has_shape = part.shape2d == (length(window.row_dims), length(window.column_dims))
    return fits and has_shape and _moves(part, whole) and all(x.size == 1 for x in shift)
