"""Random linear-attention problems, and the float64 recurrence that judges every implementation."""

import contextlib
import dataclasses
import functools
import io

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from lax_linear.pallas_kernels.mosaic import launch as mosaic
from lax_linear.pallas_kernels.target import current_target
from tests.support import BOUNDS, assert_close

ON_GPU = jax.default_backend() == "gpu"

# Those that take any size and dtype.
CHUNKED = ["xla", "triton"]
IMPLEMENTATIONS = ["reference", *CHUNKED]

# The gate's kind and whether there is a beta.
OPS = {"simple_gla": ("scalar", False), "gdn": ("scalar", True), "gla": ("channel", False), "kda": ("channel", True)}


def make_inputs(gate, delta, *, shape=(1, 200, 1, 2, 32, 16), dtype="float32", states=None, seed=0):
    """The array arguments for `shape` = (B, T, H, HV, K, V). Gates of the kinds `raw_*` are a `RawDecay`."""
    batch, length, key_heads, heads, key_dim, value_dim = shape
    random = np.random.default_rng(seed)

    def normal(*size):
        return random.standard_normal(size).astype(np.float32)

    q, k = (unit(normal(batch, length, key_heads, key_dim)) for _ in range(2))
    tokens = (batch, length, heads)
    x = {"q": q, "k": k, "v": normal(*tokens, value_dim)}
    x = {name: a.astype(jnp.dtype(dtype)) for name, a in x.items()}
    x["initial_state"] = normal(states or batch, heads, key_dim, value_dim)
    if delta:
        x["beta"] = 1 / (1 + np.exp(-normal(*tokens)))
    if gate is not None:
        size = (heads,) if gate == "fixed" else (*tokens, key_dim) if "channel" in gate else tokens
        x["g"] = -np.logaddexp(0, normal(*size)) / 16
        if gate.startswith("raw"):
            bound = -5.0 if "bounded" in gate else None
            x["g"] = ll.RawDecay(normal(*size), normal(heads) / 2, normal(*size[2:]) - 3, bound)
    return x


