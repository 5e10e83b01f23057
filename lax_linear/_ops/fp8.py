"""Matrix products in FP8 for training (arXiv:2209.05433): E4M3 for inputs and weights, E5M2 for gradients.

Each array is scaled by its own current maximum. Flax's FP8 layers take the maxima of earlier steps instead. That is
state which its gradient must overwrite, and a model would no longer be a pytree that any optimizer can update.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from lax_linear._ops import backends
from lax_linear._ops.dispatch import choose_implementation
from lax_linear._ops.sharding.shards import mesh_needs
from lax_linear.pallas_kernels.shard_map_compat import varying_alike

OP = "fp8_rounding"
# The name under which a `jax.checkpoint` policy can keep the results and the rounded operands.
RESIDUALS = "fp8_products"

_MANTISSA = (1 << 23) - 1


class Scaled(NamedTuple):
    values: Array  # a matrix in FP8
    scale: Array  # a power of two, in float32


def fp8_products(x: Array, kernels: Sequence[Array], implementation: str | None = None) -> list[Array]:
    """`x` [...,I] times each kernel [I,O] of its dtype, with FP8 operands here and in the gradients."""
    results = _products(*varying_alike((lax.collapse(x, 0, x.ndim - 1), list(kernels))), implementation)
    return [checkpoint_name(y, RESIDUALS).reshape(*x.shape[:-1], y.shape[1]) for y in results]


def rounded_gradient(dy: Array, implementation: str | None = None) -> tuple[Scaled, Scaled]:
    """In E5M2, and the same transposed."""
    name = choose_implementation(OP, implementation, dy, needs=mesh_needs([dy]), warn=False)
    if not backends.is_kernel(name):
        values, scale = _scaled(dy, jnp.float8_e5m2)
        return Scaled(values, scale), Scaled(values.T, scale)
    scale = _scale(dy, jnp.float8_e5m2)
    values, transposed = backends.kernels(OP, name).both_ways(dy, 1 / scale)
    return Scaled(values, scale), Scaled(transposed, scale)


@functools.partial(jax.jit, static_argnums=1)
def _scaled(a: Array, dtype: Any) -> Scaled:
    scale = _scale(a, dtype)
    return Scaled((a.astype(jnp.float32) * (1 / scale)).astype(dtype), scale)


def _scale(a: Array, dtype: Any) -> Array:
    """A power of two scales exactly, so one token moves another's rounding only where that underflows."""
    size = jnp.abs(a)
    largest = jnp.max(jnp.where(size < jnp.inf, size, 0), initial=0)  # NaN and infinity spoil only their own rows.
    least_scale = jnp.maximum(largest.astype(jnp.float32) / float(jnp.finfo(dtype).max), 2.0**-100)
    bits = (lax.bitcast_convert_type(least_scale, jnp.int32) + _MANTISSA) & ~_MANTISSA
    return lax.bitcast_convert_type(bits, jnp.float32)


def _dot(a: Scaled, b: Scaled, axes: tuple[int, int], dtype: Any, precision: lax.Precision) -> Array:
    """XLA hands this form to cuBLAS with its scale. DEFAULT precision means the tensor cores' fast accumulation."""
    wide = jnp.float32 if dtype == jnp.float16 else dtype  # The unscaled sums would overflow.
    sums = lax.dot_general(a.values, b.values, ((axes[:1], axes[1:]), ((), ())), precision, wide)
    return (sums * (a.scale * b.scale).astype(wide)).astype(dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _products(x: Array, kernels: list[Array], implementation: str | None) -> list[Array]:
    return _forward(x, kernels, implementation)[0]


def _forward(x: Array, kernels: list[Array], _: str | None) -> tuple[list[Array], list[Scaled]]:
    rows, *weights = operands = [_scaled(a, jnp.float8_e4m3fn) for a in (x, *kernels)]
    # As bits: `jax.checkpoint` rounds the floats that it keeps as if E4M3 had infinities, which spoils all above 240.
    saved = [a._replace(values=a.values.view(jnp.uint8)) for a in operands]
    results = [_dot(rows, weight, (1, 0), x.dtype, lax.Precision.DEFAULT) for weight in weights]
    return results, checkpoint_name(saved, RESIDUALS)


def _backward(implementation: str | None, saved: list[Scaled], cotangents: list[Array]) -> tuple[Array, list[Array]]:
    rows, *weights = (a._replace(values=a.values.view(jnp.float8_e4m3fn)) for a in saved)
    scaled, transposed = zip(*(rounded_gradient(dy, implementation) for dy in cotangents), strict=True)
    dtype = cotangents[0].dtype
    terms = (_dot(dy, weight, (1, 1), dtype, lax.Precision.DEFAULT) for dy, weight in zip(scaled, weights, strict=True))
    dx = functools.reduce(lambda total, term: term + total, terms)  # In this order cuBLAS does every addition.
    # Sums over all tokens are too long for fast accumulation.
    return dx, [_dot(rows, dy, (0, 1), dtype, lax.Precision.HIGHEST) for dy in transposed]


_products.defvjp(_forward, _backward)
