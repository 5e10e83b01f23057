"""Rotary positions whose angles are running sums of the data."""

import math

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


def rotated(x: Array, angles: Array, interleaved: bool) -> Array:
    """[B,T,R,H,K] to [B,T,R,HV,K], for angles [B,T,HV,A]."""
    x, count, half = jnp.repeat(x, angles.shape[2] // x.shape[3], 3), angles.shape[3], x.shape[4] // 2
    cos, sin = (f(angles)[:, :, None] for f in (jnp.cos, jnp.sin))

    def turn(a: Array, b: Array) -> list[Array]:
        a, b = a.astype(angles.dtype), b.astype(angles.dtype)
        return [(a * cos - b * sin).astype(x.dtype), (a * sin + b * cos).astype(x.dtype)]

    if interleaved:
        pairs, rest = jnp.split(x, [2 * count], 4)
        pairs = jnp.stack(turn(*jnp.unstack(pairs.reshape(*x.shape[:4], count, 2), axis=5)), 5)
        return jnp.concatenate([lax.collapse(pairs, 4), rest], 4)
    a, between, b, rest = jnp.split(x, [count, half, half + count], 4)
    a, b = turn(a, b)
    return jnp.concatenate([a, between, b, rest], 4)
