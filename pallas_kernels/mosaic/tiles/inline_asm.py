"""Inline PTX in a Pallas kernel, on the registers of single threads.

A thread holds 32 elements of a tile: for each of 8 blocks of columns, two neighbours in each of two rows 8 apart.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lax_linear.pallas_kernels.compat import mosaic_internals
from lax_linear.pallas_kernels.mosaic.launch import TILE, plgpu

mgpu, ir, arith, llvm, vector = mosaic_internals()

Pattern = Callable[[Any, Any], Any]  # of a row and a column; may use +, -, ^, &, | and comparisons

ELEMENTS, PAIRS = 32, 16
OFFSETS = [(8 * half, 8 * block + i) for block in range(8) for half in range(2) for i in range(2)]


def assembly(code: str, outputs: Sequence[Any], inputs: Sequence[Any], tied: Sequence[Any] = ()) -> list[Any]:
    """Operands are numbered outputs first, then the `tied` values that they start from, then inputs."""

    def kind(of: Any) -> str:
        return {"f32": "f", "i64": "l", "i1": "b"}.get(str(of), "r")

    constraints = [f"={kind(t)}" for t in outputs] + [*map(str, range(len(tied)))] + [kind(a.type) for a in inputs]
    collective = ".sync" in code
    single = outputs[0] if outputs else ir.Type.parse("!llvm.void")
    result = llvm.inline_asm(
        llvm.StructType.get_literal(outputs) if len(outputs) > 1 else single,
        [*tied, *inputs],
        f"{{ {code} }}",
        ",".join(constraints + ["~{memory}"] * collective),
        has_side_effects=True,
        convergent=collective,
    )
    return [llvm.extractvalue(t, result, [n]) for n, t in enumerate(outputs)] if len(outputs) > 1 else [result]


def operand_list(first: int, count: int) -> str:
    return "{" + ", ".join(f"${n}" for n in range(first, first + count)) + "}"


def inline(emit: Callable[..., Any], arguments: Sequence[Array], result: Any) -> Any:
    layouts = [value_type(a.shape).layout for a in arguments]
    return plgpu.inline_mgpu(arg_types=layouts, return_type=result)(lambda _, *values: emit(*values))(*arguments)


def selected(pattern: Pattern, chosen: Sequence[Any], other: Sequence[Any], *, threads: int) -> list[Any]:
    """From the elements of a tile that 128 `threads` hold, or of a block that 32 do.

    Elements on which all threads agree cost nothing, and those that agree with each other share a comparison.
    """
    rows, columns = first_element(np.arange(threads))
    row, column = first_element(scalar(thread_index()) & (threads - 1))
    conditions, result = {}, []
    for (down, right), a, b in zip(OFFSETS[: len(chosen)], chosen, other, strict=True):
        holds = pattern(rows + down, columns + right)
        if holds.all() or not holds.any():
            result.append(a if holds.all() else b)
            continue
        if holds.tobytes() not in conditions:
            conditions[holds.tobytes()] = pattern(row + down, column + right).registers.item()
        result.append(arith.select(conditions[holds.tobytes()], a, b))
    return result


def narrowed_pairs(elements: Sequence[Any], dtype: Any) -> list[Any]:
    code = f"cvt.rn.{type_name(dtype)}x2.f32 $0, $2, $1;"
    return [assembly(code, [i32()], elements[n : n + 2])[0] for n in range(0, len(elements), 2)]


def from_lane(value: Any, lane: Any) -> Any:
    """The float32 `value` of another thread in the warp."""
    return assembly("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [f32()], [value, lane.registers.item()])[0]


def value_type(shape: tuple[int, ...], dtype: Any = jnp.int32) -> Any:
    layout = (plgpu.Layout.WG_SPLAT(()), plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA)[len(shape)]
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout=layout)


def elements_of(tile: Any) -> list[Any]:
    return [vector.extract(pair, [], [i]) for pair in tile.registers.flat for i in range(2)]


def pairs_of(tile: Any) -> list[Any]:
    word = ir.VectorType.get((1,), i32())
    return [vector.extract(vector.bitcast(word, pair), [], [0]) for pair in tile.registers.flat]


def tile_of(elements: Sequence[Any]) -> Any:
    pair = ir.VectorType.get((2,), f32())
    pairs = [vector.from_elements(pair, elements[n : n + 2]) for n in range(0, ELEMENTS, 2)]
    return fragments(pairs, mgpu.WGMMA_LAYOUT, (TILE, TILE))


def packed_tile_of(words: Sequence[Any], dtype: Any) -> Any:
    word, pair = ir.VectorType.get((1,), i32()), ir.VectorType.get((2,), ir.Type.parse(type_name(dtype)))
    pairs = [vector.bitcast(pair, vector.broadcast(word, x)) for x in words]
    return fragments(pairs, mgpu.WGMMA_LAYOUT, (TILE, TILE))


def row_vector_of(halves: Sequence[Any], is_signed: bool | None = None) -> Any:
    """From the entries of a thread's two rows."""
    registers = [vector.broadcast(ir.VectorType.get((1,), x.type), x) for x in halves]
    return fragments(registers, mgpu.WGMMA_ROW_LAYOUT, (TILE,), is_signed)


def fragments(registers: Sequence[Any], layout: Any, shape: tuple[int, ...], is_signed: bool | None = None) -> Any:
    array = np.asarray(registers, object).reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=array, _layout=layout, _is_signed=is_signed)


def scalar(value: Any) -> Any:
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)


def thread_index() -> Any:
    """The index in the warpgroup, anew at each call, so that masks are not made before a loop and spilled."""
    (thread,) = assembly("mov.u32 $0, %tid.x;", [i32()], [])
    return arith.andi(thread, mgpu.c(127, i32()))


def first_element(thread: Any) -> tuple[Any, Any]:
    return thread // 32 * 16 + (thread & 31) // 4, (thread & 3) * 2


def type_name(dtype: Any) -> str:
    return {"bfloat16": "bf16", "float16": "f16"}[jnp.dtype(dtype).name]


def i32() -> Any:
    return ir.IntegerType.get_signless(32)


def f32() -> Any:
    return ir.F32Type.get()
