"""Check which slots of a pool a call reads and writes, and turn them into `Routes`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from lax_linear._ops.checks import check_shape, concrete, int_array
from lax_linear.pallas_kernels.decoding import Routes
from lax_linear.pallas_kernels.packing import Packing


class Sequences(NamedTuple):
    """A call's N sequences. None stands for the default slots."""

    packing: Packing
    reads: Array | None = None  # [N]
    writes: Array | None = None  # [N], or [N,longest] for a snapshot after each token


def checked_slots(name: str, value: ArrayLike | None, count: int, pool_size: int, ranks: tuple[int, ...]) -> Any:
    if value is None:
        return None
    slots = int_array(name, value)
    allowed = {"N": (count,), "N,longest sequence": (count, slots.shape[-1] if slots.ndim == 2 else 1)}
    check_shape(name, slots, {axes: shape for axes, shape in allowed.items() if len(shape) in ranks})
    if (known := concrete(value)) is not None and known.max(initial=0) >= max(pool_size, 1):
        raise ValueError(f"{name} must be below the pool's {pool_size} slots, or negative for none, got {known.max()}")
    return slots.astype(jnp.int32)


def known_tokens(shape: tuple[int, ...], mask: Any, cu_seqlens: Any) -> np.ndarray | None:
    """[N,longest] bool: which tokens each sequence has. None when that is traced."""
    if any(map(is_symbolic_dim, shape)):
        return None
    valid = np.ones(shape, bool) if mask is None else concrete(mask)
    boundaries = None if cu_seqlens is None else concrete(cu_seqlens)
    if valid is None or cu_seqlens is None:
        return None if valid is None else valid != 0
    if boundaries is None:
        return None
    boundaries = boundaries.astype(np.int64)
    token = boundaries[:-1, None] + np.arange(np.diff(boundaries).max())
    return (token < boundaries[1:, None]) & (valid[0, np.minimum(token, shape[1] - 1)] != 0)


def check_conflicts(reads: Any, writes: Any, tokens: np.ndarray | None) -> None:
    """Refuse a slot that one sequence writes and another touches, where all of that is known."""
    if tokens is None or (reads is None and writes is None):
        return
    sources = np.arange(len(tokens)) if reads is None else concrete(reads)
    targets = sources if writes is None else concrete(writes)
    if sources is None or targets is None:
        return
    active = np.flatnonzero(tokens.any(1))
    writer: dict[Any, Any] = {}
    written = [(n, targets[n, : tokens.shape[1]][tokens[n]] if targets.ndim == 2 else [targets[n]]) for n in active]
    for verb, uses in (("writes", written), ("reads", [(n, [sources[n]]) for n in active])):
        for n, slots in uses:
            for slot in slots:
                other = writer.setdefault(slot, n) if verb == "writes" else writer.get(slot, n)
                if slot >= 0 and other != n:
                    raise ValueError(
                        f"sequence {other} writes slot {slot}, which sequence {n} {verb} in the same call: "
                        "give each its own write_slots"
                    )


def plan_routes(sequences: Sequences, shape: tuple[int, ...], accepted: Array | None) -> Routes:
    """The routes for tokens of `shape` = (B, T), each sequence cut after its `accepted` [N] ≤ T tokens."""
    packing, valid = sequences.packing, None
    starts, counts = None, accepted
    if packing.boundaries is not None:
        starts, lengths = packing.boundaries[:-1], jnp.diff(packing.boundaries)
        counts = lengths if accepted is None else jnp.clip(accepted, 0, lengths)
    if packing.valid is not None:
        valid, token = packing.valid.ravel(), lax.broadcasted_iota(jnp.int32, shape, 1)
        if starts is None or packing.documents is None:
            kept = packing.valid if accepted is None else packing.valid & (token < accepted[:, None])
            counts = jnp.where(kept, token + 1, 0).max(1)
        else:
            owner = packing.documents[0]
            place = token[0] - starts[owner]
            kept = valid if accepted is None else valid & (place < accepted[owner])
            counts = jnp.zeros_like(starts).at[owner].max(jnp.where(kept, place + 1, 0))
    routes = Routes(starts, counts, sequences.reads, valid, sequences.writes)
    return jax.tree.map(lambda a: jnp.asarray(a, jnp.int32), routes)
