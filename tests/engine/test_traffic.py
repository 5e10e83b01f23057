"""Under random arrivals, cancellations, shared prefixes and tight pools, a request gets the tokens it would alone."""

import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lax_linear import models
from lax_linear.models.engine.scheduler import Scheduler
from tests.engine.traffic import MAX_LENGTH, SIZES, check_traffic, log_softmax, no_compiling
from tests.models.support import GDN, KDA, RETNET, forward, small_config, small_model
from tests.sharding.meshes import make_mesh

ATTENTION = models.AttentionConfig(num_heads=4, num_kv_heads=2, output_gate=True)
WINDOW = models.AttentionConfig(num_heads=2, window=6, sinks=2, softcap=3.0)
LATENT = models.LatentAttentionConfig(num_heads=2, latent_rank=8, head_dim=4, shared_key_dim=4)
MAMBA2 = models.Mamba2Config(state_size=4, head_dim=8)
PRODUCT, GDN2 = dataclasses.replace(GDN, num_householder=2), models.GatedDeltaNet2Config(num_heads=2)
MAMBA3 = models.Mamba3Config(state_size=4, head_dim=8, mimo_rank=2)
EXPERTS = models.MoEConfig(num_experts=4, intermediate_size=8)
MTP = models.Speculation(mtp=True, num_tokens=2)
SLOW, EXHAUSTIVE = pytest.mark.slow, pytest.mark.exhaustive


@dataclasses.dataclass(frozen=True, kw_only=True)
class MeanConfig(models.MixerConfig):
    kind = "tests.running_mean"


class Mean(models.Mixer):
    """A user's own, with only the plain methods."""

    config_type = MeanConfig

    def __init__(self, hidden_size, config=None, *, rngs, **options):
        super().__init__(hidden_size, config, rngs=rngs, **options)
        self.gain = nnx.Param(jnp.ones(hidden_size))

    def __call__(self, x, *, mask=None, **_):
        return self.extend(x, self.init_cache(len(x)), mask=mask)[0]

    def init_cache(self, batch_size, max_length=None):
        return jnp.zeros((batch_size, self.hidden_size + 1))

    def extend(self, x, cache, *, mask=None):
        terms = jnp.pad(x, ((0, 0), (0, 0), (0, 1)), constant_values=1)
        sums = cache[:, None] + jnp.cumsum(terms if mask is None else jnp.where(mask[..., None], terms, 0), 1)
        return 9 * self.gain[...] * sums[..., :-1] / jnp.maximum(sums[..., -1:], 1), sums[:, -1]


def model_of(*mixers, mlps=None, options=None, **fields):
    return small_model(small_config(list(mixers), len(mixers), mlps=mlps, **fields), **options or {})


def tight_engine(model, **options):
    """With room for little more than one long request, and for three snapshots."""
    state = sum(a.nbytes for a in jax.tree.leaves(models.Engine(model, **SIZES, **options)._device._snapshots)) // 64
    return models.Engine(model, **SIZES, max_tokens=MAX_LENGTH + 8, prefix_cache_bytes=3 * state, **options)


def check_under_pressure(engine, model, *, paged=True):
    with mock.patch.object(Scheduler, "_set_back", autospec=True, side_effect=Scheduler._set_back) as set_back:
        asked = check_traffic(engine, model)
    assert set_back.called == paged and any(own.updates[0].cached_tokens for own in asked if own.updates)
    return asked


@pytest.mark.parametrize(
    ("mixers", "fields"),
    [
        pytest.param((KDA, LATENT), {}, id="kda-latent"),
        pytest.param((MAMBA2, WINDOW), {}, id="mamba2-window"),
        pytest.param((MeanConfig(), ATTENTION), {"learned_positions": MAX_LENGTH}, id="own-mixer", marks=EXHAUSTIVE),
        pytest.param((ATTENTION,) * 2, {"mlps": EXPERTS}, id="stacked-attention-experts", marks=EXHAUSTIVE),
        pytest.param((RETNET, models.MambaConfig(state_size=4)), {}, id="retnet-mamba", marks=EXHAUSTIVE),
        pytest.param((PRODUCT, MAMBA3), {}, id="deltaproduct-mamba3", marks=EXHAUSTIVE),
        pytest.param((models.CombaConfig(), GDN2), {}, id="comba-gdn2", marks=EXHAUSTIVE),
        pytest.param(
            (models.LinearStateSpaceConfig(), models.ChannelAttentionConfig()),
            {"depth_attention": True},
            id="lti-channel",
            marks=EXHAUSTIVE,
        ),
    ],
)
def test_plain_decoding(mixers, fields):
    model = model_of(*mixers, **fields)
    check_under_pressure(tight_engine(model), model, paged=mixers[-1] in (ATTENTION, WINDOW, LATENT))


def most_tokens_in_a_step(asked):
    return max(len(update.tokens) for own in asked for update in own.updates)


@SLOW
@pytest.mark.parametrize(
    "mixers",
    [
        pytest.param((GDN, ATTENTION), id="gdn"),
        pytest.param((MAMBA2, WINDOW), id="mamba2", marks=EXHAUSTIVE),
        pytest.param((PRODUCT, MAMBA3, GDN2, WINDOW), id="deltaproduct-mamba3-gdn2", marks=EXHAUSTIVE),
        pytest.param((MeanConfig(), LATENT), id="own-mixer", marks=EXHAUSTIVE),
    ],
)
def test_prompt_lookup(mixers):
    model = model_of(*mixers)
    asked = check_under_pressure(tight_engine(model, speculation=models.Speculation(num_tokens=2)), model)
    assert most_tokens_in_a_step(asked) == 3


