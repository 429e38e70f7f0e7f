"""Plans, flattens and serialises a `Program` for the executor, once for as long as it lives."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from collections.abc import Iterator

from jax_nki.backends.cpu import footprints, library, strands, wire
from jax_nki.backends.cpu.exchanges import Exchange
from jax_nki.backends.cpu.flattening import Core, Numbering
from jax_nki.backends.cpu.probes import Checks, Probes
from jax_nki.backends.cpu.storage import Buffer, inferring_tiles, plan
from jax_nki.ir.collector import collector_paused
from jax_nki.ir.errors import KernelError, Location
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Instruction
from jax_nki.ir.transfers import RankQuery

_NOWHERE = Location("<start of the kernel>", 0)
_NO_CHECKS = Checks()


@dataclasses.dataclass
class Encoding:
    """A program, ready for the executor.

    Attributes:
      instructions: For each core, what each of the executor's ops stands for, if anything.
      exchanges: The distinct movements of data, by the numbers that the executor reports.
      schedule: The exchanges that one lane goes through, unless run-time values decide that.
      sources: For a trial, what each source of uninitialised memory is.
    """

    program: weakref.ref[Program]
    data: bytes
    digest: int
    buffers: list[Buffer]
    instructions: list[list[Instruction | None]]
    exchanges: list[Exchange]
    schedule: list[int] | None
    rank_queries: list[RankQuery]
    sources: list[str]

    @functools.cached_property
    def workspace_bytes(self) -> int:
        try:
            return library.validate(self.data)
        except ValueError as error:
            program = self.program()
            problem = f"the CPU executor cannot run it: {error}"
            raise KernelError(problem, program.name if program else None) from None


_ENCODINGS: dict[int, dict[Checks, Encoding]] = {}
# Each of these lists gains every program that is encoded, and so keeps it alive.
keepers: dict[int, list[Program]] = {}


def encode(program: Program, checks: Checks = _NO_CHECKS) -> Encoding:
    """The same `Encoding` for as long as `program` lives."""
    key = id(program)
    if key not in _ENCODINGS:
        _ENCODINGS[key] = {}
        weakref.finalize(program, _ENCODINGS.pop, key, None)
        for keeper in list(keepers.values()):
            keeper.append(program)
    if checks not in _ENCODINGS[key]:
        _ENCODINGS[key][checks] = _encode(program, Probes(program, checks))
    return _ENCODINGS[key][checks]


def encodings(program: Program) -> list[Encoding]:
    """Every `Encoding` that has been made of `program`."""
    return list(_ENCODINGS[id(program)].values())


def live_programs() -> Iterator[Program]:
    """Every program that has been encoded and is still in use."""
    programs = (x.program() for each in _ENCODINGS.copy().values() for x in each.copy().values())
    return (program for program in programs if program is not None)


@collector_paused()
def _encode(program: Program, probes: Probes) -> Encoding:
    inferring = inferring_tiles(program)
    is_serial = probes.checks.races  # The detector follows one order of events.
    found = [strands.Strands() if is_serial else strands.find(b, inferring) for b in program.cores]
    lifetimes = list(map(strands.Strands.holding_shared, found, program.lifetimes))
    storage = plan(program, lifetimes, inferring, {key for each in found for key in each.private})

    unfilled = footprints.wholly_written(program)
    lasting = [tensor for tensor in storage.lasting if tensor.id not in unfilled]
    unfilled |= {tensor.id for tensor in (*program.inputs, *lasting)}
    shared = Numbering()
    cores = [
        Core(i, shared, storage, lives, unfilled, each.forks, probes)
        for i, (lives, each) in enumerate(zip(lifetimes, found, strict=True))
    ]
    for tensor in lasting:  # The first core runs first.
        cores[0].initialize(tensor, _NOWHERE)
    for core, block in zip(cores, program.cores, strict=True):
        core.block(block)
    data, digest = wire.serialize(
        program.name,
        storage,
        [core.ops for core in cores],
        independent_lanes=not is_serial and strands.has_independent_lanes(program),
    )
    return Encoding(
        weakref.ref(program),
        data,
        digest,
        storage.buffers,
        [core.instructions for core in cores],
        list(shared.exchanges),
        None if any(core.has_dynamic_collective for core in cores) else _schedule(cores),
        list(shared.rank_queries),
        list(probes.sources),
    )


def _schedule(cores: list[Core]) -> list[int]:
    """Cores meet at each collective, and go through it in turn unless it is one they share."""
    schedule = []
    for first, *others in zip(*(core.collectives for core in cores), strict=False):
        own = [op for op in others if not op["sharing"] or op["sharing"] != first["sharing"]]
        schedule += [op["exchange"] for op in (first, *own)]
    return schedule
