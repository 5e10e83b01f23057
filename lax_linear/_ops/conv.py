"""The short depthwise convolution in front of a recurrence."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from lax_linear._ops import backends
from lax_linear._ops.checks import accumulator_dtype, at_most, check_rank, check_shape, float_array
from lax_linear._ops.conv_steps import plan_steps, taps_in_document
from lax_linear._ops.derivatives import differentiable_as
from lax_linear._ops.dispatch import choose_implementation
from lax_linear._ops.packing import PACKING_AXES, inverse_order, permute_tokens
from lax_linear._ops.refusal import spoiled
from lax_linear._ops.sharding.sequence import bad_packing, describe_tokens, scan_in_pieces
from lax_linear._ops.sharding.shards import per_shard
from lax_linear.pallas_kernels.conv import ConvOperands
from lax_linear.pallas_kernels.packing import Packing

LEAST_TOKENS = 64  # to go on from a state on a kernel; XLA fuses fewer with their neighbours


def causal_conv1d(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: str | None = None,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    cu_seqlens: ArrayLike | None = None,
    sequence_axis: Hashable | None = None,
    implementation: str | None = None,
) -> tuple[Array, Array]:
    """Depthwise causal convolution: `y_t = activation(bias + Σ_j weight[j] · x[t − (W−1) + j])`.

    Args:
        x: [B,T,C].
        weight: [W,C], oldest tap first.
        bias: [C], or None.
        activation: None or "silu".
        initial_state: the W−1 inputs before `x`: [B,W−1,C], or [N,W−1,C] with `cu_seqlens`. Defaults to zeros.
        mask, segment_ids, cu_seqlens, sequence_axis, implementation: as in `linear_attention`. The window passes
            over masked tokens and never reaches into another document.

    Returns:
        The output, with `x`'s shape and dtype, and the last W−1 inputs, in the dtype of `initial_state` or `x`.

    Example:
        >>> import jax.numpy as jnp, lax_linear as ll
        >>> y, state = ll.causal_conv1d(jnp.array([[[1.0], [2.0], [3.0]]]), jnp.array([[10.0], [1.0]]))
        >>> y.ravel().tolist(), state.ravel().tolist()
        ([1.0, 12.0, 23.0], [3.0])
    """
    x, weight = float_array("x", x), float_array("weight", weight)
    check_rank("x", x, "B,T,C")
    check_rank("weight", weight, "W,C")
    batch, length, channels = x.shape
    check_shape("weight", weight, {"W,C": (max(len(weight), 1), channels)})
    if bias is not None:
        bias = float_array("bias", bias)
        check_shape("bias", bias, {"C": (channels,)})
    if activation not in (None, "silu"):
        raise ValueError(f"activation must be None or 'silu', got {activation!r}")
    packing, piece = describe_tokens(sequence_axis, x.shape, mask, segment_ids, cu_seqlens)
    state, shape = None, (packing.num_states(batch), len(weight) - 1, channels)
    if initial_state is not None:
        state = float_array("initial_state", initial_state)
        check_shape("initial_state", state, {"B,W−1,C" if cu_seqlens is None else "N,W−1,C": shape})
    continues = state is not None or piece is not None
    name = _choose(x, weight, implementation, continues=continues)
    refused = bad_packing(sequence_axis, length, mask, cu_seqlens)
    weight = spoiled(weight, refused)

    def run(state: Array | None) -> tuple[Array, Array]:
        options = {"activation": activation, "has_gaps": mask is not None and not at_most(length, 1)}
        call: Any = functools.partial(_run, name=name, **options)
        if continues and implementation is None and backends.is_kernel(name):  # XLA's path has every derivative.
            call = differentiable_as(functools.partial(_run, name="xla", **options), call)
        y, state = call((x, weight, bias, state, packing))
        return y, spoiled(state, refused)

    if piece is None:
        return run(state)
    start = jnp.zeros(shape, x.dtype) if state is None else state
    if start.size == 0:
        return run(None)[0], start
    # Each piece sends its last W−1 inputs and their number, since a halo may reach over several short pieces.
    return scan_in_pieces(piece, run, start, _pushed_back, piece.counts(batch, length))


def _choose(x: Array, weight: Array, requested: str | None, *, continues: bool) -> str:
    needs: backends.Needs = {"initial_state": "it takes no initial_state or sequence_axis"} if continues else {}
    if continues and requested is None and at_most(x.shape[1], LEAST_TOKENS - 1):
        requested = "xla"
    # Going on from a state is mostly inference, where XLA needs one pass as well: no reason to warn.
    return choose_implementation("causal_conv1d", requested, x, weight, needs=needs, warn=not continues)


def _pushed_back(history: Array, counts: Array) -> Array:
    """`history` after `counts` inputs of zero."""
    kept = counts[:, None, None] + jnp.arange(history.shape[1], dtype=jnp.int32)[None, :, None]
    return jnp.take_along_axis(history, kept, 1, mode="fill", fill_value=0)


@functools.partial(jax.jit, static_argnames=("activation", "name", "has_gaps"))
def _run(arrays: tuple, **options: Any) -> tuple[Array, Array]:
    state = "b.h" if arrays[-1].boundaries is None else "..h"
    axes = ("b.h", ".h", "h", state, PACKING_AXES)
    local = functools.partial(_on_one_device, **options)
    return per_shard(local, arrays, axes, ("b.h", state), opaque=backends.is_kernel(options["name"]))


def _on_one_device(
    x: Array,
    weight: Array,
    bias: Array | None,
    state: Array | None,
    packing: Packing,
    activation: str | None,
    name: str,
    has_gaps: bool,
) -> tuple[Array, Array]:
    if x.size and backends.can("causal_conv1d", name, "any_order"):
        steps = plan_steps(x, packing, 0 if state is None else state.shape[1])
        inputs = steps.operands(x, weight.astype(jnp.float32), bias, state)
        y = backends.kernels("causal_conv1d", name).convolve(inputs, activation == "silu")
        return y, steps.final_state(inputs).astype(x.dtype if state is None else state.dtype)
    if state is None:
        state = jnp.zeros_like(x, shape=(packing.num_states(x.shape[0]), len(weight) - 1, x.shape[2]))
    if x.size == 0:
        return x, state
    weight = weight.astype(accumulator_dtype(x))

    def convolve(x: Array, history: Array, packing: Packing) -> tuple[Array, Array]:
        inputs = packing.keep_valid(x)
        if history.dtype != x.dtype:
            inputs, history = inputs.astype(weight.dtype), history.astype(weight.dtype)
        y, history = (_token_by_token if name == "reference" else _shifted)(inputs, weight, history, packing)
        if backends.is_kernel(name):  # Only the final state is XLA's; the compiler drops its output.
            added = jnp.zeros_like(weight[0]) if bias is None else bias.astype(weight.dtype)
            operands = ConvOperands(x, weight, added, _reach(x, len(weight), packing))
            return backends.kernels("causal_conv1d", name).convolve(operands, activation == "silu"), history
        if bias is not None:
            y = y + bias.astype(y.dtype)[None, None]
        return packing.keep_valid((jax.nn.silu(y) if activation == "silu" else y).astype(x.dtype)), history

    run = functools.partial(_without_gaps, convolve) if has_gaps and name != "reference" else convolve
    y, history = run(x, state, packing)
    return y, history.astype(state.dtype)


def _reach(x: Array, width: int, packing: Packing) -> Array:
    """[B,T]: how many of each token's taps fall on valid tokens of its document."""
    owners = jnp.zeros_like(x, jnp.int32, shape=x.shape[:2]) if packing.documents is None else packing.documents
    return taps_in_document(packing.keep_valid(owners + 1), width)


