"""Run a function whose rows and heads are independent on each device's own shards."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array, P, lax
from jax.sharding import AbstractMesh, NamedSharding

from lax_linear._ops.backends import Needs
from lax_linear._ops.sharding.automatic import Flat, partitioned
from lax_linear.pallas_kernels.shard_map_compat import varying_alike


def per_shard(fn: Callable[..., Any], args: tuple, axes: tuple, out_axes: Any, *, opaque: bool) -> Any:
    """`fn(*args)`, under any kind of mesh or none. Differentiable, and `fn` may close over no array.

    Args:
        axes, out_axes: a tree prefix of `args` and a tree like the results, with a letter for an array's leading axes:
            "b" for rows, "h" for heads, "H" for heads that come in a group for each "h", and "." for any other axis.
            Where arrays are sharded differently, the first decides.
        opaque: whether the compiler cannot partition `fn` by itself, as with kernels.
    """
    arrays, tree = jax.tree.flatten(args)
    mesh = mesh_of(arrays)
    if mesh.empty:
        return fn(*args)
    labels = jax.tree.leaves(jax.tree.broadcast(axes, args))
    out_labels, out_tree = jax.tree.flatten(out_axes, is_leaf=lambda label: label is None)
    out_labels = [label or "" for label in out_labels]

    def flat(*arrays: Array) -> list[Any]:
        return jax.tree.leaves(fn(*jax.tree.unflatten(tree, arrays)), is_leaf=lambda result: result is None)

    def local(*arrays: Array) -> list[Any]:
        arrays, mesh = varying_alike(arrays), mesh_of(arrays)
        if opaque and (devices := auto_devices(mesh)) > 1:
            return partitioned(flat, arrays, labels, out_labels, devices)
        return flat(*arrays)

    results = _mapped(local, arrays, labels, out_labels, mesh) if mesh.explicit_axes else local(*arrays)
    return jax.tree.unflatten(out_tree, results)


def mesh_of(arrays: Sequence[Array]) -> AbstractMesh:
    """The current mesh, or without one the mesh that the arrays lie on."""
    meshes = (jax.sharding.get_abstract_mesh(), *(jax.typeof(a).sharding.mesh for a in arrays))
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def auto_devices(mesh: AbstractMesh) -> int:
    """How many devices the compiler is free to split arrays over."""
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def mesh_needs(arrays: Sequence[Array]) -> Needs:
    """For an op that `per_shard` does not wrap."""
    mesh = mesh_of(arrays)
    on_mesh = auto_devices(mesh) > 1 or mesh.explicit_axes
    return {"meshes": "on a mesh it runs only inside shard_map"} if on_mesh else {}


def _mapped(fn: Flat, arrays: Sequence[Array], labels: list[str], out_labels: list[str], mesh: AbstractMesh) -> Any:
    """On an Explicit mesh, where the types say how the arrays are sharded."""
    names: dict[str, tuple[str, ...]] = {}
    for a, label in zip(arrays, labels, strict=True):
        for letter, entry in zip(label.lower(), jax.typeof(a).sharding.spec, strict=False):
            taken = sum(names.values(), ())
            free = tuple(name for name in jax.tree.leaves(entry) if name not in taken)
            if letter != "." and free:
                names.setdefault(letter, free)

    def spec(label: str) -> P:
        return P(*map(names.get, label.lower()))

    def own_heads(a: Array, label: str) -> Array:
        """With too few shared heads to go round, each shard takes copies of those that its groups read."""
        axis = label.index("h")
        count = math.lcm(shards, a.shape[axis])
        a = varying_alike(a, *names["h"]).repeat(count // a.shape[axis], axis)
        return lax.dynamic_slice_in_dim(a, lax.axis_index(names["h"]) * (count // shards), count // shards, axis)

    def local(*arrays: Array) -> list[Any]:
        return fn(*(own_heads(a, label) if few else a for a, label, few in zip(arrays, labels, too_few, strict=True)))

    shards = math.prod(mesh.shape[name] for name in names.get("h", ()))
    too_few = ["h" in label and a.shape[label.index("h")] % shards for a, label in zip(arrays, labels, strict=True)]
    specs = tuple(spec(label.replace("h", ".") if few else label) for label, few in zip(labels, too_few, strict=True))
    out_specs = list(map(spec, out_labels))
    if mesh.manual_axes:  # JAX cannot lower the residuals of a `shard_map` that lies inside another.
        return jax.sharding.auto_axes(fn, axes=mesh.explicit_axes, out_sharding=out_specs)(*arrays)
    placed = (jax.sharding.reshard(a, NamedSharding(mesh, spec)) for a, spec in zip(arrays, specs, strict=True))
    axes = set(mesh.explicit_axes if mesh.auto_axes else ())  # None named means all, less any that `vmap` hides.
    return jax.shard_map(local, mesh=mesh, axis_names=axes, in_specs=specs, out_specs=out_specs)(*placed)
