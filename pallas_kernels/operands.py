"""What a linear-attention call consists of, once it has been checked."""

import dataclasses
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.packing import Packing

L2NORM_EPS = 1e-6


class TokenWeights(NamedTuple):
    """Factors on each token's k vᵀ, in float32 [B,T,HV]. They need a gate per head, and no beta or `qk_l2norm`."""

    later: Array  # in the state, and so for later tokens
    own: Array  # for the token's own query


class Operands(NamedTuple):
    """The differentiable inputs. q, k and v share one dtype."""

    q: Array  # [B,T,H,K]
    k: Array  # [B,T,H,K]
    v: Array  # [B,T,HV,V]
    g: Array | RawDecay  # [B,T,HV] or [B,T,HV,K]; a scalar gate stays raw for Mosaic only
    beta: Array | None  # [B,T,HV] or [B,T,HV,V]
    state: Array | None  # [B or N,HV,K,V]; None for zeros
    read_key: Array | None = None  # [B,T,H or HV,K] in a dtype of its own, never normalised; None for k
    weights: TokenWeights | None = None  # only for a backend whose `takes_weights` says so
    # Only where `takes_value_key` says so: S ← diag(exp(g)) S + k (beta·Sᵀ read_key)ᵀ + value_key vᵀ, as in RWKV-7.
    value_key: Array | None = None  # [B,T,HV,K]
    # Zeros that no kernel reads, beside `weights`. Before each token the state's channels 2j and 2j + 1 turn back by an
    # angle of zero, and the gradients of these two entries sum to that angle's.
    turns: Array | None = None  # [B,T,HV,K]

    @property
    def gate(self) -> Array:
        """The gate's per-token array, raw or not."""
        return self.g.x if isinstance(self.g, RawDecay) else self.g

    @property
    def per_channel(self) -> bool:
        return self.gate.ndim == 4

    def without(self, *names: str) -> "Operands":
        """The same with None in place of arrays that a kernel does not read."""
        absent: dict[str, Any] = dict.fromkeys(names)
        return self._replace(**absent)

    def with_flat_tokens(self) -> "Operands":
        """The same with B and T merged into one axis."""

        def flat(a: Array) -> Array:
            return a.reshape(-1, *a.shape[2:])

        g = dataclasses.replace(self.g, x=flat(self.g.x)) if isinstance(self.g, RawDecay) else flat(self.g)
        beta, read_key = (None if a is None else flat(a) for a in (self.beta, self.read_key))
        return Operands(flat(self.q), flat(self.k), flat(self.v), g, beta, self.state, read_key)


@dataclasses.dataclass(frozen=True)
class Options:
    """The inputs that are known at trace time."""

    scale: float
    qk_l2norm: bool


def across_unit_vectors(d: Array, x: Array, packing: Packing) -> Array:
    """Finishes the gradient `d` of an l2-normalised q or k, `x`: a change along `x` has no effect."""
    wide = packing.keep_valid(x).astype(jnp.float32)
    return d - wide * jnp.sum(wide * d, 3, keepdims=True) / (jnp.sum(wide * wide, 3, keepdims=True) + L2NORM_EPS)
