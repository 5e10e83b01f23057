"""The products with the state and with its gradient, parallel over chunks.

    d_q_read = do Sᵀ,  d_k_read = −dv Sᵀ,  d_k_write = u dS'ᵀ,  d_carry = carry·Σ S·dS'  (10)
    d_qk = do uᵀ for j ≤ i,  d_kk = −dv uᵀ for j < i                                     (11)
    dβ = Σ z·u / β                                                                       (12)

Under a scalar gate it goes on to dq, dk (13) and dg (14). A per-channel gate leaves those to `bwd_intra`.
"""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.launch import TILE, launch, plgpu
from lax_linear.pallas_kernels.mosaic.linear.bwd_head_split import partial_grads
from lax_linear.pallas_kernels.mosaic.linear.bwd_state_step import StateGrads
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import KeyInputs, StepOperands
from lax_linear.pallas_kernels.mosaic.linear.factors import K, Q
from lax_linear.pallas_kernels.mosaic.linear.fwd_state import StateOutputs
from lax_linear.pallas_kernels.mosaic.linear.gate import CARRY, FROM_START, SUMS, TO_END, fetch_scalars, gate_gradient
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.streamed.reads import ChunkTiles, buffers, ring_slots
from lax_linear.pallas_kernels.mosaic.linear.streamed.scans import Scanned
from lax_linear.pallas_kernels.mosaic.linear.varlen import ChunkWindow, chunk_window
from lax_linear.pallas_kernels.mosaic.tiles.copies import (
    Window,
    end_group,
    start_copy,
    wait_for_copies,
    write_tile,
)
from lax_linear.pallas_kernels.mosaic.tiles.fragments import (
    diagonal,
    dot_rows,
    lower,
    per_row,
    row_zeros,
    store_for_head,
    where,
    widen,
)
from lax_linear.pallas_kernels.mosaic.tiles.matmul import matmul, matmul_each
from lax_linear.pallas_kernels.mosaic.tiles.smem import commit, publish, synchronize
from lax_linear.pallas_kernels.mosaic.tiles.stream import Reads, TileStream
from lax_linear.pallas_kernels.records import given, shaped

_PAIRS = 2  # under a scalar gate, `shared.work` has dq and dk of a key tile, and then d_qk and d_kk


class _Inputs(NamedTuple):
    keys: KeyInputs
    do: Array
    dv: Array | None  # None without the delta rule, and u is then v
    u: Array
    states: Array
    d_states: Array


def bwd_products(plan: Plan, keys: KeyInputs, saved: StateOutputs, scanned: Scanned, v: Array, do: Array) -> StateGrads:
    """A raw scalar gate's `d_raw` is per chunk, and not written by a spare one."""
    d_beta, d_gate = jax.tree.map(lambda a: shaped(a.shape, a.dtype), keys.scalars[:2])
    if plan.per_channel:
        tiles = plan.temporary(plan.key_tiles)
        outputs = StateGrads(
            None,
            d_carry=plan.vectors(plan.key_tiles),
            d_q_read=tiles,
            d_k_read=tiles if plan.delta else None,
            d_k_write=tiles,
            d_pairs=plan.temporary(),
        )
    else:
        d, raw = partial_grads(plan, 1), None if keys.scalars.rate is None else plan.vectors(2)
        outputs = StateGrads(None, dq=d, dk=d, d_gate=d_gate, d_raw=raw)
    dv, u = (given(scanned.tokens).body, given(saved.updates)) if plan.delta else (None, v)
    work = 1 if plan.per_channel else _PAIRS + 2
    shared = buffers(keys, ring_slots(plan, beside=work), work, 1)
    return launch(
        functools.partial(_kernel, plan),
        _Inputs(keys, do, dv, u, given(saved.states), given(scanned.states)),
        outputs._replace(d_beta=d_beta),
        shared | {"sums": plgpu.SMEM((len(SUMS), 1, TILE), jnp.float32)},
        name="linear_attention_streamed_bwd_products",
        grid=(plan.chunks, plan.heads),
    )


def _kernel(plan: Plan, x: _Inputs, out: StateGrads, shared: SimpleNamespace, index: Array, head: Array) -> None:
    window, kind = chunk_window(x.keys.varlen, index), _ChannelGate if plan.per_channel else _ScalarGate
    pl.when(window.size > 0)(lambda: kind(plan, x, out, shared, window, head).run())


