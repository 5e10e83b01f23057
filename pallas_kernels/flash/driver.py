"""Flash attention as one differentiable function."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from lax_linear.pallas_kernels.attention import RESIDUALS, AttentionOperands, AttentionOptions, Visibility
from lax_linear.pallas_kernels.residuals import shardable

WIDEST = 512  # 16-bit channels
_FEW_QUERIES = 32


class Passes(NamedTuple):
    """A backend's kernels. Both take the operands, the visibility and the options."""

    forward: Callable[..., tuple[Array, Array]]  # the output, and each query's base-2 logsumexp [B,H,T]
    # Also takes those two and do. Returns the gradients of the parts of q, and of the parts of k and the values.
    backward: Callable[..., tuple[Sequence[Array], Sequence[Array]]]

    def attend(self, x: AttentionOperands, visibility: Visibility, options: AttentionOptions) -> Array:
        batch, length, heads, _ = x.q[0].shape
        key_heads = x.values.shape[2]
        if length > _FEW_QUERIES:
            return _attend(self, options, False, x, visibility)
        # The heads of a group become queries of one head, which fills the tiles and reads a cache once.
        group = heads // key_heads
        q = (a.reshape(batch, length, key_heads, group, -1).swapaxes(2, 3) for a in x.q)
        x = x._replace(q=tuple(a.reshape(batch, length * group, key_heads, -1) for a in q))
        o = _attend(self, options, True, x, visibility._replace(time=visibility.time.repeat(group, 1)))
        return o.reshape(batch, length, group, key_heads, -1).swapaxes(2, 3).reshape(batch, length, heads, -1)


def too_wide(x: AttentionOperands) -> str | None:
    widest, width = WIDEST * 2 // x.values.dtype.itemsize, max(a.shape[3] for a in (*x.k, x.values))
    if width > widest:
        return f"heads of {width} channels are wider than the {widest} that fit in {x.values.dtype}"
    return None


def _forward(
    passes: Passes, options: AttentionOptions, folded: bool, x: AttentionOperands, visibility: Visibility
) -> Any:
    o, logsumexp = checkpoint_name(passes.forward(x, visibility, options), RESIDUALS)
    if not folded:  # Heads that were folded into the queries no longer split as heads.
        o, logsumexp = shardable(o, "b.H"), shardable(logsumexp, "bH")
    return o, (x, visibility, o, logsumexp)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _attend(
    passes: Passes, options: AttentionOptions, folded: bool, x: AttentionOperands, visibility: Visibility
) -> Array:
    return _forward(passes, options, folded, x, visibility)[0]


def _backward(
    passes: Passes, options: AttentionOptions, _: bool, saved: Any, do: Array
) -> tuple[AttentionOperands, None]:
    x, visibility, o, logsumexp = saved
    dq, (*dk, dv) = passes.backward(x, visibility, options, o, logsumexp, do)
    if x.v is None:
        return AttentionOperands(tuple(dq), (dk[0] + dv, *dk[1:]), None), None
    return AttentionOperands(tuple(dq), tuple(dk), dv), None


_attend.defvjp(_forward, _backward)
