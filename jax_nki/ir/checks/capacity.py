"""Whether what is live at once fits in SBUF, PSUM and HBM.

Every size here is a lower bound on what any placement needs, so nothing that could fit is refused.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jax_nki.ir.checks.limits import beyond_hbm
from jax_nki.ir.chips import PARTITIONS, PSUM_BANK_BYTES, PSUM_BYTES, Chip
from jax_nki.ir.enums import PSUM, SBUF, MemoryRegion
from jax_nki.ir.errors import Location
from jax_nki.ir.findings import Finding, Findings, hazard, invalid, unsupported
from jax_nki.ir.liveness import Lifetime, LiveRange, max_live
from jax_nki.ir.program import Program
from jax_nki.ir.statements import Block, ForLoop, Instruction, WhileLoop, walk
from jax_nki.ir.values import Tensor

# AWS's compiler spills what does not fit, and kernels that AWS runs need 1.44 times the SBUF and
# 1.5 times the PSUM. Up to this multiple of the capacity, an overflow is only a warning.
SPILLABLE = 1.5
# AWS documents that all a dynamic loop's tiles are live throughout it, yet its mixture-of-experts
# kernels fit only if the small tiles made in the body share space. Relying on that is a warning.
SMALL_TILE_BYTES = 32 << 10
_TILES_LISTED = 8


def check(program: Program, block: Block, lifetimes: dict[int, Lifetime]) -> Findings:
    chip, lives = program.target.chip, lifetimes.values()
    for space, size in ((SBUF, chip.sbuf_bytes), (PSUM, PSUM_BYTES)):
        tiles = [life for life in lives if life.tensor.space is space]
        yield from _Memory(space, size, chip, block).check(tiles)
    yield from _hbm(program, block, [life for life in lives if not life.tensor.on_chip])


def _hbm(program: Program, block: Block, lives: Sequence[Lifetime]) -> Findings:
    chip = program.target.chip
    persistent = {each.id: each for each in (*program.inputs, *(v.tensor for v in program.outputs))}
    ranges = [life.range for life in lives if life.tensor.id not in persistent]
    scratch, at = max_live(ranges, [live.life.tensor.nbytes for live in ranges])
    total = scratch + sum(tensor.nbytes for tensor in persistent.values())
    if total > chip.hbm_bytes and block:
        message = f"the kernel's tensors take {beyond_hbm(total, chip)}"
        yield invalid(message).at(list(walk(block))[at].location)


class _Memory:
    """One core's SBUF or PSUM, of `size` bytes a partition."""

    def __init__(self, space: MemoryRegion, size: int, chip: Chip, block: Block) -> None:
        self.space, self.size, self.chip, self.block = space, size, chip, block

    def check(self, lives: Sequence[Lifetime]) -> Findings:
        for life in lives:
            tile = life.tensor
            top, left = tile.address or (0, 0)
            outside = min(top, left) < 0 or top + tile.shape[0] > PARTITIONS
            if left + tile.partition_bytes > self.size or (tile.address and outside):
                yield unsupported(self._too_large(tile)).at(self._lines()[life.allocated])
                return
        usable = self.chip.usable_sbuf_bytes
        for life in lives:
            if life.tensor.partition_bytes > usable:
                yield hazard(
                    f"{life.tensor} takes {life.tensor.partition_bytes:,} bytes a partition, but "
                    f"AWS's compiler leaves a kernel only {usable:,}; split it into smaller tiles"
                ).at(self._lines()[life.allocated])
        with_reuse = [life.range_with_reuse for life in lives]
        ranges = with_reuse if self.space is PSUM else [life.range for life in lives]
        at_most = [max(x.tensor.partition_bytes, self._exclusive(x.tensor)) for x in lives]
        if max_live(ranges, at_most)[0] > self.size:
            findings = itertools.chain(
                self._unspillable([x for x in ranges if not _is_small_local(x.life)], unsupported),
                self._unspillable(with_reuse, unsupported),
                self._spilling(with_reuse),
                self._unspillable(ranges, hazard),
            )
            yield from itertools.islice(findings, 1)

    def _until_last_write(self, live: LiveRange) -> LiveRange:
        """Ends a PSUM tile's range at its last write, since AWS's compiler can then spill it."""
        if self.space is PSUM and live.last == live.life.last_use:
            return live._replace(last=max(live.first, live.life.last_write))
        return live

    def _spilling(self, ranges: Sequence[LiveRange]) -> Findings:
        needed, at, tiles = self._worst(ranges)
        if needed > self.size:
            remedy = "use smaller tiles, or finish with some before starting on others"
            severity: Callable[[str], Finding] = unsupported
            at_least, _, _ = self._worst([*map(self._until_last_write, ranges)])
            if at_least <= self.size * SPILLABLE:
                severity = hazard
                remedy = "AWS's compiler will spill some, which is slow, so " + remedy
            message = self._message("the tiles live here", needed, tiles, remedy)
            yield severity(message).at(self._lines()[at])

    def _unspillable(
        self, ranges: Sequence[LiveRange], severity: Callable[[str], Finding]
    ) -> Findings:
        """Checks the tiles that must be on chip together: a loop's, and an instruction's."""
        by_id = {live.life.tensor.id: live for live in ranges}
        for start, end, touched in _unspillable_units(self.block):
            used = [by_id[key] for key in sorted(touched) if key in by_id]
            subject, remedy = "the tiles of this one instruction", "use smaller tiles"
            tiles = [live.life for live in used]
            if start < end:
                used = [x for x in used if self.space is SBUF or not x.life.is_in_body]
                subject = "the tiles that this dynamic loop touches, live throughout it,"
                remedy += ", or allocate fewer and reuse them"
                clipped = [LiveRange(x, max(a, start), min(b, end)) for x, a, b in used]
                _, _, tiles = self._worst(clipped)
            if (needed := self._needed(tiles)) > self.size:
                message = self._message(subject, needed, tiles, remedy)
                yield severity(message).at(self._lines()[start])

    def _worst(self, ranges: Sequence[LiveRange]) -> tuple[int, int, list[Lifetime]]:
        """The bytes needed, the position and the tiles, at the fullest point."""
        tensors = [live.life.tensor for live in ranges]
        measures = (
            [tile.nbytes for tile in tensors],
            [0 if tile.address else tile.nbytes for tile in tensors],
            [self._exclusive(tile) for tile in tensors],
        )
        candidates = []
        for at in {max_live(ranges, weights)[1] for weights in measures}:
            tiles = [life for life, first, last in ranges if first <= at <= last]
            candidates.append((self._needed(tiles), at, tiles))
        return max(candidates, key=lambda each: (each[0], -each[1]))

    def _needed(self, lives: Sequence[Lifetime]) -> int:
        """The fewest bytes a partition: short tiles may stack, and those with addresses overlap."""
        tiles = [life.tensor for life in lives]
        area = sum(tile.nbytes for tile in tiles if not tile.address)
        area += _covered([tile for tile in tiles if tile.address])
        return max(-(-area // PARTITIONS), sum(map(self._exclusive, tiles)))

    def _exclusive(self, tile: Tensor) -> int:
        """The bytes a partition that a tile needs to itself, if it is too tall to stack."""
        if tile.address or 2 * tile.shape[0] <= PARTITIONS:
            return 0
        if self.space is SBUF:
            return tile.partition_bytes
        banks, rest = divmod(tile.partition_bytes, PSUM_BANK_BYTES)
        return (banks + (2 * rest > PSUM_BANK_BYTES)) * PSUM_BANK_BYTES

    def _lines(self) -> list[Location]:
        return [statement.location for statement in walk(self.block)]

    def _amount(self, nbytes: int) -> str:
        banks = f" ({-(-nbytes // PSUM_BANK_BYTES)} banks)" if self.space is PSUM else ""
        return f"{nbytes:,} bytes{banks}"

    def _capacity(self) -> str:
        return f"{self.chip.name}'s {self.space.name.upper()} has {self._amount(self.size)}"

    def _too_large(self, tile: Tensor) -> str:
        size = f"{self._amount(tile.partition_bytes)} a partition"
        if tile.address is None:
            return f"{tile} takes {size}, but {self._capacity()}; split it into smaller tiles"
        return (
            f"{tile} takes {size} at address {tile.address}, but {self._capacity()} in each of "
            f"{PARTITIONS} partitions; move it, or leave out address="
        )

    def _message(self, subject: str, needed: int, lives: Iterable[Lifetime], remedy: str) -> str:
        lines = self._lines()
        alike = collections.Counter(
            (life.tensor.partition_bytes, str(life.tensor), lines[life.allocated]) for life in lives
        )
        rows = sorted(alike.items(), key=lambda row: -row[0][0] * row[1])
        listed = [
            f"  {count} x {tile}, {nbytes:,} bytes a partition, from {line}"
            for (nbytes, tile, line), count in rows[:_TILES_LISTED]
        ]
        if others := sum(count for _, count in rows[_TILES_LISTED:]):
            listed.append(f"  and {others} more")
        heading = f"{subject} need {self._amount(needed)} a partition, but {self._capacity()}"
        return "\n".join([f"{heading}; {remedy}:", *listed])


def _is_small_local(life: Lifetime) -> bool:
    return life.is_in_body and life.tensor.partition_bytes <= SMALL_TILE_BYTES


def _covered(placed: Sequence[Tensor]) -> int:
    """How many bytes lie under at least one of these tiles, which have addresses."""
    boxes = sorted(
        (left, left + tile.partition_bytes, top, top + tile.shape[0])
        for tile in placed
        for top, left in [tile.address or (0, 0)]
    )
    edges = sorted({edge for box in boxes for edge in box[2:]})
    total = 0
    for top, bottom in itertools.pairwise(edges):
        reached = 0
        for left, right, first_row, end_row in boxes:
            if first_row <= top < end_row and right > reached:
                total += (right - max(left, reached)) * (bottom - top)
                reached = right
    return total


def _unspillable_units(block: Block) -> Iterator[tuple[int, int, set[int]]]:
    """Each outermost dynamic loop, and each instruction outside one.

    Yields its first and last positions, and the ids of the tensors that it touches.
    """
    statements = enumerate(walk(block))
    for start, statement in statements:
        inside = [statement]
        if isinstance(statement, ForLoop | WhileLoop):
            inside += (next(statements)[1] for _ in walk(statement.body))
        calls = (each for each in inside if isinstance(each, Instruction))
        touched = {view.tensor.id for each in calls for view, _ in each.accesses}
        if touched:
            yield start, start + len(inside) - 1, touched
