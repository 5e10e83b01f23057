"""The recurrence, token by token."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear._ops.linear.inputs import plain_tokens, starting_state
from lax_linear.pallas_kernels.operands import Operands, Options
from lax_linear.pallas_kernels.packing import Packing


def step(
    state: Array, q: Array, k: Array, v: Array, g: Array, beta: Array | None, read_key: Array | None = None
) -> tuple[Array, Array]:
    """One token, for states [...,K,V] and vectors [...,K or V]. Sums, not matmuls: no precision setting applies."""
    state = jnp.exp(g)[..., None] * state
    read_key = k if read_key is None else read_key
    u = v if beta is None else beta * (v - jnp.sum(state * read_key[..., None], -2))
    state = state + k[..., None] * u[..., None, :]
    return state, jnp.sum(state * q[..., None], -2)


def linear_attention(x: Operands, packing: Packing, options: Options) -> tuple[Array, Array]:
    def shared_state(states: Array, token: tuple) -> tuple[Array, Array]:
        starts_document, vectors = token
        return step(jnp.where(starts_document[:, None, None, None], 0.0, states), *vectors)

    def own_state(states: Array, token: tuple) -> tuple[Array, Array]:
        document, vectors = token
        state, o = step(states[document], *vectors)
        return states.at[document].set(state), o

    if packing.boundaries is None:
        body, where = shared_state, packing.starts(*x.q.shape[:2])
    else:
        assert packing.documents is not None
        body, where = own_state, packing.documents
    tokens = jax.tree.map(lambda a: a.swapaxes(0, 1), (where, plain_tokens(x, packing, options)))
    state, o = lax.scan(body, starting_state(x, packing), tokens)
    return packing.keep_valid(o.swapaxes(0, 1)).astype(x.v.dtype), state
