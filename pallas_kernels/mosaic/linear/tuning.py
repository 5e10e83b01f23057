"""The sizes that the kernels are tuned with, for an H100. A tile is 64×64."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    room_for_tiles: int = 27  # in a block's shared memory, beside three slots of vectors
    part_tiles: int = 2  # the most key or value tiles whose gradients one block takes; one consumer for each
    state_tiles: int = 4  # the most key tiles of a state that a warpgroup's registers hold
    most_scans_inverted_ahead: int = 48  # without l2 norms
    ring_slots: int = 3  # through which a large K streams
    least_slots: int = 4  # of a ring of single tiles, on the other GPUs
    most_slots: int = 8


TUNING = Tuning()
