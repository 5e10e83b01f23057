"""Softmax attention over keys and values in a pool of pages (Kwon et al., 2023, arXiv:2309.06180).

A warpgroup takes 64 rows, which are the tokens of a tile by the query heads of one group, and so reads a page once for
all of them. For a prompt, two warpgroups share a block's pages. Each walks them with an online softmax:

    S = scale·q kᵀ;  m' = max(m, max S);  P = e^(S − m');  l' = l·e^(m − m') + Σ P;  O' = O·e^(m − m') + P v

With few rows in all, several blocks share out the pages, and their results O / l are averaged with the weights l·e^m.
"""

import functools
import math
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.attention import NEVER
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, launch, plgpu, repeat, unavailable, warpgroup
from lax_linear.pallas_kernels.mosaic.tiles import fragments
from lax_linear.pallas_kernels.mosaic.tiles.copies import Window, end_group, start_copy, wait_for_copies, write_tile
from lax_linear.pallas_kernels.mosaic.tiles.fragments import keep, narrow, per_row
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from lax_linear.pallas_kernels.mosaic.tiles.matmul import AsyncMatmul, matmul, results
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, commit, publish
from lax_linear.pallas_kernels.pages import PagedOperands, PagedOptions
from lax_linear.pallas_kernels.target import Target, current_target

_WIDTHS = (64, 128, 192, 256)
_TILE_BYTES, _REDUCTION_BYTES = 2 * TILE * TILE, 2048
_LOG2_E = math.log2(math.e)


@dataclass(frozen=True)
class Tuning:
    blocks: int = 1024  # up to which the pages are shared out
    most_splits: int = 32
    least_pages: int = 2  # of a split
    wide_page: int = 6  # tiles. From here on a multiprocessor holds one block, which then copies further ahead
    paired_page: int = 6  # tiles. From here on one warpgroup would wait for the L2 cache


TUNING = Tuning()


class _Inputs(NamedTuple):
    q: Array  # [N·Hkv·row tiles·rows,K]
    k: Array  # [pages·64,Hkv·K]
    v: Array  # [pages·64,Hkv·V]
    tables: Array  # [N,P]
    positions: Array  # [N,row tiles,64]
    ends: Array  # [N,blocks of rows]: the last position plus one
    skipped: Array  # [N,blocks of rows]: the pages between the sinks and the window


