"""The static shape of a call."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from lax_linear.pallas_kernels.mosaic.launch import TILE
from lax_linear.pallas_kernels.mosaic.linear.tuning import TUNING
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from lax_linear.pallas_kernels.mosaic.tiles.smem import tiles_that_fit
from lax_linear.pallas_kernels.operands import Options
from lax_linear.pallas_kernels.records import shaped
from lax_linear.pallas_kernels.target import Target

_BWD_INTRA_TILES = 10  # at the most, without a read key or the gradients that wait for their l2 norms


@dataclass(frozen=True)
class Plan:
    options: Options
    tokens: int  # of all rows together
    chunks: int
    sequences: int
    pieces: int  # that each sequence's scan is cut into
    heads: int  # value heads
    group: int  # value heads per key head
    key_tiles: int
    value_tiles: int
    per_channel: bool
    lower_bound: float | None  # of a raw gate
    delta: bool
    ragged: bool  # some chunks may be short
    skips: bool  # some chunks may hold tokens that do not count, a short chunk's overhang included
    shares_chunks: bool  # some chunks may hold several documents
    target: Target
    read_group: int | None = None  # value heads per head of the read key, if there is one
    weighted: bool = False  # by `TokenWeights`
    value_key: bool = False  # whether v has a key of its own, as in `Operands`
    turns: bool = False  # whether the gradient of `Operands.turns` is wanted

    @property
    def streamed(self) -> bool:
        """Whether the state passes are those of `streamed`, for GPUs without wgmma."""
        return not on_hopper(self.target)

    @property
    def run_chunks(self) -> int:
        """The mean length of a scan."""
        return self.chunks // (self.sequences * self.pieces)

    @property
    def key_parts(self) -> int:
        return -(-self.key_tiles // TUNING.part_tiles)

    @property
    def value_parts(self) -> int:
        return -(-self.value_tiles // TUNING.part_tiles)

    @property
    def large_k(self) -> bool:
        """Whether a chunk's keys are too many to hold at once."""
        return self.key_parts > 1

    @property
    def finishes_l2norm(self) -> bool:
        """Whether the kernels take the l2 norm's own part off dq and dk, for which they must see all key channels."""
        tiles = _BWD_INTRA_TILES + bool(self.read_group) + 2 * (self.key_tiles - 1)
        room = not self.per_channel or tiles_that_fit(self.target) >= tiles
        return self.options.qk_l2norm and not self.large_k and room

    @property
    def whole_scans(self) -> int:
        """How many blocks a scan has, if it spreads no further than it must."""
        return self.sequences * self.pieces * self.heads * self.value_parts

    def in_parts(self) -> "Plan":
        """The same with each part of the values, and in it each part of the keys, as a head of its own."""
        parts = self.value_parts * self.key_parts
        key_tiles, value_tiles = self.key_tiles // self.key_parts, self.value_tiles // self.value_parts
        return replace(self, heads=self.heads * parts, key_tiles=key_tiles, value_tiles=value_tiles)

    def temporary(self, *tiles: int) -> Array:
        """Tiles for each chunk and head."""
        return shaped((self.chunks, self.heads, *tiles, TILE, TILE), jnp.bfloat16)

    def vectors(self, *count: int, dtype: DTypeLike = jnp.float32) -> Array:
        """Vectors of a tile's side for each chunk and head."""
        return shaped((self.chunks, self.heads, *count, TILE), dtype)

    def states(self) -> Array:
        shape = (self.sequences * self.pieces, self.heads, self.key_tiles * TILE, self.value_tiles * TILE)
        return shaped(shape, jnp.float32)
