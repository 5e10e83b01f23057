"""The state passes, serial over chunks. A block carries 64 value channels of one head's state.

    u  = inverse β·(v − k_read S), or v without the delta rule    (4)
    o  = q_read S + qk u                                          (5)
    S' = carry·S + k_writeᵀ u                                     (6)

    du = qkᵀ do + k_write dS'                                     (7)
    z  = inverseᵀ du,  dv = β·z; without the delta rule, dv = du  (8)
    dS = carry·dS' + q_readᵀ do − k_readᵀ dv                      (9)

All of it is transposed, with the value channels as rows, so that each product's left operand is in registers and its
right one is the next tile of the stream. Past K = 256 the state outgrows the registers, and part of it spills.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.chunks import CHUNK
from lax_linear.pallas_kernels.mosaic.launch import Ref, launch
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import KeyInputs, StepOperands
from lax_linear.pallas_kernels.mosaic.linear.fwd_state import StateOutputs, output_shapes
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.split_sequence import AffineMap, map_shapes
from lax_linear.pallas_kernels.mosaic.linear.state import State, StateTiles, TileRange
from lax_linear.pallas_kernels.mosaic.linear.streamed.reads import ChunkTiles, buffers, ring_slots
from lax_linear.pallas_kernels.mosaic.linear.varlen import Run, TokenOutput
from lax_linear.pallas_kernels.mosaic.tiles.copies import Window, write_tile
from lax_linear.pallas_kernels.mosaic.tiles.fragments import COLUMNS, narrow, per_column, widen
from lax_linear.pallas_kernels.mosaic.tiles.matmul import matmul
from lax_linear.pallas_kernels.mosaic.tiles.stream import Reads, TileStream
from lax_linear.pallas_kernels.records import given


class Scanned(NamedTuple):
    """Of the state going forward, and of its gradient going back. A field is None unless it is asked for."""

    last: Array  # [runs,HV,K,V]
    tokens: TokenOutput | None = None  # o, or dv
    states: Array | None = None  # [value tile,key tile], transposed, as each chunk is entered
    updates: Array | None = None  # [value tile]: the delta rule's u
    decay: Array | None = None  # [runs,HV,key tile,TILE]: of the whole run


def fwd_state(plan: Plan, keys: KeyInputs, v: Array, initial: Array | None, *, keep: bool) -> StateOutputs:
    """`keep` saves what the gradients need."""
    shapes = Scanned._make((*output_shapes(plan, keep=keep)[:4], None))
    return StateOutputs(*_scan(plan, _Forward, keys, v, initial, shapes)[:4])


def piece_maps(plan: Plan, keys: KeyInputs, v: Array) -> AffineMap:
    """The delta rule's transition is what becomes of the identity without values."""
    offset, transition = map_shapes(plan)
    alone = _scan(plan, _Forward, keys, v, None, Scanned(offset, decay=None if plan.delta else transition))
    if not plan.delta:
        return AffineMap(alone.last, given(alone.decay))
    square = dataclasses.replace(plan, value_tiles=plan.key_tiles)
    return AffineMap(alone.last, _scan(square, _Forward, keys, None, None, Scanned(transition)).last)


def bwd_state(plan: Plan, keys: KeyInputs, do: Array, d_final: Array | None) -> Scanned:
    return _scan(plan, _Backward, keys, do, d_final, Scanned._make((*output_shapes(plan, keep=True)[:3], None, None)))


def state_gradient(plan: Plan, keys: KeyInputs, do: Array, d_final: Array | None) -> Array:
    """Only the initial state's gradient."""
    return _scan(plan, _Backward, keys, do, d_final, Scanned(plan.states())).last


class _Step:
    """One chunk of a scan. `run` takes from the stream what `reads` lists."""

    reverse: bool
    name: str

    def __init__(self, chunk: ChunkTiles, tile: Array, tokens: Ref, out: Scanned, shared: SimpleNamespace) -> None:
        self.plan, self.chunk, self.tile, self.out, self.buffer = chunk.plan, chunk, tile, out, shared.work[0]
        self.tokens = [] if tokens is None else [chunk.values(tokens, tile)]
        self.qk = chunk.temporary(chunk.keys.intra.qk)

    def reads(self) -> list[Window]:
        raise NotImplementedError

    def run(self, take: Callable[[], Any], step: StepOperands, state: State) -> State:
        raise NotImplementedError

    def save(self, state: State) -> None:
        for i, part in enumerate(state if self.out.states is not None else ()):
            write_tile(self.chunk.temporary(self.out.states, self.tile, i), self.buffer, part)

    def write(self, tokens: Array) -> None:
        tile = self.chunk.head * self.plan.value_tiles + self.tile
        write_tile(self.chunk.window.source(given(self.out.tokens).body, tile), self.buffer.T, tokens)


