"""The sizes that the decoding kernels are tuned with."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Schedule:
    """A block of the fused step. Rows are those of the state, for each warp."""

    warps: int
    loaded_rows: int  # in registers at once
    requested_rows: int  # from memory at the start: those that are not loaded go to the L2 cache
    reads_unfilled: bool  # loads all held updates, so as not to wait for their count
    folded_rows: int = 8


@dataclass(frozen=True)
class Tuning:
    thread_keys: int = 16  # `tokens`: the most key channels of a state that a thread holds, by four value channels
    few_blocks: int = 132  # up to so many, a step's time is that of one block; beyond, that of the bytes
    few: Schedule = Schedule(warps=8, loaded_rows=16, requested_rows=16, reads_unfilled=True)
    many: Schedule = Schedule(warps=4, loaded_rows=32, requested_rows=32, reads_unfilled=False)


TUNING = Tuning()
