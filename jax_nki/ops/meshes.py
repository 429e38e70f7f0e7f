"""Ops outside `shard_map`: on an explicit mesh each device runs one on its own part.

The primitives see only one device's data. An op's public function says which dimensions may be
split, and `on_parts` puts the primitive in a `shard_map`, whose rules then give the derivatives.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching

from jax_nki.jaxpr import layouts
from jax_nki.jaxpr.lanes import AxisData, Batched, Dims, leading_dims, move_lanes_first
from jax_nki.jaxpr.layouts import Layout, MeshAxes
from jax_nki.jaxpr.tracing import Arrays
from jax_nki.jaxpr.varying import manual_axes, tracked_axes
from jax_nki.ops.sharding import vary_alike

Labels = Sequence[Hashable | None]  # As in `einsum`. None marks a dimension that must be whole.
Splits = Mapping[Hashable, MeshAxes]  # The mesh axes of each label that is split.


def on_parts(
    op: str,
    local: Callable[..., Any],
    operands: Mapping[str, tuple[Any, Labels]],
    result: Labels,
    splittable: str,
) -> Any:
    """Calls `local(splits, *parts)` on each device, or just once if no operand is sharded.

    An operand that is whole along a label that another one splits is cut too, which moves no data.

    Args:
      operands: Each array by name, with the labels of its dimensions.
      result: The labels of every result. `local` must sum over any split label that this lacks.
      splittable: For errors, what the labels are in the user's terms.
    """
    arrays = [x for x, _ in operands.values()]
    types = list(map(jax.typeof, arrays))
    if not any(any(layouts.layout_of(aval)) for aval in types):
        return local({}, *arrays)
    mesh = next(aval.sharding.mesh for aval in types if any(layouts.layout_of(aval)))
    splits = _splits(op, operands, splittable)

    def layout(labels: Labels) -> Layout:
        return tuple(splits.get(label, ()) for label in labels)

    wanted = [layout(labels) for _, labels in operands.values()]
    for name, aval, each in zip(operands, types, wanted, strict=True):
        _check_divides(op, name, aval, mesh, each)
    arrays = [layouts.resharded(x, mesh, each) for x, each in zip(arrays, wanted, strict=True)]
    if not splits:
        return local({}, *arrays)
    return jax.shard_map(
        functools.partial(local, splits),
        mesh=mesh,
        in_specs=tuple(map(layouts.to_spec, wanted)),
        out_specs=layouts.to_spec(layout(result)),
        axis_names=frozenset(layouts.axes_in(splits.values())),
        check_vma=not manual_axes() or bool(tracked_axes(manual_axes())),
    )(*arrays)


def _splits(op: str, operands: Mapping[str, tuple[Any, Labels]], splittable: str) -> Splits:
    splits: dict[Hashable, MeshAxes] = {}
    named: list[str] = []
    for name, (x, labels) in operands.items():
        aval = jax.typeof(x)
        this = f"{name} is sharded as {aval.sharding.spec}"
        for dim, (label, axes) in enumerate(zip(labels, layouts.layout_of(aval), strict=True)):
            if not axes or (label is None and layouts.count_devices(aval.sharding.mesh, axes) == 1):
                continue
            if label is None:
                raise ValueError(
                    f"{op}: {this}, but its dimension {dim} cannot be split, only {splittable}; "
                    "gather that dimension with jax.sharding.reshard"
                )
            others = layouts.axes_in(each for key, each in splits.items() if key != label)
            if splits.setdefault(label, axes) != axes or not set(axes).isdisjoint(others):
                raise ValueError(
                    f"{op}: {' and '.join([*named, this])}, so no device holds the parts that "
                    "belong together; with jax.sharding.reshard, split matching dimensions over "
                    "the same mesh axes, and others over different ones"
                )
        named += [this] if any(layouts.layout_of(aval)) else []
    return splits


def _check_divides(op: str, name: str, aval: Any, mesh: Any, layout: Layout) -> None:
    for dim, (size, axes) in enumerate(zip(aval.shape, layout, strict=True)):
        if size % (count := layouts.count_devices(mesh, axes)):
            raise ValueError(
                f"{op}: {name} has shape {aval.shape}, and the other operands split its dimension "
                f"{dim} over {count} devices; make that size a multiple of {count}, or use fewer"
            )


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule`. Lanes that a mesh has split reach it in a `shard_map`, as a device's."""

    def batch(axis: AxisData, operands: Arrays, dims: Dims, **params: Any) -> Batched | Any:
        pairs = zip(operands, dims, strict=True)
        is_split = any(d is not None and layouts.layout_of(jax.typeof(x))[d] for x, d in pairs)
        if not is_split or ("ring" in params and axis.name in params["ring"].axes):
            return rule(axis, operands, dims, **params)
        operands, mapped = move_lanes_first(operands, dims)

        def own_lanes(_: Splits, *parts: Array) -> Any:
            lane = functools.partial(primitive.bind, **params)
            return jax.vmap(lane, tuple(leading_dims(mapped)))(*vary_alike(*parts))

        labelled = {
            f"operand {i}": (x, ["lanes"] * has + [None] * (jax.typeof(x).ndim - has))
            for i, (x, has) in enumerate(zip(operands, mapped, strict=True))
        }
        results = on_parts(primitive.name, own_lanes, labelled, ["lanes"], "the one that is mapped")
        return results, [0] * len(results) if primitive.multiple_results else 0

    batching.fancy_primitive_batchers[primitive] = batch
