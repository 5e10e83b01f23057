"""FP8 weights as the left operand of a product: widened between shared memory and registers.

`ldmatrix` transposes 16-bit elements, so two neighbouring columns travel together. Of each 16 columns the even ones
become a warp's first eight rows and the odd ones the other eight. `store_transposed` undoes that order.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.launch import TILE
from lax_linear.pallas_kernels.mosaic.tiles import inline_asm as asm
from lax_linear.pallas_kernels.mosaic.tiles.generation import before_hopper

ROW_BYTES = 128

# An e4m3 number's bits, moved to their places in a bfloat16, read as that number times 2⁻¹²⁰, subnormals too.
_EXPONENT_GAP = 2.0**120
_WIDEN = """
.reg .b32 byte, sign, small;
shl.b32 byte, $1, {shift}; and.b32 sign, byte, 0x80008000;
shr.u32 byte, byte, 4; lop3.b32 byte, byte, 0x07f007f0, sign, 0xea;
{product} fma.rn.bf16x2 $0, byte, $2, small;
"""
_PRODUCT = "mul.rn.bf16x2 small, byte, $3;"
_PRODUCT_BEFORE_HOPPER = "mov.b32 small, 0x80008000; fma.rn.bf16x2 small, byte, $3, small;"
# The scale as the sum of two bfloat16 numbers, each in both halves of a word.
_SPLIT = """
.reg .f32 rest; cvt.rn.bf16x2.f32 $0, $2, $2;
shl.b32 rest, $0, 16; sub.f32 rest, $2, rest; cvt.rn.bf16x2.f32 $1, rest, rest;
"""


def load_transposed(address: Array, half: int, scale: Array) -> Array:
    """`scale` times one half of the 64 swizzled rows of 128 weights at `address`, transposed, in bfloat16."""
    product = _PRODUCT_BEFORE_HOPPER if before_hopper() else _PRODUCT
    widenings = [_WIDEN.format(shift=shift, product=product) for shift in (8, 0)]

    def emit(start: Any, factor: Any) -> Any:
        thread = asm.scalar(asm.mgpu.thread_idx()) & 127
        lane = start + (thread & 31) * ROW_BYTES + ((thread // 32 + 4 * half) ^ (thread & 7)) * 16
        parts = asm.assembly(_SPLIT, [asm.i32()] * 2, [factor.registers.item()])
        words = []
        for row in (0, 32):
            code = f"ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {{$0, $1, $2, $3}}, [$4 + {row * ROW_BYTES}];"
            for four in asm.assembly(code, [asm.i32()] * 4, [lane.registers.item()]):
                words += [asm.assembly(widen, [asm.i32()], [four, *parts])[0] for widen in widenings]
        return asm.packed_tile_of(words, jnp.bfloat16)

    return asm.inline(emit, [address, scale * _EXPONENT_GAP], asm.value_type((TILE, TILE), jnp.bfloat16))


def store_transposed(address: Array, total: Array) -> None:
    """Write `total` [64,N], whose rows came from `load_transposed`, as N swizzled rows of 64 in bfloat16."""

    def emit(start: Any, value: Any) -> None:
        thread, elements = asm.scalar(asm.mgpu.thread_idx()) & 127, asm.elements_of(value)
        column_bytes = thread // 32 * 32 + (thread & 31) // 4 * 4
        asm.mgpu.warpgroup_barrier()
        for neighbour in range(2):
            row = (thread & 3) * 2 + neighbour
            place = (start + row * ROW_BYTES + (column_bytes ^ row * 16)).registers.item()
            for block in range(total.shape[1] // 8):
                (pair,) = asm.narrowed_pairs(elements[4 * block + neighbour :: 2][:2], jnp.bfloat16)
                asm.assembly(f"st.shared.b32 [$0 + {8 * block * ROW_BYTES}], $1;", [], [place, pair])

    asm.inline(emit, [address, total], None)
