"""The gradient of Mamba-3's angles (arXiv:2603.15569), one chunk and key tile at a time.

A turn of the state is an imaginary decay, so this is (14) with each pair of channels turned by a right angle, J:

    dθ_t = Σ_{i≥t} (dq·Jq + dk_pairs·Jk)_i − Σ_{j<t} (dk_state·Jk)_j + carry·Σ S·J dS'

dq and dk are without the diagonal, and not yet rounded: a pair of tokens on one side of t cancels between them.
"""

from jax import Array

from lax_linear.pallas_kernels.mosaic.launch import Ref
from lax_linear.pallas_kernels.mosaic.linear.factors import Factors
from lax_linear.pallas_kernels.mosaic.tiles.fragments import (
    diagonal,
    even,
    load_per_column,
    narrow,
    ones_before,
    per_column,
    row_indices,
    swap_neighbours,
    upper,
    where,
    widen,
)
from lax_linear.pallas_kernels.mosaic.tiles.matmul import matmul
from lax_linear.pallas_kernels.mosaic.tiles.smem import Tiles, publish, wait_for_stores


def _across(d: Array, x: Tiles) -> Array:
    """The terms of d·Jx."""
    return d * _turned(x.wide())


def _turned(x: Array) -> Array:
    swapped = swap_neighbours(x)
    return where(even, -swapped, swapped)


class TurnGradient:
    """Each term is left in shared memory as it is found."""

    def __init__(self, terms: Tiles, carry: Ref) -> None:
        *self.from_start, self.to_end = (terms[n] for n in range(3))
        self.carry = carry

    def add_carry(self, products: Array, carry: Array) -> None:
        """`products` is S dS'ᵀ."""
        self.carry[...] = diagonal(_turned(products)) * carry

    def add_to_end(self, dk: Array, k: Tiles) -> None:
        wait_for_stores()  # The last chunk's total left from here.
        self.to_end.store(-_across(dk, k))

    def add_pairs(self, which: int, d: Array, x: Tiles) -> None:
        """Of q or k. Two neighbouring columns hold their sum as a high and a low part."""
        terms = _across(d, x)
        total = terms + swap_neighbours(terms)
        publish((self.from_start[which], where(even, total, total - widen(narrow(total)))))

    def total(self, factors: Factors) -> Tiles:
        """Ready to be copied out."""
        later, earlier = narrow(factors.within_documents(where(upper, 1.0))), ones_before(row_indices())
        terms = [(later, tile) for tile in self.from_start]
        d = matmul(*terms, (earlier, self.to_end), onto=per_column(load_per_column(self.carry)))
        publish((self.to_end, (d + swap_neighbours(d)) * 0.5))
        return self.to_end
