"""A `lax.while_loop`'s equation, as the functions from which to make another loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from jax import lax

from jax_nki.ops.control.jaxprs import split
from jax_nki.ops.control.loop import Values
from jax_nki.ops.control.rewriting import Rewriter


def while_parts(
    rewriter: Rewriter, operands: Sequence[Any], params: dict[str, Any]
) -> tuple[Callable[[Values], Any], Callable[[Values], Values], Values]:
    """The arguments of `while_loop`, with the jaxprs evaluated by `rewriter`."""
    cond_consts, body_consts, init = split(operands, params["cond_nconsts"], params["body_nconsts"])

    def test(carry: Values) -> Any:
        return rewriter.evaluate(params["cond_jaxpr"], *cond_consts, *carry)[0]

    def step(carry: Values) -> Values:
        return rewriter.evaluate(params["body_jaxpr"], *body_consts, *carry)

    if not params["cond_jaxpr"].out_avals[0].shape:
        return test, step, init

    # JAX has batched it: each lane has a condition, and the lanes lead every carry.
    def masked_step(carry: Values) -> Values:
        active = test(carry)

        def choose(new: Any, old: Any) -> Any:
            mask = lax.broadcast_in_dim(active, old.shape, range(active.ndim))
            return lax.select(mask, new, old)

        gated = [choose(value, lax.stop_gradient(value)) for value in carry]
        return list(map(choose, step(gated), carry))

    return lambda carry: test(carry).any(), masked_step, init
