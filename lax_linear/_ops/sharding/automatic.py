"""Kernels on an Auto mesh, where only the compiler knows how the arrays are sharded.

Every array is rearranged into blocks, [row blocks, head blocks, group blocks, …], and copied along the block axes
that it lacks. All then take one sharding, `vmap` only adds a block axis, and gradients sum over the copies by
themselves. Each device undoes the rearrangement, and the compiler cancels the two.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import AbstractMesh

from lax_linear.pallas_kernels.residuals import given_residuals, with_residuals

RESIDUALS = "residual_blocks"  # for `jax.checkpoint` policies

Flat = Callable[..., list[Any]]  # from arrays to a list of arrays, or of None


def partitioned(fn: Flat, arrays: Sequence[Array], labels: list[str], out_labels: list[str], devices: int) -> list[Any]:
    sizes = {c: n for a, label in zip(arrays, labels, strict=True) for c, n in zip(label, a.shape, strict=False)}
    rows, heads = sizes.get("b", 1), sizes.get("h", sizes.get("H", 1))
    counts = [math.gcd(rows, devices), math.gcd(heads, devices)]
    counts.append(math.gcd(sizes.get("H", heads) // heads, devices // counts[1]))
    shared = heads // counts[1]

    def to_blocks(arrays: Sequence[Any], labels: list[str], counts: Sequence[int]) -> list[Any]:
        return [None if a is None else _to_blocks(a, n, counts, shared) for a, n in zip(arrays, labels, strict=True)]

    def from_blocks(blocks: Sequence[Any], labels: list[str]) -> list[Any]:
        return [None if a is None else _from_blocks(a, label) for a, label in zip(blocks, labels, strict=True)]

    def on_blocks(*blocks: Array) -> list[Any]:
        return to_blocks(fn(*from_blocks(blocks, labels)), out_labels, blocks[0].shape[:3])

    return from_blocks(_differentiable(on_blocks, shared)(*to_blocks(arrays, labels, counts)), out_labels)


def _block_axes(label: str) -> dict[int, int]:
    """For each block axis that an array has, its place once the labelled axes are split."""
    parts = "".join({"b": "0.", "h": "1.", "H": "1.2.", ".": "."}[letter] for letter in label)
    return {block: parts.index(str(block)) for block in range(3) if str(block) in parts}


def _to_blocks(a: Array, label: str, counts: Sequence[int], shared: int) -> Array:
    leading = {"b": (counts[0],), "h": (counts[1],), "H": (counts[1], shared, counts[2]), ".": ()}
    split = [(*leading[c], n // math.prod(leading[c])) for c, n in zip(label, a.shape, strict=False)]
    axes = _block_axes(label)
    a = jnp.moveaxis(a.reshape(sum(split, ()) + a.shape[len(label) :]), list(axes.values()), range(len(axes)))
    a = jnp.expand_dims(a, [block for block in range(3) if block not in axes])
    return jnp.broadcast_to(a, (*counts, *a.shape[3:]))


def _from_blocks(a: Array, label: str) -> Array:
    axes = _block_axes(label)
    a = a[tuple(slice(None) if block in axes else 0 for block in range(3))]
    a = jnp.moveaxis(a, range(len(axes)), list(axes.values()))
    sizes = iter(a.shape)
    merged = [math.prod(itertools.islice(sizes, {".": 1, "H": 4}.get(letter, 2))) for letter in label]
    return a.reshape((*merged, *sizes))


def _differentiable(fn: Flat, shared: int) -> Flat:
    """The backward pass traces `fn` again, on its own shards. Given the residuals, its forward kernels are dead."""

    def keeping(*blocks: Array) -> list[Any]:
        results, marked = with_residuals(lambda *blocks: jax.vjp(fn, *blocks)[0], blocks)
        return [results, [_to_blocks(a, label, blocks[0].shape[:3], shared) for a, label in marked]]

    def forward(*blocks: Array) -> tuple[list[Any], Any]:
        results, kept = _blockwise(keeping, 3)(*blocks)
        return results, (blocks, checkpoint_name(kept, RESIDUALS))

    def pull_back(count: int, *blocks: Array) -> list[Any]:
        results, vjp = jax.vjp(fn, *blocks[:count])
        gradients = vjp(jax.tree.unflatten(jax.tree.structure(results), blocks[count:]))
        return [None if d.dtype == jax.dtypes.float0 else d for d in gradients]

    def backward(saved: Any, cotangents: list[Any]) -> tuple[Any, ...]:
        def pull(*blocks: Array) -> list[Any]:
            (inputs, kept), cotangents = jax.tree.unflatten(tree, blocks)
            residuals = [functools.partial(_from_blocks, a) for a in kept]
            return given_residuals(functools.partial(pull_back, len(inputs)), [*inputs, *cotangents], residuals)

        # JAX traces this after any `auto_axes` has ended, and a `shard_map` hands residuals back in its own types.
        with jax.sharding.use_abstract_mesh(mesh):
            blocks, tree = jax.tree.flatten((jax.tree.map(_untyped, saved), jax.tree.leaves(cotangents)))
            return tuple(_blockwise(pull, 3)(*blocks))

    mesh = jax.sharding.get_abstract_mesh()
    call = jax.custom_vjp(lambda *blocks: _blockwise(fn, 3)(*blocks))
    call.defvjp(forward, backward)
    return call


def _untyped(a: Array) -> Array:
    return jax.sharding.reshard(a, P()) if jax.typeof(a).sharding.mesh.explicit_axes else a


def _blockwise(fn: Flat, block_axes: int) -> Flat:
    """`fn` on each device's blocks, for arrays that all lead with the same `block_axes` axes."""
    call = jax.custom_batching.custom_vmap(lambda *blocks: _partition(fn, block_axes, blocks))

    @call.def_vmap
    def batched(size: int, mapped: list[bool], *blocks: Array) -> tuple[Any, Any]:
        filled = (a if has else jnp.broadcast_to(a, (size, *a.shape)) for a, has in zip(blocks, mapped, strict=True))
        results = _blockwise(jax.vmap(fn), block_axes + 1)(*filled)
        return results, jax.tree.map(lambda _: True, results)

    return call


