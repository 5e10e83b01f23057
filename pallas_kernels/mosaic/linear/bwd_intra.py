"""The intra-chunk pass backwards, for per-channel gates (GLA, arXiv:2312.06635; KDA, arXiv:2510.26692).

It is parallel over chunks, and takes the gradients of (1) and (2) from `bwd_state`:

    dq_i   = d_q_read_i·e^G_i + Σ_j d_qk[i,j]·k_j·e^(G_i − G_j)                                (13)
    dk_r_i = d_k_read_i·e^G_i + Σ_j d_kk[i,j]·k_j·e^(G_i − G_j)
    dk_w_j = d_k_write_j·e^(G_C − G_j) + Σ_i (d_qk[i,j]·q_i + d_kk[i,j]·k_i)·e^(G_i − G_j)
    dk     = dk_r + dk_w
    dg_t   = Σ_{i≥t} (q·dq + k·dk_r − k·dk_w)_i + Σ_j (k_write·d_k_write)_j + d_carry          (14)

A read key takes the place of k_i, and of k beside dk_r, which is then its gradient and no part of dk.
A value key is a second k_j: it goes through the rounds first, in k's buffers.
"""

import dataclasses
import functools
from types import SimpleNamespace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.chunks import LEVELS
from lax_linear.pallas_kernels.decay import LOG2_E, MIN_LOG_DECAY
from lax_linear.pallas_kernels.mosaic.launch import TILE, launch, plgpu, repeat
from lax_linear.pallas_kernels.mosaic.linear import channel_gate
from lax_linear.pallas_kernels.mosaic.linear.bwd_head_split import PartialGrads, key_grads, partial_grads
from lax_linear.pallas_kernels.mosaic.linear.bwd_state_step import StateGrads
from lax_linear.pallas_kernels.mosaic.linear.channel_gate import ChannelGate, Round, only_valid, valid_rows
from lax_linear.pallas_kernels.mosaic.linear.factors import READ_KEY, Factors, K, Q
from lax_linear.pallas_kernels.mosaic.linear.fwd_intra import IntraChunk, TokenKeys
from lax_linear.pallas_kernels.mosaic.linear.gate import Activated, clamped
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.varlen import (
    ChunkWindow,
    TokenOutput,
    VarlenTables,
    chunk_window,
    key_head,
    read_key_tile,
    token_output,
)
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy, arrivals, wait_for_arrivals
from lax_linear.pallas_kernels.mosaic.tiles.fragments import (
    diagonal,
    keep,
    load_per_column,
    load_per_row,
    narrow,
    ones_before,
    per_column,
    per_row,
    row_indices,
    row_zeros,
    upper,
    where,
    widen,
    zeros,
)
from lax_linear.pallas_kernels.mosaic.tiles.matmul import matmul
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, Tiles, commit, publish, wait_for_stores
from lax_linear.pallas_kernels.records import given


class IntraGrads(NamedTuple):
    dq: PartialGrads  # `PartialGrads`
    dk: PartialGrads
    d_gate: TokenOutput
    d_a_log: Array | None  # partial sums per chunk, head and key tile, for a raw gate
    d_bias: Array | None
    d_read_key: PartialGrads | None
    d_value_key: TokenOutput | None


class _Inputs(NamedTuple):
    keys: TokenKeys
    gate: ChannelGate
    intra: IntraChunk
    state_grads: StateGrads
    varlen: VarlenTables


def bwd_intra(
    plan: Plan, x: TokenKeys, gate: ChannelGate, intra: IntraChunk, state_grads: StateGrads, varlen: VarlenTables
) -> IntraGrads:
    keys, partial = key_grads(plan, 1), None if gate.rate is None else plan.vectors(plan.key_tiles)
    read = partial_grads(dataclasses.replace(plan, group=plan.read_group), 1) if plan.read_group else None
    d_gate, value_key = token_output(plan, plan.key_tiles, gate.values.dtype), token_output(plan, plan.key_tiles)
    outputs = IntraGrads(*keys, d_gate, partial, partial, read, value_key if plan.value_key else None)
    shared = {
        "keys": TileArray((2 + bool(read),)),
        "gate": gate.buffer(),
        "log_decay": TileArray((1,), jnp.float16),
        "pairs": TileArray((1,)),
        "d_carry": plgpu.SMEM((TILE,), jnp.float32),
        "work": TileArray((2 * _waiting_tiles(plan) + 3,)),
        "d_k_write": TileArray((1 + plan.value_key,)),
        "loaded": arrivals(4 + plan.delta + bool(read) + gate.smem_tiles),
        "pairs_loaded": arrivals(1),
        "keys_loaded": arrivals(2),
        "k_loaded": arrivals(3) if plan.value_key else None,
    }
    state_grads = state_grads._replace(d_initial=None, dv=None, d_beta=None)
    return launch(
        functools.partial(_kernel, plan),
        _Inputs(x, gate, IntraChunk(norms=intra.norms, levels=intra.levels), state_grads, varlen),
        outputs,
        shared,
        name="linear_attention_bwd_intra",
        grid=(plan.chunks, plan.heads),
    )


