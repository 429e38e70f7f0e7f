"""`ring_attention`: attention over a sequence that is split among the ranks of a ring.

`ring_attention_p` takes `q, k, v, positions, segment_ids`. It returns the result, and for each
query and head the *shift* that makes its weights sum to 1, which is minus the scores' log-sum-exp.
The other two primitives take those seven arrays, and then tangents or a cotangent. They are linear
in these, and each is the other's transpose. Every operand and result begins `[B, T]`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_nki.jaxpr.lanes import Dims
from jax_nki.jaxpr.tracing import Arrays
from jax_nki.modes import current_mode
from jax_nki.ops import sharding
from jax_nki.ops.common import static_scale, with_lanes_first
from jax_nki.ops.lowering import Implementation, new_primitive
from jax_nki.ops.meshes import Labels, Splits, on_parts
from jax_nki.ops.rings import attention_in_kernels, attention_reference, numerics
from jax_nki.ops.rings.attention_masks import Masking
from jax_nki.ops.rings.axes import Ring, as_array
from jax_nki.ops.rings.registration import register_ring_op
from jax_nki.ops.sharding import AxisName

ring_attention_p = new_primitive("ring_attention", multiple_results=True)
ring_attention_jvp_p = new_primitive("ring_attention_jvp", multiple_results=True)
ring_attention_vjp_p = new_primitive("ring_attention_vjp", multiple_results=True)

_CALLER = "ring_attention"
_RESIDUALS = 7
_LEAST_SCALE = 2.0**-100


def ring_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    axis_name: AxisName,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    positions: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
) -> Array:
    """`jax.nn.dot_product_attention` over a sequence that is split along `axis_name`.

    >>> import jax, jax.numpy as jnp, jax_nki
    >>> v = jnp.array([2.0, 4.0, 6.0, 8.0]).reshape(2, 1, 2, 1, 1)  # Two ranks of two tokens.
    >>> attend = lambda v: jax_nki.ring_attention(0 * v, v, v, "i", is_causal=True)
    >>> jax.vmap(attend, axis_name="i")(v).ravel().tolist()
    [2.0, 3.0, 4.0, 5.0]

    Keys and values go round the ring while each rank attends to those that it has. Scores, softmax
    and sums are float32; the kernel rounds the softmax's weights to the operands' dtype before
    they multiply `v`. It works under `jit`, `vmap` and `shard_map`, and has first derivatives in
    both modes, which are ring kernels too.

    Args:
      q: `[B, T, H, D]`, for this rank's `T` tokens: float32, bfloat16 or float16.
      k: `[B, T, Hkv, D]`, in the same dtype. Query head `h` uses KV head `h // (H // Hkv)`.
      v: Like `k`.
      axis_name: A mesh or `vmap` axis, or a tuple of them.
      scale: A number that multiplies the scores, known when tracing. By default, `D ** -0.5`.
      is_causal: Whether a token attends only to those whose position is no later than its own.
      positions: `[B, T]` integers: each token's place in the whole sequence, for `is_causal`. By
        default rank `r` has the places from `r * T`.
      segment_ids: `[B, T]` integers. A token attends only to those with the same id.

    Returns:
      `[B, T, H, D]`, in the operands' dtype.
    """
    ring = Ring.named(_CALLER, axis_name)
    q, k, v = _checked_operands(q, k, v)
    if not isinstance(is_causal, bool | np.bool_):
        raise TypeError(
            f"{_CALLER}: is_causal is {is_causal!r}; pass True or False (under jit, with "
            "static_argnames)"
        )
    has_segments = segment_ids is not None
    is_contiguous = bool(is_causal) and positions is None and not has_segments
    masking = Masking(bool(is_causal), has_segments, is_contiguous)
    shape = q.shape[:2]
    if positions is None:
        first = np.int32(shape[1]) * (ring.rank() if is_causal else np.int32(0))
        positions = lax.broadcasted_iota(jnp.int32, shape, 1) + first
    labels = (
        _checked_labels("positions", positions, shape),
        _checked_labels("segment_ids", segment_ids, shape)
        if has_segments
        else jnp.zeros(shape, jnp.int32),
    )
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else static_scale(_CALLER, scale)
    if scale < 0:  # The kernels scale a score after they have masked it with a low number.
        q, scale = -q, -scale
    if scale < _LEAST_SCALE:
        q, scale = q * np.array(scale, q.dtype), 1.0
    params = {"masking": masking, "scale": scale, "ring": ring, "mode": current_mode()}

    def local(_: Splits, *parts: Array) -> Array:
        return ring_attention_p.bind(*ring.varied(*parts), **params)[0]

    of_q = "batch", None, "heads", None
    of_kv = of_q if k.shape[2] != 1 else ("batch", None, None, None)  # All may share one head.
    operands: dict[str, tuple[Array, Labels]] = {"q": (q, of_q), "k": (k, of_kv), "v": (v, of_kv)}
    operands |= {"positions": (labels[0], of_q[:2]), "segment_ids": (labels[1], of_q[:2])}
    return on_parts(_CALLER, local, operands, of_q, "the batch and the heads")


def _checked_operands(*operands: Any) -> Arrays:
    q, k, v = arrays = [as_array(_CALLER, *each) for each in zip("qkv", operands, strict=True)]
    for name, x in zip("qkv", arrays, strict=True):
        if x.dtype not in (*numerics.CHIP_FLOATS, jnp.float64):
            raise TypeError(
                f"{_CALLER}: {name} has dtype {x.dtype}; cast it to float32, bfloat16 or float16"
            )
        if x.dtype != q.dtype:
            raise TypeError(
                f"{_CALLER}: q has dtype {q.dtype} but {name} has {x.dtype}; cast them to one dtype"
            )
        if x.ndim != 4:
            raise ValueError(
                f"{_CALLER}: {name} has shape {x.shape}; give it the dimensions [batch, tokens, "
                "heads, depth], and use jax.vmap for any others"
            )
    heads, kv_heads = q.shape[2], k.shape[2]
    if k.shape != v.shape:
        problem = f"k has shape {k.shape} and v {v.shape}; give them the same shape"
    elif k.shape != (*q.shape[:2], kv_heads, q.shape[3]):
        problem = f"q has shape {q.shape} and k {k.shape}; let them differ only in their heads"
    elif heads % kv_heads if kv_heads else heads:
        problem = f"q has {heads} heads and k has {kv_heads}; give q a multiple of k's number"
    else:
        return arrays
    raise ValueError(f"{_CALLER}: {problem}")


def _checked_labels(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    labels = as_array(_CALLER, name, value)
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"{_CALLER}: {name} has dtype {labels.dtype}; pass integers")
    if labels.shape != shape:
        raise ValueError(
            f"{_CALLER}: {name} has shape {labels.shape}; give it the shape {shape}, with an "
            "entry for each of this rank's tokens"
        )
    if isinstance(value, np.ndarray) and (value != value.astype(labels.dtype)).any():
        raise ValueError(
            f"{_CALLER}: {name} holds {value.min()} to {value.max()}, which JAX would wrap to "
            f"{labels.dtype}; renumber them"
        )
    return labels.astype(jnp.int32) if labels.dtype.itemsize < 4 else labels


def _types_like(*operands: ShapedArray, likes: Sequence[ShapedArray]) -> list[ShapedArray]:
    return [sharding.checked_type(_CALLER, x.shape, x.dtype, *operands) for x in likes]


@ring_attention_p.def_abstract_eval
def _result_types(q: ShapedArray, *others: ShapedArray, **_: Any) -> list[ShapedArray]:
    shifts = ShapedArray(q.shape[:3], numerics.sum_dtype(q.dtype))
    return _types_like(q, *others, likes=[q, shifts])


ring_attention_jvp_p.def_abstract_eval(lambda *xs, **_: _types_like(*xs, likes=xs[:1]))
ring_attention_vjp_p.def_abstract_eval(lambda *xs, **_: _types_like(*xs, likes=xs[:3]))


def _attention_jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    out, shifts = ring_attention_p.bind(*primals, **params)
    seeds = map(ad.instantiate_zeros, tangents[:3])
    (tangent,) = ring_attention_jvp_p.bind(*primals, out, shifts, *seeds, **params)
    # Only the derivatives use the shifts, and they refuse to be differentiated along with `out`.
    return [out, shifts], [tangent, ad.Zero(jax.typeof(shifts).to_tangent_aval())]


def _linear_jvp(
    primitive: Primitive, primals: Arrays, tangents: Sequence[Any], **params: Any
) -> tuple[Any, Any]:
    if any(type(tangent) is not ad.Zero for tangent in tangents[:_RESIDUALS]):
        raise NotImplementedError(
            f"{_CALLER} has no second derivative; for one, gather k and v with "
            "jax_nki.ring_all_gather, and use jax.nn.dot_product_attention"
        )
    seeds = map(ad.instantiate_zeros, tangents[_RESIDUALS:])
    results = primitive.bind(*primals, **params)
    return results, primitive.bind(*primals[:_RESIDUALS], *seeds, **params)


def _transpose(other: Primitive, cotangents: Sequence[Any], *operands: Any, **params: Any) -> Any:
    residuals, linear = operands[:_RESIDUALS], operands[_RESIDUALS:]
    if all(type(each) is ad.Zero for each in cotangents):
        return [None] * len(operands)
    found = other.bind(*residuals, *map(ad.instantiate_zeros, cotangents), **params)
    pairs = zip(found, linear, strict=True)
    return [None] * _RESIDUALS + [ct if ad.is_undefined_primal(x) else None for ct, x in pairs]


def _batch(
    primitive: Primitive, axis: Any, operands: Arrays, dims: Dims, *, ring: Ring, **params: Any
) -> tuple[Arrays, Dims]:
    """Folds the lanes into the batch, or if they are ranks of the ring, into the local tokens."""
    is_in_ring = axis.name in ring.axes
    if not is_in_ring and all(dim is None for dim in dims):
        results = primitive.bind(*operands, ring=ring, **params)
        return results, [None] * len(results)
    at = int(is_in_ring)
    lanes = [jnp.moveaxis(x, 0, at) for x in with_lanes_first(operands, dims, axis.size)]
    if is_in_ring and ring.axes[-1] != axis.name:  # A rank's lanes then hold blocks that are apart.
        params["masking"] = params["masking"]._replace(is_contiguous=False)
    folded = [lax.collapse(x, at, at + 2) for x in lanes]
    results = primitive.bind(*folded, ring=ring.without(axis.name), **params)
    leading = lanes[0].shape[:3]
    return [x.reshape(leading + x.shape[2:]) for x in results], [at] * len(results)


def _register(
    primitive: Primitive,
    jvp: Callable[..., Any],
    reference: Implementation,
    kernels: Implementation,
) -> None:
    ad.primitive_jvps[primitive] = jvp
    batch = functools.partial(_batch, primitive)
    register_ring_op(primitive, batch, None, reference, kernels, is_joint=True)


def _register_linear(primitive: Primitive, transpose: Primitive, *forms: Implementation) -> None:
    ad.primitive_transposes[primitive] = functools.partial(_transpose, transpose)
    _register(primitive, functools.partial(_linear_jvp, primitive), *forms)


_register(ring_attention_p, _attention_jvp, attention_reference.attend, attention_in_kernels.attend)
_register_linear(
    ring_attention_jvp_p,
    ring_attention_vjp_p,
    attention_reference.tangent,
    attention_in_kernels.tangent,
)
_register_linear(
    ring_attention_vjp_p,
    ring_attention_jvp_p,
    attention_reference.cotangents,
    attention_in_kernels.cotangents,
)