def _partition(fn: Flat, block_axes: int, blocks: Sequence[Array]) -> list[Any]:
    traced = jax.jit(fn)
    shapes = jax.eval_shape(traced, *blocks)
    rank = max(a.ndim for a in jax.tree.leaves((blocks, shapes)))
    settings = current_settings()

    def padded(a: Array) -> Array:
        return a.reshape(a.shape + (1,) * (rank - a.ndim))

    def unpadded(a: Array, like: Any) -> Array:
        return a.reshape(a.shape[: like.ndim])

    ranks = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in blocks]

    def local(*arrays: Array) -> tuple[Array, list[Any]]:
        # The first result has nothing but block axes, so its sharding is one that suits every array.
        marker = padded(jnp.zeros(arrays[0].shape[:block_axes], jnp.int32))
        return marker, jax.tree.map(padded, traced(*map(unpadded, arrays, ranks)))

    def compiled(*arrays: Array) -> Any:
        with settings():
            return local(*arrays)

    def choose(mesh: Any, arguments: Any, results: Any) -> tuple[Any, ...]:
        return mesh, compiled, *jax.tree.map(lambda _: results[0].sharding, (results, arguments))

    def axes(array: int) -> str:
        return " ".join(f"block{axis}" if axis < block_axes else f"own{array}_{axis}" for axis in range(rank))

    terms = list(map(axes, range(len(blocks) + 1 + len(jax.tree.leaves(shapes)))))
    rule = f"{', '.join(terms[: len(blocks)])} -> {', '.join(terms[len(blocks) :])}"
    call = custom_partitioning(local)
    call.def_partition(choose, decode_shardings=False, sharding_rule=rule)
    return jax.tree.map(unpadded, call(*map(padded, blocks))[1], shapes)


def current_settings() -> Callable[[], Any]:
    """A context with the current settings. A shard's function is traced only when the program is compiled."""
    device = AbstractMesh((), (), abstract_device=jax.sharding.get_abstract_mesh().abstract_device)
    precision, x64 = jax.default_matmul_precision.value, jax.enable_x64.value

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with jax.sharding.use_abstract_mesh(device), jax.default_matmul_precision(precision), jax.enable_x64(x64):
            yield

    return restored
