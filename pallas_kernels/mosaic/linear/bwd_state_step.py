"""One consumer's work on one chunk of `bwd_state`.

The transpose of Gated DeltaNet's and KDA's chunkwise form (arXiv:2412.06464, arXiv:2510.26692):

    du = qkᵀ do + k_write dS'                                     (7)
    z  = inverseᵀ du,  dv = β·z; without the delta rule, dv = du  (8)
    dS = carry·dS' + q_readᵀ do − k_readᵀ dv                      (9)

    d_q_read = do Sᵀ,  d_k_read = −dv Sᵀ,  d_k_write = u dS'ᵀ,  d_carry = carry·Σ S·dS'  (10)
    d_qk = do uᵀ for j ≤ i,  d_kk = −dv uᵀ for j < i                                     (11)
    dβ = Σ z·u / β                                                                       (12)

With a value key, the dv of (8) is an inner term, and v's own gradient is (7) through the value pairs and the value key.
v has a second (10) and (11) in u's place.

Under a scalar gate it goes on to dq and dk (13). A per-channel gate leaves those to `bwd_intra`.

It first works on its tile of value channels (dv and dS), then on d_qk or d_kk, then on its tile of key channels. If
there are fewer tiles of a kind than warpgroups, the second repeats the first one's work and writes nothing. Each
product starts as soon as registers allow, to run beside the other arithmetic.

`plan` and `head` are those of one part of a head. In a part of a large K, dv is given.
"""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.hopper.pipeline import Stage
from lax_linear.pallas_kernels.mosaic.launch import Ref, plgpu, warpgroup
from lax_linear.pallas_kernels.mosaic.linear.bwd_head_split import PartialGrads
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import StepOperands
from lax_linear.pallas_kernels.mosaic.linear.factors import K, Q
from lax_linear.pallas_kernels.mosaic.linear.gate import CARRY, D_OWN, FROM_START, TO_END, Z_U
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.state import State
from lax_linear.pallas_kernels.mosaic.linear.turns import TurnGradient
from lax_linear.pallas_kernels.mosaic.linear.varlen import ChunkWindow, TokenOutput
from lax_linear.pallas_kernels.mosaic.tiles.fragments import (
    diagonal,
    dot_rows,
    load_per_row,
    lower,
    narrow,
    per_row,
    where,
    widen,
)
from lax_linear.pallas_kernels.mosaic.tiles.matmul import AsyncMatmul, matmul, results
from lax_linear.pallas_kernels.mosaic.tiles.smem import Tiles, publish, wait_for_stores
from lax_linear.pallas_kernels.mosaic.tiles.vectors import post
from lax_linear.pallas_kernels.records import given

DV = 2  # `shared.tokens` has two slots of do, then dv; dk leaves through its last slot
LEAVING = 7  # the tiles of gradients that a chunk with a value key writes; there is room for a buffer each
DIAGONAL, TURN_CARRY = 2, 3  # in `shared.exchange`, after the dot products of q and k with their gradients


class StateGrads(NamedTuple):
    """A field is None where the call has no use for it."""

    d_initial: Array | None  # [runs,HV,K,V]
    dv: TokenOutput | None = None
    d_beta: Array | None = None  # [chunks,CHUNK,HV]
    # For scalar gates.
    dq: PartialGrads | None = None  # `PartialGrads`
    dk: PartialGrads | None = None
    d_gate: Array | None = None  # [chunks,CHUNK,HV]
    d_raw: Array | None = None  # [runs,HV,2,TILE]: partial sums for a_log and dt_bias; not written by an empty run
    d_own_weight: Array | None = None  # [chunks,CHUNK,HV]; the later weight's is `d_beta`
    d_turns: PartialGrads | None = None
    # For per-channel gates: the gradients of `IntraChunk`.
    d_carry: Array | None = None  # of the whole chunk's log decay
    d_q_read: Array | None = None
    d_k_read: Array | None = None
    d_k_write: Array | None = None
    d_pairs: Array | None = None  # q·k's up to the diagonal, and above it k·k's, transposed
    d_value_key: Array | None = None
    d_value_pairs: Array | None = None


