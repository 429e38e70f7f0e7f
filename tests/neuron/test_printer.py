"""Printing a program and recording the print gives the same program."""

import functools
import math
import random

import ml_dtypes
import numpy as np
import pytest
from neuron_double import installed

import jax_nki
import nki.collectives as ncc
import nki.isa as nisa
import nki.language as nl
from jax_nki.ir.chips import CHIPS, Target
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.printer import function_name, print_program
from jax_nki.ir.spec import SPECS
from jax_nki.lang.tracing import record

pytestmark = pytest.mark.filterwarnings("ignore:.*enable-nested-dynamic-loop")

TILE = ((4, 8), nl.float32)
COUNT = ((1, 1), nl.int32)


def recorded(kernel, types, lnc=1, name="example", check="error", version="0.8"):
    def body(*tensors):
        results = kernel(*tensors)
        return [] if results is None else list(results) if type(results) is tuple else [results]

    return record(name, body, types, Target(CHIPS["trn3"], lnc, version), check)


def function_in(source, name="example"):
    namespace = {}
    exec(source, namespace)
    return namespace[function_name(name)].func


def round_trip(kernel, types, **options):
    program = recorded(kernel, types, **options)
    source = print_program(program)
    again = recorded(function_in(source, program.name), types, **options)
    assert again == program, source
    assert not again.rewritten
    assert print_program(again) == source
    return source


def stored(tile):
    out = nl.ndarray(tile.shape, tile.dtype, nl.shared_hbm)
    nisa.dma_copy(out, tile)
    return out


def register_from(count):
    register = nisa.register_alloc()
    nisa.register_load(register, nl.load(count))
    return register


def dynamic_sum(x, count):
    total = nl.zeros((1, 8), nl.float32)
    for i in nl.dynamic_range(register_from(count)):
        nisa.tensor_tensor(total, total, nl.load(x[nl.ds(i, 1)]), nl.add)
    return stored(total)


def test_the_print_reads_like_a_kernel():
    assert (
        round_trip(dynamic_sum, [TILE, COUNT])
        == '''"""The NKI kernel example, for trn3 at LNC1."""

import nki
import nki.isa as nisa
import nki.language as nl


@nki.jit
def example(
    in0,  # float32[4, 8]
    in1,  # int32[1, 1]
):
    sbuf0 = nl.ndarray((1, 8), dtype=nl.float32, buffer=nl.sbuf)
    nisa.memset(dst=sbuf0, value=0)
    register0 = nisa.register_alloc()
    sbuf1 = nl.ndarray((1, 1), dtype=nl.int32, buffer=nl.sbuf)
    nisa.dma_copy(dst=sbuf1, src=in1)
    nisa.register_load(register0, sbuf1)

    def body0(i0):
        sbuf2 = nl.ndarray((1, 8), dtype=nl.float32, buffer=nl.sbuf)
        nisa.dma_copy(
            dst=sbuf2,
            src=in0.ap(pattern=[[8, 1], [1, 8]], scalar_offset=i0, indirect_dim=0),
        )
        nisa.tensor_tensor(dst=sbuf0, data1=sbuf0, data2=sbuf2, op=nl.add)

    nl.fori_loop(0, register0, body0)
    out0 = nl.ndarray((1, 8), dtype=nl.float32, buffer=nl.shared_hbm)
    nisa.dma_copy(dst=out0, src=sbuf0)
    return out0
'''
    )


def while_statement(x, count):
    tile, left = nl.load(x), nl.load(count)
    register = register_from(count)
    while register:
        nisa.tensor_scalar(tile, tile, nl.multiply, 2.0)
        nisa.tensor_scalar(left, left, nl.subtract, 1)
        nisa.register_load(register, left)
    return stored(tile)


def register_arithmetic(x, count):
    out = nl.ndarray((4, 8), nl.float32, nl.shared_hbm, name='a "name"\n{with} \\ marks é')
    for i in nl.dynamic_range(1, register_from(count), 2):
        for j in nl.dynamic_range(2):
            nl.store(out[i, j * 4 : (j + 1) * 4], nl.load(x[nl.ds(3 - i, 1), 0:4]))
    for _ in nl.dynamic_range(3):
        pass
    return out


def scalars_and_branches(x, count):
    tile, cell = nl.load(x), nl.load(count)
    n = nisa.scalar_load(cell, engine=nisa.engine.sync)
    nisa.scalar_store(cell, 2 * -n + n * -3 - nisa.scalar_alu(n, 2, nl.divide, name="half"))
    nl.if_else(n > 1, lambda: nisa.memset(tile, 1.0), lambda: nisa.memset(tile, 2.0))
    nl.if_else(n, lambda: None)
    nl.if_else(n != 3, lambda: None, lambda: nisa.memset(tile, 3.0))
    nl.while_loop(n, lambda left: left - 1)
    nl.while_loop(2, lambda left: 0)
    nl.while_loop(nisa.register_alloc(1), lambda left: left - 1)
    register = nisa.register_alloc(0)
    nisa.register_move(register, 5)
    nisa.register_store(cell, register)
    with nl.no_reorder():
        made_inside = nl.exp(tile)
    with nl.no_reorder():
        pass
    return stored(made_inside), stored(cell)


