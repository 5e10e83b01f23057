"""The state that each piece of a row starts from, so that all run at once."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.selective.driver import through_piece
from lax_linear.pallas_kernels.selective.runs import CHANNELS, Runs
from lax_linear.pallas_kernels.triton.backend import launch
from lax_linear.pallas_kernels.triton.fast_math import exp2, fma
from lax_linear.pallas_kernels.triton.selective.program import GROUP, Inputs, Program, Settings


def incoming_states(inputs: Inputs, runs: Runs, settings: Settings, outer: Array, dy: Array | None = None) -> Array:
    """Each run's initial state from each sequence's; or, given `dy`, the same for the final state's gradient."""
    pieces = runs.row.shape[0] // outer.shape[0]
    if pieces == 1:
        return outer
    blocks = inputs.a.shape[1] // CHANNELS
    summaries = _summarise(inputs, runs, settings, dy, blocks)

    def kernel(refs: Any, result: Any, sequence: Array, block: Array) -> None:
        inputs, runs, outer, (decays, added) = refs
        program = Program(inputs, runs, settings, sequence, block)

        def through(step: Array, states: list[Array]) -> list[Array]:
            run = sequence * pieces + (step if dy is None else pieces - 1 - step)
            terms = zip(states, program.load_states(decays, run), program.load_states(added, run), strict=True)
            program.store_states(result, states, run)
            return [through_piece(*term) for term in terms]

        lax.fori_loop(jnp.int32(0), jnp.int32(pieces), through, program.load_states(outer, sequence))

    return launch(
        kernel,
        (inputs, runs, outer, summaries),
        jax.ShapeDtypeStruct(summaries[0].shape, jnp.float32),
        name="selective_scan_join",
        grid=(outer.shape[0], blocks),
        schedule=settings.tuning.schedule,
    )


def _summarise(inputs: Inputs, runs: Runs, settings: Settings, dy: Array | None, blocks: int) -> tuple[Array, Array]:
    """What each run does to a state that passes through it: a decay, and what it adds."""

    def kernel(refs: Any, results: Any, run: Array, block: Array) -> None:
        inputs, runs, dy = refs
        program = Program(inputs, runs, settings, run, block)

        def chunk(step: Array, carry: tuple[list[Array], Array, Array]) -> tuple[list[Array], Array, Array]:
            states, elapsed, kept = carry
            tokens = program.tokens(step) if dy is None else program.tokens(program.chunks - 1 - step)[::-1]
            drives = [(t.delta * t.x if dy is None else program.load(dy, t.at, t.live))[:, None] for t in tokens]

            def group(j: Array, a: Array, state: Array, _: None) -> tuple[Array, None]:
                for token, drive in zip(tokens, drives, strict=True):
                    if dy is None:
                        state = fma(token.carried(state), token.decay(a), drive * program.shared(inputs.b, token, j))
                    else:
                        state = token.carried(fma(drive, program.shared(inputs.c, token, j), state) * token.decay(a))
                return state, None

            for token in tokens:
                elapsed, kept = elapsed + token.delta, token.carried(kept)
            return program.over_groups(group, states, None)[0], elapsed, kept

        zeros = jnp.zeros(program.width, jnp.float32)
        start = [jnp.zeros((program.width, GROUP), jnp.float32) for _ in program.groups], zeros, zeros + 1
        states, elapsed, kept = lax.fori_loop(jnp.int32(0), program.chunks, chunk, start)
        decays = [kept[:, None] * exp2(elapsed[:, None] * a) for a in program.load_states(inputs.a)]
        program.store_states(results[0], decays, run)
        program.store_states(results[1], states, run)

    result = jax.ShapeDtypeStruct((runs.row.shape[0], *inputs.a.shape), jnp.float32)
    return launch(
        kernel,
        (inputs, runs, dy),
        (result, result),
        name="selective_scan_summary",
        grid=(runs.row.shape[0], blocks),
        schedule=settings.tuning.schedule,
    )
