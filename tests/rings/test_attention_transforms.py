"""`ring_attention` under JAX's transformations, lowered for Neuron, and given bad input."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import Problem
from jax import lax
from neuron_double import assert_neuron_accepts, installed, kernel_calls, lower_for_neuron
from ring_support import assert_close, running_as
from support import mesh_of

import jax_nki

reference_and_kernel = pytest.mark.parametrize("mode", ["reference", "lnc2"])


def over_lanes(function, lanes, axis_name):
    """Splits the tokens among the lanes of a `vmap`."""

    def run(*arguments):
        split = jax.tree.map(lambda x: x.reshape(len(x), lanes, -1, *x.shape[2:]), arguments)
        return lax.collapse(jax.vmap(function, 1, 1, axis_name=axis_name)(*split), 1, 3)

    return run


@reference_and_kernel
def test_a_tuple_of_axes_out_of_the_meshs_order_under_remat_without_vma(mode):
    problem, axes = Problem(4, 5, is_causal=True), ("z", "x")
    local = jax.checkpoint(problem.local(axes))
    with running_as(mode):
        attend = problem.sharded(mesh_of(x=2, y=2, z=2), axes, local, check_vma=False)
        problem.check(attend, with_tangent=True)


def test_a_vmap_axis_is_a_ring():
    problem = Problem(3, 5, is_causal=True)
    with running_as("lnc1"):
        problem.check(over_lanes(problem.local("i"), 3, "i"), with_tangent=True)


@pytest.mark.parametrize("axes", [("x", "i"), ("i", "x")])
def test_a_ring_of_mesh_and_vmap_axes(axes):
    problem, spec = (
        Problem(4, 3, is_causal=True),
        jax.P(None, *(x if x == "x" else None for x in axes)),
    )
    at = 1 + axes.index("i")

    def local(*operands):
        attend = lambda *xs: problem.local(axes)(*(x[:, 0] for x in xs), {})[:, None]  # noqa: E731
        return jax.vmap(attend, at, at, axis_name="i")(*operands)

    def attend(q, k, v, _):
        sharded = jax.shard_map(local, mesh=mesh_of(x=2), in_specs=spec, out_specs=spec)
        return sharded(*(x.reshape(1, 2, 2, 3, *x.shape[2:]) for x in (q, k, v))).reshape(q.shape)

    with running_as("lnc1"):
        problem.check(attend)


@reference_and_kernel
def test_vmap_of_only_the_queries_with_keys_replicated_on_another_axis(mode):
    problem = Problem(2, 4, (4, 1), segments=2)
    local, tokens = problem.local(), jax.P(None, "x")

    def by_head(q, *others):
        return jax.vmap(lambda q: local(q[:, :, None], *others)[:, :, 0], 2, 2)(q)

    heads, mesh = jax.P(None, "x", "y"), mesh_of(y=2, x=2)
    specs = {"in_specs": (heads, tokens, tokens, tokens), "out_specs": heads}
    with running_as(mode):
        problem.check(jax.shard_map(by_head, mesh=mesh, **specs))


@pytest.mark.parametrize("mode, version", [("reference", "0.8"), ("lnc1", "0.7"), ("lnc2", "0.8")])
def test_in_the_body_of_a_loop_and_its_gradient(mode, version):
    labelled = {"order": "striped", "segments": 2} if mode == "lnc2" else {}
    problem = Problem(2, 130, (1, 1), 4, is_causal=True, **labelled)

    def layers(loop, attend):
        return lambda q, *others: loop(lambda _, q: attend(q, *others), q)

    ours = layers(lambda *xs: jax_nki.fori_loop(0, jnp.int32(2), *xs, max_steps=2), problem.local())
    with running_as(mode), jax_nki.target(nki_version=version):
        plain = layers(lambda body, q: body(1, body(0, q)), problem.dense)
        problem.check(problem.sharded(mesh_of(x=2), local=ours), plain)


def test_the_pullback_is_linear_and_second_derivatives_are_refused():
    problem = Problem(2, 3, is_causal=True)
    q, k, v = problem.operands

    def through_pullback(attend):
        _, pull_back = jax.vjp(lambda k: attend(q, k, v, {}), k)
        return jax.grad(lambda ct: (pull_back(ct)[0] ** 2).sum())(problem.cotangent)

    attend = problem.sharded(mesh_of(x=2))
    assert_close(*(jax.jit(through_pullback, static_argnums=0)(f) for f in (attend, problem.dense)))
    for outer in (jax.jacfwd, jax.jacrev):
        with pytest.raises(NotImplementedError, match="ring_attention has no second derivative"):
            jax.eval_shape(outer(jax.grad(lambda k: attend(q, k, v, {}).sum())), k)


def lowered_passes(problem):
    attend = problem.sharded(mesh_of(x=problem.ranks))
    backward = jax.grad(lambda *xs: attend(*xs).astype(np.float32).sum(), (0, 1, 2))
    return [lower_for_neuron(f, *problem.operands, problem.labels) for f in (attend, backward)]


@pytest.mark.parametrize(
    "version, lnc, problem",
    [
        ("0.7.0", 1, Problem(4, 130, is_causal=True)),
        ("0.8.0", 2, Problem(4, 130, batch=2, is_causal=True, order="zigzag", segments=2)),
        ("0.8.0", 2, Problem(1, 5, dtype=jnp.bfloat16)),
    ],
)
def test_both_passes_are_kernels_on_neuron(version, lnc, problem):
    with installed(version, lnc=lnc) as double, jax.enable_x64():
        forward, backward = lowered_passes(problem)
    for text, count in (forward, 1), (backward, 2):
        assert_neuron_accepts(text)
        assert not re.search(r"stablehlo\.(dot|collective_permute|all_)", text)
        assert sum("ring_attention" in call["func_name"] for call in kernel_calls(text)) == count
    used = {each.spec.name for call in double.calls for each in call.program.instructions()}
    assert ("collective_permute_implicit_reduce" in used) == (problem.ranks > 1)


def test_xla_collectives_need_no_kernel_and_no_loop():
    problem = Problem(3, 1030, (1, 1), 2, is_causal=True, segments=3)
    with jax_nki.target(collectives="xla"), jax.enable_x64():
        for text in lowered_passes(problem):
            assert_neuron_accepts(text)
            assert "collective_permute" in text and not kernel_calls(text)
        problem.check(problem.sharded(mesh_of(x=3)))


X, IDS = np.ones((1, 3, 4, 2), np.float32), np.zeros((1, 3), np.int32)


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"axis_name": "y"}, ValueError, "axis_name is 'y'"),
        ({"q": X[0]}, ValueError, r"q has shape \(3, 4, 2\); give it the dimensions"),
        ({"k": X.astype(np.int32)}, TypeError, "k has dtype int32; cast it"),
        ({"v": X.astype(np.float16)}, TypeError, "but v has float16; cast them to one"),
        ({"v": X[..., :1]}, ValueError, r"v \(1, 3, 4, 1\); give them the same shape"),
        ({"q": X[:, :2]}, ValueError, "differ only in their heads"),
        ({"q": X[:, :, :3]}, ValueError, "q has 3 heads and k has 4"),
        ({"scale": float("nan")}, ValueError, "scale is nan; pass one finite number"),
        ({"is_causal": 1}, TypeError, "is_causal is 1; pass True or False"),
        ({"positions": IDS[0]}, ValueError, r"positions has shape \(3,\); give it .*\(1, 3\)"),
        ({"segment_ids": X[..., 0, 0]}, TypeError, "segment_ids has dtype float32; pass integers"),
        ({"segment_ids": IDS + np.int64(2**32)}, ValueError, "would wrap to int32; renumber"),
    ],
)
def test_bad_arguments(changes, error, message):
    arguments = {"q": X, "k": X, "v": X, "axis_name": "i"} | changes
    with pytest.raises(error, match=f"ring_attention: .*{message}"):
        jax.vmap(lambda: jax_nki.ring_attention(**arguments), axis_name="i", axis_size=2)()


@pytest.mark.parametrize(
    "shape, message",
    [((1, 2, 1, 1025), "room for heads of 1024 at most"), ((1, 1 << 19, 1, 8), "instructions")],
)
def test_what_no_kernel_could_hold_is_refused_at_once(shape, message):
    x = jax.ShapeDtypeStruct(shape, np.float32)
    with jax_nki.simulate(), pytest.raises(ValueError, match=f"ring_attention: .*{message}"):
        jax.jit(Problem(2, 1).sharded(mesh_of(x=2))).lower(x, x, x, {})
