"""The recurrence in chunks of matrix products, in plain JAX."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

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
from lax_linear.pallas_kernels.records import given
from lax_linear.pallas_kernels.target import current_target

_EXACT = lax.Precision.HIGHEST


class Chunk(NamedTuple):
    """One chunk's part in the scan. Leading axes are [B,HV]; C is the chunk's length."""

    k_write: Array  # [C,K]: decayed to the chunk's end
    carry: Array  # [K or 1]: the decay of the whole chunk
    v: Array  # [C,V]
    k_read: Array | None = None  # [C,K]: the delta rule's read key, decayed from the chunk's start
    solve: Array | None = None  # [C,C]: turns prediction errors into the delta rule's updates


class Queries(NamedTuple):
    """What the outputs need besides, for all chunks at once."""

    q_read: Array  # [C,K]: decayed from the chunk's start
    qk: Array  # [C,C]

    def outputs(self, states: Array, updates: Array) -> Array:
        return self.q_read @ states + self.qk @ updates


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
    chunks, queries = _prepare(jax.tree.map(split, tokens), documents)
    state, found = _scan(_advance, state, chunks)
    o = queries.outputs(*found)
    return lax.collapse(o.transpose(1, 0, 3, 2, 4), 1, 3)[:, :length], state


def _own_states(tokens: tuple, states: Array, boundaries: Array, documents: Array) -> tuple[Array, Array]:
    length = documents.shape[0]
    table = chunk_table(boundaries, length)
    offset = jnp.arange(CHUNK, dtype=jnp.int32)[None]
    index = jnp.where(offset < table.size[:, None], table.start[:, None] + offset, length)
    tokens = jax.tree.map(lambda a: a[0].at[index].get(mode="fill", fill_value=0)[:, None], tokens)
    chunks, queries = _prepare(tokens, None)
    opens = table.start == boundaries[table.sequence]

    def advance(state: Array, item: tuple[Array, Array, Chunk]) -> tuple[Array, tuple[Array, Array]]:
        opens_document, initial, chunk = item
        return _advance(jnp.where(opens_document, initial[None], state), chunk)

    found = _scan(advance, states[:1], (opens, states[table.sequence], chunks))[1]
    o, last = queries.outputs(*found)[:, 0], jnp.maximum(table.first[1:] - 1, 0)
    after = _written(*jax.tree.map(lambda a: a[last, 0], (chunks, *found)))
    position = jnp.arange(length, dtype=jnp.int32) - boundaries[documents]
    empty = (jnp.diff(boundaries) == 0)[:, None, None, None]
    final = jnp.where(empty, states, after)
    return o[table.first[documents] + position // CHUNK, :, position % CHUNK][None], final


def _scan(step: Callable[..., Any], state: Array, chunks: Any) -> tuple[Array, Any]:
    """Unrolled, so that XLA fuses across steps. A CPU would only take longer to compile."""
    return lax.scan(step, state, chunks, unroll=1 if current_target().platform == "cpu" else 4)


def _advance(state: Array, chunk: Chunk) -> tuple[Array, tuple[Array, Array]]:
    """The next state; and this one with the chunk's updates."""
    u = chunk.v
    if chunk.solve is not None:
        # Solving for v and the keys before the scan would save a product here, but loses digits where keys repeat.
        u = jnp.matmul(chunk.solve, u - given(chunk.k_read) @ state, precision=_EXACT)
    return _written(chunk, state, u), (state, u)


def _written(chunk: Chunk, state: Array, u: Array) -> Array:
    return chunk.carry[..., None] * state + jnp.einsum("...ck,...cv->...kv", chunk.k_write, u)


