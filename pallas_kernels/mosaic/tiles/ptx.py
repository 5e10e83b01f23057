"""Tile traffic and masks, written as PTX.

Pallas's own forms of these take about twice the instructions: it puts two barriers around each store and compares
indices for each element of a mask.

Tiles in shared memory have 16-bit elements, in rows of 128 bytes with the widest swizzle.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, plgpu
from lax_linear.pallas_kernels.mosaic.tiles.generation import before_hopper
from lax_linear.pallas_kernels.mosaic.tiles.inline_asm import (
    OFFSETS,
    PAIRS,
    Pattern,
    arith,
    assembly,
    elements_of,
    f32,
    first_element,
    from_lane,
    i32,
    inline,
    llvm,
    mgpu,
    narrowed_pairs,
    operand_list,
    packed_tile_of,
    pairs_of,
    row_vector_of,
    scalar,
    selected,
    thread_index,
    tile_of,
    type_name,
    value_type,
    vector,
)

SLICES = 4  # a product takes one instruction for each slice of 16 channels


class Address(NamedTuple):
    """In bytes. The constant part stays out of registers."""

    traced: Array
    constant: int = 0
    transposed: bool = False  # between shared memory and registers

    @property
    def whole(self) -> Array:
        return self.traced + self.constant


def address(ref: Ref) -> Array:
    """Where a swizzled buffer starts."""

    def emit(_: Any, memory: Any) -> Any:
        start = llvm.ptrtoint(i32(), mgpu.utils.memref_ptr(memory))
        return scalar(start)

    kind = plgpu.RefType((plgpu.SwizzleTransform(128),))
    return plgpu.inline_mgpu(arg_types=(kind,), return_type=value_type(()))(emit)(ref)


def load(source: Address, dtype: Any) -> Array:
    def emit(start: Any) -> Any:
        code = _each_slice(PAIRS, source, "ldmatrix{kind} {registers}, {place};", first=0)
        return packed_tile_of(assembly(code, [i32()] * PAIRS, [start.registers.item(), _row_start(source)]), dtype)

    return inline(emit, [source.traced], value_type((TILE, TILE), dtype))


def store(tiles: Sequence[tuple[Address, Array]]) -> None:
    """Writes once every warp has finished reading what was there."""
    by_words = before_hopper()

    def emit(*values: Any) -> None:
        mgpu.warpgroup_barrier()
        for (destination, _), start, value in zip(tiles, values[::2], values[1::2], strict=True):
            if by_words:
                _store_words(destination, start, pairs_of(value))
                continue
            code = _each_slice(0, destination, "stmatrix{kind} {place}, {registers};", first=2)
            assembly(code, [], [start.registers.item(), _row_start(destination), *pairs_of(value)])

    inline(emit, [a for destination, value in tiles for a in (destination.traced, value)], None)


def barrier() -> None:
    inline(mgpu.warpgroup_barrier, [], None)


def narrow(tile: Array, dtype: Any) -> Array:
    def emit(value: Any) -> Any:
        return packed_tile_of(narrowed_pairs(elements_of(value), dtype), dtype)

    return inline(emit, [tile], value_type(tile.shape, dtype))


def widen(tile: Array) -> Array:
    """From bfloat16, anew at each call: a float32 copy kept for the next use would take twice the registers."""

    def emit(value: Any) -> Any:
        code = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return tile_of([x for pair in pairs_of(value) for x in assembly(code, [f32()] * 2, [pair])])

    return inline(emit, [tile], value_type(tile.shape, jnp.float32))


def select(pattern: Pattern, chosen: Array, other: Array) -> Array:
    def emit(*values: Any) -> Any:
        return tile_of(selected(pattern, *map(elements_of, values), threads=128))

    return inline(emit, [chosen, other], value_type(chosen.shape, jnp.float32))


def select_before(stop: Array, chosen: Array, other: Array) -> Array:
    def emit(limits: Any, *values: Any) -> Any:
        column = first_element(scalar(thread_index()))[1].registers.item()
        stops = [arith.subi(vector.extract(x, [], [0]), column) for x in limits.registers.flat]
        code = ".reg .pred p; setp.gt.s32 p, $1, {}; selp.f32 $0, $2, $3, p;"
        elements = zip(OFFSETS, *map(elements_of, values), strict=True)
        return tile_of([assembly(code.format(at[1]), [f32()], [stops[at[0] // 8], a, b])[0] for at, a, b in elements])

    return inline(emit, [stop, chosen, other], value_type(chosen.shape, jnp.float32))


def swap_neighbours(tile: Array) -> Array:
    def emit(value: Any) -> Any:
        elements = elements_of(value)
        return tile_of([elements[n ^ 1] for n in range(len(elements))])

    return inline(emit, [tile], value_type(tile.shape, jnp.float32))


def row_indices() -> Array:
    def emit() -> Any:
        row = first_element(scalar(thread_index()))[0]
        return row_vector_of([(row + down).registers.item() for down in (0, 8)], is_signed=True)

    return inline(emit, [], value_type((TILE,)))


def ones_before(stop: Array, dtype: Any) -> Array:
    """Compares two elements at a time, as 16-bit floats."""
    compared = jnp.float16 if before_hopper() else dtype
    kind = f"{type_name(compared)}x2"
    compare = f"set.lt.{kind}.{kind} $0, $1, $2;"
    if compared != dtype:
        compare = "set.lt.u32.f16x2 $0, $1, $2; and.b32 $0, $0, 0x3f803f80;"  # two ones in bfloat16

    def emit(limits: Any) -> Any:
        column = first_element(scalar(thread_index()))[1].registers.item()
        code = f".reg .s32 n; .reg .f32 x; sub.s32 n, $1, $2; cvt.rn.f32.s32 x, n; cvt.rn.{kind}.f32 $0, x, x;"
        stops = [assembly(code, [i32()], [vector.extract(x, [], [0]), column])[0] for x in limits.registers.flat]
        words = []
        for down, right in OFFSETS[::2]:
            neighbours = mgpu.c(np.array([right, right + 1], compared).view(np.int32).item(), i32())
            words += assembly(compare, [i32()], [neighbours, stops[down // 8]])
        return packed_tile_of(words, dtype)

    return inline(emit, [stop], value_type((TILE, TILE), dtype))


def diagonal(tile: Array) -> Array:
    def emit(value: Any) -> Any:
        x, thread = dict(zip(OFFSETS, elements_of(value), strict=True)), scalar(thread_index())
        row = (thread & 31) // 4

        def of_half(down: int) -> Any:
            picked = x[down, down]
            for warp, i in np.ndindex(4, 2):
                mine = (thread & 0b1100100) == 32 * warp + 4 * i
                picked = arith.select(mine.registers.item(), x[down, 16 * warp + down + i], picked)
            return from_lane(picked, 4 * row + row // 2)

        return row_vector_of([of_half(0), of_half(8)])

    return inline(emit, [tile], value_type((TILE,), jnp.float32))


def _store_words(tile: Address, start: Any, pairs: Sequence[Any]) -> None:
    """`stmatrix` by hand. A thread's pair is in row `lane // 4` of a square of 8×8, which `movmatrix` transposes."""
    thread = scalar(mgpu.thread_idx()) & 127
    warp, row = thread // 32, (thread & 31) // 4
    first = row * 128 + ((warp * 2) ^ row) * 16 if tile.transposed else (warp * 16 + row) * 128 + row * 16
    lines = [".reg .b32 at, word;"]
    for n, (block, half) in enumerate(np.ndindex(8, 2)):
        across, down = (half, block) if tile.transposed else (block, half)
        move = "movmatrix.sync.aligned.m8n8.trans.b16" if tile.transposed else "mov.b32"
        lines.append(f"{move} word, ${n + 1}; xor.b32 at, $0, {16 * across};")
        lines.append(f"st.shared.b32 [at + {tile.constant + 8 * 128 * down}], word;")
    assembly(
        "\n".join([*lines, "bar.warp.sync -1;"]), [], [(start + first + (thread & 3) * 4).registers.item(), *pairs]
    )


def _row_start(tile: Address) -> Any:
    """The offset of the 16 bytes of a tile's first slice that this thread names."""
    thread = scalar(mgpu.thread_idx()) & 127
    warp, upper = thread // 32, (thread & 31) // 16
    if tile.transposed:
        row, unit = upper * 8 + (thread & 7), warp * 2 + (thread & 15) // 8
    else:
        row, unit = warp * 16 + (thread & 15), upper
    return (row * 128 + (unit ^ (thread & 7)) * 16).registers.item()


def _each_slice(outputs: int, tile: Address, instruction: str, *, first: int) -> str:
    """The instruction's first two inputs are the tile's address and `_row_start`; its registers start at `first`."""
    kind, lines = f".sync.aligned.m8n8.x4{'.trans' * tile.transposed}.shared.b16", [".reg .b32 at;"]
    for n in range(SLICES):
        across, down = (0, 16 * 128 * n) if tile.transposed else (32 * n, 0)
        place, registers = f"[at + {tile.constant + down}]", operand_list(first + 4 * n, 4)
        lines.append(f"xor.b32 at, ${outputs + 1}, {across}; add.u32 at, at, ${outputs};")
        lines.append(instruction.format(kind=kind, place=place, registers=registers))
    return "\n".join(lines)
