"""Sees a jaxpr as *sites*: the places where it must be decided whether, and how, to split.

A site is an equation, or one value as it passes into or out of a loop, a branch or the kernel.
Costs are in elements that an engine or DMA processes, as in `control_costs.py`.
"""

import dataclasses
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_nki.codegen import tuning
from jax_nki.codegen.control_costs import products_work
from jax_nki.codegen.lower.limits import own_instructions, tiles
from jax_nki.codegen.lower.narrowing import is_wide
from jax_nki.codegen.lower.registry import RULES, Section, Trait, has_trait
from jax_nki.codegen.partition.halves import halving_ways, has_halves
from jax_nki.codegen.ways import Split, Way
from jax_nki.ir.chips import PARTITIONS, SATURATING_BYTES
from jax_nki.jaxpr.control_flow import LoopParams, cond_p, constant_count, loop_p
from jax_nki.jaxpr.tracing import Atom, avals_of

_COMBINING = 1.25  # Partial results take longer to combine than halves do to join.


class Value(NamedTuple):
    """A variable in one place. Two loops may share their inputs, so `scope` tells them apart."""

    variable: Var | None
    scope: Hashable
    runs: float  # About how often it is computed.

    @property
    def join_cost(self) -> float:
        """What it costs for both cores to get all of it, if it is split."""
        assert self.variable is not None
        return self.runs * (tuning.EXCHANGE_WORK + 2 * avals_of([self.variable])[0].size)


@dataclasses.dataclass(eq=False)
class Site:
    """A choice among `savings`, which has each way and the cost that it saves, or of none.

    Attributes:
      key: What `key_of` gives for it.
      runs: About how often it runs.
    """

    key: Hashable
    operands: Sequence[Value]
    results: Sequence[Value]
    savings: dict[Way, float]
    runs: float

    def gain(self, way: Way) -> float:
        """The saving, less the cost of combining the cores' partial results."""
        return self.savings[way] - (_COMBINING * self.results[0].join_cost if way.combines else 0)


def key_of(equation: JaxprEqn | None, role: str = "", position: int = 0) -> Hashable:
    """Names an equation, an "operand" or "result" of a loop or branch, or a kernel's "result"."""
    return id(equation), role, position


class _Scope(NamedTuple):
    name: Hashable
    runs: float

    def value(self, atom: Atom) -> Value:
        return Value(atom if isinstance(atom, Var) else None, *self)


def find_sites(jaxpr: ClosedJaxpr) -> list[Site]:
    top = _Scope(None, 1)
    outputs = [
        _passage(key_of(None, "result", i), [(top, atom)], [], is_copied=True)
        for i, atom in enumerate(jaxpr.jaxpr.outvars)
    ]
    return [*_sites(jaxpr, top), *outputs]


def _sites(jaxpr: ClosedJaxpr, scope: _Scope) -> Iterator[Site]:
    for equation in jaxpr.eqns:
        if equation.primitive is loop_p:
            yield from _loop_sites(equation, scope)
        elif equation.primitive is cond_p:
            yield from _branch_sites(equation, scope)
        else:
            operands, results = (
                list(map(scope.value, x)) for x in (equation.invars, equation.outvars)
            )
            savings = {way: scope.runs * saving for way, saving in _good_ways(equation).items()}
            yield Site(key_of(equation), operands, results, savings, scope.runs)


_End = tuple[_Scope, Atom]


def _passage(
    key: Hashable, sources: list[_End], targets: list[_End], *, is_copied: bool = False
) -> Site:
    """One value under several names. Some may be stacks of it, with one more axis."""
    types = avals_of(atom for _, atom in sources + targets)
    row, runs = (
        min(types, key=lambda aval: aval.ndim),
        min(scope.runs for scope, _ in sources + targets),
    )
    savings = {}
    for axis in range(0 if is_wide(row) else row.ndim):
        splits = tuple(axis + aval.ndim - row.ndim for aval in types)
        way = Way(splits[: len(sources)], splits[len(sources) :])
        if has_halves(way, types):
            copied = max(zip(types, splits, strict=True), key=lambda pair: pair[0].size)
            savings[way] = is_copied * runs * (_work(copied[0], None) - _work(*copied))
    operands, results = ([scope.value(atom) for scope, atom in ends] for ends in (sources, targets))
    return Site(key, operands, results, savings, runs)


