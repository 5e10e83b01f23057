"""The frame of every mixer built on `linear_attention`: project, convolve, recur, gate, project back."""

import dataclasses
from typing import Any, ClassVar, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from lax_linear._ops.checks import accumulator_dtype, check_shape
from lax_linear._ops.decoding.plain import with_held
from lax_linear._ops.decoding.rows import continue_rows
from lax_linear._ops.decoding.step import emptied
from lax_linear._ops.family.steps import for_steps, last_step
from lax_linear._ops.linear.api import linear_attention
from lax_linear._ops.packing import describe_packing
from lax_linear._ops.sharding.sequence import piece_positions
from lax_linear.models.mixers.base import (
    Mixer,
    MixerConfig,
    accepted_tokens,
    check_cache_type,
    check_draft,
    spoiled_by_counts,
    valid_tokens,
)
from lax_linear.models.mixers.conv import ShortConv
from lax_linear.models.norms import RMSNorm
from lax_linear.models.parameters import Builder, cut
from lax_linear.models.projections import Parts, cuts_kernel, slices
from lax_linear.models.spec import require_positive
from lax_linear.pallas_kernels.decay import RawDecay
from lax_linear.pallas_kernels.decoding import Held, PoolOptions
from lax_linear.pallas_kernels.packing import Packing

OutputGate = Literal["silu", "sigmoid"] | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class RecurrentConfig(MixerConfig):
    """What these mixers share.

    Attributes:
        num_heads: query heads.
        conv_size: the width of the short convolution on q, k and v, or None for none.
        conv_bias: whether that convolution has a bias.
        output_gate: "silu" or "sigmoid" for a gate on the normalised output, or None for no gate.
        norm_eps: of the norm on the output.
    """

    num_heads: int = 4
    conv_size: int | None = 4
    conv_bias: bool = False
    output_gate: OutputGate = "silu"
    norm_eps: float = 1e-6

    def __post_init__(self) -> None:
        super().__post_init__()
        require_positive(self, "norm_eps")


class RecurrentCache(NamedTuple):
    stored: Array  # [B,HV,K,V], float32: the state without the updates in `held`
    conv: Array | None  # [B,W−1,C]
    lengths: Array | None  # [B]: the valid tokens so far, for mixers that use positions
    held: Held | None = None

    @property
    def state(self) -> Array:
        """The recurrence's state, [B,HV,K,V]."""
        return with_held(self.stored, self.held)


class Recurrence(NamedTuple):
    """The arrays of `linear_attention`, with the mixer's `_steps` for each token."""

    q: Array
    k: Array
    v: Array
    g: Array | RawDecay | None
    beta: Array | None = None
    read_key: Array | None = None


class RecurrentDraft(NamedTuple):
    unconvolved: Array | None  # [B,T,C]
    tokens: Recurrence
    valid: Array  # [B,T]


