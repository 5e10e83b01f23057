"""Products of tiles on the tensor cores: by wgmma on Hopper, and elsewhere by `mma.sync`, which does not run ahead."""

import contextvars
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.hopper import wgmma
from lax_linear.pallas_kernels.mosaic.launch import TILE, interpreted
from lax_linear.pallas_kernels.mosaic.tiles import mma
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from lax_linear.pallas_kernels.mosaic.tiles.smem import Tiles, Transposed, untransposed
from lax_linear.pallas_kernels.records import given

_in_flight: contextvars.ContextVar[tuple["AsyncMatmul", ...]] = contextvars.ContextVar("in_flight", default=())


Product = tuple[Array | Tiles | Transposed, Tiles | Transposed]


class AsyncMatmul:
    """A float32 sum of products, on which tensor cores work while the code goes on.

    The operands must not change until `result`, which must be called in the same branch or loop body.
    A left operand may be in registers.
    """

    def __init__(self, *terms: Product, onto: Array | None = None) -> None:
        if interpreted():
            total = sum((_values(a) @ _values(b) for a, b in terms), jnp.float32(0))
            self._total = total if onto is None else onto + total
        elif not on_hopper():
            for a, b in terms:
                (onto,) = matmul_each([a], b, onto=None if onto is None else [onto])
            self._total = given(onto)
        else:
            dtype = untransposed(terms[0][1]).array.dtype
            operands = [(_operand(a, left=True), _operand(b, left=False)) for a, b in terms]
            self._total = wgmma.start_products(operands, dtype, onto)
            _in_flight.set((*_in_flight.get(), self))

    def result(self) -> Array:
        if interpreted() or not on_hopper():
            return self._total
        sums = _in_flight.get()
        _in_flight.set(tuple(other for other in sums if other is not self))
        return wgmma.finish_products(self._total, later=len(sums) - 1 - sums.index(self))


def matmul(*terms: Product, onto: Array | None = None) -> Array:
    return AsyncMatmul(*terms, onto=onto).result()


def matmul_each(
    lefts: Sequence[Array | Tiles | Transposed],
    right: Tiles | Transposed,
    *,
    onto: Sequence[Array] | None = None,
    columns: int = TILE,
) -> list[Array]:
    """`mma.sync` is bound by reading its right operand, which these share. Results past `columns` may be anything."""
    if interpreted() or on_hopper():
        return results([AsyncMatmul((a, right), onto=onto[n] if onto else None) for n, a in enumerate(lefts)])
    return mma.products(
        [a.load() if isinstance(a, Tiles | Transposed) else a for a in lefts], right.address, onto, columns
    )


def results(sums: Sequence[AsyncMatmul]) -> list[Array]:
    return [total.result() for total in sums]


def _operand(a: Array | Tiles | Transposed, *, left: bool) -> Any:
    if isinstance(a, Transposed):
        return wgmma.Operand(a.tile.address, summed_along_rows=left)
    return wgmma.Operand(a.address, summed_along_rows=not left) if isinstance(a, Tiles) else a


def _values(a: Array | Tiles | Transposed) -> Array:
    if isinstance(a, Transposed):
        return a.tile.wide().T
    return a.wide() if isinstance(a, Tiles) else a.astype(jnp.float32)