class _Forward(_Step):
    reverse, name = False, "fwd_state"

    def reads(self) -> list[Window]:
        chunk = self.chunk
        solving = [*chunk.all_keys("k_read"), *self.tokens, *chunk.inverse()] if self.plan.delta else self.tokens
        reading = [] if self.out.tokens is None else [*chunk.all_keys("q"), self.qk]
        return [*solving, *reading, *chunk.all_keys("k_write")]

    def run(self, take: Callable[[], Any], step: StepOperands, state: State) -> State:
        self.save(state)
        if self.plan.delta:
            error = -step.decayed(_read(state, take), "k_read")
            if self.tokens:
                error += widen(take().T.load())
            error = narrow(error * per_column(step.factors.nonzero_beta()))
            updates = matmul((error, take().T))
            updates = matmul((error, take().T), onto=updates)
            u = narrow(updates)
            if self.out.updates is not None:
                write_tile(self.chunk.temporary(self.out.updates, self.tile), self.buffer.T, u)
        else:
            u = take().T.load()
            updates = widen(u)
        written = u if self.plan.per_channel else narrow(step.decayed(updates, "k_write"))
        if self.out.tokens is not None:
            from_state = step.decayed(_read(state, take), "q_read")
            self.write(matmul((u, take().T), onto=from_state))
        return _add(step.carried(state), written, take)


class _Backward(_Step):
    reverse, name = True, "bwd_state"

    @property
    def needs_du(self) -> bool:
        return self.plan.delta or self.out.tokens is not None

    def reads(self) -> list[Window]:
        chunk = self.chunk
        du = [*chunk.all_keys("k_write"), self.qk] if self.needs_du else []
        solving = [*chunk.inverse(), *chunk.all_keys("k_read")] if self.plan.delta else []
        return [*self.tokens, *du, *chunk.all_keys("q"), *solving]

    def run(self, take: Callable[[], Any], step: StepOperands, state: State) -> State:
        self.save(state)
        do = take().T.load()
        if self.needs_du:
            from_state = step.decayed(_read(state, take), "k_write")
            dv = narrow(matmul((do, take()), onto=from_state))
        read = do if self.plan.per_channel else narrow(step.decayed(widen(do), "q_read"))
        state = _add(step.carried(state), read, take)
        if self.plan.delta:
            z = matmul((dv, take()))
            # `bwd_products` divides by beta again, for its own gradient.
            d_error = matmul((dv, take()), onto=z) * per_column(step.factors.nonzero_beta())
            dv = narrow(d_error)
            state = _add(state, narrow(-step.decayed(d_error, "k_read")), take)
        if self.out.tokens is not None:
            self.write(dv)
        return state


def _read(state: State, take: Callable[[], Any]) -> Array:
    """What each token's key finds in the state."""
    total = None
    for part in state:
        total = matmul((narrow(part), take().T), onto=total)
    return given(total)


def _add(state: State, values: Array, take: Callable[[], Any]) -> State:
    """Each token's outer product of its value and its key."""
    return [matmul((values, take()), onto=part) for part in state]


def _scan(
    plan: Plan, kind: type[_Step], keys: KeyInputs, tokens: Array | None, start: Array | None, shapes: Scanned
) -> Scanned:
    """Without `tokens` it starts from the identity."""
    slots = ring_slots(plan, beside=1)
    # Copies run this many steps ahead at the most, as a step reads no fewer tiles than its values and one key.
    vector_slots = 1 + -(-(slots - 1) // (1 + plan.key_tiles * (1 + plan.delta)))
    return launch(
        functools.partial(_kernel, plan, kind),
        (keys._replace(scalars=None), tokens, start),  # type: ignore[arg-type]
        shapes,
        buffers(keys, slots, 1, vector_slots),
        name=f"linear_attention_streamed_{kind.name}",
        grid=(plan.sequences * plan.pieces, plan.heads, plan.value_tiles),
    )


def _kernel(plan: Plan, kind: type[_Step], inputs: tuple, out: Scanned, shared: SimpleNamespace, *place: Array) -> None:
    (keys, tokens, start), (index, head, tile) = inputs, place
    run = Run(plan, keys.varlen, index)

    def at(i: Array) -> tuple[_Step, Array]:
        window = run.window(run.count - 1 - i if kind.reverse else i)
        chunk = ChunkTiles(plan, keys, window if plan.ragged else window._replace(size=CHUNK), head)
        return kind(chunk, tile, tokens, out, shared), lax.rem(i, jnp.int32(shared.scalars.shape[0]))

    def reads(i: Array) -> Reads:
        step, slot = at(i)
        return Reads(step.reads(), step.chunk.vectors(shared, slot))

    def advance(i: Array, so_far: tuple[State, State]) -> tuple[State, State]:
        step, slot = at(i)
        operands = StepOperands(plan, shared, 0, slot, COLUMNS)
        state = step.run(stream.next, operands, so_far[0])
        return state, [decay * operands.carry(n) for n, decay in enumerate(so_far[1])]

    stream = TileStream(shared.ring, run.count, reads)
    owned = StateTiles(index, head, TileRange(0, plan.key_tiles), tile, transposed=True)
    first = owned.identity() if tokens is None else owned.read(start)
    state, decay = stream.loop(advance, (first, [] if out.decay is None else owned.ones()))
    owned.write(out.last, state)
    if out.decay is not None:
        owned.write_diagonal(out.decay, decay)
