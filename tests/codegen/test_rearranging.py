"""Changes of layout that the engines make, and windows of HBM that are read where they lie."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from codegen.bodies import choose
from codegen_support import check, splitting_at_random, whole_numbers
from jax import lax

import jax_nki
from jax_nki.codegen.graph import shapes
from jax_nki.codegen.plan.allocator import Allocator

SIZES = [1, 2, 3, 4, 6, 8, 32, 64, 96, 125, 128, 128, 250, 256, 384, 1024, 2048]
TARGETS = [("trn2", 1), ("trn2", 2), ("trn3", 2), ("trn1", 1)]


def visited(offset, dims):
    steps = np.ix_(*(np.arange(count) * stride for count, stride in dims))
    return (offset + sum(steps)).ravel()


def random_walk(rng, size):
    """A block of some array of `size` elements, with its axes in any order."""
    sizes = []
    while size > 1:
        sizes.append(choose(rng, [n for n in range(2, size + 1) if size % n == 0]))
        size //= sizes[-1]
    strides = [math.prod(sizes[i + 1 :]) for i in range(len(sizes))]
    counts = [choose(rng, [n, n, int(rng.integers(1, n + 1))]) for n in sizes]
    starts = [rng.integers(n - count + 1) for n, count in zip(sizes, counts, strict=True)]
    order = rng.permutation(len(sizes))
    return int(np.dot(starts, strides)), tuple((counts[i], strides[i]) for i in order) or ((1, 1),)


def test_a_composed_pattern_visits_the_same_elements():
    rng, composed = np.random.default_rng(0), 0
    for _ in range(2000):
        inner = shapes.coalesce(random_walk(rng, 720)[1])
        offset, outer = random_walk(rng, shapes.length(inner))
        if found := shapes.compose(inner, offset, [outer]):
            composed += 1
            expected = visited(0, inner)[visited(offset, outer)]
            np.testing.assert_array_equal(visited(found[0], found[1][0]), expected)
    assert composed > 500


def check_round_sizes(seed, most=600_000):
    """Sizes with many common factors are the ones that the engines can rearrange."""
    rng, shape = np.random.default_rng(seed), []
    for _ in range(rng.integers(1, 5)):
        shape.append(choose(rng, [n for n in SIZES if n * math.prod(shape) <= most]))
    shape = tuple(map(int, rng.permutation(shape)))
    order, axis = tuple(map(int, rng.permutation(len(shape)))), int(rng.integers(len(shape)))
    size, other = shape[axis], tuple(shape[each] for each in order)
    source = choose(rng, [lambda x: x, lambda x: -x, lambda x: x[..., ::-1]])
    window = max(size // choose(rng, [1, 2, 2, 4]), 1)
    moves = {
        "transpose": lambda x, _: -x.transpose(order),
        "reshape": lambda x, _: x.reshape(other) + x.transpose(order),
        "slice": lambda x, _: -lax.slice_in_dim(x, size - window, size, 1, axis),
        "window": lambda x, at: -lax.dynamic_slice_in_dim(x, at, window, axis).transpose(order),
        "window of a window": lambda x, at: lax.dynamic_slice_in_dim(
            lax.dynamic_slice_in_dim(x, at, window, axis), at, (shape[0] + 3) // 4 if axis else 1
        ),
        "update": lambda x, at: lax.dynamic_update_slice_in_dim(
            x, -lax.slice_in_dim(x, 0, window, 1, axis), at, axis
        ),
        "concatenate": lambda x, _: -jnp.concatenate([x, -x], axis),
        "broadcast": lambda x, _: x.transpose(order) - x.max(axis, keepdims=True).transpose(order),
        "product": lambda x, _: (
            jnp.tensordot(
                *[x.astype("bfloat16")] * 2, [order[1:]] * 2, preferred_element_type="float32"
            )
            if shape[order[0]] <= 384
            else x
        ),
    }
    names = rng.choice(list(moves), 4, replace=False)
    cases = {name: lambda x, at, name=name: moves[name](source(x), at) for name in names}
    x = whole_numbers(rng, shape, choose(rng, ["float32", "bfloat16", "int32", "int8"]))
    chip, lnc = choose(rng, TARGETS)
    with jax_nki.target(chip, lnc=lnc), splitting_at_random(seed, choose(rng, [0, 0.5, 1])):
        check(cases, x, np.int32(rng.integers(size)), ulps=0)


@pytest.mark.parametrize("seed", range(16))
def test_round_sizes(seed):
    check_round_sizes(seed)


def cost_of_a_trip(step, *arguments):
    """The seconds of DMA and the HBM bytes that one more trip takes."""

    def run(control, n, x, *others):
        return control.fori_loop(0, n, lambda i, x: step(i, x, *others), x)

    on_chip = jax.jit(lambda *xs: run(jax_nki, *xs))
    with jax_nki.target("trn2", lnc=1):
        short, long = (jax_nki.profile(on_chip, n, *arguments) for n in (1, 2))
    np.testing.assert_array_equal(long.result, jax.jit(lambda *xs: run(lax, *xs))(2, *arguments))
    return long.busy_seconds["DMA"] - short.busy_seconds["DMA"], long.hbm_bytes - short.hbm_bytes


def heads_swapped(_, x):
    first, second = jnp.split(x.reshape(len(x), 32, 128), 2, -1)
    return jnp.concatenate([-second, first], -1).reshape(x.shape)


@pytest.mark.parametrize(
    ("step", "shape"),
    [
        (heads_swapped, (1, 4096)),
        (heads_swapped, (8, 4096)),
        (lambda _, x: x - x.max(-1, keepdims=True), (65536, 3)),
        (lambda _, x: jnp.cross(x, x[:, ::-1]), (16384, 3)),
    ],
)
def test_short_rows_are_rearranged_without_dma(step, shape):
    seconds, _ = cost_of_a_trip(step, whole_numbers(np.random.default_rng(0), shape))
    assert seconds < 1e-9


@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize("batch", [1, 8, 200])
def test_a_slice_of_the_weights_is_read_once(batch, is_transposed):
    rng = np.random.default_rng(0)
    x, w = (whole_numbers(rng, s, "bfloat16", size=1) for s in [(batch, 3072), (2, 3072, 3072)])

    def step(i, x, w):
        return jnp.sign(x @ (w[i].T if is_transposed else w[i]))

    assert cost_of_a_trip(step, x, w)[1] == w[0].nbytes


def estimate_of_two_trips(step, *arguments, lnc=1):
    def run(control, n, x, *others):
        return control.fori_loop(0, n, lambda i, x: step(i, x, *others), x)

    with jax_nki.target("trn2", lnc=lnc):
        report = jax_nki.profile(jax.jit(lambda *xs: run(jax_nki, *xs)), 2, *arguments)
    np.testing.assert_array_equal(report.result, jax.jit(lambda *xs: run(lax, *xs))(2, *arguments))
    return report.estimated_seconds


@pytest.mark.parametrize(("layers", "side", "lnc"), [(4, 1024, 2), (8, 512, 1), (16, 256, 2)])
def test_a_slice_of_a_small_stack_costs_no_more_than_one_of_a_large(layers, side, lnc):
    rng = np.random.default_rng(0)
    x, w = (
        whole_numbers(rng, s, "bfloat16", size=1) for s in [(128, side), (4 * layers, side, side)]
    )
    small, large = (
        estimate_of_two_trips(lambda i, x, w: jnp.sign(x @ w[i]), x, each, lnc=lnc)
        for each in (w[:layers], w)
    )
    assert small < 1.2 * large


def test_a_rearrangement_that_spills_does_not_load_single_elements():
    def step(_, x):
        y = lax.cond(x.sum() % 2 > 0, lambda: x + 1, lambda: -x)
        return y.transpose(1, 2, 0).reshape(x.shape)

    x = whole_numbers(np.random.default_rng(0), (1024, 6, 192))
    assert estimate_of_two_trips(step, x) < 3e-3


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_strided_columns_of_a_matrix_in_hbm(dtype, monkeypatch):
    monkeypatch.setattr(Allocator, "on_chip", lambda *_: None)
    cases = {
        "stepped": lambda x: (-x)[:, :, 1::3],
        "inner": lambda x: (-x)[:, 1:, 2:9],
        "swapped": lambda x: (-x).swapaxes(1, 2).reshape(len(x), -1) + 1,
        "mixed": lambda x: (-x).reshape(-1, 4, 5, 7, 10).transpose(0, 3, 1, 4, 2).ravel() + 1,
    }
    check(cases, whole_numbers(np.random.default_rng(0), (300, 20, 70), dtype, size=99))
