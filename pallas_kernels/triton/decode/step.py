"""One token of a Gated DeltaNet or KDA layer (arXiv:2412.06464, arXiv:2510.26692), between its projections.

    q, k, v = silu(conv(x)), with q and k at unit length
    Sᵀy = storedᵀ (decay·y) + Σ_i (keys_i·y) updates_i, for the state S once this token has decayed it
    u = β·(v − Sᵀk);  o = RMSNorm(Sᵀq + (q·k) u)·activation(gate), with q scaled by K^−½

Most steps only read the stored state. Their k and u are held beside it, and folded in when there is no more room.
A program serves one key head of one row, so it alone touches its part of the memory and can update it in place.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.decay import activate_gate
from lax_linear.pallas_kernels.decode_drivers import MAX_CHANNELS, launch_step, step_unsupported
from lax_linear.pallas_kernels.decoding import Columns, StepInputs, StepMemory, StepOptions
from lax_linear.pallas_kernels.target import Target
from lax_linear.pallas_kernels.triton.backend import (
    Ref,
    Schedule,
    iota,
    launch,
    load,
    store,
    synchronize,
    tile_size,
    unavailable,
)
from lax_linear.pallas_kernels.triton.decode.state import Channels, Index, StateTile, all_of, unit_length
from lax_linear.pallas_kernels.triton.decode.tuning import TUNING


def unsupported(state: Any, target: Target) -> str | None:
    return unavailable(target) or step_unsupported(state)


def _tiling(programs: int, key_width: int, value_dim: int) -> tuple[int, Schedule]:
    """The value channels of a tile. With more threads than key channels, each would repeat the vectors' work."""
    # Small programs hide each other's waits for memory, if there are enough of them.
    most = min(TUNING.step_values[programs >= TUNING.many_programs], TUNING.step_elements // key_width)
    value_width = tile_size(value_dim, most)
    return value_width, Schedule(warps=max(1, key_width * value_width // TUNING.step_elements_per_warp))


def step(x: StepInputs, memory: StepMemory, options: StepOptions) -> tuple[Array, StepMemory]:
    key_dim, value_dim = memory.state.shape[2:]
    keys = Channels(0, tile_size(key_dim, MAX_CHANNELS), key_dim)
    value_width, schedule = _tiling(memory.held.filled.size, keys.width, value_dim)
    kernel = functools.partial(_kernel, keys, value_width, options)
    return launch_step(functools.partial(launch, kernel, schedule=schedule), x, memory, memory.held.filled.shape)


class _ConvWindow(NamedTuple):
    """Some channels' convolution inputs, oldest first and this token's last, with their weights."""

    channels: Channels
    offset: Index
    inputs: list[Array]
    weights: list[Array]
    bias: Array | None

    @classmethod
    def read(cls, x: StepInputs, history: Ref, row: Array, channels: Channels, offset: Index) -> "_ConvWindow":
        width = 0 if x.conv_weight is None else x.conv_weight.shape[0]
        inputs = [channels.read(history, row, j, offset=offset) for j in range(width - 1)]
        weights = [channels.read(x.conv_weight, j, offset=offset) for j in range(width)]
        bias = None if x.conv_bias is None else channels.read(x.conv_bias, offset=offset)
        return cls(channels, offset, [*inputs, _read(x.qkv, row, offset, channels)], weights, bias)

    def output(self) -> Array:
        terms = [a * w for a, w in zip(self.inputs, self.weights, strict=True)] if self.weights else self.inputs
        return jax.nn.silu(functools.reduce(jnp.add, terms if self.bias is None else [*terms, self.bias]))

    def shift(self, history: Ref, row: Array) -> None:
        for j, value in enumerate(self.inputs[1:]):
            self.channels.write(history, row, j, value=value, offset=self.offset)


def _read(columns: Columns, row: Array, offset: Index, channels: Channels | None = None) -> Array:
    if channels is None:
        return columns.array[row, columns.start + offset].astype(jnp.float32)
    return channels.read(columns.array, row, offset=columns.start + offset)


def _kernel(
    keys: Channels,
    value_width: int,
    options: StepOptions,
    inputs: tuple[Any, StepInputs],
    outputs: tuple[StepMemory, Ref],
    row: Array,
    key_head: Array,
) -> None:
    x, (memory, o) = inputs[1], outputs
    program = _Program(x, memory, o, options, keys, value_width, row, key_head)
    if x.valid is None:
        program.run()
    else:
        lax.cond(x.valid[row] != 0, program.run, program.skip)


class _Program(NamedTuple):
    """Loads come before the arithmetic at every level, so that a lone program waits for memory only once."""

    x: StepInputs
    memory: StepMemory
    o: Ref
    options: StepOptions
    keys: Channels
    value_width: int
    row: Array
    key_head: Array

    def skip(self) -> None:
        values = self._all_values()
        self._each_head(lambda head: values.write(self.o, self.row, head, value=jnp.zeros(values.width, jnp.float32)))

    def run(self) -> None:
        held, history, row = self.memory.held, self.memory.conv, self.row
        count = held.filled[row, self.key_head]
        starts = (self.key_head * self.keys.size, (held.filled.shape[1] + self.key_head) * self.keys.size)
        q, k = (_ConvWindow.read(self.x, history, row, self.keys, start) for start in starts)
        full = count == held.keys.shape[2]
        pl.when(full)(lambda: self._each_head(functools.partial(self._fold, count)))
        count = jnp.where(full, jnp.int32(0), count)
        self._each_head(functools.partial(self._advance, q, k, count))
        q.shift(history, row)
        k.shift(history, row)
        held.filled[row, self.key_head] = count + 1

    def _fold(self, count: Array, head: Array) -> None:
        def block(index: Array, _: None) -> None:
            tile, states = self._tile(head, index), self.memory.state
            tile.write(states, self.row, tile.with_held(tile.read(states, self.row), self.memory.held, self.row, count))

        lax.fori_loop(jnp.int32(0), jnp.int32(self._blocks()), block, None)
        synchronize()  # several warps may load one element, so none may overwrite it until all have

    def _advance(self, q_window: _ConvWindow, k_window: _ConvWindow, count: Array, head: Array) -> None:
        x, (states, held, history), row, keys = self.x, self.memory, self.row, self.keys
        values, entry = self._all_values(), iota((held.keys.shape[2], 1))
        entries, per_channel = Channels(0, len(entry), len(entry)).at(), x.dt_bias.ndim == 2

        raw_decay = _read(x.decay, row, head * keys.size, keys) if per_channel else _read(x.decay, row, head)
        dt_bias = keys.read(x.dt_bias, head) if per_channel else x.dt_bias[head].astype(jnp.float32)
        a_log, raw_beta = x.a_log[head].astype(jnp.float32), _read(x.beta, row, head)
        old_keys = load(held.keys, (row, head, entries, keys.at()), all_of(entry < count, keys.inside(0)))
        old_decay = keys.read(held.decay, row, head)
        gate = None if x.gate is None else _read(x.gate, row, head * values.size, values)
        norm_weight = values.read(x.norm_weight)

        def token() -> tuple[Array, Array, Array, Array]:
            """q and k, and the held keys and the stored state's decay as this token sees them."""
            decay = jnp.exp(activate_gate(raw_decay + dt_bias, jnp.exp(a_log), self.options.lower_bound))
            q, k = unit_length(q_window.output()) * keys.size**-0.5, unit_length(k_window.output())
            held_keys = old_keys * (decay[None] if per_channel else decay)
            return q, k, held_keys, jnp.where(count > 0, old_decay, 1.0) * decay

        def block(index: Array, o: Array) -> Array:
            tile = self._tile(head, index)
            state = tile.read(states, row)
            at = (row, head, entries, tile.values.at())
            updates = load(held.updates, at, all_of(entry < count, tile.values.inside(0)))
            v_start = 2 * held.filled.shape[1] * keys.size + head * values.size
            v_window = _ConvWindow.read(x, history, row, tile.values, v_start)
            q, k, held_keys, decay = token()

            def recall(key: Array) -> Array:
                scores = jnp.sum(held_keys * key[None], 1)
                return tile.contract(state, decay * key) + jnp.sum(updates * scores[:, None], 0)

            u = self.options.beta_range * jax.nn.sigmoid(raw_beta) * (v_window.output() - recall(k))
            output = recall(q) + jnp.sum(q * k) * u
            synchronize()  # several warps may load one element, so none may overwrite it until all have
            v_window.shift(history, row)
            tile.values.write(held.updates, row, head, count, value=u)
            return jnp.where(iota(o.shape) == index, output[None], o)

        o = jnp.zeros((values.width // self.value_width, self.value_width), jnp.float32)
        o = lax.fori_loop(jnp.int32(0), jnp.int32(self._blocks()), block, o).reshape(values.width)
        _, k, held_keys, decay = token()
        held_keys = jnp.where(entry == count, k[None], held_keys)
        store(held.keys, (row, head, entries, keys.at()), held_keys, all_of(entry <= count, keys.inside(0)))
        keys.write(held.decay, row, head, value=decay)
        o = o * lax.rsqrt(jnp.sum(o * o) / values.size + self.options.norm_eps) * norm_weight
        if gate is not None:
            o = o * (jax.nn.silu(gate) if self.options.gate_activation == "silu" else jax.nn.sigmoid(gate))
        values.write(self.o, row, head, value=o)

    def _each_head(self, body: Any) -> None:
        group = self.memory.state.shape[1] // self.memory.held.filled.shape[1]
        lax.fori_loop(jnp.int32(0), jnp.int32(group), lambda i, _: body(self.key_head * group + i), None)

    def _all_values(self) -> Channels:
        return Channels(0, tile_size(self.o.shape[2], MAX_CHANNELS), self.o.shape[2])

    def _blocks(self) -> int:
        return pl.cdiv(self.o.shape[2], self.value_width)

    def _tile(self, head: Array, block: Array) -> StateTile:
        return StateTile(head, self.keys, Channels(block * self.value_width, self.value_width, self.o.shape[2]))
