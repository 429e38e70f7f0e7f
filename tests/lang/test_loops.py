"""Every form of on-chip loop and branch, against Python's own."""

import contextlib

import jax
import numpy as np
import pytest
from support import marked_line, returned

import jax_nki
import nki.isa as nisa
import nki.language as nl
from jax_nki import KernelError

X = np.arange(512 * 512, dtype=np.float32).reshape(512, 512) % 97


def ints(*values):
    return [np.array([[value]], np.int32) for value in values]


def register(tensor):
    loaded = nisa.register_alloc()
    nisa.register_load(loaded, nl.load(tensor))
    return loaded


def scalar(tensor):
    return nisa.scalar_load(nl.load(tensor))


def cell(value=0):
    return nl.full((1, 1), value, nl.int32)


def add_to(total, value):
    term = cell()
    nisa.register_store(term, value)
    nisa.tensor_tensor(total, total, term, nl.add)


def test_constant_bound_example():
    def square(x):
        out = nl.ndarray((128, 512), x.dtype, nl.shared_hbm)
        for _ in nl.dynamic_range(1):
            tile = nl.load(x[0:128, 0:512])
            nl.store(out[0:128, 0:512], nl.multiply(tile, tile))
        return out

    np.testing.assert_array_equal(jax_nki.kernel(square)(X), X[:128] ** 2)


