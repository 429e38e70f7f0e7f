"""The collectives in which ranks name their partners: a whole group, or explicit pairs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Annotated, Any

from jax_nki.ir import dtypes
from jax_nki.ir.chips import Target
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.linearization import Linearization
from jax_nki.ir.enums import HBM, SBUF, engine
from jax_nki.ir.findings import Findings, hazard, invalid, needs_generation, unsupported
from jax_nki.ir.instructions.collectives import buffer_rules, reduction_rules, require_sum
from jax_nki.ir.instructions.dma import priority_rules
from jax_nki.ir.kinds import DMA_IN, DMA_OUT, Access, Group, Many, Operand, Pairs, RingOp
from jax_nki.ir.operators import Operator
from jax_nki.ir.spec import Spec, instruction
from jax_nki.ir.transfers import CollectivePattern, Counts, Route, Transfer
from jax_nki.ir.values import Groups, Shape, View, is_row_major

Views = tuple[View, ...]
Sources = Annotated[Views, Many(DMA_IN)]
Destinations = Annotated[Views, Many(DMA_OUT)]
_UPDATED = Operand(Access.UPDATE, (SBUF, *HBM), dma=True)
PartDestinations = Annotated[Views, Many(_UPDATED)]
Metadata = Annotated[View, _UPDATED]


def _by_rank(view: View, dim: int, ranks: int) -> View:
    """`view` with dimension `dim` cut into a share for each rank, and the shares in order."""
    if dim == 0:
        return view
    share, stride = view.shape[dim] // ranks, view.strides[dim]
    shape = (ranks, *view.shape[:dim], share, *view.shape[dim + 1 :])
    return dataclasses.replace(view, shape=shape, strides=(share * stride, *view.strides))


def _collective(
    pattern: CollectivePattern, splits_src: bool = False, splits_dst: bool = False, **options: Any
) -> Callable[[Callable[..., Findings]], Spec]:
    """`instruction`, for a collective that may split its tensors along `collective_dim`."""

    def transfers(**given: Any) -> list[Transfer]:
        groups = given.get("replica_group") or given["source_target_pairs"]
        dim, ranks = given.get("collective_dim", 0), len(groups[0])
        counts = None
        if metadata := given.get("metadata_tensor"):
            counts = Counts(metadata, not given["recv_counts_known"], given["has_rdispls"])
        return [
            Transfer(
                Route(pattern, groups),
                (_by_rank(src, dim * splits_src, ranks),),
                _by_rank(dst, dim * splits_dst, ranks),
                fold=given.get("op"),
                counts=counts,
            )
            for src, dst in zip(given["srcs"], given["dsts"], strict=True)
        ]

    return instruction(engine.sync, "collectives", transfers=transfers, **options)


def _transposes_to(spec: Spec, name: str, options: Callable[..., dict[str, Any]]) -> None:
    """Makes a collective linear. Its transpose is the one called `name`, with those options."""

    def jvp(d: Linearization, srcs: Views, dsts: Views, **given: Any) -> None:
        def send_back(e: Emitter, cts: Sequence[View], allocate: Callable[[Shape], View]) -> Views:
            if dim := given.get("collective_dim"):  # Each rank's share must be contiguous.
                ranks = len(given["replica_group"][0])
                cts = [e.copy(allocate((x.size,)), _by_rank(x, dim, ranks)) for x in cts]
            returned = tuple(allocate(src.shape) for src in srcs)
            e.emit(name, tuple(cts), returned, **options(**given))
            return returned

        require_sum(given.get("op"))
        d.communicate([[src] for src in srcs], dsts, send_back)

    spec.define_jvp(jvp)


def _list_rules(srcs: Views, dsts: Views, priority: int | None) -> Findings:
    if not srcs or len(srcs) != len(dsts):
        yield invalid(f"srcs has {len(srcs)} tensor(s) and dsts {len(dsts)}; pair them up")
    for i, (src, dst) in enumerate(zip(srcs, dsts, strict=True)):
        if src.dtype is not dst.dtype:
            yield invalid(
                f"srcs[{i}] is {src.dtype} and dsts[{i}] is {dst.dtype}; a collective does not "
                "cast, so give them one dtype"
            )
    yield from buffer_rules(srcs, dsts)
    if len(srcs) > 1 and srcs[0].tensor.on_chip:
        yield unsupported(f"it has {len(srcs)} tensors in sbuf; use one at a time, or HBM")
    yield from priority_rules(priority)


def _size_rules(srcs: Views, dsts: Views, sent: int = 1, received: int = 1) -> Findings:
    """Checks that the sizes of each source and its destination are as `sent` to `received`."""
    for i, (src, dst) in enumerate(zip(srcs, dsts, strict=True)):
        if src.size * received != dst.size * sent or src.size % sent:
            ratio = "equal" if sent == received == 1 else f"in the ratio {sent}:{received}"
            yield invalid(
                f"srcs[{i}] is {src} and dsts[{i}] is {dst}; make their sizes {ratio}"
                + (f", and multiples of {sent}" if sent == received > 1 else "")
            )


def _split_rules(views: Views, dim: int, ranks: int, documented: tuple[int, ...]) -> Findings:
    for view in views:
        if not 0 <= dim < len(view.shape) or (dim and view.shape[dim] % ranks):
            yield invalid(
                f"collective_dim is {dim} for {view}; name a dimension that {ranks} ranks can share"
            )
    if dim not in documented:
        choices = " or ".join(map(str, documented))
        yield unsupported(f"collective_dim is {dim}; in {views[0].space.name} use {choices}")


def _only_hbm(srcs: Views) -> Findings:
    if srcs[0].tensor.on_chip:
        yield unsupported(f"srcs[0] is {srcs[0]}, but this collective works on HBM; copy it there")


def _only_one(srcs: Views) -> Findings:
    if len(srcs) > 1:
        yield invalid(f"srcs has {len(srcs)} tensors; use one collective for each")
    yield from _only_hbm(srcs)


@_collective(CollectivePattern.GATHER)
def all_reduce(
    srcs: Sources, dsts: Destinations, replica_group: Group, op: RingOp, priority: int | None = None
) -> Findings:
    """Reduces the group's sources with `op`, in float32 and in group order, onto every rank."""
    yield from _list_rules(srcs, dsts, priority)
    yield from _size_rules(srcs, dsts)
    yield from reduction_rules(dsts)


