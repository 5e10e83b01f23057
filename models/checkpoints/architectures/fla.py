"""flash-linear-attention's GLA, RetNet and delta-rule models, with their softmax layers."""

import math
from typing import Any

from lax_linear.models.checkpoints.architectures import common, weights
from lax_linear.models.checkpoints.architectures.fields import Fields
from lax_linear.models.checkpoints.weight_map import Links, either, layer, norm, tensor, within
from lax_linear.models.config import Config, LayerConfig
from lax_linear.models.mixers.attention import AttentionConfig
from lax_linear.models.mixers.delta import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from lax_linear.models.mixers.gla import GatedLinearAttentionConfig
from lax_linear.models.mixers.read_key import CombaConfig
from lax_linear.models.mlp import DenseMLPConfig
from lax_linear.models.norms import RMSNormConfig
from lax_linear.models.rotary import RotaryConfig
from lax_linear.models.spec import whole_number


def _model(f: Fields, mixer_type: Any, hidden_ratio: float = 4, **options: Any) -> Config:
    f.require(attnres_block_size=None)
    f.choice("hidden_act", common.SILU, "swish")
    ratio, eps = f.optional_number("hidden_ratio", hidden_ratio) or 4, f.number("norm_eps", 1e-6)
    width = f.optional_size("intermediate_size") or 256 * math.ceil(int(f.size("hidden_size") * ratio * 2 / 3) / 256)
    linear, softmax = mixer_type(norm_eps=eps, **options), _softmax_layers(f)
    mixers = [softmax.get(layer, linear) for layer in common.layers(f)]
    return common.model(f, mixers=mixers, mlps=DenseMLPConfig(intermediate_size=width), norm=RMSNormConfig(eps=eps))


def _softmax_layers(f: Fields) -> dict[int, AttentionConfig]:
    given = f.get("attn") or []
    mixers: dict[int, AttentionConfig] = {}
    for values in given if isinstance(given, list) else [given]:
        spec = Fields({"attn": values}).nested("attn")
        mixer = AttentionConfig(
            num_heads=spec.size("num_heads"),
            num_kv_heads=spec.optional_size("num_kv_heads"),
            window=spec.optional_size("window_size"),
            rotary=RotaryConfig(base=spec.number("rope_theta", 10000.0), dim=spec.optional_size("rotary_dim")),
            qkv_bias=spec.flag("qkv_bias", False),
            out_bias=spec.flag("o_bias", False),
        )
        if mixers.keys() & (layers := spec.indices("layers", common.layers(f))):
            raise spec.refuse("layers", "each layer in one entry only")
        mixers |= dict.fromkeys(layers, mixer)
    return mixers


def _conv_size(f: Fields, default: bool) -> int | None:
    return f.size("conv_size", 4) if f.flag("use_short_conv", default) else None


def _gated(f: Fields, heads: int, expand_k: float) -> dict[str, Any]:
    f.require(feature_map=None, elementwise_affine=True)
    return {
        "num_heads": f.size("num_heads", heads),
        "num_kv_heads": f.optional_size("num_kv_heads"),
        "expand_k": f.number("expand_k", expand_k),
        "expand_v": f.number("expand_v", 2 * expand_k),
        "output_gate": "silu" if f.flag("use_output_gate", True) else None,
    }


def _gla(f: Fields) -> Config:
    options = {"conv_size": _conv_size(f, False), "min_log_decay": f.optional_number("clamp_min")}
    return _model(f, GatedLinearAttentionConfig, 4, **_gated(f, 4, 0.5), **options)


def _retnet(f: Fields) -> Config:
    # `use_short_conv` is in RetNet's config, but its model never reads it.
    return _model(f, GatedLinearAttentionConfig, 2, decay="fixed", **_gated(f, 8, 1.0))


def _delta(f: Fields, heads: int, head_dim: int, expand_v: float) -> dict[str, Any]:
    return {
        "num_heads": f.size("num_heads", heads),
        "num_v_heads": f.optional_size("num_v_heads"),
        "head_dim": f.size("head_dim", head_dim),
        "expand_v": f.number("expand_v", expand_v),
        "conv_size": _conv_size(f, True),
        "allow_neg_eigval": f.flag("allow_neg_eigval", False),
    }


def _gated_deltanet(f: Fields) -> Config:
    gate = f.choice("output_gate_activation", common.SILU | {"sigmoid": "sigmoid"}, "swish")
    return _model(
        f, GatedDeltaNetConfig, output_gate=gate if f.flag("use_gate", True) else None, **_delta(f, 6, 256, 2)
    )


