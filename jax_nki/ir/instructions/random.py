"""Random numbers. The vector and gpsimd engines each keep a generator for every partition."""

from jax_nki.ir import dtypes, enums
from jax_nki.ir.derivatives.decomposing import Decomposing
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import engine
from jax_nki.ir.findings import Findings, invalid, needs_generation, unsupported
from jax_nki.ir.instructions import rules
from jax_nki.ir.kinds import In, InOrNumber, Out, SbufIn
from jax_nki.ir.spec import instruction
from jax_nki.ir.statements import Instruction
from jax_nki.ir.values import View


def _state_rules(unit: enums.engine, **state: View) -> Findings:
    (view,) = state.values()
    is_vector = unit is engine.vector
    yield needs_generation(4 if is_vector else 3, f"the state of the {unit.name} generator")
    yield from rules.engine_in(unit, "gpsimd vector", **state)
    yield from rules.tile_of(view.rows, 24 if is_vector else 6, **state)
    yield from rules.dtype_in((dtypes.uint32,), **state)


@instruction(engine.vector, effects=Effect.HIDDEN_STATE)
def rng(dst: Out, engine: enums.engine = engine.vector) -> Findings:
    """Fills an integer tile with random bits."""
    if not dst.dtype.is_integer:
        yield invalid(f"dst is {dst.dtype}; fill an integer tile and scale it, or use nl.rand")
    yield from rules.engine_in(engine, "vector gpsimd", dst=dst)
    if engine is enums.engine.gpsimd:
        yield needs_generation(3, "random numbers on gpsimd")


@instruction(engine.vector, effects=Effect.HIDDEN_STATE)
def rand2(dst: Out, min: InOrNumber, max: InOrNumber) -> Findings:
    """Fills `dst` with numbers drawn uniformly from `min` to `max`."""
    yield needs_generation(4, "rand2")
    yield from rules.tile_of(dst.rows, 1, min=min, max=max)
    yield from rules.dtype_in((dtypes.float32,), min=min, max=max)
    if not isinstance(min, View) and not isinstance(max, View) and not min < max:
        yield unsupported(f"min is {min} and max is {max}; make min the smaller")


@instruction(engine.vector, effects=Effect.HIDDEN_STATE)
def dropout(dst: Out, data: In, prob: InOrNumber) -> Findings:
    """Zeroes each element with probability `prob`. The others are not scaled."""
    yield from rules.same_tile(dst=dst, data=data)
    yield from rules.same_dtype(dst=dst, data=data)
    yield from rules.tile_of(data.rows, 1, prob=prob)
    yield from rules.dtype_in(
        (dtypes.float32,) if data.dtype.is_integer else rules.FLOATS, prob=prob
    )


@dropout.define_decomposition
def _as_mask(at: Decomposing, call: Instruction) -> bool:
    """Drops ones instead, so that a tangent can be masked as its value was."""
    e, data = at.emitter, call.view("data")
    if data.dtype.is_integer:
        return False
    ones, mask = e.full(data.shape, 1.0, data.dtype), e.allocate(data.shape, data.dtype)
    e.emit("dropout", mask, ones, call.arguments["prob"])
    e.copy(call.view("dst"), e.select(mask, data))
    return True


dropout.define_jvp(lambda d, **_: None)  # The mask is constant between steps of `prob`.


@instruction(engine.vector, effects=Effect.HIDDEN_STATE)
def set_rng_seed(src_seeds: In) -> Findings:
    """Seeds the vector engine's generators from one 32-bit value."""
    yield from rules.tile_of(1, 1, src_seeds=src_seeds)
    yield from rules.dtype_in((dtypes.uint32, dtypes.int32, dtypes.float32), src_seeds=src_seeds)


@instruction(engine.gpsimd, effects=Effect.HIDDEN_STATE)
def rand_set_state(src_seeds: SbufIn, engine: enums.engine = engine.gpsimd) -> Findings:
    """Sets each partition's generator: 6 words on gpsimd, or 24 on the vector engine."""
    yield from _state_rules(engine, src_seeds=src_seeds)


@instruction(engine.gpsimd, effects=Effect.HIDDEN_STATE)
def rand_get_state(dst: Out, engine: enums.engine = engine.gpsimd) -> Findings:
    """Stores each partition's generator, for `rand_set_state` to resume."""
    yield from _state_rules(engine, dst=dst)
