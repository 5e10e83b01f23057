"""The intra-chunk pass, parallel over chunks: what needs no state. G is the log decay summed from the chunk's start.

    q_read = q·e^G,  k_read = k·e^G,  k_write = k·e^(G_C − G),  carry = e^G_C      (1)
    qk[i,j] = Σ q_i·k_j·e^(G_i − G_j) for j ≤ i;  kk the same with k_i, for j < i  (2)
    inverse = (I + β·kk)⁻¹                                                         (3)

A read key, which needs a per-channel gate, takes the place of k in k_read and of k_i in kk.
A value key takes the place of k in a second k_write, and of k_j in a second qk and kk: the value pairs.
The decays are GLA's (arXiv:2312.06635) and the inverse is DeltaNet's UT transform (arXiv:2406.06484).
On Hopper, `fwd_state` and `fwd_one_pass` make these as they go, wherever they can.
"""

import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.chunks import LEVELS
from lax_linear.pallas_kernels.decay import LOG2_E
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, launch, plgpu, repeat
from lax_linear.pallas_kernels.mosaic.linear import channel_gate
from lax_linear.pallas_kernels.mosaic.linear.channel_gate import ChannelGate, Round, valid_rows
from lax_linear.pallas_kernels.mosaic.linear.factors import Factors, K, Q
from lax_linear.pallas_kernels.mosaic.linear.gate import (
    TokenScalars,
    clamped,
    count_rows,
    fetch_scalars,
    rows_in_use,
    write_scalars,
)
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.state import value_blocks
from lax_linear.pallas_kernels.mosaic.linear.tuning import TUNING
from lax_linear.pallas_kernels.mosaic.linear.ut_transform import (
    channel_scores,
    inverse,
    reciprocal_lengths,
    scalar_scores,
    start_pairs,
)
from lax_linear.pallas_kernels.mosaic.linear.varlen import (
    ChunkWindow,
    VarlenTables,
    chunk_window,
    key_head,
    read_key_tile,
)
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy, arrivals, copy_out, wait_for_arrivals
from lax_linear.pallas_kernels.mosaic.tiles.fragments import (
    load_per_row,
    narrow,
    per_row,
    zeros,
)
from lax_linear.pallas_kernels.mosaic.tiles.matmul import AsyncMatmul, matmul, results
from lax_linear.pallas_kernels.mosaic.tiles.smem import (
    TileArray,
    Tiles,
    commit,
    high_and_low,
    publish,
    synchronize,
    tiles_that_fit,
    wait_for_stores,
)
from lax_linear.pallas_kernels.records import given, shaped


class TokenKeys(NamedTuple):
    """[B·T,heads·K] each."""

    q: Array | None
    k: Array
    read_key: Array | None
    value_key: Array | None


class IntraChunk(NamedTuple):
    """Per chunk and head; a field is None where the call has no use for it."""

    norms: Array | None = None  # [2,C]: the reciprocal lengths of q and k
    inverse: Array | None = None  # (I + beta·kk)⁻¹ as a high and a low part: one rounding ruins runs of repeated keys
    qk: Array | None = None
    # The rest is for per-channel gates.
    q: Array | None = None  # q_read: decayed from the chunk's start
    k_read: Array | None = None  # the same, for the delta rule
    k_write: Array | None = None  # decayed to the chunk's end
    carry: Array | None = None  # the whole chunk's decay
    levels: Array | None = None  # `block_level` of each key tile
    scalars: Array | None = None  # [rows,C]: what `Factors` reads, for the streamed passes under any gate
    value_key: Array | None = None  # decayed to the chunk's end
    value_pairs: Array | None = None  # q's, then the read key's

    def completed(self, other: "IntraChunk") -> "IntraChunk":
        return IntraChunk(*(b if a is None else a for a, b in zip(self, other, strict=True)))


def intra_shapes(plan: Plan) -> IntraChunk:
    """Those that every gate has."""
    norms = plan.vectors(2) if plan.options.qk_l2norm else None
    return IntraChunk(norms, plan.temporary(2) if plan.delta else None, plan.temporary())


