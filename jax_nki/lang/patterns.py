"""Reads the `[[stride, count], ...]` of `NkiTensor.ap`, whose entries may be run-time values."""

import dataclasses
from typing import Any

from jax_nki.ir.errors import KernelError
from jax_nki.ir.findings import needs_nki_08
from jax_nki.ir.kinds import KindError, integer
from jax_nki.ir.values import Index, RegisterKind, RunTimeDim, View
from jax_nki.lang.indexing import PATTERN_AND_INDEX, as_shape, check_partition_stride
from jax_nki.lang.recorder import current
from jax_nki.lang.scalars import RunTimeInteger, register_of


def with_pattern(base: View, pattern: Any, offset: object) -> View:
    """The view that `pattern` picks, starting `offset` elements into `base`."""
    dims: list[RunTimeDim] = []

    def entry(value: object, dim: int, is_stride: bool) -> int:
        if type(value) is int or not isinstance(value, RunTimeInteger):
            return integer(value)
        dims.append(RunTimeDim(dim, is_stride, register_of(value, "ap: an entry of pattern")))
        steps_over_partitions = is_stride and dim == 0 and base.tensor.on_chip
        return base.tensor.partition_bytes // base.dtype.itemsize if steps_over_partitions else 1

    try:
        pairs = [(entry(a, i, True), entry(b, i, False)) for i, (a, b) in enumerate(pattern)]
        strides, counts = zip(*pairs, strict=True)
        start = base.offset + (0 if offset is None else integer(offset))
    except (KindError, TypeError, ValueError):
        raise KernelError(
            f"ap: pattern is {pattern!r} and offset is {offset!r}; give [[stride, count], ...] "
            "in ints or NkiScalars, an int offset, and any run-time index as scalar_offset"
        ) from None
    view = dataclasses.replace(base, offset=start, shape=as_shape(counts), strides=strides)
    if view.tensor.on_chip and len(counts) == 1:
        view.shape, view.strides = (*view.shape, 1), (*strides, 1)
    if dims:
        _make_dynamic(view, tuple(dims))
    if view.tensor.on_chip:
        check_partition_stride(view)
    return view


def _make_dynamic(view: View, dims: tuple[RunTimeDim, ...]) -> None:
    if view.index is not None:
        raise KernelError(PATTERN_AND_INDEX)
    if any(each.register.kind is not RegisterKind.VIRTUAL for each in dims):
        current().report(needs_nki_08("an NkiScalar as a stride or a count"))
    # The profiler charges for the counts that stand in, so make them the largest that fit.
    for dim in sorted((each.dim for each in dims if not each.is_stride), reverse=True):
        tensor = view.tensor
        nbytes = tensor.partition_bytes if tensor.on_chip and dim else tensor.nbytes
        room = nbytes // view.dtype.itemsize
        count = (room - 1 - view.span()[1] % room) // max(view.strides[dim], 1) + 1
        view.shape = (*view.shape[:dim], count, *view.shape[dim + 1 :])
    view.index = Index(dims[0].register, 0, dims=dims)
