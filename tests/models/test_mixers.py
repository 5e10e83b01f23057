"""What sets the recurrent mixers apart: their formulas, initial values and options."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lax_linear import models
from lax_linear.models.parameters import parameter_name
from tests.models.published import GOLDEN
from tests.models.support import GDN, GLA, HIDDEN, KDA, RETNET, forward, small_mixer
from tests.support import assert_close

X = np.random.default_rng(0).normal(size=(1, 7, HIDDEN)).astype(np.float32)


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def by_the_formulas(mixer, x):
    """One sequence [T,hidden] in NumPy, token by token."""
    config, (heads, key_dim, value_dim), length = mixer.config, mixer.state_shape, len(x)
    w = {parameter_name(path): np.asarray(a, np.float64) for path, a in jax.tree.leaves_with_path(mixer)}
    names, widths = zip(*mixer.in_proj.parts, strict=True)
    parts = dict(zip(names, np.split(x @ w["in_proj.kernel"], np.cumsum(widths)[:-1], 1), strict=True))
    for name in parts:
        if f"{name}_proj.kernel" in w:
            parts[name] = parts[name] @ w[f"{name}_proj.kernel"] + w.get(f"{name}_proj.bias", 0)
    qkv, delta = parts["qkv"], "beta" in parts
    if config.conv_size:
        padded = np.pad(qkv, ((config.conv_size - 1, 0), (0, 0)))
        qkv = sum(tap * padded[j : j + length] for j, tap in enumerate(w["conv.kernel"])) + w.get("conv.bias", 0)
    if config.conv_size or delta:
        qkv = qkv * sigmoid(qkv)

    def per_head(a, channels):
        return np.repeat(a.reshape(length, -1, channels), heads * channels // a.shape[1], 1)

    key_heads = getattr(config, "num_kv_heads", None) or config.num_heads
    q, k, v = np.split(qkv, np.cumsum([config.num_heads, key_heads]) * key_dim, 1)
    q, k, v = per_head(q, key_dim), per_head(k, key_dim), per_head(v, value_dim)
    if delta:
        q, k = (a / np.sqrt((a * a).sum(-1, keepdims=True) + 1e-6) for a in (q, k))
        z, rate = (
            parts["decay"].reshape(length, heads, -1) + w["dt_bias"].reshape(heads, -1),
            np.exp(w["a_log"])[:, None],
        )
        bound = getattr(config, "lower_bound", None)
        g = bound * sigmoid(rate * z) if bound else -rate * np.log1p(np.exp(z))
        beta = sigmoid(parts["beta"]) * (1 + config.allow_neg_eigval)
    elif config.decay == "learned":
        g = np.maximum(np.log(sigmoid(per_head(parts["decay"], key_dim))) / 16, config.min_log_decay)
    else:
        g = np.log(1 - 2.0 ** (-5 - np.arange(heads)))[:, None] * np.ones((length, 1, 1))
        turn = np.exp(1j * np.arange(length)[:, None, None] * 1e4 ** (-np.arange(0, key_dim, 2) / key_dim))
        turned = [(a[..., : key_dim // 2] + 1j * a[..., key_dim // 2 :]) * turn for a in (q, k)]
        q, k = (np.concatenate([a.real, a.imag], -1) for a in turned)
    state, o = np.zeros(mixer.state_shape), np.zeros(v.shape)
    for t in range(length):
        state *= np.exp(g[t])[..., None]
        u = beta[t, :, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t])) if delta else v[t]
        state += k[t, :, :, None] * u[:, None]
        o[t] = np.einsum("hkv,hk->hv", state, q[t]) / np.sqrt(key_dim)
    o = (w["norm.scale"] * o / np.sqrt((o * o).mean(-1, keepdims=True) + config.norm_eps)).reshape(length, -1)
    if config.output_gate:
        o = o * sigmoid(parts["gate"]) * (parts["gate"] if config.output_gate == "silu" else 1)
    return o @ w["out_proj.kernel"]


BARE_KDA = dataclasses.replace(KDA, lower_bound=-5.0, conv_size=None, output_gate=None)


@pytest.mark.parametrize("config", [GDN, KDA, GLA, RETNET, BARE_KDA], ids=lambda config: config.kind)
def test_mixers_follow_their_formulas(config):
    mixer = small_mixer(config)
    assert_close(np.asarray(forward(mixer, X))[0], by_the_formulas(mixer, X[0]), 5e-5)


def test_gdn2_matches_flas_layer():
    theirs = dict(np.load(GOLDEN / "ops/gdn2_layer.npz"))

    def joined(*names):
        return np.concatenate([theirs[f"{name}.weight"] for name in names]).squeeze().T

    weights = {
        "in_proj.kernel": joined("q_proj", "k_proj", "v_proj", "g_proj.0", "f_proj.0", "b_proj", "w_proj"),
        "conv.kernel": joined("q_conv1d", "k_conv1d", "v_conv1d"),
        "decay_proj.kernel": joined("f_proj.1"),
        "gate_proj.kernel": joined("g_proj.1"),
        "gate_proj.bias": theirs["g_proj.1.bias"],
        "norm.scale": joined("o_norm"),
        "out_proj.kernel": joined("o_proj"),
        "a_log": theirs["A_log"],
        "dt_bias": theirs["dt_bias"].reshape(2, 8),
    }
    config = models.GatedDeltaNet2Config(num_heads=2, expand_v=0.5, allow_neg_eigval=True, norm_eps=1e-5)
    mixer = jax.tree.map_with_path(lambda path, _: weights[parameter_name(path)], small_mixer(config))
    assert_close(forward(mixer, theirs["x"]), theirs["y"], 5e-5)


def test_given_positions_reach_the_rotary_embedding():
    mixer, positions = small_mixer(RETNET), np.arange(7)[None]
    shifted, stretched = (forward(mixer, X, positions=p) for p in (positions + 1_000_000, 3 * positions))
    assert_close(shifted, forward(mixer, X), 2e-4)
    assert not np.allclose(stretched, shifted, atol=1e-2)


def test_a_bfloat16_mixer_starts_with_float32_decay_parameters_in_range():
    create = jax.jit(
        lambda: models.GatedDeltaNet(8, num_heads=512, head_dim=1, param_dtype="bfloat16", rngs=nnx.Rngs(0))
    )
    mixer = create()
    a_log, dt_bias, kernel = (np.asarray(p[...]) for p in (mixer.a_log, mixer.dt_bias, mixer.in_proj.kernel))
    assert (a_log.dtype, dt_bias.dtype, kernel.dtype) == (np.float32, np.float32, jnp.bfloat16)
    assert np.isfinite(a_log).all() and 15 < np.exp(a_log).max() <= 16
    step = np.log1p(np.exp(dt_bias))
    assert 0.00099 < step.min() < 0.0012 and 0.09 < step.max() < 0.101
    assert kernel.astype(np.float32).std() == pytest.approx(0.02, rel=0.03)
    assert mixer.init_cache(1).state.dtype == jnp.float32


def test_the_implementation_reaches_the_ops(caplog):
    with caplog.at_level(logging.INFO, "lax_linear"):
        jax.eval_shape(lambda: models.GatedDeltaNet(HIDDEN, implementation="reference", rngs=nnx.Rngs(0))(X))
    assert {r.op: r.implementation for r in caplog.records} == dict.fromkeys(
        ["causal_conv1d", "linear_attention", "rms_norm"], "reference"
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda rngs: models.GatedDeltaNet(10, rngs=rngs), "hidden_size / num_heads must be a positive whole number"),
        (lambda rngs: models.GatedDeltaNet(16, num_v_heads=6, rngs=rngs), "num_v_heads / num_heads must be"),
        (lambda rngs: models.Mamba3(16, head_dim=8, state_size=5, rngs=rngs), "state_size must be even, got 5"),
        (lambda rngs: models.Mamba3(16, rotary_fraction=1.5, rngs=rngs), "rotary_fraction must be from 0 to 1"),
        (lambda rngs: models.GatedLinearAttention(6, RETNET, rngs=rngs), "rotary positions need an even"),
        (lambda rngs: models.GatedDeltaNet(8, rngs=rngs)(X), r"x must have shape \[B,T,hidden_size\] = \[1, 7, 8\]"),
        (lambda rngs: (m := small_mixer(GDN)).extend(X, m.init_cache(2)), "the cache holds 2 rows, but x has 1"),
    ],
)
def test_bad_sizes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(lambda: call(nnx.Rngs(0)))
