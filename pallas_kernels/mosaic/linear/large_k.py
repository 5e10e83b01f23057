"""The state passes for K > 128, which do all that sums over a head's key channels.

Forward these are `fwd_state`'s equations (4) to (6), and backward `bwd_state_step`'s (7) to (9), as far as dv and dS.
The other gradients are then taken in parts.
"""

import dataclasses

from jax import Array

from lax_linear.pallas_kernels.mosaic.linear.bwd_state_step import StateGrads
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import KeyInputs
from lax_linear.pallas_kernels.mosaic.linear.fwd_state import StateOutputs, output_shapes
from lax_linear.pallas_kernels.mosaic.linear.large_k_ring import RingOutputs, RingStep, run_ring
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.split_sequence import AffineMap, map_shapes
from lax_linear.pallas_kernels.mosaic.linear.state import State
from lax_linear.pallas_kernels.mosaic.linear.varlen import TokenOutput, token_output
from lax_linear.pallas_kernels.mosaic.tiles.fragments import per_row
from lax_linear.pallas_kernels.mosaic.tiles.matmul import AsyncMatmul, matmul
from lax_linear.pallas_kernels.mosaic.tiles.smem import publish, wait_for_stores
from lax_linear.pallas_kernels.records import given


def large_k_fwd_state(plan: Plan, keys: KeyInputs, v: Array, initial: Array | None, *, keep: bool) -> StateOutputs:
    """As `fwd_state`."""
    shapes = RingOutputs(plan.states(), None, output_shapes(plan, keep=keep)._replace(final=None))
    names = ["q", *_forward_keys(plan)]
    out = run_ring(plan, keys, names, v, initial, shapes, _forward_step, name="linear_attention_large_k_fwd_state")
    return out.tokens._replace(final=out.final)


def large_k_piece_maps(plan: Plan, keys: KeyInputs, v: Array) -> AffineMap:
    """As `piece_maps`, with a scan of its own for the delta rule's transition."""
    keys, names = keys.without_queries(), _forward_keys(plan)

    def scan(plan: Plan, v: Array | None) -> RingOutputs:
        shapes = RingOutputs(plan.states(), None if plan.delta else map_shapes(plan).transition, StateOutputs(None))
        return run_ring(plan, keys, names, v, None, shapes, _forward_step, name="linear_attention_large_k_piece_maps")

    alone, square = scan(plan, v), dataclasses.replace(plan, value_tiles=plan.key_tiles)
    return AffineMap(alone.final, given(scan(square, None).final if plan.delta else alone.decay))


def large_k_bwd_state(plan: Plan, keys: KeyInputs, do: Array, d_final: Array | None, *, values: bool) -> StateGrads:
    """The gradient of the initial state and, with `values`, of v."""
    names = ["q", *(_forward_keys(plan)[::-1] if plan.delta or values else ())]
    shapes = RingOutputs(plan.states(), None, token_output(plan, plan.value_tiles) if values else None)
    name = "linear_attention_large_k_bwd_state"
    out = run_ring(plan, keys, names, do, d_final, shapes, _backward_step, name=name, reverse=True)
    return StateGrads(out.final, out.tokens)


def _forward_keys(plan: Plan) -> list[str]:
    """Under a scalar gate, one k both reads and writes."""
    return ["k_read", "k"] if plan.delta and plan.per_channel else ["k"]


def _forward_step(chunk: RingStep, out: StateOutputs, state: State) -> State:
    plan, step = chunk.plan, chunk.step
    one_k, reads_state = plan.delta and not plan.per_channel, plan.delta or out.o is not None
    if reads_state:
        chunk.publish_state(state)
    if out.states is not None:
        chunk.save(chunk.state, out.states)
    state = step.carried(state, chunk.owned.keys.first)
    read = None if out.o is None else chunk.times_state("q")
    predicted = chunk.times_state("k" if one_k else "k_read", again=one_k) if plan.delta else None
    from_state = read and step.decay("q_read")(read())
    chunk.wait_for_tokens()
    updates = (
        _solve(chunk, step.decay("k_read")(predicted()), out.states is not None) if predicted else chunk.tokens.wide()
    )
    if reads_state:
        chunk.retire_state()
    written = chunk.state[0]
    u = chunk.work if one_k else written if plan.delta else chunk.tokens
    publish((written, step.decayed(updates, "k_write")), *[(u, updates)] * (one_k and out.o is not None))
    if out.updates is not None:
        chunk.save(u, out.updates)
    o = None if out.o is None else AsyncMatmul((step.qk, u), onto=from_state)
    next_state = chunk.add_to_state(state, "k", written, again=one_k)
    outputs = None if o is None else o.result()
    chunk.release_tokens()
    if outputs is not None:
        if out.updates is not None:
            wait_for_stores()
        publish((chunk.work, outputs))
        chunk.write_tokens(chunk.work, given(out.o))
    return next_state()


def _solve(chunk: RingStep, predicted: Array, keep: bool) -> Array:
    error = -predicted if chunk.tokens is None else chunk.tokens.wide() - predicted
    wait_for_stores(but=int(keep))
    publish((chunk.work, error * per_row(chunk.step.factors.nonzero_beta())))
    return matmul(*((part, chunk.work) for part in chunk.step.inverse))


def _backward_step(chunk: RingStep, out: TokenOutput | None, d_state: State) -> State:
    plan, step, do = chunk.plan, chunk.step, chunk.tokens
    one_k, needs_du = plan.delta and not plan.per_channel, plan.delta or out is not None
    if needs_du:
        wait_for_stores()
        chunk.publish_state(d_state)
    d_state = step.carried(d_state, chunk.owned.keys.first)
    chunk.wait_for_tokens()
    if not plan.per_channel:
        publish((chunk.work, step.decayed(do.wide(), "q_read")))
    d_state = chunk.add_to_state(d_state, "q", do if plan.per_channel else chunk.work)()
    if not needs_du:
        chunk.release_tokens()
        return d_state
    dv = matmul((step.qk.T, do), onto=step.decayed(chunk.times_state("k", again=one_k)(), "k_write"))
    if plan.delta:
        publish((chunk.work, dv))
        # The parts divide by beta again, for its own gradient.
        dv = matmul(*((part.T, chunk.work) for part in step.inverse)) * per_row(step.factors.nonzero_beta())
    chunk.release_tokens()
    chunk.retire_state()
    stores = [(chunk.work, -step.decayed(dv, "k_read"))] if plan.delta else []
    publish(*stores, *[(chunk.state[0], dv)] * (out is not None))
    if out is not None:
        chunk.write_tokens(chunk.state[0], out)
    return chunk.add_to_state(d_state, "k" if one_k else "k_read", chunk.work, again=one_k)() if plan.delta else d_state
