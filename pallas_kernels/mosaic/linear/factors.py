"""The per-token factors of one chunk and head: a scalar gate's decays, the l2 norms, beta and the documents."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.chunks import CHUNK
from lax_linear.pallas_kernels.mosaic.launch import Ref
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.tiles.fragments import (
    ROWS,
    Axis,
    above,
    below,
    keep,
    load_per_column,
    lower,
    per_column,
    per_row,
    upper,
    where,
)

Q, K = 0, 1  # the rows of the norms
READ_KEY = 2  # which is never normalised
# The rows of the scalars. GATE is a scalar gate's running sum in base 2; READING and WRITING are its decays from the
# incoming state and to the outgoing one. `TokenWeights` take the rows BETA and OWN.
DOCUMENT, BETA, GATE, READING, WRITING, OWN = range(6)

# Beta's gradient is z·u / beta, so the forward pass never lets beta reach zero.
MIN_BETA = 2.0**-60


class Factors:
    """Vectors lie along `axis`; pairwise tiles need `ROWS`. `norms` holds any reciprocal lengths of q and k."""

    def __init__(self, plan: Plan, scalars: Ref, norms: Ref, axis: Axis = ROWS) -> None:
        self.plan, self.scalars, self.norms, self.axis = plan, scalars, norms, axis
        self.reader = READ_KEY if plan.read_group else K  # with which the delta rule reads the state

    def beta(self) -> Array:
        return self._row(BETA)

    def nonzero_beta(self) -> Array:
        return jnp.maximum(self.beta(), MIN_BETA)

    def own_weight(self) -> Array:
        return self._row(OWN)

    def norm(self, which: Array | int) -> Array:
        as_given = self.norms is None or (isinstance(which, int) and which == READ_KEY)
        return self.axis.zeros() + 1.0 if as_given else self.axis.load(self.norms.at[which])

    def q_scale(self) -> Array:
        return self.norm(Q) * self.plan.options.scale

    def reading(self, factor: Array) -> Array:
        """`factor` for the tokens that see the incoming state, and zero for later documents."""
        return keep(self._row(DOCUMENT) == 0, factor) if self.plan.shares_chunks else factor

    def writing(self, factor: Array) -> Array:
        """`factor` for the tokens that reach the outgoing state, and zero for earlier documents."""
        return keep(self._row(DOCUMENT) == self._last(DOCUMENT), factor) if self.plan.shares_chunks else factor

    def carrying(self, factor: Array) -> Array:
        """`factor` if the incoming state reaches the outgoing one."""
        return factor * jnp.where(self._last(DOCUMENT) == 0, 1.0, 0.0) if self.plan.shares_chunks else factor

    def within_documents(self, pairs: Array) -> Array:
        """`pairs`, with zeros where the two tokens are in different documents."""
        if not self.plan.shares_chunks:
            return pairs
        return keep(per_row(self._row(DOCUMENT)) == per_column(load_per_column(self.scalars.at[DOCUMENT])), pairs)

    def q_read(self) -> Array:
        return self.q_scale() * self._row(READING)

    def k_read(self) -> Array:
        return self.norm(K) * self._row(READING)

    def k_write(self) -> Array:
        factor = self.norm(K) * self._row(WRITING)
        return factor * self.beta() if self.plan.weighted else factor

    def carry(self) -> Array:
        return self.axis.zeros() + self._last(READING)

    def decays(self) -> tuple[Array, Array]:
        """The rows READING and WRITING, from the others."""
        gate = self._row(GATE)
        return self.reading(jnp.exp2(gate)), self.writing(jnp.exp2(self._last(GATE) - gate))

    def normalised(self, products: Array, reader: Array | int, *, transposed: bool = False, sign: Any = 1.0) -> Array:
        """Products of q or k (`reader`, along rows unless transposed) with k, scaled as their factors would be."""
        scale = jnp.where(reader == Q, self.plan.options.scale, 1.0).astype(jnp.float32) * sign
        if self.norms is None:
            return products * scale
        row, column = (K, reader) if transposed else (reader, K)
        return products * per_row(self.norm(row) * scale) * per_column(load_per_column(self.norms.at[column]))

    def decayed(self, products: Array, *, diagonal: bool, transposed: bool = False) -> Array:
        """Products of a later token (along rows unless transposed) and an earlier one, times the decay between."""
        row, column = per_row(self._row(GATE)), per_column(load_per_column(self.scalars.at[GATE]))
        if self.plan.weighted:
            later = per_row(self.beta()) if transposed else per_column(load_per_column(self.scalars.at[BETA]))
            products *= where(lambda i, j: i - j == 0, per_row(self.own_weight()), later) if diagonal else later
        visible = (upper if diagonal else above) if transposed else (lower if diagonal else below)
        return self.within_documents(where(visible, products * jnp.exp2(column - row if transposed else row - column)))

    def _row(self, row: int) -> Array:
        return self.axis.load(self.scalars.at[row])

    def _last(self, row: int) -> Array:
        return self.scalars[row, CHUNK - 1]
