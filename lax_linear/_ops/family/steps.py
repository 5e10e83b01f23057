"""Recurrences that take several steps of `linear_attention` for each token."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from lax_linear._ops.checks import (
    accumulator_dtype,
    as_array,
    check_rank,
    check_shape,
    concrete,
    float_array,
    saturated,
)
from lax_linear._ops.linear.api import attend, linear_attention, takes_value_key
from lax_linear._ops.linear.inputs import checked_gate, common_dtype, log_decay, refuse_growth
from lax_linear._ops.packing import run_ids
from lax_linear._ops.sharding.sequence import count_pieces, describe_tokens
from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.operands import Operands
from lax_linear.pallas_kernels.packing import Packing

# w's gradient is a difference of terms that are e^−w times as large. RWKV-7 itself stays above −0.61.
RWKV7_MIN_LOG_DECAY = -2.0


def delta_product(
    q: ArrayLike, k: ArrayLike, v: ArrayLike, g: ArrayLike | RawDecay | None, beta: ArrayLike, **options: Any
) -> tuple[Array, Array]:
    """Gated DeltaProduct (arXiv:2502.10297): each token decays the state once, then takes n steps of the delta rule.

    ::

        S ← diag(exp(g_t)) S
        S ← S + beta_tj k_tj (v_tj − Sᵀ k_tj)ᵀ    for j = 1…n
        o_t = scale · Sᵀ q_t

    It costs what `linear_attention` does on n·T tokens.

    Args:
        q: [B,T,H,K].
        k, v, beta: [B,T,n,H,K], [B,T,n,HV,V] and [B,T,n,HV].
        g, options: as in `linear_attention`.

    Returns:
        The output [B,T,HV,V] and the final state.

    Example:
        >>> q, k = jnp.ones((1, 1, 1, 1)), jnp.ones((1, 1, 2, 1, 1))
        >>> ll.delta_product(q, k, k, None, jnp.full((1, 1, 2, 1), 0.5))[0].item()  # two halves of the way to v
        0.75
    """
    q, k, v, beta = (float_array(name, a) for name, a in (("q", q), ("k", k), ("v", v), ("beta", beta)))
    check_rank("q", q, "B,T,H,K")
    check_rank("v", v, "B,T,n,HV,V")
    (batch, length, _, key_dim), steps = q.shape, max(v.shape[2], 1)
    check_shape("v", v, {"B,T,n,HV,V": (batch, length, steps, *v.shape[3:])})
    check_shape("k", k, {"B,T,n,H,K": (batch, length, steps, *q.shape[2:])})
    check_shape("beta", beta, {"B,T,n,HV": v.shape[:4]})
    gate = checked_gate(g, (batch, length, v.shape[3]), key_dim)
    refuse_growth(g, options.get("mask"), options.get("cu_seqlens"))
    gate = log_decay(gate, token_packing(q, options))
    tokens = at_step(q, steps - 1, steps), k, v, at_step(gate, 0, steps), beta
    o, state = linear_attention(*map(as_tokens, tokens), **for_steps(options, length, steps))
    return last_step(o, steps), state


def rwkv7(
    r: ArrayLike, w: ArrayLike, k: ArrayLike, v: ArrayLike, a: ArrayLike, b: ArrayLike, **options: Any
) -> tuple[Array, Array]:
    """RWKV-7 (arXiv:2503.14456): a transition that is diagonal plus rank one.

    ::

        S ← diag(exp(w_t)) S + b_t (Sᵀ a_t)ᵀ + k_t v_tᵀ
        o_t = scale · Sᵀ r_t

    It costs what `kda` does on 2·T tokens.

    Args:
        r, k, a, b: [B,T,H,K]. In RWKV-7, a is minus a unit vector, and b is that vector times a rate in (0, 1).
        w: [B,T,H,K], the log decay, from −2 to 0; RWKV-7's is above −0.61. A lower one is an error, or NaN if traced.
        v: [B,T,H,V].
        options: as in `linear_attention`, without `qk_l2norm` and `read_key`. `scale` defaults to 1.

    Returns:
        The output, with `v`'s shape and dtype, and the final state.

    Example:
        >>> ones = jnp.ones((1, 3, 1, 1))
        >>> ll.rwkv7(ones, 0 * ones, ones, ones, -ones, ones / 2)[0].ravel().tolist()
        [1.0, 1.5, 1.75]
    """
    refuse_options("rwkv7", options, "qk_l2norm", "read_key")
    r, w, k, v, a, b = map(float_array, "rwkvab", (r, w, k, v, a, b))
    check_rank("r", r, "B,T,H,K")
    check_rank("v", v, "B,T,H,V")
    check_shape("v", v, {"B,T,H,V": (*r.shape[:3], v.shape[3])})
    for name, like_r in zip("wkab", (w, k, a, b), strict=True):
        check_shape(name, like_r, {"B,T,H,K": r.shape})
    packing, dtype, wide = token_packing(r, options), common_dtype(r, k, v, b), accumulator_dtype(r, w, a)
    options = options | ({"scale": 1.0} if options.get("scale") is None else {})
    beta = _within_limit(packing.keep_valid(w)).astype(wide)
    x = Operands(r.astype(dtype), b.astype(dtype), v.astype(dtype), w, beta, None, a, value_key=k.astype(dtype))
    if options.get("sequence_axis") is None and takes_value_key(x, options.get("implementation")):
        o, state = attend(x, **options)
        return o.astype(v.dtype), state
    # The first step decays, and reads what the state was before that. The second writes k vᵀ.
    w, a = (packing.keep_valid(array).astype(wide) for array in (w, a))
    read_key, keys = as_tokens(at_step(-a * jnp.exp(-w), 0, 2)), jnp.stack([x.k, k.astype(dtype)], 2)
    tokens = at_step(x.q, 1, 2), keys, at_step(v, 1, 2), at_step(w, 0, 2), jnp.stack([beta, beta], 2)
    o, state = linear_attention(*map(as_tokens, tokens), read_key=read_key, **for_steps(options, r.shape[1], 2))
    return last_step(o, 2), state


def _within_limit(w: Array) -> Array:
    """[B,T,H]: ones, or NaN where a traced decay is too strong."""
    if concrete(least := w.min(initial=0)) is not None and (least < RWKV7_MIN_LOG_DECAY or w.max(initial=0) > 0):
        raise ValueError(
            f"w is a log decay and must be from {RWKV7_MIN_LOG_DECAY:g} to 0, got {least:.3g} to {w.max():.3g}: "
            "RWKV-7 has w = -exp(-0.5)·sigmoid(x). For stronger decays, use kda with a read_key"
        )
    return jnp.where(jnp.any(w < RWKV7_MIN_LOG_DECAY, 3), jnp.nan, 1.0)


def refuse_options(op: str, options: dict[str, Any], *names: str) -> None:
    for name in names:
        if options.get(name) is not None and options[name] is not False:
            raise TypeError(f"{op} takes no {name}")
        options.pop(name, None)


def token_packing(q: Array, options: dict[str, Any]) -> Packing:
    """Checks the packing against the tokens of `q`, so that errors speak of tokens and not of steps."""
    forms = (options.get(name) for name in ("mask", "segment_ids", "cu_seqlens"))
    return describe_tokens(options.get("sequence_axis"), q.shape, *forms)[0]


def for_steps(options: dict[str, Any], length: int, steps: int) -> dict[str, Any]:
    """`linear_attention`'s options for `length` tokens, with their checked packing counting steps."""
    options = dict(options)
    if steps == 1:
        return options
    for name, convert in (("mask", as_array), ("segment_ids", run_ids)):
        if options.get(name) is not None:
            options[name] = jnp.repeat(convert(name, options[name]), steps, 1)
    if (boundaries := options.get("cu_seqlens")) is not None:
        axis = options.get("sequence_axis")
        beyond = length * (1 if axis is None else count_pieces(axis)) + 1  # A bad boundary must not wrap into range.
        known = concrete(boundaries)
        options["cu_seqlens"] = steps * (
            saturated("cu_seqlens", boundaries).clip(-1, beyond) if known is None else known.astype(int)
        )
    return options


def at_step(a: Array, step: int, steps: int) -> Array:
    """[B,T,…] to [B,T,steps,…], with zeros at the other steps."""
    return jnp.pad(a[:, :, None], [(0, 0), (0, 0), (step, steps - 1 - step), *[(0, 0)] * (a.ndim - 2)])


def as_tokens(a: Array) -> Array:
    """[B,T,steps,…] to [B,T·steps,…]."""
    return lax.collapse(a, 1, 3)


def by_step(a: Array, steps: int) -> Array:
    return a.reshape(a.shape[0], a.shape[1] // steps, steps, *a.shape[2:])


def last_step(a: Array, steps: int) -> Array:
    return a if steps == 1 else lax.index_in_dim(by_step(a, steps), steps - 1, 2, keepdims=False)
