"""Tensor-core products, tile traffic and masks, written as PTX.

Pallas's own forms of these take about twice the instructions: it rebuilds a 64-bit descriptor for every product,
clears accumulators by hand, puts two barriers around each store and compares indices for each element of a mask.

A thread holds 32 elements of a tile: for each of 8 blocks of columns, two neighbours in each of two rows 8 apart.
Tiles in shared memory have 16-bit elements, in rows of 128 bytes with the widest swizzle.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lax_linear.pallas_kernels.compat import mosaic_internals
from lax_linear.pallas_kernels.mosaic.backend import TILE, Ref, plgpu

mgpu, ir, arith, llvm, vector = mosaic_internals()

Pattern = Callable[[Any, Any], Any]  # of a row and a column; may use +, -, ^, &, | and comparisons

_ELEMENTS, _PAIRS, _SLICES = 32, 16, 4  # a product takes one instruction for each slice of 16 channels
_OFFSETS = [(8 * half, 8 * block + i) for block in range(8) for half in range(2) for i in range(2)]
_DESCRIPTOR_HIGH = 0x40000040  # the 128-byte swizzle, and 1,024 bytes between groups of eight rows
_DESCRIPTOR_TRANSPOSED = 0x400000


class Address(NamedTuple):
    """In bytes. The constant part stays out of registers."""

    traced: Array
    constant: int = 0
    transposed: bool = False  # between shared memory and registers


class Operand(NamedTuple):
    address: Address
    summed_along_rows: bool


def address(ref: Ref) -> Array:
    """Where a swizzled buffer starts."""

    def emit(_: Any, memory: Any) -> Any:
        start = llvm.ptrtoint(_i32(), mgpu.utils.memref_ptr(memory))
        return _scalar(start)

    kind = plgpu.RefType((plgpu.SwizzleTransform(128),))
    return plgpu.inline_mgpu(arg_types=(kind,), return_type=_type(()))(emit)(ref)


def start_products(terms: Sequence[tuple[Array | Operand, Operand]], dtype: Any, onto: Array | None) -> Array:
    """Starts summing the products. Only `finish_products` may touch the result."""
    kind = _name(dtype)
    given = [] if onto is None else [onto]
    given += [a.address.traced if isinstance(a, Operand) else a for term in terms for a in term]

    def emit(*values: Any) -> Any:
        supplied, lines = iter(values), ["wgmma.fence.sync.aligned;"]
        tied = [] if onto is None else _elements(next(supplied))
        inputs: list[Any] = []

        def named(*registers: Any) -> list[str]:
            inputs.extend(registers)
            return [f"${_ELEMENTS + len(tied) + n}" for n in range(len(inputs) - len(registers), len(inputs))]

        def slices(operand: Array | Operand, descriptor: str) -> list[tuple[str, str]]:
            """For each slice, the code that prepares the operand and how the product names it."""
            value = next(supplied)
            if not isinstance(operand, Operand):
                pairs = named(*_pairs(value))
                return [("", _braces(pairs[4 * n : 4 * n + 4])) for n in range(_SLICES)]
            (start,), across = named(value.registers.item()), operand.summed_along_rows
            first = operand.address.constant // 16 + across * _DESCRIPTOR_TRANSPOSED
            code = "bfe.u32 low, {}, 4, 14; add.u32 low, low, {}; mov.b64 {}, {{low, {}}};"
            steps = (first + n * (128 if across else 2) for n in range(_SLICES))
            return [(code.format(start, step, descriptor, _DESCRIPTOR_HIGH), descriptor) for step in steps]

        adds = int(onto is not None)
        for a, b in terms:
            flags = ", ".join(str(int(x.summed_along_rows)) for x in (a, b) if isinstance(x, Operand))
            for (left_code, left), (right_code, right) in zip(slices(a, "left"), slices(b, "right"), strict=True):
                product = f"wgmma.mma_async.sync.aligned.m64n64k16.f32.{kind}.{kind} {_registers(0, _ELEMENTS)}"
                lines.append(f"{left_code} {right_code} {product}, {left}, {right}, {adds}, 1, 1, {flags};")
                adds = 1
        body = "\n".join([*lines, "wgmma.commit_group.sync.aligned;"])
        return _tile(_assembly(f".reg .b32 low; .reg .b64 left, right;\n{body}", [_f32()] * _ELEMENTS, inputs, tied))

    return _inline(emit, given, _type((TILE, TILE), jnp.float32))


def finish_products(total: Array, *, later: int) -> Array:
    """Waits until only the `later` most recent sums are in flight."""

    def emit(value: Any) -> Any:
        wait = f"wgmma.wait_group.sync.aligned {later};"
        return _tile(_assembly(wait, [_f32()] * _ELEMENTS, [], tied=_elements(value)))

    return _inline(emit, [total], _type(total.shape, total.dtype))


def load(source: Address, dtype: Any) -> Array:
    def emit(start: Any) -> Any:
        code = _each_slice(_PAIRS, source, "ldmatrix{kind} {registers}, {place};", first=0)
        return _packed_tile(_assembly(code, [_i32()] * _PAIRS, [start.registers.item(), _row_start(source)]), dtype)

    return _inline(emit, [source.traced], _type((TILE, TILE), dtype))


def store(tiles: Sequence[tuple[Address, Array]]) -> None:
    """Writes once every warp has finished reading what was there."""

    def emit(*values: Any) -> None:
        mgpu.warpgroup_barrier()
        for (destination, _), start, value in zip(tiles, values[::2], values[1::2], strict=True):
            code = _each_slice(0, destination, "stmatrix{kind} {place}, {registers};", first=2)
            _assembly(code, [], [start.registers.item(), _row_start(destination), *_pairs(value)])

    _inline(emit, [a for destination, value in tiles for a in (destination.traced, value)], None)


def narrow(tile: Array, dtype: Any) -> Array:
    def emit(value: Any) -> Any:
        x, code = _elements(value), f"cvt.rn.{_name(dtype)}x2.f32 $0, $2, $1;"
        pairs = [_assembly(code, [_i32()], x[n : n + 2])[0] for n in range(0, _ELEMENTS, 2)]
        return _packed_tile(pairs, dtype)

    return _inline(emit, [tile], _type(tile.shape, dtype))


def widen(tile: Array) -> Array:
    """From bfloat16, anew at each call: a float32 copy kept for the next use would take twice the registers."""

    def emit(value: Any) -> Any:
        code = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xffff0000;"
        return _tile([x for pair in _pairs(value) for x in _assembly(code, [_f32()] * 2, [pair])])

    return _inline(emit, [tile], _type(tile.shape, jnp.float32))


def select(pattern: Pattern, chosen: Array, other: Array) -> Array:
    """Elements on which all threads agree cost nothing, and those that agree with each other share a comparison."""
    rows, columns = _first_element(np.arange(128))

    def emit(*values: Any) -> Any:
        row, column = _first_element(_scalar(_thread()))
        conditions, selected = {}, []
        for (down, right), a, b in zip(_OFFSETS, *map(_elements, values), strict=True):
            holds = pattern(rows + down, columns + right)
            if holds.all() or not holds.any():
                selected.append(a if holds.all() else b)
                continue
            if holds.tobytes() not in conditions:
                conditions[holds.tobytes()] = pattern(row + down, column + right).registers.item()
            selected.append(arith.select(conditions[holds.tobytes()], a, b))
        return _tile(selected)

    return _inline(emit, [chosen, other], _type(chosen.shape, jnp.float32))


def row_indices() -> Array:
    def emit() -> Any:
        row, one = _first_element(_scalar(_thread()))[0], ir.VectorType.get((1,), _i32())
        halves = [vector.broadcast(one, (row + down).registers.item()) for down in (0, 8)]
        return _fragments(halves, mgpu.WGMMA_ROW_LAYOUT, (TILE,), is_signed=True)

    return _inline(emit, [], _type((TILE,)))


def ones_before(stop: Array, dtype: Any) -> Array:
    """Compares two elements at a time, as 16-bit floats."""
    kind = f"{_name(dtype)}x2"

    def emit(limits: Any) -> Any:
        column = _first_element(_scalar(_thread()))[1].registers.item()
        code = f".reg .s32 n; .reg .f32 x; sub.s32 n, $1, $2; cvt.rn.f32.s32 x, n; cvt.rn.{kind}.f32 $0, x, x;"
        stops = [_assembly(code, [_i32()], [vector.extract(x, [], [0]), column])[0] for x in limits.registers.flat]
        words = []
        for down, right in _OFFSETS[::2]:
            neighbours = mgpu.c(np.array([right, right + 1], dtype).view(np.int32).item(), _i32())
            words += _assembly(f"set.lt.{kind}.{kind} $0, $1, $2;", [_i32()], [neighbours, stops[down // 8]])
        return _packed_tile(words, dtype)

    return _inline(emit, [stop], _type((TILE, TILE), dtype))


def diagonal(tile: Array) -> Array:
    def emit(value: Any) -> Any:
        x, thread = dict(zip(_OFFSETS, _elements(value), strict=True)), _scalar(_thread())
        row = (thread & 31) // 4

        def of_half(down: int) -> Any:
            picked = x[down, down]
            for warp, i in np.ndindex(4, 2):
                mine = (thread & 0b1100100) == 32 * warp + 4 * i
                picked = arith.select(mine.registers.item(), x[down, 16 * warp + down + i], picked)
            holder = (4 * row + row // 2).registers.item()
            (entry,) = _assembly("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", [_f32()], [picked, holder])
            return vector.broadcast(ir.VectorType.get((1,), _f32()), entry)

        return _fragments([of_half(0), of_half(8)], mgpu.WGMMA_ROW_LAYOUT, (TILE,))

    return _inline(emit, [tile], _type((TILE,), jnp.float32))


def _first_element(thread: Any) -> tuple[Any, Any]:
    return thread // 32 * 16 + (thread & 31) // 4, (thread & 3) * 2


def _thread() -> Any:
    """The index in the warpgroup, anew at each call, so that masks are not made before a loop and spilled."""
    (thread,) = _assembly("mov.u32 $0, %tid.x;", [_i32()], [])
    return arith.andi(thread, mgpu.c(127, _i32()))


def _row_start(tile: Address) -> Any:
    """The offset of the 16 bytes of a tile's first slice that this thread names."""
    thread = _scalar(mgpu.thread_idx()) & 127
    warp, upper = thread // 32, (thread & 31) // 16
    if tile.transposed:
        row, piece = upper * 8 + (thread & 7), warp * 2 + (thread & 15) // 8
    else:
        row, piece = warp * 16 + (thread & 15), upper
    return (row * 128 + (piece ^ (thread & 7)) * 16).registers.item()


