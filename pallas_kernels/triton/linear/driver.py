"""Linear attention on Triton: `unsupported`, `forward` and `backward`."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.operands import Operands, Options, across_unit_vectors
from lax_linear.pallas_kernels.packing import Packing
from lax_linear.pallas_kernels.records import given
from lax_linear.pallas_kernels.residuals import shardable
from lax_linear.pallas_kernels.split_sequence import count_pieces, diagonal_transitions, incoming_states
from lax_linear.pallas_kernels.target import Target
from lax_linear.pallas_kernels.triton.backend import unavailable
from lax_linear.pallas_kernels.triton.linear.bwd_intra import ScanResults, bwd_intra
from lax_linear.pallas_kernels.triton.linear.bwd_state import bwd_state
from lax_linear.pallas_kernels.triton.linear.fwd_intra import IntraChunk, fwd_intra
from lax_linear.pallas_kernels.triton.linear.fwd_state import fwd_state
from lax_linear.pallas_kernels.triton.linear.plan import Plan, make_plan
from lax_linear.pallas_kernels.triton.linear.varlen import VarlenTables, varlen_tables

MAX_CHANNELS = 512


class Residuals(NamedTuple):
    intra: IntraChunk
    states: Array
    updates: Array | None
    transition: Array | None  # of each piece, if rows were cut


def unsupported(x: Operands, target: Target) -> str | None:
    if reason := unavailable(target):
        return reason
    if x.q.dtype == jnp.float64:
        return "the kernels do not compute in float64"
    if max(x.q.shape[3], x.v.shape[3]) > MAX_CHANNELS:
        return f"K = {x.q.shape[3]} and V = {x.v.shape[3]} must both be at most {MAX_CHANNELS}"
    if x.q.shape[0] * x.q.shape[1] >= 2**30:
        return "B·T must be below 2^30"
    return None


def forward(
    x: Operands, packing: Packing, options: Options, *, for_gradients: bool
) -> tuple[Array, Array, Residuals | None]:
    plan, varlen, flat = _set_up(x, packing, options)
    intra = fwd_intra(plan, flat, varlen, for_gradients=for_gradients)
    transition = None
    if plan.pieces > 1:
        transition = _transitions(plan, flat, intra, varlen)
        offset = fwd_state(plan, flat._replace(state=None), intra, varlen, outputs=False, for_gradients=False).final
        flat = flat._replace(state=incoming_states(plan.pieces, transition, offset, x.state))
    outputs = fwd_state(plan, flat, intra, varlen, outputs=True, for_gradients=for_gradients)
    residuals = None
    if for_gradients:
        residuals = Residuals(*shardable((intra, given(outputs.states), outputs.updates), "bH"), transition)
    return given(outputs.o).reshape(x.v.shape), outputs.final[plan.pieces - 1 :: plan.pieces], residuals


def backward(
    x: Operands, packing: Packing, options: Options, saved: Residuals, do: Array, d_final: Array | None
) -> Operands:
    plan, varlen, flat = _set_up(x, packing, options)
    do = do.reshape(flat.v.shape)
    if saved.transition is not None:
        offset = bwd_state(plan, flat, saved.intra, varlen, do, None, outputs=False).d_initial
        d_final = incoming_states(plan.pieces, saved.transition, offset, d_final, reverse=True)
    state_grads = bwd_state(plan, flat, saved.intra, varlen, do, d_final, outputs=True)
    scans = ScanResults(do, saved.states, given(state_grads.d_states), saved.updates, state_grads.z)
    d = bwd_intra(plan, flat, saved.intra, varlen, scans)
    dg: Array | RawDecay = d.gate.reshape(x.gate.shape)
    if isinstance(x.g, RawDecay):
        d_rate, d_bias = (given(a).sum(0)[:, : plan.key_dim] for a in (d.rate, d.bias))
        d_a_log = (d_rate.sum(1) * jnp.exp(x.g.a_log.astype(jnp.float32))).astype(x.g.a_log.dtype)
        dg = RawDecay(
            d.gate.reshape(x.gate.shape),
            d_a_log,
            None if x.g.dt_bias is None else d_bias.astype(x.g.dt_bias.dtype),
            x.g.lower_bound,
        )
    return Operands(
        q=_key_head_gradient(d.q, x.q, packing, options),
        k=_key_head_gradient(d.k, x.k, packing, options),
        v=given(d.v if plan.delta else state_grads.dv).reshape(x.v.shape),
        g=dg,
        beta=None if x.beta is None else given(d.beta).reshape(x.beta.shape),
        state=None if x.state is None else state_grads.d_initial[:: plan.pieces],
    )


def _set_up(x: Operands, packing: Packing, options: Options) -> tuple[Plan, VarlenTables, Operands]:
    batch, length = x.q.shape[:2]
    varlen = varlen_tables(packing, length)
    plan = make_plan(x, options, 0, packing.num_states(batch))
    if varlen.table is not None:
        return dataclasses.replace(plan, chunks=varlen.table.start.shape[0]), varlen, x.with_flat_tokens()
    programs = batch * plan.heads * plan.padded_value // plan.value_tile(plan.tuning.fwd_state)
    plan = dataclasses.replace(plan, chunks=batch * plan.row_chunks, pieces=count_pieces(programs, plan.row_chunks))
    return plan, varlen, x.with_flat_tokens()


def _transitions(plan: Plan, x: Operands, intra: IntraChunk, varlen: VarlenTables) -> Array:
    runs = plan.sequences * plan.pieces
    if plan.delta:
        identity = jnp.broadcast_to(jnp.eye(plan.key_dim, dtype=jnp.float32), (runs, plan.heads) + (plan.key_dim,) * 2)
        square, x = dataclasses.replace(plan, value_dim=plan.key_dim), x.without("v")._replace(state=identity)
        return fwd_state(square, x, intra, varlen, outputs=False, for_gradients=False).final
    carry = intra.carry.reshape(plan.sequences, plan.row_chunks, plan.heads, -1)[..., : plan.key_dim]
    return diagonal_transitions(plan.pieces, carry)


def _key_head_gradient(d: Array, x: Array, packing: Packing, options: Options) -> Array:
    """Sum the gradient of q or k over each key head's value heads, and add the l2 norm's own part."""
    d = d.reshape(*x.shape[:3], -1, x.shape[3]).astype(jnp.float32).sum(3)
    return (across_unit_vectors(d, x, packing) if options.qk_l2norm else d).astype(x.dtype)
