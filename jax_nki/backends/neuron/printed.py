"""Prints a recorded kernel as NKI source, and hands that to AWS's `nki.jit`."""

import dataclasses
import functools
import hashlib
import os
import sys
import tempfile
import types
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_nki.backends import sdk
from jax_nki.backends.results import as_result, broadcast_to_lanes, check_results
from jax_nki.ir import dtypes
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.printer import function_name, print_program
from jax_nki.ir.program import Program
from jax_nki.ir.values import Tensor


def run_printed(
    program: Program, original: object, operands: Sequence[jax.Array], lanes: Lanes
) -> list[jax.Array]:
    """Runs `program` once for each lane, in one call, with the `nki.jit` options of `original`.

    AWS's SDK is asked only for what it documents: each tensor that the kernel makes or changes
    comes back once, as allocated. JAX does any repeating, reshaping or passing through.
    """
    written = program.written_inputs
    arrays = {
        tensor.id: broadcast_to_lanes(operands[i], i, lanes)
        for i, tensor in enumerate(program.inputs)
        if i not in written and any(view.tensor is tensor for view in program.outputs)
    }
    wanted = [*(view.tensor for view in program.outputs), *(program.inputs[i] for i in written)]
    returned = {tensor.id: tensor for tensor in wanted if tensor.id not in arrays}
    if returned:
        outputs = tuple(tensor.whole() for tensor in returned.values())
        results = _launch(dataclasses.replace(program, outputs=outputs), original, operands, lanes)
        arrays.update(zip(returned, results, strict=True))
    return [as_result(arrays[view.tensor.id], view, lanes) for view in program.outputs]


def _launch(
    program: Program, original: object, operands: Sequence[jax.Array], lanes: Lanes
) -> list[jax.Array]:
    if not operands:  # Without a JAX argument, AWS would run the kernel at once, outside XLA.
        unused = Tensor(-1, (1, 1), dtypes.int32, SHARED_HBM)
        program = dataclasses.replace(program, inputs=(unused,))
        operands = [jnp.zeros(unused.shape, unused.dtype.storage)]
        lanes = Lanes(lanes.shape, ((False,) * len(lanes.shape),))
    with sdk.using_aws(program.target):
        module = _load_module(print_program(program, lanes))
    function, _ = sdk.unwrap(getattr(module, function_name(program.name)))
    results = sdk.launch(function, original, program.target, operands, {})
    expected = [(lanes.shape + view.shape, view.dtype) for view in program.outputs]
    check_results(program.name, results, expected)
    return results


def _load_module(source: str) -> types.ModuleType:
    """Returns a module backed by a real file, because AWS's tools read a kernel's source."""
    content = source.encode()
    name = f"jax_nki_kernel_{hashlib.sha256(content).hexdigest()[:32]}"
    path = _directory() / f"{name}.py"
    if not path.is_file() or path.read_bytes() != content:
        with tempfile.NamedTemporaryFile(dir=path.parent, suffix=".partial", delete=False) as file:
            file.write(content)
        os.replace(file.name, path)  # So that no other process sees half a file.
    module = sys.modules.get(name)
    if module is None or module.__file__ != str(path):
        module = types.ModuleType(name)
        module.__file__ = str(path)
        # What runs is the text in hand, whatever happens to the file.
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        sys.modules[name] = module
    return module


def _directory() -> Path:
    """The user's cache directory, or a temporary one if that is not private and writable."""
    try:
        directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jax_nki")
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except (OSError, RuntimeError):  # RuntimeError: there is no home directory.
        return _temporary_directory()
    is_private = status.st_uid == os.getuid() and not status.st_mode & 0o077
    is_usable = is_private and os.access(directory, os.W_OK)
    return directory.absolute() if is_usable else _temporary_directory()


@functools.cache
def _temporary_directory() -> Path:
    return Path(tempfile.mkdtemp(prefix="jax_nki_"))