@pytest.mark.parametrize(
    "mixers", [pytest.param((MeanConfig(), WINDOW), marks=SLOW), pytest.param((GDN, ATTENTION), marks=EXHAUSTIVE)]
)
def test_a_draft_model_that_is_the_model_is_always_right(mixers):
    model = model_of(*mixers)
    asked = check_under_pressure(tight_engine(model, speculation=models.Speculation(model, num_tokens=2)), model)
    for own in asked:  # The guesses know no penalties. A step gives one token where a request starts, or starts again.
        if own.options["sampling"] in (models.Sampling(), models.Sampling(1.0)):
            sizes = [len(update.tokens) for update in own.updates[:-1]]
            assert 2 not in sizes and sizes.count(1) <= 4
    assert most_tokens_in_a_step(asked) == 3


def with_head(mixer):
    model = model_of(WINDOW, prediction_head=models.PredictionHeadConfig(mixer=mixer, mlp=None))
    return model, tight_engine(model, speculation=MTP)


@SLOW
def test_the_prediction_head():
    model, engine = with_head(ATTENTION)
    assert most_tokens_in_a_step(check_under_pressure(engine, model)) == 3


@EXHAUSTIVE
@pytest.mark.parametrize("mixer", [ATTENTION, RETNET], ids=["paged", "recurrent"])
def test_the_prediction_head_guesses_as_in_generate(mixer):
    (model, engine), sampling = with_head(mixer), models.Sampling(3.0)
    prompt = [*range(20), *range(8)]  # two chunks
    for seed in range(4):
        options = {"max_new_tokens": 32, "sampling": sampling}
        alone = models.generate(model, [prompt], **options, key=jax.random.key(seed), speculation=MTP)
        engine.add(prompt, **options, seed=seed)
        updates = [update for _ in range(40) for update in engine.step()]
        assert [token for update in updates for token in update.tokens] == alone.tokens[0].tolist()
        # A pass of `generate` starts with a chosen token; a step here ends with one.
        assert len(updates) - alone.passes[0] in (0, 1) and alone.passes[0] < 28


@pytest.mark.parametrize(
    ("kind", "kv_heads"), [pytest.param("explicit", 1, marks=SLOW), pytest.param("auto", 2, marks=EXHAUSTIVE)]
)
def test_on_a_tensor_parallel_mesh(kind, kv_heads):
    model = model_of(GDN, dataclasses.replace(ATTENTION, num_kv_heads=kv_heads))
    with jax.set_mesh(make_mesh(kind, model=2)):
        sharded = jax.jit(lambda model: models.shard(model, tensor="model"))(model)
    engine = models.Engine(sharded, **SIZES, max_tokens=MAX_LENGTH + 8)
    engine.generate([[1]], 1)
    with no_compiling():
        engine.set_model(sharded)
        engine.generate([[1, 2]], 3)
    check_traffic(engine, model, seeds=[0])
    recurrent, paged = engine._device._memory.model
    assert recurrent.stored.sharding.spec[1] == paged.pools[0].sharding.spec[2] == "model"


@EXHAUSTIVE
def test_an_editable_model_with_adapters():
    plain = model_of(GDN, LATENT, options={"editable": True})
    tuned = models.add_lora(plain, rank=2, rngs=nnx.Rngs(0))
    engine = models.Engine(tuned, **SIZES)
    tuned = jax.tree.map(lambda a: jnp.where(a == 0, 0.05, a), tuned)  # An adapter starts as nothing.
    engine.set_model(tuned)
    check_traffic(engine, tuned, seeds=[0])


@EXHAUSTIVE
def test_recursions_and_a_float32_residual():
    model = model_of(models.MixtureOfRecursionsConfig(mixer=ATTENTION, mlp=None, capacity=1.0), float32_residual=True)
    check_traffic(models.Engine(model, **SIZES), model, seeds=[0])


@EXHAUSTIVE
def test_with_the_fused_step():
    model = model_of(GDN, options={"implementation": "triton"})
    engine = models.Engine(model, **SIZES)
    assert engine._device._memory.model[0].held is not None
    check_traffic(engine, model_of(GDN), seeds=[0])


@EXHAUSTIVE
@pytest.mark.parametrize("speculation", [None, models.Speculation(num_tokens=3)], ids=["plain", "lookup"])
def test_in_bfloat16_at_sizes_that_a_gpu_gives_its_kernels(speculation):
    mixers = [models.GatedDeltaNetConfig(num_heads=2), models.AttentionConfig(num_heads=2, num_kv_heads=1)]
    config = small_config(mixers, 4, hidden_size=256, mlps=None, init_std=0.04)
    model = jax.jit(lambda: models.CausalLM(config, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0)))()
    exact = jax.tree.map(lambda a: a.astype(jnp.float32), model)
    engine = models.Engine(model, 4, 1024, 512, speculation=speculation, prefill_size=200)
    text = np.random.default_rng(0).integers(config.vocab_size, size=500).tolist()
    prompts = [text[start:stop] for start, stop in [(0, 300), (0, 300), (0, 411), (7, 8), (9, 72), (20, 150)] * 2]
    replies = engine.generate(prompts, 70, models.Sampling(0.5), seed=range(12))
    for prompt, done in zip(prompts, replies, strict=True):
        logits = np.asarray(forward(exact, np.resize(prompt + done.tokens, (1, 512))))[0, len(prompt) - 1 :]
        np.testing.assert_allclose(done.log_probs, log_softmax(logits)[range(70), done.tokens], atol=0.1)
    assert replies[1].cached_tokens == 300
