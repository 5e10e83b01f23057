"""The state in registers.

A block scans two tiles of a head's value channels, or one where there are too few heads to fill the GPU. Each of its
consumers holds 64 value channels of the state.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.tiles.fragments import COLUMNS, ROWS, load_tile, store_tile, where, zeros
from lax_linear.pallas_kernels.split_sequence import leaves_half_idle

State = list[Array]


class TileRange(NamedTuple):
    """Neighbouring tiles of a head's key or value channels."""

    first: Array | int
    tiles: int

    @property
    def slice(self) -> pl.Slice:
        return pl.ds(self.first, self.tiles)


def value_blocks(plan: Plan) -> int:
    """How many blocks share the value tiles of a head, in a scan that keeps them apart."""
    return plan.value_tiles if leaves_half_idle(plan.whole_scans, plan.run_chunks) else plan.value_parts


class StateTiles(NamedTuple):
    """The tiles of a [runs,HV,K,V] array of states that one warpgroup holds."""

    run: Array
    head: Array
    keys: TileRange
    value_tile: Array
    transposed: bool = False

    def read(self, ref: Ref | None) -> State:
        return [
            zeros() if ref is None else load_tile(ref.at[self._index(i)], transposed=self.transposed)
            for i in range(self.keys.tiles)
        ]

    def identity(self) -> State:
        ones = where(lambda row, column: row - column == 0, 1.0)
        return [ones * (self.value_tile == self.keys.first + i).astype(jnp.float32) for i in range(self.keys.tiles)]

    def write(self, ref: Ref, state: State) -> None:
        for i, part in enumerate(state):
            store_tile(ref.at[self._index(i)], part, transposed=self.transposed)

    def ones(self) -> list[Array]:
        """The identity's diagonal."""
        return [(COLUMNS if self.transposed else ROWS).zeros() + 1.0] * self.keys.tiles

    def write_diagonal(self, ref: Ref, diagonal: list[Array]) -> None:
        @pl.when(self.value_tile == 0)
        def _once() -> None:
            for n, part in enumerate(diagonal):
                ref[self.run, self.head, self.keys.first + n] = part

    def _index(self, i: int) -> tuple:
        return self.run, self.head, pl.ds((self.keys.first + i) * TILE, TILE), pl.ds(self.value_tile * TILE, TILE)