def _prepare(tokens: tuple, documents: Array | None) -> tuple[Chunk, Queries]:
    """Everything that needs no state, for all chunks at once: [chunks,B,C,HV,·] to [chunks,B,HV,…]."""
    q, k, v, g, beta, read_key = jax.tree.map(lambda a: a.swapaxes(2, 3), tokens)
    read_key = k if read_key is None else read_key
    size = q.shape[3]
    g = jnp.moveaxis(clamp_log_decay(g), 3, 0)
    from_start, to_end = (_decay_over(span, g) for span in decay_spans(size)[-2:].astype(g.dtype))
    visible = jnp.tri(size, dtype=bool)[None, None, None]
    if documents is not None:
        column = documents[:, :, None, :, None]
        visible = visible & (column == column.mT)
        from_start = jnp.where(column == 0, from_start, 0.0)
        to_end = jnp.where(column == column[..., -1:, :], to_end, 0.0)
    pairs = _scalar_pairs if g.shape[-1] == 1 else _channel_pairs
    scores = [jnp.where(visible, a, 0.0) for a in pairs([q] if beta is None else [q, read_key], k, g)]
    chunk = Chunk(k * to_end, from_start[..., -1, :], v)
    if beta is not None:
        chunk = chunk._replace(k_read=read_key * from_start, solve=_unit_lower_inverse(beta * scores[1]) * beta.mT)
    return chunk, Queries(q * from_start, scores[0])


def _decay_over(span: Array | np.ndarray, g: Array) -> Array:
    """The decay [...,rows,·] over each row of `span`. With the tokens first in `g`, nothing is transposed for it."""
    # Local sums: differences of one running sum lose digits under strong gates, and their gradients cancel.
    return jnp.moveaxis(jnp.exp(jnp.tensordot(span, g, 1, precision=_EXACT)), 0, -2)


def _products(readers: list[Array], k: Array) -> list[Array]:
    """q·k, and the read key's, whose rounding the inverse would magnify where keys repeat."""
    return [jnp.matmul(a, k.mT, precision=precision) for a, precision in zip(readers, (None, _EXACT), strict=False)]


@jax.checkpoint
def _scalar_pairs(readers: list[Array], k: Array, g: Array) -> list[Array]:
    """Decayed reader·key for every pair of tokens; only the lower triangle is meaningful."""
    so_far = jnp.tri(k.shape[-2], dtype=g.dtype)
    between = so_far[:, None] * (1 - so_far)[None]
    decay = jnp.exp(jnp.einsum("t...,ijt->...ij", g[..., 0], between, precision=_EXACT))
    return [a * decay for a in _products(readers, k)]


def _channel_pairs(readers: list[Array], k: Array, g: Array) -> list[Array]:
    """The same for per-channel gates, level by level as `decay_spans` explains."""
    size = k.shape[-2]
    distance = np.bitwise_xor(*np.indices((size, size)))[None, None, None]
    spans = decay_spans(size)[:-2].astype(g.dtype)
    at_level = distance[None] >> np.arange(len(spans)).reshape(-1, 1, 1, 1, 1, 1) == 1

    @jax.checkpoint
    def level_pairs(span: Array, selected: Array) -> list[Array]:
        decay = _decay_over(span, g)
        return [jnp.where(selected, a, 0.0) for a in _products([a * decay for a in readers], k * decay)]

    def add_level(totals: list[Array], level: tuple) -> tuple[list[Array], None]:
        return jax.tree.map(jnp.add, totals, level_pairs(*level)), None

    diagonals = [jnp.where(distance == 0, jnp.sum(a * k, -1, keepdims=True), 0.0) for a in readers]
    return lax.scan(add_level, diagonals, (spans, at_level))[0]


@jax.custom_jvp
def _unit_lower_inverse(a: Array) -> Array:
    """(I + strict lower triangle of a)⁻¹ by block doubling, which stays accurate for repeated keys."""
    half = a.shape[-1] // 2
    if half == 0:
        return jnp.ones_like(a)
    first, second = jnp.unstack(_unit_lower_inverse(jnp.stack([a[..., :half, :half], a[..., half:, half:]])))
    corner = -functools.reduce(_product_in_order, (second, a[..., half:, :half], first))
    return jnp.block([[first, jnp.zeros_like(corner)], [corner, second]])


@_unit_lower_inverse.defjvp
def _unit_lower_inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _unit_lower_inverse(primals[0])
    left = jnp.matmul(inverse, jnp.tril(tangents[0], -1), precision=_EXACT)
    return inverse, -jnp.matmul(left, inverse, precision=_EXACT)


def _product_in_order(a: Array, b: Array) -> Array:
    """`a @ b`, summed term by term. Repeated keys give terms of alternating sign, whose strided sums would grow."""
    return functools.reduce(jnp.add, (a[..., i : i + 1] * b[..., i : i + 1, :] for i in range(a.shape[-1])))
