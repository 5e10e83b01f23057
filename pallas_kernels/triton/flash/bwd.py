"""The gradients. Queries and keys each get a pass that recomputes the weights, so no sum needs atomics."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.attention import (
    AttentionOperands,
    AttentionOptions,
    KeyBlock,
    QueryBlock,
    Visibility,
    may_see,
    sees,
)
from lax_linear.pallas_kernels.triton.backend import launch, matmul
from lax_linear.pallas_kernels.triton.flash import tuning
from lax_linear.pallas_kernels.triton.flash.block_ranges import find_ranges, read_ranges, visit_blocks
from lax_linear.pallas_kernels.triton.flash.blocks import Block, score
from lax_linear.pallas_kernels.triton.flash.key_loop import over_keys, plan_for_queries
from lax_linear.pallas_kernels.triton.flash.tuning import Tiling


def query_gradients(
    x: AttentionOperands,
    visibility: Visibility,
    options: AttentionOptions,
    tiling: Tiling,
    o: Array,
    logsumexp: Array,
    do: Array,
) -> tuple[tuple[Array, ...], Array]:
    """The gradient of each part of q, and Σ o·do as [B,H,T]."""
    batch, length, heads, _ = o.shape
    blocks = -(-length // tiling.resident)

    def kernel(inputs: Any, results: Any, row: Array, number: Array, head: Array) -> None:
        (x, plan, o_ref, logsumexp_ref, do_ref), (dq_refs, o_dot_do_ref) = inputs, results
        queries = Block(row, head, blocks - 1 - number, tiling.resident)
        q, do = [queries.load(part) for part in x.q], queries.load(do_ref)
        o_dot_do_ref[row, head, queries.tokens] = o_dot_do = jnp.sum(
            queries.load(o_ref).astype(jnp.float32) * do.astype(jnp.float32), 1
        )
        offset = queries.per_token(logsumexp_ref)

        def add(dq: list[Array], k: list[Array], v: Array, visible: Array | None) -> list[Array]:
            scores, d_weights = score(q, k, options), matmul(do, v.T, o.dtype)
            _, d_scores = scores.backward(offset[:, None], d_weights, o_dot_do[:, None], visible)
            return [total + matmul(d_scores, part, o.dtype) for total, part in zip(dq, k, strict=True)]

        dq = over_keys(x, plan, queries, options, tiling, add, [queries.zeros(ref) for ref in dq_refs])
        for ref, total in zip(dq_refs, dq, strict=True):
            queries.store(ref, total * options.scale)

    logsumexp = _whole_blocks(logsumexp, tiling.resident)
    inputs = (x, plan_for_queries(visibility, tiling), o, logsumexp, do)
    results = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (x.q, logsumexp))
    grid = (batch, blocks, heads)
    dq, o_dot_do = launch(kernel, inputs, results, name="flash_query_gradients", grid=grid, schedule=tiling.schedule)
    return dq, o_dot_do[..., :length]


def key_gradients(
    x: AttentionOperands,
    visibility: Visibility,
    options: AttentionOptions,
    tiling: Tiling,
    o_dot_do: Array,
    logsumexp: Array,
    do: Array,
) -> list[Array]:
    """The gradient of each part of k, then of the values. Scores are transposed, with the keys as rows."""
    jobs, group = tuning.TUNING.key_jobs(x, options, tiling.resident), do.shape[2] // x.values.shape[2]
    splits = jobs.grid[3]

    def kernel(inputs: Any, results: Any, row: Array, job: Array, head: Array, split: Array) -> None:
        (x, visibility, all_ranges, o_dot_do_ref, logsumexp_ref, do_ref) = inputs
        number, sink_split = jobs.block(job)
        keys = Block(row, head, number, tiling.resident)
        begin, end = keys.per_token(visibility.begin), keys.per_token(visibility.end)
        live_keys = keys._replace(live=begin < end) if options.empty_rows else keys
        k, v = [live_keys.load(part) for part in x.k], live_keys.load(x.values)
        ranges = read_ranges(all_ranges, row, number)

        def add_head(member: Array, sums: list[Array]) -> list[Array]:
            def block(number: Array) -> Block:
                return Block(row, head * group + member, number, tiling.streamed)

            def visit(number: Array, sums: list[Array], needs_mask: bool) -> list[Array]:
                queries, visible = block(number)._replace(inside=not needs_mask), None
                if needs_mask:
                    visible = sees(queries.per_token(visibility.time)[None, :], begin[:, None], end[:, None])
                q, do = [queries.load(part) for part in x.q], queries.load(do_ref)
                offset, o_dot_do = (queries.per_token(ref)[None, :] for ref in (logsumexp_ref, o_dot_do_ref))
                weights, d_scores = score(k, q, options).backward(offset, matmul(v, do.T, do.dtype), o_dot_do, visible)
                factors = [*((d_scores, part) for part in q), (weights, do)]
                return [total + matmul(*pair, do.dtype) for total, pair in zip(sums, factors, strict=True)]

            def wanted(number: Array) -> Array:
                return may_see(QueryBlock.of(block(number).per_token(visibility.time)), KeyBlock.of(begin, end))

            return visit_blocks(ranges, visit, sums, wanted if options.scattered else None, sink_split)

        sums = [keys.zeros(ref) for ref in results[0]]
        *dk, dv = (
            add_head(split, sums) if splits == group else lax.fori_loop(jnp.int32(0), jnp.int32(group), add_head, sums)
        )
        totals = [*(part * options.scale for part in dk), dv]

        def write(refs: list, *leading: Array) -> None:
            for ref, total in zip(refs, totals, strict=True):
                keys.store(ref, total, *leading)

        jobs.write(write, results, number, job, split)

    padded = visibility.padded(tiling.streamed, tiling.resident)
    all_ranges = find_ranges(padded, tiling.streamed, tiling.resident, resident_keys=True)
    inputs = (
        x,
        padded,
        all_ranges,
        _whole_blocks(o_dot_do, tiling.streamed),
        _whole_blocks(logsumexp, tiling.streamed),
        do,
    )
    results = launch(
        kernel, inputs, jobs.results(x), name="flash_key_gradients", grid=jobs.grid, schedule=tiling.schedule
    )
    return jobs.gradients(*results)


def _whole_blocks(per_query: Array, block: int) -> Array:
    return jnp.pad(per_query, ((0, 0), (0, 0), (0, -per_query.shape[2] % block)))
