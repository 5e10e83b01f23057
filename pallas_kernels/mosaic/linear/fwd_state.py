"""The state pass, serial over chunks: carry the state S and produce the outputs.

The chunkwise form of Gated DeltaNet (arXiv:2412.06464) and KDA (arXiv:2510.26692):

    u  = inverse β·(v − k_read S), or v without the delta rule  (4)
    o  = q_read S + qk u                                        (5)
    S' = carry·S + k_writeᵀ u                                   (6)

With a value key, v leaves (4) as it stands, and enters all three as a second u, through its own pairs and k_write.

All of it is transposed here, with the value channels as rows. The state and what follows from it are then left
operands, which tensor cores take from registers: nothing passes through shared memory between one product and the next.
Under a scalar gate, helpers make each chunk's qk and inverse ahead of the consumers, in place of `fwd_intra`.
"""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.hopper.pipeline import (
    Helpers,
    SkippedRows,
    Stage,
    pipeline_barriers,
    run_pipeline,
)
from lax_linear.pallas_kernels.mosaic.launch import launch, plgpu, repeat, warpgroup
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import (
    TILES,
    VECTORS,
    KeyInputs,
    StepOperands,
    count_slots,
    token_copies,
)
from lax_linear.pallas_kernels.mosaic.linear.factors import K, Q
from lax_linear.pallas_kernels.mosaic.linear.fwd_intra import IntraChunk, intra_shapes
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.state import State, StateTiles, TileRange, value_blocks
from lax_linear.pallas_kernels.mosaic.linear.ut_transform import inverse, reciprocal_lengths, scalar_scores, start_pairs
from lax_linear.pallas_kernels.mosaic.linear.varlen import ChunkWindow, Run, TokenOutput, token_output
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy
from lax_linear.pallas_kernels.mosaic.tiles.fragments import COLUMNS, narrow, per_column, widen
from lax_linear.pallas_kernels.mosaic.tiles.matmul import AsyncMatmul, Product, results
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, Tiles, high_and_low, publish, wait_for_stores
from lax_linear.pallas_kernels.records import given


class StateOutputs(NamedTuple):
    final: Array | None  # [runs,HV,K,V]
    o: TokenOutput | None = None
    # What the gradients need.
    states: Array | None = None  # [value tile,key tile] at the start of each chunk
    updates: Array | None = None  # [value tile]: the delta rule's u
    intra: IntraChunk = IntraChunk()  # those that the scan made


def output_shapes(plan: Plan, *, keep: bool) -> StateOutputs:
    return StateOutputs(
        final=plan.states(),
        o=token_output(plan, plan.value_tiles),
        states=plan.temporary(plan.value_tiles, plan.key_tiles) if keep else None,
        updates=plan.temporary(plan.value_tiles) if keep and plan.delta else None,
    )


class _Block(NamedTuple):
    consumers: int
    helpers: int  # that take turns at making the missing scores
    missing: IntraChunk
    stage: Stage


def fwd_state(plan: Plan, keys: KeyInputs, v: Array, initial: Array | None, *, keep: bool) -> StateOutputs:
    """`keep` saves what the gradients need."""
    blocks = value_blocks(plan)
    consumers = plan.value_tiles // blocks
    missing = IntraChunk(
        *(shape if a is None else None for shape, a in zip(intra_shapes(plan), keys.intra, strict=True))
    )
    # A lone consumer outruns one helper's inverses. Beside two, there are no registers for a second helper.
    helpers = 0 if missing.qk is None else 2 if missing.inverse and consumers == 1 else 1
    complete = keys._replace(intra=keys.intra.completed(missing))
    tiles = complete.count_tiles(plan) + consumers
    slots = count_slots(tiles, beside=consumers * (keep * plan.key_tiles + 1))
    # Where that makes room for one more slot, the output leaves from the values' buffer.
    in_place = not keep and count_slots(tiles, beside=0) > slots
    slots += in_place
    stage = Stage("chunk", slots, keys.count_copies(plan, TILES + VECTORS) + consumers, prepared=True)
    shared = complete.buffers(plan, slots, slots) | pipeline_barriers([stage], consumers + helpers)
    shared |= {
        "v": TileArray((slots, consumers)),
        "state": TileArray((consumers, plan.key_tiles)) if keep else None,
        "o": None if in_place else TileArray((consumers,)),
        "scores_made": plgpu.Barrier(num_barriers=slots) if helpers else None,
    }
    return launch(
        functools.partial(_kernel, plan, _Block(consumers, helpers, missing, stage)),
        (keys, v, initial),
        output_shapes(plan, keep=keep)._replace(intra=missing._replace(qk=None) if keep else IntraChunk()),
        shared,
        name="linear_attention_fwd_state",
        grid=(plan.sequences * plan.pieces, plan.heads, blocks),
        warpgroups=consumers + helpers + 1,
    )


