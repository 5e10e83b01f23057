"""Second pass, serial over chunks: carry the state and produce the outputs."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.backend import TILE, launch, plgpu, warpgroup
from lax_linear.pallas_kernels.mosaic.linear.factors import Q
from lax_linear.pallas_kernels.mosaic.linear.layout import Run, Window, token_output
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.stepping import (
    TILES,
    VECTORS,
    Held,
    Keys,
    Span,
    State,
    Step,
    token_copies,
    value_blocks,
)
from lax_linear.pallas_kernels.mosaic.pipeline import Copy, Feed, pipeline_barriers, run_pipeline
from lax_linear.pallas_kernels.mosaic.registers import narrow, per_row
from lax_linear.pallas_kernels.mosaic.tiles import Sum, TileArray, publish, results

_ROOM_FOR_TILES = 27  # in a block's shared memory, beside three slots of vectors


class Scanned(NamedTuple):
    final: Any  # [runs,HV,K,V]
    o: Any
    states: Any  # [value tile,key tile] at the start of each chunk
    updates: Any  # [value tile]: the delta rule's u
    decay: Any  # [runs,HV,key tile,TILE] over the whole run, from a scan with neither outputs nor the delta rule


def scanned_shapes(plan: Plan, *, outputs: bool, keep: bool) -> Scanned:
    decay = jax.ShapeDtypeStruct((*plan.states().shape[:2], plan.key_tiles, TILE), jnp.float32)
    return Scanned(
        final=plan.states(),
        o=token_output(plan, plan.value_tiles) if outputs else None,
        states=plan.temporary(plan.value_tiles, plan.key_tiles) if keep else None,
        updates=plan.temporary(plan.value_tiles) if keep and plan.delta else None,
        decay=None if outputs or plan.delta else decay,
    )


def scan(plan: Plan, keys: Keys, v: Array | None, initial: Array | None, *, outputs: bool, keep: bool) -> Scanned:
    """`keep` saves what the gradients need. Without `v`, the delta rule's transition, from the identity."""
    runs, blocks = plan.sequences * plan.pieces, value_blocks(plan)
    workers = plan.value_tiles // blocks
    keys = keys if outputs else keys.without_queries()
    roomy = 3 * (keys.count_tiles(plan) + workers) + workers * (plan.key_tiles + 1) <= _ROOM_FOR_TILES
    copies = keys.count_copies(plan, TILES + VECTORS) + (v is not None) * workers
    feed = Feed("chunk", 3 if roomy else 2, copies, prepared=True)
    shared = keys.buffers(plan, feed.slots, feed.slots) | pipeline_barriers([feed], workers)
    shared |= {
        "v": TileArray((feed.slots, workers)),
        "state": TileArray((workers, plan.key_tiles)),
        "work": TileArray((workers,)),
    }
    return launch(
        functools.partial(_kernel, plan, feed, workers),
        (keys, v, initial),
        scanned_shapes(plan, outputs=outputs, keep=keep),
        shared,
        name="linear_attention_scan",
        grid=(runs, plan.heads, blocks),
        warpgroups=workers + 1,
    )


def _kernel(
    plan: Plan, feed: Feed, workers: int, inputs: tuple, out: Scanned, shared: SimpleNamespace, *place: Array
) -> None:
    (keys, v, initial), (index, head, block) = inputs, place
    run, tile = Run(plan, keys.layout, index), block * workers + warpgroup()

    def copies(i: Array) -> list[Copy]:
        slot, window, first = feed.slot(i), run.window(i), head * plan.value_tiles + block * workers
        values = [] if v is None else token_copies(v, shared.v[slot], window, first, workers)
        return keys.copies(plan, TILES + VECTORS, shared, slot, window, head) + values

    def advance(i: Array, state: State) -> tuple[State, Step]:
        chunk = _Advance(plan, out, shared, feed.slot(i), run.window(i), head, tile)
        return chunk.run(state, has_values=v is not None), chunk.step

    def work() -> None:
        held = Held(index, head, Span(0, plan.key_tiles), tile)
        state = held.identity() if v is None else held.read(initial)
        held.carry(state, advance, run.count, feed, shared, out.final, out.decay)

    chores = keys.chores(plan, shared, feed, run.window, head)
    run_pipeline(shared, run.count, workers, {feed: copies}, lambda i: run.window(i).skipped(keys.layout), chores, work)


