"""Tiles in shared memory, and their products."""

import contextvars
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic import ptx
from lax_linear.pallas_kernels.mosaic.backend import TILE, Ref, interpreted, loop_zero, plgpu
from lax_linear.pallas_kernels.mosaic.registers import narrow, widen

_ROW_BYTES = 128  # of the widest swizzle

_in_flight: contextvars.ContextVar[tuple["Sum", ...]] = contextvars.ContextVar("in_flight", default=())


def tile_width(dtype: Any) -> int:
    return _ROW_BYTES // jnp.dtype(dtype).itemsize


class TileArray(NamedTuple):
    """Shared memory for an array of tiles. Four-byte tiles are half as wide, so that rows fit the swizzle."""

    shape: tuple[int, ...]
    dtype: Any = jnp.bfloat16

    def allocation(self) -> Any:
        width = tile_width(self.dtype)
        shape = (1, *self.shape, TILE, width)  # the first axis is for `loop_zero`
        if interpreted():
            return plgpu.SMEM(shape, self.dtype)
        swizzle = plgpu.SwizzleTransform(_ROW_BYTES)
        views = (plgpu.TilingTransform((8, width)), swizzle), (swizzle,)
        return plgpu.RefUnion(*(plgpu.SMEM(shape, self.dtype, transforms=view) for view in views))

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
        """Tensor cores, copies and other warps see the value only after `plgpu.commit_smem`."""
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
    plgpu.commit_smem()


def wait_for_stores(*, but: int = 0) -> None:
    """Until the copies to global memory, but for that many of the latest, have read their tiles."""
    plgpu.wait_smem_to_gmem(but, wait_read_only=True)


def in_two_parts(tiles: Tiles | Sequence[Tiles], value: Array) -> list[tuple[Tiles, Array]]:
    """For `publish`: a high and a low part, which together keep 16 bits."""
    high = narrow(value)
    return [(tiles[0], high), (tiles[1], narrow(value - widen(high)))]


def _store(values: Sequence[tuple[Tiles | Transposed, Array]]) -> None:
    if all(_plain(place).addressed for place, _ in values):
        ptx.store([(place.address, narrow(value, _plain(place).array.dtype)) for place, value in values])
    else:
        for place, value in values:
            tile = _plain(place)
            tile.grouped[...] = (value if place is tile else value.T).astype(tile.array.dtype).view(tile.grouped.dtype)


def _plain(a: Tiles | Transposed) -> Tiles:
    return a.tile if isinstance(a, Transposed) else a


Product = tuple[Array | Tiles | Transposed, Tiles | Transposed]


class Sum:
    """A float32 sum of products, on which tensor cores work while the code goes on.

    The operands must not change until `result`, which must be called in the same branch or loop body.
    A left operand may be in registers.
    """

    def __init__(self, *terms: Product, onto: Array | None = None) -> None:
        if interpreted():
            total = sum((_values(a) @ _values(b) for a, b in terms), jnp.float32(0))
            self._total = total if onto is None else onto + total
        else:
            dtype = _plain(terms[0][1]).array.dtype
            operands = [(_operand(a, left=True), _operand(b, left=False)) for a, b in terms]
            self._total = ptx.start_products(operands, dtype, onto)
            _in_flight.set((*_in_flight.get(), self))

    def result(self) -> Array:
        if interpreted():
            return self._total
        sums = _in_flight.get()
        _in_flight.set(tuple(other for other in sums if other is not self))
        return ptx.finish_products(self._total, later=len(sums) - 1 - sums.index(self))


def matmul(*terms: Product, onto: Array | None = None) -> Array:
    return Sum(*terms, onto=onto).result()


def results(sums: Sequence[Sum]) -> list[Array]:
    return [total.result() for total in sums]


def _operand(a: Array | Tiles | Transposed, *, left: bool) -> Any:
    if isinstance(a, Transposed):
        return ptx.Operand(a.tile.address, summed_along_rows=left)
    return ptx.Operand(a.address, summed_along_rows=not left) if isinstance(a, Tiles) else a


def _values(a: Array | Tiles | Transposed) -> Array:
    if isinstance(a, Transposed):
        return a.tile.wide().T
    return a.wide() if isinstance(a, Tiles) else a.astype(jnp.float32)
