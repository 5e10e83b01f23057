"""What the three passes share: blocks of tokens in memory, and their scores."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.attention import AttentionOptions
from lax_linear.pallas_kernels.flash.driver import WIDEST
from lax_linear.pallas_kernels.flash.softmax import Arithmetic, Scores
from lax_linear.pallas_kernels.triton import fast_math
from lax_linear.pallas_kernels.triton.backend import Ref, iota, load, matmul, store, tile_size
from lax_linear.pallas_kernels.triton.flash.tuning import leading


class Block(NamedTuple):
    """`size` tokens of one head in arrays [B,T,H,·]."""

    row: Array
    head: Array
    number: Array
    size: int
    live: Array | None = None  # [size]: the tokens to touch, by default those inside the array
    inside: bool = False  # known not to overhang the array

    @property
    def tokens(self) -> pl.Slice:
        return pl.ds(self.number * self.size, self.size)

    def per_token(self, ref: Ref) -> Array:
        """From [B,T] or [B,H,T], padded to whole blocks."""
        return ref[self.row, self.tokens] if ref.ndim == 2 else ref[self.row, self.head, self.tokens]

    def load(self, ref: Ref) -> Array:
        return load(ref, *self._place(ref))

    def store(self, ref: Ref, value: Array, *leading: Array) -> None:
        index, mask = self._place(ref)
        store(ref, (*leading, *index), value, mask)

    def zeros(self, ref: Ref) -> Array:
        return jnp.zeros((self.size, tile_size(ref.shape[-1], WIDEST)), jnp.float32)

    def _place(self, ref: Ref) -> tuple[tuple, Array | None]:
        length, _, channels = ref.shape[-3:]
        width, masks = tile_size(channels, WIDEST), []
        if self.live is not None:
            masks.append(self.live[:, None])
        elif length < self.size or (length % self.size and not self.inside):
            masks.append(self.number * self.size + iota((self.size, 1)) < length)
        if width != channels:
            masks.append(iota((1, width), 1) < channels)
        mask = functools.reduce(operator.and_, masks) if masks else None
        return (self.row, self.tokens, self.head, leading(width, self.row)), mask


def score(rows: Sequence[Array], columns: Sequence[Array], options: AttentionOptions) -> Scores:
    dtype = rows[0].dtype
    products = functools.reduce(operator.add, (matmul(a, b.T, dtype) for a, b in zip(rows, columns, strict=True)))
    return Scores.of(products, options, arithmetic(dtype))


def arithmetic(dtype: Any) -> Arithmetic:
    tanh = jnp.tanh if dtype == jnp.float32 else fast_math.rough_tanh
    return Arithmetic(fast_math.exp2, fast_math.log2, tanh, fast_math.reciprocal, fast_math.fma, lambda a: a[:, None])
