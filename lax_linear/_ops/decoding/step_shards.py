"""The fused step on a mesh, where each device keeps its own rows and heads of the state."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P, lax

from lax_linear._ops.sharding.shards import auto_devices, mesh_of, per_shard
from lax_linear.pallas_kernels.decoding import Columns, Held, StepInputs, StepMemory

Step = Callable[[StepInputs, StepMemory], tuple[Array, StepMemory]]


def step_per_shard(step: Step, x: StepInputs, memory: StepMemory) -> tuple[Array, StepMemory]:
    by_head, placed = functools.partial(_by_head, step), jax.typeof(memory.state).sharding
    if placed.spec[1] is not None:  # on an Explicit mesh
        kept = placed.update(spec=P(*placed.spec[:2])), jax.tree.map(lambda a: jax.typeof(a).sharding, memory)
        return jax.sharding.auto_axes(by_head, axes=placed.mesh.explicit_axes, out_sharding=kept)(x, memory)
    mesh = mesh_of(jax.tree.leaves((x, memory)))
    if auto_devices(mesh) > 1 and not mesh.explicit_axes:
        return by_head(x, memory)
    axes = StepInputs._make(["b"] * 5 + [""] * 5), "b"
    return per_shard(step, (x, memory), axes, jax.tree.map(lambda _: "b", (0, memory)), opaque=True)


def _by_head(step: Step, x: StepInputs, memory: StepMemory) -> tuple[Array, StepMemory]:
    """The columns of q, k and v mix the heads, so they travel apart and each device joins its own again."""
    (_, heads, key_dim, value_dim), key_heads = memory.state.shape, memory.held.filled.shape[1]
    mesh = mesh_of(jax.tree.leaves((x, memory)))

    def whole(a: Array) -> Array:
        """Left to itself, the compiler splits mixed columns evenly, and then passes pieces around."""
        return lax.with_sharding_constraint(a, jax.NamedSharding(mesh, P(*[P.UNCONSTRAINED] * (a.ndim - 1), None)))

    def taken(a: Array, start: int, *shape: int, keep: Callable[[Array], Array] = whole) -> Array:
        return keep(keep(a)[..., start : start + math.prod(shape)]).reshape(*a.shape[:-1], *shape)

    def apart(a: Array | None, start: int = 0, counts: tuple[int, int] = (key_heads, heads), **how: Any) -> Any:
        shapes = (counts[0], key_dim), (counts[0], key_dim), (counts[1], value_dim)
        return None if a is None else [taken(a, start + n * counts[0] * key_dim, *shapes[n], **how) for n in range(3)]

    def joined(parts: list[Array] | None, keep: Callable[[Array], Array] = jnp.asarray) -> Any:
        return parts and keep(jnp.concatenate([keep(p.reshape(*p.shape[:-2], -1)) for p in parts], -1))

    def labels(a: Array | None, leading: str) -> Any:
        return None if a is None else [leading + letter for letter in "hhH"]

    def local(memory: Any, x: Any) -> tuple[Array, StepMemory]:
        columns = jax.tree.map(lambda a: Columns(a.reshape(len(a), -1)), (joined(x.qkv), x.decay, x.beta, x.gate))
        x = StepInputs._make((*columns, x.valid, joined(x.conv_weight), joined(x.conv_bias), *x[-3:]))
        o, memory = step(x, memory._replace(conv=joined(memory.conv)))
        counts = memory.held.filled.shape[1], memory.state.shape[1]
        return o, memory._replace(conv=apart(memory.conv, 0, counts, keep=jnp.asarray))

    per_head = (x.decay, x.dt_bias.shape), (x.beta, (heads,)), (x.gate, (heads, value_dim))
    columns = apart(x.qkv.array, x.qkv.start), *(c and taken(c.array, c.start, *shape) for c, shape in per_head)
    split = StepInputs._make((*columns, x.valid, apart(x.conv_weight), apart(x.conv_bias), *x[-3:]))
    conv = labels(x.conv_weight, "."), labels(x.conv_bias, "")
    axes = StepInputs._make((["bh", "bh", "bH"], "bH", "bH", "bH", "b", *conv, "H", "H", ""))
    stored = StepMemory._make(("bH", Held._make(("bh", "bH", "bH", "bH")), labels(memory.conv, "b.")))
    arguments = memory._replace(conv=apart(memory.conv)), split
    o, after = per_shard(local, arguments, (stored, axes), ("bH", stored), opaque=True)
    return o, after._replace(conv=joined(after.conv, whole))
