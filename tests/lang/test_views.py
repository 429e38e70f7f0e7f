"""Views and tile arithmetic, against the same expressions in NumPy."""

import dataclasses

import numpy as np
import pytest
from support import returned

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki import KernelError

X = np.arange(6 * 4 * 10, dtype=np.float32).reshape(6, 4, 10)


def through(view, *arrays):
    """What a DMA reads from `view(*tensors)`."""

    def read(*tensors):
        source = view(*tensors)
        out = nl.ndarray(source.shape, source.dtype, nl.shared_hbm)
        nisa.dma_copy(out, source)
        return out

    return jax_nki.kernel(read)(*arrays)


@pytest.mark.parametrize(
    "view, expected",
    [
        (lambda t: t[-1, ..., 2], X[-1, ..., 2]),
        (lambda t: t[1, 2, 3], X[1, 2, 3:4]),
        (lambda t: t[:, None, 1:99], X[:, None, 1:]),
        (lambda t: t[nl.ds(2, 3)], X[2:5]),
        (lambda t: t[1:].base_tensor, X[1:]),
        (lambda t: t.slice(2, 1, 9, 3), X[:, :, 1:9:3]),
        (lambda t: t.permute((2, 0, 1)), X.transpose(2, 0, 1)),
        (lambda t: t[:, :1].broadcast(1, 3), X[:, :1].repeat(3, 1)),
        (lambda t: t.reshape_dim(2, (-1, 5)).flatten_dims(0, 2), X.reshape(-1, 5)),
        (lambda t: t[:, :, ::2].reshape((24, 5)), X[:, :, ::2].reshape(24, 5)),
        (lambda t: t.expand_dim(0).squeeze_dim(0).select(1, 2), X[:, 2]),
        (lambda t: t[1:].view(nl.uint8), X[1:].view(np.uint8)),
        (lambda t: t.view(nl.uint16).view(nl.int32), X.view(np.int32)),
        (lambda t: t[1].ap([[0, 2], [-3, 4]], offset=9), X[1, 0, [[9, 6, 3, 0]] * 2]),
        (lambda t: t.ap([[1, 4]], offset=2, dtype=nl.uint16), X.view(np.uint16)[0, 0, 2:6]),
        (
            lambda t: t.rearrange(("a", "b", ("c", "d")), ("d", ("a", "b"), "c"), {"c": 2}),
            X.reshape(24, 2, 5).transpose(2, 0, 1),
        ),
        (lambda t: nl.load(t)[2], X[2:3]),
        (lambda t: nl.load(t)[:, 1, 2], X[:, 1, 2:3]),
        (lambda t: nl.load(t).ap([[40, 2], [10, 3]], offset=81), X[2:4, :3, 1]),
    ],
)
def test_static_views(view, expected):
    np.testing.assert_array_equal(through(view, X), expected, strict=True)


@pytest.mark.parametrize("seed", range(12))
def test_random_chains_of_views_match_numpy(seed):
    random = np.random.default_rng(seed)
    steps, expected = [], X
    for _ in range(4):
        order = tuple(random.permutation(expected.ndim))
        expected = expected.transpose(order)
        key = tuple(slice(random.integers(n), None, random.integers(1, 3)) for n in expected.shape)
        expected = expected[key]
        steps.append((order, key))

    def view(t):
        for order, key in steps:
            t = t.permute(order)[key]
        return t

    np.testing.assert_array_equal(through(view, X), expected, strict=True)


@pytest.mark.filterwarnings("ignore:.*SBUF view with a run-time offset")
def test_run_time_offsets_count_along_indirect_dim():
    two, rows = np.array([[2]], np.int32), np.array([[5], [0], [5]], np.int32)
    for view, index, expected in [
        (lambda t, i: t.ap([[1, 10]], scalar_offset=nl.load(i)), two, X[2, 0]),
        (lambda t, i: t.ap([[40, 6]], 3, nl.load(i), indirect_dim=1), two, X[:, 2, 3]),
        (lambda t, i: t.reshape((48, 5)).ap([[1, 5]], None, nl.load(i)), two, X[0, 1, :5]),
        (lambda t, i: nl.load(t)[:, nl.load(i)], two, X[:, 2]),
        (
            lambda t, i: t.ap([[1, 3], [2, 4]], vector_offset=nl.load(i)),
            rows,
            X[[5, 0, 5], 0, :8:2],
        ),
        (lambda t, i: t.vector_select(0, nl.load(i))[:, 1], rows, X[[5, 0, 5], 1]),
    ]:
        np.testing.assert_array_equal(through(view, X, index), expected, strict=True)


