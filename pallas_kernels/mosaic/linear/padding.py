"""Heads of any size, padded with channels of zeros to the next size that the kernels take."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.mosaic.launch import TILE
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from lax_linear.pallas_kernels.operands import Operands


def padded_size(channels: int) -> int:
    """Hopper's kernels take tiles in twos, unless there is only one."""
    unit = 2 * TILE if on_hopper() and channels > TILE else TILE
    return -(-channels // unit) * unit


def padded(a: Array, axes: int = 1) -> Array:
    """Along its last `axes`."""
    widths = [(0, 0)] * (a.ndim - axes) + [(0, padded_size(size) - size) for size in a.shape[-axes:]]
    return jnp.pad(a, widths) if any(after for _, after in widths) else a


def padded_operands(x: Operands) -> Operands:
    g = x.g
    if x.per_channel and isinstance(g, RawDecay):
        g = dataclasses.replace(g, x=padded(g.x), dt_bias=jax.tree.map(padded, g.dt_bias))
    elif x.per_channel:
        g = padded(x.gate)
    tokens = {name: getattr(x, name) for name in ("q", "k", "v", "read_key", "value_key", "turns")}
    return x._replace(g=g, state=None if x.state is None else padded(x.state, 2), **jax.tree.map(padded, tokens))


def trimmed(a: Array, shape: tuple[int, ...]) -> Array:
    return a if a.shape == shape else lax.slice(a, (0,) * a.ndim, shape)
