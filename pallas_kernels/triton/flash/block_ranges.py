"""Which blocks a program visits, and which of them need a mask."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.attention import Visibility, may_see, sees_all
from lax_linear.pallas_kernels.flash.ranges import BlockRanges, Share, share_of, summarise
from lax_linear.pallas_kernels.triton.backend import Ref, Schedule, iota, launch, load
from lax_linear.pallas_kernels.triton.flash.tuning import leading

Carry = TypeVar("Carry")


def find_ranges(
    visibility: Visibility, query_block: int, key_block: int, *, resident_keys: bool = False
) -> BlockRanges:
    """`visibility` must be padded to whole blocks."""
    batch = visibility.time.shape[0]
    queries, keys = summarise(visibility, query_block, key_block)
    resident, streamed = (keys, queries) if resident_keys else (queries, keys)
    blocks, count = resident[0].shape[1], streamed[0].shape[1]
    width = pl.next_power_of_2(count)

    def kernel(inputs: Any, results: BlockRanges, row: Array, block: Array) -> None:
        index = iota((width,))
        own = jax.tree.map(lambda ref: ref[row, block], inputs[0])
        others = jax.tree.map(lambda ref: load(ref, (row, leading(width, row)), index < count), inputs[1])
        pair = (others, own) if resident_keys else (own, others)
        ranges = BlockRanges.of(may_see(*pair) & (index < count), sees_all(*pair) & (index < count))
        for ref, value in zip(results, ranges, strict=True):
            ref[row, block] = value

    results = BlockRanges._make([jax.ShapeDtypeStruct((batch, blocks), jnp.int32)] * len(BlockRanges._fields))
    return launch(
        kernel, (resident, streamed), results, name="flash_block_ranges", grid=(batch, blocks), schedule=Schedule()
    )


def read_ranges(refs: Ref, row: Array, block: Array) -> BlockRanges:
    return BlockRanges(*(ref[row, block] for ref in refs))


def visit_blocks(
    ranges: BlockRanges,
    visit: Callable[[Array, Carry, bool], Carry],
    carry: Carry,
    wanted: Callable[[Array], Array] | None = None,
    split: Share | None = None,
) -> Carry:
    """Run `visit(block, carry, needs_mask)` over the ranges.

    Args:
        wanted: tests each block that needs a mask first. That stops loads from being issued ahead.
        split: the only part of them to visit.
    """
    gap, clear = ranges.gap_end - ranges.gap_start, ranges.clear_end - ranges.clear_start

    def masked(step: Array, carry: Carry) -> Carry:
        block = ranges.first + step
        # Jump over the gap and the clear blocks, in whichever order they come.
        clear_first = ranges.clear_start < ranges.gap_start
        block += jnp.where(clear_first & (block >= ranges.clear_start), clear, 0)
        block += jnp.where(block >= ranges.gap_start, gap, 0)
        block += jnp.where(~clear_first & (block >= ranges.clear_start), clear, 0)
        if wanted is None:
            return visit(block, carry, True)
        return lax.cond(wanted(block), lambda carry: visit(block, carry, True), lambda carry: carry, carry)

    def loop(count: Array, body: Callable[[Array, Carry], Carry], carry: Carry) -> Carry:
        return lax.fori_loop(*share_of(count, split), body, carry)

    carry = loop(clear, lambda step, carry: visit(ranges.clear_start + step, carry, False), carry)
    return loop(ranges.last - ranges.first - gap - clear, masked, carry)
