"""Each hazard warns once, at its line, and the same kernel with the remedy applied does not."""

import pytest
from recording import recorded, warnings_of
from support import marked_line, returned

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from jax_nki.ir.findings import Topic
from jax_nki.lang.recorder import current

HAZARDS = []
PAIR = ((0, 1),)


def hazard(words, **options):
    def add(kernel):
        HAZARDS.append(pytest.param(kernel, words, options, id=kernel.__name__))
        return kernel

    return add


def buffer(name, space=nl.private_hbm):
    return nl.ndarray((4, 4), nl.float32, space, name)


def hop(src, dst, groups=PAIR):
    nisa.dma_copy(src, nl.zeros(src.shape, src.dtype))
    return [[src]], [[dst]], ncc.ReplicaGroup(groups)


@hazard("--enable-nested-dynamic-loop")
def nested_loops(x, bad):
    for _ in nl.dynamic_range(2):
        for _ in (nl.dynamic_range if bad else range)(2):  # here
            nl.load(x)


@hazard("earlier trip")
def psum_across_trips(x, bad):
    tile, outer = nl.load(x), buffer("", nl.psum)
    for _ in nl.dynamic_range(2):
        total = outer if bad else buffer("", nl.psum)
        nisa.nc_matmul(total, tile, tile)  # here
        nisa.nc_matmul(total, tile, tile)
        nisa.tensor_copy(tile, total)


@hazard("after the dynamic loop")
def psum_after_a_loop(x, bad):
    tile, total = nl.load(x), buffer("", nl.psum)
    for _ in nl.dynamic_range(2):
        nisa.nc_matmul(total, tile, tile, accumulate=False)
    if not bad:
        nisa.nc_matmul(total, tile, tile, accumulate=False)
    nisa.tensor_copy(tile, total)  # here


@hazard("nothing has written", chip="trn3")
def accumulating_from_the_start(x, bad):
    tile, total = nl.load(x), buffer("", nl.psum)
    for i in range(3):
        nisa.nc_matmul(total, tile, tile, accumulate=bad or i > 0)  # here


@hazard("only memset has written")
def accumulating_onto_zeros(x, bad):
    tile, total = nl.load(x), nl.zeros((4, 4), nl.float32, nl.psum)
    nisa.nc_matmul(total, tile, tile, accumulate=bad or None)  # here


@hazard("only core 1 has", lnc=2)
def a_loop_on_one_core(x, bad):
    if nl.program_id(0) == 1 or not bad:
        nl.fori_loop(0, 2, lambda _: None)  # here


@hazard("2 trips on core 0 and 3 on core 1", lnc=2)
def trips_that_differ(x, bad):
    core = nl.program_id(0)
    nl.fori_loop(0 if bad else core, 2 + core, lambda _: None)  # here


@hazard("NCC_IBIR440")
def unnamed_buffer(x, bad):
    sent = nl.ndarray((4, 4), nl.float32, nl.private_hbm, "" if bad else "sent")  # here
    ncc.collective_permute_implicit(*hop(sent, buffer("received")))
    ncc.collective_permute_implicit(*hop(nl.load(x), buffer("", nl.sbuf)))


@hazard("already given", lnc=2)
def repeated_name(x, bad):
    for i in range(5):
        nl.ndarray((4, 4), nl.float32, name="tile" if bad else f"tile{i}")  # here


@hazard("17 different replica groups")
def many_groups(x, bad):
    a, b = buffer("a"), buffer("b")
    for i in range(16 + bad):
        ncc.collective_permute_implicit(*hop(a, b, [[0, i + 1]]))  # here


@hazard("ring inside a dynamic loop")
def ring_in_a_loop(x, bad):
    a, b = buffer("a"), buffer("b")
    for _ in (nl.dynamic_range if bad else range)(2):
        ncc.collective_permute_implicit(*hop(a, b))  # here


@hazard("SBUF view with a run-time offset")
def dynamic_sbuf_source(x, bad):
    column = nl.load(x)[:, nl.ds(nisa.register_alloc(1), 1)]
    nisa.dma_copy(buffer("a")[:, :1], column if bad else nl.copy(column))  # here


@hazard("a register after an earlier trip")
def register_across_trips(x, bad):
    row, cell = nisa.register_alloc(0), nl.zeros((1, 1), nl.int32)
    for _ in nl.dynamic_range(2):
        if not bad:
            nisa.register_load(row, cell)
        nl.load(x.ap([[1, 1], [1, 4]], scalar_offset=row))  # here
        nisa.register_load(row, cell)


@hazard("a register after the dynamic loop")
def register_after_a_loop(x, bad):
    going, cell = nisa.register_alloc(1), nl.zeros((1, 1), nl.int32)

    def body(_):
        nisa.register_load(going, cell)
        return going

    nl.while_loop(going, body)
    if not bad:
        nisa.register_load(going, cell)
    nl.fori_loop(0, going, lambda _: None)  # here


@hazard("may not have landed")
def reading_the_last_loops_stores(x, bad):
    scratch, tile = buffer("scratch"), nl.load(x)
    nl.fori_loop(0, 2, lambda _: nl.store(scratch, tile))
    for _ in nl.dynamic_range(2):
        nl.load(scratch if bad else x)  # here


@hazard("never written", lnc=2)
def unwritten_output(x, bad):
    out = nl.ndarray((4, 4), nl.float32, nl.shared_hbm)  # here
    if not bad and nl.program_id(0) == 1:
        nisa.dma_copy(out, x)
    return out


@pytest.mark.parametrize("kernel, words, options", HAZARDS)
def test_hazard(kernel, words, options):
    (message,) = warnings_of(lambda x: kernel(x, True), (4, 4), **options)
    assert words in message and f" at {marked_line(kernel)}: " in message
    assert warnings_of(lambda x: kernel(x, False), (4, 4), **options) == []
    assert warnings_of(lambda x: kernel(x, True), (4, 4), check="off", **options) == []


def test_trn3_may_accumulate_onto_zeros():
    recorded(lambda x: accumulating_onto_zeros(x, True), (4, 4), chip="trn3")


def test_loops_at_lnc2_need_their_own_collective_buffers():
    def kernel():
        current().accepted.update([Topic.RING_IN_LOOP, Topic.UNFENCED_LOOPS])
        a, b = buffer("a", nl.shared_hbm), buffer("b", nl.shared_hbm)
        for _ in range(2):
            nl.fori_loop(0, 2, lambda _: ncc.collective_permute_implicit(*hop(a, b)))

    messages = warnings_of(kernel, lnc=2)
    assert len(messages) == 2 and all("NCC_IESL012" in each for each in messages)


def test_a_generated_kernel_can_accept_one_hazard_and_hear_of_the_rest():
    def kernel(x):
        current().accepted.add(Topic.NESTED_LOOPS)
        nested_loops(x, True)
        psum_across_trips(x, True)

    (message,) = warnings_of(kernel, (4, 4))
    assert "earlier trip" in message


def test_pythons_while_on_a_register_is_no_hazard():
    def kernel(x):
        going, cell = nisa.register_alloc(1), nl.zeros((1, 1), nl.int32)
        for _ in range(2):
            while going:
                nisa.register_load(going, cell)
        return returned(nl.load(x))

    recorded(kernel, (4, 4))


def test_a_hazard_is_a_kernel_warning():
    with pytest.warns(jax_nki.KernelWarning, match="never written"):
        recorded(lambda x: unwritten_output(x, True), (4, 4))
