"""The short causal convolution of Mamba (arXiv:2312.00752) with its activation, in one pass each way.

    z_t = bias + Σ_j w_j·x_{t−j},  y = silu(z), where tap j counts from the newest
    dz = dy·silu'(z),  dx_t = Σ_j w_j·dz_{t+j},  dw_j = Σ_t dz_t·x_{t−j},  d_bias = Σ_t dz_t

A program walks a run of tokens with the last inputs in registers, so that it reads each input once.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.conv import MOST_TAPS, ConvOperands
from lax_linear.pallas_kernels.target import Target
from lax_linear.pallas_kernels.triton.backend import Ref, Schedule, iota, launch, load, store, tile_size, unavailable
from lax_linear.pallas_kernels.triton.fast_math import fma, sigmoid


@dataclass(frozen=True)
class Tuning:
    tokens: int = 128  # per program
    batch: int = 8  # tokens that are loaded before any is stored: Triton moves no load above a store
    channels: int = 512  # per program, four to a thread


TUNING = Tuning()


def unsupported(x: Array, weight: Array, target: Target) -> str | None:
    if x.dtype == jnp.float64:
        return "the kernels have no float64"
    return f"W = {len(weight)} is above {MOST_TAPS}" if len(weight) > MOST_TAPS else unavailable(target)


class _Program:
    """One row's block of channels. Lists over taps run from the newest to the oldest."""

    def __init__(self, refs: ConvOperands, row: Array, block: Array) -> None:
        self.refs, self.row = refs, row
        _, self.length, channels = refs.x.shape
        size = tile_size(channels, TUNING.channels)
        self.channels = block * size + iota((size,))
        self.inside = self.channels < channels if channels % size else None
        taps = reversed(range(refs.weight.shape[0]))
        self.weights = [load(refs.weight, (tap, self.channels), self.inside) for tap in taps]
        self.bias = load(refs.bias, (self.channels,), self.inside)

    def _exists(self, token: Array) -> Array:
        return (token >= 0) & (token < self.length)

    def read(self, ref: Ref, token: Array) -> Array:
        """Beyond the row's ends this repeats a token, which `reach` then hides."""
        return load(ref, (self.row, jnp.clip(token, 0, self.length - 1), self.channels), self.inside)

    def reach(self, token: Array) -> Array:
        return jnp.where(self._exists(token), self.refs.reach[self.row, jnp.clip(token, 0, self.length - 1)], 0)

    def write(self, ref: Ref, token: Array, value: Array) -> None:
        mask = self._exists(token) if self.inside is None else self._exists(token) & self.inside
        store(ref, (self.row, jnp.clip(token, 0, self.length - 1), self.channels), value, mask)

    def inputs_before(self, token: Array) -> list[Array]:
        return [self.read(self.refs.x, token - back).astype(jnp.float32) for back in range(1, len(self.weights))]

    def convolved(self, window: list[Array], reach: Array) -> tuple[Array, list[Array]]:
        """The sum before the activation, and the inputs that it saw."""
        seen = [_within(tap, reach, x) for tap, x in enumerate(window)]
        return functools.reduce(lambda z, term: fma(*term, z), zip(self.weights, seen, strict=True), self.bias), seen

    def walk(self, start: Array, end: int, batch: Callable[[list[Array], Any], Any], carry: Any) -> Any:
        """Fold `batch` over the tokens of the run from `start`, as far as they lie before `end`."""
        batches = lax.div(jnp.minimum(TUNING.tokens, end - start) + (TUNING.batch - 1), jnp.int32(TUNING.batch))
        return lax.fori_loop(
            jnp.int32(0),
            batches,
            lambda n, carry: batch([start + n * TUNING.batch + t for t in range(TUNING.batch)], carry),
            carry,
        )


def _within(tap: int, reach: Array, value: Array) -> Array:
    return jnp.where(tap < reach, value, jnp.zeros_like(value))  # A product would let NaN cross documents.


