"""The loss of a language model's output layer, without all its logits at once."""

import functools
import math
import numbers
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from lax_linear._ops import backends
from lax_linear._ops.checks import (
    accumulator_dtype,
    bool_array,
    check_rank,
    check_shape,
    check_token_ids,
    float_array,
    not_boolean,
    positive_number,
    saturated,
)
from lax_linear._ops.derivatives import differentiable_as
from lax_linear._ops.dispatch import choose_implementation
from lax_linear._ops.fused_loss import loss_and_gradients
from lax_linear._ops.sharding.shards import mesh_needs
from lax_linear.pallas_kernels.shard_map_compat import varying_alike

OP = "linear_cross_entropy"

# Logits per block: enough that the products stay efficient, and 1 GB in float32.
_BLOCK_LOGITS = 2**28
_LEAST_BLOCKS = 4
_MOST_FUSED_WIDTH = 2048  # Beyond it, cuBLAS's larger tiles gain more than fusing does.


class _Tokens(NamedTuple):
    hidden: Array  # [...,T,D], zero where not valid
    labels: Array  # [...,T]
    valid: Array  # [...,T]


class _Objective(NamedTuple):
    softcap: float | None
    z_loss: float

    def losses(self, logits: Array, tokens: _Tokens) -> Array:
        if self.softcap is not None:
            logits = self.softcap * jnp.tanh(logits / self.softcap)
        total, size = jax.nn.logsumexp(logits, -1), logits.shape[-1]
        # A gather's gradient is a scatter that cannot fuse with the softmax's, and `where` would make a scan's
        # gradient store its broadcast zeros.
        chosen = lax.broadcast_to_rank(jnp.arange(size, dtype=jnp.int32), logits.ndim) == tokens.labels[..., None]
        losses = total - jnp.sum(logits * chosen.astype(logits.dtype), -1) + self.z_loss * total**2
        known = (tokens.labels >= 0) & (tokens.labels < size)
        return jnp.where(tokens.valid, jnp.where(known, losses, jnp.nan), 0.0)


def linear_cross_entropy(
    hidden: ArrayLike,
    weight: ArrayLike,
    labels: ArrayLike,
    *,
    mask: ArrayLike | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    reduction: Literal["none", "sum", "mean"] = "none",
    implementation: str | None = None,
) -> Array:
    """Each token's cross-entropy for the logits `hidden @ weight`, a block of tokens at a time.

    Args:
        hidden: [...,T,D]. The product is taken in its dtype and accumulated in float32.
        weight: [D,vocabulary].
        labels: [...,T] token ids. A traced id outside the vocabulary gives NaN.
        mask: [...,T]; a false token's loss and gradients are zero, whatever its label and hidden state.
        softcap: makes the logits `softcap·tanh(logits / softcap)`.
        z_loss: adds `z_loss·logsumexp(logits)²`.
        reduction: "sum" or "mean" over the valid tokens; the mean of none is 0. Prefer them for training: their
            gradients take three matrix products in all, and those of "none" four, as it computes the logits again.
        implementation: "reference" or "xla", or "mosaic" for a kernel in the gradient of a sum or a mean without
            `softcap` and `z_loss`. None picks the fastest.

    Returns:
        [...,T], or with a reduction a scalar, in float32 and in nats.

    Example:
        >>> import jax.numpy as jnp, lax_linear as ll
        >>> loss = ll.linear_cross_entropy(jnp.ones((1, 3)), jnp.zeros((3, 4)), jnp.array([2]))
        >>> round(float(loss[0]), 3)  # log 4
        1.386
    """
    x, w, ids = float_array("hidden", hidden), float_array("weight", weight), saturated("labels", labels)
    if x.ndim < 2:
        raise ValueError(f"hidden must have shape [...,T,D], got {list(x.shape)}")
    check_rank("weight", w, "D,vocabulary")
    check_shape("weight", w, {"D,vocabulary": (x.shape[-1], w.shape[1])})
    check_shape("labels", ids, {"...,T": x.shape[:-1]})
    valid = jnp.ones_like(ids, bool) if mask is None else bool_array("mask", mask, "; weigh the losses instead")
    check_shape("mask", valid, {"...,T": ids.shape})
    if not (isinstance(z_loss, numbers.Real) and 0 <= z_loss < math.inf):
        raise ValueError(f"z_loss must be a Python number that is not negative, got {z_loss!r}")
    if reduction not in ("none", "sum", "mean"):
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', got {reduction!r}")
    check_token_ids("labels", labels, mask, w.shape[1], "skip tokens with mask")
    if (refused := not_boolean(mask)) is not None:
        ids = jnp.where(refused, -1, ids)
    tokens = _Tokens(x if mask is None else jnp.where(valid[..., None], x, 0), ids, valid)
    # In float32, so that the blocks' gradients add up in it.
    w, tokens = varying_alike((w.astype(accumulator_dtype(x, w)), tokens))
    objective = _Objective(None if softcap is None else positive_number("softcap", softcap), float(z_loss))
    needs = mesh_needs([x, w])
    if reduction == "none" or objective != (None, 0.0) or w.dtype != jnp.float32:
        needs["any_objective"] = "it takes a sum or a mean in float32, without softcap or z_loss"
    requested = "xla" if implementation is None and len(w) > _MOST_FUSED_WIDTH else implementation
    name = choose_implementation(OP, requested, x, w, needs=needs, warn=False)
    if reduction == "none":
        return _joined(_block_losses(objective, w, _in_blocks(tokens, w.shape[1])), ids.shape)
    total = _summed(objective, name, w, tokens)
    return total if reduction == "sum" else total / jnp.maximum(jnp.sum(valid, dtype=total.dtype), 1)


