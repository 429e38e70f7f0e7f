"""Access patterns whose strides or counts are read at run time, and run-time indices into grids."""

import jax
import numpy as np
import pytest
from instruction_support import recorded, run
from neuron_double import installed, lower_for_neuron
from numpy.testing import assert_array_equal
from support import returned

import jax_nki
import nki.isa as nisa
import nki.language as nl

X = np.arange(12 * 10, dtype=np.float32).reshape(12, 10)
FAULT = (jax.errors.JaxRuntimeError, ValueError)


def ints(*values):
    return np.array([values], np.int32)


def scalars(values):
    tile = nl.load(values)
    return [nisa.scalar_load(tile[:, i]) for i in range(values.shape[1])]


def window(x, sizes):
    """Twice `x[:rows, :columns * step:step]`, over -1."""
    rows, columns, step = scalars(sizes)
    tile = nl.full(x.shape, -1, x.dtype)
    corner = tile.ap([[10, rows], [1, columns]])
    nisa.dma_copy(corner, x.ap([[10, rows], [step, columns]]))
    nisa.tensor_scalar(corner, corner, nl.multiply, 2.0)
    return returned(tile)


def expected_window(x, rows, columns, step):
    result = np.full_like(x, -1)
    result[:rows, :columns] = 2 * x[:rows, np.arange(columns) * step]
    return result


SIZES = [(12, 10, 1), (5, 3, 4), (1, 7, 0), (0, 3, 1), (3, 0, 1)]


@pytest.mark.parametrize("sizes", SIZES)
def test_a_window_of_run_time_shape(sizes):
    assert_array_equal(run(window, X, ints(*sizes)), expected_window(X, *sizes))
    report = jax_nki.profile(jax_nki.kernel(window), X, ints(*sizes))
    assert report.hbm_bytes == 4 * (3 + sizes[0] * sizes[1] + X.size)


def test_each_lane_has_its_own_shape_here_and_in_what_aws_is_given():
    xs, sizes = np.stack([X + i for i in range(5)]), np.array(SIZES, np.int32)[:, None]
    expected = [expected_window(x, *each) for x, each in zip(xs, SIZES, strict=True)]
    assert_array_equal(jax.vmap(jax_nki.kernel(window))(xs, sizes), expected)
    with installed() as double:
        lower_for_neuron(jax.vmap(jax_nki.kernel(window)), xs, sizes)
        assert_array_equal(jax_nki.kernel(double.calls[0].function)(xs, sizes), expected)
    with installed("0.7.0"), pytest.raises(jax_nki.KernelError, match=r"a count needs NKI 0\.8"):
        lower_for_neuron(jax_nki.kernel(window), X, sizes[0])


def test_a_count_from_a_loop_or_a_register_in_a_reduction():
    def prefix_sums(x, count):
        tile, sums = nl.load(x), nl.zeros(x.shape, x.dtype)
        nisa.register_load(register := nisa.register_alloc(), nl.load(count))
        total = nl.ndarray((12, 1), x.dtype)

        def step(i):
            nisa.tensor_reduce(total, nl.add, tile.ap([[10, 12], [1, i]]), axis=1)
            nisa.tensor_copy(sums[:, nl.ds(i, 1)], total)

        nl.fori_loop(1, register, step)
        return returned(sums)

    assert_array_equal(run(prefix_sums, X, ints(10)), X.cumsum(1) - X)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ((13, 10, 1), "dst is out of bounds"),
        ((2, 2, -1), "src is out of bounds.* -1 to 10"),
        ((-1, 2, 1), "a count of -1"),
        ((200, 1, 1), "200 partitions"),
    ],
)
def test_a_bad_count_or_stride_is_a_fault(sizes, message):
    with pytest.raises(FAULT, match=message):
        run(window, X, ints(*sizes))


def test_counts_that_disagree_are_a_fault():
    def kernel(x, sizes):
        tile = nl.zeros((1, 4), x.dtype)
        nisa.dma_copy(tile, x.ap([[1, *scalars(sizes)]]))
        return returned(tile)

    assert_array_equal(run(kernel, X, ints(4)), X[:1, :4])
    with pytest.raises(FAULT, match=r"differ in size.*make the counts agree"):
        run(kernel, X, ints(5))


def test_a_first_stride_on_chip_must_step_over_partitions():
    def kernel(x, sizes):
        return returned(nl.copy(nl.load(x).ap([[*scalars(sizes), 4], [1, 10]])))

    assert_array_equal(run(kernel, X, ints(10)), X[:4])
    with pytest.raises(FAULT, match="first stride of src is 3"):
        run(kernel, X, ints(3))


