"""Other libraries' checkpoints give those libraries' logits."""

import io
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lax_linear import models
from lax_linear.cli import main
from lax_linear.models.checkpoints.upstream import ARCHITECTURES, translate
from tests.models.published import (
    ABSENT,
    CHECKPOINTS,
    GOLDEN,
    assert_same_model,
    cases,
    edited,
    expected,
    logits_in_transformers,
    renamed,
    save_described,
    tensors_in,
)
from tests.models.support import extend, forward, small_mixer, small_model
from tests.support import assert_close, assert_same_bits

BOUND = 1e-3
ONE_OF_EACH = [
    *(f"fla_{name}" for name in ("gdn", "gla", "kda", "retnet")),
    *(f"hf_{name}" for name in ("qwen3_next", "qwen3_5", "qwen3_5_moe_release", "kimi_linear", "olmo_hybrid")),
    *(f"hf_{name}" for name in ("mamba", "mamba2", "falcon_mamba", "deepseek_v3", "mistral", "llama", "gemma2")),
    *(f"hf_{name}" for name in ("qwen3", "nemotron_h", "granitemoehybrid", "bailing_hybrid")),
    *(f"fla_{name}" for name in ("delta_net", "deltaproduct", "comba", "mamba3_mimo")),
]
SECOND_RECORDINGS = [
    f"hf_{name}"
    for name in ("qwen3_windowed", "nemotron_h_biased", "granitemoehybrid_dense", "bailing_hybrid_low_rank")
]


def load(folder):
    return models.load_pretrained(folder, param_dtype=jnp.float32)


def test_the_default_run_covers_every_architecture():
    configs = [json.loads((GOLDEN / name / "config.json").read_text()) for name in ONE_OF_EACH]
    assert {values.get("text_config", values)["model_type"] for values in configs} == set(ARCHITECTURES)


@pytest.mark.parametrize("name", cases(ONE_OF_EACH, slow=SECOND_RECORDINGS))
def test_logits_match_when_packed_and_when_padded_on_the_left(name):
    ids, want = expected(name)
    length = ids.shape[1]
    second = np.arange(2 * length) >= length
    rows, mask = np.stack([ids.ravel(), np.where(second, np.tile(ids[0], 2), -1)]), np.stack([second | True, second])
    got = np.asarray(
        forward(load(GOLDEN / name), rows, mask=mask, segment_ids=np.tile(second.astype(np.int32), (2, 1)))
    )
    assert_close([got[0, :length], got[0, length:], got[1, length:]], [want[0], want[1], want[0]], BOUND)


@pytest.mark.parametrize("name", cases(["hf_gemma2"], slow=ONE_OF_EACH[:16:2]))
def test_logits_match_in_one_pass_and_through_prefill_and_decode_after_saving(name, tmp_path):
    models.save_pretrained(load(GOLDEN / name), tmp_path)
    model, (ids, want) = models.load_pretrained(tmp_path), expected(name)
    assert_close(forward(model, ids), want, BOUND)
    got, cache = extend(model, ids[:, :-19], model.init_cache(*ids.shape))
    assert_close(got, want[:, :-19], BOUND)
    for token in range(-19, 0):
        got, cache = extend(model, ids[:, token, None], cache)
        assert_close(got[:, 0], want[:, token], BOUND)


