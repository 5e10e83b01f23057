import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lax_linear._ops.prompt_conv import prompt_conv
from tests.linear.problems import skip_without_mosaic
from tests.support import assert_close, assert_same_bits, runs_kernel

gpu = pytest.mark.gpu


@pytest.mark.parametrize(
    ("shape", "widths", "taps", "share_valid"),
    [
        pytest.param((1, 67, 130), (128,), 3, 0.5, marks=pytest.mark.slow),
        pytest.param((3, 1000, 2144), (512, 512, 1024), 4, None, marks=gpu),
        pytest.param((3, 203, 641), (128, 128, 384), 4, 0.7, marks=gpu),
        pytest.param((8, 192, 512), (256, 256), 8, 0.02, marks=gpu),
        pytest.param((2, 64, 128), (128,), 2, 0.0, marks=gpu),
    ],
)
def test_the_kernel_continues_a_state_over_any_gaps(shape, widths, taps, share_valid):
    skip_without_mosaic("threads")
    random, channels = np.random.default_rng(0), sum(widths)
    sizes = shape, (taps, channels), (channels,), (shape[0], taps - 1, channels)
    x, *others = (jnp.asarray(random.standard_normal(size), jnp.bfloat16) for size in sizes)
    valid = None if share_valid is None else jnp.asarray(random.random(shape[:2]) < share_valid)
    x = x if valid is None else jnp.where(valid[..., None], x, jnp.nan)

    def run(name):
        return lambda x: prompt_conv(x, *others, valid, widths, name)

    assert runs_kernel(run("mosaic"), x, name="causal_conv1d_forward")
    got, want = (jax.jit(run(name))(x) for name in ("mosaic", "reference"))
    assert_close(got[0], want[0], 3e-3)
    assert_same_bits(got[1], want[1])
    assert not runs_kernel(jax.grad(lambda x: run("mosaic")(x)[0][0].sum()), x)
