"""The laws that every mixer obeys. A new mixer joins by adding an entry to MIXERS."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from lax_linear import models
from tests.models.support import GDN, GLA, HIDDEN, KDA, RETNET, extend, forward, small_mixer
from tests.support import BOUNDS, assert_close

MIXERS = {
    "gdn": GDN,
    "kda": KDA,
    "gla": GLA,
    "retnet": RETNET,
    "mamba": models.MambaConfig(inner_size=12, state_size=4, dt_rank=3, bias=True, selection_norm_eps=1e-6),
    "mamba2": models.Mamba2Config(inner_size=16, state_size=6, head_dim=4, num_groups=2, bias=True, max_step=1.0),
    "deltanet": dataclasses.replace(GDN, use_decay=False),
    "deltaproduct": dataclasses.replace(GDN, num_householder=3),
    "comba": models.CombaConfig(num_heads=1, num_v_heads=2, head_dim=8, expand_v=0.5),
    "gdn2": models.GatedDeltaNet2Config(num_heads=1, num_v_heads=2, head_dim=8, allow_neg_eigval=True),
    "mamba3": models.Mamba3Config(inner_size=16, state_size=8, head_dim=4, num_groups=2, bias=True),
    "mamba3_mimo": models.Mamba3Config(inner_size=8, state_size=6, head_dim=4, mimo_rank=2, output_norm=True),
    "lti": models.LinearStateSpaceConfig(state_size=6, bias=True),
    "channel": models.ChannelAttentionConfig(channels=6, bias=True),
    "attention": models.AttentionConfig(
        num_kv_heads=2,
        head_dim=8,
        window=9,
        sinks=3,
        softcap=2.0,
        rotary=models.RotaryConfig(dim=4, interleaved=True),
        qk_norm=models.RMSNormConfig(),
        output_gate=True,
        qkv_bias=True,
        out_bias=True,
    ),
    "latent": models.LatentAttentionConfig(num_heads=2, latent_rank=6, query_rank=5, head_dim=8, shared_key_dim=4),
    "recursions": models.MixtureOfRecursionsConfig(
        mixer=models.AttentionConfig(num_heads=2), mlp=None, max_recursions=2
    ),
}
# Other settings of the same mixers, for the slow run.
VARIANTS = {
    "turn_state": models.AttentionConfig(num_heads=2, rotary=None, turn_state=True),
    "windowed_latent": dataclasses.replace(MIXERS["latent"], query_rank=None, value_dim=3, window=70, sinks=1),
    "recurrent_recursions": models.MixtureOfRecursionsConfig(
        mixer=GDN, mlp=models.MoEConfig(num_experts=3, intermediate_size=4), capacity=0.6
    ),
}

# All laws share one shape, so that each mixer compiles few programs.
ROWS, LENGTH = 4, 196
X = np.random.default_rng(0).normal(size=(ROWS, LENGTH, HIDDEN)).astype(np.float32)
EVERY_TOKEN, ONE_DOCUMENT = np.ones((ROWS, LENGTH), bool), np.zeros((ROWS, LENGTH), np.int32)
OUTPUT_BOUND, GRADIENT_BOUND = BOUNDS["float32"]


MARKS = {"gdn": pytest.mark.quick, "attention": pytest.mark.quick} | dict.fromkeys(VARIANTS, pytest.mark.slow)
# These share their frames with the others, and CI checks them against recorded logits.
RELATIVES = ("deltanet", "deltaproduct", "comba", "gdn2", "mamba3", "mamba3_mimo")
MARKS |= dict.fromkeys(RELATIVES, pytest.mark.exhaustive)


@pytest.fixture(scope="module", params=[pytest.param(name, marks=MARKS.get(name, ())) for name in MIXERS | VARIANTS])
def mixer(request):
    return small_mixer((MIXERS | VARIANTS)[request.param])


@jax.jit
def output_and_gradients(mixer, x, mask, segment_ids):
    y, pullback = jax.vjp(lambda mixer, x: mixer(x, mask=mask, segment_ids=segment_ids), mixer, x)
    return y, *pullback(jnp.where(mask[..., None], jnp.cos(y), 0.0))


def run(mixer, x=X, mask=EVERY_TOKEN, segment_ids=ONE_DOCUMENT):
    y, d_mixer, d_x = output_and_gradients(mixer, x, mask, segment_ids)
    return np.asarray(y), d_mixer, np.asarray(d_x)


def run_separately(mixer, documents):
    """Each document at the start of its own row. Outputs and input gradients come back joined along time."""
    x, mask = np.zeros_like(X), ~EVERY_TOKEN
    for row, document in enumerate(documents):
        x[row, : len(document)], mask[row, : len(document)] = document, True
    y, d_mixer, d_x = run(mixer, x, mask)
    return y[mask], d_mixer, d_x[mask]


def assert_same_results(got, mask, want):
    y, d_mixer, d_x = got
    assert_close(y[mask], want[0], OUTPUT_BOUND)
    assert_close((d_mixer, d_x[mask]), want[1:], GRADIENT_BOUND)


def test_packed_documents_match_separate_ones(mixer):
    ids, mask = ONE_DOCUMENT.copy(), ~EVERY_TOKEN
    ids[0, :193], mask[0, :193] = np.repeat([5, 2, 5, 0], [63, 1, 65, 64]), True
    want = run_separately(mixer, np.split(X[0, :193], [63, 64, 129]))
    assert_same_results(run(mixer, X, mask, ids), mask, want)


def test_one_token_documents_ignore_each_other(mixer):
    ids = ONE_DOCUMENT + np.arange(LENGTH, dtype=np.int32)
    backwards = run(mixer, X[:, ::-1], segment_ids=ids)[0]
    assert_close(backwards[:, ::-1], run(mixer, segment_ids=ids)[0], OUTPUT_BOUND)
    assert_close(backwards[:, -1], run(mixer)[0][:, 0], OUTPUT_BOUND)


def test_a_huge_neighbour_changes_nothing(mixer):
    ids, x = ONE_DOCUMENT.copy(), X.copy()
    ids[:, 70:], x[:, :70] = 1, 1e4 * X[:, :70]
    assert_close(run(mixer, x, segment_ids=ids)[0][:, 70:], run(mixer, segment_ids=ids)[0][:, 70:], OUTPUT_BOUND)


def test_padding_changes_nothing_wherever_it_stands(mixer):
    rng, token = np.random.default_rng(1), np.arange(LENGTH)
    mask = np.stack([token >= 67, token < 2, rng.random(LENGTH) < 0.5, token < 0])
    ids = np.where(mask, 0, rng.integers(9, size=mask.shape, dtype=np.int32))
    got = run(mixer, np.where(mask[..., None], X, np.nan), mask, ids)
    assert_same_results(got, mask, run_separately(mixer, [x[valid] for x, valid in zip(X, mask, strict=True)]))
    assert not got[0][~mask].any() and not got[2][~mask].any()


def test_no_token_sees_the_future(mixer):
    x = X.copy()
    x[:, 70:] *= -3
    changed, unchanged = run(mixer, x)[0], run(mixer)[0]
    assert_close(changed[:, :70], unchanged[:, :70], OUTPUT_BOUND)
    assert not np.allclose(changed[:, 70], unchanged[:, 70])


def test_every_parameter_gets_a_gradient(mixer):
    for path, gradient in jax.tree.leaves_with_path(run(mixer)[1]):
        assert np.isfinite(gradient).all() and np.any(np.asarray(gradient)), path


def test_prefill_continuation_and_decode_match_the_full_pass(mixer):
    """Rows advance at their own pace: the first prompts have 66, 2, 0 and 1 tokens."""
    want, cache, seen = run(mixer)[0], mixer.init_cache(ROWS, LENGTH), np.zeros(ROWS, int)
    for counts in ([66, 2, 0, 1], [1, 1, 1, 0], [3, 66, 1, 65], [1, 1, 1, 1], [1, 0, 1, 1]):
        mask = np.arange(max(counts))[::-1] < np.array(counts)[:, None]
        source = np.arange(ROWS)[:, None], seen[:, None] + np.cumsum(mask, 1) - 1
        y, cache = extend(mixer, np.where(mask[..., None], X[source], np.nan), cache, mask=mask)
        assert_close(np.asarray(y)[mask], want[source][mask], OUTPUT_BOUND)
        seen += counts


@jax.jit
def speculate(mixer, x, cache, mask, num_accepted):
    y, draft = mixer.verify(x, cache, mask=mask)
    return y, mixer.commit(cache, draft, num_accepted)


def test_commit_equals_decoding_the_accepted_tokens(mixer):
    """Rows accept 0, 1, 3 and 4 of four proposals; the third row's second one is masked."""
    want, rows = run(mixer)[0], np.arange(ROWS)[:, None]
    _, cache = extend(mixer, X[:, :66], mixer.init_cache(ROWS, LENGTH), mask=EVERY_TOKEN[:, :66])
    mask, accepted = (rows != 2) | (np.arange(4) != 1), np.array([0, 1, 3, 4])
    source = rows, 65 + np.cumsum(mask, 1)
    y, cache = speculate(mixer, np.where(mask[..., None], X[source], np.nan), cache, mask, accepted)
    assert_close(np.asarray(y)[mask], want[source][mask], OUTPUT_BOUND)
    for step in range(3):
        source = rows, np.array([[66], [67], [68], [70]]) + step
        y, cache = extend(mixer, X[source], cache, mask=EVERY_TOKEN[:, :1])
        assert_close(y, want[source], OUTPUT_BOUND)