def test_a_narrow_part_of_a_tile_that_is_too_wide_for_a_matmul():
    def kernel(x, wide, sizes):
        (n,) = scalars(sizes)
        product, out = nl.ndarray((10, 512), x.dtype, nl.psum), returned(nl.zeros((10, 8), x.dtype))
        part, tile = product.ap([[512, 10], [1, n]]), nl.ndarray((10, 512), x.dtype)
        nisa.nc_matmul(part, nl.load(x), nl.load(wide).ap([[2048, 12], [1, n]]))
        nisa.tensor_copy(tile.ap([[512, 10], [1, n]]), part)
        nisa.dma_copy(out.ap([[8, 10], [1, n]]), tile.ap([[512, 10], [1, n]]))
        return out

    wide = np.arange(12 * 2048, dtype=np.float32).reshape(12, -1) % 5
    assert_array_equal(run(kernel, X, wide, ints(5)), np.pad(X.T @ wide[:, :5], ((0, 0), (0, 3))))


def test_races_go_by_the_run_time_counts():
    @jax_nki.kernel(lnc=2)
    def kernel(x, sizes):
        (rows,), core = scalars(sizes), nl.program_id(0)
        out = nl.ndarray(x.shape, x.dtype, nl.shared_hbm)
        nisa.dma_copy(out.ap([[10, rows], [1, 10]], 50 * core), x.ap([[10, rows], [1, 10]]))
        return out

    with jax_nki.simulate(check_races=True):
        assert_array_equal(kernel(X, ints(5))[:10], np.tile(X[:5], (2, 1)))
        with pytest.raises(FAULT, match="race"):
            kernel(X, ints(6)).block_until_ready()


def _prefix(x, n):
    return nl.load(x).ap([[10, 12], [1, n]])


def _column():
    return nl.ndarray((12, 1), nl.float32)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, n: x.ap([[1, n]], scalar_offset=n), "cannot also have a run-time index"),
        (lambda x, n: x[n].ap([[1, n]]), "cannot also have a run-time index"),
        (lambda x, n: x.ap([[n, 3]])[:2], "cannot be viewed again"),
        (lambda x, n: nl.load(x.ap([[1, n]])), "no shape until the kernel runs"),
        (lambda x, n: nisa.dma_compute(x.ap([[1, n]]), [x, x], nl.add), "one source"),
        (lambda x, n: nisa.tensor_reduce(_column(), nl.add, _prefix(x, n), axis=5), "axis"),
        (lambda x, n: nisa.tensor_scalar(*[_prefix(x, n)] * 2, nl.bitwise_and, 1), "integers"),
        (lambda x, n: nisa.tensor_copy(_column()[:5], _prefix(x, n)), "same number of partitions"),
        (lambda x, n: nl.tiles(nl.load(x), (4, 5))[n], "partition dimension"),
        (lambda x, n: nl.tiles(x, (4, 5))[0, nl.zeros((4, 1), nl.int32)], "only rows"),
    ],
)
def test_misuse(misuse, message):
    with pytest.raises(jax_nki.KernelError, match=message):
        recorded(lambda x, n: misuse(x, *scalars(n)), [X, ints(1)])


def _side_by_side(x, i):
    grid = nl.alloc_tiles((4, 10), (12, 10), nl.sbuf, x.dtype)
    nisa.dma_copy(grid.data, nl.tiles(x, (4, 10)).data)
    return grid[i]


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        (lambda x, i, j: nl.tiles(x, (4, 3))[i, 3], X[8:, 9:]),
        (lambda x, i, j: nl.tiles(x, (4, 3))[i][j], X[8:, 3:6]),
        (lambda x, i, j: nl.tiles(x, (2, 3))[1::2][i], X[10:]),
        (lambda x, i, j: nl.tiles(nl.blocks(x, (2, 2), (2, 2))[i, j])[1, 0], X[10:, 4:6]),
        (lambda x, i, j: nl.tiles(nl.tiles(x, (4, 10))[i], (2, 5))[1, 1], X[10:, 5:]),
        (lambda x, i, j: nl.tiles(x.reshape((3, 4, 10)), (4, 5))[i, 0, 1], X[8:, 5:]),
        (lambda x, i, j: nl.tiles(nl.load(x), (12, 3))[0, i], X[:, 6:9]),
        (lambda x, i, j: _side_by_side(x, i), X[8:]),
    ],
)
def test_a_run_time_coordinate(select, expected):
    def kernel(x, at):
        picked = select(x, *scalars(at))
        tile = nl.empty_like(picked, buffer=nl.sbuf)
        tile.data[...] = picked.data
        return returned(tile.data)

    assert_array_equal(run(kernel, X, ints(2, 1)), expected)


def test_a_tile_as_a_coordinate_and_a_column_of_rows():
    def kernel(x, one, rows):
        grid = nl.tiles(x, (4, 3))
        gathered = grid[nl.load(rows), 1]
        tile = nl.empty_like(gathered, buffer=nl.sbuf)
        nisa.dma_copy(tile.data, gathered.data)
        return returned(nl.load(grid[0, nl.load(one)].data)), returned(tile.data)

    rows = ints(11, 0, 5, 5, 7).T
    one, gathered = run(kernel, X, ints(2), rows)
    assert_array_equal(one, X[:4, 6:9])
    assert_array_equal(gathered, X[rows[:, 0], 3:6])
    with pytest.raises(FAULT, match="keep the index from 0 to 2"):  # The last tile is cut short.
        run(kernel, X, ints(3), rows)
