"""Everything that differs between JAX 0.10.0 and 0.12, and the patches that we apply to JAX."""

import functools
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Effect, Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.extend.random import threefry_prng_impl
from jax.interpreters import ad, batching, mlir, partial_eval

# `checkify` has no public way to add a rule. Until JAX 0.12 it treats a primitive with a parameter
# named `call_jaxpr` as a call of that jaxpr, and binds it again with the checked function.
CHECKIFY_FOLLOWS_CALLS = jax.__version_info__ < (0, 12)

# Whether `lax.ppermute` numbers the devices of several axes in the mesh's order, not the given one.
PPERMUTE_SORTS_AXES = not hasattr(jax.config, "jax_raise_on_ppermute_sort_diff")

# Primitives that go by more than one name.
EMPTY = ("empty", "empty2")
PSUM = ("psum", "psum_invariant")
PVARY = ("pvary", "pcast")
REDUCED_CASTS = (
    "preduced",
    *(f"{name}_cast{end}" for name in ("reduced_vary", "vary_unreduced") for end in ("", "_p")),
)
RESHARD = ("reshard", "mesh_cast")
# A call of a high-level ("hijax") primitive, such as `jnp.nonzero` in JAX 0.12.
HIGH_LEVEL_CALL = "call_hi_primitive"

_OF_CALL = {"call_jaxpr", "jaxpr", "name"}
_OF_REMAT = {"differentiated", "jaxpr", "policy", "prevent_cse"}
# The primitives that our jaxpr passes take apart, with every parameter that any release gives them.
# fmt: off
CALL_PARAMETERS = {
    HIGH_LEVEL_CALL: {"_prim"},
    **dict.fromkeys(("checkpoint", "remat2"), _OF_REMAT),
    **dict.fromkeys(("closed_call", "core_call", "eval_jaxpr"), _OF_CALL),
    "custom_jvp_call": {"call_jaxpr", "jvp_jaxpr_fun", "num_consts", "symbolic_zeros"},
    "custom_linear_solve": {"const_lengths", "jaxprs"},
    "custom_vjp_call": {"bwd", "call_jaxpr", "fwd_jaxpr_thunk", "num_consts", "out_trees",
                        "symbolic_zeros"},
    "custom_vmap_call": {"call", "in_tree", "out_tree", "rule"},
    "jit": {"compiler_options_kvs", "ctx_mesh", "donated_invars", "in_layouts", "in_shardings",
            "inline", "jaxpr", "keep_unused", "name", "out_layouts", "out_shardings"},
}
PARAMETERS = CALL_PARAMETERS | {
    "cond": {"branches", "branches_platforms"},
    "dynamic_update_slice": set(),
    "scan": {"_split_transpose", "ft_in", "ft_out", "jaxpr", "length", "linear", "num_carry",
             "num_consts", "reverse", "unroll"},
    "scatter": {"dimension_numbers", "indices_are_sorted", "mode", "unique_indices",
                "update_consts", "update_jaxpr"},
    "while": {"body_jaxpr", "body_nconsts", "cond_jaxpr", "cond_nconsts"},
}
# fmt: on
PLACEMENT_PARAMETERS = ("sharding", "out_sharding")  # A kernel sees only one device's data.


class LowLevelPrimitive(Primitive):
    """A primitive with several results that JAX never tries to expand as a high-level one."""

    multiple_results = True

    def is_high(self, *_: object, **__: object) -> bool:
        # By default JAX answers True if a jaxpr among the parameters has a high-level primitive.
        return False


def unknown_parameter(
    name: str, params: Mapping[str, object], known: Collection[str] | None = None
) -> str | None:
    """Refuses a parameter that is not `known`, since a later JAX may add one that matters.

    `known` defaults to the entry in `PARAMETERS`; with neither, nothing is checked. A
    parameter that is None is accepted, because JAX uses None to keep a primitive's old meaning.
    """
    known = PARAMETERS.get(name, params) if known is None else known
    for key, value in params.items():
        if key not in known and key not in PLACEMENT_PARAMETERS and value is not None:
            return (
                f"{name} has the parameter {key}={value!r}, which jax_nki does not know; leave "
                "that option out, or compute this outside the loop or branch"
            )
    return None


def as_closed(jaxpr: Jaxpr | ClosedJaxpr) -> ClosedJaxpr:
    """Returns `jaxpr` as a `ClosedJaxpr`. In JAX 0.12 the two are one class."""
    return jaxpr if isinstance(jaxpr, ClosedJaxpr) else ClosedJaxpr(jaxpr, ())


def bind(equation: JaxprEqn, operands: Sequence[jax.Array]) -> list[jax.Array]:
    """Applies an equation's primitive and parameters to new operands."""
    primitive = equation.primitive
    params: Any = primitive.get_bind_params(equation.params)
    functions, params = params if isinstance(params, tuple) else ((), params)
    results = primitive.bind(*functions, *operands, **params)
    return list(results) if primitive.multiple_results else [results]


def called_jaxpr(equation: JaxprEqn) -> ClosedJaxpr:
    """Returns the jaxpr that one of JAX's call primitives passes its operands to."""
    params = equation.params
    if equation.primitive.name == HIGH_LEVEL_CALL:
        primitive: Any = equation.primitive  # In JAX 0.10, `to_lojax` is optional.
        expansion = functools.partial(primitive.to_lojax, **params)
        return jax.make_jaxpr(expansion)(*(variable.aval for variable in equation.invars))
    return as_closed(next(params[key] for key in ("jaxpr", "call_jaxpr", "call") if key in params))


