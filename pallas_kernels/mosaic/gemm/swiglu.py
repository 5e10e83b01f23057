"""The gradient of SwiGLU (Shazeer, arXiv:2002.05202), at the end of the product before it. For Hopper.

    h = silu(gate)·up,  y = h W
    dh = dy Wᵀ,  d_up = dh·silu(gate),  d_gate = dh·up·silu'(gate)

dh never reaches memory, and h is made again for W's gradient.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.hopper.ping_pong import BLOCK, CORNERS, ROWS, Block, Tuning, product
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, prefetch, unavailable
from lax_linear.pallas_kernels.target import Target

TUNING = Tuning(stages=5, slots=1)


def unsupported(x: Array, weight: Array, target: Target) -> str | None:
    if x.dtype != jnp.bfloat16:
        return f"it takes bfloat16, not {x.dtype}"
    if jax.export.is_symbolic_dim(x.size) or x.size == 0 or math.prod(x.shape[:-1]) % ROWS:
        return f"it takes tokens in multiples of {ROWS}"
    if any(size % BLOCK for size in weight.shape):
        return f"it takes widths in multiples of {BLOCK}"
    return unavailable(target)


def gradients(gate_up: Array, weight: Array, dy: Array) -> tuple[Array, Array]:
    """The gradient of `gate_up` [N,2F], and h, for `weight` [F,D] and `dy` [N,D]."""
    slots, width = TUNING.slots, len(weight)

    def finish(block: Block, gate_up: Ref, out: tuple[Ref, Ref]) -> None:
        def halves(ref: Ref, top: int, left: int) -> list[Ref]:
            return [ref.at[block.place(top, left + start)] for start in (0, width)]

        sources = [halves(gate_up, *corner) for corner in CORNERS]
        for n in range(slots):
            block.fetch(n, sources[n])
        for source in itertools.chain(*sources[slots:]):
            prefetch(source)
        dh = block.multiply()
        for n, (i, j) in enumerate(CORNERS):
            gate, up = block.fetched(n, 2)
            results = _backward(gate, up, dh[i : i + TILE, j : j + TILE])
            block.store(n, results, [*halves(out[0], i, j), out[1].at[block.place(i, j)]])
            if n + slots < len(CORNERS):
                block.fetch(n + slots, sources[n + slots])

    results = tuple(jax.ShapeDtypeStruct((len(dy), n * width), dy.dtype) for n in (2, 1))
    options: dict[str, Any] = {"tuning": TUNING, "stored": 3, "fetched": 2, "transposed": True}
    return product(finish, (dy, weight), gate_up, results, name="swiglu_backward", **options)


def _backward(gate: Array, up: Array, dh: Array) -> tuple[Array, Array, Array]:
    share = 0.5 + 0.5 * jnp.tanh(0.5 * gate)
    silu = gate * share
    return dh * up * (share + silu * (1 - share)), dh * silu, silu * up
