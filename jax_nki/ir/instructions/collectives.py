"""Collectives between ranks: the implicit ring, and the queries that go with it."""

from collections.abc import Callable, Iterable, Sequence
from typing import Annotated, Any

from jax_nki.ir.chips import Target
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.linearization import Linearization, refuse
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, hazard, invalid, unsupported
from jax_nki.ir.instructions.dma import priority_rules
from jax_nki.ir.instructions.rules import same_size
from jax_nki.ir.kinds import DMA_IN, DMA_OUT, Group, Ints, Many, RingOp
from jax_nki.ir.operators import Operator
from jax_nki.ir.spec import instruction
from jax_nki.ir.transfers import CollectivePattern, RankQuery, Route, Transfer
from jax_nki.ir.values import Groups, Shape, View

ByChannel = tuple[tuple[View, ...], ...]
InByChannel = Annotated[ByChannel, Many(Many(DMA_IN))]
OutByChannel = Annotated[ByChannel, Many(Many(DMA_OUT))]


def buffer_rules(sources: Iterable[View], dsts: Iterable[View]) -> Findings:
    """Checks what every collective requires of its buffers."""
    views = (*sources, *dsts)
    if len({view.tensor.on_chip for view in views}) > 1:
        yield unsupported("its tensors mix sbuf and HBM; put them all in one or the other")
    if any(view.index is not None for view in views):
        yield invalid("a tensor has a run-time offset; copy it to a buffer of its own first")


def reduction_rules(dsts: Iterable[View]) -> Findings:
    for dtype in {dst.dtype for dst in dsts}:
        if dtype.family == "packed":
            yield invalid(f"{dtype} is packed, and cannot be reduced; unpack it first")
        if dtype.is_integer and dtype.itemsize > 2:
            yield hazard("it reduces in float32, so integers above 2**24 are inexact; use float32")


def _ring_rules(channel_ids: tuple[int, ...], **by_channel: ByChannel) -> Findings:
    """Checks a ring's tensors. `by_channel` has the sources, and then the destinations."""
    if not channel_ids or channel_ids != tuple(range(len(channel_ids))):
        yield invalid(f"channel_ids is {list(channel_ids)}; number the channels 0, 1, ...")
    for name, channels in by_channel.items():
        if len(channels) != len(channel_ids):
            yield invalid(
                f"{name} has {len(channels)} channel(s) but channel_ids is {list(channel_ids)}; "
                "give each channel one entry"
            )
        for channel, tensors in enumerate(channels):
            if len(tensors) != 1:
                yield invalid(
                    f"{name}[{channel}] has {len(tensors)} tensors; "
                    "give each channel exactly one tensor"
                )
    for channel in channel_ids:
        views = {f"{name}[{channel}]": each[channel][0] for name, each in by_channel.items()}
        yield from same_size(**views)
        if len({view.dtype for view in views.values()}) > 1:
            found = ", ".join(f"{name} is {view.dtype}" for name, view in views.items())
            yield invalid(f"{found}; a collective does not cast, so give them one dtype")
    *sources, dsts = ([view for (view,) in each] for each in by_channel.values())
    every_source = [view for each in sources for view in each]
    yield from buffer_rules(every_source, dsts)
    if any(dst in every_source for dst in dsts):
        yield hazard("a destination is also a source; alternate between two buffers")


def _channel_limit(
    target: Target, replica_group: Groups, channel_ids: Ints = (), channel_id: int = 0, **_: object
) -> Findings:
    count, ranks = len(channel_ids) or channel_id + 1, len(replica_group[0])
    if count > (most := target.ring_channels(ranks)):
        node = target.chip.cores_per_node // target.lnc
        yield unsupported(
            f"it uses {count} channels, but a group of {ranks} ranks has at most {most} "
            f"(4 for a whole node, which is {node} ranks on {target}, and otherwise 2); "
            "use fewer channel_ids"
        )


def _ring_query(
    replica_group: Groups, channel_id: int, iteration_id: int, **_: object
) -> RankQuery:
    return RankQuery(replica_group, channel_id, iteration_id)


def _ring_transfers(**arguments: Any) -> list[Transfer]:
    sources = [value for name, value in arguments.items() if name.startswith("srcs")]
    return [
        Transfer(
            Route(CollectivePattern.RING, arguments["replica_group"], channel),
            tuple(each[channel][0] for each in sources),
            arguments["dsts_by_channel"][channel][0],
            combine=arguments.get("op"),
        )
        for channel in arguments["channel_ids"]
    ]


@instruction(engine.sync, "collectives", transfers=_ring_transfers, limits=_channel_limit)
def collective_permute_implicit(
    srcs_by_channel: InByChannel,
    dsts_by_channel: OutByChannel,
    replica_group: Group,
    channel_ids: Ints = (0,),
    priority: int | None = None,
) -> Findings:
    """On each channel, sends the source to this rank's successor in that channel's ring."""
    yield from _ring_rules(
        channel_ids, srcs_by_channel=srcs_by_channel, dsts_by_channel=dsts_by_channel
    )
    yield from priority_rules(priority)


@instruction(engine.sync, "collectives", transfers=_ring_transfers, limits=_channel_limit)
def collective_permute_implicit_reduce(
    srcs0_by_channel: InByChannel,
    srcs1_by_channel: InByChannel,
    dsts_by_channel: OutByChannel,
    replica_group: Group,
    op: RingOp,
    channel_ids: Ints = (0,),
    priority: int | None = None,
) -> Findings:
    """On each channel, sends `op(src0, src1)`, computed in float32, to this rank's successor."""
    yield from _ring_rules(
        channel_ids,
        srcs0_by_channel=srcs0_by_channel,
        srcs1_by_channel=srcs1_by_channel,
        dsts_by_channel=dsts_by_channel,
    )
    yield from priority_rules(priority)
    yield from reduction_rules(dst for (dst,) in dsts_by_channel)


def require_sum(op: Operator | None) -> None:
    if op not in (None, "add"):
        refuse(f"a collective's nl.{op} has no derivative", "move the data, and then reduce it")


@collective_permute_implicit.define_jvp
@collective_permute_implicit_reduce.define_jvp
def _ring_jvp(d: Linearization, **given: Any) -> None:
    def go_round(e: Emitter, cts: Sequence[View], allocate: Callable[[Shape], View]) -> list[View]:
        """The ring has no reverse, so they go the rest of the way round."""
        here, spare = list(cts), [allocate(each.shape) for each in cts]
        for _ in range(len(given["replica_group"][0]) - 1):
            by_channel = (tuple((view,) for view in each) for each in (here, spare))
            e.emit(
                "collective_permute_implicit",
                *by_channel,
                given["replica_group"],
                given["channel_ids"],
            )
            here, spare = spare, here
        return here

    require_sum(given.get("op"))
    transfers = _ring_transfers(**given)
    d.communicate([each.sources for each in transfers], [each.dst for each in transfers], go_round)


@instruction(engine.sync, "collectives", limits=_channel_limit, rank_query=_ring_query)
def collective_permute_implicit_current_processing_rank_id(
    iteration_id: int, replica_group: Group, channel_id: int = 0
) -> Findings:
    """Returns the index, in its group, of the rank whose data is here after that many hops."""
    if iteration_id < 0 or channel_id < 0:
        yield invalid(
            f"iteration_id is {iteration_id} and channel_id is {channel_id}; count both from 0"
        )


@instruction(engine.sync, "collectives", rank_query=lambda **_: RankQuery())
def rank_id() -> Findings:
    """Returns this rank's position in the whole mesh."""
    yield from ()
