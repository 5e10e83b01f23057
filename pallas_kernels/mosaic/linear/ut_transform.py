"""A chunk's norms, its pairwise products and the UT transform (DeltaNet, arXiv:2406.06484).

qk[i,j] = Σ q_i·k_j·e^(G_i − G_j) for j ≤ i;  kk the same with k_i, for j < i  (2)
inverse = (I + β·kk)⁻¹                                                         (3)
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.chunks import LEVELS
from lax_linear.pallas_kernels.mosaic.launch import TILE, interpreted
from lax_linear.pallas_kernels.mosaic.linear import ut_transform_ptx
from lax_linear.pallas_kernels.mosaic.linear.factors import BETA, Factors, Q
from lax_linear.pallas_kernels.mosaic.tiles.fragments import (
    below,
    load_per_column,
    lower,
    narrow,
    per_column,
    per_row,
    row_zeros,
    where,
)
from lax_linear.pallas_kernels.mosaic.tiles.matmul import AsyncMatmul, matmul
from lax_linear.pallas_kernels.mosaic.tiles.smem import Tiles, publish
from lax_linear.pallas_kernels.operands import L2NORM_EPS


def reciprocal_lengths(tiles: Iterable[Tiles]) -> Array:
    return lax.rsqrt(sum((jnp.sum(jnp.square(tile.wide()), 1) for tile in tiles), row_zeros()) + L2NORM_EPS)


def start_pairs(readers: Sequence[Tiles], keys: Sequence[Tiles]) -> AsyncMatmul:
    return AsyncMatmul(*((reader, key.T) for reader, key in zip(readers, keys, strict=True)))


def scalar_scores(pairs: AsyncMatmul, factors: Factors, reader: int) -> Array:
    """q·k up to the diagonal or k·k below it, under a scalar gate."""
    return factors.decayed(factors.normalised(pairs.result(), reader), diagonal=reader == Q)


def channel_scores(pairs: Array, factors: Factors, reader: int) -> Array:
    """The same under a per-channel gate, whose decays are in `pairs` already."""
    return factors.within_documents(where(lower if reader == Q else below, factors.normalised(pairs, reader)))


def inverse(kk: Array, factors: Factors, fine: Tiles | Sequence[Tiles]) -> Array:
    """(I + beta·kk)⁻¹ by block doubling, which stays accurate for repeated keys.

    It is carried as the X of I − beta·X, so that the rows of tiny betas keep their digits in float16 products.
    Joining two blocks adds (I − X·beta)·kk·(I − beta·X) below the diagonal.
    """
    factors.scalars[BETA] = beta = factors.nonzero_beta()
    row_beta = per_row(-beta)

    def from_identity(beta: Array, x: Array) -> Array:
        return where(lambda row, column: row - column == 0, 1.0, beta * x)

    fine[1].store(kk)
    if interpreted():
        x, done = where(functools.partial(_joined_at, 0), kk), 1
    else:
        x, done = ut_transform_ptx.inverted_blocks(kk, beta, _joined_at), ut_transform_ptx.LEVELS
    for level in range(done, LEVELS):
        # Both outer factors are block diagonal, so each block of the product comes from the same block of kk.
        # Half of each factor's columns do not reach it, and cost nothing as zeros.
        earlier, later = (functools.partial(_in_half, level, half) for half in (0, 1))
        publish((fine[0], where(earlier, from_identity(row_beta, x))))
        column_beta = per_column(-load_per_column(factors.scalars.at[BETA]))
        left = matmul((narrow(where(later, from_identity(column_beta, x)), jnp.float16), fine[1]))
        joining = matmul((narrow(where(earlier, left), jnp.float16), fine[0]))
        x = where(functools.partial(_joined_at, level), joining, x)
    return from_identity(row_beta, x)


def _joined_at(level: int, row: Any, column: Any) -> Any:
    return (((row ^ column) & (TILE - 2**level)) == 2**level) & _in_half(level, 0, row, column)


def _in_half(level: int, half: int, row: Any, column: Any) -> Any:
    return (column & 2**level) == half * 2**level
