"""The JAX code that runs a program: calls of the executor, with XLA's collectives between them.

The executor stops at each collective with its payload in an outbox, and is called again with an
inbox. All that it remembers is in buffers that each call passes to the next, in place. There are
two call sites, however many collectives run.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_nki.backends.cpu import library, owners, uninitialized
from jax_nki.backends.cpu.encoding import Encoding, encode
from jax_nki.backends.cpu.exchanges import answers, count_ranks, own_rank
from jax_nki.backends.cpu.instrumentation import Checks
from jax_nki.backends.results import as_result, broadcast_to_lanes
from jax_nki.backends.world import World
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.program import Program

# What a rank reports, in place of the number of an exchange, after a fault. It is -1 if finished.
_STOPPED = -2


class _Command(enum.IntEnum):
    """As in `csrc/runtime/machine.h`."""

    START = 0
    RECEIVE = 1
    RECEIVE_POISON = 2
    WAIT = 3
    ABANDON = 4


def _request(
    command: ArrayLike,
    *,
    trial: Sequence[ArrayLike] = (0, 0),
    absent: Sequence[ArrayLike] = (0, 0, 0, 0),
) -> ArrayLike:
    """Packs a `Request` of `csrc/runtime/machine.h`."""
    fields = [command, *trial, *absent]
    is_static = all(isinstance(field, int) for field in fields)
    return np.array(fields, np.int32) if is_static else jnp.array(fields, np.int32)


class _Stop(NamedTuple):
    """What one call of the executor returns."""

    status: jax.Array  # The exchange that this rank waits for, in which lane, and at which line.
    outbox: jax.Array
    workspace: jax.Array
    written: list[jax.Array]


def run(
    program: Program,
    operands: Sequence[jax.Array],
    *,
    lanes: Lanes,
    world: World,
    ring_seed: int | None,
    checks: Checks,
    faults_raise: bool,
) -> list[jax.Array]:
    """Runs `program` once for each lane, and returns its outputs, each led by `lanes.shape`.

    Without `faults_raise`, a fault poisons the outputs and is kept for `take_faults`.
    """

    def execute(encoding: Encoding, request: ArrayLike) -> tuple[list[jax.Array], jax.Array]:
        """The outputs, and whether there was a fault."""
        stop = _Runner(encoding, operands, lanes, world, ring_seed, faults_raise).run(request)
        written = iter(stop.written)
        arrays = {
            each.tensor.id: next(written)
            if each.is_result
            else broadcast_to_lanes(operands[i], i, lanes)
            for i, each in enumerate(encoding.buffers)
        }
        outputs = [as_result(arrays[view.tensor.id], view, lanes) for view in program.outputs]
        return outputs, stop.status[0] == _STOPPED

    real = encode(program, checks._replace(uninitialized=False))
    outputs, stopped = execute(real, _request(_Command.START))
    if not checks.uninitialized or not outputs:
        return outputs
    for_trials = encode(program, checks._replace(races=False))
    if not for_trials.sources:
        return outputs

    def any_rank(flag: jax.Array) -> jax.Array:
        is_alone = not program.communicates or count_ranks(world) == 1
        return flag if is_alone else lax.all_gather(flag, world.manual).any()

    def trial(fill: ArrayLike, sources: ArrayLike) -> tuple[list[jax.Array], jax.Array]:
        others, stopped = execute(for_trials, _request(_Command.START, trial=(fill, sources)))
        return others, ~any_rank(stopped)

    is_sound, sources, zero = ~any_rank(stopped), for_trials.sources, 0 * own_rank(world)
    return uninitialized.checked(
        program, outputs, is_sound, trial, sources, any_rank, zero, faults_raise=faults_raise
    )


@dataclasses.dataclass
class _Runner:
    """Calls the executor, and serves its collectives and host callbacks until it finishes."""

    encoding: Encoding
    operands: Sequence[jax.Array]
    lanes: Lanes
    world: World
    ring_seed: int | None
    faults_raise: bool

    def __post_init__(self) -> None:
        encoding = self.encoding
        # Where each result comes from among the executor's buffers, which begin with the inputs.
        self._written = [i for i, buffer in enumerate(encoding.buffers) if buffer.is_result]
        outbox_bytes = max((each.outbox_offsets[-1] for each in encoding.exchanges), default=0)
        self._types = [
            jax.ShapeDtypeStruct((3,), np.int32),
            jax.ShapeDtypeStruct((outbox_bytes,), np.uint8),
            jax.ShapeDtypeStruct((encoding.workspace_bytes,), np.uint8),
            *(self._result_type(i) for i in self._written),
        ]
        self._rank_answers: ArrayLike = np.zeros(0, np.int32)
        if encoding.rank_queries:
            table = [answers(query, self.world, self.ring_seed) for query in encoding.rank_queries]
            self._rank_answers = jnp.asarray(np.array(table, np.int32).T)[own_rank(self.world)]

    def run(self, start: ArrayLike) -> _Stop:
        stop = self._call(start, np.zeros(0, np.uint8), list(self.operands))
        order = self.encoding.exchange_order
        if order is None:
            is_alone = all(each.receive for each in self.encoding.exchanges)
            return self._serve_host(stop) if is_alone else self._serve_dynamic(stop)
        return self._serve_static(stop, order) if order else stop

    def _serve_static(self, stop: _Stop, order: list[int]) -> _Stop:
        """Every rank goes through the same exchanges, even one that has faulted."""

        def serve(turn: jax.Array, stop: _Stop) -> _Stop:
            exchange: ArrayLike = order[0]
            if len(self.encoding.exchanges) > 1:
                exchange = jnp.asarray(np.array(order, np.int32))[turn % len(order)]
            return self._resume(stop, _request(_Command.RECEIVE), exchange)

        # A `fori_loop` would become a scan, which `jax.disable_jit` unrolls.
        return lax.while_loop(
            lambda state: state[0] < len(order) * self.lanes.total,
            lambda state: (state[0] + 1, serve(*state)),
            (jnp.int32(0), stop),
        )[1]

    def _serve_host(self, stop: _Stop) -> _Stop:
        """A kernel that stops only to call the host has no other rank to wait for."""
        return lax.while_loop(
            lambda stop: stop.status[0] >= 0,
            lambda stop: self._resume(stop, _request(_Command.RECEIVE), stop.status[0]),
            stop,
        )

    def _serve_dynamic(self, stop: _Stop) -> _Stop:
        """Each round, the ranks tell one another what they wait for, and all choose alike."""
        world = self.world
        participants = np.array([x.participants(world) for x in self.encoding.exchanges], np.int32)

        def poll(stop: _Stop) -> tuple[jax.Array, _Stop]:
            if count_ranks(world) == 1:
                return stop.status[None], stop
            return lax.all_gather(stop.status, world.manual), stop

        def serve(state: tuple[jax.Array, _Stop]) -> tuple[jax.Array, _Stop]:
            statuses, stop = state
            exchange, request = _choose_exchange(statuses, participants, own_rank(world))
            return poll(self._resume(stop, request, exchange))

        return lax.while_loop(lambda state: state[0][:, 0].max() >= 0, serve, poll(stop))[1]

    def _result_type(self, i: int) -> jax.ShapeDtypeStruct:
        if i < len(self.operands):
            return jax.ShapeDtypeStruct(self.operands[i].shape, self.operands[i].dtype)
        buffer = self.encoding.buffers[i]
        return jax.ShapeDtypeStruct(self.lanes.shape + buffer.shape, buffer.dtype.storage)

    def _resume(self, stop: _Stop, request: ArrayLike, exchange: ArrayLike) -> _Stop:
        exchanges = self.encoding.exchanges
        for number, each in enumerate(exchanges):
            if each.receive is not None:
                request = _after_calling_host(each.receive, number, stop, jnp.asarray(request))
        size = max(each.inbox_offsets[-1] for each in exchanges)
        options = size, self.world, self.ring_seed
        moves = [functools.partial(each.move, *options) for each in exchanges]
        move = moves[0] if len(moves) == 1 else functools.partial(lax.switch, exchange, moves)
        arrays = dict(enumerate(self.operands))
        arrays.update(zip(self._written, stop.written, strict=True))
        return self._call(request, move(stop.outbox), list(arrays.values()), stop.workspace)

    def _call(
        self,
        request: ArrayLike,
        inbox: ArrayLike,
        arrays: list[jax.Array],
        workspace: jax.Array | None = None,
    ) -> _Stop:
        """`arrays` are the executor's buffers; at the start, only the inputs exist."""
        operands = [request, self._rank_answers, inbox]
        results = enumerate(self._written, _Stop._fields.index("written"))
        aliases = {len(operands) + i: result for result, i in results if i < len(arrays)}
        operands += arrays
        if workspace is not None:
            aliases[len(operands)] = _Stop._fields.index("workspace")
            operands.append(workspace)
        lanes = self.lanes
        strides = [stride for i in range(len(self.operands)) for stride in lanes.strides(i)]
        call = jax.ffi.ffi_call(library.FFI_TARGET, self._types, input_output_aliases=aliases)
        status, outbox, workspace, *written = call(
            *operands,
            program=self.encoding.data,
            lanes=np.array([len(lanes.shape), *lanes.shape, *strides], np.int64),
            faults_raise=self.faults_raise,
            owner=owners.current_owner().encoded,
        )
        return _Stop(status, outbox, workspace, written)


