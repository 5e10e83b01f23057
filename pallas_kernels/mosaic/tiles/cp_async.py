"""Copies between global and shared memory by all threads of a warpgroup, as PTX.

A thread moves 16 bytes of every sixteenth row of a tile, so a warp moves four whole rows at a time.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels import compat
from lax_linear.pallas_kernels.mosaic.launch import Ref, plgpu
from lax_linear.pallas_kernels.mosaic.tiles.inline_asm import (
    arith,
    assembly,
    i32,
    inline,
    ir,
    llvm,
    mgpu,
    scalar,
    value_type,
)
from lax_linear.pallas_kernels.mosaic.tiles.ptx import Address

_BYTES, _ROWS_AT_ONCE, _TURNS = 16, 16, 4


class Window(NamedTuple):
    """A tile's place in a matrix in global memory, whose rows are contiguous and start at multiples of 16 bytes.

    Elements that do not count are read as zeros and never written, so they may lie outside the matrix.
    """

    matrix: Ref
    row: Array | int = 0
    column: Array | int = 0
    rows: Array | int | None = None  # how many count; None for all
    columns: Array | int | None = None  # the same, in whole units of 16 bytes
    row_bits: Sequence[Array] | None = None  # two int32, whose bit r says whether row r counts


def load(source: Window, tile: Address) -> None:
    def emit(shared: Any, places: list[tuple[Any, Any]]) -> None:
        for turn, (place, counts) in enumerate(places):
            size = [] if counts is None else [arith.select(counts, mgpu.c(_BYTES, i32()), mgpu.c(0, i32()))]
            code = f"cp.async.cg.shared.global [$0 + {_offset(tile, turn)}], [$1], {_BYTES}{', $2' * len(size)};"
            assembly(code, [], [shared, place, *size])

    _each_row(emit, source, tile, writes=False)


def store(tile: Address, destination: Window) -> None:
    def emit(shared: Any, places: list[tuple[Any, Any]]) -> None:
        code = "ld.shared.v4.b32 {{$0, $1, $2, $3}}, [$4 + {}];"
        rows = [assembly(code.format(_offset(tile, turn)), [i32()] * 4, [shared]) for turn in range(_TURNS)]
        for words, (place, counts) in zip(rows, places, strict=True):
            _where(counts, "st.global.v4.b32 [$0], {$1, $2, $3, $4};", place, *words)

    _each_row(emit, destination, tile, writes=True)


def prefetch(source: Window) -> None:
    def emit(_: Any, places: list[tuple[Any, Any]]) -> None:
        for place, counts in places:
            _where(counts, "prefetch.global.L2 [$0];", place)

    _each_row(emit, source, Address(jnp.int32(0)), writes=False)


def load_vectors(source: Ref, destination: Ref) -> None:
    """Contiguous on both sides, and at most 16 bytes for each thread."""
    units = source.size * source.dtype.itemsize // _BYTES
    assert 0 < units <= 128

    def emit(_: Any, memory: Any, shared: Any) -> None:
        offset = (scalar(mgpu.thread_idx()) & 127) * _BYTES
        to = scalar(llvm.ptrtoint(i32(), mgpu.utils.memref_ptr(shared))) + offset
        place = arith.addi(_pointer(memory), _long(offset))
        code = f"cp.async.cg.shared.global [$0], [$1], {_BYTES};"
        _where((offset < units * _BYTES).registers.item(), code, to.registers.item(), place)

    kinds = compat.inline_reference(writes=False), compat.inline_reference(writes=True)
    plgpu.inline_mgpu(arg_types=kinds)(emit)(source, destination)


def end_group() -> None:
    _instruction("cp.async.commit_group;")


def wait(pending: int) -> None:
    _instruction(f"cp.async.wait_group {pending};")


def _instruction(code: str) -> None:
    inline(lambda: _where(None, code), [], None)


def _each_row(emit: Callable[..., None], window: Window, tile: Address, *, writes: bool) -> None:
    """`emit(address in the tile, [(address in the matrix, whether it counts) for each of the thread's rows])`."""
    matrix, row, column, rows, columns, row_bits = window
    itemsize, limits = matrix.dtype.itemsize, [n for n in (rows, columns, *(row_bits or ())) if n is not None]

    def lowered(_: Any, memory: Any, start: Any, top: Any, left: Any, *given: Any) -> None:
        (pitch, step), _ = ir.MemRefType(memory.type).get_strides_and_offset()
        assert step == 1 and pitch * itemsize % _BYTES == 0
        thread, limit = scalar(mgpu.thread_idx()) & 127, iter(given)
        down, unit = thread // 8, thread & 7
        across = unit * (_BYTES // itemsize)
        rows_left = None if rows is None else next(limit) - down
        inside, bits = [] if columns is None else [across < next(limit)], list(limit)
        i64 = ir.IntegerType.get_signless(64)
        element = arith.addi(arith.muli(_long(top + down), mgpu.c(pitch, i64)), _long(left + across))
        first, places = arith.addi(_pointer(memory), arith.muli(element, mgpu.c(itemsize, i64))), []
        for below in range(0, _TURNS * _ROWS_AT_ONCE, _ROWS_AT_ONCE):
            tests = inside + ([] if rows_left is None else [rows_left > below])
            if bits:
                word = scalar(arith.shrui(bits[below // 32].registers.item(), down.registers.item()))
                tests.append((word & (1 << below % 32)) != 0)
            counts = None
            for test in tests:
                counts = test.registers.item() if counts is None else arith.andi(counts, test.registers.item())
            places.append((arith.addi(first, mgpu.c(below * pitch * itemsize, i64)), counts))
        emit((start + down * 128 + (unit ^ (down & 7)) * _BYTES).registers.item(), places)

    scalars = [jnp.asarray(n, jnp.int32) for n in (tile.traced, row, column, *limits)]
    kinds = [compat.inline_reference(writes=writes), *[value_type(()).layout] * len(scalars)]
    plgpu.inline_mgpu(arg_types=kinds)(lowered)(matrix, *scalars)


def _where(condition: Any, code: str, *inputs: Any) -> None:
    if condition is None:
        assembly(code, [], inputs)
    else:
        assembly(f"@${len(inputs)} {code}", [], [*inputs, condition])


def _offset(tile: Address, turn: int) -> int:
    return tile.constant + turn * _ROWS_AT_ONCE * 128


def _pointer(memory: Any) -> Any:
    return llvm.ptrtoint(ir.IntegerType.get_signless(64), mgpu.utils.memref_ptr(memory))


def _long(value: Any) -> Any:
    return arith.extsi(ir.IntegerType.get_signless(64), value.registers.item())
