"""Which blocks a program visits. It keeps a resident block of one side, and streams blocks of the other."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.attention import KeyBlock, QueryBlock, Visibility

Share = tuple[Array, Array | int]  # (i, n): the i-th of n equal parts


class BlockRanges(NamedTuple):
    """For each resident block [B,blocks]: streamed blocks `first` to `last`, less a gap such as that after the sinks.

    The `clear` blocks are wholly visible. All ranges exclude their end.
    """

    first: Array
    last: Array
    gap_start: Array
    gap_end: Array
    clear_start: Array
    clear_end: Array

    @staticmethod
    def of(visible: Array, clear: Array) -> "BlockRanges":
        """For one resident block, from a flag for each streamed one."""
        index = lax.broadcasted_iota(jnp.int32, visible.shape, 0)

        def end_of(condition: Array) -> Array:
            return jnp.where(condition, index + 1, 0).max()

        last, clear_end = end_of(visible), end_of(clear)
        first = jnp.where(visible, index, last).min()
        gap_start = jnp.where(~visible & (index >= first), index, last).min()
        gap_end = jnp.where(visible & (index >= gap_start), index, last).min()
        return BlockRanges(first, last, gap_start, gap_end, end_of(~clear & (index < clear_end)), clear_end)


def summarise(visibility: Visibility, query_block: int, key_block: int) -> tuple[QueryBlock, KeyBlock]:
    """Each [B,blocks], from a `visibility` that is padded to whole blocks."""
    batch = visibility.time.shape[0]
    queries = QueryBlock.of(visibility.time.reshape(batch, -1, query_block))
    return queries, KeyBlock.of(*(a.reshape(batch, -1, key_block) for a in (visibility.begin, visibility.end)))


def with_last_query_repeated(visibility: Visibility, block: int) -> Visibility:
    """So that the spare rows of a resident block do not force a mask on every block of keys."""
    return visibility._replace(time=jnp.pad(visibility.time, ((0, 0), (0, -visibility.time.shape[1] % block)), "edge"))


def share_of(count: Array, share: Share | None) -> tuple[Array, Array]:
    """Where it starts and stops."""
    if share is None:
        return jnp.int32(0), count
    start, stop = (lax.div(count * (share[0] + i), jnp.int32(share[1])) for i in (0, 1))
    return start, stop