def _after_calling_host(
    receive: Callable[[jax.Array], None], exchange: int, stop: _Stop, request: jax.Array
) -> jax.Array:
    """Calls the host if that is what this rank has stopped for, and is not just to wait.

    The request comes out of the branch, so that the executor cannot run ahead of the call.
    """

    def call() -> jax.Array:
        receive(stop.outbox)
        return request.at[0].set(_Command.RECEIVE)

    is_due = (stop.status[0] == exchange) & (request[0] == _Command.RECEIVE)
    return lax.cond(is_due, call, lambda: request)


def _choose_exchange(
    statuses: jax.Array, participants: np.ndarray, rank: jax.Array
) -> tuple[jax.Array, ArrayLike]:
    """The exchange to carry out next, and this rank's request.

    A rank is ready when every rank that it needs waits for the same exchange in the same lane, or
    has faulted and will send poison. If ranks are waiting and none is ready, none ever will be.
    """
    pending = statuses[:, 0]
    labels = jnp.asarray(participants)[jnp.maximum(pending, 0)]
    needs = labels == jnp.diagonal(labels)[:, None]  # Whether rank i needs rank j.
    stopped = (pending == _STOPPED)[None, :]
    agrees = (statuses[:, None, :2] == statuses[None, :, :2]).all(-1)
    misses = needs & ~agrees & ~stopped
    ready = (pending >= 0) & ~misses.any(1)
    exchange = jnp.where(ready, pending, -1).max()
    receive = jnp.where((needs & stopped).any(1), _Command.RECEIVE_POISON, _Command.RECEIVE)
    otherwise = jnp.where(exchange < 0, _Command.ABANDON, _Command.WAIT)
    commands = jnp.where(ready & (pending == exchange), receive, otherwise)
    absent = misses[rank].argmax()
    return exchange, _request(commands[rank], absent=(absent, *statuses[absent]))
