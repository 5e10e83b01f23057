"""Products of tiles by Hopper's asynchronous warpgroup instruction, as PTX.

Pallas's own form takes about twice the instructions: it rebuilds a 64-bit descriptor for every product, and clears
accumulators by hand.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.launch import TILE, distinct_zero
from lax_linear.pallas_kernels.mosaic.tiles.inline_asm import (
    ELEMENTS,
    assembly,
    elements_of,
    f32,
    inline,
    operand_list,
    pairs_of,
    tile_of,
    type_name,
    value_type,
)
from lax_linear.pallas_kernels.mosaic.tiles.ptx import SLICES, Address

_DESCRIPTOR_HIGH = 0x40000040  # the 128-byte swizzle, and 1,024 bytes between groups of eight rows
_DESCRIPTOR_TRANSPOSED = 0x400000


class Operand(NamedTuple):
    address: Address
    summed_along_rows: bool


def start_products(terms: Sequence[tuple[Array | Operand, Operand]], dtype: Any, onto: Array | None) -> Array:
    """Starts summing the products. Only `finish_products` may touch the result."""
    kind = type_name(dtype)
    given = [] if onto is None else [onto]
    # Descriptors kept for a tile's next product would outnumber the uniform registers. The assembler then gives up on
    # those for the whole kernel, and spills.
    zero = distinct_zero()

    def unshared(address: Array) -> Array:
        return address if zero is None else address + zero

    given += [unshared(a.address.traced) if isinstance(a, Operand) else a for term in terms for a in term]

    def emit(*values: Any) -> Any:
        supplied, lines = iter(values), ["wgmma.fence.sync.aligned;"]
        tied = [] if onto is None else elements_of(next(supplied))
        inputs: list[Any] = []

        def named(*registers: Any) -> list[str]:
            inputs.extend(registers)
            return [f"${ELEMENTS + len(tied) + n}" for n in range(len(inputs) - len(registers), len(inputs))]

        def slices(operand: Array | Operand, descriptor: str) -> list[tuple[str, str]]:
            """For each slice, the code that prepares the operand and how the product names it."""
            value = next(supplied)
            if not isinstance(operand, Operand):
                pairs = named(*pairs_of(value))
                return [("", "{" + ", ".join(pairs[4 * n : 4 * n + 4]) + "}") for n in range(SLICES)]
            (start,), across = named(value.registers.item()), operand.summed_along_rows
            first = operand.address.constant // 16 + across * _DESCRIPTOR_TRANSPOSED
            code = "bfe.u32 low, {}, 4, 14; add.u32 low, low, {}; mov.b64 {}, {{low, {}}};"
            steps = (first + n * (128 if across else 2) for n in range(SLICES))
            return [(code.format(start, step, descriptor, _DESCRIPTOR_HIGH), descriptor) for step in steps]

        adds = int(onto is not None)
        for a, b in terms:
            flags = ", ".join(str(int(x.summed_along_rows)) for x in (a, b) if isinstance(x, Operand))
            for (left_code, left), (right_code, right) in zip(slices(a, "left"), slices(b, "right"), strict=True):
                product = f"wgmma.mma_async.sync.aligned.m64n64k16.f32.{kind}.{kind} {operand_list(0, ELEMENTS)}"
                lines.append(f"{left_code} {right_code} {product}, {left}, {right}, {adds}, 1, 1, {flags};")
                adds = 1
        body = "\n".join([*lines, "wgmma.commit_group.sync.aligned;"])
        return tile_of(assembly(f".reg .b32 low; .reg .b64 left, right;\n{body}", [f32()] * ELEMENTS, inputs, tied))

    return inline(emit, given, value_type((TILE, TILE), jnp.float32))


def finish_products(total: Array, *, later: int) -> Array:
    """Waits until only the `later` most recent sums are in flight."""

    def emit(value: Any) -> Any:
        wait = f"wgmma.wait_group.sync.aligned {later};"
        return tile_of(assembly(wait, [f32()] * ELEMENTS, [], tied=elements_of(value)))

    return inline(emit, [total], value_type(total.shape, total.dtype))
