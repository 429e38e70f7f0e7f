"""Finds the results of a jaxpr that are an input with only small parts overwritten.

Predication makes such an update conditional by writing the old values back, which is far cheaper
than selecting between two copies of the whole array.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_nki import compat
from jax_nki.jaxpr.calls import CallPrimitive, untraced_sources
from jax_nki.jaxpr.control_flow import LoopParams, cond_p, loop_p
from jax_nki.jaxpr.tracing import Arrays, avals_of

# If an update covers more of its array, reading the old values costs about as much as selecting.
_LARGEST_SHARE = 1 / 8


class UpdateChain(NamedTuple):
    """Says that a result is the input at position `source`, after zero or more updates.

    Each update is identified by the variable that its equation defines.
    """

    source: int
    updates: frozenset[Var] = frozenset()


Chains = dict[int, UpdateChain]  # By the position of the result.


def updates_in(chains: Iterable[UpdateChain]) -> frozenset[Var]:
    return frozenset().union(*(chain.updates for chain in chains))


def _chains(closed: ClosedJaxpr) -> Chains:
    jaxpr = closed.jaxpr
    found = {id(each): UpdateChain(position) for position, each in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        for position, link in _equation_chains(equation).items():
            if before := found.get(id(equation.invars[link.source])):
                chain = UpdateChain(before.source, before.updates | link.updates)
                found[id(equation.outvars[position])] = chain
    return {i: found[id(result)] for i, result in enumerate(jaxpr.outvars) if id(result) in found}


def _equation_chains(equation: JaxprEqn) -> Chains:
    primitive, params = equation.primitive, equation.params
    if compat.unknown_parameter(primitive.name, params) or untraced_sources(equation):
        return {}
    if primitive.name in ("copy", "pvary"):
        return {0: UpdateChain(0)}
    if isinstance(primitive, CallPrimitive):
        return _chains(primitive.callee(equation))
    if primitive.name == "jit":
        return _chains(params["jaxpr"])
    if primitive.name == "scan":
        return carried_chains(params["jaxpr"], *compat.scan_counts(equation))
    if primitive is loop_p:  # Its first result counts the steps.
        return {1 + i: chain for i, chain in loop_chains(LoopParams(**params)).items()}
    if primitive is cond_p:  # Its first operand is the index.
        shared = shared_chains(params["branches"])
        return {i: UpdateChain(1 + each.source, each.updates) for i, each in shared.items()}
    return {0: UpdateChain(0, frozenset(equation.outvars))} if is_small_update(equation) else {}


def carried_chains(body: ClosedJaxpr, first: int, count: int) -> Chains:
    """Finds the carries that a step only updates. They are `count` inputs, starting at `first`."""
    return {i: each for i, each in _chains(body).items() if i < count and each.source == first + i}


def loop_chains(loop: LoopParams) -> Chains:
    return carried_chains(loop.body, 1 + loop.num_consts, loop.num_carry)


def shared_chains(branches: Sequence[ClosedJaxpr]) -> Chains:
    """Finds the results that every branch makes by updating the same operand."""
    first, *others = map(_chains, branches)
    shared = {
        i: UpdateChain(chain.source, updates_in([chain, *(each[i] for each in others)]))
        for i, chain in first.items()
        if all(i in each and each[i].source == chain.source for each in others)
    }
    # If two results came from one operand, each would wrongly get the other's updates too.
    return shared if len({chain.source for chain in shared.values()}) == len(shared) else {}


def is_small_update(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name != "dynamic_update_slice" and (name != "scatter" or equation.params["update_jaxpr"]):
        return False
    types = avals_of(equation.invars)
    part, whole = types[2 if name == "scatter" else 1].size, types[0].size
    is_symbolic = any(map(jax.export.is_symbolic_dim, (part, whole)))
    return not is_symbolic and 0 < part <= whole * _LARGEST_SHARE


def window_shape(
    numbers: lax.ScatterDimensionNumbers, rank: int, updates: Sequence[int]
) -> tuple[int, ...]:
    """Returns the shape of what a scatter writes at each index, at its operand's `rank`."""
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    extents = (updates[axis] for axis in numbers.update_window_dims)
    return tuple(1 if axis in dropped else next(extents) for axis in range(rank))


def update_if(equation: JaxprEqn, active: Array, x: Array, *operands: Array) -> Arrays:
    """Applies one of a chain's updates if the scalar `active`, and else writes the old values."""
    if equation.primitive.name == "dynamic_update_slice":
        update, *starts = operands
        old = lax.dynamic_slice(x, starts, update.shape, allow_negative_indices=False)
        update = lax.select(active, update, old)
        return [lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)]
    (indices, update), params = operands, equation.params
    numbers = params["dimension_numbers"]
    window = window_shape(numbers, x.ndim, update.shape)
    old = lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), window, mode="clip")
    options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
    return [lax.scatter(x, indices, lax.select(active, update, old), numbers, **options)]