def _grid(x: Array, tokens: int) -> tuple[int, int, int]:
    return x.shape[0], -(-tokens // TUNING.tokens), -(-x.shape[2] // tile_size(x.shape[2], TUNING.channels))


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def convolve(inputs: ConvOperands, silu: bool) -> Array:
    """The output for a history of zeros. No skipped token may precede a valid one of its document."""

    def kernel(refs: ConvOperands, y_ref: Ref, row: Array, run: Array, block: Array) -> None:
        program = _Program(refs, row, block)

        def batch(tokens: list[Array], before: list[Array]) -> list[Array]:
            for token, x, reach in [(t, program.read(refs.x, t), program.reach(t)) for t in tokens]:
                window = [x.astype(jnp.float32), *before]
                z, before = program.convolved(window, reach)[0], window[:-1]
                program.write(y_ref, token, _within(0, reach, z * sigmoid(z) if silu else z))
            return before

        program.walk(run * TUNING.tokens, program.length, batch, program.inputs_before(run * TUNING.tokens))

    x = inputs.x
    y = jax.ShapeDtypeStruct(x.shape, x.dtype)
    return launch(kernel, inputs, y, name="causal_conv1d_forward", grid=_grid(x, x.shape[1]), schedule=Schedule())


class _Carry(NamedTuple):
    before: list[Array]  # the last W−1 inputs
    pending: list[Array]  # their gradients so far
    sums: list[Array]  # the gradients of the taps, then of the bias


def _backward(silu: bool, inputs: ConvOperands, dy: Array) -> tuple[ConvOperands]:
    x, width = inputs.x, len(inputs.weight)
    # An input's gradient is whole once the W−1 tokens after it are through, so the walk goes on past the row's end.
    end = x.shape[1] + width - 1

    def kernel(refs: tuple[ConvOperands, Ref], results: tuple[Ref, Ref], row: Array, run: Array, block: Array) -> None:
        (own, dy_ref), (dx_ref, sums_ref) = refs, results
        program, start = _Program(own, row, block), run * TUNING.tokens

        def batch(tokens: list[Array], carry: _Carry, counts: bool = True) -> _Carry:
            before, pending, sums = carry
            loaded = [(t, program.read(own.x, t), program.read(dy_ref, t), program.reach(t)) for t in tokens]
            for token, x, dy, reach in loaded:
                window = [x.astype(jnp.float32), *before]
                z, seen = program.convolved(window, reach)
                dz = dy.astype(jnp.float32)
                dz = _within(0, reach, dz * _silu_slope(z) if silu else dz)
                terms = enumerate(zip(program.weights, [zero, *pending], strict=True))
                dx = [fma(weight, _within(tap, reach, dz) if tap else dz, so_far) for tap, (weight, so_far) in terms]
                before, pending = window[:-1], dx[:-1]
                if counts:
                    program.write(dx_ref, token - (width - 1), dx[-1])
                    sums = [*(fma(dz, a, total) for a, total in zip(seen, sums, strict=False)), sums[-1] + dz]
            return _Carry(before, pending, sums)

        zero, lead = jnp.zeros_like(program.bias), start - (width - 1)
        carry = _Carry(program.inputs_before(lead), [zero] * (width - 1), [zero] * (width + 1))
        carry = batch([lead + t for t in range(width - 1)], carry, counts=False)
        for n, total in enumerate(program.walk(start, end, batch, carry).sums):
            store(sums_ref, (row, run, n, program.channels), total, program.inside)

    grid = _grid(x, end)
    results = (
        jax.ShapeDtypeStruct(x.shape, x.dtype),
        jax.ShapeDtypeStruct((*grid[:2], width + 1, x.shape[2]), "float32"),
    )
    dx, sums = launch(kernel, (inputs, dy), results, name="causal_conv1d_backward", grid=grid, schedule=Schedule())
    sums = sums.sum((0, 1))
    return (ConvOperands._make((dx, sums[:-1][::-1], sums[-1], None, None, None)),)


def _silu_slope(z: Array) -> Array:
    gate = sigmoid(z)
    return fma(z * gate, 1 - gate, gate)


convolve.defvjp(lambda inputs, silu: (convolve(inputs, silu), inputs), _backward)
