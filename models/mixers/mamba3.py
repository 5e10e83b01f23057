"""Mamba-3."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from lax_linear._ops.checks import accumulator_dtype
from lax_linear._ops.family.mamba3 import Mamba3State, mamba3
from lax_linear.models.mixers.base import MixerConfig
from lax_linear.models.mixers.ssm_base import ScanningMixer
from lax_linear.models.norms import RMSNorm
from lax_linear.models.parameters import Builder
from lax_linear.models.projections import Parts
from lax_linear.models.spec import require_positive, whole_number


@dataclasses.dataclass(frozen=True, kw_only=True)
class Mamba3Config(MixerConfig):
    """Mamba-3 (arXiv:2603.15569), with `inner_size / head_dim` heads and no convolution.

    Attributes:
        inner_size: the channels that are scanned. Defaults to twice the hidden size.
        state_size: the states of each channel.
        head_dim: the channels of a head, which share one decay.
        num_groups: groups of heads that share B and C.
        mimo_rank: the inputs and outputs that a token has, or None for SISO.
        rotary_fraction: the share of the states that rotate, from 0 to 1.
        min_rate: the least decay per unit of the step.
        output_norm: normalise each head's output before its gate.
        norm_eps: of the norms on B, C and the output.
        bias: on the input and output projections.
    """

    kind = "mamba3"
    inner_size: int | None = None
    state_size: int = 128
    head_dim: int = 64
    num_groups: int = 1
    mimo_rank: int | None = None
    rotary_fraction: float = 0.5
    min_rate: float = 1e-4
    output_norm: bool = False
    norm_eps: float = 1e-5
    bias: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "norm_eps", "min_rate")
        if not 0 <= self.rotary_fraction <= 1:
            raise ValueError(f"Mamba3Config.rotary_fraction must be from 0 to 1, got {self.rotary_fraction}")
        if self._angles and self.state_size % 2:
            raise ValueError(f"states rotate in pairs, so state_size must be even, got {self.state_size}")

    @property
    def _angles(self) -> int:
        return int(self.state_size * self.rotary_fraction) // 2


class Mamba3(ScanningMixer):
    """Mamba-3, on `mamba3`. See `Mixer` for the arguments and `Mamba3Config` for options."""

    config_type = Mamba3Config
    config: Mamba3Config
    _cache_type = Mamba3State

    def _create(self, builder: Builder) -> None:
        config, size, rank = self.config, self.config.inner_size or 2 * self.hidden_size, self.config.mimo_rank or 1
        heads = whole_number("inner_size / head_dim", size / config.head_dim)
        whole_number("inner_size / head_dim / num_groups", heads / config.num_groups)
        keys = dict.fromkeys("bc", rank * config.num_groups * config.state_size)
        gates = dict.fromkeys(("dt", "rate", "trapezoid"), heads)
        self.in_proj = builder.merged_linear(
            bias=config.bias, gate=size, x=size, **keys, **gates, angles=config._angles
        )
        self._parts = Parts(self.in_proj.parts)
        self.b_norm, self.c_norm = (RMSNorm(config.state_size, config.norm_eps, builder) for _ in "bc")
        self.b_bias, self.c_bias = (builder.constant(1, heads, rank, config.state_size) for _ in "bc")
        if config.mimo_rank:
            self.mimo_x, self.mimo_gate, self.mimo_out = (
                builder.constant(value, heads, rank, config.head_dim) for value in (1 / rank, 1, 1 / rank)
            )
        self.dt_bias, self.skip = builder.dt_bias(heads), builder.constant(1, heads)
        self.norm = RMSNorm(size, config.norm_eps, builder) if config.output_norm else None
        self.out_proj = builder.linear(size, self.hidden_size, bias=config.bias)

    def init_cache(self, batch_size: int, max_length: int | None = None) -> Mamba3State:
        (heads, rank, states), size = self.b_bias.shape, self.config.head_dim
        shapes = (heads, states, size), (rank, heads, states), (rank, heads, size), (heads, self.config._angles)
        return Mamba3State._make(self._empty_state(batch_size, *shape) for shape in shapes)

    def _scan(self, x: Array, cache: Mamba3State | None, **packing: Any) -> tuple[Array, Mamba3State]:
        config, parts, (heads, rank, states) = self.config, self._parts.split(self.in_proj, x), self.b_bias.shape
        tokens, dtype, wide = x.shape[:2], parts["x"].dtype, accumulator_dtype(parts["x"])

        def by_rank(parameter: Any) -> Array:
            return parameter[...].astype(wide).swapaxes(0, 1)[None, None]

        def keys(projected: Array, norm: RMSNorm, bias: Any) -> Array:
            normed = norm(projected.reshape(*tokens, rank, config.num_groups, states)).astype(wide)
            return (jnp.repeat(normed, heads // config.num_groups, 3) + by_rank(bias)).astype(dtype)

        u, gate = (parts[name].astype(wide).reshape(*tokens, 1, heads, config.head_dim) for name in ("x", "gate"))
        if config.mimo_rank:
            u, gate = u * by_rank(self.mimo_x), gate * by_rank(self.mimo_gate)
        step = jax.nn.softplus(parts["dt"].astype(wide) + self.dt_bias[...].astype(wide)[None, None])
        angles = parts.get("angles")
        y, cache = mamba3(
            keys(parts["c"], self.c_norm, self.c_bias),
            keys(parts["b"], self.b_norm, self.b_bias),
            u.astype(dtype),
            -jnp.maximum(jax.nn.softplus(parts["rate"].astype(wide)), config.min_rate) * step,
            step,
            jax.nn.sigmoid(parts["trapezoid"].astype(wide)),
            angles=None
            if angles is None
            else jnp.repeat(math.pi * jnp.tanh(angles.astype(wide))[:, :, None], heads, 2),
            interleaved=not config.mimo_rank,  # as in the authors' two kernels
            initial_state=cache,
            implementation=self.implementation,
            **packing,
        )
        y = y.astype(wide) + self.skip[...].astype(wide).reshape(1, 1, 1, heads, 1) * u
        if self.norm is not None:
            y = self.norm.grouped(lax.collapse(lax.collapse(y, 3), 1, 3), heads).reshape(y.shape)
        y *= jax.nn.silu(gate)
        y = jnp.sum(y * by_rank(self.mimo_out) if config.mimo_rank else y, 2)
        return lax.collapse(y, 2).astype(dtype), cache
