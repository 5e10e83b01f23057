"""A warpgroup's way through the streamed blocks that its resident tokens see, or are seen by."""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.attention import may_see, sees, sees_all
from lax_linear.pallas_kernels.flash.ranges import Share, share_of
from lax_linear.pallas_kernels.flash.softmax import Arithmetic
from lax_linear.pallas_kernels.mosaic.flash.plan import MOST_SUMS, Part, Plan, Tile
from lax_linear.pallas_kernels.mosaic.flash.ring import Fill, Ring, TmaRing
from lax_linear.pallas_kernels.mosaic.flash.sides import Inputs, window
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, loop_zero, repeat, warpgroup
from lax_linear.pallas_kernels.mosaic.tiles.copies import start_copy, write_tile
from lax_linear.pallas_kernels.mosaic.tiles.fragments import COLUMNS, ROWS, narrow, per_row
from lax_linear.pallas_kernels.mosaic.tiles.matmul import AsyncMatmul, matmul, results
from lax_linear.pallas_kernels.records import given

ARITHMETIC = Arithmetic(jnp.exp2, jnp.log2, jnp.tanh, lambda a: 1 / a, lambda a, b, c: a * b + c, per_row)


class Place(NamedTuple):
    """A block's share of a pass."""

    row: Array
    number: Array  # of its resident tokens
    heads: tuple[int, int]  # how many the resident and the streamed side have
    head: Array  # the resident one
    streamed_head: Array  # the first of `members`
    members: int = 1
    share: Share | None = None


def each_part(plan: Plan, index: Array, run: Callable[[Part], None]) -> None:
    for n, part in enumerate(plan.parts):
        run(part) if len(plan.parts) == 1 else pl.when(index == n)(functools.partial(run, part))


