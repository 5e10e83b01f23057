"""A layer's convolution and SiLU on a prompt, straight from its merged projection to q, k and v."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear._ops import backends
from lax_linear._ops.checks import at_most
from lax_linear._ops.conv import LEAST_TOKENS, causal_conv1d
from lax_linear._ops.conv_steps import plan_steps
from lax_linear._ops.derivatives import differentiable_as
from lax_linear._ops.dispatch import choose_implementation
from lax_linear._ops.sharding.shards import mesh_needs
from lax_linear.pallas_kernels.packing import Packing
from lax_linear.pallas_kernels.shard_map_compat import varying_alike

OP = "prompt_conv"


def prompt_conv(
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array,
    valid: Array | None,
    widths: tuple[int, ...],
    implementation: str | None,
) -> tuple[list[Array], Array]:
    """`causal_conv1d` with SiLU over the leading columns of `x`: its output in parts of `widths`, and its state."""
    if at_most(x.size, 0) or at_most(x.shape[1], LEAST_TOKENS - 1):
        return _plain(x, weight, bias, state, valid, widths, implementation)
    name = choose_implementation(OP, implementation, x, weight, needs=mesh_needs([x, weight]), warn=False)
    plain = functools.partial(_plain, widths=widths, name="xla" if backends.is_kernel(name) else implementation)
    fast = functools.partial(_with_kernel, widths=widths, name=name)
    call = differentiable_as(plain, fast) if backends.is_kernel(name) else plain
    return call(*varying_alike((x, weight, bias, state, valid)))


def _plain(
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array,
    valid: Array | None,
    widths: tuple[int, ...],
    name: str | None,
) -> tuple[list[Array], Array]:
    y, state = causal_conv1d(
        x[..., : sum(widths)], weight, bias, activation="silu", initial_state=state, mask=valid, implementation=name
    )
    return list(lax.split(y, widths, 2)), state


@functools.partial(jax.jit, static_argnames=("widths", "name"))
def _with_kernel(
    x: Array, weight: Array, bias: Array | None, state: Array, valid: Array | None, widths: tuple[int, ...], name: str
) -> tuple[list[Array], Array]:
    steps = plan_steps(x, Packing(valid), state.shape[1])
    inputs = steps.operands(x, weight.astype(jnp.float32), bias, state)
    columns = itertools.starmap(range, itertools.pairwise(itertools.accumulate(widths, initial=0)))
    parts = [backends.kernels(OP, name).forward(inputs, True, own) for own in columns]
    return parts, steps.final_state(inputs).astype(state.dtype)
