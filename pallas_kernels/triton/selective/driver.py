"""The selective scan's passes, on operands arranged for the kernels."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.decay import LOG2_E
from lax_linear.pallas_kernels.packing import Packing
from lax_linear.pallas_kernels.selective.driver import Passes
from lax_linear.pallas_kernels.selective.runs import CHANNELS, MOST_STATES, count_slots, cut_runs, flags, per_token
from lax_linear.pallas_kernels.selective_scan import ScanOperands
from lax_linear.pallas_kernels.target import Target
from lax_linear.pallas_kernels.triton.backend import unavailable
from lax_linear.pallas_kernels.triton.selective import tuning
from lax_linear.pallas_kernels.triton.selective.bwd import reverse_scan
from lax_linear.pallas_kernels.triton.selective.fwd import scan
from lax_linear.pallas_kernels.triton.selective.program import GROUP, Inputs, Settings
from lax_linear.pallas_kernels.triton.selective.split_sequence import incoming_states


def unsupported(p: ScanOperands, target: Target) -> str | None:
    return "the kernels have no float64" if jnp.float64 in (p.x.dtype, p.dt.dtype) else unavailable(target)


def _forward(p: ScanOperands, packing: Packing, softplus: bool, save: bool) -> tuple[Array, Array, Any]:
    (inputs, settings), runs = _arranged(p, packing, softplus), cut_runs(packing, p.x.shape, tuning.TUNING)
    slots = count_slots(packing, p.x.shape[0], p.x.shape[1], tuning.TUNING.chunk) if save else 0
    y, finals, saved = scan(inputs, runs, settings, incoming_states(inputs, runs, settings, _grouped(p.state)), slots)
    return y, _ungrouped(finals.reshape(p.state.shape[0], -1, *inputs.a.shape)[:, -1], p), saved


def _backward(
    p: ScanOperands, packing: Packing, softplus: bool, saved: Array, dy: Array, d_final: Array
) -> ScanOperands:
    (inputs, settings), runs = _arranged(p, packing, softplus), cut_runs(packing, p.x.shape, tuning.TUNING)
    g = reverse_scan(inputs, runs, settings, saved, dy, incoming_states(inputs, runs, settings, _grouped(d_final), dy))
    per_slot = g.shared.sum(0, jnp.float32).reshape(-1, MOST_STATES, 2, tuning.TUNING.chunk).transpose(2, 0, 3, 1)
    db, dc = per_token(per_slot, p.b.shape, packing, runs)
    dd, d_bias = (part.sum(0)[: p.x.shape[2]] for part in (g.d, g.dt_bias))
    d_state = _ungrouped(g.state.reshape(p.state.shape[0], -1, *inputs.a.shape)[:, 0], p)
    return ScanOperands(g.x, g.dt, _ungrouped(g.a.sum(0), p), db, dc, dd, d_bias, d_state)


selective_scan = Passes(_forward, _backward).selective_scan


def _arranged(p: ScanOperands, packing: Packing, softplus: bool) -> tuple[Inputs, Settings]:
    (batch, length, _), chunk = p.x.shape, tuning.TUNING.chunk
    ragged = packing.boundaries is not None or length % chunk != 0
    spare = (0, chunk if ragged else 0)
    b, c = (jnp.pad(v, ((0, 0), spare, (0, -v.shape[2] % GROUP))) for v in (p.b, p.c))
    d, dt_bias = (jnp.pad(v, (0, -v.size % CHANNELS)) for v in (p.d, p.dt_bias))
    valid, starts = (None if v is None else jnp.pad(v, ((0, 0), spare)) for v in flags(packing, batch, length))
    inputs = Inputs(p.x, p.dt, _grouped(p.a * LOG2_E), b, c, d, dt_bias, valid, starts)
    return inputs, Settings(softplus, tuning.TUNING, ragged)


def _grouped(states: Array) -> Array:
    """[…,C,N] as […,groups,C,4], padded."""
    *leading, channels, size = states.shape
    padded = jnp.pad(states, [(0, 0)] * len(leading) + [(0, -channels % CHANNELS), (0, -size % GROUP)])
    return padded.reshape(*padded.shape[:-1], -1, GROUP).swapaxes(-2, -3)


def _ungrouped(states: Array, p: ScanOperands) -> Array:
    joined = states.swapaxes(-2, -3).reshape(*states.shape[:-3], states.shape[-2], -1)
    return joined[..., : p.a.shape[0], : p.a.shape[1]]
