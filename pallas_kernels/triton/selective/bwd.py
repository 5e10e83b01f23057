"""The selective scan backwards. `pallas_kernels/selective/driver.py` has the equations."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.decay import LOG2_E
from lax_linear.pallas_kernels.records import shaped
from lax_linear.pallas_kernels.selective.runs import CHANNELS, MOST_STATES, Runs
from lax_linear.pallas_kernels.triton.backend import iota, launch, matmul, store
from lax_linear.pallas_kernels.triton.fast_math import fma
from lax_linear.pallas_kernels.triton.selective.program import GROUP, Inputs, Program, Settings, add_products


class Gradients(NamedTuple):
    x: Array  # [B,T,C]
    dt: Array
    shared: Array  # [blocks,slots,16,2·chunk]: each block of channels' part of db, then dc
    state: Array  # [runs,groups,C,4]
    a: Array
    d: Array  # [runs,C]
    dt_bias: Array


def reverse_scan(inputs: Inputs, runs: Runs, settings: Settings, saved: Array, dy: Array, d_final: Array) -> Gradients:
    # Sums over channels cross threads, so they run on the tensor cores. float16 is too narrow for the terms.
    sum_dtype = jnp.float32 if inputs.x.dtype == jnp.float32 else jnp.bfloat16

    def kernel(refs: Any, results: Gradients, run: Array, block: Array) -> None:
        inputs, runs, saved, dy_ref, d_final = refs
        program = Program(inputs, runs, settings, run, block)
        d, last_group = inputs.d[program.channels], program.groups[-1]

        def chunk(step: Array, carry: tuple[list[tuple[Array, Array]], Array, Array]) -> Any:
            per_group, dd, d_bias = carry
            number = program.chunks - 1 - step
            tokens, slot = program.tokens(number), program.slot + number
            dy = [program.load(dy_ref, token.at, token.live) for token in tokens]
            drives = [(token.delta * token.x)[:, None] for token in tokens]

            def group(j: Array, a: Array, own: tuple[Array, Array], carry: Any) -> Any:
                (d_state, da), (state, d_drives, d_exponents, d_shared) = own, carry
                next_state = saved[slot, jnp.minimum(j + 1, last_group), program.channels, :]  # arrives meanwhile
                history, dc = [], []
                for t, token in enumerate(tokens):
                    decay, b = token.decay(a), program.shared(inputs.b, token, j)
                    decayed = token.carried(state) * decay
                    state = fma(drives[t], b, decayed)
                    history.append((decay, decayed, b))
                    dc.append(state * dy[t][:, None])
                db: list[Array] = []
                for t in reversed(range(len(tokens))):
                    token, (decay, decayed, b) = tokens[t], history[t]
                    d_state = fma(dy[t][:, None], program.shared(inputs.c, token, j), d_state)
                    db.insert(0, d_state * drives[t])
                    d_drives[t] = add_products(d_drives[t], d_state, b)
                    through_decay = d_state * decayed
                    d_exponents[t] = add_products(d_exponents[t], through_decay, a)
                    da = fma(through_decay, token.delta[:, None], da)
                    d_state = token.carried(d_state * decay)
                sums = _sum_channels([term.astype(sum_dtype) for term in db + dc])
                d_shared = jnp.where(iota(sums.shape) >= j * GROUP, sums, d_shared)
                return (d_state, da), (next_state, d_drives, d_exponents, d_shared)

            zeros, no_sums = [jnp.zeros_like(d)] * len(tokens), jnp.zeros(results.shared.shape[2:], jnp.float32)
            start = saved[slot, 0, program.channels, :], zeros, zeros, no_sums
            per_group, (_, d_drives, d_exponents, d_shared) = program.over_groups(group, per_group, start)
            store(results.shared, (block, slot), d_shared)
            for t, token in enumerate(tokens):
                d_dt = fma(d_exponents[t], 1 / LOG2_E, d_drives[t] * token.x) * token.slope
                program.store(results.x, token, fma(d_drives[t], token.delta, d * dy[t]))
                program.store(results.dt, token, d_dt)
                dd, d_bias = fma(dy[t], token.x, dd), d_bias + d_dt
            return per_group, dd, d_bias

        per_group = [(d_state, jnp.zeros_like(d_state)) for d_state in program.load_states(d_final, run)]
        start = per_group, jnp.zeros_like(d), jnp.zeros_like(d)
        per_group, dd, d_bias = lax.fori_loop(jnp.int32(0), program.chunks, chunk, start)
        for ref, states in zip((results.state, results.a), zip(*per_group, strict=True), strict=True):
            program.store_states(ref, list(states), run)
        results.d[run, program.channels], results.dt_bias[run, program.channels] = dd, d_bias

    count, channels, tuning = d_final.shape[0], inputs.a.shape[1], settings.tuning
    blocks = channels // CHANNELS
    per_state, per_channel = (shaped(shape, jnp.float32) for shape in (d_final.shape, (count, channels)))
    dx, d_dt = (shaped(a.shape, a.dtype) for a in (inputs.x, inputs.dt))
    shared = shaped((blocks, saved.shape[0], MOST_STATES, 2 * tuning.chunk), sum_dtype)
    return launch(
        kernel,
        (inputs, runs, saved, dy, d_final),
        Gradients(dx, d_dt, shared, per_state, per_state, per_channel, per_channel),
        name="selective_scan_backward",
        grid=(count, blocks),
        schedule=tuning.schedule,
    )


def _sum_channels(terms: list[Array]) -> Array:
    """[16,terms]: each tile [channels,4] summed over its channels, repeated down a column."""
    rows = terms[0].size
    shape = (MOST_STATES, rows)
    selector = (iota(shape, 0) ^ iota(shape, 1)) & (GROUP - 1) == 0
    return matmul(selector.astype(jnp.float32), _stack(terms).reshape(rows, len(terms)), terms[0].dtype)


def _stack(tiles: list[Array]) -> Array:
    """Along new last axes of size 2, the only kind that Triton joins."""
    if len(tiles) == 1:
        return tiles[0]
    return jnp.concatenate([_stack(tiles[0::2])[..., None], _stack(tiles[1::2])[..., None]], -1)