def _kernel(
    plan: Plan, block: _Block, inputs: tuple, out: StateOutputs, shared: SimpleNamespace, *place: Array
) -> None:
    (keys, v, initial), (index, head, column), (consumers, helpers, missing, stage) = inputs, place, block
    run, tile = Run(plan, keys.varlen, index), column * consumers + warpgroup()

    def copies(i: Array) -> list[Copy]:
        slot, window = stage.slot(i), run.window(i)
        values = token_copies(v, shared.v[slot], window, head * plan.value_tiles + column * consumers, consumers)
        return keys.copies(plan, TILES + VECTORS, shared, slot, window, head) + values

    def advance(i: Array, state: State) -> State:
        stage.wait(shared, i)
        state = ForwardStep(plan, out, shared, stage.slot(i), run.window(i), head, tile).run(state)
        stage.release(shared, i)
        return state

    def work() -> None:
        owned = StateTiles(index, head, TileRange(0, plan.key_tiles), tile, transposed=True)
        owned.write(out.final, repeat(0, run.count, advance, owned.read(initial)))

    def assist(i: Array, helper: Array) -> None:
        slot = stage.slot(i)
        stage.wait(shared, i)

        @pl.when(helpers == 1 or lax.rem(i, jnp.int32(helpers)) == helper)
        def _in_turn() -> None:
            _make_scores(StepOperands(plan, shared, slot, slot), missing)
            plgpu.barrier_arrive(shared.scores_made.at[slot])

        stage.release(shared, i)

    def skipped(i: Array) -> SkippedRows | None:
        return run.window(i).skipped(keys.varlen)

    hooks = keys.hooks(plan, shared, stage, run.window, head)
    run_pipeline(shared, run.count, consumers, {stage: copies}, skipped, hooks, work, Helpers(helpers, assist))


def _make_scores(step: StepOperands, missing: IntraChunk) -> None:
    """In the buffers that copies would have filled."""
    factors, keys = step.factors, step.k_write
    qk, kk = start_pairs(step.q, keys), missing.inverse and start_pairs(keys, keys)
    if missing.norms:
        for which, tiles in ((Q, step.q), (K, keys)):
            factors.norms[which] = reciprocal_lengths(tiles)
    step.qk.store(scalar_scores(qk, factors, Q))
    if kk:
        fine = [part.viewed_as(jnp.float16) for part in step.inverse]
        publish(*high_and_low(step.inverse, inverse(scalar_scores(kk, factors, K), factors, fine)))
    else:
        plgpu.commit_smem()


