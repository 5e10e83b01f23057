"""The static shape of a call."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from lax_linear.pallas_kernels.mosaic.backend import TILE
from lax_linear.pallas_kernels.operands import Options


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

    @property
    def run_chunks(self) -> int:
        """The mean length of a scan."""
        return self.chunks // (self.sequences * self.pieces)

    def temporary(self, *tiles: int) -> jax.ShapeDtypeStruct:
        """Tiles for each chunk and head."""
        return jax.ShapeDtypeStruct((self.chunks, self.heads, *tiles, TILE, TILE), jnp.bfloat16)

    def vectors(self, *count: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
        """Vectors of a tile's side for each chunk and head."""
        return jax.ShapeDtypeStruct((self.chunks, self.heads, *count, TILE), dtype)

    def states(self) -> jax.ShapeDtypeStruct:
        shape = (self.sequences * self.pieces, self.heads, self.key_tiles * TILE, self.value_tiles * TILE)
        return jax.ShapeDtypeStruct(shape, jnp.float32)
