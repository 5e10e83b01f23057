"""The whole forward pass under a per-channel gate, (1) to (6), so that the decayed keys are never read from memory.

For heads of 128. Each of two consumers decays one tile of a chunk's key channels and finds its share of the pairs, as
in `fwd_intra`. One then completes the inverse and the other qk. Each takes `fwd_state`'s step on its tile of values.
"""

import functools
from types import SimpleNamespace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.chunks import LEVELS
from lax_linear.pallas_kernels.decay import LOG2_E
from lax_linear.pallas_kernels.mosaic.hopper.pipeline import Stage, pipeline_barriers, rendezvous, run_pipeline
from lax_linear.pallas_kernels.mosaic.launch import TILE, launch, plgpu, repeat, warpgroup
from lax_linear.pallas_kernels.mosaic.linear import channel_gate
from lax_linear.pallas_kernels.mosaic.linear.channel_gate import ChannelGate, Round, bounded_factor, valid_rows
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import KeyInputs, StepOperands, token_copies
from lax_linear.pallas_kernels.mosaic.linear.factors import K, Q
from lax_linear.pallas_kernels.mosaic.linear.fwd_intra import IntraChunk, TokenKeys, channel_shapes
from lax_linear.pallas_kernels.mosaic.linear.fwd_state import ForwardStep, StateOutputs, output_shapes
from lax_linear.pallas_kernels.mosaic.linear.gate import TokenScalars, clamped
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.state import State, StateTiles, TileRange, value_blocks
from lax_linear.pallas_kernels.mosaic.linear.ut_transform import channel_scores, inverse, reciprocal_lengths
from lax_linear.pallas_kernels.mosaic.linear.varlen import ChunkWindow, Run, VarlenTables, key_head
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy, copy_out
from lax_linear.pallas_kernels.mosaic.tiles.fragments import (
    diagonal,
    load_per_column,
    narrow,
    ones_before,
    per_row,
    row_indices,
    widen,
    zeros,
)
from lax_linear.pallas_kernels.mosaic.tiles.matmul import matmul
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, Tiles, high_and_low, publish
from lax_linear.pallas_kernels.records import given

_CONSUMERS = 2


def takes_one_pass(plan: Plan) -> bool:
    """Few long scans leave most of the GPU to a pass of its own. A read key's tiles would not fit."""
    fits = plan.per_channel and plan.key_tiles == plan.value_tiles == _CONSUMERS and not plan.read_group
    return fits and not plan.streamed and plan.pieces == value_blocks(plan) == 1


class _Inputs(NamedTuple):
    keys: TokenKeys
    gate: ChannelGate
    others: KeyInputs  # only its scalars and tables
    v: Array
    initial: Array | None


def fwd_one_pass(
    plan: Plan,
    keys: TokenKeys,
    gate: ChannelGate | None,
    scalars: TokenScalars,
    varlen: VarlenTables,
    v: Array,
    initial: Array | None,
    *,
    keep: bool,
) -> StateOutputs:
    """`keep` saves what the gradients need."""
    x = _Inputs(keys, given(gate), KeyInputs(None, None, IntraChunk(), scalars, varlen), v, initial)
    intra = channel_shapes(plan)
    # Each stage has one slot: the keys arrive during the step, and the values while the keys are decayed.
    stages = (
        Stage("keys", 1, _CONSUMERS * (2 + x.gate.smem_tiles), prefetched=True),
        Stage("values", 1, _CONSUMERS, prepared=True, prefetched=True),
    )
    shared = x.others._replace(intra=intra).buffers(plan, 1, 1) | pipeline_barriers(stages, _CONSUMERS)
    shared |= {
        "given": TileArray((2, _CONSUMERS)),  # q and k as they come
        "gate": TileArray((_CONSUMERS, x.gate.smem_tiles), x.gate.values.dtype),
        "earlier_keys": None if plan.delta else TileArray((_CONSUMERS,)),
        "v": TileArray((1, _CONSUMERS)),
        "state": TileArray((_CONSUMERS, plan.key_tiles)) if keep else None,
        "o": TileArray((_CONSUMERS,)),
        "norms": plgpu.SMEM((1, 2, TILE), jnp.float32) if plan.options.qk_l2norm else None,
        "strongest": plgpu.SMEM((_CONSUMERS, TILE), jnp.float32),
        **{name: plgpu.Barrier(num_arrivals=_CONSUMERS) for name in ("stepped", "pairs_made")},
        "scores_made": plgpu.Barrier(num_arrivals=_CONSUMERS, num_barriers=1),
    }
    return launch(
        functools.partial(_kernel, plan, *stages),
        x,
        output_shapes(plan, keep=keep)._replace(intra=intra if keep else IntraChunk()),
        shared,
        name="linear_attention_fwd_one_pass",
        grid=(plan.sequences, plan.heads),
        warpgroups=_CONSUMERS + 1,
    )


