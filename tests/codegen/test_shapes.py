"""Operations that move elements, against `lax`, on and across the edges of tiles."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import check
from jax import lax

import jax_nki

SHAPES = [(1,), (7,), (257,), (130, 200), (3, 515), (5, 1, 131), (4, 33, 6), (2, 3, 5, 47)]
CASES = [(shape, "float32") for shape in SHAPES]
CASES += [((131, 70), dtype) for dtype in ("int32", "bfloat16", "uint16", "int8", "bool")]


def distinct(shape, dtype):
    """Random bits where the type allows, since a move must keep them all."""
    rng = np.random.default_rng(0)
    if dtype in ("float32", "bfloat16"):
        x = rng.standard_normal(shape)
        x.flat[::5], x.flat[1::7] = np.nan, -np.inf
        return x.astype(jnp.dtype(dtype))
    return rng.integers(0, 2 if dtype == "bool" else 2**32, shape).astype(dtype)


def on_chip(x):
    """`x`, but computed, so that it is in SBUF if it fits and is no window of an input."""
    return ~~x if x.dtype.kind in "iub" else lax.max(x, x)


def from_both_memories(cases):
    computed = {(name, "computed"): lambda x, f=f: f(on_chip(x)) for name, f in cases.items()}
    return cases | computed


def moves(shape):
    rank, size = len(shape), int(np.prod(shape))
    cases = {
        order: lambda x, o=order: x.transpose(o) for order in itertools.permutations(range(rank))
    }
    cases |= {
        "flatten": lambda x: x.reshape(-1),
        "regroup": lambda x: on_chip(x.reshape(shape[::-1])),
        "regroup and use": lambda x: jnp.maximum(x.reshape(shape[::-1]), x.T),
        "transposed flatten": lambda x: lax.reshape(x, (size,), tuple(range(rank))[::-1]),
        "tile": lambda x: jnp.tile(x, (2,) * rank),
        "flip": jnp.flip,
    }
    for axis in range(rank + 1):
        cases["stack", axis] = lambda x, a=axis: jnp.stack([x, jnp.zeros_like(x), x], a)
        cases["repeat", axis] = lambda x, a=axis: jnp.expand_dims(x, a).repeat(19, a)
    for axis, n in enumerate(shape):
        padding = [(0, 0, 0)] * rank
        for low, high, interior in ((2, 3, 0), (-(n // 2), 1, 2), (130, -1, 1), (-n, 4, 0)):
            config = [*padding[:axis], (low, high, interior), *padding[axis + 1 :]]
            cases["pad", axis, low] = lambda x, c=config: lax.pad(x, x[(0,) * rank], c)
        for start, stop, step in ((n // 3, n, 1), (0, n, 3), (n - 1, n, 1)):
            cases["slice", axis, start, step] = lambda x, s=(start, stop, step, axis): (
                lax.slice_in_dim(x, *s)
            )
        cases["roll", axis] = lambda x, a=axis: jnp.roll(x, 2, a)
        cases["split", axis] = lambda x, a=axis, n=n: lax.split(x, (n // 2, n - n // 2), a)[1]
        cases["unstack", axis] = lambda x, a=axis: jnp.unstack(x, axis=a)[-1]
        cases["iota", axis] = lambda x, a=axis: lax.broadcasted_iota("uint32", shape, a)
        cases["spread", axis] = lambda x, a=axis: jnp.maximum(x, lax.slice_in_dim(x, 0, 1, axis=a))
    return cases


@pytest.mark.parametrize(("shape", "dtype"), CASES, ids=str)
def test_moves(shape, dtype):
    check(from_both_memories(moves(shape)), distinct(shape, dtype), ulps=0)


@pytest.mark.parametrize("chip", ["trn1", "trn3"])
def test_moves_on_other_chips(chip):
    with jax_nki.target(chip):
        check(from_both_memories(moves((130, 70))), distinct((130, 70), "float32"), ulps=0)


def test_empty_arrays_and_constants_inside():
    table = np.arange(12.0, dtype="f").reshape(3, 4)
    check(
        {
            "concatenate": lambda x: jnp.concatenate([x[:0], x, x[3:]]),
            "pad": lambda x: jnp.pad(x[:0], 1, constant_values=5),
            "sum": lambda x: x[:0].sum(0) + x[:0].prod(0),
            "all": lambda x: (x[:0] > 0).all(0),
            "dot": lambda x: x[:, :0] @ x[:0],
            "constant": lambda x: jax.jit(lambda y: y * table + np.ones((3, 4), "f"))(x),
            "same": lambda x: x,
            "same again": lambda x: x,
            "literal": lambda x: jnp.float32(3),
        },
        table + 1,
    )
