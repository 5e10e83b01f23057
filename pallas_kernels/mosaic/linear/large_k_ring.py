"""What the scans over a large K share. A chunk's q and k do not fit beside the state, so they pass through a ring.

A warpgroup holds up to 256 key channels of the state. Two warpgroups take a tile of value channels each or, with more
key channels than that, half of the same tile each; the second then repeats what the first does with the tokens.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, TypeVar

from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.hopper.pipeline import Stage, pipeline_barriers, rendezvous, run_pipeline
from lax_linear.pallas_kernels.mosaic.launch import Ref, launch, plgpu, repeat, warpgroup
from lax_linear.pallas_kernels.mosaic.linear.chunk_buffers import (
    KEYS,
    PAIRWISE,
    VECTORS,
    KeyInputs,
    StepOperands,
    token_copies,
)
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.state import State, StateTiles, TileRange, value_blocks
from lax_linear.pallas_kernels.mosaic.linear.tuning import TUNING
from lax_linear.pallas_kernels.mosaic.linear.varlen import ChunkWindow, Run, TokenOutput
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy
from lax_linear.pallas_kernels.mosaic.tiles.fragments import narrow
from lax_linear.pallas_kernels.mosaic.tiles.matmul import AsyncMatmul, results
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, Tiles, publish, wait_for_stores


@dataclass(frozen=True)
class RingPlan:
    """The static shape of a launch. `names` are the keys in the order of their use."""

    plan: Plan
    names: tuple[str, ...]
    halves: int  # of the key channels: 1 or 2
    value_tiles: int  # in a block
    vectors: Stage
    tokens: Stage  # v or do, and the pairwise tiles
    ring: Stage

    @property
    def consumers(self) -> int:
        return self.halves * self.value_tiles

    @property
    def key_tiles(self) -> int:
        """In a warpgroup's state, and in a slot of the ring."""
        return self.plan.key_tiles // self.halves


PerChunk = TypeVar("PerChunk")


class RingOutputs(NamedTuple, Generic[PerChunk]):
    final: Array  # [runs,HV,K,V]
    decay: Array | None  # [runs,HV,key tile,TILE], over the whole run
    tokens: PerChunk  # whatever is written for each chunk


