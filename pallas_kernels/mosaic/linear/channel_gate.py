"""A per-channel gate over one chunk and one tile of channels.

The decay between two tokens is split at a reference point into a factor for each, so that scores are matrix
products. Blocks on the diagonal share one reference, their centre, and are as large as the gate's strength allows:
the whole chunk for mild gates, four tokens at the least. Each doubling from there to the chunk takes one more round,
measured from the boundary between its two halves, where no factor exceeds 1.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.chunks import CHUNK, LEVELS
from lax_linear.pallas_kernels.decay import LOG2_E, MIN_LOG_DECAY
from lax_linear.pallas_kernels.mosaic.launch import TILE
from lax_linear.pallas_kernels.mosaic.linear.gate import Activated, activated
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.varlen import ChunkWindow, VarlenTables
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy
from lax_linear.pallas_kernels.mosaic.tiles.fragments import (
    columns,
    keep,
    load_per_column,
    load_per_row,
    ones_before,
    per_column,
    per_row,
    row_indices,
    rows,
    where_before,
)
from lax_linear.pallas_kernels.mosaic.tiles.matmul import matmul
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, Tiles, tile_width

# Factors stay within e^±45, which leaves float32 room for what they multiply. Four clamped tokens just fit.
_MAX_EXPONENT = -1.5 * MIN_LOG_DECAY


class ChannelGate(NamedTuple):
    """The gate's arrays: a log decay, or with `rate` the parts of a `RawDecay`."""

    values: Array  # [B·T,HV·K]
    rate: Array | None = None  # [HV] float32: exp(a_log)
    bias: Array | None = None  # [HV·K] float32

    @property
    def smem_tiles(self) -> int:
        """How many tiles of shared memory one tile of channels takes."""
        return TILE // tile_width(self.values.dtype)

    def buffer(self) -> TileArray:
        return TileArray((self.smem_tiles,), self.values.dtype)

    def copies(self, window: ChunkWindow, tile: Array, buffer: Tiles) -> list[Copy]:
        width = TILE // self.smem_tiles
        return [
            Copy(window.source(self.values, tile * self.smem_tiles + p, width), buffer[p])
            for p in range(self.smem_tiles)
        ]


def activate(plan: Plan, gate: ChannelGate, buffer: Tiles, head: Array, tile: Array, valid: Array | None) -> Activated:
    x = jnp.concatenate([buffer[p].wide() for p in range(gate.smem_tiles)], 1)
    if gate.bias is not None:
        x += per_column(load_per_column(gate.bias.at[pl.ds(tile * TILE, TILE)]))
    rate = None if gate.rate is None else gate.rate[head]
    return activated(x, rate, plan.lower_bound, None if valid is None else per_row(valid) > 0)


def valid_rows(varlen: VarlenTables, window: ChunkWindow) -> Array | None:
    return None if varlen.valid is None else load_per_row(varlen.valid.at[window.chunk])


def only_valid(valid: Array | None, tile: Array) -> Array:
    return tile if valid is None else keep(per_row(valid) > 0, tile)


def block_level(of_tokens: Array) -> Array:
    """The largest n for which blocks of 2^n tokens can share a reference, given each token's largest |g|."""
    strongest = jnp.max(of_tokens, 0)
    fits = [jnp.where(strongest * (2**n - 1) / 2 <= _MAX_EXPONENT, 1, 0) for n in range(3, LEVELS + 1)]
    return sum(fits, jnp.int32(2))


def from_start(g: Tiles) -> Array:
    """`g` is the clamped log decay, in base 2 and float16."""
    return jnp.exp2(matmul((_up_to(row_indices()), g)))


def to_end(g: Tiles) -> Array:
    return jnp.exp2(matmul((1 - _up_to(row_indices()), g)))


def before_decay(g: Tiles) -> Array:
    """Turns a key that adds what it finds before its token's decay into the delta rule's, which subtracts after it."""
    return -jnp.exp2(-g.wide())


def _up_to(token: Array) -> Array:
    """The weights of a running sum."""
    return ones_before(token + 1, jnp.float16)


def bounded_factor(exponent: Array) -> Array:
    """Only a role that the round masks out can exceed the limit, but it must stay finite."""
    return jnp.exp2(jnp.minimum(exponent, _MAX_EXPONENT * LOG2_E + 1))


class Round:
    """Rounds go from `level − 1`, which stands for the diagonal blocks, to `LEVELS − 1`."""

    def __init__(self, index: Array, level: Array) -> None:
        self.diagonal = index < level
        self.half = jnp.int32(1) << index
        self.token = row_indices()
        self.first = self.token & (CHUNK - 2 * self.half)  # of the token's block

    def pairs(self) -> Array:
        """The pairs of tokens, in either order, that this round serves."""
        distance = rows() ^ columns()
        return (distance >= jnp.where(self.diagonal, 0, self.half)) & (distance < 2 * self.half)

    def updated(self, pairs: Array, products: Array) -> Array:
        """`pairs` with this round's products. Up to the diagonal, those that later rounds serve hold anything."""
        return where_before((self.token + jnp.where(self.diagonal, 1, 0)) & self._together(), products, pairs)

    def earlier(self) -> Array:
        """Those pairs as ones, where the column's token is the earlier."""
        return ones_before(self.token & self._together()) - ones_before(self.first)

    def later(self) -> Array:
        return ones_before(self.first + 2 * self.half) - ones_before((self.token | ~self._together()) + 1)

    def factors(self, g: Tiles) -> tuple[Array, Array]:
        """Each token's factor as the later and as the earlier one of a pair."""
        exponent = self.exponent(g)
        return bounded_factor(exponent), bounded_factor(-exponent)

    def exponent(self, g: Tiles) -> Array:
        """From each token's reference to the token, in base 2."""
        # The reference is the mean of the running sums at two tokens: a block's ends, or twice its middle.
        ends = [
            _up_to(self.first + jnp.where(self.diagonal, offset, self.half - 1)) for offset in (0, 2 * self.half - 1)
        ]
        return matmul((_up_to(self.token) - 0.5 * (ends[0] + ends[1]), g))

    def _together(self) -> Array:
        """The bits in which the indices of tokens agree that earlier rounds have served."""
        return jnp.where(self.diagonal, jnp.int32(-1), -self.half)
