"""Masked loads and stores of up to 16 bytes a thread, in global or shared memory, for 16- and 32-bit types.
From Ada on, E5M2 can be stored too, in fours.

An index has an entry for each axis of the reference: an integer, a scalar, one register, or a `Span`.
The interpreter poisons an access that would be out of bounds or misaligned on a GPU.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lax_linear.pallas_kernels.mosaic.launch import Ref, interpreted
from lax_linear.pallas_kernels.mosaic.threads.block import (
    arith,
    emit,
    ir,
    llvm,
    mgpu,
    ptx,
    thread_index,
    undefined,
    vector,
)

_VECTOR_BYTES = 16
_FOUR_TO_E5M2 = (
    "{ .reg .b16 low, high; cvt.rn.satfinite.e5m2x2.f32 low, $2, $1; cvt.rn.satfinite.e5m2x2.f32 high, $4, $3; "
    "mov.b32 $0, {low, high}; }"
)


class Span(NamedTuple):
    """The indices `start + Σ i·step`, over all i below `counts`. Each count gives the result an axis of registers.

    Neighbours along a reference's last axis move together, as far as their addresses are known to be aligned.
    """

    start: Any
    counts: int | tuple[int, ...]
    steps: int | tuple[int, ...] = 1
    stop: Any = None  # indices from here on are masked; if not an integer, it must be as aligned as `start`
    aligned: int | None = None  # what `start` is a multiple of; by default, the last count

    @property
    def axes(self) -> list[tuple[int, int]]:
        return list(zip(np.atleast_1d(self.counts).tolist(), np.atleast_1d(self.steps).tolist(), strict=True))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed:
    """Registers as they come from memory. Nothing waits for the load until `value` is used, even across a loop."""

    words: Array
    dtype: Any = dataclasses.field(metadata={"static": True})
    shape: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @property
    def value(self) -> Array:
        """In float32, if it is a float."""
        wide = jnp.float32 if jnp.issubdtype(self.dtype, jnp.floating) else self.dtype
        if self.words.dtype == self.dtype:
            return self.words.astype(wide)
        pairs = self.words.shape[0] < math.prod(self.shape)

        def build(words: np.ndarray) -> list[Any]:
            return [half for word in words.flat for half in _widened(word, self.dtype)[: 1 + pairs]]

        return emit(build, [self.words], self.shape, wide)


def load(ref: Ref, index: tuple, mask: Array | None = None, *, cache: str = "") -> Array:
    """`ref[index]` with floats in float32, and zeros where masked. A vector follows its first element's `mask`.

    `cache` is PTX's: ".nc" for an array that the kernel never writes.
    """
    return fetch(ref, index, mask, cache=cache).value


def fetch(ref: Ref, index: tuple, mask: Array | None = None, *, cache: str = "") -> Packed:
    """Start a `load`."""
    access = _Access(ref, index, mask)
    if interpreted():
        place, live, sound = access.elements()
        found = jnp.where(sound, ref[...].reshape(-1).at[place].get(mode="clip"), undefined(ref.dtype))
        return Packed(jnp.where(live, found, 0).astype(ref.dtype), ref.dtype, access.shape)

    def build(memory: Any, *operands: np.ndarray) -> list[Any]:
        word = mgpu.utils.dtype_to_ir_type(dtype)
        registers = []
        for space, address, predicate in access.vectors(memory, operands):
            code = f"ld.{space}{cache}{access.form} {access.operands(0)}, [${access.words}];"
            if predicate:
                code = "".join(f"mov.b32 ${n}, 0; " for n in range(access.words)) + f"@${access.words + 1} {code}"
            registers += ptx(code, [word] * access.words, [address, *predicate], ordered=True)
        return registers

    narrow = ref.dtype.itemsize < 4
    dtype, shape = (jnp.int32, (access.count * access.words,)) if narrow else (ref.dtype, access.shape)
    return Packed(emit(build, access.values, shape, dtype, reads=ref), ref.dtype, access.shape)


def prefetch(ref: Ref, index: tuple) -> None:
    """Start bringing `ref[index]` from global memory into the L2 cache, which takes no registers."""
    if interpreted():
        return
    access = _Access(ref, index, None)

    def build(memory: Any, *operands: np.ndarray) -> None:
        for _, address, predicate in access.vectors(memory, operands):
            ptx("@$1 " * len(predicate) + "prefetch.global.L2 [$0];", [], [address, *predicate], ordered=True)

    emit(build, access.values, reads=ref)


def store(ref: Ref, index: tuple, value: Array, mask: Array | None = None) -> None:
    """Write `value` to `ref[index]`, in the reference's dtype. Other threads see it after `synchronize`."""
    access = _Access(ref, index, mask)
    if interpreted():
        place, live, sound = access.elements()
        value = jnp.where(sound, value, undefined(ref.dtype)).astype(ref.dtype)
        place = jnp.where(live, jnp.clip(place, 0, ref.size - 1), ref.size)
        ref[...] = ref[...].reshape(-1).at[place].set(value, mode="drop").reshape(ref.shape)
        return

    def build(memory: Any, elements: np.ndarray, *operands: np.ndarray) -> None:
        groups = np.broadcast_to(elements, access.shape).reshape(-1, access.width)
        for group, (space, address, predicate) in zip(groups, access.vectors(memory, operands), strict=True):
            words = list(group)
            if ref.dtype == jnp.float8_e5m2:
                words = [
                    ptx(_FOUR_TO_E5M2, [ir.IntegerType.get_signless(32)], four)[0]
                    for four in group.reshape(-1, 4).tolist()
                ]
            elif ref.dtype.itemsize < 4:
                words = [
                    _narrowed(words[n], words[min(n + 1, len(words) - 1)], ref.dtype) for n in range(len(words))[::2]
                ]
            code = f"st.{space}{access.form} [$0], {access.operands(1)};"
            ptx(f"@${access.words + 1} " * len(predicate) + code, [], [address, *words, *predicate], ordered=True)

    wide = jnp.float32 if jnp.issubdtype(ref.dtype, jnp.floating) else ref.dtype
    emit(build, [jnp.asarray(value, wide), *access.values], writes=ref)


