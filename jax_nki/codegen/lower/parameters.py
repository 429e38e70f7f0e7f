"""The parameters of JAX's primitives that the rules account for. Any other one is refused.

A rule either reads a parameter listed here, or finds it in the result's type, or may ignore it
because it changes no value. A later JAX may add one that does, and so must not pass unnoticed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# A kernel sees one device's data, so these say nothing to any rule.
_ABOUT_PLACEMENT = frozenset({"sharding", "out_sharding"})

_BY_PRIMITIVES = {
    "cbrt cos erfc exp exp2 expm1 log log1p log2 logistic rsqrt sin sqrt tan tanh": "accuracy",
    "integer_pow": "y",
    "mul": "out_dtype",
    "polynomial": "unroll",
    "round": "rounding_method",
    # Casts, and operations that change nothing.
    "bitcast_convert_type": "new_dtype",
    "convert_element_type": "new_dtype weak_type",
    "device_put": "copy_semantics devices srcs",
    "layout_constraint": "layout",
    "mesh_cast reshard": "concrete_mesh dst_sharding",
    "name": "name",
    "pcast pvary": "axes to",
    "reduce_precision": "exponent_bits mantissa_bits",
    "relayout": "dst_layout",
    "sharding_constraint": "context_mesh layout unconstrained_dims",
    # Shapes.
    "axis_index": "axis_name",
    "broadcast_in_dim": "broadcast_dimensions shape",
    "concatenate": "dimension",
    "empty empty2": "dtype memory_space shape",
    "iota": "dimension dtype shape",
    "pad": "padding_config",
    "reshape": "dimensions new_sizes",
    "rev squeeze": "dimensions",
    "slice": "limit_indices start_indices strides",
    "split": "axis sizes",
    "stack unstack": "axis",
    "tile": "reps",
    "transpose": "permutation",
    # Indexing.
    "dynamic_slice": "slice_sizes",
    "gather": "dimension_numbers fill_value indices_are_sorted mode slice_sizes unique_indices",
    "scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub": (
        "dimension_numbers indices_are_sorted mode unique_indices update_consts update_jaxpr"
    ),
    # Reductions and products.
    "argmax argmin": "axes index_dtype",
    "cumlogsumexp cummax cummin cumprod cumsum": "axis reverse",
    "dot_general": "dimension_numbers precision preferred_element_type",
    "reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum reduce_xor": "axes",
    "top_k": "axis is_stable k",
    # Calls and control flow.
    "call_hi_primitive": "_prim",
    "checkpoint remat2": "differentiated jaxpr policy prevent_cse",
    "closed_call core_call eval_jaxpr": "call_jaxpr jaxpr name",
    "cond": "branches branches_platforms",
    "custom_jvp_call": "call_jaxpr jvp_jaxpr_fun num_consts symbolic_zeros",
    "custom_linear_solve": "const_lengths jaxprs",
    "custom_vjp_call": "bwd call_jaxpr fwd_jaxpr_thunk num_consts out_trees symbolic_zeros",
    "custom_vmap_call": "call in_tree out_tree rule",
    "jit": (
        "compiler_options_kvs ctx_mesh donated_invars in_layouts in_shardings inline jaxpr "
        "keep_unused name out_layouts out_shardings"
    ),
    "platform_index": "platforms",
    "scan": "_split_transpose ft_in ft_out jaxpr length linear num_carry num_consts reverse unroll",
    "while": "body_jaxpr body_nconsts cond_jaxpr cond_nconsts",
    # Debugging.
    "check": "debug err_tree",
    "dce_sink": "prevent_mlir_dce",
    # Collectives.
    "all_gather": "all_gather_dimension axis_index_groups axis_name axis_size tiled",
    "pmax pmin psum psum_invariant": "axes axis_index_groups",
    "reduce_scatter": "axis_index_groups axis_name axis_size scatter_dimension tiled",
}
KNOWN_PARAMETERS = {
    primitive: frozenset(parameters.split())
    for primitives, parameters in _BY_PRIMITIVES.items()
    for primitive in primitives.split()
}


def unknown_parameter(primitive: str, params: Mapping[str, Any]) -> str | None:
    """What to tell a user if one of JAX's primitives has a parameter that is not accounted for.

    JAX adds a parameter with the default None, which keeps the primitive's earlier meaning.
    """
    known = KNOWN_PARAMETERS.get(primitive, frozenset()) | _ABOUT_PLACEMENT
    for name, value in params.items():
        if name not in known and value is not None:
            return (
                f"it has the parameter {name}={value!r}, which jax_nki does not know; leave that "
                "option out, or compute this outside the loop or branch"
            )
    return None