@pytest.mark.parametrize(
    "view, words",
    [
        (lambda t: t[6], "outside dimension 0"),
        (lambda t: t[0, 0, 0, 0], "4 indices"),
        (lambda t: nisa.dma_copy(t[0], t[3:3]), "src is .* which is empty"),
        (lambda t: nisa.memset(nl.load(t)[:, nl.ds(4, 0)], 0), "dst is .* which is empty"),
        (lambda t: t[nl.ds(7, 0)], "outside dimension 0"),
        (lambda t: t[nl.ds(1, -1)], "not negative"),
        (lambda t: t[::-1], "runs backwards"),
        (lambda t: t[[0, 1]], "pass a register"),
        (lambda t: t.slice(0, 2, 7), "outside dimension 0"),
        (lambda t: t.reshape((7, 3)), "product is 240"),
        (lambda t: t[:, :3].reshape((18, 10)), "cannot be seen as"),
        (lambda t: t.ap([[40, 7]]), "reaches elements 0 to 240"),
        (lambda t: t.ap([40, 7]), r"\[\[stride, count\]"),
        (lambda t: nl.load(t).permute((1, 0, 2)), "tied to the partitions"),
        (lambda t: nl.load(t).ap([[10, 2], [1, 2]]), "make it 40"),
        (lambda t: nl.ndarray((4, 0), nl.float32), "positive Python ints"),
        (lambda t: nl.ndarray((4, 4), np.float64), "no dtype float64"),
        (lambda t: nisa.tensor_copy(nl.load(t), t), "must be in sbuf or psum"),
        (lambda t: nisa.tensor_copy(nl.load(t), source=t), r"it takes \(dst, src"),
        (lambda t: nisa.activation(nl.load(t), nl.add, nl.load(t)), "op must be one of"),
        (lambda t: nisa.no_such_thing, "no nki.isa.no_such_thing"),
    ],
)
def test_bad_views_and_calls(view, words):
    with pytest.raises(KernelError, match=words) as caught:
        through(view, X)
    assert caught.value.location.file == __file__


def test_a_core_with_no_work_may_take_an_empty_share():
    def double(x):
        out = nl.empty_like(x)
        half = x.shape[0] // 2
        mine = nl.ds(half, x.shape[0] - half) if nl.program_id(0) else nl.ds(0, half)
        source, target = x[mine], out[mine.start : mine.start + mine.size]
        for row in range(source.shape[0]):
            nl.store(target[row], nl.multiply(nl.load(source[row]), 2.0))
        return out

    np.testing.assert_array_equal(jax_nki.kernel(double, lnc=2)(X[:1]), 2 * X[:1])
    with pytest.raises(KernelError, match=r"returned .* which is empty"):
        jax_nki.kernel(lambda x: x[2:2])(X)


A = np.random.default_rng(0).uniform(1, 2, (6, 8)).astype(np.float32)


@pytest.mark.parametrize(
    "compute, expected",
    [
        (lambda a: nl.subtract(3.0, a), 3 - A),
        (lambda a: nl.divide(a, a[:, 0]), A / A[:, :1]),
        (lambda a: nl.add(a, a[0]), A + A[0]),
        (lambda a: nl.greater(a, 1.5, dtype=nl.uint8), (A > 1.5).astype(np.uint8)),
        (lambda a: nl.negative(nl.log(a)), -np.log(A)),
        (lambda a: nl.mean(a, axis=1, keepdims=True), A.mean(1, keepdims=True)),
        (lambda a: nl.max(a.reshape((6, 2, 4)), axis=[2]), A.reshape(6, 2, 4).max(2)),
        (lambda a: nl.broadcast_to(a[0:1, 0:1], (5, 3)), np.full((5, 3), A[0, 0])),
        (lambda a: nl.copy(nl.transpose(a)), A.T),
        (lambda a: nl.copy(nl.matmul(a, a, transpose_x=True)), A.T @ A),
        (lambda a: nl.copy(nl.matmul(a[:, :6], a)), A[:, :6] @ A),
        (lambda a: nl.invert(a.view(nl.int32)), ~A.view(np.int32)),
    ],
)
def test_tile_arithmetic(compute, expected):
    found = jax_nki.kernel(lambda a: returned(compute(nl.load(a))))(A)
    np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


def test_filling_hbm_and_constants():
    def make():
        return nl.full((130, 3, 5), 7, nl.int16, nl.shared_hbm), nl.shared_constant(A)

    with pytest.warns(jax_nki.KernelWarning, match="fill a new tensor in HBM"):
        sevens, constant = jax_nki.kernel(make)()
    np.testing.assert_array_equal(sevens, np.full((130, 3, 5), 7, np.int16), strict=True)
    np.testing.assert_array_equal(constant, A)


def test_dtypes_are_strings_that_numpy_understands():
    assert str(nl.float8_e4m3) == "float8_e4m3" and {"bfloat16": 2}[nl.bfloat16] == 2
    assert nl.float32 == np.float32 and nl.float32 != np.float16 and nl.float32 != nl.tfloat32
    assert np.dtype(nl.bfloat16).itemsize == 2


def test_nki_objects_have_fields_with_or_without_dataclass():
    class Plain(nl.NKIObject):
        rows: int
        columns = 4

        def __post_init__(self):
            self.label = f"{self.rows}x{self.columns}"

    @dataclasses.dataclass(frozen=True)
    class Frozen(nl.NKIObject):
        rows: int
        seen: list = dataclasses.field(default_factory=list)

    assert (Plain(2).label, Plain(columns=5).label) == ("2x4", "Nonex5")
    assert (Frozen().rows, Frozen(3).seen) == (None, [])


def test_an_input_is_in_hbm_under_either_name():
    def like(x):
        assert x.buffer == x[1].buffer == nl.hbm and nl.shared_hbm == x.buffer != nl.sbuf
        out = nl.empty_like(x)
        assert out.buffer is nl.shared_hbm and out.buffer != nl.hbm
        nisa.dma_copy(out, x)
        return out

    np.testing.assert_array_equal(jax_nki.kernel(like)(X), X)
