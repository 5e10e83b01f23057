"""The stages of shared memory that a block's warpgroups fill ahead and read together."""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic import threads
from lax_linear.pallas_kernels.mosaic.flash.plan import Plan
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, interpreted, plgpu, warpgroup
from lax_linear.pallas_kernels.mosaic.tiles.copies import Window, end_group, start_copy, wait_for_copies
from lax_linear.pallas_kernels.mosaic.tiles.smem import synchronize


class Fill(NamedTuple):
    """What one stage is to hold."""

    windows: Sequence[Window]
    statistics: Ref | None


class Ring:
    """Every thread copies a share by `cp.async`, and the warpgroups keep in step.

    `fill(step, n)` is the n-th of a step's `fills`.
    """

    def __init__(
        self, plan: Plan, shared: SimpleNamespace, steps: Array, fills: int, fill: Callable[[Array, int], Fill]
    ) -> None:
        self.plan, self.shared, self.steps, self.fills, self.fill = plan, shared, steps, fills, fill

    def open(self) -> None:
        """Start the first fills, and wait for the copies that were started before."""
        end_group()
        for n in range(self.plan.stages - 1):
            self._start(jnp.int32(0), n)
        wait_for_copies(but=self.plan.stages - 1)

    def take(self, step: Array, n: int) -> Array:
        """The slot of a fill, which may be read until the next is taken or the step is released."""
        wait_for_copies(but=self.plan.stages - 2)
        self.meet()
        self._start(step, n + self.plan.stages - 1)
        return self._slot(step * self.fills + n)

    def release(self, step: Array) -> None:
        pass

    def meet(self) -> None:
        if self.plan.warpgroups > 1 and interpreted():
            plgpu.barrier_arrive(self.shared.together)
            plgpu.barrier_wait(self.shared.together)
        elif self.plan.warpgroups > 1:
            threads.synchronize()

    def _slot(self, position: Array) -> Array:
        return lax.rem(position, jnp.int32(self.plan.stages))

    def _copies(self, step: Array, n: int) -> list[tuple[Any, Any]]:
        (windows, statistics), slot = self.fill(step, n), self._slot(step * self.fills + n)
        tiles = [(window, self.shared.ring[slot, i]) for i, window in enumerate(windows)]
        return tiles + ([] if statistics is None else [(statistics, self.shared.statistics.at[slot])])

    def _start(self, step: Array, n: int) -> None:
        step, n, count = step + n // self.fills, n % self.fills, self.plan.warpgroups
        for share in range(count):

            @pl.when((step < self.steps) & (warpgroup() == share))
            def _own_share(share: int = share) -> None:
                for copy in self._copies(step, n)[share::count]:
                    start_copy(*copy)

        end_group()


class TmaRing(Ring):
    """The warpgroups take turns to fill a stage, which holds a whole step.

    One may run a step ahead, so that its softmax overlaps another's products.
    """

    def open(self) -> None:
        end_group()
        pl.loop(jnp.int32(0), jnp.int32(self._ahead))(self._refill)
        wait_for_copies()

    def take(self, step: Array, n: int) -> Array:
        plgpu.barrier_wait(self.shared.ready.at[self._slot(step)])
        return self._slot(step)

    def release(self, step: Array) -> None:
        if interpreted():  # a GPU needs no fence between reads that have ended and the copy that overwrites them
            plgpu.commit_smem()
        if self.plan.warpgroups > 1:
            pl.when(step + self.plan.stages < self.steps)(lambda: plgpu.barrier_arrive(self._free(step)))
        else:
            synchronize()
        self._refill(step + self._ahead)

    @property
    def _ahead(self) -> int:
        return self.plan.stages - (self.plan.warpgroups > 1 and self.plan.stages > 2)

    def _free(self, step: Array) -> Ref:
        return self.shared.free.at[self._slot(step)]

    def _refill(self, step: Array) -> None:
        # A slot is always one warpgroup's, as whoever waits on a barrier must see each of its phases.
        @pl.when((step < self.steps) & (lax.rem(self._slot(step), jnp.int32(self.plan.warpgroups)) == warpgroup()))
        def _own_turn() -> None:
            copies, ready = self._copies(step, 0), self.shared.ready.at[self._slot(step)]
            if self.plan.warpgroups > 1:
                pl.when(step >= self.plan.stages)(lambda: plgpu.barrier_wait(self._free(step)))

            def arrive(done: int) -> None:
                for _ in range(self.plan.stage + self.plan.statistics - done):
                    plgpu.barrier_arrive(ready)

            def by_tma() -> None:
                for source, destination in copies:
                    whole = (_slice(source), destination.plain) if isinstance(source, Window) else (source, destination)
                    plgpu.copy_gmem_to_smem(*whole, ready)
                arrive(len(copies))

            def masked() -> None:
                for copy in copies:
                    start_copy(*copy)
                end_group()
                wait_for_copies()
                plgpu.commit_smem()  # TMA will overwrite these tiles
                arrive(0)

            window = copies[0][0]
            if window.matrix.shape[0] < TILE:
                masked()
            elif window.row_bits is not None:
                lax.cond(window.row_bits[0] & window.row_bits[1] == -1, by_tma, masked)
            elif window.rows is not None:
                lax.cond(window.rows >= TILE, by_tma, masked)
            else:
                by_tma()


def _slice(window: Window) -> Ref:
    return window.matrix.at[pl.ds(window.row, TILE), pl.ds(window.column, TILE)]
