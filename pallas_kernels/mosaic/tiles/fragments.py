"""Tiles in registers, held as tensor cores hold them, and vectors with one entry per row or per column of a tile."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels import compat
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, interpreted, loop_zero, plgpu
from lax_linear.pallas_kernels.mosaic.tiles import ptx
from lax_linear.pallas_kernels.mosaic.tiles.inline_asm import Pattern


def zeros() -> Array:
    return _as_tile(0.0)


def row_zeros() -> Array:
    return plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), plgpu.Layout.WGMMA.reduce(1))


def column_zeros() -> Array:
    return plgpu.layout_cast(jnp.zeros(TILE, jnp.float32), plgpu.Layout.WGMMA.reduce(0))


def load_tile(ref: Ref, *, transposed: bool = False) -> Array:
    if transposed and not interpreted():
        tile = plgpu.load(ref.transpose((1, 0)), layout=plgpu.Layout.WGMMA_TRANSPOSED, optimized=False)
        return plgpu.layout_cast(tile, plgpu.Layout.WGMMA)
    tile = plgpu.load(ref, layout=plgpu.Layout.WGMMA, optimized=False)
    return tile.T if transposed else tile


def store_tile(ref: Ref, tile: Array, *, transposed: bool = False) -> None:
    if transposed and not interpreted():
        ref.transpose((1, 0))[...] = plgpu.layout_cast(tile, plgpu.Layout.WGMMA_TRANSPOSED)
    else:
        ref[...] = tile.T if transposed else tile


def load_per_row(ref: Ref) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(1), optimized=False)


def load_per_column(ref: Ref) -> Array:
    return plgpu.load(ref, layout=plgpu.Layout.WGMMA.reduce(0), optimized=False)


def store_for_head(ref: Ref, chunk: Array, head: Array, vector: Array) -> None:
    """Into a [chunks,CHUNK,HV] array."""
    if compat.MOSAIC_CHECKS_STORES and not interpreted():
        plgpu.store(ref.at[chunk, :, head], vector.astype(ref.dtype), optimized=False)
    else:
        ref[chunk, :, head] = vector.astype(ref.dtype)


def per_row(vector: Array) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (TILE, TILE), (0,)), plgpu.Layout.WGMMA)


def per_column(vector: Array) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, (TILE, TILE), (1,)), plgpu.Layout.WGMMA)


class Axis(NamedTuple):
    """How to make and use vectors along one axis of a tile."""

    load: Callable[[Ref], Array]
    spread: Callable[[Array], Array]
    zeros: Callable[[], Array]


ROWS, COLUMNS = Axis(load_per_row, per_row, row_zeros), Axis(load_per_column, per_column, column_zeros)


def rows() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), 0, layout=plgpu.Layout.WGMMA) + loop_zero()


def columns() -> Array:
    return plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), 1, layout=plgpu.Layout.WGMMA) + loop_zero()


def row_indices() -> Array:
    return jnp.arange(TILE, dtype=jnp.int32) if interpreted() else ptx.row_indices()


def ones_before(stop: Array, dtype: Any = jnp.bfloat16) -> Array:
    """A 16-bit tile whose row i has ones in its first `stop[i]` columns, and zeros after."""
    return (columns() < per_row(stop)).astype(dtype) if interpreted() else ptx.ones_before(stop, dtype)


def where_before(stop: Array, chosen: Array, other: Array) -> Array:
    """In float32: `chosen` in the first `stop[i]` columns of row i, and `other` after."""
    if interpreted():
        return jnp.where(columns() < per_row(stop), chosen, other)
    return ptx.select_before(stop, chosen, other)


def narrow(tile: Array, dtype: Any = jnp.bfloat16) -> Array:
    return tile.astype(dtype) if interpreted() or tile.dtype == dtype else ptx.narrow(tile, dtype)


def widen(tile: Array) -> Array:
    return tile.astype(jnp.float32) if interpreted() or tile.dtype != jnp.bfloat16 else ptx.widen(tile)


def keep(condition: Array, value: Array) -> Array:
    return lax.select(condition, value, jnp.zeros_like(value))


def where(pattern: Pattern, chosen: Array | float, other: Array | float = 0.0) -> Array:
    """In float32, for a pattern that is known when tracing."""
    chosen, other = _as_tile(chosen), _as_tile(other)
    return jnp.where(pattern(rows(), columns()), chosen, other) if interpreted() else ptx.select(pattern, chosen, other)


# Patterns. With the difference on one side, each costs one comparison per element at most.


def lower(row: Any, column: Any) -> Any:
    return row - column >= 0


def below(row: Any, column: Any) -> Any:
    return row - column > 0


def upper(row: Any, column: Any) -> Any:
    return row - column <= 0


def above(row: Any, column: Any) -> Any:
    return row - column < 0


def even(row: Any, column: Any) -> Any:
    return (column & 1) == 0


def diagonal(tile: Array) -> Array:
    return jnp.diagonal(tile) if interpreted() else ptx.diagonal(tile)


def swap_neighbours(tile: Array) -> Array:
    """Columns 2j and 2j + 1, in float32. One thread holds both."""
    return tile.reshape(TILE, -1, 2)[..., ::-1].reshape(TILE, TILE) if interpreted() else ptx.swap_neighbours(tile)


def dot_rows(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, 1)


def _as_tile(value: Array | float) -> Array:
    return (
        plgpu.layout_cast(jnp.full((TILE, TILE), value, jnp.float32), plgpu.Layout.WGMMA)
        if isinstance(value, float)
        else value
    )
