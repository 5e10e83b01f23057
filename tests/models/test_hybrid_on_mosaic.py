"""A whole hybrid trains and generates with no kernels but Mosaic's."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from lax_linear import models
from tests.decoding.problems import needs_mosaic
from tests.support import assert_close, only_mosaic, pretend_card

pytestmark = needs_mosaic

CONFIG = models.Config(
    vocab_size=256,
    hidden_size=256,
    num_layers=3,
    mixers=(
        models.GatedDeltaNetConfig(num_heads=1, num_v_heads=2, head_dim=128),
        models.MambaConfig(inner_size=256),
        models.AttentionConfig(num_heads=2, head_dim=64, window=96),
    ),
    # Every token takes both experts, so that rounding changes no route.
    mlps=(models.DenseMLPConfig(intermediate_size=256),) * 2
    + (models.MoEConfig(num_experts=2, intermediate_size=128),),
)
IDS = np.random.default_rng(0).integers(256, size=(2, 160), dtype=np.int32)
DOCUMENTS = np.arange(IDS.size).reshape(IDS.shape) // 110
IN_TRAINING = {"linear_attention", "causal_conv1d", "rms_norm", "selective_scan", "softmax_attention", "grouped_matmul"}


def hybrid(implementation, dtype=jnp.bfloat16):
    return models.CausalLM(CONFIG, dtype=dtype, implementation=implementation, rngs=nnx.Rngs(0))


def log_probs(model, ids, **packing):
    logits = model(ids, **packing)[:, :-1].astype(jnp.float32)
    return -optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:])


@jax.jit
@jax.value_and_grad
def training_step(model):
    return -log_probs(model, IDS, segment_ids=DOCUMENTS).mean()


@pytest.fixture
def ran_on_mosaic(caplog):
    with only_mosaic(), caplog.at_level("INFO", "lax_linear"):
        yield lambda: {record.op for record in caplog.records if getattr(record, "implementation", "") == "mosaic"}


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("card", ["a100", "h100"])
def test_training_and_generation_lower(card, ran_on_mosaic):
    def both(model):
        return training_step(model), models.generate(model, IDS, max_new_tokens=4).tokens

    model = jax.eval_shape(lambda: hybrid("mosaic"))
    with pretend_card(card):
        jax.jit(both).trace(model).lower(lowering_platforms=("cuda",))
    assert ran_on_mosaic() >= {*IN_TRAINING, "decode_step"}


@pytest.mark.gpu
def test_the_loss_and_gradients_match_plain_jax(ran_on_mosaic):
    def flat(model):
        loss, gradients = jax.device_get(training_step(model))
        return loss, np.concatenate([a.ravel() for a in jax.tree.leaves(gradients)])

    got = flat(jax.jit(lambda: hybrid("mosaic"))())
    assert ran_on_mosaic() >= IN_TRAINING
    assert_close(got, flat(jax.jit(lambda: hybrid("xla", jnp.float32))()), 4e-2)


@pytest.mark.gpu
def test_generated_tokens_have_the_probabilities_that_plain_jax_gives_them(ran_on_mosaic):
    new = models.generate(jax.jit(lambda: hybrid("mosaic"))(), IDS, max_new_tokens=20)
    assert ran_on_mosaic() >= {"linear_attention", "decode_step", "softmax_attention", "grouped_matmul"}
    want = jax.jit(lambda ids: log_probs(hybrid("xla", jnp.float32), ids))(np.concatenate([IDS, new.tokens], 1))
    assert_close(new.log_probs, want[:, -20:], 2e-3)
