"""What a block keeps for the backward pass, and what it computes again."""

from collections.abc import Callable
from typing import Any, Literal

import jax

from lax_linear._ops import fp8, norms
from lax_linear._ops.linear import kernels
from lax_linear._ops.sharding import automatic
from lax_linear.pallas_kernels import attention, selective_scan

Remat = bool | Literal["elementwise"] | Callable[..., Any]

_KEEP_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names(
        *(module.RESIDUALS for module in (kernels, selective_scan, attention, fp8, automatic)), norms.SUM
    ),
)


def checked_remat(remat: Remat) -> Remat:
    if not (isinstance(remat, bool) or callable(remat) or remat == "elementwise"):
        raise ValueError(f"remat must be False, True, 'elementwise' or a jax.checkpoint policy, got {remat!r}")
    return remat


def recomputed(step: Callable[..., Any], remat: Remat) -> Callable[..., Any]:
    if isinstance(remat, bool):
        return jax.checkpoint(step) if remat else step
    return jax.checkpoint(step, policy=remat if callable(remat) else _KEEP_PRODUCTS)
