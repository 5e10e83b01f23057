"""First pass, parallel over chunks: the norms, the delta rule's inverse, and the scores that a scan cannot make."""

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.chunks import LEVELS
from lax_linear.pallas_kernels.decay import LOG2_E
from lax_linear.pallas_kernels.mosaic.backend import TILE, Ref, launch, plgpu, repeat
from lax_linear.pallas_kernels.mosaic.linear import channel_gate
from lax_linear.pallas_kernels.mosaic.linear.activation import clamped
from lax_linear.pallas_kernels.mosaic.linear.channel_gate import ChannelGate, Round, valid_rows
from lax_linear.pallas_kernels.mosaic.linear.factors import BETA, Factors, K, Q
from lax_linear.pallas_kernels.mosaic.linear.layout import Layout, Window, chunk_window, key_head
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.scalars import TokenScalars, count_rows, fetch_scalars, write_scalars
from lax_linear.pallas_kernels.mosaic.pipeline import Copy
from lax_linear.pallas_kernels.mosaic.registers import (
    below,
    load_per_column,
    lower,
    narrow,
    per_column,
    per_row,
    row_zeros,
    where,
    widen,
    zeros,
)
from lax_linear.pallas_kernels.mosaic.tiles import Sum, TileArray, Tiles, matmul, publish, results
from lax_linear.pallas_kernels.operands import L2NORM_EPS


class Scores(NamedTuple):
    """Per chunk and head; a field is None where the call has no use for it."""

    norms: Any = None  # [2,C]: the reciprocal lengths of q and k
    inverse: Any = None  # (I + beta·kk)⁻¹ as a high and a low part: one rounding ruins runs of repeated keys
    qk: Any = None  # for per-channel gates and wide keys
    # The rest is for per-channel gates.
    q: Any = None  # decayed from the chunk's start
    k_read: Any = None  # the same, for the delta rule
    k_write: Any = None  # decayed to the chunk's end
    carry: Any = None  # the whole chunk's decay
    levels: Any = None  # `block_level` of each key tile


def chunk_scores(
    plan: Plan, q: Array, k: Array, gate: ChannelGate | None, scalars: TokenScalars, layout: Layout
) -> Scores:
    l2norm = plan.options.qk_l2norm
    outputs = Scores(
        norms=plan.vectors(2) if l2norm else None,
        inverse=plan.temporary(2) if plan.delta else None,
        qk=plan.temporary() if plan.per_channel or plan.wide else None,
    )
    if gate is not None:
        keys = plan.temporary(plan.key_tiles)
        outputs = outputs._replace(
            q=keys,
            k_read=keys if plan.delta else None,
            k_write=keys,
            carry=plan.vectors(plan.key_tiles),
            levels=jax.ShapeDtypeStruct((plan.chunks, plan.heads, plan.key_tiles), jnp.int32),
        )
    elif not (l2norm or plan.delta or plan.wide):
        return outputs
    needs_q, gate_tiles = l2norm or outputs.qk is not None, _gate_tiles(plan)
    shared = {
        "q": TileArray((plan.key_tiles,)) if needs_q else None,
        "k": TileArray((plan.key_tiles,)),
        "gate": None if gate is None else gate.buffer(gate_tiles),
        "fine": TileArray((2,), jnp.float16),
        "work": TileArray((2 if plan.per_channel else 1,)),
        "norms": plgpu.SMEM(outputs.norms.shape[2:], jnp.float32) if l2norm else None,
        "scalars": plgpu.SMEM((count_rows(plan), TILE), jnp.float32),
        "loaded": plgpu.Barrier(num_arrivals=plan.key_tiles * (1 + needs_q)),
        "gate_loaded": None if gate is None else plgpu.Barrier(num_arrivals=gate.parts, num_barriers=gate_tiles),
    }
    inputs = (q if needs_q else None, k, gate, scalars, layout)
    grid = (plan.chunks, plan.heads)
    return launch(functools.partial(_kernel, plan), inputs, outputs, shared, name="linear_attention_scores", grid=grid)


