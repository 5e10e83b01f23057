"""The three kernels. Queries and keys each get a backward pass that recomputes the weights, so no sum needs atomics."""

import functools
import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.attention import AttentionOperands, AttentionOptions, Visibility
from lax_linear.pallas_kernels.flash.softmax import OnlineSoftmax, Scores, is_bounded
from lax_linear.pallas_kernels.flash.splitting import joined
from lax_linear.pallas_kernels.mosaic.flash import plan as plans
from lax_linear.pallas_kernels.mosaic.flash.plan import Part, Plan, Tile, cut, tiles_of
from lax_linear.pallas_kernels.mosaic.flash.sides import Inputs, arrange, matrix
from lax_linear.pallas_kernels.mosaic.flash.walk import ARITHMETIC, Place, Step, Walk, each_part
from lax_linear.pallas_kernels.mosaic.launch import TILE, launch
from lax_linear.pallas_kernels.mosaic.tiles import fragments
from lax_linear.pallas_kernels.mosaic.tiles.fragments import load_per_row, per_row
from lax_linear.pallas_kernels.records import given, shaped


def outputs(x: AttentionOperands, visibility: Visibility, options: AttentionOptions) -> tuple[Array, Array]:
    (batch, length, heads, _), dtype = x.q[0].shape, x.values.dtype
    (q, _), (k, v) = _tiles(x, resident_keys=False)
    plan = Plan.fitted([Part([_pairs(q, k)], summed) for summed in cut(v)], plans.TUNING.forward, length)
    blocks, splits = -(-length // plan.tokens), plans.TUNING.key_splits(x, plan.tokens, TILE)
    bounded = is_bounded(options, dtype)

    def run(walk: Walk, results: Any, row: Array, _: Array, split: Array, head: Array) -> None:
        (o_ref, logsumexp_ref), summed = results, walk.part.summed

        def add(step: Step, sums: OnlineSoftmax) -> OnlineSoftmax:
            (products,), visible = step.products(), step.visible()
            scores = Scores.of(products(), options, ARITHMETIC).masked(visible)
            return sums.add(scores, bounded, lambda weights, weighted: step.add([weights] * len(summed), weighted))

        def write(o: list[Array]) -> None:
            walk.write([(o_ref, tile.number) for tile in summed], o, split * batch + row, length)

        sums = walk.run(add, OnlineSoftmax.empty(fragments.row_zeros(), bounded, lambda: _zeros(summed)))
        logsumexp = sums.finish(ARITHMETIC, write)
        if walk.part is plan.parts[0]:
            logsumexp_ref[split, row, head, walk.own] = logsumexp

    def place(row: Array, number: Array, split: Array, head: Array) -> Place:
        return _query_place(x, row, blocks - 1 - number, head)._replace(share=None if splits == 1 else (split, splits))

    o_shape = splits, batch, length, heads, x.values.shape[3]
    results = (
        matrix(shaped(o_shape, dtype)),
        shaped((splits, batch, heads, blocks * plan.warpgroups, TILE), jnp.float32),
    )
    inputs = arrange(plan, x.q, _keys(x), visibility, options)
    o, logsumexps = _launch("flash_forward", plan, inputs, results, (batch, blocks, splits, heads), place, run)
    return joined(o.reshape(o_shape), lax.collapse(logsumexps, 3)[..., :length], dtype)


def query_gradients(
    x: AttentionOperands, visibility: Visibility, options: AttentionOptions, statistics: Sequence[Array], do: Array
) -> list[Array]:
    batch, length, heads, _ = do.shape
    (q, d_o), (k, v) = _tiles(x, resident_keys=False)
    parts = [Part([_pairs(q, k), _pairs(d_o, v)], summed) for summed in cut(k)]
    plan = Plan.fitted(parts, plans.TUNING.query_gradients, length)
    blocks = -(-length // plan.tokens)

    def run(walk: Walk, results: Any, row: Array, _: Array, head: Array) -> None:
        own, summed = given(walk.x.statistics), walk.part.summed
        offset, o_dot_do = (load_per_row(own.at[row, head, walk.own, pl.ds(n * TILE, TILE)]) for n in range(2))

        def add(step: Step, dq: list[Array]) -> list[Array]:
            products, d_weights = step.products()
            scores = Scores.of(products(), options, ARITHMETIC)
            _, d_scores = scores.backward(per_row(offset), d_weights(), per_row(o_dot_do), step.visible())
            return step.add([d_scores] * len(summed), dq)

        dq = [total * options.scale for total in walk.run(add, _zeros(summed))]
        walk.write([(results[tile.array], tile.number) for tile in summed], dq, row, length)

    def place(row: Array, number: Array, head: Array) -> Place:
        return _query_place(x, row, blocks - 1 - number, head)

    inputs = arrange(plan, (*x.q, do), _keys(x), visibility, options, statistics)
    results = [matrix(shaped(a.shape, a.dtype)) for a in x.q]
    dq = _launch("flash_query_gradients", plan, inputs, results, (batch, blocks, heads), place, run)
    return [part.reshape(a.shape) for part, a in zip(dq, x.q, strict=True)]


def key_gradients(
    x: AttentionOperands, visibility: Visibility, options: AttentionOptions, statistics: Sequence[Array], do: Array
) -> list[Array]:
    """Of each part of k, then of the values. Scores are transposed, with the keys as rows."""
    (batch, length, key_heads, _), heads = x.values.shape, do.shape[2]
    (q, d_o), (k, v) = _tiles(x, resident_keys=True)
    products = [_pairs(k, q), _pairs(v, d_o)]
    parts = [Part(products[: 1 + (summed[0] in q)], summed) for summed in cut(q + d_o)]  # dv alone needs no do vᵀ
    plan = Plan.fitted(parts, plans.TUNING.key_gradients, length, statistics=True)
    jobs, group = plans.TUNING.key_jobs(x, options, plan.tokens), heads // key_heads
    splits = jobs.grid[3]

    def run(walk: Walk, results: Any, row: Array, job: Array, _: Array, split: Array) -> None:
        summed = walk.part.summed

        def add(step: Step, sums: list[Array]) -> list[Array]:
            products, *d_weights = step.products()
            scores = Scores.of(products(), options, ARITHMETIC)
            if not d_weights:
                return step.add([scores.masked(step.visible()).weights(step.statistic(0))] * len(summed), sums)
            weights, d_scores = scores.backward(step.statistic(0), d_weights[0](), step.statistic(1), step.visible())
            return step.add([d_scores if tile in q else weights for tile in summed], sums)

        sums = walk.run(add, _zeros(summed))
        totals = [total * options.scale if tile in q else total for tile, total in zip(summed, sums, strict=True)]

        def write(refs: list, *leading: Array) -> None:
            sheet = functools.reduce(lambda outer, inner: outer * splits + inner, leading) * batch + row
            places = [(refs[tile.array], tile.number) for tile in summed]
            walk.write(places, totals, sheet, length if len(leading) == 1 else plan.tokens)

        jobs.write(write, results, walk.place.number, job, split)

    def place(row: Array, job: Array, head: Array, split: Array) -> Place:
        number, share = jobs.block(job)
        return Place(row, number, (key_heads, heads), head, head * group + split, group // splits, share)

    inputs, shapes = arrange(plan, (*x.q, do), _keys(x), visibility, options, statistics), jobs.results(x)
    results = _launch("flash_key_gradients", plan, inputs, jax.tree.map(matrix, shapes), jobs.grid, place, run)
    return jobs.gradients(*jax.tree.map(lambda a, like: a.reshape(like.shape), results, shapes))


def _launch(name: str, plan: Plan, inputs: Inputs, results: Any, grid: tuple[int, ...], place: Any, run: Any) -> Any:
    """`run(walk, results, *indices)` in each block of `grid` and for each part, at `place(*indices)`."""

    def kernel(inputs: Inputs, results: Any, shared: SimpleNamespace, *indices: Array) -> None:
        def walk(part: Part) -> None:
            walk = Walk(plan, part, inputs, shared, place(*indices[:-1]))
            run(walk, results, *indices[:-1])
            walk.ring.meet()  # a warpgroup that exits early can fault the others

        each_part(plan, indices[-1], walk)

    shared, grid = plan.shared(inputs.resident.matrices[0].dtype), (*grid, len(plan.parts))
    return launch(kernel, inputs, results, shared, name=name, grid=grid, warpgroups=plan.warpgroups)


def _keys(x: AttentionOperands) -> tuple[Array, ...]:
    return x.k if x.v is None else (*x.k, x.v)


def _tiles(x: AttentionOperands, *, resident_keys: bool) -> Any:
    """Those of (q, do) and of (k, v)."""
    *q, do = tiles_of(not resident_keys, [a.shape[3] for a in (*x.q, x.values)])
    keys = tiles_of(resident_keys, [a.shape[3] for a in _keys(x)])
    return ([*itertools.chain(*q)], do), ([*itertools.chain(*keys[: len(q)])], keys[0 if x.v is None else -1])


def _pairs(resident: list[Tile], streamed: list[Tile]) -> list[tuple[Tile, Tile]]:
    return list(zip(resident, streamed, strict=True))


def _query_place(x: AttentionOperands, row: Array, number: Array, head: Array) -> Place:
    heads = x.q[0].shape[2], x.values.shape[2]
    return Place(row, number, heads, head, lax.div(head, jnp.int32(heads[0] // heads[1])))


def _zeros(tiles: Sequence[Tile]) -> list[Array]:
    return [fragments.zeros() for _ in tiles]
