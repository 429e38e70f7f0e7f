"""Kernels that have failed on a chip, and spellings that only older releases of NKI took."""

import importlib
import warnings

import numpy as np
import pytest
from neuron_double import installed, lower_for_neuron
from recording import recorded, warnings_of
from support import marked_line, returned

import jax_nki
import nki
import nki.isa as nisa
import nki.language as nl


def gpsimd(x, op):
    nisa.tensor_tensor(nl.load(x), nl.load(x), nl.load(x), op, engine=nisa.engine.gpsimd)


def from_partition(x, start):
    t = nl.load(x)
    nisa.tensor_tensor(t[:32], t[:32], nl.load(x)[start : start + 32], nl.add)


def biased(x, op):
    t = nl.load(x)
    nisa.activation(t, op, t, bias=t[:, :1])


def reads(x, written):
    t = nl.ndarray(x.shape, x.dtype)
    if written:
        t[:1, :1] = 0
    return returned(t)


def accumulates(x, cleared):
    total = (nl.zeros if cleared else nl.ndarray)(x.shape, x.dtype)
    nl.fori_loop(0, 2, lambda _: nisa.tensor_tensor(total, total, nl.load(x), nl.add))


def scaled(x, start):
    t = nl.load(x)
    nisa.scalar_tensor_tensor(
        t[:32], t[:32], nl.multiply, t[start : start + 32, :1], nl.add, t[:32]
    )


def product(x, dtype):
    nl.matmul(nl.load(x, dtype), nl.load(x, dtype), transpose_x=True)


@pytest.mark.parametrize(
    ("kernel", "bad", "good", "message"),
    [
        (gpsimd, nl.maximum, nl.multiply, "NCC_IBIR766"),
        (from_partition, 32, 0, "NCC_IBIR297"),
        (biased, nl.copy, nl.relu, "a bias has been dropped"),
        (reads, False, True, "nothing has written, so"),
        (accumulates, False, True, "nothing has written, so"),
        (scaled, 32, 0, "NCC_IBIR297"),
        (product, nl.bfloat16, nl.float32, "refuses nl.matmul of bfloat16"),
        (lambda x, shape: nl.zeros(shape, x.dtype), (8,), (8, 1), "one dimension"),
        (lambda x, at: nl.zeros((8, 8), x.dtype, at), nl.shared_hbm, nl.sbuf, "new tensor in HBM"),
        (lambda x, n: nl.zeros((128, n), nl.uint8), 180_217, 180_216, "only 180,216"),
    ],
)
def test_a_warning_for_each_and_none_for_its_neighbour(kernel, bad, good, message):
    def given(argument):
        return warnings_of(lambda x: kernel(x, argument) and None, (64, 8), chip="trn1")

    (warning,) = given(bad)
    assert message in warning and "tests/" in warning
    assert not given(good)


def test_a_bias_is_safe_after_trn1_and_a_reduction_makes_no_flat_tile():
    assert not warnings_of(lambda x: biased(x, nl.copy), (64, 8))
    assert not warnings_of(lambda x: returned(nl.sum(nl.load(x), 1)), (64, 8))


def test_rows_that_span_4_gib():
    def kernel(x):
        nl.load(x[:, :8])  # here

    with pytest.raises(jax_nki.KernelError, match=r"span 4\.0 GiB") as raised:
        recorded(kernel, (128, 2**23))
    assert marked_line(kernel) in str(raised.value)
    assert "4 GiB too low" in warnings_of(kernel, (2, 2**29))[0]
    assert not warnings_of(kernel, (128, 2**23 - 1)) + warnings_of(kernel, (64, 2**23))


@pytest.mark.parametrize("older", [{"dtype": nl.bfloat16}, {"mask": None}])
@pytest.mark.parametrize(
    "call",
    [
        lambda dst, src, **older: nisa.tensor_copy(dst, src, **older),
        lambda dst, src, **older: nisa.activation(dst, nl.abs, src, **older),
        lambda dst, src, **older: nisa.tensor_tensor(dst, src, src, nl.maximum, **older),
    ],
)
def test_older_keywords_are_dropped_with_a_warning(call, older):
    def kernel(x):
        call(dst := nl.ndarray(x.shape, nl.bfloat16), nl.load(x), **older)
        return returned(dst)

    x = np.full((2, 3), 1.001, np.float32)
    with pytest.warns(jax_nki.KernelWarning, match=f"{next(iter(older))}= is .*; omit it"):
        assert jax_nki.kernel(kernel)(x).tolist() == [[1.0] * 3] * 2
    with warnings.catch_warnings(action="ignore"):
        assert recorded(kernel, x.shape).rewritten  # AWS's package would refuse the source.


def test_an_option_that_aws_refuses_is_dropped_with_a_warning():
    with pytest.warns(jax_nki.KernelWarning, match="refuse nki.jit's lnc, platform_target"):
        kernel = nki.jit(platform_target="trn3", lnc=2)(lambda x: returned(nl.load(x)))
    with installed() as double:
        lower_for_neuron(jax_nki.kernel(kernel), np.ones((1, 1), np.float32))
    assert double.calls[0].options == {}


def test_the_version_is_the_targets():
    seen = []

    def kernel(x):
        seen.append(nki.__version__)
        return x

    with jax_nki.target(nki_version="0.7"):
        jax_nki.kernel(kernel)(np.ones(1, np.float32))
    assert (seen, nki.__version__) == (["0.7.0"], "0.8.0")


@pytest.mark.parametrize(
    "statement",
    [
        "import neuronxcc.nki.language as nl",
        "from neuronxcc.nki import baremetal",
        "from neuronxcc.nki.isa.constants import oob_mode",
        "import neuronxcc.nki as nki; nki.jit",
    ],
)
def test_the_retired_namespace_points_to_the_migration_guide(statement):
    with pytest.raises((ImportError, AttributeError), match=r"AWS has retired.*nki/migration"):
        exec(statement, {})
    assert importlib.import_module("neuronxcc.nki.typing").tensor
