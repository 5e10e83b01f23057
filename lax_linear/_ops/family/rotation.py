"""Rotary positions whose angles are running sums of the data."""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lax_linear._ops.checks import at_most
from lax_linear._ops.family.documents import at_ends, openings, scan_documents
from lax_linear._ops.scans.recurrence import choose
from lax_linear._ops.sharding.sequence import Piece, scan_in_pieces
from lax_linear.pallas_kernels.chunks import CHUNK
from lax_linear.pallas_kernels.packing import Packing


def angles_so_far(steps: Array, initial: Array, packing: Packing, piece: Piece | None) -> tuple[Array, Array]:
    """Each document's running sum of `steps` [B,T,H,A], and its last."""

    def run(initial: Array) -> tuple[Array, Array]:
        opens, start = openings(packing, initial, *steps.shape[:2])
        sums = _running_sums(opens, _wrapped(choose(opens, start, 0.0) + steps))
        return sums, at_ends(packing, sums, initial)

    return run(initial) if piece is None else scan_in_pieces(piece, run, initial, lambda angle, _: angle, None)


def _wrapped(angle: Array) -> Array:
    """Without whole turns, or long sums would lose digits."""
    return angle - math.tau * jnp.round(angle / math.tau)


def _running_sums(opens: Array, steps: Array) -> Array:
    """One product sums each chunk, so that only the chunks' totals take a scan's many passes over memory."""
    batch, length = opens.shape
    if at_most(length, 1):
        return steps
    chunks = (length + CHUNK - 1) // CHUNK

    def in_chunks(a: Array) -> Array:
        padded = jnp.pad(a, [(0, 0), (0, chunks * CHUNK - length), *[(0, 0)] * (a.ndim - 2)])
        return padded.reshape(batch, chunks, CHUNK, *a.shape[2:])

    documents = jnp.cumsum(in_chunks(opens), 2, jnp.int32)
    counted = (documents[..., None] == documents[:, :, None]) & np.tri(CHUNK, dtype=bool)[None, None]
    sums = jnp.einsum("bnij,bnjha->bniha", counted.astype(steps.dtype), in_chunks(steps), precision="highest")
    ends = scan_documents(lambda a, b: _wrapped(a + b), documents[:, :, -1] > 0, sums[:, :, -1])
    starts = jnp.pad(ends, [(0, 0), (1, 0), (0, 0), (0, 0)])[:, :-1, None]
    return _wrapped(lax.collapse(sums + choose(documents == 0, starts, 0.0), 1, 3)[:, :length])


def interleave(x: Array, parts: int) -> Array:
    """The last axis, dealt out from so many equal parts in turn. With `parts` = K/2 it undoes `parts` = 2."""
    return lax.collapse(x.reshape(*x.shape[:-1], parts, x.shape[-1] // parts).mT, -2)


class Pairs(NamedTuple):
    """The channels that turn, along the last axis."""

    number: int
    interleaved: bool

    def of(self, x: Array) -> tuple[Array, Array]:
        if self.interleaved:
            a, b = jnp.unstack(x[..., : 2 * self.number].reshape(*x.shape[:-1], self.number, 2), axis=-1)
            return a, b
        half = x.shape[-1] // 2
        return x[..., : self.number], x[..., half : half + self.number]

    def replaced(self, x: Array, a: Array, b: Array) -> Array:
        a, b, half = a.astype(x.dtype), b.astype(x.dtype), x.shape[-1] // 2
        if self.interleaved:
            return jnp.concatenate([lax.collapse(jnp.stack([a, b], -1), -2), x[..., 2 * self.number :]], -1)
        return jnp.concatenate([a, x[..., self.number : half], b, x[..., half + self.number :]], -1)

    def rotated(self, x: Array, angles: Array) -> Array:
        cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), (part.astype(angles.dtype) for part in self.of(x))
        return self.replaced(x, a * cos - b * sin, a * sin + b * cos)
