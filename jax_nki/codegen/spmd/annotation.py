"""Moves what types and `shard_map`s say about sharding into marks, which are equations.

The result has the arrays' whole shapes but no sharded types, so no other pass need know of them.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Primitive
from jax.sharding import AbstractMesh

from jax_nki import compat
from jax_nki.codegen.spmd.shards import first_term
from jax_nki.jaxpr.calls import callee
from jax_nki.jaxpr.compound_types import from_parts, is_compound, is_key, to_parts
from jax_nki.jaxpr.interpreter import Interpreter
from jax_nki.jaxpr.layouts import Layout, MeshAxes, count_devices, from_spec, layout_of, local_shape
from jax_nki.jaxpr.tracing import Arrays, avals_of, trace
from jax_nki.jaxpr.varying import manual_axes, result_type

Hint = tuple[MeshAxes | None, ...]  # A layout in which None leaves a dimension open.

annotate_p = Primitive("annotate")  # Its operand, which the user's types put in this layout.
to_local_p = Primitive("to_local")  # The part of its operand that a `shard_map` gives a device.
to_global_p = Primitive("to_global")  # The whole that the devices' results make up.
MARKS = {each.name for each in (annotate_p, to_local_p, to_global_p)}

# These only place values, or tell JAX's type system about them.
_PLACEMENTS = {
    *compat.RESHARD,
    *compat.PVARY,
    *compat.REDUCED_CASTS,
    "sharding_constraint",
    "device_put",
}

# Collectives that exist only where types say what varies, as their plain forms.
_UNTYPED: dict[str, Callable[[Arrays, dict[str, Any]], object]] = {
    "psum_invariant": lambda xs, params: lax.psum(xs, params["axes"]),
    "unreduced_psum": lambda xs, params: lax.psum(xs, params["axes"]),
    "all_gather_reduced": lambda xs, params: lax.all_gather(
        xs, params["axis_name"], axis=params["all_gather_dimension"], tiled=params["tiled"]
    ),
    "unreduced_reduce_scatter": lambda xs, params: lax.psum_scatter(
        xs, params["axis_name"], **{key: params[key] for key in ("scatter_dimension", "tiled")}
    ),
}


@annotate_p.def_abstract_eval
def _annotated_type(x: ShapedArray, *, layout: Hint) -> ShapedArray:
    return x


@to_local_p.def_abstract_eval
def _local_type(x: ShapedArray, *, layout: Layout) -> ShapedArray:
    return x.update(shape=local_shape(jax.sharding.get_abstract_mesh(), x.shape, layout))


@to_global_p.def_abstract_eval
def _global_type(x: ShapedArray, *, layout: Layout) -> ShapedArray:
    mesh = jax.sharding.get_abstract_mesh()
    pairs = zip(x.shape, layout, strict=True)
    return x.update(shape=tuple(size * count_devices(mesh, axes) for size, axes in pairs))


def expand_calls(jaxpr: ClosedJaxpr) -> ClosedJaxpr:
    """Inlines the calls that may have yet to be traced, which needs the mesh that they were on."""
    return trace(_Expander().function(jaxpr), jaxpr.in_avals)


class _Expander(Interpreter):
    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        inner = None if equation.primitive.name == "jit" else callee(equation)
        return self.evaluate(inner, *operands) if inner else super().apply(equation, operands)


def annotate(jaxpr: ClosedJaxpr, mesh: AbstractMesh) -> ClosedJaxpr:
    """Call this where every axis is manual. `mesh` has the types that the user gave them."""
    return compat.as_closed(_Annotator(mesh, jax.sharding.get_abstract_mesh()).retrace(jaxpr))


def hint_of(aval: ShapedArray, mesh: AbstractMesh) -> Hint:
    """A type does not say how a dimension is split over automatic axes."""
    typed_on = mesh if aval.sharding.mesh.empty else aval.sharding.mesh
    unsplit = None if typed_on.auto_axes else ()
    return tuple(axes or unsplit for axes in layout_of(aval))


def plain_type(aval: ShapedArray, shape: Sequence[int] | None = None) -> ShapedArray:
    """The type on the current mesh, with nothing about sharding."""
    plain = result_type(aval.shape if shape is None else shape, aval.dtype, [], frozenset())
    return plain.update(weak_type=aval.weak_type)


def _mark(primitive: Primitive, x: Array, layout: Hint) -> Array:
    def mark(part: Array) -> Array:
        words = ((),) * (np.ndim(part) - len(layout))  # A key's.
        return primitive.bind(part, layout=layout + words)

    aval = jax.typeof(x)
    if not aval.ndim:
        return x
    return from_parts([aval], map(mark, to_parts([x])))[0] if is_compound(aval) else mark(x)


@dataclasses.dataclass(frozen=True)
class _Annotator(Interpreter):
    mesh: AbstractMesh
    manual: AbstractMesh

    def evaluate(self, jaxpr: Jaxpr | ClosedJaxpr, *args: Array) -> Arrays:
        closed = compat.as_closed(jaxpr)
        with jax.sharding.use_abstract_mesh(self.manual):
            consts = list(map(_off_the_mesh, closed.consts))
            marked = list(map(self._annotated, args, closed.in_avals))
            return super().evaluate(ClosedJaxpr(closed.jaxpr, consts), *marked)

    def retrace(self, jaxpr: Jaxpr | ClosedJaxpr) -> Jaxpr | ClosedJaxpr:
        types = list(map(plain_type, compat.as_closed(jaxpr).in_avals))
        closed = trace(self.function(jaxpr), types)
        return closed if isinstance(jaxpr, ClosedJaxpr) else closed.jaxpr

    def apply(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        with jax.sharding.use_abstract_mesh(self.manual):
            results = self._unsharded(equation, operands)
            return list(map(self._annotated, results, avals_of(equation.outvars)))

    def _annotated(self, x: Array, aval: ShapedArray) -> Array:
        hint = hint_of(aval, self.mesh)
        # A sum that is left unreduced gets its layout from the `reshard` that completes it.
        is_open = aval.sharding.spec.unreduced or all(axes is None for axes in hint)
        return x if is_open or aval.dtype == jax.dtypes.float0 else _mark(annotate_p, x, hint)

    def _unsharded(self, equation: JaxprEqn, operands: Arrays) -> Sequence[Array]:
        name, params = equation.primitive.name, equation.params
        if name in _PLACEMENTS:
            return operands
        if name == "shard_map":
            parts = map(_enter, operands, params["in_specs"])
            return list(map(_leave, self.evaluate(params["jaxpr"], *parts), params["out_specs"]))
        if name in _UNTYPED:
            return jax.tree.leaves(_UNTYPED[name](operands, params))
        if inner := callee(equation):
            return self.evaluate(inner, *operands)
        cleared = dict.fromkeys(params.keys() & set(compat.PLACEMENT_PARAMETERS))
        if name == "reshape" and params["sharding"] is not None:  # It stays a request to reshard.
            cleared["sharding"] = jax.NamedSharding(self.manual, jax.P())
        return super().apply(equation.replace(params=params | cleared), operands)


def _enter(x: Array, spec: jax.sharding.PartitionSpec) -> Array:
    """Outside a `shard_map`, an unreduced value stands for its sum."""
    return first_term(_mark(to_local_p, x, from_spec(spec, np.ndim(x))), tuple(spec.unreduced))


def _leave(x: Array, spec: jax.sharding.PartitionSpec) -> Array:
    axes = tuple(axis for axis in manual_axes() if axis in spec.unreduced)
    return _mark(to_global_p, lax.psum(x, axes) if axes else x, from_spec(spec, np.ndim(x)))


def _off_the_mesh(constant: Any) -> Any:
    """JAX lets no array from an explicit mesh be closed over where the axes are manual."""
    if not isinstance(constant, jax.Array) or jax.typeof(constant).sharding.mesh.empty:
        return constant
    if not is_key(jax.typeof(constant)):
        return np.asarray(constant)
    with (
        jax.ensure_compile_time_eval(),
        jax.sharding.use_abstract_mesh(constant.aval.sharding.mesh),
    ):
        words = np.asarray(jax.random.key_data(constant))
    return compat.wrap_key_data(words, constant.dtype)
