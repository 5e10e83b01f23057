"""Float32 instructions, and sums in a fixed order: over a thread's registers, and over the lanes of a warp."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lax_linear.pallas_kernels.decay import LOG2_E
from lax_linear.pallas_kernels.mosaic.launch import interpreted
from lax_linear.pallas_kernels.mosaic.threads.block import WARP, emit, ptx, thread_index
from lax_linear.pallas_kernels.mosaic.threads.registers import pick

Operation = Callable[[Array, Array], Array]


def instruction(name: str, stand_in: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise PTX instruction. Its operands broadcast over any axis of registers."""

    def apply(*operands: Array | float) -> Array:
        values = [jnp.asarray(x, jnp.float32) for x in operands]
        if interpreted():
            return stand_in(*values)
        return _each(f"{name}.f32 {', '.join(f'${n}' for n in range(len(values) + 1))};", *values)

    return apply


fma = instruction("fma.rn", lambda a, b, c: a * b + c)
product = instruction("mul.rn", jnp.multiply)  # the compiler may fuse `a * b` into a sum, but not this
exp2 = instruction("ex2.approx.ftz", jnp.exp2)
log2 = instruction("lg2.approx.ftz", jnp.log2)
reciprocal = instruction("rcp.approx.ftz", jnp.reciprocal)
rsqrt = instruction("rsqrt.approx.ftz", lax.rsqrt)
rough_tanh = instruction("tanh.approx", jnp.tanh)  # good to 11 bits: for 16-bit inputs only


def fma_where(mask: Array, a: Array, b: Array, c: Array) -> Array:
    """`a·b + c` where `mask` holds and `c` elsewhere, in one instruction."""
    if interpreted():
        return jnp.where(mask, a * b + c, c)
    return _each("mov.f32 $0, $3; @$4 fma.rn.f32 $0, $1, $2, $0;", a, b, c, mask)


def exp(x: Array) -> Array:
    return exp2(x * LOG2_E)


def sigmoid(x: Array) -> Array:
    return reciprocal(1 + exp2(x * -LOG2_E))


def fold(x: Array, axis: int = 0, operation: Operation = jnp.add) -> Array:
    """Reduce one axis of a thread's registers, by halves."""

    def part(where: Any) -> Array:
        return pick(x, *[slice(None)] * axis, where)

    size = x.shape[axis]
    if size == 1:
        return part(0)
    half = size // 2
    total = fold(operation(part(slice(half)), part(slice(half, 2 * half))), axis, operation)
    return operation(total, part(size - 1)) if size % 2 else total


def dot(a: Array, b: Array, start: Array | float = 0.0) -> Array:
    """`start + Σ a·b` over the first axis of registers, in order. The other axes broadcast."""
    if interpreted():
        return start + jnp.sum(a * b, 0)

    def build(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        add = np.frompyfunc(lambda *each: ptx("fma.rn.f32 $0, $1, $2, $3;", [each[0].type], each)[0], 3, 1)
        for x, y in zip(a, b, strict=True):
            total = add(x, y, total)
        return total

    values = a, b, jnp.asarray(start, jnp.float32)
    return emit(build, values, np.broadcast_shapes(a.shape[1:-1], b.shape[1:-1]), jnp.float32)


def from_lane(x: Array, lane: Array | int) -> Array:
    """The 32-bit registers of another lane of the warp. Each thread may name its own, modulo 32."""
    lane = jnp.asarray(lane, jnp.int32)
    if interpreted():
        return x.at[..., (thread_index() & -WARP) + (lane & (WARP - 1))].get(mode="promise_in_bounds")
    return _each("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", x, lane, ordered=True)


def swap_lanes(x: Array, distance: int) -> Array:
    """The 32-bit registers of lane `own ^ distance`, for a power of two."""
    if interpreted():
        return jnp.flip(x.reshape(*x.shape[:-1], -1, 2, distance), -2).reshape(x.shape)
    return _each(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", x, ordered=True)


def across_lanes(x: Array, lanes: int = WARP, step: int = 1, operation: Operation = jnp.add) -> Array:
    """Reduce over each group of `lanes` lanes that lie `step` apart. All of them get the same bits."""
    for level in range(lanes.bit_length() - 1):
        x = operation(x, swap_lanes(x, step << level))
    return x


def _each(code: str, *values: Array, ordered: bool = False) -> Array:
    def build(*registers: np.ndarray) -> list[Any]:
        return [ptx(code, [each[0].type], each, ordered=ordered)[0] for each in np.broadcast(*registers)]

    return emit(build, values, np.broadcast_shapes(*(x.shape[:-1] for x in values)), values[0].dtype)
