"""What the decoding kernels share: a thread's channels of a vector, and its tile of one head's state."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.decoding import Held
from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.launch import Ref
from lax_linear.pallas_kernels.mosaic.threads import WARP, Span
from lax_linear.pallas_kernels.operands import L2NORM_EPS

VECTOR = 4  # float32 elements in the widest load


class Channels(NamedTuple):
    """A thread's channels among `size`: `runs` runs of `width` neighbours, `step` apart from `start`."""

    start: Any
    runs: int
    width: int
    step: int
    size: Any

    @classmethod
    def over_warp(cls, size: int) -> "Channels":
        """A whole vector, of which each warp has a copy."""
        width = min(VECTOR, 1 << ((size - 1) // WARP).bit_length())
        return cls(lane() * width, -(-size // (WARP * width)), width, WARP * width, size)

    def span(self, offset: Any = 0, aligned: int = 0) -> Span:
        """In an array whose channels begin at `offset`, which is a multiple of `aligned`."""
        aligned = math.gcd(self.width, aligned, self.size if isinstance(self.size, int) else 0)
        return Span(offset + self.start, (self.runs, self.width), (self.step, 1), offset + self.size, aligned)

    @property
    def padded(self) -> Span:
        """In shared memory, which has room for those beyond `size`."""
        return Span(self.start, (self.runs, self.width), (self.step, 1))

    def read(self, ref: Ref, *index: Any, mask: Array | None = None) -> Array:
        return threads.load(ref, (*index, self.span()), mask)

    def write(self, ref: Ref, *index: Any, value: Array, mask: Array | None = None) -> None:
        threads.store(ref, (*index, self.span()), value, mask)


def lane() -> Array:
    return threads.thread_index() & (WARP - 1)


def warp() -> Array:
    return threads.thread_index() >> 5


def padded_size(size: int) -> int:
    return -(-size // (WARP * VECTOR)) * WARP * VECTOR


def inner(a: Array, b: Array) -> Array:
    """Of two vectors that lie over a warp."""
    return threads.across_lanes(threads.dot(_flat(a), _flat(b)))


def unit_length(x: Array) -> Array:
    return threads.product(x, threads.rsqrt(inner(x, x) + L2NORM_EPS))


def raw_decay(gate: Array, a_log: Array, lower_bound: float | None) -> Array:
    """e^g, from a gate with its bias. As `activate_gate`, without `jnp.maximum`, which Turing lacks."""
    rate, gate = threads.exp(a_log), jnp.where(gate > 1e30, 1e30, jnp.where(gate < -1e30, -1e30, gate))
    if lower_bound is not None:
        return threads.exp(lower_bound * threads.sigmoid(rate * gate))
    small = threads.exp(-jnp.abs(gate))
    series = small * threads.fma(small, threads.fma(small, 1 / 3, -0.5), 1.0)  # 1 + small rounds slow decays away
    softplus = jnp.where(gate < 0, 0.0, gate) + jnp.where(small < 0.03, series, threads.log2(1 + small) * math.log(2))
    return threads.exp(-rate * softplus)


class StateTile(NamedTuple):
    """A thread's part of one head's state, as registers [keys, values] whether or not the pool is `transposed`."""

    head: Array
    keys: Channels
    values: Channels
    transposed: bool = False

    def read(self, pool: Ref, slot: Array, mask: Array | None = None, *, cache: str = "") -> Array:
        state = threads.load(pool, self._place(slot), mask, cache=cache)
        return self._turned(_reshaped(state, *self._in_pool(self.keys.runs * self.keys.width, self.values.width)))

    def prefetch(self, pool: Ref, slot: Array) -> None:
        threads.prefetch(pool, self._place(slot))

    def write(self, pool: Ref, slot: Array, state: Array) -> None:
        shape = sum(self._in_pool((self.keys.runs, self.keys.width), (1, self.values.width)), ())
        threads.store(pool, self._place(slot), _reshaped(self._turned(state), *shape))

    def with_held(self, state: Array, held: Held, row: Array, count: Array) -> Array:
        """The state with the first `count` held updates folded in, for a count above 0."""

        def add(i: Array, state: Array) -> Array:
            k, u = self.keys.read(held.keys, row, self.head, i), self.values.read(held.updates, row, self.head, i)
            return plus_outer(state, k, u)

        return lax.fori_loop(jnp.int32(0), count, add, decayed(state, self.keys.read(held.decay, row, self.head)))

    def _place(self, slot: Array) -> tuple:
        return (slot, self.head, *self._in_pool(self.keys.span(), self.values.span()))

    def _in_pool(self, keys: Any, values: Any) -> tuple:
        return (values, keys) if self.transposed else (keys, values)

    def _turned(self, state: Array) -> Array:
        return threads.rearranged(lambda _, a: a.swapaxes(0, 1), state) if self.transposed else state


def decayed(state: Array, decay: Array) -> Array:
    return threads.product(state, _along_keys(decay) if decay.ndim > 1 else decay)


def plus_outer(state: Array, k: Array, u: Array) -> Array:
    return threads.fma(_along_keys(k), u, state)


def contract(state: Array, x: Array, start: Array | float = 0.0) -> Array:
    """This thread's terms of Sᵀx."""
    return threads.dot(_reshaped(state, len(state), 1, -1), _reshaped(x, -1, 1, 1), start)


def _reshaped(x: Array, *shape: int) -> Array:
    return x.reshape(*shape, x.shape[-1])


def _flat(x: Array) -> Array:
    return _reshaped(x, -1)


def _along_keys(x: Array) -> Array:
    return _reshaped(x, -1, 1)