def test_reordered_cache_rows_continue_as_their_parents(mixer):
    rows, cache = np.array([2, 0, 0, 1]), mixer.init_cache(ROWS, LENGTH)
    assert not any(np.asarray(leaf).any() for leaf in jax.tree.leaves(cache)), "reset_rows writes zeros"
    _, cache = extend(mixer, X[:, :66], cache, mask=EVERY_TOKEN[:, :66])
    cache = jax.tree.map(lambda a: np.asarray(a)[rows], cache)
    y, _ = extend(mixer, X[rows, 66:67], cache, mask=EVERY_TOKEN[:, :1])
    assert_close(y, run(mixer)[0][rows, 66:67], OUTPUT_BOUND)


def test_strict_promotion_and_x64_keep_the_dtypes(mixer):
    def every_method(mixer, x):
        y, cache = mixer.extend(x, mixer.init_cache(ROWS, LENGTH), mask=EVERY_TOKEN)
        return y + mixer(x, segment_ids=ONE_DOCUMENT), cache

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64():
        y, cache = jax.eval_shape(every_method, mixer, X)
    assert y.dtype == jnp.float32
    for got, want in zip(jax.tree.leaves(cache), jax.tree.leaves(mixer.init_cache(ROWS, LENGTH)), strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)


# A router's choice may flip with the rounding, which is no drift.
STEADY = [name for name in MIXERS if name != "recursions"]
# A toy head's output is now and then near zero, and the norm after it then magnifies that one token's rounding.
# GLA and RetNet remember a thousand tokens here, enough for a state kept in bfloat16 to fail.
FULL_HEADS = {
    "gdn": {"num_heads": 2, "num_v_heads": 4, "head_dim": 64, "expand_v": 1},
    "kda": {"head_dim": 64},
    "gla": {"expand_k": 8, "expand_v": 8, "decay_divisor": 1024},
    "retnet": {"num_heads": 6, "expand_k": 24, "expand_v": 24},
    "mamba2": {"inner_size": 256, "state_size": 64, "head_dim": 64},
}
FULL_HEADS |= dict.fromkeys(RELATIVES[:4], FULL_HEADS["gdn"]) | dict.fromkeys(RELATIVES[4:], FULL_HEADS["mamba2"])
DRIFT_MARKS = {"retnet": ()} | dict.fromkeys(RELATIVES, pytest.mark.exhaustive)


@pytest.mark.parametrize("name", [pytest.param(n, marks=DRIFT_MARKS.get(n, pytest.mark.slow)) for n in STEADY])
def test_4096_bfloat16_decode_steps_do_not_drift(name):
    mixer = small_mixer(dataclasses.replace(MIXERS[name], **FULL_HEADS.get(name, {})), jnp.bfloat16)
    x = np.random.default_rng(2).normal(size=(1, 4096, HIDDEN)).astype(jnp.bfloat16)

    @jax.jit
    def decode(mixer, x):
        tokens = x.reshape(-1, 1, 1, HIDDEN)
        return lax.scan(lambda cache, token: mixer.extend(token, cache)[::-1], mixer.init_cache(1, 4096), tokens)[1]

    got, want = np.asarray(decode(mixer, x)).reshape(x.shape), np.asarray(forward(mixer, x))
    assert got.dtype == jnp.bfloat16
    for start, stop in itertools.pairwise([0, 256, 3840, 4096]):
        assert_close(got[:, start:stop], want[:, start:stop], BOUNDS["bfloat16"][0])
