"""The first doublings of `squares.inverse`, as PTX.

A warp holds 16 rows of a tile, and so one diagonal block of 16×16. Until blocks outgrow that, it needs neither shared
memory nor the other warps, and a thread works on 8 elements instead of 32.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lax_linear.pallas_kernels.mosaic import ptx
from lax_linear.pallas_kernels.mosaic.ptx import arith, mgpu, vector

LEVELS = 4
_SIZE, _WARPS = 8, 4  # elements of a block in a thread


def double(kk: Array, beta: Array) -> Array:
    """X in its diagonal blocks of 16×16, and zeros elsewhere."""

    def emit(tile: Any, row_betas: Any) -> Any:
        thread, elements = ptx._scalar(ptx._thread()), ptx._elements(tile)
        zero, one = (mgpu.c(x, ptx._f32()) for x in (0.0, 1.0))
        owns = [(thread // 32 == warp).registers.item() for warp in range(_WARPS)]
        block = elements[:_SIZE]
        for warp in range(1, _WARPS):
            block = [arith.select(owns[warp], a, b) for a, b in zip(elements[warp * _SIZE :], block, strict=False)]
        where = _Where(thread & 31)
        by_half = [arith.negf(vector.extract(x, [], [0])) for x in row_betas.registers.flat]
        row_beta = [by_half[down // 8] for down, _ in ptx._OFFSETS[:_SIZE]]
        column_beta = [
            _from_lane(by_half[right // 8], (thread & 3) * 8 + right % 8 * 4) for _, right in ptx._OFFSETS[:_SIZE]
        ]

        def from_identity(beta: list, x: list) -> list:
            scaled = [zero if b is zero else arith.mulf(a, b) for a, b in zip(beta, x, strict=True)]
            return _packed(where(lambda row, column: row == column, [one] * _SIZE, scaled))

        def joined(level: int, new: list, old: list) -> list:
            return where(
                lambda row, column: (((row ^ column) & (16 - 2**level)) == 2**level) & (row > column), new, old
            )

        x, right = joined(0, block, [zero] * _SIZE), _transposed(_packed(block))
        for level in range(1, LEVELS):
            left = _product(from_identity(column_beta, x), right)
            x = joined(level, _product(_packed(left), _transposed(from_identity(row_beta, x))), x)
        return ptx._tile([a if a is zero else arith.select(mine, a, zero) for mine in owns for a in x])

    return ptx._inline(emit, [kk, beta], ptx._type(kk.shape, jnp.float32))


class _Where:
    def __init__(self, lane: Any) -> None:
        self.known, self.traced = ptx._first_element(np.arange(32)), ptx._first_element(lane)

    def __call__(self, pattern: ptx.Pattern, chosen: list, other: list) -> list:
        selected = []
        for (down, right), a, b in zip(ptx._OFFSETS, chosen, other, strict=False):
            holds = pattern(self.known[0] + down, self.known[1] + right)
            if holds.all() or not holds.any():
                selected.append(a if holds.all() else b)
            else:
                selected.append(
                    arith.select(pattern(self.traced[0] + down, self.traced[1] + right).registers.item(), a, b)
                )
        return selected


def _from_lane(value: Any, lane: Any) -> Any:
    return ptx._assembly("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [ptx._f32()], [value, lane.registers.item()])[0]


def _packed(block: list) -> list:
    """Four squares of 8×8 in float16, column by column: a left operand."""
    return [
        ptx._assembly("cvt.rn.f16x2.f32 $0, $2, $1;", [ptx._i32()], block[n : n + 2])[0] for n in range(0, _SIZE, 2)
    ]


def _transposed(squares: list) -> list:
    """A left operand as a right one."""
    return [ptx._assembly("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [ptx._i32()], [x])[0] for x in squares]


def _product(left: list, right: list) -> list:
    code = "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {0f00000000, 0f00000000, 0f00000000, 0f00000000};"
    return [x for n in (0, 2) for x in ptx._assembly(code, [ptx._f32()] * 4, [*left, *right[n : n + 2]])]
