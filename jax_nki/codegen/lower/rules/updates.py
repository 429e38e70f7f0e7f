"""Makes an update of part of an array conditional, without selecting between two whole arrays."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import JaxprEqn

from jax_nki.codegen.lower.parameters import unknown_parameter
from jax_nki.codegen.lower.rules.calls import scan_counts

# Any larger a part of its array, and reading the old values costs about as much as selecting.
_LARGEST_SHARE = 1 / 8


class Chain(NamedTuple):
    """A result that is the input at `source` after some updates, named by their results."""

    source: int
    updates: frozenset[Any]


def updates_in(found: Iterable[Chain]) -> frozenset[Any]:
    return frozenset().union(*(chain.updates for chain in found))


def _chains(jaxpr: Any) -> dict[int, Chain]:
    """By position, the results of a closed jaxpr that have a chain."""
    jaxpr = jaxpr.jaxpr
    known = {id(each): Chain(position, frozenset()) for position, each in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        for position, link in _links(equation).items():
            if before := known.get(id(equation.invars[link.source])):
                chain = Chain(before.source, before.updates | link.updates)
                known[id(equation.outvars[position])] = chain
    return {i: known[id(result)] for i, result in enumerate(jaxpr.outvars) if id(result) in known}


def _links(equation: JaxprEqn) -> dict[int, Chain]:
    """The same for one equation."""
    name, params = equation.primitive.name, equation.params
    if name in ("jit", "nki_apart"):
        return _chains(params["jaxpr"])
    if name == "scan":
        return carried_chains(params["jaxpr"], *scan_counts(equation))
    if name == "nki_loop":  # Its first result counts the steps.
        carried = carried_chains(params["body"], 1 + params["num_consts"], params["num_carry"])
        return {1 + position: chain for position, chain in carried.items()}
    if name == "nki_cond":  # Its first operand is the index.
        shared = shared_chains(params["branches"])
        return {position: Chain(1 + each.source, each.updates) for position, each in shared.items()}
    return {0: Chain(0, frozenset(equation.outvars))} if _is_small_update(equation) else {}


def carried_chains(body: Any, first: int, count: int) -> dict[int, Chain]:
    """By position, the carries that a step only updates or keeps. They are inputs from `first`."""
    found = _chains(body).items()
    return {i: chain for i, chain in found if i < count and chain.source == first + i}


def shared_chains(branches: Sequence[Any]) -> dict[int, Chain]:
    """By position, the results that every branch makes by updating the same operand, or keeps."""
    first, *others = map(_chains, branches)
    shared = {
        i: Chain(chain.source, updates_in([chain, *(each[i] for each in others)]))
        for i, chain in first.items()
        if all(i in each and each[i].source == chain.source for each in others)
    }
    # Two results from one operand would each get both chains' updates.
    return shared if len({chain.source for chain in shared.values()}) == len(shared) else {}


def _is_small_update(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name != "dynamic_update_slice" and (name != "scatter" or equation.params["update_jaxpr"]):
        return False
    if unknown_parameter(name, equation.params):  # `update_if` would lose it.
        return False
    types: list[Any] = [variable.aval for variable in equation.invars]
    part, whole = types[2 if name == "scatter" else 1].size, types[0].size
    is_symbolic = any(map(jax.export.is_symbolic_dim, (part, whole)))
    return not is_symbolic and 0 < part <= whole * _LARGEST_SHARE


def window_shape(numbers: Any, rank: int, updates: Sequence[int]) -> tuple[int, ...]:
    """What a scatter writes at each index, as a shape of its operand's `rank`."""
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    extents = (updates[axis] for axis in numbers.update_window_dims)
    return tuple(1 if axis in dropped else next(extents) for axis in range(rank))


def update_if(equation: JaxprEqn, active: Any, x: Any, *operands: Any) -> list[Any]:
    """One of a chain's updates, which writes the old values back unless the scalar `active`."""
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
