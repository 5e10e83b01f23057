"""Launches and loops on Mosaic GPU, on a GPU or in the CPU interpreter."""

import contextvars
import math
import os
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Literal, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels import compat
from lax_linear.pallas_kernels.launching import grid_indices, run_once
from lax_linear.pallas_kernels.shard_map_compat import unchecked
from lax_linear.pallas_kernels.target import Target, current_target

Ref = Any
# Any GPU from Turing on, for a kernel written with `threads`; `mma`, from Ampere on; or `wgmma`, on Hopper alone.
Needs = Literal["threads", "tensor_cores", "hopper"]

TILE = 64  # every matrix in these kernels is cut into squares of this size
_INTERPRETER_THREADS = 6  # a waiting warpgroup blocks one of XLA's threads, and so does the launch

plgpu: Any = compat.pallas_backend("mosaic_gpu")

# Inside `repeat`, a zero that the compiler cannot see through, on which addresses and masks are made to depend.
# Left alone, it computes hundreds of them before the loop and spills them.
_loop_zero: contextvars.ContextVar[Any] = contextvars.ContextVar("loop_zero", default=0)
# How many `distinct_zero`s this loop's body has taken.
_multiples: contextvars.ContextVar[int | None] = contextvars.ContextVar("multiples", default=0)


def unavailable(target: Target, needs: Needs = "hopper", dtype: Any = None) -> str | None:
    """Why a Mosaic kernel that `needs` this hardware, for operands of `dtype`, cannot run on `target`, if so."""
    if plgpu is None or not compat.MOSAIC_SUPPORTED:
        return f"the Mosaic kernels do not support JAX {jax.__version__}"
    if target.interpreted:
        if needs == "threads" or _cpu_threads() >= _INTERPRETER_THREADS:
            return None
        return (
            f"the interpreter would deadlock on so few threads: set PJRT_NPROC={_INTERPRETER_THREADS} before starting"
        )
    if needs == "hopper":
        return None if target.capability == (9, 0) else f"{target.kind} is not a Hopper GPU"
    if target.capability is None:
        return f"{target.kind} is not a known NVIDIA GPU"
    if target.capability < (7, 5):
        return f"{target.kind} is older than Turing"
    if target.capability < (8, 0) and needs == "tensor_cores":
        return f"{target.kind} is older than Ampere"
    if target.capability < (8, 0) and dtype == jnp.bfloat16:
        return f"{target.kind} has no bfloat16"
    return None


def _cpu_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return int(os.environ.get("PJRT_NPROC") or os.environ.get("NPROC") or cores)


@runtime_checkable
class Buffer(Protocol):
    """Shared memory that a kernel sees through a view of our own."""

    def allocation(self) -> Any: ...

    def view(self, ref: Ref) -> Any: ...


