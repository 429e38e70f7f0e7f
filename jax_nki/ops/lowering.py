"""Registers a primitive's lowerings, which depend on the platform and on its `mode`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from jax.extend.core import Primitive
from jax.interpreters import mlir, xla

from jax_nki.modes import Mode

Implementation = Callable[..., Any]
Chooser = Callable[..., Implementation]

KERNEL_FORMS: dict[Primitive, Implementation] = {}


def new_primitive(name: str, *, multiple_results: bool = False) -> Primitive:
    """A primitive whose eager calls go through its lowering."""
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

        def traced(*args: Any) -> Any:
            with mode.restored():
                return implementation(*args, **params)

        return mlir.lower_fun(traced, primitive.multiple_results)(ctx, *operands)

    def lower_elsewhere(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        platforms = [
            each for each in ctx.platforms or ctx.module_context.platforms if each != "cpu"
        ]
        if "neuron" in platforms and len(platforms) > 1:
            raise NotImplementedError(
                f"{primitive.name} cannot be lowered for {platforms} at once; lower for each"
            )
        return lower(platforms[0], ctx, *operands, **params)

    mlir.register_lowering(primitive, functools.partial(lower, "cpu"), platform="cpu")
    # JAX refuses the name "neuron" until that plugin has started, so it takes the default rule.
    mlir.register_lowering(primitive, lower_elsewhere)


def runs_kernel(platform: str, mode: Mode) -> bool:
    """Whether an op that has a reference is lowered to its NKI kernel instead."""
    return platform == "neuron" or (platform == "cpu" and mode.simulate)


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

    def choose(_: Any, platform: str, *, mode: Mode, **__: Any) -> Implementation:
        left_to_xla = is_collective and platform == "neuron" and mode.collectives == "xla"
        return kernel_form if runs_kernel(platform, mode) and not left_to_xla else reference

    KERNEL_FORMS[primitive] = kernel_form
    register_lowering(primitive, choose)