@pytest.mark.parametrize("name", cases([*ONE_OF_EACH, "hf_olmo_hybrid_rotary", "hf_mistral_float16"]))
def test_an_export_after_a_native_save_has_the_original_tensors(name, tmp_path):
    model = models.load_pretrained(GOLDEN / name)
    models.save_pretrained(model, tmp_path / "native")
    models.save_pretrained(models.load_pretrained(tmp_path / "native"), tmp_path / "export", layout="upstream")
    # These hold forms that are read but not written: fused experts, a convolution in equal thirds, a vision tower.
    if name in ("hf_qwen3_5_moe_release", "hf_olmo_hybrid_rotary", "hf_qwen3_5_fp8") or name.endswith("mtp"):
        assert_same_model(models.load_pretrained(tmp_path / "export"), model)
    else:
        assert_same_bits(tensors_in(tmp_path / "export"), tensors_in(GOLDEN / name))
    dtypes = {"release": "bfloat16", "fp8": "bfloat16", "float16": "float16"}
    assert model.embed.embedding.dtype == dtypes.get(name.split("_")[-1], "float32")


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CHECKPOINTS if name.startswith("hf_")])
def test_an_export_runs_in_transformers(name, tmp_path):
    pytest.importorskip("torch")
    model, (ids, want) = load(GOLDEN / name), expected(name)
    models.save_pretrained(model, tmp_path / "kept", layout="upstream", max_shard_bytes=20_000)
    assert_close(logits_in_transformers(tmp_path / "kept", ids), want, BOUND)
    if not model.config.quantization:
        save_described(model, tmp_path / "described")
        assert_close(logits_in_transformers(tmp_path / "described", ids), want, BOUND)


def test_flas_softmax_layers_are_mistrals(tmp_path):
    names = [("self_attn", "attn"), ("embed_tokens", "embeddings"), ("input_layernorm", "attn_norm")]
    softmax = {"num_heads": 4, "num_kv_heads": 2, "window_size": 16}
    attn = [softmax | {"layers": [0, 2]}, softmax | {"layers": [1], "rotary_dim": 8}]
    edit = renamed(*names, ("post_attention_layernorm", "mlp_norm"))
    ids, want = expected("hf_mistral")
    assert_close(forward(load(edited("hf_mistral", tmp_path, edit, model_type="kda", attn=attn)), ids), want, BOUND)


@pytest.mark.parametrize(
    ("name", "fields", "options"),
    [
        (
            "fla_gla",
            {"use_short_conv": True, "conv_size": 3, "num_kv_heads": 1, "clamp_min": -1, "use_output_gate": False},
            {"conv_size": 3, "num_kv_heads": 1, "min_log_decay": -1, "output_gate": None},
        ),
        (
            "fla_retnet",
            {"use_short_conv": True, "fuse_norm": False, "expand_v": 0.5},
            {"conv_size": None, "expand_v": 0.5},
        ),
        (
            "fla_gdn",
            {"use_short_conv": False, "num_v_heads": 4, "expand_v": 0.5, "output_gate_activation": "sigmoid"},
            {"conv_size": None, "num_v_heads": 4, "expand_v": 0.5, "output_gate": "sigmoid"},
        ),
        ("fla_gdn", {"use_gate": False, "allow_neg_eigval": True}, {"output_gate": None, "allow_neg_eigval": True}),
        ("fla_kda", {"lower_bound": -5, "num_v_heads": 4, "expand_v": 2}, {"lower_bound": -5, "num_v_heads": 4}),
    ],
)
def test_flas_other_settings_reach_the_mixer_and_survive_an_export(name, fields, options, tmp_path):
    attn = {"layers": [1], "num_heads": 4, "qkv_bias": True, "o_bias": True, "rope_theta": 50.0}
    config = translate(json.loads((GOLDEN / name / "config.json").read_text()) | fields | {"attn": attn})
    linear, softmax = config.mixers
    assert {option: getattr(linear, option) for option in options} == options
    assert (softmax.qkv_bias, softmax.out_bias, softmax.rotary.base) == (True, True, 50.0)
    models.save_pretrained(model := small_model(config), tmp_path, layout="upstream")
    assert_same_model(models.load_pretrained(tmp_path), model)


def with_extras(tensors):
    extras = ["mtp.fc.weight", "model.layers.3.eh_proj.weight", "model.layers.0.self_attn.rotary_emb.inv_freq"]
    return tensors | dict.fromkeys(extras, np.ones(2, np.float32))


