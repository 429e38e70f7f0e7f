"""SBUF, PSUM and HBM capacity, and the limits on a program."""

import numpy as np
import pytest
from recording import recorded, warnings_of
from support import marked_line, returned

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki import KernelError
from jax_nki.ir.checks import limits


def tile(kib, rows=128, **options):
    return nl.ndarray((rows, int(kib * 256)), nl.float32, **options)


def together(*tiles):
    """Makes the tiles live at once, one instruction to a tile."""
    for each in tiles + tiles:
        nisa.memset(each, 0)


def test_one_op_on_two_large_tiles_is_refused_for_trn1_and_runs_on_trn3():
    @jax_nki.kernel
    def double(x):
        a = nl.load(x)  # a
        b = nl.ndarray(x.shape, x.dtype)  # b
        nisa.tensor_scalar(b, a, nl.multiply, 2.0)  # here
        return returned(b)

    x = np.ones((128, 25600), np.float32)
    with jax_nki.target("trn1"), pytest.raises(KernelError, match="'double'") as caught:
        double(x)
    lines = [marked_line(double, mark) for mark in ("# here", "# a", "# b")]
    for words in (*lines, "204,800", "196,608", "float32[128, 25600]", "use smaller tiles"):
        assert words in str(caught.value)
    with jax_nki.target("trn3"):
        assert (double(x) == 2).all()


@pytest.mark.parametrize("chip, kib", [("trn1", 192), ("trn2", 224), ("trn3", 256)])
def test_a_tile_may_fill_sbuf_but_no_more(chip, kib):
    recorded(lambda: together(tile(kib - 17)), chip=chip)
    (message,) = warnings_of(lambda: together(tile(kib)), chip=chip)
    assert "leaves a kernel only" in message
    with pytest.raises(KernelError, match="split it into smaller tiles"):
        recorded(lambda: together(tile(kib + 1 / 256)), chip=chip)


def test_tiles_that_take_turns_fit_unless_a_dynamic_loop_holds_them():
    def turns(loop):
        def kernel():
            for _ in loop(1):  # here
                for _ in range(3):
                    together(tile(80))

        return kernel

    recorded(turns(range))
    with pytest.raises(KernelError, match=r"(?s)dynamic loop.*3 x float32") as caught:
        recorded(turns(nl.dynamic_range))
    assert str(caught.value.location) == marked_line(turns)


