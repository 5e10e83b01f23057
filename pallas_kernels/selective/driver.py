"""Mamba's selective scan (Gu and Dao, arXiv:2312.00752), differentiable, with Δ = softplus(dt + dt_bias):

    h_t = e^(Δ_t·a)·h_{t−1} + Δ_t·x_t·b_t
    y_t = Σ c_t·h_t + d·x_t

The backward pass recomputes the states, a chunk at a time:

    dh_t = dy_t·c_t + e^(Δ_{t+1}·a)·dh_{t+1},  w_t = dh_t·e^(Δ_t·a)·h_{t−1}
    dx_t = Δ_t·Σ dh_t·b_t + d·dy_t,  dΔ_t = Σ (x_t·dh_t·b_t + w_t·a)     sums over the states
    db_t = Σ Δ_t·x_t·dh_t,  dc_t = Σ dy_t·h_t                            over the channels
    da = Σ Δ_t·w_t,  dd = Σ dy_t·x_t                                     over the tokens

So that the pieces of a row all run at once (Martin and Cundy, arXiv:1709.04057), each is first summarised:

    h_end = e^(a·ΣΔ)·h_start + offset, where the offset is what a scan from zero ends with
"""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from lax_linear.pallas_kernels.decay import LOG2_E
from lax_linear.pallas_kernels.packing import Packing
from lax_linear.pallas_kernels.selective.runs import MOST_STATES
from lax_linear.pallas_kernels.selective_scan import RESIDUALS, ScanOperands


class Passes(NamedTuple):
    """A backend's kernels, for up to 16 states. Both take the operands, the packing and whether to use softplus."""

    forward: Callable[..., tuple[Array, Array, Any]]  # and whether to save: y, the final state and what was saved
    backward: Callable[..., ScanOperands]  # and what was saved, dy and the final state's gradient

    def selective_scan(self, p: ScanOperands, packing: Packing, softplus: bool) -> tuple[Array, Array]:
        if p.a.shape[1] <= MOST_STATES:
            return _scan(self, softplus, p, packing)
        # The states of a channel do not interact, so those that overflow the registers get further scans.
        y = jnp.zeros_like(p.x, jnp.float32)
        states: list[Array] = []
        for first in range(0, p.a.shape[1], MOST_STATES):
            a, b, c, state = (v[..., first : first + MOST_STATES] for v in (p.a, p.b, p.c, p.state))
            part = p._replace(a=a, b=b, c=c, d=jnp.zeros_like(p.d) if first else p.d, state=state)
            output, state = _scan(self, softplus, part, packing)
            y, states = y + output.astype(jnp.float32), [*states, state]
        return y.astype(p.x.dtype), jnp.concatenate(states, -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _scan(passes: Passes, softplus: bool, p: ScanOperands, packing: Packing) -> tuple[Array, Array]:
    return passes.forward(p, packing, softplus, False)[:2]


def _forward(passes: Passes, softplus: bool, p: ScanOperands, packing: Packing) -> tuple[Any, Any]:
    y, state, saved = passes.forward(p, packing, softplus, True)
    return (y, state), (p, packing, checkpoint_name(saved, RESIDUALS))


def _backward(passes: Passes, softplus: bool, residuals: Any, cotangents: Any) -> tuple[ScanOperands, None]:
    p, packing, saved = residuals
    return passes.backward(p, packing, softplus, saved, *cotangents), None


_scan.defvjp(_forward, _backward)


def softplus_and_slope(math: ModuleType, x: Array) -> tuple[Array, Array]:
    """By a backend's single instructions."""
    e = math.exp2(-LOG2_E * jnp.abs(x))
    # The logarithm's error is absolute, so the small steps that Mamba starts with need the series.
    series = e * math.fma(e, math.fma(e, math.fma(e, -1 / 4, 1 / 3), -1 / 2), 1.0)
    log1p = jnp.where(e < 1 / 24, series, math.log2(1 + e) * (1 / LOG2_E))
    return jnp.where(x > 0, x, 0.0) + log1p, jnp.where(x > 0, 1.0, e) * math.reciprocal(1 + e)


def through_piece(state: Array, decay: Array, offset: Array) -> Array:
    """A decay of 0 is a reset, which must stop infinities too."""
    return jnp.where(decay == 0, 0.0, state * decay) + offset
