"""Products of tiles by `mma.sync`, as PTX. Each warp takes 16 rows, and so reads all of the right operand.

`plgpu.mma` would hold that operand whole, in 64 registers, and takes no accumulator as its left one.
"""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.launch import TILE
from lax_linear.pallas_kernels.mosaic.tiles.inline_asm import (
    ELEMENTS,
    PAIRS,
    assembly,
    elements_of,
    f32,
    inline,
    mgpu,
    operand_list,
    pairs_of,
    scalar,
    tile_of,
    type_name,
    value_type,
)
from lax_linear.pallas_kernels.mosaic.tiles.ptx import SLICES, Address

_ZEROS = "{0f00000000, 0f00000000, 0f00000000, 0f00000000}"


def products(lefts: Sequence[Array], right: Address, onto: Sequence[Array] | None, columns: int = TILE) -> list[Array]:
    """Each of `lefts`, 16-bit tiles in registers, times one tile in shared memory, or only its first `columns`."""
    count, kind = len(lefts), type_name(lefts[0].dtype)
    first_left = count * ELEMENTS * (1 if onto is None else 2)
    lane = f"${first_left + count * PAIRS}"
    lines = [".reg .b32 at, b<4>;"]
    for depth in range(SLICES):
        for across in range(-(-columns // 16)):
            # A load takes 16×16 elements, which are the right operands of two instructions.
            down, along = (across, depth) if right.transposed else (depth, across)
            load = f"ldmatrix.sync.aligned.m8n8.x4{'' if right.transposed else '.trans'}.shared.b16"
            lines.append(f"xor.b32 at, {lane}, {32 * along};")
            lines.append(f"{load} {{b0, b1, b2, b3}}, [at + {right.constant + 16 * 128 * down}];")
            for n in range(count):
                for half, b in enumerate(("{b0, b1}", "{b2, b3}")):
                    total = operand_list(n * ELEMENTS + 8 * across + 4 * half, 4)
                    a, start = operand_list(first_left + n * PAIRS + 4 * depth, 4), total if onto or depth else _ZEROS
                    lines.append(f"mma.sync.aligned.m16n8k16.row.col.f32.{kind}.{kind}.f32 {total}, {a}, {b}, {start};")

    def emit(start: Any, *tiles: Any) -> list[Any]:
        inputs = [*(x for a in tiles[:count] for x in pairs_of(a)), (start + _lane_start(right)).registers.item()]
        tied = [x for total in tiles[count:] for x in elements_of(total)]
        totals = assembly("\n".join(lines), [f32()] * (count * ELEMENTS), inputs, tied)
        return [tile_of(totals[n * ELEMENTS : (n + 1) * ELEMENTS]) for n in range(count)]

    return inline(emit, [right.traced, *lefts, *(onto or ())], [value_type((TILE, TILE), jnp.float32)] * count)


def _lane_start(tile: Address) -> Any:
    """The offset of the 16 bytes that this lane names in the first load."""
    lane = scalar(mgpu.thread_idx()) & 31
    row, unit = (lane // 16 * 8 + (lane & 7), (lane & 15) // 8) if tile.transposed else (lane & 15, lane // 16)
    return row * 128 + (unit ^ (lane & 7)) * 16
