"""A block of threads: its launch, and the door from its values to PTX."""

import contextvars
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels import compat
from lax_linear.pallas_kernels.launching import grid_indices, run_once
from lax_linear.pallas_kernels.mosaic import launch as mosaic
from lax_linear.pallas_kernels.mosaic.launch import Ref, interpreted, plgpu

mgpu, ir, arith, llvm, vector = compat.mosaic_internals()

WARP, WARPGROUP = 32, 128

# The assembler moves no load across a barrier, and no arithmetic across a loop whose count it does not know.
_LOOP_OF_ONE_TURN = (
    "{ .reg .pred p; .reg .u32 n; mov.u32 n, %nctaid.y; "
    "TURN: bar.warp.sync -1; sub.u32 n, n, 1; setp.eq.u32 p, n, 0x7fffffff; @p bra.uni TURN; }"
)

# On a GPU each warpgroup runs the kernel for its own 128 threads. The interpreter runs it once, for all of them.
_threads: contextvars.ContextVar[int] = contextvars.ContextVar("threads", default=WARPGROUP)


def launch(
    kernel: Callable[..., None],
    inputs: Any,
    outputs: Any,
    shared: dict[str, Any] | None = None,
    *,
    name: str,
    grid: tuple[int, ...],
    warpgroups: int = 1,
    aliases: dict[int, int] | None = None,
) -> Any:
    """As Mosaic's `launch`, with shared memory given as `jax.ShapeDtypeStruct`s.

    On a CPU it takes Pallas's plain interpreter, which is many times faster than Mosaic's.
    """
    shared = shared or {}
    kernel = jax.numpy_rank_promotion("allow")(kernel)
    if not interpreted():
        memory = {key: plgpu.SMEM(spec.shape, spec.dtype) for key, spec in shared.items()}
        return mosaic.launch(
            kernel, inputs, outputs, memory, name=name, grid=grid, warpgroups=warpgroups, aliases=aliases
        )
    arrays, input_tree = jax.tree.flatten(inputs)
    shapes, output_tree = jax.tree.flatten((outputs, shared))

    def body(*refs: Ref) -> None:
        ins = list(refs[: len(arrays)])
        for source, target in (aliases or {}).items():
            ins[source] = refs[len(arrays) + target]
        outs, scratch = jax.tree.unflatten(output_tree, refs[len(arrays) :])
        for ref in scratch.values():
            ref[...] = jnp.full(ref.shape, undefined(ref.dtype), ref.dtype)
        outer = _threads.set(warpgroups * WARPGROUP)
        try:
            ids = grid_indices(pl.program_id(0), grid)
            kernel(jax.tree.unflatten(input_tree, ins), outs, SimpleNamespace(**scratch), *ids)
        finally:
            _threads.reset(outer)

    call = pl.pallas_call(
        body, out_shape=shapes, grid=(math.prod(grid),), name=name, input_output_aliases=aliases or {}, interpret=True
    )
    return jax.tree.unflatten(output_tree, run_once(call, arrays))[0]


def undefined(dtype: Any) -> Any:
    """What the interpreter gives where a GPU would give anything, or fault."""
    return np.nan if jnp.issubdtype(dtype, jnp.floating) else jnp.iinfo(dtype).min


def thread_index() -> Array:
    """In the block."""
    if interpreted():
        return lax.iota(jnp.int32, _threads.get())
    return emit(lambda: [mgpu.thread_idx()], [], (), jnp.int32)


def full(shape: tuple[int, ...], value: Any, dtype: Any = jnp.float32) -> Array:
    """Registers of this `shape` in each thread. Unlike `jnp.full`'s result, they can start a loop's carry."""
    return _placed(jnp.full((*shape, _threads.get()), value, dtype))


def synchronize() -> None:
    """Wait for all threads of the block, and for what they have stored."""
    if not interpreted():
        emit(lambda: ptx("bar.sync 0;", [], [], ordered=True), [])


def keep_order() -> None:
    """A line that the assembler moves nothing across, for a few cycles.

    Without one it puts loads off until just before their use, or starts so many early that fewer blocks fit.
    """
    if not interpreted():
        emit(lambda: ptx(_LOOP_OF_ONE_TURN, [], [], ordered=True), [])


def emit(
    build: Callable[..., Any],
    operands: Sequence[Any],
    shape: tuple[int, ...] | None = None,
    dtype: Any = None,
    **ref: Any,
) -> Any:
    """`build(*operands)` on one thread's MLIR values, as NumPy arrays without the threads' axis.

    It returns the registers of a result of this `shape`, if there is one. A `reads` or `writes` reference comes first.
    """
    values = [_placed(x) if x.ndim else x for x in operands]
    types = [compat.inline_reference(writes=use == "writes") for use in ref] + [_layout(x.shape) for x in values]
    whole = (*(shape or ()), WARPGROUP)

    def lowered(_: Any, *arguments: Any) -> Any:
        registers = build(*arguments[: len(ref)], *map(_registers, arguments[len(ref) :]))
        if shape is None:
            return None
        flat = [vector.broadcast(ir.VectorType.get((1,), r.type), r) for r in np.asarray(registers, object).flat]
        signed, layout = mgpu.utils.is_signed(dtype), _layout(whole).to_mgpu()
        return mgpu.FragmentedArray(_registers=np.asarray(flat, object), _layout=layout, _is_signed=signed)

    result = None if shape is None else plgpu.ShapeDtypeStruct(whole, jnp.dtype(dtype), layout=_layout(whole))
    return plgpu.inline_mgpu(arg_types=types, return_type=result)(lowered)(*ref.values(), *values)


def ptx(code: str, outputs: Sequence[Any], inputs: Sequence[Any], *, ordered: bool = False) -> list[Any]:
    """Operands are numbered outputs first. What is `ordered` touches memory or other threads, and stays where it is."""
    kinds = {"f32": "f", "i16": "h", "i32": "r", "i64": "l", "i1": "b"}
    constraints = [f"=&{kinds[str(t)]}" for t in outputs] + [kinds[str(x.type)] for x in inputs]
    single = outputs[0] if outputs else ir.Type.parse("!llvm.void")
    result = llvm.inline_asm(
        llvm.StructType.get_literal(outputs) if len(outputs) > 1 else single,
        inputs,
        code,
        ",".join(constraints + ["~{memory}"] * ordered),
        has_side_effects=ordered,
        convergent=ordered,
    )
    return [llvm.extractvalue(t, result, [n]) for n, t in enumerate(outputs)] if len(outputs) > 1 else [result]


def _layout(shape: tuple[int, ...]) -> Any:
    return plgpu.Layout.WG_STRIDED(shape, vec_size=1) if shape else plgpu.Layout.WG_SPLAT(())


def _placed(x: Array) -> Array:
    return x if interpreted() else plgpu.layout_cast(x, _layout(x.shape))


def _registers(fragments: Any) -> np.ndarray:
    if not fragments.shape:
        return fragments.registers
    scalars = [vector.extract(register, [], [0]) for register in fragments.registers.flat]
    return np.asarray(scalars, object).reshape(fragments.shape[:-1])