def launch(
    kernel: Callable[..., None],
    inputs: Any,
    outputs: Any,
    shared: dict[str, Any],
    *,
    name: str,
    grid: tuple[int, ...],
    warpgroups: int = 1,
    aliases: dict[int, int] | None = None,
    cluster: int = 1,
) -> Any:
    """Run `kernel(input_refs, output_refs, shared_refs, *block_ids)` over `grid`, whose last axis varies fastest.

    `inputs` is a pytree of arrays and `outputs` one of `jax.ShapeDtypeStruct`. `shared` names the block's shared
    memory and barriers. None is allowed in all three. `aliases` maps input leaves to the output leaves that reuse
    their memory, and the kernel gets one reference for both. An array among the outputs is what that output starts as.
    With a `cluster`, that many blocks share each place in the grid, along the axis "cluster".
    """
    arrays, input_tree = jax.tree.flatten(inputs)
    shapes, output_tree = jax.tree.flatten(outputs)
    sources = {target: source for source, target in (aliases or {}).items()}
    given = len(arrays)
    for leaf, start in enumerate(shapes):
        if isinstance(start, Array):
            sources[leaf] = len(arrays)
            arrays.append(start)
    fresh = [leaf for leaf in range(len(shapes)) if leaf not in sources]
    buffers = {key: spec for key, spec in shared.items() if isinstance(spec, Buffer)}
    allocations = shared | {key: spec.allocation() for key, spec in buffers.items()}

    def body(*refs: Ref, **scratch: Ref) -> None:
        ids = grid_indices(lax.axis_index("block"), grid)
        named = dict.fromkeys(shared) | scratch | {key: spec.view(scratch[key]) for key, spec in buffers.items()}
        outs = jax.tree.unflatten(output_tree, every_output(refs, refs[len(arrays) :]))
        kernel(jax.tree.unflatten(input_tree, refs[:given]), outs, SimpleNamespace(**named), *ids)

    def every_output(operands: Any, results: Sequence[Any]) -> list[Any]:
        return [operands[sources[n]] if n in sources else results[fresh.index(n)] for n in range(len(shapes))]

    # With `jax.new_ref` an effect would escape, which custom derivatives and `vmap` cannot handle.
    @jax.custom_batching.sequential_vmap
    def in_place(*operands: Array) -> list[Array]:
        def run(outs: list[Ref]) -> None:
            written = {source: outs[leaf] for leaf, source in sources.items()}
            results = call(*(written.get(leaf, a) for leaf, a in enumerate(operands)))
            for leaf, result in zip(fresh, results, strict=True):
                outs[leaf][...] = result

        # In a loop XLA would launch on a slice of a stacked array and forget the aliasing: the stack itself would be
        # overwritten, and the result left unwritten.
        reused = lax.optimization_barrier({source: operands[source] for source in sources.values()})
        blank = [jnp.zeros(shapes[n].shape, shapes[n].dtype) for n in fresh]
        return lax.optimization_barrier(pl.run_state(run)(every_output(reused, blank)))

    # With several warpgroups the scratch of reductions across warps would be shared, so those kernels have none.
    params = plgpu.CompilerParams(
        approx_math=True,
        lowering_semantics=plgpu.LoweringSemantics.Lane,
        reduction_scratch_bytes=2048 if warpgroups == 1 else 0,
    )
    call = plgpu.kernel(
        body,
        out_type=[shapes[leaf] for leaf in fresh],
        scratch_types={key: spec for key, spec in allocations.items() if spec is not None},
        compiler_params=params,
        grid=(math.prod(grid),),
        grid_names=("block",),
        **({"cluster": (cluster,), "cluster_names": ("cluster",)} if cluster > 1 else {}),
        num_threads=warpgroups,
        thread_name="warpgroup",
        kernel_name=name,
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpreted() else None,
    )
    return jax.tree.unflatten(output_tree, unchecked(in_place, *arrays) if sources else run_once(call, arrays))


def interpreted() -> bool:
    return current_target().interpreted


def warpgroup() -> Array:
    return lax.axis_index("warpgroup")


def prefetch(source: Ref) -> None:
    """Start bringing `source` into the L2 cache."""
    if not interpreted():
        plgpu.async_prefetch(source)


def loop_zero() -> Any:
    return _loop_zero.get()


def distinct_zero() -> Any:
    """A `loop_zero` that the compiler cannot tell is equal to any other. None in a loop with `few_products`."""
    if (used := _multiples.get()) is None:
        return None
    _multiples.set(used + 1)
    return loop_zero() * (16 * (used + 1))


def repeat(
    start: Array | int,
    stop: Array | int,
    body: Callable[[Array, Any], Any],
    initial: Any = None,
    *,
    few_products: bool = False,
) -> Any:
    def step(i: Array, carry: Any) -> Any:
        outer = _loop_zero.set(lax.optimization_barrier(i) >> 30)
        multiples = _multiples.set(None if few_products else 0)
        try:
            return body(i, carry)
        finally:
            _loop_zero.reset(outer)
            _multiples.reset(multiples)

    return lax.fori_loop(jnp.int32(start), jnp.int32(stop), step, initial)
