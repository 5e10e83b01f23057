"""`linear_attention` and its named forms."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from lax_linear._ops import backends
from lax_linear._ops.checks import accumulator_dtype, check_rank, check_shape, float_array
from lax_linear._ops.dispatch import choose_implementation
from lax_linear._ops.linear import chunked, kernels, parallel, reference
from lax_linear._ops.linear.inputs import (
    checked_operands,
    log_decay,
    needs_of,
    operand_axes,
    refuse_growth,
    split_scale,
    starting_state,
)
from lax_linear._ops.packing import PACKING_AXES
from lax_linear._ops.refusal import marked, spoiled
from lax_linear._ops.sharding.sequence import bad_packing, describe_tokens
from lax_linear._ops.sharding.shards import per_shard
from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.operands import Operands, Options
from lax_linear.pallas_kernels.packing import Packing


def linear_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike | RawDecay | None = None,
    beta: ArrayLike | None = None,
    *,
    read_key: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    qk_l2norm: bool = False,
    sequence_axis: Hashable | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Gated linear attention, with or without the delta rule.

    Per value head, with a float32 state S of shape [K,V]::

        S ← diag(exp(g_t)) S
        u = v_t, or with beta: u = beta_t ⊙ (v_t − Sᵀ read_key_t)
        S ← S + k_t uᵀ
        o_t = scale · Sᵀ q_t

    Args:
        q, k: [B,T,H,K], in bfloat16, float16 or float32.
        v: [B,T,HV,V]. Value head j reads key head `j // (HV/H)`.
        g: the log decay, ≤ 0: None, [HV], [B,T,HV], [B,T,HV,K] or a `RawDecay`. `-inf` forgets everything.
        beta: [B,T,HV] in [0, 2], or [B,T,HV,V] (reference only). The delta rule diverges unless beta·‖k‖² ≤ 2.
        read_key: [B,T,H,K] or [B,T,HV,K], with which the delta rule reads the state. Defaults to k, and needs beta.
            `qk_l2norm` leaves it alone.
        scale: defaults to K^-1/2.
        initial_state: [B,HV,K,V], or [N,HV,K,V] with `cu_seqlens`. Defaults to zeros.
        mask: [B,T], boolean or 0/1. A false token is skipped as if deleted; its output and gradients are zero.
        segment_ids: [B,T]. The state resets where the id changes. `initial_state` goes to a row's first
            document, and the returned state is its last one's.
        cu_seqlens: [N+1] boundaries of N documents in a batch of 1, each with its own initial and final state.
            Tokens past the last boundary count as masked.
        qk_l2norm: normalise q and k to unit length first.
        sequence_axis: the axis of the enclosing `shard_map` that T is split over. `cu_seqlens` and both states are
            then those of the whole sequence, and the same on every device.
        implementation: "reference", "xla" or a kernel backend; None picks the fastest for the call and device.

    Returns:
        The output, with `v`'s shape and dtype, and the final state in float32.

    Example:
        >>> import jax.numpy as jnp, lax_linear as ll
        >>> ones = jnp.ones((1, 3, 1, 1))
        >>> o, state = ll.linear_attention(ones, ones, ones, g=jnp.log(jnp.array([0.5])))
        >>> [round(x, 2) for x in o.ravel().tolist()]
        [1.0, 1.5, 1.75]
    """
    x = checked_operands(q, k, v, g, beta, read_key)
    refuse_growth(g, mask, cu_seqlens)
    o, state = attend(x, scale, initial_state, mask, segment_ids, cu_seqlens, qk_l2norm, sequence_axis, implementation)
    return o.astype(jax.dtypes.canonicalize_dtype(getattr(v, "dtype", x.v.dtype))), state


