"""Applies each instruction's rule in turn, following which elements have a tangent by then."""

import dataclasses
from collections.abc import Iterator, Sequence

from jax_nki.ir import views
from jax_nki.ir.derivatives.linearization import (
    Assignment,
    Exchange,
    Linearization,
    float_type,
    refuse,
)
from jax_nki.ir.dtypes import DType
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import SHARED_HBM
from jax_nki.ir.errors import KernelError
from jax_nki.ir.kinds import Access
from jax_nki.ir.program import Program
from jax_nki.ir.regions import EVERYWHERE, Areas, region
from jax_nki.ir.statements import Allocate, Block, IfElse, Instruction, Statement, walk
from jax_nki.ir.transforms.activity import REGISTERS, Activity, Key
from jax_nki.ir.transforms.rewriting import calls, written
from jax_nki.ir.values import View


@dataclasses.dataclass(slots=True)
class Step:
    """A statement and its derivative.

    Attributes:
      assignments: The tangents of its results, all from those that its operands had before.
      reads: The operands whose tangents it may use.
      blocks: The steps of a loop's body, or of each branch.
    """

    statement: Statement
    assignments: Sequence[Assignment] = ()
    reads: Sequence[View] = ()
    exchange: Exchange | None = None
    blocks: Sequence[list["Step"]] = ()

    @property
    def writes(self) -> Sequence[View]:
        return self.exchange.destinations if self.exchange else [x.dst for x in self.assignments]


def all_steps(steps: Sequence[Step]) -> Iterator[Step]:
    for step in steps:
        yield step
        for inner in step.blocks:
            yield from all_steps(inner)


def key_of(view: View) -> Key:
    dtype = float_type(view.dtype)
    assert dtype is not None
    return view.tensor.id, dtype


def linearize(
    program: Program, core: int, activity: Activity, varied: Sequence[bool]
) -> list[Step]:
    """The steps of one core of a normalized program, given which of its inputs vary."""
    linearizer = _Linearizer(program, activity)
    for tensor, has_tangent in zip(program.inputs, varied, strict=True):
        if has_tangent:
            linearizer.varied[key_of(tensor.whole())] = EVERYWHERE
    for other in (block for i, block in enumerate(program.cores) if i != core):
        stores = (view for call in calls(other) for view in written(call))
        linearizer.foreign = {view.tensor.id for view in stores if view.space is SHARED_HBM}
    steps = linearizer.steps(program.cores[core])
    for view in (each for each in program.outputs if not each.dtype.is_integer):
        try:
            Linearization(linearizer.varying).tangent(view)
        except KernelError as error:
            raise KernelError(f"as it returns {view}, {error.problem}", program.name) from None
    return steps


class _Linearizer:
    """Goes forward over one core's block.

    Attributes:
      varied: The elements that may have a tangent now, by `Key`.
      foreign: The tensors that the other core writes, at times that this one cannot know.
    """

    def __init__(self, program: Program, activity: Activity) -> None:
        self._name, self._activity, self._types = program.name, activity, activity.types
        self.varied = Areas()
        self.foreign: set[int] = set()

    def varying(self, view: View) -> list[DType]:
        key = view.tensor.id
        if (types := self._types.get(key)) is None or key in self.foreign:
            return types or []
        reached = region(view)
        return [dtype for dtype in types if self.varied[key, dtype].overlaps(reached)]

    def steps(self, block: Block) -> list[Step]:
        return [self._step(each) for each in block]

    def _step(self, statement: Statement) -> Step:
        if isinstance(statement, Instruction):
            try:
                return self._instruction(statement)
            except KernelError as error:
                problem = f"{statement.spec.name}: {error.problem}"
                raise KernelError(problem, self._name, statement.location) from None
        if not statement.blocks:
            return Step(statement)
        if not isinstance(statement, IfElse):  # An earlier trip may have written anything.
            body = statement.blocks[0]
            local = {each.tensor.id for each in walk(body) if isinstance(each, Allocate)}
            for view in (view for call in calls(body) for view in written(call)):
                for dtype in (
                    self._types.get(view.tensor.id, ()) if view.tensor.id not in local else ()
                ):
                    self.varied[view.tensor.id, dtype] += region(view)
        before, after, blocks = self.varied, Areas(self.varied), []
        for inner in statement.blocks:
            self.varied = Areas(before)
            blocks.append(self.steps(inner))
            after.join(self.varied)
        self.varied = after
        return Step(statement, blocks=blocks)

    def _instruction(self, call: Instruction) -> Step:
        results = [view for view in written(call) if view.tensor.id in self._types]
        loads_bits = call.spec.name == "register_load" and REGISTERS in self._types
        is_exchange = id(call) in self._activity.exchanges
        if not (results or loads_bits or is_exchange):
            return Step(call)
        used = [view for _, kind, view in call.operands() if kind.access is not Access.WRITE]
        if call.has(Effect.AUTO_ACCUMULATE) or any(x is Access.UPDATE for _, x in call.accesses):
            used += results
        d, operands = Linearization(self.varying), [view for view in used if self.varying(view)]
        if any(view.is_indirect or view.run_time_dims for view in operands + results):
            refuse(
                "a view made by .indirect(), or with a run-time stride or count, has no derivative"
            )
        # A number that is cast to an integer has no tangent, but a float's bits still matter.
        are_numbers = all(self.varying(view) == [float_type(view.dtype)] for view in operands)
        is_discrete = are_numbers and results and all(view.dtype.is_integer for view in results)
        if is_exchange or (operands and not is_discrete):
            if call.spec.jvp is None:
                refuse("it has no derivative")
            call.spec.jvp(d, **call.arguments)
        if d.exchange is not None:
            for view in d.exchange.destinations:
                self.varied[key_of(view)] += region(view)
            sources = [view for each in d.exchange.sources for view in each]
            return Step(call, reads=sources, exchange=d.exchange)
        assignments = [
            x for x in d.assignments if key_of(x.dst)[1] in self._types.get(x.dst.tensor.id, ())
        ]
        assignments += [Assignment(view, None) for each in results for view in self._unset(each, d)]
        for dst, tangent in assignments:
            key, reached = key_of(dst), region(dst)
            self.varied[key] = (
                self.varied[key] - reached if tangent is None else self.varied[key] + reached
            )
        return Step(call, assignments, d.reads)

    def _unset(self, result: View, d: Linearization) -> Iterator[View]:
        """Yields a result under each type of float for which its rule gave it no tangent."""
        for dtype in self._types[result.tensor.id]:
            view = result if float_type(result.dtype) is dtype else views.retyped(result, dtype)
            if view is None and dtype in self.varying(result):
                refuse(
                    f"it overwrites parts of {dtype} values as {result.dtype}", "write whole ones"
                )
            if view is not None and all(view != each.dst for each in d.assignments):
                yield view
