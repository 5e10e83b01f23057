"""Sums along float32 vectors in shared memory, which have an entry for each row of a tile.

Every warp takes the whole vector, two neighbours to a lane. As masked sums of a tile these would need more registers
than a producer has.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels import compat
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, interpreted, plgpu
from lax_linear.pallas_kernels.mosaic.tiles.inline_asm import (
    arith,
    assembly,
    f32,
    first_element,
    from_lane,
    i32,
    llvm,
    mgpu,
    row_vector_of,
    scalar,
    thread_index,
    value_type,
    vector,
)

_DISTANCES = 1, 2, 4, 8, 16


def running_sums(
    terms: Sequence[Ref], segments: Ref | None = None, *, reverse: bool = False, own: bool = True
) -> Array:
    """Of the sum of `terms`, within each run of equal `segments`. An entry's `own` term may be left out."""
    if interpreted():
        distance = (jnp.arange(TILE)[:, None] - jnp.arange(TILE)[None]) * (-1 if reverse else 1)
        counts = distance >= (0 if own else 1)
        if segments is not None:
            counts &= segments[...][:, None] == segments[...][None]
        return jnp.where(counts, _stacked(terms).sum(0)[None], 0.0).sum(1)

    def emit(*memories: Any) -> list[Any]:
        thread = scalar(thread_index())
        lane = (thread & 31) ^ 31 * reverse
        first, second = _neighbours(memories[: len(terms)], lane)[:: -1 if reverse else 1]
        ids = _neighbours(memories[len(terms) :], lane)[:: -1 if reverse else 1] if segments is not None else None

        def within_pair(x: Any) -> Any:
            return x if ids is None else arith.select(arith.cmpf(arith.CmpFPredicate.OEQ, *ids), x, mgpu.c(0, f32()))

        tail = arith.addf(within_pair(first), second)
        for distance in _DISTANCES:
            tail = _plus_earlier(tail, tail, distance, ids and (ids[1], ids[1]))
        before = _plus_earlier(mgpu.c(0, f32()), tail, 1, ids and (ids[1], ids[0]))
        between = arith.addf(before, first)
        sums = (between, arith.addf(within_pair(between), second)) if own else (before, within_pair(between))
        place = first_element(thread)[0] ^ (TILE - 1) * reverse
        is_second = (place & 1 == 1).registers.item()
        return [arith.select(is_second, *(from_lane(x, (place ^ down) // 2) for x in sums[::-1])) for down in (0, 8)]

    return _per_row(emit, [*terms, *([] if segments is None else [segments])])


def total(terms: Sequence[Ref]) -> Array:
    """Of all entries, for each row."""
    if interpreted():
        return jnp.full(TILE, _stacked(terms).sum())

    def emit(*memories: Any) -> list[Any]:
        x = arith.addf(*_neighbours(memories, scalar(thread_index()) & 31))
        for distance in _DISTANCES:
            x = arith.addf(x, *assembly(f"shfl.sync.bfly.b32 $0, $1, {distance}, 31, -1;", [f32()], [x]))
        return [x, x]

    return _per_row(emit, terms)


def post(ref: Ref, per_row: Array) -> None:
    """A store without the two barriers of Pallas's, for a vector that is only read after a later one."""
    if interpreted():
        ref[...] = per_row
        return

    def emit(_: Any, memory: Any, value: Any) -> None:
        place = _address(memory, first_element(scalar(thread_index()))[0])
        halves = [vector.extract(x, [], [0]) for x in value.registers.flat]
        assembly("st.shared.f32 [$0], $1; st.shared.f32 [$0 + 32], $2;", [], [place, *halves])

    types = compat.inline_reference(writes=True), value_type((TILE,)).layout
    plgpu.inline_mgpu(arg_types=types, return_type=None)(emit)(ref, per_row)


def _stacked(terms: Sequence[Ref]) -> Array:
    return jnp.stack([term[...] for term in terms])


def _per_row(emit: Callable[..., list[Any]], refs: Sequence[Ref]) -> Array:
    types, result = [compat.inline_reference(writes=False)] * len(refs), value_type((TILE,), jnp.float32)
    return plgpu.inline_mgpu(arg_types=types, return_type=result)(lambda _, *a: row_vector_of(emit(*a)))(*refs)


def _address(memory: Any, index: Any) -> Any:
    return arith.addi(llvm.ptrtoint(i32(), mgpu.utils.memref_ptr(memory)), (index * 4).registers.item())


def _neighbours(memories: Sequence[Any], pair: Any) -> list[Any]:
    """Summed over the vectors."""
    code = "ld.shared.v2.f32 {$0, $1}, [$2];"
    sums, *others = (assembly(code, [f32()] * 2, [_address(memory, pair * 2)]) for memory in memories)
    for other in others:
        sums = [arith.addf(a, b) for a, b in zip(sums, other, strict=True)]
    return sums


def _plus_earlier(onto: Any, x: Any, distance: int, ids: Any) -> Any:
    """Adds the `x` of an earlier lane, if there is one and its first of `ids` is this lane's second."""
    code = f".reg .pred p; .reg .f32 x, id; shfl.sync.up.b32 x|p, $2, {distance}, 0, -1;"
    if ids:
        code += f"shfl.sync.up.b32 id, $3, {distance}, 0, -1; setp.eq.and.f32 p, id, $4, p;"
    return assembly(f"{code} @p add.f32 $0, $0, x;", [f32()], [x, *(ids or ())], tied=[onto])[0]
