"""Our configs in other libraries' fields: the inverse of the translations beside this file.

A description only has to be right for the models that its architecture can express. It is translated back, and
whatever has not survived is the setting in the way.
"""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

from lax_linear.models.checkpoints.architectures.deepseek import OWN_NAMES
from lax_linear.models.checkpoints.comparison import explicit
from lax_linear.models.config import Config
from lax_linear.models.experts import MoEConfig
from lax_linear.models.mixers.attention import AttentionConfig
from lax_linear.models.mixers.delta import GatedDeltaNetConfig, KimiDeltaAttentionConfig
from lax_linear.models.mixers.gla import GatedLinearAttentionConfig
from lax_linear.models.mixers.identity import IdentityConfig
from lax_linear.models.mixers.latent import LatentAttentionConfig
from lax_linear.models.mixers.mamba import Mamba2Config, MambaConfig
from lax_linear.models.mixers.mamba3 import Mamba3Config
from lax_linear.models.mixers.read_key import CombaConfig
from lax_linear.models.mixers.softmax import SoftmaxConfig
from lax_linear.models.mlp import DenseMLPConfig
from lax_linear.models.rotary import Llama3Scaling, RotaryConfig, YarnScaling

Values = dict[str, Any]

# For a part that the model does not have, but the fields must still describe.
_STAND_INS: dict[type, Values] = {
    MoEConfig: {"num_experts": 2, "intermediate_size": 1, "shared_size": 1},
    **{kind: {"head_dim": 1} for kind in (Mamba2Config, Mamba3Config)},
    **{kind: {"num_heads": 1, "head_dim": 8} for kind in (AttentionConfig, GatedDeltaNetConfig, CombaConfig)},
    KimiDeltaAttentionConfig: {"num_heads": 1, "head_dim": 8},
}


def _first(config: Config, kind: type) -> Any:
    parts = (part for layer in config.layers for part in layer[:2] if type(part) is kind)
    return next(parts, None) or explicit(kind(**_STAND_INS.get(kind, {})), config.hidden_size)


def _named(spec: Any, **names: str) -> Values:
    """Their field = our field."""
    return {theirs: getattr(spec, ours) for theirs, ours in names.items()}


def _activation(mlp: Any) -> str:
    return "gelu_pytorch_tanh" if mlp.activation == "gelu_tanh" else mlp.activation


def _layer_types(config: Config) -> Values:
    kinds = ["full" if isinstance(layer.mixer, SoftmaxConfig) else "linear" for layer in config.layers]
    return {"layer_types": [f"{kind}_attention" for kind in kinds]}


def _rope(rotary: RotaryConfig | None, **more: Any) -> Values:
    rotary = rotary or RotaryConfig()
    scaling, outer = rotary.scaling, {}
    values = {"rope_type": "default", "rope_theta": float(rotary.base)} | more
    if scaling is not None:
        values |= {"rope_type": "linear", "factor": float(scaling.factor)}
    if isinstance(scaling, Llama3Scaling):
        values["original_max_position_embeddings"] = scaling.original_length
        outer = {"max_position_embeddings": round(scaling.original_length * scaling.factor)}
        slow, fast = float(scaling.slow_turns), float(scaling.fast_turns)
        if isinstance(scaling, YarnScaling):
            values |= {"rope_type": "yarn", "beta_slow": slow, "beta_fast": fast, "truncate": scaling.truncate}
            values["attention_factor"] = float(scaling._amplitude)
        else:
            values |= {"rope_type": "llama3", "low_freq_factor": slow, "high_freq_factor": fast}
    return {"rope_parameters": values} | outer


def _attention(config: Config) -> Values:
    mixer = _first(config, AttentionConfig)
    heads = _named(mixer, num_attention_heads="num_heads", num_key_value_heads="num_kv_heads", head_dim="head_dim")
    return heads | {"attention_bias": mixer.qkv_bias or mixer.out_bias}


def _transformer(config: Config) -> Values:
    mlp = _first(config, DenseMLPConfig)
    own = {"rms_norm_eps": float(config.norm.eps), "intermediate_size": mlp.intermediate_size}
    return _attention(config) | _rope(_first(config, AttentionConfig).rotary) | own | {"hidden_act": _activation(mlp)}


def _windows(config: Config) -> Values:
    windows = [getattr(layer.mixer, "window", None) for layer in config.layers]
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    return {"sliding_window": next(filter(None, windows), None), "layer_types": kinds}