def _delta_net(f: Fields) -> Config:
    f.require(use_beta=True, qk_norm="l2", qk_activation="silu")
    heads, expand_k = f.size("num_heads", 16), f.number("expand_k", 1.0)
    head_dim = whole_number("hidden_size · expand_k / num_heads", f.size("hidden_size") * expand_k / heads)
    own: dict[str, Any] = {"num_v_heads": None, "head_dim": head_dim, "expand_v": f.number("expand_v", 1.0) / expand_k}
    gate = "silu" if f.flag("use_gate", False) else None
    return _model(f, GatedDeltaNetConfig, use_decay=False, output_gate=gate, **_delta(f, 16, 1, 1) | own)


def _gated_deltaproduct(f: Fields) -> Config:
    options = _delta(f, 6, 256, 2)
    options.update(num_v_heads=None, use_decay=f.flag("use_forget_gate", False))
    gate = "silu" if f.flag("use_output_gate", True) else None
    return _model(f, GatedDeltaNetConfig, num_householder=f.size("num_householder", 1), output_gate=gate, **options)


def _comba(f: Fields) -> Config:
    # Its model never reads `use_inner_decay`, `use_output_correction` or `correction_factor`.
    gate = "sigmoid" if f.flag("use_output_gate", True) else None
    return _model(f, CombaConfig, output_gate=gate, **_delta(f, 6, 256, 2) | {"allow_neg_eigval": False})


def _kda(f: Fields) -> Config:
    return _model(f, KimiDeltaAttentionConfig, lower_bound=f.optional_number("lower_bound"), **_delta(f, 16, 128, 1))


def _gla_links(config: GatedLinearAttentionConfig, hidden_size: int, f: Fields) -> Links:
    keys, values = round(hidden_size * config.expand_k), round(hidden_size * config.expand_v)
    group = config.num_heads // (config.num_kv_heads or config.num_heads)
    others = {"g_proj": values * bool(config.output_gate), "gk_proj.0": config.decay_rank * (config.decay == "learned")}
    fused = config.output_gate and f.flag("fuse_norm", True) and f.get("hidden_act", "swish") == "swish"
    names = ["g_norm_swish_gate", "g_norm"][:: 1 if fused else -1]
    return (
        weights.qkv_links([keys, keys // group, values // group], **others)
        | layer("decay_proj", "gk_proj.1")
        | either(*(norm("norm", name) for name in names))
    )


def _links(config: LayerConfig, hidden_size: int, f: Fields) -> Links:
    if isinstance(config.mixer, AttentionConfig):
        mixer = weights.attention_links(config.mixer, hidden_size)
    elif isinstance(config.mixer, GatedLinearAttentionConfig):
        mixer = _gla_links(config.mixer, hidden_size, f)
    elif isinstance(config.mixer, GatedDeltaNetConfig | CombaConfig):
        mixer = weights.delta_links(config.mixer, hidden_size) | tensor("feedback", "decay") | tensor("correction", "D")
    else:
        mixer = weights.delta_links(config.mixer, hidden_size, "g_proj.0", "f_proj.0")
        mixer |= layer("gate_proj", "g_proj.1") | layer("decay_proj", "f_proj.1")
    norms = norm("mixer_norm", "attn_norm") | norm("mlp_norm", "mlp_norm")
    mlp = weights.mlp_links(config.mlp, hidden_size)
    # Until February 2025 `gate_proj` held the up projection too.
    joined = layer("in_proj", {"gate_proj": 2 * config.mlp.intermediate_size})  # type: ignore[union-attr]
    return norms | within("mixer", "attn", mixer) | within("mlp", "mlp", either(mlp, mlp | joined))


def _unused(f: Fields) -> list[str]:
    """Until March 2025 Gated DeltaNet had a `D` that it never read."""
    return [r"layers\.\d+\.attn\.D$"] if f.get("model_type") == "gated_deltanet" else []


ARCHITECTURES = {
    name: common.Architecture(config, _links, embedding="embeddings", unused=_unused)
    for name, config in (
        ("gla", _gla),
        ("retnet", _retnet),
        ("delta_net", _delta_net),
        ("gated_deltanet", _gated_deltanet),
        ("gated_deltaproduct", _gated_deltaproduct),
        ("comba", _comba),
        ("kda", _kda),
    )
}