def run_ring(
    plan: Plan,
    keys: KeyInputs,
    names: Sequence[str],
    tokens: Array | None,
    initial: Array | None,
    outputs: RingOutputs[PerChunk],
    through: Callable[["RingStep", PerChunk, State], State],
    *,
    name: str,
    reverse: bool = False,
) -> RingOutputs[PerChunk]:
    """Takes the state `through` each chunk. Without `tokens`, it starts as the identity."""
    halves = -(-plan.key_tiles // TUNING.state_tiles)
    value_tiles = 1 if halves > 1 else plan.value_tiles // value_blocks(plan)
    ring_copies = 1 if plan.per_channel else plan.key_tiles // halves
    stages = (
        Stage("vectors", 2, keys.count_copies(plan, VECTORS), prepared=True),
        Stage("tokens", 1, keys.count_copies(plan, PAIRWISE) + (tokens is not None) * value_tiles, prefetched=True),
        Stage("ring", TUNING.ring_slots, ring_copies, prefetched=True, fills=len(names) * halves),
    )
    ring_plan = RingPlan(plan, tuple(names), halves, value_tiles, *stages)
    shared = keys.buffers(plan, 1, 2) | dict.fromkeys(KEYS) | pipeline_barriers(stages, ring_plan.consumers)
    shared |= {
        "ring": TileArray((TUNING.ring_slots, ring_plan.key_tiles)),
        "tokens": None if tokens is None else TileArray((value_tiles,)),
        "state": TileArray((ring_plan.consumers, ring_plan.key_tiles)),
        "work": TileArray((ring_plan.consumers,)),
        **{f"state_{use}": plgpu.Barrier(num_arrivals=halves) for use in ("written", "read") if halves > 1},
    }

    def kernel(
        inputs: tuple, out: RingOutputs, shared: SimpleNamespace, index: Array, head: Array, block: Array
    ) -> None:
        keys, tokens, initial = inputs
        run = Run(plan, keys.varlen, index)

        def window(i: Array) -> ChunkWindow:
            return run.window(run.count - 1 - i if reverse else i)

        def work() -> None:
            value_tile, half = (block, warpgroup()) if halves > 1 else (block * value_tiles + warpgroup(), 0)
            owned = StateTiles(index, head, TileRange(half * ring_plan.key_tiles, ring_plan.key_tiles), value_tile)

            def step(i: Array, before: tuple[State, list[Array]]) -> tuple[State, list[Array]]:
                ring_plan.vectors.wait(shared, i)
                chunk = RingStep(ring_plan, shared, owned, i, window(i))
                state = through(chunk, out.tokens, before[0])
                decay = [x * chunk.step.carry(owned.keys.first + n) for n, x in enumerate(before[1])]
                ring_plan.vectors.release(shared, i)
                return state, decay

            state = owned.identity() if tokens is None else owned.read(initial)
            state, decay = repeat(0, run.count, step, (state, [] if out.decay is None else owned.ones()))
            owned.write(out.final, state)
            if out.decay is not None:
                owned.write_diagonal(out.decay, decay)

        copies = _copies(ring_plan, keys, tokens, shared, window, head, block)
        hooks = keys.hooks(plan, shared, ring_plan.vectors, window, head)
        run_pipeline(
            shared, run.count, ring_plan.consumers, copies, lambda i: window(i).skipped(keys.varlen), hooks, work
        )

    grid = (plan.sequences * plan.pieces, plan.heads, plan.value_tiles // value_tiles)
    return launch(
        kernel, (keys, tokens, initial), outputs, shared, name=name, grid=grid, warpgroups=ring_plan.consumers + 1
    )


def _copies(
    ring_plan: RingPlan,
    keys: KeyInputs,
    tokens: Ref,
    shared: SimpleNamespace,
    window: Callable[[Array], ChunkWindow],
    head: Array,
    block: Array,
) -> dict[Stage, Callable[[Array], list[Copy]]]:
    plan, ring = ring_plan.plan, ring_plan.ring

    def vectors(i: Array) -> list[Copy]:
        return keys.copies(plan, VECTORS, shared, ring_plan.vectors.slot(i), window(i), head)

    def tokens_and_pairwise(i: Array) -> list[Copy]:
        first = head * plan.value_tiles + block * ring_plan.value_tiles
        values = [] if tokens is None else token_copies(tokens, shared.tokens, window(i), first, ring_plan.value_tiles)
        return values + keys.copies(plan, PAIRWISE, shared, 0, window(i), head)

    def ring_keys(i: Array) -> list[Copy]:
        copies = []
        for n in range(ring.fills):
            name, key_range = (
                ring_plan.names[n // ring_plan.halves],
                TileRange(n % ring_plan.halves * ring_plan.key_tiles, ring_plan.key_tiles),
            )
            copies += keys.copy(plan, name, shared.ring[ring.slot(i * ring.fills + n)], window(i), head, key_range)
        return copies

    # The ring comes last: a chunk's later fills wait for work that needs the other two.
    return {ring_plan.vectors: vectors, ring_plan.tokens: tokens_and_pairwise, ring: ring_keys}


class RingStep:
    """One warpgroup's view of one chunk. A method that starts products returns the function that finishes them."""

    def __init__(
        self, ring_plan: RingPlan, shared: SimpleNamespace, owned: StateTiles, i: Array, window: ChunkWindow
    ) -> None:
        self.ring_plan, self.shared, self.owned, self.i, self.window = ring_plan, shared, owned, i, window
        self.plan, self.me, self.split = ring_plan.plan, warpgroup(), ring_plan.halves > 1
        self.step = StepOperands(self.plan, shared, 0, ring_plan.vectors.slot(i))
        self.state, self.work = shared.state[self.me], shared.work[self.me]
        self.tokens: Any = None if shared.tokens is None else shared.tokens[0 if self.split else self.me]

    def wait_for_tokens(self) -> None:
        self.ring_plan.tokens.wait(self.shared, self.i)

    def release_tokens(self) -> None:
        self.ring_plan.tokens.release(self.shared, self.i)

    def publish_state(self, state: State) -> None:
        publish(*((self.state[n], narrow(part)) for n, part in enumerate(state)))
        if self.split:
            rendezvous(self.shared.state_written)

    def retire_state(self) -> None:
        """Frees the published state's tiles for other values."""
        wait_for_stores()
        if self.split:
            rendezvous(self.shared.state_read)

    def times_state(self, name: str, *, again: bool = False) -> Callable[[], Array]:
        """The keys of that name times the published state. With `again`, they stay for `add_to_state`."""

        def start(half: int, onto: Array | None) -> Callable[[], Array]:
            fill, state = self._fill(name, half), self.shared.state[half] if self.split else self.state
            self.ring_plan.ring.wait(self.shared, fill)
            total = AsyncMatmul(*((keys, state[n]) for n, keys in enumerate(self._tiles(fill))), onto=onto)

            def finish() -> Array:
                result = total.result()
                if not again:
                    self.ring_plan.ring.release(self.shared, fill)
                return result

            return finish

        return start(1, start(0, None)()) if self.split else start(0, None)

    def add_to_state(self, state: State, name: str, tokens: Tiles, *, again: bool = False) -> Callable[[], State]:
        """`state` plus the transposed keys of that name times `tokens`. With `again`, they have stayed."""
        fills = [self._fill(name, half) for half in range(self.ring_plan.halves)]
        for fill in () if again else fills:
            self.ring_plan.ring.wait(self.shared, fill)
        mine = self._tiles(self._fill(name, self.me if self.split else 0))
        sums = [AsyncMatmul((keys.T, tokens), onto=part) for keys, part in zip(mine, state, strict=True)]

        def finish() -> State:
            state = results(sums)
            for fill in fills:
                self.ring_plan.ring.release(self.shared, fill)
            return state

        return finish

    def write_tokens(self, tile: Tiles, out: TokenOutput) -> None:
        first = self.owned.head * self.plan.value_tiles
        self._once(lambda: self.window.write(tile, out, first + self.owned.value_tile))

    def save(self, tiles: Tiles, out: Ref) -> None:
        """One tile into a [chunks,HV,value tile] array, or the state into a [chunks,HV,value tile,key tile] one."""
        place = out.at[self.window.chunk, self.owned.head, self.owned.value_tile]
        if tiles is self.state:
            plgpu.copy_smem_to_gmem(tiles.plain, place.at[self.owned.keys.slice])
        else:
            self._once(lambda: plgpu.copy_smem_to_gmem(tiles.plain, place))

    def _once(self, write: Callable[[], None]) -> None:
        pl.when(self.me == 0)(write) if self.split else write()

    def _fill(self, name: str, half: Array | int) -> Array:
        return self.i * self.ring_plan.ring.fills + self.ring_plan.names.index(name) * self.ring_plan.halves + half

    def _tiles(self, fill: Array) -> list[Tiles]:
        slot = self.shared.ring[self.ring_plan.ring.slot(fill)]
        return [slot[n] for n in range(self.ring_plan.key_tiles)]
