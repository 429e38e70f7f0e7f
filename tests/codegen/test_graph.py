"""The graph: what building it optimises, what the verifier refuses, and how it prints."""

import math

import pytest
from codegen.graphs import binary, load, new_graph, repeat, row_sums, transpose, unary

from jax_nki.codegen.graph import format_graph, ops
from jax_nki.codegen.graph.verifier import InvalidGraphError
from jax_nki.ir.dtypes import bfloat16, float32, int32
from jax_nki.ir.errors import Location


def test_equal_nodes_are_shared():
    with new_graph():
        x, y = load(0), load(1)
        assert binary("add", x, y) is binary("add", x, y)
        assert binary("add", x, y) is not binary("subtract", x, y)
        assert binary("subtract", x, y) is not binary("subtract", y, x)


def test_constants_are_compared_by_their_bits():
    assert ops.Fill(0.0) != ops.Fill(-0.0)
    assert ops.Fill(math.nan) == ops.Fill(math.inf - math.inf)


def test_operations_with_the_same_attributes_differ_by_class():
    assert ops.ReduceColumns("add") != ops.ReduceBlocks("add")
    assert ops.Copy() != ops.Bitcast()


@pytest.mark.parametrize(("hoists", "depths"), [(True, [0, 1, 2]), (False, [2, 2, 2])])
def test_a_node_goes_in_the_outermost_scope_that_has_its_operands(hoists, depths):
    found = []

    def outer(a):
        def inner(b):
            found.extend(unary("exp", each) for each in (x, a, b))
            return [found[-1]]

        return repeat(2, inner, a, hoists=hoists)

    with new_graph() as graph:
        graph.outputs = repeat(2, outer, x := load(0))
    assert [node.scope.depth for node in found] == depths


@pytest.mark.parametrize(("chip", "depth"), [("trn1", 1), ("trn3", 0)])
def test_an_invariant_too_large_for_the_chip_is_recomputed(chip, depth):
    shape2d = 128, 18 << 10  # 72 KiB a partition.
    sums = []

    def body(c):
        sums.append(binary("add", c, graph.add(ops.Iota(1, 1), (), shape2d, float32)))
        return sums

    with new_graph(chip) as graph:
        graph.outputs = repeat(2, body, load(0, shape2d))
    assert sums[0].operands[1].scope.depth == depth


def test_only_what_an_output_needs_is_live():
    with new_graph() as graph:
        x, y = load(0), load(1)
        kept, dropped = repeat(2, lambda a, b: [unary("exp", a), binary("add", a, b)], x, y)
        graph.outputs = [kept]
    assert {x, kept} <= graph.live_nodes() and not {y, dropped} & graph.live_nodes()


FAULTS = {
    "no broadcast": (ops.Binary("add"), [(200, 8), (200, 4)], (200, 8), float32),
    "not one block": (ops.Binary("add"), [(200, 8), (128, 8)], (200, 8), float32),
    "too few operands": (ops.Binary("add"), [(8, 8)], (8, 8), float32),
    "bitcast to another size": (ops.Bitcast(), [(8, 8)], (8, 8), bfloat16),
    "transpose that casts": (ops.Transpose(), [(8, 4)], (4, 8), int32),
    "transpose that does not": (ops.Transpose(), [(8, 4)], (8, 4), float32),
    "uneven runs": (ops.ReduceColumns("add"), [(8, 8)], (8, 3), float32),
    "unequal depths": (ops.Matmul(1), [(8, 4), (6, 5)], (4, 5), float32),
    "run past the end": (ops.ConcatFlat(((60, 8),)), [(8, 8)], (1, 8), float32),
    "columns past the end": (ops.StridedCopy(((2, ((4, 2),)),)), [(8, 8)], (8, 4), float32),
    "window past the end": (ops.Window(9, ((7, 8),), ((8, 1),)), [(8, 8)], (7, 8), float32),
    "empty": (ops.Fill(0.0), [], (0, 8), float32),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_verifier_refuses_ill_typed_nodes(fault):
    op, shapes, shape2d, dtype = FAULTS[fault]
    with pytest.raises(InvalidGraphError, match=r"model\.py:7"), new_graph() as graph:
        operands = [load(position, shape) for position, shape in enumerate(shapes)]
        graph.location = Location("model.py", 7)
        graph.add(op, operands, shape2d, dtype)


def test_the_verifier_refuses_a_value_that_escapes_its_loop():
    inside = []
    with pytest.raises(InvalidGraphError, match="outside"), new_graph() as graph:
        repeat(2, lambda c: inside.append(unary("exp", c)) or inside, load(0))
        graph.outputs = inside


def test_the_verifier_refuses_a_carry_that_changes_shape():
    with pytest.raises(InvalidGraphError, match="Carry"), new_graph():
        repeat(2, lambda c: [transpose(c)], load(0, (4, 8)))


def test_printing():
    with new_graph() as graph:
        x = load(0, (4, 8))
        unary("tanh", x)
        graph.location = Location("/home/model.py", 7)
        graph.outputs = repeat(3, lambda c: [binary("add", c, row_sums(x))], x)
    assert format_graph(graph).splitlines() == [
        "%0: float32[1, 32] = Input(position=0)",
        "%1: float32[4, 8] = ConcatFlat(runs=((0, 32),)) %0",
        "%2: int32[1, 1] = Fill(value=3)  # model.py:7",
        "%3: float32[4, 1] = ReduceColumns(operator='add') %1  # model.py:7",
        "repeat %2:",
        "  %4: float32[4, 8] = Carry(initial=%1)  # model.py:7",
        "  %5: float32[4, 8] = Binary(operator='add') %4, %3  # model.py:7",
        "  %4 <- %5",
        "%6: float32[4, 8] = LoopResult(%4)  # model.py:7",
        "return %6",
    ]
