"""Bad arguments get an error that names the argument and the remedy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ring_support import assert_same, every_op, running_as
from support import mesh_of, per_rank

from jax_nki import (
    all_gather_matmul,
    matmul_reduce_scatter,
    ring_all_gather,
    ring_all_reduce,
    ring_permute,
    ring_permute_reduce,
    ring_reduce_scatter,
    ring_source,
)


def test_outside_shard_map():
    remedy = "axis_name is 'x'.*call it inside jax.shard_map"
    for op in every_op("x", 2).values():
        with pytest.raises(ValueError, match=remedy):
            op.ours(*map(jnp.ones, op.shapes))
    with pytest.raises(ValueError, match=remedy):
        jax.jit(lambda: ring_source(1, "x"))()


@pytest.mark.parametrize(
    "call, words",
    [
        (lambda x: ring_permute(x, "y"), r"axis_name is 'y'.*axes here are \('x',\)"),
        (lambda x: ring_permute(x, ("x", "x")), "axis_name is .*each only once"),
        (lambda x: ring_permute(x, ()), "at least one axis"),
        (lambda x: ring_all_gather(x, 0), "axis_name is 0; pass a name"),
        (lambda x: ring_all_gather(x, [("x",)]), "axis_name is .*; pass a name"),
        (lambda x: ring_permute("a", "x"), "x holds 'a'; pass arrays"),
        (lambda x: ring_all_reduce(jax.random.key(0), "x"), "x has dtype key.*key_data"),
        (lambda x: ring_permute(x, "x", by_channel=True), "by_channel is set.*list or tuple"),
        (lambda x: ring_permute([x] * 3, "x", by_channel=True), "x has entries for 3.*use 1 to 2"),
        (lambda x: ring_permute_reduce(x, x[0], "x"), r"x is float32\[6, 3\] but y is .*broadcast"),
        (lambda x: ring_permute_reduce([x], [x > 0], "x"), r"y\[0\] is bool.*cast"),
        (lambda x: ring_permute_reduce([x], x, "x"), "but y is .*one structure"),
        (lambda x: ring_permute_reduce(x, x, "x", op="mul"), "op is 'mul'; pass 'add', 'min'"),
        (lambda x: ring_all_reduce(x, "x", op=jnp.add), "op is .*pass 'add'"),
        (lambda x: ring_reduce_scatter(x, "x", op="sum"), "op is 'sum'; pass 'add'"),
        (lambda x: ring_all_reduce(jax.lax.complex(x, x), "x", op="max"), "x is complex64.*real"),
        (lambda x: ring_all_reduce(x, "x", channels=3), "channels is 3.*use 1 to 2"),
        (lambda x: ring_all_gather(x, "x", channels=0), "channels is 0.*use 1 to 2"),
        (lambda x: ring_all_gather(x, "x", channels=1.0), "channels is 1.0; pass a Python int"),
        (lambda x: ring_all_gather(x, "x", axis=2, tiled=True), "axis is 2.*pass -2 to 1"),
        (lambda x: ring_source(1, "x", channel=2), "channel is 2.*numbered from 0"),
        (lambda x: ring_source(1.5, "x"), "hops has dtype float32; pass an integer"),
        (lambda x: ring_reduce_scatter(x, "x", tiled=True), "scatter_dimension 0 has size 6.*pad"),
        (lambda x: ring_reduce_scatter(x, "x"), "size 6, but the ring has 4 ranks.*tiled=True"),
        (lambda x: ring_reduce_scatter(x[0, 0], "x"), "scatter_dimension is 0.*give x a dim"),
        (lambda x: all_gather_matmul(x, x, "x"), r"w has shape \(6, 3\); pass x\[m, \.\.\., k\]"),
        (lambda x: all_gather_matmul(x, x.T[None], "x"), "use jax.vmap"),
        (lambda x: all_gather_matmul(x, x.T.astype(int), "x"), "w has dtype int32.*cast"),
        (
            lambda x: matmul_reduce_scatter(x, x.T, "x"),
            r"x has shape \(6, 3\).*pad its dimension 0",
        ),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jax.eval_shape(per_rank(call, mesh_of(x=4)), np.ones((4, 6, 3), np.float32))


def test_an_extremum_has_no_transpose():
    largest = per_rank(lambda x: ring_all_reduce(x, "x", op="max"), mesh_of(x=2))
    with pytest.raises(ValueError, match=r"op is 'max', which has no transpose; use jax.vjp"):
        jax.linear_transpose(largest, jnp.ones(2))(jnp.ones(2))


def test_64_bit_numbers_have_a_reference_but_never_reach_the_chip():
    x = np.array([2**40 + 1, 2], np.int64)
    with jax.enable_x64():
        total = per_rank(lambda x: ring_all_reduce(x, "x"), mesh_of(x=2))
        assert_same(total(x), np.full(2, x.sum()))
        for settings in (running_as("lnc1"), running_as("reference", collectives="xla")):
            with settings, pytest.raises(TypeError, match=r"is int64.*at most 32 bits"):
                total(x)
