"""Makes a derived program fit the chip, by keeping elsewhere the tiles that it uses least."""

import collections
import dataclasses
import heapq
from collections.abc import Callable

from jax_nki.ir import liveness, views
from jax_nki.ir.chips import PSUM_BANK_BYTES, PSUM_BYTES
from jax_nki.ir.derivatives.emitter import Emitter
from jax_nki.ir.effects import Effect
from jax_nki.ir.enums import PRIVATE_HBM, PSUM, SBUF, engine
from jax_nki.ir.kinds import Access
from jax_nki.ir.liveness import LiveRange
from jax_nki.ir.statements import Allocate, Block, IfElse, Instruction, walk
from jax_nki.ir.transforms import rewriting
from jax_nki.ir.values import Tensor

_ROUNDS = 4  # Staging takes room of its own, for which more may have to go.


def _rewritten(block: Block, e: Emitter, rewrite: Callable[[Instruction], None]) -> Block:
    with e.apart() as result:
        for each in block:
            e.location = each.location
            if isinstance(each, Instruction):
                rewrite(each)
            elif each.blocks:
                inner = [_rewritten(x, e, rewrite) for x in each.blocks]
                e.append(rewriting.with_blocks(each, inner))
            else:
                e.append(each)
    return result


def _ranges(block: Block, space: object) -> list[LiveRange]:
    lives = (x for x in liveness.lifetimes(block).values() if x.tensor.space is space)
    return [x.range_with_reuse for x in lives]


