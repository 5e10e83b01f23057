"""Third pass, from the last chunk to the first: carry the state's gradient and use it while it is on the chip."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.backend import TILE, launch, plgpu, repeat, warpgroup
from lax_linear.pallas_kernels.mosaic.linear import scalars
from lax_linear.pallas_kernels.mosaic.linear.factors import Factors
from lax_linear.pallas_kernels.mosaic.linear.layout import Run, Window, token_output
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.retreat import Feeds, Retreat, Reversed
from lax_linear.pallas_kernels.mosaic.linear.scan import Scanned
from lax_linear.pallas_kernels.mosaic.linear.stepping import (
    TILES,
    VECTORS,
    Keys,
    State,
    read_state,
    token_copies,
    value_blocks,
    write_state,
)
from lax_linear.pallas_kernels.mosaic.pipeline import Copy, Feed, pipeline_barriers, run_pipeline
from lax_linear.pallas_kernels.mosaic.registers import load_per_row, row_zeros, store_for_head
from lax_linear.pallas_kernels.mosaic.tiles import TileArray

_INVERSE = ("inverse",)
_KEYS = tuple(name for name in TILES if name not in _INVERSE)


def reverse_scan(plan: Plan, keys: Keys, v: Array, saved: Scanned | None, do: Array, d_final: Array | None) -> Reversed:
    """Without `saved`, only the initial state's gradient."""
    blocks = value_blocks(plan) if saved is None else 1
    tiles = plan.value_tiles // blocks
    if saved is None:
        workers, late, outputs = tiles, None, Reversed(plan.states())
        feeds = Feeds(Feed("throughout", 2, keys.count_copies(plan, TILES + VECTORS) + tiles, prepared=True))
    else:
        workers, outputs = max(plan.key_tiles, tiles), _outputs(plan, keys)
        late = saved.states, saved.updates if plan.delta else v
        feeds = Feeds(
            throughout=Feed("throughout", 2, keys.count_copies(plan, VECTORS) + tiles, prepared=True),
            inverse=Feed("inverse", 1, 1) if plan.delta else None,
            keys=Feed("keys", 1, keys.count_copies(plan, _KEYS)),
            saved=Feed("saved", 1, 1 + (1 if plan.delta else tiles)),
        )
    shared = keys.buffers(plan, 1 if feeds.keys else 2, 2) | pipeline_barriers([f for f in feeds if f], workers)
    shared |= {
        "tokens": TileArray((2 if saved is None else 3, workers)),
        "d_state": TileArray((workers, plan.key_tiles)),
        "work": TileArray((workers,)),
        "pairs": None if plan.per_channel else TileArray((2,)),
    }
    if saved is not None:
        shared |= {
            "u": TileArray((tiles,)),
            "state": TileArray((tiles, plan.key_tiles)),
            "sums": plgpu.SMEM((2, len(scalars.SUMS), 2, TILE), jnp.float32),
            "exchange": None if plan.per_channel else plgpu.SMEM((3, 2, TILE), jnp.float32),
            **{f"{part}_done": plgpu.Barrier(num_arrivals=workers) for part in ("values", "pairs", "keys")},
        }
    return launch(
        functools.partial(_kernel, plan, feeds, workers, tiles),
        (keys, late, do, d_final),
        outputs,
        shared,
        name="linear_attention_reverse_scan",
        grid=(plan.sequences * plan.pieces, plan.heads, blocks),
        warpgroups=workers + 1,
    )


def _outputs(plan: Plan, keys: Keys) -> Reversed:
    d_beta, d_gate = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), keys.scalars[:2])
    out = Reversed(plan.states(), token_output(plan, plan.value_tiles), d_beta)
    if not plan.per_channel:
        d, raw = (
            token_output(plan, plan.key_tiles),
            jax.ShapeDtypeStruct((*plan.states().shape[:2], 2, TILE), jnp.float32),
        )
        return out._replace(dq=d, dk=d, d_gate=d_gate, d_raw=None if keys.scalars.rate is None else raw)
    tiles = plan.temporary(plan.key_tiles)
    return out._replace(
        d_carry=plan.vectors(plan.key_tiles),
        d_q_read=tiles,
        d_k_read=tiles if plan.delta else None,
        d_k_write=tiles,
        d_pairs=plan.temporary(1 + plan.delta),
    )


