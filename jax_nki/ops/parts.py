"""`parts_p`: a function that each device of an explicit mesh applies to its own parts of arrays.

It is a `shard_map` that keeps its function. `vmap` over another sharded axis can then make one
`shard_map` over both. JAX would nest two, and JAX 0.10.2 gathers at the outer one's boundary.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import batching
from jax.sharding import AbstractMesh, Mesh

from jax_nki import compat
from jax_nki.jaxpr import lanes, layouts
from jax_nki.jaxpr.calls import CallPrimitive, all_equations
from jax_nki.jaxpr.layouts import Layout
from jax_nki.jaxpr.tracing import Arrays, FlatFunction, evaluate, trace, types_of
from jax_nki.jaxpr.varying import manual_axes, tracked_axes, vary
from jax_nki.modes import Mode
from jax_nki.ops.automatic_meshes import warn_of_gather
from jax_nki.ops.communication import axes_of
from jax_nki.ops.lowering import register_lowering


class _Parts(CallPrimitive):
    def interpret(
        self, equation: JaxprEqn, operands: Arrays, run: Any, retypes: bool
    ) -> Sequence[Array]:
        return run(self.callee(equation), *operands) if retypes else compat.bind(equation, operands)


parts_p = _Parts("nki_parts")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LocalOp:
    """One device's function, and the layouts of its operands and results."""

    name: str
    function: FlatFunction
    mesh: AbstractMesh | Mesh
    inputs: Sequence[Layout]
    outputs: Sequence[Layout]

    def __repr__(self) -> str:
        return self.name

    def bind(self, operands: Sequence[Array], mode: Mode) -> Arrays:
        pairs = zip(operands, self.inputs, strict=True)
        operands = [layouts.resharded(x, self.mesh, layout) for x, layout in pairs]
        mapped = jax.shard_map(
            self.typed,
            mesh=self.mesh,
            in_specs=tuple(map(layouts.to_spec, self.inputs)),
            out_specs=list(map(layouts.to_spec, self.outputs)),
            check_vma=not manual_axes() or bool(tracked_axes(manual_axes())),
        )
        with mode.restored():
            jaxpr = trace(mapped, types_of(operands))
        return parts_p.bind(*operands, jaxpr=jaxpr, op=self, mode=mode)

    def typed(self, *parts: Array) -> Arrays:
        """The function, with each result varying along all the axes that split it."""
        return list(map(vary, self.function(*parts), map(layouts.axes_in, self.outputs)))


def _run(*operands: Array, jaxpr: ClosedJaxpr, **_: object) -> Arrays:
    return evaluate(jaxpr, *operands)


def _choose(ctx: Any, _: str, *, op: LocalOp, **__: object) -> FlatFunction:
    warn_of_gather(ctx, op.name, ctx.avals_in)
    return _run


def batch_parts(
    axis: lanes.AxisData, operands: Arrays, dims: lanes.Dims, **params: Any
) -> lanes.Batched:
    op: LocalOp = params["op"]
    operands, mapped = lanes.move_lanes_first(operands, dims)
    reads_lanes = any(axis.name in axes_of(each) for each in all_equations(params["jaxpr"].eqns))
    if not any(mapped) and not reads_lanes:
        return parts_p.bind(*operands, **params), [None] * len(op.outputs)
    split = () if reads_lanes else lanes.mesh_axes(axis)  # A ring of lanes needs them all.
    if not set(split).isdisjoint(layouts.axes_in(map(layouts.axes_in, op.inputs))):
        raise ValueError(
            f"{op.name}: vmap maps over a dimension that the mesh axes {list(split)} split, but "
            "they split another dimension of an operand too; with jax.sharding.reshard, free one"
        )

    def own_lanes(*parts: Array) -> Sequence[Array]:
        # A shared operand must vary too, or a lane's gradient for it would be summed over devices.
        varied = (vary(x, split) for x in parts)
        options: Any = {"axis_name": axis.name, "axis_size": None if any(mapped) else axis.size}
        return jax.vmap(op.function, tuple(lanes.leading_dims(mapped)), **options)(*varied)

    batched = dataclasses.replace(
        op,
        function=own_lanes,
        inputs=[(split,) * has + each for each, has in zip(op.inputs, mapped, strict=True)],
        outputs=[(split, *each) for each in op.outputs],
    )
    results = zip(batched.bind(operands, params["mode"]), op.outputs, strict=True)
    found = [layouts.resharded(x, op.mesh, (lanes.mesh_axes(axis), *each)) for x, each in results]
    return found, [0] * len(found)


parts_p.def_impl(_run)
parts_p.def_abstract_eval(lambda *_, jaxpr, **__: list(jaxpr.out_avals))
batching.fancy_primitive_batchers[parts_p] = batch_parts
register_lowering(parts_p, _choose)
