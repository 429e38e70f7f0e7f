"""The JVP of `kernel_p`: that of the kernel's reference, or else kernels derived from its own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.interpreters import ad

from jax_nki.backends.specialization import Specialization
from jax_nki.ir import transforms
from jax_nki.ir.collector import collector_paused
from jax_nki.ir.lanes import Lanes
from jax_nki.jaxpr.control_flow import Types
from jax_nki.jaxpr.masks import Mask, compress, merge_by_mask
from jax_nki.jaxpr.tracing import Arrays, types_of
from jax_nki.ops import sharding
from jax_nki.ops.control.tangent import Cotangents, LinearMap, tangent_p
from jax_nki.ops.kernel import apply_reference, kernel_p

_Flags = tuple[bool, ...]
_cached = functools.lru_cache(maxsize=256)


def _jvp(primals: Arrays, tangents: Arrays, **params: Any) -> tuple[Any, Any]:
    results = kernel_p.bind(*primals, **params)
    types = [aval.to_tangent_aval() for aval in types_of(results)]
    inputs = [type(tangent) is not ad.Zero for tangent in tangents]
    found: Cotangents = [None] * len(results)
    if any(inputs) and any(aval.dtype != jax.dtypes.float0 for aval in types):
        rule = _by_derivation if params["kernel"].reference is None else _by_reference
        found = rule(primals, tangents, inputs, types, params)
    return results, [
        ad.Zero(aval) if x is None else x for x, aval in zip(found, types, strict=True)
    ]


def _by_reference(
    primals: Arrays, tangents: Arrays, inputs: Mask, types: Types, params: dict[str, Any]
) -> Cotangents:
    def of_perturbed(*values: Array) -> Arrays:
        return apply_reference(*merge_by_mask(inputs, values, primals), **params)

    with params["mode"].restored():
        _, found = jax.jvp(of_perturbed, compress(inputs, primals), compress(inputs, tangents))
    return [
        None if aval.dtype == jax.dtypes.float0 else sharding.vary(x, sharding.varying_axes(aval))
        for x, aval in zip(found, types, strict=True)
    ]


def _by_derivation(
    primals: Arrays, tangents: Arrays, inputs: Mask, types: Types, params: dict[str, Any]
) -> Cotangents:
    """Binds a linear map, so that a kernel is derived only for the mode that is used."""
    kernel = params["kernel"]
    activity = _activity(kernel, tuple(inputs), None)
    varied, wanted = _both(inputs, activity.inputs), tuple(activity.outputs)
    if not any(wanted):
        return [None] * len(types)

    def inputs_needed(used: Mask) -> Mask:
        outputs = tuple(merge_by_mask(wanted, used, wanted))
        return compress(varied, _activity(kernel, varied, outputs).inputs)

    linear = LinearMap(
        kernel.name,
        functools.partial(_forward, varied, wanted, **params),
        functools.partial(_transposed, varied, wanted, **params),
        inputs_needed,
        len(primals),
        compress(wanted, types),
        frozenset(),
        (jax.make_jaxpr(functools.partial(kernel_p.bind, **params))(*primals).jaxpr,),
    )
    # Under `shard_map`, the transpose of `vary` sums a replicated input's gradient over devices.
    axes = sharding.varying_axes(*types)
    operands = [sharding.vary(x, axes) for x in (*primals, *compress(varied, tangents))]
    return merge_by_mask(wanted, tangent_p.bind(*operands, linear=linear, mode=params["mode"]))


def _both(first: Mask, second: Mask) -> _Flags:
    return tuple(a and b for a, b in zip(first, second, strict=True))


@_cached
def _activity(kernel: Specialization, varied: _Flags, wanted: _Flags | None) -> transforms.Activity:
    return transforms.Activity(kernel.program, varied, wanted)


@_cached
@collector_paused()
def _derived(
    kernel: Specialization, transform: Callable[..., Any], *options: Any
) -> Specialization:
    return kernel.with_program(transform(kernel.program, *options))


def _forward(
    varied: _Flags,
    wanted: _Flags,
    primals: Arrays,
    tangents: Arrays,
    *,
    kernel: Specialization,
    lanes: Lanes,
    **params: Any,
) -> Arrays:
    lanes = Lanes(lanes.shape, (*lanes.mapped, *compress(varied, lanes.mapped)))
    derived = _derived(kernel, transforms.jvp, varied, wanted)
    return kernel_p.bind(*primals, *tangents, kernel=derived, lanes=lanes, **params)


def _transposed(
    varied: _Flags,
    wanted: _Flags,
    primals: Arrays,
    cotangents: Cotangents,
    *,
    kernel: Specialization,
    lanes: Lanes,
    **params: Any,
) -> Cotangents:
    seeds = [each for each in cotangents if each is not None]
    seeded = tuple(merge_by_mask(wanted, [each is not None for each in cotangents], wanted))
    needed = _both(varied, _activity(kernel, varied, seeded).inputs)
    if not any(needed):
        return [None] * sum(varied)
    derived = _derived(kernel, transforms.vjp, needed, seeded, kernel.max_steps)
    every = (True,) * len(lanes.shape)
    extended = Lanes(lanes.shape, (*lanes.mapped, *[every] * len(seeds)))
    found = kernel_p.bind(*primals, *seeds, kernel=derived, lanes=extended, **params)
    if len(found) > sum(needed):
        overflow = (found.pop() != 0).any((-2, -1))
        found = [_poisoned(each, overflow) for each in found]
    pairs = zip(found, compress(needed, lanes.mapped), strict=True)
    return compress(varied, merge_by_mask(needed, [_summed_over_lanes(*each) for each in pairs]))


def _poisoned(gradient: Array, overflow: Array) -> Array:
    """NaN in the lanes where a loop ran longer than `max_steps`, as for `fori_loop`."""
    flags = overflow.reshape(overflow.shape + (1,) * (gradient.ndim - overflow.ndim))
    return jnp.where(flags, jnp.full_like(gradient, jnp.nan), gradient)


def _summed_over_lanes(gradient: Array, mapped: Sequence[bool]) -> Array:
    shared = tuple(dim for dim, has in enumerate(mapped) if not has)
    return gradient.sum(shared, jnp.float32).astype(gradient.dtype) if shared else gradient


ad.primitive_jvps[kernel_p] = _jvp
