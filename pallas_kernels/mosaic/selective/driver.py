"""The selective scan's passes."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.launch import unavailable
from lax_linear.pallas_kernels.mosaic.selective import block
from lax_linear.pallas_kernels.mosaic.selective.bwd import reverse_scan
from lax_linear.pallas_kernels.mosaic.selective.fwd import scan
from lax_linear.pallas_kernels.mosaic.selective.split_sequence import incoming_states
from lax_linear.pallas_kernels.packing import Packing
from lax_linear.pallas_kernels.selective.driver import Passes
from lax_linear.pallas_kernels.selective.runs import count_slots, cut_runs, flags, per_token
from lax_linear.pallas_kernels.selective_scan import ScanOperands
from lax_linear.pallas_kernels.target import Target


def unsupported(p: ScanOperands, target: Target) -> str | None:
    if jnp.float64 in (p.x.dtype, p.dt.dtype):
        return "the kernels have no float64"
    return unavailable(target, "threads", p.x.dtype) or unavailable(target, "threads", p.dt.dtype)


def _forward(p: ScanOperands, packing: Packing, softplus: bool, save: bool) -> tuple[Array, Array, Any]:
    inputs = _inputs(p, packing, None)
    slots = count_slots(packing, p.x.shape[0], p.x.shape[1], block.TUNING.chunk) if save else 0
    y, finals, saved = scan(inputs, softplus, incoming_states(inputs, softplus, p.state), slots)
    return y, finals.reshape(p.state.shape[0], -1, *p.a.shape)[:, -1], saved


def _backward(
    p: ScanOperands, packing: Packing, softplus: bool, saved: Array, dy: Array, d_final: Array
) -> ScanOperands:
    inputs = _inputs(p, packing, dy)
    sum_dtype = jnp.bfloat16 if block.TUNING.narrow_sums and p.x.dtype == jnp.bfloat16 else jnp.float32
    d_final = incoming_states(inputs, softplus, d_final)
    g = reverse_scan(inputs, softplus, saved, d_final, sum_dtype)
    db, dc = per_token(g.per_slot(), p.b.shape, packing, inputs.runs)
    d_state = g.state.reshape(p.state.shape[0], -1, *p.a.shape)[:, 0]
    return ScanOperands(g.x, g.dt, g.a.sum(0), db, dc, g.d.sum((0, 1)), g.dt_bias.sum((0, 1)), d_state)


selective_scan = Passes(_forward, _backward).selective_scan


def _inputs(p: ScanOperands, packing: Packing, dy: Array | None) -> block.Inputs:
    (valid, starts), runs = flags(packing, *p.x.shape[:2]), cut_runs(packing, p.x.shape, block.TUNING)
    return block.Inputs(p.x, p.dt, dy, p.b, p.c, valid, starts, p.a, p.d, p.dt_bias, runs)