def _in_blocks(tokens: _Tokens, vocabulary: int) -> _Tokens:
    """With a leading axis of blocks. They are cut along T alone, which leaves a sharded batch axis as it is."""
    length, axis, blocks = tokens.labels.shape[-1], tokens.labels.ndim - 1, _LEAST_BLOCKS
    if not jax.export.is_symbolic_dim(tokens.labels.size):
        blocks = max(1, min(length, max(blocks, -(-tokens.labels.size * vocabulary // _BLOCK_LOGITS))))
    size = (length + blocks - 1) // blocks

    def split(a: Array) -> Array:
        padded = jnp.pad(a, [(0, blocks * size - length if i == axis else 0) for i in range(a.ndim)])
        return jnp.moveaxis(padded.reshape(*a.shape[:axis], blocks, size, *a.shape[axis + 1 :]), axis, 0)

    return jax.tree.map(split, tokens)


def _joined(blocks: Array, shape: tuple[int, ...]) -> Array:
    """Undo `_in_blocks`, for labels of this `shape`."""
    axis = len(shape) - 1
    return lax.slice_in_dim(lax.collapse(jnp.moveaxis(blocks, 0, axis), axis, axis + 2), 0, shape[-1], axis=axis)


@jax.custom_jvp
def _logits(x: Array, w: Array) -> Array:
    return jnp.dot(x, w.astype(x.dtype), preferred_element_type=w.dtype)


@_logits.defjvp
def _logits_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    (x, w), (dx, dw) = primals, tangents
    # A float32 gradient would halve the backward products' speed. In float16 it would underflow.
    dtype = x.dtype if x.dtype == jnp.bfloat16 else w.dtype
    tangent = sum(jnp.dot(a, b.astype(x.dtype), preferred_element_type=dtype) for a, b in ((dx, w), (x, dw)))
    return _logits(x, w), jnp.asarray(tangent, w.dtype)


def _block_losses(objective: _Objective, w: Array, blocks: _Tokens) -> Array:
    return lax.map(jax.checkpoint(lambda block: objective.losses(_logits(block.hidden, w), block)), blocks)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _summed(objective: _Objective, name: str, w: Array, tokens: _Tokens) -> Array:
    return _block_losses(objective, w, _in_blocks(tokens, w.shape[1])).sum()


@_summed.defjvp
def _summed_jvp(objective: _Objective, name: str, primals: tuple[Array, _Tokens], tangents: tuple) -> tuple:
    """Every token's loss counts alike, so the gradients can be formed while a block's logits are at hand."""
    call: Any = functools.partial(_with_gradients, objective)
    if backends.is_kernel(name):
        call = differentiable_as(call, functools.partial(_with_kernel, call, name))
    (loss, w_gradient, x_gradient), (dw, d_tokens) = call(*primals), tangents
    return loss, jnp.sum(w_gradient * dw) + jnp.sum(x_gradient.astype(dw.dtype) * d_tokens.hidden.astype(dw.dtype))


def _with_kernel(plain: Callable[..., Any], name: str, w: Array, tokens: _Tokens) -> tuple[Array, Array, Array]:
    hidden, labels, valid = (lax.collapse(a, 0, tokens.labels.ndim) for a in tokens)
    held, (loss, w_gradient, x_gradient) = loss_and_gradients(backends.kernels(OP, name), hidden, w, labels, valid)
    return lax.cond(held, lambda: (loss, w_gradient, x_gradient.reshape(tokens.hidden.shape)), lambda: plain(w, tokens))


def _with_gradients(objective: _Objective, w: Array, tokens: _Tokens) -> tuple[Array, Array, Array]:
    narrow = w.astype(tokens.hidden.dtype)

    def product(spec: str, a: Array, b: Array, like: Array) -> Array:
        sharding = jax.typeof(like).sharding
        placed = sharding if sharding.mesh.explicit_axes else None
        return jnp.einsum(spec, a, b, preferred_element_type=like.dtype, out_sharding=placed)

    def step(w_gradient: Array, block: _Tokens) -> tuple[Array, Any]:
        logits = jnp.dot(block.hidden, narrow, preferred_element_type=w.dtype)
        loss, slope = jax.value_and_grad(lambda logits: objective.losses(logits, block).sum())(logits)
        slope = slope.astype(narrow.dtype)
        w_gradient += product("...d,...v->dv", block.hidden, slope, w)
        return w_gradient, (loss, product("...v,dv->...d", slope, narrow, block.hidden))

    w_gradient, (losses, x_gradient) = lax.scan(step, jnp.zeros_like(w), _in_blocks(tokens, w.shape[1]))
    return losses.sum(), w_gradient, _joined(x_gradient, tokens.labels.shape)
