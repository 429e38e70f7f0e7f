"""Puts off adding up the devices' terms of a sum, so that one all-reduce serves for several.

A carry that a loop only adds to, such as a replicated weight's gradient, can hold each device's own
total. The devices then add those up once, after the loop.
"""

import collections
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Var

from jax_nki import compat
from jax_nki.codegen.spmd.annotation import annotate_p
from jax_nki.codegen.spmd.shards import Partial, Shard
from jax_nki.jaxpr.control_flow import LoopParams
from jax_nki.jaxpr.tracing import avals_of

_ADDITIONS = ("add", "add_any")


def count_uses(jaxpr: ClosedJaxpr) -> collections.Counter[Var]:
    atoms = (*(atom for each in jaxpr.eqns for atom in each.invars), *jaxpr.jaxpr.outvars)
    return collections.Counter(atom for atom in atoms if isinstance(atom, Var))


def accumulators(loop: LoopParams) -> list[bool]:
    """Masks the carries that are floats, to which a step does nothing but add."""
    uses, body = count_uses(loop.body), loop.body.jaxpr
    users = {x: each for each in body.eqns for x in each.invars if isinstance(x, Var)}
    tested = [False] * loop.num_carry
    if loop.cond:
        in_test = count_uses(loop.cond)
        tested = [x in in_test for x in loop.cond.jaxpr.invars[loop.num_consts :]]

    def is_accumulator(value: Var, result: object) -> bool:
        (aval,) = avals_of([value])
        while uses[value] == 1 and value in users:
            step = users[value]
            is_sum = step.primitive is annotate_p or step.primitive.name in _ADDITIONS
            if not is_sum or any(x.shape != aval.shape for x in avals_of(step.invars)):
                return False
            (value,) = step.outvars
        return value is result and uses[value] == 1 and jnp.issubdtype(aval.dtype, jnp.floating)

    carry = loop.split_operands(body.invars)[2]
    found = map(is_accumulator, carry, body.outvars)
    return [each and not is_tested for each, is_tested in zip(found, tested, strict=True)]


def as_accumulator(x: Array) -> Partial:
    """It has no axes yet, and takes those of the first terms that are added to it."""
    return Partial((), "add", x.dtype)


def applied_to_terms(equation: JaxprEqn, operands: Sequence[Shard]) -> Shard | None:
    """Applies a linear equation to each device's terms, if its operands have nothing else."""
    partials = [x.partial for x in operands if x.partial and x.partial.operator == "add"]
    if not partials or len(partials) < len(operands):
        return None
    if equation.primitive is lax.transpose_p:
        layout = tuple(operands[0].layout[dim] for dim in equation.params["permutation"])
        return Shard(compat.bind(equation, [operands[0].local])[0], layout, partials[0])
    if equation.primitive.name not in _ADDITIONS:
        return None
    (a, b), axes = operands, {each.axes for each in partials} - {()}
    if len(axes) > 1 or (a.layout, a.local.shape) != (b.layout, b.local.shape):
        return None
    # An accumulator keeps its own dtype, which may be narrower than the one that terms travel in.
    dtype = min(a.local.dtype, b.local.dtype, key=lambda each: each.itemsize)
    total = lax.add(a.local.astype(dtype), b.local.astype(dtype))
    return Shard(total, a.layout, partials[0]._replace(axes=next(iter(axes), ())))
