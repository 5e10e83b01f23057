"""The kernel backends of each op, and what each can do.

A backend is a module with `unsupported(*operands, target)` and the functions that its op calls. It is imported on
first use, and one that is missing is only a reason to take the next.
"""

import functools
import importlib
from types import ModuleType
from typing import Literal, NamedTuple

# Plain JAX, which every op has.
PLAIN = ("reference", "xla")

Capability = Literal[
    "any_objective",  # gives each token's loss, with a softcap or a z-loss
    "any_order",  # convolves along a table of steps, and so passes over gaps by itself
    "any_visibility",  # reads a `Visibility`; the others know only causality and a static window
    "any_scale_block",  # takes FP8 weights whose blocks are not 128 by 128
    "initial_state",  # continues a sequence
    "meshes",  # runs on a mesh outside `shard_map`, for an op that `per_shard` does not wrap
    "raw_head_decay",  # activates a `RawDecay` with one value per head by itself
    "read_key",  # reads the state for the delta rule with another key than it writes with
    "softcap",
    "token_weights",  # has `takes_weights(operands)`
    "value_key",  # has `takes_value_key(operands)`
]

# What a call asks of a backend, each with the reason to give for one that lacks it.
Needs = dict[Capability, str]


class Backend(NamedTuple):
    module: str
    capabilities: tuple[Capability, ...] = ()


_FLASH = Backend("pallas_kernels.triton.flash.driver", ("any_visibility", "softcap"))
_MOSAIC_FLASH = _FLASH._replace(module="pallas_kernels.mosaic.flash.driver")
_ATTENTION = {"cudnn": Backend("_ops.softmax.cudnn"), "mosaic": _MOSAIC_FLASH, "triton": _FLASH}

# Fastest first.
BACKENDS: dict[str, dict[str, Backend]] = {
    "linear_attention": {
        "mosaic": Backend(
            "pallas_kernels.mosaic.linear.driver", ("raw_head_decay", "read_key", "token_weights", "value_key")
        ),
        "triton": Backend("pallas_kernels.triton.linear.driver"),
    },
    "decode": {
        "mosaic": Backend("pallas_kernels.mosaic.decode.tokens", ("read_key",)),
        "triton": Backend("pallas_kernels.triton.decode.tokens"),
    },
    "decode_step": {
        "mosaic": Backend("pallas_kernels.mosaic.decode.step"),
        "triton": Backend("pallas_kernels.triton.decode.step"),
    },
    "causal_conv1d": {
        "mosaic": Backend("pallas_kernels.mosaic.conv", ("any_order", "initial_state")),
        "triton": Backend("pallas_kernels.triton.conv"),
    },
    "prompt_conv": {"mosaic": Backend("pallas_kernels.mosaic.conv")},
    "rms_norm": {"mosaic": Backend("pallas_kernels.mosaic.norm"), "triton": Backend("pallas_kernels.triton.norm")},
    "swiglu": {"mosaic": Backend("pallas_kernels.mosaic.gemm.swiglu")},
    "linear_cross_entropy": {"mosaic": Backend("pallas_kernels.mosaic.gemm.logits")},
    "selective_scan": {
        "mosaic": Backend("pallas_kernels.mosaic.selective.driver"),
        "triton": Backend("pallas_kernels.triton.selective.driver"),
    },
    "softmax_attention": _ATTENTION,
    "latent_attention": _ATTENTION,
    "paged_attention": {"mosaic": Backend("pallas_kernels.mosaic.paged_attention")},
    "grouped_matmul": {"mosaic": Backend("pallas_kernels.mosaic.gemm.grouped")},
    "fp8_matmul": {"mosaic": Backend("pallas_kernels.mosaic.gemm.fp8")},
    "fp8_rounding": {"mosaic": Backend("pallas_kernels.mosaic.fp8_rounding")},
    "channel_attention": {},
    "lti_scan": {},
}

# What a whole model can be asked to run with: every one has linear attention's ops, or ignores the name.
IMPLEMENTATIONS = (*PLAIN, *reversed(BACKENDS["linear_attention"]))


def kernels(op: str, name: str) -> ModuleType:
    """The module of a backend that has been chosen."""
    module = installed(op, name)
    assert module is not None
    return module


@functools.cache
def installed(op: str, name: str) -> ModuleType | None:
    path = f"lax_linear.{BACKENDS[op][name].module}"
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if not f"{path}.".startswith(f"{error.name}."):
            raise
        return None


def is_kernel(name: str) -> bool:
    return name not in PLAIN


def can(op: str, name: str, capability: Capability) -> bool:
    """Whether `name` is a kernel backend of `op` with this capability."""
    return name in BACKENDS[op] and capability in BACKENDS[op][name].capabilities


def passed_on(op: str, implementation: str | None) -> str | None:
    """A layer's `implementation` for one of its lesser ops: a backend that has no such kernel leaves the op free."""
    elsewhere = any(implementation in backends for backends in BACKENDS.values())
    return None if elsewhere and implementation not in BACKENDS[op] else implementation
