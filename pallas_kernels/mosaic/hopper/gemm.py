"""Hopper's copies and products for the jobs of `gemm.blocks`."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.gemm.blocks import Gemm, Job
from lax_linear.pallas_kernels.mosaic.hopper.pipeline import Stage, pipeline_barriers, rendezvous
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, interpreted, plgpu, warpgroup
from lax_linear.pallas_kernels.mosaic.tiles import fp8, ptx
from lax_linear.pallas_kernels.mosaic.tiles.copies import Copy

_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 40, 232


class WgmmaGemm(Gemm):
    @property
    def warpgroups(self) -> int:
        return self.blocking.consumers + 1

    def shared(self) -> dict[str, Any]:
        b, stage = self.blocking, self._stage
        rows = (b.depth, b.rows) if self.rows_transposed else (b.rows, b.depth)
        slab = (self._width, b.depth) if self.columns_transposed else (b.depth, self._width)
        kind, tiled = (jnp.float8_e4m3fn, False) if self.columns_fp8 else (self.dtype, True)
        return pipeline_barriers([stage], b.consumers) | {
            "rows": _swizzled((b.stages, *rows), self.dtype, True),
            "columns": _swizzled((b.stages, b.columns // self._width, *slab), kind, tiled),
            "results": _swizzled((b.consumers, b.rows, TILE), self.dtype, tiled),
        }

    def run_jobs(
        self, shared: SimpleNamespace, first: Array, stop: Any, stride: int, job: Callable[[Array], Job]
    ) -> None:
        """Jobs `first`, `first + stride`, … below `stop`. Copies run ahead of the products, from job to job too."""
        count = lax.div(stop - first + (stride - 1), jnp.int32(stride))

        def each_job(work: Callable[[SimpleNamespace, Job, Array], None]) -> Array:
            def body(n: Array, done: Array) -> Array:
                current = job(first + n * stride)
                work(shared, current, done)
                return done + current.steps

            return lax.fori_loop(jnp.int32(0), count, body, jnp.int32(0))

        def produce() -> None:
            if self.blocking.consumers > 1:
                plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
            done = each_job(self._copy)
            pl.loop(done, done + self.blocking.stages)(functools.partial(self._stage.reclaim, shared))

        def consume() -> None:
            if self.blocking.consumers > 1:
                plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
            each_job(self._multiply)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup() == self.blocking.consumers, produce, consume)
        rendezvous(shared.finished)

    @property
    def _width(self) -> int:
        """Of the columns in one copy."""
        return fp8.ROW_BYTES if self.columns_fp8 else TILE

    @property
    def _stage(self) -> Stage:
        return Stage("blocks", self.blocking.stages, copies=1 + self.blocking.columns // self._width)

    def _copy(self, shared: SimpleNamespace, job: Job, done: Array) -> None:
        @pl.loop(jnp.int32(0), jnp.int32(job.steps))
        def _step(step: Array) -> None:
            slot, width = self._stage.slot(done + step), self._width
            slabs = range(self.blocking.columns // width)
            copies = [
                Copy(job.columns(step, job.slab(n * width, width), width), shared.columns.at[slot, n]) for n in slabs
            ]
            self._stage.reclaim(shared, done + step)
            self._stage.fill(shared, done + step, [*copies, Copy(job.rows(step), shared.rows.at[slot])], None)

    def _multiply(self, shared: SimpleNamespace, job: Job, done: Array) -> None:
        b = self.blocking
        add_up = self._widened_sums if self.columns_fp8 else self._sums
        totals = pl.run_scoped(lambda *sums: add_up(shared, job, done, sums), *[plgpu.ACC((TILE, b.rows))] * b.slabs)
        for n, total in enumerate(totals):
            column = job.left + (warpgroup() * b.slabs + n) * TILE
            pl.when(column < job.width)(functools.partial(self._store, shared, total, job.result(column)))

    def _store(self, shared: SimpleNamespace, total: Array, destination: Ref) -> None:
        buffer = shared.results.at[warpgroup()]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if interpreted():
            buffer[...] = total.T.astype(self.dtype)
        elif self.columns_fp8:
            offset = warpgroup() * (self.blocking.rows * fp8.ROW_BYTES)
            fp8.store_transposed(ptx.address(shared.results) + offset, total)
        else:
            buffer.transpose((1, 0))[...] = plgpu.layout_cast(total.astype(self.dtype), plgpu.Layout.WGMMA_TRANSPOSED)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(buffer, destination)

    def _sums(self, shared: SimpleNamespace, job: Job, done: Array, sums: tuple[Ref, ...]) -> list[Array]:
        def release(step: Array) -> None:
            pl.when(step >= 0)(lambda: self._stage.release(shared, done + step, committed=not interpreted()))

        @pl.loop(jnp.int32(0), jnp.int32(job.steps))
        def _step(step: Array) -> None:
            self._stage.wait(shared, done + step)
            slot = self._stage.slot(done + step)
            rows = shared.rows.at[slot]
            for n, total in enumerate(sums):
                slab = shared.columns.at[slot, warpgroup() * len(sums) + n]
                plgpu.wgmma(total, _turned(slab, not self.columns_transposed), _turned(rows, not self.rows_transposed))
            plgpu.wgmma_wait(len(sums))
            release(step - 1)

        totals = [total[...] for total in sums]
        release(jnp.int32(job.steps) - 1)
        return totals

    def _widened_sums(self, shared: SimpleNamespace, job: Job, done: Array, sums: tuple[Ref, ...]) -> list[Array]:
        b, scale_at = self.blocking, job.scale
        assert scale_at is not None and len(sums) == 2
        column = job.slab(warpgroup() * fp8.ROW_BYTES, fp8.ROW_BYTES)

        def body(step: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            scale, plain_sums = carry[0], list(carry[1])
            upcoming = scale_at(jnp.minimum(step + 1, job.steps - 1), column)  # early, so that nothing waits for it
            self._stage.wait(shared, done + step)
            slot = self._stage.slot(done + step)
            for start in range(0, b.depth, TILE):
                rows = shared.rows.at[slot, :, pl.ds(start, TILE)]
                for n, total in enumerate(sums):
                    if interpreted():  # which has no product with an operand in registers
                        block = shared.columns[slot, warpgroup(), pl.ds(start, TILE), pl.ds(n * TILE, TILE)]
                        weights = (block.astype(jnp.float32) * scale).astype(self.dtype)
                        plain_sums[n] += weights.astype(jnp.float32).T @ rows[...].astype(jnp.float32).T
                    else:
                        offset = ((slot * b.consumers + warpgroup()) * b.depth + start) * fp8.ROW_BYTES
                        weights = fp8.load_transposed(ptx.address(shared.columns) + offset, n, scale)
                        plgpu.wgmma(total, weights, _turned(rows, True))
            plgpu.wgmma_wait(0)
            self._stage.release(shared, done + step, committed=not interpreted())
            return upcoming, plain_sums

        zeros = [jnp.zeros((TILE, b.rows), jnp.float32)] * 2 if interpreted() else []
        _, plain_sums = lax.fori_loop(jnp.int32(0), jnp.int32(job.steps), body, (scale_at(jnp.int32(0), column), zeros))
        return plain_sums or [total[...] for total in sums]


def _turned(ref: Ref, transposed: bool) -> Ref:
    return ref.transpose((1, 0)) if transposed else ref


def _swizzled(shape: tuple[int, ...], dtype: Any, tiled: bool) -> Any:
    transforms = (*[plgpu.TilingTransform((8, TILE))] * tiled, plgpu.SwizzleTransform(128))
    return plgpu.SMEM(shape, dtype, transforms=() if interpreted() else transforms)