def _kernel(
    plan: Plan, keys: Stage, values: Stage, x: _Inputs, out: StateOutputs, shared: SimpleNamespace, *place: Array
) -> None:
    index, head = place
    run, stepped = Run(plan, x.others.varlen, index), out._replace(intra=IntraChunk(inverse=out.intra.inverse))

    def key_copies(i: Array) -> list[Copy]:
        window, first, copies = run.window(i), key_head(plan, head) * _CONSUMERS, []
        for n in range(_CONSUMERS):
            copies += x.gate.copies(window, head * _CONSUMERS + n, shared.gate[n])
        for which in (Q, K):
            copies += token_copies(x.keys[which], shared.given[which], window, first, _CONSUMERS)
        return copies

    def value_copies(i: Array) -> list[Copy]:
        return token_copies(x.v, shared.v[0], run.window(i), head * _CONSUMERS, _CONSUMERS)

    def advance(i: Array, state: State) -> State:
        chunk = _Chunk(plan, x, out.intra, shared, run.window(i), head)
        keys.wait(shared, i)
        pairs = chunk.pairs()
        values.wait(shared, i)
        chunk.decay_keys()
        keys.release(shared, i, committed=True)
        chunk.complete_scores(pairs)
        state = ForwardStep(plan, stepped, shared, 0, run.window(i), head, warpgroup()).run(state)
        values.release(shared, i)
        return state

    def work() -> None:
        owned = StateTiles(index, head, TileRange(0, plan.key_tiles), warpgroup(), transposed=True)
        owned.write(out.final, repeat(0, run.count, advance, owned.read(x.initial)))

    hooks = x.others.hooks(plan, shared, values, run.window, head)
    copies = {keys: key_copies, values: value_copies}
    run_pipeline(shared, run.count, _CONSUMERS, copies, lambda i: run.window(i).skipped(x.others.varlen), hooks, work)