class _Chunk:
    """The products over value channels. In its lists the first entry is q's, and any second one k's as a reader."""

    def __init__(
        self, plan: Plan, x: _Inputs, out: StateGrads, shared: SimpleNamespace, window: ChunkWindow, head: Array
    ) -> None:
        self.plan, self.x, self.out, self.shared = plan, x, out, shared
        self.chunk, self.step = ChunkTiles(plan, x.keys, window, head), StepOperands(plan, shared, 0, 0)
        for source, destination in self.chunk.vectors(shared, 0):
            start_copy(source, destination)
        opening = [tile for j in range(plan.value_tiles) for tile in (*self._gradients(j), self._updates(j))]
        self.stream = TileStream(shared.ring, plan.key_tiles, self._reads, opening)

    def _gradients(self, j: int) -> list[Window]:
        return [self.chunk.values(a, j) for a in (self.x.do, self.x.dv) if a is not None]

    def _updates(self, j: int) -> Window:
        return (self.chunk.temporary if self.plan.delta else self.chunk.values)(self.x.u, j)

    def _reads(self, i: Array) -> Reads:
        tiles = []
        for j in range(self.plan.value_tiles):
            state, d_state = (self.chunk.temporary(a, j, i) for a in (self.x.states, self.x.d_states))
            tiles += [*self._gradients(j), state, self._updates(j), d_state]
        return Reads(tiles if self.plan.per_channel else [*tiles, self.chunk.key("q", i), self.chunk.key("k", i)])

    def _take_gradients(self) -> list[Array]:
        return [self.stream.next().load() for _ in range(1 + self.plan.delta)]

    def pair_products(self) -> list[Array]:
        """do uᵀ and dv uᵀ. Writes beta's gradient on the way."""
        pairs: Any = None
        z_u = row_zeros()
        for _ in range(self.plan.value_tiles):
            gradients, u = self._take_gradients(), self.stream.next()
            pairs = matmul_each(gradients, u.T, onto=pairs)
            if self.plan.delta:
                by_beta = 1 / self.step.factors.nonzero_beta()
                z_u += dot_rows(widen(gradients[K]) * per_row(by_beta), u.wide())
        if self.plan.delta:
            store_for_head(self.out.d_beta, *self.chunk.here, z_u * by_beta)
        return pairs

    def state_products(self, i: Array) -> tuple[list[Array], Array, Array]:
        """do Sᵀ and dv Sᵀ, u dS'ᵀ and d_carry, for the key tile that the stream has come to."""
        from_state: Any = None
        to_state: Any = None
        carried = row_zeros()
        for _ in range(self.plan.value_tiles):
            gradients, state = self._take_gradients(), self.stream.next()
            from_state, by_key = matmul_each(gradients, state, onto=from_state), state.T.load()
            u, d_state = self.stream.next().load(), self.stream.next()
            to_state = matmul((u, d_state), onto=to_state)
            carried += dot_rows(widen(by_key), widen(d_state.T.load()))
        return from_state, to_state, carried * self.step.carry(i)


class _ChannelGate(_Chunk):
    def run(self) -> None:
        buffer, (of_q, *of_k) = self.shared.work[0], self.pair_products()
        if of_k:
            publish((buffer.T, -of_k[0]))
        d = self.step.factors.within_documents(where(lower, of_q, buffer.wide() if of_k else 0.0))
        write_tile(self.chunk.temporary(self.out.d_pairs), buffer, d)
        self.stream.loop(self._key_tile)

    def _key_tile(self, i: Array, _: None) -> None:
        out, (from_state, to_state, d_carry) = self.out, self.state_products(i)
        given(out.d_carry)[*self.chunk.here, i] = d_carry
        gradients = [(out.d_q_read, from_state[Q]), (out.d_k_write, to_state)]
        for ref, d in gradients + [(out.d_k_read, -d) for d in from_state[K:]]:
            write_tile(self.chunk.temporary(ref, i), self.shared.work[0], d)


class _Sums(NamedTuple):
    """Over key tiles: those of `gate.SUMS`, and where l2 norms are finished here, q·dq and k·dk."""

    from_start: Array
    to_end: Array
    carry: Array
    along: list[Array]


