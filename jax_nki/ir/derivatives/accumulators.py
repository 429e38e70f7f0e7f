"""What the derivatives of the instructions that use an engine's accumulators have in common."""

from typing import Any

import numpy as np

from jax_nki.ir import enums, operators
from jax_nki.ir.derivatives import calculus
from jax_nki.ir.derivatives.calculus import Dual
from jax_nki.ir.derivatives.decomposing import Decomposing
from jax_nki.ir.derivatives.linearization import Linearization
from jax_nki.ir.operators import Operator
from jax_nki.ir.statements import Instruction
from jax_nki.ir.values import View

_IDLE, _RESET_REDUCE = enums.reduce_cmd.idle, enums.reduce_cmd.reset_reduce
_IDENTITIES = {"multiply": 1.0, "maximum": -np.inf, "minimum": np.inf, "abs_min": np.inf}


def write_and_reduce(
    d: Linearization, dst: View, result: Dual, default_op: str, given: Any
) -> None:
    """Writes a result and its reduction, which `with_own_totals` has made start afresh."""
    d.write(dst, result)
    if given["reduce_res"] is not None:
        total = calculus.reduce(given.get("reduce_op") or default_op, result)
        d.write(given["reduce_res"], total * Dual(-1.0 if given.get("reduce_res_negate") else 1.0))


def start_totals(at: Decomposing, call: Instruction, op: str, initial: View | float | None) -> View:
    """Returns the tile that replaces the accumulators, after doing `reduce_cmd`'s reset to it."""
    e, totals = at.emitter, at.accumulators(call.spec.engine, call.view("dst").rows)
    command = call.arguments.get("reduce_cmd", _RESET_REDUCE)
    if command is enums.reduce_cmd.load_reduce and initial is not None:
        return e.copy(totals, initial) if isinstance(initial, View) else e.fill(totals, initial)
    if command in (_IDLE, enums.reduce_cmd.reduce):
        return totals
    return e.fill(totals, _IDENTITIES.get(op, 0.0))


def with_own_totals(at: Decomposing, call: Instruction) -> bool:
    """Keeps a total that outlasts its instruction in a tile, where it can have a tangent."""
    e, spec = at.emitter, call.spec
    given: dict[str, Any] = dict(call.arguments)
    command, result = given.get("reduce_cmd", _RESET_REDUCE), given["reduce_res"]
    is_alone = command is _RESET_REDUCE and spec.engine not in at.carried
    if is_alone or (command is _IDLE and result is None):
        return False
    op = given.get("reduce_op") or (operators.MAXIMUM if "select" in spec.name else Operator("add"))
    totals = start_totals(at, call, op, given.get("reduce_init"))
    reduces = command not in (_IDLE, enums.reduce_cmd.reset)
    part = e.allocate(totals.shape) if reduces else None
    changes: dict[str, Any] = {
        "reduce_cmd": _RESET_REDUCE if reduces else _IDLE,
        "reduce_res": part,
    }
    changes |= {"reduce_res_negate": False, "reduce_op": op}
    if "reduce_init" in given:
        changes["reduce_init"] = spec.parameters["reduce_init"].default
    e.emit(spec.name, **{name: changes.get(name, value) for name, value in given.items()})
    if part is not None:
        e.emit("tensor_tensor", totals, totals, part, op)
    if result is not None:
        e.copy(
            result, e.binary("multiply", totals, -1.0) if given.get("reduce_res_negate") else totals
        )
    return True