def with_whole_convolution(tensors):
    parts = [tensors.pop(f"model.layers.0.linear_attn.{x}_conv1d.weight") for x in "qkv"]
    return tensors | {"model.layers.0.linear_attn.conv1d.weight": np.concatenate(parts)}


def as_fla_saved_it_in_2024(tensors):
    for name in [name for name in tensors if name.endswith("mlp.up_proj.weight")]:
        gate = name.replace("up_proj", "gate_proj")
        tensors[gate] = np.concatenate([tensors[gate], tensors.pop(name)])
    return tensors | {"model.layers.0.attn.D": np.ones(2, np.float32)}


def with_flat_a_log(tensors):
    return {name: tensor.ravel() if name.endswith("A_log") else tensor for name, tensor in tensors.items()}


KIMI_RELEASE = dict.fromkeys(["layer_types", "mlp_layer_types", "linear_head_dim", "linear_num_heads"], ABSENT) | {
    "linear_attn_config": {"full_attn_layers": [4], "kda_layers": [1, 2, 3], "head_dim": 16, "num_heads": 2},
    "mla_use_nope": True,
    "auto_map": {"AutoConfig": "configuration_kimi.KimiLinearConfig"},
}
FLA_MAMBA = {"norm_eps": 1e-5, "layer_norm_epsilon": ABSENT, "fuse_norm": True}
NEMOTRON_RELEASE = {"layers_block_type": ABSENT, "hybrid_override_pattern": "MEM*EM-", "num_hidden_layers": 7}
NEMOTRON_RELEASE |= {"head_dim": ABSENT, "attention_head_dim": 16, "time_step_limit": [0.0, 1e308], "rope_theta": 10}
LING_RELEASE = dict.fromkeys(["layer_types", "mlp_layer_types", "linear_head_dim", "rope_parameters"], ABSENT)
LING_RELEASE |= {
    "head_dim": 16,
    "partial_rotary_factor": 0.5,
    "num_experts_per_token": ABSENT,
    "num_experts_per_tok": 2,
}
IN_MEMORY = [(".attention.", ".self_attn."), (".dense.", ".o_proj."), (".f_proj", ".forget_gate.f_proj")]
IN_MEMORY += [("word_embeddings", "embed_tokens"), ("expert_bias", "e_score_correction_bias")]
OLD_YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32, "mscale": 0.7, "mscale_all_dim": 1.3}


