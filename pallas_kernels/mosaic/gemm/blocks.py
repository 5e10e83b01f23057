"""A matrix product as a list of jobs, each one block of its result.

A job sums `rows · columns` over its steps, for blocks [R,depth] and [depth,C]. Tensor cores compute the transpose, so
that R, which counts tokens, may be as small as 8. A kernel says only where the blocks lie.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref


class Job(NamedTuple):
    """Where the blocks lie in global memory. Its columns start at `left`, and may overhang the matrix's `width`."""

    steps: Array | int
    left: Array
    width: int
    rows: Callable[[Array], Ref]  # of the step
    columns: Callable[[Array, Any, int], Ref]  # of the step, and a slab's first column and width
    result: Callable[[Any], Ref]  # [R,64], of its first column
    scale: Callable[[Array, Any], Array] | None = None  # of the step and that column, for FP8 columns

    def slab(self, first: Any, size: int) -> Array:
        """Where to read. Mosaic drops the index of an axis with one tile, so no copy may lie outside its array."""
        return jnp.minimum(self.left + first, self.width - size)


@dataclass(frozen=True)
class Blocking:
    rows: int
    consumers: int  # warpgroups
    slabs: int  # of 64 columns for each consumer; FP8 needs 2
    depth: int
    stages: int
    resident: int = 1  # blocks on one multiprocessor

    @property
    def columns(self) -> int:
        return self.consumers * self.slabs * TILE


@dataclass(frozen=True)
class Gemm:
    blocking: Blocking
    dtype: Any
    rows_transposed: bool = False  # stored as [depth,R]
    columns_transposed: bool = False  # stored as [C,depth]
    columns_fp8: bool = False
