"""What makes a training step cheap changes no result: remat, and projections cut at the kernel."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from benchmarks.offline import compile_for
from lax_linear import models
from lax_linear.models.parameters import Builder
from tests.models.support import (
    GDN,
    GLA,
    HIDDEN,
    KDA,
    small_config,
    small_mixer,
    small_model,
    token_ids,
    with_random_weights,
)
from tests.support import assert_close, live_equations, pretend_device
from tests.transforms.ops import normal

IDS = token_ids(2, 9)
gradient = jax.jit(jax.grad(lambda model: jnp.sin(model(IDS)).sum()))


@pytest.mark.parametrize(
    "remat", [True, "elementwise", pytest.param(jax.checkpoint_policies.dots_saveable, marks=pytest.mark.exhaustive)]
)
def test_remat_recomputes_the_same_gradients(remat):
    plain, recomputed = small_model(), small_model(remat=remat)
    assert "remat" in str(gradient.trace(recomputed).jaxpr)
    assert_close(jax.tree.leaves(gradient(recomputed)), jax.tree.leaves(gradient(plain)), 2e-4)


def test_elementwise_remat_repeats_no_product_and_no_recurrence():
    def work(remat):
        with pretend_device("NVIDIA A30"):
            program = gradient.trace(small_model(small_config(GDN), remat=remat)).jaxpr
        names = [
            e.params["name"] if e.primitive.name == "pallas_call" else e.primitive.name for e in live_equations(program)
        ]
        return np.array([names.count("dot_general"), names.count("linear_attention_fwd_state")])

    np.testing.assert_array_equal(work("elementwise"), work(False))
    assert (work(True) > work(False)).all()


def test_an_unknown_remat_is_refused():
    with pytest.raises(ValueError, match=r"remat must be False, True, 'elementwise' or a .* policy, got 'full'"):
        small_model(remat="full")


@pytest.mark.parametrize(
    "name", ["kda", "mlp", pytest.param("gdn", marks=pytest.mark.slow), pytest.param("gla", marks=pytest.mark.slow)]
)
def test_many_tokens_give_what_their_rows_give_one_by_one(name):
    if name == "mlp":
        config = models.DenseMLPConfig(intermediate_size=8, bias=True)
        layer = with_random_weights(lambda rngs: config.build(Builder(HIDDEN, None, jnp.float32, 0.02, None, rngs)))
    else:
        layer = small_mixer({"gdn": GDN, "kda": KDA, "gla": GLA}[name])
    x = normal(2, HIDDEN, HIDDEN)
    assert layer.in_proj.cuts_kernel(x) and not layer.in_proj.cuts_kernel(x[:1])

    @jax.jit
    @jax.value_and_grad
    def total(layer, x):
        return (jax.tree.leaves(layer(x))[0] ** 2).sum()

    assert_close(total(layer, x), jax.tree.map(jnp.add, total(layer, x[:1]), total(layer, x[1:])), 2e-4)


@pytest.mark.offline
def test_q_k_and_v_are_never_joined_in_memory():
    # Large enough that XLA does not merge the products again.
    x = jax.ShapeDtypeStruct((4, 2**19, HIDDEN), jnp.bfloat16)
    layer = small_mixer(models.GatedDeltaNetConfig(num_heads=1), jnp.bfloat16)
    program = compile_for("a100", lambda layer, x: layer(x), layer, x).as_text()
    assert "causal_conv1d_forward" in program
    assert max(map(int, re.findall(r"\[(?:4,524288|2097152),(\d+)\]", program))) < 2 * HIDDEN


@pytest.mark.offline
def test_the_products_add_up_the_gradient_of_a_merged_projection_s_input():
    builder = functools.partial(Builder, 2048, jnp.bfloat16, jnp.float32, 0.02, None)
    layer = jax.eval_shape(lambda: builder(nnx.Rngs(0)).merged_linear(q=2048, k=2048, v=2048, gate=2048))
    x = jax.ShapeDtypeStruct((4, 4096, 2048), jnp.bfloat16)

    def pull_back(layer, x, cotangents):
        return jax.vjp(lambda x: layer.slices(x, [2048] * 4), x)[1](cotangents)

    program = compile_for("h100", pull_back, layer, x, [x] * 4, xla_gpu_enable_triton_gemm=False).as_text()
    assert program.count('"beta":1') == 3
