"""Tiles in shared memory."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, interpreted, loop_zero, plgpu
from lax_linear.pallas_kernels.mosaic.tiles import ptx
from lax_linear.pallas_kernels.mosaic.tiles.fragments import narrow, widen
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from lax_linear.pallas_kernels.target import Target

_ROW_BYTES = 128  # of the widest swizzle
_BESIDE_TILES = 7 * 1024


def tiles_that_fit(target: Target, blocks: int = 1) -> int:
    """In each of so many `blocks` on one multiprocessor, beside a few vectors."""
    return (target.shared_memory // blocks - _BESIDE_TILES) // (TILE * _ROW_BYTES)


def tile_width(dtype: Any) -> int:
    return _ROW_BYTES // jnp.dtype(dtype).itemsize


class TileArray(NamedTuple):
    """Shared memory for an array of tiles. Four-byte tiles are half as wide, so that rows fit the swizzle."""

    shape: tuple[int, ...]
    dtype: DTypeLike = jnp.bfloat16

    def allocation(self) -> Any:
        width = tile_width(self.dtype)
        shape = (1, *self.shape, TILE, width)  # the first axis is for `loop_zero`
        if interpreted():
            return plgpu.SMEM(shape, self.dtype)
        swizzle = plgpu.SwizzleTransform(_ROW_BYTES)
        views = (plgpu.TilingTransform((8, width)), swizzle), (swizzle,)
        return (getattr(pl, "RefUnion", None) or plgpu.RefUnion)(
            *(plgpu.SMEM(shape, self.dtype, transforms=view) for view in views)
        )

    def view(self, ref: Ref) -> "Tiles":
        return Tiles(self, (ref, ref), None) if interpreted() else Tiles(self, ref, ptx.address(ref[1]))


class Tiles:
    """Tiles under two views of the same bytes: in groups of eight rows for Pallas's loads, and plain for copies."""

    def __init__(self, array: TileArray, views: Sequence[Ref], start: Array | None, index: tuple = ()) -> None:
        self.array, self.views, self.start, self.index = array, views, start, index

    def __getitem__(self, index: Any) -> "Tiles":
        return Tiles(self.array, self.views, self.start, self.index + (index if isinstance(index, tuple) else (index,)))

    def viewed_as(self, dtype: Any) -> "Tiles":
        return Tiles(self.array._replace(dtype=dtype), self.views, self.start, self.index)

    @property
    def grouped(self) -> Ref:
        return self.views[0].at[loop_zero(), *self.index]

    @property
    def plain(self) -> Ref:
        return self.views[1].at[loop_zero(), *self.index]

    @property
    def T(self) -> "Transposed":
        return Transposed(self)

    @property
    def addressed(self) -> bool:
        """Whether `ptx` moves this tile."""
        return self.start is not None and tile_width(self.array.dtype) == TILE

    @property
    def address(self) -> ptx.Address:
        assert self.start is not None and len(self.index) == len(self.array.shape)
        traced, constant = self.start, 0
        for axis, i in enumerate(self.index):
            offset = i * (math.prod(self.array.shape[axis + 1 :]) * TILE * _ROW_BYTES)
            traced, constant = (traced, constant + offset) if isinstance(i, int) else (traced + offset, constant)
        return ptx.Address(traced, constant)

    def load(self) -> Array:
        return ptx.load(self.address, self.array.dtype) if self.addressed else self.grouped[...].view(self.array.dtype)

    def wide(self) -> Array:
        return widen(self.load())

    def store(self, value: Array) -> None:
        """Tensor cores, copies and other warps see the value only after `commit`."""
        _store([(self, value)])


class Transposed(NamedTuple):
    """A 16-bit tile, seen transposed."""

    tile: Tiles

    @property
    def address(self) -> ptx.Address:
        return self.tile.address._replace(transposed=True)

    def load(self) -> Array:
        return self.tile.load().T if interpreted() else ptx.load(self.address, self.tile.array.dtype)


def publish(*values: tuple[Tiles | Transposed, Array]) -> None:
    """Stores the values for tensor cores and copies to read."""
    _store(values)
    commit()


def commit() -> None:
    """Shows this warpgroup's stores to tensor cores, copies and its other warps."""
    plgpu.commit_smem() if on_hopper() else synchronize()


def synchronize() -> None:
    """Wait for the warpgroup's other warps."""
    if not interpreted():
        ptx.barrier()


def wait_for_stores(*, but: int = 0) -> None:
    """Until the copies to global memory, but for that many of the latest, have read their tiles."""
    if on_hopper():
        plgpu.wait_smem_to_gmem(but, wait_read_only=True)


def high_and_low(tiles: Tiles | Sequence[Tiles], value: Array) -> list[tuple[Tiles, Array]]:
    """For `publish`: a high and a low part, which together keep 16 bits."""
    high = narrow(value)
    return [(tiles[0], high), (tiles[1], narrow(value - widen(high)))]


def _store(values: Sequence[tuple[Tiles | Transposed, Array]]) -> None:
    if all(untransposed(place).addressed for place, _ in values):
        ptx.store([(place.address, narrow(value, untransposed(place).array.dtype)) for place, value in values])
    else:
        for place, value in values:
            tile = untransposed(place)
            tile.grouped[...] = (value if place is tile else value.T).astype(tile.array.dtype).view(tile.grouped.dtype)


def untransposed(a: Tiles | Transposed) -> Tiles:
    return a.tile if isinstance(a, Transposed) else a