def with_room_in_psum(block: Block, e: Emitter) -> Block:
    """If PSUM overflows, moves to SBUF the sums that are built up there over several matmuls."""
    ranges = _ranges(block, PSUM)
    banks = [-(-x.life.tensor.partition_bytes // PSUM_BANK_BYTES) for x in ranges]
    if liveness.max_live(ranges, banks)[0] * PSUM_BANK_BYTES <= PSUM_BYTES:
        return block
    automatic = {
        x.view("dst").tensor.id for x in rewriting.calls(block) if x.has(Effect.AUTO_ACCUMULATE)
    }
    tiles = (
        x.life.tensor for x in ranges if x.last - x.first > 2 and x.life.tensor.id not in automatic
    )
    homes = {each.id: dataclasses.replace(each, space=SBUF) for each in tiles}

    def rewrite(call: Instruction) -> None:
        if call.spec.engine is not engine.tensor or call.view("dst").tensor.id not in homes:
            e.append(call)
            return
        dst = call.view("dst")
        product = e.allocate((dst.rows, dst.columns), dst.dtype, PSUM)
        e.append(rewriting.with_operands(call, lambda x: x, dst=product, accumulate=False))
        e.copy(dst, e.binary("add", dst, product) if call.has(Effect.ADDS_TO_PSUM) else product)

    return _rewritten(rewriting.renamed(block, homes), e, rewrite)


def fitted(block: Block, e: Emitter) -> Block:
    """Keeps in HBM what does not fit in SBUF. Each use of it then goes through a tile."""
    room = e.target.chip.usable_sbuf_bytes
    made = (each.tensor for each in walk(block) if type(each) is Allocate)
    if sum(each.partition_bytes for each in made if each.space is SBUF) <= room:
        return block
    for _ in range(_ROUNDS):
        if not (tiles := _chosen(block, room)):
            break
        homes = {
            x.id: dataclasses.replace(x, space=PRIVATE_HBM, name=f"spilled_{x.id}") for x in tiles
        }
        block = _rewritten(block, e, lambda call, homes=homes: _stage(e, call, homes))  # type: ignore[misc]
        block = rewriting.renamed(block, homes)
    for i, each in enumerate(block):
        if each.blocks and not isinstance(each, IfElse):
            tiles = [x.life.tensor for x in _ranges([each], SBUF)]
            if sum(tile.partition_bytes for tile in tiles) > room:
                block[i] = rewriting.with_blocks(each, map(_with_tiles_reused, each.blocks))
    return block


def _chosen(block: Block, room: int) -> list[Tensor]:
    """The tiles to spill: where SBUF is full, those that hold the most for the least traffic."""
    ranges = _ranges(block, SBUF)
    if liveness.max_live(ranges, [x.life.tensor.partition_bytes for x in ranges])[0] <= room:
        return []
    traffic, widest, fixed = collections.Counter[int](), collections.Counter[int](), set[int]()
    for call in rewriting.calls(block):
        operands = [view for _, _, view in call.operands()]
        for view, _ in call.accesses:
            key, nbytes = view.tensor.id, view.columns * view.dtype.itemsize
            traffic[key] += nbytes + 512  # A short transfer is slow.
            if call.spec.name != "memset":
                widest[key] = max(widest[key], nbytes)
            if view.is_indirect or view.run_time_dims or not any(view is x for x in operands):
                fixed.add(key)
    chosen: dict[int, Tensor] = {}
    ending: list[tuple[int, int, int]] = []
    candidates: list[tuple[float, int, LiveRange]] = []
    total = 0
    for live in sorted(ranges, key=lambda each: each.first):
        while ending and ending[0][0] < live.first:
            _, key, nbytes = heapq.heappop(ending)
            total -= nbytes * (key not in chosen)
        tile = live.life.tensor
        total += tile.partition_bytes
        heapq.heappush(ending, (live.last, tile.id, tile.partition_bytes))
        is_idle = live.last - live.first > 2 or widest[tile.id] < tile.partition_bytes
        if is_idle and tile.id not in fixed:
            worth = tile.partition_bytes * (live.last - live.first + 1) / traffic[tile.id]
            heapq.heappush(candidates, (-worth, tile.id, live))
        while total > room * 7 // 8 and candidates:
            _, key, other = heapq.heappop(candidates)
            if other.last >= live.first:
                chosen[key] = other.life.tensor
                total -= chosen[key].partition_bytes
    return list(chosen.values())


def _stage(e: Emitter, call: Instruction, homes: dict[int, Tensor]) -> None:
    """Emits a call so that only DMAs touch the tiles that are kept in HBM."""
    if call.spec.name == "dma_copy" or not any(x.tensor.id in homes for x, _ in call.accesses):
        e.append(call)
        return
    if call.spec.name == "memset":
        e.fill(rewriting.moved(call.view("dst"), homes), call.arguments["value"])  # type: ignore[arg-type]
        return
    if call.spec.name == "tensor_copy" and call.view("dst").space is SBUF:
        e.copy(*(rewriting.moved(call.view(name), homes) for name in ("dst", "src")))
        return
    staged, stores = {}, []
    for view in {id(x): x for x, _ in call.accesses if x.tensor.id in homes}.values():
        home, uses = rewriting.moved(view, homes), {how for x, how in call.accesses if x is view}
        if uses == {Access.READ}:  # A broadcast is loaded only once.
            home = views.without_repeats(home)
        tile = e.allocate_beside(views.with_dims(view, home.shape, view.strides))
        if uses != {Access.WRITE}:
            e.copy(tile, home)
        if uses != {Access.READ}:
            stores.append((home, tile))
        staged[id(view)] = views.repeated(tile, view.shape)
    e.append(rewriting.with_operands(call, lambda view: staged.get(id(view), view)))
    for home, tile in stores:
        e.copy(home, tile)


def _with_tiles_reused(block: Block) -> Block:
    """Gives a tile the place of a dead one like it, since a loop's tiles are all live at once."""
    block = [
        rewriting.with_blocks(x, map(_with_tiles_reused, x.blocks)) if x.blocks else x
        for x in block
    ]
    own = {x.tensor.id for x in block if isinstance(x, Allocate) and x.tensor.space is SBUF}
    own -= {x.view("dst").tensor.id for x in rewriting.calls(block) if x.spec.returns_tile}
    lives = sorted(
        (x for x in liveness.lifetimes(block).values() if x.tensor.id in own), key=lambda x: x.first
    )
    pools: dict[object, list[tuple[int, int, Tensor]]] = collections.defaultdict(list)
    places = {}
    for life in lives:
        tile = life.tensor
        pool = pools[tile.shape, tile.dtype]
        if pool and pool[0][0] < life.first:
            tile = places[tile.id] = heapq.heappop(pool)[2]
        heapq.heappush(pool, (life.last, tile.id, tile))
    kept: Block = [x for x in block if not (isinstance(x, Allocate) and x.tensor.id in places)]
    return rewriting.renamed(kept, places)