class _ScalarGate(_Chunk):
    def run(self) -> None:
        plan, factors, work = self.plan, self.step.factors, self.shared.work
        fetched = fetch_scalars(self.x.keys.scalars._replace(beta=None), self.x.keys.varlen, *self.chunk.here)
        pairs = [factors.normalised(a, reader, sign=1 - 2 * reader) for reader, a in enumerate(self.pair_products())]
        publish(*((work[_PAIRS + reader], factors.decayed(d, diagonal=False)) for reader, d in enumerate(pairs)))
        # The diagonal has no decay. Kept apart, it cannot drown the gate's gradient in rounding errors.
        key_tile = functools.partial(self._key_tile, diagonal(pairs[Q]))
        zero = row_zeros()
        sums = self.stream.loop(key_tile, _Sums(zero, zero, zero, [zero] * (2 * plan.finishes_l2norm)))
        if plan.finishes_l2norm:
            self._finish_l2norm(sums.along)
        for kind, total in ((FROM_START, sums.from_start), (TO_END, sums.to_end), (CARRY, sums.carry)):
            self.shared.sums[kind, 0] = total
        whole = StepOperands(dataclasses.replace(plan, key_tiles=1), self.shared, 0, 0).factors
        dg, gate = gate_gradient(whole, self.shared.sums, fetched)
        if self.out.d_raw is not None:
            self.out.d_raw[*self.chunk.here, 0] = dg * given(gate.by_a_log)
            self.out.d_raw[*self.chunk.here, 1] = dg = dg * given(gate.by_input)
        store_for_head(self.out.d_gate, *self.chunk.here, dg)

    def _key_tile(self, undecayed: Array, i: Array, sums: _Sums) -> _Sums:
        plan, step, work = self.plan, self.step, self.shared.work
        from_state, to_state, d_carry = self.state_products(i)
        q, k = self.stream.next(), self.stream.next(keep_earlier=True)
        d_pairs = [work[_PAIRS + reader] for reader in range(1 + plan.delta)]
        dk = step.decayed(to_state, "k_write")
        to_end = dot_rows(dk, k.wide())
        onto = [step.decayed(from_state[Q], "q_read"), *(-step.decayed(d, "k_read") for d in from_state[K:])]
        dq, *as_reader = matmul_each(d_pairs, k, onto=onto)
        as_key = matmul(*((d.T, reader) for d, reader in zip(d_pairs, (q, k), strict=False)))
        from_start = dot_rows(dq, q.wide()) + dot_rows(sum(as_reader, -as_key), k.wide())
        dq, dk = dq + per_row(undecayed) * k.wide(), sum(as_reader, dk + as_key) + per_row(undecayed) * q.wide()
        along = [total + dot_rows(d, a.wide()) for total, d, a in zip(sums.along, (dq, dk), (q, k), strict=False)]
        # With two key tiles waiting for their l2 norms, the second takes the place of the pairs.
        first = 2 * i if plan.finishes_l2norm else 0
        publish((work[first + Q], dq), (work[first + K], dk))
        if not plan.finishes_l2norm:
            self._write_keys(i, first)
        return _Sums(sums.from_start + from_start, sums.to_end + to_end, sums.carry + d_carry, along)

    def _finish_l2norm(self, along: list[Array]) -> None:
        """A change along a normalised vector has no effect."""
        ring, work, tiles = self.shared.ring, self.shared.work, range(self.plan.key_tiles)
        places = [(2 * i + which, self.chunk.key(role, i), which) for i in tiles for which, role in enumerate("qk")]
        synchronize()
        for slot, source, _ in places:
            start_copy(source, ring[slot])
        end_group()
        wait_for_copies()
        for slot, _, which in places:
            radial = along[which] * jnp.square(self.step.factors.norm(which))
            work[slot].store(work[slot].wide() - ring[slot].wide() * per_row(radial))
        commit()
        for i in tiles:
            self._write_keys(i, 2 * i)

    def _write_keys(self, i: Array | int, first: Array | int) -> None:
        tiles = self.plan.key_tiles
        for which, out in ((Q, self.out.dq), (K, self.out.dk)):
            given(out).write(self.shared.work[first + which], self.chunk.window, self.chunk.head * tiles + i, tiles)
