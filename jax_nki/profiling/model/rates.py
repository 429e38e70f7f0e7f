"""The cycles that an instruction holds a compute engine for, by AWS's published formulas.

An instruction's description gives its plain cost, as `Work.cycles`. This module adds what depends
on the operands' types and places, on the engine and on the chip.
"""

from collections.abc import Callable, Sequence

from jax_nki.ir import dtypes
from jax_nki.ir.chips import Chip
from jax_nki.ir.enums import PSUM, SBUF, engine
from jax_nki.ir.instructions.elementwise import ON_GPSIMD, asks_for_integers
from jax_nki.ir.statements import Instruction
from jax_nki.ir.values import View

LEAST_CYCLES = 64
LEAST_DYNAMIC_CYCLES = 600  # With an operand at a run-time offset.
ACCUMULATOR_READ_CYCLES = 64
GPSIMD_START_CYCLES = 150
WIDEST_FAST_STRIDE_BYTES = 16  # On trn1.

_HALVES = (dtypes.bfloat16, dtypes.float16)
_BASIC_OPERATORS = ("add", "subtract", "multiply")
_READS_ACCUMULATORS = ("activation", "activation_reduce", "activate2", "tensor_scalar_reduce")


def engines(call: Instruction, described: engine, chip: Chip) -> tuple[engine, ...]:
    """Returns the engines that AWS's compiler could choose for `call`, the usual one first."""
    name, is_open = call.spec.name, call.arguments.get("engine") is engine.unknown
    if name == "tensor_tensor":
        op, views = call.arguments["op"], _views(call, "dst", "data1", "data2")
        if op == "power" or (
            op in ON_GPSIMD and asks_for_integers(call.arguments["engine"], *views)
        ):
            return (engine.gpsimd,)
    if is_open and name in ("tensor_copy", "tensor_scalar") and chip.generation >= 3:
        return engine.vector, engine.scalar
    return (described,)


def cycles(call: Instruction, plain: float, unit: engine, chip: Chip) -> float:
    """Returns the cycles of `unit` that `call` takes, given those that its description states."""
    name, views = call.spec.name, [view for _, _, view in call.operands()]
    if unit is engine.gpsimd:
        count = plain if name == "topk" else GPSIMD_START_CYCLES + plain  # topk's is complete.
    elif unit is engine.tensor:
        count = plain / _tensor_speedup(call, chip)
    elif unit in (engine.vector, engine.scalar):
        speedup = _SPEEDUPS[name](call, unit, chip) if name in _SPEEDUPS else 1
        slowdown = 2 if chip.generation < 3 and any(map(_has_wide_stride, views)) else 1
        count = max(plain * slowdown / speedup, LEAST_CYCLES)
    else:
        return max(plain, LEAST_CYCLES)
    if any(view.index is not None and not view.is_indirect for view in views):
        count = max(count, LEAST_DYNAMIC_CYCLES)
    if name in _READS_ACCUMULATORS and call.arguments["reduce_res"] is not None:
        count += ACCUMULATOR_READ_CYCLES
    return count


def _views(call: Instruction, *names: str) -> list[View]:
    return [value for name in names if isinstance(value := call.arguments[name], View)]


def _inner_stride(view: View) -> int:
    """The step, in elements, along the innermost free dimension that has more than one."""
    steps = zip(view.shape[:0:-1], view.strides[:0:-1], strict=True)
    return next((stride for count, stride in steps if count > 1), 1)


def _has_wide_stride(view: View) -> bool:
    return abs(_inner_stride(view)) * view.dtype.itemsize > WIDEST_FAST_STRIDE_BYTES


def _are_contiguous(views: Sequence[View]) -> bool:
    return all(_inner_stride(view) == 1 for view in views)


def _are_bfloat16(views: Sequence[View]) -> bool:
    return all(view.dtype is dtypes.bfloat16 for view in views)


def _are_halves(views: Sequence[View]) -> bool:
    return all(view.dtype in _HALVES for view in views)


def _any_in_psum(views: Sequence[View]) -> bool:
    return any(view.space is PSUM for view in views)


def _tensor_speedup(call: Instruction, chip: Chip) -> int:
    """In float32, each operand known to hold only ones and zeros halves the time."""
    arguments = call.arguments
    data = call.view("data" if call.spec.name == "nc_transpose" else "moving")
    if data.dtype is not dtypes.float32:
        return 1
    if chip.generation >= 3 and (call.spec.name == "nc_transpose" or arguments.get("is_transpose")):
        return 2
    hints = arguments.get("is_stationary_onezero"), arguments.get("is_moving_onezero")
    return 1 << sum(map(bool, hints))


def _one_input(call: Instruction, unit: engine, chip: Chip) -> int:
    views = _views(call, "dst", "src" if call.spec.name == "tensor_copy" else "data")
    if chip.generation < 3 or not _are_halves(views):
        return 1
    if unit is engine.scalar:
        return 2 if chip.generation >= 4 else 1
    in_sbuf, contiguous = sum(view.space is SBUF for view in views), _are_contiguous(views)
    if in_sbuf == 2:
        return 4 if contiguous else 2
    return 2 if in_sbuf and contiguous else 1


def _tensor_tensor(call: Instruction, unit: engine, chip: Chip) -> int:
    inputs = _views(call, "data1", "data2")
    views = [call.view("dst"), *inputs]
    if _any_in_psum(inputs) or (chip.generation >= 3 and _are_halves(views)):
        return 2
    is_basic = call.arguments["op"] in _BASIC_OPERATORS
    return 2 if is_basic and _are_bfloat16(views) and _are_contiguous(inputs) else 1


def _scalar_tensor_tensor(call: Instruction, unit: engine, chip: Chip) -> int:
    inputs = _views(call, "data", "operand1")
    if _any_in_psum(inputs):  # The current reference gives it the cost of `tensor_tensor`.
        return 2
    is_fused = (call.arguments["op0"], call.arguments["op1"]) == ("subtract", "multiply")
    return 2 if is_fused and _are_bfloat16(inputs) and inputs[0].columns % 2 == 0 else 1


def _copy_predicated(call: Instruction, unit: engine, chip: Chip) -> int:
    inputs = _views(call, "src", "predicate")
    return 2 if len(inputs) == 1 or _any_in_psum(inputs) else 1


def _reduce(call: Instruction, unit: engine, chip: Chip) -> int:
    is_fast = call.arguments["op"] in ("add", "maximum")
    return 2 if is_fast and _are_bfloat16(_views(call, "dst", "data")) else 1


def _memset(call: Instruction, unit: engine, chip: Chip) -> int:
    return 2 if call.arguments["value"] == 0 and call.view("dst").dtype in _HALVES else 1


def _fourfold_on_trn3(call: Instruction, unit: engine, chip: Chip) -> int:
    return 4 if chip.generation >= 4 else 1


# How many times faster than its plain cost an instruction runs on the Vector or Scalar engine.
_SPEEDUPS: dict[str, Callable[[Instruction, engine, Chip], int]] = {
    "tensor_copy": _one_input,
    "tensor_scalar": _one_input,
    "tensor_tensor": _tensor_tensor,
    "scalar_tensor_tensor": _scalar_tensor_tensor,
    "tensor_copy_predicated": _copy_predicated,
    "tensor_reduce": _reduce,
    "memset": _memset,
    "exponential": _fourfold_on_trn3,
    "rng": _fourfold_on_trn3,
    "rand2": _fourfold_on_trn3,
}
