"""`ring_attention` and its derivatives, against dense attention on the whole sequence."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_support import Problem
from ring_support import in_every_mode, running_as
from support import mesh_of

import jax_nki
from jax_nki.ops.rings import attention_in_kernels

PROBLEMS = {
    "one rank": Problem(1, 200, (3, 3), is_causal=True, segments=3),
    "unmasked": Problem(3, 131, (4, 2), 5, batch=2, dtype=np.float16),
    "causal": Problem(4, 300, (3, 1), 16, dtype=jnp.bfloat16, is_causal=True),
    "zigzag": Problem(4, 256, (2, 2), dtype=jnp.bfloat16, is_causal=True, order="zigzag"),
    "striped": Problem(8, 3, batch=2, is_causal=True, order="striped", segments=4, scale=-2.0),
}


@in_every_mode
@pytest.mark.parametrize("name", PROBLEMS)
def test_the_result_and_its_three_gradients(mode, name):
    problem = PROBLEMS[name]
    with running_as(mode):
        problem.check(problem.sharded(mesh_of(x=problem.ranks)))


@pytest.mark.parametrize(
    "target, problem",
    [
        ({"chip": "trn1"}, Problem(2, 140, dtype=jnp.bfloat16, is_causal=True, order="shuffled")),
        ({"chip": "trn2", "nki_version": "0.7"}, Problem(2, 260, (1, 1), 130, is_causal=True)),
        ({"chip": "trn3"}, Problem(3, 129, (1, 1), 520, dtype=jnp.bfloat16, segments=4)),
    ],
)
def test_other_targets_and_deep_heads_in_both_modes(target, problem):
    with jax_nki.target(**target), jax_nki.simulate(ring_seed=5):
        problem.check(problem.sharded(mesh_of(x=problem.ranks)), with_tangent=True)
    jax_nki.check_faults()


def test_many_blocks_strips_and_lanes(monkeypatch):
    """A small SBUF makes a short sequence take the paths of a long one."""
    sizes = {"_FORWARD_KEY_TILES": 2, "_DERIVATIVE_KEY_TILES": 2, "_STRIP_TILES": 1}
    for name, value in (sizes | {"_SQUARES_TO_A_LANE": 1}).items():
        monkeypatch.setattr(attention_in_kernels, name, value)
    options = {"dtype": jnp.bfloat16, "is_causal": True, "order": "zigzag", "segments": 3}
    problem = Problem(2, 630, (4, 2), **options)
    with running_as("lnc1"):
        problem.check(problem.sharded(mesh_of(x=2)))


def test_wide_rows_of_scores():
    """They span several banks of PSUM, and are transposed partly by DMA."""
    problem = Problem(1, 1100, (1, 1), dtype=jnp.bfloat16, is_causal=True)
    with running_as("lnc1"):
        problem.check(problem.sharded(mesh_of(x=1)), with_tangent=True)


@pytest.mark.parametrize("heads, tokens", [((2, 2), 129), ((1, 1), 300)])
def test_the_cores_never_race_and_nothing_unwritten_is_read(heads, tokens):
    problem = Problem(3, tokens, heads, is_causal=True)
    checks = {"check_races": True, "check_uninitialized": True, "chip_accuracy": True}
    with jax_nki.target(lnc=2), jax_nki.simulate(ring_seed=4, **checks):
        problem.check(problem.sharded(mesh_of(x=3)))
    jax_nki.check_faults()


@pytest.mark.parametrize("mode", ["reference", "lnc1"])
def test_labels_are_exact_in_all_32_bits(mode):
    problem = Problem(3, 7, is_causal=True, order="shuffled", segments=3)
    positions, ids = problem.labels["positions"], problem.labels["segment_ids"]
    problem.labels["positions"] = (positions // 2).astype(np.uint32) + np.uint32(2**31 - 5)  # Ties.
    problem.labels["segment_ids"] = np.int32([2**31 - 1, -(2**31), 2**31 - 2])[ids]
    with running_as(mode):
        problem.check(problem.sharded(mesh_of(x=3)))


@pytest.mark.parametrize("mode", ["reference", "lnc1"])
def test_scores_far_from_zero_and_masked_ones_that_overflow(mode):
    """Segment 0's scores are about -400, and would be infinite with the keys of segment 1."""
    problem = Problem(2, 6, (1, 1), 2, scale=4.0)
    ids = np.arange(12, dtype=np.int32)[None] % 2
    q, k, _ = problem.operands
    q[..., 0], k[..., 0] = 2.0**50 * (1 - ids[..., None]), -100 * 2.0**-50
    k[0, 1::2, 0, 0] = 2.0**100
    q[..., 1], k[..., 1] = np.round(q[..., 1]), np.round(k[..., 1])  # The scores are then exact.
    problem.labels["segment_ids"] = ids
    with running_as(mode):
        out, *gradients = problem.derivatives(problem.sharded(mesh_of(x=2)))
    for segment in (0, 1):
        own = (x[:, segment::2] for x in problem.operands)
        expected = jax.nn.dot_product_attention(*own, scale=4.0)
        np.testing.assert_allclose(out[:, segment::2], expected, 1e-5, 1e-5, equal_nan=False)
    assert all(np.isfinite(x).all() for x in gradients)


