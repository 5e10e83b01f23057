"""The exponentials of a language model's logits and their sums, at the end of the product that makes them. For Hopper.

Float32 logits never reach memory.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.decay import LOG2_E
from lax_linear.pallas_kernels.mosaic.hopper.ping_pong import BLOCK, ROWS, Block, Tuning, product
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, interpreted, plgpu, unavailable
from lax_linear.pallas_kernels.target import Target

TUNING = Tuning(stages=6, slots=2, band=4096)
COLUMNS = BLOCK


class Exponentials(NamedTuple):
    others: Any  # [N,V]: exp(logit − shift), and zero at the label
    total: Any  # [N]: their sum, in float32
    chosen: Any  # [N]: the label's logit, in float32


def unsupported(hidden: Array, weight: Array, target: Target) -> str | None:
    if hidden.dtype != jnp.bfloat16:
        return f"it takes bfloat16, not {hidden.dtype}"
    if jax.export.is_symbolic_dim(hidden.size) or math.prod(hidden.shape[:-1]) < ROWS or weight.size == 0:
        return f"it takes at least {ROWS} tokens"
    return f"it takes widths in multiples of {TILE}" if len(weight) % TILE else unavailable(target)


def exponentials(hidden: Array, weight: Array, labels: Array, shift: Array, vocabulary: int) -> Exponentials:
    """For `hidden` [N,D] and `weight` [D,V], padded to `ROWS` and `COLUMNS`. Columns past `vocabulary` give zeros."""

    def finish(block: Block, refs: tuple[Ref, Ref], out: Exponentials) -> None:
        rows = [pl.ds(block.top + top, TILE) for top in (0, TILE)]
        per_row = [[plgpu.load(ref.at[own], layout=_by_row(), optimized=False) for ref in refs] for own in rows]
        logits, column = block.multiply(), _columns()
        for i, (own, vectors) in enumerate(zip(rows, per_row, strict=True)):
            label, offset = (lax.broadcast_in_dim(a, (TILE, TILE), (0,)) for a in vectors)
            sums = []
            for j in range(2):
                tile, left = logits[i * TILE : (i + 1) * TILE, j * TILE : (j + 1) * TILE], block.left + j * TILE
                is_label = column == label - left
                others = jnp.where(is_label, 0.0, jnp.exp2(tile * LOG2_E - offset))
                if vocabulary % COLUMNS:
                    others = jnp.where(column < vocabulary - left, others, 0.0)
                sums.append([others.sum(1), jnp.where(is_label, tile, 0.0).sum(1)])
                block.store(2 * i + j, [others], [out.others.at[block.place(i * TILE, j * TILE)]])
            for ref, *halves in zip(out[1:], *sums, strict=True):
                ref[lax.div(block.left, jnp.int32(BLOCK)), own] = halves[0] + halves[1]

    parts = jax.ShapeDtypeStruct((weight.shape[1] // BLOCK, len(hidden)), jnp.float32)
    results = Exponentials(jax.ShapeDtypeStruct((len(hidden), weight.shape[1]), hidden.dtype), parts, parts)
    inputs = labels, shift * LOG2_E
    e = product(finish, (hidden, weight), inputs, results, name="logit_exponentials", tuning=TUNING, stored=1)
    return Exponentials(e.others, e.total.sum(0), e.chosen.sum(0))


def _by_row() -> Any:
    return plgpu.Layout.WGMMA.reduce(1)


def _columns() -> Array:
    if interpreted():
        return lax.broadcasted_iota(jnp.int32, (TILE, TILE), 1)
    return plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), 1, layout=plgpu.Layout.WGMMA)
