"""The outputs. Each program takes a block of queries through an online softmax, over the keys that they see."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.attention import AttentionOperands, AttentionOptions, Visibility
from lax_linear.pallas_kernels.flash.softmax import OnlineSoftmax, is_bounded
from lax_linear.pallas_kernels.flash.splitting import joined
from lax_linear.pallas_kernels.triton.backend import launch, matmul
from lax_linear.pallas_kernels.triton.flash import tuning
from lax_linear.pallas_kernels.triton.flash.blocks import Block, arithmetic, score
from lax_linear.pallas_kernels.triton.flash.key_loop import over_keys, plan_for_queries
from lax_linear.pallas_kernels.triton.flash.tuning import Tiling


def outputs(
    x: AttentionOperands, visibility: Visibility, options: AttentionOptions, tiling: Tiling
) -> tuple[Array, Array]:
    """The output, and the base-2 logarithm [B,H,T] of each query's sum of weights."""
    batch, length, heads, _ = x.q[0].shape
    dtype, blocks = x.values.dtype, -(-length // tiling.resident)
    splits, bounded = tuning.TUNING.key_splits(x, tiling.resident, tiling.streamed), is_bounded(options, dtype)

    def kernel(inputs: Any, results: Any, row: Array, number: Array, split: Array, head: Array) -> None:
        (x, plan), (o_ref, logsumexp_ref) = inputs, results
        queries = Block(row, head, blocks - 1 - number, tiling.resident)  # the longest loops start first
        q = [queries.load(part) for part in x.q]

        def add(sums: OnlineSoftmax, k: list[Array], v: Array, visible: Array | None) -> OnlineSoftmax:
            scores = score(q, k, options).masked(visible)
            return sums.add(scores, bounded, lambda weights, weighted: [weighted[0] + matmul(weights, v, dtype)])

        sums = OnlineSoftmax.empty(jnp.zeros(tiling.resident, jnp.float32), bounded, lambda: [queries.zeros(o_ref)])
        sums = over_keys(x, plan, queries, options, tiling, add, sums, None if splits == 1 else (split, splits))
        logsumexp = sums.finish(arithmetic(dtype), lambda o: queries.store(o_ref, o[0], split))
        logsumexp_ref[split, row, head, queries.tokens] = logsumexp

    results = (
        jax.ShapeDtypeStruct((splits, batch, length, heads, x.values.shape[3]), dtype if splits == 1 else jnp.float32),
        jax.ShapeDtypeStruct((splits, batch, heads, blocks * tiling.resident), jnp.float32),
    )
    inputs, grid = (x, plan_for_queries(visibility, tiling)), (batch, blocks, splits, heads)
    o, logsumexps = launch(kernel, inputs, results, name="flash_forward", grid=grid, schedule=tiling.schedule)
    return joined(o, logsumexps[..., :length], dtype)
