"""The mixture-of-experts MLP."""

import dataclasses
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from lax_linear._ops.derivatives import differentiable_as
from lax_linear._ops.grouped.api import expert_mlp
from lax_linear._ops.grouped.choice import best_experts, router_logits
from lax_linear._ops.grouped.local import ExpertOperands
from lax_linear._ops.quantized import BLOCK
from lax_linear.models.mixers.base import valid_tokens
from lax_linear.models.mlp import ACTIVATIONS, Activation, Aux, DenseMLP, DenseMLPConfig, MLPConfig
from lax_linear.models.parameters import Builder
from lax_linear.models.quantized import QuantizedKernel
from lax_linear.models.spec import added, require_positive, whole_number
from lax_linear.pallas_kernels.groups import Matrices


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEConfig(MLPConfig):
    """MLPs, of which a router picks `experts_per_token`. No token is ever dropped.

    Attributes:
        num_experts, intermediate_size: how many experts there are, and the inner width of each.
        experts_per_token: how many of them a token uses.
        activation: "silu", "relu", "relu2", "gelu" or "gelu_tanh".
        router: scores are a "softmax" over the experts, or a "sigmoid" each. The latter has a `selection_bias`,
            which affects only the choice and gets no gradient.
        normalize: scale the chosen scores to sum to 1.
        routed_scale: then multiplies them.
        num_groups, groups_per_token: choose only within the best groups, each rated by its two best experts.
        shared_size: the width of an expert that every token uses, or None for none.
        shared_gate: multiply that expert's output by a sigmoid gate.
        gated: whether every expert has a gate, as in `DenseMLPConfig`.
        latent_size: if given, the routed experts work at this width, between two projections that they share.
        bias: on those two projections and on the shared expert's.
        limit, shared_limit: `DenseMLPConfig.limit` for the routed experts and for the shared one.
    """

    kind = "mixture_of_experts"
    num_experts: int
    intermediate_size: int
    experts_per_token: int = 2
    activation: Activation = "silu"
    router: Literal["softmax", "sigmoid"] = "softmax"
    normalize: bool = True
    routed_scale: float = 1.0
    num_groups: int = 1
    groups_per_token: int = 1
    shared_size: int | None = None
    shared_gate: bool = False
    gated: bool = added(True)
    latent_size: int | None = added(None)
    bias: bool = added(False)
    limit: float | None = added(None)
    shared_limit: float | None = added(None)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "routed_scale", *(n for n in ("limit", "shared_limit") if getattr(self, n) is not None))
        group = whole_number("num_experts / num_groups", self.num_experts / self.num_groups)
        if self.groups_per_token > self.num_groups:
            raise ValueError(f"groups_per_token must be at most {self.num_groups}, got {self.groups_per_token}")
        if self.experts_per_token > (most := group * self.groups_per_token):
            raise ValueError(f"experts_per_token must be at most {most}, got {self.experts_per_token}")
        if self.shared_gate and self.shared_size is None:
            raise ValueError("shared_gate needs a shared_size, the width of the expert that it gates")

    def build(self, builder: Builder) -> nnx.Module:
        return MoE(self, builder)