@pytest.mark.parametrize("mode", ["reference", "lnc1"])
def test_huge_scores_with_a_scale_that_rounds(mode):
    problem = Problem(2, 6, (1, 1))
    q, k, v = problem.operands
    problem.operands = 1e5 * q, 1e5 * k, v
    with running_as(mode):
        out, _, _, dv = problem.derivatives(problem.sharded(mesh_of(x=2)))
    best = np.eye(12)[(q[0, :, 0] @ k[0, :, 0].T).argmax(1)]  # Each query attends to one key.
    np.testing.assert_allclose(out[0, :, 0], best @ v[0, :, 0], 1e-6)
    np.testing.assert_allclose(dv[0, :, 0], best.T @ problem.cotangent[0, :, 0], 1e-5, 1e-6)


@pytest.mark.parametrize("mode", ["reference", "lnc1"])
def test_a_query_with_nothing_to_attend_to_gets_zeros(mode):
    """A mask always leaves a token itself, so this takes keys whose scores are minus infinity."""
    q, k, v = np.ones((3, 1, 6, 1, 1), np.float32)
    k[:, :4] = -np.inf
    with running_as(mode):
        out = jax.jit(Problem(2, 3, is_causal=True).sharded(mesh_of(x=2)))(q, k, v, {})
    assert out.ravel().tolist() == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("mode", ["reference", "lnc1"])
def test_a_scale_of_zero_gives_the_mean(mode):
    problem = Problem(2, 3, (1, 1), is_causal=True, scale=0.0)
    with running_as(mode):
        out = jax.jit(problem.sharded(mesh_of(x=2)))(*problem.operands, {})
    means = problem.operands[2].cumsum(1) / np.arange(1, 7).reshape(1, 6, 1, 1)
    np.testing.assert_allclose(out, means, 1e-5, 1e-6)


@pytest.mark.parametrize("shape", [(0, 4, 2, 8), (1, 0, 2, 8), (1, 4, 0, 8), (1, 4, 2, 0)])
def test_empty_arrays(shape):
    def total(x):
        return jax_nki.ring_attention(x, x, x, "x", is_causal=True).sum(keepdims=True)

    spec = jax.P(None, "x")
    sharded = jax.shard_map(total, mesh=mesh_of(x=2), in_specs=spec, out_specs=spec)
    with running_as("lnc2"):
        value, gradient = jax.jit(jax.value_and_grad(lambda x: sharded(x).sum()))(np.ones(shape))
    assert value == 0 and gradient.shape == shape


def test_masked_blocks_are_skipped_where_the_target_has_branches():
    def macs(problem, **target):
        with jax_nki.target(**target):
            run = jax.jit(problem.sharded(mesh_of(x=problem.ranks)))
            return jax_nki.profile(run, *problem.operands, problem.labels).macs

    square = 128 * 128 * (8 + 9)  # Values have a column of ones.
    zigzag = Problem(3, 256, (1, 1), is_causal=True, order="zigzag")
    assert macs(zigzag) == (3 + 2 + 2) * square
    assert macs(zigzag, nki_version="0.7") == 3 * 4 * square
    assert macs(Problem(3, 256, (1, 1), is_causal=True), nki_version="0.7") == (3 + 4 + 4) * square


def test_traffic_is_linear_in_the_length_and_only_kv_heads_travel():
    def report(tokens):
        problem = Problem(3, tokens, (2, 1), dtype=jnp.bfloat16)
        return jax_nki.profile(jax.jit(problem.sharded(mesh_of(x=3))), *problem.operands, {})

    short, long = report(128), report(512)
    assert long.hbm_bytes == 4 * short.hbm_bytes
    assert long.ring_bytes == 2 * 512 * (8 + 9) * 2


def test_the_reference_needs_memory_in_proportion_to_the_local_length():
    attend = Problem(2, 1, is_causal=True).sharded(mesh_of(x=2))

    def scratch(tokens):
        x = jax.ShapeDtypeStruct((1, 2 * tokens, 1, 8), np.float32)
        labels = {"segment_ids": jax.ShapeDtypeStruct(x.shape[:2], np.int32)}
        gradient = jax.jit(jax.grad(lambda x, labels: attend(x, x, x, labels).sum()))
        return gradient.lower(x, labels).compile().memory_analysis().temp_size_in_bytes

    assert scratch(32768) < min(8.1 * scratch(4096), 32768**2 / 10)
