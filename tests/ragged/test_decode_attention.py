"""`decode_attention`: its reference and its simulated kernel, against NumPy."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import mesh_of

import jax_nki
from jax_nki import decode_attention

INT32 = np.iinfo(np.int32)
BOTH_FORMS = pytest.mark.parametrize("form", ["reference", "lnc2"], indirect=True)


def numpy_attention(q, k, v, lengths, scale=None):
    q, k, v = (np.asarray(each, np.float64) for each in (q, k, v))
    out, group = np.zeros(q.shape), q.shape[1] // k.shape[1]
    scale = q.shape[2] ** -0.5 if scale is None else scale
    for b, h in np.ndindex(q.shape[:2]):
        if (length := int(lengths[b])) > 0:
            scores = scale * (k[b, h // group, :length] @ q[b, h])
            weights = np.exp(scores - scores.max())
            out[b, h] = weights @ v[b, h // group, :length] / weights.sum()
    return out


def assert_close(found, expected):
    """Values are about 1 in size. A 16-bit dtype rounds the weights, and then the result."""
    tolerance = {"float32": 1e-5, "bfloat16": 2**-7, "float16": 2**-10}[found.dtype.name]
    assert found.shape == expected.shape
    np.testing.assert_allclose(np.float64(found), expected, tolerance, tolerance, equal_nan=False)


def operands(batch, heads, kv_heads, length, depth, dtype=np.float32, seed=0):
    rng = np.random.default_rng(seed)
    shapes = (batch, heads, depth), *2 * [(batch, kv_heads, length, depth)]
    return [rng.standard_normal(shape, np.float32).astype(dtype) for shape in shapes]


def spoil_unused(k, v, lengths):
    for b, length in enumerate(np.maximum(lengths, 0)):
        k[b, :, length:] = v[b, :, length:] = np.nan if b % 3 else np.inf


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_nan_in_the_unused_cache_and_an_empty_sequence(form, dtype):
    (q, k, v), lengths = operands(4, 8, 2, 512, 64, dtype), [0, 1, 129, 512]
    for b, length in enumerate(lengths):
        k[b, :, length:] = v[b, :, length:] = np.nan
    out = decode_attention(q, k, v, lengths)
    assert out.dtype == dtype and not out[0].any()
    assert_close(out, numpy_attention(q, k, v, lengths))


@BOTH_FORMS
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1, 1, 1, 1), jnp.float32),
        ((5, 9, 3, 301, 7), jnp.bfloat16),
        ((3, 4, 2, 77, 200), jnp.float16),
        ((2, 262, 2, 130, 16), jnp.float32),
    ],
)
def test_any_lengths_are_clamped(form, shape, dtype):
    rng, run, (batch, *_, length, _) = np.random.default_rng(1), jax.jit(decode_attention), shape
    edges = [INT32.min, -1, 0, 1, 127, 128, 129, length - 1, length, length + 1, INT32.max]
    for seed in range(10):
        q, k, v = operands(*shape, dtype, seed)
        lengths = np.int32(rng.choice(edges if seed % 2 else length + 1, batch))
        spoil_unused(k, v, lengths)
        assert_close(run(q, k, v, lengths), numpy_attention(q, k, v, lengths))


@pytest.mark.parametrize(
    ("shape", "chip", "lnc"),
    [
        pytest.param((2, 40, 40, 140, 128), "trn3", 2, id="several sets of heads"),
        pytest.param((2, 4, 2, 140, 2200), "trn1", 1, id="a head wider than a tile"),
        pytest.param((170, 2, 1, 140, 128), "trn2", 2, id="softmaxes too many for SBUF"),
    ],
)
def test_the_kernel_on_large_shapes(shape, chip, lnc):
    (q, k, v), lengths = operands(*shape), np.arange(139, 139 - shape[0], -1, np.int32)
    spoil_unused(k, v, lengths)
    with jax_nki.simulate(), jax_nki.target(chip, lnc=lnc):
        assert_close(decode_attention(q, k, v, lengths), numpy_attention(q, k, v, lengths))


@pytest.mark.parametrize(
    ("shape", "dtype", "chip", "lnc"),
    [
        ((9, 8, 2, 4200, 128), jnp.bfloat16, "trn2", 2),
        ((5, 3, 3, 9000, 24), jnp.float32, "trn2", 1),
        ((3, 40, 1, 5000, 160), jnp.float16, "trn3", 2),
        ((6, 6, 2, 3000, 64), jnp.float32, "trn1", 1),
    ],
)
def test_streams_that_span_slots_trips_and_cores_stay_apart(shape, dtype, chip, lnc):
    rng, (batch, heads, kv_heads, length, _) = np.random.default_rng(0), shape
    with jax_nki.simulate(), jax_nki.target(chip, lnc=lnc):
        run = jax.jit(decode_attention)
        for share in 1, 0.9, 0.5, 0.3, 0.1, 0.01:
            q, k, v = operands(*shape, dtype)
            lengths = np.int32((length - 1) * rng.uniform(share**2, share, batch) + 1)
            lengths[2] *= share == 1
            spoil_unused(k, v, lengths)
            expected = numpy_attention(q, k, v, lengths)
            k[0, 0, lengths[0] - 1] = v[1, -1, 0] = np.nan
            out, group = np.array(run(q, k, v, lengths)), heads // kv_heads
            assert np.isnan(out[0, :group]).all() and np.isnan(out[1, -group:]).all()
            out[0, :group] = out[1, -group:] = expected[0, :group] = expected[1, -group:] = 0
            assert_close(out, expected)


@BOTH_FORMS
def test_any_scale(form):
    (q, k, v), lengths = operands(2, 4, 2, 300, 8), np.uint16([300, 131])
    q, k = np.round(q), np.round(k)  # Exact scores, so that a large scale magnifies no error.
    spoil_unused(k, v, lengths)
    for scale in 0, -0.5, np.float32(1024):
        found = decode_attention(q, k, v, lengths, scale=scale)
        assert_close(found, numpy_attention(q, k, v, lengths, scale))


@BOTH_FORMS
def test_float32_queries_on_a_narrow_cache(form):
    (q, k, v), lengths = operands(2, 4, 2, 140, 8), [140, 3]
    k, v = k.astype(jnp.bfloat16), v.astype(jnp.float16)
    out = decode_attention(q, k, v, lengths)
    assert out.dtype == jnp.float32
    assert_close(out, numpy_attention(q, k, v, lengths))


def test_one_sequence_or_head_cannot_spoil_another(form):
    (q, k, v), lengths = operands(4, 8, 2, 512, 64), [200, 300, 129, 0]
    expected = numpy_attention(q, k, v, lengths)
    k[0, 0, 5] = v[1, 1, 5] = q[3] = np.nan
    out = np.array(decode_attention(q, k, v, lengths))
    assert np.isnan(out[0, :4]).all() and np.isnan(out[1, 4:]).all()
    out[0, :4] = out[1, 4:] = expected[0, :4] = expected[1, 4:] = 0
    assert_close(out, expected)


@BOTH_FORMS
def test_32_decode_steps_compile_once(form):
    q, keys, values = operands(2, 4, 2, 160, 16)

    @jax.jit
    def step(k, v, lengths):
        new = jnp.arange(2), slice(None), lengths
        k, v = k.at[new].set(jnp.asarray(keys)[new]), v.at[new].set(jnp.asarray(values)[new])
        return decode_attention(q, k, v, lengths + 1), (k, v, lengths + 1)

    k, v, lengths = keys.copy(), values.copy(), np.int32([0, 110])
    spoil_unused(k, v, lengths)
    state = jax.device_put((k, v, lengths))
    for steps in range(1, 33):
        out, state = step(*state)
        assert_close(out, numpy_attention(q, keys, values, lengths + steps))
    assert step._cache_size() == 1


@BOTH_FORMS
def test_vmap_over_any_operands(form):
    lanes = [operands(2, 4, 2, 130, 8, seed=seed) for seed in range(3)]
    stacked = *map(np.stack, zip(*lanes, strict=True)), np.int32([[130, 2], [0, 129], [64, 7]])
    for mapped in *np.eye(4, dtype=int), (1, 1, 1, 1):
        pairs = list(zip(stacked, mapped, strict=True))
        given = [np.moveaxis(each, 0, 1) if has else each[0] for each, has in pairs]
        found = jax.vmap(decode_attention, [1 if has else None for has in mapped])(*given)
        expected = [numpy_attention(*(each[i * has] for each, has in pairs)) for i in range(3)]
        assert_close(found, np.stack(expected))

    qs, (_, k, v), all_lengths = stacked[0], lanes[0], stacked[3]
    inner = jax.vmap(decode_attention, (0, None, None, None))
    found = jax.vmap(inner, (None, None, None, 0))(qs, k, v, all_lengths)
    for i, j in itertools.product(range(3), repeat=2):
        assert_close(found[i, j], numpy_attention(qs[j], k, v, all_lengths[i]))


@BOTH_FORMS
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map_over_sequences_and_heads(form, check_vma):
    (q, k, v), lengths = operands(4, 8, 2, 300, 8), np.int32([0, 1, 300, 129])
    split = jax.P("x", "y")
    specs = {"in_specs": (split, split, split, jax.P("x")), "out_specs": split}
    sharded = jax.shard_map(decode_attention, mesh=mesh_of(x=2, y=2), check_vma=check_vma, **specs)
    assert_close(jax.jit(sharded)(q, k, v, lengths), numpy_attention(q, k, v, lengths))


@BOTH_FORMS
def test_empty_arrays(form):
    for shape in (
        (0, 2, 1, 4, 3),
        (2, 0, 1, 4, 3),
        (2, 0, 0, 4, 3),
        (2, 2, 1, 0, 3),
        (2, 2, 1, 4, 0),
    ):
        q, k, v = operands(*shape)
        assert_close(decode_attention(q, k, v, np.ones(len(q), int)), np.zeros(q.shape))


def test_differentiating_says_that_it_is_for_inference():
    q, k, v = operands(1, 1, 1, 2, 2)
    with pytest.raises(NotImplementedError, match="for inference"):
        jax.grad(lambda q: decode_attention(q, k, v, [2]).sum())(q)
    with pytest.raises(NotImplementedError, match="for inference"):
        jax.jvp(jax.jit(lambda v: decode_attention(q, k, v, [2])), (v,), (v,))
    stopped = jax.grad(lambda q: (q * decode_attention(jax.lax.stop_gradient(q), k, v, [2])).sum())
    assert_close(stopped(q), numpy_attention(q, k, v, [2]))


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"k": np.ones((2, 2, 5, 3), np.int8)}, TypeError, "k is int8; cast it to float32"),
        ({"q": np.ones((2, 1, 4, 3), np.float32)}, ValueError, r"q has shape .*\[B, H, D\]"),
        ({"v": np.ones((2, 2, 6, 3), np.float32)}, ValueError, "give them the same shape"),
        ({"q": np.ones((2, 4, 7), np.float32)}, ValueError, "same first and last dimensions"),
        ({"q": np.ones((2, 3, 3), np.float32)}, ValueError, "q has 3 heads and k has 2"),
        ({"lengths": 3}, ValueError, "one length for each of the 2 sequences"),
        ({"lengths": [True, False]}, TypeError, "lengths is bool"),
        ({"scale": "1"}, ValueError, "scale is '1'; pass one finite number"),
    ],
)
def test_bad_arguments(changed, error, message):
    arguments = dict(zip("qkv", operands(2, 4, 2, 5, 3), strict=True), lengths=[1, 2])
    with pytest.raises(error, match=message):
        decode_attention(**arguments | changed)


def test_a_traced_scale_is_refused():
    attend = functools.partial(decode_attention, *operands(1, 1, 1, 2, 2), [2])
    with pytest.raises(TypeError, match=r"scale is traced.*static_argnames"):
        jax.jit(attend)(scale=0.5)