def _kernel(
    plan: Plan,
    feeds: Feeds,
    workers: int,
    tiles: int,
    inputs: tuple,
    out: Reversed,
    shared: SimpleNamespace,
    *place: Array,
) -> None:
    (keys, late, do, d_final), (index, head, block) = inputs, place
    run, first = Run(plan, keys.layout, index), head * plan.value_tiles + block * tiles

    def window(i: Array) -> Window:
        return run.window(run.count - 1 - i)

    def throughout_copies(i: Array) -> list[Copy]:
        slot, names = feeds.throughout.slot(i), VECTORS if feeds.keys else TILES + VECTORS
        values = token_copies(do, shared.tokens[slot], window(i), first, tiles)
        return keys.copies(plan, names, shared, slot, window(i), head) + values

    def saved_copies(i: Array) -> list[Copy]:
        (states, u), here = late, (window(i).chunk, head)
        values = [Copy(u.at[here], shared.u)] if plan.delta else token_copies(u, shared.u, window(i), first, tiles)
        return [*values, Copy(states.at[here], shared.state)]

    def key_copies(names: tuple[str, ...], i: Array) -> list[Copy]:
        return keys.copies(plan, names, shared, 0, window(i), head)

    # In the order in which the workers release them.
    last: list[tuple[Feed | None, Any]] = [
        (feeds.keys, functools.partial(key_copies, _KEYS)),
        (feeds.saved, saved_copies),
    ]
    order: list[tuple[Feed | None, Any]] = [
        (feeds.throughout, throughout_copies),
        (feeds.inverse, functools.partial(key_copies, _INVERSE)),
        *(last if plan.per_channel else last[::-1]),
    ]
    copies: dict[Feed, Callable[[Array], list[Copy]]] = {feed: source for feed, source in order if feed}

    def retreat(i: Array, d_state: State) -> State:
        return Retreat(plan, feeds, workers, out, shared, i, window(i), head).run(d_state)

    def work() -> None:
        tile = block * tiles + jnp.minimum(warpgroup(), tiles - 1)
        d_state = repeat(0, run.count, retreat, read_state(plan, d_final, index, head, tile))
        pl.when(warpgroup() < tiles)(lambda: write_state(out.d_initial, index, head, tile, d_state))

    def finish(i: Array) -> None:
        slot, fetched = feeds.throughout.slot(i), chores.fetch(i)
        factors, sums, chunk = Factors(plan, shared.scalars.at[slot], None), shared.sums.at[slot], window(i).chunk
        if plan.delta:
            d_beta = scalars.sum_of_tiles(sums, scalars.Z_U, tiles) / factors.nonzero_beta()
            store_for_head(out.d_beta, chunk, head, d_beta)
        if plan.per_channel:
            for n in range(plan.key_tiles):
                out.d_carry[chunk, head, n] = load_per_row(sums.at[scalars.CARRY, n])
            return
        dg, gate = scalars.gate_gradient(factors, sums, fetched)
        if out.d_raw is not None:
            for n, part in enumerate((dg * gate.by_a_log, dg * gate.by_input)):
                out.d_raw[index, head, n] = part + jnp.where(
                    i > 0, load_per_row(out.d_raw.at[index, head, n]), row_zeros()
                )
            dg *= gate.by_input
        store_for_head(out.d_gate, chunk, head, dg)

    chores = keys.chores(plan, shared, feeds.throughout, window, head)
    chores = chores if late is None else chores._replace(finish=finish)
    run_pipeline(shared, run.count, workers, copies, lambda i: window(i).skipped(keys.layout), chores, work)