def arithmetic(x, count):
    a, b = nl.load(x), nl.ndarray((4, 8), nl.float32, nl.sbuf, "b", address=(0, 1024))
    column, flipped = nl.zeros((4, 1), nl.float32), nl.ndarray((8, 4), nl.float32)
    product = nl.ndarray((8, 8), nl.float32, nl.psum)
    nisa.iota(b, [[2, 4], [1, 2]], offset=3, channel_multiplier=8, name="ramp")
    nisa.affine_select(b, [[1, 8]], -1, a, -math.inf, cmp_op=nl.greater_equal)
    nisa.tensor_scalar(
        b, a, nl.subtract, 1e-30, True, nl.maximum, column, engine=nisa.engine.vector
    )
    nisa.scalar_tensor_tensor(b, a, nl.multiply, math.inf, nl.add, b, reverse1=True)
    nisa.activation(b, nl.exp, a, column, 2, nl.add, column, nisa.reduce_cmd.reset_reduce)
    nisa.activation(b, nl.copy, a, scale=None)
    nisa.tensor_reduce(column, nl.max, a.reshape((4, 2, 4)), (1, 2), negate=True)
    nisa.tensor_tensor_scan(b, a, b, 0.0, nl.multiply, nl.add)
    nisa.tensor_copy_predicated(b, a, nl.ones((4, 8), nl.uint8), reverse_pred=True)
    nisa.reciprocal(b, b)
    nisa.nc_matmul(product, a, b, accumulate=False, tile_position=(0, 0), tile_size=(32, 32))
    nisa.nc_transpose(flipped, a)
    nisa.dma_transpose(flipped, x, axes=(1, 0), priority=1)
    nisa.tensor_copy(flipped, product[:, 4:])
    return stored(flipped)


def ring(x, count):
    group = ncc.ReplicaGroup([[0, 1, 2, 3], [4, 5, 6, 7]])
    a, b, c = (nl.ndarray((2, 2, 8), nl.float32, nl.private_hbm, name) for name in "abc")
    nisa.dma_copy(a, x)
    ncc.collective_permute_implicit([[a[0]], [a[1]]], [[b[0]], [b[1]]], group, [0, 1])
    ncc.collective_permute_implicit_reduce([[a]], [[b]], [[c]], group, nl.maximum, name="hop")
    source = ncc.collective_permute_implicit_current_processing_rank_id(1, group, channel_id=1)
    return stored(nl.load(x[nl.ds(source, 1)])), stored(nl.load(x[nl.ds(ncc.rank_id(), 1)]))


def two_cores(x, count):
    core = nl.program_id(0)
    if core:
        nl.zeros((1, 1), nl.int32)
        nl.ndarray((3,), nl.int8, nl.shared_hbm)
    out = nl.ndarray((4, 8), nl.float32, nl.shared_hbm)
    nl.store(out[2 * core : 2 * core + 2], nl.load(x[0:2]))
    nisa.core_barrier(out, (0, 1))
    return out


def odd_results(x, count):
    out = stored(nl.load(x))
    nl.store(x[0:1], nl.load(x[1:2]))
    return out.reshape((2, 16)), out.view(nl.uint8), x, count.reshape((1,)), out[1:3], out


def constants(x, count):
    arrays = np.arange(200, dtype=np.int16), np.array([[-0.0, np.nan]], ml_dtypes.bfloat16)
    return tuple(nl.shared_constant(each) for each in (*arrays, np.array([True, False])))


def nothing(x, count):
    return None


ONE_CORE = [
    dynamic_sum,
    while_statement,
    register_arithmetic,
    scalars_and_branches,
    arithmetic,
    ring,
    odd_results,
    constants,
    nothing,
]


@pytest.mark.parametrize("kernel", ONE_CORE)
def test_round_trip(kernel):
    round_trip(kernel, [TILE, COUNT])


def test_every_instruction_is_exported_where_the_printer_looks():
    namespaces = {"isa": nisa, "lnc": nisa, "language": nl, "collectives": ncc}
    assert all(hasattr(namespaces[spec.module], name) for name, spec in SPECS.items())


def test_cores_branch_only_where_they_differ():
    assert "if nl.program_id(0) == 0:" in round_trip(two_cores, [TILE, COUNT], lnc=2)
    assert "program_id" not in round_trip(dynamic_sum, [TILE, COUNT], lnc=2)


