"""Kernels that do elementwise work at the end of a matrix product: SwiGLU's gradients, and the loss."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lax_linear as ll
from benchmarks.offline import mosaic_usage
from lax_linear import models
from lax_linear._ops.fused_loss import loss_and_gradients
from lax_linear._ops.swiglu import swiglu_product
from lax_linear.pallas_kernels.mosaic.gemm import logits
from tests.conftest import ON_GPU
from tests.linear.problems import skip_without_mosaic
from tests.support import assert_close, pretend_card, runs_kernel

gpu = pytest.mark.gpu


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32).astype(jnp.bfloat16) for shape in shapes]


def widened(arrays):
    return [a.astype(np.float32) for a in arrays]


@functools.partial(jax.jit, static_argnums=0)
def swiglu_gradients(implementation, gate_up, weight, dy):
    y, pull_back = jax.vjp(functools.partial(swiglu_product, implementation=implementation), gate_up, weight)
    return y, pull_back(dy)


@functools.partial(jax.jit, static_argnums=0)
def loss_gradients(implementation, hidden, weight, labels, mask=None):
    options = {"mask": mask, "reduction": "mean", "implementation": implementation}
    return jax.value_and_grad(lambda *a: ll.linear_cross_entropy(*a, labels, **options), (0, 1))(hidden, weight)


@pytest.mark.parametrize(
    ("tokens", "inner", "width"),
    [
        pytest.param(256, 128, 128, marks=pytest.mark.quick),
        pytest.param(2816, 3712, 640, marks=gpu),
        pytest.param(8192, 1408, 128, marks=gpu),
    ],
)
def test_mosaic_gives_swiglu_s_gradients(tokens, inner, width):
    skip_without_mosaic()
    gate_up, weight, dy = normal((2, tokens // 2, 2 * inner), (inner, width), (2, tokens // 2, width))
    arrays = gate_up, weight.astype(np.float32), dy
    assert runs_kernel(functools.partial(swiglu_gradients, "mosaic"), *arrays, name="swiglu_backward")
    assert_close(swiglu_gradients("mosaic", *arrays), swiglu_gradients("xla", *widened(arrays)), 5e-3)


@pytest.mark.parametrize(
    ("options", "tokens", "fused"),
    [({}, 4096, True), ({}, 2048, False), ({"bias": True}, 4096, False), ({"limit": 7.0}, 4096, False)],
)
def test_an_mlp_takes_the_mosaic_kernel_only_for_a_plain_swiglu_on_many_tokens(options, tokens, fused):
    skip_without_mosaic()
    mlp = models.DenseMLPConfig(intermediate_size=128, **options)
    config = models.Config(vocab_size=8, hidden_size=128, num_layers=1, mixers=models.GatedDeltaNetConfig(), mlps=mlp)
    model = jax.eval_shape(lambda: models.CausalLM(config, dtype=jnp.bfloat16, scan_layers=False, rngs=nnx.Rngs(0)))
    gradient = jax.grad(lambda model, x: model.blocks[0].mlp(x)[0].astype(jnp.float32).sum(), (0, 1))
    with pretend_card("h100"):
        jaxpr = jax.make_jaxpr(gradient)(model, jax.ShapeDtypeStruct((1, tokens, 128), jnp.bfloat16))
    assert ("swiglu_backward" in str(jaxpr)) == fused


@pytest.mark.parametrize(
    ("tokens", "width", "vocabulary"),
    [
        pytest.param(256, 64, 200, marks=pytest.mark.quick),
        pytest.param(9000, 192, 70_001, marks=gpu),
        pytest.param(512, 1024, 4096, marks=gpu),
    ],
)
@pytest.mark.parametrize("case", ["usual", "far from zero", "one huge logit", "unknown label"])
def test_mosaic_gives_the_loss_s_gradients(tokens, width, vocabulary, case):
    skip_without_mosaic()
    random = np.random.default_rng(1)
    hidden, weight = normal((2, tokens // 2, width), (width, vocabulary))
    weight = (weight * (2 / width**0.5)).astype(jnp.bfloat16).astype(np.float32)
    labels, mask = random.integers(0, vocabulary, hidden.shape[:2]), random.random(hidden.shape[:2]) < 0.9
    hidden[~mask], labels[~mask] = np.nan, -100
    if case == "far from zero":
        hidden[..., 0], weight[0] = -256, 1
    elif case == "one huge logit":
        weight[:, -1] *= 64
    elif case == "unknown label":
        labels[mask] += vocabulary - labels.max()
    if ON_GPU or case == "usual":  # The plain path would hide a kernel that overflows.
        flat = np.where(mask[..., None], hidden, 0).astype(hidden.dtype).reshape(tokens, width)
        held, _ = jax.jit(loss_and_gradients, static_argnums=0)(logits, flat, weight, labels.ravel(), mask.ravel())
        assert held == (case in ("usual", "far from zero"))
    assert runs_kernel(functools.partial(loss_gradients, "mosaic"), hidden, weight, labels, name="logit_exponentials")
    loss, (dx, dw) = loss_gradients("mosaic", hidden, weight, labels, mask)
    if case == "unknown label":
        assert np.isnan(loss)
        return
    want = loss_gradients("xla", hidden.astype(np.float32), weight, labels, mask)
    assert_close(loss, want[0], 1e-5)
    assert_close((dx, dw), want[1], 5e-3)
    assert not np.asarray(dx)[~mask].any()


@pytest.mark.parametrize("options", [{}, {"reduction": "sum", "softcap": 30.0}, {"reduction": "sum", "z_loss": 1e-4}])
def test_the_loss_s_kernel_refuses_other_objectives(options):
    with pytest.raises(NotImplementedError, match="without softcap or z_loss"):
        ll.linear_cross_entropy(*normal((256, 64), (64, 8)), np.zeros(256, int), **options, implementation="mosaic")


@pytest.mark.offline
def test_the_mosaic_kernels_compile_without_spills():
    x, *arrays = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((4096, 2048), (4096, 11264), (5632, 2048)))
    head, labels = jax.ShapeDtypeStruct((2048, 50257), jnp.float32), jax.ShapeDtypeStruct((4096,), jnp.int32)
    usage = mosaic_usage("h100", functools.partial(swiglu_gradients, None), *arrays, x)
    usage |= mosaic_usage("h100", functools.partial(loss_gradients, None), x, head, labels)
    assert [kernel.spilled_bytes for kernel in usage.values()] == [0, 0]
