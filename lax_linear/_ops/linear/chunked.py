"""The recurrence in chunks of matrix products, in plain JAX."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from lax_linear._ops.checks import at_most
from lax_linear._ops.linear.inputs import plain_tokens, starting_state
from lax_linear.pallas_kernels.chunks import CHUNK, chunk_documents, chunk_table, decay_spans, split_chunks
from lax_linear.pallas_kernels.decay import clamp_log_decay
from lax_linear.pallas_kernels.operands import Operands, Options
from lax_linear.pallas_kernels.packing import Packing

_EXACT = lax.Precision.HIGHEST


class Chunk(NamedTuple):
    """One chunk's part in the scan. Leading axes are [B,HV]; C is the chunk's length."""

    scores: Array  # [C,C]: decayed q·k
    q: Array  # [C,K], decayed from the chunk's start
    k_write: Array  # [C,K], decayed to its end
    carry: Array  # [K or 1]: the decay of the whole chunk
    v: Array  # [C,V]
    k_read: Array | None  # [C,K], decayed from the start
    solve: Array | None  # [C,C]: turns prediction errors into the delta rule's updates


def linear_attention(x: Operands, packing: Packing, options: Options) -> tuple[Array, Array]:
    tokens, state = plain_tokens(x, packing, options), starting_state(x, packing)
    if packing.boundaries is None:
        o, state = _rows(tokens, state, packing.documents)
    else:
        assert packing.documents is not None
        o, state = _own_states(tokens, state, packing.boundaries, packing.documents[0])
    return packing.keep_valid(o).astype(x.v.dtype), state


def _rows(tokens: tuple, state: Array, documents: Array | None) -> tuple[Array, Array]:
    length = tokens[0].shape[1]
    size = 1 << (length - 1).bit_length() if at_most(length, CHUNK) else CHUNK

    def split(a: Array) -> Array:
        return split_chunks(a, size).swapaxes(0, 1)

    if documents is not None:
        documents = chunk_documents(documents, size).swapaxes(0, 1)
    state, o = lax.scan(_advance, state, _prepare(jax.tree.map(split, tokens), documents))
    return lax.collapse(o.transpose(1, 0, 3, 2, 4), 1, 3)[:, :length], state


def _own_states(tokens: tuple, states: Array, boundaries: Array, documents: Array) -> tuple[Array, Array]:
    length = documents.shape[0]
    table = chunk_table(boundaries, length)
    offset = jnp.arange(CHUNK, dtype=jnp.int32)[None]
    index = jnp.where(offset < table.size[:, None], table.start[:, None] + offset, length)
    chunks = _prepare(jax.tree.map(lambda a: a[0].at[index].get(mode="fill", fill_value=0)[:, None], tokens), None)
    opens = table.start == boundaries[table.sequence]

    def advance(state: Array, item: tuple[Array, Array, Chunk]) -> tuple[Array, list[Array]]:
        opens_document, initial, chunk = item
        state, o = _advance(jnp.where(opens_document, initial[None], state), chunk)
        return state, [state[0], o[0]]

    after, o = lax.scan(advance, states[:1], (opens, states[table.sequence], chunks))[1]
    position = jnp.arange(length, dtype=jnp.int32) - boundaries[documents]
    empty = (jnp.diff(boundaries) == 0)[:, None, None, None]
    final = jnp.where(empty, states, after[jnp.maximum(table.first[1:] - 1, 0)])
    return o[table.first[documents] + position // CHUNK, :, position % CHUNK][None], final


def _advance(state: Array, chunk: Chunk) -> tuple[Array, Array]:
    u = chunk.v
    if chunk.solve is not None and chunk.k_read is not None:
        u = jnp.matmul(chunk.solve, u - chunk.k_read @ state, precision=_EXACT)
    o = chunk.q @ state + chunk.scores @ u
    return chunk.carry[..., None] * state + chunk.k_write.mT @ u, o


def _prepare(tokens: tuple, documents: Array | None) -> Chunk:
    """Everything that needs no state, for all chunks at once: [chunks,B,C,HV,·] to [chunks,B,HV,…]."""
    q, k, v, g, beta, read_key = jax.tree.map(lambda a: a.swapaxes(2, 3), tokens)
    read_key = k if read_key is None else read_key
    g, size = clamp_log_decay(g), q.shape[3]
    spans = decay_spans(size).astype(g.dtype)
    from_start, to_end = _decay_over(spans[-2], g), _decay_over(spans[-1], g)
    visible = jnp.tri(size, dtype=bool)[None, None, None]
    if documents is not None:
        column = documents[:, :, None, :, None]
        visible = visible & (column == column.mT)
        from_start = jnp.where(column == 0, from_start, 0.0)
        to_end = jnp.where(column == column[..., -1:, :], to_end, 0.0)
    readers = q[None] if beta is None else jnp.stack([q, read_key])
    pairs = _scalar_pairs if g.shape[-1] == 1 else _channel_pairs
    scores = jnp.where(visible[None], pairs(readers, k, g), 0.0)
    chunk = Chunk(scores[0], q * from_start, k * to_end, from_start[..., -1, :], v, None, None)
    if beta is None:
        return chunk
    return chunk._replace(k_read=read_key * from_start, solve=_unit_lower_inverse(beta * scores[1]) * beta.mT)


def _decay_over(span: Array | np.ndarray, g: Array) -> Array:
    # Local sums: differences of one running sum lose digits under strong gates, and their gradients cancel.
    return jnp.exp(jnp.einsum("it,...tc->...ic", span, g, precision=_EXACT))


def _scalar_pairs(readers: Array, k: Array, g: Array) -> Array:
    """Decayed reader·key for every pair of tokens; only the lower triangle is meaningful."""
    size = k.shape[-2]
    after_key = jnp.where(jnp.tri(size, k=-1, dtype=bool)[None, None, None], g, 0.0)
    return jnp.matmul(readers, k.mT[None], precision=_EXACT) * _decay_over(np.tri(size, dtype=g.dtype), after_key)[None]


def _channel_pairs(readers: Array, k: Array, g: Array) -> Array:
    """The same for per-channel gates, level by level as `decay_spans` explains."""
    size = k.shape[-2]
    distance = np.bitwise_xor(*np.indices((size, size)))[None, None, None, None]
    spans = decay_spans(size)[:-2].astype(g.dtype)
    at_level = distance[None] >> np.arange(len(spans)).reshape(-1, 1, 1, 1, 1, 1, 1) == 1

    @jax.checkpoint
    def level_pairs(span: Array, selected: Array) -> Array:
        decay = _decay_over(span, g)
        return jnp.where(selected, jnp.matmul(readers * decay[None], (k * decay).mT[None], precision=_EXACT), 0.0)

    diagonal = jnp.where(distance == 0, jnp.sum(readers * k[None], -1, keepdims=True), 0.0)
    return lax.scan(lambda total, level: (total + level_pairs(*level), None), diagonal, (spans, at_level))[0]


@jax.custom_jvp
def _unit_lower_inverse(a: Array) -> Array:
    """(I + strict lower triangle of a)⁻¹ by block doubling, which stays accurate for repeated keys."""
    size = a.shape[-1]
    distance = np.bitwise_xor(*np.indices((size, size)))[None, None, None]
    a = jnp.tril(a, -1)

    def double(level: Array, inverse: Array) -> Array:
        return inverse - _sandwich(inverse, jnp.where(jnp.asarray(distance, level.dtype) >> level == 1, a, 0.0))

    pairs = jnp.where(distance == 0, 1.0, jnp.where(distance == 1, -a, 0.0))
    return lax.fori_loop(1, size.bit_length() - 1, double, pairs)


@_unit_lower_inverse.defjvp
def _unit_lower_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse(primals[0])
    return inverse, -_sandwich(inverse, jnp.tril(tangents[0], -1))


def _sandwich(outer: Array, inner: Array) -> Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision=_EXACT), outer, precision=_EXACT)
