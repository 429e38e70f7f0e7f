"""Which nodes share a pass over the tiles, and in what order the groups come."""

from codegen.graphs import binary, load, new_graph, repeat, row_sums, transpose, unary

from jax_nki.codegen.graph import ops
from jax_nki.codegen.plan.fusion import Schedule


def groups(graph):
    """The nodes of each top-level group, less the loads."""
    found = (group.nodes for group in Schedule(graph).groups[graph.top])
    return [nodes for nodes in found if not isinstance(nodes[0].op, ops.Input | ops.ConcatFlat)]


def test_a_reduction_fuses_with_what_it_reads_but_not_with_what_reads_it():
    with new_graph() as graph:
        exp = unary("exp", load(0))
        total = row_sums(exp)
        graph.outputs = [scaled := binary("multiply", exp, total)]
    assert groups(graph) == [[exp, total], [scaled]]


def test_work_on_another_shape_does_not_interrupt_a_step():
    with new_graph() as graph:
        x, y = load(0), load(1, (4, 8))
        first, other = unary("exp", x), transpose(y)
        graph.outputs = [second := unary("tanh", first), other]
    assert groups(graph) == [[other], [first, second]]


def test_a_strided_copy_waits_for_all_of_its_operand():
    with new_graph() as graph:
        exp = unary("exp", load(0))
        op = ops.StridedCopy(((0, ((2, 1), (64, 2))),))
        shuffled = graph.add(op, [exp], exp.shape2d, exp.dtype)
        graph.outputs = [total := binary("add", shuffled, exp)]
    assert groups(graph) == [[exp], [shuffled, total]]


def test_a_fence_ends_a_step():
    with new_graph() as graph:
        exp = unary("exp", load(0))
        graph.fence()
        graph.outputs = [tanh := unary("tanh", exp)]
    assert groups(graph) == [[exp], [tanh]]


def test_dead_nodes_have_no_step():
    with new_graph() as graph:
        transpose(unary("exp", x := load(0)))
        graph.outputs = [tanh := unary("tanh", x)]
    assert groups(graph) == [[tanh]]


def test_other_readers_go_before_a_loop_that_may_overwrite_its_initial_value():
    with new_graph() as graph:
        x, w = load(0), load(1)
        exp = unary("exp", x)
        (final,) = repeat(2, lambda c: [binary("add", c, w)], x)
        graph.outputs = [exp, final]
    order = [nodes[0] for nodes in groups(graph)]
    assert order.index(exp) < order.index(final.operands[0])
    assert Schedule(graph).captured == {w}