@pytest.mark.parametrize(
    ("name", "edit", "fields"),
    [
        ("hf_kimi_linear", renamed(("0.block_sparse_moe", "0.mlp")), KIMI_RELEASE),
        ("hf_olmo_hybrid", renamed(("3.feedforward_layer_norm", "3.post_attention_layernorm")), {"layer_types": None}),
        ("hf_olmo_hybrid_rotary", with_whole_convolution, {}),
        ("hf_deepseek_v3", with_extras, {"scoring_func": "sigmoid", "my_note": [1]}),
        ("hf_deepseek_v3_yarn", dict, {"rope_parameters": ABSENT, "rope_theta": 100, "rope_scaling": OLD_YARN}),
        ("hf_qwen3_next", dict, {"rope_parameters": ABSENT, "rope_scaling": None, "layer_types": ABSENT}),
        ("hf_gemma2", dict, {"layer_types": ABSENT, "tie_word_embeddings": ABSENT}),
        ("hf_mamba", lambda t: t | {"lm_head.weight": t["backbone.embeddings.weight"]}, {"time_step_rank": 2.0}),
        ("hf_mamba", renamed(("backbone.embeddings", "lm_head")), {}),
        ("hf_mamba2", renamed(("embeddings", "embedding")), {"time_step_limit": [0.0, float("inf")]}),
        ("hf_mamba2", dict, {"norm_before_gate": True, "rms_norm": True, "norm_eps": 0.5, "time_step_limit": None}),
        ("hf_mamba2", dict, FLA_MAMBA | {"rmsnorm": True, "n_groups": ABSENT, "num_heads": ABSENT}),
        ("hf_mamba_biased", dict, FLA_MAMBA | {"norm_eps": 1e-2, "time_step_rank": ABSENT, "dt_rank": 5}),
        ("hf_olmo_hybrid", dict, {"rope_parameters": None}),
        ("hf_olmo_hybrid", dict, {"rope_parameters": {"rope_type": None}}),
        ("hf_kimi_linear_low_rank", with_flat_a_log, {"num_experts_per_tok": 1}),
        ("fla_gdn", as_fla_saved_it_in_2024, {}),
        ("fla_gla", renamed(("g_norm_swish_gate", "g_norm")), {"hidden_act": "silu"}),
        ("hf_qwen3_5_mtp", renamed(("model.visual", "model.language_model.visual")), {}),
        ("hf_qwen3_5_mtp", renamed(("language_model.", "language_model." * 3)), {}),
        ("hf_llama", renamed(("model.", "")), {"rope_scaling": None, "partial_rotary_factor": None}),
        ("hf_llama_yarn", renamed(("model.", "_orig_mod.model."), ("q_proj.", "q_proj.base_layer.")), {}),
        ("hf_llama_yarn", lambda t: t | {"v_head.summary.bias": np.ones(1, int)}, {"tie_word_embeddings": True}),
        ("hf_nemotron_h", renamed(("backbone.", "model.")), NEMOTRON_RELEASE),
        (
            "hf_granitemoehybrid",
            renamed(("moe.input_linear.weight", "moe.experts.gate_up_proj")),
            {"mamba_d_head": "auto"},
        ),
        ("hf_granitemoehybrid_dense", dict, {"layer_types": ["attention", "mamba"]}),
        ("hf_bailing_hybrid", renamed(*IN_MEMORY), LING_RELEASE),
        ("hf_qwen3_windowed", dict, {"layer_types": ABSENT}),
    ],
)
def test_other_spellings_of_a_checkpoint_load_as_the_same_model(name, edit, fields, tmp_path):
    assert_same_model(load(edited(name, tmp_path, edit, **fields)), load(GOLDEN / name))


@pytest.mark.parametrize(
    ("fields", "options"),
    [
        ({"norm_eps": 0.1, "dt_limit": [0.1, 0.2]}, {"norm_eps": 0.1, "min_step": 0.1, "max_step": 0.2}),
        ({"rmsnorm": True, "norm_before_gate": True}, {"output_norm": "before_gate"}),
        ({"rmsnorm": False, "D_has_hdim": True}, {"output_norm": None, "channel_skip": True}),
    ],
)
def test_flas_names_for_mamba2s_settings_reach_the_mixer(fields, options):
    values = json.loads((GOLDEN / "hf_mamba2" / "config.json").read_text()) | {"fuse_norm": True} | fields
    mixer = translate(values).mixers[0]
    assert {option: getattr(mixer, option) for option in options} == options


@pytest.mark.parametrize("output_norm", ["before_gate", None])
def test_mamba2_follows_its_formula_with_flas_norms_and_skips(output_norm):
    sizes = {"inner_size": 8, "head_dim": 4, "state_size": 3, "num_groups": 2, "conv_size": 1, "conv_bias": False}
    mixer = small_mixer(models.Mamba2Config(output_norm=output_norm, channel_skip=True, **sizes))
    x, p = np.random.default_rng(0).normal(size=(1, 1, 16)).astype(np.float32), jax.device_get(mixer)
    gate, xbc, dt = np.split(x[0, 0] @ p.in_proj.kernel[...], [8, 28])
    u, b, c = (a.reshape(2, -1) for a in np.split(jax.nn.silu(xbc * p.conv.kernel[0]), [8, 14]))
    y = u * (np.logaddexp(0, dt + p.dt_bias[...]) * (b * c).sum(1))[:, None] + p.skip[...].reshape(2, 4) * u
    if output_norm:
        y = y / np.sqrt((y**2).mean(1, keepdims=True) + 1e-5) * p.norm.scale[...].reshape(2, 4)
    assert_close(forward(mixer, x)[0, 0], (y.ravel() * jax.nn.silu(gate)) @ p.out_proj.kernel[...], 1e-5)


