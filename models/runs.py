"""Where a model's layers repeat."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Run(NamedTuple):
    """`repeats` times a pattern of `period` layers, from layer `start`."""

    start: int
    period: int = 1
    repeats: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.period * self.repeats

    def stacks(self) -> list[range]:
        """For each place in the pattern, the layers that stand there."""
        return [range(first, self.stop, self.period) for first in range(self.start, self.start + self.period)]


def find_runs(layers: Sequence[Any]) -> tuple[Run, ...]:
    """Cover the layers with runs that leave the fewest blocks to compile."""
    count = len(layers)
    kinds = np.array([layers.index(layer) for layer in layers])
    # From each layer on: the fewest blocks, and the run to begin with.
    blocks, first = np.zeros(count + 1, int), {}
    # For each period, how many layers in a row from `start` equal the one that much later.
    periods, matching = np.arange(count), np.zeros(count, int)
    for start in reversed(range(count)):
        rest = count - start
        matching[:rest] = np.where(kinds[start:] == kinds[start], matching[:rest] + 1, 0)
        blocks[start], first[start] = 1 + blocks[start + 1], Run(start)
        for period in np.flatnonzero(matching >= periods)[1:].tolist():
            if period > blocks[start]:
                break
            most = 1 + int(matching[period]) // period
            after = blocks[start + most * period : start + period : -period]
            run = Run(start, period, most - int(after.argmin()))
            if (period + after.min(), -run.repeats) < (blocks[start], -first[start].repeats):
                blocks[start], first[start] = period + after.min(), run
    runs = [first[0]]
    while runs[-1].stop < count:
        runs.append(first[runs[-1].stop])
    return tuple(runs)


def one_by_one(count: int) -> tuple[Run, ...]:
    return tuple(map(Run, range(count)))