@_collective(CollectivePattern.GATHER, splits_dst=True)
def all_gather(
    srcs: Sources,
    dsts: Destinations,
    replica_group: Group,
    collective_dim: int,
    priority: int | None = None,
) -> Findings:
    """Joins the group's sources along `collective_dim`, on every rank."""
    ranks = len(replica_group[0])
    yield from _list_rules(srcs, dsts, priority)
    yield from _size_rules(srcs, dsts, received=ranks)
    yield from _split_rules(dsts, collective_dim, ranks, (0, 1) if dsts[0].tensor.on_chip else (0,))


@_collective(CollectivePattern.SCATTER, splits_src=True)
def reduce_scatter(
    srcs: Sources,
    dsts: Destinations,
    replica_group: Group,
    collective_dim: int,
    op: RingOp,
    priority: int | None = None,
) -> Findings:
    """Reduces the group's sources with `op`, in float32, and gives each rank its share."""
    ranks = len(replica_group[0])
    yield from _list_rules(srcs, dsts, priority)
    yield from _size_rules(srcs, dsts, sent=ranks)
    yield from _split_rules(srcs, collective_dim, ranks, (0,))
    yield from reduction_rules(dsts)


@_collective(CollectivePattern.SCATTER, splits_src=True, splits_dst=True)
def all_to_all(
    srcs: Sources,
    dsts: Destinations,
    replica_group: Group,
    collective_dim: int,
    priority: int | None = None,
) -> Findings:
    """Sends share `j` of rank `i`'s source to share `i` of rank `j`'s destination."""
    ranks = len(replica_group[0])
    yield from _list_rules(srcs, dsts, priority)
    yield from _size_rules(srcs, dsts, ranks, ranks)
    yield from _split_rules((*srcs, *dsts), collective_dim, ranks, (0,))
    yield from _only_hbm(srcs)


