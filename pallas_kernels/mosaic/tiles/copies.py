"""Copies of tiles between global and shared memory.

`start_copy` and `write_tile` are masked, and the same on every GPU. `Copy` and `copy_out` take TMA on Hopper, for
kernels that run there too.
"""

from collections.abc import Iterator
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, interpreted, plgpu, prefetch
from lax_linear.pallas_kernels.mosaic.tiles import cp_async
from lax_linear.pallas_kernels.mosaic.tiles.cp_async import Window
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from lax_linear.pallas_kernels.mosaic.tiles.smem import Tiles, Transposed, commit, publish, synchronize, untransposed


def start_copy(source: Window | Ref, destination: Tiles | Ref) -> None:
    """Into a tile, or from contiguous vectors into others. No warp may still be reading the destination."""
    if not isinstance(destination, Tiles):
        assert not isinstance(source, Window)
        destination.set(source[...]) if interpreted() else cp_async.load_vectors(source, destination)
    elif interpreted():
        destination.plain[...] = _read(source, destination.plain.shape[1])
    else:
        cp_async.load(source, destination.address)


def end_group() -> None:
    """The copies started since the last call are awaited together."""
    if not interpreted():
        cp_async.end_group()


def wait_for_copies(*, but: int = 0) -> None:
    """Until all groups but that many of the latest have arrived, and every warp of the warpgroup has come here."""
    if not interpreted():
        cp_async.wait(but)
        commit()


def write_tile(destination: Window, buffer: Tiles | Transposed, value: Array) -> None:
    """Through `buffer`, so that whole rows reach memory together. It is free again on return."""
    publish((buffer, value))
    _write(untransposed(buffer), destination)


class Copy(NamedTuple):
    source: Ref | Window  # a window only without TMA
    destination: Ref | Tiles
    has_skipped_rows: bool = False  # they may hold anything, and are zeroed on arrival

    def start(self, barrier: Ref) -> None:
        """`barrier` is from `arrivals`."""
        if on_hopper():
            destination = self.destination.plain if isinstance(self.destination, Tiles) else self.destination
            plgpu.copy_gmem_to_smem(self.source, destination, barrier)
            return
        synchronize()
        for window, tile in _each_tile(self.source, self.destination):
            start_copy(window, tile)

    def prefetch(self) -> None:
        """Start bringing the source into the L2 cache."""
        if on_hopper():
            prefetch(self.source)
        elif not interpreted():
            for window, _ in _each_tile(self.source, self.destination):
                cp_async.prefetch(window)


def arrivals(copies: int) -> Ref:
    """Shared memory through which one warpgroup awaits so many of its own `Copy`s."""
    return plgpu.Barrier(num_arrivals=copies) if on_hopper() else None


def wait_for_arrivals(barrier: Ref) -> None:
    if on_hopper():
        plgpu.barrier_wait(barrier)
    else:
        end_group()
        wait_for_copies()


def copy_out(tiles: Tiles, destination: Ref | Window) -> None:
    """Of committed tiles, which must not change until `wait_for_stores`."""
    if on_hopper():
        plgpu.copy_smem_to_gmem(tiles.plain, destination)
    else:
        for window, tile in _each_tile(destination, tiles):
            _write(tile, window)


def add_out(tile: Tiles, destination: Ref) -> None:
    """`copy_out` onto what is there. Only Hopper does it, and not the interpreter."""
    plgpu.copy_smem_to_gmem(tile.plain, destination, reduction_op="add")


def _each_tile(memory: Ref | Window, tiles: Tiles) -> Iterator[tuple[Window, Tiles]]:
    if isinstance(memory, Window):
        yield memory, tiles
    else:
        yield from ((Window(memory.at[*index, :, :]), tiles[index]) for index in np.ndindex(memory.shape[:-2]))


def _write(tile: Tiles, window: Window) -> None:
    if not interpreted():
        return cp_async.store(tile.address, window)
    assert window.row_bits is None
    value = tile.plain[...]
    width = min(value.shape[1], window.matrix.shape[1])
    left = jnp.minimum(window.column, window.matrix.shape[1] - width) if window.columns is not None else window.column
    shift = window.column - left

    def put(first: Array | int, count: int) -> None:
        place = window.matrix.at[pl.ds(window.row + first, count), pl.ds(left, width)]
        part = lax.dynamic_slice_in_dim(value, first, count)[:, :width]
        if window.columns is not None:
            column = jnp.arange(width)[None] - shift
            part = jnp.where((column >= 0) & (column < window.columns), jnp.roll(part, shift, 1), place[...])
        place[...] = part

    def row_by_row() -> None:
        lax.fori_loop(jnp.int32(0), jnp.int32(window.rows), lambda row, _: put(row, 1), None)

    if window.rows is None:
        return put(0, TILE)
    if window.matrix.shape[0] < TILE:
        return row_by_row()
    return lax.cond(window.rows >= TILE, lambda: put(0, TILE), row_by_row)


def _read(window: Window, width: int) -> Array:
    """For the interpreter, with NaN where a GPU would read outside the matrix."""
    row, column = jnp.arange(TILE, dtype=jnp.int32)[:, None], jnp.arange(width, dtype=jnp.int32)[None]
    place = window.matrix[...].at[window.row + row, window.column + column]
    counts = jnp.ones((TILE, width), bool)
    for index, limit in ((row, window.rows), (column, window.columns)):
        counts &= True if limit is None else index < limit
    if window.row_bits is not None:
        counts &= jnp.where(row < 32, window.row_bits[0], window.row_bits[1]) >> (row & 31) & 1 == 1
    return jnp.where(counts, place.get(mode="fill", fill_value=np.nan, wrap_negative_indices=False), 0)