def channel_shapes(plan: Plan) -> IntraChunk:
    """Those of a per-channel gate."""
    keys = plan.temporary(plan.key_tiles)
    return intra_shapes(plan)._replace(
        q=keys,
        k_read=keys if plan.delta else None,
        k_write=keys,
        carry=plan.vectors(plan.key_tiles),
        levels=shaped((plan.chunks, plan.heads, plan.key_tiles), jnp.int32),
        value_key=keys if plan.value_key else None,
        value_pairs=plan.temporary(2) if plan.value_key else None,
    )


def _inverts_ahead(plan: Plan) -> bool:
    """Whether a few long scans would each make every inverse again, while most of the GPU had nothing to do."""
    repeated = plan.delta and plan.pieces == 1 and value_blocks(plan) > plan.value_parts
    # The pass takes longer with every scan, and the helpers with the norms.
    return repeated and (plan.options.qk_l2norm or plan.whole_scans <= TUNING.most_scans_inverted_ahead)


def fwd_intra(
    plan: Plan, x: TokenKeys, gate: ChannelGate | None, scalars: TokenScalars, varlen: VarlenTables
) -> IntraChunk:
    l2norm, outputs = plan.options.qk_l2norm, intra_shapes(plan) if gate is None else channel_shapes(plan)
    if plan.streamed:
        outputs = outputs._replace(scalars=plan.vectors(count_rows(plan)))
    if gate is None and not plan.large_k and not plan.streamed and not _inverts_ahead(plan):
        # The scan makes q·k as it goes, and the rest too unless several scans need it.
        outputs = outputs._replace(qk=None)
        if plan.pieces == 1 or not any(outputs):
            return IntraChunk()
    needs_q = l2norm or outputs.qk is not None
    shared = {
        "gate": None if gate is None else gate.buffer(),
        "fine": TileArray((1 + plan.delta,), jnp.float16),
        "work": TileArray((1 + (plan.per_channel and plan.delta) + plan.value_key,)),
        "norms": plgpu.SMEM(given(outputs.norms).shape[2:], jnp.float32) if l2norm else None,
        "scalars": plgpu.SMEM((count_rows(plan), TILE), jnp.float32),
        "loaded": arrivals(plan.key_tiles * (1 + needs_q)),
        "gate_loaded": None if gate is None else arrivals(gate.smem_tiles),
        "read_key_loaded": arrivals(1 + plan.value_key) if plan.read_group else None,
        "value_key": TileArray((1,)) if plan.value_key else None,
        "value_pairs": TileArray((2,)) if plan.value_key else None,
    }
    others = sum(spec.shape[0] for spec in shared.values() if isinstance(spec, TileArray))
    held = plan.key_tiles if 2 * plan.key_tiles + others <= tiles_that_fit(plan.target) else 1
    held_keys = {"q": TileArray((held,)) if needs_q else None, "k": TileArray((held,))}
    shared = held_keys | shared
    inputs = (x if needs_q else x._replace(q=None), gate, scalars, varlen)
    name, grid = "linear_attention_fwd_intra", (plan.chunks, plan.heads)
    return launch(functools.partial(_kernel, plan), inputs, outputs, shared, name=name, grid=grid)


