"""A few tokens times one FP8 matrix with a scale per block (DeepSeek-V3, arXiv:2412.19437): Y = X (W ⊙ scales).

The weights are widened on their way into the product, so memory delivers one byte for each.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.groups import SCALE_BLOCK, Matrices
from lax_linear.pallas_kernels.mosaic.gemm import grouped, jobs
from lax_linear.pallas_kernels.mosaic.gemm.blocks import Gemm, Job
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref
from lax_linear.pallas_kernels.target import Target

MOST_ROWS = 1024  # past this, widening the whole matrix first costs less than cuBLAS gains
_STEPS_TO_START_A_JOB = 0.5


def unsupported(x: Any, matrix: Matrices, target: Target) -> str | None:
    if jax.export.is_symbolic_dim(x.size) or x.size == 0 or len(x) > MOST_ROWS:
        return f"it takes 1 to {MOST_ROWS} tokens"
    return grouped.unsupported(x.dtype, (matrix,), target)


def matmul(x: Array, matrix: Matrices) -> Array:
    """`x` [N,K] by `matrix` [K,M]."""
    (count, depth), width = x.shape, matrix.values.shape[1]
    b = jobs.blocking(min(max(pl.next_power_of_2(count), jobs.LEAST_TILE), jobs.MOST_TILE), depth, fp8=True)
    down, across, steps = pl.cdiv(count, b.rows), pl.cdiv(width, b.columns), depth // SCALE_BLOCK
    splits = _splits(down * across, steps, b.resident * jobs.MULTIPROCESSORS, b.rows)

    def job(refs: tuple[Ref, Matrices], out: Ref, index: Array) -> Job:
        x, (values, scales) = refs
        assert scales is not None
        block, top = lax.div(index, jnp.int32(down)), lax.rem(index, jnp.int32(down)) * b.rows
        split, left = lax.div(block, jnp.int32(across)), lax.rem(block, jnp.int32(across)) * b.columns
        start, stop = (lax.div(n * steps, jnp.int32(splits)) for n in (split, split + 1))

        def span(step: Array) -> Any:
            return pl.ds((start + step) * SCALE_BLOCK, SCALE_BLOCK)

        return Job(
            steps=stop - start,
            left=left,
            width=width,
            rows=lambda step: x.at[pl.ds(top, b.rows), span(step)],
            columns=lambda step, first, size: values.at[span(step), pl.ds(first, size)],
            result=lambda first: out.at[split, pl.ds(top, b.rows), pl.ds(first, TILE)],
            scale=lambda step, first: scales[start + step, lax.div(first, jnp.int32(SCALE_BLOCK))],
        )

    padded, gemm = jnp.pad(x, ((0, -count % b.rows), (0, 0))), Gemm(b, x.dtype, columns_fp8=True)
    shape = splits, len(padded), width
    parts = jobs.launch_jobs("fp8_matmul", gemm, (padded, matrix), shape, job, splits * down * across)
    return parts[:, :count].sum(0, jnp.float32).astype(x.dtype)


def _splits(blocks: int, steps: int, at_once: int, rows: int) -> int:
    """Into how many parts to cut the sum, so that the last wave of jobs fills the GPU too."""

    def cost(splits: int) -> float:
        storing = 4 * rows / SCALE_BLOCK  # a partial sum is written and read again, in two bytes
        return pl.cdiv(blocks * splits, at_once) * (pl.cdiv(steps, splits) + _STEPS_TO_START_A_JOB + storing)

    return min(range(1, min(steps, 16) + 1), key=cost)
