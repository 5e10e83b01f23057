"""Check the arrays of a linear-attention call and bring them into one form."""

import dataclasses
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from lax_linear._ops.backends import Needs
from lax_linear._ops.checks import accumulator_dtype, as_array, check_rank, check_shape, concrete, float_array
from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.operands import L2NORM_EPS, Operands, Options
from lax_linear.pallas_kernels.packing import Packing

_ROUNDING = 1e-2  # leaves room for finite differences around 0


def checked_operands(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike | RawDecay | None,
    beta: ArrayLike | None,
    read_key: ArrayLike | None = None,
) -> Operands:
    """The operands, without a state. An absent or fixed decay becomes one per token."""
    q, k, v = float_array("q", q), float_array("k", k), float_array("v", v)
    check_rank("q", q, "B,T,H,K")
    check_shape("k", k, {"B,T,H,K": q.shape})
    check_rank("v", v, "B,T,HV,V")
    check_shape("v", v, {"B,T,HV,V": q.shape[:2] + v.shape[2:]})
    if 0 in q.shape[2:] + v.shape[2:]:
        raise ValueError(f"q and v need at least one head and one channel, got {list(q.shape)} and {list(v.shape)}")
    if v.shape[2] % q.shape[2]:
        raise ValueError(f"v has {v.shape[2]} heads, which is not a multiple of the {q.shape[2]} heads of q and k")
    if beta is not None:
        beta = float_array("beta", beta)
        check_shape("beta", beta, {"B,T,HV": v.shape[:3], "B,T,HV,V": v.shape})
    if read_key is not None:
        if beta is None:
            raise ValueError("read_key belongs to the delta rule, which needs beta: pass ones for a full step")
        read_key = float_array("read_key", read_key)
        check_shape("read_key", read_key, {"B,T,H,K": k.shape, "B,T,HV,K": (*v.shape[:3], k.shape[3])})
    dtype = common_dtype(q, k, v)
    gate = checked_gate(g, v.shape[:3], q.shape[3])
    return Operands(q.astype(dtype), k.astype(dtype), v.astype(dtype), gate, beta, None, read_key)


def common_dtype(*arrays: Array) -> Any:
    """Mixed dtypes are computed in float32."""
    return arrays[0].dtype if all(a.dtype == arrays[0].dtype for a in arrays) else accumulator_dtype(*arrays)


def needs_of(x: Operands) -> Needs:
    return {} if x.read_key is None else {"read_key": "its kernels take no read_key"}


def refuse_growth(g: ArrayLike | RawDecay | None, mask: ArrayLike | None, cu_seqlens: ArrayLike | None) -> None:
    """Catch a decay given in place of its log, where its values are known and every token counts."""
    if mask is not None or cu_seqlens is not None or g is None or isinstance(g, RawDecay):
        return
    largest = concrete(g.max(initial=0)) if isinstance(g, Array) and not isinstance(g, jax.core.Tracer) else concrete(g)
    if largest is not None and (largest := largest.astype(float).max(initial=0)) > _ROUNDING:
        raise ValueError(f"g is a log decay and must not be above 0, got {largest:.3g}: pass log(decay), or a RawDecay")


def checked_gate(g: ArrayLike | RawDecay | None, tokens: tuple[int, ...], key_dim: int) -> Array | RawDecay:
    per_token = {"B,T,HV": tokens, "B,T,HV,K": (*tokens, key_dim)}
    if g is None:
        return jnp.zeros(tokens, jnp.float32)
    if not isinstance(g, RawDecay):
        g = float_array("g", g)
        check_shape("g", g, {"HV": tokens[2:]} | per_token)
        return jnp.broadcast_to(g.astype(accumulator_dtype(g)), tokens) if g.ndim == 1 else g
    x, a_log = float_array("g.x", g.x), float_array("g.a_log", g.a_log)
    check_shape("g.x", x, per_token)
    check_shape("g.a_log", a_log, {"HV": tokens[2:]})
    dt_bias = None if g.dt_bias is None else float_array("g.dt_bias", g.dt_bias)
    if dt_bias is not None:
        check_shape("g.dt_bias", dt_bias, {"HV" if x.ndim == 3 else "HV,K": x.shape[2:]})
    bound = g.lower_bound
    if bound is not None and not (isinstance(bound, numbers.Real) and -math.inf < bound < 0):
        raise ValueError(f"g.lower_bound must be None or a finite negative Python number, got {bound!r}")
    return RawDecay(x, a_log, dt_bias, None if bound is None else float(bound))


def operand_axes(x: Operands, state: str) -> Any:
    """The axes of the operands for `per_shard`, given the state's."""
    raw: dict[str, Any] = {"x": "b.H", "a_log": "H", "dt_bias": "H"}
    axes = ("b.h", "b.h", "b.H", dataclasses.replace(x.g, **raw) if isinstance(x.g, RawDecay) else "b.H", "b.H", state)
    shared = x.read_key is not None and x.read_key.shape == x.k.shape
    return Operands._make((*axes, "b.h" if shared else "b.H", "b.H", "b.H", "b.H"))


def split_scale(scale: ArrayLike | None, key_dim: int) -> tuple[float, Array | None]:
    """The factor that implementations fold in, and a traced one to apply afterwards."""
    if scale is None:
        return key_dim**-0.5, None
    array = as_array("scale", scale)
    if array.ndim:
        raise ValueError(f"scale must be a scalar, got shape {list(array.shape)}")
    value = concrete(scale)
    return (1.0, array) if value is None else (float(value), None)


def log_decay(g: Array | RawDecay, packing: Packing) -> Array:
    """The log decay of each token: zero, and free of NaN in its gradient, where the token is skipped."""
    if isinstance(g, RawDecay):
        g = RawDecay(packing.keep_valid(g.x), g.a_log, g.dt_bias, g.lower_bound).log_decay()
    return packing.keep_valid(g)


def unit_vectors(a: Array) -> Array:
    """What `qk_l2norm` does."""
    return a * lax.rsqrt(jnp.sum(a * a, -1, keepdims=True) + L2NORM_EPS)


def plain_tokens(x: Operands, packing: Packing, options: Options) -> tuple[Array, Array, Array, Array, Any, Any]:
    """q, k, v, g, beta and read_key as the recurrence sees them: [B,T,HV,·] in float32, normalised, scaled and masked.

    The last two are None where the call has none.
    """
    dtype = accumulator_dtype(x.q)
    q, k, v = (packing.keep_valid(a).astype(dtype) for a in (x.q, x.k, x.v))
    if options.qk_l2norm:
        q, k = unit_vectors(q), unit_vectors(k)
    q, k = (jnp.repeat(a, v.shape[2] // a.shape[2], 2) for a in (q * options.scale, k))

    def with_channels(a: Array) -> Array:
        return (a if a.ndim == 4 else a[..., None]).astype(dtype)

    beta = None if x.beta is None else with_channels(packing.keep_valid(x.beta))
    read_key = x.read_key
    if read_key is not None:
        read_key = jnp.repeat(packing.keep_valid(read_key).astype(dtype), v.shape[2] // read_key.shape[2], 2)
    return q, k, v, with_channels(log_decay(x.g, packing)), beta, read_key


def starting_state(x: Operands, packing: Packing) -> Array:
    if x.state is not None:
        return x.state
    shape = (packing.num_states(x.q.shape[0]), x.v.shape[2], x.q.shape[3], x.v.shape[3])
    return jnp.zeros_like(x.v, accumulator_dtype(x.q), shape=shape)
