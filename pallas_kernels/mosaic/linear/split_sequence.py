"""The kernels of a split sequence: each piece's affine map, and the states that the pieces start from.

    S_end = transition S_start + offset  (15)

`piece_maps` finds both by `fwd_state`'s (4) and (6), without outputs. `incoming_states` chains them, as in Martin and
Cundy's parallel recurrence (arXiv:1709.04057).
"""

import dataclasses
import functools
from types import SimpleNamespace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels import split_sequence
from lax_linear.pallas_kernels.mosaic.hopper.pipeline import Stage, pipeline_barriers, run_pipeline
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, launch, repeat, warpgroup
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import TILES, VECTORS, KeyInputs, StepOperands, count_slots
from lax_linear.pallas_kernels.mosaic.linear.factors import K
from lax_linear.pallas_kernels.mosaic.linear.fwd_state import (
    finish,
    start_reading,
    start_solving,
    start_writing,
    value_terms,
)
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.state import State, StateTiles, TileRange, value_blocks
from lax_linear.pallas_kernels.mosaic.linear.varlen import Run
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy
from lax_linear.pallas_kernels.mosaic.tiles.fragments import COLUMNS, load_per_row, load_tile, narrow, per_row, widen
from lax_linear.pallas_kernels.mosaic.tiles.matmul import AsyncMatmul, results
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, Tiles, high_and_low, publish
from lax_linear.pallas_kernels.records import shaped


class AffineMap(NamedTuple):
    offset: Array  # [runs,HV,K,V]: what becomes of a zero state
    transition: Array  # [runs,HV,K,K] under the delta rule, and otherwise its diagonal as [runs,HV,key tile,TILE]


def map_shapes(plan: Plan) -> AffineMap:
    diagonal = shaped((*plan.states().shape[:2], plan.key_tiles, TILE), jnp.float32)
    return AffineMap(
        plan.states(), dataclasses.replace(plan, value_tiles=plan.key_tiles).states() if plan.delta else diagonal
    )


def piece_maps(plan: Plan, keys: KeyInputs, v: Array) -> AffineMap:
    """The delta rule's transition is what becomes of the identity without values. A consumer takes a tile of each."""
    widest = dataclasses.replace(plan, value_tiles=max(plan.value_tiles, plan.delta * plan.key_tiles))
    keys, blocks = keys.without_queries(), value_blocks(widest)
    consumers = widest.value_tiles // blocks
    slots = count_slots(keys.count_tiles(plan) + consumers, beside=0)
    stage = Stage("chunk", slots, keys.count_copies(plan, TILES + VECTORS) + consumers, prepared=True)
    shared = keys.buffers(plan, slots, slots) | pipeline_barriers([stage], consumers)
    shared["v"] = TileArray((slots, consumers))
    return launch(
        functools.partial(_maps_kernel, plan, stage, consumers),
        (keys, v),
        map_shapes(plan),
        shared,
        name="linear_attention_piece_maps",
        grid=(plan.sequences * plan.pieces, plan.heads, blocks),
        warpgroups=consumers + 1,
    )


def _maps_kernel(
    plan: Plan, stage: Stage, consumers: int, inputs: tuple, out: AffineMap, shared: SimpleNamespace, *place: Array
) -> None:
    (keys, v), (index, head, column) = inputs, place
    run, me = Run(plan, keys.varlen, index), warpgroup()
    owned = StateTiles(index, head, TileRange(0, plan.key_tiles), column * consumers + me, transposed=True)

    def copies(i: Array) -> list[Copy]:
        slot, window, copies = stage.slot(i), run.window(i), []
        for n in range(consumers):
            tile = head * plan.value_tiles + jnp.minimum(column * consumers + n, plan.value_tiles - 1)
            copies.append(Copy(window.source(v, tile), shared.v[slot, n], has_skipped_rows=True))
        return keys.copies(plan, TILES + VECTORS, shared, slot, window, head) + copies

    def advance(i: Array, so_far: tuple[State, State]) -> tuple[State, State]:
        offset, transition = so_far
        stage.wait(shared, i)
        step = StepOperands(plan, shared, stage.slot(i), stage.slot(i), COLUMNS)
        offset = _through(step, offset, shared.v[stage.slot(i), me])
        if plan.delta:
            transition = _through(step, transition, None)
        else:
            transition = [x * step.carry(n) for n, x in enumerate(transition)]
        stage.release(shared, i)
        return offset, transition

    def work() -> None:
        start = owned.read(None), owned.identity() if plan.delta else owned.ones()
        offset, transition = repeat(0, run.count, advance, start)
        pl.when(owned.value_tile < plan.value_tiles)(lambda: owned.write(out.offset, offset))
        if plan.delta:
            pl.when(owned.value_tile < plan.key_tiles)(lambda: owned.write(out.transition, transition))
        else:
            owned.write_diagonal(out.transition, transition)

    hooks = keys.hooks(plan, shared, stage, run.window, head)
    run_pipeline(
        shared, run.count, consumers, {stage: copies}, lambda i: run.window(i).skipped(keys.varlen), hooks, work
    )


