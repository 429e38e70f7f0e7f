"""Each instruction's derivative, in both modes, against JAX's of the same maths."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from derivative_support import assert_derivatives, normal, stored, tile
from jax import lax
from jax.scipy.special import erf

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki.ir import operators
from jax_nki.ir.spec import SPECS

X, Y, COLUMN = normal(32, 24), normal(32, 24, seed=1), normal(32, 1)
CMD = nisa.reduce_cmd


def check(body, maths, *args, chip="trn2", **options):
    """`body` takes tiles, and returns one or several."""

    def kernel(*tensors):
        results = body(*map(nl.load, tensors))
        return [stored(x) for x in (results if isinstance(results, tuple) else [results])]

    with jax_nki.target(chip):
        assert_derivatives(jax_nki.kernel(kernel), maths, *args, **options)


def into(instruction, shape, *args, dtype=nl.float32, buffer=nl.sbuf, **kwargs):
    instruction(dst := tile(*shape, dtype=dtype, buffer=buffer), *args, **kwargs)
    return dst


def slope(f):
    return jnp.vectorize(jax.grad(f))


def by_sigmoid(x):
    return x * jax.nn.sigmoid(1.702 * x)


def gelu(x):
    return jax.nn.gelu(x, approximate=False)


ACTIVATIONS = {
    "copy": lambda x: x,
    "gelu": gelu,
    "gelu_dx": slope(gelu),
    "gelu_apprx_tanh": jax.nn.gelu,
    "gelu_apprx_sigmoid": by_sigmoid,
    "gelu_apprx_sigmoid_dx": slope(by_sigmoid),
    "silu_dx": slope(jax.nn.silu),
    "erf": erf,
    "erf_dx": slope(erf),
    "rsqrt": lax.rsqrt,
}


@pytest.mark.parametrize("name", sorted(operators.ACTIVATIONS - {"prelu", "log1p"}))
def test_activations(name):
    f = ACTIVATIONS.get(name) or getattr(jax.nn, name, None) or getattr(jnp, name)
    operands = X, COLUMN, normal(32, 1, seed=2)
    if name in ("log", "sqrt", "rsqrt", "reciprocal"):
        operands = [abs(x) + 0.5 for x in operands]

    def body(x, scale, bias):
        total = tile(32, 1)
        y = into(nisa.activation_reduce, x.shape, getattr(nl, name), x, nl.add, total, bias, scale)
        return y, total

    check(body, lambda x, a, b: (y := f(x * a + b), y.sum(1, keepdims=True)), *operands)


BINARY = {
    "abs_max": lambda x, y: jnp.where(abs(x) > abs(y), x, y),
    "abs_min": lambda x, y: jnp.where(abs(x) < abs(y), x, y),
    "greater": lambda x, y: (x > y).astype(x.dtype),
}


@pytest.mark.parametrize(
    "name", ["add", "subtract", "multiply", "maximum", "minimum", "power", *BINARY]
)
def test_operators(name):
    f, op = BINARY.get(name) or getattr(jnp, name), getattr(nl, name)

    def body(x, y, c):
        return (
            into(nisa.tensor_tensor, x.shape, x, y, op),
            into(nisa.tensor_scalar, x.shape, x, op, c, True, nl.multiply, c),
            into(nisa.scalar_tensor_tensor, x.shape, x, op, 1.5, nl.subtract, y, reverse1=True),
        )

    operands = [abs(x) + 0.1 if name == "power" else x for x in (X, Y, COLUMN)]
    check(body, lambda x, y, c: (f(x, y), f(c, x) * c, y - f(x, 1.5)), *operands, chip="trn3")


@pytest.mark.parametrize("name", ["floor", "sin", "cos", "tan", "divide", "mod", "fmod", "log1p"])
def test_functions_of_the_language(name):
    operands = (X, abs(Y) + 0.3) if name in ("divide", "mod", "fmod") else (abs(X) / 4,)
    check(getattr(nl, name), getattr(jnp, name), *operands, chip="trn3")


@pytest.mark.parametrize("name", ["sum", "max", "min", "prod"])
@pytest.mark.parametrize("axis", [(2,), (1, 2)])
def test_reductions_with_ties_and_zeros(name, axis):
    x = jnp.round(2 * normal(32, 3, 4)) / 2
    check(
        lambda x: getattr(nl, name)(x, axis, keepdims=True),
        lambda x: getattr(jnp, name)(x, axis, keepdims=True),
        x,
    )


@pytest.mark.parametrize(
    ("name", "f"), [("add", jnp.sum), ("maximum", jnp.max), ("average", jnp.mean)]
)
def test_reductions_over_partitions(name, f):
    check(
        lambda x: into(nisa.tensor_partition_reduce, (1, 24), getattr(nl, name), x),
        lambda x: f(x, 0, keepdims=True),
        jnp.round(X),
    )


def test_totals_that_stay_in_the_accumulators():
    def body(x, y, c):
        sums, largest, late = tile(32, 1), tile(32, 1), tile(32, 1)
        into(nisa.activation, x.shape, nl.exp, x, reduce_op=nl.add, reduce_cmd=CMD.reset_reduce)
        options = {"reduce_cmd": CMD.load_reduce, "reduce_init": c}
        into(nisa.tensor_scalar_reduce, x.shape, x, nl.multiply, 2.0, nl.maximum, **options)
        into(
            nisa.activation,
            x.shape,
            nl.square,
            y,
            reduce_op=nl.add,
            reduce_res=sums,
            reduce_cmd=CMD.reduce,
        )
        options = {"reduce_cmd": CMD.reduce, "reduce_res_negate": True}
        into(nisa.tensor_scalar_reduce, x.shape, y, nl.add, c, nl.maximum, largest, **options)
        into(nisa.activation, x.shape, nl.tanh, y, reduce_res=late)
        return sums, largest, late

    def maths(x, y, c):
        sums = (jnp.exp(x) + y**2).sum(1, keepdims=True)
        return sums, -jnp.hstack([c, 2 * x, y + c]).max(1, keepdims=True), sums

    check(body, maths, X, Y, 3 * COLUMN)


@pytest.mark.parametrize(
    ("op0", "op1"), [("multiply", "add"), ("add", "maximum"), ("subtract", "multiply")]
)
def test_scans(op0, op1):
    def body(x, y, c):
        return into(nisa.tensor_tensor_scan, x.shape, x, y, c, getattr(nl, op0), getattr(nl, op1))

    def maths(x, y, c):
        def step(state, pair):
            state = getattr(jnp, op1)(getattr(jnp, op0)(pair[0], state), pair[1])
            return state, state

        return lax.scan(step, c[:, 0], (x.T, y.T))[1].T

    check(body, maths, X, Y, COLUMN)


def test_a_cumulative_sum_that_goes_on():
    def body(x, y, c):
        first = into(nisa.tensor_scalar_cumulative, x.shape, x, nl.multiply, nl.add, c)
        return first, into(
            nisa.tensor_scalar_cumulative, x.shape, y, nl.add, nl.add, 1.0, reduce_cmd=CMD.reduce
        )

    check(body, lambda x, y, c: jnp.split(jnp.hstack([x * c, y + 1]).cumsum(1), 2, 1), X, Y, COLUMN)


def test_statistics():
    def body(x):
        triples = tile(32, 12)
        nisa.bn_stats(triples[:, :6], x[:, :15])
        nisa.bn_stats(triples[:, 6:], x[:, 15:])
        return into(nisa.bn_aggr, (32, 2), triples)

    check(body, lambda x: jnp.stack([x.mean(1), x.var(1)], 1), X + 2)


def test_selects_stop_what_is_not_finite():
    rows, columns = np.indices(X.shape)

    def body(x, y, c, flags):
        y = nl.multiply(y, nl.reciprocal(nl.copy(flags, nl.float32)))  # Infinite where unused.
        top, bounds = tile(32, 1), [nl.full((32, 1), at, nl.float32) for at in (5, 20)]
        return (
            into(nisa.affine_select, x.shape, [[-1, 24]], 1, x, -3.0, nl.greater_equal),
            into(
                nisa.select_reduce, x.shape, flags, x, c, top, CMD.reset_reduce, reverse_pred=True
            ),
            top,
            nl.exp(
                into(nisa.range_select, x.shape, x, nl.greater, nl.less, *bounds, range_start=2)
            ),
        )

    def maths(x, y, c, flags):
        chosen = jnp.where(flags, c, x)
        inside = jnp.where((columns > 3) & (columns < 18), jnp.exp(x), 0)
        return jnp.where(rows >= columns, x, -3), chosen, chosen.max(1, keepdims=True), inside

    check(body, maths, X, Y, COLUMN, (Y > 0).astype(jnp.uint8))
    check(
        lambda x, y: nl.where(nl.greater(x, 0), nl.square(x), y),
        lambda x, y: jnp.where(x > 0, x * x, y),
        X,
        Y,
    )


def test_trn3_activations():
    def body(x, a, b):
        total = tile(32, 1)
        y = into(nisa.activate2, x.shape, nl.prelu, x, a, b, nl.multiply, nl.subtract, relu_param=a)
        return y, into(nisa.exponential, x.shape, x, a, total, CMD.reset_reduce), total

    def maths(x, a, b):
        z, e = x * a - b, jnp.exp(x - a)
        return jnp.where(z < 0, z * a, z), e, e.sum(1, keepdims=True)

    check(body, maths, X, COLUMN, normal(32, 1, seed=4), chip="trn3")


@pytest.mark.parametrize("count", [5, 40])
def test_gathers_within_partitions(count):
    indices = np.random.default_rng(0).integers(0, 24, (32, count)).astype(np.uint32)
    check(nl.gather_flattened, lambda x, i: jnp.take_along_axis(x, i, 1), X, indices)


def test_local_gather():
    index = np.random.default_rng(0).integers(0, 24, (32, 1)).astype(np.uint16)
    places = np.repeat(index.reshape(2, 16), 16, 0)
    check(
        lambda x, i: into(nisa.local_gather, (32, 16), x, i),
        lambda x, _: jnp.take_along_axis(x, places, 1),
        X,
        index,
    )


def test_the_largest_sixteen():
    def body(x):
        first = into(nisa.max8, (32, 8), x)
        rest = into(nisa.nc_match_replace8, x.shape, x, first, -9.0)
        return first, into(nisa.max8, (32, 8), rest)

    check(body, lambda x: jnp.split(lax.top_k(x, 16)[0], 2, 1), X)


def test_a_shuffle_that_repeats_and_keeps_rows():
    mask = np.array([255 if i % 5 == 0 else i // 3 for i in range(32)])

    def body(x, y):
        nisa.nc_stream_shuffle(y, x, mask.tolist())
        return y

    check(body, lambda x, y: jnp.where(mask[:, None] == 255, y, x[mask % 32]), X, Y)


@pytest.mark.parametrize("chip", ["trn1", "trn2"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(jnp.float32, 2e-5), (jnp.bfloat16, 2e-2), (jnp.float16, 2e-3)]
)
def test_matmuls_that_accumulate_in_parts(chip, dtype, tolerance):
    def body(a, b):
        total = tile(24, 300, buffer=nl.psum)
        nisa.nc_matmul(total[:, :100], a, b[:, 200:])
        nisa.nc_matmul(total, a, b)  # It adds to the first columns, and overwrites the others.
        nisa.nc_matmul(total[:, 50:74], a, a, accumulate=True)
        return total

    def maths(a, b):
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
        return (a.T @ b).at[:, :100].add(a.T @ b[:, 200:]).at[:, 50:74].add(a.T @ a)

    check(
        body, maths, X.astype(dtype), normal(32, 300, dtype=dtype), chip=chip, tolerance=tolerance
    )


def test_tangents_pass_through_fp8():
    def body(a, b):
        a, b = (nl.copy(x, nl.float8_e4m3) for x in (a, b))
        return into(
            nisa.nc_matmul,
            (6, 10),
            a,
            b,
            buffer=nl.psum,
            perf_mode=nisa.matmul_perf_mode.double_row,
        )

    operands = (jnp.round(normal(32, 2, n) * 2) / 2 for n in (6, 10))
    check(body, lambda a, b: jnp.einsum("kim,kin->mn", a, b), *operands, tolerance=1e-2)


def test_transposes():
    def body(x):
        cube = into(nisa.dma_transpose, (4, 6, 32), x.reshape((32, 6, 4)))
        return nl.transpose(x), into(nisa.nc_transpose, (24, 32), x), cube

    check(body, lambda x: (x.T, x.T, x.reshape(32, 6, 4).T), X)


def test_signs_masks_and_copies_of_bits():
    def body(x, flags):
        bits = x.view(nl.int32)

        def changed(instruction, *args):
            return into(instruction, x.shape, bits, *args, dtype=nl.int32).view(nl.float32)

        halves = nl.copy(x.view(nl.uint16)).view(nl.float32)
        return (
            changed(nisa.tensor_scalar, nl.bitwise_and, 0x7FFFFFFF),
            changed(nisa.tensor_scalar, nl.bitwise_xor, -(2**31)),
            changed(nisa.tensor_tensor, flags, nl.bitwise_and),
            halves,
        )

    check(body, lambda x, m: (abs(x), -x, jnp.where(m, x, 0), x), X, -(Y > 0).astype(jnp.int32))


def test_dropout_masks_a_tangent_as_it_masked_the_value():
    @jax_nki.kernel
    def drop(x, seed):
        nl.random_seed(nl.load(seed))
        return stored(nl.square(nl.dropout(nl.load(x), 0.5)))

    seed = np.full((1, 1), 7, np.uint32)
    kept = drop(jnp.ones_like(X), seed)
    assert 0.3 < kept.mean() < 0.7
    assert_derivatives(drop, lambda x, _: kept * x * x, X, seed)


def test_the_instructions_without_a_derivative_are_those_listed():
    lacking = {name for name, spec in SPECS.items() if not (spec.jvp or spec.decomposition)}
    discrete = (
        "register",
        "scalar",
        "rand",
        "rng",
        "set_rng",
        "rank",
        "collective_permute_implicit_c",
    )
    assert {name for name in lacking if not name.startswith(discrete)} == {
        *("memset", "iota", "core_barrier", "device_print"),  # These read no float.
        *("nc_find_index8", "nonzero_with_count", "sequence_bounds"),  # These give positions.
        *("quantize_mx", "nc_matmul_mx", "topk", "all_gather_v", "all_to_all_v"),
    }
