"""The second half of a SwiGLU MLP, whose activation is differentiated at the end of the product before it."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear._ops import backends
from lax_linear._ops.checks import at_most
from lax_linear._ops.dispatch import choose_implementation
from lax_linear._ops.sharding.shards import mesh_needs
from lax_linear.pallas_kernels.shard_map_compat import varying_alike

OP = "swiglu"
# cuBLAS spreads fewer tokens better over the card, and on a wider model its larger tiles gain more than fusing does.
LEAST_TOKENS, MOST_WIDTH = 4096, 2048


def choose(x: Array, weight: Array, requested: str | None) -> str:
    """`x` is the MLP's input, or any other array with its tokens and dtype."""
    if requested is None and (at_most(math.prod(x.shape[:-1]), LEAST_TOKENS - 1) or weight.shape[1] > MOST_WIDTH):
        return "xla"
    return choose_implementation(OP, requested, x, weight, needs=mesh_needs([x, weight]), warn=False)


def swiglu_product(gate_up: Array, weight: Array, implementation: str | None) -> Array:
    """`(silu(gate) · up) @ weight` in the dtype of `gate_up`, which has the two side by side."""
    name = choose(gate_up, weight, implementation)
    if not backends.is_kernel(name):
        return _plain(gate_up, weight)
    y = _with_kernel(*varying_alike((lax.collapse(gate_up, 0, -1), weight)), name)
    return y.reshape(*gate_up.shape[:-1], -1)


def _plain(gate_up: Array, weight: Array) -> Array:
    gate, up = jnp.split(gate_up, 2, -1)
    return jnp.dot(jax.nn.silu(gate) * up, weight.astype(gate_up.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _with_kernel(gate_up: Array, weight: Array, name: str) -> Array:
    return _plain(gate_up, weight)


def _backward(name: str, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    gate_up, weight = saved
    d_gate_up, hidden = backends.kernels(OP, name).gradients(gate_up, weight.astype(dy.dtype), dy)
    # In the weight's own dtype, so that cuBLAS can add it to the gradients of earlier micro-batches.
    d_weight = jnp.dot(hidden.T, dy, preferred_element_type=jnp.promote_types(dy.dtype, weight.dtype))
    return d_gate_up, d_weight.astype(weight.dtype)


_with_kernel.defvjp(lambda gate_up, weight, _: (_plain(gate_up, weight), (gate_up, weight)), _backward)
