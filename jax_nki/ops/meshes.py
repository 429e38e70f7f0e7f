"""Ops outside `shard_map`: on an explicit mesh each device runs one on its own part.

The primitives see only one device's data. An op's public function says which dimensions may be
split, and `on_parts` checks the operands' shardings against that.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import batching

from jax_nki.jaxpr import layouts
from jax_nki.jaxpr.lanes import AxisData, Batched, Dims, leading_dims, move_lanes_first
from jax_nki.jaxpr.layouts import Layout, MeshAxes, layout_of
from jax_nki.jaxpr.tracing import Arrays, trace, types_of
from jax_nki.modes import current_mode
from jax_nki.ops.parts import LocalOp, batch_parts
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
      result: The labels of the result. `local` must sum over any split label that this lacks.
      splittable: For errors, what the labels are in the user's terms.
    """
    arrays = [x for x, _ in operands.values()]
    types = list(map(jax.typeof, arrays))
    if not any(any(layout_of(aval)) for aval in types):
        return local({}, *arrays)
    mesh = layouts.mesh_among(arrays)
    splits = _splits(op, operands, splittable)

    def layout(labels: Labels) -> Layout:
        return tuple(splits.get(label, ()) for label in labels)

    wanted = [layout(labels) for _, labels in operands.values()]
    for name, aval, each in zip(operands, types, wanted, strict=True):
        _check_divides(op, name, aval, mesh, each)
    each_device = LocalOp(op, lambda *xs: [local(splits, *xs)], mesh, wanted, [layout(result)])
    return each_device.bind(arrays, current_mode())[0]


def _splits(op: str, operands: Mapping[str, tuple[Any, Labels]], splittable: str) -> Splits:
    splits: dict[Hashable, MeshAxes] = {}
    named: list[str] = []
    for name, (x, labels) in operands.items():
        aval = jax.typeof(x)
        this = f"{name} is sharded as {aval.sharding.spec}"
        for dim, (label, axes) in enumerate(zip(labels, layout_of(aval), strict=True)):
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
        named += [this] if any(layout_of(aval)) else []
    return splits


def _check_divides(op: str, name: str, aval: Any, mesh: Any, layout: Layout) -> None:
    for dim, (size, axes) in enumerate(zip(aval.shape, layout, strict=True)):
        if size % (count := layouts.count_devices(mesh, axes)):
            raise ValueError(
                f"{op}: {name} has shape {aval.shape}, and the other operands split its dimension "
                f"{dim} over {count} devices; make that size a multiple of {count}, or use fewer"
            )


def register_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """Registers `rule`. If a mesh splits the lanes, it is applied to each device's own."""

    def batch(axis: AxisData, operands: Arrays, dims: Dims, **params: Any) -> Batched | Any:
        pairs = zip(operands, dims, strict=True)
        if not any(dim is not None and layout_of(jax.typeof(x))[dim] for x, dim in pairs):
            return rule(axis, operands, dims, **params)
        operands, mapped = move_lanes_first(operands, dims)

        def lane(*parts: Array) -> Arrays:
            return jax.tree.leaves(primitive.bind(*vary_alike(*parts), **params))

        given = zip(types_of(operands), mapped, strict=True)
        jaxpr = trace(lane, [layouts.row_type(aval) if has else aval for aval, has in given])
        whole = ([((),) * aval.ndim for aval in each] for each in (jaxpr.in_avals, jaxpr.out_avals))
        op = LocalOp(
            primitive.name.removeprefix("nki_"), lane, layouts.mesh_among(operands), *whole
        )
        lanes = leading_dims(mapped)
        results, _ = batch_parts(axis, operands, lanes, op=op, jaxpr=jaxpr, mode=params["mode"])
        return (results, [0] * len(results)) if primitive.multiple_results else (results[0], 0)

    batching.fancy_primitive_batchers[primitive] = batch
