"""How a block of 128 threads shares out 32 channels of 16 states, and a chunk of tokens.

A thread plays two parts. It carries 2 channels by 2 states through every token, which gives even one row per
multiprocessor enough warps without a second pass. And of each group of 8 tokens it owns 2 channels of one token, which
it loads, activates and finishes. Shared memory takes values from the owners to the carriers, and partial sums back. It
is arranged by pairs of tokens, so that a carrier moves 16 bytes at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.decay import LOG2_E
from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.launch import Ref
from lax_linear.pallas_kernels.mosaic.threads import Span, fma, pick, product, spread, stack, unstack
from lax_linear.pallas_kernels.records import shaped
from lax_linear.pallas_kernels.selective.driver import softplus_and_slope
from lax_linear.pallas_kernels.selective.runs import CHANNELS, MOST_STATES, Cutting, Runs

GROUP, PAIRS = 8, 4  # tokens, and pairs of them
ALL = slice(None)


@dataclass(frozen=True)
class Tuning(Cutting):
    chunk: int = 16
    programs: int = 396  # three for each multiprocessor of an H100
    most_pieces: int = 32
    narrow_sums: bool = True  # the terms of db and dc cross threads in bfloat16 if x has that type


TUNING = Tuning()


class Inputs(NamedTuple):
    x: Array  # [B,T,C]
    dt: Array
    dy: Array | None
    b: Array  # [B,T,N]
    c: Array
    valid: Array | None  # [B,T] int32
    starts: Array | None  # [B,T] int32: where the state resets
    a: Array  # [C,N]
    d: Array  # [C]
    dt_bias: Array
    runs: Runs

    @property
    def grid(self) -> tuple[int, int]:
        return self.runs.row.shape[0], -(-self.x.shape[2] // CHANNELS)

    @property
    def pairs(self) -> int:
        """Of a chunk."""
        return TUNING.chunk // 2

    def staging(self) -> dict[str, Any]:
        """The shared memory from which carriers read a chunk."""
        widths = dict.fromkeys(("delta", "drive", "dy"), CHANNELS) | dict.fromkeys("bc", MOST_STATES)
        pairs = {name: shaped((self.pairs, 2 * width), jnp.float32) for name, width in widths.items()}
        return pairs | {"starts": shaped((TUNING.chunk,), jnp.int32)}


class Owned(NamedTuple):
    """An owner's values, [groups,2]; zeros for a skipped token."""

    x: Array
    delta: Array
    slope: Array  # ∂Δ/∂dt
    dy: Array | None
    live: Array  # positive unless it is skipped


class Pair(NamedTuple):
    """A carrier's values for two tokens. The axes are token, channel and state, and broadcast."""

    delta: Array
    drive: Array  # Δ·x
    b: Array
    decay: Array
    starts: Array | None

    def carried(self, token: int, state: Array) -> Array:
        """What passes between this token and the one before it."""
        return state if self.starts is None else jnp.where(spread(pick(self.starts, token), (2, 2)) != 0, 0.0, state)

    def states(self, state: Array) -> list[Array]:
        """After each token."""
        states = [state]
        for token, terms in enumerate(zip(unstack(self.decay), unstack(product(self.drive, self.b)), strict=True)):
            states.append(fma(self.carried(token, states[-1]), *terms))
        return states[1:]

    def reversed(self, read: tuple[Array, Array], d_state: Array) -> tuple[list[Array], list[Array]]:
        """For each token the gradient of its state and of the state before it, given dy and c."""
        own, before = [], [d_state]
        for token in (1, 0):
            own.append(fma(*(pick(factor, token) for factor in read), before[-1]))
            before.append(self.carried(token, product(own[-1], pick(self.decay, token))))
        return own[::-1], before[:0:-1]


