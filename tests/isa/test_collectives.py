"""Collectives between ranks and exchanges between cores, against NumPy."""

import itertools

import numpy as np
import pytest
from instruction_support import recorded, run, tile
from numpy.testing import assert_array_equal
from on_chip import EDGES, assert_same, bits, integers, rounded
from support import returned

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
import nki.lnc

GROUPS = [[0, 4, 2, 6], [7, 5, 3, 1]]
GROUP = ncc.ReplicaGroup(GROUPS)
X = integers(8, 4, 13)
X[0, 0], X[4, 0], X[5, 1] = EDGES, EDGES[::-1], EDGES
REDUCTIONS = {"add": np.add, "maximum": np.maximum, "minimum": np.minimum}


class Buffers:
    """Named tensors for a collective to work on."""

    def __init__(self, space=nl.private_hbm):
        self.space, self.numbers = space, itertools.count()

    def empty(self, shape, dtype):
        return nl.ndarray(shape, dtype, self.space, name=f"buffer{next(self.numbers)}")

    def holding(self, x):
        nisa.dma_copy(copy := self.empty(x.shape, x.dtype), x)
        return copy


def exchanged(collective, x, shape, *args, space=nl.private_hbm):
    def kernel(x):
        buffers = Buffers(space)
        collective([buffers.holding(x)], [dst := buffers.empty(shape, x.dtype)], *args)
        return returned(dst)

    return run(kernel, x, ranks=8)


def by_group(function, x):
    """`function(the group's arrays, position in the group)` for each rank."""
    found = {rank: function(x[group], i) for group in GROUPS for i, rank in enumerate(group)}
    return np.stack([found[rank] for rank in range(8)])


@pytest.mark.parametrize("name", REDUCTIONS)
def test_all_reduce_and_reduce_scatter_round_once(name):
    x, op = rounded(X * np.float32(1.37), "bfloat16"), getattr(nl, name)
    wide = x.astype(np.float32)
    totals = rounded(by_group(lambda xs, i: REDUCTIONS[name].reduce(xs), wide), x.dtype)
    assert_same(exchanged(ncc.all_reduce, x, (4, 13), GROUP, op, space=nl.sbuf), totals)
    shares = by_group(lambda xs, i: xs[i, i : i + 1], totals)
    assert_same(exchanged(ncc.reduce_scatter, x, (1, 13), GROUP, 0, op), shares)


@pytest.mark.parametrize(("space", "dim"), [(nl.private_hbm, 0), (nl.sbuf, 0), (nl.sbuf, 1)])
def test_all_gather(space, dim):
    expected = by_group(lambda xs, i: np.concatenate(xs, dim), X)
    found = exchanged(ncc.all_gather, X, expected.shape[1:], GROUP, dim, space=space)
    assert_array_equal(bits(found), bits(expected))


def test_all_to_all():
    assert_same(
        exchanged(ncc.all_to_all, X, (4, 13), GROUP, 0), by_group(lambda xs, i: xs[:, i], X)
    )


def test_collective_permute():
    pairs = [(0, 3), (3, 5), (5, 0), (1, 1)]
    expected = np.zeros_like(X)
    expected[[3, 5, 0, 1]] = X[[0, 3, 5, 1]]
    assert_same(exchanged(ncc.collective_permute, X, (4, 13), pairs), expected)


def test_several_tensors_in_one_collective():
    def kernel(x, y):
        buffers = Buffers()
        dsts = [buffers.empty((16, 13), each.dtype) for each in (x, y)]
        ncc.all_gather([buffers.holding(x), buffers.holding(y)], dsts, GROUP, 0)
        return [returned(dst) for dst in dsts]

    arrays = [integers(8, 4, 13, dtype=np.int8), X]
    for found, x in zip(run(kernel, *arrays, ranks=8), arrays, strict=True):
        assert_same(found, by_group(lambda xs, i: np.concatenate(xs), x))


def varying(collective, x, metadata, **options):
    def kernel(x, metadata):
        buffers = Buffers(nl.shared_hbm)
        src, counts = buffers.holding(x), buffers.holding(metadata)
        dst = buffers.holding(nl.full((1, 22), -1, x.dtype))
        nisa.core_barrier(dst, (0, 1))
        collective([src], [dst], GROUP, counts, **options)
        return returned(dst), returned(counts)

    return run(kernel, x, metadata.astype(np.uint32), ranks=8, lnc=2)


