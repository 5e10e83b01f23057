"""Check which slots of a pool a call reads and writes, and turn them into `Routes`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.export import is_symbolic_dim
from jax.typing import ArrayLike

from lax_linear._ops.checks import check_shape, concrete, saturated
from lax_linear._ops.refusal import Refusal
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
    slots = saturated(name, value)
    allowed = {"N": (count,), "N,longest sequence": (count, slots.shape[-1] if slots.ndim == 2 else 1)}
    check_shape(name, slots, {axes: shape for axes, shape in allowed.items() if len(shape) in ranks})
    if (known := concrete(value)) is not None and known.max(initial=0) >= max(pool_size, 1):
        raise ValueError(f"{name} must be below the pool's {pool_size} slots, or negative for none, got {known.max()}")
    return slots


class KnownTokens(NamedTuple):
    """The valid tokens of some sequences, of which the longest has `longest` tokens, masked ones counted."""

    owners: np.ndarray  # each token's sequence
    places: np.ndarray  # and its place in it
    num_sequences: int
    longest: int

    def before(self, ends: np.ndarray) -> "KnownTokens":
        kept = self.places < ends[self.owners]
        return self._replace(owners=self.owners[kept], places=self.places[kept])


def known_tokens(shape: tuple[int, ...], mask: Any, cu_seqlens: Any) -> KnownTokens | None:
    """None when the mask or the boundaries are traced."""
    if any(map(is_symbolic_dim, shape)):
        return None
    valid = np.ones(shape, bool) if mask is None else concrete(mask)
    boundaries = np.arange(shape[0] + 1) * shape[1] if cu_seqlens is None else concrete(cu_seqlens)
    if valid is None or boundaries is None:
        return None
    boundaries = boundaries.astype(np.int64)
    tokens = np.flatnonzero(valid.ravel()[: boundaries[-1]])
    owners = np.searchsorted(boundaries, tokens, "right") - 1
    longest = int(np.diff(boundaries).max(initial=0))
    return KnownTokens(owners, tokens - boundaries[owners], len(boundaries) - 1, longest)


def check_conflicts(reads: Any, writes: Any, tokens: KnownTokens | None) -> bool:
    """Refuse a slot that one sequence writes and another touches. Returns whether enough was known to tell."""
    if reads is None and writes is None:
        return True
    if tokens is None:
        return False
    sources = np.arange(tokens.num_sequences) if reads is None else concrete(reads)
    targets = sources if writes is None else concrete(writes)
    if sources is None or targets is None:
        return False
    active = np.unique(tokens.owners)
    written = (tokens.owners, targets[tokens.owners, tokens.places]) if targets.ndim == 2 else (active, targets[active])
    writer: dict[Any, Any] = {}
    for verb, uses in (("writes", written), ("reads", (active, sources[active]))):
        for n, slot in zip(*uses, strict=True):
            other = writer.setdefault(slot, n) if verb == "writes" else writer.get(slot, n)
            if slot >= 0 and other != n:
                raise ValueError(
                    f"sequence {other} writes slot {slot}, which sequence {n} {verb} in the same call: "
                    "give each its own write_slots"
                )
    return True


def traced_conflicts(sequences: Sequences, shape: tuple[int, ...], accepted: Array | None, pool_size: int) -> Refusal:
    """[N]: the sequences that touch a slot which another writes."""
    count, routes = sequences.packing.num_states(shape[0]), plan_routes(sequences, shape, accepted)
    if count == 1 or 0 in shape:
        return None
    each = jnp.arange(count, dtype=jnp.int32)
    counts = jnp.full_like(each, shape[1]) if routes.counts is None else routes.counts
    sources = each if routes.sources is None else routes.sources
    targets = sources if routes.targets is None else routes.targets
    if targets.ndim == 1:  # Comparing every pair takes one launch.
        written = jnp.where((counts > 0) & (targets < pool_size), targets, -1)[None]
        touches = (written == targets[:, None]) | (written == sources[:, None])
        return (counts > 0) & (touches & (written >= 0) & (each[:, None] != each[None])).any(1)
    place = jnp.arange(targets.shape[1], dtype=jnp.int32)[None]
    writes = place < counts[:, None]
    if routes.valid is not None:
        starts = each * shape[1] if routes.starts is None else routes.starts
        writes &= routes.valid.at[starts[:, None] + place].get(mode="clip") != 0
    written = jnp.where(writes, targets, -1)
    touched = jnp.concatenate([written, sources[:, None]], 1)
    nobody = jnp.full(pool_size, -count, jnp.int32)

    def has_later_writer(names: Array) -> Array:
        last = nobody.at[written].max(names, mode="drop", wrap_negative_indices=False)
        return (last.at[touched].get(mode="fill", fill_value=-count, wrap_negative_indices=False) > names).any(1)

    return (counts > 0) & (has_later_writer(each[:, None]) | has_later_writer(-each[:, None]))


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
