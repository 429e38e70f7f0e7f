"""Runs a kernel's Python once for each core, and returns the checked `Program`."""

import traceback
from collections.abc import Callable, Sequence

from jax_nki.ir.checks import check_program
from jax_nki.ir.chips import Target
from jax_nki.ir.collector import collector_paused
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.errors import KernelError, Location
from jax_nki.ir.findings import unsupported
from jax_nki.ir.instructions.dma import dma_copy
from jax_nki.ir.program import Program
from jax_nki.ir.values import View, row_major_strides
from jax_nki.lang.recorder import LANGUAGE_FOLDERS, Check, Recorder, TensorType, activated, current
from jax_nki.lang.tensor import NkiTensor


@collector_paused()
def record(
    name: str,
    body: Callable[..., Sequence[object]],
    input_types: Sequence[TensorType],
    target: Target,
    check: Check = "error",
    defined_at: Location | None = None,
) -> Program:
    """Records `body`, which takes a tensor for each input and returns a list of tensors.

    An error in its inputs or results is reported at `defined_at`.
    """
    recorder = Recorder(name, target, check)
    cores, outputs = [], []
    try:
        inputs = tuple(recorder.new_input(*each) for each in input_types)
        for core in range(target.lnc):
            cores.append(recorder.begin_core(core))
            top = recorder.open_blocks[0]
            with activated(recorder):
                results = body(*(NkiTensor._of(tensor.whole()) for tensor in inputs))
                if recorder.open_blocks[-1] is top:  # Otherwise `close` reports the open loop.
                    recorder.location = defined_at
                    outputs.append(tuple(as_output(result) for result in results))
                    recorder.location = None
            recorder.close(top)
            while recorder.unfinished:
                message, locations = recorder.unfinished.popitem()
                for location in locations:
                    recorder.report(unsupported(message).at(location))
        if outputs[0] != outputs[-1]:
            raise KernelError(
                "the two cores return different tensors; have both allocate each output alike, "
                "in nl.shared_hbm"
            )
    except KernelError as error:
        error.kernel = error.kernel or name
        error.location = error.location or _raising_line(error) or defined_at
        raise
    program = Program(
        name, target, inputs, outputs[0], tuple(cores), recorder.rewritten, recorder.needs_nki_08
    )
    for finding in check_program(program):
        recorder.report(finding)
    return program


def _raising_line(error: Exception) -> Location | None:
    steps = traceback.walk_tb(error.__traceback__)
    lines = [Location(frame.f_code.co_filename, line) for frame, line in steps]
    return next((x for x in reversed(lines) if not x.file.startswith(LANGUAGE_FOLDERS)), None)


def as_output(result: object) -> View:
    """`result` as a whole HBM tensor, copying it into one if it is anything less."""
    if not isinstance(result, NkiTensor):
        raise KernelError(
            f"it returned {result!r}; return tensors, or tuples, lists or dicts of them"
        )
    recorder, view = current(), result._ir
    recorder.use(view, "a returned tensor")
    if 0 in result.shape:
        raise KernelError(f"it returned {view}, which is empty; return None instead")
    if view.tensor.on_chip:
        message = f"it returned {view}; copy it to a tensor in nl.shared_hbm and return that"
        recorder.forbid(message)
    elif view.is_whole and view.tensor.constant is None:
        return View(view.tensor, view.dtype, 0, view.shape, row_major_strides(view.shape))
    recorder.rewritten = True
    copy = recorder.allocate(view.shape, view.dtype, SHARED_HBM).whole()
    recorder.emit(dma_copy, copy, result)
    return copy
