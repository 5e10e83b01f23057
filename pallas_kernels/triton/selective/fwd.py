"""The selective scan forwards. `pallas_kernels/selective/driver.py` has the equations."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.selective.runs import CHANNELS, Runs
from lax_linear.pallas_kernels.triton.backend import launch
from lax_linear.pallas_kernels.triton.fast_math import fma
from lax_linear.pallas_kernels.triton.selective.program import Inputs, Program, Settings, add_products


def scan(inputs: Inputs, runs: Runs, settings: Settings, initial: Array, slots: int) -> tuple[Array, Array, Any]:
    """y, each run's final state and, unless `slots` is 0, the state that enters each chunk."""

    def kernel(refs: Any, results: Any, run: Array, block: Array) -> None:
        (inputs, runs, initial), (y_ref, final, saved) = refs, results
        program = Program(inputs, runs, settings, run, block)
        d = inputs.d[program.channels]

        def chunk(number: Array, states: list[Array]) -> list[Array]:
            if saved is not None:
                program.store_states(saved, states, program.slot + number)
            tokens = program.tokens(number)
            drives = [(token.delta * token.x)[:, None] for token in tokens]

            def group(j: Array, a: Array, state: Array, outputs: list[Array]) -> tuple[Array, list[Array]]:
                for t, token in enumerate(tokens):
                    state = fma(token.carried(state), token.decay(a), drives[t] * program.shared(inputs.b, token, j))
                    outputs[t] = add_products(outputs[t], state, program.shared(inputs.c, token, j))
                return state, outputs

            states, outputs = program.over_groups(group, states, [d * token.x for token in tokens])
            for token, y in zip(tokens, outputs, strict=True):
                program.store(y_ref, token, y if token.live is None else jnp.where(token.live, y, 0.0))
            return states

        states = lax.fori_loop(jnp.int32(0), program.chunks, chunk, program.load_states(initial, run))
        program.store_states(final, states, run)

    results = (
        jax.ShapeDtypeStruct(inputs.x.shape, inputs.x.dtype),
        jax.ShapeDtypeStruct(initial.shape, jnp.float32),
        jax.ShapeDtypeStruct((slots, *inputs.a.shape), jnp.float32) if slots else None,
    )
    grid, schedule = (initial.shape[0], inputs.a.shape[1] // CHANNELS), settings.tuning.schedule
    return launch(kernel, (inputs, runs, initial), results, name="selective_scan_forward", grid=grid, schedule=schedule)
