"""The steps that a convolution's kernel walks: each document's state, then its valid tokens, and last the skipped."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.conv import ConvOperands
from lax_linear.pallas_kernels.packing import Packing


class Steps(NamedTuple):
    order: Array | None  # [B,S], as in `ConvOperands`
    owners: Array  # [B,S]: one more than each step's document, or 0 if it is skipped
    ends: Array  # [B,1], or [1,N] with `cu_seqlens`: the step that follows each sequence
    last_owners: Array  # likewise: the owner of the document that leaves the sequence's state

    def operands(self, x: Array, weight: Array, bias: Array | None, state: Array | None) -> ConvOperands:
        added = jnp.zeros_like(weight[0]) if bias is None else bias.astype(weight.dtype)
        reach = taps_in_document(self.owners, len(weight))
        reach = reach if self.order is None else jnp.where(self.order > 0, reach, 0)
        rows = None if state is None or state.size == 0 else lax.collapse(state, 0, 2)
        return ConvOperands(x, weight, added, reach, self.order, rows)

    def final_state(self, inputs: ConvOperands) -> Array:
        """In float32. `inputs.x` may have further columns."""
        kept, channels = len(inputs.weight) - 1, inputs.weight.shape[1]
        steps = lax.collapse(self.ends[..., None] + jnp.arange(-kept, 0, dtype=jnp.int32)[None, None], 1)
        order, owners = (a if a is None else jnp.take_along_axis(a, steps, 1, mode="clip") for a in self[:2])
        order = (steps + 1 if order is None else order)[..., None]
        last = jnp.take_along_axis(inputs.x, order - 1, 1, mode="clip")[..., :channels].astype(jnp.float32)
        if inputs.state is not None:
            last = jnp.where(order > 0, last, inputs.state[jnp.maximum(-1 - order[..., 0], 0)].astype(jnp.float32))
        counts = (steps >= 0) & (owners == self.last_owners.repeat(kept, 1))
        return jnp.where(counts[..., None], last, 0.0).reshape(self.ends.size, kept, channels)


def plan_steps(x: Array, packing: Packing, kept: int) -> Steps:
    """For states of `kept` inputs, which is 0 if there are none."""
    (rows, length), valid, own_states = x.shape[:2], packing.valid, packing.boundaries is not None
    zeros = jnp.zeros_like(x, jnp.int32, shape=(rows, length))
    documents = zeros if packing.documents is None else packing.documents
    owners, tokens = packing.keep_valid(documents + 1), zeros + lax.broadcasted_iota(jnp.int32, zeros.shape, 1)
    sequences = packing.num_states(rows) // rows  # in a row
    row, slot = jnp.indices((rows, sequences * kept), jnp.int32)
    state_order, last_owners = -1 - (row * kept + slot), documents[:, -1:] + 1
    if valid is None:
        order = jnp.concatenate([state_order, tokens + 1], 1) if kept else None
        owners = jnp.pad(owners, ((0, 0), (kept, 0)), constant_values=1)
        return Steps(order, owners, zeros[:, :1] + (kept + length), last_owners)
    so_far = jnp.pad(jnp.cumsum(valid, 1, dtype=jnp.int32), ((0, 0), (1, 0)))
    bounds = so_far[:, ::length] if packing.boundaries is None else so_far[:, packing.boundaries]
    sequence, earlier = slot // max(kept, 1), so_far[:, :-1]
    places = jnp.where(
        valid, earlier + kept * (owners if own_states else 1), sequences * kept + so_far[:, -1:] + tokens - earlier
    )
    places = jnp.concatenate([bounds[:, :-1].repeat(kept, 1) + slot, places], 1)
    tables = jnp.stack([jnp.concatenate(a, 1) for a in ((state_order, tokens + 1), (sequence + 1, owners))], 2)
    order, owners = jnp.unstack(jnp.zeros_like(tables).at[jnp.arange(rows)[:, None], places].set(tables), axis=2)
    counted = jnp.arange(1, sequences + 1, dtype=jnp.int32)[None]
    return Steps(order, owners, bounds[:, 1:] + kept * counted, counted if own_states else last_owners)


def taps_in_document(owners: Array, width: int) -> Array:
    """[B,S]: how many of each step's taps have its owner, or 0 if it has none."""
    earlier = jnp.pad(owners, ((0, 0), (width - 1, 0)))
    taps = ((earlier[:, j : j + owners.shape[1]] == owners).astype(jnp.int32) for j in range(width))
    return jnp.where(owners > 0, functools.reduce(jnp.add, taps), 0)
