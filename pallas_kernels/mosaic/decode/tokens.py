"""The recurrence of Gated DeltaNet and KDA (arXiv:2412.06464, arXiv:2510.26692) token by token, on states in a pool.

    S ← e^g·S;  u = β·(v − Sᵀr), or v;  S ← S + k uᵀ;  o = scale·Sᵀq, where r is the read key, or k

A warp keeps all key channels by some value channels of a state in registers, so its sums need no other warp. Tokens
come in rounds: each warp prepares one in shared memory, and then all warps apply each. Decoding, verifying and
committing run the same instructions on a sequence whatever its batch, and so agree bit for bit.
"""

import functools
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.decode_drivers import Route, launch_tokens, tokens_unsupported
from lax_linear.pallas_kernels.decoding import Held, PoolOptions, Routes
from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.decode import tuning
from lax_linear.pallas_kernels.mosaic.decode.state import (
    VECTOR,
    Channels,
    StateTile,
    contract,
    decayed,
    lane,
    padded_size,
    plus_outer,
    raw_decay,
    unit_length,
    warp,
)
from lax_linear.pallas_kernels.mosaic.launch import Ref, unavailable
from lax_linear.pallas_kernels.mosaic.threads import WARP
from lax_linear.pallas_kernels.mosaic.tiles.generation import before_ampere
from lax_linear.pallas_kernels.operands import Operands
from lax_linear.pallas_kernels.target import Target

WARPS = 4  # in a block, and so the tokens of a round


def unsupported(x: Operands, target: Target) -> str | None:
    if reason := tokens_unsupported(x):
        return reason
    if any(a.dtype.itemsize not in (2, 4) for a in jax.tree.leaves(x)):
        return "the kernels take only 16- and 32-bit floats"
    return unavailable(target, "threads")


