"""The mixture-of-experts MLP."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from lax_linear._ops.checks import accumulator_dtype
from lax_linear._ops.sharding.shards import auto_devices, mesh_of
from lax_linear.models.activation_sharding import unsplit_hidden
from lax_linear.models.mixers.base import valid_tokens
from lax_linear.models.mlp import ACTIVATIONS, Activation, Aux, DenseMLP, DenseMLPConfig, MLPConfig
from lax_linear.models.parameters import Builder
from lax_linear.models.spec import require_positive, whole_number
from lax_linear.pallas_kernels.target import current_target


@dataclasses.dataclass(frozen=True, kw_only=True)
class MoEConfig(MLPConfig):
    """Gated MLPs, of which a router picks `experts_per_token`. No token is ever dropped.

    Attributes:
        num_experts, intermediate_size: how many experts there are, and the inner width of each.
        experts_per_token: how many of them a token uses.
        activation: "silu", "relu", "gelu" or "gelu_tanh".
        router: scores are a "softmax" over the experts, or a "sigmoid" each. The latter has a `selection_bias`,
            which affects only the choice and gets no gradient.
        normalize: scale the chosen scores to sum to 1.
        routed_scale: then multiplies them.
        num_groups, groups_per_token: choose only within the best groups, each rated by its two best experts.
        shared_size: the width of an expert that every token uses, or None for none.
        shared_gate: multiply that expert's output by a sigmoid gate.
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

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "routed_scale")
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

    def __init__(self, config: MoEConfig, builder: Builder) -> None:
        self.config = config
        experts, hidden, width = config.num_experts, builder.hidden_size, config.intermediate_size
        self.router_kernel = builder.normal(hidden, experts)
        self.selection_bias = builder.exact(jnp.zeros(experts)) if config.router == "sigmoid" else None
        self.in_kernel = builder.normal(experts, hidden, 2 * width)
        self.out_kernel = builder.normal(experts, width, hidden)
        shared = DenseMLPConfig(intermediate_size=config.shared_size, activation=config.activation)
        self.shared = DenseMLP(shared, builder) if config.shared_size else None
        self.shared_gate = builder.linear(hidden, 1) if config.shared_gate else None

    def __call__(self, x: Array, *, mask: Array | None = None) -> tuple[Array, Aux]:
        tokens = x.reshape(-1, x.shape[2])
        scores, chosen = self._route(tokens)
        weights = jnp.take_along_axis(scores, chosen, 1)
        weights = self.config.routed_scale * (_shares(weights) if self.config.normalize else weights)
        y = jnp.sum(self._experts_by_block(tokens, chosen, len(x)).astype(weights.dtype) * weights[..., None], 1)
        y = y.reshape(x.shape).astype(x.dtype)
        if self.shared is not None:
            shared = self.shared(x)[0]
            y += (shared if self.shared_gate is None else shared * jax.nn.sigmoid(self.shared_gate(x))).astype(y.dtype)
        return y, _balance(scores, chosen, valid_tokens(x, mask).reshape(-1, 1))

    def _route(self, tokens: Array) -> tuple[Array, Array]:
        """Every expert's score [N,E], and the chosen experts [N,k]."""
        config, wide = self.config, accumulator_dtype(tokens)
        logits = jnp.dot(tokens.astype(wide), self.router_kernel[...].astype(wide), precision=lax.Precision.HIGHEST)
        scores = jax.nn.softmax(logits) if config.router == "softmax" else jax.nn.sigmoid(logits)
        merits = scores if self.selection_bias is None else scores + self.selection_bias[...].astype(wide)[None]
        if config.groups_per_token < config.num_groups:
            groups = merits.reshape(len(tokens), config.num_groups, config.num_experts // config.num_groups)
            best = lax.top_k(lax.top_k(groups, min(2, groups.shape[2]))[0].sum(2), config.groups_per_token)[1]
            allowed = jax.nn.one_hot(best, config.num_groups, dtype=bool).any(1)
            merits = jnp.where(allowed[..., None], groups, -jnp.inf).reshape(merits.shape)
        return scores, lax.top_k(merits, config.experts_per_token)[1]

    def _experts_by_block(self, tokens: Array, chosen: Array, rows: int) -> Array:
        """On a mesh, blocks of rows are sorted apart, so that tokens stay on their devices."""
        devices = auto_devices(mesh_of([tokens]))
        if devices == 1 or _has_ragged_kernel() or (blocks := math.gcd(rows, devices)) == 1 or len(tokens) == 0:
            return self._experts(tokens, chosen)
        in_blocks = (unsplit_hidden(a.reshape(blocks, -1, a.shape[1])) for a in (tokens, chosen))
        return lax.collapse(unsplit_hidden(jax.vmap(self._experts)(*in_blocks)), 0, 2)

    def _experts(self, tokens: Array, chosen: Array) -> Array:
        """The chosen experts' outputs, [N,k,hidden_size]."""
        order = jnp.argsort(chosen.ravel(), stable=True)
        sizes = jnp.zeros(self.config.num_experts, jnp.int32).at[chosen].add(1)
        rows = jnp.repeat(tokens, chosen.shape[1], 0).at[order].get(unique_indices=True)
        gate, up = jnp.split(grouped_matmul(rows, self.in_kernel[...], sizes), 2, 1)
        y = grouped_matmul(ACTIVATIONS[self.config.activation](gate) * up, self.out_kernel[...], sizes)
        return jnp.zeros_like(y).at[order].set(y, unique_indices=True).reshape(*chosen.shape, y.shape[1])


def grouped_matmul(rows: Array, kernels: Array, sizes: Array) -> Array:
    """Multiply consecutive groups of `rows` [N,K], of `sizes` [E], each by its own of `kernels` [E,K,M]."""
    # Without a kernel for it, `ragged_dot` multiplies every row by every expert.
    if _has_ragged_kernel() or len(rows) == 0:
        return lax.ragged_dot(rows, kernels.astype(rows.dtype), sizes)
    return _tiled_matmul(rows, kernels, sizes)


def _has_ragged_kernel() -> bool:
    platform = current_target().platform
    on_gpu = getattr(jax.config, "jax_ragged_dot_use_gpu_pallas_triton_lowering", False)
    return platform == "tpu" or (platform == "gpu" and on_gpu)


@jax.checkpoint  # The tiles' copies of the kernels are not worth keeping for the backward pass.
def _tiled_matmul(rows: Array, kernels: Array, sizes: Array) -> Array:
    """Pad each group to whole tiles of the mean group's size, which at most doubles the rows."""
    count, groups = len(rows), len(kernels)
    tile = -(-count // groups)
    tiles = (count + groups * (tile - 1)) // tile
    padding = -sizes % tile
    gaps = jnp.cumsum(padding, dtype=jnp.int32) - padding
    place = jnp.arange(count, dtype=jnp.int32) + jnp.repeat(gaps, sizes, total_repeat_length=count)
    owner = jnp.repeat(jnp.arange(groups, dtype=jnp.int32), (sizes + padding) // tile, total_repeat_length=tiles)
    padded = jnp.zeros_like(rows, shape=(tiles * tile, rows.shape[1])).at[place].set(rows, unique_indices=True)
    products = padded.reshape(tiles, tile, -1) @ kernels[owner].astype(rows.dtype)
    return products.reshape(tiles * tile, -1).at[place].get(unique_indices=True)


def _shares(x: Array) -> Array:
    return x / (x.sum(-1, keepdims=True) + 1e-20)


def _balance(scores: Array, chosen: Array, valid: Array) -> Aux:
    """The Switch Transformer's loss: E · Σ (an expert's share of the choices) · (its share of the scores)."""
    experts = scores.shape[1]
    counts = jnp.zeros(experts, jnp.int32).at[chosen].add(jnp.broadcast_to(valid, chosen.shape).astype(jnp.int32))
    total = jnp.maximum(jnp.sum(valid, dtype=scores.dtype), 1)
    mean_scores = jnp.where(valid, _shares(scores), 0).sum(0) / total
    loss = experts * jnp.sum(_shares(counts.astype(scores.dtype)) * mean_scores)
    return {"balance_loss": loss, "expert_counts": counts}
