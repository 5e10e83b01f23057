"""Run checked sequences on a pool with the chosen implementation."""

import functools
from typing import Any

import jax
from jax import Array

from lax_linear._ops import backends
from lax_linear._ops.decoding import plain
from lax_linear._ops.decoding.slots import Sequences, plan_routes
from lax_linear._ops.derivatives import differentiable_as
from lax_linear._ops.dispatch import choose_implementation
from lax_linear._ops.linear.inputs import needs_of, operand_axes
from lax_linear._ops.sharding.shards import per_shard
from lax_linear.pallas_kernels.decoding import Held, PoolOptions
from lax_linear.pallas_kernels.operands import Operands


def choose(x: Operands, requested: str | None) -> str:
    return choose_implementation("decode", requested, x, needs=needs_of(x))


@functools.partial(jax.jit, static_argnames=("options", "name"))
def run(
    x: Operands, sequences: Sequences, held: Held | None, accepted: Array | None, options: PoolOptions, name: str
) -> tuple[Array, Any]:
    """The outputs, and the pool if `options.writes`."""
    # Slots may lie anywhere in the pool, so rows can be split only where row n has slot n.
    own_slots = all(a is None for a in (sequences.reads, sequences.writes, sequences.packing.boundaries))
    row = "b" if own_slots and x.state is not None and x.state.shape[0] == x.v.shape[0] else "."
    axes = operand_axes(x, "bH"), "b", held and Held._make(("bh", "bH", "bH", "bH")), "b"
    axes, out_axes = jax.tree.map(lambda label: label.replace("b", row), (axes, ("b.H", "bH")))
    local = functools.partial(_on_one_device, options=options, name=name)
    return per_shard(local, (x, sequences, held, accepted), axes, out_axes, opaque=True)


def _on_one_device(
    x: Operands, sequences: Sequences, held: Held | None, accepted: Array | None, options: PoolOptions, name: str
) -> tuple[Array, Any]:
    if x.v.size == 0:
        return x.v, x.state
    routes = plan_routes(sequences, x.q.shape[:2], accepted)
    reference = functools.partial(plain.reference, options=options)
    fast = functools.partial(
        backends.kernels("decode", name).run if backends.is_kernel(name) else plain.xla, options=options
    )
    call = reference if name == "reference" else differentiable_as(reference, fast)
    o, pool = call(x, routes, held)
    return sequences.packing.keep_valid(o), pool
