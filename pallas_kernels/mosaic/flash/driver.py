"""Flash attention's passes, on heads padded to whole tiles."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.attention import AttentionOperands, AttentionOptions, Visibility
from lax_linear.pallas_kernels.flash.driver import Passes, too_wide
from lax_linear.pallas_kernels.mosaic.flash.passes import key_gradients, outputs, query_gradients
from lax_linear.pallas_kernels.mosaic.launch import TILE, unavailable
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from lax_linear.pallas_kernels.target import Target

_LONG = 1024  # tokens


def unsupported(x: AttentionOperands, target: Target) -> str | None:
    if x.values.dtype not in (jnp.bfloat16, jnp.float16):
        return f"it takes bfloat16 and float16, not {x.values.dtype}"
    return too_wide(x) or unavailable(target, "tensor_cores")


def slower(x: AttentionOperands, target: Target) -> str | None:
    if not on_hopper(target):
        return "without wgmma it has not beaten Triton's kernel"
    return "it has only been timed on long queries" if x.q[0].shape[1] < _LONG else None


def attend(x: AttentionOperands, visibility: Visibility, options: AttentionOptions) -> Array:
    padded = jax.tree.map(lambda a: jnp.pad(a, ((0, 0), (0, 0), (0, 0), (0, -a.shape[3] % TILE))), x)
    return Passes(outputs, _backward).attend(padded, visibility, options)[..., : x.values.shape[3]]


def _backward(
    x: AttentionOperands, visibility: Visibility, options: AttentionOptions, o: Array, logsumexp: Array, do: Array
) -> tuple[list[Array], list[Array]]:
    # Fused into the concatenation that follows, this sum would take five times as long.
    statistics = logsumexp, lax.optimization_barrier(jnp.sum(o.astype(jnp.float32) * do.astype(jnp.float32), 3)).mT
    arguments = x, visibility, options, statistics, do
    return query_gradients(*arguments), key_gradients(*arguments)
