"""Reverse mode: a forward sweep that leaves residuals, and then the transpose of each step."""

import functools
import itertools
from collections.abc import Sequence

from jax_nki.ir import dtypes, views
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.derivatives.expressions import Evaluation
from jax_nki.ir.derivatives.linearization import Exchange
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PRIVATE_HBM, SBUF, SHARED_HBM
from jax_nki.ir.program import Program
from jax_nki.ir.regions import EVERYWHERE, Areas, region
from jax_nki.ir.statements import Block, IfElse, Instruction
from jax_nki.ir.transforms import assembly, ordering, rewriting, scatter
from jax_nki.ir.transforms.activity import Activity
from jax_nki.ir.transforms.cotangents import Cotangents
from jax_nki.ir.transforms.linearize import Step, all_steps, key_of, linearize
from jax_nki.ir.transforms.normalize import normalized
from jax_nki.ir.transforms.residuals import Residuals
from jax_nki.ir.transforms.shadows import Shadows
from jax_nki.ir.values import Shape, Tensor, View


def vjp(
    program: Program, varied: Sequence[bool], seeded: Sequence[bool], max_steps: int | None
) -> Program:
    """Maps the inputs, and then the cotangents of the outputs `seeded`, to those of the `varied`.

    If `max_steps` bounds a loop, there is one more output, which is nonzero if that ran longer.

    Raises:
      KernelError: An instruction on the way has no derivative, or a loop needs `max_steps`.
    """
    ids, are_alike = rewriting.fresh_ids(program), ordering.are_cores_alike(program)
    program = normalized(program, ids)
    activity, cores = Activity(program, varied, seeded), assembly.emitters(program, ids)
    steps = [linearize(program, core, activity, varied) for core in range(len(cores))]
    cotangents, seeds, outputs = Cotangents(steps), [], []
    for view in itertools.compress(program.outputs, seeded):
        seeds.append(Tensor(next(ids), view.shape, key_of(view)[1], SHARED_HBM))
        cotangents.of(view).seeds.append(seeds[-1])
    for tensor in itertools.compress(program.inputs, varied):
        outputs.append(Tensor(next(ids), tensor.shape, tensor.dtype, SHARED_HBM).whole())
        cotangents.of(tensor.whole()).gradient = outputs[-1].tensor
    for each in cotangents.values():
        each.place(cores[0], are_alike)

    shared = _SharedCollectives(steps)
    sweeps = [
        _Sweep(
            e, core, steps[core], Residuals(e, program, steps[core], max_steps), cotangents, shared
        )
        for core, e in enumerate(cores)
    ]
    backward = [each.run() for each in sweeps]
    if contested := {x.tensors[0].id: x.tensors[0] for x in cotangents.values() if x.is_contested}:
        backward = ordering.ordered(backward, contested, cores, program.name)
    for each in cotangents.values():
        each.begin(cores)
    for e, sweep, block in zip(cores, sweeps, backward, strict=True):
        e.blocks[0] += sweep.residuals.forward_sweep() + block
    for each in cotangents.values():
        each.end(cores)
    outputs += _overflow(sweeps, cores)
    return assembly.finish(program, "vjp", seeds, outputs, [e.blocks[0] for e in cores], cores)


def _overflow(sweeps: Sequence["_Sweep"], cores: Sequence[Emitter]) -> list[View]:
    cells = [[x.overflow for x in each.residuals.tapes.values() if x.overflow] for each in sweeps]
    if not any(cells):
        return []
    flags = cores[0].allocate((len(cores), 1), space=SHARED_HBM)
    for core, e in enumerate(cores):
        total = functools.reduce(
            functools.partial(e.binary, "add"), cells[core], e.full((1, 1), 0.0)
        )
        e.copy(views.sliced(flags, 0, core, core + 1), total)
    return [flags]


