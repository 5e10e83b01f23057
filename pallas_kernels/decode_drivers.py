"""What the backends' decoding kernels share: what they take, how they are launched, and how they follow `Routes`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.decoding import Held, PoolOptions, Routes, StepInputs, StepMemory
from lax_linear.pallas_kernels.operands import Operands

Ref = Any
Launch = Callable[..., Any]  # a backend's `launch`, with its kernel and its own settings given

MAX_CHANNELS = 512


def tokens_unsupported(x: Operands) -> str | None:
    if x.state is None or jnp.float64 in (x.q.dtype, x.state.dtype):
        return "the kernels do not compute in float64"
    return _too_wide(x.q.shape[3], x.v.shape[3])


def step_unsupported(state: Any) -> str | None:
    if state.dtype != jnp.float32:
        return f"the fused step needs a float32 state, not {state.dtype}"
    return _too_wide(*state.shape[2:])


def _too_wide(key_dim: int, value_dim: int) -> str | None:
    if max(key_dim, value_dim) > MAX_CHANNELS:
        return f"K = {key_dim} and V = {value_dim} must both be at most {MAX_CHANNELS}"
    return None


def launch_tokens(
    launch: Launch, x: Operands, routes: Routes, held: Held | None, options: PoolOptions, blocks: int
) -> tuple[Array, Array | None]:
    """The outputs, undefined at tokens that no sequence has, and the pool. Row n of `held` belongs to sequence n.

    Each head of each sequence gets `blocks` programs.
    """
    pool, flat = x.state, x._replace(state=None).with_flat_tokens()
    assert pool is not None
    # Without writes the program stays the same, and a stand-in takes the pool's place among the outputs.
    written = jax.ShapeDtypeStruct(pool.shape if options.writes else (1, *pool.shape[1:]), pool.dtype)
    pool, o = launch(
        (pool, flat, routes, held),
        (written, jax.ShapeDtypeStruct(flat.v.shape, flat.v.dtype)),
        name="decode_tokens",
        grid=(len(x.q if routes.starts is None else routes.starts), x.v.shape[2], blocks),
        aliases={0: 0} if options.writes else None,
    )
    return o.reshape(x.v.shape), pool if options.writes else None


def launch_step(launch: Launch, x: StepInputs, memory: StepMemory, grid: tuple[int, ...]) -> tuple[Array, StepMemory]:
    """The normalised and gated output [B,HV,V], and the memory after the token."""
    batch, heads, _, value_dim = memory.state.shape
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), memory)
    memory, o = launch(
        (memory, x),
        (shapes, jax.ShapeDtypeStruct((batch, heads, value_dim), x.qkv.array.dtype)),
        name="decode_step",
        grid=grid,
        aliases={leaf: leaf for leaf in range(len(jax.tree.leaves(memory)))},
    )
    return o, memory


class Route:
    """One sequence's part of `Routes`, as scalars in a kernel."""

    def __init__(self, routes: Routes, sequence: Array, length: int, options: PoolOptions) -> None:
        self._routes, self._sequence, self._options = routes, sequence, options
        # Triton and XLA cannot see through it, so whatever is known of the routes, their programs stay the same.
        self._zero = sequence >> 31
        self.start = self._entry(routes.starts, sequence, sequence * length)
        self.count = self._entry(routes.counts, sequence, length)
        self.source = self._entry(routes.sources, sequence, sequence)
        self._snapshots = routes.targets is not None and routes.targets.ndim == 2
        writes_last = options.writes and not self._snapshots
        self._final = self._entry(routes.targets, sequence, self.source) if writes_last else self._zero - 1

    def reads(self, pool: Ref) -> Array:
        return (self.count > 0) & (self.source >= 0) & (self.source < pool.shape[0])

    def valid(self, token: Array) -> Array:
        """0 for a skipped token."""
        return self._entry(self._routes.valid, token, 1)

    def target(self, place: Array) -> Array:
        """The slot for the state after the token at this place in the sequence."""
        targets = self._routes.targets
        if targets is None or not self._snapshots:
            return jnp.where(place == self.count - 1, self._final, -1)
        columns = targets.shape[1]
        return jnp.where(place < columns, targets[self._sequence, jnp.minimum(place, columns - 1)], -1)

    def wants_outputs(self) -> Array:
        return self._zero + int(self._options.outputs) > 0

    def _entry(self, table: Ref | None, index: Array, default: Any) -> Array:
        return self._zero + default if table is None else table[index]
