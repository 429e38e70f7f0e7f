"""AWS's own entry points, and its older spellings."""

import numpy as np
import pytest
from instruction_support import recorded
from numpy.testing import assert_array_equal
from support import returned

import jax_nki
import nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl


@nki.jit(compile_config=nki.compiler.CompileConfig(dead_code_elim=False), mode="trace")
def add_in_place(x, others, scale=1.0):
    if nl.program_id() == 0:
        nl.store(x, nl.add(nl.load(x), nl.multiply(nl.load(others[0]), scale)))
    return returned(nl.full((1, 2), nisa.get_nc_version() * 10 + nl.num_programs(), nl.int32))


def test_simulate_takes_numpy_arrays_and_changes_those_that_are_written():
    x, y = np.ones((2, 3), np.float32), np.full((2, 3), 0.1)
    y.flags.writeable = False
    result = nki.simulate(add_in_place)(x, (y,), scale=10.0)
    assert type(result) is np.ndarray
    assert result.tolist() == [[41, 41]]
    assert_array_equal(x, 2)


def test_simulate_follows_brackets_and_the_target(monkeypatch):
    x = np.ones((2, 3), np.float32)
    with jax_nki.target("trn2"):
        assert nki.simulate(add_in_place[2])(x, [x])[0, 0] == 32
    monkeypatch.setenv("NEURON_PLATFORM_TARGET_OVERRIDE", "trn1")
    monkeypatch.setenv("NKI_SIMULATOR", "1")
    assert add_in_place(x, [x])[0, 0] == 21
    assert_array_equal(x, 4)


def summed_row(x, row, group):
    src, dst = (nl.ndarray((1, 3), x.dtype, nl.private_hbm, name=name) for name in ("src", "dst"))
    nisa.dma_copy(src, x[nl.ds(nl.load(row), 1)])
    ncc.all_reduce([src], [dst], group, nl.add)
    nisa.dma_copy(x[0], dst)
    return returned(dst)


def calls_for(*rows):
    x, group = np.arange(6, dtype=np.float32).reshape(2, 3), ncc.ReplicaGroup([range(len(rows))])
    return [((x + 10 * i, np.int32([[row]])), {"group": group}) for i, row in enumerate(rows)]


def test_multi_rank_simulate():
    calls = calls_for(0, 1, 1)
    results = nki.multi_rank_simulate(
        summed_row, world_size=3, per_rank_inputs=dict(reversed(list(enumerate(calls))))
    )
    assert [each.tolist() for each in results] == [[[36, 39, 42]]] * 3
    assert calls[2][0][0].tolist() == [[36, 39, 42], [23, 24, 25]]


def test_multi_rank_simulate_names_the_rank_that_failed():
    with pytest.raises(nki.MultiRankExecutionError, match="index 2") as caught:
        nki.multi_rank_simulate(summed_row, world_size=2, per_rank_inputs=calls_for(0, 2))
    assert list(caught.value.rank_failures) == [1]


@pytest.mark.parametrize(
    ("world_size", "calls", "words"),
    [
        (3, calls_for(0, 0), "world_size is 3"),
        (2, [calls_for(0, 0)[0], calls_for(0)[0]], "arguments of rank 1 differ"),
        (99, calls_for(*[0] * 99), "jax_num_cpu_devices"),
    ],
)
def test_multi_rank_simulate_refuses(world_size, calls, words):
    with pytest.raises((ValueError, RuntimeError), match=words):
        nki.multi_rank_simulate(summed_row, world_size=world_size, per_rank_inputs=calls)


def test_what_is_absent_raises_by_name():
    with pytest.raises(jax_nki.KernelError, match=r"nki\.execute runs on a chip"):
        nki.execute(add_in_place)
    for module in (nki, nl, nisa, ncc, nki.lnc, nki.compiler):
        with pytest.raises(AttributeError, match=r"has no nki\.?\w*\.mgrid"):
            _ = module.mgrid


def test_older_spellings():
    import neuronxcc.nki.typing as nt

    from nki.dtype import float8_e4m3
    from nki.isa.constants import oob_mode

    assert nt.mutable_tensor[128, 512] is nki.typing.mutable_tensor
    assert float8_e4m3 is nl.float8_e4m3
    assert (oob_mode, nl.bool, list(nl.range(2))) == (nisa.oob_mode, nl.bool_, [0, 1])

    def kernel():
        x = nl.zeros((1, 1), nl.float32)
        nisa.scalar_tensor_tensor(x, x, nl.add, 1.0, nl.add, x, dtype=nl.float32)

    with pytest.warns(jax_nki.KernelWarning, match="dtype= is ignored"):
        assert recorded(kernel).rewritten


@pytest.mark.parametrize("low", [None, -1.0])
def test_tensor_scalar_may_leave_out_its_first_operator(low):
    def kernel(x):
        cells, out = nl.load(x), nl.empty_like(x)
        floor = low and nl.maximum
        nisa.tensor_scalar(cells, cells, op0=None, operand0=None, op1=floor, operand1=low)
        nl.store(out, cells)
        return out

    x = np.float32([[-3, 0.5, 9]])
    assert_array_equal(nki.simulate(kernel)(x), x.clip(low, np.inf))
    assert recorded(kernel, [x]).rewritten


def test_a_register_may_start_from_a_tile():
    def kernel(x):
        cells, out = nl.load(x), nl.empty_like(x)
        nisa.register_store(cells[0, 0], nisa.register_alloc(cells[0, 1]))
        nl.store(out, cells)
        return out

    x = np.int32([[1, -7]])
    assert_array_equal(nki.simulate(kernel)(x), x[:, [1, 1]])
    assert recorded(kernel, [x]).rewritten


def test_a_tensor_can_be_rebound_or_be_a_placeholder():
    assert nl.NkiTensor((4, 2), nl.int8, None, nl.shared_hbm).strides == (2, 1)

    def kernel(x):
        return nl.NkiTensor((2, 4), nl.uint8, x)

    x = np.float32([[1.5, -2]])
    assert_array_equal(nki.simulate(kernel)(x), x.view(np.uint8).reshape(2, 4))
