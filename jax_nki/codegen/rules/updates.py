"""Makes an update of part of an array conditional, without selecting between two whole arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import JaxprEqn

# Any larger a part of its array, and reading the old values costs about as much as selecting.
_LARGEST_SHARE = 1 / 8


class Chain(NamedTuple):
    """A result that is the input at `source` after some updates, named by their results."""

    source: int
    updates: frozenset[Any]


def chains(jaxpr: Any) -> list[Chain | None]:
    """The chain behind each result of an open or closed jaxpr, where there is one."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    known = {id(each): Chain(position, frozenset()) for position, each in enumerate(jaxpr.invars)}
    for equation in jaxpr.eqns:
        links: Sequence[Chain | None] = ()
        if _is_small_update(equation):
            links = [Chain(0, frozenset(equation.outvars))]
        elif equation.primitive.name == "jit":
            links = chains(equation.params["jaxpr"])
        for result, link in zip(equation.outvars, links, strict=False):
            if link and (before := known.get(id(equation.invars[link.source]))):
                known[id(result)] = Chain(before.source, before.updates | link.updates)
    return [known.get(id(result)) for result in jaxpr.outvars]


def shared_chains(branches: Sequence[Any]) -> dict[int, Chain]:
    """By position, the results that every branch makes by updating the same operand, or keeps."""
    by_operand = {}
    for position, each in enumerate(zip(*map(chains, branches), strict=True)):
        if all(each) and len({chain.source for chain in each}) == 1:
            chain = Chain(each[0].source, frozenset().union(*(chain.updates for chain in each)))
            if chain.source in by_operand:  # Both results would see both chains' updates.
                return {}
            by_operand[chain.source] = position, chain
    return dict(by_operand.values())


def _is_small_update(equation: JaxprEqn) -> bool:
    name = equation.primitive.name
    if name != "dynamic_update_slice" and (name != "scatter" or equation.params["update_jaxpr"]):
        return False
    types: list[Any] = [variable.aval for variable in equation.invars]
    return bool(0 < types[2 if name == "scatter" else 1].size <= types[0].size * _LARGEST_SHARE)


def update_if(equation: JaxprEqn, active: Any, x: Any, *operands: Any) -> list[Any]:
    """One of a chain's updates, which writes the old values back unless the scalar `active`."""
    if equation.primitive.name == "dynamic_update_slice":
        update, *starts = operands
        old = lax.dynamic_slice(x, starts, update.shape, allow_negative_indices=False)
        update = lax.select(active, update, old)
        return [lax.dynamic_update_slice(x, update, starts, allow_negative_indices=False)]
    (indices, update), params = operands, equation.params
    numbers = params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    extents = (update.shape[axis] for axis in numbers.update_window_dims)
    window = tuple(1 if axis in dropped else next(extents) for axis in range(x.ndim))
    old = lax.gather(x, indices, lax.GatherDimensionNumbers(*numbers), window, mode="clip")
    options = {key: params[key] for key in ("indices_are_sorted", "unique_indices", "mode")}
    return [lax.scatter(x, indices, lax.select(active, update, old), numbers, **options)]
