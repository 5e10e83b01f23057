"""What the state passes share: a chunk's keys and factors, from global memory into shared memory."""

import math
from collections.abc import Callable, Collection
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.hopper.pipeline import ProducerHooks, Stage
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, plgpu
from lax_linear.pallas_kernels.mosaic.linear.factors import Factors
from lax_linear.pallas_kernels.mosaic.linear.fwd_intra import IntraChunk
from lax_linear.pallas_kernels.mosaic.linear.gate import (
    FetchedScalars,
    TokenScalars,
    count_rows,
    fetch_scalars,
    write_scalars,
)
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.state import State, TileRange
from lax_linear.pallas_kernels.mosaic.linear.tuning import TUNING
from lax_linear.pallas_kernels.mosaic.linear.varlen import ChunkWindow, VarlenTables, key_head
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy
from lax_linear.pallas_kernels.mosaic.tiles.fragments import ROWS, Axis
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, Tiles

# The buffers that copies fill.
KEYS, PAIRWISE, VECTORS = ("k", "k_read", "q", "value_key"), ("qk", "inverse", "value_pairs"), ("carry", "norms")
TILES = KEYS + PAIRWISE
_PER_KEY_TILE = (*KEYS, "carry")


class KeyInputs(NamedTuple):
    """A scan's inputs that do not depend on the value channel. q and k are None under a per-channel gate."""

    q: Array | None
    k: Array | None
    intra: IntraChunk
    scalars: TokenScalars
    varlen: VarlenTables

    def without_queries(self) -> "KeyInputs":
        return self._replace(q=None, intra=self.intra._replace(q=None, qk=None))

    def _temporaries(self) -> dict[str, Ref]:
        """The arrays of tiles, by the name of their buffer."""
        intra = self.intra
        named = {"q": intra.q, "k_read": intra.k_read, "k": intra.k_write, "qk": intra.qk}
        named |= {"inverse": intra.inverse, "value_key": intra.value_key, "value_pairs": intra.value_pairs}
        return {name: a for name, a in named.items() if a is not None}

    def _vectors(self) -> dict[str, Ref]:
        named = {"carry": self.intra.carry, "norms": None if self.k is None else self.intra.norms}
        return {name: a for name, a in named.items() if a is not None}

    def _raw(self) -> dict[str, Ref]:
        return {name: a for name, a in (("q", self.q), ("k", self.k)) if a is not None}

    def _tile_shapes(self, plan: Plan) -> dict[str, tuple[int, ...]]:
        arrays = self._raw() | self._temporaries()
        return {name: (plan.key_tiles,) if name in KEYS else a.shape[2:-2] for name, a in arrays.items()}

    def buffers(self, plan: Plan, tile_slots: int, vector_slots: int) -> dict[str, Any]:
        buffers: dict[str, Any] = dict.fromkeys((*TILES, *VECTORS))
        buffers |= {name: TileArray((tile_slots, *shape)) for name, shape in self._tile_shapes(plan).items()}
        for name, a in self._vectors().items():
            buffers[name] = plgpu.SMEM((vector_slots, plan.key_tiles if name == "carry" else a.shape[2], TILE), a.dtype)
        return buffers | {"scalars": plgpu.SMEM((vector_slots, count_rows(plan), TILE), jnp.float32)}

    def count_tiles(self, plan: Plan) -> int:
        return sum(map(math.prod, self._tile_shapes(plan).values()))

    def count_copies(self, plan: Plan, names: Collection[str]) -> int:
        counts = dict.fromkeys(self._temporaries() | self._vectors(), 1) | dict.fromkeys(self._raw(), plan.key_tiles)
        return sum(count for name, count in counts.items() if name in names)

    def copies(
        self,
        plan: Plan,
        names: Collection[str],
        shared: SimpleNamespace,
        slot: Array | int,
        window: ChunkWindow,
        head: Array,
        key_range: TileRange | None = None,
    ) -> list[Copy]:
        """Of all key tiles, unless `key_range` picks some."""
        copies = []
        for name in names:
            if name in self._raw() | self._temporaries() | self._vectors():
                buffer = getattr(shared, name)
                destination = buffer.at[slot] if name in VECTORS else buffer[slot]
                copies += self.copy(plan, name, destination, window, head, key_range or TileRange(0, plan.key_tiles))
        return copies

    def copy(
        self, plan: Plan, name: str, destination: Ref, window: ChunkWindow, head: Array, key_range: TileRange
    ) -> list[Copy]:
        if name in self._raw():
            first = key_head(plan, head) * plan.key_tiles + key_range.first
            return token_copies(self._raw()[name], destination, window, first, key_range.tiles)
        source = (self._temporaries() | self._vectors())[name].at[window.chunk, head]
        return [Copy(source.at[key_range.slice] if name in _PER_KEY_TILE else source, destination)]

    def hooks(
        self, plan: Plan, shared: SimpleNamespace, stage: Stage, window: Callable[[Array], ChunkWindow], head: Array
    ) -> ProducerHooks:
        def fetch(step: Array) -> FetchedScalars:
            chunk = jnp.clip(window(step).chunk, jnp.int32(0), jnp.int32(plan.chunks - 1))
            return fetch_scalars(self.scalars, self.varlen, chunk, head)

        return ProducerHooks(
            fetch, lambda step, fetched: write_scalars(plan, fetched, shared.scalars.at[stage.slot(step)])
        )


