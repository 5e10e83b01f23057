"""A scan without outputs, for the affine map by which each piece of a sequence moves the state."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.backend import TILE, launch, repeat, warpgroup
from lax_linear.pallas_kernels.mosaic.linear.advancing import finish, start_reading, start_solving, start_writing
from lax_linear.pallas_kernels.mosaic.linear.layout import Run
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.stepping import (
    TILES,
    VECTORS,
    Held,
    Keys,
    Span,
    State,
    Step,
    count_slots,
    value_blocks,
)
from lax_linear.pallas_kernels.mosaic.pipeline import Copy, Feed, pipeline_barriers, run_pipeline
from lax_linear.pallas_kernels.mosaic.registers import COLUMNS, narrow, widen
from lax_linear.pallas_kernels.mosaic.tiles import TileArray, Tiles, results


class Maps(NamedTuple):
    offset: Any  # [runs,HV,K,V]: what becomes of a zero state
    transition: Any  # [runs,HV,K,K] under the delta rule, and otherwise its diagonal as [runs,HV,key tile,TILE]


def map_shapes(plan: Plan) -> Maps:
    diagonal = jax.ShapeDtypeStruct((*plan.states().shape[:2], plan.key_tiles, TILE), jnp.float32)
    return Maps(
        plan.states(), dataclasses.replace(plan, value_tiles=plan.key_tiles).states() if plan.delta else diagonal
    )


def piece_maps(plan: Plan, keys: Keys, v: Array) -> Maps:
    """The delta rule's transition is what becomes of the identity without values. A worker takes a tile of each."""
    widest = dataclasses.replace(plan, value_tiles=max(plan.value_tiles, plan.delta * plan.key_tiles))
    keys, blocks = keys.without_queries(), value_blocks(widest)
    workers = widest.value_tiles // blocks
    slots = count_slots(keys.count_tiles(plan) + workers, beside=0)
    feed = Feed("chunk", slots, keys.count_copies(plan, TILES + VECTORS) + workers, prepared=True)
    shared = keys.buffers(plan, slots, slots) | pipeline_barriers([feed], workers)
    shared["v"] = TileArray((slots, workers))
    return launch(
        functools.partial(_kernel, plan, feed, workers),
        (keys, v),
        map_shapes(plan),
        shared,
        name="linear_attention_piece_maps",
        grid=(plan.sequences * plan.pieces, plan.heads, blocks),
        warpgroups=workers + 1,
    )


def _kernel(
    plan: Plan, feed: Feed, workers: int, inputs: tuple, out: Maps, shared: SimpleNamespace, *place: Array
) -> None:
    (keys, v), (index, head, column) = inputs, place
    run, me = Run(plan, keys.layout, index), warpgroup()
    held = Held(index, head, Span(0, plan.key_tiles), column * workers + me, transposed=True)

    def copies(i: Array) -> list[Copy]:
        slot, window, copies = feed.slot(i), run.window(i), []
        for n in range(workers):
            tile = head * plan.value_tiles + jnp.minimum(column * workers + n, plan.value_tiles - 1)
            copies.append(Copy(window.source(v, tile), shared.v[slot, n], has_skipped_rows=True))
        return keys.copies(plan, TILES + VECTORS, shared, slot, window, head) + copies

    def advance(i: Array, maps: Maps) -> Maps:
        feed.wait(shared, i)
        step = Step(plan, shared, feed.slot(i), feed.slot(i), COLUMNS)
        offset = _through(step, maps.offset, shared.v[feed.slot(i), me])
        if plan.delta:
            transition = _through(step, maps.transition, None)
        else:
            transition = [x * step.carry(n) for n, x in enumerate(maps.transition)]
        feed.release(shared, i)
        return Maps(offset, transition)

    def work() -> None:
        maps = repeat(0, run.count, advance, Maps(held.read(None), held.identity() if plan.delta else held.ones()))
        pl.when(held.value_tile < plan.value_tiles)(lambda: held.write(out.offset, maps.offset))
        if plan.delta:
            pl.when(held.value_tile < plan.key_tiles)(lambda: held.write(out.transition, maps.transition))
        else:
            held.write_diagonal(out.transition, maps.transition)

    chores = keys.chores(plan, shared, feed, run.window, head)
    run_pipeline(shared, run.count, workers, {feed: copies}, lambda i: run.window(i).skipped(keys.layout), chores, work)


def _through(step: Step, state: State, values: Tiles | None) -> State:
    if step.plan.delta:
        predicted = start_reading([narrow(part) for part in state], step.k_read)
        written = finish(step, start_solving(step, finish(step, predicted, "k_read"), values), "k_write")
    else:
        assert values is not None
        written = step.decayed(widen(values.T.load()), "k_write")
    return results(start_writing(step, step.carried(state), written))
