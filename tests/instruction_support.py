"""Runs instructions on NumPy arrays, and holds each kernel's print to the program it came from."""

import jax
import numpy as np
from support import mesh_of, per_rank, returned

import jax_nki
import nki.language as nl
from jax_nki.ir.chips import CHIPS, Target
from jax_nki.ir.dtypes import as_dtype
from jax_nki.ir.printer import print_program
from jax_nki.lang.tracing import record


def recorded(kernel, arrays=(), chip="trn3", lnc=1, check="error"):
    types = [(array.shape, as_dtype(array.dtype)) for array in arrays]

    def body(*tensors):
        return [x for x in jax.tree.leaves(kernel(*tensors)) if isinstance(x, nl.NkiTensor)]

    return record("example", body, types, Target(CHIPS[chip], lnc), check)


def assert_prints_faithfully(kernel, arrays, lnc=1):
    program, namespace = recorded(kernel, arrays, lnc=lnc), {}
    source = print_program(program)
    exec(source, namespace)
    assert recorded(namespace["example"].func, arrays, lnc=lnc) == program, source


def run(kernel, *arrays, lnc=1, ranks=None):
    """What `kernel` returns on trn3. With `ranks`, each array leads with an entry for each rank."""
    assert_prints_faithfully(kernel, [array[0] if ranks else array for array in arrays], lnc)
    function = jax_nki.kernel(kernel, lnc=lnc)
    with jax_nki.target("trn3"):
        results = (per_rank(function, mesh_of(x=ranks)) if ranks else function)(*arrays)
    return jax.tree.map(np.asarray, results)


def on_tiles(function, *arrays):
    """What `function` returns, given each array as an SBUF tile."""

    def kernel(*tensors):
        results = function(*map(nl.load, tensors))
        return jax.tree.map(lambda tile: returned(nl.copy(tile)), results)

    return run(kernel, *arrays)


def tile(*shape, dtype=nl.float32, buffer=nl.sbuf):
    return nl.ndarray(shape, dtype, buffer)