def _require_whole_heads(config: Config) -> None:
    if config.hidden_size % (heads := _first(config, AttentionConfig).num_heads):
        raise ValueError(f"num_heads is {heads}, and must divide hidden_size, {config.hidden_size}")


def _llama(config: Config) -> Values:
    _require_whole_heads(config)
    return _transformer(config) | {"mlp_bias": _first(config, DenseMLPConfig).bias}


def _mistral(config: Config) -> Values:
    values = _transformer(config) | _windows(config)
    if len(set(values["layer_types"])) == 1:  # With this field, transformers takes the model for a Ministral.
        del values["layer_types"]
    return values


def _qwen3(config: Config) -> Values:
    windows = _windows(config)
    return _transformer(config) | windows | {"use_sliding_window": windows["sliding_window"] is not None}


def _gemma2(config: Config) -> Values:
    _require_whole_heads(config)
    values, mixer = _transformer(config) | _windows(config), _first(config, AttentionConfig)
    caps = {"attn_logit_softcapping": mixer.softcap, "final_logit_softcapping": config.logit_softcap}
    values["hidden_activation"] = values.pop("hidden_act")
    values["sliding_window"] = values["sliding_window"] or 4096  # transformers builds its mask even if it is unused.
    values["query_pre_attn_scalar"] = max(round(mixer.scale**-2), 1)
    return values | {name: cap and float(cap) for name, cap in caps.items()}


def _delta_hybrid(config: Config) -> Values:
    mixer = _first(config, GatedDeltaNetConfig)
    heads, key_dim, value_dim = mixer.state_shape(config.hidden_size)
    own = {"linear_num_key_heads": mixer.num_heads, "linear_num_value_heads": heads, "hidden_act": "silu"}
    own |= {"linear_key_head_dim": key_dim, "linear_value_head_dim": value_dim}
    return _transformer(config) | _layer_types(config) | own | {"linear_conv_kernel_dim": mixer.conv_size or 4}


def _olmo_hybrid(config: Config) -> Values:
    values = _delta_hybrid(config) | {"linear_allow_neg_eigval": _first(config, GatedDeltaNetConfig).allow_neg_eigval}
    if len(set(values["layer_types"])) == 1:
        raise ValueError("mixers must hold both linear and softmax layers")
    if _first(config, AttentionConfig).rotary is None:
        values["rope_parameters"]["rope_theta"] = None
    return values


def _qwen3_5(config: Config) -> Values:
    mixer = _first(config, AttentionConfig)
    turned = mixer.rotary.dim if mixer.rotary else mixer.head_dim
    share = turned / mixer.head_dim
    share = share if int(share * mixer.head_dim) == turned else math.nextafter(share, 2)  # Readers round down.
    head = {"mtp_num_hidden_layers": 1} if config.prediction_head else {}
    return _delta_hybrid(config) | _rope(mixer.rotary, partial_rotary_factor=share) | head


def _routed(config: Config, count: str) -> Values:
    sizes = {count: "num_experts", "moe_intermediate_size": "intermediate_size"}
    return _named(_first(config, MoEConfig), **sizes, num_experts_per_tok="experts_per_token")


def _qwen3_5_moe(config: Config) -> Values:
    shared = {"shared_expert_intermediate_size": _first(config, MoEConfig).shared_size or 1}
    return _qwen3_5(config) | _routed(config, "num_experts") | shared


def _qwen3_next(config: Config) -> Values:
    dense = [n for n, layer in enumerate(config.layers) if not isinstance(layer.mlp, MoEConfig)]
    return _qwen3_5_moe(config) | {"mlp_only_layers": dense, "norm_topk_prob": _first(config, MoEConfig).normalize}


def _sigmoid_routed(config: Config) -> Values:
    mlp = _first(config, MoEConfig)
    own = _named(mlp, norm_topk_prob="normalize", n_group="num_groups", topk_group="groups_per_token")
    return _routed(config, "n_routed_experts") | own | {"routed_scaling_factor": float(mlp.routed_scale)}


