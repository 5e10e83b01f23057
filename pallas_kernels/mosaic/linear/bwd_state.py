"""The state pass backwards, from the last chunk to the first: carry the state's gradient, and use it on the chip.

This is the launch and the producer's part, which finishes dβ (12) and a scalar gate's dg (14). The consumers' part
and its equations are in `bwd_state_step`.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.hopper.pipeline import Stage, pipeline_barriers, run_pipeline
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, launch, plgpu, repeat, warpgroup
from lax_linear.pallas_kernels.mosaic.linear.bwd_head_split import key_grads, part_of, partial_grads, summed
from lax_linear.pallas_kernels.mosaic.linear.bwd_state_step import (
    DV,
    LEAVING,
    TURN_CARRY,
    BackwardStep,
    Stages,
    StateGrads,
)
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import TILES, VECTORS, KeyInputs, token_copies
from lax_linear.pallas_kernels.mosaic.linear.factors import Factors
from lax_linear.pallas_kernels.mosaic.linear.fwd_state import StateOutputs
from lax_linear.pallas_kernels.mosaic.linear.gate import CARRY, D_OWN, SUMS, TO_END, Z_U, gate_gradient, sum_of_tiles
from lax_linear.pallas_kernels.mosaic.linear.large_k import large_k_bwd_state
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.state import State, StateTiles, value_blocks
from lax_linear.pallas_kernels.mosaic.linear.varlen import ChunkWindow, Run, token_output
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy
from lax_linear.pallas_kernels.mosaic.tiles.fragments import load_per_row, row_zeros, store_for_head
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, Tiles
from lax_linear.pallas_kernels.records import given, shaped

_RAW_GATE_REGISTERS = 40  # of a producer that differentiates the activation
_INVERSE = ("inverse",)
_KEYS = tuple(name for name in TILES if name not in _INVERSE)


def state_gradient(plan: Plan, keys: KeyInputs, do: Array, d_final: Array | None) -> Array:
    """Only the initial state's gradient."""
    if plan.large_k:
        return given(large_k_bwd_state(plan, keys, do, d_final, values=False).d_initial)
    blocks = value_blocks(plan)
    block = dataclasses.replace(plan, heads=plan.heads * blocks, value_tiles=plan.value_tiles // blocks)
    stages = Stages(Stage("throughout", 2, keys.count_copies(plan, TILES + VECTORS) + block.value_tiles, prepared=True))
    return given(_launch(plan, block, stages, _Inputs(keys, do, d_final), StateGrads(plan.states()), {}).d_initial)


def bwd_state(
    plan: Plan, keys: KeyInputs, saved: StateOutputs, v: Array, do: Array, d_final: Array | None, dv: Array | None
) -> StateGrads:
    """A large K needs `dv` under the delta rule, and returns neither it nor the initial state's gradient."""
    part = plan.in_parts()
    if plan.large_k:
        keys = keys._replace(intra=keys.intra._replace(inverse=None, qk=None))
    tiles, given = part.value_tiles, dv is not None
    stages = Stages(
        throughout=Stage("throughout", 2, keys.count_copies(part, VECTORS) + tiles, prepared=True),
        inverse=Stage("inverse", 1, 1) if plan.delta and not given else None,
        keys=Stage("keys", 1, keys.count_copies(part, _KEYS)),
        saved=Stage("saved", 1, 1 + (1 if plan.delta else tiles) + (given + plan.value_key) * tiles),
    )
    consumers = _consumers(part, stages)
    shared = {
        "tokens": TileArray((DV + 1 + (given and not plan.per_channel), consumers)),
        "u": TileArray((tiles,)),
        "v": TileArray((tiles,)) if plan.value_key else None,
        "leaving": TileArray((LEAVING,)) if plan.value_key else None,
        "state": TileArray((tiles, part.key_tiles)),
        "sums": plgpu.SMEM((2, len(SUMS) + plan.weighted, 2, TILE), jnp.float32),
        "turn_terms": TileArray((consumers, 3)) if plan.turns else None,
        "exchange": None if plan.per_channel else plgpu.SMEM((TURN_CARRY + plan.turns, 2, TILE), jnp.float32),
        **{f"{phase}_done": plgpu.Barrier(num_arrivals=consumers) for phase in ("values", "pairs", "keys")},
    }
    inputs = _Inputs(
        keys, do, d_final, saved.states, saved.updates if plan.delta else v, dv, v if plan.value_key else None
    )
    return _summed(plan, _launch(plan, part, stages, inputs, _outputs(plan, keys), shared))


class _Inputs(NamedTuple):
    keys: KeyInputs
    do: Array
    d_final: Array | None
    states: Array | None = None
    u: Array | None = None
    dv: Array | None = None
    v: Array | None = None  # beside u, for a value key


def _consumers(part: Plan, stages: Stages) -> int:
    return max(part.key_tiles, part.value_tiles) if stages.saved else part.value_tiles


def _launch(
    plan: Plan, part: Plan, stages: Stages, inputs: _Inputs, outputs: StateGrads, own: dict[str, Any]
) -> StateGrads:
    """Each head of `part` is a block."""
    consumers = _consumers(part, stages)
    shared = inputs.keys.buffers(part, 1 if stages.keys else 2, 2) | pipeline_barriers(
        [f for f in stages if f], consumers
    )
    shared |= {
        "tokens": TileArray((DV, consumers)),
        "d_state": TileArray((consumers, part.key_tiles)),
        "work": TileArray((consumers,)),
        "pairs": None if plan.per_channel else TileArray((2,)),
    }
    return launch(
        functools.partial(_kernel, plan, part, stages),
        inputs,
        outputs,
        shared | own,
        name="linear_attention_bwd_state",
        grid=(plan.sequences * plan.pieces, part.heads),
        warpgroups=consumers + 1,
    )


def _outputs(plan: Plan, keys: KeyInputs) -> StateGrads:
    part = plan.in_parts()

    def per_token(a: Array) -> Array:
        return shaped((*a.shape[:2], part.heads), a.dtype if part.heads == plan.heads else jnp.float32)

    d_beta, d_gate = jax.tree.map(per_token, keys.scalars[:2])
    out = StateGrads(None, d_beta=d_beta, d_own_weight=d_beta if plan.weighted else None)
    if not plan.large_k:
        out = out._replace(d_initial=plan.states(), dv=token_output(plan, plan.value_tiles))
    if not plan.per_channel:
        (dq, dk), raw = key_grads(plan, plan.value_parts), shaped((*part.states().shape[:2], 2, TILE), jnp.float32)
        if plan.turns:
            out = out._replace(d_turns=partial_grads(dataclasses.replace(plan, group=1), plan.value_parts))
        return out._replace(dq=dq, dk=dk, d_gate=d_gate, d_raw=None if keys.scalars.rate is None else raw)
    tiles = part.temporary(part.key_tiles)
    return out._replace(
        d_carry=part.vectors(part.key_tiles),
        d_q_read=tiles,
        d_k_read=tiles if plan.delta else None,
        d_k_write=tiles,
        d_pairs=dataclasses.replace(plan, heads=plan.heads * plan.value_parts).temporary(),
        d_value_key=tiles if plan.value_key else None,
        d_value_pairs=plan.temporary() if plan.value_key else None,
    )


def _summed(plan: Plan, d: StateGrads) -> StateGrads:
    """But for dq and dk, which are summed along with their group's."""
    per_key = {name: getattr(d, name) for name in ("d_carry", "d_q_read", "d_k_read", "d_k_write")}
    return d._replace(
        d_beta=None if d.d_beta is None else summed(d.d_beta[:, :, :: plan.key_parts], 2, plan),
        d_gate=summed(d.d_gate, 2, plan),
        d_own_weight=summed(d.d_own_weight, 2, plan),
        d_raw=summed(d.d_raw, 1, plan),
        d_pairs=summed(d.d_pairs, 1, plan),
        **{name: summed(a, 1, plan, beside=plan.key_parts) for name, a in per_key.items()},
    )


def _kernel(
    plan: Plan,
    part: Plan,
    stages: Stages,
    x: _Inputs,
    out: StateGrads,
    shared: SimpleNamespace,
    index: Array,
    block: Array,
) -> None:
    keys, consumers, tiles = x.keys, _consumers(part, stages), part.value_tiles
    run, (head, key_range, value_range) = Run(plan, keys.varlen, index), part_of(plan, part, block)

    def window(i: Array) -> ChunkWindow:
        return run.window(run.count - 1 - i)

    def value_copies(ref: Ref, buffer: Tiles, i: Array) -> list[Copy]:
        return token_copies(ref, buffer, window(i), head * plan.value_tiles + value_range.first, tiles)

    def key_copies(names: tuple[str, ...], i: Array, slot: Array | int = 0) -> list[Copy]:
        return keys.copies(plan, names, shared, slot, window(i), head, key_range)

    def throughout_copies(i: Array) -> list[Copy]:
        slot, names = stages.throughout.slot(i), VECTORS if stages.keys else TILES + VECTORS
        return key_copies(names, i, slot) + value_copies(x.do, shared.tokens[slot], i)

    def saved_copies(i: Array) -> list[Copy]:
        here = (window(i).chunk, head, value_range.slice)
        u = [Copy(given(x.u).at[here], shared.u)] if plan.delta else value_copies(x.u, shared.u, i)
        dv = [] if x.dv is None else value_copies(x.dv, shared.tokens[DV], i)
        v = [] if x.v is None else value_copies(x.v, shared.v, i)
        return [*dv, *u, *v, Copy(given(x.states).at[*here, key_range.slice], shared.state)]

    # In the order in which the consumers release them.
    last: list[tuple[Stage | None, Any]] = [
        (stages.keys, functools.partial(key_copies, _KEYS)),
        (stages.saved, saved_copies),
    ]
    order: list[tuple[Stage | None, Any]] = [
        (stages.throughout, throughout_copies),
        (stages.inverse, functools.partial(key_copies, _INVERSE)),
        *(last if plan.per_channel else last[::-1]),
    ]
    copies: dict[Stage, Callable[[Array], list[Copy]]] = {stage: source for stage, source in order if stage}

    def step_back(i: Array, d_state: State) -> State:
        return BackwardStep(part, stages, consumers, out, shared, i, window(i), block, plan.key_parts).run(d_state)

    def work() -> None:
        owned = StateTiles(index, head, key_range, value_range.first + jnp.minimum(warpgroup(), tiles - 1))
        d_state = repeat(0, run.count, step_back, owned.read(x.d_final))
        if out.d_initial is not None:
            pl.when(warpgroup() < tiles)(lambda: owned.write(out.d_initial, d_state))

    def finish(i: Array) -> None:
        slot, fetched = stages.throughout.slot(i), hooks.fetch(i)
        factors, sums, chunk = Factors(part, shared.scalars.at[slot], None), shared.sums.at[slot], window(i).chunk
        if plan.delta:
            d_beta = sum_of_tiles(sums, Z_U, tiles) / factors.nonzero_beta()
            store_for_head(out.d_beta, chunk, block, d_beta)
        if plan.weighted:
            in_pairs, to_end, d_own = (sum_of_tiles(sums, kind, part.key_tiles) for kind in (Z_U, TO_END, D_OWN))
            store_for_head(out.d_beta, chunk, block, (in_pairs + to_end) / factors.beta())
            store_for_head(out.d_own_weight, chunk, block, d_own)
        if plan.per_channel:
            for n in range(part.key_tiles):
                given(out.d_carry)[chunk, block, n] = load_per_row(sums.at[CARRY, n])
            return
        dg, gate = gate_gradient(factors, sums, fetched)
        if out.d_raw is not None:
            for n, term in enumerate((dg * given(gate.by_a_log), dg * given(gate.by_input))):
                so_far = jnp.where(i > 0, load_per_row(out.d_raw.at[index, block, n]), row_zeros())
                out.d_raw[index, block, n] = term + so_far
            dg *= given(gate.by_input)
        store_for_head(out.d_gate, chunk, block, dg)

    hooks = keys.hooks(plan, shared, stages.throughout, window, head)
    if stages.saved is not None:
        hooks = hooks._replace(finish=finish, registers=hooks.registers if out.d_raw is None else _RAW_GATE_REGISTERS)
    run_pipeline(shared, run.count, consumers, copies, lambda i: window(i).skipped(keys.varlen), hooks, work)
