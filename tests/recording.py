"""Records a kernel without running it."""

import warnings

import jax_nki  # noqa: F401
import nki.language as nl
from jax_nki.ir.chips import CHIPS, Target
from jax_nki.lang.tracing import record


def recorded(kernel, *shapes, chip="trn2", lnc=1, check="error"):
    def body(*tensors):
        result = kernel(*tensors)
        return [] if result is None else [result]

    types = [(shape, nl.float32) for shape in shapes]
    return record(kernel.__name__, body, types, Target(CHIPS[chip], lnc), check)


def warnings_of(kernel, *shapes, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        recorded(kernel, *shapes, **options)
    return [str(each.message) for each in caught]