class _Keys:
    """A chunk's q and k in shared memory. Where there is no room for all tiles, each is copied when it is needed."""

    def __init__(
        self, plan: Plan, x: TokenKeys, varlen: VarlenTables, shared: SimpleNamespace, window: ChunkWindow, head: Array
    ) -> None:
        self.plan, self.q, self.k, self.varlen, self.shared = plan, x.q, x.k, varlen, shared
        self.window, self.head, self.all_held = window, head, shared.k.array.shape[0] == plan.key_tiles
        for i in range(plan.key_tiles * self.all_held):
            self._start(i, i)
        self.read_key = x.read_key
        if x.read_key is not None:
            self._read_key_copy(0).start(shared.read_key_loaded)
        if x.value_key is not None:
            Copy(window.source(x.value_key, head), shared.value_key[0]).start(shared.read_key_loaded)

    def wait(self) -> None:
        if self.all_held:
            self._await(self.plan.key_tiles)

    def tile(self, i: Array | int) -> list[Any]:
        """q's and k's, until the next call."""
        if not self.all_held:
            self._start(i, 0)
            self._await(1)
        return [None if a is None else a[i if self.all_held else 0] for a in (self.shared.q, self.shared.k)]

    def start_read_key(self, i: Array) -> None:
        """Its tiles come one at a time, into the buffer that k_read leaves from."""

        @pl.when(i > 0)
        def _after_the_last_has_left() -> None:
            wait_for_stores()
            self._read_key_copy(i).start(self.shared.read_key_loaded)

        pl.when(i + 1 < self.plan.key_tiles)(self._read_key_copy(i + 1).prefetch)

    def await_read_key(self) -> Tiles:
        wait_for_arrivals(self.shared.read_key_loaded)
        if skipped := self.window.skipped(self.varlen):
            tiles = [self.shared.work[1], *([self.shared.value_key[0]] if self.plan.value_key else [])]
            pl.when(skipped.any)(lambda: skipped.zero(tiles))
        return self.shared.work[1]

    def _read_key_copy(self, i: Array | int) -> Copy:
        return Copy(self.window.source(self.read_key, read_key_tile(self.plan, self.head, i)), self.shared.work[1])

    def each(self, which: int) -> Iterator[Tiles]:
        return (self.tile(i)[which] for i in range(self.plan.key_tiles))

    def start_pairs(self, reader: int) -> AsyncMatmul:
        if self.all_held:
            return start_pairs(list(self.each(reader)), list(self.each(K)))
        total = None
        for tiles in map(self.tile, range(self.plan.key_tiles)):
            total = AsyncMatmul((tiles[reader], tiles[K].T), onto=None if total is None else total.result())
        return given(total)

    def _start(self, i: Array | int, slot: int) -> None:
        tile = key_head(self.plan, self.head) * self.plan.key_tiles + i
        for a, buffer in ((self.k, self.shared.k), (self.q, self.shared.q)):
            if a is not None:
                Copy(self.window.source(a, tile), buffer[slot]).start(self.shared.loaded)

    def _await(self, slots: int) -> None:
        wait_for_arrivals(self.shared.loaded)
        if skipped := self.window.skipped(self.varlen):
            tiles = [a[slot] for a in (self.shared.q, self.shared.k) if a is not None for slot in range(slots)]
            pl.when(skipped.any)(lambda: skipped.zero(tiles))


def _kernel(plan: Plan, inputs: tuple, out: IntraChunk, shared: SimpleNamespace, chunk: Array, head: Array) -> None:
    x, gate, scalars, varlen = inputs
    window, here = chunk_window(varlen, chunk), (chunk, head)

    @pl.when(window.size > 0)
    def _unless_spare() -> None:
        keys = _Keys(plan, x, varlen, shared, window, head)
        if gate is not None:
            _load_gate(gate, shared, window, head * plan.key_tiles)
        if plan.delta or out.qk is not None:
            write_scalars(plan, fetch_scalars(scalars, varlen, chunk, head), shared.scalars)
            synchronize()
        factors, valid = Factors(plan, shared.scalars, shared.norms), valid_rows(varlen, window)
        if out.scalars is not None:
            for row in rows_in_use(plan):
                out.scalars[*here, row] = load_per_row(shared.scalars.at[row])
        keys.wait()
        if shared.norms is not None:
            for which in (Q, K):
                given(out.norms)[*here, which] = shared.norms[which] = reciprocal_lengths(keys.each(which))
        if gate is not None:
            kk = _channel_scores(factors, keys, gate, valid, out, shared, window, head)
        else:
            qk = None if out.qk is None else keys.start_pairs(Q)
            early = keys.start_pairs(K) if plan.delta and not plan.streamed else None  # only wgmma runs ahead
            if qk is not None:
                _write_qk(scalar_scores(qk, factors, Q), shared, given(out.qk).at[here])
            kk = scalar_scores(early or keys.start_pairs(K), factors, K) if plan.delta else None
        if plan.delta:
            _write_inverse(inverse(kk, factors, shared.fine), shared, given(out.inverse).at[here])
        wait_for_stores()


def _load_gate(gate: ChannelGate, shared: SimpleNamespace, window: ChunkWindow, tile: Array) -> None:
    for copy in gate.copies(window, tile, shared.gate):
        copy.start(shared.gate_loaded)


