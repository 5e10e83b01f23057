"""Where a chunk's tiles lie, and the shared memory that they pass through."""

from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, plgpu
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import TILES, KeyInputs
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.tuning import TUNING
from lax_linear.pallas_kernels.mosaic.linear.varlen import ChunkWindow, key_head
from lax_linear.pallas_kernels.mosaic.tiles.copies import Window
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, tiles_that_fit


def ring_slots(plan: Plan, *, beside: int) -> int:
    """As many as leave room for a second block on the multiprocessor, which works while the first waits."""
    return min(max(tiles_that_fit(plan.target, blocks=2) - beside, TUNING.least_slots), TUNING.most_slots)


def buffers(keys: KeyInputs, slots: int, work: int, vector_slots: int) -> dict[str, Any]:
    """`StepOperands` finds its vectors among these, and no tiles."""
    vectors = {name: plgpu.SMEM((vector_slots, *a.shape[2:]), a.dtype) for name, a in _vectors(keys).items()}
    return (
        dict.fromkeys((*TILES, "carry", "norms")) | vectors | {"ring": TileArray((slots,)), "work": TileArray((work,))}
    )


def _vectors(keys: KeyInputs) -> dict[str, Ref]:
    intra = keys.intra
    named = {"scalars": intra.scalars, "carry": intra.carry, "norms": None if keys.k is None else intra.norms}
    return {name: a for name, a in named.items() if a is not None}


class ChunkTiles:
    """One chunk and head in global memory. Skipped tokens are read as zeros."""

    def __init__(self, plan: Plan, keys: KeyInputs, window: ChunkWindow, head: Array) -> None:
        self.plan, self.keys, self.window, self.head, self.here = plan, keys, window, head, (window.chunk, head)
        bits, chunk = keys.varlen.valid_bits, jnp.clip(window.chunk, 0, plan.chunks - 1)
        self._valid = None if bits is None else (bits[chunk, 0], bits[chunk, 1])

    def temporary(self, ref: Ref, *tile: Array | int) -> Window:
        return Window(ref.at[*self.here, *tile])

    def values(self, ref: Ref, tile: Array | int) -> Window:
        return self._tokens(ref, self.head * self.plan.value_tiles + tile)

    def key(self, role: str, tile: Array | int) -> Window:
        """`role` names the decayed keys in `IntraChunk`. Under a scalar gate they are q or k as they came."""
        if self.plan.per_channel:
            return self.temporary(getattr(self.keys.intra, role), tile)
        return self._tokens(getattr(self.keys, role[0]), key_head(self.plan, self.head) * self.plan.key_tiles + tile)

    def all_keys(self, role: str) -> list[Window]:
        return [self.key(role, i) for i in range(self.plan.key_tiles)]

    def inverse(self) -> list[Window]:
        return [self.temporary(self.keys.intra.inverse, part) for part in range(2)]

    def vectors(self, shared: SimpleNamespace, slot: Array | int) -> list[tuple[Ref, Ref]]:
        return [(a.at[self.here], getattr(shared, name).at[slot]) for name, a in _vectors(self.keys).items()]

    def _tokens(self, ref: Ref, tile: Array) -> Window:
        return Window(ref, self.window.start, tile * TILE, row_bits=self._valid)