class Stages(NamedTuple):
    """Shared memory has room for one chunk and a little more, so each buffer is refilled as soon as it is free.

    A scan for the state's gradient alone has room for two chunks, and only the first stage.
    """

    throughout: Stage
    inverse: Stage | None = None
    keys: Stage | None = None
    saved: Stage | None = None  # u, the state and a given dv


class BackwardStep:
    def __init__(
        self,
        plan: Plan,
        stages: Stages,
        consumers: int,
        out: StateGrads,
        shared: SimpleNamespace,
        i: Array,
        window: ChunkWindow,
        head: Array,
        key_parts: int,
    ) -> None:
        self.plan, self.stages, self.consumers, self.out, self.shared = plan, stages, consumers, out, shared
        self.i, self.window, self.head, self.here = i, window, head, (window.chunk, head)
        self.key_parts = key_parts
        self.me, self.slot = warpgroup() if consumers > 1 else 0, stages.throughout.slot(i)
        self.value_tile, self.key_tile = (self.me if n > 1 else 0 for n in (plan.value_tiles, plan.key_tiles))
        self.step, self.work = (
            StepOperands(plan, shared, 0 if stages.keys else self.slot, self.slot),
            shared.work[self.me],
        )
        # Unless dv is an output, it is dead by the time `work` is needed. KDA has no room for both.
        self.do, self.dv = shared.tokens[self.slot], shared.tokens[DV] if stages.saved else shared.work
        self.turns = None
        if plan.turns and stages.saved:
            self.turns = TurnGradient(shared.turn_terms[self.me], shared.exchange.at[TURN_CARRY, self.me])
        self.leaving = (shared.leaving[n] for n in range(LEAVING))

    def run(self, d_state: State) -> State:
        d_state = self._values(d_state)
        if self.stages.saved is not None:
            self._channel_keys() if self.plan.per_channel else self._scalar_keys()
        self._release(self.stages.throughout)
        return d_state

    def _values(self, d_state: State) -> State:
        """(7) to (9): writes dv and beta's gradient, and returns the gradient of the chunk's incoming state."""
        plan, shared, step, stages = self.plan, self.shared, self.step, self.stages
        rounded, needs_du = [shared.d_state[self.me, n] for n in range(plan.key_tiles)], plan.delta or stages.saved
        stores = [(tile, narrow(part)) for tile, part in zip(rounded, d_state, strict=True) if needs_du]
        self._wait(stages.throughout)
        do = read = self.do[self.value_tile]
        if not plan.per_channel:
            read = shared.pairs[self.me]
            stores.append((read, step.decayed(do.wide(), "q_read")))
        if stores:
            publish(*stores)
        carried = step.carried(d_state)
        self._wait(stages.keys)
        du = self._start_du(rounded, do) if needs_du and self.key_parts == 1 else None
        sums = [AsyncMatmul((q.T, read), onto=part) for q, part in zip(step.q, carried, strict=True)]
        if du is not None:
            gradient = du()
        d_state = results(sums)
        if du is None:
            return d_state if self.key_parts == 1 else self._from_given_values(d_state)
        self._wait_for_stores()
        publish((self.dv[self.me], gradient))
        return self._through_inverse(d_state) if plan.delta else self._finish_values(d_state)

    def _start_du(self, d_state: list[Tiles], do: Tiles) -> Callable[[], Array]:
        """Returns the function that finishes it."""
        step, factors = self.step, self.step.factors
        from_state = list(zip(step.k_write, d_state, strict=True))
        if step.qk is not None:
            return AsyncMatmul(*from_state, (step.qk.T, do)).result
        kq, du = AsyncMatmul(*((k, q.T) for k, q in zip(step.k_write, step.q, strict=True))), AsyncMatmul(*from_state)

        def finish() -> Array:
            qk = factors.decayed(factors.normalised(kq.result(), Q, transposed=True), diagonal=True, transposed=True)
            return AsyncMatmul((narrow(qk), do), onto=step.decayed(du.result(), "k_write")).result()

        return finish

    def _through_inverse(self, d_state: State) -> State:
        step, dv = self.step, self.dv[self.me]
        self._wait(self.stages.inverse)
        z = AsyncMatmul(*((part.T, dv) for part in step.inverse)).result()
        d_error = z * per_row(step.factors.beta())
        publish((self.work, -step.decayed(d_error, "k_read")), *([(dv, d_error)] if self.stages.saved else []))
        self._release(self.stages.inverse, committed=True)
        sums = [AsyncMatmul((k.T, self.work), onto=part) for k, part in zip(step.k_read, d_state, strict=True)]
        self._finish_values(d_state)
        if self.stages.saved is not None:
            self._write_sum(Z_U, dot_rows(z, self.shared.u[self.value_tile].wide()))
        return results(sums)

    def _from_given_values(self, d_state: State) -> State:
        step, sums = self.step, []
        self._wait(self.stages.saved)
        if self.plan.delta:
            dv = self.dv[self.value_tile].wide()
            self._wait_for_stores()
            publish((self.work, -step.decayed(dv, "k_read")))
            sums = [AsyncMatmul((k.T, self.work), onto=part) for k, part in zip(step.k_read, d_state, strict=True)]
        self._arrive(self.shared.values_done)
        if self.plan.delta:
            z = dv * per_row(1 / step.factors.nonzero_beta())
            self._write_sum(Z_U, dot_rows(z, self.shared.u[self.value_tile].wide()))
        return results(sums) or d_state

    def _finish_values(self, d_state: State) -> State:
        if self.stages.saved is not None:
            self._arrive(self.shared.values_done)
            tiles, dv = self.plan.value_tiles, self.dv[self.me]
            if self.plan.value_key:
                dv = self._direct_values()
            self._if_first(tiles, lambda: self.window.write(dv, given(self.out.dv), self.head * tiles + self.me))
            self._wait(self.stages.saved)
        return d_state

    def _direct_values(self) -> Tiles:
        """The gradient of the values that a value key writes. `work` holds minus the dv of (8)."""
        (of_q, of_read_key), buffer = self.step.value_pairs, next(self.leaving)
        from_state = self.step.value_key[0], self.shared.d_state[0, 0]
        publish((buffer, matmul(from_state, (of_q.T, self.do[0]), (of_read_key.T, self.work))))
        return buffer

    def _readers(self) -> list[Array | int]:
        """Whose pairs with k this warpgroup differentiates: q's, k's or both."""
        return [Q] if not self.plan.delta else [self.me] if self.consumers > 1 else [Q, K]

    def _pair_terms(self, reader: Array | int, written: Tiles) -> list[tuple[Tiles, Tiles]]:
        tokens = self.shared.tokens[jnp.where(reader == Q, self.slot, DV)]
        return [(tokens[j], written[j]) for j in range(self.plan.value_tiles)]

    def _times_state(self, tokens: Tiles, state: Tiles) -> AsyncMatmul:
        return AsyncMatmul(*((tokens[j], state[j, self.key_tile].T) for j in range(self.plan.value_tiles)))

    def _start_carry(self) -> AsyncMatmul:
        tiles = [(j, self.key_tile) for j in range(self.plan.value_tiles)]
        return AsyncMatmul(*((self.shared.state[t], self.shared.d_state[t].T) for t in tiles))

    def _finish_carry(self, products: AsyncMatmul) -> None:
        carried = products.result()
        self._write_sum(CARRY, diagonal(carried) * self.step.carry(self.key_tile))
        if self.turns:
            self.turns.add_carry(carried, self.step.carry(self.key_tile))

    def _channel_keys(self) -> None:
        """(10) and (11), for `bwd_intra`."""
        plan, shared, out = self.plan, self.shared, self.out
        self._release(self.stages.keys)
        self._await(shared.values_done)
        # The parts of a large K have the same pairs.
        first = self.key_parts == 1 or lax.rem(self.head, jnp.int32(self.key_parts)) == 0
        pl.when(first & (self.me == 0))(lambda: self._channel_pairs(shared.u, out.d_pairs))
        if plan.value_key:
            self._channel_pairs(shared.v, out.d_value_pairs)
        carry = self._start_carry()
        products = [
            (self._times_state(tokens, state), sign, ref)
            for tokens, state, sign, ref in (
                (self.do, shared.state, 1.0, out.d_q_read),
                (self.dv, shared.state, -1.0, out.d_k_read),
                (shared.u, shared.d_state, 1.0, out.d_k_write),
                (shared.v, shared.d_state, 1.0, out.d_value_key),
            )
            if ref is not None
        ]
        self._finish_carry(carry)
        gradients = [(narrow(total.result() * sign), ref) for total, sign, ref in products]
        self._release(self.stages.saved)
        self._arrive(shared.keys_done)
        for d, ref in gradients:
            self._send(d, ref.at[*self.here, self.key_tile], plan.key_tiles)
        self._await(shared.keys_done)

    def _channel_pairs(self, written: Tiles, d_pairs: Ref) -> None:
        """The first warpgroup's alone."""
        of_q = AsyncMatmul(*((a, b.T) for a, b in self._pair_terms(Q, written)))
        of_k = -matmul(*((b, a.T) for a, b in self._pair_terms(K, written))) if self.plan.delta else 0.0
        out = d_pairs.at[self.window.chunk, lax.div(self.head, jnp.int32(self.key_parts))]
        self._send(self.step.factors.within_documents(where(lower, of_q.result(), of_k)), out, self.consumers)

    def _scalar_keys(self) -> None:
        """(10), (11) and (13): dq, dk and the sums that dg is made of."""
        plan, shared, step = self.plan, self.shared, self.step
        q, k = shared.q[0, self.key_tile], shared.k[0, self.key_tile]
        own = Q if plan.delta else self.me  # without the delta rule, each warpgroup has d_qk to itself
        d_qk, d_kk = shared.pairs[own], shared.pairs[K]
        self._await(shared.values_done)
        pairs = [
            (reader, AsyncMatmul(*((a, b.T) for a, b in self._pair_terms(reader, shared.u))))
            for reader in self._readers()
        ]
        carry, from_state = self._start_carry(), self._times_state(self.do, shared.state)
        for reader, products in pairs:
            self._publish_pairs(reader, reader if plan.delta else own, products.result())
        self._arrive(shared.pairs_done)
        self._finish_carry(carry)

        to_state = self._times_state(shared.u, shared.d_state)
        predicted = self._times_state(self.dv, shared.state) if plan.delta else None
        dq = step.decayed(from_state.result(), "q_read")
        self._await(shared.pairs_done)
        as_query = AsyncMatmul((d_qk, k), onto=dq)
        dk = step.decayed(to_state.result(), "k_write")
        as_reader = predicted and AsyncMatmul((d_kk, k), onto=-step.decayed(predicted.result(), "k_read"))
        self._release(self.stages.saved)
        # q and k are read again at each use: registers are short here.
        self._write_sum(TO_END, dot_rows(dk, k.wide()))
        if self.turns:
            self.turns.add_to_end(dk, k)
        dq = as_query.result()
        if self.turns:
            self.turns.add_pairs(Q, dq, q)
        d_from_start = dot_rows(dq, q.wide())
        if as_reader:
            d = as_reader.result()
            dk, d_from_start = dk + d, d_from_start + dot_rows(d, k.wide())
        as_key = AsyncMatmul((d_qk.T, q), *[(d_kk.T, k)] * plan.delta)
        on_diagonal = load_per_row(shared.exchange.at[DIAGONAL, own])
        if plan.weighted:
            self._write_sum(D_OWN, on_diagonal * dot_rows(q.wide(), k.wide()))
            on_diagonal *= step.factors.own_weight()
        undecayed = per_row(on_diagonal)
        dq, dk = dq + undecayed * k.wide(), dk + undecayed * q.wide()
        d = as_key.result()
        as_earlier = dot_rows(d, k.wide())
        self._write_sum(FROM_START, d_from_start - as_earlier)
        if plan.weighted:
            self._write_sum(Z_U, as_earlier)
        if self.turns:
            self.turns.add_pairs(K, d, k)
        self._write_keys([dq, dk + d], [q, k])
        if self.turns:
            self._write_tile(self.turns.total(step.factors), self.out.d_turns)

    def _publish_pairs(self, reader: Array | int, index: Array | int, products: Array) -> None:
        """The gradient of q·k or k·k."""
        d = self.step.factors.normalised(products, reader, sign=_sign(reader))
        # The diagonal has no decay. Kept apart, it cannot drown the gate's gradient in rounding errors.
        post(self.shared.exchange.at[DIAGONAL, index], diagonal(d))
        publish((self.shared.pairs[index], self.step.factors.decayed(d, diagonal=False)))

    def _write_keys(self, gradients: list[Array], tiles: list[Tiles]) -> None:
        plan, shared, l2norm = self.plan, self.shared, self.plan.options.qk_l2norm and self.key_parts == 1
        inputs = [tile.load() for tile in tiles if l2norm]
        self._release(self.stages.keys)
        for which in (Q, K) if l2norm else ():
            post(shared.exchange.at[which, self.me], dot_rows(gradients[which], widen(inputs[which])))
        self._arrive(shared.keys_done)
        self._await(shared.keys_done)
        for which in (Q, K) if l2norm else ():
            along = functools.reduce(
                jnp.add, (load_per_row(shared.exchange.at[which, n]) for n in range(plan.key_tiles))
            )
            gradients[which] -= widen(inputs[which]) * per_row(along * jnp.square(self.step.factors.norm(which)))
        buffers = self.work, shared.tokens[shared.tokens.array.shape[0] - 1, self.me]
        self._wait_for_stores()
        publish(*zip(buffers, gradients, strict=True))
        for buffer, out in zip(buffers, (self.out.dq, self.out.dk), strict=True):
            self._write_tile(buffer, out)

    def _write_tile(self, buffer: Tiles, out: PartialGrads | None) -> None:
        """This warpgroup's tile of key channels."""
        tiles = self.plan.key_tiles
        tile = self.head * tiles + self.me
        self._if_first(tiles, lambda: given(out).write(buffer, self.window, tile, tiles * self.key_parts))

    def _send(self, value: Array, destination: Ref, tiles: int) -> None:
        if self.plan.value_key:
            buffer = next(self.leaving)
        else:
            buffer = self.work
            self._wait_for_stores()
        publish((buffer, value))
        self._if_first(tiles, lambda: plgpu.copy_smem_to_gmem(buffer.plain, destination))

    def _if_first(self, tiles: int, write: Callable[[], None]) -> None:
        """Unless this warpgroup only repeats another's work."""
        write() if tiles >= self.consumers else pl.when(self.me == 0)(write)

    def _write_sum(self, kind: int, vector: Array) -> None:
        post(self.shared.sums.at[self.slot, kind, self.me], vector)

    def _wait_for_stores(self) -> None:
        if self.stages.saved is not None:
            wait_for_stores()

    def _wait(self, stage: Stage | None) -> None:
        if stage is not None:
            stage.wait(self.shared, self.i)

    def _release(self, stage: Stage | None, *, committed: bool = False) -> None:
        if stage is not None:
            stage.release(self.shared, self.i, committed=committed)

    def _arrive(self, barrier: Ref) -> None:
        if self.consumers > 1:
            plgpu.barrier_arrive(barrier)

    def _await(self, barrier: Ref) -> None:
        if self.consumers > 1:
            plgpu.barrier_wait(barrier)


def _sign(reader: Array | int) -> Array:
    """k reads the state to subtract what it finds."""
    return jnp.where(reader == Q, 1.0, -1.0).astype(jnp.float32)
