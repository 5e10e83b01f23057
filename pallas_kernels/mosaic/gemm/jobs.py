"""Launch a product. On Hopper blocks stay on their multiprocessors and take jobs in turn; elsewhere each takes one."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import jax
from jax import Array

from lax_linear.pallas_kernels.groups import SCALE_BLOCK
from lax_linear.pallas_kernels.mosaic.gemm.blocks import Blocking, Gemm, Job
from lax_linear.pallas_kernels.mosaic.gemm.mma import MmaGemm, mma_blocking
from lax_linear.pallas_kernels.mosaic.hopper.gemm import WgmmaGemm
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, interpreted, launch
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper

LEAST_TILE, MOST_TILE = 8, 128  # rows
MULTIPROCESSORS = 132


def blocking(rows: int, depth: int, fp8: bool) -> Blocking:
    """For tiles of `rows` by `depth`. Few rows are bound by memory, and narrow jobs spread them over the whole GPU."""
    if not on_hopper():
        return mma_blocking(rows, fp8)
    if fp8 and rows <= 16:
        return Blocking(rows, consumers=1, slabs=2, depth=SCALE_BLOCK, stages=4, resident=2)
    if fp8:
        return Blocking(rows, consumers=2, slabs=2, depth=SCALE_BLOCK, stages=3 if rows > 32 else 4)
    if rows >= TILE:
        return Blocking(rows, consumers=2, slabs=2, depth=TILE, stages=4)
    return Blocking(rows, consumers=1, slabs=1, depth=TILE if depth % 128 else 128, stages=4, resident=2)


def launch_jobs(
    name: str,
    gemm: Gemm,
    inputs: Any,
    shape: tuple[int, ...],
    job: Callable[[Any, Ref, Array], Job],
    jobs: int,
    needed: Callable[[Any], Array] | None = None,
) -> Array:
    """`job(input_refs, output_ref, index)` for each index below `jobs`, or only below `needed(input_refs)`."""
    runner = (WgmmaGemm if on_hopper() else MmaGemm)(**vars(gemm))
    blocks = min(jobs, 2 if interpreted() else gemm.blocking.resident * MULTIPROCESSORS if on_hopper() else jobs)

    def kernel(refs: Any, out: Ref, shared: SimpleNamespace, block: Array) -> None:
        runner.run_jobs(shared, block, jobs if needed is None else needed(refs), blocks, lambda n: job(refs, out, n))

    result = jax.ShapeDtypeStruct(shape, gemm.dtype)
    return launch(kernel, inputs, result, runner.shared(), name=name, grid=(blocks,), warpgroups=runner.warpgroups)
