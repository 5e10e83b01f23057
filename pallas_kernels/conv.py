"""The arguments of the short convolution, as its kernels take them."""

from typing import NamedTuple

from jax import Array

MOST_TAPS = 8


class ConvOperands(NamedTuple):
    """A row is convolved along S steps. Without an `order` those are its tokens."""

    x: Array  # [B,T,C]
    weight: Array  # [W,C], float32
    bias: Array  # [C], float32
    reach: Array  # [B,S] int32: how many of a step's taps, from the newest, lie in its document; 0 if it is skipped
    order: Array | None = None  # [B,S] int32: n for token n − 1, and −n for row n − 1 of `state`; each comes once
    state: Array | None = None  # [N·(W−1),C]