def test_a_tensor_kept_in_float32_stays_so_without_widening_the_activations(tmp_path):
    def narrowed(tensors):
        kept = ("A_log", "dt_bias", "expert_bias", "o_norm.weight", "gate.weight", "conv1d.weight")
        return {name: t if name.endswith(kept) else t.astype(jnp.bfloat16) for name, t in tensors.items()}

    folder = edited("hf_bailing_hybrid", tmp_path / "release", narrowed)
    models.save_pretrained(models.load_pretrained(folder), tmp_path / "native")
    models.save_pretrained(model := models.load_pretrained(tmp_path / "native"), tmp_path / "export", layout="upstream")
    assert_same_bits(tensors_in(tmp_path / "export"), tensors_in(folder))
    cache = model.init_cache(1, 8)
    assert jax.eval_shape(lambda model: model.hidden_states([[1]])[0], model).dtype == jnp.bfloat16
    after = jax.eval_shape(lambda model: model.extend([[1]], cache)[1], model)
    assert jax.tree.map(lambda a: a.dtype, after) == jax.tree.map(lambda a: a.dtype, cache)
    assert models.load_pretrained(folder, param_dtype=jnp.bfloat16).blocks[0].mixer.norm.scale.dtype == jnp.bfloat16


@pytest.mark.parametrize("name", cases([], slow=[]))
def test_a_published_model_trains_and_speculates(name):
    model, ids = load(GOLDEN / name), expected(name)[0][:, :12]
    gradients = nnx.jit(nnx.grad(lambda model: -jax.nn.log_softmax(model(ids))[..., 0].mean()))(model)
    for path, gradient in jax.tree.leaves_with_path(gradients):
        assert np.isfinite(gradient).all() and (np.any(gradient) or "selection_bias" in str(path)), path
    out = models.generate(model, ids, max_new_tokens=6, speculation=models.Speculation(num_tokens=2))
    np.testing.assert_array_equal(forward(model, np.hstack([ids, out.tokens]))[:, 11:-1].argmax(2), out.tokens)


@pytest.fixture
def recorded():
    hub, _ = pytest.importorskip("huggingface_hub"), pytest.importorskip("transformers")
    recorded = json.loads((GOLDEN / "smollm2.json").read_text())
    try:
        hub.hf_hub_download(recorded["model"], "config.json")
    except OSError as error:
        pytest.skip(f"the Hub cannot be reached: {error}")
    return recorded


@pytest.mark.exhaustive
def test_smollm2_loads_by_name_and_continues_as_in_transformers(recorded, capsys):
    model = load(recorded["model"])
    out = models.generate(model, np.array([recorded["input_ids"]]), max_new_tokens=len(recorded["tokens"]))
    assert out.tokens[0].tolist() == recorded["tokens"]
    options = ["--prompt", recorded["prompt"], "--temperature", "0", "--max-new-tokens", "24"]
    assert main(["generate", recorded["model"], *options]) == 0
    assert capsys.readouterr().out == recorded["prompt"] + recorded["text"] + "\n"


@pytest.mark.slow
def test_smollm2_chats_as_in_transformers(recorded, capsys, monkeypatch):
    lines = [message["content"] + "\n" for message in recorded["conversation"]]
    monkeypatch.setattr("sys.stdin", io.StringIO("".join(lines[::2])))
    assert main(["chat", recorded["model"], "--max-new-tokens", "24"]) == 0
    assert capsys.readouterr().out == "".join(lines[1::2])


def test_the_first_native_format_still_opens():
    """Never record this folder again: it stands for the checkpoints that users have saved."""
    ids, want = expected("native_v1")
    assert_close(forward(models.load_pretrained(GOLDEN / "native_v1"), ids), want, BOUND)
