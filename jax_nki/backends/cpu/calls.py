"""The JAX code that runs a program: calls of the executor, with XLA's collectives between them.

The executor stops at each collective with its payload in an outbox, and is called again with an
inbox. All that it remembers is in buffers that each call passes to the next, in place. There are
two call sites, however many collectives run.
"""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_nki.backends.cpu import library, owners, trials
from jax_nki.backends.cpu.encoding import Encoding, encode
from jax_nki.backends.cpu.exchanges import answers, count_ranks, own_rank
from jax_nki.backends.cpu.probes import Checks
from jax_nki.backends.world import World
from jax_nki.ir.lanes import Lanes
from jax_nki.ir.program import Program
from jax_nki.ir.values import View

# What a rank reports, in place of the number of an exchange, after a fault. It is -1 if finished.
_STOPPED = -2


class _Command(enum.IntEnum):
    """As in `csrc/runtime/machine.h`."""

    START = 0
    RECEIVE = 1
    RECEIVE_POISON = 2
    WAIT = 3
    ABANDON = 4


def _order(
    command: ArrayLike,
    *,
    trial: Sequence[ArrayLike] = (0, 0),
    absent: Sequence[ArrayLike] = (0, 0, 0, 0),
) -> ArrayLike:
    """An `Order` of `csrc/runtime/machine.h`."""
    fields = [command, *trial, *absent]
    is_static = all(isinstance(field, int) for field in fields)
    return np.array(fields, np.int32) if is_static else jnp.array(fields, np.int32)


class _Pause(NamedTuple):
    """The results of one call."""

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

    def execute(encoding: Encoding, order: ArrayLike) -> tuple[list[jax.Array], jax.Array]:
        """The outputs, and whether there was a fault."""
        pause = _Runner(encoding, operands, lanes, world, ring_seed, faults_raise).run(order)
        written = iter(pause.written)
        arrays = {
            each.tensor.id: next(written) if each.is_result else _every_lane(operands[i], i, lanes)
            for i, each in enumerate(encoding.buffers)
        }
        outputs = [_as_output(arrays[view.tensor.id], view, lanes) for view in program.outputs]
        return outputs, pause.status[0] == _STOPPED

    real = encode(program, checks._replace(uninitialized=False))
    outputs, stopped = execute(real, _order(_Command.START))
    if not checks.uninitialized or not outputs:
        return outputs
    for_trials = encode(program, checks._replace(races=False))
    if not for_trials.sources:
        return outputs

    def any_rank(flag: jax.Array) -> jax.Array:
        is_alone = not program.communicates or count_ranks(world) == 1
        return flag if is_alone else lax.all_gather(flag, world.manual).any()

    def trial(fill: ArrayLike, sources: ArrayLike) -> tuple[list[jax.Array], jax.Array]:
        others, stopped = execute(for_trials, _order(_Command.START, trial=(fill, sources)))
        return others, ~any_rank(stopped)

    return trials.checked(
        program,
        outputs,
        ~any_rank(stopped),
        trial,
        for_trials.sources,
        faults_raise=faults_raise,
        any_rank=any_rank,
        zero=0 * own_rank(world),
    )


def _every_lane(operand: jax.Array, i: int, lanes: Lanes) -> jax.Array:
    shared = [dim for dim, is_mapped in enumerate(lanes.mapped[i]) if not is_mapped]
    if not shared:
        return operand
    operand = lax.expand_dims(operand, shared)
    return jnp.broadcast_to(operand, lanes.shape + operand.shape[len(lanes.shape) :])


def _as_output(array: jax.Array, view: View, lanes: Lanes) -> jax.Array:
    if array.dtype != view.dtype.storage:
        array = array.reshape(*lanes.shape, -1).view(view.dtype.storage)
    return array.reshape(lanes.shape + view.shape)


