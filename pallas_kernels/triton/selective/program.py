"""How a program reads its share of the work.

A program is one warp that takes 32 channels through a run of tokens, a chunk at a time. A channel's states come in
groups of four: a tile [channels,4] loads as one 16-byte vector a thread, which makes Triton keep whole rows in a
thread, so that sums over the states cross no threads.
"""

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.selective.driver import softplus_and_slope
from lax_linear.pallas_kernels.selective.runs import CHANNELS, Runs
from lax_linear.pallas_kernels.triton import fast_math
from lax_linear.pallas_kernels.triton.backend import Ref, iota, load, store
from lax_linear.pallas_kernels.triton.fast_math import fma
from lax_linear.pallas_kernels.triton.selective.tuning import Tuning

GROUP = 4


@dataclass(frozen=True)
class Settings:
    softplus: bool
    tuning: Tuning
    ragged: bool  # a run may end inside a chunk


class Inputs(NamedTuple):
    """Channels are padded to whole programs, except in `x` and `dt`, and tokens by a chunk."""

    x: Array  # [B,T,C]
    dt: Array  # [B,T,C]
    a: Array  # [groups,C,4], times log₂e
    b: Array  # [B,T,groups·4]
    c: Array
    d: Array  # [C]
    dt_bias: Array
    valid: Array | None  # [B,T] int32
    starts: Array | None  # [B,T] int32: where the state resets


class Token(NamedTuple):
    """One token's values for a program's channels; zeros if it is skipped."""

    at: Array
    x: Array
    delta: Array
    slope: Array  # ∂Δ/∂dt
    inside: Array | None  # whether it lies in the run
    live: Array | None  # and is not skipped
    starts: Array | None

    def carried(self, state: Array) -> Array:
        """What passes between this token and the one before it."""
        return state if self.starts is None else jnp.where(self.starts, 0.0, state)

    def decay(self, a: Array) -> Array:
        return fast_math.exp2(self.delta[:, None] * a)


class Program:
    """One run of one block of channels, inside a kernel."""

    def __init__(self, inputs: Inputs, runs: Runs, settings: Settings, run: Array, block: Array) -> None:
        self.inputs, self.settings, self.run = inputs, settings, run
        self.row, self.start, self.stop, self.slot = (column[run] for column in runs)
        self.chunk, self.width = settings.tuning.chunk, CHANNELS
        if not settings.ragged:
            self.start = pl.multiple_of(self.start, self.chunk)
        self.chunks = lax.div(self.stop - self.start + (self.chunk - 1), jnp.int32(self.chunk))
        self.channels = pl.ds(block * self.width, self.width)
        self.groups = range(inputs.a.shape[0])
        count = inputs.x.shape[2]
        self._real = None if count % self.width == 0 else block * self.width + iota((self.width,)) < count
        self._bias = inputs.dt_bias[self.channels]

    def load_states(self, ref: Ref, *index: Array) -> list[Array]:
        return [ref[*index, group, self.channels, :] for group in self.groups]

    def store_states(self, ref: Ref, states: list[Array], *index: Array) -> None:
        for group in self.groups:
            ref[*index, group, self.channels, :] = states[group]

    def over_groups(self, body: Callable[..., tuple[Any, Any]], per_group: list, carry: Any) -> tuple[list, Any]:
        """Run `own, carry = body(group, a, own, carry)` on each group's own item.

        Registers cannot be indexed, so the list rotates. Unrolling instead compiles ten times slower.
        """

        def step(group: Array, both: tuple[list, Any]) -> tuple[list, Any]:
            (own, *others), carry = both
            own, carry = body(group, self.inputs.a[group, self.channels, :], own, carry)
            return [*others, own], carry

        return lax.fori_loop(jnp.int32(0), jnp.int32(len(per_group)), step, (per_group, carry))

    def shared(self, ref: Ref, token: Token, group: Array) -> Array:
        """A group of `b` or `c`. Every thread loads the same vector, which is cheaper than passing it around."""
        return ref[self.row, jnp.full(self.width, token.at), pl.ds(group * GROUP, GROUP)]

    def tokens(self, number: Array) -> list[Token]:
        return [self._token(self.start + number * self.chunk + i) for i in range(self.chunk)]

    def load(self, ref: Ref, index: Array, live: Array | None) -> Array:
        return load(ref, (self.row, index, self.channels), _both(self._real, live)).astype(jnp.float32)

    def store(self, ref: Ref, token: Token, value: Array) -> None:
        store(ref, (self.row, token.at, self.channels), value, _both(self._real, token.inside))

    def _token(self, index: Array) -> Token:
        inside = index < self.stop if self.settings.ragged else None
        valid, starts = (None if ref is None else ref[self.row, index] != 0 for ref in self.inputs[-2:])
        live = _both(inside, valid)
        x, dt = (self.load(ref, index, live) for ref in self.inputs[:2])
        dt += self._bias
        delta, slope = softplus_and_slope(fast_math, dt) if self.settings.softplus else (dt, jnp.ones_like(dt))
        if live is not None:
            delta, slope = jnp.where(live, delta, 0.0), jnp.where(live, slope, 0.0)
        return Token(index, x, delta, slope, inside, live, starts)


def add_products(total: Array, u: Array, v: Array) -> Array:
    """total + Σ u·v over a group, column by column so that each term is one instruction."""
    for pair in zip(jnp.split(u, GROUP, 1), jnp.split(v, GROUP, 1), strict=True):
        total = fma(*(column.reshape(-1) for column in pair), total)
    return total


def _both(*conditions: Array | None) -> Array | None:
    given = [c for c in conditions if c is not None]
    return functools.reduce(operator.and_, given) if given else None
