"""Any model goes to an architecture that can express it, with its tokenizer, or is refused before a file changes."""

import dataclasses
import json
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from lax_linear import models
from lax_linear.models.checkpoints.comparison import differences, explicit
from lax_linear.models.checkpoints.tensors import named_tensors
from tests.models.published import (
    GOLDEN,
    cases,
    edited,
    logits_in_transformers,
    save_described,
)
from tests.models.support import GDN, GLA, HIDDEN, RETNET, forward, small_config, small_model, token_ids
from tests.support import assert_close, assert_same_bits

NORM, PLAIN = models.RMSNormConfig(), models.AttentionConfig(num_heads=2)
WIDE = models.AttentionConfig(num_heads=2, num_kv_heads=1, head_dim=22, qkv_bias=True)
LINEAR = models.GatedDeltaNetConfig(num_heads=1, num_v_heads=2, head_dim=8, expand_v=0.5)
GATED = dataclasses.replace(WIDE, qk_norm=NORM, output_gate=True, rotary=models.RotaryConfig(base=500, dim=6))
MAMBA2 = models.Mamba2Config(head_dim=8, state_size=4, norm_eps=NORM.eps)
# As people write them: with defaults left open, norms that are not centred as theirs are, and only some biases.
FRESH = {
    "qwen3_5_text": small_config([LINEAR, GATED], mlps=models.DenseMLPConfig()),
    "llama": small_config(WIDE, norm=models.RMSNormConfig(zero_centered=True)),
    "mistral": small_config([PLAIN, dataclasses.replace(PLAIN, window=3)]),
    "gemma2": small_config(PLAIN, norm_placement="both", embedding_scale=HIDDEN**0.5),
    "olmo_hybrid": small_config(
        [dataclasses.replace(GDN, norm_eps=1e-5), dataclasses.replace(WIDE, qk_norm=NORM, qk_norm_across_heads=True)],
        norm_placement=["pre", "post"],
    ),
    "granitemoehybrid": small_config([MAMBA2, WIDE]),
    "deepseek_v3": small_config(models.LatentAttentionConfig(latent_rank=8, head_dim=4, shared_key_dim=4)),
    "mamba": small_config(models.MambaConfig(inner_size=20), mlps=None),
}
IDS = token_ids(2, 12)


@pytest.mark.parametrize("name", cases(["hf_qwen3_next_yarn", "hf_nemotron_h_biased", "fla_kda"], slow=[]))
def test_a_published_architecture_is_described_without_its_original_config(name, tmp_path):
    model = models.load_pretrained(GOLDEN / name, quantized=False)
    save_described(model, tmp_path)
    assert_same_bits(named_tensors(back := models.load_pretrained(tmp_path)), named_tensors(model))
    assert not list(differences(*(explicit(one.config, one.config.hidden_size) for one in (back, model))))


@pytest.mark.slow
@pytest.mark.parametrize("layout", FRESH)
def test_a_fresh_model_runs_in_transformers(layout, tmp_path):
    pytest.importorskip("torch")
    models.save_pretrained(model := small_model(FRESH[layout]), tmp_path, layout=layout)
    assert_close(logits_in_transformers(tmp_path, IDS), forward(model, IDS), 1e-3)


def test_norms_are_recentred_exactly_and_missing_biases_are_zeros(tmp_path):
    head = models.PredictionHeadConfig(mixer=GATED)
    model = small_model(dataclasses.replace(FRESH["qwen3_5_text"], prediction_head=head), param_dtype=jnp.bfloat16)
    models.save_pretrained(model, tmp_path, layout="qwen3_5")
    got, want = named_tensors(models.load_pretrained(tmp_path, mtp=True)), named_tensors(model)
    for name, tensor in got.items():
        centred = name.endswith("norm.scale") and not name.endswith("mixer.norm.scale")
        np.testing.assert_array_equal(tensor + centred, want.pop(name, 0), name)
    assert not want and "layers.1.mixer.out_proj.bias" in got


