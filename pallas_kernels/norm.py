"""The arguments of an RMS norm, as every implementation takes them, and what its kernels share."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

MOST_CHANNELS = 8192


class NormOperands(NamedTuple):
    x: Array  # […,D]
    gate: Array | None  # […,D]
    weight: Array  # [D], float32


def refusal(x: Array) -> str | None:
    if x.dtype == jnp.float64:
        return "the kernel has no float64"
    if jax.export.is_symbolic_dim(x.size) or not 0 < x.size < 2**31 * x.shape[-1]:
        return f"x has the shape {list(x.shape)}"
    return f"D = {x.shape[-1]} is above {MOST_CHANNELS}" if x.shape[-1] > MOST_CHANNELS else None


def with_slope(gate: Array, sigmoid: Array, activation: str | None) -> tuple[Array, Array]:
    """The activation's value and slope, given the gate's sigmoid."""
    slope = sigmoid * (1 - sigmoid)
    return (gate * sigmoid, sigmoid + gate * slope) if activation == "silu" else (sigmoid, slope)
