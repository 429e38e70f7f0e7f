"""`kernel_p`: one call of an NKI kernel, repeated over the lanes that `vmap` has added."""

import functools
import logging
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import ShapedArray
from jax.extend.core import Effect, jaxpr_as_fun
from jax.interpreters import mlir

from jax_nki import codegen, compat
from jax_nki.backends import cpu, neuron
from jax_nki.backends.specialization import Specialization
from jax_nki.backends.world import World
from jax_nki.ir.errors import KernelError
from jax_nki.ir.lanes import Lanes
from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.lanes import AxisData, Batched, Dims, move_lanes_first
from jax_nki.jaxpr.tracing import Arrays, avals_of
from jax_nki.modes import Mode
from jax_nki.ops import sharding
from jax_nki.ops.automatic_meshes import warn_of_gather
from jax_nki.ops.communication import watch_lax_control_flow
from jax_nki.ops.lowering import new_primitive, register_lowering, runs_kernel
from jax_nki.ops.meshes import register_batching

kernel_p = new_primitive("nki_kernel", multiple_results=True)
logger = logging.getLogger(__name__)


def call(kernel: Specialization, operands: Sequence[Array], mode: Mode) -> Any:
    """Binds `kernel_p`, and returns the results in the kernel's own structure."""
    watch_lax_control_flow()
    if kernel.has_out_shape:
        declared = [getattr(x, "manual_axis_type", None) for x in jax.tree.leaves(kernel.out_shape)]
        axes = frozenset().union(*(each.varying for each in declared if each is not None))
    else:
        axes = World.current().axes_crossed(kernel.program)
    results = kernel_p.bind(
        *operands,
        kernel=kernel,
        lanes=Lanes.single(len(operands)),
        varying=sharding.tracked_axes(axes),
        mode=mode,
    )
    return jax.tree.unflatten(kernel.output_tree, results)


@kernel_p.def_effectful_abstract_eval
def _abstract_eval(
    *operands: ShapedArray,
    kernel: Specialization,
    lanes: Lanes,
    varying: frozenset[Hashable],
    **_: object,
) -> tuple[list[ShapedArray], frozenset[Effect]]:
    sharding.refuse_sharded(f"kernel '{kernel.name}'", operands)
    varying |= sharding.varying_axes(*operands)
    results = [
        sharding.result_type(lanes.shape + shape, dtype.storage, operands, varying)
        for shape, dtype in kernel.output_types
    ]
    return results, kernel.effects


def _batch(axis: AxisData, operands: Arrays, dims: Dims, *, lanes: Lanes, **params: Any) -> Batched:
    operands, mapped = move_lanes_first(operands, dims)
    if any(mapped):
        lanes = lanes.with_outer(axis.size, mapped)
    results = kernel_p.bind(*operands, lanes=lanes, **params)
    return results, [0 if any(mapped) else None] * len(results)


def _strongly_typed(x: Array) -> jax.Array:
    """Drops a weak type: a kernel has none, so its reference must not promote by them."""
    return jax.lax.convert_element_type(x, x.dtype)


def apply_reference(*operands: Array, kernel: Specialization, lanes: Lanes, **_: object) -> Arrays:
    def one_lane(*tensors: Array) -> Arrays:
        assert kernel.reference is not None
        args, kwargs = kernel.arguments([_strongly_typed(x) for x in tensors])
        with kernel.running():
            returned = kernel.reference(*args, **kwargs)
        results = [_strongly_typed(jnp.asarray(x)) for x in jax.tree.leaves(returned)]
        kernel.check_results("reference", [(x.shape, x.dtype) for x in results])
        return results

    function: Callable[..., Arrays] = one_lane
    for dim in reversed(range(len(lanes.shape))):
        function = jax.vmap(function, tuple(0 if has[dim] else None for has in lanes.mapped))
    return function(*operands)


def _lowered_reference(*operands: Array, kernel: Specialization, **params: Any) -> Any:
    traced = jax.make_jaxpr(functools.partial(apply_reference, kernel=kernel, **params))(*operands)
    for value in traced.consts:
        if isinstance(value, jax.core.Tracer):
            raise KernelError(
                f"its reference closes over a traced {jax.typeof(value).str_short()}; pass that "
                "to the kernel as an argument, or compute it inside the reference",
                kernel.name,
            )
    return jaxpr_as_fun(traced)(*operands)


