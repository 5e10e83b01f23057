"""Queries and keys as the kernels read them."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.attention import AttentionOptions, Visibility, may_see
from lax_linear.pallas_kernels.flash.ranges import BlockRanges, summarise, with_last_query_repeated
from lax_linear.pallas_kernels.mosaic.flash.plan import Plan, Tile
from lax_linear.pallas_kernels.mosaic.launch import TILE
from lax_linear.pallas_kernels.mosaic.tiles.copies import Window
from lax_linear.pallas_kernels.records import shaped


class Side(NamedTuple):
    """The queries or the keys, in blocks of 64 tokens."""

    matrices: list[Array]  # [B·T,H·channels]
    marks: list[Array]  # [B,blocks,64]: a query's time, or a key's begin and end
    summary: Any  # a `QueryBlock` or a `KeyBlock` of [B,blocks]
    live: Array | None  # [B,blocks,2]: a bit for each token that may be read

    def windows(self, tiles: Sequence[Tile], heads: int, row: Array, head: Array, block: Array) -> list[Window]:
        batch, blocks, _ = self.marks[0].shape
        length = self.matrices[0].shape[0] // batch
        bits = None if self.live is None else [self.live[row, block, half] for half in range(2)]
        rows = None if bits or length == blocks * TILE else length - block * TILE
        places = [(self.matrices[tile.array], tile.number) for tile in tiles]
        return [window(*place, heads, head, row * length + block * TILE, rows, bits) for place in places]


class Inputs(NamedTuple):
    resident: Side
    streamed: Side
    ranges: Sequence[Array]  # [B,blocks]: the first, last, gap_start and gap_end of `BlockRanges`
    statistics: Array | None  # [B,H,blocks,2·64]: each query's logsumexp, then its Σ o·do


def arrange(
    plan: Plan,
    queries: Sequence[Array],
    keys: Sequence[Array],
    visibility: Visibility,
    options: AttentionOptions,
    statistics: Sequence[Array] | None = None,
) -> Inputs:
    """The keys are resident if the queries' statistics are streamed."""
    sizes = (TILE, plan.tokens) if plan.statistics else (plan.tokens, TILE)
    padded = (visibility if plan.statistics else with_last_query_repeated(visibility, TILE)).padded(*sizes)
    time, begin, end = (a.reshape(a.shape[0], -1, TILE) for a in padded)
    summaries, live = summarise(padded, TILE, TILE), _bits(begin < end) if options.empty_rows else None
    sides = [
        Side([matrix(a) for a in queries], [time], summaries[0], None),
        Side([matrix(a) for a in keys], [begin, end], summaries[1], live),
    ]
    visible = jax.vmap(jax.vmap(may_see, (0, None), int(plan.statistics)))(*summarise(padded, *sizes))
    ranges = jax.vmap(jax.vmap(BlockRanges.of))(visible, visible)[:4]
    packed = None
    if statistics is not None:
        spare = (0, 0), (0, 0), (0, padded.time.shape[1] - visibility.time.shape[1])
        packed = jnp.concatenate([jnp.pad(a, spare).reshape(*a.shape[:2], -1, TILE) for a in statistics], 3)
    resident, streamed = sides[::-1] if plan.statistics else sides
    return Inputs(resident, streamed, ranges, packed)


def matrix(a: Array) -> Array:
    """[…,H,channels] as a row for each token; also for a shape that a launch is to make."""
    shape = math.prod(a.shape[:-2]), math.prod(a.shape[-2:])
    return shaped(shape, a.dtype) if isinstance(a, jax.ShapeDtypeStruct) else a.reshape(shape)


def window(ref: Any, number: int, heads: int, head: Array, first: Array, rows: Any, bits: Any = None) -> Window:
    return Window(ref, first, head * (ref.shape[1] // heads) + number * TILE, rows, row_bits=bits)


def _bits(flags: Array) -> Array:
    halves = flags.reshape(*flags.shape[:-1], 2, 32).astype(jnp.int32)
    return (halves << lax.broadcasted_iota(jnp.int32, halves.shape, halves.ndim - 1)).sum(-1, jnp.int32)