def _each_slice(outputs: int, tile: Address, instruction: str, *, first: int) -> str:
    """The instruction's first two inputs are the tile's address and `_row_start`; its registers start at `first`."""
    kind, lines = f".sync.aligned.m8n8.x4{'.trans' * tile.transposed}.shared.b16", [".reg .b32 at;"]
    for n in range(_SLICES):
        across, down = (0, 16 * 128 * n) if tile.transposed else (32 * n, 0)
        place, registers = f"[at + {tile.constant + down}]", _registers(first + 4 * n, 4)
        lines.append(f"xor.b32 at, ${outputs + 1}, {across}; add.u32 at, at, ${outputs};")
        lines.append(instruction.format(kind=kind, place=place, registers=registers))
    return "\n".join(lines)


def _assembly(code: str, outputs: Sequence[Any], inputs: Sequence[Any], tied: Sequence[Any] = ()) -> list[Any]:
    """Operands are numbered outputs first, then the `tied` values that they start from, then inputs."""

    def kind(of: Any) -> str:
        return "f" if of == _f32() else "r"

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


def _inline(emit: Callable[..., Any], arguments: Sequence[Array], result: Any) -> Any:
    layouts = [_type(a.shape).layout for a in arguments]
    return plgpu.inline_mgpu(arg_types=layouts, return_type=result)(lambda _, *values: emit(*values))(*arguments)


