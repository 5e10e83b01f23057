"""The small models that `lax-linear train --model` offers."""

from typing import Any

from lax_linear.cli.corpus import VOCAB_SIZE

# Each model's pattern of mixers as `Config.from_dict` reads it, so that listing them needs no Flax.
MIXERS: dict[str, list[dict[str, Any]]] = {
    "gdn": [{"kind": "gated_delta_net", "num_heads": 2, "head_dim": 32}],
    "gla": [{"kind": "gated_linear_attention", "num_heads": 2, "conv_size": 4}],
    "retnet": [{"kind": "gated_linear_attention", "num_heads": 2, "conv_size": 4, "decay": "fixed"}],
    "kda": [{"kind": "kimi_delta_attention", "num_heads": 2, "head_dim": 32}],
    "deltanet": [{"kind": "gated_delta_net", "num_heads": 2, "head_dim": 32, "use_decay": False}],
    "deltaproduct": [
        {"kind": "gated_delta_net", "num_heads": 2, "head_dim": 32, "num_householder": 2, "allow_neg_eigval": True}
    ],
    "comba": [{"kind": "comba", "num_heads": 2, "head_dim": 32, "correction_factor": 0.02}],
    "gdn2": [{"kind": "gated_delta_net_2", "num_heads": 2, "head_dim": 32}],
    "mamba": [{"kind": "mamba", "inner_size": 128, "state_size": 8}],
    "mamba2": [{"kind": "mamba2", "inner_size": 128, "state_size": 32, "head_dim": 64}],
    "mamba3": [{"kind": "mamba3", "inner_size": 128, "state_size": 32, "head_dim": 64}],
    "hybrid": [
        *[{"kind": "gated_delta_net", "num_heads": 2, "head_dim": 32}] * 3,
        {"kind": "attention", "num_heads": 2, "head_dim": 32, "window": 64},
    ],
}


def preset(name: str) -> dict[str, Any]:
    return {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": 128,
        "num_layers": max(2, len(MIXERS[name])),
        "mixers": MIXERS[name],
        "mlps": {"kind": "dense_mlp", "intermediate_size": 256},
        "init_std": 0.05,  # The default suits models many times as wide.
    }
