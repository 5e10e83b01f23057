"""Record tiny models of flash-linear-attention, on a GPU.

usage: python tests/golden/record_fla.py --mamba CHECKOUT_OF_STATE_SPACES_MAMBA OUT [NAME ...]
"""

import argparse
import ast
import math
import os
from pathlib import Path

os.environ["TRITON_F32_DEFAULT"] = "ieee"

import einops
import fla.layers.mamba3
import numpy as np
import torch
import transformers
from fla.layers.gdn2 import GatedDeltaNet2

SHARED = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2}
DELTA = {"intermediate_size": 16, "num_heads": 2}
HEADS = DELTA | {"head_dim": 8, "expand_v": 0.5}
MAMBA = {"head_dim": 8, "state_size": 16}
MODELS = {
    "fla_delta_net": ("delta_net", DELTA | {"expand_v": 2}),
    "fla_delta_net_gated": ("delta_net", DELTA | {"use_gate": True, "use_short_conv": False, "allow_neg_eigval": True}),
    "fla_deltaproduct": (
        "gated_deltaproduct",
        HEADS | {"num_householder": 2, "use_forget_gate": True, "allow_neg_eigval": True},
    ),
    "fla_deltaproduct_undecayed": ("gated_deltaproduct", HEADS | {"num_householder": 3, "use_output_gate": False}),
    "fla_comba": ("comba", HEADS),
    "fla_mamba3": ("mamba3", MAMBA | {"n_groups": 2}),
    "fla_mamba3_mimo": ("mamba3", MAMBA | {"is_mimo": True, "mimo_rank": 2, "use_bias": True}),
    "fla_mamba3_normed": (
        "mamba3",
        MAMBA | {"is_mimo": True, "mimo_rank": 3, "is_outproj_norm": True, "rope_fraction": 1.0, "A_floor": 0.5},
    ),
}
LENGTH = 45


def use_mambas_references(checkout):
    """FLA's Mamba-3 calls that project's kernels, which round to bfloat16. Its tests hold their float32 references."""
    names = {"torch": torch, "F": torch.nn.functional, "math": math, "Tensor": torch.Tensor} | vars(einops)
    for file in ("triton/test_mamba3_siso.py", "tilelang/test_mamba3_mimo.py"):
        tree = ast.parse((checkout / "tests/ops" / file).read_text())
        kept = [
            node
            for node in tree.body
            if isinstance(node, ast.FunctionDef) and node.name.endswith(("_ref", "_reference", "_segsum"))
        ]
        exec("\n".join(["from __future__ import annotations", *map(ast.unparse, kept)]), names)

    def siso(chunk_size, return_final_states, cu_seqlens, **x):
        return names["mamba3_siso_step_ref"](**x)[0]

    def mimo(**x):
        angles, sums = names["apply_angle_dt_reference"](x["Angles"], x["DT"].mT), x["ADT"].cumsum(2)
        leading = [x[name] for name in ("Q", "K", "V", "Q_bias", "K_bias", "MIMO_V", "MIMO_Out", "Z", "MIMO_Z")]
        options = {"rotary_dim_divisor": x["rotary_dim_divisor"], "contract_mimo_out": x["MIMO_Out"] is not None}
        rest = angles, sums, sums[..., -1:] - sums, x["DT"], x["Trap"], x["D"]
        return names["mamba3_MIMO_chunk_ref"](*leading, *rest, chunk_size=LENGTH, **options)[0]

    fla.layers.mamba3.mamba3_siso_combined, fla.layers.mamba3.mamba3_mimo_combined = siso, mimo


def randomized(module):
    """Weights large enough that every part matters."""
    for name, parameter in module.named_parameters():
        centre = 1.0 if "norm" in name else -2.0 if "dt_bias" in name else 0.0
        parameter.normal_(centre, 0.3)
    return module.eval()


def record_model(name, out, device):
    model_type, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **SHARED | fields)
    model = randomized(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(out / name)
    (out / name / "generation_config.json").unlink(missing_ok=True)
    ids = torch.randint(config.vocab_size, (2, LENGTH))
    logits = model.to(device)(ids.to(device), use_cache=False).logits
    np.savez(out / name / "expected.npz", input_ids=ids.numpy(), logits=logits.cpu().numpy())


def record_gdn2(out, device):
    """FLA has this layer, but no model of it."""
    layer = randomized(GatedDeltaNet2(hidden_size=16, head_dim=8, num_heads=2, expand_v=0.5, allow_neg_eigval=True))
    x = torch.randn(2, LENGTH, 16)
    arrays = {"x": x, "y": layer.to(device)(x.to(device))[0]} | layer.state_dict()
    (out / "ops").mkdir(parents=True, exist_ok=True)
    np.savez(out / "ops/gdn2_layer.npz", **{name: a.cpu().numpy() for name, a in arrays.items()})


@torch.no_grad()
def main(device="cuda"):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("names", nargs="*", default=[*MODELS, "gdn2"])
    parser.add_argument("--mamba", type=Path, required=True)
    args = parser.parse_args()
    use_mambas_references(args.mamba)
    for name in args.names:
        torch.manual_seed(0)
        record_gdn2(args.out, device) if name == "gdn2" else record_model(name, args.out, device)


if __name__ == "__main__":
    main()
