"""Whether two configs describe the same mathematics, however they spell it."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

from lax_linear.models.mixers.attention import AttentionConfig, head_shape
from lax_linear.models.mixers.delta import DeltaConfig, KimiDeltaAttentionConfig
from lax_linear.models.mixers.gla import GatedLinearAttentionConfig
from lax_linear.models.mixers.latent import LatentAttentionConfig
from lax_linear.models.mixers.mamba import Mamba2Config, MambaConfig
from lax_linear.models.mixers.mamba3 import Mamba3Config
from lax_linear.models.mlp import DenseMLPConfig
from lax_linear.models.rotary import YarnScaling
from lax_linear.models.spec import Spec

# These change how a model starts, how it rounds, or by a constant what a norm stores.
_IMMATERIAL = ("init_std", "origin", "float32_residual", "zero_centered", "correction_factor")


@functools.lru_cache(256)
def explicit(spec: Any, hidden_size: int) -> Any:
    """`spec` with a value in place of each default that follows from other fields."""
    if isinstance(spec, tuple):
        return tuple(explicit(one, hidden_size) for one in spec)
    if not isinstance(spec, Spec) or not type(spec).__module__.startswith("lax_linear."):
        return spec
    values = vars(spec) | _defaults(spec, hidden_size)
    inner = {name: explicit(value, hidden_size) for name, value in values.items() if isinstance(value, Spec | tuple)}
    return dataclasses.replace(spec, **values | inner)


def _defaults(spec: Any, hidden_size: int) -> dict[str, Any]:
    def softmax(head_dim: int, turned: int) -> dict[str, Any]:
        rotary = spec.rotary and dataclasses.replace(spec.rotary, dim=spec.rotary.dim or turned)
        return {"scale": spec.scale or head_dim**-0.5, "rotary": rotary}

    match spec:
        case AttentionConfig():
            _, kv_heads, dim = head_shape(spec, hidden_size)
            return {"num_kv_heads": kv_heads, "head_dim": dim} | softmax(dim, dim)
        case LatentAttentionConfig(head_dim=own, shared_key_dim=shared):
            return {"value_dim": spec.value_dim or own} | softmax(own + shared, shared)
        case DeltaConfig():
            heads, key_dim, _ = spec.state_shape(hidden_size)
            unbiased = isinstance(spec, KimiDeltaAttentionConfig) and spec.full_rank
            return {"num_v_heads": heads, "head_dim": key_dim} | ({"gate_bias": False} if unbiased else {})
        case GatedLinearAttentionConfig():
            return {"num_kv_heads": spec.num_kv_heads or spec.num_heads}
        case MambaConfig():
            return {"inner_size": spec.inner_size or 2 * hidden_size, "dt_rank": spec.dt_rank or -(-hidden_size // 16)}
        case Mamba2Config() | Mamba3Config():
            return {"inner_size": spec.inner_size or 2 * hidden_size}
        case DenseMLPConfig():
            return {"intermediate_size": spec._width(hidden_size)}
        case YarnScaling():
            return {"attention_factor": spec._amplitude}
    return {}


def differences(ours: Any, theirs: Any, path: str = "config") -> Iterator[tuple[str, str, str]]:
    """The path and both values of each setting in which two explicit configs differ. A bias may be only theirs."""
    if isinstance(ours, tuple) and isinstance(theirs, tuple):
        for index, pair in enumerate(zip(ours, theirs, strict=False)):
            yield from differences(*pair, f"{path}[{index}]")
    elif isinstance(ours, Spec) and type(ours) is type(theirs):
        for name, value in vars(ours).items():
            if name not in _IMMATERIAL and not (name.endswith("bias") and value is False):
                yield from differences(value, getattr(theirs, name), f"{path}.{name}")
    elif ours != theirs and not ({type(ours), type(theirs)} <= {int, float} and math.isclose(ours, theirs)):
        yield path, _shown(ours), _shown(theirs)


def _shown(value: Any) -> str:
    return type(value).__name__ if isinstance(value, Spec) else repr(value)
