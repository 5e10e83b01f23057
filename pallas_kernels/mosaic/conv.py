"""The short causal convolution of Mamba (arXiv:2312.00752) with its activation, in one pass each way, on any GPU.

    z_t = bias + Σ_j w_j·x_{t−j},  y = silu(z), where tap j counts from the newest
    dz = dy·silu'(z),  dx_t = Σ_j w_j·dz_{t+j},  dw_j = Σ_t x_{t−j}·dz_t,  d_bias = Σ_t dz_t

A thread walks a run of steps with a few channels. It keeps the last inputs in registers, and so reads each once.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.conv import MOST_TAPS, ConvOperands
from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.launch import Ref, unavailable
from lax_linear.pallas_kernels.mosaic.threads import Packed, Span
from lax_linear.pallas_kernels.target import Target

THREADS = 128


@dataclass(frozen=True)
class Tuning:
    channels: int = 4  # of a thread
    batch: int = 8  # steps that are loaded together
    blocks: int = 8448  # to aim for
    least_run: int = 64
    ahead: bool = False  # whether a batch is loaded while the one before it is used


FORWARD, BACKWARD = Tuning(), Tuning(blocks=528, ahead=True)


def unsupported(x: Array, weight: Array, target: Target) -> str | None:
    if x.dtype == jnp.float64:
        return "the kernels have no float64"
    if jax.export.is_symbolic_dim(x.size):
        return f"x has the shape {list(x.shape)}"
    if len(weight) > MOST_TAPS:
        return f"W = {len(weight)} is above {MOST_TAPS}"
    return unavailable(target, "threads", x.dtype)


class _Plan(NamedTuple):
    grid: tuple[int, int, int]  # rows, runs and blocks of channels
    run: int
    tuning: Tuning
    columns: range


def _plan(inputs: ConvOperands, columns: range, tuning: Tuning) -> _Plan:
    (rows, steps), most = inputs.reach.shape, pl.next_power_of_2(pl.cdiv(len(columns), THREADS))
    # Every tap costs registers for each channel.
    channels = min(tuning.channels // pl.cdiv(len(inputs.weight), 4), most)
    across = pl.cdiv(len(columns), channels * THREADS)
    run = max(tuning.least_run, pl.cdiv(steps, max(1, tuning.blocks // (rows * across))))
    run = pl.cdiv(min(run, steps), tuning.batch) * tuning.batch
    return _Plan((rows, pl.cdiv(steps, run), across), run, replace(tuning, channels=channels), columns)


class _Batch(NamedTuple):
    """Consecutive steps, on their way from memory."""

    reach: Packed
    order: Packed | None
    arrays: list[list[Packed]]


class _Step(NamedTuple):
    taps: list[Array]  # whether each tap lies in the step's document
    order: Array  # as in `ConvOperands`, or 0 outside the row
    x: Array
    dy: Any = None


class _Walk:
    """One thread's channels of one run. Lists over taps start with the newest."""

    def __init__(self, refs: ConvOperands, plan: _Plan, row: Array, run: Array, block: Array) -> None:
        self.refs, self.plan, self.row, self.start = refs, plan, row, run * plan.run
        self.kept, self.size = refs.weight.shape[0] - 1, plan.tuning.channels
        self.channel = (block * THREADS + threads.thread_index()) * self.size
        self.inputs, self.outputs = self._channels(plan.columns.start), self._channels(0)
        self.weights = threads.unstack(threads.load(refs.weight, (Span(0, self.kept + 1), self.inputs)))[::-1]
        self.bias = threads.load(refs.bias, (self.inputs,))

    def _channels(self, first: int) -> Span:
        width = len(self.plan.columns)
        stop = first + width if width % (THREADS * self.size) else None
        return Span(first + self.channel, self.size, stop=stop, aligned=math.gcd(first, self.size))

    def _span(self, first: Array, count: int, stop: Any) -> Span:
        return Span(first, count, stop=jnp.minimum(stop, self.refs.reach.shape[1]), aligned=1)

    def _fetch(self, arrays: list[Ref], first: Array, count: int, stop: Any) -> _Batch:
        """Steps outside the row, or from `stop` on, are skipped. Skipped steps read zeros."""
        steps, fetch = self._span(first, count, stop), functools.partial(threads.fetch, cache=".nc")
        reach = fetch(self.refs.reach, (self.row, steps), first >= 0)
        if self.refs.order is None:
            return _Batch(reach, None, [[fetch(a, (self.row, steps, self.inputs), first >= 0)] for a in arrays])
        order = fetch(self.refs.order, (self.row, steps), first >= 0)
        tokens = threads.unstack(jnp.where(reach.value > 0, order.value - 1, -1))
        return _Batch(reach, order, [[fetch(a, (self.row, t, self.inputs), t >= 0) for t in tokens] for a in arrays])

    def _steps(self, batch: _Batch, first: Array) -> Iterator[_Step]:
        taps = zip(*(threads.unstack(batch.reach.value > tap) for tap in range(self.kept + 1)), strict=True)
        if batch.order is None:
            values = [threads.unstack(a.value) for (a,) in batch.arrays]
            orders = [first + (n + 1) for n in range(len(values[0]))]
            orders = [jnp.where(n > self.refs.reach.shape[1], 0, n) for n in orders]
        else:
            values, orders = [[row.value for row in a] for a in batch.arrays], threads.unstack(batch.order.value)
        for own, order, x, *dy in zip(taps, orders, *values, strict=True):
            if self.refs.state is not None:
                x += threads.load(self.refs.state, (-1 - order, self.inputs), order < 0, cache=".nc")
            yield _Step(list(own), order, x, *dy)

    def read(self, arrays: list[Ref], first: Array) -> list[_Step]:
        """W−1 steps."""
        return list(self._steps(self._fetch(arrays, first, self.kept, first + self.kept), first)) if self.kept else []

    def before(self) -> list[Array]:
        """The W−1 inputs before the run."""
        return [step.x for step in self.read([self.refs.x], self.start - self.kept)][::-1]

    def write(self, ref: Ref, order: Array, value: Array) -> None:
        threads.store(ref, (self.row, order - 1, self.outputs), value, order > 0)

    def convolved(self, step: _Step, before: list[Array]) -> Array:
        z = threads.fma(self.weights[0], step.x, self.bias)
        for within, weight, x in zip(step.taps[1:], self.weights[1:], before, strict=True):
            z = threads.fma_where(within, weight, x, z)  # A product with zero would let NaN cross documents.
        return z

    def fold(self, arrays: list[Ref], start: Array, body: Callable[[Any, _Step], Any], carry: Any) -> Any:
        """`body(carry, step)` along a run's worth of steps."""
        size, stop, tuning = self.plan.tuning.batch, start + self.plan.run, self.plan.tuning

        def turn(index: Array, both: tuple[Any, _Batch]) -> tuple[Any, Any]:
            first = start + index * size
            upcoming = self._fetch(arrays, first + size * tuning.ahead, size, stop)
            threads.keep_order()
            if not tuning.ahead:
                return functools.reduce(body, self._steps(upcoming, first), both[0]), None
            return functools.reduce(body, self._steps(both[1], first), both[0]), upcoming

        initial = carry, self._fetch(arrays, start, size, stop) if tuning.ahead else None
        return lax.fori_loop(jnp.int32(0), jnp.int32(self.plan.run // size), turn, initial)[0]


def forward(inputs: ConvOperands, silu: bool, columns: range) -> Array:
    """The output for these `columns` of the operands, read where they lie."""
    plan = _plan(inputs, columns, FORWARD)

    def kernel(refs: ConvOperands, y: Ref, _: Any, *place: Array) -> None:
        walk = _Walk(refs, plan, *place)

        def advance(before: list[Array], step: _Step) -> list[Array]:
            z = walk.convolved(step, before)
            z = z * threads.sigmoid(z) if silu else z
            walk.write(y, step.order, z if refs.order is None else jnp.where(step.taps[0], z, 0.0))
            return [step.x, *before][:-1]

        walk.fold([refs.x], walk.start, advance, walk.before())

    y = jax.ShapeDtypeStruct((*inputs.x.shape[:2], len(columns)), inputs.x.dtype)
    return threads.launch(kernel, inputs, y, name="causal_conv1d_forward", grid=plan.grid)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def convolve(inputs: ConvOperands, silu: bool) -> Array:
    """Only with an `order` may a token be skipped, and then after all the others."""
    return forward(inputs, silu, range(inputs.x.shape[2]))


class _Pending(NamedTuple):
    """The last W−1 steps, whose gradients still lack terms, and the sums for the weights and the bias."""

    x: list[Array]
    dx: list[Array]
    order: list[Array]
    sums: list[Array]


def _backward(silu: bool, inputs: ConvOperands, dy: Array) -> tuple[ConvOperands]:
    x, taps = inputs.x, len(inputs.weight)
    plan = _plan(inputs, range(x.shape[2]), BACKWARD)

    def kernel(refs: tuple[ConvOperands, Ref], results: tuple[Ref, Ref, Ref], _: Any, *place: Array) -> None:
        walk, arrays, (dx_ref, d_state, sums_ref) = _Walk(refs[0], plan, *place), [refs[0].x, refs[1]], results

        def advance(last: _Pending, step: _Step) -> _Pending:
            dz = step.dy * _silu_slope(walk.convolved(step, last.x)) if silu else step.dy
            earlier = zip(step.taps[1:], walk.weights[1:], last.dx, strict=False)
            dx = [threads.product(walk.weights[0], dz), *(threads.fma_where(t, w, dz, d) for t, w, d in earlier)]
            window, order = [step.x, *last.x], [step.order, *last.order]
            sums = [threads.fma_where(t, a, dz, s) for t, a, s in zip(step.taps, window, last.sums, strict=False)]
            if len(dx) == taps:
                done, value = order.pop(), dx.pop()
                walk.write(dx_ref, done, value)
                if d_state is not None:
                    threads.store(d_state, (-1 - done, walk.outputs), value, done < 0)
            return _Pending(window[:-1], dx, order, [*sums, last.sums[-1] + dz])

        # An input's gradient needs the W−1 steps after it, so a run goes that far into the next, and sums for it.
        empty = _Pending(walk.before(), [], [], [threads.full((walk.size,), 0.0)] * (taps + 1))
        lead = functools.reduce(advance, walk.read(arrays, walk.start), empty)
        lead = lead._replace(sums=[jnp.where(walk.start == 0, total, 0.0) for total in lead.sums])
        sums = walk.fold(arrays, walk.start + walk.kept, advance, lead).sums
        threads.store(sums_ref, (*place[:2], Span(0, taps + 1), walk.outputs), threads.stack(sums))

    like = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), (x, inputs.state))
    results = *like, jax.ShapeDtypeStruct((*plan.grid[:2], taps + 1, x.shape[2]), jnp.float32)
    dx, d_state, sums = threads.launch(kernel, (inputs, dy), results, name="causal_conv1d_backward", grid=plan.grid)
    sums = sums.sum((0, 1))
    return (ConvOperands._make((dx, sums[:-1][::-1], sums[-1], None, None, d_state)),)


def _silu_slope(z: Array) -> Array:
    gate = threads.sigmoid(z)
    return threads.fma(z * gate, 1 - gate, gate)


convolve.defvjp(lambda inputs, silu: (convolve(inputs, silu), inputs), _backward)
