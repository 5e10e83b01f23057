"""The delta-rule mixers that read the state with another key than they write with: Comba and Gated DeltaNet-2."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from lax_linear._ops.checks import accumulator_dtype
from lax_linear._ops.linear.inputs import unit_vectors
from lax_linear.models.mixers.delta import DeltaConfig, DeltaMixer, KimiDeltaAttention, KimiDeltaAttentionConfig
from lax_linear.models.mixers.linear_base import OutputGate, Recurrence, RecurrentCache
from lax_linear.models.parameters import Builder
from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.records import given

# Comba's read key undoes the token's decay, so that decay must leave something: here 6e-6 of the state.
_COMBA_MIN_LOG_DECAY = -12.0


@dataclasses.dataclass(frozen=True, kw_only=True)
class CombaConfig(DeltaConfig):
    """Comba (arXiv:2506.02475): Gated DeltaNet that reads before it decays, and takes some of the key off the query.

    Attributes:
        correction_factor: the share that each head starts by taking off.
    """

    kind = "comba"
    output_gate: OutputGate = "sigmoid"
    correction_factor: float = 1.0


class Comba(DeltaMixer):
    """Comba. See `Mixer` for the arguments and `CombaConfig` for options."""

    config_type = CombaConfig
    config: CombaConfig

    def _create(self, builder: Builder) -> None:
        config, (heads, _, value_dim) = self.config, self.config.state_shape(self.hidden_size)
        self._create_delta_frame(builder, gate=heads * value_dim, decay=heads)
        self.a_log, self.dt_bias = builder.a_log(heads, 1e-6, 16), builder.dt_bias(heads)
        self.feedback = builder.constant(1, config.num_heads)
        self.correction = builder.constant(config.correction_factor, config.num_heads)

    def _decay(self, projected: Array) -> RawDecay:
        return RawDecay(projected, self.a_log[...], self.dt_bias[...])

    def _recurrence(self, parts: dict[str, Array], positions: ArrayLike) -> Recurrence:
        q, k, v, decay, beta, _ = super()._recurrence(parts, positions)
        assert isinstance(decay, RawDecay)
        wide, g = accumulator_dtype(k), jnp.maximum(decay.log_decay(), _COMBA_MIN_LOG_DECAY)
        feedback, correction = (p[...].astype(wide)[None, None, :, None] for p in (self.feedback, self.correction))
        fed_back = k.astype(wide) * jax.nn.sigmoid(feedback)
        read_key = jnp.repeat(unit_vectors(fed_back), v.shape[2] // k.shape[2], 2) * jnp.exp(-g)[..., None]
        q = (q.astype(wide) - correction * fed_back).astype(q.dtype)
        return Recurrence(q, k, v, g, beta, read_key if k.dtype == jnp.float16 else read_key.astype(k.dtype))

    def _fuses(self, cache: RecurrentCache) -> bool:
        return False


@dataclasses.dataclass(frozen=True, kw_only=True)
class GatedDeltaNet2Config(KimiDeltaAttentionConfig):
    """Gated DeltaNet-2 (arXiv:2605.22791): KDA with a gate to erase each key channel, and one to write each value."""

    kind = "gated_delta_net_2"


class GatedDeltaNet2(KimiDeltaAttention):
    """Gated DeltaNet-2. See `Mixer` for the arguments and `GatedDeltaNet2Config` for options."""

    config_type = GatedDeltaNet2Config

    def _rate_widths(self, heads: int, key_dim: int, value_dim: int) -> dict[str, int]:
        return {"beta": self.config.num_heads * key_dim, "write": heads * value_dim}

    def _recurrence(self, parts: dict[str, Array], positions: ArrayLike) -> Recurrence:
        q, k, v, decay, erase, _ = super()._recurrence(parts, positions)
        wide = accumulator_dtype(k)
        read_key = given(erase).reshape(k.shape) * unit_vectors(k.astype(wide))
        written = jax.nn.sigmoid(parts["write"].astype(wide)).reshape(v.shape) * v.astype(wide)
        return Recurrence(
            q, k, written.astype(v.dtype), decay, jnp.ones_like(written[..., 0]), read_key.astype(k.dtype)
        )

    def _fuses(self, cache: RecurrentCache) -> bool:
        return False
