"""The fused step's schedules, without a layer around them; and Mosaic's decoding kernels on every architecture."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from benchmarks.offline import CARDS, mosaic_usage
from lax_linear._ops.decoding.plain import with_held
from lax_linear._ops.decoding.step import HELD_UPDATES, delta_step
from lax_linear.pallas_kernels.decoding import StepOptions
from lax_linear.pallas_kernels.mosaic.decode import tuning
from tests.conftest import ON_GPU
from tests.decoding.problems import needs_mosaic, problem, step_problem
from tests.support import assert_close, runs_kernel

pytestmark = needs_mosaic
at_leisure = [] if ON_GPU else [pytest.mark.exhaustive]


def steps(implementation, x, memory, count=HELD_UPDATES + 2):
    def step(memory, _):
        return delta_step(x, memory, StepOptions(1e-6), implementation)[::-1]

    memory, o = jax.lax.scan(step, memory, length=count)
    return o, with_held(memory.state, memory.held), memory.conv


@pytest.mark.parametrize(
    ("schedule", "per_channel", "shape", "dtype"),
    [
        pytest.param("few", False, (2, 1, 3, 128, 128), "float32", marks=pytest.mark.quick),
        ("many", True, (2, 2, 2, 72, 136), "float32"),
        pytest.param("many", False, (2, 1, 3, 128, 128), "float16", marks=at_leisure),
        pytest.param("few", True, (1, 1, 2, 7, 5), "bfloat16", marks=at_leisure),
        pytest.param("few", True, (1, 1, 1, 512, 300), "float32", marks=at_leisure),
    ],
)
def test_each_schedule_of_the_step_matches_the_reference(monkeypatch, schedule, per_channel, shape, dtype):
    chosen = getattr(tuning.TUNING, schedule)
    monkeypatch.setattr(tuning, "TUNING", dataclasses.replace(tuning.TUNING, few=chosen, many=chosen))
    x, memory = step_problem(shape, per_channel, dtype)
    fused = jax.jit(functools.partial(steps, "mosaic"))
    assert runs_kernel(fused, x, memory, name="decode_step")
    want = jax.jit(functools.partial(steps, "reference"))(x, memory)
    assert_close(fused(x, memory), want, 5e-5 if dtype == "float32" else 1e-2)


@pytest.mark.offline
@pytest.mark.parametrize(
    "gpu", [name if name in ("t4", "a100") else pytest.param(name, marks=pytest.mark.exhaustive) for name in CARDS]
)
def test_the_kernels_compile_without_spills(gpu):
    tokens, pool = problem("raw_channel", shape=(2, 4, 1, 2, 128, 128), dtype="float16")
    x, memory = jax.eval_shape(lambda: step_problem((64, 2, 4, 128, 128), False, "float16"))

    def run(tokens, pool, x, memory):
        options = {"slots": np.int32([1, 0]), "qk_l2norm": True, "implementation": "mosaic"}
        return ll.decode(**tokens, state=pool, **options), delta_step(x, memory, StepOptions(1e-6), "mosaic")

    usage = mosaic_usage(gpu, run, tokens, pool.astype(jnp.float32), x, memory)
    assert [each.spilled_bytes for each in usage.values()] == [0, 0]