def _value_lanes(key_dim: int) -> int:
    """The lanes of a warp that lie side by side along the value channels. The others lie along the keys."""
    key_lanes = 1 << ((key_dim - 1) // tuning.TUNING.thread_keys).bit_length()
    return WARP // min(max(key_lanes, 8), WARP)


def run(x: Operands, routes: Routes, held: Held | None, options: PoolOptions) -> tuple[Array, Array | None]:
    width, key_width = WARPS * _value_lanes(x.q.shape[3]) * VECTOR, padded_size(x.q.shape[3])
    sizes = dict.fromkeys(("q", "k", "read_key", "decay"), key_width) | dict.fromkeys(("v", "beta"), max(width, WARP))
    shared = {name: jax.ShapeDtypeStruct((WARPS, size), jnp.float32) for name, size in sizes.items()}
    launch = functools.partial(threads.launch, functools.partial(_kernel, x.q.shape[1], options), shared=shared)
    return launch_tokens(launch, x, routes, held, options, pl.cdiv(x.v.shape[3], width))


def _kernel(
    length: int,
    options: PoolOptions,
    inputs: tuple[Ref, Operands, Routes, Held | None],
    outputs: tuple[Ref, Ref],
    shared: SimpleNamespace,
    sequence: Array,
    head: Array,
    block: Array,
) -> None:
    (pool, x, routes, held), (written, o) = inputs, outputs
    route, key_dim, value_lanes = Route(routes, sequence, length, options), x.q.shape[2], _value_lanes(x.q.shape[2])
    key_lanes, width = WARP // value_lanes, WARPS * value_lanes * VECTOR
    key_lane, value_lane = lax.div(lane(), jnp.int32(value_lanes)), lane() & (value_lanes - 1)
    keys = Channels(key_lane * VECTOR, pl.cdiv(key_dim, key_lanes * VECTOR), VECTOR, key_lanes * VECTOR, key_dim)
    in_block = Channels((warp() * value_lanes + value_lane) * VECTOR, 1, VECTOR, 0, width)
    values = in_block._replace(start=block * width + in_block.start, size=x.v.shape[2])
    tile = StateTile(head, keys, values, options.transposed)

    def recall(state: Array, key: Array) -> Array:
        return threads.across_lanes(contract(state, key), key_lanes, value_lanes)

    def advance(first: Array, turn: Array, state: Array) -> Array:
        token = route.start + first + turn
        slot, valid = route.target(first + turn), route.valid(token) != 0

        def staged(ref: Ref, channels: Channels = keys) -> Array:
            return threads.load(ref, (turn, channels.padded))

        state = decayed(state, staged(shared.decay) if x.gate.ndim == 3 else threads.load(shared.decay, (turn, 0)))
        k, u = staged(shared.k), staged(shared.v, in_block)
        if x.beta is not None:
            recalled = recall(state, k if x.read_key is None else staged(shared.read_key))
            u = threads.product(staged(shared.beta, in_block), u - recalled)
        state = plus_outer(state, k, u)
        pl.when(valid & (slot >= 0) & (slot < written.shape[0]))(lambda: tile.write(written, slot, state))

        @pl.when(route.wants_outputs())
        def _output() -> None:
            values.write(o, token, head, value=recall(state, staged(shared.q)) * options.scale, mask=key_lane == 0)

        return state

    def take_round(index: Array, state: Array) -> Array:
        first = index * WARPS
        pl.when(index > 0)(threads.synchronize)
        _prepare(x, routes.valid, shared, options, route.start + first, route.count - first, head, block * width, width)
        threads.synchronize()
        turns = jnp.minimum(route.count - first, WARPS)
        return lax.fori_loop(jnp.int32(0), turns, functools.partial(advance, first), state)

    # A warp reads 64 bytes of each row, and the block's other warps what lies beside them.
    state = tile.read(pool, route.source, route.reads(pool), cache="" if before_ampere() else ".L2::256B")
    threads.keep_order()
    if held is not None:
        filled = held.filled[sequence, _shared_head(x, x.q, head)]
        state = lax.cond(filled > 0, lambda: tile.with_held(state, held, sequence, filled), lambda: state)
    lax.fori_loop(jnp.int32(0), lax.div(route.count + (WARPS - 1), jnp.int32(WARPS)), take_round, state)


def _prepare(
    x: Operands,
    validity: Ref | None,
    shared: SimpleNamespace,
    options: PoolOptions,
    first: Array,
    remaining: Array,
    head: Array,
    first_value: Array,
    width: int,
) -> None:
    """Warp n stages token `first + n`. A skipped token becomes one that leaves the state as it is."""
    token, exists = first + warp(), warp() < remaining
    keys, in_block = Channels.over_warp(x.q.shape[2]), Channels.over_warp(width)
    values = in_block._replace(start=first_value + in_block.start, size=x.v.shape[2])

    def read(ref: Any, channels: Channels, *index: Array) -> Array:
        if ref.ndim == len(index):
            return threads.load(ref, index, exists)
        return channels.read(ref, *index, mask=exists)

    by_key = {"q": x.q, "k": x.k, "read_key": x.read_key}
    found = {n: read(a, keys, token, _shared_head(x, a, head)) for n, a in by_key.items() if a is not None}
    found |= {n: read(a, values, token, head) for n, a in {"v": x.v, "beta": x.beta}.items() if a is not None}
    gate = read(x.gate, keys, token, head)
    valid = exists if validity is None else threads.load(validity, (token,), exists) != 0
    if isinstance(x.g, RawDecay):
        bias = 0.0 if x.g.dt_bias is None else read(x.g.dt_bias, keys, head)
        found["decay"] = raw_decay(gate + bias, read(x.g.a_log, keys, head), x.g.lower_bound)
    else:
        found["decay"] = threads.exp(gate)
    if options.qk_l2norm:
        found |= {name: unit_length(found[name]) for name in "qk"}
    for name, value in found.items():
        value = jnp.where(valid, value, jnp.float32(name == "decay"))
        threads.store(getattr(shared, name), (warp(), (in_block if name in ("v", "beta") else keys).padded), value)


def _shared_head(x: Operands, keys: Any, head: Array) -> Array:
    return lax.div(head, jnp.int32(x.v.shape[1] // keys.shape[1]))