def _token_by_token(x: Array, weight: Array, states: Array, packing: Packing) -> tuple[Array, Array]:
    batch, length = x.shape[:2]
    valid = jnp.ones((batch, length), bool) if packing.valid is None else packing.valid
    own_states = packing.boundaries is not None

    def step(states: Array, token: tuple[Array, ...]) -> tuple[Array, Array]:
        x, valid, owner, resets = token
        before = states[owner] if own_states else jnp.where(resets[:, None, None], 0.0, states)
        window = jnp.concatenate([before, x[:, None]], 1)
        after = jnp.where(valid[:, None, None], window[:, 1:], before)
        states = states.at[owner].set(after) if own_states else after
        return states, jnp.sum(window.astype(weight.dtype) * weight[None], 1)

    tokens = x, valid, packing.documents, packing.starts(batch, length)
    states, y = lax.scan(step, states, jax.tree.map(lambda a: a.swapaxes(0, 1), tokens))
    return y.swapaxes(0, 1), states


def _without_gaps(convolve: Callable[..., Any], x: Array, states: Array, packing: Packing) -> tuple[Array, Array]:
    """Move each row's valid tokens to its front, convolve, and move the outputs back."""
    assert packing.valid is not None
    count = jnp.cumsum(packing.valid, 1, dtype=jnp.int32)
    token = lax.broadcasted_iota(jnp.int32, count.shape, 1)
    place = jnp.where(packing.valid, count - 1, count[:, -1:] + token - count)
    source = inverse_order(place)
    valid, documents, boundaries = token < count[:, -1:], packing.documents, packing.boundaries
    if documents is not None:
        documents = jnp.where(valid, permute_tokens(documents, source), documents[:, -1:])
    if boundaries is not None:
        boundaries = jnp.pad(count[0], (1, 0))[boundaries]
    y, states = convolve(permute_tokens(x, source), states, Packing(valid, documents, boundaries))
    return permute_tokens(y, place), states