def _through(step: StepOperands, state: State, values: Tiles | None) -> State:
    direct = values.T.load() if step.plan.value_key and values is not None else None
    if step.plan.delta:
        predicted = start_reading([narrow(part) for part in state], step.k_read, *value_terms(step, direct, K))
        written = finish(step, start_solving(step, finish(step, predicted, "k_read"), values), "k_write")
    else:
        assert values is not None
        written = step.decayed(widen(values.T.load()), "k_write")
    return results(start_writing(step, step.carried(state), written, direct))


def incoming_states(plan: Plan, transition: Array, offset: Array, start: Array | None, *, reverse: bool) -> Array:
    """`split_sequence.incoming_states` for an `AffineMap`: in one launch, where a transition fits in shared memory."""
    if plan.large_k:
        transition = transition if plan.delta else transition.reshape(*transition.shape[:2], -1)
        return split_sequence.incoming_states(plan.pieces, transition, offset, start, reverse=reverse)
    shared = {"matrix": TileArray((plan.key_tiles, plan.key_tiles, 2)), "state": TileArray((plan.key_tiles, 2))}
    return launch(
        functools.partial(_join_kernel, plan, reverse),
        (transition, offset, start),
        plan.states(),
        shared if plan.delta else {},
        name="linear_attention_join_pieces",
        grid=(plan.sequences, plan.heads, plan.value_tiles),
    )


def _join_kernel(plan: Plan, reverse: bool, inputs: tuple, out: Ref, shared: SimpleNamespace, *place: Array) -> None:
    (transition, offset, start), (sequence, head, tile), keys = inputs, place, range(plan.key_tiles)
    whole = StateTiles(sequence, head, TileRange(0, plan.key_tiles), tile)

    def piece(step: Array | int) -> StateTiles:
        return whole._replace(run=sequence * plan.pieces + (plan.pieces - 1 - step if reverse else step))

    def terms(i: int) -> list:
        """Two 16-bit parts of each factor keep 16 bits of the product."""
        parts = [(j, a, b) for j in keys for a, b in ((0, 0), (0, 1), (1, 0))]
        return [
            (shared.matrix[j, i, a].T if reverse else shared.matrix[i, j, a], shared.state[j, b]) for j, a, b in parts
        ]

    def through(step: Array, state: State) -> State:
        piece(step).write(out, state)
        added, matrix = piece(step).read(offset), transition.at[piece(step).run, head]
        if not plan.delta:
            return [added[i] + state[i] * per_row(load_per_row(matrix.at[i])) for i in keys]
        blocks = {
            (i, j): load_tile(matrix.at[pl.ds(i * TILE, TILE), pl.ds(j * TILE, TILE)]) for i in keys for j in keys
        }
        values = [(shared.matrix[at], block) for at, block in blocks.items()] + [
            (shared.state[i], state[i]) for i in keys
        ]
        publish(*(part for tiles, value in values for part in high_and_low(tiles, value)))
        return results([AsyncMatmul(*terms(i), onto=added[i]) for i in keys])

    piece(plan.pieces - 1).write(out, repeat(0, plan.pieces - 1, through, whole.read(start)))