def _write_qk(qk: Array, shared: SimpleNamespace, out: Ref) -> None:
    publish((shared.work[0], qk))
    copy_out(shared.work[0], out)


def _channel_scores(
    factors: Factors,
    keys: _Keys,
    gate: ChannelGate,
    valid: Array | None,
    out: IntraChunk,
    shared: SimpleNamespace,
    window: ChunkWindow,
    head: Array,
) -> Any:
    """Writes the scores and the decayed q and k, and returns the decayed k·k below the diagonal."""
    plan, here = factors.plan, (window.chunk, head)
    log_decay, earlier_keys, earlier_value_keys = shared.fine[0], shared.work[0], shared.work[2]

    def add_tile(i: Array, pairs: list[Array]) -> list[Array]:
        (q, k), tile = keys.tile(i), head * plan.key_tiles + i
        if plan.read_group:
            keys.start_read_key(i)
        wait_for_arrivals(shared.gate_loaded)
        g = clamped(channel_gate.activate(plan, gate, shared.gate, head, tile, valid).g)
        given(out.levels)[*here, i] = level = channel_gate.block_level(jnp.max(jnp.abs(g), 1))
        given(out.carry)[*here, i] = factors.carrying(jnp.exp(jnp.sum(g, 0)))
        publish((log_decay, g * LOG2_E))
        reader = keys.await_read_key() if plan.read_group else k
        if plan.value_key:
            reader.store(reader.wide() * channel_gate.before_decay(log_decay))
        pl.when(i + 1 < plan.key_tiles)(lambda: _load_gate(gate, shared, window, tile + 1))

        def add_round(index: Array, pairs: list[Array]) -> list[Array]:
            this = Round(index, level)
            later, earlier = this.factors(log_decay)
            publish(*((scaled, key.wide() * earlier) for key, scaled in writers))
            readers = [narrow(a.wide() * later) for a in (q, reader)[: 1 + plan.delta]]
            # There is one tile, so each of the value pairs is set once. Registers have no room for them.
            for n, which in enumerate((Q, factors.reader) if plan.value_key else ()):
                product = channel_scores(matmul((readers[n], earlier_value_keys.T)), factors, which)
                so_far = shared.value_pairs[n]
                so_far.store(jnp.where(this.pairs(), narrow(product), so_far.load()))
            products = results([AsyncMatmul((left, earlier_keys.T)) for left in readers])
            served = this.pairs()
            return [jnp.where(served, total + product, total) for total, product in zip(pairs, products, strict=True)]

        writers = [(k, earlier_keys), *([(shared.value_key[0], earlier_value_keys)] if plan.value_key else [])]
        pairs = repeat(level - 1, LEVELS, add_round, pairs)
        from_start = channel_gate.from_start(log_decay)
        q.store(q.wide() * from_start * per_row(factors.reading(factors.q_scale())))
        if plan.delta:
            wait_for_stores()
            shared.work[1].store(reader.wide() * from_start * per_row(factors.reading(factors.norm(factors.reader))))
        written, to_end = [(key, key.wide()) for key, _ in writers], channel_gate.to_end(log_decay)
        for key, value in written:
            key.store(value * to_end * per_row(factors.writing(factors.norm(K))))
        commit()
        leaving = (q, out.q), (shared.work[1], out.k_read), (k, out.k_write), (writers[-1][0], out.value_key)
        for decayed, ref in leaving:
            if ref is not None:
                copy_out(decayed, ref.at[*here, i])
        if plan.value_key:
            copy_out(shared.value_pairs, given(out.value_pairs).at[here])
        return pairs

    pairs = repeat(0, plan.key_tiles, add_tile, [zeros()] * (1 + plan.delta))
    _write_qk(channel_scores(pairs[0], factors, Q), shared, given(out.qk).at[here])
    return channel_scores(pairs[1], factors, factors.reader) if plan.delta else None


def _write_inverse(value: Array, shared: SimpleNamespace, out: Ref) -> None:
    buffers = shared.k[0], shared.work[0]
    wait_for_stores()
    publish(*high_and_low(buffers, value))
    for index, buffer in enumerate(buffers):
        copy_out(buffer, out.at[index])
