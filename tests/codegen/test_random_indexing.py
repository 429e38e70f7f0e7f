"""Random gathers, scatters and changes of layout, large enough to need every partition."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen.bodies import choose
from codegen_support import check
from jax import lax

SIZES = [2, 2, 3, 4, 5, 8, 12, 16, 33, 64, 131, 256, 300, 1100, 2053, 9001, 12288, 40000]
DTYPES = ["float32", "float32", "float32", "bfloat16", "int32", "uint32", "int8", "bool"]


def random_shape(rng, most, rank):
    shape = []
    for left in range(rank, 0, -1):
        options = [n for n in [1, *SIZES] if n * math.prod(shape) * 2 ** (left - 1) <= most]
        shape.append(choose(rng, (options[-2:] if left == 1 else options) or [1]))
    return tuple(map(int, rng.permutation(shape)))


def random_array(rng, shape, dtype):
    """Sums of these round in no order, even in bfloat16, unless hundreds meet."""
    if dtype in ("float32", "bfloat16"):
        x = rng.integers(-1, 2, shape).astype(np.float32)
        x.flat[rng.integers(0, x.size, 3)] = np.nan, np.inf, -np.inf
        return x.astype(jnp.dtype(dtype))
    return rng.integers(0, 2 if dtype == "bool" else 2**32, shape).astype(dtype)


def computed(x):
    return ~x if x.dtype.kind in "iub" else -x


def random_key(rng, shape, most):
    """A function from a list of arrays of indices to an index, and that list."""
    counts = random_shape(rng, choose(rng, [6, 200, 3000]), int(rng.integers(1, 3)))
    parts, arrays, size = [], [], math.prod(counts)
    for n in shape:
        kind = choose(rng, ["ids", "ids", "all", "step", "arange"])
        if kind == "ids" or size * n > most:
            varies = [count if rng.integers(3) else 1 for count in counts]
            low, high = choose(rng, [(0, n), (-n - 2, n + 2), (0, min(n, 9))])
            parts.append(len(arrays))
            arrays.append(rng.integers(low, high, varies).astype(np.int32))
        elif kind == "arange":
            parts.append("arange")
        else:
            step = 1 if kind == "all" else int(choose(rng, [2, 3, -1, -2]))
            parts.append(slice(None if step < 0 or kind == "all" else n // 5, None, step))
            size *= n

    def key(ids):
        counter = jnp.arange(counts[-1])
        return tuple(counter if p == "arange" else ids[p] if type(p) is int else p for p in parts)

    return key, arrays


def check_indexing(seed, most=70_000):
    rng = np.random.default_rng(seed)
    dtype, mode = choose(rng, DTYPES), choose(rng, ["clip", "fill"])
    shape = random_shape(rng, most, int(rng.integers(1, 4)))
    key, ids = random_key(rng, shape, 2 * most)
    x = random_array(rng, shape, dtype)
    updates = random_array(rng, jax.eval_shape(lambda x: x[key(ids)], x).shape, dtype)
    # bfloat16 is summed in float32 here, and by XLA in bfloat16.
    op = choose(
        rng, ["max", "min", *["add", "add", "multiply"] * (dtype not in ("bfloat16", "bool"))]
    )

    def update(name):
        return lambda x, u, *ids: getattr(computed(x).at[key(ids)], name)(computed(u), mode=mode)

    cases = {name: update(name) for name in ("set", op)}
    cases["get"] = lambda x, u, *ids: computed(x).at[key(ids)].get(mode=mode)
    check(cases, x, updates, *ids, ulps=0)


def check_windows(seed, most=70_000):
    rng = np.random.default_rng(seed)
    dtype = choose(rng, [each for each in DTYPES if each != "bool"])
    lanes, *shape = random_shape(rng, most, int(rng.integers(2, 4)))
    x = random_array(rng, (lanes, *shape), dtype)
    window = [int(choose(rng, [1, n, rng.integers(1, n + 1), min(n, 3)])) for n in shape]
    starts = rng.integers(-3, np.add(shape, 3), (lanes, len(shape))).astype(np.int32)
    updates = random_array(rng, (lanes, *window), dtype)

    def read(x, at):
        return lax.dynamic_slice(computed(x), list(at), window)

    def write(x, u, at):
        return lax.dynamic_update_slice(computed(x), computed(u), list(at))

    def add(x, u, at):
        axes = tuple(range(x.ndim))
        numbers = lax.ScatterDimensionNumbers(tuple(axis + 1 for axis in axes), (), axes)
        return lax.scatter_add(computed(x), at, computed(u), numbers, mode="drop")

    cases = {
        "read": lambda x, u, at: read(x[0], at[0]),
        "write": lambda x, u, at: write(x[0], u[0], at[0]),
        "read each": lambda x, u, at: jax.vmap(read)(x, at),
        "write each": lambda x, u, at: jax.vmap(write)(x, u, at),
        "read one often": lambda x, u, at: jax.vmap(read, (None, 0))(x[0], at),
    }
    if dtype != "bfloat16":
        cases["add to one"] = lambda x, u, at: add(x[0], u, at)
    check(cases, x, updates, starts, ulps=0)


def check_layouts(seed, most=150_000):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 5))
    shape, dtype = (
        random_shape(rng, most, rank),
        choose(rng, ["float32", "float32", "int32", "int8"]),
    )
    order, axis = tuple(map(int, rng.permutation(rank))), int(rng.integers(rank))
    axes = tuple(each for each in range(rank) if rng.integers(2))
    step, start = int(rng.integers(1, 4)), int(rng.integers(shape[axis]))
    padding = [(1, 2, step - 1) if each == axis else (0, 0, 0) for each in range(rank)]
    moves = {
        "transpose": lambda x: computed(x.transpose(order).ravel()),
        "slice": lambda x: lax.slice_in_dim(x, start, None, step, axis),
        "pad": lambda x: lax.pad(x, x.dtype.type(1), padding),
        "concatenate": lambda x: jnp.concatenate([x, computed(x)], axis),
        "stack": lambda x: jnp.stack([x, computed(x)], axis + step % 2),
        "flip": lambda x: jnp.flip(x, axes),
        "sum": lambda x: x - x.sum(axes, x.dtype, keepdims=True),
        "maximum": lambda x: x.max(axes),
        "cumsum": lambda x: lax.cumsum(x, axis),
        "cummax": lambda x: lax.cummax(x, axis, reverse=True),
    }
    held = choose(rng, [shape, shape[::-1], (math.prod(shape),)])
    cases = {name: lambda x, f=f: f(computed(x).reshape(shape)) for name, f in moves.items()}
    check(cases, random_array(rng, held, dtype), ulps=0)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("checker", [check_indexing, check_windows, check_layouts])
def test_random(checker, seed):
    checker(seed)
