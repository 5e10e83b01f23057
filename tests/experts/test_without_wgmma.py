"""The products as every GPU but Hopper runs them. `--lower-for` puts the other tests through them too."""

import jax
import pytest

from benchmarks.offline import mosaic_usage
from tests.experts import test_values
from tests.experts.problems import layer, problem, with_gradients
from tests.linear.problems import ON_GPU, skip_without_mosaic
from tests.support import lower_for

exhaustive = [] if ON_GPU else [pytest.mark.exhaustive]


@pytest.mark.parametrize(
    ("architecture", "shape", "options"),
    [
        pytest.param("sm_80", (5, 2, 1, 64, 64), {"gated": False}, marks=pytest.mark.slow),
        pytest.param("sm_86", (11, 4, 2, 64, 64), {"routing": "skewed", "layers": 2}, marks=exhaustive),
        pytest.param("sm_100", (130, 2, 2, 192, 128), {"gated": False}, marks=exhaustive),
        pytest.param("sm_120", (70, 2, 2, 256, 128), {"fp8": True, "gated": False}, marks=exhaustive),
        pytest.param("sm_89", (40, 2, 2, 64, 64), {"dtype": "float16"}, marks=exhaustive),
    ],
)
def test_mosaic_experts_give_the_plain_formula(architecture, shape, options):
    with lower_for(architecture):
        test_values.test_the_kernels_give_the_plain_formula(shape, options)


@pytest.mark.quick
def test_mosaic_fp8_product_is_the_widened_one():
    with lower_for("sm_80"):
        test_values.test_the_fp8_kernel_gives_the_widened_product((3, 256, 128))


@pytest.mark.offline
@pytest.mark.parametrize(
    ("gpu", "tokens", "fp8"),
    [
        pytest.param(gpu, *case, marks=() if (gpu, *case) == ("a10", 300, True) else pytest.mark.exhaustive)
        for gpu in ("a100", "a10", "l4", "b200", "rtx5090")
        for case in ((3, False), (300, False), (3, True), (300, True))
    ],
)
def test_mosaic_experts_compile_without_spills(gpu, tokens, fp8):
    skip_without_mosaic("tensor_cores")
    p = jax.eval_shape(lambda: problem(tokens, 4, 2, 256, 128, gated=False, fp8=fp8))
    usage = mosaic_usage(gpu, layer("mosaic") if fp8 else with_gradients(layer("mosaic")), p)
    assert usage and not any(kernel.spilled_bytes for kernel in usage.values()), usage
