"""Mosaic's selective scan. `test_scans.py` holds it to the laws of every implementation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from lax_linear.pallas_kernels.mosaic.launch import unavailable
from lax_linear.pallas_kernels.mosaic.selective import block
from lax_linear.pallas_kernels.target import current_target
from tests.hybrid.gradients import assert_matches, check_kernel, with_gradients
from tests.hybrid.test_scans import PER_TOKEN, problem
from tests.support import assert_same_bits

exhaustive = pytest.mark.exhaustive
NARROW = PER_TOKEN["selective_scan"]
DOCUMENTS = {"segment_ids": np.arange(140)[None] // 60, "mask": np.arange(140)[None] % 9 > 0}


@pytest.fixture(autouse=True)
def _needs_mosaic():
    if reason := unavailable(current_target(), "threads"):
        pytest.skip(reason)


def check(inputs, dtype, **options):
    check_kernel(ll.selective_scan, inputs, dtype, "selective_scan_backward", NARROW, "mosaic", **options)


@pytest.mark.quick
def test_two_short_chunks(monkeypatch):
    monkeypatch.setattr(block, "TUNING", block.Tuning(chunk=8))
    check(problem("selective_scan", 1, 13, channels=30, size=16), "bfloat16")


@pytest.mark.parametrize(
    ("dtype", "length", "channels", "size", "options"),
    [
        pytest.param("bfloat16", 21, 40, 16, {}, marks=exhaustive, id="two-warpgroups"),
        pytest.param("bfloat16", 140, 128, 16, DOCUMENTS, marks=exhaustive, id="split-documents"),
        pytest.param("float16", 24, 33, 7, {"dt_softplus": False}, marks=exhaustive, id="odd"),
        pytest.param("float32", 70, 96, 20, {}, marks=exhaustive, id="many-states"),
    ],
)
def test_outputs_and_gradients_match_the_reference(dtype, length, channels, size, options):
    inputs = problem("selective_scan", 1, length, channels=channels, size=size)
    if "dt_softplus" in options:
        inputs |= {name: np.abs(inputs[name]) / 10 for name in ("dt", "dt_bias")}
    check(inputs, dtype, **options)


@exhaustive
@pytest.mark.parametrize("dt", [-12.0, 1e4])
def test_tiny_and_huge_steps(dt):
    inputs = problem("selective_scan", 1, 16)
    inputs["dt"] = inputs["dt"] / 10 + np.float32(dt)
    inputs["a"] *= np.float32(min(1, 1 / abs(dt)))
    check(inputs | {name: np.zeros_like(inputs[name]) for name in ("d", "initial_state")}, "float32")


@pytest.mark.gpu
def test_a_full_gpu_repeats_its_bits():
    inputs = problem("selective_scan", 4, 1000, channels=1600, size=16)
    inputs |= {name: jnp.asarray(inputs[name], jnp.bfloat16) for name in NARROW}
    kernel, plain = (functools.partial(ll.selective_scan, implementation=name) for name in ("mosaic", "xla"))
    run = jax.jit(functools.partial(with_gradients, kernel))
    first = run(inputs)
    for _ in range(3):
        assert_same_bits(run(inputs), first)
    assert_matches(first, with_gradients(plain, inputs), "bfloat16")