@pytest.mark.parametrize(
    ("layout", "mixers"),
    [
        ("gated_deltanet", [GDN, PLAIN]),
        ("gla", [GLA, dataclasses.replace(PLAIN, window=3, out_bias=True), GLA, PLAIN]),
        ("retnet", [RETNET]),
        ("kda", [models.KimiDeltaAttentionConfig(lower_bound=-3)]),
        ("delta_net", [models.GatedDeltaNetConfig(use_decay=False, num_heads=3, head_dim=5, expand_v=2), PLAIN]),
        ("gated_deltaproduct", [models.GatedDeltaNetConfig(num_householder=2, output_gate=None)]),
        ("comba", [models.CombaConfig(num_heads=1, num_v_heads=2)]),
    ],
)
def test_a_fresh_model_goes_to_fla(layout, mixers, tmp_path):
    models.save_pretrained(model := small_model(small_config(mixers, len(mixers))), tmp_path, layout=layout)
    back = models.load_pretrained(tmp_path)
    assert explicit(dataclasses.replace(back.config, origin=None), HIDDEN) == explicit(model.config, HIDDEN)
    assert_same_bits(named_tensors(back), named_tensors(model))


def test_a_mamba2_that_only_fla_has_comes_with_a_warning(tmp_path):
    model = small_model(small_config(dataclasses.replace(MAMBA2, output_norm="before_gate"), mlps=None))
    with pytest.warns(UserWarning, match="only flash-linear-attention's"):
        models.save_pretrained(model, tmp_path, layout="mamba2")
    assert models.load_pretrained(tmp_path).config.mixers[0].output_norm == "before_gate"


@pytest.mark.parametrize(
    ("layout", "config", "message"),
    [
        (
            "qwen3_5_text",
            small_config([GDN, GATED]),
            r"mixers\[0\].allow_neg_eigval is True, where it would have False$",
        ),
        ("qwen3_5_text", small_config([LINEAR, PLAIN]), r"mixers\[1\].qk_norm is None.*output_gate is False"),
        ("llama", small_config([PLAIN, GDN]), r"mixers\[1\] is GatedDeltaNetConfig, where it would have Attention"),
        ("llama", small_config([PLAIN, WIDE]), r"mixers\[1\].num_kv_heads is 1"),
        ("llama", small_config(PLAIN, logit_softcap=3.0), "logit_softcap is 3.0"),
        ("llama", small_config(dataclasses.replace(WIDE, num_heads=3)), "num_heads is 3, and must divide"),
        ("mistral", small_config(WIDE), "qkv_bias is True"),
        ("mamba2", small_config(MAMBA2), r"mlps\[0\] is DenseMLPConfig, where it would have None"),
        ("gated_deltanet", small_config(dataclasses.replace(GDN, num_householder=2)), "num_householder is 2"),
        ("kda", small_config(models.GatedDeltaNet2Config()), r"mixers\[0\] is GatedDeltaNet2Config"),
        ("gpt2", small_config(), "layout must be .* one of .*llama"),
    ],
)
def test_the_setting_in_the_way_is_named(layout, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        models.save_pretrained(small_model(config), tmp_path / "export", layout=layout)
    assert not os.listdir(tmp_path)


def release(folder, **files):
    edited("hf_llama", folder, note=str(folder.parent), eos_token_id=7)
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


def other_files(folder):
    return {p.stem: json.loads(p.read_text()) for p in folder.glob("*.json") if p.name != "config.json"}


def test_an_export_takes_its_checkpoints_files_along_and_replaces_them_only_on_request(tmp_path):
    files = {"tokenizer": {"v": 1}, "added_tokens": {"a": 1}, "generation_config": {"top_k": 3}}
    model, export = models.load_pretrained(release(tmp_path / "release", **files)), tmp_path / "export"
    model.config = dataclasses.replace(model.config, norm=models.RMSNormConfig(eps=0.5))
    models.save_pretrained(jax.tree.map(np.negative, model), export, layout="llama")
    assert other_files(export) == files and json.loads((export / "config.json").read_text())["eos_token_id"] == 7
    (export / "tokenizer.json").write_text('{"v": 2}')
    models.save_pretrained(model, export, layout="llama")
    assert other_files(export) == files | {"tokenizer": {"v": 2}}
    models.save_pretrained(model, export, layout="llama", tokenizer=release(tmp_path / "other", vocab={"v": 3}))
    assert other_files(export) == {"vocab": {"v": 3}, "generation_config": {"top_k": 3}}
    models.save_pretrained(model, tmp_path / "native", tokenizer=tmp_path / "release/tokenizer.json")
    assert other_files(tmp_path / "native").keys() == {"tokenizer", "tokenizer_config", "generation_config"}
    for tokenizer, error in ((tmp_path / "absent", FileNotFoundError), (3, TypeError)):
        with pytest.raises(error, match="tokenizer"):
            models.save_pretrained(model, tmp_path / "never", tokenizer=tokenizer)
    assert not (tmp_path / "never").exists()


def test_between_two_checkpoints_of_one_config_no_tokenizer_is_guessed(tmp_path):
    model, _ = (models.load_pretrained(release(tmp_path / name, tokenizer={name: 1})) for name in ("base", "chat"))
    with pytest.warns(UserWarning, match="may be that of .*base or .*chat"):
        models.save_pretrained(model, tmp_path / "export", layout="upstream")
    assert not other_files(tmp_path / "export")


def test_a_tokenizer_of_transformers_is_saved_whole(tmp_path):
    tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "b": 1, "<end>": 2}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
    tokenizer.chat_template = {"default": "a", "tool_use": "b"}
    models.save_pretrained(small_model(FRESH["qwen3_5_text"]), tmp_path, layout="qwen3_5_text", tokenizer=tokenizer)
    back = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert (back.encode("b<end>"), back.chat_template) == ([1, 2], tokenizer.chat_template)
    assert other_files(tmp_path)["generation_config"]["eos_token_id"] == 2


