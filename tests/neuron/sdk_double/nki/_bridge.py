"""The double's JAX bridge: a primitive with no rules but abstract evaluation and lowering."""

import base64
import dataclasses
import inspect
import json
import os
from collections.abc import Callable

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jax_nki
from jax_nki.ir.chips import CHIPS, Target
from jax_nki.ir.dtypes import as_dtype
from jax_nki.ir.program import Program
from jax_nki.lang.tracing import record
from nki import _tracer

CALLS = []


@dataclasses.dataclass(eq=False)
class Compiled:
    """What one call of a kernel was compiled from, and into."""

    function: Callable
    statics: dict
    program: Program
    options: dict | None = None


def call(kernel, args, kwargs):
    arguments = inspect.signature(kernel.func).bind(*args, **kwargs).arguments
    tensors = {name: x for name, x in arguments.items() if isinstance(x, jax.Array)}
    if not tensors:
        raise RuntimeError("no top-level JAX argument: the kernel would run outside XLA")
    chip = CHIPS[os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"]]
    target = Target(chip, kernel.lnc, _tracer.VERSION[:3])
    # Like AWS's, this cache knows nothing of globals, nor of the value of a NumPy scalar.
    key = target, *((name, _key(value)) for name, value in arguments.items())
    cache = vars(kernel.func).setdefault("_nki_compile_cache", {}).setdefault(nki_call_p, {})
    if key not in cache:
        statics = {name: x for name, x in arguments.items() if name not in tensors}
        cache[key] = _compile(kernel.func, tensors, statics, target)
    CALLS.append(cache[key])
    cache[key].options = kernel.options
    results = nki_call_p.bind(*tensors.values(), compiled=cache[key])
    return results[0] if len(results) == 1 else tuple(results)


def _key(value):
    is_array = hasattr(value, "shape") and hasattr(value, "dtype")
    return (value.shape, str(value.dtype)) if is_array else repr(value)


def _compile(function, tensors, statics, target):
    for leaf in jax.tree.leaves(statics):
        if isinstance(leaf, jax.Array) or type(leaf).__module__.startswith("jax_nki."):
            raise TypeError(f"{leaf!r} cannot be a compile-time constant")

    def body(*handles):
        return jax.tree.leaves(function(**dict(zip(tensors, handles, strict=True)), **statics))

    types = [(x.shape, as_dtype(x.dtype)) for x in tensors.values()]
    with _tracer.tracing():
        program = record(function.__name__, body, types, target, "off")
    if program.rewritten or (program.needs_nki_08 and not _tracer.IS_08):
        raise TypeError(f"{function.__name__} uses a form that NKI {_tracer.VERSION} lacks")
    returned = [view.tensor for view in program.outputs]
    if any(program.inputs[i] not in returned for i in program.written_inputs):
        raise NotImplementedError("what becomes of a written input that is not returned is unknown")
    return Compiled(function, statics, program)


nki_call_p = Primitive("nki_call")
nki_call_p.multiple_results = True


@nki_call_p.def_abstract_eval
def _abstract_eval(*operands, compiled):
    outputs = compiled.program.outputs
    return [jax.core.ShapedArray(view.shape, view.dtype.storage) for view in outputs]


def _custom_call(ctx, *operands, compiled):
    program = compiled.program
    config = {
        "func_name": program.name,
        "grid": program.target.lnc,
        "platform_target": program.target.chip.name,
        "has_collectives": bool(program.rank_uses),
    }
    returned = [view.tensor for view in program.outputs]
    return jax.ffi.ffi_lowering(
        "AwsNeuronCustomNativeKernel",
        api_version=2,
        backend_config=base64.b64encode(json.dumps(config).encode()).decode(),
        operand_output_aliases={
            i: returned.index(program.inputs[i]) for i in program.written_inputs
        },
    )(ctx, *operands)


def _on_executor(*operands, compiled):
    """Stands in for the chip, so that tests can check the values that the back end arranges."""
    names = inspect.signature(compiled.function).parameters
    tensors = [name for name in names if name not in compiled.statics]
    chip, lnc, version = compiled.program.target
    with jax_nki.target(chip.name, lnc=lnc, nki_version=version):
        kernel = jax_nki.kernel(compiled.function)
        results = kernel(**dict(zip(tensors, operands, strict=False)), **compiled.statics)
    return jax.tree.leaves(results)


mlir.register_lowering(nki_call_p, _custom_call)
mlir.register_lowering(nki_call_p, mlir.lower_fun(_on_executor), platform="cpu")
