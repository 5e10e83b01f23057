"""How sequences are cut into runs, each of which one program takes a block of channels through, a chunk at a time."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from lax_linear.pallas_kernels.packing import Packing

CHANNELS, MOST_STATES = 32, 16  # of a program


@dataclass(frozen=True)
class Cutting:
    chunk: int  # tokens between saved states
    programs: int  # rows are cut into pieces until there are this many, which costs one more, lighter pass
    shortest_run: int = 64
    most_pieces: int = 64


class Runs(NamedTuple):
    """Sequences or their pieces, [sequences·pieces]. Chunk i of a run has slot `slot + i` in arrays per chunk."""

    row: Array
    start: Array
    stop: Array
    slot: Array


def count_slots(packing: Packing, batch: int, length: int, chunk: int) -> int:
    return batch * -(-length // chunk) if packing.boundaries is None else length // chunk + packing.num_states(batch)


def cut_runs(packing: Packing, shape: tuple[int, ...], cutting: Cutting) -> Runs:
    (batch, length, channels), chunk = shape, cutting.chunk
    if packing.boundaries is not None:
        start, stop = packing.boundaries[:-1], packing.boundaries[1:]
        return Runs(jnp.zeros_like(start), start, stop, start // chunk + jnp.arange(start.size, dtype=jnp.int32))
    chunks = -(-length // chunk)
    wanted = min(cutting.programs // (batch * -(-channels // CHANNELS)), cutting.most_pieces)
    pieces = max(1, min(wanted, length // cutting.shortest_run))
    each = -(-chunks // pieces)
    row, first = (a.ravel() for a in np.meshgrid(np.arange(batch), np.arange(0, chunks, each), indexing="ij"))
    table = row, first * chunk, np.minimum((first + each) * chunk, length), row * chunks + first
    return Runs(*(jnp.asarray(column, jnp.int32) for column in table))


def flags(packing: Packing, batch: int, length: int) -> list[Array | None]:
    """[B,T] int32, or None if not needed: which tokens are valid, and at which the state resets."""
    resets = packing.documents is not None and packing.boundaries is None
    both = packing.valid, packing.starts(batch, length) if resets else None
    return [None if flag is None else flag.astype(jnp.int32) for flag in both]


def per_token(per_slot: Array, shape: tuple[int, ...], packing: Packing, runs: Runs) -> Array:
    """[2,B,T,N] from [2,slots,chunk,16]."""
    (batch, length, size), chunk = shape, per_slot.shape[2]
    rows = per_slot.reshape(2, batch, -1, MOST_STATES)
    if packing.boundaries is None:
        return rows[:, :, :length, :size]
    assert packing.documents is not None
    first = (runs.slot * chunk - runs.start)[packing.documents[0]]
    return rows[:, :, first + jnp.arange(length, dtype=jnp.int32), :size]