class MoE(nnx.Module):
    """Reports `expert_counts` [num_experts] and `balance_loss`, which is 1 when the experts are used evenly."""

    # Set by `read_from`: both projections of all the layers in a stack, and this layer's place among them.
    stack: tuple[Matrices, Matrices, Array] | None = None

    def __init__(self, config: MoEConfig, builder: Builder) -> None:
        self.config, self.implementation = config, builder.side_implementation
        experts, hidden, width = config.num_experts, builder.hidden_size, config.intermediate_size
        self.router_kernel = builder.normal(hidden, experts)
        self.selection_bias = builder.exact(jnp.zeros(experts)) if config.router == "sigmoid" else None
        self.in_kernel = builder.normal(experts, config.latent_size or hidden, (1 + config.gated) * width)
        self.out_kernel = builder.normal(experts, width, config.latent_size or hidden)
        like = {name: getattr(config, name) for name in ("activation", "gated", "bias")}
        shared = DenseMLPConfig(intermediate_size=config.shared_size, limit=config.shared_limit, **like)
        self.shared = DenseMLP(shared, builder) if config.shared_size else None
        self.shared_gate = builder.linear(hidden, 1) if config.shared_gate else None
        if config.latent_size:
            self.latent_in_proj = builder.linear(hidden, config.latent_size, bias=config.bias)
            self.latent_out_proj = builder.linear(config.latent_size, hidden, bias=config.bias)

    def __call__(self, x: Array, *, mask: Array | None = None) -> tuple[Array, Aux]:
        tokens = x.reshape(-1, x.shape[2])
        scores, chosen, picks = self._route(tokens)
        weights = jnp.where(picks, scores[:, None], 0).sum(2)  # whose gradient, unlike a gather's, is no scatter
        weights = self.config.routed_scale * (_shares(weights) if self.config.normalize else weights)
        inputs = self.latent_in_proj(tokens) if self.config.latent_size else tokens
        y = self._experts(ExpertOperands(inputs, chosen, weights, *self._matrices()), len(x))
        y = (self.latent_out_proj(y).astype(x.dtype) if self.config.latent_size else y).reshape(x.shape)
        if self.shared is not None:
            shared = self.shared(x)[0]
            y += (shared if self.shared_gate is None else shared * jax.nn.sigmoid(self.shared_gate(x))).astype(y.dtype)
        return y, _balance(scores, picks.any(1), valid_tokens(x, mask).reshape(-1, 1))

    def read_from(self, stacked: Self, repeat: Any) -> None:
        """Let this layer, taken from `stacked`, read its experts there. The compiler then drops its own copy."""
        kernels = stacked.in_kernel, stacked.out_kernel
        if all(map(_is_read_as_stored, kernels)):
            up, down = lax.stop_gradient(tuple(map(_stored, kernels)))
            self.stack = nnx.data((up, down, jnp.asarray(repeat, jnp.int32)))

    def _experts(self, operands: ExpertOperands, rows: int) -> Array:
        def own(p: ExpertOperands, _: Any = None) -> Array:
            return expert_mlp(p, ACTIVATIONS[self.config.activation], rows, self.implementation, self.config.limit)

        def in_stack(p: ExpertOperands, stack: Any) -> Array:
            return own(ExpertOperands(*p[:3], *stack))

        # Casting the weights, or taking their gradient, would cost each layer an array as large as the stack.
        casts = any(m.scales is None and m.values.dtype != operands.x.dtype for m in (operands.up, operands.down))
        return own(operands) if self.stack is None or casts else differentiable_as(own, in_stack)(operands, self.stack)

    def _route(self, tokens: Array) -> tuple[Array, Array, Array]:
        """Every expert's score [N,E], the chosen experts [N,k], and those one-hot."""
        config, logits = self.config, router_logits(tokens, self.router_kernel[...])
        scores = jax.nn.softmax(logits) if config.router == "softmax" else jax.nn.sigmoid(logits)
        merits = scores if self.selection_bias is None else scores + self.selection_bias[...].astype(scores.dtype)[None]
        if config.groups_per_token < config.num_groups:
            groups = merits.reshape(len(tokens), config.num_groups, config.num_experts // config.num_groups)
            best = lax.top_k(lax.top_k(groups, min(2, groups.shape[2]))[0].sum(2), config.groups_per_token)[1]
            allowed = jax.nn.one_hot(best, config.num_groups, dtype=bool).any(1)
            merits = jnp.where(allowed[..., None], groups, -jnp.inf).reshape(merits.shape)
        return scores, *best_experts(merits, config.experts_per_token)

    def _matrices(self) -> tuple[Matrices, Matrices, Array]:
        """Both projections with an axis over layers, and this layer's place on it."""
        up, down = jax.tree.map(lambda a: a[None], (_stored(self.in_kernel), _stored(self.out_kernel)))
        return up, down, jnp.int32(0)


def _is_read_as_stored(kernel: nnx.Param | QuantizedKernel) -> bool:
    return not isinstance(kernel, QuantizedKernel) or (kernel.block == BLOCK and kernel.plain_kernel is None)


def _stored(kernel: nnx.Param | QuantizedKernel) -> Matrices:
    if isinstance(kernel, QuantizedKernel) and _is_read_as_stored(kernel):
        return Matrices(*lax.stop_gradient((kernel.values[...], kernel.scales[...])))
    return Matrices(kernel[...])


def _shares(x: Array) -> Array:
    return x / (x.sum(-1, keepdims=True) + 1e-20)


def _balance(scores: Array, picked: Array, valid: Array) -> Aux:
    """The Switch Transformer's loss: E · Σ (an expert's share of the choices) · (its share of the scores)."""
    experts = scores.shape[1]
    counts = jnp.sum(picked & valid, 0, jnp.int32)
    total = jnp.maximum(jnp.sum(valid, dtype=scores.dtype), 1)
    mean_scores = jnp.where(valid, _shares(scores), 0).sum(0) / total
    loss = experts * jnp.sum(_shares(counts.astype(scores.dtype)) * mean_scores)
    return {"balance_loss": loss, "expert_counts": counts}