def with_adapter(model):
    model.head = nnx.LoRA(HIDDEN, 2, 23, base_module=model.head, rngs=nnx.Rngs(0))


@pytest.mark.parametrize("layout", ["native", "llama"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (with_adapter, "no place for: head.base_module.kernel, head.lora_a.*merge any adapters"),
        (lambda model: setattr(model, "head", None), "lacks tensors .*: head.kernel"),
        (lambda model: model.head.kernel.set_value(np.ones((HIDDEN, 30), "f4")), r"head.kernel .* \[16, 30\]"),
        (lambda model: model.norm.scale.set_value(np.ones(HIDDEN, "i1")), "norm.scale cannot be stored in .* int8"),
        (lambda model: model.norm.scale.set_value(jax.ShapeDtypeStruct((HIDDEN,), "f4")), "norm.scale has no values"),
        (lambda model: model.norm.scale.get_value().delete(), "norm.scale was donated"),
        (
            lambda model: setattr(model.blocks.layer_0.mixer, "config", dataclasses.replace(PLAIN, window=2)),
            "mixer of layer 0 is not",
        ),
    ],
)
def test_a_save_that_could_not_be_loaded_back_touches_no_file(change, message, layout, tmp_path):
    models.save_pretrained(model := small_model(small_config(PLAIN)), tmp_path, layout=layout)
    before = tmp_path.stat().st_mtime_ns, {path: path.read_bytes() for path in tmp_path.iterdir()}
    change(model)
    with pytest.raises((TypeError, ValueError), match=message):
        models.save_pretrained(model, tmp_path, layout=layout)
    assert (tmp_path.stat().st_mtime_ns, {path: path.read_bytes() for path in tmp_path.iterdir()}) == before