@dataclass(frozen=True)
class _Plan:
    options: PagedOptions
    shape: tuple[int, int, int, int]  # N, Hkv, row tiles, splits
    rows: int  # of a row tile that are copied
    key_tiles: int
    value_tiles: int

    @property
    def warpgroups(self) -> int:
        wide = self.key_tiles + self.value_tiles >= TUNING.paired_page
        return 2 if on_hopper() and wide and self.shape[2] % 2 == 0 else 1

    @property
    def own_tiles(self) -> int:
        """A warpgroup's queries, and in the end its output."""
        return max(self.key_tiles, self.value_tiles)

    @property
    def stages(self) -> int:
        page = self.key_tiles + self.value_tiles
        room = (current_target().shared_memory - _REDUCTION_BYTES) // _TILE_BYTES - self.warpgroups * self.own_tiles
        return min(3 if page >= TUNING.wide_page else 2, room // page)

    def shared(self) -> dict[str, Any]:
        shared: dict[str, Any] = {"q": TileArray((self.warpgroups, self.own_tiles))}
        for name, tiles in (("k", self.key_tiles), ("v", self.value_tiles)):
            shared[name] = TileArray((self.stages, tiles))
            if on_hopper():
                shared[f"{name}_ready"] = plgpu.Barrier(num_arrivals=tiles, num_barriers=self.stages)
            if self.warpgroups > 1:
                shared[f"{name}_read"] = plgpu.Barrier(num_barriers=self.stages)
        if on_hopper():
            shared["q_ready"] = plgpu.Barrier(num_arrivals=self.key_tiles, num_barriers=self.warpgroups)
        if self.warpgroups > 1:
            shared |= {"cleared": plgpu.Barrier(), "finished": plgpu.Barrier(num_arrivals=2)}
        return shared


def unsupported(x: PagedOperands, target: Target) -> str | None:
    if x.v is None or len(x.k) > 1:
        return "it takes no latent keys"
    if {a.dtype for a in (x.q[0], x.k[0], x.v)} != {jnp.dtype(jnp.bfloat16)}:
        return f"it takes bfloat16, not {x.q[0].dtype} queries and {x.v.dtype} pages"
    if x.v.shape[1] != TILE:
        return f"a page must hold {TILE} tokens, not {x.v.shape[1]}"
    if x.k[0].shape[3] not in _WIDTHS or x.v.shape[3] not in _WIDTHS:
        return f"K = {x.k[0].shape[3]} and V = {x.v.shape[3]} must be multiples of 64 up to 256"
    return unavailable(target, "tensor_cores")


def attend(x: PagedOperands, options: PagedOptions) -> Array:
    """[N,Q,H,V], with zeros for a query that sees no key."""
    (q,), (k,), v = x.q, x.k, x.values
    (tiles, tokens, heads, key_dim), (_, _, key_heads, value_dim) = q.shape, v.shape
    group = heads // key_heads
    used = tokens * group
    rows, row_tiles = min(pl.cdiv(used, 8) * 8, TILE), pl.cdiv(used, TILE)
    wanted = min(TUNING.blocks // (tiles * key_heads * row_tiles), x.tables.shape[1] // TUNING.least_pages)
    splits = min(max(wanted, 1), TUNING.most_splits)
    plan = _Plan(options, (tiles, key_heads, row_tiles, splits), rows, key_dim // TILE, value_dim // TILE)

    q = q.reshape(tiles, tokens, key_heads, group, key_dim).swapaxes(1, 2).reshape(tiles, key_heads, used, key_dim)
    q = jnp.pad(q, ((0, 0), (0, 0), (0, row_tiles * rows - used), (0, 0))).reshape(-1, key_dim)
    positions = jnp.pad(x.positions.repeat(group, 1), ((0, 0), (0, row_tiles * TILE - used)), constant_values=-1)
    positions = positions.reshape(tiles, -1, plan.warpgroups * TILE)
    ends = positions.max(2) + 1
    oldest = jnp.minimum(jnp.where(positions < 0, NEVER, positions).min(2), ends) + 1 - (options.window or NEVER)
    skipped = jnp.maximum(oldest // TILE - _sink_pages(options), 0)
    k, v = (a.reshape(-1, key_heads * a.shape[3]) for a in (k, v))

    outputs = (
        jax.ShapeDtypeStruct((math.prod(plan.shape) * rows, value_dim), v.dtype),
        jax.ShapeDtypeStruct((*plan.shape, TILE), jnp.float32),
    )
    inputs = _Inputs(q, k, v, x.tables, positions.reshape(tiles, row_tiles, TILE), ends, skipped)
    kernel, grid = functools.partial(_kernel, plan), (tiles, key_heads, row_tiles // plan.warpgroups, splits)
    o, log_weights = launch(
        kernel, inputs, outputs, plan.shared(), name="paged_attention", grid=grid, warpgroups=plan.warpgroups
    )
    o = _joined(o.reshape(*plan.shape, rows, value_dim), log_weights[..., :rows, None])
    o = o.reshape(tiles, key_heads, -1, value_dim)[:, :, :used].reshape(tiles, key_heads, tokens, group, value_dim)
    return o.swapaxes(1, 2).reshape(tiles, tokens, heads, value_dim)


def _sink_pages(options: PagedOptions) -> int:
    return pl.cdiv(options.start + options.sinks, TILE) if options.sinks else 0


def _joined(o: Array, log_weights: Array) -> Array:
    """The average over the splits. One that saw no key has the weight 0, and may have written no result."""
    empty = log_weights == -jnp.inf
    weights = jnp.where(empty, 0.0, jnp.exp2(log_weights - log_weights.max(3, keepdims=True)))
    total = jnp.where(empty, 0.0, weights * o.astype(jnp.float32)).sum(3)
    return (total / jnp.maximum(weights.sum(3), 1.0)).astype(o.dtype)


def _kernel(plan: _Plan, x: _Inputs, outputs: tuple[Ref, Ref], shared: SimpleNamespace, *indices: Array) -> None:
    (tile, head, block, split), (o, log_weights) = indices, outputs
    (tiles, key_heads, row_tiles, splits), tma, paired = plan.shape, on_hopper(), plan.warpgroups > 1
    tile = tiles - 1 - tile if paired else tile  # a prompt's longest walks start first
    own = warpgroup() if paired else 0
    row_tile, q = block * plan.warpgroups + own, shared.q[own]
    place, end, skipped = (tile, head, row_tile, split), x.ends[tile, block], x.skipped[tile, block]
    steps = _ceiling(end, TILE) - skipped
    span = jnp.maximum(_ceiling(steps, splits), TUNING.least_pages)
    count, item = jnp.minimum(steps - split * span, span), (tile * key_heads + head) * row_tiles + row_tile

    def page_number(step: Array) -> Array:
        """Within the sequence. Past the block's last step it stays that step's."""
        step = split * span + jnp.minimum(step, count - 1)
        return jnp.where(step < _sink_pages(plan.options), step, step + skipped)

    def copy(name: str, step: Array, page: Array) -> None:
        slot, tiles = lax.rem(step, jnp.int32(plan.stages)), plan.key_tiles if name == "k" else plan.value_tiles

        @pl.when((step < count) & (own == plan.warpgroups - 1))
        def _start() -> None:
            for n in range(tiles):
                source = Window(getattr(x, name), page * TILE, (head * tiles + n) * TILE)
                if tma:
                    ready = getattr(shared, f"{name}_ready").at[slot]
                    plgpu.copy_gmem_to_smem(_slice(source), getattr(shared, name)[slot, n].plain, ready)
                else:
                    start_copy(source, getattr(shared, name)[slot, n])

        if not tma:
            end_group()

    def hand_over(barrier: Ref) -> None:
        """The second warpgroup waits here for the first."""
        lax.cond(own == 0, lambda: plgpu.barrier_arrive(barrier), lambda: plgpu.barrier_wait(barrier))

    def replace(name: str, step: Array, slot: Array, page: Array) -> None:
        commit()  # every warp has read the slot before the copy overwrites it
        if paired:  # the second one copies, so the first runs ahead and its products overlap the other's softmax
            hand_over(getattr(shared, f"{name}_read").at[slot])
        copy(name, step + plan.stages, page)

    def wait(name: str, slot: Array) -> None:
        """Keys and values take turns, so without TMA the oldest group of copies is always the one that is due."""
        if tma:
            plgpu.barrier_wait(getattr(shared, f"{name}_ready").at[slot])
        else:
            wait_for_copies(but=2 * plan.stages - 1)

    def add_page(positions: Array, step: Array, sums: tuple[Array, Array, list[Array]]) -> Any:
        (largest, total, weighted), slot = sums, lax.rem(step, jnp.int32(plan.stages))
        first, upcoming = page_number(step) * TILE, x.tables[tile, page_number(step + plan.stages)]
        wait("k", slot)
        scores = matmul(*((q[n], shared.k[slot, n].T) for n in range(plan.key_tiles)))
        replace("k", step, slot, upcoming)

        scores = _masked(plan.options, scores, positions, first)
        new_largest = jnp.maximum(largest, scores.max(1))
        weights, shrink = jnp.exp2(scores - per_row(new_largest)), jnp.exp2(largest - new_largest)
        total, weights = total * shrink + weights.sum(1), narrow(weights)
        weighted = [part * per_row(shrink) for part in weighted]

        wait("v", slot)
        values = [shared.v[slot, n] for n in range(plan.value_tiles)]

        @pl.when(first + TILE > end)
        def _clear_what_the_last_owner_left() -> None:  # a weight of 0 would not stop NaN
            @pl.when(own == 0)
            def _clear() -> None:
                for part in values:
                    publish((part, keep(fragments.rows() < end - first, part.load())))

            if paired:
                hand_over(shared.cleared)

        weighted = results([AsyncMatmul((weights, v), onto=part) for v, part in zip(values, weighted, strict=True)])
        replace("v", step, slot, upcoming)
        return new_largest, total, weighted

    def rows_of(ref: Ref, index: Array, n: int) -> Window:
        """With TMA the tile's other rows hold anything, which stays in those rows."""
        return Window(ref, index * plan.rows, n * TILE, None if plan.rows == TILE else plan.rows)

    @pl.when(count <= 0)
    def _idle() -> None:
        log_weights[place] = fragments.row_zeros() - jnp.inf

    @pl.when(count > 0)
    def _walk() -> None:
        for n in range(plan.key_tiles):
            if tma:
                plgpu.copy_gmem_to_smem(
                    _slice(rows_of(x.q, item, n)), q[n].plain.at[: plan.rows], shared.q_ready.at[own]
                )
            else:
                start_copy(rows_of(x.q, item, n), q[n])  # in one group with the first keys
        steps = list(map(jnp.int32, range(plan.stages)))
        for step, page in [(step, x.tables[tile, page_number(step)]) for step in steps]:
            copy("k", step, page)
            copy("v", step, page)
        positions = fragments.load_per_row(x.positions.at[tile, row_tile])
        if tma:
            plgpu.barrier_wait(shared.q_ready.at[own])
        empty = fragments.row_zeros() - 1e30, fragments.row_zeros(), [fragments.zeros()] * plan.value_tiles
        largest, total, weighted = repeat(0, count, functools.partial(add_page, positions), empty, few_products=True)
        log_weights[place] = largest + jnp.log2(total)
        share = 1 / total
        for n, part in enumerate(weighted):
            if tma:
                publish((q[n], part * per_row(share)))
                plgpu.copy_smem_to_gmem(q[n].plain.at[: plan.rows], _slice(rows_of(o, item * splits + split, n)))
            else:
                write_tile(rows_of(o, item * splits + split, n), q[n], part * per_row(share))
        if tma:
            plgpu.wait_smem_to_gmem(0)
        if paired:  # a warpgroup that exits early can fault the other
            plgpu.barrier_arrive(shared.finished)
            plgpu.barrier_wait(shared.finished)


def _slice(window: Window) -> Ref:
    return window.matrix.at[pl.ds(window.row, window.rows or TILE), pl.ds(window.column, TILE)]


def _masked(options: PagedOptions, scores: Array, positions: Array, first: Array) -> Array:
    """In base 2, and −inf where a row does not see the key. The page starts at the position `first`."""
    if options.softcap is None:
        scores *= options.scale * _LOG2_E
    else:
        scores = jnp.tanh(scores * (options.scale / options.softcap)) * (options.softcap * _LOG2_E)
    keys, queries = fragments.columns(), per_row(positions - first)
    visible = keys <= queries
    if options.start:
        visible &= keys >= options.start - first
    if options.window is not None:
        visible &= (queries - keys < options.window) | (keys < options.start + options.sinks - first)
    return lax.select(visible, scores, fragments.zeros() - jnp.inf)


def _ceiling(a: Array, b: int) -> Array:
    return lax.div(a + (b - 1), jnp.int32(b))
