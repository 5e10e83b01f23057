"""Mamba-1's selective scan."""

import functools
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.typing import ArrayLike

from lax_linear._ops import backends
from lax_linear._ops.checks import at_most, check_rank, check_shape, float_array
from lax_linear._ops.dispatch import choose_implementation
from lax_linear._ops.packing import PACKING_AXES
from lax_linear._ops.refusal import spoiled
from lax_linear._ops.scans.recurrence import checked_state, scan_chunks, scan_tokens
from lax_linear._ops.sharding.sequence import bad_packing, describe_tokens, scan_in_pieces
from lax_linear._ops.sharding.shards import per_shard
from lax_linear.pallas_kernels.packing import Packing
from lax_linear.pallas_kernels.selective_scan import RESIDUALS, ScanOperands

_XLA_CHUNK = 32


def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike,
    d: ArrayLike | None = None,
    *,
    dt_bias: ArrayLike | None = None,
    dt_softplus: bool = True,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    sequence_axis: Hashable | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Mamba-1's state-space recurrence. Per channel, with a float32 state s of N values::

        Δ = softplus(dt_t + dt_bias)
        s ← s·exp(Δ·a) + Δ·x_t·b_t
        y_t = Σₙ s·c_t + d·x_t

    Args:
        x, dt: [B,T,C].
        a: [C,N], negative for a state that decays.
        b, c: [B,T,N].
        d, dt_bias: [C], added in float32.
        dt_softplus: if false, Δ = dt + dt_bias.
        initial_state: [B,C,N], or one per document with `cu_seqlens`.
        mask, segment_ids, cu_seqlens, sequence_axis: as in `linear_attention`.
        implementation: "reference", "xla", "triton" or "mosaic"; None picks the fastest.

    Returns:
        y, with `x`'s shape and dtype, and the final state.

    Example:
        >>> ones, a = jnp.ones((1, 3, 1)), jnp.log(jnp.array([[0.5]]))
        >>> y, state = ll.selective_scan(ones, ones, a, ones, ones, dt_softplus=False)
        >>> [round(x, 2) for x in y.ravel().tolist()]
        [1.0, 1.5, 1.75]
    """
    x, dt, a = float_array("x", x), float_array("dt", dt), float_array("a", a)
    check_rank("x", x, "B,T,C")
    check_shape("dt", dt, {"B,T,C": x.shape})
    check_rank("a", a, "C,N")
    batch, length, channels = x.shape
    check_shape("a", a, {"C,N": (channels, a.shape[1])})
    if a.size == 0:
        raise ValueError(f"a needs at least one channel and one state, got {list(a.shape)}")
    packing, piece = describe_tokens(sequence_axis, x.shape, mask, segment_ids, cu_seqlens)
    state = checked_state("initial_state", initial_state, x, packing, C=channels, N=a.shape[1])

    def checked(name: str, value: ArrayLike, axes: str, *shape: int) -> Array:
        array = float_array(name, value)
        check_shape(name, array, {axes: shape})
        return array.astype(state.dtype)

    b, c = (packing.keep_valid(checked(n, v, "B,T,N", batch, length, a.shape[1])) for n, v in (("b", b), ("c", c)))
    d, dt_bias = (
        jnp.zeros(channels, state.dtype) if v is None else checked(n, v, "C", channels)
        for n, v in (("d", d), ("dt_bias", dt_bias))
    )
    a, d, state = spoiled((a, d, state), bad_packing(sequence_axis, length, mask, cu_seqlens))
    operands = ScanOperands(x, dt, a.astype(state.dtype), b, c, d, dt_bias, state)
    # XLA fuses a single step as well as a kernel would.
    requested = "xla" if implementation is None and at_most(length, 1) else implementation
    name = choose_implementation("selective_scan", requested, operands)

    def run(state: Array) -> tuple[Array, Array]:
        return _run(operands._replace(state=state), packing, bool(dt_softplus), name)

    if piece is None:
        return run(state)
    steps = packing.keep_valid(dt).astype(state.dtype) + dt_bias[None, None]
    elapsed = piece.totals(jax.nn.softplus(steps) if dt_softplus else steps)
    return scan_in_pieces(piece, run, state, lambda s, time: s * jnp.exp(time[..., None] * operands.a[None]), elapsed)


@functools.partial(jax.jit, static_argnames=("softplus", "name"))
def _run(p: ScanOperands, packing: Packing, softplus: bool, name: str) -> tuple[Array, Array]:
    state = "bh" if packing.boundaries is None else ".h"
    axes = ScanOperands._make(("b.h", "b.h", "h", "b", "b", "h", "h", state)), PACKING_AXES
    local = functools.partial(_on_one_device, softplus=softplus, name=name)
    results = per_shard(local, (p, packing), axes, ("b.h", state), opaque=backends.is_kernel(name))
    return checkpoint_name(results, RESIDUALS)


def _on_one_device(p: ScanOperands, packing: Packing, softplus: bool, name: str) -> tuple[Array, Array]:
    if p.x.size == 0:
        return p.x, p.state
    if backends.is_kernel(name):
        return backends.kernels("selective_scan", name).selective_scan(p, packing, softplus)
    x, dt = (packing.keep_valid(v).astype(p.a.dtype) for v in (p.x, p.dt))
    dt = dt + p.dt_bias[None, None]
    tokens = (x, jax.nn.softplus(dt) if softplus else dt, p.b, p.c)

    def terms(x: Array, delta: Array, b: Array, c: Array) -> tuple[Array, Array]:
        a = jnp.broadcast_to(p.a, delta.shape[:-1] + p.a.shape)
        return jnp.exp(delta[..., None] * a), (delta * x)[..., None] * b[..., None, :]

    def read(s: Array, x: Array, delta: Array, b: Array, c: Array) -> Array:
        return jnp.sum(s * c[..., None, :], -1)

    def step(s: Array, *token: Array) -> tuple[Array, Array]:
        decay, drive = terms(*token)
        s = s * decay + drive
        return s, read(s, *token)

    if name == "reference":
        y, state = scan_tokens(step, p.state, tokens, packing)
    else:
        y, state = scan_chunks(terms, read, p.state, tokens, packing, _XLA_CHUNK)
    return packing.keep_valid(y + p.d[None, None] * x).astype(p.x.dtype), state
