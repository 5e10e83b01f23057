"""One token of a Gated DeltaNet or KDA layer (arXiv:2412.06464, arXiv:2510.26692), between its projections.

    q, k, v = silu(conv(x)), with q and k at unit length
    Sᵀy = storedᵀ (decay·y) + Σ_i (keys_i·y) updates_i, for the state S once this token has decayed it
    u = β·(v − Sᵀk);  o = RMSNorm(Sᵀq + (q·k) u)·activation(gate), with q scaled by K^−½

A block serves one value head of one row. It starts its loads at once. Then three warps convolve q, k and v; each warp
sums over some held updates and some rows of the state; and one finishes the output.

The value heads of a group share their key head's convolution inputs and count, which are updated in place. Each block
takes a ticket once it has read them, and the last to do so writes. So no block ever waits for another.
"""

import functools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.decode_drivers import launch_step, step_unsupported
from lax_linear.pallas_kernels.decoding import Columns, StepInputs, StepMemory, StepOptions
from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.decode import tuning
from lax_linear.pallas_kernels.mosaic.decode.state import (
    VECTOR,
    Channels,
    StateTile,
    contract,
    inner,
    padded_size,
    raw_decay,
    unit_length,
    warp,
)
from lax_linear.pallas_kernels.mosaic.launch import Ref, unavailable
from lax_linear.pallas_kernels.mosaic.threads import Packed, Span
from lax_linear.pallas_kernels.target import Target

Q, K, V, DECAY = range(4)  # the rows of the shared vectors, and the warps that make them
TICKET = 1 << 8  # during a launch, tickets are counted in `filled`, above its own value


def unsupported(state: Any, target: Target) -> str | None:
    return unavailable(target, "threads") or step_unsupported(state)


