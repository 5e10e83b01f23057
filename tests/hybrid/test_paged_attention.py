"""Attention over a pool of pages equals attention over each sequence by itself."""

import functools

import jax
import numpy as np
import pytest

from tests.hybrid.paged_problems import attend, problem
from tests.linear.problems import skip_without_mosaic
from tests.support import BOUNDS, assert_close, assert_same_bits, lower_for, runs_kernel

WINDOW = {"window": 70, "sinks": 3, "softcap": 5.0, "start": 1}
EXHAUSTIVE = pytest.mark.exhaustive


def one_by_one(x, window=None, sinks=0, softcap=None, start=0):
    """Each query on its own keys, in float64."""
    q, k, v = (x[name].astype(np.float64) for name in "qkv")
    o, size, group = np.zeros((*q.shape[:3], v.shape[3])), k.shape[1], q.shape[2] // k.shape[2]
    for row, token in np.argwhere(x["positions"] >= start):
        table = x["tables"][np.searchsorted(x["boundaries"], token, "right") - 1 if "boundaries" in x else row]
        at = np.arange(start, x["positions"][row, token] + 1)
        at = at if window is None else at[(at[-1] - at < window) | (at < start + sinks)]
        keys, values = (pool[table[at // size], at % size].repeat(group, 1) for pool in (k, v))
        scores = np.einsum("hk,shk->hs", q[row, token], keys) / q.shape[3] ** 0.5
        weights = np.exp(scores if softcap is None else softcap * np.tanh(scores / softcap))
        o[row, token] = np.einsum("hs,shv->hv", weights / weights.sum(1, keepdims=True), values)
    return o


@pytest.mark.parametrize(
    ("implementation", "packed", "options"), [("reference", None, WINDOW), ("xla", None, {}), ("xla", 170, WINDOW)]
)
def test_plain_jax(implementation, packed, options):
    x = problem([(0, 1), (9, 9), (30, 100), (95, 160)], (4, 2), (8, 4), packed=packed, page_size=16, dtype="float32")
    got = jax.jit(functools.partial(attend, implementation=implementation, **options))(**x)
    assert_close(got, one_by_one(x, **options), BOUNDS["float32"][0])


@pytest.mark.parametrize(
    ("spans", "heads", "dims", "packed", "options"),
    [
        pytest.param([(0, 0), (296, 299)], (3, 1), (64, 64), None, {}, id="decoding", marks=pytest.mark.slow),
        pytest.param([(0, 3), (270, 310)], (2, 1), (64, 128), 48, WINDOW, id="packed-window", marks=EXHAUSTIVE),
        pytest.param([(63, 64), (64, 65), (0, 1)], (12, 2), (256, 256), None, {}, id="wide", marks=EXHAUSTIVE),
        pytest.param([(500, 570), (0, 5)], (2, 2), (192, 128), 80, {}, id="long-packed", marks=EXHAUSTIVE),
        pytest.param([(400, 440), (0, 5)], (2, 1), (192, 192), 64, {}, id="two-warpgroups", marks=EXHAUSTIVE),
        pytest.param([(0, 1)], (1, 1), (64, 64), None, {}, id="one-tile", marks=EXHAUSTIVE),
    ],
)
def test_the_kernel(spans, heads, dims, packed, options):
    skip_without_mosaic("tensor_cores")
    x = problem(spans, heads, dims, packed=packed)
    run = jax.jit(lambda x: attend(**x, implementation="mosaic", **options))
    assert runs_kernel(run, x, name="paged_attention")
    assert_close(run(x), one_by_one(x, **options), BOUNDS["bfloat16"][0])


@pytest.mark.parametrize(
    ("architecture", "spans", "dims", "options"),
    [
        pytest.param("sm_80", [(0, 0), (196, 199)], (64, 64), {}, marks=pytest.mark.slow),
        pytest.param("sm_89", [(63, 64), (200, 230)], (256, 256), WINDOW, marks=EXHAUSTIVE),
        pytest.param("sm_100", [(500, 570), (0, 5)], (192, 256), {}, marks=EXHAUSTIVE),
    ],
)
def test_the_mosaic_kernel_without_wgmma(architecture, spans, dims, options):
    with lower_for(architecture):
        test_the_kernel(spans, (3, 1), dims, None, options)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("spans", "heads", "dims", "packed"),
    [
        pytest.param([(n * 47, n * 47 + 1) for n in range(64)], (24, 4), (256, 256), None, id="decoding"),
        pytest.param([(n * 99, n * 99 + 4) for n in range(16)], (32, 8), (128, 128), None, id="verifying"),
        pytest.param([(2000, 3000), (0, 1), (0, 900)], (16, 2), (256, 256), 2048, id="prefill"),
    ],
)
def test_the_kernel_repeats_its_bits_on_a_full_gpu(spans, heads, dims, packed):
    skip_without_mosaic("tensor_cores")
    x = jax.device_put(problem(spans, heads, dims, packed=packed))
    run = jax.jit(attend, static_argnames="implementation")
    first = run(**x, implementation="mosaic")
    for _ in range(10):
        assert_same_bits(run(**x, implementation="mosaic"), first)
    assert_close(first, run(**x, implementation="xla"), BOUNDS["bfloat16"][0])
