"""Linear attention on Mosaic GPU: `unsupported`, `forward` and `backward`."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels import split_sequence
from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.mosaic.launch import TILE, unavailable
from lax_linear.pallas_kernels.mosaic.linear.bwd_intra import IntraGrads, bwd_intra
from lax_linear.pallas_kernels.mosaic.linear.bwd_state import bwd_state, state_gradient
from lax_linear.pallas_kernels.mosaic.linear.bwd_state_step import StateGrads
from lax_linear.pallas_kernels.mosaic.linear.channel_gate import ChannelGate
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import KeyInputs
from lax_linear.pallas_kernels.mosaic.linear.fwd_intra import IntraChunk, TokenKeys, fwd_intra
from lax_linear.pallas_kernels.mosaic.linear.fwd_one_pass import fwd_one_pass, takes_one_pass
from lax_linear.pallas_kernels.mosaic.linear.fwd_state import StateOutputs, fwd_state
from lax_linear.pallas_kernels.mosaic.linear.gate import TokenScalars
from lax_linear.pallas_kernels.mosaic.linear.large_k import large_k_bwd_state, large_k_fwd_state, large_k_piece_maps
from lax_linear.pallas_kernels.mosaic.linear.padding import padded, padded_operands, padded_size, trimmed
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.split_sequence import incoming_states, piece_maps
from lax_linear.pallas_kernels.mosaic.linear.streamed import scans
from lax_linear.pallas_kernels.mosaic.linear.streamed.bwd_products import bwd_products
from lax_linear.pallas_kernels.mosaic.linear.tuning import TUNING
from lax_linear.pallas_kernels.mosaic.linear.varlen import Chunking, VarlenTables
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from lax_linear.pallas_kernels.operands import Operands, Options, TokenWeights, across_unit_vectors
from lax_linear.pallas_kernels.packing import Packing
from lax_linear.pallas_kernels.records import given
from lax_linear.pallas_kernels.residuals import shardable
from lax_linear.pallas_kernels.target import Target, current_target

MAX_CHANNELS = 512


class Residuals(NamedTuple):
    varlen: VarlenTables
    intra: IntraChunk
    outputs: StateOutputs
    transition: Array | None  # of each piece, if rows were cut


def unsupported(x: Operands, target: Target) -> str | None:
    if reason := unavailable(target, "tensor_cores"):
        return reason
    if x.q.dtype != jnp.bfloat16:
        return f"q, k and v are {x.q.dtype}, not bfloat16"
    if max(x.q.shape[3], x.v.shape[3]) > MAX_CHANNELS:
        return f"K = {x.q.shape[3]} and V = {x.v.shape[3]} must both be at most {MAX_CHANNELS}"
    if x.gate.dtype == jnp.float64:
        return "the gate is float64"
    if x.q.shape[0] * x.q.shape[1] >= 2**30:
        return "B·T must be below 2^30"
    return None


def slower(x: Operands, target: Target) -> str | None:
    if any(padded_size(a.shape[3]) != a.shape[3] for a in (x.q, x.v)):
        return "it would pad the heads"
    return None


def takes_weights(x: Operands) -> bool:
    return on_hopper() and x.q.shape[3] <= TUNING.part_tiles * TILE


def takes_value_key(x: Operands) -> bool:
    return on_hopper() and max(x.q.shape[3], x.v.shape[3]) <= TILE


def forward(
    x: Operands, packing: Packing, options: Options, *, for_gradients: bool
) -> tuple[Array, Array, Residuals | None]:
    o, state, residuals = _forward(padded_operands(x), packing, options, for_gradients=for_gradients)
    return trimmed(o, x.v.shape), trimmed(state, (*state.shape[:2], x.q.shape[3], x.v.shape[3])), residuals


def backward(
    x: Operands, packing: Packing, options: Options, saved: Residuals, do: Array, d_final: Array | None
) -> Operands:
    d = _backward(
        padded_operands(x), packing, options, saved, padded(do), None if d_final is None else padded(d_final, 2)
    )
    return jax.tree.map(lambda gradient, a: trimmed(gradient, a.shape), d, x)


def _forward(
    x: Operands, packing: Packing, options: Options, *, for_gradients: bool
) -> tuple[Array, Array, Residuals | None]:
    plan, chunking = _set_up(x, packing, options)
    varlen, v = chunking.varlen(plan), _flat(x.v)
    tokens = _token_keys(x), _channel_gate(x), _token_scalars(x, chunking), varlen
    intra, initial, transition = IntraChunk(), x.state, None
    # Sequences of unknown lengths would wait for the longest, whose chunks two passes spread over the whole GPU.
    if takes_one_pass(plan) and packing.boundaries is None:
        outputs = fwd_one_pass(plan, *tokens, v, initial, keep=for_gradients)
    else:
        intra = fwd_intra(plan, *tokens)
        keys = _keys(x, chunking, intra, varlen)
        if plan.pieces > 1:
            maps = scans.piece_maps if plan.streamed else large_k_piece_maps if plan.large_k else piece_maps
            offset, transition = maps(plan, keys, v)
            initial = incoming_states(plan, transition, offset, x.state, reverse=False)
        scan = scans.fwd_state if plan.streamed else large_k_fwd_state if plan.large_k else fwd_state
        outputs = scan(plan, keys, v, initial, keep=for_gradients)
    saved = outputs._replace(final=None, o=None, intra=IntraChunk())
    if not (plan.per_channel or plan.large_k or plan.streamed):
        intra = intra._replace(qk=None)  # The backward pass makes its own.
    per_chunk = intra.completed(outputs.intra), saved
    residuals = Residuals(varlen, *shardable(per_chunk, "bH"), transition) if for_gradients else None
    o = chunking.join_tails(given(outputs.o), x.v.shape)
    return o, given(outputs.final)[plan.pieces - 1 :: plan.pieces], residuals


def _backward(
    x: Operands, packing: Packing, options: Options, saved: Residuals, do: Array, d_final: Array | None
) -> Operands:
    plan, chunking = _set_up(x, packing, options)
    keys, v, do = _keys(x, chunking, saved.intra, saved.varlen), _flat(x.v), _flat(do)
    if saved.transition is not None:
        offset = (scans.state_gradient if plan.streamed else state_gradient)(plan, keys, do, None)
        d_final = incoming_states(plan, saved.transition, offset, d_final, reverse=True)
    elif not plan.streamed and split_sequence.leaves_half_idle(plan.whole_scans * plan.key_parts, plan.run_chunks):
        # Two halves need no transition: a light scan over the second gives the gradient that the first ends with.
        runs = chunking.runs(2)
        middle = state_gradient(plan, _with_runs(keys, runs[1::2]), do, d_final)
        ends = jnp.stack([middle, jnp.zeros_like(middle) if d_final is None else d_final], 1)
        plan, keys, d_final = dataclasses.replace(plan, pieces=2), _with_runs(keys, runs), lax.collapse(ends, 0, 2)
    if plan.streamed:
        scanned = scans.bwd_state(plan, keys, do, d_final)
        values, dv = StateGrads(scanned.last), given(scanned.tokens).body
        state_grads = bwd_products(plan, keys, saved.outputs, scanned, v, do)
    elif plan.large_k:
        values = large_k_bwd_state(plan, keys, do, d_final, values=True)
        dv = chunking.join_tails(given(values.dv), v.shape)
        state_grads = bwd_state(plan, keys, saved.outputs, v, do, d_final, dv if plan.delta else None)
    else:
        values = state_grads = bwd_state(plan, keys, saved.outputs, v, do, d_final, None)
        dv = chunking.join_tails(given(state_grads.dv), v.shape)
    d: StateGrads | IntraGrads = state_grads
    d_read_key = d_value_key = None
    if gate := _channel_gate(x):
        d = bwd_intra(plan, _token_keys(x), gate, saved.intra, state_grads, saved.varlen)
        dg = _channel_gate_gradient(x, chunking, d)
        if x.read_key is not None:
            d_read_key = given(d.d_read_key).total(chunking, x.read_key.shape).astype(x.read_key.dtype)
        if x.value_key is not None:
            d_value_key = chunking.join_tails(given(d.d_value_key), x.value_key.shape)
    else:
        dg = _scalar_gate_gradient(
            x, chunking, state_grads, chunking.table.size if plan.streamed else keys.varlen.runs[:, 1]
        )
    d_beta = d_weights = None
    if x.weights is not None:
        per_token = state_grads.d_beta, state_grads.d_own_weight
        d_weights = TokenWeights(*(packing.keep_valid(chunking.join(given(a))) for a in per_token))
    if x.beta is not None:
        d_beta = packing.keep_valid(chunking.join(given(state_grads.d_beta))).astype(x.beta.dtype)
    dq, dk = (given(grads).total(chunking, x.q.shape) for grads in (d.dq, d.dk))
    if options.qk_l2norm and not plan.finishes_l2norm:
        dq, dk = across_unit_vectors(dq, x.q, packing), across_unit_vectors(dk, x.k, packing)
    d_state = None if x.state is None else given(values.d_initial)[:: plan.pieces]
    dq, dk, dv = dq.astype(x.q.dtype), dk.astype(x.k.dtype), dv.reshape(x.v.shape)
    d_turns = None
    if x.turns is not None:
        d_turns = packing.keep_valid(given(state_grads.d_turns).total(chunking, x.turns.shape).astype(x.turns.dtype))
    return Operands(dq, dk, dv, dg, d_beta, d_state, d_read_key, d_weights, d_value_key, d_turns)


def _set_up(x: Operands, packing: Packing, options: Options) -> tuple[Plan, Chunking]:
    (batch, length, key_heads, key_dim), (heads, value_dim) = x.q.shape, x.v.shape[2:]
    chunking, own_states = Chunking(packing, batch, length), packing.boundaries is not None
    chunks, sequences = chunking.table.start.shape[0], packing.num_states(batch)
    plan = Plan(
        options=options,
        tokens=batch * length,
        chunks=chunks,
        sequences=sequences,
        pieces=1,
        heads=heads,
        group=heads // key_heads,
        key_tiles=key_dim // TILE,
        value_tiles=value_dim // TILE,
        per_channel=x.per_channel,
        lower_bound=x.g.lower_bound if isinstance(x.g, RawDecay) else None,
        delta=x.beta is not None,
        ragged=chunking.ragged,
        skips=chunking.ragged or packing.valid is not None,
        shares_chunks=packing.documents is not None and not own_states,
        target=current_target(),
        read_group=None if x.read_key is None else heads // x.read_key.shape[2],
        weighted=x.weights is not None,
        value_key=x.value_key is not None,
        turns=x.turns is not None,
    )
    return dataclasses.replace(plan, pieces=split_sequence.count_pieces(plan.whole_scans, plan.run_chunks)), chunking


def _flat(a: Array) -> Array:
    return a.reshape(a.shape[0] * a.shape[1], -1)


def _token_keys(x: Operands) -> TokenKeys:
    return jax.tree.map(lambda a: _flat(a).astype(x.k.dtype), TokenKeys(x.q, x.k, x.read_key, x.value_key))


def _raw_parameters(g: Array | RawDecay) -> tuple[Array | None, Array | None]:
    """The rate and the bias."""
    if not isinstance(g, RawDecay):
        return None, None
    return jnp.exp(g.a_log.astype(jnp.float32)), None if g.dt_bias is None else g.dt_bias.astype(jnp.float32).ravel()


def _channel_gate(x: Operands) -> ChannelGate | None:
    return ChannelGate(_flat(x.gate), *_raw_parameters(x.g)) if x.per_channel else None


def _token_scalars(x: Operands, chunking: Chunking) -> TokenScalars:
    if x.weights is not None:
        later, own = map(chunking.split, x.weights)
        return TokenScalars(later, chunking.split(x.gate), *_raw_parameters(x.g), own)
    beta = None if x.beta is None else chunking.split(x.beta.astype(jnp.float32) if x.beta.itemsize > 4 else x.beta)
    return TokenScalars(beta) if x.per_channel else TokenScalars(beta, chunking.split(x.gate), *_raw_parameters(x.g))


def _keys(x: Operands, chunking: Chunking, intra: IntraChunk, varlen: VarlenTables) -> KeyInputs:
    q, k = (None if x.per_channel else _flat(a) for a in (x.q, x.k))
    return KeyInputs(q, k, intra, _token_scalars(x, chunking), varlen)


def _with_runs(keys: KeyInputs, runs: Array) -> KeyInputs:
    return keys._replace(varlen=keys.varlen._replace(runs=runs))


def _scalar_gate_gradient(x: Operands, chunking: Chunking, state_grads: StateGrads, sizes: Array) -> Array | RawDecay:
    """`sizes` are those of the runs or chunks that `d_raw` is summed over. An empty one wrote nothing."""
    dx = chunking.join(given(state_grads.d_gate)).astype(x.gate.dtype)
    if not isinstance(x.g, RawDecay):
        return dx
    d_a_log, d_bias = jnp.where(sizes[:, None, None, None] > 0, given(state_grads.d_raw), 0.0).sum((0, 3)).T
    return _raw_gradient(x.g, dx, d_a_log, d_bias)


def _channel_gate_gradient(x: Operands, chunking: Chunking, d: IntraGrads) -> Array | RawDecay:
    dx = chunking.join_tails(d.d_gate, x.gate.shape)
    if not isinstance(x.g, RawDecay):
        return dx
    # Spare chunks write nothing.
    used = (chunking.table.size > 0)[:, None, None, None]
    d_a_log, d_bias = (jnp.where(used, given(a), 0.0).sum(0).reshape(x.gate.shape[2:]) for a in (d.d_a_log, d.d_bias))
    return _raw_gradient(x.g, dx, d_a_log.sum(1), d_bias)


def _raw_gradient(g: RawDecay, dx: Array, d_a_log: Array, d_bias: Array) -> RawDecay:
    d_dt_bias = None if g.dt_bias is None else d_bias.astype(g.dt_bias.dtype)
    return RawDecay(dx, d_a_log.astype(g.a_log.dtype), d_dt_bias, g.lower_bound)