def step(x: StepInputs, memory: StepMemory, options: StepOptions) -> tuple[Array, StepMemory]:
    batch, heads, key_dim, value_dim = memory.state.shape
    schedule = tuning.TUNING.few if batch * heads <= tuning.TUNING.few_blocks else tuning.TUNING.many
    warps = schedule.warps
    assert memory.held.keys.shape[2] % warps == 0
    shared = {
        "vectors": jax.ShapeDtypeStruct((4, padded_size(max(key_dim, value_dim))), jnp.float32),
        "sums": jax.ShapeDtypeStruct((2, warps, padded_size(value_dim)), jnp.float32),  # each warp's Sᵀq and Sᵀk
        "ticket": jax.ShapeDtypeStruct((1,), jnp.int32),
    }

    def kernel(inputs: Any, outputs: tuple[StepMemory, Ref], shared: SimpleNamespace, row: Array, head: Array) -> None:
        block, valid = _Block(inputs[1], *outputs, shared, options, schedule, row, head), inputs[1].valid
        if valid is None:
            block.run()
        else:
            lax.cond(valid[row] != 0, block.run, block.skip)

    launch = functools.partial(threads.launch, kernel, shared=shared, warpgroups=warps // 4)
    return launch_step(launch, x, memory, (batch, heads))


class _ConvWindow(NamedTuple):
    """A warp's convolution inputs, before this token and at it, with their weights."""

    span: Span
    history: Packed | None
    token: Packed
    weights: Packed | None
    bias: Packed | None

    def inputs(self) -> Array:
        token = threads.pick(self.token.value, None)
        if self.history is None:
            return token
        return threads.rearranged(lambda xp, *parts: xp.concatenate(parts), self.history.value, token)

    def output(self) -> Array:
        bias = 0.0 if self.bias is None else self.bias.value
        y = self.token.value if self.weights is None else threads.dot(self.inputs(), self.weights.value, bias)
        return y * threads.sigmoid(y)

    def shift(self, history: Ref, row: Array, mask: Array) -> None:
        if self.history is not None:
            later = threads.pick(self.inputs(), slice(1, None))
            threads.store(history, (row, Span(0, len(later)), self.span), later, mask)


class _Entry(NamedTuple):
    number: Array
    key: Array
    update: Array


class _Block:
    def __init__(
        self,
        x: StepInputs,
        memory: StepMemory,
        o: Ref,
        shared: SimpleNamespace,
        options: StepOptions,
        schedule: tuning.Schedule,
        row: Array,
        head: Array,
    ) -> None:
        self.x, self.memory, self.o, self.shared, self.options = x, memory, o, shared, options
        self.row, self.head, self.warp, self.warps = row, head, warp(), schedule.warps
        self.schedule, self.capacity = schedule, memory.held.keys.shape[2]
        self.group = memory.state.shape[1] // memory.held.filled.shape[1]
        self.key_head = lax.div(head, jnp.int32(self.group))
        self.keys, self.values = map(Channels.over_warp, memory.state.shape[2:])
        self.widest = max(self.keys, self.values, key=lambda channels: channels.size)
        self.rows = max(VECTOR, pl.next_power_of_2(pl.cdiv(self.keys.size, self.warps)))  # of the state, for each warp
        self.at_once = min(self.rows, schedule.loaded_rows)

    def skip(self) -> None:
        self.values.write(self.o, self.row, self.head, value=threads.full((), 0.0), mask=self.warp == V)

    def run(self) -> None:
        x, (states, held, history), shared = self.x, self.memory, self.shared
        row, head, keys, values, finishes = self.row, self.head, self.keys, self.values, self.warp == V
        filled = held.filled[row, self.key_head]
        window, per_channel = self._window(), x.dt_bias.ndim == 2
        gate = self._columns(x.decay, keys if per_channel else None)
        dt_bias = threads.fetch(x.dt_bias, (head, keys.span()) if per_channel else (head,))
        a_log, raw_beta = threads.fetch(x.a_log, (head,)), self._columns(x.beta)
        old_decay = keys.read(held.decay, row, head, mask=self.warp == DECAY)
        output_gate = None if x.gate is None else self._columns(x.gate, values, finishes)
        norm_weight = threads.fetch(x.norm_weight, (values.span(),), finishes)

        early = self._entries(None) if self.schedule.reads_unfilled else None
        state = self._tile(0, self.at_once).read(states, row)
        for index in range(1, min(self._tiles(self.at_once), self.schedule.requested_rows // self.at_once)):
            self._tile(index, self.at_once).prefetch(states, row)
        threads.keep_order()
        filled &= TICKET - 1
        entries = early or self._entries(filled)
        threads.keep_order()

        decay = raw_decay(gate.value + dt_bias.value, a_log.value, self.options.lower_bound)
        total_decay = jnp.where(filled > 0, old_decay, 1.0) * decay
        threads.store(shared.vectors, (DECAY, keys.padded), total_decay, self.warp == DECAY)
        vector = window.output()
        vector = jnp.where(finishes, vector, unit_length(vector))
        threads.store(shared.vectors, (self.warp, self.widest.padded), vector, self.warp < DECAY)
        threads.synchronize()

        first_thread = threads.thread_index() == 0
        ticket: Any = 0
        if self.group > 1:
            ticket = threads.atomic_add(held.filled, (row, self.key_head), TICKET, first_thread)
        q, k = (threads.load(shared.vectors, (which, keys.padded)) for which in (Q, K))
        overlap, entries = inner(q, k), [entry._replace(key=entry.key * decay) for entry in entries]
        for which, key in ((Q, q), (K, k)):
            terms = (jnp.where(e.number < filled, inner(e.key, key) * e.update, 0.0) for e in entries)
            threads.store(shared.sums, (which, self.warp, values.padded), functools.reduce(jnp.add, terms))
        threads.keep_order()
        self._add_stored(state)
        full = filled == self.capacity
        pl.when(full)(self._fold)
        threads.store(shared.ticket, (0,), ticket, first_thread)
        threads.synchronize()

        beta = self.options.beta_range * threads.sigmoid(raw_beta.value)
        u = beta * (threads.load(shared.vectors, (V, values.padded)) - self._total(K))
        o = self._finished((self._total(Q) + overlap * u) * keys.size**-0.5, norm_weight, output_gate)
        values.write(self.o, row, head, value=o, mask=finishes)
        count = jnp.where(full, jnp.int32(0), filled)
        values.write(held.updates, row, head, count, value=u, mask=finishes)
        k = threads.load(shared.vectors, (K, keys.padded))
        for number, key, _ in entries:
            keys.write(held.keys, row, head, number, value=jnp.where(number == count, k, key), mask=number <= count)
        total_decay = jnp.where(full, decay, threads.load(shared.vectors, (DECAY, keys.padded)))
        keys.write(held.decay, row, head, value=total_decay, mask=self.warp == DECAY)
        last = threads.load(shared.ticket, (0,)) >= (self.group - 1) * TICKET
        window.shift(history, row, finishes | (last & (self.warp < V)))
        threads.store(held.filled, (row, self.key_head), count + 1, last & first_thread)

    def _entries(self, filled: Array | None) -> list[_Entry]:
        """This warp's held updates."""

        def read(index: Array) -> _Entry:
            held, place, mask = (
                self.memory.held,
                (self.row, self.head, index),
                None if filled is None else index < filled,
            )
            key = self.keys.read(held.keys, *place, mask=mask)
            return _Entry(index, key, self.values.read(held.updates, *place, mask=mask))

        return [read(self.warp + first) for first in range(0, self.capacity, self.warps)]

    def _window(self) -> _ConvWindow:
        """Of q, k and v in their warps."""
        x, key_dim, value_dim, key_heads = self.x, self.keys.size, self.values.size, self.memory.held.filled.shape[1]
        is_v, mask = self.warp == V, self.warp < DECAY
        key_start = (self.warp * key_heads + self.key_head) * key_dim
        start = jnp.where(is_v, 2 * key_heads * key_dim + self.head * value_dim, key_start)
        channels = self.widest._replace(size=jnp.where(is_v, jnp.int32(value_dim), jnp.int32(key_dim)))
        span = channels.span(start, math.gcd(key_dim, value_dim))
        in_projection = channels.span(x.qkv.start + start, math.gcd(key_dim, value_dim, x.qkv.start))
        taps = 0 if x.conv_weight is None else x.conv_weight.shape[0]
        return _ConvWindow(
            span,
            threads.fetch(self.memory.conv, (self.row, Span(0, taps - 1), span), mask) if taps > 1 else None,
            threads.fetch(x.qkv.array, (self.row, in_projection), mask),
            threads.fetch(x.conv_weight, (Span(0, taps), span), mask) if taps else None,
            None if x.conv_bias is None else threads.fetch(x.conv_bias, (span,), mask),
        )

    def _columns(self, columns: Columns, channels: Channels | None = None, mask: Array | None = None) -> Packed:
        """This head's channels of a projection, or its one number."""
        if channels is None:
            return threads.fetch(columns.array, (self.row, columns.start + self.head), mask)
        span = channels.span(columns.start + self.head * channels.size, columns.start)
        return threads.fetch(columns.array, (self.row, span), mask)

    def _tiles(self, rows: int) -> int:
        return self.rows // rows * self.values.runs

    def _tile(self, index: Any, rows: int) -> StateTile:
        """Some of a warp's rows, by one run of each. However many, a thread meets the same elements in one order."""
        columns = jnp.int32(self.values.runs)
        down, across = lax.div(jnp.int32(index), columns), lax.rem(jnp.int32(index), columns)
        keys = Channels(self.warp * self.rows + down * rows, rows // VECTOR, VECTOR, VECTOR, self.keys.size)
        values = self.values._replace(start=self.values.start + across * self.values.step, runs=1)
        return StateTile(self.head, keys, values)

    def _add_stored(self, first: Array) -> None:
        """Add the stored state's terms to the sums, given its first tile."""

        def add(tile: StateTile, state: Array) -> None:
            decay = tile.keys.read(self.shared.vectors, DECAY)
            for which in (Q, K):
                place, key = (which, self.warp, tile.values.padded), decay * tile.keys.read(self.shared.vectors, which)
                threads.store(self.shared.sums, place, contract(state, key, threads.load(self.shared.sums, place)))

        def read_and_add(index: Array) -> None:
            threads.keep_order()
            tile = self._tile(index, self.at_once)
            add(tile, tile.read(self.memory.state, self.row))

        add(self._tile(0, self.at_once), first)
        pl.loop(jnp.int32(1), jnp.int32(self._tiles(self.at_once)))(read_and_add)

    def _fold(self) -> None:
        """Add the held updates to the stored state. To read it again, from a cache, costs less than to keep it."""
        states, rows = self.memory.state, min(self.at_once, self.schedule.folded_rows)

        @pl.loop(jnp.int32(0), jnp.int32(self._tiles(rows)))
        def _(index: Array) -> None:
            tile = self._tile(index, rows)
            state = tile.with_held(tile.read(states, self.row), self.memory.held, self.row, jnp.int32(self.capacity))
            tile.write(states, self.row, state)

    def _total(self, which: int) -> Array:
        threads.keep_order()
        place = (which, Span(0, self.warps), self.values.padded)
        return threads.fold(threads.load(self.shared.sums, place, self.warp == V))

    def _finished(self, o: Array, weight: Packed, gate: Packed | None) -> Array:
        o = o * threads.rsqrt(inner(o, o) * (1 / self.values.size) + self.options.norm_eps) * weight.value
        if gate is None:
            return o
        o *= threads.sigmoid(gate.value)
        return o * gate.value if self.options.gate_activation == "silu" else o