def _shifted(x: Array, weight: Array, states: Array, packing: Packing) -> tuple[Array, Array]:
    """A sum of shifted copies of `x`, which XLA fuses into one pass. No gap may precede a valid token."""
    if packing.boundaries is not None:
        return _shifted_own_states(x, weight, states, packing)
    length, width = x.shape[1], len(weight)
    inputs = jnp.concatenate([states, x], 1)
    documents = None if packing.documents is None else jnp.pad(packing.documents, ((0, 0), (width - 1, 0)))

    def tap(j: int) -> Array:
        shifted = inputs[:, j : j + length]
        if documents is not None:
            shifted = jnp.where((documents[:, j : j + length] == documents[:, width - 1 :])[..., None], shifted, 0.0)
        return shifted.astype(weight.dtype) * weight[j][None, None]

    def last(a: Array) -> Array:
        if packing.valid is None:
            return a[:, length:]
        index = jnp.sum(packing.valid, 1, jnp.int32)[:, None] + jnp.arange(width - 1, dtype=jnp.int32)[None]
        return jnp.take_along_axis(a, index[..., None], 1)

    states = last(inputs)
    if documents is not None:
        states = jnp.where(last(documents[..., None]) == documents[:, -1:, None], states, 0.0)
    return functools.reduce(jnp.add, map(tap, range(width))), states


def _shifted_own_states(x: Array, weight: Array, states: Array, packing: Packing) -> tuple[Array, Array]:
    assert packing.valid is not None and packing.documents is not None and packing.boundaries is not None
    width = len(weight)
    inputs = jnp.concatenate([x[0], states.reshape(-1, x.shape[2])])
    starts, ends = packing.boundaries[:-1], jnp.minimum(packing.boundaries[1:], jnp.sum(packing.valid, dtype=jnp.int32))

    def read(document: Array, token: Array) -> Array:
        """A document's input at `token`; before its start, that is in its state."""
        offset = token - starts[document]
        return inputs[jnp.where(offset >= 0, token, x.shape[1] + (document + 1) * (width - 1) + offset)]

    token = jnp.arange(x.shape[1], dtype=jnp.int32)
    taps = (read(packing.documents[0], token - (width - 1 - j)) for j in range(width))
    y = functools.reduce(jnp.add, (a.astype(weight.dtype) * w[None] for a, w in zip(taps, weight, strict=True)))
    document, slot = jnp.indices(states.shape[:2], jnp.int32)
    return y[None], read(document, ends[:, None] - (width - 1) + slot)
