"""The delta-rule mixers: DeltaNet, Gated DeltaNet, DeltaProduct and Kimi Delta Attention."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from lax_linear._ops.backends import is_kernel, passed_on
from lax_linear._ops.checks import accumulator_dtype
from lax_linear._ops.decoding import step
from lax_linear._ops.family.steps import as_tokens, at_step
from lax_linear.models.mixers.linear_base import (
    OutputGate,
    Recurrence,
    RecurrentCache,
    RecurrentConfig,
    RecurrentMixer,
    split_heads,
)
from lax_linear.models.parameters import Builder
from lax_linear.models.spec import added, require_negative, require_positive, whole_number
from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.decoding import Columns, StepInputs, StepMemory, StepOptions
from lax_linear.pallas_kernels.records import given


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeltaConfig(RecurrentConfig):
    """What the delta-rule mixers share.

    Attributes:
        num_v_heads: a multiple of `num_heads`, which is the default.
        head_dim: the size of a key head. Defaults to `hidden_size / num_heads`.
        expand_v: the size of a value head, as a multiple of `head_dim`.
        allow_neg_eigval: double beta, to lie in (0, 2).
    """

    num_v_heads: int | None = None
    head_dim: int | None = None
    expand_v: float = 1.0
    allow_neg_eigval: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "expand_v")
        whole_number("num_v_heads / num_heads", (self.num_v_heads or self.num_heads) / self.num_heads)

    def state_shape(self, hidden_size: int) -> tuple[int, int, int]:
        key_dim = self.head_dim or whole_number("hidden_size / num_heads", hidden_size / self.num_heads)
        return self.num_v_heads or self.num_heads, key_dim, whole_number("head_dim · expand_v", key_dim * self.expand_v)


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaNetConfig(DeltaConfig):
    """The delta rule with one decay per head.

    Attributes:
        use_decay: False for DeltaNet (arXiv:2406.06484), which has none.
        num_householder: above 1 for DeltaProduct (arXiv:2502.10297): the keys, values and betas of each token.
    """

    kind = "gated_delta_net"
    use_decay: bool = added(True)
    num_householder: int = added(1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class KimiDeltaAttentionConfig(DeltaConfig):
    """The delta rule with one decay per key channel. Decay and output gate have the rank of a value head.

    Attributes:
        lower_bound: use `RawDecay`'s bounded form, with `a_log` starting at zero.
        gate_bias: whether the output gate has a bias.
        full_rank: project the decay and the gate in one step each, and without that bias.
    """

    kind = "kimi_delta_attention"
    output_gate: OutputGate = "sigmoid"
    lower_bound: float | None = None
    gate_bias: bool = True
    full_rank: bool = added(False)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_negative(self, "lower_bound")


class DeltaMixer(RecurrentMixer):
    qk_l2norm = True
    uses_positions = False
    config: DeltaConfig

    def _create_delta_frame(self, builder: Builder, gate: int, decay: int) -> None:
        shape, qkv = self.config.state_shape(self.hidden_size), sum(heads * size for heads, size in self._qkv_heads())
        gate = gate if self.config.output_gate else 0
        self._create_frame(builder, shape, qkv, gate=gate, decay=decay, **self._rate_widths(*shape))

    def _rate_widths(self, heads: int, key_dim: int, value_dim: int) -> dict[str, int]:
        return {"beta": self._steps * heads}

    def _decay(self, projected: Array) -> RawDecay:
        raise NotImplementedError

    def _qkv_heads(self) -> list[tuple[int, int]]:
        (heads, key_dim, value_dim), key_heads = self.config.state_shape(self.hidden_size), self.config.num_heads
        return [(key_heads, key_dim), (self._steps * key_heads, key_dim), (self._steps * heads, value_dim)]

    def _recurrence(self, parts: dict[str, Array], positions: ArrayLike) -> Recurrence:
        qkv = jax.nn.silu(parts["qkv"]) if self.conv is None else parts["qkv"]
        q, k, v = split_heads(qkv, *self._qkv_heads())
        beta = jax.nn.sigmoid(parts["beta"].astype(accumulator_dtype(q)))
        decay = self._decay(parts["decay"]) if "decay" in parts else None
        return Recurrence(q, k, v, decay, 2 * beta if self.config.allow_neg_eigval else beta)

    def init_cache(self, batch_size: int, max_length: int | None = None) -> RecurrentCache:
        """Where the fused step will run, the cache has room to hold updates beside the state."""
        cache = super().init_cache(batch_size)
        if not self._fuses(cache):
            return cache
        return cache._replace(held=step.nothing_held(cache.stored.shape, self.config.num_heads))

    def extend(
        self, x: ArrayLike, cache: RecurrentCache, *, mask: ArrayLike | None = None, positions: ArrayLike | None = None
    ) -> tuple[Array, RecurrentCache]:
        x, valid = self._checked_continuation(x, cache, mask)
        if x.shape[1] != 1 or len(x) == 0 or cache.held is None or not self._fuses(cache):
            return super().extend(x, cache, mask=valid)
        projected = self.in_proj(x)
        names, widths = zip(*self._parts.widths, strict=True)
        starts = dict(zip(names, itertools.accumulate(widths, initial=0), strict=False))
        parts = {name: projected[..., starts[name] : starts[name] + width] for name, width in self._parts.widths}

        def columns(name: str, value: Array) -> Columns:
            """Where `value` [B,1,…] lies: in the projection still, unless it has been through another."""
            return (
                Columns(projected[:, 0], starts[name]) if value is parts[name] else Columns(value.reshape(len(x), -1))
            )

        config, conv, heads = self.config, self.conv, self.state_shape[0]
        if "decay" in parts:
            source, decay = "decay", self._decay(parts["decay"])
        else:  # At a rate of 0, any columns will do.
            source, decay = "beta", RawDecay(parts["beta"], jnp.full(heads, -1e4, "f4"), jnp.zeros(heads, "f4"))
        assert decay.dt_bias is not None
        inputs = StepInputs(
            qkv=columns("qkv", parts["qkv"]),
            decay=columns(source, decay.x),
            beta=columns("beta", parts["beta"]),
            gate=columns("gate", self._gate(parts)) if config.output_gate else None,
            valid=None if valid is None else valid[:, 0].astype(jnp.int32),
            conv_weight=None if conv is None else conv.kernel[...],
            conv_bias=None if conv is None or conv.bias is None else conv.bias[...],
            a_log=decay.a_log,
            dt_bias=decay.dt_bias,
            norm_weight=self.norm.scale[...],
        )
        # A convolution of width 1 remembers nothing, and a kernel takes no empty array.
        memory = StepMemory(cache.stored, cache.held, cache.conv if (config.conv_size or 0) > 1 else None)
        options = StepOptions(self.norm.eps, config.output_gate, 1.0 + config.allow_neg_eigval, decay.lower_bound)
        o, (stored, held, history) = step.delta_step(inputs, memory, options, self._step_implementation(cache))
        cache = cache._replace(stored=stored, held=held, conv=cache.conv if history is None else history)
        return self.out_proj(o.reshape(len(x), 1, -1)), cache

    def _fuses(self, cache: RecurrentCache) -> bool:
        return self._steps == 1 and is_kernel(self._step_implementation(cache))

    def _step_implementation(self, cache: RecurrentCache) -> str:
        return step.choose(cache.stored, passed_on("decode_step", self.implementation))


class GatedDeltaNet(DeltaMixer):
    """Gated DeltaNet, DeltaNet and DeltaProduct. See `Mixer` for the arguments and `GatedDeltaNetConfig` for options.

    Example:
        >>> layer = GatedDeltaNet(32, num_heads=2, rngs=nnx.Rngs(0))
        >>> y, cache = layer.extend(jnp.ones((1, 5, 32)), layer.init_cache(1))
        >>> y.shape, cache.state.shape
        ((1, 5, 32), (1, 2, 16, 16))
    """

    config_type = GatedDeltaNetConfig
    config: GatedDeltaNetConfig

    @property
    def _steps(self) -> int:
        return self.config.num_householder

    def _create(self, builder: Builder) -> None:
        heads, _, value_dim = self.config.state_shape(self.hidden_size)
        self._create_delta_frame(builder, gate=heads * value_dim, decay=heads * self.config.use_decay)
        if self.config.use_decay:
            self.a_log = builder.a_log(heads, 1e-6, 16)  # A rate of exactly 0 has no log.
            self.dt_bias = builder.dt_bias(heads)

    def _decay(self, projected: Array) -> RawDecay:
        return RawDecay(projected, self.a_log[...], self.dt_bias[...])

    def _recurrence(self, parts: dict[str, Array], positions: ArrayLike) -> Recurrence:
        tokens, steps = super()._recurrence(parts, positions), self._steps
        if steps == 1:
            return tokens
        q, k, v, g, beta, _ = tokens
        k, v, beta = (
            a.reshape(len(q), q.shape[1] * steps, a.shape[2] // steps, *a.shape[3:]) for a in (k, v, given(beta))
        )
        g = as_tokens(at_step(g.log_decay(), 0, steps)) if isinstance(g, RawDecay) else None
        return Recurrence(as_tokens(at_step(q, steps - 1, steps)), k, v, g, beta)


class KimiDeltaAttention(DeltaMixer):
    """KDA. See `Mixer` for the arguments and `KimiDeltaAttentionConfig` for options."""

    config_type = KimiDeltaAttentionConfig
    config: KimiDeltaAttentionConfig

    def _create(self, builder: Builder) -> None:
        config = self.config
        heads, key_dim, value_dim = config.state_shape(self.hidden_size)
        if config.full_rank:
            self._create_delta_frame(builder, gate=heads * value_dim, decay=heads * key_dim)
        else:
            self._create_delta_frame(builder, gate=value_dim, decay=value_dim)
            self.decay_proj = builder.linear(value_dim, heads * key_dim)
            if config.output_gate:
                self.gate_proj = builder.linear(value_dim, heads * value_dim, bias=config.gate_bias)
        bounded = config.lower_bound is not None
        self.a_log = nnx.Param(jnp.zeros(heads, jnp.float32)) if bounded else builder.a_log(heads, 1, 16)
        self.dt_bias = builder.dt_bias(heads, key_dim)

    def _decay(self, projected: Array) -> RawDecay:
        x = projected if self.config.full_rank else self.decay_proj(projected)
        x = x.reshape(*x.shape[:2], *self.state_shape[:2])
        return RawDecay(x, self.a_log[...], self.dt_bias[...], self.config.lower_bound)

    def _gate(self, parts: dict[str, Array]) -> Array:
        return parts["gate"] if self.config.full_rank else self.gate_proj(parts["gate"])