def _type(shape: tuple[int, ...], dtype: Any = jnp.int32) -> Any:
    layout = (plgpu.Layout.WG_SPLAT(()), plgpu.Layout.WGMMA.reduce(1), plgpu.Layout.WGMMA)[len(shape)]
    return plgpu.ShapeDtypeStruct(shape, jnp.dtype(dtype), layout=layout)


def _elements(tile: Any) -> list[Any]:
    return [vector.extract(pair, [], [i]) for pair in tile.registers.flat for i in range(2)]


def _pairs(tile: Any) -> list[Any]:
    word = ir.VectorType.get((1,), _i32())
    return [vector.extract(vector.bitcast(word, pair), [], [0]) for pair in tile.registers.flat]


def _tile(elements: Sequence[Any]) -> Any:
    pair = ir.VectorType.get((2,), _f32())
    pairs = [vector.from_elements(pair, elements[n : n + 2]) for n in range(0, _ELEMENTS, 2)]
    return _fragments(pairs, mgpu.WGMMA_LAYOUT, (TILE, TILE))


def _packed_tile(words: Sequence[Any], dtype: Any) -> Any:
    word, pair = ir.VectorType.get((1,), _i32()), ir.VectorType.get((2,), ir.Type.parse(_name(dtype)))
    pairs = [vector.bitcast(pair, vector.broadcast(word, x)) for x in words]
    return _fragments(pairs, mgpu.WGMMA_LAYOUT, (TILE, TILE))


def _fragments(registers: Sequence[Any], layout: Any, shape: tuple[int, ...], is_signed: bool | None = None) -> Any:
    array = np.asarray(registers, object).reshape(layout.registers_shape(shape))
    return mgpu.FragmentedArray(_registers=array, _layout=layout, _is_signed=is_signed)


def _scalar(value: Any) -> Any:
    return mgpu.FragmentedArray.splat(value, (), is_signed=True)


def _registers(first: int, count: int) -> str:
    return _braces([f"${n}" for n in range(first, first + count)])


def _braces(names: Sequence[str]) -> str:
    return "{" + ", ".join(names) + "}"


def _name(dtype: Any) -> str:
    return {"bfloat16": "bf16", "float16": "f16"}[jnp.dtype(dtype).name]


def _i32() -> Any:
    return ir.IntegerType.get_signless(32)


def _f32() -> Any:
    return ir.F32Type.get()
