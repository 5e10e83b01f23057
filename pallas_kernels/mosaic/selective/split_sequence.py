"""The state that each piece of a row starts from, so that all run at once."""

from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.selective.block import PAIRS, Block, Inputs, launch
from lax_linear.pallas_kernels.records import shaped
from lax_linear.pallas_kernels.selective.driver import through_piece


def incoming_states(inputs: Inputs, softplus: bool, outer: Array) -> Array:
    """Each run's initial state from each sequence's; or, given dy, the same for the final state's gradient."""
    if inputs.grid[0] == outer.shape[0]:
        return outer
    summaries = [a.reshape(outer.shape[0], -1, *inputs.a.shape).swapaxes(0, 1) for a in _summarise(inputs, softplus)]

    def through(state: Array, summary: list[Array]) -> tuple[Array, Array]:
        return through_piece(state, *summary), state

    _, states = lax.scan(through, outer, summaries, reverse=inputs.dy is not None, unroll=True)
    return lax.collapse(states.swapaxes(0, 1), 0, 2)


def _summarise(inputs: Inputs, softplus: bool) -> tuple[Array, Array]:
    """What each run does to a state that passes through it: a decay, and what it adds."""
    backwards = inputs.dy is not None

    def kernel(inputs: Inputs, results: Any, shared: SimpleNamespace, run: Array, index: Array) -> None:
        block = Block(inputs, shared, softplus, run, index)

        def number(step: Array) -> Array:
            return jnp.maximum(block.chunks - 1 - step, 0) if backwards else step

        def chunk(step: Array, carry: Any) -> Any:
            state, elapsed, kept, fetched = carry
            block.stage(number(step), fetched)
            upcoming = block.fetch(number(step + 1))
            for n in sorted(range(block.groups * PAIRS), reverse=backwards):
                pair = block.pair(n)
                state = pair.reversed(block.reading(n), state)[1][0] if backwards else pair.states(state)[-1]
                elapsed, kept = elapsed + threads.fold(pair.delta), pair.carried(0, pair.carried(1, kept))
            threads.synchronize()
            return state, elapsed, kept, upcoming

        start = *map(threads.full, ((2, 2), (2, 1), (2, 2)), (0.0, 0.0, 1.0)), block.fetch(number(jnp.int32(0)))
        state, elapsed, kept, _ = lax.fori_loop(jnp.int32(0), block.chunks, chunk, start)
        decay = kept * threads.exp2(threads.product(elapsed, block.a))
        for ref, value in zip(results, (decay, state), strict=True):
            threads.store(ref, (run, *block.carried), value)

    results = (shaped((inputs.grid[0], *inputs.a.shape), jnp.float32),) * 2
    return launch(kernel, inputs, results, {}, "summary", inputs)
