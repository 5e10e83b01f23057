"""A gate's activation, and the way of beta and a scalar gate to the rows that `Factors` reads and back.

g = −e^a_log·softplus(x + dt_bias), or lower_bound·sigmoid(e^a_log·(x + dt_bias));  G = cumsum(max(g, −30))
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from lax_linear.pallas_kernels.decay import LOG2_E, MIN_LOG_DECAY
from lax_linear.pallas_kernels.mosaic.launch import Ref
from lax_linear.pallas_kernels.mosaic.linear.factors import (
    BETA,
    DOCUMENT,
    GATE,
    MIN_BETA,
    OWN,
    READING,
    WRITING,
    Factors,
)
from lax_linear.pallas_kernels.mosaic.linear.plan import Plan
from lax_linear.pallas_kernels.mosaic.linear.varlen import VarlenTables
from lax_linear.pallas_kernels.mosaic.tiles.fragments import keep, load_per_row, row_zeros
from lax_linear.pallas_kernels.mosaic.tiles.smem import synchronize
from lax_linear.pallas_kernels.mosaic.tiles.vectors import post, running_sums, total
from lax_linear.pallas_kernels.records import given


class Activated(NamedTuple):
    g: Array  # the log decay, not yet clamped; zero for skipped tokens
    by_input: Array | None = None  # its derivatives, for a raw gate
    by_a_log: Array | None = None


def activated(x: Array, rate: Array | None, lower_bound: float | None, valid: Array | None) -> Activated:
    """`x` is the log decay, or with `rate = exp(a_log)` a raw gate plus its bias."""

    def counted(value: Array) -> Array:
        return value if valid is None else keep(valid, value)

    if rate is None:
        return Activated(counted(x))
    x = jnp.minimum(jnp.maximum(counted(x), -1e30), 1e30)
    if lower_bound is None:
        small, sigmoid, _ = _logistic(x)
        # log(1 + small) alone would round the slowest decays away.
        log1p = jnp.where(small < 0.03, small * (1 + small * (small * (1 / 3) - 0.5)), jnp.log(1 + small))
        g = counted((jnp.maximum(x, 0.0) + log1p) * -rate)
        return Activated(g, sigmoid * -rate, g)
    _, sigmoid, slope = _logistic(x * rate)
    by_input = slope * (rate * lower_bound)
    return Activated(counted(sigmoid * lower_bound), by_input, by_input * x)


def clamped(g: Array) -> Array:
    return jnp.maximum(g, MIN_LOG_DECAY)


def _logistic(x: Array) -> tuple[Array, Array, Array]:
    """e^−|x|, sigmoid(x) and its slope."""
    small = jnp.exp2(jnp.abs(x) * -LOG2_E)
    root = lax.rsqrt(1 + small)  # one instruction, where a division takes a dozen
    large = root * root
    return small, jnp.where(x >= 0, large, small * large), small * large * large


# What each warpgroup sums over its tile of channels. Per token: beta's gradient times beta, and the gradients of the
# log decay from the chunk's start and to its end. Per key channel: the gradient of the whole chunk's log decay.
Z_U, FROM_START, TO_END, CARRY = SUMS = range(4)
# Under `TokenWeights`, Z_U is what the pairs add to TO_END, and the gradient of the own weight follows.
D_OWN = len(SUMS)


class TokenScalars(NamedTuple):
    """None where the call has none. The gate is a log decay, or with `rate` the parts of a `RawDecay`."""

    beta: Array | None = None  # [chunks,CHUNK,HV]; or the later weight
    gate: Array | None = None  # [chunks,CHUNK,HV]
    rate: Array | None = None  # [HV] float32: exp(a_log)
    bias: Array | None = None  # [HV] float32
    own_weight: Array | None = None  # [chunks,CHUNK,HV]


class FetchedScalars(NamedTuple):
    """One chunk and head, in registers."""

    scalars: TokenScalars
    documents: Array | None
    valid: Array | None

    def counted(self, value: Array) -> Array:
        return value if self.valid is None else keep(self.valid > 0, value)

    def gate(self, plan: Plan) -> Activated:
        _, gate, rate, bias, _ = self.scalars
        x = given(gate).astype(jnp.float32)
        return activated(
            x if bias is None else x + bias, rate, plan.lower_bound, None if self.valid is None else self.valid > 0
        )


def count_rows(plan: Plan) -> int:
    return GATE if plan.per_channel else OWN + plan.weighted


def rows_in_use(plan: Plan) -> list[int]:
    used = {DOCUMENT: plan.shares_chunks, BETA: plan.delta} | dict.fromkeys(range(GATE, OWN), not plan.per_channel)
    return [row for row in used if used[row]]


def fetch_scalars(x: TokenScalars, varlen: VarlenTables, chunk: Array, head: Array) -> FetchedScalars:
    def vector(ref: Ref, *index: Any) -> Array | None:
        return None if ref is None else load_per_row(ref.at[chunk, *index])

    tokens = (vector(ref, slice(None), head) for ref in (x.beta, x.gate))
    heads = (None if ref is None else ref[head] for ref in (x.rate, x.bias))
    scalars = TokenScalars._make((*tokens, *heads, vector(x.own_weight, slice(None), head)))
    return FetchedScalars(scalars, vector(varlen.documents, DOCUMENT), vector(varlen.valid))


def write_scalars(plan: Plan, fetched: FetchedScalars, rows: Ref) -> None:
    """As `post` does: no warp may still be reading the rows, and none may until the next barrier."""
    if plan.shares_chunks:
        post(rows.at[DOCUMENT], given(fetched.documents))
    if plan.delta:
        post(rows.at[BETA], fetched.counted(given(fetched.scalars.beta).astype(jnp.float32)))
    if plan.weighted:
        later = fetched.counted(given(fetched.scalars.beta))
        post(rows.at[BETA], jnp.where(jnp.abs(later) < MIN_BETA, MIN_BETA, later))
        post(rows.at[OWN], fetched.counted(given(fetched.scalars.own_weight)))
    if not plan.per_channel:
        post(rows.at[READING], clamped(fetched.gate(plan).g) * LOG2_E)  # as scratch
        synchronize()
        post(rows.at[GATE], running_sums([rows.at[READING]]))
        synchronize()
        for row, decay in zip((READING, WRITING), Factors(plan, rows, None).decays(), strict=True):
            post(rows.at[row], decay)


def sum_of_tiles(sums: Ref, kind: int, tiles: int) -> Array:
    return sum((load_per_row(sums.at[kind, i]) for i in range(tiles)), row_zeros())


def gate_gradient(factors: Factors, sums: Ref, fetched: FetchedScalars) -> tuple[Array, Activated]:
    """The log decay's gradient: those of its sums, spread over their tokens within each document."""
    plan = factors.plan
    documents = factors.scalars.at[DOCUMENT] if plan.shares_chunks else None
    from_start, to_end, carry = (
        [sums.at[kind, i] for i in range(plan.key_tiles)] for kind in (FROM_START, TO_END, CARRY)
    )
    dg = running_sums(from_start, documents, reverse=True) + running_sums(to_end, documents, own=False) + total(carry)
    gate = fetched.gate(plan)
    return fetched.counted(keep(gate.g >= MIN_LOG_DECAY, dg)), gate
