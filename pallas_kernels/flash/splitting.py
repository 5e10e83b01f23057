"""Sums that several programs share, where one for each resident block would leave the GPU idle.

Their parts are added afterwards, without atomics, so every run gives the same bits.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.attention import AttentionOperands, AttentionOptions
from lax_linear.pallas_kernels.flash.ranges import Share
from lax_linear.pallas_kernels.records import shaped


@dataclass(frozen=True)
class Splitting:
    forward_programs: int = 256  # the keys are split until there are so many
    most_splits: int = 64
    key_gradient_programs: int = 512  # with fewer, each head of a group gets its own
    most_sink_programs: int = 15

    def key_splits(self, x: AttentionOperands, resident: int, streamed: int) -> int:
        """How many programs share the keys of a few queries on a long cache."""
        batch, length, heads, _ = x.q[0].shape
        wanted = min(self.forward_programs // (batch * heads * -(-length // resident)), self.most_splits)
        return max(1, min(wanted, x.values.shape[1] // max(length, 2 * streamed)))

    def key_jobs(self, x: AttentionOperands, options: AttentionOptions, resident: int) -> "KeyJobs":
        batch, length, key_heads, _ = x.values.shape
        blocks, group = -(-length // resident), x.q[0].shape[2] // key_heads
        # One program sums over a whole group of query heads, unless that leaves too few programs or makes those for a
        # packed document's sinks, which all its queries see, much longer still.
        splits = group if options.sinks or batch * blocks * key_heads < self.key_gradient_programs else 1
        sinks = min(blocks // 3, self.most_sink_programs) if options.sinks else 0
        return KeyJobs((batch, sinks + blocks, key_heads, splits), resident, sinks)


def joined(o: Array, logsumexps: Array, dtype: Any) -> tuple[Array, Array]:
    """From each split's output [splits,B,T,H,V] and base-2 logsumexp [splits,B,H,T]."""
    if o.shape[0] == 1:
        return o[0], logsumexps[0]
    largest = logsumexps.max(0, keepdims=True)
    weights = jnp.exp2(logsumexps - largest)
    total = weights.sum(0, keepdims=True)
    o = jnp.sum(o.astype(jnp.float32) * (weights / total).mT[..., None], 0)
    return o.astype(dtype), (largest + jnp.log2(total))[0]


@dataclass(frozen=True)
class KeyJobs:
    """The programs that find the gradients of keys and values."""

    grid: tuple[int, int, int, int]  # rows, jobs, key heads, and splits of a group of query heads
    resident: int
    sink_programs: int  # further ones for the first block, whose sinks all queries see

    def block(self, job: Array) -> tuple[Array, Share | None]:
        """A job's block of keys, and its share of their queries."""
        number = jnp.maximum(job - self.sink_programs, 0)
        if not self.sink_programs:
            return number, None
        return number, (jnp.where(number == 0, job, 0), jnp.where(number == 0, jnp.int32(self.sink_programs + 1), 1))

    def results(self, x: AttentionOperands) -> tuple[list[Array], list[Array]]:
        """For k's parts and the values: [splits,B,S,H,·], and the first block's [jobs,splits,B,resident,H,·]."""
        batch, _, _, splits = self.grid
        main = [shaped((splits, *a.shape), a.dtype) for a in (*x.k, x.values)]
        first = self.sink_programs + 1, splits, batch, self.resident
        return main, [shaped((*first, *a.shape[3:]), a.dtype) for a in main if self.sink_programs]

    def write(self, write: Callable[..., None], results: Any, number: Array, job: Array, split: Array) -> None:
        """`write(refs, *leading indices)`."""
        main, extra = results
        if self.sink_programs:
            lax.cond(number == 0, lambda: write(extra, job, split), lambda: write(main, split))
        else:
            write(main, split)

    def gradients(self, main: list[Array], extra: list[Array]) -> list[Array]:
        totals = [part[0] if part.shape[0] == 1 else part.sum(0, jnp.float32).astype(part.dtype) for part in main]
        for i, part in enumerate(extra):
            totals[i] = lax.dynamic_update_slice_in_dim(
                totals[i], part.sum((0, 1), jnp.float32).astype(part.dtype), 0, 1
            )
        return totals