class Block:
    """One run of one block of channels, inside a kernel. Each warpgroup of a launch has its own."""

    def __init__(self, inputs: Inputs, shared: SimpleNamespace, softplus: bool, run: Array, block: Array) -> None:
        self.inputs, self.shared, self.softplus, self.block = inputs, shared, softplus, block
        self.row, self.start, self.stop, self.slot = (column[run] for column in inputs.runs)
        self.groups = TUNING.chunk // GROUP
        self.chunks = lax.div(self.stop - self.start + (TUNING.chunk - 1), jnp.int32(TUNING.chunk))
        self.thread = thread = threads.thread_index()
        self.warp, self.lane = thread >> 5, thread & 31
        channels, self.size = inputs.a.shape
        # A vector load costs half if lanes 1 or 2 apart read the same, so each of those bits selects only one side.
        self.channel_pair, self.state_pair = (thread >> 1 & 1) + (thread >> 3 & 14), (thread & 1) + (thread >> 1 & 6)
        self.carried = (
            Span(block * CHANNELS + 2 * self.channel_pair, 2, stop=channels),
            Span(2 * self.state_pair, 2, stop=self.size),
        )
        self.token, self.owned = 2 * self.warp + (thread & 1), Span(block * CHANNELS + (thread & 30), 2, stop=channels)
        self.a = threads.load(inputs.a, self.carried) * LOG2_E
        self.d, self.dt_bias = (threads.load(ref, (self.owned,)) for ref in (inputs.d, inputs.dt_bias))

    def tokens(self, number: Array, token: Array) -> Span:
        """One of each group of a chunk."""
        return Span(self.start + number * TUNING.chunk + token, self.groups, GROUP, self.stop)

    def fetch(self, number: Array) -> list[Any]:
        """Start loading a chunk."""
        own = self.row, self.tokens(number, self.token)
        state = Span((self.lane >> 2) * 2 + (self.lane & 1), (), (), self.size)
        shared = self.row, self.tokens(number, 2 * self.warp + (self.lane >> 1 & 1)), state
        places = [(*own, self.owned)] * 3 + [shared] * 2 + [own] * 2
        fetched = [None if a is None else threads.fetch(a, at) for a, at in zip(self.inputs, places, strict=False)]
        threads.keep_order()
        return fetched

    def stage(self, number: Array, fetched: list[Any]) -> Owned:
        """Hand a chunk to the carriers, who must have finished reading the last one."""
        x, dt, dy, b, c, valid, starts = (packed and packed.value for packed in fetched)
        first = self.tokens(number, self.token).start
        inside = stack([self.stop - first - GROUP * group for group in range(self.groups)])
        live = spread(inside if valid is None else valid, (self.groups, 2), 1)
        dt += spread(self.dt_bias, (self.groups, 2))
        delta, slope = softplus_and_slope(threads, dt) if self.softplus else (dt, threads.full((self.groups, 2), 1.0))
        x, delta, slope, dy = jax.tree.map(lambda v: jnp.where(live > 0, v, 0.0), (x, delta, slope, dy))
        pairs = Span(self.warp, self.groups, PAIRS)
        for name, value in {"delta": delta, "drive": delta * x, "dy": dy, "b": b, "c": c}.items():
            if value is not None:
                place = self.lane if name in "bc" else Span(2 * self.lane, 2)
                threads.store(getattr(self.shared, name), (pairs, place), value)
        if starts is not None:
            threads.store(self.shared.starts, (Span(self.token, self.groups, GROUP),), starts, self.lane < 2)
        threads.synchronize()
        return Owned(x, delta, slope, dy, live)

    def per_channel(self, ref: Ref, pair: int) -> Array:
        return pick(load_square(ref, pair, self.channel_pair), ALL, ALL, None)

    def per_state(self, ref: Ref, pair: int) -> Array:
        return pick(load_square(ref, pair, self.state_pair), ALL, None)

    def pair(self, pair: int, decay: Array | None = None) -> Pair:
        delta, drive = (self.per_channel(ref, pair) for ref in (self.shared.delta, self.shared.drive))
        starts = None if self.inputs.starts is None else threads.load(self.shared.starts, (Span(2 * pair, 2),))
        decay = threads.exp2(product(delta, self.a)) if decay is None else decay
        return Pair(delta, drive, self.per_state(self.shared.b, pair), decay, starts)

    def reading(self, pair: int) -> tuple[Array, Array]:
        """dy and c."""
        return self.per_channel(self.shared.dy, pair), self.per_state(self.shared.c, pair)

    def add_over_states(self, sums: Ref, pair: int, u: Array, v: Array) -> None:
        """Leave this carrier's part of Σ u·v for the owners."""
        store_square(sums, pair, self.state_pair, self.channel_pair, value=dot(u, v, 2))

    def summed_over_states(self, sums: Ref, group: int) -> Array:
        """An owner's [2]."""
        every = Span(0, MOST_STATES // 2)
        return threads.fold(threads.load(sums, (group * PAIRS + self.warp, every, Span(2 * self.lane, 2))))

    def finish(self, ref: Ref, number: Array, group: int, value: Array) -> None:
        token = Span(self.tokens(number, self.token + GROUP * group).start, (), (), self.stop)
        threads.store(ref, (self.row, token, self.owned), value)

    def saved(self, number: Array) -> tuple:
        """Where a carrier keeps the state that enters a chunk."""
        return self.slot + number, self.block, Span(4 * self.thread, 4)


def launch(kernel: Callable[..., None], operands: Any, results: Any, shared: dict, name: str, inputs: Inputs) -> Any:
    shared = inputs.staging() | shared
    return threads.launch(kernel, operands, results, shared, name=f"selective_scan_{name}", grid=inputs.grid)


def state_sums(pairs: int) -> Array:
    """Shared memory for `add_over_states`. The spare columns keep a warp's stores in different banks."""
    return shaped((pairs, MOST_STATES // 2, 2 * CHANNELS + 8), jnp.float32)


def dot(u: Array, v: Array, axis: int) -> Array:
    """Over an axis of two."""
    (u0, u1), (v0, v1) = unstack(u, axis), unstack(v, axis)
    return fma(u1, v1, product(u0, v0))


def load_square(ref: Ref, *index: Any) -> Array:
    """[2,2] from the four neighbours that the last index counts, in one instruction."""
    return reshaped(threads.load(ref, (*index[:-1], Span(4 * index[-1], 4))), 2, 2)


def store_square(ref: Ref, *index: Any, value: Array) -> None:
    threads.store(ref, (*index[:-1], Span(4 * index[-1], 4)), reshaped(value, 4))


def reshaped(x: Array, *shape: int) -> Array:
    return threads.rearranged(lambda _, a: a.reshape(*shape, a.shape[-1]), x)
