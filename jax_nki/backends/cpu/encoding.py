"""Plans, flattens and serialises a `Program` for the executor, once for as long as it lives."""

import dataclasses
import functools
import weakref
from collections.abc import Iterator

from jax_nki.backends.cpu import footprints, library, tasks, wire
from jax_nki.backends.cpu.exchanges import Exchange
from jax_nki.backends.cpu.flattening import CoreFlattener, Numbering
from jax_nki.backends.cpu.instrumentation import Checks, Instrumentation
from jax_nki.backends.cpu.memory_plan import XlaBuffer, auto_accumulate_tiles, plan
from jax_nki.ir.collector import collector_paused
from jax_nki.ir.errors import KernelError, Location
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Instruction
from jax_nki.ir.transfers import RankQuery

_KERNEL_START = Location("<start of the kernel>", 0)
_NO_CHECKS = Checks()


@dataclasses.dataclass
class Encoding:
    """A program, ready for the executor.

    Attributes:
      instructions: For each core, what each of the executor's ops stands for, if anything.
      exchanges: The distinct movements of data, by the numbers that the executor reports.
      exchange_order: The exchanges that one lane goes through, unless run-time values decide that.
      sources: For a trial, what each source of uninitialised memory is.
    """

    program: weakref.ref[Program]
    data: bytes
    digest: int
    buffers: list[XlaBuffer]
    instructions: list[list[Instruction | None]]
    exchanges: list[Exchange]
    exchange_order: list[int] | None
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
keep_alive: dict[int, list[Program]] = {}


def encode(program: Program, checks: Checks = _NO_CHECKS) -> Encoding:
    """The same `Encoding` for as long as `program` lives."""
    key = id(program)
    if key not in _ENCODINGS:
        _ENCODINGS[key] = {}
        weakref.finalize(program, _ENCODINGS.pop, key, None)
        for programs in list(keep_alive.values()):
            programs.append(program)
    if checks not in _ENCODINGS[key]:
        _ENCODINGS[key][checks] = _encode(program, Instrumentation(program, checks))
    return _ENCODINGS[key][checks]


def encodings(program: Program) -> list[Encoding]:
    """Every `Encoding` that has been made of `program`."""
    return list(_ENCODINGS[id(program)].values())


def live_programs() -> Iterator[Program]:
    """Every program that has been encoded and is still in use."""
    programs = (x.program() for each in _ENCODINGS.copy().values() for x in each.copy().values())
    return (program for program in programs if program is not None)


@collector_paused()
def _encode(program: Program, instrumentation: Instrumentation) -> Encoding:
    tiles = auto_accumulate_tiles(program)
    is_serial = instrumentation.checks.races  # The detector follows one order of events.
    found = [tasks.ParallelPlan() if is_serial else tasks.find(b, tiles) for b in program.cores]
    lifetimes = list(map(tasks.ParallelPlan.extend_shared_lifetimes, found, program.lifetimes))
    memory = plan(program, lifetimes, tiles, {key for each in found for key in each.private})

    skip_fill = footprints.fully_overwritten(program)
    persistent = [tensor for tensor in memory.persistent if tensor.id not in skip_fill]
    skip_fill |= {tensor.id for tensor in (*program.inputs, *persistent)}
    shared = Numbering()
    cores = [
        CoreFlattener(i, shared, memory, lives, skip_fill, each.regions, instrumentation)
        for i, (lives, each) in enumerate(zip(lifetimes, found, strict=True))
    ]
    for tensor in persistent:  # The first core runs first.
        cores[0].initialize(tensor, _KERNEL_START)
    for core, block in zip(cores, program.cores, strict=True):
        core.block(block)
    independent = not is_serial and tasks.has_independent_lanes(program)
    code = [core.ops for core in cores]
    data, digest = wire.serialize(program.name, memory, code, independent_lanes=independent)
    return Encoding(
        weakref.ref(program),
        data,
        digest,
        memory.buffers,
        [core.instructions for core in cores],
        list(shared.exchanges),
        None if any(core.has_dynamic_collective for core in cores) else _exchange_order(cores),
        list(shared.rank_queries),
        list(instrumentation.sources),
    )


def _exchange_order(cores: list[CoreFlattener]) -> list[int]:
    """Cores meet at each collective, and go through it in turn unless it is one they share."""
    exchange_order = []
    for first, *others in zip(*(core.collectives for core in cores), strict=False):
        own = [op for op in others if not op["sharing"] or op["sharing"] != first["sharing"]]
        exchange_order += [op["exchange"] for op in (first, *own)]
    return exchange_order
