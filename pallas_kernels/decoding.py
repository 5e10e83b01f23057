"""What the token-by-token ops consist of, once they have been checked."""

import dataclasses
from typing import NamedTuple

import jax
from jax import Array

from lax_linear.pallas_kernels.operands import Options


class Routes(NamedTuple):
    """Which tokens each of N sequences has, and where its state comes from and goes. Tokens are counted along B·T.

    A slot outside the pool reads as zeros and is not written. None stands for the regular case, as XLA would spend a
    launch per step on rebuilding a constant table.
    """

    starts: Array | None  # [N]: the first token; by default that of row n
    counts: Array | None  # [N]: how many tokens, skipped ones included but for the last; by default T
    sources: Array | None  # [N]: the slot to read; by default n
    valid: Array | None  # [B·T] int32: 0 for a skipped token
    targets: Array | None  # [N]: the slot for the last state, by default the source; or [N,longest], for each token's


@dataclasses.dataclass(frozen=True)
class PoolOptions(Options):
    transposed: bool = False  # states are [V,K]
    writes: bool = True
    outputs: bool = True  # if not, they may be undefined


class Held(NamedTuple):
    """Updates that a stored state S still lacks. The true state is `diag(decay) S + Σ_{i<filled} keys_i updates_iᵀ`.

    With no entry filled it is S, whatever the other fields hold.
    """

    filled: Array  # [B,H] int32: equal along H, but each program of a kernel updates a copy of its own
    keys: Array  # [B,HV,L,K], decayed up to the latest token
    updates: Array  # [B,HV,L,V]
    decay: Array  # [B,HV,K]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Columns:
    """The columns of a [B,·] array from `start` on. Kernels read them in place, where a slice would cost a launch."""

    array: Array
    start: int = dataclasses.field(default=0, metadata={"static": True})


class StepInputs(NamedTuple):
    """One token's raw projections and the small parameters of a delta-rule layer."""

    qkv: Columns  # 2·H·K + HV·V, before the convolution
    decay: Columns  # HV or HV·K: `RawDecay.x`
    beta: Columns  # HV, before the sigmoid
    gate: Columns | None  # HV·V, before its activation
    valid: Array | None  # [B] int32
    conv_weight: Array | None  # [W,2·H·K + HV·V]
    conv_bias: Array | None
    a_log: Array  # [HV]
    dt_bias: Array  # [HV] or [HV,K]
    norm_weight: Array  # [V]


class StepMemory(NamedTuple):
    state: Array  # [B,HV,K,V], float32
    held: Held
    conv: Array | None  # [B,W−1,2·H·K + HV·V]


@dataclasses.dataclass(frozen=True)
class StepOptions:
    norm_eps: float
    gate_activation: str | None = "silu"
    beta_range: float = 1.0
    lower_bound: float | None = None
