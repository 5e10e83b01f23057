"""The loop of a block of queries over the keys that it sees."""

from collections.abc import Callable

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
from lax_linear.pallas_kernels.flash.ranges import BlockRanges, with_last_query_repeated
from lax_linear.pallas_kernels.triton.flash.block_ranges import Carry, find_ranges, read_ranges, visit_blocks
from lax_linear.pallas_kernels.triton.flash.blocks import Block
from lax_linear.pallas_kernels.triton.flash.tuning import Tiling


def plan_for_queries(visibility: Visibility, tiling: Tiling) -> tuple[Visibility, BlockRanges]:
    padded = with_last_query_repeated(visibility, tiling.resident).padded(tiling.resident, tiling.streamed)
    return padded, find_ranges(padded, tiling.resident, tiling.streamed)


def over_keys(
    x: AttentionOperands,
    plan: tuple[Visibility, BlockRanges],
    queries: Block,
    options: AttentionOptions,
    tiling: Tiling,
    add: Callable[[Carry, list[Array], Array, Array | None], Carry],
    carry: Carry,
    split: tuple[Array, int] | None = None,
) -> Carry:
    """Run `add(carry, k, v, visible)`, where `visible` is None for a block that needs no mask."""
    visibility, all_ranges = plan
    time = queries.per_token(visibility.time)
    head = lax.div(queries.head, jnp.int32(x.q[0].shape[2] // x.values.shape[2]))

    def lifetimes(number: Array) -> tuple[Array, Array]:
        keys = Block(queries.row, head, number, tiling.streamed)
        return keys.per_token(visibility.begin), keys.per_token(visibility.end)

    def visit(number: Array, carry: Carry, needs_mask: bool) -> Carry:
        keys, visible = Block(queries.row, head, number, tiling.streamed, inside=not needs_mask), None
        if needs_mask:
            begin, end = lifetimes(number)
            visible = sees(time[:, None], begin[None, :], end[None, :])
            keys = keys._replace(live=begin < end if options.empty_rows else None)
        k = [keys.load(part) for part in x.k]
        return add(carry, k, k[0] if x.v is None else keys.load(x.v), visible)

    def wanted(number: Array) -> Array:
        return may_see(QueryBlock.of(time), KeyBlock.of(*lifetimes(number)))

    return visit_blocks(
        read_ranges(all_ranges, queries.row, queries.number), visit, carry, wanted if options.scattered else None, split
    )
