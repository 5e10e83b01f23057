"""The equations of softmax attention on one block of scores. Forwards, with an online softmax:

    s = scale·q kᵀ, or softcap·tanh(s / softcap);  logsumexp = log Σ e^s;  o = e^(s − logsumexp) v

Backwards, from the weights p = e^(s − logsumexp):

    ds = p·(do vᵀ − Σ o·do), times 1 − tanh² under a softcap
    dq = scale·ds k,  dk = scale·dsᵀ q,  dv = pᵀ do
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.attention import AttentionOptions
from lax_linear.pallas_kernels.decay import LOG2_E

_LOWEST = -1e38
_SAFE_SOFTCAP = 50  # e^±50 leaves float32 and bfloat16 another 16 orders of magnitude for the values and their sum


class Arithmetic(NamedTuple):
    """A backend's quickest form of each."""

    exp2: Callable[..., Array]
    log2: Callable[..., Array]
    tanh: Callable[..., Array]
    reciprocal: Callable[..., Array]
    fma: Callable[..., Array]
    per_row: Callable[[Array], Array]  # spreads a vector over a block's columns


class Scores(NamedTuple):
    """A softmax weight is 2^(values·factor − offset): the factor is kept apart to fuse with the subtraction."""

    values: Array
    factor: float
    capped: bool
    math: Arithmetic

    @staticmethod
    def of(products: Array, options: AttentionOptions, math: Arithmetic) -> "Scores":
        if options.softcap is None:
            return Scores(products, options.scale * LOG2_E, False, math)
        return Scores(math.tanh(products * (options.scale / options.softcap)), options.softcap * LOG2_E, True, math)

    def masked(self, visible: Array | None) -> "Scores":
        return self if visible is None else self._replace(values=jnp.where(visible, self.values, -jnp.inf))

    def weights(self, offset: Array | None) -> Array:
        if offset is None:
            return self.math.exp2(self.values * self.factor)
        return self.math.exp2(self.math.fma(self.values, self.factor, offset * -1.0))

    def backward(self, offset: Array, d_weights: Array, o_dot_do: Array, visible: Array | None) -> tuple[Array, Array]:
        """The weights, and the gradient of the scaled scores. `o_dot_do` is each query's Σ weights·d_weights."""
        weights = self.masked(visible).weights(offset)
        d_scores = weights * (d_weights - o_dot_do)
        if self.capped:  # unlike a negation, the factor −1 folds into the instruction
            d_scores *= self.math.fma(self.values * -1.0, self.values, 1.0)
        return weights, d_scores


class OnlineSoftmax(NamedTuple):
    """For each query, the sums of its weights and of its weighted values so far, both divided by 2^offset."""

    offset: Array
    total: Array
    weighted: list[Array]  # side by side

    @staticmethod
    def empty(zeros: Array, bounded: bool, weighted: Callable[[], list[Array]]) -> "OnlineSoftmax":
        return OnlineSoftmax(zeros if bounded else zeros + _LOWEST, zeros, weighted())

    def add(self, scores: Scores, bounded: bool, weigh: Callable[[Array, list[Array]], list[Array]]) -> "OnlineSoftmax":
        """`weigh(weights, sums)` adds the product with the block's values."""
        (offset, total, weighted), math = self, scores.math
        if bounded:
            weights = scores.weights(None)
        else:
            offset = jnp.maximum(offset, scores.values.max(1) * scores.factor)
            weights, shrink = scores.weights(math.per_row(offset)), math.exp2(self.offset - offset)
            total, weighted = total * shrink, [part * math.per_row(shrink) for part in weighted]
        return OnlineSoftmax(offset, total + weights.sum(1), weigh(weights, weighted))

    def finish(self, math: Arithmetic, write: Callable[[list[Array]], None]) -> Array:
        """Write the outputs, which are zeros for a query that saw nothing. Returns the logsumexp, in base 2."""
        empty = self.total == 0
        share = math.per_row(jnp.where(empty, 0.0, math.reciprocal(self.total)))
        write([part * share for part in self.weighted])
        return jnp.where(empty, _LOWEST, self.offset + math.log2(self.total))


def is_bounded(options: AttentionOptions, dtype: Any) -> bool:
    """Whether no weight can overflow, so that there is no maximum to track."""
    return options.softcap is not None and options.softcap <= _SAFE_SOFTCAP and dtype != jnp.float16
