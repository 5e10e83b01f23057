"""The summed cross-entropy and its gradients, with no pass over the logits but the three products.

    E = exp(logits − shift),  Z = Σ E,  loss = log Z + shift − the label's logit
    slope = (E − Z·onehot) / Z

A kernel forms E as it multiplies. It cannot know a token's largest logit, so the shift is a guess, which the range of
bfloat16 allows. The division by Z moves to the narrow side of the other two products.
"""

from types import ModuleType

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.shard_map_compat import varying_alike

_BLOCK_LOGITS = 2**29  # 1 GB

# The shift lies this far above the largest of a token's first logits, which keeps Z above 2⁻⁴⁴.
_SAMPLED, _MARGIN = 128, 30.0
_LARGEST_SUM = 2.0**80  # reached by a logit 85 above those


def loss_and_gradients(
    kernels: ModuleType, hidden: Array, weight: Array, labels: Array, valid: Array
) -> tuple[Array, tuple[Array, Array, Array]]:
    """Whether the guesses held and every label is known; if so, the loss and the gradients of `weight` and `hidden`.

    `hidden` is [N,D] in bfloat16, and zero where it is not `valid`.
    """
    length, vocabulary = len(hidden), weight.shape[1]
    narrow = jnp.pad(weight.astype(hidden.dtype), ((0, 0), (0, -vocabulary % kernels.COLUMNS)))
    count = -(-length // max(kernels.ROWS, _BLOCK_LOGITS // vocabulary // kernels.ROWS * kernels.ROWS))
    size = -(-length // (count * kernels.ROWS)) * kernels.ROWS

    def in_blocks(a: Array) -> Array:
        padded = jnp.pad(a, [(0, count * size - length)] + [(0, 0)] * (a.ndim - 1))
        return padded.reshape(count, size, *a.shape[1:])

    def step(d_weight: Array, block: tuple[Array, ...]) -> tuple[Array, tuple[Array, Array, Array]]:
        x, labels, valid, shift = block
        others, rest, chosen = kernels.exponentials(x, narrow, labels, shift, vocabulary)
        total = rest + jnp.exp(chosen - shift)
        slope = others.at[jnp.arange(size), labels].set(-rest.astype(x.dtype), unique_indices=True, mode="clip")
        share = jnp.where(valid, 1 / total, 0.0)[:, None]
        scaled = (x.astype(share.dtype) * share).astype(x.dtype)
        d_weight += jnp.einsum("nd,nv->dv", scaled, slope, preferred_element_type=d_weight.dtype)
        dx = jnp.einsum("nv,dv->nd", slope, narrow, preferred_element_type=share.dtype) * share
        loss = jnp.where(valid, jnp.logaddexp(0.0, jnp.log(rest) + (shift - chosen)), 0.0)
        return d_weight, (jnp.all(total < _LARGEST_SUM), loss.sum(), dx.astype(x.dtype))

    sample = jnp.dot(hidden, narrow[:, : min(vocabulary, _SAMPLED)], preferred_element_type=jnp.float32)
    blocks = tuple(map(in_blocks, (hidden, labels.astype(jnp.int32), valid, sample.max(1) + _MARGIN)))
    start, blocks = varying_alike((jnp.zeros_like(narrow, weight.dtype), blocks))
    d_weight, per_block = lax.scan(step, start, blocks)
    held, losses, dx = per_block
    known = jnp.all(~valid | ((labels >= 0) & (labels < vocabulary)))
    return held.all() & known, (losses.sum(), d_weight[:, :vocabulary], lax.collapse(dx, 0, 2)[:length])