class RecurrentMixer(Mixer):
    """Subclasses call `_create_frame` and define `_qkv_heads` and `_recurrence`."""

    qk_l2norm: ClassVar[bool] = False
    uses_positions: ClassVar[bool] = True

    @property
    def _steps(self) -> int:
        """How many steps of the recurrence a token takes. Its output is the last one's."""
        return 1

    def _create_frame(self, builder: Builder, state_shape: tuple[int, int, int], qkv: int, **parts: int) -> None:
        """`state_shape` is (HV, K, V). `in_proj` yields `qkv`, which is convolved, and then `parts`."""
        config, (heads, _, value_dim) = self.config, state_shape
        self.state_shape = state_shape
        self.in_proj = builder.merged_linear(bias=False, qkv=qkv, **parts)
        self._parts = Parts(self.in_proj.parts)
        self.conv = ShortConv(qkv, config.conv_size, config.conv_bias, builder) if config.conv_size else None
        self.norm = RMSNorm(value_dim, config.norm_eps, builder)
        self.out_proj = builder.linear(heads * value_dim, self.hidden_size)

    def _qkv_heads(self) -> list[tuple[int, int]]:
        """The heads and channels of q, k and v, as they lie in `qkv`."""
        raise NotImplementedError

    def _recurrence(self, parts: dict[str, Array], positions: Any) -> Recurrence:
        """The recurrence's inputs, from the parts of `in_proj` with `qkv` convolved."""
        raise NotImplementedError

    def _gate(self, parts: dict[str, Array]) -> Array:
        return parts["gate"]

    def _output(self, o: Array, parts: dict[str, Array]) -> Array:
        activation = self.config.output_gate
        o = self.norm.gated(o, self._gate(parts).reshape(o.shape), activation) if activation else self.norm(o)
        return self.out_proj(lax.collapse(o, 2))

    def __call__(
        self,
        x: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        sequence_axis: str | None = None,
    ) -> Array:
        x = self._checked_input(x, mask)
        if positions is None:
            positions = piece_positions(sequence_axis, x.shape[0], x.shape[1], mask, segment_ids)
        packed: dict[str, Any] = {"mask": mask, "segment_ids": segment_ids, "sequence_axis": sequence_axis}
        parts = self._convolved_parts(x, packed)
        return self._output(self._attend(self._recurrence(parts, positions), **packed)[0], parts)

    def _attend(self, tokens: Recurrence, **options: Any) -> tuple[Array, Array]:
        options = for_steps(options, tokens.q.shape[1] // self._steps, self._steps)
        options |= {"qk_l2norm": self.qk_l2norm, "implementation": self.implementation}
        o, state = linear_attention(**tokens._asdict(), **options)
        return last_step(o, self._steps), state

    def _convolved_parts(self, x: Array, packed: dict[str, Any]) -> dict[str, Array]:
        """With many tokens q, k and v stay apart throughout, as a kernel would need a copy of a slice."""
        widths = dict(self._parts.widths)
        leading = [widths.pop("qkv")]
        if cuts_kernel(self.in_proj, x):
            leading = [heads * channels for heads, channels in self._qkv_heads()]
        outputs = slices(self.in_proj, x, [*leading, *widths.values()])
        qkv, others = outputs[: len(leading)], outputs[len(leading) :]
        qkv = qkv if self.conv is None else self.conv.on_slices(qkv, **packed)
        # The compiler cancels this against the split in `_recurrence`.
        return {"qkv": jnp.concatenate(qkv, 2), **dict(zip(widths, others, strict=True))}

    def init_cache(self, batch_size: int, max_length: int | None = None) -> RecurrentCache:
        state = jnp.zeros((batch_size, *self.state_shape), accumulator_dtype(self.norm.scale[...]))
        conv = None if self.conv is None else self.conv.init_state(batch_size)
        return RecurrentCache(state, conv, jnp.zeros(batch_size, jnp.int32) if self.uses_positions else None)

    def extend(
        self, x: ArrayLike, cache: RecurrentCache, *, mask: ArrayLike | None = None, positions: ArrayLike | None = None
    ) -> tuple[Array, RecurrentCache]:
        x, valid = self._checked_continuation(x, cache, mask)
        parts, tokens, conv = self._continued(x, cache, valid, positions)
        o, cache = self._advance(tokens, cache._replace(conv=conv), valid)
        return self._output(o, parts), cache

    def verify(
        self, x: ArrayLike, cache: RecurrentCache, *, mask: ArrayLike | None = None, positions: ArrayLike | None = None
    ) -> tuple[Array, RecurrentDraft]:
        x, valid = self._checked_continuation(x, cache, mask)
        parts, tokens, _ = self._continued(x, cache, valid, positions)
        unconvolved = None if self.conv is None else parts["qkv"]
        o, _ = self._advance(tokens, cache, valid, writes=False)
        return self._output(o, parts), RecurrentDraft(unconvolved, tokens, valid_tokens(x, valid))

    def commit(self, cache: RecurrentCache, draft: RecurrentDraft, num_accepted: ArrayLike) -> RecurrentCache:
        check_draft(draft, RecurrentDraft)
        self._check_cache(cache, len(draft.valid))
        valid = accepted_tokens(draft.valid, num_accepted)
        if self.conv is not None and draft.unconvolved is not None:
            cache = cache._replace(conv=self.conv(draft.unconvolved, initial_state=cache.conv, mask=valid)[1])
        tokens = draft.tokens._replace(v=spoiled_by_counts(draft.tokens.v, valid, num_accepted))
        return self._advance(tokens, cache, valid)[1]

    def _extend_packed(self, x: Array, cache: RecurrentCache, cu_seqlens: Array, positions: Array) -> tuple[Array, Any]:
        """`extend` for the cache's sequences, packed into one row."""
        parts, conv = self._parts.split(self.in_proj, x), None
        if self.conv is not None:
            parts["qkv"], conv = self.conv(parts["qkv"], initial_state=cache.conv, cu_seqlens=cu_seqlens)
        o, state = self._attend(self._recurrence(parts, positions), initial_state=cache.state, cu_seqlens=cu_seqlens)
        lengths = None if cache.lengths is None else cache.lengths + jnp.diff(cu_seqlens)
        return self._output(o, parts), RecurrentCache(state, conv, lengths, emptied(cache.held))

    def _check_cache(self, cache: RecurrentCache, batch: int) -> None:
        check_cache_type(cache, RecurrentCache)
        if len(cache.stored) != batch:
            raise ValueError(f"the cache holds {len(cache.stored)} rows, but x has {batch}")
        check_shape("the cache's state", cache.stored, {"B,HV,K,V": (batch, *self.state_shape)})

    def _checked_continuation(
        self, x: ArrayLike, cache: RecurrentCache, mask: ArrayLike | None
    ) -> tuple[Array, Array | None]:
        x = self._checked_input(x, mask)
        self._check_cache(cache, len(x))
        return x, describe_packing(x.shape[0], x.shape[1], mask).valid

    def _continued(
        self, x: Array, cache: RecurrentCache, valid: Array | None, positions: ArrayLike | None
    ) -> tuple[dict[str, Array], Recurrence, Array | None]:
        """The parts of `in_proj`, the recurrence's inputs and the convolution's next state."""
        projected = self.in_proj(x)
        parts = convolved = self._parts.named(projected)
        conv = None
        if self.conv is not None:
            widths = [heads * channels for heads, channels in self._qkv_heads()]
            qkv, conv = self.conv.continued(projected, widths, cache.conv, valid)
            convolved = parts | {"qkv": jnp.concatenate(qkv, 2)}
        if positions is None and cache.lengths is not None:
            positions = cache.lengths[:, None] + Packing(valid).positions(*x.shape[:2])
        return parts, self._recurrence(convolved, positions), conv

    def _advance(
        self, tokens: Recurrence, cache: RecurrentCache, valid: Array | None, writes: bool = True
    ) -> tuple[Array, RecurrentCache]:
        options = PoolOptions(self.state_shape[1] ** -0.5, self.qk_l2norm, writes=writes)
        mask = None if valid is None else jnp.repeat(valid, self._steps, 1)
        o, stored, held = continue_rows(tokens, cache.stored, cache.held, mask, options, self.implementation)
        o = last_step(o, self._steps)
        added = o.shape[1] if valid is None else jnp.sum(valid, 1, jnp.int32)
        return o, RecurrentCache(stored, cache.conv, None if cache.lengths is None else cache.lengths + added, held)


def split_heads(x: Array, *shapes: tuple[int, int]) -> list[Array]:
    """Cut [B,T,·] into consecutive [B,T,heads,channels] slices."""
    parts = cut(x, [heads * channels for heads, channels in shapes])
    return [a.reshape(*x.shape[:2], *shape) for a, shape in zip(parts, shapes, strict=True)]
