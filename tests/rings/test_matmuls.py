"""The collective matmuls at sizes that take each path through their kernels, and their costs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ring_support import FLOATS, assert_same, in_every_mode, running_as, whole_numbers
from support import mesh_of, per_rank

import jax_nki
from jax_nki import all_gather_matmul, matmul_reduce_scatter


def all_three(x, w, y):
    """The gathering product `[m, k] @ [k, p]`, and its gradients, which are the other kernels."""
    product, pullback = jax.vjp(lambda x, w: all_gather_matmul(x, w, "x"), x, w)
    return product, *pullback(y)


def operands(random, n, m, k, p, dtype):
    shapes = (n, m, k), (n, k, p), (n, n * m, p)
    return [whole_numbers(random, shape, np.int8).astype(dtype) for shape in shapes]


def by_numpy(x, w, y):
    dtype, (n, m, k) = x.dtype, x.shape
    x, w, y = (each.astype(np.float32) for each in (x.reshape(-1, k), w, y))
    exact = x @ w, (y @ w.mT).sum(0).reshape(n, m, k), x.T @ y
    return tuple(each.astype(dtype) for each in exact)


@in_every_mode
def test_random_shapes_and_dtypes(mode):
    random = np.random.default_rng([len(mode), ord(mode[-1])])
    sizes = [1, 2, 7, 128, 130, 257, 600]
    shapes = [(1, 1, 1), *(random.choice(sizes, 3).tolist() for _ in range(5))]
    cases = [operands(random, 3, *shape, FLOATS[i % 3]) for i, shape in enumerate(shapes)]
    with running_as(mode):
        found = per_rank(lambda cases: [all_three(*each) for each in cases], mesh_of(x=3))(cases)
    assert_same(found, [by_numpy(*each) for each in cases])


@in_every_mode
@pytest.mark.parametrize(("shape", "axis"), [((2, 3, 5), 1), ((2, 1, 3, 5), -2), ((3, 2, 5), 0)])
def test_any_axis_but_the_last(mode, shape, axis):
    def ours(x, w):
        return matmul_reduce_scatter(all_gather_matmul(x, w, "x", axis=axis), w.T, "x", axis=axis)

    def plain(x, w):
        dim = axis % x.ndim
        hidden = jnp.tensordot(jax.lax.all_gather(x, "x", axis=dim, tiled=True), w, 1)
        return jax.lax.psum_scatter(
            jnp.tensordot(hidden, w.T, 1), "x", scatter_dimension=dim, tiled=True
        )

    def with_gradients(function):
        return per_rank(lambda x, w: (function(x, w), jax.vjp(function, x, w)[1](x)), mesh_of(x=3))

    random = np.random.default_rng(0)
    x, w = (random.integers(-3, 4, (3, *each)).astype("f") for each in (shape, (5, 4)))
    with running_as(mode):
        found = with_gradients(ours)(x, w)
    assert_same(found, with_gradients(plain)(x, w))


@pytest.mark.parametrize("op", [all_gather_matmul, matmul_reduce_scatter])
def test_a_bad_axis(op):
    for axis, message in ((-1, "the last dimension .* pass one from 0 to 1"), (3, "out of range")):
        call = functools.partial(op, w=jnp.ones((2, 2)), axis_name="x", axis=axis)
        with pytest.raises(ValueError, match=f"axis is {axis}, {message}"):
            jax.vmap(call, axis_name="x")(jnp.ones((2, 2, 2, 2)))


@pytest.mark.parametrize(
    "mode, chip, m, k, p",
    [
        ("lnc1", "trn1", 1400, 2100, 9),  # Chunks too large to travel in SBUF.
        ("lnc2", "trn2", 131, 2200, 140),  # Rows that the cores cannot halve.
        ("lnc1", "trn1", 130, 2200, 2400),  # Weights too large to stay in SBUF.
        ("lnc2", "trn2", 3, 3300, 4100),  # The same, with chunks too short to multiply singly.
        ("lnc1", "trn1", 130, 12_000, 600),  # A depth that takes several panels.
    ],
)
def test_operands_that_do_not_fit_on_chip(mode, chip, m, k, p):
    arguments = operands(np.random.default_rng(0), 2, m, k, p, np.float32)
    with running_as(mode, chip=chip):
        found = per_rank(all_three, mesh_of(x=2))(*arguments)
    assert all(map(np.array_equal, found, by_numpy(*arguments)))


@pytest.mark.parametrize("chip, lnc", [("trn1", 1), ("trn2", 2), ("trn3", 2)])
def test_a_large_model_fits_each_chip(chip, lnc):
    # Recording a kernel checks its use of SBUF and PSUM.
    shapes = [(2, 256, 8192), (2, 8192, 1792), (2, 512, 1792)]
    types = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    with running_as("lnc1", chip=chip, lnc=lnc):
        found = jax.eval_shape(
            per_rank(lambda x, w, y: all_three(x, w, y)[0], mesh_of(x=2)), *types
        )
        per_rank(all_three, mesh_of(x=2)).lower(*types)
    assert found.shape == (2, 512, 1792)


def test_operands_of_two_dtypes_are_promoted():
    x, w, _ = operands(np.random.default_rng(0), 2, 2, 3, 4, np.float32)
    run = per_rank(lambda x, w: all_gather_matmul(x, w, "x"), mesh_of(x=2))
    with jax.numpy_dtype_promotion("standard"):
        assert_same(run(x.astype(jnp.bfloat16), w), x.reshape(4, 3) @ w)


@in_every_mode
def test_a_tensor_parallel_mlp_has_the_loss_and_gradients_of_the_unsharded_model(mode):
    random = np.random.default_rng(0)
    x, up, down = (
        (scale * random.normal(size=shape)).astype(np.float32)
        for shape, scale in [((512, 256), 1), ((256, 512), 256**-0.5), ((512, 256), 512**-0.5)]
    )

    def plain(x, up, down):
        return ((jax.nn.gelu(x @ up) @ down - x) ** 2).mean()

    @jax.shard_map(
        mesh=mesh_of(data=2, model=4),
        in_specs=(jax.P(("data", "model")), jax.P(None, "model"), jax.P("model")),
        out_specs=jax.P(),
    )
    def sharded(x, up, down):
        hidden = jax.nn.gelu(all_gather_matmul(x, up, "model"))
        error = matmul_reduce_scatter(hidden, down, "model") - x
        return jax_nki.ring_all_reduce((error**2).mean(), ("data", "model")) / 8

    with running_as(mode):
        found, expected = (
            jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(x, up, down) for loss in (sharded, plain)
        )
    for got, wanted in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * np.abs(wanted).max())


def profiled(function, n, lnc, *arguments):
    with jax_nki.target(lnc=lnc):
        return jax_nki.profile(per_rank(function, mesh_of(x=n)), *arguments)


@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(
    "op, dtype, bytes_each, rounds",
    [
        (lambda x: jax_nki.ring_all_gather(x[0], "x", channels=2), jnp.bfloat16, 2, 1),
        (lambda x: jax_nki.ring_reduce_scatter(x, "x", channels=2), np.float32, 4, 1),
        (lambda x: jax_nki.ring_reduce_scatter(x, "x"), jnp.bfloat16, 4, 1),  # As float32 sums.
        (lambda x: jax_nki.ring_reduce_scatter(x, "x", op="max"), jnp.bfloat16, 2, 1),
        (lambda x: jax_nki.ring_all_reduce(x, "x"), np.float32, 4, 2),
    ],
)
def test_a_collective_is_one_kernel_that_sends_all_but_one_share(
    op, dtype, bytes_each, rounds, lnc
):
    report = profiled(op, 3, lnc, np.ones((3, 3, 1001), dtype))
    assert len(report.kernels) == 1
    assert report.ring_bytes == rounds * 2 * 1001 * bytes_each


@pytest.mark.parametrize("lnc", [1, 2])
def test_the_matmuls_do_only_the_necessary_work(lnc):
    n, m, k, p = 4, 256, 256, 512
    x, w, y = operands(np.random.default_rng(0), n, m, k, p, jnp.bfloat16)
    gathering = profiled(functools.partial(all_gather_matmul, axis_name="x"), n, lnc, x, w)
    scattering = profiled(functools.partial(matmul_reduce_scatter, axis_name="x"), n, lnc, y, w.mT)
    assert gathering.macs == scattering.macs == n * m * k * p
    assert profiled(all_three, n, lnc, x, w, y).macs == 3 * n * m * k * p
    # `x` is read once, `w` once by each core, and the result is written once.
    assert gathering.hbm_bytes == 2 * (m * k + lnc * k * p + n * m * p)
    assert gathering.ring_bytes == 2 * (n - 1) * m * k
    assert scattering.ring_bytes == 4 * (n - 1) * m * k

    for report, expected in [(gathering, "hmhmhmm"), (scattering, "mhmhmhm")]:
        calls = re.findall(r"permute_implicit(?:_reduce)?\(|nc_matmul", report.kernels[0].source)
        steps = "".join("m" if call == "nc_matmul" else "h" for call in calls)
        matmuls_a_chunk = steps.count("m") // (n * lnc)
        assert steps.replace("m" * matmuls_a_chunk, "m") == expected * lnc


def test_two_cores_share_the_work():
    arguments = operands(np.random.default_rng(0), 2, 256, 512, 512, np.float32)
    for op, engine in (
        (all_three, "Tensor"),
        (lambda x, w, y: jax_nki.ring_all_reduce(y, "x"), "DMA"),
    ):
        one, two = (profiled(op, 2, lnc, *arguments).busy_seconds[engine] for lnc in (1, 2))
        assert two == pytest.approx(one / 2)
