"""RMS norms, computed in float32 whatever the inputs' dtype."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from lax_linear._ops import backends
from lax_linear._ops.checks import accumulator_dtype, check_shape, float_array
from lax_linear._ops.derivatives import differentiable_as
from lax_linear._ops.dispatch import choose_implementation
from lax_linear._ops.sharding.shards import mesh_needs, per_shard
from lax_linear.pallas_kernels.norm import NormOperands
from lax_linear.pallas_kernels.shard_map_compat import varying_alike

SUM = "rms_norm_sum"  # for `jax.checkpoint` policies
_ACTIVATIONS = {"silu": jax.nn.silu, "sigmoid": jax.nn.sigmoid}


class _Form(NamedTuple):
    eps: float
    dtype: Any  # of the result
    activation: str | None = None
    forks: bool = False  # whether x is a second result


def gated_rms_norm(
    x: ArrayLike,
    gate: ArrayLike,
    weight: ArrayLike | None,
    *,
    eps: float,
    activation: str = "silu",
    implementation: str | None = None,
) -> Array:
    """`RMSNorm(x) · activation(gate)` over the last axis, where `RMSNorm(x) = weight · x / √(mean(x²) + eps)`.

    Args:
        x, gate: […,D], of one shape.
        weight: [D], or None for ones.
        eps: added to the mean square.
        activation: "silu" or "sigmoid".
        implementation: "reference" or "xla", or "mosaic" or "triton" for a kernel in the backward pass. None picks
            the fastest.

    Returns:
        An array with `x`'s shape and dtype.

    Example:
        >>> import jax.numpy as jnp, lax_linear as ll
        >>> ll.gated_rms_norm(jnp.array([2.0, -2.0]), jnp.zeros(2), None, eps=0.0, activation="sigmoid").tolist()
        [0.5, -0.5]
    """
    x, gate = float_array("x", x), float_array("gate", gate)
    check_shape("gate", gate, {"…,D": x.shape})
    if activation not in _ACTIVATIONS:
        raise ValueError(f"activation must be 'silu' or 'sigmoid', got {activation!r}")
    return _run(x, gate, weight, _Form(eps, x.dtype, activation), implementation)[0]


def add_rms_norm(
    x: ArrayLike, residual: ArrayLike, weight: ArrayLike | None, *, eps: float, implementation: str | None = None
) -> tuple[Array, Array]:
    """`(RMSNorm(x + residual), x + residual)` over the last axis.

    Args:
        x, residual: […,D], of one shape.
        weight: [D], or None for ones.
        eps: added to the mean square.
        implementation: as in `gated_rms_norm`.

    Returns:
        The normalised sum in `x`'s dtype, and the sum in `residual`'s, so a float32 residual stream stays float32.

    Example:
        >>> import jax.numpy as jnp, lax_linear as ll
        >>> normed, total = ll.add_rms_norm(jnp.ones(2), jnp.array([1.0, -3.0]), jnp.ones(2), eps=0.0)
        >>> normed.tolist(), total.tolist()
        ([1.0, -1.0], [2.0, -2.0])
    """
    x, residual = float_array("x", x), float_array("residual", residual)
    check_shape("residual", residual, {"…,D": x.shape})
    if x.dtype == residual.dtype:
        # cuBLAS takes this sum into the product that makes x. Were x kept for the backward pass, it could not.
        total = checkpoint_name(x + residual, SUM)
    else:
        dtype = accumulator_dtype(x, residual)
        total = (x.astype(dtype) + residual.astype(dtype)).astype(residual.dtype)
    return _run(total, None, weight, _Form(eps, x.dtype, forks=True), implementation)


def rms_norm(x: Array, weight: ArrayLike | None, *, eps: float, implementation: str | None) -> Array:
    return _run(x, None, weight, _Form(eps, x.dtype), implementation)[0]


def forked_rms_norm(x: Array, weight: ArrayLike | None, *, eps: float, implementation: str | None) -> Any:
    """`(RMSNorm(x), x)`. Going on from that `x` lets the backward pass add its two gradients on the way."""
    return _run(x, None, weight, _Form(eps, x.dtype, forks=True), implementation)


def _run(
    x: Array, gate: Array | None, weight: ArrayLike | None, form: _Form, requested: str | None
) -> tuple[Array, Any]:
    if x.ndim == 0:
        raise ValueError("x must have shape […,D], got a scalar")
    if not form.eps >= 0:
        raise ValueError(f"eps must not be negative, got {form.eps!r}")
    weight = jnp.ones(x.shape[-1], x.dtype) if weight is None else float_array("weight", weight)
    check_shape("weight", weight, {"D": x.shape[-1:]})
    inputs, form = NormOperands(x, gate, weight.astype(accumulator_dtype(x))), form._replace(eps=float(form.eps))
    # Rows, and then heads or else tokens.
    axes = "b" * (x.ndim > 1) + "." * (x.ndim - 3) + "h" * (x.ndim > 2) + "."
    splits = [zip(axes, jax.typeof(a).sharding.spec, strict=False) for a in (x, gate) if a is not None]
    whole = not any(letter == "." and entry for split in splits for letter, entry in split)
    needs: backends.Needs = {} if whole else {"meshes": "only its rows and its heads or tokens may be sharded"}
    # XLA loses little here, and splits a norm along any axis: no reason to warn.
    name = choose_implementation("rms_norm", requested, x, needs=needs, warn=False)
    if not backends.is_kernel(name):
        return _plain(inputs, form)
    if not mesh_needs(jax.tree.leaves(inputs)):
        return _with_kernel(varying_alike(inputs), form, name)
    on_shards = functools.partial(_on_shards, form=form, name=name, axes=axes)
    return differentiable_as(on_shards, functools.partial(_plain, form=form))(inputs)


@functools.partial(jax.jit, static_argnames=("form", "name", "axes"))
def _on_shards(inputs: NormOperands, form: _Form, name: str, axes: str) -> tuple[Array, Any]:
    labels, out_labels = NormOperands._make((axes, axes, ".")), (axes, axes if form.forks else None)
    return per_shard(lambda own: _with_kernel(own, form, name), (inputs,), (labels,), out_labels, opaque=True)


def _plain(inputs: NormOperands, form: _Form) -> tuple[Array, Any]:
    x = inputs.x.astype(inputs.weight.dtype)
    y = x * lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + form.eps) * lax.broadcast_to_rank(inputs.weight, x.ndim)
    if form.activation is not None and inputs.gate is not None:
        y *= _ACTIVATIONS[form.activation](inputs.gate.astype(y.dtype))
    return y.astype(form.dtype), inputs.x if form.forks else None


def _backward(form: _Form, name: str, inputs: NormOperands, cotangents: tuple[Array, Any]) -> tuple[NormOperands]:
    return (
        backends.kernels("rms_norm", name).gradients(inputs, *cotangents, eps=form.eps, activation=form.activation),
    )


# Forward, XLA needs one pass as well, and can fuse it with what comes before.
_with_kernel = jax.custom_vjp(lambda inputs, form, name: _plain(inputs, form), nondiff_argnums=(1, 2))
_with_kernel.defvjp(lambda inputs, form, name: (_plain(inputs, form), inputs), _backward)
