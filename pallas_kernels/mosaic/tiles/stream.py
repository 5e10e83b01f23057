"""Tiles that pass through a ring in shared memory, copied ahead of their use by the warpgroup that uses them.

A kernel then needs the same shared memory however many tiles a step reads.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.launch import Ref, repeat
from lax_linear.pallas_kernels.mosaic.tiles.copies import Window, end_group, start_copy, wait_for_copies
from lax_linear.pallas_kernels.mosaic.tiles.smem import Tiles, synchronize


class Reads(NamedTuple):
    """What a step reads, in the order of its use."""

    tiles: Sequence[Window]
    vectors: Sequence[tuple[Ref, Ref]] = ()  # sources and destinations, which arrive with the first tile


class TileStream:
    """The `opening` tiles, and then those of each of `steps`. Copies start at once.

    `reads` is also asked about a few steps past the last, whose tiles are not copied.
    """

    _first: Array | int
    _per_step: int

    def __init__(
        self, ring: Tiles, steps: Array | int, reads: Callable[[Array], Reads], opening: Sequence[Window] = ()
    ) -> None:
        self._ring, self._slots, self._steps, self._reads = ring, ring.array.shape[0], steps, reads
        self._enter(jnp.int32(0), opening)
        self._started = 0
        self._start_until(self._slots - 1)

    def next(self, *, keep_earlier: bool = False) -> Tiles:
        """It may be read until the next call, or until the next one without `keep_earlier`."""
        assert self._started > self._taken
        wait_for_copies(but=self._started - self._taken - 1)
        if not keep_earlier:
            self._start_until(self._taken + self._slots)
        self._taken += 1
        return self._slot(self._taken - 1)

    def loop(self, body: Callable[[Array, Any], Any], initial: Any = None) -> Any:
        """`body(step, carry)` takes all of its step's tiles. The opening ones must have been taken."""
        opening = len(self._opening)
        self._leave(opening)

        def step(i: Array, carry: Any) -> Any:
            self._enter(i, ())
            self._first = lax.rem(opening + i * self._per_step, jnp.int32(self._slots))
            carry = body(i, carry)
            self._leave(self._per_step)
            return carry

        return repeat(0, self._steps, step, initial)

    def _enter(self, step: Array, opening: Sequence[Window]) -> None:
        """From here on tiles are counted from the first of `opening`, or else of `step`."""
        self._step, self._opening, self._first = step, opening, 0
        self._taken, self._started = 0, self._slots - 1
        # Asked for now, so that any table that says where the tiles lie has been read by the time they are copied.
        self._ahead = [self._reads(step)]
        self._per_step = len(self._ahead[0].tiles)
        self._ahead += [self._reads(step + 1 + n) for n in range(pl.cdiv(self._slots - 1, self._per_step))]

    def _leave(self, tiles: int) -> None:
        assert self._taken == tiles
        if self._started < tiles + self._slots - 1:
            synchronize()
            self._start_until(tiles + self._slots - 1)

    def _slot(self, position: int) -> Tiles:
        slot = self._first + position % self._slots
        return self._ring[slot if isinstance(slot, int) else jnp.where(slot < self._slots, slot, slot - self._slots)]

    def _start_until(self, stop: int) -> None:
        for position in range(self._started, stop):
            if position < len(self._opening):
                start_copy(self._opening[position], self._slot(position))
            else:
                self._start(position, *divmod(position - len(self._opening), self._per_step))
            end_group()
        self._started = stop

    def _start(self, position: int, ahead: int, index: int) -> None:
        reads = self._ahead[ahead]

        @pl.when(self._step + ahead < self._steps)
        def _unless_past_the_end() -> None:
            start_copy(reads.tiles[index], self._slot(position))
            for source, destination in reads.vectors if index == 0 else ():
                start_copy(source, destination)
