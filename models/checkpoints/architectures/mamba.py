"""Mamba 1 to 3 and Falcon Mamba. FLA saves its first two under transformers' `model_type`, with fields of its own."""

import functools
import math
from typing import Any

import numpy as np

from lax_linear.models.checkpoints.architectures import common
from lax_linear.models.checkpoints.architectures.fields import Fields
from lax_linear.models.checkpoints.weight_map import Links, layer, norm, tensor, within
from lax_linear.models.config import Config, LayerConfig
from lax_linear.models.mixers.mamba import Mamba2Config, MambaConfig
from lax_linear.models.mixers.mamba3 import Mamba3Config
from lax_linear.models.norms import RMSNormConfig

RENAMES = [(r"^(embedding|embed_tokens)\.", "embeddings.")]
_MAMBA3_LINKS = (
    norm("b_norm", "B_norm") | tensor("b_bias", "B_bias") | norm("c_norm", "C_norm") | tensor("c_bias", "C_bias")
) | (tensor("mimo_x", "mimo_x") | tensor("mimo_gate", "mimo_z") | tensor("mimo_out", "mimo_o"))


def _from_fla(f: Fields) -> bool:
    marks = {"fuse_norm", "fuse_cross_entropy", "rmsnorm", "dt_limit"} & f.values.keys()
    return bool(marks) or ("norm_eps" in f.values and "layer_norm_epsilon" not in f.values)


def _spelling(f: Fields, flas: str, transformers: str) -> str:
    """FLA had transformers' names at first. Each library keeps the other's fields when it saves, and ignores them."""
    return f.spelling(flas, transformers) if _from_fla(f) else f.spelling(transformers, flas)


def _eps(f: Fields) -> float:
    return f.number(_spelling(f, "norm_eps", "layer_norm_epsilon"), 1e-5)


def _shared(f: Fields, state_size: int) -> dict[str, Any]:
    f.choice("hidden_act", common.SILU, "silu")
    return {
        "inner_size": int(f.number("expand", 2) * f.size("hidden_size")),
        "state_size": f.size("state_size", state_size),
        "conv_size": f.size("conv_kernel", 4),
        "conv_bias": f.flag("use_conv_bias", True),
        "bias": f.flag("use_bias", False),
    }


def _model(f: Fields, mixer: Any, tied: bool, wide: bool) -> Config:
    norm, wide = RMSNormConfig(eps=_eps(f)), f.flag("residual_in_fp32", wide)
    return common.model(f, tied=tied, mixers=mixer, mlps=None, norm=norm, float32_residual=wide)


def _mamba(f: Fields, *, falcon: bool = False) -> Config:
    options, name = _shared(f, 16), _spelling(f, "dt_rank", "time_step_rank")
    options["inner_size"] = f.size("intermediate_size", options["inner_size"])  # Where the two disagree, this holds.
    rank = None if f.get(name, "auto") == "auto" else f.size(name)
    eps = f.number("mixer_rms_eps", 1e-6) if falcon else None
    mixer = MambaConfig(dt_rank=rank, selection_norm_eps=eps, **options)
    return _model(f, mixer, tied=not _from_fla(f), wide=not _from_fla(f))


def _mamba2(f: Fields) -> Config:
    options, head_dim = _shared(f, 128), f.size("head_dim", 64)
    if (heads := f.count("num_heads", 0)) and heads * head_dim != options["inner_size"]:
        raise f.refuse("num_heads", "expand · hidden_size / head_dim")
    # Older configs of both libraries have `rms_norm` and `norm_before_gate`, which their models ignore.
    if "rmsnorm" in f.values:
        place = "before_gate" if f.flag("norm_before_gate", False) else "after_gate"
        options["output_norm"] = place if f.flag("rmsnorm", True) else None
    mixer = Mamba2Config(
        head_dim=head_dim,
        num_groups=f.size("n_groups", 1 if _from_fla(f) else 8),
        norm_eps=_eps(f),
        channel_skip=f.flag("D_has_hdim", False),
        **options | step_limits(f, _spelling(f, "dt_limit", "time_step_limit")),
    )
    return _model(f, mixer, tied=False, wide=True)


def _mamba3(f: Fields) -> Config:
    if f.number("rope_fraction", 0.5) not in (0.5, 1):
        raise f.refuse("rope_fraction", "0.5 or 1")
    mixer = Mamba3Config(
        inner_size=int(f.number("expand", 2) * f.size("hidden_size")),
        state_size=f.size("state_size", 128),
        head_dim=f.size("head_dim", 64),
        num_groups=f.size("n_groups", 1),
        mimo_rank=f.size("mimo_rank", 4) if f.flag("is_mimo", False) else None,
        rotary_fraction=f.number("rope_fraction", 0.5),
        min_rate=f.number("A_floor", 1e-4),
        output_norm=f.flag("is_outproj_norm", False),
        norm_eps=_eps(f),
        bias=f.flag("use_bias", False),
    )
    return _model(f, mixer, tied=False, wide=True)


def step_limits(f: Fields, name: str) -> dict[str, Any]:
    """Files spell no upper limit as Infinity, `{"__float__": "Infinity"}`, 1e308 or null."""
    try:
        limits = [limit["__float__"] if isinstance(limit, dict) else limit for limit in f.get(name) or (0.0, None)]
        least, most = (math.inf if limit is None else float(limit) for limit in limits)
    except (KeyError, OverflowError, TypeError, ValueError):
        raise f.refuse(name, "a pair of numbers") from None
    return {"min_step": least, "max_step": None if most > float(np.finfo(np.float32).max) else most}


def links(config: Any) -> Links:
    return (
        layer("in_proj", "in_proj")
        | layer("conv", "conv1d")
        | layer("selection_proj", "x_proj")
        | layer("dt_proj", "dt_proj")
        | tensor("dt_bias", "dt_proj.bias" if isinstance(config, MambaConfig) else "dt_bias")
        | tensor("a_log", "A_log")
        | tensor("skip", "D")
        | norm("norm", "norm")
        | layer("out_proj", "out_proj")
        | _MAMBA3_LINKS
    )


def _links(config: LayerConfig, hidden_size: int, f: Fields) -> Links:
    return norm("mixer_norm", "norm") | within("mixer", "mixer", links(config.mixer))


ARCHITECTURES = {
    name: common.Architecture(config, _links, "backbone", "embeddings", "norm_f", RENAMES)
    for name, config in (
        ("mamba", _mamba),
        ("falcon_mamba", functools.partial(_mamba, falcon=True)),
        ("mamba2", _mamba2),
        ("mamba3", _mamba3),
    )
}
