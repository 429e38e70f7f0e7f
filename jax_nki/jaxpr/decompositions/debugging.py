"""Removes the equations that `checkify` leaves in a body and that do nothing."""

from jax import Array

from jax_nki.jaxpr.decompositions.registry import DecompositionContext, Section, decomposition


def _would_raise(context: DecompositionContext) -> str | None:
    if context.params["debug"]:
        return None
    return "the chip cannot raise; wrap the function in checkify.checkify, or use debug_check"


@decomposition(
    Section.CONTROL,
    "check",
    note="`checkify.debug_check`, which does nothing outside `checkify`.",
    parameters={"debug", "err_tree"},
    unsupported_reason=_would_raise,
)
@decomposition(
    Section.CONTROL, "dce_sink", note="It costs nothing.", parameters={"prevent_mlir_dce"}
)
def _nothing(_: DecompositionContext, *__: Array) -> list[Array]:
    return []
