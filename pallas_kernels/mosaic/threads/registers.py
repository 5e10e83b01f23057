"""Moves among a thread's own registers. They cost no instruction. Shapes and axes here leave out the threads' axis."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from lax_linear.pallas_kernels.mosaic.launch import interpreted
from lax_linear.pallas_kernels.mosaic.threads.block import emit


def rearranged(move: Callable[..., Any], *values: Array) -> Array:
    """`move(xp, *values)`, where `xp` is NumPy or `jax.numpy`. It may only rearrange, and not the last axis."""
    if interpreted():
        return move(jnp, *values)
    shape = move(np, *(np.empty((*x.shape[:-1], 1)) for x in values)).shape[:-1]
    return emit(lambda *registers: move(np, *(r[..., None] for r in registers)), values, shape, values[0].dtype)


def pick(x: Array, *index: Any) -> Array:
    """`x[index]`, of integers, slices and None."""
    return rearranged(lambda _, a: a[index], x)


def stack(values: Sequence[Array], axis: int = 0) -> Array:
    return rearranged(lambda xp, *arrays: xp.stack(arrays, axis), *values)


def unstack(x: Array, axis: int = 0) -> list[Array]:
    return [pick(x, *[slice(None)] * axis, n) for n in range(x.shape[axis])]


def spread(x: Array, shape: tuple[int, ...], *new_axes: int) -> Array:
    """`x` with axes of one inserted, then broadcast to `shape`."""
    return rearranged(lambda xp, a: xp.broadcast_to(xp.expand_dims(a, new_axes), (*shape, a.shape[-1])), x)