class Walk:
    """Copies start at once."""

    def __init__(self, plan: Plan, part: Part, x: Inputs, shared: SimpleNamespace, place: Place) -> None:
        self.plan, self.part, self.x, self.shared, self.place = plan, part, x, shared, place
        self.own = place.number * plan.warpgroups + warpgroup()
        self.kept = {tile: shared.kept[warpgroup(), n] for n, tile in enumerate(part.resident) if plan.whole}
        for tile, source in zip(self.kept, self._resident_windows(list(self.kept)), strict=True):
            start_copy(source, self.kept[tile])
        first, last, self.gap_start, gap_end = (ref[place.row, place.number] for ref in x.ranges)
        self.gap = gap_end - self.gap_start
        start, stop = share_of(last - first - self.gap, place.share)
        self.first, self.steps = first + start, (stop - start) * place.members
        # Without room for a whole step, two pairs of a product come at a time, and then the tiles to be summed.
        self.pairs = [[p[n : n + MOST_SUMS // 2] for n in range(0, len(p), MOST_SUMS // 2)] for p in part.products]
        fills = [[*itertools.chain(*zip(*pairs, strict=True))] for product in self.pairs for pairs in product]
        self.fills: list[Sequence[Tile]] = [part.streamed] if plan.whole else [*fills, part.summed]
        self.ring = (TmaRing if plan.tma else Ring)(plan, shared, self.steps, len(self.fills), self._fill)
        self.ring.open()

    def run(self, visit: Callable[["Step", Any], Any], initial: Any) -> Any:
        """`visit(step, carry)` takes the step's products, and then adds to its sums."""
        row = self.place.row
        own = jax.tree.map(lambda ref: ref[row, self.own], self.x.resident.summary)
        lefts = {tile: kept.load() if self.plan.in_registers(self.part) else kept for tile, kept in self.kept.items()}

        def step(index: Array, carry: Any) -> Any:
            block = self._streamed(index)[1]
            if not self.plan.whole:
                return visit(Step(self, index, block, lefts, None), carry)
            other = jax.tree.map(lambda ref: ref[row, block], self.x.streamed.summary)
            pair = (other, own) if self.plan.statistics else (own, other)
            slot = self.ring.take(index, 0)
            visits = [functools.partial(visit, Step(self, index, masked, lefts, slot)) for masked in (block, None)]
            kind = may_see(*pair).astype(jnp.int32) + sees_all(*pair).astype(jnp.int32)
            carry = lax.switch(kind, [lambda carry: carry, *visits], carry)
            self.ring.release(index)
            return carry

        return repeat(0, self.steps, step, initial, few_products=True)

    def write(self, places: Sequence[tuple[Ref, int]], values: Sequence[Array], sheet: Array, length: int) -> None:
        """Each value to a matrix of [sheets·length] rows, at the tile of the head that has this number."""
        first = self.own * TILE
        rows = None if length % self.plan.tokens == 0 else length - first
        for n, ((ref, number), value) in enumerate(zip(places, values, strict=True)):
            destination = window(ref, number, self.place.heads[0], self.place.head, sheet * length + first, rows)
            write_tile(destination, self.shared.kept[warpgroup(), n % self.plan.kept], value)

    def _streamed(self, step: Array) -> tuple[Array, Array]:
        """A step's head and block."""
        members = jnp.int32(self.place.members)
        block = self.first + lax.div(step, members)
        return self.place.streamed_head + lax.rem(step, members), block + jnp.where(
            block >= self.gap_start, self.gap, 0
        )

    def _resident_windows(self, tiles: Sequence[Tile]) -> list:
        return self.x.resident.windows(tiles, self.place.heads[0], self.place.row, self.place.head, self.own)

    def _fill(self, step: Array, n: int) -> Fill:
        (head, block), row = self._streamed(step), self.place.row
        resident, streamed = ([tile for tile in self.fills[n] if tile.resident == side] for side in (True, False))
        windows = self._resident_windows(resident) if resident else []
        windows += self.x.streamed.windows(streamed, self.place.heads[1], row, head, block)
        last = self.plan.statistics and n == len(self.fills) - 1
        return Fill(windows, given(self.x.statistics).at[row, head, block] if last else None)


class Step:
    """One streamed block. `masked` is its number, or None if it needs no mask."""

    def __init__(self, walk: Walk, index: Array, masked: Array | None, lefts: dict, slot: Array | None) -> None:
        self.walk, self.index, self.masked, self.lefts, self.slot = walk, index, masked, lefts, slot
        self.taken = 0 if slot is None else 1

    def products(self) -> list[Callable[[], Array]]:
        """Start them all. Each function waits for one."""
        if self.walk.plan.whole:
            terms = [[(self.lefts[a], self._tile(b).T) for a, b in product] for product in self.walk.part.products]
            return [AsyncMatmul(*product).result for product in terms]
        totals = [functools.reduce(self._add_pairs, product, None) for product in self.walk.pairs]
        self._take()
        return [functools.partial(given, total) for total in totals]

    def visible(self) -> Array | None:
        if self.masked is None:
            return None
        walk, row = self.walk, self.walk.place.row
        own = [ROWS.spread(ROWS.load(ref.at[row, walk.own + loop_zero()])) for ref in walk.x.resident.marks]
        other = [COLUMNS.spread(COLUMNS.load(ref.at[row, self.masked])) for ref in walk.x.streamed.marks]
        return sees(*other, *own) if walk.plan.statistics else sees(*own, *other)

    def statistic(self, n: int) -> Array:
        return COLUMNS.spread(COLUMNS.load(self.walk.shared.statistics.at[self.slot, pl.ds(n * TILE, TILE)]))

    def add(self, weights: Sequence[Array], sums: Sequence[Array]) -> list[Array]:
        """Each of the sums, plus its weights times its streamed tile."""
        lefts = {id(tile): tile for tile in weights}
        lefts = {key: narrow(tile, self.walk.shared.ring.array.dtype) for key, tile in lefts.items()}
        terms = zip(weights, self.walk.part.summed, sums, strict=True)
        return results([AsyncMatmul((lefts[id(left)], self._tile(tile)), onto=total) for left, tile, total in terms])

    def _add_pairs(self, total: Array | None, pairs: Sequence[tuple[Tile, Tile]]) -> Array:
        self._take()
        return matmul(*((self._tile(a), self._tile(b).T) for a, b in pairs), onto=total)

    def _take(self) -> None:
        self.slot, self.taken = self.walk.ring.take(self.index, self.taken), self.taken + 1

    def _tile(self, tile: Tile) -> Any:
        return self.walk.shared.ring[self.slot, self.walk.fills[self.taken - 1].index(tile)]