def _gate_tiles(plan: Plan) -> int:
    """How many of a per-channel gate's key tiles are in shared memory at a time."""
    return 1 if plan.wide else plan.key_tiles


def _kernel(plan: Plan, inputs: tuple, out: Scores, shared: SimpleNamespace, chunk: Array, head: Array) -> None:
    q, k, gate, scalars, layout = inputs
    window, here = chunk_window(layout, chunk), (chunk, head)

    @pl.when(window.size > 0)
    def _unless_spare() -> None:
        for i in range(plan.key_tiles):
            tile = key_head(plan, head) * plan.key_tiles + i
            for a, buffer in ((k, shared.k), (q, shared.q)):
                if a is not None:
                    Copy(window.source(a, tile), buffer[i]).start(shared.loaded)
            if gate is not None and i < _gate_tiles(plan):
                _load_gate(gate, shared, window, head * plan.key_tiles + i, i)
        if plan.delta or out.qk is not None:
            write_scalars(plan, fetch_scalars(scalars, layout, chunk, head), shared.scalars)
        factors, valid = Factors(plan, shared.scalars, shared.norms), valid_rows(layout, window)
        plgpu.barrier_wait(shared.loaded)
        if skipped := window.skipped(layout):
            tiles = [a[i] for a in (shared.q, shared.k) if a is not None for i in range(plan.key_tiles)]
            pl.when(skipped.any)(lambda: skipped.zero(tiles))
        if shared.norms is not None:
            _write_norms(plan, shared, out.norms.at[here])
        if gate is not None:
            kk = _channel_scores(factors, gate, valid, out, shared, window, head)
        else:
            if out.qk is not None:
                _write_qk(_scalar_scores(factors, shared, Q), shared, out.qk.at[here])
            kk = _scalar_scores(factors, shared, K) if plan.delta else None
        if plan.delta:
            _write_inverse(_inverse(kk, factors, shared.fine), shared, out.inverse.at[here])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _load_gate(gate: ChannelGate, shared: SimpleNamespace, window: Window, tile: Array, slot: int) -> None:
    for copy in gate.copies(window, tile, shared.gate[slot]):
        copy.start(shared.gate_loaded.at[slot])


def _scalar_scores(factors: Factors, shared: SimpleNamespace, reader: int) -> Array:
    tiles = shared.q if reader == Q else shared.k
    products = matmul(*((tiles[i], shared.k[i].T) for i in range(factors.plan.key_tiles)))
    return factors.decayed(factors.normalised(products, reader), diagonal=reader == Q)


def _write_qk(qk: Array, shared: SimpleNamespace, out: Ref) -> None:
    publish((shared.work[0], qk))
    plgpu.copy_smem_to_gmem(shared.work[0].plain, out)


def _write_norms(plan: Plan, shared: SimpleNamespace, out: Ref) -> None:
    for which, tiles in ((Q, shared.q), (K, shared.k)):
        squares = sum((jnp.sum(jnp.square(tiles[i].wide()), 1) for i in range(plan.key_tiles)), row_zeros())
        out[which] = shared.norms[which] = lax.rsqrt(squares + L2NORM_EPS)


