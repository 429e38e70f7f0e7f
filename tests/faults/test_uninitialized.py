"""`simulate(check_uninitialized=True)`."""

import dataclasses

import jax
import numpy as np
import pytest
from support import marked_line, mesh_of, per_rank, returned

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from jax_nki.modes import current_mode

pytestmark = pytest.mark.filterwarnings("ignore::jax_nki.KernelWarning")

X = np.arange(12, dtype=np.float32).reshape(3, 4)


def checked(function, *args):
    with jax_nki.simulate(check_uninitialized=True):
        return jax.block_until_ready(function(*args))


def fault_of(function, *args):
    with pytest.raises((RuntimeError, ValueError)) as caught:
        checked(function, *args)
    return str(caught.value)


@jax_nki.kernel
def first_rows(x, n):
    out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)  # here
    for i in nl.dynamic_range(nisa.scalar_load(nl.load(n))):
        nl.store(out[nl.ds(i, 1), :], nl.load(x[nl.ds(i, 1), :]))
    return returned(nl.load(n)), out


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
def test_elements_that_were_never_written(dtype):
    x = X.astype(dtype)
    np.testing.assert_array_equal(checked(first_rows, x, np.int32([[3]]))[1], x)
    message = fault_of(first_rows, x, np.int32([[2]]))
    assert "kernel 'first_rows': uninitialised data reaches element [2, 0] of output 1" in message
    assert f"allocated at {marked_line(first_rows)})" in message


def test_a_lane_of_vmap_leads_the_index():
    lanes = jax.vmap(first_rows, (None, 0))
    assert "element [1, 1, 0] of output 1" in fault_of(lanes, X, np.int32([[[3]], [[1]]]))


@pytest.mark.parametrize(
    "dtype, op, operand",
    [
        (nl.float32, "multiply", 0.0),
        (nl.float32, "greater", 5.0),
        (nl.float32, "less", -5.0),
        (nl.int32, "bitwise_and", 0x100),
        (nl.int32, "equal", 0),
    ],
)
def test_the_tile_that_it_came_from_is_named(dtype, op, operand):
    @jax_nki.kernel
    def kernel(x):
        before, after = nl.ndarray((3, 4), dtype), nl.ndarray((3, 5), dtype)
        nisa.tensor_copy(before[:1, :], nl.load(x)[:1, :])
        tile = nl.ndarray((3, 4), dtype)  # here
        nisa.tensor_copy(tile[:, :3], nl.load(x)[:, :3])
        nisa.tensor_copy(after[:, :4], before)
        return returned(nl.zeros((1, 1), dtype)), returned(applied(tile))

    def applied(tile):
        result = nl.ndarray(tile.shape, tile.dtype)
        nisa.tensor_scalar(result, tile, getattr(nl, op), operand)
        return result

    message = fault_of(kernel, X)
    assert "element [0, 3] of output 1" in message
    assert f"it comes from {dtype}[3, 4] in sbuf, allocated at {marked_line(kernel)};" in message


def test_reading_it_is_no_fault_even_as_an_index_and_prints_happen_once(capfd):
    @jax_nki.kernel
    def kernel(x):
        rows, tile = nl.ndarray((2, 1), nl.int32), nl.ndarray((2, 2), nl.float32)
        nisa.memset(rows[:1, :], 1)
        nisa.dma_copy(tile, x.ap([[2, 2], [1, 2]], vector_offset=rows))
        nl.device_print("first row", tile[:1, :])
        return returned(tile[:1, :])

    x = np.float32([[0, 0], [np.nan, 5], *[[0, 0]] * 3])
    np.testing.assert_array_equal(checked(kernel, x), x[1:2])
    assert "".join(capfd.readouterr()).count("first row") == 1


def test_a_real_fault_is_reported_alone():
    run = per_rank(first_rows, mesh_of(x=2))
    message = fault_of(run, np.stack([X, X]), np.int32([[[3]], [[4]]]))
    assert "out of bounds" in message and "uninitialised" not in message


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_it_is_followed_across_ranks(is_dynamic):
    @jax_nki.kernel
    def kernel(x, n):
        sent, received = nl.ndarray(x.shape, x.dtype), nl.ndarray(x.shape, x.dtype)
        for i in nl.dynamic_range(nisa.scalar_load(nl.load(n))):
            nisa.dma_copy(sent[:, nl.ds(i, 1)], x[:, nl.ds(i, 1)])
        for _ in nl.dynamic_range(1) if is_dynamic else range(1):
            ncc.collective_permute_implicit([[sent]], [[received]], ncc.ReplicaGroup([[0, 1, 2]]))
        return returned(received)

    run, x = per_rank(kernel, mesh_of(x=3)), np.stack([X, X + 1, X + 2])
    message = fault_of(run, x, np.int32([4, 3, 4]).reshape(3, 1, 1))
    assert "element [0, 3] of output 0" in message
    assert message.count("on device") == message.count("on device 2") == 1
    np.testing.assert_array_equal(checked(run, x, np.full((3, 1, 1), 4, "i4")), np.roll(x, 1, 0))


def test_a_kernel_that_leaves_rows_undefined_by_design_is_exempt():
    arguments = X, np.int32([[2]])
    (equation,) = jax.make_jaxpr(first_rows)(*arguments).eqns
    exempt = dataclasses.replace(equation.params["kernel"], leaves_rows_undefined=True)

    def call(*arguments):
        params = equation.params | {"kernel": exempt, "mode": current_mode()}
        return equation.primitive.bind(*arguments, **params)

    np.testing.assert_array_equal(checked(call, *arguments)[1][:2], X[:2])


@pytest.mark.parametrize(
    "option, value",
    [("check_uninitialized", "no"), ("check_races", 1), ("max_trips", 1.5), ("max_trips", -1)],
)
def test_bad_options(option, value):
    with (
        pytest.raises((TypeError, ValueError), match=f"{option} is {value!r}; pass"),
        jax_nki.simulate(**{option: value}),
    ):
        pass
