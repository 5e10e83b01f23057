"""Kernels written for single threads, which need no tensor cores and so serve every GPU since Turing.

A value is an array whose last axis runs over the block's threads and whose other axes are each thread's registers, so
layouts and the order of sums are explicit. Elementwise JAX functions work on values, and broadcast scalars and missing
leading axes. Anything else goes through this package. Loops and branches take scalars, alike in all threads.
Turing cannot compile `jnp.maximum`, `jnp.minimum` or `jnp.clip` of floats.
"""

from lax_linear.pallas_kernels.mosaic.threads.arithmetic import (
    across_lanes,
    dot,
    exp,
    exp2,
    fma,
    fma_where,
    fold,
    from_lane,
    instruction,
    log2,
    product,
    reciprocal,
    rough_tanh,
    rsqrt,
    sigmoid,
    swap_lanes,
)
from lax_linear.pallas_kernels.mosaic.threads.block import WARP, full, keep_order, launch, synchronize, thread_index
from lax_linear.pallas_kernels.mosaic.threads.memory import Packed, Span, atomic_add, fetch, load, prefetch, store
from lax_linear.pallas_kernels.mosaic.threads.registers import pick, rearranged, spread, stack, unstack

__all__ = [
    "WARP", "Packed", "Span", "across_lanes", "atomic_add", "dot", "exp", "exp2", "fetch", "fma", "fma_where", "fold",
    "from_lane", "full", "instruction", "keep_order", "launch", "load", "log2", "pick", "prefetch", "product",
    "rearranged", "reciprocal", "rough_tanh", "rsqrt", "sigmoid", "spread", "stack", "store", "swap_lanes",
    "synchronize", "thread_index", "unstack",
]  # fmt: skip