class _Chunk:
    """One consumer's tile of key channels. The buffers of the decayed keys serve as scratch until they are written."""

    def __init__(
        self, plan: Plan, x: _Inputs, kept: IntraChunk, shared: SimpleNamespace, window: ChunkWindow, head: Array
    ) -> None:
        self.plan, self.gate, self.kept, self.shared, self.head, self.me = plan, x.gate, kept, shared, head, warpgroup()
        self.here, self.valid = (window.chunk, head), valid_rows(x.others.varlen, window)
        self.step = StepOperands(plan, shared, 0, 0)
        self.q, self.k = shared.given[Q, self.me], shared.given[K, self.me]
        self.log_decay: Tiles = shared.k[0, self.me].viewed_as(jnp.float16)
        self.remainder: Tiles = shared.q[0, self.me]  # what float16 leaves of the log decay

    def pairs(self) -> list[Array]:
        """This tile's share of (2)."""
        plan, shared, me = self.plan, self.shared, self.me
        tile = self.head * _CONSUMERS + me
        g = clamped(channel_gate.activate(plan, self.gate, shared.gate[me], self.head, tile, self.valid).g)
        # With several warpgroups Mosaic cannot reduce across warps.
        shared.strongest[me] = jnp.max(jnp.abs(g), 1)
        level = channel_gate.block_level(load_per_column(shared.strongest.at[me]))
        if self.kept.levels is not None:
            self.kept.levels[*self.here, me] = level
        if shared.norms is not None:  # One takes q's and the other k's.
            shared.norms[0, me] = norm = reciprocal_lengths(shared.given[me, n] for n in range(_CONSUMERS))
            if self.kept.norms is not None:
                self.kept.norms[*self.here, me] = norm
        g *= LOG2_E
        rounded = narrow(g, jnp.float16)
        rendezvous(shared.stepped)
        publish((self.log_decay, rounded), (self.remainder, g - widen(rounded)))
        earlier_keys = shared.k_read[0, me] if plan.delta else shared.earlier_keys[me]

        def add_round(index: Array, pairs: list[Array]) -> list[Array]:
            this = Round(index, level)
            exponent = this.exponent(self.log_decay)
            publish((earlier_keys, self.k.wide() * bounded_factor(-exponent)))
            later = bounded_factor(exponent)
            readers = [narrow(a.wide() * later) for a in (self.q, self.k)[: len(pairs)]]
            # One product at a time, as the state takes a quarter of the registers.
            return [this.updated(own, matmul((a, earlier_keys.T))) for own, a in zip(pairs, readers, strict=True)]

        return repeat(level - 1, LEVELS, add_round, [zeros()] * (1 + plan.delta))

    def decay_keys(self) -> None:
        """(1)."""
        shared, factors, me = self.shared, self.step.factors, self.me
        every = row_indices() + TILE
        total = matmul((ones_before(every), self.remainder))
        total = matmul((ones_before(every, jnp.float16), self.log_decay), onto=total)
        shared.carry[0, me] = carry = factors.carrying(jnp.exp2(diagonal(total)))
        if self.kept.carry is not None:
            self.kept.carry[*self.here, me] = carry
        from_start = channel_gate.from_start(self.log_decay)
        shared.q[0, me].store(self.q.wide() * from_start * per_row(factors.reading(factors.q_scale())))
        if self.plan.delta:
            shared.k_read[0, me].store(self.k.wide() * from_start * per_row(factors.reading(factors.norm(K))))
        to_end = channel_gate.to_end(self.log_decay)
        publish((shared.k[0, me], self.k.wide() * to_end * per_row(factors.writing(factors.norm(K)))))
        for buffer, ref in (shared.q, self.kept.q), (shared.k_read, self.kept.k_read), (shared.k, self.kept.k_write):
            if ref is not None:
                copy_out(buffer[0, me], ref.at[*self.here, me])

    def complete_scores(self, pairs: list[Array]) -> None:
        """(2) and (3), from both shares."""
        shared, step, factors = self.shared, self.step, self.step.factors

        def first() -> None:
            publish((step.qk, pairs[Q]))
            rendezvous(shared.pairs_made)
            if self.plan.delta:
                kk = channel_scores(pairs[K] + step.inverse[0].wide() + step.inverse[1].wide(), factors, K)
                fine = [part.viewed_as(jnp.float16) for part in step.inverse]
                publish(*high_and_low(step.inverse, inverse(kk, factors, fine)))

        def second() -> None:
            if self.plan.delta:
                publish(*high_and_low(step.inverse, pairs[K]))
            rendezvous(shared.pairs_made)
            publish((step.qk, channel_scores(pairs[Q] + step.qk.wide(), factors, Q)))
            if self.kept.qk is not None:
                copy_out(step.qk, self.kept.qk.at[self.here])

        lax.cond(self.me == 0, first, second)
        plgpu.barrier_arrive(shared.scores_made.at[0])
