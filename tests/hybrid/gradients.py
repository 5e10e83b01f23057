"""Outputs and gradients of a function of a dict of arrays, in one compiled program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from tests.support import BOUNDS, assert_close, runs_kernel


def with_gradients(fn, inputs):
    """The cotangents depend only on the outputs' shapes, and every dtype holds them exactly."""

    def cotangent(y):
        return jnp.asarray(np.random.default_rng(y.size).integers(-8, 9, y.shape) / 8, y.dtype)

    def both(inputs):
        outputs, pull = jax.vjp(lambda x: fn(**x), inputs)
        return outputs, pull(jax.tree.map(cotangent, outputs))[0]

    return jax.jit(both)(inputs)


def widened(inputs, dtype=np.float32):
    return jax.tree.map(lambda a: np.asarray(a).astype(dtype), inputs)


def assert_matches(got, want, dtype="float32"):
    for part, expected, bound in zip(got, want, BOUNDS[dtype], strict=True):
        assert_close(part, expected, bound)


def check_kernel(op, inputs, dtype, kernel, narrow=None, implementation="triton", **options):
    """Against the reference, with the `narrow` inputs, or all of them, in `dtype`. Returns what the kernel gave."""
    inputs = inputs | {name: inputs[name].astype(jnp.dtype(dtype)) for name in narrow or inputs}
    fn = functools.partial(op, **options, implementation=implementation)
    assert runs_kernel(functools.partial(with_gradients, fn), inputs, name=kernel)
    got = with_gradients(fn, inputs)
    want = with_gradients(functools.partial(op, **options, implementation="reference"), widened(inputs))
    assert_matches(got, want, dtype)
    return got