def scan_counts(equation: JaxprEqn) -> tuple[int, int]:
    """Counts a `scan`'s constants and carries, from their ranks, since its parameters vary."""
    body = equation.params["jaxpr"]

    def unscanned(variables: Sequence[Any], types: Sequence[Any]) -> int:
        return sum(a.aval.ndim == b.ndim for a, b in zip(variables, types, strict=True))

    num_carry = unscanned(equation.outvars, body.out_avals)
    return unscanned(equation.invars, body.in_avals) - num_carry, num_carry


def shard_map_axes(params: Mapping[str, Any]) -> frozenset[Hashable]:
    """Returns the `axis_names` argument of the call that made a `shard_map` equation."""
    return params.get("newly_manual_axes") or params.get("manual_axes", frozenset())


def partitions(spec: jax.sharding.PartitionSpec) -> list[Any]:
    """Returns a partition spec's entries for dimensions, without its unreduced axes."""
    return list(getattr(spec, "partitions", spec))


def select_n(which: jax.Array, *cases: Any) -> jax.Array:
    """`lax.select_n`. JAX 0.10.0 cannot choose among shared scalars in sharded lanes."""
    is_at_risk = jax.__version_info__ < (0, 10, 1) and jax.typeof(which).sharding.mesh.explicit_axes
    if is_at_risk and not jax.typeof(cases[0]).shape:
        return jax.lax.select_n(which, *(jax.lax.broadcast(x, (1,)) for x in cases)).squeeze(0)
    return jax.lax.select_n(which, *cases)


def device_count(ctx: mlir.LoweringRuleContext) -> int | None:
    """Returns the number of devices that a module is lowered for, if its context says."""
    return getattr(ctx.module_context.axis_context, "num_devices", None)


def module_mesh(ctx: mlir.LoweringRuleContext) -> jax.sharding.AbstractMesh | None:
    """Returns the mesh of the shardings in the module that is being lowered, if it has one."""
    return getattr(ctx.module_context.axis_context, "abstract_mesh", None)


def all_primitives() -> set[Primitive]:
    """Returns nearly every primitive. JAX has no list of them, but most have one of these rules."""
    return {*ad.primitive_jvps, *batching.fancy_primitive_batchers, *_threefry_primitives()}


@functools.cache
def _threefry_primitives() -> set[Primitive]:
    """The primitive that makes Threefry's counters has no operands, no rules and no public name."""

    def primitives_in(jaxpr: Jaxpr) -> set[Primitive]:
        inner = (primitives_in(j) for each in jaxpr.eqns for j in jaxprs_in_params(each.params))
        return {each.primitive for each in jaxpr.eqns}.union(*inner)

    with jax.threefry_partitionable(True):
        draw = jax.make_jaxpr(lambda key: threefry_prng_impl.random_bits(key, 32, (2,)))
        return primitives_in(draw(jax.ShapeDtypeStruct((2,), "uint32")).jaxpr)


def lower_with_rules(
    function: Callable[[], object], rules: Mapping[Primitive, Callable[..., Any]]
) -> mlir.ir.Module:
    """Lowers a function for Neuron, with other lowering rules for some primitives."""
    overrides: Any = tuple(rules.items())
    options = mlir.LoweringParameters(overrides, hoist_constants_as_args=False)
    with jax.disable_jit(False):
        traced = jax.jit(function).trace()
    lowered = traced.lower(lowering_platforms=("neuron",), _private_parameters=options)
    return lowered.compiler_ir("stablehlo")


def wrap_key_data(data: Any, dtype: Any) -> jax.Array:
    """Makes random keys of the given dtype. JAX 0.10 takes only their implementation."""
    implementation: list[Any] = []
    jax.eval_shape(
        lambda key: implementation.append(jax.random.key_impl(key)), jax.ShapeDtypeStruct((), dtype)
    )
    return jax.random.wrap_key_data(data, impl=implementation[0])


def is_ref_effect(effect: Effect) -> bool:
    """Whether an effect is the use of a `jax.Ref`. JAX does not export these classes."""
    names = ("ReadEffect", "WriteEffect", "AccumEffect", "InternalMutableArrayEffect")
    return type(effect).__name__ in names


def is_named_axis_effect(effect: Effect) -> bool:
    return type(effect).__name__ == "NamedAxisEffect"


def register_dce_rule(primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], Any]) -> None:
    # JAX 0.12 passes one more argument before the equation, which concerns only `jax.Ref`.
    partial_eval.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


@functools.cache
def patch_batching_rule(primitive: Primitive, override: Callable[..., Any]) -> None:
    """Puts `override` before JAX's batching rule for `primitive`, for the life of the process.

    JAX's own rule runs whenever `override` returns None. Only `on_chip` uses this.
    """
    original = batching.fancy_primitive_batchers[primitive]

    def rule(*args: Any, **params: Any) -> Any:
        return override(primitive, *args, **params) or original(*args, **params)

    batching.fancy_primitive_batchers[primitive] = rule


@functools.cache
def check_before_lowering(primitive: Primitive, check: Callable[..., None]) -> None:
    """Calls `check(ctx, **params)` whenever one of JAX's primitives is lowered, from now on."""
    original = mlir._lowerings[primitive].rule

    def rule(ctx: mlir.LoweringRuleContext, *args: Any, **params: Any) -> Any:
        check(ctx, **params)
        return original(ctx, *args, **params)

    mlir.register_lowering(primitive, rule)
