"""A warp-specialised loop: one warpgroup, the producer, copies inputs into shared memory while consumers compute."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.launch import Ref, plgpu, repeat, warpgroup
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy
from lax_linear.pallas_kernels.mosaic.tiles.fragments import keep, load_per_row, per_row
from lax_linear.pallas_kernels.mosaic.tiles.smem import Tiles, commit, synchronize

# Per thread, and summed over a block's warpgroups.
_HELPER_REGISTERS, _REGISTERS = 104, 512


class ProducerHooks(NamedTuple):
    """What the producer does besides copying, in the slots of the one stage that is `prepared`."""

    fetch: Callable[[Array], Any]  # into registers, a step early so that it never waits; also one step past the last
    prepare: Callable[[Array, Any], None]  # from what was fetched
    finish: Callable[[Array], None] = lambda step: None  # once the consumers have released the step
    registers: int = 24  # of each of its threads


class Helpers(NamedTuple):
    """Warpgroups with few registers that go through the steps beside the consumers."""

    warpgroups: int
    step: Callable[[Array, Array], None]  # of the step and the helper's index


@dataclass(frozen=True)
class Stage:
    """Buffers that are filled and released together. With two slots, one fills while the other is read."""

    name: str
    slots: int
    copies: int
    prepared: bool = False  # whether `ProducerHooks` write to them too
    # Whether the next step's sources wait in the L2 cache. In a pass that is bound by memory, they get evicted there.
    prefetched: bool = False
    fills: int = 1  # in each step of the loop, with `copies` copies each; the methods' `step` counts fills

    def barriers(self, consumers: int) -> dict[str, Any]:
        return {
            f"{self.name}_ready": plgpu.Barrier(num_arrivals=self.copies + self.prepared, num_barriers=self.slots),
            f"{self.name}_landed": plgpu.Barrier(num_arrivals=self.copies) if self.copies else None,
            f"{self.name}_free": plgpu.Barrier(num_arrivals=consumers, num_barriers=self.slots),
        }

    def slot(self, step: Array) -> Array:
        return lax.rem(step, jnp.int32(self.slots))

    def wait(self, shared: SimpleNamespace, step: Array) -> None:
        plgpu.barrier_wait(self._barrier(shared, "ready", step))

    def release(self, shared: SimpleNamespace, step: Array, *, committed: bool = False) -> None:
        if not committed:
            plgpu.commit_smem()  # orders this warpgroup's reads before the copy that overwrites them
        plgpu.barrier_arrive(self._barrier(shared, "free", step))

    def reclaim(self, shared: SimpleNamespace, step: Array, hooks: ProducerHooks | None = None) -> None:
        """Wait until the slot that `step` fills is free."""

        @pl.when(step >= self.slots)
        def _after_an_earlier_step() -> None:
            plgpu.barrier_wait(self._barrier(shared, "free", step))
            if self.prepared and hooks is not None:
                hooks.finish(step - self.slots)

    def mark_prepared(self, shared: SimpleNamespace, step: Array) -> None:
        plgpu.barrier_arrive(self._barrier(shared, "ready", step))

    def fill(self, shared: SimpleNamespace, step: Array, copies: Sequence[Copy], skipped: "SkippedRows | None") -> None:
        assert len(copies) == self.copies
        ready, landed = self._barrier(shared, "ready", step), getattr(shared, f"{self.name}_landed")

        def directly() -> None:
            for copy in copies:
                copy.start(ready)

        def zeroing_skipped_rows() -> None:
            assert skipped is not None
            for copy in copies:
                copy.start(landed)
            plgpu.barrier_wait(landed)
            skipped.zero([copy.destination for copy in copies if copy.has_skipped_rows])
            for _ in copies:
                plgpu.barrier_arrive(ready)

        if skipped is None or not any(copy.has_skipped_rows for copy in copies):
            directly()
        else:
            lax.cond(skipped.any, zeroing_skipped_rows, directly)

    def _barrier(self, shared: SimpleNamespace, kind: str, step: Array) -> Ref:
        return getattr(shared, f"{self.name}_{kind}").at[self.slot(step)]


class SkippedRows(NamedTuple):
    any: Array
    valid: Ref  # one entry per row

    def zero(self, tiles: Sequence[Tiles]) -> None:
        valid = per_row(load_per_row(self.valid)) > 0
        for tile in tiles:
            tile.store(keep(valid, tile.load()))
        commit()


def pipeline_barriers(stages: Sequence[Stage], consumers: int) -> dict[str, Any]:
    barriers = {"finished": plgpu.Barrier(num_arrivals=consumers + 1)}
    for stage in stages:
        barriers |= stage.barriers(consumers)
    return barriers


def run_pipeline(
    shared: SimpleNamespace,
    steps: Array,
    consumers: int,
    stages: Mapping[Stage, Callable[[Array], Sequence[Copy]]],
    skipped: Callable[[Array], SkippedRows | None],
    hooks: ProducerHooks,
    work: Callable[[], None],
    helpers: Helpers | None = None,
) -> None:
    """The first `consumers` warpgroups run `work`, then come the helpers; the last fills each stage, in order."""
    helping = helpers.warpgroups if helpers else 0
    warpgroups = consumers + helping + 1
    # A launch shares the registers out evenly, and the consumers then take what the others do without.
    spare = _REGISTERS // warpgroups // 8 * 8 * warpgroups - hooks.registers - helping * _HELPER_REGISTERS

    def set_registers(count: int, action: str) -> None:
        if warpgroups > 2:
            plgpu.set_max_registers(count, action=action)

    def fill(step: Array, fetched: Any) -> Any:
        rows, upcoming = skipped(step), hooks.fetch(step + 1)
        for stage, copies in stages.items():
            pending = copies(step)
            for n in range(stage.fills):
                stage.reclaim(shared, step * stage.fills + n, hooks)
                stage.fill(shared, step * stage.fills + n, pending[n * stage.copies : (n + 1) * stage.copies], rows)
            if stage.prepared:
                synchronize()  # `finish` has read the slot
                hooks.prepare(step, fetched)
                stage.mark_prepared(shared, step)

        @pl.when(step + 1 < steps)
        def _prefetch_what_has_no_slot_yet() -> None:
            for stage, copies in stages.items():
                for copy in copies(step + 1) if stage.prefetched else ():
                    copy.prefetch()

        return upcoming

    def drain(stage: Stage, step: Array, _: None) -> None:
        stage.reclaim(shared, step, hooks)

    def produce() -> None:
        set_registers(hooks.registers, "decrease")
        repeat(0, steps, fill, hooks.fetch(jnp.int32(0)))
        for stage in stages:
            repeat(steps * stage.fills, steps * stage.fills + stage.slots, functools.partial(drain, stage))

    def consume() -> None:
        set_registers(min(240, spare // consumers // 8 * 8), "increase")
        work()
        plgpu.wait_smem_to_gmem(0)

    def assist() -> None:
        assert helpers is not None
        set_registers(_HELPER_REGISTERS, "decrease")
        repeat(0, steps, lambda step, _: helpers.step(step, warpgroup() - consumers))
        plgpu.wait_smem_to_gmem(0)

    def compute() -> None:
        lax.cond(warpgroup() < consumers, consume, assist) if helping else consume()

    lax.cond(warpgroup() == warpgroups - 1, produce, compute)
    rendezvous(shared.finished)  # a warpgroup that exits early can fault the others


def rendezvous(barrier: Ref) -> None:
    plgpu.barrier_arrive(barrier)
    plgpu.barrier_wait(barrier)
