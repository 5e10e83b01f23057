"""Each recurrence as its paper writes it, for one token of one sequence, and random inputs for it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import lax_linear as ll
from tests.linear.problems import _schedule, unit


class Paper(NamedTuple):
    op: Callable
    inputs: Callable  # from a source of normal [B,T,…] arrays and the sizes H, K and V
    zeros: Callable  # the first state, from one token
    step: Callable
    narrow: str  # the arguments that take the call's dtype


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def outer(k, v):
    return k[..., :, None] * v[..., None, :]


def read(state, q):
    return jnp.einsum("hkv,...hk->...hv", state, q)


def matrix_of_zeros(k, v, **_):
    return jnp.zeros((*v.shape[-2:-1], k.shape[-1], v.shape[-1]))


def per_value_head(a, v):
    return jnp.repeat(a, v.shape[-2] // a.shape[-2], -2)


def delta_product_inputs(normal, heads, key_dim, value_dim):
    q, k, v = unit(normal(heads, key_dim)), unit(normal(2, heads, key_dim)), normal(2, 2 * heads, value_dim)
    return {
        "q": q,
        "k": k,
        "v": v,
        "g": np.log(sigmoid(normal(2 * heads))) / 16,
        "beta": 2 * sigmoid(normal(2, 2 * heads)),
    }


def delta_product_step(state, q, k, v, g, beta):
    """A product of generalised Householder matrices."""
    state = jnp.exp(g)[:, None, None] * state
    for key, value, rate in zip(per_value_head(k, v), v, beta[..., None, None], strict=True):
        state = (jnp.eye(key.shape[1])[None] - rate * outer(key, key)) @ state + rate * outer(key, value)
    return state, read(state, per_value_head(q, v)) / np.sqrt(q.shape[1])


def rwkv7_inputs(normal, heads, key_dim, value_dim):
    removal, x = unit(normal(heads, key_dim)), {name: unit(normal(heads, key_dim)) for name in "rk"}
    x |= {"w": -np.exp(-0.5) * sigmoid(normal(heads, key_dim)), "v": normal(heads, value_dim)}
    return x | {"a": -removal, "b": removal * sigmoid(normal(heads, key_dim))}


def rwkv7_step(state, r, w, k, v, a, b):
    state = (jax.vmap(jnp.diag)(jnp.exp(w)) + outer(b, a)) @ state + outer(k, v)
    return state, read(state, r)


def mlstm_inputs(normal, heads, key_dim, value_dim):
    x = {name: normal(heads, key_dim) for name in "qk"}
    return x | {"v": normal(heads, value_dim), "i": normal(heads) - 1, "f": normal(heads) + 3}


def mlstm_step(state, q, k, v, i, f):
    """Without a stabiliser: float64 holds e^300 and its square."""
    forget, write, q = jax.nn.sigmoid(f)[:, None], jnp.exp(i)[:, None] * k, q / np.sqrt(q.shape[1])
    memory, normalizer = forget[..., None] * state[0] + outer(write, v), forget * state[1] + write
    return (memory, normalizer), read(memory, q) / jnp.maximum(jnp.abs((normalizer * q).sum(1, keepdims=True)), 1)


def mamba3_inputs(rank):
    def inputs(normal, heads, key_dim, value_dim):
        x = {name: unit(normal(*rank, heads, key_dim)) for name in "qk"} | {"v": normal(*rank, 2 * heads, value_dim)}
        x |= {"g": np.log(sigmoid(normal(2 * heads))) / 16, "dt": 0.1 + sigmoid(normal(2 * heads))}
        return x | {"trapezoid": sigmoid(normal(2 * heads)), "angles": normal(2 * heads, key_dim // 4)}

    return inputs


def mamba3_step(state, q, k, v, g, dt, trapezoid, angles=None):
    """The state is complex, and it is the state that turns."""

    def complex_pairs(a):
        a = per_value_head(a, v)
        return a[..., 0::2] + 1j * a[..., 1::2]

    phase = 0 * v[..., :0].reshape(len(g), 0) if angles is None else dt[:, None] * angles
    phase = jnp.pad(phase, ((0, 0), (0, k.shape[-1] // 2 - phase.shape[1])))
    transition, dt, trapezoid = jnp.exp(g)[:, None] * jnp.exp(-1j * phase), dt[:, None, None], trapezoid[:, None, None]
    drive = outer(complex_pairs(k), v).reshape(-1, *state[0].shape).sum(0)
    h = transition[..., None] * (state[0] + (1 - trapezoid) * dt * state[1]) + trapezoid * dt * drive
    return (h, drive), read(h, complex_pairs(q).conj()).real


def mamba3_zeros(k, v, **_):
    return (matrix_of_zeros(k[..., ::2], v) + 0j,) * 2


def mlstm_zeros(k, v, **_):
    return matrix_of_zeros(k, v), 0 * k


def without_angles(*sizes):
    """And with a key head for each value head, as the kernels get them after a rotation."""
    x = mamba3_inputs(())(*sizes)
    return {name: a.repeat(2, 2) if name in "qk" else a for name, a in x.items() if name != "angles"}


PAPERS = {
    "delta_product": Paper(ll.delta_product, delta_product_inputs, matrix_of_zeros, delta_product_step, "qkv"),
    "rwkv7": Paper(ll.rwkv7, rwkv7_inputs, matrix_of_zeros, rwkv7_step, "rkvab"),
    "mlstm": Paper(ll.mlstm, mlstm_inputs, mlstm_zeros, mlstm_step, "qkv"),
    "mamba3": Paper(ll.mamba3, mamba3_inputs(()), mamba3_zeros, mamba3_step, "qkv"),
    "mamba3_mimo": Paper(ll.mamba3, mamba3_inputs((3,)), mamba3_zeros, mamba3_step, "qkv"),
    "mamba3_unturned": Paper(ll.mamba3, without_angles, mamba3_zeros, mamba3_step, "qkv"),
}


def make_inputs(name, batch, length, sizes=(1, 16, 8), dtype="float32", seed=0):
    random, paper = np.random.default_rng(seed), PAPERS[name]
    x = paper.inputs(lambda *shape: random.standard_normal((batch, length, *shape)), *sizes)
    return {key: a.astype(jnp.dtype(dtype if key in list(paper.narrow) else "float32")) for key, a in x.items()}


def schedule(x, **packing):
    return _schedule({"q": x["k"]}, **packing)


def follow(name, x, states, schedule):
    """The outputs and states of a paper's recurrence. None stands for zeros."""
    paper, live = PAPERS[name], schedule[0]
    tokens = {key: a.reshape(-1, *a.shape[2:]) for key, a in x.items()}
    tokens = {key: jnp.where(live.reshape(-1, *[1] * (a.ndim - 1)), a, 0.0) for key, a in tokens.items()}
    if states is None:
        states = jax.vmap(lambda token: paper.zeros(**token))(jax.tree.map(lambda a: a[:, 0], x))

    def advance(states, item):
        token, live, reset, owner = item
        after, o = paper.step(jax.tree.map(lambda a: jnp.where(reset, 0, a[owner]), states), **token)
        states = jax.tree.map(lambda a, new: a.at[owner].set(jnp.where(live, new, a[owner])), states, after)
        return states, jnp.where(live, o, 0.0)

    states, o = jax.lax.scan(advance, states, (tokens, *schedule))
    return o.reshape(*x["k"].shape[:2], *o.shape[1:]), states
