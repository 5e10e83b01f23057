"""Small per-token quantities that run along each document, beside the recurrence's state."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear._ops.checks import as_array
from lax_linear._ops.packing import describe_packing, run_ids
from lax_linear._ops.scans.recurrence import choose
from lax_linear._ops.sharding.sequence import count_pieces, of_last_piece, own_part, whole
from lax_linear.pallas_kernels.packing import Packing


class WholeRows(NamedTuple):
    """The tokens of all the devices that a sequence is split over, if it is."""

    axis: Hashable | None
    packing: Packing

    def gather(self, tree: Any) -> Any:
        return tree if self.axis is None else whole(self.axis, tree)

    def own(self, tree: Any) -> Any:
        return tree if self.axis is None else own_part(self.axis, tree)

    def shared(self, x: Array) -> Array:
        """A result that every device has found, typed as the same on all."""
        return x if self.axis is None else of_last_piece(self.axis, x)


def whole_rows(batch: int, length: int, options: dict[str, Any]) -> WholeRows:
    """For `linear_attention`'s options, once their packing has been checked."""
    axis, mask, ids = (options.get(name) for name in ("sequence_axis", "mask", "segment_ids"))
    if axis is not None:
        length *= count_pieces(axis)
        mask = None if mask is None else whole(axis, as_array("mask", mask))
        ids = None if ids is None else whole(axis, run_ids("segment_ids", ids))
    return WholeRows(axis, describe_packing(batch, length, mask, ids, options.get("cu_seqlens")))


def openings(packing: Packing, initial: Array, batch: int, length: int) -> tuple[Array, Array]:
    """[B,T]: whether a token opens a document. [B,T,…]: if so, what that starts from, given `initial` [B or N,…]."""
    first = lax.broadcasted_iota(jnp.int32, (batch, length), 1) == 0
    opens = first | packing.starts(batch, length)
    if packing.boundaries is not None:
        return opens, initial[packing.documents]
    return opens, choose(first, initial[:, None], 0.0)


def scan_documents(join: Callable[[Any, Any], Any], opens: Array, tokens: Any) -> Any:
    """An associative scan along T that begins again where `opens`."""

    def restarting(early: tuple[Array, Any], late: tuple[Array, Any]) -> tuple[Array, Any]:
        return early[0] | late[0], jax.tree.map(lambda a, b: choose(late[0], a, b), late[1], join(early[1], late[1]))

    return lax.associative_scan(restarting, (opens, tokens), axis=1)[1]


def at_ends(packing: Packing, values: Array, empty: Array) -> Array:
    """[B or N,…]: `values` [B,T,…] at the last token of each returned state, or `empty` where it has none."""
    if values.shape[1] == 0:
        return empty
    if packing.boundaries is None:
        return values[:, -1]
    return choose(jnp.diff(packing.boundaries) > 0, values[0, packing.boundaries[1:] - 1], empty)


def following(packing: Packing, x: Array) -> tuple[Array, Array]:
    """`x` [B,T,H] at the next valid token of each token's document, and at the first of each initial state's; or 0."""
    batch, length = x.shape[:2]
    valid, documents, boundaries = packing
    if valid is not None:
        token = lax.broadcasted_iota(jnp.int32, (batch, length), 1)
        ahead = lax.cummin(jnp.where(valid, token, length - 1), 1, reverse=True)
        x = jnp.take_along_axis(packing.keep_valid(x), ahead[..., None], 1)
        x = x if documents is None else choose(jnp.take_along_axis(documents, ahead, 1) == documents, x, 0.0)
    after = jnp.pad(choose(~packing.starts(batch, length), x, 0.0), ((0, 0), (0, 1), (0, 0)))[:, 1:]
    x = jnp.pad(x, ((0, 0), (0, 1), (0, 0)))
    return after, x[:, 0] if boundaries is None else choose(jnp.diff(boundaries) > 0, x[0, boundaries[:-1]], 0.0)


def at_last_valid(rows: WholeRows, x: Array, empty: Array) -> Array:
    """[B or N,…]: this device's `x` [B,T,…] at the last valid token of each returned state, or else `empty`."""
    (batch, length), (valid, _, boundaries) = x.shape[:2], rows.packing
    if length == 0:
        return empty
    total, first = (
        (length, 0) if rows.axis is None else (length * count_pieces(rows.axis), length * lax.axis_index(rows.axis))
    )
    if valid is None:
        last = jnp.full(batch, total - 1, jnp.int32)
    else:
        latest = lax.cummax(jnp.where(valid, lax.broadcasted_iota(jnp.int32, valid.shape, 1), -1), 1)
        last = at_ends(rows.packing, latest, jnp.full(len(empty), -1, jnp.int32))
        last = last if boundaries is None else jnp.where(last >= boundaries[:-1], last, -1)
    place = jnp.clip(last - first, 0, length - 1)
    if boundaries is not None:
        found = x[0, place]
    else:
        found = jnp.take_along_axis(x, jnp.expand_dims(place, range(1, x.ndim)), 1)[:, 0]
    if rows.axis is not None:
        found, last = lax.psum(choose(place == last - first, found, 0.0), rows.axis), rows.shared(last)
    return choose(last >= 0, found.astype(empty.dtype), empty)