class ForwardStep:
    """One warpgroup's work on one chunk. A buffer is reused only when its copy has had time to finish."""

    def __init__(
        self,
        plan: Plan,
        out: StateOutputs,
        shared: SimpleNamespace,
        slot: Array | int,
        window: ChunkWindow,
        head: Array,
        tile: Array,
    ) -> None:
        self.plan, self.out, self.shared, self.slot, self.window = plan, out, shared, slot, window
        self.here, self.tile, self.me = (window.chunk, head), tile, warpgroup()
        self.step, self.values = StepOperands(plan, shared, slot, slot, COLUMNS), shared.v[slot, self.me]

    def run(self, state: State) -> State:
        plan, step, rounded = self.plan, self.step, [narrow(part) for part in state]
        state = step.carried(state)
        direct = self.values.T.load() if plan.value_key else None
        predicted = start_reading(rounded, step.k_read, *value_terms(step, direct, K)) if plan.delta else None
        read = start_reading(rounded, step.q, *value_terms(step, direct, Q))
        if self.out.states is not None:
            self._save_state(rounded)
        self._take_scores()
        if predicted is None:
            u = self.values.T.load()
            next_state = start_writing(step, state, u if plan.per_channel else step.decayed(widen(u), "k_write"))
            o = AsyncMatmul((u, step.qk.T), onto=finish(step, read, "q_read"))
        else:
            # Both products end first, which frees the registers of the rounded state.
            found, from_state = finish(step, predicted, "k_read"), read.result()
            solving = start_solving(step, found, self.values)
            from_state, to_end = step.decayed(from_state, "q_read"), step.decay("k_write")
            updates = solving.result()
            u = narrow(updates)
            o = AsyncMatmul((u, step.qk.T), onto=from_state)
            next_state = start_writing(step, state, u if plan.per_channel else to_end(updates), direct)
        if self.out.updates is not None:
            publish((self.values.T, u))
            plgpu.copy_smem_to_gmem(self.values.plain, self.out.updates.at[*self.here, self.tile])
        self._write_output(o.result())
        state = results(next_state)
        if self.out.states is not None:
            wait_for_stores(but=1)
        elif self.shared.o is None:
            wait_for_stores()
        return state

    def _save_state(self, rounded: State) -> None:
        buffer = self.shared.state[self.me]
        publish(*((buffer[n].T, part) for n, part in enumerate(rounded)))
        plgpu.copy_smem_to_gmem(buffer.plain, given(self.out.states).at[*self.here, self.tile])

    def _take_scores(self) -> None:
        shared, kept = self.shared, self.out.intra
        if shared.scores_made is not None:
            plgpu.barrier_wait(shared.scores_made.at[self.slot])
        if any(a is not None for a in kept):

            @pl.when(self.tile == 0)
            def _once() -> None:
                if kept.norms is not None:
                    plgpu.copy_smem_to_gmem(shared.norms.at[self.slot], kept.norms.at[self.here])
                if kept.inverse is not None:
                    plgpu.copy_smem_to_gmem(shared.inverse[self.slot].plain, kept.inverse.at[self.here])

    def _write_output(self, o: Array) -> None:
        buffer = self.values if self.shared.o is None else self.shared.o[self.me]
        if self.shared.o is not None:
            wait_for_stores(but=(self.out.states is not None) + (self.out.updates is not None))
        publish((buffer.T, o))
        self.window.write(buffer, given(self.out.o), self.here[1] * self.plan.value_tiles + self.tile)


def start_reading(rounded: State, readers: Sequence[Tiles], *more: Product) -> AsyncMatmul:
    """What each token's q or k finds in the state."""
    return AsyncMatmul(*((part, reader.T) for part, reader in zip(rounded, readers, strict=True)), *more)


def value_terms(step: StepOperands, direct: Array | None, reader: int) -> list[Product]:
    """What it finds of the values that the chunk writes `direct`ly, with a value key."""
    return [] if direct is None else [(direct, step.value_pairs[reader].T)]


def start_solving(step: StepOperands, predicted: Array, values: Tiles | None) -> AsyncMatmul:
    """(4): u = inverse β·(v − k_read S)."""
    error = -predicted if values is None or step.plan.value_key else widen(values.T.load()) - predicted
    error = narrow(error * per_column(step.factors.nonzero_beta()))
    return AsyncMatmul(*((error, part.T) for part in step.inverse))


def finish(step: StepOperands, total: AsyncMatmul, role: str) -> Array:
    """The sum, decayed."""
    return step.decay(role)(total.result())


def start_writing(step: StepOperands, carried: State, written: Array, direct: Array | None = None) -> list[AsyncMatmul]:
    """(6): S' = carry·S + k_writeᵀ u."""
    written = narrow(written)
    more = [] if direct is None else [(direct, key) for key in step.value_key]
    return [AsyncMatmul((written, k), *more, onto=part) for k, part in zip(step.k_write, carried, strict=True)]