@pytest.mark.parametrize("version", ["0.7.0", "0.8.0"])
@pytest.mark.parametrize("kernel", [*ONE_CORE, two_cores])
def test_the_print_uses_only_what_the_sdk_has(kernel, version):
    lnc = 2 if kernel is two_cores else 1
    record_for_it = functools.partial(recorded, version=version[:3])
    program = record_for_it(kernel, [TILE, COUNT], lnc)
    with installed(version) as double, double.nki._tracer.tracing():
        function = function_in(print_program(program))
        if version == "0.7.0" and kernel is scalars_and_branches:
            with pytest.raises(TypeError):
                record_for_it(function, [TILE, COUNT], lnc)
        else:
            assert record_for_it(function, [TILE, COUNT], lnc) == program


@pytest.mark.parametrize("value", [math.nan, -math.nan, math.inf, -math.inf, -0.0, 0.1, 5e-324, 7])
def test_numbers_keep_their_bits(value):
    program = recorded(lambda: stored(nl.full((1, 1), value, nl.float32)), [])
    again = recorded(function_in(print_program(program)), [])
    printed = next(again.instructions()).arguments["value"]
    assert type(printed) is type(value)
    assert np.float64(printed).tobytes() == np.float64(value).tobytes()


@pytest.mark.parametrize("name", ["<lambda>", "nl", "range", "3 d", "", "a.b", "é", "CONSTANT_0"])
def test_any_name_makes_a_function(name):
    assert function_name(name).isidentifier()
    round_trip(constants, [TILE, COUNT], name=name)


def random_view(rng, tensor, register, rows):
    view = tensor
    for _ in range(rng.randint(0, 4)):
        first = 1 if nl.is_on_chip(view.buffer) or view._has_fixed_rows else 0
        free = list(range(first, view.ndim))
        dim = rng.choice(free or [0])
        before, extent = (slice(None),) * dim, view.shape[dim]
        start = rng.randrange(extent)
        shuffled = [*range(first), *rng.sample(free, len(free))]
        pattern = [[rng.randint(-1, 3), rng.randint(1, 2)] for _ in range(rng.randint(1, 2))]
        pattern = view.get_pattern()[:first] + pattern
        dtype = rng.choice([nl.uint8, nl.bfloat16, nl.float32, nl.int16])
        method, *arguments = rng.choice(
            [
                ("__getitem__", (*before, slice(start, None, rng.randint(1, 3)))),
                ("__getitem__", slice(rng.randrange(view.shape[0]), None, rng.randint(1, 2))),
                ("__getitem__", (*before, start)),
                ("__getitem__", (*before, register)),
                ("__getitem__", (*before, nl.ds(rows[0, 0], extent - start))),
                ("permute", shuffled),
                ("reshape", (*view.shape[:first], -1, rng.randint(1, 3))),
                ("expand_dim", dim),
                ("broadcast", dim, 2),
                ("view", dtype),
                ("ap", pattern, start, None, None, 0, dtype),
                ("ap", pattern, start, register, None, dim, rng.choice([dtype, None])),
                ("vector_select", 0, rows),
            ]
        )
        try:
            changed = getattr(view, method)(*arguments)
        except jax_nki.KernelError:  # The choice does not suit this view.
            continue
        low, high = changed._ir.span()
        if low >= 0 and (high + 1) * changed.dtype.itemsize <= tensor._ir.nbytes:
            view = changed
    return view


@pytest.mark.parametrize("seed", range(10))
def test_random_views(seed):
    def kernel(x):
        rng = random.Random(seed)
        rows = nl.zeros((2, 1), nl.int32)
        register = nisa.scalar_load(rows[0, 0])
        for _ in range(150):
            shape = [rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(1, 4))]
            dtype = rng.choice([nl.uint8, nl.bfloat16, nl.float32])
            tensor = nl.ndarray(shape, dtype, rng.choice([nl.sbuf, nl.private_hbm]))
            view = random_view(rng, tensor, register, rows)
            nisa.dma_copy(nl.ndarray(view.shape, view.dtype, nl.private_hbm), view)

    round_trip(kernel, [TILE], check="off")


def test_lanes_unroll_and_get_names_of_their_own():
    program = recorded(ring, [TILE, COUNT])
    lanes = Lanes((2, 3), ((True, True), (False, False)))
    source = print_program(program, lanes)
    batched = recorded(function_in(source), [((2, 3, 4, 8), nl.float32), COUNT])
    assert batched.size == 6 * program.size
    assert [view.shape for view in batched.outputs] == [(2, 3, 1, 8)] * 2
    tensors = [each.tensor for each in batched.statements() if hasattr(each, "tensor")]
    names = [tensor.name for tensor in tensors if tensor.name]
    names += [each.arguments["name"] for each in batched.instructions() if each.arguments["name"]]
    assert len(set(names)) == len(names) == 6 * 4
    assert sum(tensor.space is nl.shared_hbm for tensor in tensors) == 2
