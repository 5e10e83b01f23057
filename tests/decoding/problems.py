"""Decoding problems, and a float64 loop in NumPy that judges them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from lax_linear._ops.decoding.step import nothing_held
from lax_linear.pallas_kernels import compat
from lax_linear.pallas_kernels.decoding import Columns, StepInputs, StepMemory
from tests.conftest import ON_GPU
from tests.linear.problems import make_inputs
from tests.support import runs_kernel

KERNELS = ("triton", "mosaic")
needs_mosaic = pytest.mark.skipif(not compat.MOSAIC_SUPPORTED, reason="the Mosaic kernels do not support this JAX")
TRITON = pytest.param("triton", marks=pytest.mark.skipif(not compat.pallas_backend("triton"), reason="needs Triton"))
MOSAIC = pytest.param("mosaic", marks=needs_mosaic)
# Where CI has no time to interpret both.
MOSAIC_AT_LEISURE = MOSAIC if ON_GPU else pytest.param("mosaic", marks=[needs_mosaic, pytest.mark.exhaustive])

every_implementation = pytest.mark.parametrize("implementation", ["reference", "xla", TRITON, MOSAIC])
fast_implementations = pytest.mark.parametrize("implementation", ["xla", TRITON, MOSAIC_AT_LEISURE])

_STATIC = ("implementation", "qk_l2norm", "state_layout")


def problem(gate="channel", beta="scalar", *, shape=(3, 4, 1, 2, 32, 16), dtype="float32", slots=None, seed=0):
    """The tokens and a pool, for `shape` = (B, T, H, HV, K, V)."""
    x = make_inputs(gate, beta is not None, shape=shape, dtype=dtype, states=slots, seed=seed)
    if beta == "channel":
        x["beta"] = np.random.default_rng(seed).uniform(0, 2, x["v"].shape).astype(np.float32)
    return x, x.pop("initial_state")


def tokens(x, rows=slice(None), times=slice(None)):
    def cut(a):
        if isinstance(a, ll.RawDecay):
            return ll.RawDecay(cut(a.x), a.a_log, a.dt_bias, a.lower_bound)
        return a if a.ndim == 1 else a[rows, times]

    return {name: cut(a) for name, a in x.items()}


_JITTED = {op: jax.jit(op, static_argnames=_STATIC) for op in (ll.decode, ll.verify)}


def step_problem(shape, per_channel=False, dtype="float32"):
    """The fused step's inputs and memory for (B, H, HV, K, V). All projections lie in one array."""
    batch, key_heads, heads, key_dim, value_dim = shape
    random, channels = np.random.default_rng(0), 2 * key_heads * key_dim + heads * value_dim

    def normal(*shape, dtype=dtype):
        return jax.numpy.asarray(random.standard_normal(shape), dtype)

    dt_bias = normal(heads, *[key_dim] * per_channel, dtype="float32") - 3
    *starts, width = np.cumsum([0, channels, dt_bias.size, heads, heads * value_dim]).tolist()
    projected, state = normal(batch, width), normal(batch, heads, key_dim, value_dim, dtype="float32")
    parameters = normal(4, channels), normal(channels), normal(heads, dtype="float32"), dt_bias, normal(value_dim)
    x = StepInputs(*(Columns(projected, start) for start in starts), None, *parameters)
    return x, StepMemory(state, nothing_held(state.shape, key_heads), normal(batch, 3, channels))


def _call(op, implementation, x, pool, **options):
    static = {name: options.pop(name) for name in _STATIC if name in options}
    arrays = x | {"state": pool} | {name: np.asarray(value) for name, value in options.items()}
    call = functools.partial(_JITTED[op], implementation=implementation, **static)
    assert runs_kernel(lambda a: call(**a), arrays, name="decode_tokens") == (implementation in KERNELS)
    return call(**arrays)


decode, verify = functools.partial(_call, ll.decode), functools.partial(_call, ll.verify)


def commit(pool, draft, accepted):
    return jax.jit(ll.commit)(pool, draft, jnp.asarray(accepted))


def _wide(a):
    return np.asarray(a).astype(np.float64)


def _log_decay(g, shape):
    if not isinstance(g, ll.RawDecay):
        g = _wide(g)
        return np.broadcast_to(g, shape)[..., None] if g.ndim < 4 else g
    biased = (_wide(g.x) + (0 if g.dt_bias is None else _wide(g.dt_bias))).reshape(*shape, -1)
    rate = np.exp(_wide(g.a_log))[:, None]
    return -rate * np.logaddexp(biased, 0) if g.lower_bound is None else g.lower_bound / (1 + np.exp(-rate * biased))


def truth(x, pool, slots=None, write_slots=None, mask=None, cu_seqlens=None, qk_l2norm=False):
    q, k, v, before = map(_wide, (x["q"], x["k"], x["v"], pool))
    if qk_l2norm:
        q, k = (a / np.sqrt((a * a).sum(-1, keepdims=True) + 1e-6) for a in (q, k))
    q, k, read = (np.repeat(a, v.shape[2] // a.shape[2], 2) for a in (q, k, _wide(x.get("read_key", k))))
    g = _log_decay(x.get("g", 0.0), v.shape[:3])
    if cu_seqlens is None:
        sequences = [[(row, t) for t in range(v.shape[1])] for row in range(len(v))]
    else:
        sequences = [[(0, t) for t in range(*cu_seqlens[n : n + 2])] for n in range(len(cu_seqlens) - 1)]
    slots = np.arange(len(sequences)) if slots is None else slots
    write_slots = np.asarray(slots if write_slots is None else write_slots)
    o, after = np.zeros_like(v), before.copy()
    for n, sequence in enumerate(sequences):
        state = before[slots[n]] if 0 <= slots[n] < len(before) else np.zeros_like(before[0])
        for t, at in enumerate(sequence):
            if mask is not None and not np.asarray(mask)[at]:
                continue
            state, u = np.exp(g[at])[..., None] * state, v[at]
            if "beta" in x:
                u = _wide(x["beta"][at]).reshape(len(u), -1) * (u - np.einsum("hkv,hk->hv", state, read[at]))
            state = state + np.einsum("hk,hv->hkv", k[at], u)
            o[at] = np.einsum("hkv,hk->hv", state, q[at]) / np.sqrt(q.shape[3])
            if 0 <= (slot := write_slots[n, t] if write_slots.ndim == 2 else write_slots[n]) < len(before):
                after[slot] = state
    return o, after