def _with_own_copies(
    kernel: Specialization, operands: Sequence[Array], lanes: Lanes
) -> tuple[Arrays, Lanes]:
    """Gives each lane its own copy of every input that the kernel writes to."""
    operands, mapped = list(operands), list(lanes.mapped)
    for i in kernel.program.written_inputs:
        shared = [dim for dim, has in enumerate(mapped[i]) if not has]
        shape = lanes.shape + kernel.input_types[i][0]
        operands[i] = jnp.broadcast_to(jnp.expand_dims(operands[i], shared), shape)
        mapped[i] = (True,) * len(lanes.shape)
    return operands, Lanes(lanes.shape, tuple(mapped))


def _on_cpu(
    is_alone: bool, *operands: Array, kernel: Specialization, lanes: Lanes, mode: Mode, **_: object
) -> Any:
    copies, lanes = _with_own_copies(kernel, operands, lanes)
    uninitialized = mode.check_uninitialized and not kernel.leaves_rows_undefined
    return cpu.run(
        kernel.program,
        copies,
        lanes=lanes,
        world=World.current(),
        ring_seed=mode.ring_seed,
        checks=cpu.Checks(uninitialized, mode.check_races, mode.max_trips, mode.chip_accuracy),
        faults_raise=is_alone,
    )


def _is_alone(ctx: mlir.LoweringRuleContext) -> bool:
    """Whether this is the only device, so that an error leaves none waiting in a collective."""
    return compat.device_count(ctx) == 1 and not World.current().manual


def _on_neuron(*operands: Array, kernel: Specialization, lanes: Lanes, **_: object) -> Any:
    copies = list(operands)
    if not kernel.has_out_shape:
        copies, lanes = _with_own_copies(kernel, operands, lanes)
    with kernel.running():
        return neuron.run(kernel, copies, lanes=lanes)


def _no_lanes(avals: Sequence[ShapedArray], *_: object, **__: object) -> Arrays:
    return [jnp.zeros(aval.shape, aval.dtype) for aval in avals]


def _check_declared_axes(kernel: Specialization, avals: Sequence[ShapedArray]) -> None:
    """Checks the result types of a kernel with `out_shape`, now that its collectives are known."""
    crossed = sharding.tracked_axes(World.current().axes_crossed(kernel.program))
    if avals and (missing := crossed - sharding.varying_axes(*avals)):
        raise KernelError(
            f"its results vary along the mesh axes {sorted(map(str, missing))}, but no argument "
            "does; say so in out_shape's manual_axis_type, or jax.lax.pcast an argument",
            kernel.name,
        )


def _choose(
    ctx: mlir.LoweringRuleContext,
    platform: str,
    *,
    kernel: Specialization,
    lanes: Lanes,
    mode: Mode,
    **_: object,
) -> Callable[..., Any]:
    if lanes.total == 0:
        return functools.partial(_no_lanes, ctx.avals_out)
    warn_of_gather(ctx, f"kernel '{kernel.name}'", ctx.avals_in)
    if kernel.reference is not None and not runs_kernel(platform, mode):
        return _lowered_reference
    logger.debug("Lowering the kernel %s for %s", kernel, platform)
    if platform == "cpu":
        if kernel.has_out_shape:
            _check_declared_axes(kernel, ctx.avals_out)
        return functools.partial(_on_cpu, _is_alone(ctx))
    if platform != "neuron":
        raise NotImplementedError(
            f"kernel '{kernel.name}' runs on Neuron and on CPU, not on {platform}; pass "
            "reference= to jax_nki.kernel, or place its arguments on a CPU device"
        )
    mode.require_target()
    if not kernel.has_out_shape and (uses := kernel.program.rank_uses):
        groups = [use.groups for use in uses if use.groups and not use.are_pairs]
        neuron.check_mesh(ctx, World.current(), mode.target, groups)
    return _on_neuron


@decomposition(Section.INTERNAL, kernel_p.name)
def _inline(context: DecompositionContext, *operands: Array) -> Arrays:
    kernel, lanes = context.params["kernel"], context.params["lanes"]
    return codegen.inline_kernel(kernel, lanes, operands, avals_of(context.equation.outvars))


register_batching(kernel_p, _batch)
register_lowering(kernel_p, _choose)
