"""The per-token half of a block."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Literal

import jax
from flax import nnx
from jax import Array

from lax_linear._ops.activation import activated
from lax_linear._ops.backends import is_kernel
from lax_linear._ops.swiglu import choose, swiglu_product
from lax_linear.models.parameters import Builder
from lax_linear.models.projections import Parts, bare_matrix
from lax_linear.models.spec import Spec, added, require_positive

# Named by-products of a pass, such as a router's balance loss.
Aux = dict[str, Array]

Activation = Literal["silu", "relu", "gelu", "gelu_tanh", "relu2"]
ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "relu": jax.nn.relu,
    "relu2": lambda x: jax.nn.relu(x) ** 2,
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_tanh": functools.partial(jax.nn.gelu, approximate=True),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class MLPConfig(Spec):
    def build(self, builder: Builder) -> nnx.Module:
        """A module called as `y, aux = mlp(x, mask=mask)`."""
        raise NotImplementedError


@dataclasses.dataclass(frozen=True, kw_only=True)
class DenseMLPConfig(MLPConfig):
    """`out_proj(activation(gate) · up)`, or if not `gated`, `out_proj(activation(up))`. By default SwiGLU.

    Attributes:
        intermediate_size: defaults to 8/3 of the hidden size, rounded up to a multiple of 256.
        activation: "silu", "relu", "relu2" (its square), "gelu" or "gelu_tanh".
        gated: whether there is a gate.
        bias: on both projections.
        limit: if given, `activation(gate)` is at most this, and `up` within ± this.
    """

    kind = "dense_mlp"
    intermediate_size: int | None = None
    activation: Activation = "silu"
    gated: bool = True
    bias: bool = False
    limit: float | None = added(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.limit is not None:
            require_positive(self, "limit")

    def _width(self, hidden_size: int) -> int:
        return self.intermediate_size or 256 * math.ceil(hidden_size * 8 // 3 / 256)

    def build(self, builder: Builder) -> nnx.Module:
        return DenseMLP(self, builder)


class DenseMLP(nnx.Module):
    def __init__(self, config: DenseMLPConfig, builder: Builder) -> None:
        width = config._width(builder.hidden_size)
        self.activation, self.limit = config.activation, config.limit
        self.implementation = builder.side_implementation
        self.in_proj = builder.merged_linear(bias=config.bias, gate=width * config.gated, up=width)
        self.config, self._parts = config, Parts(self.in_proj.parts)
        self.out_proj = builder.linear(width, builder.hidden_size, bias=config.bias)

    def __call__(self, x: Array, *, mask: Array | None = None) -> tuple[Array, Aux]:
        is_swiglu = self.config.gated and self.activation == "silu" and self.limit is None
        weight = bare_matrix(self.out_proj, x.dtype) if is_swiglu else None
        if weight is not None and is_kernel(choose(x, weight, self.implementation)):
            return swiglu_product(self.in_proj(x), weight, self.implementation), {}
        parts = self._parts.split(self.in_proj, x)
        return self.out_proj(activated(parts.get("gate"), parts["up"], ACTIVATIONS[self.activation], self.limit)), {}