def atomic_add(ref: Ref, index: tuple, amount: int, mask: Array) -> Array:
    """Add to one int32 in the one thread that `mask` picks, which gets what was there before."""
    if interpreted():
        before = load(ref, index, mask)
        store(ref, index, before + amount, mask)
        return before
    access = _Access(ref, index, mask)

    def build(memory: Any, *operands: np.ndarray) -> list[Any]:
        ((space, address, predicate),) = access.vectors(memory, operands)
        code = f"mov.b32 $0, 0; @$2 atom.{space}.add.s32 $0, [$1], {amount};"
        return ptx(code, [ir.IntegerType.get_signless(32)], [address, *predicate], ordered=True)

    return emit(build, access.values, (), jnp.int32, writes=ref)


class _Access:
    """Where a thread's elements lie, and how many of them one instruction moves."""

    def __init__(self, ref: Ref, index: tuple, mask: Array | None) -> None:
        assert len(index) == len(ref.shape) and ref.dtype.itemsize <= 4, (index, ref)
        self.spans = [entry if isinstance(entry, Span) else Span(entry, (), ()) for entry in index]
        self.extents, self.itemsize, self.mask = ref.shape, ref.dtype.itemsize, mask
        self.strides = [math.prod(ref.shape[axis + 1 :]) for axis in range(len(index))]
        self.shape = tuple(count for span in self.spans for count, _ in span.axes)
        self.width = self._width()
        self.count = math.prod(self.shape) // self.width
        self.words = max(1, self.width * self.itemsize // 4)
        self.form = ".u16" if self.width * self.itemsize < 4 else ".b32" if self.words == 1 else f".v{self.words}.b32"
        starts = [jnp.asarray(span.start, jnp.int32) for span in self.spans]
        rooms = [jnp.int32(s.stop) - start for s, start in zip(self.spans, starts, strict=True) if s.stop is not None]
        self.values = [*starts, *rooms, *([] if mask is None else [jnp.asarray(mask)])]

    def _width(self) -> int:
        last = self.spans[-1]
        if not last.axes or last.axes[-1][1] != 1:
            return 1
        *outer, (count, _) = last.axes
        known = [last.start if isinstance(last.start, int) else last.aligned or count, *(step for _, step in outer)]
        known += [last.stop] if isinstance(last.stop, int) else []
        return math.gcd(_VECTOR_BYTES // self.itemsize, count, self.extents[-1], *known)

    def operands(self, first: int) -> str:
        names = ", ".join(f"${first + n}" for n in range(self.words))
        return f"{{{names}}}" if self.words > 1 else names

    def _offsets(self, counters: list[Any]) -> list[Any]:
        """From each span's start, given a counter for each axis of registers."""
        remaining = iter(counters)
        return [sum(next(remaining) * step for _, step in span.axes) for span in self.spans]

    def elements(self) -> tuple[Array, Array, Array]:
        """For the interpreter: each element's flat index, whether it is wanted, and whether a GPU could reach it."""
        shape = (*self.shape, len(thread_index()))
        counters = [lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(len(self.shape))]
        offsets = self._offsets(counters)
        indices = [start + offset for start, offset in zip(self.values, offsets, strict=False)]
        place = jnp.broadcast_to(sum(i * stride for i, stride in zip(indices, self.strides, strict=True)), shape)
        live = [i < span.stop for i, span in zip(indices, self.spans, strict=True) if span.stop is not None]
        sound = [i.astype(jnp.uint32) < extent for i, extent in zip(indices, self.extents, strict=True)]
        if self.width > 1:
            sound.append((place - counters[-1]) & (self.width - 1) == 0)
        return place, _all([*live, True if self.mask is None else self.mask]), _all(sound)

    def vectors(self, memory: Any, operands: tuple[np.ndarray, ...]) -> Iterator[tuple[str, Any, list[Any]]]:
        """For a GPU: each instruction's memory space and address, and its predicate if it has one."""
        shared = mgpu.utils.is_smem_ref(memory)
        integer, word = ir.IntegerType.get_signless(32 if shared else 64), ir.IntegerType.get_signless(32)
        base = llvm.ptrtoint(integer, mgpu.utils.memref_ptr(memory))
        for start, stride in zip(operands, self.strides, strict=False):
            start = start.item() if shared else arith.extsi(integer, start.item())
            base = arith.addi(base, arith.muli(start, mgpu.c(stride * self.itemsize, integer)))
        for counters in list(np.ndindex(self.shape))[:: self.width]:
            offsets, rest = self._offsets(list(counters)), iter(operands[len(self.spans) :])
            bounded = [offset for offset, span in zip(offsets, self.spans, strict=True) if span.stop is not None]
            tests = [arith.cmpi(arith.CmpIPredicate.sgt, next(rest).item(), mgpu.c(at, word)) for at in bounded]
            tests += [np.broadcast_to(mask, self.shape)[counters] for mask in rest]
            address = arith.addi(base, mgpu.c(int(np.dot(offsets, self.strides)) * self.itemsize, integer))
            yield "shared" if shared else "global", address, [functools.reduce(arith.andi, tests)] if tests else []


def _all(conditions: list[Any]) -> Array:
    return functools.reduce(operator.and_, conditions)


def _widened(word: Any, dtype: Any) -> list[Any]:
    f32 = ir.F32Type.get()
    if dtype == jnp.bfloat16:
        halves = arith.shli(word, mgpu.c(16, word.type)), arith.andi(word, mgpu.c(-(1 << 16), word.type))
        return [arith.bitcast(f32, half) for half in halves]
    pair = llvm.bitcast(ir.VectorType.get((2,), ir.F16Type.get()), word)
    return [arith.extf(f32, vector.extract(pair, [], [n])) for n in range(2)]


def _narrowed(low: Any, high: Any, dtype: Any) -> Any:
    pair = vector.from_elements(ir.VectorType.get((2,), low.type), [low, high])
    narrow = arith.truncf(ir.VectorType.get((2,), mgpu.utils.dtype_to_ir_type(dtype)), pair)
    return llvm.bitcast(ir.IntegerType.get_signless(32), narrow)