class _SharedCollectives:
    """The collectives that have buffers in shared HBM at LNC2, by the `id` of each core's call.

    Attributes:
      tensors: One of those buffers, on which the cores can wait for each other.
      buffers: If both cores make the very same call, it happens only once, and so does its
        transpose. These are the buffers of that, which core 0 allocates.
    """

    def __init__(self, cores: Sequence[Sequence[Step]]) -> None:
        self.tensors: dict[int, Tensor] = {}
        self.buffers: dict[int, list[View]] = {}
        calls = [[x.statement for x in all_steps(each) if x.exchange] for each in cores]
        for pair in zip(*calls, strict=False) if len(cores) > 1 else ():
            operands = (view for call in rewriting.calls(pair) for view, _ in call.accesses)
            if shared := [view.tensor for view in operands if view.space is SHARED_HBM]:
                self.tensors |= dict.fromkeys(map(id, pair), shared[0])
            if ordering.is_shared_collective(pair[0]) and pair[0] == pair[1]:
                self.buffers[id(pair[0])] = self.buffers[id(pair[1])] = []


class _Sweep:
    """One core's backward sweep. It follows which cotangents may be nonzero, and skips the rest."""

    def __init__(
        self,
        e: Emitter,
        core: int,
        steps: Sequence[Step],
        residuals: Residuals,
        in_hbm: Cotangents,
        shared: _SharedCollectives,
    ) -> None:
        self._e, self._core, self._steps = e, core, steps
        self._in_hbm, self._shared = in_hbm, shared
        self.residuals = residuals
        tensors = {key: each.tensors[core] for key, each in in_hbm.items()}
        self._shadows = Shadows(e, steps, tensors, lambda _: dtypes.float32)
        self._nonzero = Areas(
            {k: EVERYWHERE for k, x in in_hbm.items() if x.seeds or x.is_contested}
        )
        self._time, self._skips = 0, False

    def run(self) -> Block:
        with self._e.apart() as block:
            self._reverse(self._steps)
        return block

    def _reverse(self, steps: Sequence[Step]) -> None:
        for step in reversed(steps):
            call = step.statement
            self._e.location = call.location
            if step.blocks:
                self._region(step)
            elif isinstance(call, Instruction) and call.has(Effect.BARRIER):
                if shared := [x.tensors[0] for x in self._in_hbm.values() if x.is_contested]:
                    self._e.emit("core_barrier", shared[0].whole(), (0, 1))
            elif isinstance(call, Instruction) and (step.exchange or step.assignments):
                self._time = self.residuals.start(step)
                self._skips = call.has(Effect.SKIPS_OUT_OF_BOUNDS)
                if step.exchange is not None:
                    self._exchange(call, step.exchange)
                else:
                    self._transpose(step)

    def _region(self, step: Step) -> None:
        e, statement, depth = self._e, step.statement, len(self._e.blocks)
        if not isinstance(statement, IfElse):  # A later trip may have added to anything.
            for view in (view for each in all_steps([step]) for view in each.reads):
                if self._shadows.depths.get(view.tensor.id, 0) < depth or not view.tensor.on_chip:
                    self._nonzero[key_of(view)] += region(view)
        before, after, blocks = self._nonzero, Areas(self._nonzero), []
        for inner in step.blocks:
            self._nonzero = Areas(before)
            with e.nested([]):
                self._reverse(inner)
                blocks.append(e.blocks[-1])
            after.join(self._nonzero)
        self._nonzero, e.location = after, statement.location
        if isinstance(statement, IfElse):
            condition = self.residuals.register(statement.condition, self.residuals.start(step))
            e.append(IfElse(e.location, condition, *blocks))
        else:
            saved = functools.partial(
                self.residuals.saved, point=self.residuals.after[id(statement)]
            )
            e.append(self.residuals.tapes[id(statement)].reversed(blocks[0], saved))

    def _transpose(self, step: Step) -> None:
        e, taken, seeds = self._e, [], []
        for i, (dst, tangent) in reversed(list(enumerate(step.assignments))):
            if not self._is_nonzero(dst):
                continue
            cotangent = tangent and self._take(dst)
            if any(_overlap(dst, earlier.dst) for earlier in step.assignments[:i]):
                cotangent = cotangent and self._detached(cotangent)
                self._clear(dst)
            else:
                taken.append((dst, cotangent))
            if tangent and cotangent:
                seeds.append((tangent, cotangent))
        at = Evaluation(e, lambda view: self.residuals.value(view, self._time))
        parts, in_place = at.backward(seeds), []
        for view, part in parts:
            if not any(_overlap(view, dst) for dst, _ in taken):
                self._add(view, part)
            else:
                in_place.append((view, part))
        if len(in_place) == 1 and scatter.is_plain(in_place[0][0]):
            # An instruction that adds to its destination leaves that cotangent as it is.
            unchanged = [x for x in taken if x[0] == in_place[0][0] and x[1] is in_place[0][1]]
            if unchanged:
                taken.remove(unchanged[0])
                in_place.clear()
        own = {self._shadows.view(dst).tensor.id for dst, _ in taken}
        in_place = [
            (x, self._detached(part) if part.tensor.id in own else part) for x, part in in_place
        ]
        for dst, _ in taken:
            self._clear(dst)
        for view, part in in_place:
            self._add(view, part)

    def _exchange(self, call: Instruction, exchange: Exchange) -> None:
        """Both cores and all ranks must take part, even if this one has only zeros to send."""
        e, buffers, count = self._e, self._shared.buffers.get(id(call)), itertools.count()
        space = SBUF if call.has(Effect.CORE_EXCHANGE) else PRIVATE_HBM

        def allocate(shape: Shape) -> View:
            if buffers is None:
                return e.allocate(shape, space=space)
            if self._core == 0:
                buffers.append(e.allocate(shape, space=SHARED_HBM))
            return buffers[next(count)]

        def fence(shared: Sequence[View]) -> None:
            for view in shared if buffers is not None else ():
                e.emit("core_barrier", view.tensor.whole(), (0, 1))

        def meet() -> None:
            """A collective comes after all that either core did before it, and before the rest."""
            if (tensor := self._shared.tensors.get(id(call))) is not None:
                e.emit("core_barrier", tensor.whole(), (0, 1))

        meet()
        owns = buffers is None or self._core == 0
        cotangents = [allocate(view.shape) for view in exchange.destinations]
        for view, buffer in zip(exchange.destinations, cotangents, strict=True) if owns else ():
            if self._is_nonzero(view):
                e.copy(buffer, self._take(view))
                self._clear(view)
            else:
                e.fill(buffer)
        fence(cotangents)
        returned = exchange.transpose(e, cotangents, allocate)
        fence(returned)
        for sources, part in zip(exchange.sources, returned, strict=True) if owns else ():
            for view in sources:
                self._add(view, part)
        meet()

    def _detached(self, view: View) -> View:
        return self._e.copy(self._e.buffer(view.shape, view.dtype), view)

    def _is_nonzero(self, view: View) -> bool:
        return self._nonzero[key_of(view)].overlaps(region(view))

    def _shadow(self, view: View, *, reads: bool) -> View:
        """The cotangent of a view, which is about to be read, or else overwritten."""
        if not view.tensor.on_chip:
            home, reached = self._in_hbm.of(view), region(view)
            if reads:
                home.needs_zeros |= not home.stored[self._core].covers(reached)
            elif reached.is_exact and len(self._e.blocks) == 1:
                home.stored[self._core] += reached
        return self._shadows.view(self.residuals.address(view, self._time))

    def _take(self, dst: View) -> View:
        return scatter.take(self._e, self._shadow(dst, reads=True), self._skips)

    def _clear(self, dst: View) -> None:
        home = None if dst.tensor.on_chip else self._in_hbm.of(dst)
        if home is None or not home.is_read_only:
            self._e.fill(self._shadow(dst, reads=False), skips=self._skips)
        if home is None or not home.is_contested:
            self._nonzero[key_of(dst)] -= region(dst)

    def _add(self, view: View, part: View) -> None:
        if self._is_nonzero(view) or not scatter.is_plain(view):
            scatter.add(self._e, self._shadow(view, reads=True), part, self._skips)
        else:
            self._e.copy(self._shadow(view, reads=False), part, skips=self._skips)
        self._nonzero[key_of(view)] += region(view)


def _overlap(a: View, b: View) -> bool:
    return key_of(a) == key_of(b) and region(a).overlaps(region(b))