def in_halves(name):
    def collective(*args, **options):
        getattr(ncc, f"{name}_trigger")(getattr(ncc, f"{name}_prepare")(*args, **options))

    return collective


STRETCHED = np.arange(8 * 11, dtype=np.int16).reshape(8, 11)
METADATA = np.random.default_rng(0).integers(6, size=(8, 4, 4))
METADATA[:, 3] = [17, 0, 11, 5]


@pytest.mark.parametrize(
    ("name", "is_split", "options"),
    [
        ("all_gather_v", False, {}),
        ("all_gather_v", True, {"recv_counts_known": True}),
        ("all_to_all_v", False, {"has_rdispls": True}),
        ("all_to_all_v", True, {}),
    ],
)
def test_variable_lengths(name, is_split, options):
    collective = in_halves(name) if is_split else getattr(ncc, name)
    found, reported = varying(collective, STRETCHED, METADATA, **options)
    expected, metadata = np.full((8, 22), -1), METADATA.copy()
    for group in GROUPS:
        for (i, sender), (j, receiver) in itertools.product(enumerate(group), repeat=2):
            count, start = METADATA[sender, :2, j if name == "all_to_all_v" else 0]
            at = METADATA[receiver, 3, i] if "has_rdispls" in options else 22 // 4 * i
            expected[receiver, at : at + count] = STRETCHED[sender, start : start + count]
            if "recv_counts_known" not in options:
                metadata[receiver, 2, i] = count
    assert_array_equal(found[:, 0], expected)
    assert_array_equal(reported, metadata)


@pytest.mark.parametrize(
    ("stretch", "words"), [((3, 9), "3 elements from 9 in the source"), ((6, 0), "its share")]
)
def test_a_stretch_that_does_not_fit_faults(stretch, words):
    metadata = METADATA.copy()
    metadata[2, :2, 1] = stretch
    varying(ncc.all_to_all_v, STRETCHED, metadata)
    with pytest.raises(RuntimeError, match=words):
        jax_nki.check_faults()


def test_groups_from_a_rule():
    def groups(name, operand):
        return ncc.ReplicaGroup.from_partition_op(4, ncc.rg_partition_op[name], operand)

    assert groups("div", 2) == groups("bitwise_and", 2) == ncc.ReplicaGroup([[0, 1], [2, 3]])
    assert groups("mod", 2) == ncc.ReplicaGroup([[0, 2], [1, 3]])
    assert groups("bitwise_and", 0) == ncc.ReplicaGroup([[0, 1, 2, 3]])


def between_cores(exchange):
    def kernel(x):
        core, out = nl.program_id(), nl.empty_like(x)
        exchange(mine := nl.load(x[core]), mine, 1 - core, 1 - core)
        nl.store(out[core], mine)
        return out

    return kernel


PAIR = np.stack(np.meshgrid(EDGES, EDGES))


def test_sendrecv_swaps_in_place():
    older, newer = (
        between_cores(lambda *args: nisa.sendrecv(*args, 0)),
        between_cores(nki.lnc.sendrecv),
    )
    for kernel in (older, newer):
        assert_array_equal(bits(run(kernel, PAIR, lnc=2)), bits(PAIR[::-1]))
    assert not recorded(older, [PAIR], lnc=2).needs_nki_08
    assert list(recorded(newer, [PAIR], lnc=2).needs_nki_08) == ["nki.lnc"]


@pytest.mark.parametrize("name", REDUCTIONS)
def test_sendrecv_compute(name):
    kernel = between_cores(lambda *args: nki.lnc.sendrecv_compute(*args, getattr(nl, name)))
    assert_array_equal(run(kernel, PAIR, lnc=2), [REDUCTIONS[name](*PAIR)] * 2)


def test_cores_that_send_different_sizes_fault():
    def kernel(x):
        other = 1 - nl.program_id()
        nisa.sendrecv(nl.zeros((1, 1 + other), nl.float32), tile(1, 1 + other), other, other, 0)
        return returned(nl.load(x[0]))

    with pytest.raises(RuntimeError, match="expects 2 elements of float32, but the other sends 1"):
        run(kernel, PAIR, lnc=2)
