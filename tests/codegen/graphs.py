"""Builds the compiler's graphs by hand, for the tests of single passes."""

import contextlib

from jax_nki.codegen.graph import Carry, Loop, LoopResult, building, graph, ops, verify
from jax_nki.ir.chips import CHIPS, Target
from jax_nki.ir.dtypes import float32, int32


@contextlib.contextmanager
def new_graph(chip="trn2"):
    with building(Target(CHIPS[chip], 1)) as built:
        yield built
    verify(built)


def load(position, shape2d=(128, 128), dtype=float32):
    size = shape2d[0] * shape2d[1]
    tensor = graph().add(ops.Input(position), (), (1, size), dtype)
    return graph().add(ops.ConcatFlat(((0, size),)), [tensor], shape2d, dtype)


def unary(operator, x):
    return graph().add(ops.Unary(operator), [x], x.shape2d, x.dtype)


def binary(operator, x, y):
    return graph().add(ops.Binary(operator), [x, y], x.shape2d, x.dtype)


def transpose(x):
    return graph().add(ops.Transpose(), [x], x.shape2d[::-1], x.dtype)


def row_sums(x):
    return graph().add(ops.ReduceColumns("add"), [x], (x.rows, 1), x.dtype)


def repeat(trips, body, *initial, hoists=True):
    """A loop of so many trips. `body` maps the carries' nodes to their next values."""
    count = graph().add(ops.Fill(trips), (), (1, 1), int32)
    carries = [Carry(x) for x in initial]
    with graph().inside(hoists=hoists) as scope:
        for carry, x in zip(carries, initial, strict=True):
            carry.node = graph().append(carry, (), x.shape2d, x.dtype)
        for carry, x in zip(carries, body(*(each.node for each in carries)), strict=True):
            carry.next_value = x
    loop = graph().append(Loop(scope, carries, count, None))
    return [graph().append(LoopResult(c), [loop], c.node.shape2d, c.node.dtype) for c in carries]
