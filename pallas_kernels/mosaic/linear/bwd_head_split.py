"""A block takes the gradients of 128 key by 128 value channels at most, so a larger head's are summed from parts.

Value channels never mix. Key channels do, but no longer once u and dv are known.
"""

import functools
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.launching import grid_indices
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.state import TileRange
from lax_linear.pallas_kernels.mosaic.linear.varlen import Chunking, ChunkWindow, TokenOutput, token_output
from lax_linear.pallas_kernels.mosaic.tiles.smem import Tiles


class HeadPart(NamedTuple):
    """What one block works on, inside a kernel."""

    head: Array
    keys: TileRange
    values: TileRange


def part_of(plan: Plan, part: Plan, index: Array) -> HeadPart:
    """`index` counts the heads of `part`, which are the parts of `plan`'s."""
    grid = (plan.heads, plan.value_tiles // part.value_tiles, plan.key_tiles // part.key_tiles)
    head, value_part, key_part = grid_indices(index, grid)
    return HeadPart(
        head,
        TileRange(key_part * part.key_tiles, part.key_tiles),
        TileRange(value_part * part.value_tiles, part.value_tiles),
    )


def summed(a: Any, axis: int, plan: Plan, *, beside: int = 1) -> Any:
    """Sums each head's parts along `axis`. The results of every `beside` neighbours stay apart, along the next axis."""
    if a is None or a.shape[axis] == plan.heads:
        return a
    before, after = a.shape[:axis], a.shape[axis + 1 :]
    total = a.reshape(*before, plan.heads, -1, beside, *after).sum(axis + 1, jnp.float32).astype(a.dtype)
    return total.reshape(*before, plan.heads, beside * after[0], *after[1:]) if after else total[..., 0]


class PartialGrads(NamedTuple):
    """dq or dk as a sum over a key head's value heads and their parts. The sum can take the first term's memory."""

    first: TokenOutput
    rest: TokenOutput | None

    def write(self, value: Tiles, window: ChunkWindow, tile: Array, key_tiles: int) -> None:
        """`tile` counts across all terms of all key heads."""
        if (rest := self.rest) is None:
            return window.write(value, self.first, tile)
        others = rest.body.shape[1] // self.first.body.shape[1] * key_tiles
        head, at = lax.div(tile, jnp.int32(key_tiles + others)), lax.rem(tile, jnp.int32(key_tiles + others))
        return lax.cond(
            at < key_tiles,
            lambda: window.write(value, self.first, head * key_tiles + at),
            lambda: window.write(value, rest, head * others + at - key_tiles),
        )

    def total(self, chunking: Chunking, shape: tuple[int, ...]) -> Array:
        """In float32, if there is more than one term."""
        first = chunking.join_tails(self.first, shape)
        if self.rest is None:
            return first
        rest = chunking.join_tails(self.rest, (*shape[:3], -1, shape[3]))
        return sum((rest[:, :, :, n] for n in range(rest.shape[3])), first.astype(jnp.float32))


class PairedGrads(PartialGrads):
    """Two terms that the kernel adds onto zeros. Either order gives the same bits, which is not so for three."""

    def write(self, value: Tiles, window: ChunkWindow, tile: Array, key_tiles: int) -> None:
        head, at = lax.div(tile, jnp.int32(2 * key_tiles)), lax.rem(tile, jnp.int32(key_tiles))
        window.write(value, self.first, head * key_tiles + at, add=True)


def key_grads(plan: Plan, per_value_head: int) -> tuple[PartialGrads, PartialGrads]:
    """dq and dk."""
    apart = partial_grads(plan, per_value_head)
    if plan.group * per_value_head != 2 or plan.streamed or plan.target.interpreted:
        return apart, apart
    # Given the same zeros twice, XLA would write one array and copy it.
    dq, dk = (jax.tree.map(functools.partial(jnp.full_like, fill_value=zero), apart.first) for zero in (0.0, -0.0))
    return PairedGrads(dq, None), PairedGrads(dk, None)


def partial_grads(plan: Plan, per_value_head: int) -> PartialGrads:
    key_heads, others = plan.heads // plan.group, plan.group * per_value_head - 1
    first, rest = (token_output(replace(plan, heads=key_heads * n), plan.key_tiles) for n in (1, others))
    return PartialGrads(first, rest if others else None)
