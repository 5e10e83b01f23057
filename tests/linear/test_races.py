"""Races between warpgroups and tensor cores show only on a busy GPU, as bits that differ from run to run."""

import jax
import jax.numpy as jnp
import pytest

import lax_linear as ll
from tests.linear.problems import cotangents, make_inputs, skip_without_mosaic
from tests.support import BOUNDS, assert_close

pytestmark = pytest.mark.gpu

REPEATS = 30


@pytest.mark.parametrize(
    ("gate", "shape"),
    [
        pytest.param("scalar", (9, 512, 16, 16, 128, 128), id="one helper"),
        pytest.param("scalar", (2, 1024, 16, 32, 128, 128), id="two helpers"),
        pytest.param("channel", (9, 512, 16, 16, 128, 128), id="per-channel"),
        pytest.param("scalar", (5, 512, 16, 32, 128, 128), id="pairs of heads"),
        pytest.param("channel", (2, 1024, 16, 32, 128, 128), id="per-channel in two passes"),
        pytest.param("channel", (9, 512, 4, 4, 256, 512), id="streamed keys"),
        pytest.param("scalar", (9, 512, 4, 4, 512, 256), id="keys in halves"),
    ],
)
def test_mosaic_repeats_its_bits_on_a_full_gpu_and_agrees_with_triton(gate, shape):
    skip_without_mosaic("tensor_cores")
    x = make_inputs(gate, True, shape=shape, dtype="bfloat16")
    x, cotangent = jax.device_put((x, cotangents(x)))

    def differentiate(x, cotangent, implementation):
        outputs, vjp = jax.vjp(lambda x: ll.linear_attention(**x, qk_l2norm=True, implementation=implementation), x)
        return outputs, vjp(cotangent)[0]

    run = jax.jit(differentiate, static_argnums=2)
    same = jax.jit(lambda a, b: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all())
    first = run(x, cotangent, "mosaic")
    assert all(same(run(x, cotangent, "mosaic"), first) for _ in range(REPEATS))
    for got, want, bound in zip(first, run(x, cotangent, "triton"), BOUNDS["bfloat16"], strict=True):
        assert_close(got, want, bound)
