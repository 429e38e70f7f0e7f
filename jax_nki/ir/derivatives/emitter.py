"""Appends instructions to a block, placing their operands where the chip's rules need them."""

from __future__ import annotations

import collections
import contextlib
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from jax_nki.ir import dtypes, enums, views
from jax_nki.ir.chips import MOVING_COLUMNS, PARTITIONS, Target
from jax_nki.ir.dtypes import DType, float32
from jax_nki.ir.enums import PRIVATE_HBM, PSUM, SBUF, MemoryRegion, engine
from jax_nki.ir.errors import Location
from jax_nki.ir.kinds import Access
from jax_nki.ir.operators import Operator
from jax_nki.ir.spec import SPECS
from jax_nki.ir.statements import Allocate, Block, Instruction, Statement
from jax_nki.ir.values import Register, RegisterKind, Shape, Tensor, View

_STAGED_COLUMNS = 4096  # A wider buffer goes in HBM.
_FILL_COLUMNS = 512


class Emitter:
    """Builds one core's statements. Its arithmetic gives float32 tiles in the first partitions.

    Attributes:
      location: The user's line, to which new statements are attributed.
      blocks: The open blocks, outermost first. Statements go to the last.
      ids: Numbers new tensors and registers. The cores share it.
    """

    def __init__(self, target: Target, ids: Iterator[int], location: Location) -> None:
        self.target, self.ids, self.location = target, ids, location
        self.blocks: list[Block] = [[]]
        self._versions: dict[int, int] = collections.defaultdict(int)
        self._reusable: dict[Hashable, tuple[Block, View]] = {}

    @contextlib.contextmanager
    def within(self, blocks: list[Block]) -> Iterator[None]:
        """Sends statements to the end of the last of `blocks`, for a while."""
        outer, self.blocks = self.blocks, blocks
        yield
        self.blocks = outer

    @contextlib.contextmanager
    def apart(self) -> Iterator[Block]:
        """Collects statements in a new block, which the caller then puts somewhere."""
        with self.within([[]]):
            yield self.blocks[0]

    def nested(self, block: Block) -> contextlib.AbstractContextManager[None]:
        return self.within([*self.blocks, block])

    def hoisted(self, depth: int) -> contextlib.AbstractContextManager[None]:
        """Goes back to an enclosing block. A loop is appended to that only once it is complete."""
        return self.within(self.blocks[: depth + 1])

    def append(self, statement: Statement) -> None:
        if type(statement) is Instruction:
            for view, access in statement.accesses:
                if access is not Access.READ:
                    self._versions[view.tensor.id] += 1
        elif statement.blocks:
            self._reusable.clear()
        self.blocks[-1].append(statement)

    def emit(self, name: str, /, *args: Any, **kwargs: Any) -> Instruction:
        """Appends a call of the instruction `name`. Arguments are as a program holds them."""
        spec = SPECS[name]
        call = Instruction(self.location, spec, spec.with_defaults(args, kwargs))
        self.append(call)
        return call

    def reusing(self, purpose: Hashable, source: View | None, make: Callable[[], View]) -> View:
        """`make()`, unless this block has made the same of `source` since that was written."""
        key: Hashable = purpose, id(self.blocks[-1])
        if source is not None:
            key = key, views.identity(source), self._versions[source.tensor.id]
        if key not in self._reusable:
            self._reusable[key] = self.blocks[-1], make()  # Holding the block keeps its id unique.
        return self._reusable[key][1]

    def allocate(self, shape: Shape, dtype: DType = float32, space: MemoryRegion = SBUF) -> View:
        number = next(self.ids)
        name = f"derived_{number}" if space in enums.HBM else ""  # A collective needs one.
        tensor = Tensor(number, shape, dtype, space, name)
        self.blocks[-1].append(Allocate(self.location, tensor))
        return tensor.whole()

    def allocate_beside(self, view: View) -> View:
        """A tile in SBUF like `view`, in the same partitions, since operands must start alike."""
        top = view.first_partition if views.suits_engines(view) else 0
        tile = self.allocate((top + view.rows, *view.shape[1:]), view.dtype)
        return views.sliced(tile, 0, top, top + view.rows)

    def buffer(self, shape: Shape, dtype: DType = float32) -> View:
        """A tensor of any shape: in SBUF if it makes a small tile."""
        fits = len(shape) > 1 and shape[0] <= PARTITIONS
        is_small = fits and math.prod(shape[1:]) <= _STAGED_COLUMNS
        return self.allocate(shape, dtype, SBUF if is_small else PRIVATE_HBM)

    def register(self, call: Instruction, dtype: DType, kind: RegisterKind) -> Register:
        """Gives a call a new register as its result."""
        call.result = Register(next(self.ids), dtype, kind)
        return call.result

    def load_register(self, cell: View, is_virtual: bool) -> Register:
        if not is_virtual:
            return self.register(self.emit("scalar_load", cell), cell.dtype, RegisterKind.SCALAR)
        register = self.register(self.emit("register_alloc"), dtypes.int32, RegisterKind.VIRTUAL)
        self.emit("register_load", register, cell)
        return register

    def copy(self, dst: View, src: View, *, skips: bool = False) -> View:
        """Copies and casts between any memories. With `skips`, rows out of bounds are dropped."""
        is_alike = (dst.rows, dst.size) == (src.rows, src.size)
        is_indexed = dst.index is not None or src.index is not None
        if is_alike and views.suits_engines(dst) and views.suits_engines(src):
            if not (skips and is_indexed):
                self.emit("tensor_copy", dst, src)
                return dst
        elif src.space is PSUM:
            src = self.duplicate(src)
        options: dict[str, Any] = {}
        if is_indexed:
            options["dge_mode"] = enums.dge_mode.swdge
            options["oob_mode"] = enums.oob_mode.skip if skips else enums.oob_mode.error
        self.emit("dma_copy", dst, src, **options)
        return dst

    def duplicate(self, view: View, dtype: DType | None = None) -> View:
        """A copy in a new tile."""
        shape = view.shape if len(view.shape) > 1 else (view.rows, 1)
        return self.copy(self.allocate(shape, dtype or view.dtype), view)

    def fill(self, dst: View, value: float = 0.0, *, skips: bool = False) -> View:
        if dst.index is None and views.suits_engines(dst):
            self.emit("memset", dst, value)
            return dst
        rows = dst.rows if dst.rows <= PARTITIONS else math.gcd(dst.size, PARTITIONS)
        width = dst.size // rows
        columns = width if width <= _FILL_COLUMNS else math.gcd(width, _FILL_COLUMNS)
        shape = (rows, columns)
        tile = self.reusing(
            (shape, dst.dtype, value), None, lambda: self.full(shape, value, dst.dtype)
        )
        if columns < width:
            tile = views.with_dims(tile, (rows, width // columns, columns), (columns, 0, 1))
        return self.copy(dst, tile, skips=skips)

    def full(self, shape: Shape, value: float, dtype: DType = float32) -> View:
        return self.fill(self.allocate(shape, dtype), value)

    def iota(self, rows: int, columns: int, dtype: DType = float32, step: int = 1) -> View:
        """The number of each column, counting from the first, or with `step=-1` from the last."""

        def make() -> View:
            tile = self.allocate((rows, columns), dtype)
            self.emit("iota", tile, ((step, columns),), offset=(columns - 1) * (step < 0))
            return tile

        return self.reusing(("iota", rows, columns, dtype, step), None, make)

    def operand(self, view: View) -> View:
        """The view, or a copy of it, in the first partitions and with a static address."""
        is_ready = view.index is None and views.suits_engines(view) and not view.first_partition
        return view if is_ready else self.duplicate(view)

    def in_sbuf(self, view: View, dtype: DType | None = None) -> View:
        """As `operand`, but not in PSUM, and cast if `dtype` is given."""
        view = self.operand(view)
        if view.space is SBUF and (dtype is None or dtype is view.dtype):
            return view
        return self.reusing(dtype, view, lambda: self._evict(view, dtype or view.dtype))

    def _evict(self, view: View, dtype: DType) -> View:
        """Copies on the scalar engine, since derivatives keep the vector engine the busiest."""
        tile = self.allocate(view.shape, dtype)
        is_allowed = self.target.chip.generation >= 3 and not view.dtype.is_integer
        self.emit("tensor_copy", tile, view, engine.scalar if is_allowed else engine.unknown)
        return tile

    def shaped(self, view: View, shape: Shape) -> View:
        """The same elements in order under `shape`, copied if no view of them has that."""
        if (result := views.reshaped(view, shape)) is not None:
            return result
        is_tile = view.tensor.on_chip and view.rows == shape[0]
        return self.copy((self.allocate if is_tile else self.buffer)(shape, view.dtype), view)

    def flat(self, view: View) -> View:
        return self.shaped(self.operand(view), (view.rows, view.columns))

    def binary(self, op: str, x: View | float, y: View | float) -> View:
        """`op(x, y)`, where either may be a number, or one column that stands for all."""
        reverse = not isinstance(x, View) or (isinstance(y, View) and x.columns < y.columns)
        data, other = (y, x) if reverse else (x, y)
        assert isinstance(data, View)
        data = self.in_sbuf(data) if op == "power" else self.operand(data)
        if isinstance(other, View) and other.columns == data.columns:
            avoids_psum = op == "power" or data.space is PSUM
            other = self.in_sbuf(other) if avoids_psum else self.operand(other)
            result = self.allocate((data.rows, data.columns))
            self.emit("tensor_tensor", result, data, other, Operator(op))
            return result
        other = self.in_sbuf(other, float32) if isinstance(other, View) else other
        result = self.allocate((data.rows, data.columns))
        self.emit("tensor_scalar", result, data, Operator(op), other, reverse)
        return result

    def activation(
        self, op: str, x: View, scale: View | float = 1.0, bias: View | float | None = None
    ) -> View:
        """`op(x * scale + bias)`."""
        x = self.operand(x)
        scale = self.in_sbuf(scale, float32) if isinstance(scale, View) else scale
        bias = self.in_sbuf(bias, float32) if isinstance(bias, View) else bias
        if bias is not None and self.target.chip.generation < 3:  # It takes few kinds of bias.
            x, scale, bias = self.binary("add", self.binary("multiply", x, scale), bias), 1.0, None
        result = self.allocate((x.rows, x.columns))
        self.emit("activation", result, Operator(op), x, bias, scale)
        return result

    def unary(self, name: str, x: View) -> View:
        """Applies `reciprocal`, or one of the functions of `nki.language`."""
        x = self.in_sbuf(x)
        result = self.allocate(x.shape)
        self.emit(name, result, x, *[float32] * SPECS[name].returns_tile)
        return result

    def reduce(self, op: str, x: View, groups: int = 1) -> View:
        """Reduces each partition, or each of `groups` equal runs of it."""
        x = self.operand(x)
        if groups > 1:
            x = self.shaped(x, (x.rows, groups, x.columns // groups))
        result = self.allocate((x.rows, groups))
        axes = tuple(range(1 + (groups > 1), len(x.shape)))
        self.emit("tensor_reduce", result, Operator(op), x, axes)
        return result

    def spread(self, x: View, length: int) -> View:
        """Repeats each element of a partition `length` times."""
        x = self.flat(x)
        if x.columns == 1:
            return views.broadcast(x, length)
        return views.with_dims(x, (*x.shape, length), (*x.strides, 0))

    def reduce_rows(self, op: str, x: View) -> View:
        x, result = self.in_sbuf(x), self.allocate((1, x.columns))
        self.emit("tensor_partition_reduce", result, Operator(op), x)
        return result

    def spread_rows(self, row: View, rows: int) -> View:
        """Repeats one partition, through HBM, from where a DMA can read it many times."""
        stored = self.copy(self.allocate((1, row.size), space=PRIVATE_HBM), row)
        return self.duplicate(views.with_dims(stored, (rows, row.size), (0, 1)))

    def select(self, mask: View, x: View) -> View:
        """`x` where `mask` is nonzero, and elsewhere 0 even if `x` is not finite."""
        mask, x = self.operand(mask), self.operand(x)
        x = x if x.columns == mask.columns else views.broadcast(x, mask.columns)
        flags = self.allocate((mask.rows, mask.columns), dtypes.uint8)
        self.emit("tensor_scalar", flags, mask, Operator("not_equal"), 0.0)
        result = self.full(flags.shape, 0.0, x.dtype)
        self.emit("tensor_copy_predicated", result, x, flags)
        return result

    def gather(self, x: View, positions: View) -> View:
        """`x[p, positions[p, i]]`."""
        x, positions = self.in_sbuf(x), self.in_sbuf(positions, dtypes.uint32)
        result = self.allocate((x.rows, positions.columns), x.dtype)
        self.emit("nc_n_gather", result, x, positions)
        return result

    def transpose(self, x: View) -> View:
        """Transposes a tile of at most 128 columns."""
        x = self.in_sbuf(x)

        def make() -> View:
            dtype = x.dtype if self.target.chip.generation >= 3 else float32
            product = self.allocate((x.columns, x.rows), dtype, PSUM)
            self.emit("nc_transpose", product, x)
            return self._evict(product, x.dtype)

        return self.reusing("transpose", x, make)

    def matmul(self, factors: Sequence[tuple[View, View]], dtype: DType) -> View:
        """The sum of `a.T @ b` over the pairs, which are cast to `dtype`. It may be in PSUM."""
        pairs = [(self.in_sbuf(a, dtype), self.in_sbuf(b, dtype)) for a, b in factors]
        rows, columns = (each.columns for each in pairs[0])
        if columns > MOVING_COLUMNS:
            result, pairs = self.allocate((rows, columns)), [(a, self.flat(b)) for a, b in pairs]
            for left in range(0, columns, MOVING_COLUMNS):
                part = 1, left, left + MOVING_COLUMNS
                product = self.matmul([(a, views.sliced(b, *part)) for a, b in pairs], dtype)
                self.copy(views.sliced(result, *part), product)
            return result
        result = self.allocate((rows, columns), space=PSUM)
        for i, (a, b) in enumerate(pairs):
            self.emit("nc_matmul", result, a, b, accumulate=i > 0)
        return result
