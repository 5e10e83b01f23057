"""The operations that kernels for single threads are written with."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.offline import CARDS, mosaic_for, mosaic_usage
from lax_linear.pallas_kernels.compat import MOSAIC_SUPPORTED
from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.launch import unavailable
from lax_linear.pallas_kernels.mosaic.threads import Span
from lax_linear.pallas_kernels.target import Target, current_target
from tests.support import assert_close, pretend_device

pytestmark = pytest.mark.skipif(not MOSAIC_SUPPORTED, reason="the Mosaic kernels do not support this JAX")


def gate_rows(x, rows):
    """In place: each of `rows` of x becomes its softmax times the sigmoid of its first element; and the rows' sums."""

    def kernel(inputs, outputs, shared, block):
        (x, rows), (y, totals) = inputs, outputs
        thread, row = threads.thread_index(), rows[block]
        where = (row, Span(thread * 8, (2, 8), (2048, 1), stop=x.shape[1]))
        values = threads.load(x, where, row >= 0)
        weights = jnp.where(values != 0, threads.exp(values), 0.0)
        part = threads.across_lanes(threads.fold(threads.fold(weights, 1)))
        threads.store(shared.parts, (thread >> 5,), part, thread & 31 == 0)
        first = threads.from_lane(threads.load(x, (row, thread & 31), row >= 0), 0)
        threads.synchronize()
        total = jax.lax.fori_loop(0, 8, lambda n, t: t + threads.load(shared.parts, (n,)), threads.full((), 0.0))
        scale = threads.spread(threads.sigmoid(first) * threads.reciprocal(total), (2, 1), 0, 1)
        threads.store(y, where, threads.product(weights, scale), row >= 0)
        threads.store(totals, (block,), total, thread == 0)

    outputs = jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct(rows.shape, jnp.float32)
    shared = {"parts": jax.ShapeDtypeStruct((8,), jnp.float32)}
    options = {"name": "gate_rows", "grid": rows.shape, "warpgroups": 2, "aliases": {0: 0}}
    return threads.launch(kernel, (x, rows), outputs, shared, **options)


def problem(dtype, width):
    return jnp.asarray(np.random.default_rng(0).normal(size=(4, width)), dtype), jnp.array([2, -1, 0])


@pytest.mark.parametrize(("dtype", "width"), [("float32", 2100), ("bfloat16", 2056), ("float16", 301)])
def test_a_kernel_updates_only_the_rows_and_columns_that_exist(dtype, width):
    x, rows = problem(dtype, width)
    want = np.array(x, np.float64)
    sums = np.exp(want).sum(1)
    want[::2] = (np.exp(want) / sums[:, None] / (1 + np.exp(-want[:, :1])))[::2]
    y, totals = jax.jit(gate_rows)(x, rows)
    assert_close((y[::2], totals), (want[::2], np.array([sums[2], 0, sums[0]])), 1e-5 if dtype == "float32" else 4e-3)
    np.testing.assert_array_equal(y[1::2], x[1::2])


@pytest.mark.skipif(not current_target().interpreted, reason="a GPU would fault")
@pytest.mark.parametrize(("row", "start", "poisoned"), [(1, 4, False), (2, 4, True), (0, 8, True), (0, 2, True)])
def test_the_interpreter_poisons_what_a_gpu_could_not_load(row, start, poisoned):
    def kernel(x, y, _, block):
        threads.store(y, (Span(0, 4),), threads.load(x, (row, Span(block + start, 4))))

    y = threads.launch(kernel, jnp.ones((2, 8)), jax.ShapeDtypeStruct((4,), jnp.float32), name="copy", grid=(1,))
    np.testing.assert_array_equal(y, np.full(4, np.nan if poisoned else 1))


def test_a_kernel_is_available_on_the_hardware_that_it_needs():
    def cards(*needs):
        return [name for name, card in CARDS.items() if not unavailable(Target("gpu", *card[:2]), *needs)]

    assert cards("threads", jnp.float16) == list(CARDS)
    assert cards("threads", jnp.bfloat16) == cards("tensor_cores") == list(CARDS)[1:]
    assert cards("hopper") == ["h100"]
    assert "older than Turing" in unavailable(Target("gpu", "V100", (7, 0)), "threads")
    assert all(Target("gpu", *card[:2]).shared_memory == card[3] for card in CARDS.values())


def test_it_lowers_in_place_without_the_cuda_plugin():
    kind, capability, _, shared_memory = CARDS["a100"]
    with pretend_device(kind), mosaic_for(capability, shared_memory):
        shapes = jax.eval_shape(lambda: problem("bfloat16", 2056))
        text = jax.jit(gate_rows).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text()
    assert "mosaic_gpu" in text and "output_operand_alias" in text


@pytest.mark.offline
@pytest.mark.parametrize(
    ("gpu", "dtype", "width"), [("t4", "float16", 301), ("a100", "bfloat16", 2056), ("rtx5090", "float32", 2100)]
)
def test_it_compiles_without_spills(gpu, dtype, width):
    (usage,) = mosaic_usage(gpu, gate_rows, *problem(dtype, width)).values()
    assert usage.spilled_bytes == 0
