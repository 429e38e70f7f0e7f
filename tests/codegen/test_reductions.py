"""Reductions, running totals and products, against `lax`."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest
from codegen_support import as_kernel, check, whole_numbers
from jax import lax


def reductions(rank, names):
    subsets = [s for n in range(1, rank + 1) for s in itertools.combinations(range(rank), n)]
    return {
        (name, axes): functools.partial(getattr(lax, f"reduce_{name}"), axes=axes)
        for name in names.split()
        for axes in subsets
    }


def along_each_axis(rank, running):
    cases = {}
    for axis in range(rank):
        for f in (jnp.argmax, jnp.argmin):
            cases[f.__name__, axis] = functools.partial(f, axis=axis)
        for name, reverse in itertools.product(running.split(), (False, True)):
            cases[name, axis, reverse] = functools.partial(
                getattr(lax, name), axis=axis, reverse=reverse
            )
    return cases


@pytest.mark.parametrize("shape", [(1,), (257,), (131, 200), (2, 2500), (3, 45, 7)], ids=str)
def test_floats(shape):
    rng = np.random.default_rng(0)
    cases = reductions(len(shape), "sum max min") | along_each_axis(len(shape), "cumsum cummax")
    cases["broadcast"] = lambda x: jnp.broadcast_to(x, (3, *shape)).sum((0, 1))
    x = whole_numbers(rng, shape, size=50)
    check(cases, x, ulps=0)
    x.flat[rng.integers(0, x.size, 3)] = np.nan, np.inf, -np.inf
    check(cases, x, ulps=0)


@pytest.mark.parametrize("dtype", ["int32", "uint32", "int8"])
def test_integers_are_exact(dtype):
    rng = np.random.default_rng(0)
    x = (rng.integers(0, 2**32, (261, 37)) | 1).astype(dtype)
    x[::2] = (2**31 - 1 - 2 * rng.integers(0, 9, x[::2].shape)).astype(dtype)  # All one float32.
    cases = reductions(2, "sum prod max min and or xor")
    check(cases | along_each_axis(2, "cumsum cumprod cummin"), x)


def test_bools_and_products():
    rng = np.random.default_rng(0)
    counts = {"count": jnp.sum, "running count": lambda x: jnp.cumsum(x, 1)}
    check(reductions(2, "and or xor") | along_each_axis(2, "") | counts, rng.random((140, 9)) < 0.8)
    cases = reductions(2, "prod") | along_each_axis(2, "cumprod cumlogsumexp")
    check(cases, rng.uniform(0.9, 1.1, (140, 9)).astype("f"), ulps=4)


def test_16_bit_sums_accumulate_in_float32():
    x = np.ones((300, 4000), jnp.bfloat16)
    rows, columns = as_kernel(lambda x: [lax.reduce_sum(x, [1]), lax.cumsum(x, 0)], x)(x)
    np.testing.assert_array_equal(rows, np.full(300, 4000, x.dtype))
    np.testing.assert_array_equal(columns[:, 0], np.arange(1, 301).astype(x.dtype))


SIZES = {"i": 131, "j": 257, "k": 520, "b": 3, "c": 2, "d": 5, "u": 1}
PRODUCTS = (
    "ij,jk->ik ji,kj->ki ij,j->i j,jk->k ji,j->i j,j-> i,k->ik bij,bjd->bid bj,bj->b bij,bj->bi "
    "ibc,cbd->id cibd,dbjc->bcij iu,uk->ik bdi,ij->bdj"
)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32"])
def test_dot_general(dtype):
    rng, cases, operands = np.random.default_rng(0), {}, []
    for product in PRODUCTS.split()[2 * (dtype == "int32") :]:
        at, result = len(operands), "float32" if dtype == "bfloat16" else dtype
        for letters in product.partition("->")[0].split(","):
            size = 2**30 if dtype == "int32" else 4
            operands.append(whole_numbers(rng, [SIZES[a] for a in letters], jnp.dtype(dtype), size))
        einsum = functools.partial(jnp.einsum, product, preferred_element_type=result)
        cases[product] = lambda *xs, f=einsum, at=at: f(xs[at], xs[at + 1])
        cases[product, "computed"] = lambda *xs, f=einsum, at=at: f(-xs[at], -xs[at + 1])
    check(cases, *operands, ulps=0)


def test_dot_of_bools_and_of_mixed_types():
    rng = np.random.default_rng(0)
    x, y = whole_numbers(rng, (9, 140)), whole_numbers(rng, (140, 6))
    wide = functools.partial(lax.dot, preferred_element_type=jnp.int32)
    cases = {
        "bool": lambda x, y: lax.dot(x > 3, y > 3),
        "int8": lambda x, y: wide((30 * x).astype("int8"), (30 * y).astype("int8")),
        "float16": lambda x, y: lax.dot(x.astype("float16"), y.astype("float16")),
    }
    check(cases, x, y, ulps=0)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int32", "uint8"])
def test_top_k_and_searches(dtype):
    x = whole_numbers(np.random.default_rng(0), (3, 150), jnp.dtype(dtype), 40)
    if jnp.issubdtype(x.dtype, jnp.floating):
        x[0, :5] = -np.inf, np.nan, np.inf, -0.0, np.nan
        x[1] = -np.inf
    else:
        x[0, :2], x[1] = np.iinfo(dtype).max, np.iinfo(dtype).min
    cases = {}
    for i in range(2):
        cases["rows", i] = lambda x, _, i=i: lax.top_k(x, 4)[i]
        cases["columns", i] = lambda x, _, i=i: lax.top_k(x, 3, axis=0)[i]
        cases["of a constant", i] = lambda x, _, i=i: lax.top_k(jnp.ones_like(x[0]), 2)[i]
    for side in ("left", "right"):
        cases[side] = lambda x, edges, side=side: jnp.searchsorted(edges, x, side)
    check(cases, x, np.sort(x[0].astype(np.float64)).astype(x.dtype), ulps=0)