class _Advance:
    """One warpgroup's work on one chunk. Each product starts as soon as it can, to run beside the other arithmetic."""

    def __init__(
        self, plan: Plan, out: Scanned, shared: SimpleNamespace, slot: Array, window: Window, head: Array, tile: Array
    ) -> None:
        self.plan, self.out, self.window, self.head, self.tile = plan, out, window, head, tile
        self.step, me = Step(plan, shared, slot, slot), warpgroup()
        self.state, self.values, self.work = shared.state[me], shared.v[slot, me], shared.work[me]
        self.rounded = [self.state[n] for n in range(plan.key_tiles)]
        self.u = self.work if plan.delta else self.values
        # u as the state takes it: under a scalar gate, decayed to the chunk's end.
        self.written = self.u if plan.per_channel else self.values if plan.delta else self.work

    def run(self, state: State, *, has_values: bool) -> State:
        plan, out, step = self.plan, self.out, self.step
        self._begin(state)
        state = step.carried(state)
        predicted = Sum(*zip(step.k_read, self.rounded, strict=True)) if plan.delta else None
        if out.o is not None:
            qk = step.qk or Sum(*((q, k.T) for q, k in zip(step.q, step.k_write, strict=True)))
            read = Sum(*zip(step.q, self.rounded, strict=True))
        if predicted is None:
            next_state = self._write(state)
        else:
            updates = self._solve(step.decayed(predicted.result(), "k_read"), has_values)
        if out.o is not None:
            scores, from_state = self._scores(qk), step.decayed(read.result(), "q_read")
        if plan.delta:
            self._publish_updates(updates.result())
        o = None if out.o is None else Sum((scores, self.u), onto=from_state)
        if plan.delta:
            next_state = self._write(state)
        if o is not None:
            self._write_output(o.result())
        return results(next_state)

    def _begin(self, state: State) -> None:
        plan, out, stores = self.plan, self.out, []
        if plan.delta or out.o is not None:
            stores += [(tile, narrow(part)) for tile, part in zip(self.rounded, state, strict=True)]
        if not plan.delta and not plan.per_channel:
            stores.append((self.written, narrow(self.step.decayed(self.values.wide(), "k_write"))))
        if out.o is not None:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if stores:
            publish(*stores)
        if out.states is not None:
            plgpu.copy_smem_to_gmem(self.state.plain, out.states.at[self.window.chunk, self.head, self.tile])

    def _solve(self, predicted: Array, has_values: bool) -> Sum:
        """The delta rule's u = inverse·beta·(v − k·S)."""
        error = self.values.wide() - predicted if has_values else -predicted
        publish((self.values, error * per_row(self.step.factors.nonzero_beta())))
        return Sum(*((part, self.values) for part in self.step.inverse))

    def _publish_updates(self, u: Array) -> None:
        stores = [(self.written, self.step.decayed(u, "k_write"))]
        publish(*stores, *([(self.u, u)] if self.written is not self.u and self.out.o is not None else []))
        if self.out.updates is not None:
            plgpu.copy_smem_to_gmem(self.u.plain, self.out.updates.at[self.window.chunk, self.head, self.tile])

    def _scores(self, qk: Any) -> Any:
        factors = self.step.factors
        return (
            qk if self.plan.per_channel else narrow(factors.decayed(factors.normalised(qk.result(), Q), diagonal=True))
        )

    def _write(self, state: State) -> list[Sum]:
        return [Sum((k.T, self.written), onto=part) for k, part in zip(self.step.k_write, state, strict=True)]

    def _write_output(self, o: Array) -> None:
        if self.out.states is not None:
            plgpu.wait_smem_to_gmem(int(self.out.updates is not None), wait_read_only=True)
        publish((self.rounded[0], o))
        self.window.write(self.rounded[0], self.out.o, self.head * self.plan.value_tiles + self.tile)
