"""The recurrence of Gated DeltaNet and KDA (arXiv:2412.06464, arXiv:2510.26692) token by token, on states in a pool.

    S ← e^g·S;  u = β·(v − Sᵀk), or v;  S ← S + k uᵀ;  o = scale·Sᵀq

Decoding, verifying and committing all run this one program and differ only in their `Routes`. So the compiler lays
out its sums the same way for each, and they agree bit for bit.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.decay import RawDecay, activate_gate
from lax_linear.pallas_kernels.decode_drivers import MAX_CHANNELS, Route, launch_tokens, tokens_unsupported
from lax_linear.pallas_kernels.decoding import Held, PoolOptions, Routes
from lax_linear.pallas_kernels.operands import Operands
from lax_linear.pallas_kernels.target import Target
from lax_linear.pallas_kernels.triton.backend import Ref, Schedule, launch, tile_size, unavailable
from lax_linear.pallas_kernels.triton.decode.state import Channels, StateTile, unit_length
from lax_linear.pallas_kernels.triton.decode.tuning import TUNING


class _Token(NamedTuple):
    q: Array
    k: Array
    v: Array
    gate: Array
    beta: Array | None
    valid: Array
    target: Array


def unsupported(x: Operands, target: Target) -> str | None:
    return unavailable(target) or tokens_unsupported(x)


def _tiling(key_width: int, value_dim: int) -> tuple[int, Schedule]:
    """The value channels of a program. They must not depend on the batch, or a sequence's rounding would."""
    value_width = tile_size(value_dim, TUNING.token_values[key_width > 128])
    return value_width, Schedule(warps=max(1, key_width * value_width // TUNING.token_elements_per_warp))


def run(x: Operands, routes: Routes, held: Held | None, options: PoolOptions) -> tuple[Array, Array | None]:
    key_dim, value_dim = x.q.shape[3], x.v.shape[3]
    keys = Channels(0, tile_size(key_dim, MAX_CHANNELS), key_dim)
    value_width, schedule = _tiling(keys.width, value_dim)
    kernel = functools.partial(_kernel, keys, value_width, x.q.shape[1], options)
    blocks = pl.cdiv(value_dim, value_width)
    return launch_tokens(functools.partial(launch, kernel, schedule=schedule), x, routes, held, options, blocks)


def _kernel(
    keys: Channels,
    value_width: int,
    length: int,
    options: PoolOptions,
    inputs: tuple[Ref, Operands, Routes, Held | None],
    outputs: tuple[Ref, Ref],
    sequence: Array,
    head: Array,
    block: Array,
) -> None:
    (pool, x, routes, held), (written, o) = inputs, outputs
    values = Channels(block * value_width, value_width, x.v.shape[2])
    tile = StateTile(head, keys, values, options.transposed)
    key_head = lax.div(head, jnp.int32(x.v.shape[1] // x.q.shape[1]))
    route = Route(routes, sequence, length, options)

    def fetch(token: Array) -> _Token:
        token = jnp.minimum(token, len(x.q) - 1)
        beta = None
        if x.beta is not None:
            beta = values.read(x.beta, token, head) if x.beta.ndim == 3 else x.beta[token, head].astype(jnp.float32)
        q, k = keys.read(x.q, token, key_head), keys.read(x.k, token, key_head)
        u, gate = values.read(x.v, token, head), _read_gate(x.gate, keys, token, head)
        return _Token(q, k, u, gate, beta, route.valid(token), route.target(token - route.start))

    def advance(token: Array, carry: tuple[Array, _Token]) -> tuple[Array, _Token]:
        state, (q, k, u, gate, beta, counts, slot) = carry
        upcoming, valid = fetch(token + 1), counts != 0  # its loads run beside this token's arithmetic
        if options.qk_l2norm:
            q, k = unit_length(q), unit_length(k)
        k = jnp.where(valid, k, 0.0)
        state = state * tile.along_keys(jnp.where(valid, jnp.exp(log_decay(gate)), 1.0))
        if beta is not None:
            u = beta * (u - tile.contract(state, k))
        state = tile.plus_outer(state, k, jnp.where(valid, u, 0.0))
        pl.when(valid & (slot >= 0) & (slot < written.shape[0]))(lambda: tile.write(written, slot, state))
        wanted = route.wants_outputs()
        pl.when(wanted)(lambda: values.write(o, token, head, value=tile.contract(state, q) * options.scale))
        return state, upcoming

    exists = route.reads(pool)
    first, log_decay = fetch(route.start), _activation(x.g, keys, head)
    state = tile.read(pool, jnp.where(exists, route.source, jnp.int32(0)), exists)
    if held is not None:
        state = tile.with_held(state, held, sequence, held.filled[sequence, key_head])
    lax.fori_loop(route.start, route.start + route.count, advance, (state, first))


def _read_gate(ref: Ref, keys: Channels, *index: Array) -> Array:
    return keys.read(ref, *index) if ref.ndim > len(index) else ref[index].astype(jnp.float32)


def _activation(g: Any, keys: Channels, head: Array) -> Callable[[Array], Array]:
    """The function from a token's gate to its log decay."""
    if not isinstance(g, RawDecay):
        return lambda gate: gate
    bias = 0.0 if g.dt_bias is None else _read_gate(g.dt_bias, keys, head)
    rate = jnp.exp(_read_gate(g.a_log, keys, head))
    return lambda gate: activate_gate(gate + bias, rate, g.lower_bound)
