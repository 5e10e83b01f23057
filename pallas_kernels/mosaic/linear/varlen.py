"""Where the tokens of each chunk are.

Token arrays are flat, [B·T,heads·channels]. A copy always moves a whole chunk, so a sequence's short last chunk is
written to a buffer of tails, which `join_tails` puts in place afterwards. That is TMA's way; other GPUs' copies mask.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.typing import DTypeLike

from lax_linear.pallas_kernels.chunks import CHUNK, ChunkTable, chunk_documents, chunk_table, split_chunks
from lax_linear.pallas_kernels.mosaic.hopper.pipeline import SkippedRows
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.tiles.copies import Window, add_out, copy_out
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from lax_linear.pallas_kernels.mosaic.tiles.smem import Tiles
from lax_linear.pallas_kernels.packing import Packing
from lax_linear.pallas_kernels.records import given, shaped


class VarlenTables(NamedTuple):
    documents: Array | None  # [chunks,1,CHUNK] float32: `chunk_documents`, where documents share chunks
    runs: Array  # [runs,4]: first chunk, number of chunks, first token and end token of each scan
    chunks: Array | None  # [chunks,3]: first token, size and sequence; None when all chunks are whole
    valid: Array | None  # [chunks,CHUNK] int32, and
    skips: Array | None  # [chunks]: whether any of those is 0. None when all tokens count
    valid_bits: Array | None = None  # [chunks,2] int32: `valid` for `Window`, in the streamed passes


class Chunking:
    """Moves per-token arrays between [B,T,…] and [chunks,CHUNK,…], outside the kernels."""

    def __init__(self, packing: Packing, batch: int, length: int) -> None:
        self.packing, self.batch, self.length = packing, batch, length
        self.ragged = packing.boundaries is not None or length % CHUNK != 0
        if packing.boundaries is None:
            self.boundaries = jnp.asarray(np.arange(batch + 1) * length, jnp.int32)
            row_chunks = -(-length // CHUNK)
            row, offset = np.divmod(np.arange(batch * row_chunks), row_chunks)
            start, size = row * length + offset * CHUNK, np.minimum(CHUNK, length - offset * CHUNK)
            columns = (np.arange(batch + 1) * row_chunks, row, start, size)
            self.table = ChunkTable(*(jnp.asarray(a, jnp.int32) for a in columns))
        else:
            self.boundaries, self.table = packing.boundaries, chunk_table(packing.boundaries, length)

    def split(self, x: Array) -> Array:
        """With zeros in the overhang of short chunks."""
        if self.packing.boundaries is None:
            return lax.collapse(split_chunks(x, CHUNK), 0, 2)
        return x[0].at[self._tokens(self.table.start, self.table.size)].get(mode="fill", fill_value=0)

    def join(self, x: Array) -> Array:
        if self.packing.boundaries is None:
            return x.reshape(self.batch, -1, *x.shape[2:])[:, : self.length]
        assert self.packing.documents is not None
        document = self.packing.documents[0]
        position = jnp.arange(self.length, dtype=jnp.int32) - self.boundaries[document]
        return x.reshape(-1, *x.shape[2:])[self.table.first[document] * CHUNK + position][None]

    def join_tails(self, written: "TokenOutput", like: tuple[int, ...]) -> Array:
        if written.tails is None:
            return written.body.reshape(like)
        size = jnp.diff(self.boundaries) % CHUNK
        index = self._tokens(self.boundaries[1:] - size, size).ravel()
        return written.body.at[index].set(written.tails, mode="drop").reshape(like)

    def _tokens(self, start: Array, size: Array) -> Array:
        offset = jnp.arange(CHUNK, dtype=jnp.int32)[None]
        return jnp.where(offset < size[:, None], start[:, None] + offset, self.batch * self.length)

    def varlen(self, plan: Plan) -> VarlenTables:
        documents = None
        if plan.shares_chunks:
            assert self.packing.documents is not None
            documents = chunk_documents(self.packing.documents).reshape(-1, 1, CHUNK).astype(jnp.float32)
        valid = skips = bits = None
        if plan.skips:
            tokens = jnp.ones((self.batch, self.length), bool) if self.packing.valid is None else self.packing.valid
            valid = self.split(tokens.astype(jnp.int32))
            skips = 1 - valid.min(1)
            if plan.streamed:
                bits = jnp.sum(valid.reshape(-1, 2, 32) << jnp.arange(32, dtype=jnp.int32)[None, None], 2, jnp.int32)
        table = self.table
        chunks = jnp.stack([table.start, table.size, table.sequence], 1) if plan.ragged else None
        return VarlenTables(documents, self.runs(plan.pieces), chunks, valid, skips, bits)

    def runs(self, pieces: int) -> Array:
        first, count = self.table.first[:-1, None], jnp.diff(self.table.first)[:, None]
        most = (count + pieces - 1) // pieces
        offset = jnp.arange(pieces, dtype=jnp.int32)[None] * most
        start, end = self.boundaries[:-1, None] + offset * CHUNK, self.boundaries[1:, None]
        columns = jnp.broadcast_arrays(first + offset, jnp.clip(count - offset, 0, most), start, end)
        return jnp.stack(columns, 2).reshape(-1, 4)


class TokenOutput(NamedTuple):
    body: Array  # [B·T,channels]
    tails: Array | None  # [sequences·CHUNK,channels], or None when all chunks are whole


def token_output(plan: Plan, tiles: int, dtype: DTypeLike = jnp.bfloat16) -> TokenOutput:
    width = plan.heads * tiles * TILE
    tails = shaped((plan.sequences * CHUNK, width), dtype) if plan.ragged and not plan.streamed else None
    return TokenOutput(shaped((plan.tokens, width), dtype), tails)


class ChunkWindow(NamedTuple):
    """One chunk, inside a kernel."""

    chunk: Array
    start: Array
    size: Array | int
    sequence: Array | None

    def source(self, ref: Ref, tile: Array, width: int = TILE) -> Ref:
        """The chunk's rows of a token array; `tile` counts across all heads."""
        if not on_hopper():
            return Window(ref, self.start, tile * width, rows=None if isinstance(self.size, int) else self.size)
        return ref.at[pl.ds(self.start, CHUNK), pl.ds(tile * width, width)]

    def write(self, value: Tiles, out: TokenOutput, tile: Array, *, add: bool = False) -> None:
        width, send = value.plain.shape[-1], add_out if add else copy_out

        def whole() -> None:
            send(value, self.source(out.body, tile, width))

        def short() -> None:
            tail = self._replace(start=given(self.sequence) * CHUNK)
            send(value, tail.source(out.tails, tile, width))

        if out.tails is None:
            whole()
        else:
            lax.cond(self.size >= CHUNK, whole, short)

    def skipped(self, varlen: VarlenTables) -> SkippedRows | None:
        return (
            None
            if varlen.valid is None
            else SkippedRows(given(varlen.skips)[self.chunk] > 0, varlen.valid.at[self.chunk])
        )


def chunk_window(varlen: VarlenTables, chunk: Array) -> ChunkWindow:
    if varlen.chunks is None:
        return ChunkWindow(chunk, chunk * CHUNK, CHUNK, None)
    return ChunkWindow(chunk, *(varlen.chunks[chunk, i] for i in range(3)))


class Run:
    """The chunks that one scan walks: a sequence, or a piece of one."""

    def __init__(self, plan: Plan, varlen: VarlenTables, index: Array) -> None:
        self.first, self.count, self.start, self.end = (varlen.runs[index, i] for i in range(4))
        self.sequence = lax.div(index, jnp.int32(plan.pieces))

    def window(self, step: Array) -> ChunkWindow:
        start = self.start + step * CHUNK
        return ChunkWindow(self.first + step, start, self.end - start, self.sequence)


def key_head(plan: Plan, head: Array) -> Array:
    return lax.div(head, jnp.int32(plan.group))


def read_key_tile(plan: Plan, head: Array, i: Array | int) -> Array:
    """Tile i of a value head's read key, counted across all heads."""
    return lax.div(head, jnp.int32(given(plan.read_group))) * plan.key_tiles + i
