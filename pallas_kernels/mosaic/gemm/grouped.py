"""The grouped product of a mixture of experts, which reads each expert's weights where they lie.

For the rows X of group g, with its matrix W: Y = X W; dX = dY Wᵀ; dW = Xᵀ dY. Groups are padded to whole tiles, as
in MegaBlocks (Gale et al., 2022, arXiv:2211.15841), so that no token is dropped and no store is masked.
"""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.groups import SCALE_BLOCK, Matrices, RowTiles
from lax_linear.pallas_kernels.mosaic.gemm import jobs
from lax_linear.pallas_kernels.mosaic.gemm.blocks import Gemm, Job
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, unavailable
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from lax_linear.pallas_kernels.target import Target


def unsupported(dtype: Any, matrices: tuple[Matrices, ...], target: Target) -> str | None:
    for values, scales in matrices:
        if dtype != jnp.bfloat16 and (scales is not None or dtype != jnp.float16):
            return f"it takes bfloat16, or without FP8 weights float16, not {jnp.dtype(dtype)}"
        if any(size % (unit := granule(scales is not None)) for size in values.shape[-2:]):
            return f"the sides of a matrix must be multiples of {unit}, got {list(values.shape[-2:])}"
    return unavailable(target, "tensor_cores")


def granule(fp8: bool) -> int:
    return SCALE_BLOCK if fp8 else TILE


def tile_size(mean_group: int) -> int:
    return min(max(pl.next_power_of_2(mean_group), jobs.LEAST_TILE), jobs.MOST_TILE)


def matmul(x: Array, matrices: Matrices, tiles: RowTiles, *, transposed: bool = False) -> Array:
    """Each tile of `x` [R,K] times its group's matrix of [G,K,M], or of [G,M,K] `transposed`."""
    count, depth, width = len(tiles.groups), x.shape[1], matrices.values.shape[1 if transposed else 2]
    fp8 = matrices.scales is not None
    b = jobs.blocking(len(x) // count, depth, fp8)
    across = pl.cdiv(width, b.columns)

    def job(refs: tuple[Ref, Matrices, RowTiles], out: Ref, index: Array) -> Job:
        x, (values, scales), tiles = refs
        # Neighbouring jobs run at the same time, and share their rows or their matrix in the L2 cache.
        tile, left = lax.div(index, jnp.int32(across)), lax.rem(index, jnp.int32(across)) * b.columns
        group, rows = tiles.groups[tile], pl.ds(tile * b.rows, b.rows)

        def columns(step: Array, first: Array, size: int) -> Ref:
            block = pl.ds(step * b.depth, b.depth), pl.ds(first, size)
            return values.at[group, *(block[::-1] if transposed else block)]

        def scale(step: Array, first: Array) -> Array:
            assert scales is not None
            return scales[group, step, lax.div(first, jnp.int32(SCALE_BLOCK))]

        return Job(
            steps=depth // b.depth,
            left=left,
            width=width,
            rows=lambda step: x.at[rows, pl.ds(step * b.depth, b.depth)],
            columns=columns,
            result=lambda first: out.at[rows, pl.ds(first, TILE)],
            scale=scale,
        )

    gemm = Gemm(b, x.dtype, columns_transposed=transposed, columns_fp8=fp8)
    inputs, shape = (x, matrices, tiles), (len(x), width)
    return jobs.launch_jobs("grouped_matmul", gemm, inputs, shape, job, count * across, lambda r: r[2].used[0] * across)


def matrix_gradients(x: Array, dy: Array, tiles: RowTiles, groups: int) -> Array:
    """[groups,K,M]: each group's rows of `x` [R,K], transposed, times those of `dy` [R,M]. Zero for an empty one."""
    count = len(tiles.groups)
    if (tile := len(x) // count) < TILE:  # a step of the product sums 64 rows
        x, dy = (jnp.pad(a.reshape(count, tile, -1), ((0, 0), (0, TILE - tile), (0, 0))) for a in (x, dy))
        x, dy, tile = lax.collapse(x, 0, 2), lax.collapse(dy, 0, 2), TILE
    owns = (tiles.groups == jnp.arange(groups)[:, None]) & (jnp.arange(count) < tiles.used)[None]
    spans = jnp.stack([jnp.argmax(owns, 1), owns.sum(1)], 1).astype(jnp.int32) * (tile // TILE)
    overhangs = x.shape[1] % jobs.MOST_TILE and not on_hopper()  # which only TMA clips
    b = jobs.blocking(TILE if overhangs else min(x.shape[1], jobs.MOST_TILE), TILE, fp8=False)
    down, across = pl.cdiv(x.shape[1], b.rows), pl.cdiv(dy.shape[1], b.columns)

    def job(refs: tuple[Ref, Ref, Ref], out: Ref, index: Array) -> Job:
        x, dy, spans = refs
        group, block = lax.div(index, jnp.int32(down * across)), lax.rem(index, jnp.int32(down * across))
        top, left = lax.div(block, jnp.int32(across)) * b.rows, lax.rem(block, jnp.int32(across)) * b.columns
        start = spans[group, 0]
        return Job(
            steps=spans[group, 1],
            left=left,
            width=dy.shape[1],
            rows=lambda step: x.at[pl.ds((start + step) * TILE, TILE), pl.ds(top, b.rows)],
            columns=lambda step, first, size: dy.at[pl.ds((start + step) * TILE, TILE), pl.ds(first, size)],
            result=lambda first: out.at[group, pl.ds(top, b.rows), pl.ds(first, TILE)],
        )

    gemm, shape = Gemm(b, x.dtype, rows_transposed=True), (groups, x.shape[1], dy.shape[1])
    return jobs.launch_jobs("grouped_matrix_gradients", gemm, (x, dy, spans), shape, job, groups * down * across)