def _channel_scores(
    factors: Factors, gate: ChannelGate, valid: Any, out: Scores, shared: SimpleNamespace, window: Window, head: Array
) -> Any:
    """Writes the scores and the decayed q and k, and returns the decayed k·k below the diagonal."""
    plan, here = factors.plan, (window.chunk, head)
    log_decay, earlier_keys = shared.fine[0], shared.work[0]

    def add_tile(i: Array, pairs: list[Array]) -> list[Array]:
        q, k, tile, slot = shared.q[i], shared.k[i], head * plan.key_tiles + i, 0 if plan.wide else i
        plgpu.barrier_wait(shared.gate_loaded.at[slot])
        g = clamped(channel_gate.activate(plan, gate, shared.gate[slot], head, tile, valid).g)
        out.levels[*here, i] = level = channel_gate.block_level(g)
        out.carry[*here, i] = factors.carrying(jnp.exp(jnp.sum(g, 0)))
        publish((log_decay, g * LOG2_E))
        if plan.wide:
            pl.when(i + 1 < plan.key_tiles)(lambda: _load_gate(gate, shared, window, tile + 1, 0))

        def add_round(index: Array, pairs: list[Array]) -> list[Array]:
            this = Round(index, level)
            later, earlier = this.factors(log_decay)
            publish((earlier_keys, k.wide() * earlier))
            readers = [narrow(a.wide() * later) for a in (q, k)[: len(pairs)]]
            products = results([Sum((reader, earlier_keys.T)) for reader in readers])
            served = this.pairs()
            return [jnp.where(served, total + product, total) for total, product in zip(pairs, products, strict=True)]

        pairs = repeat(level - 1, LEVELS, add_round, pairs)
        from_start = channel_gate.from_start(log_decay)
        q.store(q.wide() * from_start * per_row(factors.reading(factors.q_scale())))
        if plan.delta:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            shared.work[1].store(k.wide() * from_start * per_row(factors.reading(factors.norm(K))))
        k.store(k.wide() * channel_gate.to_end(log_decay) * per_row(factors.writing(factors.norm(K))))
        plgpu.commit_smem()
        for decayed, ref in ((q, out.q), (shared.work[1], out.k_read), (k, out.k_write)):
            if ref is not None:
                plgpu.copy_smem_to_gmem(decayed.plain, ref.at[*here, i])
        return pairs

    pairs = repeat(0, plan.key_tiles, add_tile, [zeros()] * (1 + plan.delta))
    _write_qk(factors.within_documents(where(lower, factors.normalised(pairs[0], Q))), shared, out.qk.at[here])
    return factors.within_documents(where(below, factors.normalised(pairs[1], K))) if plan.delta else None


def _inverse(kk: Array, factors: Factors, fine: Tiles) -> Array:
    """(I + beta·kk)⁻¹ by block doubling, which stays accurate for repeated keys.

    It is carried as the X of I − beta·X, so that the rows of tiny betas keep their digits in float16 products.
    Joining two blocks adds (I − X·beta)·kk·(I − beta·X) below the diagonal.
    """
    factors.scalars[BETA] = beta = factors.nonzero_beta()
    row_beta = per_row(-beta)

    def from_identity(beta: Array, x: Array, level: int) -> Array:
        # The inner pattern changes no value. It tells the compiler which products it can leave out.
        inside = where(lambda row, column: _may_share_block(row, column, level), beta * x)
        return where(lambda row, column: row - column == 0, 1.0, inside)

    fine[1].store(kk)
    x = where(functools.partial(_joined_at, 0), kk)
    for level in range(1, LEVELS):
        publish((fine[0], from_identity(row_beta, x, level)))
        column_beta = per_column(-load_per_column(factors.scalars.at[BETA]))
        # Both outer factors are block diagonal, so each block of the product comes from the same block of kk.
        left = matmul((narrow(from_identity(column_beta, x, level), jnp.float16), fine[1]))
        x = where(functools.partial(_joined_at, level), matmul((narrow(left, jnp.float16), fine[0])), x)
    return from_identity(row_beta, x, LEVELS)


def _joined_at(level: int, row: Any, column: Any) -> Any:
    return ((row ^ column) & (TILE - 2**level)) == 2**level


def _may_share_block(row: Any, column: Any, level: int) -> Any:
    return ((row ^ column) & (8 if level <= 3 else 0)) == 0


def _write_inverse(inverse: Array, shared: SimpleNamespace, out: Ref) -> None:
    high, buffers = narrow(inverse), (shared.k[0], shared.work[0])
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)
    publish(*zip(buffers, (high, inverse - widen(high)), strict=True))
    for index, buffer in enumerate(buffers):
        plgpu.copy_smem_to_gmem(buffer.plain, out.at[index])