def _loop_sites(equation: JaxprEqn, outer: _Scope) -> Iterator[Site]:
    loop, count = LoopParams(**equation.params), constant_count(equation)
    runs = outer.runs * (tuning.LIKELY_TRIPS if count is None else max(count, 1))
    body, test = _Scope((id(equation), "body"), runs), _Scope((id(equation), "cond"), runs)
    inputs, outputs = loop.body.jaxpr.invars, loop.body.jaxpr.outvars
    tested = loop.cond.jaxpr.invars if loop.cond else []
    for i in range(1, len(inputs)):
        sources: list[_End] = [(outer, equation.invars[i])]
        targets: list[_End] = [(body, inputs[i]), *((test, x) for x in tested[i - 1 : i])]
        if is_carry := 0 <= (carry := i - 1 - loop.num_consts) < loop.num_carry:
            sources.append((body, outputs[carry]))
            targets.append((outer, equation.outvars[1 + carry]))
        yield _passage(key_of(equation, "operand", i), sources, targets, is_copied=is_carry)
    for i in range(loop.num_carry, len(outputs)):
        key, stack = key_of(equation, "result", 1 + i), equation.outvars[1 + i]
        yield _passage(key, [(body, outputs[i])], [(outer, stack)], is_copied=True)
    for jaxpr, scope in zip(loop.jaxprs, (body, test), strict=False):
        yield from _sites(jaxpr, scope)


def _branch_sites(equation: JaxprEqn, outer: _Scope) -> Iterator[Site]:
    branches = equation.params["branches"]
    inner = [(_Scope((id(equation), i), outer.runs), each) for i, each in enumerate(branches)]
    for i, atom in enumerate(equation.invars[1:]):
        targets: list[_End] = [(scope, each.jaxpr.invars[i]) for scope, each in inner]
        yield _passage(key_of(equation, "operand", 1 + i), [(outer, atom)], targets)
    for i, variable in enumerate(equation.outvars):
        sources: list[_End] = [(scope, each.jaxpr.outvars[i]) for scope, each in inner]
        yield _passage(key_of(equation, "result", i), sources, [(outer, variable)])
    for scope, each in inner:
        yield from _sites(each, scope)


def _work(aval: ShapedArray, axis: Split) -> float:
    """The cost of one pass over a core's part of an array."""
    share = 1.0 if axis is None else 0.5
    if axis is not None and aval.size * aval.dtype.itemsize > PARTITIONS * tuning.WIDE_BYTES:
        # It is likely to be in HBM, where a shorter run takes DMA no less time.
        run = math.prod(aval.shape[axis:]) * aval.dtype.itemsize
        share = min(max(SATURATING_BYTES / run, share), 1.0)
    return max(share * aval.size, PARTITIONS * tuning.INSTRUCTION_CYCLES)


def _good_ways(equation: JaxprEqn) -> dict[Way, float]:
    """Leaves out any way that saves far less than another, as a batch's halves do on weights.

    A neighbour that wanted it would otherwise rule the better way out.
    """
    savings = {way: _saving(equation, way) for way in halving_ways(equation)}
    least = max(savings.values(), default=0) / 2 - tuning.EXCHANGE_WORK
    return {way: saving for way, saving in savings.items() if saving >= least}


def _saving(equation: JaxprEqn, way: Way) -> float:
    types, splits = avals_of([*equation.invars, *equation.outvars]), way.operands + way.results
    if RULES[equation.primitive.name].section is Section.SHAPES:
        return 0.0  # Most only relabel axes.
    pairs = list(zip(types, splits, strict=True))
    if has_trait(equation, Trait.INDEXES):  # Only the part that is read or written counts.
        pairs = [pair for pair in pairs if pair[0].size != types[0].size] or pairs
    whole = max(_work(aval, None) for aval, _ in pairs)
    half = max(_work(*pair) for pair in pairs)
    if equation.primitive.name == "dot_general":
        work = products_work(equation)
        saving = max(whole, work) - max(half, work / 2)
    else:
        passes = own_instructions(equation) / max(tiles([*equation.invars, *equation.outvars]), 1)
        saving = (whole - half) * max(passes, 1)
    return saving
