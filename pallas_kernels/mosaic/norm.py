"""The gradients of RMSNorm (Zhang and Sennrich, arXiv:1910.07467) on any GPU, in one pass over memory.

    r = (mean(x²) + eps)^−½,  unit = r·x,  y = unit·weight·activation(gate)
    d_unit = dy·activation(gate)·weight,  dx = r·(d_unit − unit·mean(unit·d_unit))
    d_gate = dy·unit·weight·activation'(gate),  d_weight = Σ dy·activation(gate)·unit

A team of neighbouring threads holds a row. The blocks stay on their multiprocessors and take tiles of rows in turn.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.launch import Ref, unavailable
from lax_linear.pallas_kernels.mosaic.threads import WARP, Span
from lax_linear.pallas_kernels.norm import NormOperands, refusal, with_slope
from lax_linear.pallas_kernels.target import Target

_WARPGROUP, _MOST_THREADS = 128, 512


@dataclass(frozen=True)
class Tuning:
    vector: int = 8  # neighbouring channels of a thread
    vectors: int = 2  # of a thread, in one tile
    warpgroups: int = 396  # in all blocks, each of which writes partial sums for the weight


TUNING = Tuning()


def unsupported(x: Array, target: Target) -> str | None:
    return refusal(x) or unavailable(target, "threads", x.dtype)


class _Tiling:
    """A thread's registers are [rows, pieces of a row, channels]."""

    def __init__(self, x: Array) -> None:
        self.rows, self.channels = math.prod(x.shape[:-1]), x.shape[-1]
        vectors = pl.cdiv(self.channels, TUNING.vector)
        self.team = pl.next_power_of_2(vectors if vectors <= WARP else max(WARP, pl.cdiv(vectors, TUNING.vectors)))
        self.team = min(self.team, _MOST_THREADS)
        self.threads, pieces = max(self.team, _WARPGROUP), pl.cdiv(vectors, self.team)
        self.teams, self.shape = self.threads // self.team, (max(1, TUNING.vectors // pieces), pieces, TUNING.vector)
        self.tiles = pl.cdiv(self.rows, self.teams * self.shape[0])
        self.blocks = min(self.tiles, TUNING.warpgroups * _WARPGROUP // self.threads)

    def own_team(self) -> Array:
        return threads.thread_index() >> (self.team.bit_length() - 1)

    def columns(self) -> Span:
        _, pieces, vector = self.shape
        stop = None if pieces * vector * self.team == self.channels else self.channels
        return Span(
            (threads.thread_index() & (self.team - 1)) * vector, (pieces, vector), (self.team * vector, 1), stop
        )

    def place(self, tile: Array) -> tuple[Span, Span]:
        rows = self.shape[0]
        return Span(tile * (self.teams * rows) + self.own_team(), rows, self.teams, self.rows), self.columns()

    def means(self, shared: SimpleNamespace, turn: Array, *terms: Array) -> list[Array]:
        """Over each row, spread over it again."""
        sums = threads.stack([threads.fold(threads.fold(term, 1), 1) for term in terms])
        sums = threads.across_lanes(sums, min(self.team, WARP))
        if self.team > WARP:
            # Turns alternate between two buffers, so one barrier is enough.
            warps, thread = self.team // WARP, threads.thread_index()
            own = turn & 1, Span(0, len(terms)), Span(0, self.shape[0])
            threads.store(shared.sums, (*own, thread >> 5), sums, thread & (WARP - 1) == 0)
            threads.synchronize()
            sums = threads.fold(threads.load(shared.sums, (*own, Span(self.own_team() * warps, warps))), 2)
        return threads.unstack(sums * (1 / self.channels))

    def spread(self, per_row: Array) -> Array:
        return threads.spread(per_row, self.shape, 1, 2)

    def fold(self, arrays: Any, block: Array, body: Callable[..., Any], carry: Any = None) -> Any:
        """`body(turn, place, carry, *values)` for each of the block's tiles."""

        ahead = self.threads < _MOST_THREADS  # So many threads have no registers for a second tile.

        def fetch(turn: Array) -> list[Any]:
            place = self.place(block + turn * self.blocks)
            return [None if a is None else threads.fetch(a, place, cache=".nc") for a in arrays]

        def step(turn: Array, both: tuple[Any, Any]) -> tuple[Any, Any]:
            upcoming, current = (fetch(turn + 1), both[1]) if ahead else (None, fetch(turn))
            threads.keep_order()
            values = (a and a.value for a in current)
            return body(turn, self.place(block + turn * self.blocks), both[0], *values), upcoming

        turns = lax.div(self.tiles - block + (self.blocks - 1), jnp.int32(self.blocks))
        return lax.fori_loop(jnp.int32(0), turns, step, (carry, fetch(jnp.int32(0)) if ahead else None))[0]

    def launch(self, kernel: Callable[..., None], arrays: Any, weight: Array, results: Any, name: str) -> Any:
        flat = jax.tree.map(lambda a: a.reshape(self.rows, self.channels), arrays)
        shared = {"sums": jax.ShapeDtypeStruct((2, 2, self.shape[0], self.threads // WARP), jnp.float32)}
        sizes: dict[str, Any] = {"grid": (self.blocks,), "warpgroups": self.threads // _WARPGROUP}
        return threads.launch(kernel, (flat, weight), results, shared, name=name, **sizes)

    def like(self, a: Array | None) -> Any:
        return None if a is None else jax.ShapeDtypeStruct((self.rows, self.channels), a.dtype)


def gradients(
    inputs: NormOperands, dy: Array, onto: Array | None, *, eps: float, activation: str | None
) -> NormOperands:
    """For `dy`, the gradient of `RMSNorm(x) · activation(gate)`. `onto` is added to that of `x`."""
    tiling, shape = _Tiling(inputs.x), inputs.x.shape

    def kernel(refs: tuple[Any, Ref], out: NormOperands, shared: SimpleNamespace, block: Array) -> None:
        weight = threads.spread(threads.load(refs[1], (tiling.columns(),)), tiling.shape, 0)

        def step(
            turn: Array, place: tuple[Span, Span], d_weight: Array, x: Array, gate: Any, dy: Array, onto: Any
        ) -> Array:
            value, slope = (1.0, None) if gate is None else _activated(gate, activation)
            d_normed = dy * value
            d_unit = d_normed * weight
            squares, along = tiling.means(shared, turn, x * x, x * d_unit)
            scale = threads.rsqrt(squares + eps)
            if not eps:  # Rows past the end hold zeros.
                rows = threads.stack([place[0].start + n * tiling.teams for n in range(len(scale))])
                scale = jnp.where(rows < tiling.rows, scale, 0.0)
            along, scale = tiling.spread(along * scale), tiling.spread(scale)
            unit = x * scale
            dx = (d_unit - unit * along) * scale
            threads.store(out.x, place, dx if onto is None else dx + onto)
            if slope is not None:
                threads.store(out.gate, place, dy * unit * weight * slope)
            return sum(threads.unstack(d_normed * unit), d_weight)

        d_weight = tiling.fold(refs[0], block, step, threads.full(tiling.shape[1:], 0.0))
        threads.store(out.weight, (block * tiling.teams + tiling.own_team(), tiling.columns()), d_weight)

    parts = jax.ShapeDtypeStruct((tiling.blocks * tiling.teams, tiling.channels), jnp.float32)
    results = NormOperands._make((tiling.like(inputs.x), tiling.like(inputs.gate), parts))
    d = tiling.launch(kernel, (inputs.x, inputs.gate, dy, onto), inputs.weight, results, "rms_norm_backward")
    return NormOperands(d.x.reshape(shape), None if d.gate is None else d.gate.reshape(shape), d.weight.sum(0))


def _activated(gate: Array, activation: str | None) -> tuple[Array, Array]:
    return with_slope(gate, threads.sigmoid(gate), activation)