def _latent(config: Config, turned: bool) -> Values:
    mixer, experts, dense = (_first(config, kind) for kind in (LatentAttentionConfig, MoEConfig, DenseMLPConfig))
    values = _named(mixer, num_attention_heads="num_heads", num_key_value_heads="num_heads", kv_lora_rank="latent_rank")
    values |= _named(mixer, q_lora_rank="query_rank", qk_nope_head_dim="head_dim", qk_rope_head_dim="shared_key_dim")
    values |= {"v_head_dim": mixer.value_dim, "attention_bias": mixer.latent_bias or mixer.out_bias}
    values |= {"rms_norm_eps": float(config.norm.eps), "intermediate_size": dense.intermediate_size}
    values |= {"n_shared_experts": (experts.shared_size or 0) // experts.intermediate_size}
    if turned:
        values |= _rope(mixer.rotary) | {"num_nextn_predict_layers": 0}
        sharpening = mixer.scale * (mixer.head_dim + mixer.shared_key_dim) ** 0.5
        if (factor := values["rope_parameters"].get("factor", 1)) > 1 and not math.isclose(sharpening, 1):
            values["rope_parameters"]["mscale_all_dim"] = (sharpening**0.5 - 1) / (0.1 * math.log(factor))
    return values | _sigmoid_routed(config)


def _deepseek_v3(config: Config) -> Values:
    rotary, sparse = _first(config, LatentAttentionConfig).rotary, [type(m.mlp) is MoEConfig for m in config.layers]
    return _latent(config, turned=True) | {
        "first_k_dense_replace": [*sparse, True].index(True),
        "hidden_act": _activation(_first(config, MoEConfig if any(sparse) else DenseMLPConfig)),
        "rope_interleave": bool(rotary and rotary.interleaved),
    }


def _kimi_linear(config: Config, turned: bool = False) -> Values:
    mixer, values = _first(config, KimiDeltaAttentionConfig), _latent(config, turned) | _layer_types(config)
    values |= _named(mixer, linear_num_heads="num_heads", linear_head_dim="head_dim")
    values["linear_conv_kernel_dim"] = mixer.conv_size or 4
    values["mlp_layer_types"] = ["sparse" if type(layer.mlp) is MoEConfig else "dense" for layer in config.layers]
    return {OWN_NAMES.get(name, name): value for name, value in values.items()}


def _bailing_hybrid(config: Config) -> Values:
    bound = _first(config, KimiDeltaAttentionConfig).lower_bound
    values = _kimi_linear(config, turned=True) | {"kda_safe_gate": bool(bound), "kda_lower_bound": float(bound or -5)}
    for theirs, ours in (("expert_swiglu_limit_list", "limit"), ("share_expert_swiglu_limit_list", "shared_limit")):
        values[theirs] = [getattr(layer.mlp, ours, 0) or 0 for layer in config.layers]
    return values


def _state_space(config: Config, mixer: Any) -> Values:
    own = _named(mixer, state_size="state_size", conv_kernel="conv_size", use_conv_bias="conv_bias", use_bias="bias")
    own["expand"] = max(mixer.inner_size // config.hidden_size, 1)
    return own | {"layer_norm_epsilon": float(config.norm.eps), "residual_in_fp32": config.float32_residual}


def _mamba(config: Config) -> Values:
    mixer = _first(config, MambaConfig)
    own = _named(mixer, intermediate_size="inner_size", time_step_rank="dt_rank")
    eps = {"mixer_rms_eps": float(mixer.selection_norm_eps)} if mixer.selection_norm_eps else {}
    return _state_space(config, mixer) | own | eps


def _step_limits(mixer: Mamba2Config) -> Values:
    most = {"__float__": "Infinity"} if mixer.max_step is None else float(mixer.max_step)
    return {"time_step_limit": [float(mixer.min_step), most]}


def _mamba2(config: Config) -> Values:
    mixer = _first(config, Mamba2Config)
    values = _state_space(config, mixer) | _named(mixer, head_dim="head_dim", n_groups="num_groups")
    values |= _step_limits(mixer) | {"num_heads": values["expand"] * config.hidden_size // mixer.head_dim}
    if mixer.output_norm != "after_gate" or mixer.channel_skip:
        message = "only flash-linear-attention's mamba2 has this output_norm or channel_skip; transformers' ignores it"
        warnings.warn(message, stacklevel=1)
        values |= {"rmsnorm": bool(mixer.output_norm), "norm_before_gate": mixer.output_norm == "before_gate"}
        values |= {"D_has_hdim": mixer.channel_skip, "norm_eps": values["layer_norm_epsilon"]}
        values["dt_limit"] = values["time_step_limit"]
    return values


def _mamba3(config: Config) -> Values:
    mixer = _first(config, Mamba3Config)
    values = _named(mixer, state_size="state_size", head_dim="head_dim", n_groups="num_groups", use_bias="bias")
    values |= _named(mixer, A_floor="min_rate", is_outproj_norm="output_norm", rope_fraction="rotary_fraction")
    values |= {"is_mimo": bool(mixer.mimo_rank), "mimo_rank": mixer.mimo_rank or 4, "norm_eps": float(config.norm.eps)}
    values["expand"] = max(mixer.inner_size // config.hidden_size, 1)
    return values | {"residual_in_fp32": config.float32_residual}


def _nemotron_h(config: Config) -> Values:
    mixer, experts, dense = (_first(config, kind) for kind in (Mamba2Config, MoEConfig, DenseMLPConfig))
    kinds = {AttentionConfig: "full_attention", MoEConfig: "moe", IdentityConfig: None, type(None): None}
    layers = [(layer.mixer, "linear_attention", layer.mlp, "mlp") for layer in config.layers]
    pattern = [kinds.get(type(part), other) for layer in layers for part, other in (layer[:2], layer[2:])]
    mlp = experts if "moe" in pattern else dense
    values = _named(mixer, mamba_head_dim="head_dim", ssm_state_size="state_size", n_groups="num_groups")
    values |= _named(mixer, conv_kernel="conv_size", use_conv_bias="conv_bias", use_bias="bias") | _step_limits(mixer)
    values |= {"mamba_num_heads": mixer.inner_size // mixer.head_dim, "layers_block_type": list(filter(None, pattern))}
    values |= {"layer_norm_epsilon": float(config.norm.eps), "residual_in_fp32": config.float32_residual}
    values |= {"intermediate_size": dense.intermediate_size, "mlp_hidden_act": _activation(mlp)}
    values |= {"mlp_bias": dense.bias or experts.bias, "moe_latent_size": experts.latent_size}
    values |= {"moe_shared_expert_intermediate_size": experts.shared_size or 1}
    return (
        _attention(config) | _sigmoid_routed(config) | values | {"num_hidden_layers": len(values["layers_block_type"])}
    )


def _granite(config: Config) -> Values:
    mixer, full, mlp = _first(config, Mamba2Config), _first(config, AttentionConfig), config.layers[0].mlp
    expand = max(mixer.inner_size // config.hidden_size, 1)
    values = _transformer(config) | _layer_types(config) | _step_limits(mixer)
    values |= _named(mixer, mamba_d_state="state_size", mamba_n_groups="num_groups", mamba_d_conv="conv_size")
    values |= _named(mixer, mamba_conv_bias="conv_bias", mamba_proj_bias="bias", mamba_d_head="head_dim")
    values |= {"mamba_expand": expand, "mamba_n_heads": expand * config.hidden_size // mixer.head_dim}
    values |= {"position_embedding_type": "rope" if full.rotary else None, "attention_multiplier": float(full.scale)}
    values |= {"embedding_multiplier": float(config.embedding_scale), "logits_scaling": 1 / config.logit_scale}
    values |= {"residual_multiplier": float(config.residual_scale), "num_local_experts": 0}
    values["shared_intermediate_size"] = values["intermediate_size"]
    if isinstance(mlp, MoEConfig):
        values |= _named(mlp, num_local_experts="num_experts", num_experts_per_tok="experts_per_token")
        values |= {"intermediate_size": mlp.intermediate_size, "shared_intermediate_size": mlp.shared_size or 1}
        values["hidden_act"] = _activation(mlp)
    return values


def _fla(config: Config, mixer: Any) -> Values:
    softmax: dict[Any, list[int]] = {}
    for index, layer in enumerate(config.layers):
        if isinstance(layer.mixer, AttentionConfig):
            softmax.setdefault(layer.mixer, []).append(index)
    entries = [
        _named(one, num_heads="num_heads", num_kv_heads="num_kv_heads", window_size="window", qkv_bias="qkv_bias")
        | {"layers": layers, "o_bias": one.out_bias, "rope_theta": float((one.rotary or RotaryConfig()).base)}
        | ({"rotary_dim": one.rotary.dim} if one.rotary and one.rotary.dim != one.head_dim else {})
        for one, layers in softmax.items()
    ]
    values: Values = {"attn": entries[0] if len(entries) == 1 else entries or None, "norm_eps": float(config.norm.eps)}
    values |= {"intermediate_size": _first(config, DenseMLPConfig).intermediate_size, "hidden_act": "swish"}
    values |= {"use_short_conv": mixer.conv_size is not None, "conv_size": mixer.conv_size or 4}
    return values | _named(mixer, num_heads="num_heads", expand_v="expand_v")


def _gla(config: Config) -> Values:
    mixer = _first(config, GatedLinearAttentionConfig)
    own = _named(mixer, num_kv_heads="num_kv_heads", expand_k="expand_k", clamp_min="min_log_decay")
    return _fla(config, mixer) | own | {"use_output_gate": mixer.output_gate is not None}


def _fla_delta(config: Config, kind: type) -> Values:
    mixer = _first(config, kind)
    own = _named(mixer, num_v_heads="num_v_heads", head_dim="head_dim", allow_neg_eigval="allow_neg_eigval")
    if kind is KimiDeltaAttentionConfig:
        return _fla(config, mixer) | own | {"lower_bound": mixer.lower_bound}
    gate: Values = {"use_gate": bool(mixer.output_gate)}
    gate["output_gate_activation"] = "sigmoid" if mixer.output_gate == "sigmoid" else "swish"
    return _fla(config, mixer) | own | gate


def _delta_net(config: Config) -> Values:
    mixer = _first(config, GatedDeltaNetConfig)
    heads, key_dim, value_dim = mixer.state_shape(config.hidden_size)
    own = {"expand_k": heads * key_dim / config.hidden_size, "expand_v": heads * value_dim / config.hidden_size}
    return _fla(config, mixer) | own | {"use_gate": bool(mixer.output_gate), "allow_neg_eigval": mixer.allow_neg_eigval}


def _gated_deltaproduct(config: Config) -> Values:
    mixer = _first(config, GatedDeltaNetConfig)
    own = _named(mixer, head_dim="head_dim", allow_neg_eigval="allow_neg_eigval", num_householder="num_householder")
    return _fla(config, mixer) | own | {"use_forget_gate": mixer.use_decay, "use_output_gate": bool(mixer.output_gate)}


def _comba(config: Config) -> Values:
    mixer = _first(config, CombaConfig)
    own = _named(mixer, num_v_heads="num_v_heads", head_dim="head_dim")
    return _fla(config, mixer) | own | {"use_output_gate": bool(mixer.output_gate)}


# By `model_type`: the stem of its class's name, and its fields.
_DESCRIPTIONS: dict[str, tuple[str, Callable[[Config], Values]]] = {
    "llama": ("Llama", _llama),
    "mistral": ("Mistral", _mistral),
    "qwen3": ("Qwen3", _qwen3),
    "gemma2": ("Gemma2", _gemma2),
    "olmo_hybrid": ("OlmoHybrid", _olmo_hybrid),
    "qwen3_next": ("Qwen3Next", _qwen3_next),
    "qwen3_5_text": ("Qwen3_5", _qwen3_5),
    "qwen3_5_moe_text": ("Qwen3_5Moe", _qwen3_5_moe),
    "deepseek_v3": ("DeepseekV3", _deepseek_v3),
    "kimi_linear": ("KimiLinear", _kimi_linear),
    "bailing_hybrid": ("BailingHybrid", _bailing_hybrid),
    "mamba": ("Mamba", _mamba),
    "falcon_mamba": ("FalconMamba", _mamba),
    "mamba2": ("Mamba2", _mamba2),
    "mamba3": ("Mamba3", _mamba3),
    "nemotron_h": ("NemotronH", _nemotron_h),
    "granitemoehybrid": ("GraniteMoeHybrid", _granite),
    "gla": ("GLA", _gla),
    "retnet": ("RetNet", _gla),
    "gated_deltanet": ("GatedDeltaNet", functools.partial(_fla_delta, kind=GatedDeltaNetConfig)),
    "delta_net": ("DeltaNet", _delta_net),
    "gated_deltaproduct": ("GatedDeltaProduct", _gated_deltaproduct),
    "comba": ("Comba", _comba),
    "kda": ("KDA", functools.partial(_fla_delta, kind=KimiDeltaAttentionConfig)),
}


def describe(config: Config, model_type: str) -> Values:
    """The `config.json` of that architecture which comes closest to an explicit `config`."""
    stem, fields = _DESCRIPTIONS[model_type]
    values = {"architectures": [f"{stem}ForCausalLM"], "model_type": model_type}
    values |= _named(config, vocab_size="vocab_size", hidden_size="hidden_size", num_hidden_layers="num_layers")
    return values | {"tie_word_embeddings": config.tie_embeddings} | fields(config)
