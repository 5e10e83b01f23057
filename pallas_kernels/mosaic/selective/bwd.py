"""The selective scan backwards. A carrier holds the states and decays of one group of tokens in registers."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.decay import LOG2_E
from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.selective.block import (
    GROUP,
    PAIRS,
    Block,
    Inputs,
    Pair,
    dot,
    launch,
    reshaped,
    state_sums,
)
from lax_linear.pallas_kernels.mosaic.threads import Span, fma, pick, product, stack
from lax_linear.pallas_kernels.records import given, shaped
from lax_linear.pallas_kernels.selective.runs import CHANNELS, MOST_STATES

_TERMS = 4 * MOST_STATES  # db and dc of a pair of tokens


class Gradients(NamedTuple):
    x: Array  # [B,T,C]
    dt: Array
    shared: Array  # [blocks,slots,chunk/2,64]: each block of channels' part of db and dc
    state: Array  # [runs,C,N]
    a: Array
    d: Array  # [runs,8,C]
    dt_bias: Array

    def per_slot(self) -> Array:
        """db and dc, [2,slots,chunk,16]."""
        _, slots, pairs, _ = self.shared.shape
        total = self.shared.sum(0, jnp.float32).reshape(slots, pairs, MOST_STATES // 2, 2, 2, 2)
        return total.transpose(3, 0, 1, 4, 2, 5).reshape(2, slots, 2 * pairs, MOST_STATES)


def reverse_scan(inputs: Inputs, softplus: bool, saved: Array, d_final: Array, sum_dtype: Any) -> Gradients:
    def kernel(refs: Any, results: Gradients, shared: SimpleNamespace, run: Array, index: Array) -> None:
        inputs, saved, d_final = refs
        block = Block(inputs, shared, softplus, run, index)

        def fetch(number: Array) -> tuple[Array, list]:
            number = jnp.maximum(number, 0)
            return threads.load(saved, block.saved(number)), block.fetch(number)

        def chunk(step: Array, carry: Any) -> Any:
            d_state, da, dd, d_bias, (state, fetched) = carry
            number = block.chunks - 1 - step
            own, upcoming, entering = block.stage(number, fetched), fetch(number - 1), [reshaped(state, 2, 2)]
            for group in range(block.groups - 1):
                entering.append(_recompute(block, group, entering[-1])[1][-1])
            for group in reversed(range(block.groups)):
                pairs, states = _recompute(block, group, entering[group])
                if group < block.groups - 1:
                    threads.synchronize()  # the owners have read the last group's sums
                d_state, da = _retreat(block, group, pairs, states, d_state, da)
                threads.synchronize()
                x, delta, slope, dy = (pick(given(value), group) for value in own[:4])
                d_drive, d_exponent = (block.summed_over_states(ref, 0) for ref in (shared.d_drive, shared.d_exponent))
                every = block.warp, Span(0, CHANNELS // 2), Span(2 * block.lane, 2)
                terms = threads.load(shared.terms, every)
                d_dt = fma(d_exponent, 1 / LOG2_E, d_drive * x) * slope
                block.finish(results.x, number, group, fma(d_drive, delta, block.d * dy))
                block.finish(results.dt, number, group, d_dt)
                place = block.block, block.slot + number, group * PAIRS + block.warp, Span(2 * block.lane, 2)
                threads.store(results.shared, place, threads.fold(terms))
                dd, d_bias = fma(dy, x, dd), d_bias + d_dt
            return d_state, da, dd, d_bias, upcoming

        zeros = [threads.full(shape, 0.0) for shape in ((2, 2), (2,), (2,))]
        start = threads.load(d_final, (run, *block.carried)), *zeros, fetch(block.chunks - 1)
        *totals, _ = lax.fori_loop(jnp.int32(0), block.chunks, chunk, start)
        places = [block.carried] * 2 + [(block.token, block.owned)] * 2
        for ref, place, total in zip(results[3:], places, totals, strict=True):
            threads.store(ref, (run, *place), total)

    runs, blocks = inputs.grid
    per_state, per_channel = (shaped(s, jnp.float32) for s in (d_final.shape, (runs, GROUP, inputs.a.shape[0])))
    dx, d_dt = (shaped(a.shape, a.dtype) for a in (inputs.x, inputs.dt))
    partial = shaped((blocks, saved.shape[0], inputs.pairs, _TERMS), sum_dtype)
    spare = 4 if sum_dtype == jnp.float32 else 32  # keeps a warp's stores in different banks
    shared = dict.fromkeys(("d_drive", "d_exponent"), state_sums(PAIRS))
    shared["terms"] = shaped((PAIRS, CHANNELS // 2, _TERMS + spare), sum_dtype)
    results = Gradients(dx, d_dt, partial, per_state, per_state, per_channel, per_channel)
    return launch(kernel, (inputs, saved, d_final), results, shared, "backward", inputs)


def _recompute(block: Block, group: int, state: Array) -> tuple[list[Pair], list[Array]]:
    """A group's pairs, and the states before and after each of its tokens."""
    pairs, states = [block.pair(group * PAIRS + n) for n in range(PAIRS)], [state]
    for pair in pairs:
        states += pair.states(states[-1])
    return pairs, states


def _retreat(
    block: Block, group: int, pairs: list[Pair], states: list[Array], d_state: Array, da: Array
) -> tuple[Array, Array]:
    """Take the state's gradient back through a group, and leave the terms of the other gradients for the owners."""

    def read(n: int) -> tuple[Pair, Array, Array]:
        """Only the decays stay in registers."""
        at = group * PAIRS + n
        return pairs[n] if n == PAIRS - 1 else block.pair(at, pairs[n].decay), *block.reading(at)

    upcoming = read(PAIRS - 1)
    for n in reversed(range(PAIRS)):
        (pair, dy, c), upcoming = upcoming, read(n - 1) if n else upcoming
        own, before = pair.reversed((dy, c), d_state)
        d_states, d_state = stack(own), before[0]
        through_decay = product(stack(before), stack([pair.carried(t, states[2 * n + t]) for t in range(2)]))
        for t in range(2):
            da = fma(pick(through_decay, t), pick(pair.delta, t), da)
        block.add_over_states(block.shared.d_drive, n, d_states, pair.b)
        block.add_over_states(block.shared.d_exponent, n, through_decay, pick(block.a, None))
        db, dc = dot(d_states, pair.drive, 1), dot(stack(states[2 * n + 1 : 2 * n + 3]), dy, 1)
        place = n, block.channel_pair, Span(8 * block.state_pair, 8)
        threads.store(block.shared.terms, place, reshaped(stack([db, dc]), 8))
    return d_state, da
