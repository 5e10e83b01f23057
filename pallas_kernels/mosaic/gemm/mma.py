"""The copies and products for the jobs of `blocks`, on GPUs without wgmma. A block is one warpgroup."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.groups import SCALE_BLOCK
from lax_linear.pallas_kernels.mosaic.gemm.blocks import Blocking, Gemm, Job
from lax_linear.pallas_kernels.mosaic.launch import TILE, interpreted, repeat
from lax_linear.pallas_kernels.mosaic.tiles import fp8
from lax_linear.pallas_kernels.mosaic.tiles.copies import Window, copy_out, end_group, start_copy, wait_for_copies
from lax_linear.pallas_kernels.mosaic.tiles.fragments import zeros
from lax_linear.pallas_kernels.mosaic.tiles.matmul import matmul_each
from lax_linear.pallas_kernels.mosaic.tiles.smem import (
    TileArray,
    Tiles,
    commit,
    publish,
    synchronize,
    tile_width,
    tiles_that_fit,
)
from lax_linear.pallas_kernels.records import given
from lax_linear.pallas_kernels.target import current_target

_RESIDENT, _LEAST_STAGES, _MOST_STAGES = 2, 2, 4

Sums = list[list[Array]]  # for each tile of rows, one for each slab


def mma_blocking(rows: int, in_fp8: bool) -> Blocking:
    """A stage is 64 deep, and two slabs in FP8 take one tile."""
    slabs = 2 if in_fp8 or rows >= TILE else 1
    tiles = pl.cdiv(rows, TILE) + (1 if in_fp8 else slabs)
    stages = min(max(tiles_that_fit(current_target(), _RESIDENT) // tiles, _LEAST_STAGES), _MOST_STAGES)
    return Blocking(rows, 1, slabs, SCALE_BLOCK if in_fp8 else TILE, stages, _RESIDENT)


class MmaGemm(Gemm):
    warpgroups = 1

    def shared(self) -> dict[str, Any]:
        b, kind = self.blocking, jnp.float8_e4m3fn if self.columns_fp8 else self.dtype
        return {
            "rows": TileArray((b.stages, pl.cdiv(b.rows, TILE)), self.dtype),
            "columns": TileArray((b.stages, b.columns // tile_width(kind)), kind),
        }

    def run_jobs(
        self, shared: SimpleNamespace, first: Array, stop: Any, stride: int, job: Callable[[Array], Job]
    ) -> None:
        """Jobs `first`, `first + stride`, … below `stop`."""
        count = lax.div(stop - first + (stride - 1), jnp.int32(stride))
        repeat(0, count, lambda n, _: _Job(self, shared, job(first + n * stride)).run())


class _Job:
    """Each of the job's steps is cut into `parts` of 64, which `i` counts."""

    def __init__(self, gemm: Gemm, shared: SimpleNamespace, job: Job) -> None:
        self.gemm, self.blocking, self.shared, self.job = gemm, gemm.blocking, shared, job
        self.parts, self.row_tiles = self.blocking.depth // TILE, shared.rows.array.shape[1]
        self.count, self.few_rows = job.steps * self.parts, self.blocking.rows if self.blocking.rows < TILE else None

    def run(self) -> None:
        b, job = self.blocking, self.job
        synchronize()
        for i in range(b.stages - 1):
            self._start(jnp.int32(i))
        start = [[zeros()] * b.slabs] * self.row_tiles, self._scale(jnp.int32(0))
        sums, _ = repeat(0, self.count, self._add, start)
        for slab in range(b.slabs):
            column = job.left + slab * TILE
            pl.when(column < job.width)(functools.partial(self._store, [total[slab] for total in sums], column))

    def _start(self, i: Array) -> None:
        gemm, job, slot = self.gemm, self.job, lax.rem(i, jnp.int32(self.blocking.stages))
        step, deep = lax.div(i, jnp.int32(self.parts)), lax.rem(i, jnp.int32(self.parts)) * TILE
        width = tile_width(self.shared.columns.array.dtype)

        @pl.when(i < self.count)
        def _unless_past_the_end() -> None:
            for n in range(self.blocking.columns // width):
                slab = job.columns(step, job.slab(n * width, width), width)
                corner = (0, deep) if gemm.columns_transposed else (deep, 0)
                start_copy(Window(slab, *corner), self.shared.columns[slot, n])
            for n in range(self.row_tiles):
                top, left = (deep, n * TILE) if gemm.rows_transposed else (n * TILE, deep)
                start_copy(Window(job.rows(step), top, left, rows=self.few_rows), self.shared.rows[slot, n])

        end_group()

    def _scale(self, i: Array) -> Array | None:
        if not self.gemm.columns_fp8:
            return None
        return given(self.job.scale)(lax.div(jnp.minimum(i, self.count - 1), jnp.int32(self.parts)), self.job.left)

    def _add(self, i: Array, so_far: tuple[Sums, Array | None]) -> tuple[Sums, Array | None]:
        b, slot = self.blocking, lax.rem(i, jnp.int32(self.blocking.stages))
        upcoming = self._scale(i + 1)  # early, so that nothing waits for it
        wait_for_copies(but=b.stages - 2)
        self._start(i + b.stages - 1)
        slabs = [self._slab(self.shared.columns[slot], n, so_far[1]) for n in range(b.slabs)]
        tiles = [self.shared.rows[slot, n] for n in range(self.row_tiles)]
        sums = [
            matmul_each(slabs, rows if self.gemm.rows_transposed else rows.T, onto=onto, columns=min(b.rows, TILE))
            for rows, onto in zip(tiles, so_far[0], strict=True)
        ]
        return sums, upcoming

    def _slab(self, tiles: Tiles, n: int, scale: Array | None) -> Array:
        """In registers, with a row for each of its columns."""
        if scale is None:
            return (tiles[n] if self.gemm.columns_transposed else tiles[n].T).load()
        if interpreted():
            return (tiles[0].plain[:, pl.ds(n * TILE, TILE)].astype(jnp.float32) * scale).astype(self.gemm.dtype).T
        return fp8.load_transposed(tiles[0].address.whole, n, scale)

    def _store(self, sums: list[Array], column: Array) -> None:
        for n, total in enumerate(sums):
            buffer = self.shared.rows[0, n]
            if self.gemm.columns_fp8 and not interpreted():
                fp8.store_transposed(buffer.address.whole, total)
                commit()
            else:
                publish((buffer.T, total))
            copy_out(buffer, Window(self.job.result(column), n * TILE, rows=self.few_rows))