def with_read_key(x, per_value_head=False, seed=3):
    """GDN-2's: the key under a gate for each channel."""
    k = x["k"].repeat(x["v"].shape[2] // x["k"].shape[2] if per_value_head else 1, 2)
    return x | {"read_key": (k * np.random.default_rng(seed).random(k.shape)).astype(k.dtype)}


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


def poisoned(x, mask):
    def poison(a):
        if isinstance(a, ll.RawDecay):
            return dataclasses.replace(a, x=poison(a.x))
        return np.where(mask.reshape(mask.shape + (1,) * (a.ndim - 2)), a, np.nan).astype(a.dtype)

    return {name: a if name == "initial_state" else poison(a) for name, a in x.items()}


def cotangents(x, seed=1):
    random = np.random.default_rng(seed)
    do, d_state = (random.standard_normal(x[name].shape).astype(x[name].dtype) for name in ("v", "initial_state"))
    return do, d_state


@functools.partial(jax.jit, static_argnames=("implementation", "qk_l2norm"))
def _differentiate(x, packing, cotangent, implementation, qk_l2norm):
    def call(x):
        return ll.linear_attention(**x, **packing, qk_l2norm=qk_l2norm, implementation=implementation)

    outputs, vjp = jax.vjp(call, x)
    return outputs, vjp(cotangent)[0]


def run(implementation, x, *, qk_l2norm=False, cotangent=None, **packing):
    """((o, state), gradients) from the library."""
    args = (x, packing, cotangent or cotangents(x))
    call = functools.partial(_differentiate, implementation=implementation, qk_l2norm=qk_l2norm)
    if implementation == "mosaic":
        skip_without_mosaic("tensor_cores")
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        result = jax.device_get(call(*args))
    assert "RACE DETECTED" not in printed.getvalue()
    if implementation in ("triton", "mosaic"):
        launch = "mpmd_map" if implementation == "mosaic" else "pallas_call"
        assert launch in _primitives(
            _differentiate.trace(*args, implementation=implementation, qk_l2norm=qk_l2norm).jaxpr
        )
    return result


def skip_without_mosaic(needs="hopper"):
    if reason := mosaic.unavailable(current_target(), needs):
        pytest.skip(reason)


def equations(jaxpr):
    for equation in jaxpr.eqns:
        yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from equations(inner)


def _primitives(jaxpr):
    return (equation.primitive.name for equation in equations(jaxpr))


def _schedule(x, mask=None, segment_ids=None, cu_seqlens=None):
    """For each token: whether it counts, whether it resets its state, and which state that is."""
    batch, length = x["q"].shape[:2]
    live = np.ones((batch, length), bool) if mask is None else np.array(mask, bool)
    resets = np.zeros((batch, length), bool)
    owner = np.repeat(np.arange(batch)[:, None], length, 1)
    if cu_seqlens is not None:
        live[0, cu_seqlens[-1] :] = False
        owner[0, : cu_seqlens[-1]] = np.repeat(np.arange(len(cu_seqlens) - 1), np.diff(cu_seqlens))
    for row in range(batch * (segment_ids is not None)):
        at = np.flatnonzero(live[row])
        resets[row, at[1:]] = np.diff(np.asarray(segment_ids)[row, at]) != 0
    return live.ravel(), resets.ravel(), owner.ravel()


def _recurrence(x, schedule, qk_l2norm):
    live = schedule[0]
    heads, key_dim = x["v"].shape[2], x["q"].shape[3]

    def flat(a):
        return jnp.where(live[:, None, None], a.reshape(live.size, a.shape[2], -1), 0.0)

    q, k, v = flat(x["q"]), flat(x["k"]), flat(x["v"])
    if qk_l2norm:
        q, k = (a / jnp.sqrt((a * a).sum(-1, keepdims=True) + 1e-6) for a in (q, k))
    read = flat(x["read_key"]) if "read_key" in x else k
    q, k, read = (a[:, np.arange(heads) // (heads // a.shape[1])] for a in (q, k, read))
    g = x.get("g", jnp.zeros(heads))
    if isinstance(g, ll.RawDecay):
        biased, rate = flat(g.x) + g.dt_bias.reshape(1, heads, -1), jnp.exp(g.a_log)[None, :, None]
        bound = g.lower_bound
        g = -rate * jnp.logaddexp(biased, 0.0) if bound is None else bound / (1 + jnp.exp(-rate * biased))
    else:
        g = flat(jnp.broadcast_to(g, x["v"].shape[:3]) if g.ndim == 1 else g)

    def step(states, token):
        q, k, read, v, g, beta, live, reset, owner = token
        state = jnp.where(reset, 0.0, states[owner]) * jnp.exp(g)[:, :, None]
        u = v if beta is None else beta * (v - jnp.einsum("hkv,hk->hv", state, read))
        state += jnp.einsum("hk,hv->hkv", k, u)
        o = jnp.einsum("hkv,hk->hv", state, q) / np.sqrt(key_dim)
        return states.at[owner].set(jnp.where(live, state, states[owner])), o

    beta = flat(x["beta"]) if "beta" in x else None
    states, o = jax.lax.scan(step, x["initial_state"], (q, k, read, v, g, beta, *schedule))
    return o.reshape(x["v"].shape), states


@functools.partial(jax.jit, static_argnames="qk_l2norm")
def _differentiate_recurrence(x, schedule, cotangent, qk_l2norm):
    outputs, vjp = jax.vjp(lambda x: _recurrence(x, schedule, qk_l2norm), x)
    return outputs, vjp(cotangent)[0]


def truth(x, *, qk_l2norm=False, cotangent=None, **packing):
    """((o, state), gradients) in float64 on the CPU, from the same rounded inputs. Shares no code with the library."""
    wide, cotangent = jax.tree.map(lambda a: np.asarray(a).astype(np.float64), (x, cotangent or cotangents(x)))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(_differentiate_recurrence(wide, _schedule(x, **packing), cotangent, qk_l2norm))


def check(implementation, x, **options):
    """Hold outputs, states and every gradient to the documented bounds; returns (got, want)."""
    got, want = run(implementation, x, **options), truth(x, **options)
    for result, expected, bound in zip(got, want, BOUNDS[x["q"].dtype.name], strict=True):
        assert_close(result, expected, bound)
    return got, want


def cases(default, ops=OPS, interpreted=()):
    """Parametrise over implementation, op and dtype; the (op, dtype) pairs outside `default` are exhaustive.

    Mosaic runs every op on a GPU. On a CPU, those in `interpreted` are slow and the rest exhaustive.
    """

    def marks(name, op, dtype):
        if name == "mosaic":
            return [] if ON_GPU else [pytest.mark.slow if op in interpreted else pytest.mark.exhaustive]
        return [] if (op, dtype) in default else [pytest.mark.exhaustive]

    params = [
        pytest.param(name, op, dtype, marks=[*marks(name, op, dtype), pytest.mark.xdist_group(f"{name}-{op}-{dtype}")])
        for name in (*IMPLEMENTATIONS, "mosaic")
        for op in ops
        for dtype in (["bfloat16"] if name == "mosaic" else ["float32", "bfloat16"])
    ]
    return pytest.mark.parametrize(("implementation", "op", "dtype"), params)


def shape_for(implementation, batch=1):
    """The usual shape. Mosaic needs wider heads, and its interpreter takes seconds for each of them."""
    if implementation != "mosaic":
        return (batch, 200, 1, 2, 32, 16)
    return (batch, 200, 2, 4, 128, 128) if ON_GPU else (batch, 200, 1, 2 * batch, 64, 64)
