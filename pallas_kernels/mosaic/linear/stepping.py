"""What the forward and the backward scan share: a chunk's keys and factors in shared memory, and the state.

A block scans one head, or one tile of its value channels where there are too few heads to fill the GPU. Each of its
warpgroups holds 64 value channels of the state in registers, as [K,64].
"""

import math
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.backend import TILE, Ref, plgpu
from lax_linear.pallas_kernels.mosaic.linear.factors import Factors
from lax_linear.pallas_kernels.mosaic.linear.layout import Layout, Window, key_head
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.scalars import TokenScalars, count_rows, fetch_scalars, write_scalars
from lax_linear.pallas_kernels.mosaic.linear.scores import Scores
from lax_linear.pallas_kernels.mosaic.pipeline import Chores, Copy, Feed
from lax_linear.pallas_kernels.mosaic.registers import (
    load_per_row,
    load_tile,
    per_row,
    zeros,
)
from lax_linear.pallas_kernels.mosaic.tiles import TileArray, Tiles
from lax_linear.pallas_kernels.pieces import leaves_half_idle

State = list[Array]

# The buffers that copies fill.
TILES, VECTORS = ("k", "k_read", "q", "qk", "inverse"), ("carry", "norms")


class Keys(NamedTuple):
    """A scan's inputs that do not depend on the value channel. q and k are None under a per-channel gate."""

    q: Any
    k: Any
    scores: Scores
    scalars: TokenScalars
    layout: Layout

    def _temporaries(self) -> dict[str, Any]:
        """The arrays of tiles, by the name of their buffer."""
        scores = self.scores
        named = {
            "q": scores.q,
            "k_read": scores.k_read,
            "k": scores.k_write,
            "inverse": scores.inverse,
            "qk": scores.qk,
        }
        return {name: a for name, a in named.items() if a is not None}

    def _vectors(self) -> dict[str, Any]:
        named = {"carry": self.scores.carry, "norms": None if self.k is None else self.scores.norms}
        return {name: a for name, a in named.items() if a is not None}

    def _raw(self) -> dict[str, Any]:
        return {name: a for name, a in (("q", self.q), ("k", self.k)) if a is not None}

    def buffers(self, plan: Plan, tile_slots: int, vector_slots: int) -> dict[str, Any]:
        buffers: dict[str, Any] = dict.fromkeys((*TILES, *VECTORS))
        buffers |= {name: TileArray((tile_slots, plan.key_tiles)) for name in self._raw()}
        buffers |= {name: TileArray((tile_slots, *a.shape[2:-2])) for name, a in self._temporaries().items()}
        buffers |= {name: plgpu.SMEM((vector_slots, *a.shape[2:]), a.dtype) for name, a in self._vectors().items()}
        return buffers | {"scalars": plgpu.SMEM((vector_slots, count_rows(plan), TILE), jnp.float32)}

    def count_tiles(self, plan: Plan) -> int:
        return len(self._raw()) * plan.key_tiles + sum(math.prod(a.shape[2:-2]) for a in self._temporaries().values())

    def count_copies(self, plan: Plan, names: Collection[str]) -> int:
        counts = dict.fromkeys(self._temporaries() | self._vectors(), 1) | dict.fromkeys(self._raw(), plan.key_tiles)
        return sum(count for name, count in counts.items() if name in names)

    def copies(
        self, plan: Plan, names: Collection[str], shared: SimpleNamespace, slot: Any, window: Window, head: Array
    ) -> list[Copy]:
        copies = []
        for name in names:
            buffer = getattr(shared, name)
            if name in self._raw():
                first = key_head(plan, head) * plan.key_tiles
                copies += token_copies(self._raw()[name], buffer[slot], window, first, plan.key_tiles)
            elif name in self._temporaries():
                copies.append(Copy(self._temporaries()[name].at[window.chunk, head], buffer[slot]))
            elif name in self._vectors():
                copies.append(Copy(self._vectors()[name].at[window.chunk, head], buffer.at[slot]))
        return copies

    def chores(
        self, plan: Plan, shared: SimpleNamespace, feed: Feed, window: Callable[[Array], Window], head: Array
    ) -> Chores:
        def fetch(step: Array) -> Any:
            chunk = jnp.clip(window(step).chunk, jnp.int32(0), jnp.int32(plan.chunks - 1))
            return fetch_scalars(self.scalars, self.layout, chunk, head)

        return Chores(fetch, lambda step, fetched: write_scalars(plan, fetched, shared.scalars.at[feed.slot(step)]))


def token_copies(ref: Ref, buffer: Tiles, window: Window, first: Array, tiles: int) -> list[Copy]:
    """`first` counts tiles across all heads."""
    return [Copy(window.source(ref, first + i), buffer[i], has_skipped_rows=True) for i in range(tiles)]


def value_blocks(plan: Plan) -> int:
    """How many blocks share the value tiles of a head, in a scan that keeps them apart."""
    return plan.value_tiles if leaves_half_idle(plan.sequences * plan.pieces * plan.heads, plan.run_chunks) else 1


class Step:
    """One chunk's keys. A scalar gate's factors commute with the products, so its q and k stay as they came."""

    def __init__(self, plan: Plan, shared: SimpleNamespace, tile_slot: Array | int, vector_slot: Array) -> None:
        def tiles(buffer: Tiles | None, count: int) -> list[Tiles]:
            return [] if buffer is None else [buffer[tile_slot, i] for i in range(count)]

        self.plan = plan
        self.q, self.k_write = tiles(shared.q, plan.key_tiles), tiles(shared.k, plan.key_tiles)
        self.k_read = tiles(shared.k_read, plan.key_tiles) or self.k_write
        self.inverse = tiles(shared.inverse, 2)
        self.qk = None if shared.qk is None else shared.qk[tile_slot]
        self._carry = None if shared.carry is None else shared.carry.at[vector_slot]
        norms = None if shared.norms is None else shared.norms.at[vector_slot]
        self.factors = Factors(plan, shared.scalars.at[vector_slot], norms)

    def decayed(self, tokens: Array, role: str) -> Array:
        """`tokens` times the scalar gate's factor of that name; a per-channel gate's is in the keys."""
        return tokens if self.plan.per_channel else tokens * per_row(getattr(self.factors, role)())

    def carry(self, tile: Array | int) -> Array:
        return self.factors.carry() if self._carry is None else load_per_row(self._carry.at[tile])

    def carried(self, state: State) -> State:
        return [part * per_row(self.carry(i)) for i, part in enumerate(state)]


def read_state(plan: Plan, ref: Ref | None, run: Array, head: Array, value_tile: Array) -> State:
    if ref is None:
        return [zeros() for _ in range(plan.key_tiles)]
    return [load_tile(ref.at[_state_index(run, head, i, value_tile)]) for i in range(plan.key_tiles)]


def write_state(ref: Ref, run: Array, head: Array, value_tile: Array, state: State) -> None:
    for i, part in enumerate(state):
        ref[_state_index(run, head, i, value_tile)] = part.astype(jnp.float32)


def _state_index(run: Array, head: Array, key_tile: int, value_tile: Array) -> tuple:
    return run, head, pl.ds(key_tile * TILE, TILE), pl.ds(value_tile * TILE, TILE)