def attend(
    x: Operands,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    qk_l2norm: bool = False,
    sequence_axis: Hashable | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """`linear_attention` on checked operands. A traced `scale` leaves the output in float32."""
    batch, _, _, key_dim = x.q.shape
    packing, piece = describe_tokens(sequence_axis, x.q.shape, mask, segment_ids, cu_seqlens)
    if piece is not None and x.beta is not None and x.beta.ndim == 4:
        raise NotImplementedError(f"sequence_axis needs a beta of shape [B,T,HV], got {list(x.beta.shape)}")
    if initial_state is not None:
        state = float_array("initial_state", initial_state)
        shape = (packing.num_states(batch), x.v.shape[2], key_dim, x.v.shape[3])
        check_shape("initial_state", state, {"B,HV,K,V" if cu_seqlens is None else "N,HV,K,V": shape})
        x = x._replace(state=state.astype(accumulator_dtype(x.q)))
    static_scale, traced_scale = split_scale(scale, key_dim)
    name = _choose(x, implementation)
    run = functools.partial(_run, packing=packing, options=Options(static_scale, bool(qk_l2norm)), name=name)
    refused = bad_packing(sequence_axis, x.q.shape[1], mask, cu_seqlens)
    x = x._replace(beta=spoiled(x.beta, refused))
    o, state = run(x) if piece is None else parallel.linear_attention(run, x, piece)
    if not backends.is_kernel(name):
        o, state = spoiled((o, state), refused)
    else:
        o, state = marked(o, refused) if x.beta is None else o, marked(state, refused, axes=2)
    if traced_scale is not None:
        o = o.astype(state.dtype) * traced_scale.astype(state.dtype)
    return o, state


def takes_kernel(x: Operands, implementation: str | None) -> bool:
    return backends.is_kernel(_choose(x, implementation))


def takes_weights(x: Operands, implementation: str | None) -> bool:
    """Whether the implementation that would run `x` can apply `TokenWeights` to it."""
    name, op = _choose(x, implementation), "linear_attention"
    return backends.can(op, name, "token_weights") and backends.kernels(op, name).takes_weights(x)


def takes_value_key(x: Operands, implementation: str | None) -> bool:
    """Whether the implementation that would run `x` can apply its value key."""
    name, op = _choose(x, implementation), "linear_attention"
    return backends.can(op, name, "value_key") and backends.kernels(op, name).takes_value_key(x)


def _choose(x: Operands, requested: str | None) -> str:
    if x.beta is not None and x.beta.ndim == 4:
        if requested in backends.IMPLEMENTATIONS and requested != "reference":
            raise NotImplementedError(
                f"linear_attention cannot run with implementation={requested!r}: "
                "a beta per value channel needs implementation='reference', or decode"
            )
        requested = requested or "reference"
    return choose_implementation("linear_attention", requested, x, needs=needs_of(x))


@functools.partial(jax.jit, static_argnames=("options", "name"))
def _run(x: Operands, packing: Packing, options: Options, name: str) -> tuple[Array, Array]:
    state = "bH" if packing.boundaries is None else ".H"
    local = functools.partial(_on_one_device, options=options, name=name)
    axes, opaque = (operand_axes(x, state), PACKING_AXES), backends.is_kernel(name)
    return checkpoint_name(per_shard(local, (x, packing), axes, ("b.H", state), opaque=opaque), kernels.RESIDUALS)


def _on_one_device(x: Operands, packing: Packing, options: Options, name: str) -> tuple[Array, Array]:
    if x.v.size == 0:
        return jnp.zeros_like(x.v), starting_state(x, packing)
    if x.read_key is not None and not x.per_channel and backends.is_kernel(name):
        # Only the passes for a gate per channel keep the key that reads apart from the one that writes.
        x = x._replace(g=jnp.repeat(log_decay(x.g, packing)[..., None], x.k.shape[3], 3))
    if not x.per_channel and not backends.can("linear_attention", name, "raw_head_decay"):
        x = x._replace(g=log_decay(x.g, packing))
    if backends.is_kernel(name):
        return kernels.linear_attention(x, packing, options, name)
    return {"reference": reference, "xla": chunked}[name].linear_attention(x, packing, options)


def retention(q: ArrayLike, k: ArrayLike, v: ArrayLike, **options: Any) -> tuple[Array, Array]:
    """RetNet: `linear_attention` in which value head h decays by 1 − 2^(−5−h) per token."""
    v = float_array("v", v)
    check_rank("v", v, "B,T,HV,V")
    return linear_attention(q, k, v, retention_decay(v.shape[2], accumulator_dtype(v)), None, **options)


def retention_decay(heads: int, dtype: Any) -> Array:
    return jnp.asarray(np.log1p(-np.exp2(-5.0 - np.arange(heads))), dtype)


def gla(q: ArrayLike, k: ArrayLike, v: ArrayLike, g: ArrayLike | RawDecay, **options: Any) -> tuple[Array, Array]:
    """Gated linear attention: `linear_attention` with a log decay per key channel, or per head (simple GLA)."""
    return linear_attention(q, k, v, _required("g", g), None, **options)


def gated_delta_rule(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, g: ArrayLike | RawDecay | None, beta: ArrayLike, **options: Any
) -> tuple[Array, Array]:
    """Gated DeltaNet: `linear_attention` with the delta rule and a log decay per head, [B,T,HV]."""
    return linear_attention(q, k, v, g, _required("beta", beta), **options)


def kda(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, g: ArrayLike | RawDecay, beta: ArrayLike, **options: Any
) -> tuple[Array, Array]:
    """Kimi Delta Attention: `linear_attention` with the delta rule and a log decay per key channel, [B,T,HV,K]."""
    return linear_attention(q, k, v, _required("g", g), _required("beta", beta), **options)


def _required(name: str, value: Any) -> Any:
    if value is None:
        raise TypeError(f"{name} must be an array, got None; linear_attention takes any combination of g and beta")
    return value
