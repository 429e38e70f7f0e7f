"""Registers a primitive's lowerings, which depend on the platform and on its `mode`."""

import functools
from collections.abc import Callable
from typing import Any

from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition
from jax_nki.jaxpr.tracing import avals_of
from jax_nki.jaxpr.varying import zeros
from jax_nki.modes import Mode, current_mode
from jax_nki.ops.automatic_meshes import inside_an_op, warn_of_gather

Implementation = Callable[..., Any]
Chooser = Callable[..., Implementation]

XLA_CANNOT_RUN_IT = (
    "it is inside an on-chip loop or branch, where XLA cannot run it as "
    "target(collectives='xla') asks; move it outside, or use collectives='nki'"
)


def new_primitive(name: str, *, multiple_results: bool = False) -> Primitive:
    """Makes a primitive whose eager calls go through its lowering."""
    primitive = Primitive(name)
    primitive.multiple_results = multiple_results
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    return primitive


def register_lowering(primitive: Primitive, choose: Chooser) -> None:
    """Lowers `primitive` to the JAX function `choose(ctx, platform, **params)`.

    That function takes the operands and the parameters, and is traced with `mode` in force.
    """

    def lower(platform: str, ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        mode: Mode = params["mode"]
        implementation = choose(ctx, platform, **params)

        def traced(*args: Array) -> Any:
            with mode.restored():
                return implementation(*args, **params)

        with inside_an_op():
            return mlir.lower_fun(traced, primitive.multiple_results)(ctx, *operands)

    def lower_elsewhere(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        platforms = [x for x in ctx.platforms or ctx.module_context.platforms if x != "cpu"]
        if "neuron" in platforms and len(platforms) > 1:
            raise NotImplementedError(
                f"a jax_nki operation cannot be lowered for {platforms} at once; lower for each"
            )
        return lower(platforms[0], ctx, *operands, **params)

    mlir.register_lowering(primitive, functools.partial(lower, "cpu"), platform="cpu")
    # JAX refuses the name "neuron" until that plugin has started, so it takes the default rule.
    mlir.register_lowering(primitive, lower_elsewhere)


def runs_kernel(platform: str, mode: Mode) -> bool:
    """Whether an op that has a reference is lowered to its NKI kernel instead."""
    return platform == "neuron" or (platform == "cpu" and mode.simulate)


def is_left_to_xla(platform: str | None, mode: Mode) -> bool:
    """Whether a collective keeps its reference even on Neuron."""
    return platform == "neuron" and mode.collectives == "xla"


def register_op(
    primitive: Primitive,
    *,
    reference: Implementation,
    kernel_form: Implementation,
    is_collective: bool = False,
) -> None:
    """Registers an op's two forms, each a JAX function of its operands and parameters.

    `kernel_form` calls NKI kernels, with reshapes and little else around them: it is also what a
    generated loop inlines. A collective keeps its reference on Neuron under `collectives="xla"`.
    """

    def choose(ctx: Any, platform: str, *, mode: Mode, **_: object) -> Implementation:
        warn_of_gather(ctx, primitive.name.removeprefix("nki_"), ctx.avals_in)
        is_xlas = is_collective and is_left_to_xla(platform, mode)
        return kernel_form if runs_kernel(platform, mode) and not is_xlas else reference

    def needs_xla(context: DecompositionContext) -> str | None:
        is_xlas = is_collective and is_left_to_xla(context.platform, context.params["mode"])
        return XLA_CANNOT_RUN_IT if is_xlas else None

    @decomposition(Section.INTERNAL, primitive.name, unsupported_reason=needs_xla)
    def inline(context: DecompositionContext, *operands: Array) -> object:
        if context.platform is None:  # Nothing will run, so save the time to record the kernel.
            return zeros(avals_of(context.equation.outvars))
        return kernel_form(*operands, **context.params | {"mode": current_mode()})

    register_lowering(primitive, choose)
