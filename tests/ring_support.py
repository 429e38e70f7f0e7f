"""What the ring tests share: the ways to run an op, and each op's meaning without collectives."""

import contextlib
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jax_nki
from jax_nki.backends.world import ring_order
from jax_nki.modes import Mode, current_mode

FLOATS = (np.float32, jnp.bfloat16, np.float16)
MODES = {
    "reference": Mode(ring_seed=3),
    "lnc1": Mode(simulate=True, ring_seed=1, lnc=1),
    "lnc2": Mode(simulate=True, ring_seed=2, lnc=2),
}


@contextlib.contextmanager
def running_as(name, **changes):
    """The reference or a simulated kernel; on shuffled rings, unless `ring_seed=None`."""
    with Mode(**vars(MODES[name]) | changes).restored():
        yield
    jax_nki.check_faults()


in_every_mode = pytest.mark.parametrize("mode", MODES)


def from_predecessor(x, channel=0, hops=1):
    """`x[ranks, ...]` after some hops of the ring that is in force."""
    order = ring_order(len(x), channel, current_mode().ring_seed)
    return x[np.array([order[(order.index(rank) - hops) % len(x)] for rank in range(len(x))])]


def on_every_rank(value, ranks):
    return jnp.broadcast_to(value, (ranks, *value.shape))


def whole_numbers(random, shape, dtype=np.float32, most=3):
    """Values whose sums and products are exact in float32, so that their order cannot matter."""
    return random.integers(-most, most + 1, shape).astype(dtype)


def assert_same(found, expected):
    """Equal pytrees, in structure, shapes, dtypes and values."""

    def check(path, got, wanted):
        got, wanted, where = np.asarray(got), np.asarray(wanted), jax.tree_util.keystr(path)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), where
        np.testing.assert_array_equal(got.astype(np.float64), wanted.astype(np.float64), where)

    jax.tree.map_with_path(check, found, expected)


def assert_close(found, expected):
    check = functools.partial(np.testing.assert_allclose, rtol=1e-5, atol=1e-5, equal_nan=False)
    jax.tree.map(check, found, expected)


class Op(NamedTuple):
    """`ours` takes one rank's arrays, and `model` those of all the ranks, stacked."""

    ours: Callable
    model: Callable
    shapes: tuple

    def arguments(self, random, ranks, lead=()):
        return tuple(whole_numbers(random, (ranks, *lead, *shape)) for shape in self.shapes)


def every_op(axis, n):
    """Each op over `axis`, which has `n` ranks."""
    ops = {
        "permute": Op(lambda x: jax_nki.ring_permute(x, axis), from_predecessor, ((2, 3),)),
        "all_gather": Op(
            lambda x: jax_nki.ring_all_gather(x, axis, channels=2),
            lambda x: on_every_rank(x, n),
            ((2, 3),),
        ),
        "all_gather_matmul": Op(
            lambda x, w: jax_nki.all_gather_matmul(x, w, axis),
            lambda x, w: jnp.einsum("mk,rkp->rmp", x.reshape(-1, 3), w),
            ((2, 3), (3, 5)),
        ),
        "matmul_reduce_scatter": Op(
            lambda x, w: jax_nki.matmul_reduce_scatter(x, w, axis),
            lambda x, w: jnp.einsum("rmk,rkp->mp", x, w).reshape(n, 2, 5),
            ((2 * n, 3), (3, 5)),
        ),
    }
    for op, pairwise, reduce in (
        ("add", jnp.add, jnp.sum),
        ("min", jnp.minimum, jnp.min),
        ("max", jnp.maximum, jnp.max),
    ):
        ops[f"permute_reduce {op}"] = Op(
            functools.partial(jax_nki.ring_permute_reduce, axis_name=axis, op=op),
            lambda x, y, pairwise=pairwise: from_predecessor(pairwise(x, y)),
            ((7,), (7,)),
        )
        ops[f"reduce_scatter {op}"] = Op(
            functools.partial(jax_nki.ring_reduce_scatter, axis_name=axis, op=op, channels=2),
            functools.partial(reduce, axis=0),
            ((n, 5),),
        )
        ops[f"all_reduce {op}"] = Op(
            functools.partial(jax_nki.ring_all_reduce, axis_name=axis, op=op),
            lambda x, reduce=reduce: on_every_rank(reduce(x, axis=0), n),
            ((7,),),
        )
    return ops


def together(ops, transform=lambda function: function):
    """`ours` and `model` for several ops, from a dict of arguments, so that one jit holds all."""
    return tuple(
        lambda arguments, side=side: {
            name: transform(getattr(op, side))(*arguments[name]) for name, op in ops.items()
        }
        for side in ("ours", "model")
    )


def arguments_for(ops, ranks, seed=0, lead=()):
    random = np.random.default_rng(seed)
    return {name: op.arguments(random, ranks, lead) for name, op in ops.items()}


def without_min(ops):
    """For slow tests, where `min` would take the same path as `max`."""
    return {name: op for name, op in ops.items() if not name.endswith("min")}
