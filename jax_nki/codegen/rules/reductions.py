"""Rules for reductions, running totals and `dot_general`."""

from __future__ import annotations

import functools
import operator

import numpy as np

from jax_nki.codegen.algebra import arrays, floats, indexing, reductions
from jax_nki.codegen.algebra.arrays import Array, elementwise, without
from jax_nki.codegen.algebra.integers import widened
from jax_nki.codegen.rules.elementwise import convert
from jax_nki.codegen.rules.registry import Section, rule
from jax_nki.codegen.rules.walk import Site
from jax_nki.ir.dtypes import float32

_ON_BOOLS = {"bitwise_and": "minimum", "bitwise_or": "maximum"}
_NOTE = "Floats accumulate in float32; integers are exact, and wrap."


def _reduce(op: str, site: Site, x: Array) -> Array:
    if site.result.dtype == np.bool_:
        op = _ON_BOOLS.get(op, op)
        if not x.size:
            return arrays.full(site.shape, op == "minimum", x.dtype)
    return reductions.reduce(op, x, list(map(int, site.params["axes"])))


def _running(op: str, site: Site, x: Array) -> Array:
    axis = site.params["axis"]
    flipped = [axis] if site.params["reverse"] else []
    x = indexing.reverse(x, flipped)
    if op == "logaddexp":
        wide = reductions.running_by_doubling(floats.logaddexp, -np.inf, convert(x, float32), axis)
        return indexing.reverse(convert(wide, x.dtype), flipped)
    return indexing.reverse(reductions.running(op, x, axis), flipped)


def _position(op: str, site: Site, x: Array) -> Array:
    (axis,) = site.params["axes"]
    return convert(reductions.position_of_extreme(op, x, axis), site.dtype)


for _name, _op in {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}.items():
    rule(f"reduce_{_name}", Section.REDUCTIONS, _NOTE)(functools.partial(_reduce, _op))
    rule(f"cum{_name}", Section.REDUCTIONS, _NOTE)(functools.partial(_running, _op))
rule("cumlogsumexp", Section.REDUCTIONS, _NOTE)(functools.partial(_running, "logaddexp"))
for _name in ("and", "or", "xor"):
    rule(f"reduce_{_name}", Section.REDUCTIONS)(functools.partial(_reduce, f"bitwise_{_name}"))
for _name, _op in {"argmax": "maximum", "argmin": "minimum"}.items():
    _note = "The first of equals, or the first NaN."
    rule(_name, Section.REDUCTIONS, _note)(functools.partial(_position, _op))


@rule("top_k", Section.REDUCTIONS, "Takes `k` passes over the array. The first of equals leads.")
def _top_k(site: Site, x: Array) -> list[Array]:
    return list(indexing.largest(x, site.shape[site.params["axis"]], site.params["axis"]))


@rule(
    "dot_general",
    Section.REDUCTIONS,
    "Floats accumulate in float32, whatever `precision` says. Integers are exact, but do not use "
    "the tensor engine.",
)
def _dot_general(site: Site, x: Array, y: Array) -> Array:
    if not x.size:
        return arrays.full(site.shape, 0, site.dtype)
    contracted, batch = site.params["dimension_numbers"]
    # Both operands are broadcast to the result's axes, followed by the contracted ones.
    shape = (*site.shape, *(x.shape[axis] for axis in contracted[0]))
    inner = tuple(range(len(site.shape), len(shape)))
    free = iter(range(len(batch[0]), len(site.shape)))

    def placed(operand: Array, side: int) -> Array:
        shared = (*batch[side], *contracted[side])
        axes = dict(zip(shared, (*range(len(batch[0])), *inner), strict=True))
        axes |= {axis: next(free) for axis in without(range(len(operand.shape)), shared)}
        return arrays.relabel(operand, shape, axes)

    x, y = placed(x, 0), placed(y, 1)
    if site.result.dtype == np.bool_:
        return reductions.reduce("maximum", elementwise(operator.and_, x, y), inner)
    if site.dtype.is_integer:
        x, y = (elementwise(widened, convert(each, site.dtype)) for each in (x, y))
        total = reductions.reduce("add", elementwise(operator.mul, x, y), inner)
    else:
        x, y = (convert(each, float32) if each.dtype.is_integer else each for each in (x, y))
        total = arrays.reshape(reductions.contract(x, y, inner), site.shape)
    return convert(total, site.dtype)
