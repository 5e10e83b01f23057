"""One token of a delta-rule layer in one launch, with the writes to its state deferred."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lax_linear._ops import backends
from lax_linear._ops.conv import causal_conv1d
from lax_linear._ops.decoding.plain import with_held
from lax_linear._ops.decoding.step_shards import step_per_shard
from lax_linear._ops.derivatives import differentiable_as
from lax_linear._ops.dispatch import choose_implementation
from lax_linear._ops.linear.api import linear_attention
from lax_linear._ops.norms import gated_rms_norm, rms_norm
from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.decoding import Columns, Held, StepInputs, StepMemory, StepOptions

# Writing the state once in L steps moves 1/L of it, and each step moves half of the L entries: 8 is near the least.
HELD_UPDATES = 8


def nothing_held(state_shape: tuple[int, ...], key_heads: int) -> Held:
    batch, heads, key_dim, value_dim = state_shape
    keys, updates = (jnp.zeros((batch, heads, HELD_UPDATES, size), jnp.float32) for size in (key_dim, value_dim))
    return Held(jnp.zeros((batch, key_heads), jnp.int32), keys, updates, jnp.zeros(state_shape[:3], jnp.float32))


def emptied(held: Held | None) -> Any:
    """`held` once its updates are in the state."""
    return None if held is None else held._replace(filled=jnp.zeros_like(held.filled))


def choose(state: Any, requested: str | None) -> str:
    """The implementation for a state of this shape and dtype."""
    return choose_implementation("decode_step", requested, state)


@functools.partial(jax.jit, static_argnames=("options", "name"))
def delta_step(x: StepInputs, memory: StepMemory, options: StepOptions, name: str) -> tuple[Array, StepMemory]:
    """The layer's gated output [B,HV,V], and its memory after the token."""
    plain = functools.partial(_op_by_op, options=options)
    if not backends.is_kernel(name):
        return plain(x, memory)
    fused = differentiable_as(plain, functools.partial(backends.kernels("decode_step", name).step, options=options))
    return step_per_shard(fused, x, memory)


def _op_by_op(x: StepInputs, memory: StepMemory, options: StepOptions) -> tuple[Array, StepMemory]:
    (batch, heads, key_dim, value_dim), key_heads = memory.state.shape, memory.held.filled.shape[1]
    shared: dict[str, Any] = {"mask": None if x.valid is None else x.valid[:, None], "implementation": "reference"}

    def take(columns: Columns, *shape: int) -> Array:
        return columns.array[:, columns.start :][:, : math.prod(shape)].reshape(batch, 1, *shape)

    qkv, conv = take(x.qkv, 2 * key_heads * key_dim + heads * value_dim), memory.conv
    if x.conv_weight is None:
        qkv = jax.nn.silu(qkv)
    else:
        qkv, after = causal_conv1d(qkv, x.conv_weight, x.conv_bias, activation="silu", initial_state=conv, **shared)
        conv = None if conv is None else after
    q, k = (take(Columns(qkv[:, 0], start), key_heads, key_dim) for start in (0, key_heads * key_dim))
    v = take(Columns(qkv[:, 0], 2 * key_heads * key_dim), heads, value_dim)
    g = RawDecay(take(x.decay, *x.dt_bias.shape), x.a_log, x.dt_bias, options.lower_bound)
    beta = options.beta_range * jax.nn.sigmoid(take(x.beta, heads).astype(jnp.float32))
    state = with_held(memory.state, memory.held)
    o, state = linear_attention(q, k, v, g, beta, initial_state=state, qk_l2norm=True, **shared)
    if x.gate is None or options.gate_activation is None:
        o = rms_norm(o, x.norm_weight, eps=options.norm_eps, implementation="xla")
    else:
        gate = take(x.gate, heads, value_dim)
        o = gated_rms_norm(
            o, gate, x.norm_weight, eps=options.norm_eps, activation=options.gate_activation, implementation="xla"
        )
    return o[:, 0], StepMemory(state, emptied(memory.held), conv)
