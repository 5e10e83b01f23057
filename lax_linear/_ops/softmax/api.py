"""`softmax_attention`."""

from collections.abc import Hashable

from jax import Array
from jax.typing import ArrayLike

from lax_linear._ops.checks import check_rank, check_shape, float_array
from lax_linear._ops.refusal import marked, spoiled
from lax_linear._ops.sharding.sequence import whole
from lax_linear._ops.softmax.run import attend
from lax_linear._ops.softmax.visibility import Pattern, describe_visibility
from lax_linear.pallas_kernels.attention import AttentionOperands


def softmax_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    window: int | None = None,
    sinks: int = 0,
    softcap: float | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    turn_ids: ArrayLike | None = None,
    is_state: ArrayLike | None = None,
    query_positions: ArrayLike | None = None,
    key_positions: ArrayLike | None = None,
    key_turn_ids: ArrayLike | None = None,
    sequence_axis: Hashable | None = None,
    implementation: str | None = None,
) -> Array:
    """Causal softmax attention with grouped heads, over the same tokens or over a KV cache.

    The query at position t sees the key at position j ≤ t if `t − j < window` or `j < sinks`. Positions count the
    unmasked tokens of a document. A query that sees no key gives zeros.

    Args:
        q: [B,T,H,K].
        k, v: [B,S,Hkv,K] and [B,S,Hkv,V]. Query head h reads head `h // (H/Hkv)`. S = T unless they are a cache.
        scale: defaults to K^-1/2.
        window: how many tokens a query sees, itself included. None for all.
        sinks: how many first tokens of a document stay visible beyond the window.
        softcap: scaled scores become `softcap·tanh(s/softcap)`.
        mask, segment_ids, cu_seqlens: as in `linear_attention`. With a cache, `mask` is for the queries alone and
            each row is one document.
        turn_ids, is_state: [B,T] and [B,S]. A query sees only its own turn and the tokens of earlier turns that
            `is_state` marks. A turn ends where the id changes.
        query_positions, key_positions: [B,T] and [B,S]; they make `k` and `v` a cache, whose rows may come in any
            order and must include the queries' own. A negative position marks an empty row or a skipped query.
        key_turn_ids: [B,S], the turns of a cache's rows. With a cache, turn ids must not fall as positions rise.
        sequence_axis: as in `linear_attention`. Every device gathers the keys and values of the whole sequence.
        implementation: "reference", "xla", "triton", "mosaic" or "cudnn"; None picks the fastest.

    Returns:
        [B,T,H,V] in `v`'s dtype.

    Example:
        >>> zeros, v = jnp.zeros((1, 3, 1, 1)), jnp.array([2.0, 4.0, 8.0]).reshape(1, 3, 1, 1)
        >>> ll.softmax_attention(zeros, zeros, v, window=2).ravel().tolist()
        [2.0, 3.0, 6.0]
    """
    q, k, v = float_array("q", q), float_array("k", k), float_array("v", v)
    check_rank("q", q, "B,T,H,K")
    check_rank("k", k, "B,S,Hkv,K")
    check_rank("v", v, "B,S,Hkv,V")
    batch, length, heads, dim = q.shape
    check_shape("k", k, {"B,S,Hkv,K": (batch, *k.shape[1:3], dim)})
    check_shape("v", v, {"B,S,Hkv,V": k.shape[:3] + v.shape[3:]})
    if 0 in q.shape[2:] + v.shape[2:]:
        raise ValueError(f"q and v need at least one head and one channel, got {list(q.shape)} and {list(v.shape)}")
    if heads % k.shape[2]:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the {k.shape[2]} heads of k and v")
    cache = query_positions, key_positions, key_turn_ids
    pattern = Pattern(window, sinks, mask, segment_ids, cu_seqlens, turn_ids, is_state, *cache, sequence_axis)
    visibility, queries = describe_visibility(pattern, batch, length, k.shape[1])
    if sequence_axis is not None:
        k, v = whole(sequence_axis, (k, v))
    x = AttentionOperands((queries.keep_valid(q),), (k,), v)
    o = attend(
        "softmax_attention", x, pattern, visibility, dim**-0.5 if scale is None else scale, softcap, implementation
    )
    spoil = marked if queries.valid is None else spoiled  # which joins the pass that zeroes skipped queries
    return spoil(queries.keep_valid(o).astype(v.dtype), pattern.refusal(length))