@_collective(CollectivePattern.PAIRS)
def collective_permute(
    srcs: Sources, dsts: Destinations, source_target_pairs: Pairs, priority: int | None = None
) -> Findings:
    """Sends each source rank's tensor to its target."""
    yield from _list_rules(srcs, dsts, priority)
    yield from _only_one(srcs)
    yield from _size_rules(srcs, dsts)
    pairs = source_target_pairs
    if not pairs or any(len(pair) != 2 or min(pair) < 0 for pair in pairs):
        yield invalid(f"source_target_pairs is {list(pairs)}; list (source, target) ranks")
    sources, targets = map(set, zip(*pairs, strict=True))
    if min(len(sources), len(targets)) < len(pairs):
        yield invalid(
            f"source_target_pairs is {list(pairs)}; let each rank send once and receive once"
        )
    if sources != targets:
        yield hazard(f"the pairs {list(pairs)} do not form cycles, as the runtime asks; close them")


def _in_group(**options: Any) -> Callable[..., dict[str, Any]]:
    return lambda replica_group, **_: {"replica_group": replica_group, **options}


def _reversed_pairs(source_target_pairs: Pairs, **_: object) -> dict[str, Any]:
    return {"source_target_pairs": tuple(pair[::-1] for pair in source_target_pairs)}


_transposes_to(all_reduce, "all_reduce", _in_group(op=Operator("add")))
_transposes_to(all_gather, "reduce_scatter", _in_group(collective_dim=0, op=Operator("add")))
_transposes_to(reduce_scatter, "all_gather", _in_group(collective_dim=0))
_transposes_to(all_to_all, "all_to_all", _in_group(collective_dim=0))
_transposes_to(collective_permute, "collective_permute", _reversed_pairs)


def _metadata_rules(metadata: View, groups: Groups, has_rdispls: bool) -> Findings:
    ranks = len(groups[0])
    shapes = [(1,) * metadata.tensor.on_chip + (rows, ranks) for rows in (3, 4)[has_rdispls:]]
    if metadata.dtype is not dtypes.uint32 or metadata.shape not in shapes:
        yield invalid(f"metadata_tensor is {metadata}; make it uint32{list(shapes[0])}")
    if metadata.index is not None or not is_row_major(metadata.shape[-2:], metadata.strides[-2:]):
        yield unsupported("metadata_tensor is not contiguous; copy it to a tensor of its own")


def _gather_v_limits(
    target: Target, replica_group: Groups, has_rdispls: bool, **_: object
) -> Findings:
    ranks = len(replica_group[0])
    if target.lnc != 2 or ranks != 4 or has_rdispls:
        yield hazard(
            f"it has {ranks} ranks on {target} and has_rdispls={has_rdispls}, but is "
            "documented only for the 4 ranks of one chip at LNC2, without has_rdispls"
        )


def _to_all_v_limits(target: Target, has_rdispls: bool, **_: object) -> Findings:
    if has_rdispls:
        yield needs_generation(4, "has_rdispls=True")
    if target.chip.generation >= 4 and target.lnc != 2:
        yield hazard(f"on {target.chip.name} it is documented only for LNC2; pass lnc=2")


@_collective(CollectivePattern.GATHER, limits=_gather_v_limits)
def all_gather_v(
    srcs: Sources,
    dsts: PartDestinations,
    replica_group: Group,
    metadata_tensor: Metadata,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
) -> Findings:
    """Sends one segment of the source, whose length is read at run time, to every rank."""
    yield from _list_rules(srcs, dsts, priority)
    yield from _only_one(srcs)
    yield from _metadata_rules(metadata_tensor, replica_group, has_rdispls)


@_collective(CollectivePattern.SCATTER, limits=_to_all_v_limits)
def all_to_all_v(
    srcs: Sources,
    dsts: PartDestinations,
    replica_group: Group,
    metadata_tensor: Metadata,
    recv_counts_known: bool = False,
    has_rdispls: bool = False,
    priority: int | None = None,
) -> Findings:
    """Sends each rank its own segment of the source, whose length is read at run time."""
    yield from _list_rules(srcs, dsts, priority)
    yield from _only_one(srcs)
    yield from _metadata_rules(metadata_tensor, replica_group, has_rdispls)