@pytest.mark.parametrize(
    "window",
    [
        lambda t, i: t[i * 128 : (i + 1) * 128, 0:512],
        lambda t, i: t[128 * i : 128 * i + 128],
        lambda t, i: t[np.int64(128) * i : i * 128 + np.int64(128)],
        lambda t, i: t[nl.ds(i * 128, 128), :],
        lambda t, i: t.reshape((4, 128, 512))[i],
        lambda t, i: t.reshape((4, 128, 512)).select(0, i),
        lambda t, i: t.ap([[512, 128], [1, 512]], scalar_offset=i * 128),
    ],
)
@pytest.mark.parametrize("bound", [lambda: nisa.register_alloc(4), lambda: 4])
def test_loop_variable_indexes_tensors(window, bound):
    def double(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        for i in nl.dynamic_range(bound()):
            nl.store(window(out, i), nl.multiply(nl.load(window(x, i)), 2.0))
        return out

    np.testing.assert_array_equal(jax_nki.kernel(double)(X), 2 * X)


def test_two_run_time_indices_on_one_tensor():
    def swap_blocks(x):
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        for k in nl.dynamic_range(16):
            i, j = (nisa.scalar_alu(k, 4, op) for op in (nl.divide, nl.fmod))
            tile = nl.load(x[nl.ds(i * 128, 128), nl.ds(j * 128, 128)])
            nl.store(out[nl.ds(j * 128, 128)][:, nl.ds(i * 128, 128)], tile)
        return out

    expected = X.reshape(4, 128, 4, 128).transpose(2, 1, 0, 3).reshape(X.shape)
    np.testing.assert_array_equal(jax_nki.kernel(swap_blocks)(X), expected)


def with_dynamic_range(lower, upper, body, step):
    for i in nl.dynamic_range(lower, upper, step=step):
        body(i)


@pytest.mark.parametrize("loop", [with_dynamic_range, nl.fori_loop])
@pytest.mark.parametrize("load", [register, scalar])
@pytest.mark.parametrize("step", [1, 2, 7])
def test_start_stop_and_step(loop, load, step):
    @jax_nki.kernel
    def sum_of_range(lower, upper):
        total = cell()
        loop(load(lower), load(upper), lambda i: add_to(total, i), step)
        return returned(total)

    for lower, upper in [(0, 4), (0, 0), (5, 2), (-3, 12), (2**31 - 2, 2**31 - 1)]:
        assert sum_of_range(*ints(lower, upper))[0, 0] == sum(range(lower, upper, step))


def test_bounds_are_read_once():
    def count():
        total, bound = cell(), nisa.register_alloc(3)
        for _ in nl.dynamic_range(bound):
            nisa.register_move(bound, 100)
            add_to(total, nisa.register_alloc(1))
        return returned(total)

    assert jax_nki.kernel(count)()[0, 0] == 3


def test_body_is_recorded_once_and_its_tiles_allocated_once():
    recorded = []

    @jax_nki.kernel
    def accumulate(x, trips):
        total = nl.zeros(x.shape, x.dtype)
        for _ in nl.dynamic_range(trips):
            recorded.append(trips)
            nisa.tensor_tensor(total, total, nl.load(x), nl.add)
        return returned(total)

    few, many = (jax_nki.profile(accumulate, X[:4], trips) for trips in (2, 50))
    assert recorded == [2, 50]
    np.testing.assert_array_equal(many.result, 50 * X[:4])
    assert few.instructions == many.instructions == 4
    assert few.sbuf_bytes == many.sbuf_bytes == 2 * 512 * 4


def countdown_statement(n):
    left, total, one = nl.load(n), cell(), cell(1)
    going = register(n)
    while going:
        add_to(total, going)
        nisa.tensor_tensor(left, left, one, nl.subtract)
        nisa.register_load(going, left)
    add_to(total, going)
    return returned(total)


def countdown_rebinding(n):
    left, total, one = nl.load(n), cell(), cell(1)
    going = register(n)
    while going:
        add_to(total, going)
        nisa.tensor_tensor(left, left, one, nl.subtract)
        going = nisa.register_alloc()
        nisa.register_load(going, left)
    return returned(total)


def countdown_register(n):
    left, total, one = nl.load(n), cell(), cell(1)

    def body(r):
        add_to(total, r)
        nisa.tensor_tensor(left, left, one, nl.subtract)
        nisa.register_load(r, left)
        return r

    nl.while_loop(register(n), body)
    return returned(total)


def countdown_scalar(n):
    total = cell()
    nl.while_loop(scalar(n), lambda r: (add_to(total, r), r - 1)[1])
    return returned(total)


@pytest.mark.parametrize(
    "countdown", [countdown_statement, countdown_rebinding, countdown_register, countdown_scalar]
)
def test_while_loops(countdown):
    run = jax.jit(jax_nki.kernel(countdown))
    for n in (0, 1, 9):
        assert run(*ints(n))[0, 0] == n * (n + 1) // 2


def test_while_statement_needs_no_source_and_may_repeat_with_a_long_body():
    source = (
        "def kernel(n):\n"
        "    total, one = cell(), cell(1)\n"
        "    for _ in range(2):\n"
        "        left, going = nl.load(n), register(n)\n"
        "        while going:\n"
        + "            nisa.tensor_tensor(total, total, one, nl.add)\n"
        * 40
        + "            nisa.tensor_tensor(left, left, one, nl.subtract)\n"
        "            nisa.register_load(going, left)\n"
        "    return returned(total)\n"
    )
    namespace = dict(globals())
    exec(source, namespace)
    assert jax_nki.kernel(namespace["kernel"])(*ints(3))[0, 0] == 2 * 3 * 40


def test_if_else_on_the_chip_and_in_python():
    @jax_nki.kernel
    def choose(n):
        out = nl.zeros((1, 3), nl.int32)
        value = scalar(n)
        nl.if_else(value > 2, lambda: nisa.memset(out[:, 0], 1), lambda: nisa.memset(out[:, 0], 2))
        nl.if_else(value, lambda: nisa.memset(out[:, 1], 1))
        nl.if_else(False, lambda: 1 / 0, lambda: nisa.memset(out[:, 2], 5))
        return returned(out)

    for n in (-1, 0, 2, 3):
        assert choose(*ints(n)).tolist() == [[1 if n > 2 else 2, int(n != 0), 5]]


def test_scalar_arithmetic_wraps_and_divides_toward_zero():
    def formulas(a, b, alu):
        return [
            *(a + b, a - b, a * b, -a, 3 - a, 100000 * a + 1),
            *(a < b, a <= b, a > b, a >= b, a == b, a != b),
            *(alu(a, b, op) for op in (nl.divide, nl.fmod, nl.minimum, nl.maximum)),
        ]

    @jax_nki.kernel
    def evaluate(a, b):
        out = nl.ndarray((1, 16), nl.int32)
        for k, value in enumerate(formulas(scalar(a), scalar(b), nisa.scalar_alu)):
            nisa.scalar_store(out[0:1, k : k + 1], value)
        return returned(out)

    plain = {nl.divide: lambda a, b: int(a / b), nl.fmod: np.fmod, nl.minimum: min, nl.maximum: max}
    for a, b in [(-17, 4), (100000, 100000), (2**31 - 1, 1), (5, -5)]:
        expected = np.array(formulas(a, b, lambda a, b, op: plain[op](a, b))).astype(np.int32)
        np.testing.assert_array_equal(evaluate(*ints(a, b))[0], expected)


@pytest.mark.filterwarnings("ignore:.*keeps state only in")
def test_arithmetic_on_a_register_sees_its_latest_value():
    def doubling():
        total, value = cell(), nisa.register_alloc(1)
        add_to(total, value + 0)
        for _ in nl.dynamic_range(4):
            nisa.register_move(value, value * 2)
            add_to(total, value + 0)
        return returned(total)

    assert jax_nki.kernel(doubling)()[0, 0] == 1 + 2 + 4 + 8 + 16


@pytest.mark.parametrize("unrolled", [nl.static_range, nl.affine_range, nl.sequential_range])
def test_static_ranges_unroll_even_inside_no_reorder(unrolled):
    seen = []

    def count():
        total = cell()
        for _ in nl.dynamic_range(3):
            with nl.no_reorder():
                for i in unrolled(1, 8, 3):
                    seen.append(i)
                    add_to(total, nisa.register_alloc(i))
        return returned(total)

    assert jax_nki.kernel(count)()[0, 0] == 3 * (1 + 4 + 7)
    assert seen == [1, 4, 7]


def register_step(x):
    for _ in nl.dynamic_range(0, 4, nisa.register_alloc(1)):  # here
        pass


def zero_step(x):
    nl.dynamic_range(0, 4, 0)  # here


def negative_step(x):
    nl.fori_loop(4, 0, lambda i: None, step=-1)  # here


def range_in_no_reorder(x):
    with nl.no_reorder():
        for _ in nl.dynamic_range(4):  # here
            pass


def while_in_no_reorder(x):
    going = nisa.register_alloc(0)
    with nl.no_reorder():
        while going:  # here
            pass


def compares_loop_variable(x):
    for i in nl.dynamic_range(nisa.register_alloc(4)):
        if i == 0:  # here
            pass


def branches_on_register(x):
    flag = nisa.register_alloc(1)
    for _ in range(2):
        if flag:  # here
            nl.load(x)


def counts_with_loop_variable(x):
    nl.fori_loop(0, 4, lambda i: [0, 1][i])  # here


def writes_loop_variable(x):
    for i in nl.dynamic_range(nisa.register_alloc(4)):
        nisa.register_move(i, 0)  # here


def loads_loop_variable(x):
    for i in nl.dynamic_range(4):
        nisa.register_load(i, cell())  # here


def lists_the_range(x):
    for _ in list(nl.dynamic_range(4)):  # here
        nl.load(x)


def returns_a_tile(x):  # here
    return nl.load(x)


def breaks_out(x):
    for _ in nl.dynamic_range(4):  # here
        break


def carries_a_python_variable(x):
    total = nl.load(x)
    for _ in nl.dynamic_range(4):
        total = nl.add(total, 1.0)
    nl.copy(total)  # here


def slice_of_unknown_length(x):
    for i in nl.dynamic_range(4):
        nl.load(x[0 : i + 1])  # here


@pytest.mark.parametrize(
    "kernel, words, also",
    [
        (register_step, "step is .* positive Python int", AssertionError),
        (zero_step, "step is 0", AssertionError),
        (negative_step, "step is -1", AssertionError),
        (range_in_no_reorder, "inside nl.no_reorder", KernelError),
        (while_in_no_reorder, "inside nl.no_reorder", KernelError),
        (compares_loop_variable, "Python cannot branch", TypeError),
        (branches_on_register, "Python cannot branch", TypeError),
        (counts_with_loop_variable, "use it as a number", TypeError),
        (writes_loop_variable, "loop variable .* cannot be written", KernelError),
        (loads_loop_variable, "loop variable .* cannot be written", KernelError),
        (lists_the_range, "cannot be collected", KernelError),
        (returns_a_tile, "it returned .* in sbuf", KernelError),
        (breaks_out, "left early", KernelError),
        (carries_a_python_variable, "loop or branch that has ended", KernelError),
        (slice_of_unknown_length, "length of this slice", KernelError),
    ],
)
def test_refused_at_the_users_line(kernel, words, also):
    with pytest.raises(KernelError, match=words) as caught:
        jax_nki.kernel(kernel)(X[:8])
    assert isinstance(caught.value, also)
    assert f"kernel '{kernel.__name__}' at {marked_line(kernel)}:" in str(caught.value)


@pytest.mark.parametrize("check", ["warn", "off"])
def test_check_leaves_the_chips_rules_to_the_compiler_but_not_nonsense(check):
    def too_tall(x):
        return returned(nl.load(x))

    warns = pytest.warns(jax_nki.KernelWarning, match="partitions")
    with warns if check == "warn" else contextlib.nullcontext():
        np.testing.assert_array_equal(jax_nki.kernel(too_tall, check=check)(X), X)
    with pytest.raises(KernelError, match="same number of elements"):
        jax_nki.kernel(lambda x: nisa.dma_copy(cell(), x), check=check)(X)


def test_a_loop_may_be_empty_however_often_it_is_recorded():
    def kernel(x):
        for _ in range(100):
            for _ in nl.dynamic_range(2):
                pass
        return returned(nl.load(x))

    np.testing.assert_array_equal(jax_nki.kernel(kernel)(X[:8]), X[:8])
