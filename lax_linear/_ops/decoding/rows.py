"""The recurrence on a layer's cache, where row n has state n and may hold updates beside it."""

import jax.numpy as jnp
from jax import Array

from lax_linear._ops.backends import is_kernel, passed_on
from lax_linear._ops.decoding.plain import with_held
from lax_linear._ops.decoding.run import choose, run
from lax_linear._ops.decoding.slots import Sequences
from lax_linear._ops.decoding.step import emptied
from lax_linear._ops.linear.api import linear_attention
from lax_linear._ops.linear.inputs import checked_operands
from lax_linear.pallas_kernels.decoding import Held, PoolOptions
from lax_linear.pallas_kernels.packing import Packing

# Beyond this many tokens the chunked kernels are faster than going token by token.
_SHORT = 16


def continue_rows(
    tokens: tuple,
    state: Array,
    held: Held | None,
    valid: Array | None,
    options: PoolOptions,
    implementation: str | None,
) -> tuple[Array, Array, Held | None]:
    """The output for `tokens` = (q, k, v, g, beta[, read_key]) and, if `options.writes`, the new state and `held`."""
    x = checked_operands(*tokens)._replace(state=state)
    if 0 < x.q.shape[1] <= _SHORT and is_kernel(name := choose(x, passed_on("decode", implementation))):
        o, after = run(x, Sequences(Packing(valid)), held, None, options, name)
        if held is None or valid is None:
            return o, after, emptied(held)
        # A row without a valid token wrote nothing, so its state still lacks what it holds.
        return o, after, held._replace(filled=jnp.where(valid.any(1)[:, None], 0, held.filled))
    o, after = linear_attention(
        *tokens[:5],
        read_key=x.read_key,
        scale=options.scale,
        initial_state=with_held(state, held),
        mask=valid,
        qk_l2norm=options.qk_l2norm,
        implementation=implementation,
    )
    return o, after.astype(state.dtype), emptied(held)
