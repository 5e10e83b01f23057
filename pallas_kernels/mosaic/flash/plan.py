"""How a pass fits the registers and the shared memory.

All three passes have one form. A warpgroup keeps 64 resident tokens of one side, queries or keys, and for each block
of the other side takes products over the channels, turns them into weights, and adds the weights times streamed tiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp

from lax_linear.pallas_kernels.flash.splitting import Splitting
from lax_linear.pallas_kernels.mosaic.launch import TILE, interpreted, plgpu
from lax_linear.pallas_kernels.mosaic.tiles.generation import before_hopper
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray
from lax_linear.pallas_kernels.target import current_target

MOST_SUMS = 4  # tiles of float32 in a warpgroup's registers
_TILE_BYTES, _STATISTICS_BYTES = 2 * TILE * TILE, 2 * TILE * 4
_REDUCTION_BYTES, _BARRIER_BYTES = 2048, 1024


@dataclass(frozen=True)
class Schedule:
    """The most that a pass takes, if it fits."""

    warpgroups: int  # of a block; they share the streamed tiles, whose traffic would otherwise bound the pass
    stages: int
    registers: int = 192  # for tiles; the resident ones stay there if so many are enough


@dataclass(frozen=True)
class Tuning(Splitting):
    forward: Schedule = Schedule(2, 4)
    query_gradients: Schedule = Schedule(2, 4)
    key_gradients: Schedule = Schedule(2, 4)


TUNING = Tuning()


class Tile(NamedTuple):
    """64 channels of a head."""

    resident: bool
    array: int  # among those of its side
    number: int


Products = Sequence[Sequence[tuple[Tile, Tile]]]  # each a sum of resident tiles times streamed ones, transposed


class Part(NamedTuple):
    """What one block computes. A wide head takes several, each of which finds the weights anew."""

    products: Products
    summed: Sequence[Tile]  # what the weights multiply, one for each tile of the result

    @property
    def resident(self) -> list[Tile]:
        return list(dict.fromkeys(tile for product in self.products for tile, _ in product))

    @property
    def streamed(self) -> list[Tile]:
        return list(dict.fromkeys([*(tile for product in self.products for _, tile in product), *self.summed]))


@dataclass(frozen=True)
class Plan:
    parts: list[Part]
    warpgroups: int
    stages: int
    registers: int
    # Whether the resident tiles stay, and a stage holds a whole step. If not, all pass through four at a time.
    whole: bool
    statistics: bool  # whether each streamed query brings its logsumexp and Σ o·do

    @staticmethod
    def fitted(parts: list[Part], most: Schedule, tokens: int, *, statistics: bool = False) -> "Plan":
        """The first that fits, from the fastest down."""
        groups, stages = range(min(most.warpgroups, -(-tokens // TILE)), 0, -1), range(most.stages, 1, -1)
        shapes = [(w, s, True) for w in groups for s in stages] + [(1, s, False) for s in stages]
        plans = (Plan(parts, w, s, most.registers, whole, statistics) for w, s, whole in shapes)
        return next(plan for plan in plans if plan.bytes <= current_target().shared_memory)

    @property
    def tokens(self) -> int:
        """The resident ones of a block."""
        return self.warpgroups * TILE

    @property
    def tma(self) -> bool:
        return self.whole and not before_hopper()

    @property
    def kept(self) -> int:
        """A warpgroup's own tiles, through which the results leave in the end."""
        return max(len(part.resident) for part in self.parts) if self.whole else 1

    @property
    def stage(self) -> int:
        return max(len(part.streamed) for part in self.parts) if self.whole else MOST_SUMS

    @property
    def bytes(self) -> int:
        ring = self.stages * (self.stage * _TILE_BYTES + self.statistics * _STATISTICS_BYTES)
        others = (self.warpgroups == 1) * _REDUCTION_BYTES + self.tma * _BARRIER_BYTES
        return self.warpgroups * self.kept * _TILE_BYTES + ring + others

    def in_registers(self, part: Part) -> bool:
        return 32 * (len(part.summed) + len(part.products)) + 16 * len(part.resident) <= self.registers

    def shared(self, dtype: Any) -> dict[str, Any]:
        several = self.warpgroups > 1

        def barriers(needed: bool, arrivals: int, count: int) -> Any:
            return plgpu.Barrier(num_arrivals=arrivals, num_barriers=count) if needed else None

        return {
            "kept": TileArray((self.warpgroups, self.kept), dtype),
            "ring": TileArray((self.stages, self.stage), dtype),
            "statistics": plgpu.SMEM((self.stages, 2 * TILE), jnp.float32) if self.statistics else None,
            "ready": barriers(self.tma, self.stage + self.statistics, self.stages),
            "free": barriers(self.tma and several, self.warpgroups, self.stages),
            "together": barriers(several and interpreted(), self.warpgroups, 1),
        }


def tiles_of(resident: bool, widths: Sequence[int]) -> list[list[Tile]]:
    """For each array of a side."""
    return [[Tile(resident, array, n) for n in range(width // TILE)] for array, width in enumerate(widths)]


def cut(summed: Sequence[Tile]) -> list[Sequence[Tile]]:
    """Into the fewest parts, of nearly equal sizes."""
    size = -(-len(summed) // -(-len(summed) // MOST_SUMS))
    return [summed[first : first + size] for first in range(0, len(summed), size)]
