"""The linear mixers on the decoding kernels: the fused step, its held updates, and speculation."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lax_linear import models
from lax_linear._ops.decoding.step import HELD_UPDATES
from lax_linear.models.parameters import Builder
from tests.decoding.problems import MOSAIC_AT_LEISURE, TRITON
from tests.models.support import GDN, HIDDEN, KDA, RETNET, extend, with_random_weights
from tests.support import assert_close, assert_same_bits, runs_kernel

WIDE = models.GatedDeltaNetConfig(num_heads=2, num_v_heads=4, head_dim=128)
BARE = dataclasses.replace(KDA, conv_size=None, output_gate=None, lower_bound=-5.0)
SPLIT = models.KimiDeltaAttentionConfig(num_heads=1, head_dim=192, expand_v=1.5, conv_size=1)

both_kernels = pytest.mark.parametrize("implementation", [TRITON, MOSAIC_AT_LEISURE])


def mixer(config, implementation, dtype=jnp.float32):
    return with_random_weights(lambda rngs: config.build(Builder(HIDDEN, None, dtype, 0.02, implementation, rngs)))


def inputs(*shape, dtype=np.float32):
    return np.random.default_rng(2).standard_normal((*shape, HIDDEN)).astype(dtype)


@jax.jit
def step_by_step(layer, x, cache, mask=None):
    def step(cache, token):
        return layer.extend(token[0], cache, mask=token[1])[::-1]

    cache, y = jax.lax.scan(step, cache, jax.tree.map(lambda a: a.swapaxes(0, 1)[:, :, None], (x, mask)))
    return y[:, :, 0].swapaxes(0, 1), cache


def expected(config, x, mask=None, dtype=jnp.float32):
    layer = mixer(config, "reference", dtype)
    y, cache = extend(layer, x, layer.init_cache(len(x)), mask=mask)
    return y, cache.state, cache.conv


@pytest.mark.parametrize(
    "config",
    [pytest.param(GDN, marks=pytest.mark.quick), KDA, WIDE, BARE, pytest.param(SPLIT, marks=pytest.mark.slow)],
    ids=["gdn", "kda", "wide", "bare", "split"],
)
@both_kernels
def test_fused_steps_match_the_reference_while_rows_fold_at_different_times(implementation, config):
    layer, x = mixer(config, implementation), inputs(3, 2 * HELD_UPDATES + 3)
    mask = np.random.default_rng(0).random(x.shape[:2]) < np.array([[1], [0.7], [0]])
    x[~mask] = np.nan
    assert runs_kernel(step_by_step, layer, x, layer.init_cache(3), mask, name="decode_step")
    y, cache = step_by_step(layer, x, layer.init_cache(3), mask)
    assert_close((y, cache.state, cache.conv), expected(config, x, mask), 5e-5)


@pytest.mark.gpu
@both_kernels
def test_a_batch_large_enough_for_narrower_tiles_matches_the_reference(implementation):
    layer, x = mixer(WIDE, implementation), inputs(256, HELD_UPDATES + 2)
    assert runs_kernel(step_by_step, layer, x, layer.init_cache(256), name="decode_step")
    y, cache = step_by_step(layer, x, layer.init_cache(256))
    assert_close((y, cache.state, cache.conv), expected(WIDE, x), 5e-5)


@both_kernels
def test_most_steps_leave_the_stored_state_alone(implementation):
    layer, x = mixer(GDN, implementation), inputs(1, 1)
    cache, writes = layer.init_cache(1), []
    for step in range(2 * HELD_UPDATES + 1):
        before, cache = cache, extend(layer, x, cache)[1]
        writes += [step] * (not np.array_equal(before.stored, cache.stored))
    assert writes == [HELD_UPDATES, 2 * HELD_UPDATES]


@pytest.mark.parametrize("length", [3, pytest.param(20, marks=pytest.mark.slow)])
@both_kernels
def test_held_updates_reach_a_longer_extension_and_survive_an_empty_one(implementation, length):
    # Twenty tokens go to the chunked kernels, and Mosaic's take only bfloat16.
    dtype, bound = (jnp.bfloat16, 1e-2) if (implementation, length) == ("mosaic", 20) else (jnp.float32, 5e-5)
    layer, x = mixer(GDN, implementation, dtype), inputs(2, 6 + length, dtype=dtype)
    mask = np.ones(x.shape[:2], bool)
    mask[1, 3:-3] = False
    first, cache = step_by_step(layer, x[:, :3], layer.init_cache(2))
    second, cache = extend(layer, x[:, 3:-3], cache, mask=mask[:, 3:-3])
    third, cache = step_by_step(layer, x[:, -3:], cache)
    got = np.concatenate([first, second, third], 1), cache.state, cache.conv
    assert_close(got, expected(GDN, x, mask, dtype), bound)


@pytest.mark.parametrize("config", [KDA, RETNET], ids=["kda", "retnet"])
@both_kernels
def test_a_step_after_a_commit_continues_from_the_accepted_tokens(implementation, config):
    layer, x, accepted = mixer(config, implementation), inputs(4, 7), np.arange(4)

    @jax.jit
    def speculate(layer, cache):
        y, draft = layer.verify(x[:, 2:5], cache)
        return y, layer.commit(cache, draft, accepted)

    _, cache = step_by_step(layer, x[:, :2], layer.init_cache(4))
    assert runs_kernel(speculate, layer, cache, name="decode_tokens")
    verified, cache = speculate(layer, cache)
    y, cache = step_by_step(layer, x[:, 5:], cache)
    place = np.arange(7)[None]
    want_y, *want_cache = expected(config, x, (place < 2 + accepted[:, None]) | (place >= 5))
    assert_close([y, cache.state, cache.conv], [want_y[:, 5:], *want_cache], 5e-5)
    assert_close(verified[3], want_y[3, 2:5], 5e-5)


@both_kernels
def test_4096_bfloat16_steps_stay_in_bounds_and_repeat_to_the_bit(implementation):
    layer, x = mixer(KDA, implementation, jnp.bfloat16), inputs(1, 4096, dtype=jnp.bfloat16)
    (y, cache), again = (step_by_step(layer, x, layer.init_cache(1)) for _ in range(2))
    want_y, want_state, _ = expected(KDA, x, dtype=jnp.bfloat16)
    assert_close((y[:, -64:], cache.state), (want_y[:, -64:], want_state), 1e-2)
    assert_same_bits((y, cache), again)


@pytest.mark.slow
@both_kernels
def test_a_fused_step_has_gradients_under_x64_and_strict_promotion(implementation):
    x = inputs(2, 3)

    def results(implementation):
        layer = mixer(GDN, implementation)
        with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            y, cache = step_by_step(layer, x, layer.init_cache(2))
            return y, jax.jit(jax.grad(lambda x: jnp.sum(step_by_step(layer, x, cache)[0] ** 2)))(x)

    assert_close(results(implementation), results("reference"), 2e-4)


def test_tiled_value_heads_come_to_lie_beside_their_key_head():
    key_head = np.tile(np.repeat(np.arange(6) % 2, 4), (5, 1)).T  # of each of 6 tiled heads' 4 channels
    grouped = models.group_value_heads(key_head, num_heads=2, num_v_heads=6, axis=0)
    np.testing.assert_array_equal(grouped, np.sort(key_head, 0))
    with pytest.raises(ValueError, match="size 5, not a multiple of 6 heads"):
        models.group_value_heads(key_head, num_heads=2, num_v_heads=6)


def test_interleaved_projections_come_apart():
    beta, decay = np.arange(12).reshape(4, 3), -np.arange(12).reshape(4, 3)
    stored = np.concatenate([beta[:2], decay[:2], beta[2:], decay[2:]])
    assert_same_bits(models.split_interleaved(stored, (2, 2), axis=0), [beta, decay])
    with pytest.raises(ValueError, match="their sum divide 3"):
        models.split_interleaved(stored, (1, 1))
