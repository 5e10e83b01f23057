"""RMSNorm (Zhang and Sennrich, arXiv:1910.07467) backwards, in one pass over memory where XLA takes two or three.

r = (mean(x²) + eps)^−½,  unit = r·x,  y = unit·weight·activation(gate)
d_unit = dy·activation(gate)·weight,  dx = r·(d_unit − unit·mean(unit·d_unit))
d_gate = dy·unit·weight·activation'(gate),  d_weight = Σ dy·activation(gate)·unit
"""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.norm import MOST_CHANNELS, NormOperands, refusal, with_slope
from lax_linear.pallas_kernels.target import Target
from lax_linear.pallas_kernels.triton.backend import Ref, Schedule, iota, launch, load, store, tile_size, unavailable
from lax_linear.pallas_kernels.triton.fast_math import sigmoid


@dataclass(frozen=True)
class Tuning:
    elements: int = 2048  # of a tile, unless one row has more
    per_warp: int = 256
    steps: int = 16  # tiles per program, which writes one partial sum for the weight


TUNING = Tuning()


def unsupported(x: Array, target: Target) -> str | None:
    return refusal(x) or unavailable(target)


def gradients(
    inputs: NormOperands, dy: Array, onto: Array | None, *, eps: float, activation: str | None
) -> NormOperands:
    """For `dy`, the gradient of `RMSNorm(x) · activation(gate)`. `onto` is added to that of `x`."""
    shape = inputs.x.shape
    rows, channels = math.prod(shape[:-1]), shape[-1]
    width = tile_size(channels, MOST_CHANNELS)
    tile = max(1, TUNING.elements // width), width
    tiles = -(-rows // tile[0])

    def kernel(refs: tuple[Ref, ...], out: NormOperands, program: Array) -> None:
        column = iota((width,))
        inside = column < channels if width > channels else None
        weight = load(refs[-1], (column,), inside)[None]

        def step(index: Array, d_weight: Array) -> Array:
            row = index * tile[0] + iota((tile[0], 1))
            exists = row < rows
            at, mask = (row, column[None]), exists if inside is None else exists & inside[None]
            x, gate, dy, onto = (None if ref is None else load(ref, at, mask).astype(jnp.float32) for ref in refs[:-1])
            assert x is not None and dy is not None
            value, slope = (1.0, None) if gate is None else with_slope(gate, sigmoid(gate), activation)
            d_normed = dy * value
            d_unit = d_normed * weight
            squares, along = (jnp.sum(x * a, 1, keepdims=True) * (1 / channels) for a in (x, d_unit))
            scale = jnp.where(exists, lax.rsqrt(squares + eps), 0.0)
            unit = x * scale
            dx = (d_unit - unit * (along * scale)) * scale
            store(out.x, at, dx if onto is None else dx + onto, mask)
            if slope is not None:
                store(out.gate, at, dy * unit * weight * slope, mask)
            return d_weight + d_normed * unit

        first = program * TUNING.steps
        d_weight = lax.fori_loop(first, jnp.minimum(first + TUNING.steps, tiles), step, jnp.zeros(tile, jnp.float32))
        store(out.weight, (program, column), jnp.sum(d_weight, 0), inside)

    flat = jax.tree.map(lambda a: a.reshape(rows, channels), (inputs.x, inputs.gate, dy, onto))
    programs = -(-tiles // TUNING.steps)
    dx, d_gate = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), flat[:2])
    results = NormOperands._make((dx, d_gate, jax.ShapeDtypeStruct((programs, channels), jnp.float32)))
    schedule = Schedule(warps=math.prod(tile) // TUNING.per_warp)
    d = launch(kernel, (*flat, inputs.weight), results, name="rms_norm_backward", grid=(programs,), schedule=schedule)
    return NormOperands(d.x.reshape(shape), None if d.gate is None else d.gate.reshape(shape), d.weight.sum(0))
