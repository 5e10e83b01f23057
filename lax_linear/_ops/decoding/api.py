"""`decode`, `verify` and `commit`."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lax_linear._ops.checks import (
    accepted_counts,
    accumulator_dtype,
    check_rank,
    check_shape,
    concrete,
    float_array,
)
from lax_linear._ops.decoding.run import choose, run
from lax_linear._ops.decoding.slots import Sequences, check_conflicts, checked_slots, known_tokens, traced_conflicts
from lax_linear._ops.linear.inputs import checked_operands, refuse_growth, split_scale
from lax_linear._ops.packing import describe_packing
from lax_linear._ops.refusal import Refusal, any_of, spoiled
from lax_linear._ops.sharding.sequence import bad_packing
from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.decoding import PoolOptions
from lax_linear.pallas_kernels.operands import Operands


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Draft:
    """What `commit` needs to replay verified tokens: their keys, v, g and beta, slots and the layout. No state."""

    _tokens: Operands
    _sequences: Sequences
    _options: PoolOptions = dataclasses.field(metadata={"static": True})
    _implementation: str = dataclasses.field(metadata={"static": True})
    _pool_size: int = dataclasses.field(metadata={"static": True})


def decode(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike | RawDecay | None = None,
    beta: ArrayLike | None = None,
    *,
    read_key: ArrayLike | None = None,
    state: ArrayLike,
    slots: ArrayLike | None = None,
    write_slots: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    qk_l2norm: bool = False,
    state_layout: str = "kv",
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """`linear_attention` token by token, for N sequences whose states lie in a pool.

    Several sequences may read one slot, but a slot that one sequence writes must be touched by no other. A negative
    slot reads as zeros and is never written. A masked token, and so an empty sequence, writes nothing.

    Args:
        q, k, v, g, beta, read_key, mask, cu_seqlens, scale, qk_l2norm: as in `linear_attention`; beta may be
            [B,T,HV,V]. N is B, or the number of documents in `cu_seqlens`.
        state: the pool, [slots,HV,K,V] in float32 or bfloat16. Donated to `jax.jit`, it is updated in place.
        slots: [N], the slot that each sequence reads. Defaults to 0…N−1.
        write_slots: [N], where the final states go; defaults to `slots`. Or [N,longest sequence]: the state after
            token t of sequence n goes to `write_slots[n,t]`.
        state_layout: "kv", or "vk" for a pool of shape [slots,HV,V,K].
        implementation: "reference", "xla", "triton" or "mosaic"; None picks the fastest.

    Returns:
        The output, with `v`'s shape and dtype, and the pool.

    Example:
        >>> one = jnp.ones((1, 1, 1, 1))
        >>> o, pool = ll.decode(one, one, one, state=jnp.full((3, 1, 1, 1), 5.0), slots=[2], write_slots=[0])
        >>> pool.ravel().tolist()
        [6.0, 5.0, 5.0]
    """
    x = _with_pool(checked_operands(q, k, v, g, beta, read_key), "state", state, state_layout)
    refuse_growth(g, mask, cu_seqlens)
    sequences = _checked_sequences(x, slots, write_slots, mask, cu_seqlens, write_ranks=(1, 2))
    tokens = known_tokens(x.q.shape[:2], mask, cu_seqlens)
    refusals = [bad_packing(None, x.q.shape[1], mask, cu_seqlens)]
    if sequences.writes is not None and sequences.writes.ndim == 2:
        longest = x.q.shape[1] if cu_seqlens is None else 0 if tokens is None else tokens.longest
        if (columns := sequences.writes.shape[1]) < max(longest, min(x.q.shape[1], 1)):
            raise ValueError(f"write_slots needs a column for each of {max(longest, 1)} tokens, got {columns}")
        if tokens is None and sequences.packing.boundaries is not None:
            refusals.append(jnp.diff(jnp.asarray(cu_seqlens)) > columns)
    if not check_conflicts(slots, write_slots, tokens):
        refusals.append(traced_conflicts(sequences, x.q.shape[:2], None, jnp.shape(x.state)[0]))  # type: ignore[arg-type]
    x = _spoiled(x, sequences, any_of(*refusals))
    static_scale, traced_scale = split_scale(scale, x.q.shape[3])
    options = PoolOptions(static_scale, bool(qk_l2norm), state_layout == "vk")
    o, pool = run(x, sequences, None, None, options, choose(x, implementation))
    return _finished(o, traced_scale, v), pool


def verify(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike | RawDecay | None = None,
    beta: ArrayLike | None = None,
    *,
    read_key: ArrayLike | None = None,
    state: ArrayLike,
    slots: ArrayLike | None = None,
    write_slots: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    qk_l2norm: bool = False,
    state_layout: str = "kv",
    implementation: str | None = None,
) -> tuple[Array, Draft]:
    """The outputs of `decode`, to the bit, without writing a state; and a `Draft` for `commit`.

    The arguments are those of `decode`. `write_slots` [N] says where `commit` will write.

    Example:
        >>> ones, pool = jnp.ones((1, 3, 1, 1)), jnp.zeros((1, 1, 1, 1))
        >>> o, draft = ll.verify(ones, ones, ones, state=pool)
        >>> o.ravel().tolist(), ll.commit(pool, draft, [2]).item()
        ([1.0, 2.0, 3.0], 2.0)
    """
    x = _with_pool(checked_operands(q, k, v, g, beta, read_key), "state", state, state_layout)
    refuse_growth(g, mask, cu_seqlens)
    sequences = _checked_sequences(x, slots, write_slots, mask, cu_seqlens, write_ranks=(1,))
    x = _spoiled(x, sequences, bad_packing(None, x.q.shape[1], mask, cu_seqlens))
    static_scale, traced_scale = split_scale(scale, x.q.shape[3])
    options, name = PoolOptions(static_scale, bool(qk_l2norm), state_layout == "vk"), choose(x, implementation)
    o, _ = run(x, sequences, None, None, dataclasses.replace(options, writes=False), name)
    assert x.state is not None
    draft = Draft(x._replace(q=None, state=None), sequences, options, name, x.state.shape[0])  # type: ignore[arg-type]
    return _finished(o, traced_scale, v), draft


def commit(pool: ArrayLike, draft: Draft, num_accepted: ArrayLike) -> Array:
    """Advance each verified sequence by its first `num_accepted` [N] tokens, masked ones counted, and return the pool.

    The slots that `verify` read must not have changed since. A sequence that accepts no token writes nothing.
    """
    if not isinstance(draft, Draft):
        raise TypeError(f"draft must be the Draft that verify returned, got {type(draft).__name__}")
    tokens, (packing, reads, writes) = draft._tokens, draft._sequences
    x = _with_pool(tokens._replace(q=tokens.k), "pool", pool, "vk" if draft._options.transposed else "kv")
    assert x.state is not None
    if x.state.shape[0] != draft._pool_size:
        raise ValueError(f"pool must have the {draft._pool_size} slots that verify saw, got {x.state.shape[0]}")
    batch, length = x.k.shape[:2]
    accepted, refused = accepted_counts(num_accepted, {"N": (packing.num_states(batch),)}, length)
    verified, counts = known_tokens((batch, length), packing.valid, packing.boundaries), concrete(num_accepted)
    if not check_conflicts(reads, writes, None if verified is None or counts is None else verified.before(counts)):
        refused = any_of(refused, traced_conflicts(draft._sequences, (batch, length), accepted, draft._pool_size))
    x = _spoiled(x, draft._sequences, refused)
    options = dataclasses.replace(draft._options, outputs=False)
    return run(x, draft._sequences, None, accepted, options, draft._implementation)[1]


def _with_pool(x: Operands, name: str, value: ArrayLike, layout: str) -> Operands:
    if layout not in ("kv", "vk"):
        raise ValueError(f"state_layout must be 'kv' or 'vk', got {layout!r}")
    pool = float_array(name, value)
    if pool.dtype == jnp.float16:
        raise TypeError(f"{name} must be float32 or bfloat16, got float16")
    axes, sizes = f"slots,HV,{layout[0].upper()},{layout[1].upper()}", {"k": x.k.shape[3], "v": x.v.shape[3]}
    check_rank(name, pool, axes)
    check_shape(name, pool, {axes: (pool.shape[0], x.v.shape[2], sizes[layout[0]], sizes[layout[1]])})
    if pool.shape[0] == 0 and x.v.shape[0] != 0:
        raise ValueError(f"{name} needs at least one slot, got shape {list(pool.shape)}")
    return x._replace(state=pool)


def _checked_sequences(
    x: Operands, slots: Any, write_slots: Any, mask: Any, cu_seqlens: Any, write_ranks: tuple[int, ...]
) -> Sequences:
    assert x.state is not None
    packing = describe_packing(x.q.shape[0], x.q.shape[1], mask, None, cu_seqlens)
    count, pool_size = packing.num_states(x.q.shape[0]), x.state.shape[0]
    if slots is None and count > pool_size:
        raise ValueError(f"state has {pool_size} slots, too few for {count} sequences: pass slots, or a larger pool")
    reads = checked_slots("slots", slots, count, pool_size, (1,))
    return Sequences(packing, reads, checked_slots("write_slots", write_slots, count, pool_size, write_ranks))


def _spoiled(x: Operands, sequences: Sequences, refused: Refusal) -> Operands:
    """With NaN in the values of the refused sequences, whence it reaches their outputs and the states they write."""
    if refused is not None and refused.ndim and (documents := sequences.packing.documents) is not None:
        refused = refused[documents]
    return x._replace(v=spoiled(x.v, refused))


def _finished(o: Array, traced_scale: Array | None, v: ArrayLike) -> Array:
    dtype = jax.dtypes.canonicalize_dtype(getattr(v, "dtype", o.dtype))
    if traced_scale is not None:
        o = o.astype(accumulator_dtype(o)) * traced_scale.astype(accumulator_dtype(o))
    return o.astype(dtype)
