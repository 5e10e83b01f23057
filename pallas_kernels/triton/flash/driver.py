"""Flash attention's passes, with tiles that fit."""

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.attention import AttentionOperands, AttentionOptions, Visibility
from lax_linear.pallas_kernels.flash.driver import Passes, too_wide
from lax_linear.pallas_kernels.target import Target
from lax_linear.pallas_kernels.triton.backend import unavailable
from lax_linear.pallas_kernels.triton.flash import tuning
from lax_linear.pallas_kernels.triton.flash.bwd import key_gradients, query_gradients
from lax_linear.pallas_kernels.triton.flash.fwd import outputs


def unsupported(x: AttentionOperands, target: Target) -> str | None:
    if x.values.dtype == jnp.float64:
        return "the kernels have no float64"
    return too_wide(x) or unavailable(target)


def _forward(x: AttentionOperands, visibility: Visibility, options: AttentionOptions) -> tuple[Array, Array]:
    key_width, value_width = tuning.widths(x)
    fitted = tuning.fitted(tuning.TUNING.forward, x, x.q[0].shape[1], summed=value_width, kept=key_width)
    return outputs(x, visibility, options, fitted)


def _backward(
    x: AttentionOperands, visibility: Visibility, options: AttentionOptions, o: Array, logsumexp: Array, do: Array
) -> tuple[tuple[Array, ...], list[Array]]:
    key_width, value_width = tuning.widths(x)
    both = key_width + value_width
    query_tiling = tuning.fitted(tuning.TUNING.query_gradients, x, o.shape[1], summed=key_width, kept=both)
    key_tiling = tuning.fitted(tuning.TUNING.key_gradients, x, x.values.shape[1], summed=both, kept=both)
    dq, o_dot_do = query_gradients(x, visibility, options, query_tiling, o, logsumexp, do)
    return dq, key_gradients(x, visibility, options, key_tiling, o_dot_do, logsumexp, do)


attend = Passes(_forward, _backward).attend
