"""Norm layers and their configs."""

import dataclasses
from typing import Any

from flax import nnx
from jax import Array

from lax_linear._ops.checks import accumulator_dtype
from lax_linear._ops.norms import add_rms_norm, forked_rms_norm, gated_rms_norm, rms_norm
from lax_linear.models.parameters import Builder
from lax_linear.models.spec import Spec, require_positive


class Norm(nnx.Module):
    """A norm over the last axis that keeps its input's dtype."""

    def __call__(self, x: Array) -> Array:
        raise NotImplementedError

    def add(self, x: Array, residual: Array) -> tuple[Array, Array]:
        """The norm of `x + residual`, and that sum."""
        total = residual + x.astype(residual.dtype)
        return self(total), total

    def fork(self, x: Array) -> tuple[Array, Array]:
        """The norm of `x`, and the `x` to go on from."""
        return self(x), x


@dataclasses.dataclass(frozen=True, kw_only=True)
class NormConfig(Spec):
    """A norm over the last axis.

    Attributes:
        eps: added under the square root.
    """

    eps: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "eps")

    def build(self, builder: Builder, size: int | None = None) -> Norm:
        """A norm over `size` channels, by default the hidden size."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class RMSNormConfig(NormConfig):
    """`scale · x / √(mean(x²) + eps)`.

    Attributes:
        zero_centered: use `1 + scale` in place of `scale`.
    """

    kind = "rms_norm"
    zero_centered: bool = False

    def build(self, builder: Builder, size: int | None = None) -> Norm:
        return RMSNorm(size or builder.hidden_size, self.eps, builder, self.zero_centered)


class RMSNorm(Norm):
    def __init__(self, size: int, eps: float, builder: Builder, zero_centered: bool = False) -> None:
        self.eps, self.zero_centered, self.implementation = eps, zero_centered, builder.side_implementation
        self.scale = builder.constant(0 if zero_centered else 1, size)

    @property
    def _options(self) -> dict[str, Any]:
        return {"eps": self.eps, "implementation": self.implementation}

    @property
    def _weight(self) -> Array:
        scale = self.scale[...]
        return 1 + scale.astype(accumulator_dtype(scale)) if self.zero_centered else scale

    def __call__(self, x: Array) -> Array:
        return rms_norm(x, self._weight, **self._options)

    def add(self, x: Array, residual: Array) -> tuple[Array, Array]:
        return add_rms_norm(x, residual, self._weight, **self._options)

    def fork(self, x: Array) -> tuple[Array, Array]:
        return forked_rms_norm(x, self._weight, **self._options)

    def gated(self, x: Array, gate: Array, activation: str) -> Array:
        return gated_rms_norm(x, gate, self._weight, activation=activation, **self._options)

    def grouped(self, x: Array, groups: int) -> Array:
        """Normalise each of `groups` equal runs of the channels of `x` [B,T,C] by itself."""
        normed = rms_norm(x.reshape(*x.shape[:2], groups, x.shape[2] // groups), None, **self._options)
        return normed.reshape(x.shape) * self._weight.astype(x.dtype)[None, None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class LayerNormConfig(NormConfig):
    """Flax's `LayerNorm`.

    Attributes:
        bias: whether it has one.
    """

    kind = "layer_norm"
    bias: bool = True

    def build(self, builder: Builder, size: int | None = None) -> Norm:
        return LayerNorm(size or builder.hidden_size, self, builder)


class LayerNorm(Norm):
    def __init__(self, size: int, config: LayerNormConfig, builder: Builder) -> None:
        self.affine = builder.layer_norm(size, config.eps, config.bias)

    def __call__(self, x: Array) -> Array:
        return self.affine(x).astype(x.dtype)
