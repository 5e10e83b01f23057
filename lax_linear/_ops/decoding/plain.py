"""Decoding in plain JAX."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.export import is_symbolic_dim

from lax_linear._ops.checks import accumulator_dtype, at_most
from lax_linear._ops.linear.inputs import plain_tokens
from lax_linear._ops.linear.reference import step
from lax_linear.pallas_kernels import compat
from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.decoding import Held, PoolOptions, Routes
from lax_linear.pallas_kernels.operands import Operands
from lax_linear.pallas_kernels.packing import Packing
from lax_linear.pallas_kernels.target import current_target


def with_held(state: Array, held: Held | None) -> Array:
    """The true state [B,HV,K,V]."""
    if held is None:
        return state
    count = held.filled[:, :1, None, None]
    live = jnp.arange(held.keys.shape[2], dtype=jnp.int32)[None, None, :, None] < count
    keys, updates = (jnp.where(live, a, 0.0).astype(state.dtype) for a in (held.keys, held.updates))
    decay = jnp.where(count > 0, held.decay[..., None], 1.0).astype(state.dtype)
    return decay * state + jnp.einsum("bhlk,bhlv->bhkv", keys, updates, precision="highest")


def reference(x: Operands, routes: Routes, held: Held | None, options: PoolOptions) -> tuple[Array, Array | None]:
    """The outputs and the pool, after T turns whatever the lengths: a loop of fixed length has gradients."""
    tables = _with_defaults(routes, *x.q.shape[:2])
    everyone = jnp.arange(tables.starts.shape[0], dtype=jnp.int32)
    # A loop that XLA knows to run once is inlined, and then rounds differently from a longer one.
    return _advance(x, tables, held, options, everyone, max(x.q.shape[1], 2), _start(x, options))


def xla(x: Operands, routes: Routes, held: Held | None, options: PoolOptions) -> tuple[Array, Array | None]:
    """The same with no more turns than needed.

    A CPU takes one sequence at a time: its state stays in cache, and its rounding does not depend on the batch size.
    """
    tables = _with_defaults(routes, *x.q.shape[:2])
    counts, total = lax.optimization_barrier((tables.counts, jnp.int32(tables.counts.shape[0])))
    if current_target().platform != "cpu":
        everyone = jnp.arange(counts.shape[0], dtype=jnp.int32)
        return _advance(x, tables, held, options, everyone, counts.max(), _start(x, options))

    def in_turn(x: Operands, tables: Routes) -> tuple[Array, Any]:
        def one(n: Array, results: tuple[Array, Any]) -> tuple[Array, Any]:
            return _advance(x, tables, held, options, n[None], counts[n], results)

        return lax.fori_loop(jnp.int32(0), total, one, _start(x, options))

    pool: Any = x.state
    if compat.CPU_COPIES_BFLOAT16_UPDATES and options.writes and pool.dtype == jnp.bfloat16:
        return _on_named_slots(in_turn, x, tables)
    return in_turn(x, tables)


def _on_named_slots(
    run: Callable[[Operands, Routes], tuple[Array, Any]], x: Operands, routes: Any
) -> tuple[Array, Any]:
    """`run` on a small pool of the slots that are named. An elementwise pass, which is in place, puts them back."""
    pool: Any = x.state
    named = jnp.concatenate([routes.sources, routes.targets.ravel()])
    if is_symbolic_dim(named.size) or at_most(pool.shape[0], named.size):
        return run(x, routes)
    named = jnp.sort(named)

    def place(slots: Array) -> Array:
        found = jnp.searchsorted(named, slots).astype(jnp.int32)
        exists = (slots >= 0) & (slots < pool.shape[0])
        return jnp.where(exists & (named.at[found].get(mode="clip") == slots), found, -1)

    local = routes._replace(sources=place(routes.sources), targets=place(routes.targets))
    o, small = run(x._replace(state=pool.at[named].get(mode="clip")), local)
    places = place(jnp.arange(pool.shape[0], dtype=jnp.int32))
    new, old = (lax.bitcast_convert_type(a, jnp.uint16) for a in (small, pool))
    merged = jnp.where(places[:, None, None, None] >= 0, new.at[places].get(mode="clip"), old)
    return o, lax.bitcast_convert_type(merged, pool.dtype)


def _with_defaults(routes: Routes, batch: int, length: int) -> Any:
    each = jnp.arange(batch if routes.starts is None else routes.starts.shape[0], dtype=jnp.int32)
    sources = each if routes.sources is None else routes.sources
    defaults = each * length, jnp.full_like(each, length), sources, jnp.ones(batch * length, jnp.int32), sources
    return Routes._make(default if given is None else given for given, default in zip(routes, defaults, strict=True))


def _start(x: Operands, options: PoolOptions) -> tuple[Array, Array | None]:
    return jnp.zeros_like(x.v), x.state if options.writes else None


def _advance(
    x: Operands,
    routes: Any,
    held: Held | None,
    options: PoolOptions,
    sequences: Array,
    turns: Any,
    results: tuple[Array, Any],
) -> tuple[Array, Any]:
    """Add the outputs and writes of some sequences to `results`. In each turn, all take their next token."""
    flat, (outputs, pool) = x.with_flat_tokens(), results
    starts, counts, sources = routes.starts[sequences], routes.counts[sequences], routes.sources[sequences]

    def in_layout(states: Array) -> Array:
        return states.swapaxes(2, 3) if options.transposed else states

    def take_turn(turn: Array, carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        states, outputs, pool = carry
        token = jnp.where(jnp.int32(turn) < counts, starts + jnp.int32(turn), outputs.shape[0])
        valid = routes.valid.at[token].get(mode="fill", fill_value=0) != 0
        vectors = plain_tokens(_take(flat, token), Packing(valid[None]), options)
        states, o = step(states, *jax.tree.map(lambda a: a[0].astype(states.dtype), vectors))
        if pool is not None:
            if routes.targets.ndim == 1:
                slots = jnp.where(jnp.int32(turn) == counts - 1, routes.targets[sequences], -1)
            else:
                after = routes.targets.at[sequences, jnp.int32(turn)].get(mode="fill", fill_value=-1)
                slots = jnp.where(valid, after, -1)
            pool = pool.at[slots].set(in_layout(states).astype(pool.dtype), mode="drop", wrap_negative_indices=False)
        return states, outputs.at[token].set(o.astype(outputs.dtype), mode="drop"), pool

    source: Any = x.state if pool is None else pool
    states = source.at[sources].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    states = in_layout(states).astype(accumulator_dtype(x.q, source))
    states = with_held(states, jax.tree.map(lambda a: a[sequences], held))
    _, outputs, pool = lax.fori_loop(0, turns, take_turn, (states, outputs.reshape(flat.v.shape), pool))
    return outputs.reshape(x.v.shape), pool


def _take(flat: Operands, token: Array) -> Operands:
    """One row made of the given tokens."""

    def take(a: Array) -> Array:
        return a.at[token].get(mode="clip")[None]

    g = dataclasses.replace(flat.g, x=take(flat.g.x)) if isinstance(flat.g, RawDecay) else take(flat.g)
    return jax.tree.map(take, flat.without("g", "state"))._replace(g=g)
