"""Loops and branches inside `shard_map`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support import close, mesh_of, per_rank

import jax_nki
from jax_nki import cond, fori_loop, while_loop
from jax_nki.kernels import ring_hops

RANDOM = np.random.default_rng(0)
W, H = (RANDOM.normal(size=(4, 4)).astype(np.float32) / 2 for _ in range(2))


def layer(w, h):
    return jax.nn.silu(jax.jit(jnp.dot)(h, 2 * w))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("counts", [(2, 2, 2, 2), (0, 3, 1, 2)])
def test_a_replicated_weights_gradient_sums_over_devices(path, check_vma, counts):
    shared_count = len(set(counts)) == 1

    def on_device(w, h, n):
        def body(i, state):
            return layer(w, state[0]), state[1] * w[0, 0]

        h, scale = fori_loop(0, n[0], body, (h, 1.0), max_steps=3)
        h = cond(h.sum() > 0, lambda: h * w[1, 1], lambda: h)
        return lax.psum(h.sum() + scale, "x")

    def unsharded(w, h):
        total = 0.0
        for row, n in zip(h, counts, strict=True):
            for _ in range(n):
                row = layer(w, row)
            total += jnp.where(row.sum() > 0, row * w[1, 1], row).sum() + w[0, 0] ** n
        return total

    specs = (jax.P(), jax.P("x"), jax.P() if shared_count else jax.P("x"))
    options = {"in_specs": specs, "out_specs": jax.P(), "check_vma": check_vma}
    sharded = jax.shard_map(on_device, mesh=mesh_of(x=4), **options)
    found = jax.jit(jax.value_and_grad(sharded, (0, 1)))(W, H, np.array(counts))
    close(found, jax.jit(jax.value_and_grad(unsharded, (0, 1)))(W, H), 1e-5)


def rotate(x, n):
    return fori_loop(0, n, lambda i, c: jax_nki.ring_permute(c, "y"), x, max_steps=3)


RANKS = np.arange(8, dtype=np.float32)


@pytest.mark.parametrize("lnc", [1, 2])
def test_a_ring_in_a_loop_whose_count_differs_only_between_groups(path, lnc):
    def on_device(x):
        n = 1 + 2 * lax.axis_index("x")
        value, pullback = jax.vjp(lambda x: rotate(x, n), x)
        return value, pullback(value)[0]

    with jax_nki.target(lnc=lnc):
        value, undone = per_rank(on_device, mesh_of(x=2, y=4))(RANKS)
    assert value.tolist() == [3, 0, 1, 2, 5, 6, 7, 4]
    close(undone, RANKS)


def test_so_may_a_kernel_that_has_out_shape(path):
    hop = jax_nki.kernel(ring_hops.ring_permute, out_shape=(jax.ShapeDtypeStruct((1,), "float32"),))

    def on_device(x):
        groups, n = jax_nki.replica_groups("y"), 1 + 2 * lax.axis_index("x")
        return fori_loop(0, n, lambda _, x: hop([x], [0], 1, groups)[0], x)

    found = per_rank(on_device, mesh_of(x=2, y=4))(RANKS[:, None])
    assert found.ravel().tolist() == [3, 0, 1, 2, 5, 6, 7, 4]


@pytest.mark.parametrize(
    "fun",
    [
        lambda x: rotate(x, lax.axis_index("y")),
        lambda x: while_loop(lambda c: c < 9, lambda c: c + lax.psum(c, "y"), x),
        lambda x: cond(x > 1, lambda: x + lax.psum(x, "y"), lambda: x),
    ],
)
def test_a_collective_along_an_axis_where_devices_part_is_refused(fun):
    with pytest.raises(ValueError, match=r"varies along the mesh axes \['y'\].*pmax"):
        per_rank(fun, mesh_of(y=4))(RANKS[:4])


def test_without_check_vma_it_is_a_fault_and_never_a_hang(path):
    run = per_rank(rotate, mesh_of(y=4), check_vma=False)
    assert np.isnan(run(RANKS[:4], np.array([1, 2, 1, 1]))).any()
    with pytest.raises(RuntimeError, match="hang a chip"):
        jax_nki.check_faults()
    assert run(RANKS[:4], np.array([1, 1, 1, 1])).tolist() == [3, 0, 1, 2]


def test_laxs_collectives_in_a_loop(path):
    def step(i, x):
        mixed = lax.psum_scatter(lax.all_gather(x, "y", tiled=True) ** 2, "y", tiled=True)
        return mixed / lax.psum(x, "y") + lax.pmax(x, "y") - lax.pmin(x, "y")

    def run(loop):
        return per_rank(lambda x: loop(0, 2, step, x), mesh_of(y=4))(1 + RANKS.reshape(4, 2))

    close(run(fori_loop), run(lax.fori_loop))
