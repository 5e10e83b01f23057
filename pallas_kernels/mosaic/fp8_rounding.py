"""A gradient in E5M2, as it lies and transposed, in one pass. FP8 products on Hopper only sum along rows of memory.

Each thread takes a block of 16×8 elements, which it transposes among its own registers.
"""

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.launch import Ref, unavailable
from lax_linear.pallas_kernels.mosaic.threads import Span
from lax_linear.pallas_kernels.target import Target

_ROWS, _COLUMNS, _BLOCK = 16, 8, 128


def unsupported(a: Array, target: Target) -> str | None:
    if jax.export.is_symbolic_dim(a.size) or a.size == 0 or any(size % _ROWS for size in a.shape):
        return f"it takes sizes in multiples of {_ROWS}"
    return "it does not take float64" if a.dtype == jnp.float64 else unavailable(target)


def both_ways(a: Array, factor: Array) -> tuple[Array, Array]:
    """`factor · a` and its transpose. What is not finite becomes NaN."""

    def kernel(refs: tuple[Ref, Ref], out: tuple[Ref, Ref], _: object, down: Array, across: Array) -> None:
        # A warp covers 64×64, so that it writes 64 bytes of a row either way.
        thread = threads.thread_index()
        row, column = (thread >> 3 & 3) + (thread >> 6) * 4, (thread & 7) + (thread >> 5 & 1) * 8
        rows = Span(down * _BLOCK + row * _ROWS, _ROWS, stop=a.shape[0] if a.shape[0] % _BLOCK else None)
        columns = Span(across * _BLOCK + column * _COLUMNS, _COLUMNS, stop=a.shape[1] if a.shape[1] % _BLOCK else None)
        x = threads.load(refs[0], (rows, columns), cache=".nc")
        x = threads.fma(x, 0.0, x * refs[1][0])  # The store would round infinity to the largest number.
        threads.store(out[0], (rows, columns), x)
        threads.store(out[1], (columns, rows), threads.rearranged(lambda _, block: block.swapaxes(0, 1), x))

    results = tuple(jax.ShapeDtypeStruct(shape, jnp.float8_e5m2) for shape in (a.shape, a.shape[::-1]))
    grid = tuple(pl.cdiv(size, _BLOCK) for size in a.shape)
    return threads.launch(kernel, (a, factor.reshape(1)), results, name="fp8_rounding", grid=grid)