class _Runner:
    def __init__(
        self,
        encoding: Encoding,
        operands: Sequence[jax.Array],
        lanes: Lanes,
        world: World,
        ring_seed: int | None,
        faults_raise: bool,
    ) -> None:
        self.encoding = encoding
        self._operands, self._lanes, self._world = list(operands), lanes, world
        self._ring_seed, self._faults_raise = ring_seed, faults_raise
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
            table = [answers(query, world, ring_seed) for query in encoding.rank_queries]
            self._rank_answers = jnp.asarray(np.array(table, np.int32).T)[own_rank(world)]

    def run(self, start: ArrayLike) -> _Pause:
        pause = self._call(start, np.zeros(0, np.uint8), self._operands)
        schedule = self.encoding.schedule
        if schedule is None:
            is_alone = all(each.receive for each in self.encoding.exchanges)
            return self._serve_host(pause) if is_alone else self._serve_by_agreement(pause)
        return self._serve_in_order(pause, schedule) if schedule else pause

    def _serve_in_order(self, pause: _Pause, schedule: list[int]) -> _Pause:
        """Every rank goes through the same exchanges, even one that has faulted."""

        def serve(turn: jax.Array, pause: _Pause) -> _Pause:
            exchange: ArrayLike = schedule[0]
            if len(self.encoding.exchanges) > 1:
                exchange = jnp.asarray(np.array(schedule, np.int32))[turn % len(schedule)]
            return self._resume(pause, _order(_Command.RECEIVE), exchange)

        # A `fori_loop` would become a scan, which `jax.disable_jit` unrolls.
        return lax.while_loop(
            lambda state: state[0] < len(schedule) * self._lanes.total,
            lambda state: (state[0] + 1, serve(*state)),
            (jnp.int32(0), pause),
        )[1]

    def _serve_host(self, pause: _Pause) -> _Pause:
        """A kernel that stops only to call the host has no other rank to wait for."""
        return lax.while_loop(
            lambda pause: pause.status[0] >= 0,
            lambda pause: self._resume(pause, _order(_Command.RECEIVE), pause.status[0]),
            pause,
        )

    def _serve_by_agreement(self, pause: _Pause) -> _Pause:
        """Each round, the ranks tell one another what they wait for, and all choose alike."""
        world = self._world
        parties = np.array([each.parties(world) for each in self.encoding.exchanges], np.int32)

        def poll(pause: _Pause) -> tuple[jax.Array, _Pause]:
            if count_ranks(world) == 1:
                return pause.status[None], pause
            return lax.all_gather(pause.status, world.manual), pause

        def serve(state: tuple[jax.Array, _Pause]) -> tuple[jax.Array, _Pause]:
            statuses, pause = state
            exchange, order = _agree(statuses, parties, own_rank(world))
            return poll(self._resume(pause, order, exchange))

        return lax.while_loop(lambda state: state[0][:, 0].max() >= 0, serve, poll(pause))[1]

    def _result_type(self, i: int) -> jax.ShapeDtypeStruct:
        if i < len(self._operands):
            return jax.ShapeDtypeStruct(self._operands[i].shape, self._operands[i].dtype)
        buffer = self.encoding.buffers[i]
        return jax.ShapeDtypeStruct(self._lanes.shape + buffer.shape, buffer.dtype.storage)

    def _resume(self, pause: _Pause, order: ArrayLike, exchange: ArrayLike) -> _Pause:
        exchanges = self.encoding.exchanges
        for number, each in enumerate(exchanges):
            if each.receive is not None:
                order = _after_calling_host(each.receive, number, pause, jnp.asarray(order))
        size = max(each.inbox_offsets[-1] for each in exchanges)
        moves = [
            functools.partial(
                each.move, inbox_bytes=size, world=self._world, ring_seed=self._ring_seed
            )
            for each in exchanges
        ]
        move = moves[0] if len(moves) == 1 else functools.partial(lax.switch, exchange, moves)
        arrays = dict(enumerate(self._operands)) | dict(
            zip(self._written, pause.written, strict=True)
        )
        return self._call(order, move(pause.outbox), list(arrays.values()), pause.workspace)

    def _call(
        self,
        order: ArrayLike,
        inbox: ArrayLike,
        arrays: list[jax.Array],
        workspace: jax.Array | None = None,
    ) -> _Pause:
        """`arrays` are the executor's buffers; at the start, only the inputs exist."""
        operands = [order, self._rank_answers, inbox]
        results = enumerate(self._written, _Pause._fields.index("written"))
        aliases = {len(operands) + i: result for result, i in results if i < len(arrays)}
        operands += arrays
        if workspace is not None:
            aliases[len(operands)] = _Pause._fields.index("workspace")
            operands.append(workspace)
        lanes = self._lanes
        strides = [stride for i in range(len(self._operands)) for stride in lanes.strides(i)]
        call = jax.ffi.ffi_call(library.FFI_TARGET, self._types, input_output_aliases=aliases)
        status, outbox, workspace, *written = call(
            *operands,
            program=self.encoding.data,
            lanes=np.array([len(lanes.shape), *lanes.shape, *strides], np.int64),
            faults_raise=self._faults_raise,
            **owners.owner_attribute(),
        )
        return _Pause(status, outbox, workspace, written)


def _after_calling_host(
    receive: Callable[[jax.Array], None], exchange: int, pause: _Pause, order: jax.Array
) -> jax.Array:
    """Calls the host if that is what this rank has stopped for, and is not just to wait.

    The order comes out of the branch, so that the executor cannot run ahead of the call.
    """

    def call() -> jax.Array:
        receive(pause.outbox)
        return order.at[0].set(_Command.RECEIVE)

    is_due = (pause.status[0] == exchange) & (order[0] == _Command.RECEIVE)
    return lax.cond(is_due, call, lambda: order)


def _agree(
    statuses: jax.Array, parties: np.ndarray, rank: jax.Array
) -> tuple[jax.Array, ArrayLike]:
    """The exchange to carry out next, and this rank's order.

    A rank is ready when each of its party waits for the same exchange in the same lane, or has
    faulted and will send poison. If ranks are waiting and none is ready, none ever will be.
    """
    pending = statuses[:, 0]
    labels = jnp.asarray(parties)[jnp.maximum(pending, 0)]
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
    return exchange, _order(commands[rank], absent=(absent, *statuses[absent]))
