"""`vmap` of a branch is one branch if the lanes agree, and otherwise all of them."""

from __future__ import annotations

import functools
from typing import Any

import jax
from jax import lax
from jax.interpreters import batching

from jax_nki.codegen.lower.rules.updates import shared_chains
from jax_nki.modes import Mode
from jax_nki.ops.control.apart import Lanes, bind_apart
from jax_nki.ops.control.branch import Branches, as_functions, cond_p, selected, switch
from jax_nki.ops.control.idling import evaluate_if, may_idle
from jax_nki.ops.control.jaxprs import batched_outputs, either, lanes_first, over_lanes
from jax_nki.ops.sharding import vary, varying_axes


def _batch(axis: Any, operands: Any, dims: Any, *, branches: Branches, mode: Mode, **_: Any) -> Any:
    operands, mapped = lanes_first(operands, dims)
    with mode.restored():
        if mapped[0]:
            every = [True] * len(branches[0].out_avals)
            lanes = Lanes(cond_p, {"branches": branches, "mode": mode}, axis, mapped, every)
            choose = _one_of_all if may_idle(branches, axis) else selected
            batched = lanes.over(functools.partial(choose, branches=branches))
            return bind_apart(batched, lanes, operands), [0] * len(every)
        outputs = functools.reduce(either, (batched_outputs(b, mapped[1:], axis) for b in branches))
        functions = [over_lanes(f, axis, mapped[1:], outputs) for f in as_functions(branches)]
        results = switch(operands[0], functions, operands[1:], mode)
    return results, [0 if each else None for each in outputs]


def _one_of_all(index: Any, *args: Any, branches: Branches) -> list[Any]:
    """A lane's results. An array that the branches only update passes through each in turn."""
    operands, cases = list(args), []
    kept = shared_chains(branches)
    for number, branch in enumerate(branches):
        cases.append(evaluate_if(index == number, branch, operands, kept.values()))
        for position, chain in kept.items():
            operands[chain.source] = cases[-1][position]
    axes = varying_axes(jax.typeof(index))
    return [
        vary(results[-1], axes) if position in kept else lax.select_n(index, *results)
        for position, results in enumerate(zip(*cases, strict=True))
    ]


batching.fancy_primitive_batchers[cond_p] = _batch