def token_copies(ref: Ref, buffer: Tiles, window: ChunkWindow, first: Array, tiles: int) -> list[Copy]:
    """`first` counts tiles across all heads."""
    return [Copy(window.source(ref, first + i), buffer[i], has_skipped_rows=True) for i in range(tiles)]


def count_slots(tiles: int, *, beside: int) -> int:
    """How many chunks of that many tiles a block holds at once."""
    return 3 if 3 * tiles + beside <= TUNING.room_for_tiles else 2


class StepOperands:
    """One chunk's keys. A scalar gate's factors commute with the products, so its q and k stay as they came.

    `axis` is that of the tokens in a tile of values, and of the key channels in a tile of the state.
    """

    def __init__(
        self, plan: Plan, shared: SimpleNamespace, tile_slot: Array | int, vector_slot: Array | int, axis: Axis = ROWS
    ) -> None:
        def tiles(buffer: Tiles | None, count: int) -> list[Tiles]:
            return [] if buffer is None else [buffer[tile_slot, i] for i in range(count)]

        self.plan, self.axis = plan, axis
        self.q, self.k_write = tiles(shared.q, plan.key_tiles), tiles(shared.k, plan.key_tiles)
        self.k_read = tiles(shared.k_read, plan.key_tiles) or self.k_write
        self.inverse = tiles(shared.inverse, 2)
        self.value_key = tiles(shared.value_key, plan.key_tiles) if plan.value_key else []
        self.value_pairs = tiles(shared.value_pairs, 2) if plan.value_key else []
        self.qk: Any = None if shared.qk is None else shared.qk[tile_slot]
        self._carry = None if shared.carry is None else shared.carry.at[vector_slot]
        norms = None if shared.norms is None else shared.norms.at[vector_slot]
        self.factors = Factors(plan, shared.scalars.at[vector_slot], norms, axis)

    def decayed(self, tokens: Array, role: str) -> Array:
        """`tokens` times the scalar gate's factor of that name; a per-channel gate's is in the keys."""
        return self.decay(role)(tokens)

    def decay(self, role: str) -> Callable[[Array], Array]:
        """`decayed`, with the factor computed now: while its tokens are still on the tensor cores."""
        if self.plan.per_channel:
            return lambda tokens: tokens
        factor = self.axis.spread(getattr(self.factors, role)())
        return lambda tokens: tokens * factor

    def carry(self, tile: Array | int) -> Array:
        return self.factors.carry() if self._carry is None else self.axis.load(self._carry.at[tile])

    def carried(self, state: State, first: Array | int = 0) -> State:
        return [part * self.axis.spread(self.carry(first + i)) for i, part in enumerate(state)]
