"""Value channels never mix, so a head with more of them than the kernels hold runs as several heads of one group."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.operands import Operands

WIDEST = 128


def in_parts(run: Callable[[Operands], tuple[Array, Array]], x: Operands) -> tuple[Array, Array]:
    """`run(x)`, where `run` takes at most `WIDEST` value channels."""
    (batch, length, heads, value_dim), key_dim = x.v.shape, x.q.shape[3]
    if (parts := value_dim // WIDEST) <= 1:
        return run(x)

    def repeated(tree: object, axis: int) -> Array:
        return jax.tree.map(lambda a: jnp.repeat(a, parts, axis), tree)

    gate = repeated(x.gate, 2)
    g: Array | RawDecay = gate
    if isinstance(x.g, RawDecay):
        g = RawDecay(gate, repeated(x.g.a_log, 0), repeated(x.g.dt_bias, 0), x.g.lower_bound)
    state = x.state
    if state is not None:
        state = state.reshape(-1, key_dim, parts, WIDEST).swapaxes(1, 2).reshape(-1, heads * parts, key_dim, WIDEST)
    o, final = run(Operands(x.q, x.k, x.v.reshape(batch, length, -1, WIDEST), g, repeated(x.beta, 2), state))
    final = final.reshape(-1, parts, key_dim, WIDEST).swapaxes(1, 2)
    return o.reshape(x.v.shape), final.reshape(-1, heads, key_dim, value_dim)
