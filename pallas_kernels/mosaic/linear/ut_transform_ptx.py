"""The first doublings of `ut_transform.inverse`, as PTX.

A warp holds 16 rows of a tile, and so one diagonal block of 16×16. Until blocks outgrow that, it needs neither shared
memory nor the other warps, and a thread works on 8 elements instead of 32.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.tiles.inline_asm import (
    OFFSETS,
    arith,
    assembly,
    elements_of,
    f32,
    from_lane,
    i32,
    inline,
    mgpu,
    narrowed_pairs,
    scalar,
    selected,
    thread_index,
    tile_of,
    value_type,
    vector,
)

LEVELS = 4
_SIZE, _WARPS = 8, 4  # a thread's elements of a block, and the blocks of a tile

Block = list[Any]

_select = functools.partial(selected, threads=32)


def inverted_blocks(kk: Array, beta: Array, joined_at: Callable[[int, Any, Any], Any]) -> Array:
    """X in its diagonal blocks, and zeros elsewhere. `joined_at` is the pattern of what a level adds."""

    def emit(tile: Any, betas: Any) -> Any:
        thread, elements = scalar(thread_index()), elements_of(tile)
        zeros, ones = ([mgpu.c(x, f32())] * _SIZE for x in (0.0, 1.0))
        owns = [(thread // 32 == warp).registers.item() for warp in range(_WARPS)]
        block = elements[:_SIZE]
        for warp in range(1, _WARPS):
            block = [arith.select(owns[warp], elements[warp * _SIZE + n], a) for n, a in enumerate(block)]
        halves = [arith.negf(vector.extract(x, [], [0])) for x in betas.registers.flat]
        row_beta = [halves[down // 8] for down, _ in OFFSETS[:_SIZE]]
        by_column = {right: from_lane(halves[right // 8], (thread & 3) * 8 + right % 8 * 4) for right in (0, 1, 8, 9)}
        column_beta = [by_column[right] for _, right in OFFSETS[:_SIZE]]

        def from_identity(beta: Block, x: Block) -> Block:
            scaled = [b if b is zeros[0] else arith.mulf(a, b) for a, b in zip(beta, x, strict=True)]
            return _left(_select(lambda row, column: row == column, ones, scaled))

        x, pairs = _select(functools.partial(joined_at, 0), block, zeros), _right(_left(block))
        for level in range(1, LEVELS):
            left = _left(_product(from_identity(column_beta, x), pairs))
            x = _select(functools.partial(joined_at, level), _product(left, _right(from_identity(row_beta, x))), x)
        return tile_of([a if a is zeros[0] else arith.select(mine, a, zeros[0]) for mine in owns for a in x])

    return inline(emit, [kk, beta], value_type(kk.shape, jnp.float32))


def _left(block: Block) -> Block:
    """As a left operand: four squares of 8×8 in float16."""
    return narrowed_pairs(block, jnp.float16)


def _right(squares: Block) -> Block:
    """A left operand as a right one."""
    return [assembly("movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", [i32()], [x])[0] for x in squares]


def _product(left: Block, right: Block) -> Block:
    operands = "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {0f00000000, 0f00000000, 0f00000000, 0f00000000}"
    code = f"mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {operands};"
    return [x for n in (0, 2) for x in assembly(code, [f32()] * 4, [*left, *right[n : n + 2]])]
