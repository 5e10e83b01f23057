"""The Hopper kernels for GDN and KDA in cuDNN's frontend, on arrays made by JAX.

They are launched directly, since by default the forward pass cuts rows into pieces that start from a truncated history.
"""

from collections.abc import Callable
from typing import Any

import torch
from cudnn.linear_attention.hopper import cuda_bwd_host, cuda_host

_DEVICE = _STREAM = 0


def calls(op: str, x: dict[str, Any], do: Any) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """The forward pass on whole rows, and that with the backward pass."""
    (rows, length, heads, dim), scalar_gate = x["v"].shape, op == "gdn"
    if op not in ("gdn", "kda") or x["q"].shape != x["v"].shape or dim != 128:
        raise NotImplementedError("only GDN and KDA with ungrouped heads of 128")
    tokens, cotangent = [torch.from_dlpack(x[name]) for name in ("q", "k", "v", "g", "beta")], torch.from_dlpack(do)
    boundaries = length * torch.arange(rows + 1, dtype=torch.int32, device="cuda")
    initial, final, d_final, d_initial = torch.zeros(4, rows, heads, dim, dim, device="cuda")
    o, gradients = torch.empty_like(cotangent), [torch.empty_like(a, dtype=torch.float32) for a in tokens]
    size = cuda_bwd_host.workspace_bytes(rows * length, heads, rows, scalar_gate)
    workspace = torch.empty(size, dtype=torch.uint8, device="cuda")
    sizes = {"total_tokens": rows * length, "n_seqs": rows, "n_heads": heads, "scalar_gate": scalar_gate}

    def forward() -> Any:
        arrays = *tokens, boundaries, initial, o, final
        cuda_host.launch(_DEVICE, _STREAM, *(a.data_ptr() for a in arrays), **sizes, pieces=1)
        return o

    def with_backward() -> Any:
        forward()
        arrays = workspace, cotangent, *tokens, boundaries, initial, d_final, *gradients, d_initial
        cuda_bwd_host.launch(_DEVICE, _STREAM, *(a.data_ptr() for a in arrays), **sizes, scale=dim**-0.5)
        return gradients

    return forward, with_backward
