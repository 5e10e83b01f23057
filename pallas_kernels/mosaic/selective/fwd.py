"""The selective scan forwards."""

from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.selective.block import (
    PAIRS,
    Block,
    Inputs,
    launch,
    reshaped,
    state_sums,
)
from lax_linear.pallas_kernels.mosaic.threads import fma, pick, stack
from lax_linear.pallas_kernels.records import shaped
from lax_linear.pallas_kernels.selective.runs import CHANNELS, MOST_STATES


def scan(inputs: Inputs, softplus: bool, initial: Array, slots: int) -> tuple[Array, Array, Any]:
    """y, each run's final state and, unless `slots` is 0, the state that enters each chunk."""

    def kernel(refs: Any, results: Any, shared: SimpleNamespace, run: Array, index: Array) -> None:
        (inputs, initial), (y_ref, final, saved) = refs, results
        block = Block(inputs, shared, softplus, run, index)

        def chunk(number: Array, carry: tuple[Array, list]) -> tuple[Array, list]:
            state, fetched = carry
            own, upcoming = block.stage(number, fetched), block.fetch(number + 1)
            if saved is not None:
                threads.store(saved, block.saved(number), reshaped(state, 4))
            for group in range(block.groups):
                # Loads cannot pass a store, so a whole group's come first.
                pairs = range(group * PAIRS, (group + 1) * PAIRS)
                for n, pair, c in [(n, block.pair(n), block.per_state(shared.c, n)) for n in pairs]:
                    states = pair.states(state)
                    block.add_over_states(shared.y, n, stack(states), c)
                    state = states[-1]
            threads.synchronize()
            for group in range(block.groups):
                y = fma(block.d, pick(own.x, group), block.summed_over_states(shared.y, group))
                block.finish(y_ref, number, group, jnp.where(pick(own.live, group) > 0, y, 0.0))
            return state, upcoming

        start = threads.load(initial, (run, *block.carried)), block.fetch(jnp.int32(0))
        threads.store(final, (run, *block.carried), lax.fori_loop(jnp.int32(0), block.chunks, chunk, start)[0])

    saved = shaped((slots, inputs.grid[1], CHANNELS * MOST_STATES), jnp.float32) if slots else None
    results = shaped(inputs.x.shape, inputs.x.dtype), shaped(initial.shape, jnp.float32), saved
    return launch(kernel, (inputs, initial), results, {"y": state_sums(inputs.pairs)}, "forward", inputs)
