"""The weight maps that several architectures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lax_linear.models.checkpoints.weight_map import Link, Links, either, interleaved_rows, layer, norm, tensor, within
from lax_linear.models.experts import MoEConfig
from lax_linear.models.mixers.attention import head_shape
from lax_linear.models.mixers.delta import KimiDeltaAttentionConfig
from lax_linear.models.mlp import DenseMLPConfig

PRE_NORMS = norm("mixer_norm", "input_layernorm") | norm("mlp_norm", "post_attention_layernorm")


def attention_links(config: Any, hidden_size: int) -> Links:
    heads, kv_heads, dim = head_shape(config, hidden_size)
    widths, order = {"q_proj": heads * dim, "k_proj": kv_heads * dim, "v_proj": kv_heads * dim}, None
    if config.output_gate:
        widths["q_proj"] *= 2
        q, gate = interleaved_rows(0, heads, (dim, dim))
        order = np.concatenate([q, np.arange(widths["q_proj"], sum(widths.values())), gate])
    norms = norm("q_norm", "q_norm") | norm("k_norm", "k_norm")
    return layer("in_proj", widths, order) | layer("out_proj", "o_proj") | norms


def qkv_links(widths: Sequence[int], **others: int) -> Links:
    """Separate projections and convolutions for q, k and v, as flash-linear-attention's layers have them."""
    projections, convolutions = (
        {f"{x}_{part}": n for x, n in zip("qkv", widths, strict=True)} for part in ("proj", "conv1d")
    )
    conv = either(layer("conv", convolutions), layer("conv", "conv1d"))  # transformers holds them as one.
    return layer("in_proj", projections | others) | conv | layer("out_proj", "o_proj")


def delta_links(config: Any, hidden_size: int, gate: str = "g_proj", decay: str = "a_proj") -> Links:
    """The delta-rule mixers, with the names of the projections that their gate and decay start from."""
    heads, key_dim, value_dim = config.state_shape(hidden_size)
    per_head, steps = not isinstance(config, KimiDeltaAttentionConfig), getattr(config, "num_householder", 1)
    full_rank = per_head or config.full_rank
    others = {
        gate: (heads * value_dim if full_rank else value_dim) * bool(config.output_gate),
        decay: heads * getattr(config, "use_decay", True) if per_head else heads * key_dim if full_rank else value_dim,
        "b_proj": steps * heads,
    }
    return (
        qkv_links([config.num_heads * key_dim, steps * config.num_heads * key_dim, steps * heads * value_dim], **others)
        | tensor("a_log", "A_log")
        | tensor("dt_bias", "dt_bias", None if per_head else (heads * key_dim,))
        | norm("norm", "o_norm")
    )


def mlp_links(config: Any, hidden_size: int, shared: str = "", parts: Sequence[str] = ()) -> Links:
    """For experts, `shared` names the shared one, and `parts` each one's gate, up and down projections."""
    width = config.intermediate_size
    if not isinstance(config, MoEConfig):
        return layer("in_proj", {"gate_proj": width * config.gated, "up_proj": width}) | layer("out_proj", "down_proj")

    def experts(names: Sequence[str], rows: int, fused: str) -> Link:
        sources = {f"experts.{expert}.{name}.weight": rows for expert in range(config.num_experts) for name in names}
        return Link(sources, otherwise=Link({f"experts.{fused}": None}))

    parts = parts or ("gate_proj", "up_proj", "down_proj")
    shared_config = DenseMLPConfig(intermediate_size=config.shared_size, gated=config.gated)
    return (
        {
            "in_kernel": experts(parts[:2], width, "gate_up_proj")
            if config.gated
            else experts(parts[1:2], width, "up_proj"),
            "out_kernel": experts(parts[2:], config.latent_size or hidden_size, "down_proj"),
        }
        | tensor("router_kernel", "gate.weight")
        | tensor("selection_bias", "gate.e_score_correction_bias")
        | within("shared", shared, mlp_links(shared_config, hidden_size))
        | layer("shared_gate", "shared_expert_gate")
    )
