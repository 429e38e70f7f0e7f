"""`vmap` of a branch takes one branch if the lanes share the index, and otherwise runs them all."""

import functools

from jax.interpreters import batching

from jax_nki.jaxpr import lanes
from jax_nki.jaxpr.control_flow import Branches, cond_p, switch
from jax_nki.jaxpr.lanes import AxisData, Batched, Dims
from jax_nki.jaxpr.masks import mask_or
from jax_nki.jaxpr.predication import predicated_switch
from jax_nki.jaxpr.tracing import Arrays, FlatFunction
from jax_nki.modes import Mode
from jax_nki.ops.control.analysis import lanes_are_independent
from jax_nki.ops.control.branch import as_functions, select_from_all
from jax_nki.ops.control.divergent import LaneOp, bind_divergent


def _batch(
    axis: AxisData, operands: Arrays, dims: Dims, *, branches: Branches, mode: Mode, **_: object
) -> Batched:
    operands, mapped = lanes.move_lanes_first(operands, dims)
    with mode.restored():
        if mapped[0]:
            every = [True] * len(branches[0].out_avals)
            op = LaneOp(cond_p, {"branches": branches, "mode": mode}, axis, mapped, every)
            run_all: FlatFunction = select_from_all
            if lanes_are_independent(branches, axis):
                run_all = functools.partial(predicated_switch, per_lane=True)
            batched = op.vmap(functools.partial(run_all, branches=branches))
            return bind_divergent(batched, op, operands), [0] * len(every)
        outputs = mask_or(*(lanes.batched_outputs(each, mapped[1:], axis) for each in branches))
        functions = [lanes.vmap_lanes(f, axis, mapped[1:], outputs) for f in as_functions(branches)]
        return switch(operands[0], functions, operands[1:], mode), lanes.leading_dims(outputs)


batching.fancy_primitive_batchers[cond_p] = _batch