def _waiting_tiles(plan: Plan) -> int:
    """dq and dk of all key tiles wait until their l2 norms' parts are known; the last tile's reuse the work space."""
    return plan.key_tiles - 1 if plan.finishes_l2norm else 0


def _kernel(plan: Plan, x: _Inputs, out: IntraGrads, shared: SimpleNamespace, index: Array, head: Array) -> None:
    window = chunk_window(x.varlen, index)
    pl.when(window.size > 0)(lambda: _Chunk(plan, x, out, shared, window, head).run())


class _Chunk:
    def __init__(
        self, plan: Plan, x: _Inputs, out: IntraGrads, shared: SimpleNamespace, window: ChunkWindow, head: Array
    ) -> None:
        self.plan, self.x, self.out, self.shared, self.window, self.head = plan, x, out, shared, window, head
        self.here, self.valid = (window.chunk, head), valid_rows(x.varlen, window)
        norms = None if x.intra.norms is None else x.intra.norms.at[self.here]
        self.factors = Factors(plan, given(x.varlen.documents).at[window.chunk] if plan.shares_chunks else None, norms)
        self.work = [shared.work[2 * _waiting_tiles(plan) + n] for n in range(3)]

    def run(self) -> None:
        plan, shared = self.plan, self.shared
        d_pairs = self.x.state_grads.d_value_pairs if plan.value_key else self.x.state_grads.d_pairs
        Copy(given(d_pairs).at[self.here], shared.pairs[0]).start(shared.pairs_loaded)
        along = repeat(0, plan.key_tiles, self._tile, [row_zeros(), row_zeros()])
        if plan.finishes_l2norm:
            for i in reversed(range(plan.key_tiles)):
                if i < plan.key_tiles - 1:
                    commit()
                    for copy in self._key_copies(i):
                        copy.start(shared.keys_loaded)
                    wait_for_arrivals(shared.keys_loaded)
                    self._zero_skipped_rows(K)
                for which in (Q, K):
                    d, radial = self._gradient(i, which), along[which] * jnp.square(self.factors.norm(which))
                    d.store(d.wide() - self._key(which) * per_row(radial))
                self._write_keys(i)
        wait_for_stores()

    def _key_copies(self, i: Array | int) -> list[Copy]:
        tile = key_head(self.plan, self.head) * self.plan.key_tiles + i
        keys = self.x.keys.q, self.x.keys.value_key if self.plan.value_key else self.x.keys.k
        return [Copy(self.window.source(a, tile), self.shared.keys[n]) for n, a in enumerate(keys)]

    def _copies(self, i: Array) -> list[Copy]:
        state_grads = self.x.state_grads
        decayed = (
            (state_grads.d_q_read, self.work[Q]),
            (state_grads.d_k_read, self.work[K]),
            (state_grads.d_value_key if self.plan.value_key else state_grads.d_k_write, self.shared.d_k_write[0]),
        )
        gate = self.x.gate.copies(self.window, self.head * self.plan.key_tiles + i, self.shared.gate)
        keys = self._key_copies(i)
        if self.plan.read_group:
            source = self.window.source(self.x.keys.read_key, read_key_tile(self.plan, self.head, i))
            keys.append(Copy(source, self.shared.keys[READ_KEY]))
        return gate + keys + [Copy(a.at[*self.here, i], to) for a, to in decayed if a is not None]

    def _zero_skipped_rows(self, last: int) -> None:
        if skipped := self.window.skipped(self.x.varlen):
            pl.when(skipped.any)(lambda: skipped.zero([self.shared.keys[which] for which in range(last + 1)]))

    def _gradient(self, i: Array | int, which: int) -> Tiles:
        return self.shared.work[2 * i + which] if self.plan.finishes_l2norm else self.work[which]

    def _key(self, which: int) -> Array:
        return self.shared.keys[which].wide()

    def _scaled(self, which: int) -> Array:
        return self._key(which) * per_row(self.factors.q_scale() if which == Q else self.factors.norm(which))

    def _activated(self, i: Array) -> Activated:
        tile = self.head * self.plan.key_tiles + i
        return channel_gate.activate(self.plan, self.x.gate, self.shared.gate, self.head, tile, self.valid)

    def _tile(self, i: Array, along: list[Array]) -> list[Array]:
        """Writes one key tile's gradients, and adds its part of q·dq and k·dk."""
        plan, shared, factors, work = self.plan, self.shared, self.factors, self.work
        wait_for_stores()
        for copy in self._copies(i):
            copy.start(shared.loaded)
        level = given(self.x.intra.levels)[*self.here, i]
        shared.d_carry[...] = load_per_row(given(self.x.state_grads.d_carry).at[*self.here, i])
        pl.when(i == 0)(lambda: wait_for_arrivals(shared.pairs_loaded))
        wait_for_arrivals(shared.loaded)
        self._zero_skipped_rows(factors.reader)
        log_decay = shared.log_decay[0]
        publish((log_decay, clamped(self._activated(i).g) * LOG2_E))
        if plan.value_key:
            shared.keys[READ_KEY].store(self._key(READ_KEY) * channel_gate.before_decay(log_decay))

        # `d_sum` is the gradient of the gate's running sum. dq and dk are those of the scaled q and k until the end.
        from_start = channel_gate.from_start(log_decay) * per_row(factors.reading(row_zeros() + 1.0))
        dq, dk = work[Q].wide() * from_start, work[K].wide() * from_start if plan.delta else zeros()
        d_sum = dq * self._scaled(Q) + dk * self._scaled(factors.reader) if plan.delta else dq * self._scaled(Q)
        sums: tuple[Array, ...] = (dq, zeros(), dk, d_sum) if plan.read_group else (dq, dk, d_sum)
        if plan.value_key:
            sums = self._value_key(level, sums)
        dq, dk, *d_read_key, d_sum = repeat(level - 1, LEVELS, functools.partial(self._round, level), sums)
        if plan.value_key:
            undone = d_read_key[0] * self._key(READ_KEY)  # the token's own decay, which its read key does not see
            self._write_read_key(i, d_read_key[0] * channel_gate.before_decay(log_decay))
        elif d_read_key:
            self._write_read_key(i, *d_read_key)
        high = narrow(d_sum)
        work[0].store(high)
        work[1].store(d_sum - widen(high))
        dk += self._as_writer(work[2])
        commit()
        later, earlier = narrow(factors.within_documents(where(upper, 1.0))), ones_before(row_indices())
        d_carry = per_column(load_per_column(shared.d_carry))
        terms = [(later, work[0]), (later, work[1]), (earlier, work[2])]
        if plan.value_key:
            terms, d_carry = [*terms, (earlier, shared.d_k_write[1])], d_carry - undone
        dg = matmul(*terms, onto=d_carry)

        # The diagonal has no decay. Kept out of the rounds, it cannot drown the gate's gradient in rounding errors.
        undecayed = per_row(diagonal(shared.pairs[0].wide()))
        totals = []
        for which, d, scale in ((Q, dq, factors.q_scale()), (K, dk, factors.norm(K))):
            d = (d + undecayed * self._scaled(1 - which)) * per_row(scale)
            self._gradient(i, which).store(d)
            totals.append(along[which] + jnp.sum(d * self._key(which), 1) if plan.finishes_l2norm else along[which])
        if not plan.finishes_l2norm:
            self._write_keys(i)
        self._write_gate(i, dg)
        return totals

    def _as_writer(self, for_gate: Tiles) -> Array:
        """k's gradient through the outgoing state. Its part of the gate's goes to `for_gate`."""
        to_end = channel_gate.to_end(self.shared.log_decay[0]) * per_row(self.factors.writing(row_zeros() + 1.0))
        d = self.shared.d_k_write[0].wide() * to_end
        for_gate.store(d * self._scaled(K))
        return d

    def _value_key(self, level: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        """Writes the value key's gradient, adds its part to the other `sums`, and brings k in its place."""
        shared, grads, source = self.shared, self.x.state_grads, self.window.source(self.x.keys.k, self.head)
        copies = (
            Copy(source, shared.keys[K]),
            Copy(given(grads.d_pairs).at[self.here], shared.pairs[0]),
            Copy(given(grads.d_k_write).at[*self.here, 0], shared.d_k_write[0]),
        )
        for copy in copies:
            copy.prefetch()
        dq, d, *others = repeat(level - 1, LEVELS, functools.partial(self._round, level), sums)
        undecayed = per_row(diagonal(shared.pairs[0].wide()))
        dq, d = dq + undecayed * self._scaled(K), d + self._as_writer(shared.d_k_write[1])
        commit()
        for copy in copies:
            copy.start(shared.k_loaded)
        publish((self.work[0], d + undecayed * self._scaled(Q)))
        self.window.write(self.work[0], given(self.out.d_value_key), self.head)
        wait_for_arrivals(shared.k_loaded)
        self._zero_skipped_rows(K)
        wait_for_stores()
        return dq, zeros(), *others

    def _round(self, level: Array, index: Array, sums: tuple[Array, ...]) -> tuple[Array, ...]:
        """`sums` are the gradients of q, k and any read key, and then `d_sum`."""
        plan, pairs, reader = self.plan, self.shared.pairs[0], self.factors.reader
        (*grads, d_sum), this = sums, Round(index, level)
        later_q, earlier_k, later_k = self.work
        later, earlier = (narrow(factor) for factor in this.factors(self.shared.log_decay[0]))
        roles = (later_q, Q, later), (earlier_k, K, earlier), (later_k, reader, later)
        publish(*((tile, narrow(self._scaled(n) * widen(factor))) for tile, n, factor in roles[: 2 + plan.delta]))

        # Both ends of a pair add the same rounded product to `d_sum`, so it cancels outside the tokens between them.
        before = this.earlier()
        d = matmul((before * pairs.load(), earlier_k))
        grads[Q], d_sum = grads[Q] + d * widen(later), d_sum + d * later_q.wide()
        if plan.delta:
            d = matmul((before * pairs.T.load(), earlier_k))
            grads[reader], d_sum = grads[reader] + d * widen(later), d_sum + d * later_k.wide()
        after = this.later()
        d = matmul(*((after * a.load(), keys) for a, keys in ((pairs.T, later_q), (pairs, later_k))[: 1 + plan.delta]))
        grads[K] += d * widen(earlier)
        return *grads, d_sum - d * earlier_k.wide()

    def _write_read_key(self, i: Array, gradient: Array) -> None:
        buffer, tiles = self.shared.keys[READ_KEY], self.plan.key_tiles
        publish((buffer, gradient))
        given(self.out.d_read_key).write(buffer, self.window, self.head * tiles + i, tiles)

    def _write_gate(self, i: Array, dg: Array) -> None:
        gate, out, activated = self.x.gate, self.out, self._activated(i)
        dg = only_valid(self.valid, keep(activated.g >= MIN_LOG_DECAY, dg))
        if gate.rate is not None:
            given(out.d_a_log)[*self.here, i] = jnp.sum(dg * given(activated.by_a_log), 1)
            dg *= given(activated.by_input)
            given(out.d_bias)[*self.here, i] = jnp.sum(dg, 0)
        width = TILE // gate.smem_tiles
        for p in range(gate.smem_tiles):
            self.shared.gate[p].store(dg[:, p * width : (p + 1) * width])
        commit()
        for p in range(gate.smem_tiles):
            self.window.write(
                self.shared.gate[p], out.d_gate, (self.head * self.plan.key_tiles + i) * gate.smem_tiles + p
            )

    def _write_keys(self, i: Array | int) -> None:
        commit()
        for which, out in ((Q, self.out.dq), (K, self.out.dk)):
            out.write(self._gradient(i, which), self.window, self.head * self.plan.key_tiles + i, self.plan.key_tiles)