def test_a_loop_that_fits_only_if_its_small_tiles_take_turns_is_a_hazard():
    def kernel(at_once):
        for _ in nl.dynamic_range(2):
            for _ in range(60 // at_once):
                together(*(tile(8) for _ in range(at_once)))

    (message,) = warnings_of(lambda: kernel(20))
    assert "dynamic loop" in message and "60 x float32" in message
    with pytest.raises(KernelError, match=r"(?s)dynamic loop.*30 x float32"):
        recorded(lambda: kernel(30))


def test_small_tiles_in_a_loop_may_take_the_place_of_a_large_one():
    def kernel():
        for _ in nl.dynamic_range(2):
            together(tile(200))
            together(tile(32), tile(16))

    (message,) = warnings_of(kernel)
    assert "dynamic loop" in message and "253,952 bytes" in message


def test_a_small_overflow_spills_and_a_large_one_is_refused():
    def live(count):
        return lambda: together(*(tile(32) for _ in range(count)))

    recorded(live(7))
    (message,) = warnings_of(live(8))
    assert "will spill" in message and "8 x float32[128, 8192]" in message
    with pytest.raises(KernelError, match="360,448 bytes"):
        recorded(live(11))
    assert len(warnings_of(live(11), check="warn")) == 1
    assert warnings_of(live(11), check="off") == []


def test_a_tile_that_a_loop_leaves_alone_can_be_spilled():
    def kernel():
        waiting = tile(128)
        nisa.memset(waiting, 0)
        for _ in nl.dynamic_range(2):
            together(tile(128))
        nisa.memset(waiting, 0)

    assert "will spill" in warnings_of(kernel)[0]


def test_short_tiles_share_columns_and_tall_ones_cannot():
    recorded(lambda: together(*(tile(207, rows=32) for _ in range(4))))
    recorded(lambda: together(tile(200, rows=96), tile(200, rows=32)))
    for rows, count in ((32, 8), (65, 2)):
        with pytest.raises(KernelError, match="live here"):
            recorded(lambda r=rows, n=count: together(*(tile(200, rows=r) for _ in range(n))))


def test_placed_tiles_may_alias_but_stay_inside():
    recorded(lambda: together(*(tile(200, address=(0, 1024 * i)) for i in range(4))))
    with pytest.raises(KernelError, match="368,640 bytes"):
        recorded(lambda: together(tile(180, address=(0, 0)), tile(180)))
    for address in ((0, 200 << 10), (96, 0), (0, -4)):
        with pytest.raises(KernelError, match="leave out address="):
            recorded(lambda at=address: together(tile(32, rows=64, address=at)))


def test_psum_is_counted_in_banks_where_tiles_cannot_share_one():
    def live(count, kib):
        return lambda: together(*(tile(kib, buffer=nl.psum) for _ in range(count)))

    recorded(live(8, 2))
    recorded(live(16, 1))
    for kib in (2, 1.25):
        (message,) = warnings_of(live(9, kib))
        assert "(9 banks)" in message and "will spill" in message
        with pytest.raises(KernelError, match=r"\(13 banks\).*\(8 banks\)"):
            recorded(live(13, kib))
    with pytest.raises(KernelError, match="split it"):
        recorded(live(1, 17))


def test_finished_psum_tiles_that_wait_to_be_read_are_only_a_hazard():
    def kernel():
        results = [tile(2, buffer=nl.psum) for _ in range(64)]
        for each in results:
            together(each)
        for each in results:
            nisa.tensor_copy(tile(2), each)

    (message,) = warnings_of(kernel)
    assert "(64 banks)" in message and "will spill" in message


def test_psum_tiles_made_in_a_loop_take_turns():
    def kernel():
        for _ in nl.dynamic_range(2):
            for _ in range(20):
                together(tile(2, buffer=nl.psum))

    recorded(kernel)


def test_each_core_has_its_own_sbuf():
    recorded(lambda: together(tile(200)), lnc=2)
    with pytest.raises(KernelError, match="live here"):
        recorded(lambda: together(tile(200), tile(1 + 199 * nl.program_id(0))), lnc=2)


@pytest.mark.parametrize("check", ["error", "off"])
def test_too_much_hbm_is_refused_whatever_check_says(check):
    with pytest.raises(KernelError, match=r"1,024.0 GiB.*96 GiB"):
        recorded(lambda: nl.zeros((2**19, 2**19), nl.float32, nl.shared_hbm), check=check)
    with pytest.raises(KernelError, match=r"kernel 'nothing'.*1,024.0 GiB"):

        def nothing(x):
            pass

        recorded(nothing, (2**19, 2**19), check=check)

    def scratch():
        a, b = (nl.ndarray((2**17, 2**17), nl.float32, nl.private_hbm) for _ in range(2))
        nisa.dma_copy(a, b)

    with pytest.raises(KernelError, match=r"128.0 GiB"):
        recorded(scratch, check=check)


@pytest.mark.parametrize("what", ["instructions", "tensors"])
def test_an_endless_python_loop_is_stopped(what, monkeypatch):
    monkeypatch.setattr(limits, "MAX_STATEMENTS", 1000)

    def endless():
        cell = tile(1)
        for _ in range(10**9):
            nisa.memset(cell, 0) if what == "instructions" else nl.ndarray((1, 1), nl.int8)  # here

    with pytest.raises(KernelError, match=f"more than 1,000 {what}.*fori_loop") as caught:
        recorded(endless, check="off")
    assert str(caught.value.location) == marked_line(endless)


def test_nesting_and_rank_have_limits():
    def nest(depth):
        if depth:
            nl.fori_loop(0, 1, lambda _: nest(depth - 1))

    recorded(lambda: nest(16), check="off")
    with pytest.raises(KernelError, match="more than 16 deep"):
        recorded(lambda: nest(10**6), check="off")
    with pytest.raises(KernelError, match="33 dimensions"):
        recorded(lambda x: None, (1,) * 33, check="off")
