"""The language model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.typing import ArrayLike

from lax_linear._ops.checks import accumulator_dtype, concrete, float_dtype
from lax_linear._ops.depth_attention import depth_attention
from lax_linear._ops.packing import run_ids
from lax_linear._ops.products import wide_product
from lax_linear._ops.refusal import spoiled
from lax_linear._ops.sharding.sequence import piece_positions
from lax_linear.models.activation_sharding import on_any_mesh, unsplit_hidden
from lax_linear.models.block import Block
from lax_linear.models.block_list import BlockList
from lax_linear.models.cache import Cache
from lax_linear.models.config import Config, LayerConfig
from lax_linear.models.embedding import (
    check_positions,
    checked_embeddings,
    checked_tokens,
    token_embeddings,
    with_positions,
)
from lax_linear.models.fp8_training import with_fp8_products
from lax_linear.models.mixers.base import accepted_tokens, check_draft, known_counts, starts_from_zeros, valid_tokens
from lax_linear.models.mlp import Aux
from lax_linear.models.parameters import Builder, side_implementation
from lax_linear.models.prediction_head import PredictionHead
from lax_linear.models.projections import is_plain, matrix_of
from lax_linear.models.remat import Remat, checked_remat, recomputed
from lax_linear.models.stack import BlockStack, Step
from lax_linear.models.updates import detached, keeping_updates

# Up to this many tokens, copying weights and states out of their stacks would cost more than the step itself.
_UNROLLED_TOKENS = 16


class ModelDraft(NamedTuple):
    """What `CausalLM.commit` needs of the tokens that `verify` saw."""

    layers: tuple[Any, ...]
    valid: Array  # [B,T]
    hidden: Array  # [B,T,hidden_size], for a prediction head


class CausalLM(nnx.Module):
    """Embedding → blocks → norm → output head.

    Args:
        config: the architecture.
        dtype: the dtype to compute in; None means `param_dtype`. Logits and recurrent states are float32.
        param_dtype: the dtype of the parameters. `a_log` and `dt_bias` are always float32.
        implementation: passed to each mixer's op; None picks the fastest.
        remat: what the backward pass computes again. True keeps only each block's input. "elementwise" also keeps
            the results of the projections and the mixers' kernels, and repeats only norms, convolutions and
            activations. Or a `jax.checkpoint` policy.
        scan_layers: stack the parameters of repeating layers and scan over them, so that compile time does not
            grow with depth. False gives each layer arrays of its own, which a decode step never has to slice.
        editable: make `blocks[i]` the layer's real `Block`, with plain shapes, in place of a copy. Its parts may then
            be replaced or wrapped, and `config` follows. Nothing is scanned.
        fp8: multiply by the blocks' projections in FP8, in a pass over whole sequences and in its gradients. Decays,
            beta, routers, routed experts and the head keep `dtype`, and so does everything that takes a cache.

    Example:
        >>> from lax_linear import models
        >>> config = models.Config(vocab_size=256, hidden_size=32, num_layers=2, mixers=models.GatedDeltaNetConfig())
        >>> CausalLM(config, rngs=nnx.Rngs(0))(jnp.array([[1, 2, 3]])).shape
        (1, 3, 256)
    """

    def __init__(
        self,
        config: Config,
        *,
        dtype: Any = None,
        param_dtype: Any = jnp.float32,
        implementation: str | None = None,
        remat: Remat = False,
        scan_layers: bool = True,
        editable: bool = False,
        fp8: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        if not isinstance(config, Config):
            raise TypeError(f"config must be a lax_linear.models.Config, got {type(config).__name__}")
        self.config, self.implementation = config, implementation
        self.dtype = None if dtype is None else float_dtype("dtype", dtype)
        if not isinstance(fp8, bool):
            raise TypeError(f"fp8 must be True or False, got {fp8!r}")
        self.remat, self.fp8 = checked_remat(remat), fp8
        param_dtype = float_dtype("param_dtype", param_dtype)
        builder = Builder(config.hidden_size, self.dtype, param_dtype, config.init_std, implementation, rngs)
        self.embed = builder.embedding(config.vocab_size)
        self.state_embed = builder.embedding(config.num_state_tokens) if config.num_state_tokens else None
        self.position_embed = builder.embedding(config.learned_positions) if config.learned_positions else None
        self.depth_weight = (
            builder.constant(0, config.num_layers, config.hidden_size) if config.depth_attention else None
        )
        self.blocks = BlockList(config.layers, builder) if editable else BlockStack(config.layers, builder, scan_layers)
        self.norm = config.norm.build(builder)
        self.head = None if config.tie_embeddings else builder.linear(config.hidden_size, config.vocab_size)
        layer = config.prediction_layer
        self.prediction_head = None if layer is None else PredictionHead(config, layer, builder)

    @property
    def config(self) -> Config:
        """The architecture. That of an editable model has the layers that its blocks now have."""
        if not isinstance(blocks := getattr(self, "blocks", None), BlockList):
            return self._config
        return _with_layers(self._config, tuple(block.config for block in blocks))

    @config.setter
    def config(self, config: Config) -> None:
        self._config = config

    def __call__(
        self,
        input_ids: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        **more: Any,
    ) -> Array:
        """Float32 logits [B,T,vocab_size] of the token after each of `input_ids` [B,T].

        The other arguments are those of `hidden_states`. Logits at masked tokens mean nothing.
        """
        hidden, _ = self.hidden_states(input_ids, mask=mask, segment_ids=segment_ids, positions=positions, **more)
        return self.logits(hidden)

    @functools.partial(on_any_mesh, with_aux=True)
    def hidden_states(
        self,
        input_ids: ArrayLike | None = None,
        *,
        mask: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        positions: ArrayLike | None = None,
        turn_ids: ArrayLike | None = None,
        is_state: ArrayLike | None = None,
        sequence_axis: str | None = None,
        inputs_embeds: ArrayLike | None = None,
        all_layers: bool = False,
    ) -> tuple[Array, Aux]:
        """The input of the output head, [B,T,hidden_size], and the blocks' by-products.

        Each by-product is stacked over the layers that report it. Dense models have none.

        Args:
            mask, segment_ids, positions: [B,T], as for a mixer.
            turn_ids, is_state: [B,T], for mixers with `turn_state`. `is_state` defaults to the state tokens.
            sequence_axis: the axis of the enclosing `shard_map` that T is split over. The by-products are then
                each device's own.
            inputs_embeds: [B,T,hidden_size], in place of `input_ids`. They stand for `embed(input_ids)`, so the
                config's `embedding_scale` and learned positions still apply.
            all_layers: add the by-product "layers", [num_layers,B,T,hidden_size]: each block's output.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass either input_ids or inputs_embeds")
        x, tokens = self._embedded(input_ids, mask, turn_ids, is_state, inputs_embeds)
        if self.position_embed is not None:
            places = positions
            if places is None and sequence_axis is not None:
                places = piece_positions(sequence_axis, x.shape[0], x.shape[1], mask, segment_ids)
            x = with_positions(x, self.position_embed, mask, segment_ids, places)

        def step(block: Block, x: Array, _: None) -> tuple[Array, Aux]:
            x, aux = block(x, segment_ids=segment_ids, positions=positions, sequence_axis=sequence_axis, **tokens)
            return x, aux | {"layers": x} if all_layers else aux

        run = with_fp8_products(step, side_implementation(self.implementation)) if self.fp8 else step
        run = keeping_updates(functools.partial(recomputed, remat=self.remat), run) if self.remat else run
        x, reports = self._through_blocks(run, x, None, scan=True)
        names = sorted({name for report in reports for name in report})
        return x, {name: _stacked([r[name] for r in reports if name in r]) for name in names}

    @on_any_mesh
    def predict_ahead(
        self, input_ids: ArrayLike, *, mask: ArrayLike | None = None, segment_ids: ArrayLike | None = None
    ) -> Array:
        """The prediction head's float32 logits [B,T−1,vocab_size]: place t guesses token t + 2 from those before it.

        They mean nothing where token t + 1 is masked or starts a document.
        """
        head = self._required_head("predict_ahead")
        hidden, _ = self.hidden_states(input_ids, mask=mask, segment_ids=segment_ids)
        x = self._embedded(input_ids, mask, None, None)[0]
        segments = None if segment_ids is None else run_ids("segment_ids", segment_ids)
        return self.logits(head(x, hidden, valid_tokens(x, mask), segments))

    @property
    def head_kernel(self) -> Array:
        """The output head, [hidden_size,vocab_size], whether tied or not."""
        if self.head is None:
            return self.embed.embedding[...].T
        return matrix_of(self.head, self.config.hidden_size, self._compute_dtype)

    @on_any_mesh
    def logits(self, hidden: Array) -> Array:
        """The float32 logits for the output of `hidden_states`, with the config's softcap."""
        if self.head is None or is_plain(self.head):
            raw = wide_product(hidden, self.head_kernel.astype(hidden.dtype))
        else:
            raw = self.head(hidden).astype(accumulator_dtype(hidden))
        cap = self.config.logit_softcap
        return raw if cap is None else cap * jnp.tanh(raw / cap)

    def init_cache(self, batch_size: int, max_length: int | None = None) -> Cache:
        """An empty cache. Mixers with a state of fixed size ignore `max_length`."""

        def empty(layer: int, blocks: BlockStack) -> Any:
            return blocks.block(layer).mixer.init_cache(batch_size, max_length)

        caches, initial = dict[int, Any](), dict[int, Any]()
        for name, stack in self.blocks.stacks().items():
            if starts_from_zeros(getattr(self.blocks, name).mixer):
                # Only traced: taking a block out of its stack would copy its weights.
                shapes = jax.eval_shape(functools.partial(empty, stack.start), self.blocks)
                caches |= {layer: jax.tree.map(jnp.zeros_like, shapes) for layer in stack}
            else:
                initial |= {layer: jax.tree.map(jnp.copy, empty(layer, self.blocks)) for layer in stack}
        caches |= jax.tree.map(jnp.copy, initial)
        layers = tuple(caches[layer] for layer in range(len(self.blocks)))
        return Cache(layers, jnp.zeros(batch_size, jnp.int32), initial or None)

    @on_any_mesh
    def extend(
        self,
        input_ids: ArrayLike,
        cache: Cache,
        *,
        mask: ArrayLike | None = None,
        last_only: bool = False,
        turn_ids: ArrayLike | None = None,
        is_state: ArrayLike | None = None,
    ) -> tuple[Array, Cache]:
        """Continue the cached sequences with a prompt, more of it, or one token.

        Without `turn_ids` the tokens continue the current turn. Running past the cache's `max_length` is an error
        where lengths are known, and gives NaN logits for the row where they are traced.

        Returns:
            Logits [B,T,vocab_size], or with `last_only` [B,1,vocab_size] at each row's last valid token, and the
            new cache.
        """
        x, cache = self._extended(input_ids, cache, mask, turn_ids, is_state)
        if last_only and x.shape[1] == 0:
            raise ValueError("last_only needs at least one token, got input_ids with T = 0")
        if last_only:
            x = x[:, -1:] if mask is None else last_valid(x, valid_tokens(x, mask))
        return self.logits(x), cache

    @on_any_mesh
    def _extended(
        self, input_ids: ArrayLike, cache: Cache, mask: Any, turn_ids: Any = None, is_state: Any = None
    ) -> tuple[Array, Cache]:
        """`extend` up to the head's input."""
        x, layers, valid = self._continued(Block.extend, input_ids, cache, mask, turn_ids, is_state)
        return x, dataclasses.replace(cache, layers=layers, lengths=cache.lengths + jnp.sum(valid, 1, jnp.int32))

    @on_any_mesh
    def verify(
        self,
        input_ids: ArrayLike,
        cache: Cache,
        *,
        mask: ArrayLike | None = None,
        turn_ids: ArrayLike | None = None,
        is_state: ArrayLike | None = None,
    ) -> tuple[Array, ModelDraft]:
        """`extend`'s logits for proposed tokens, and in place of a new cache a draft for `commit`."""
        x, drafts, valid = self._continued(Block.verify, input_ids, cache, mask, turn_ids, is_state)
        return self.logits(x), ModelDraft(drafts, valid, x)

    @on_any_mesh
    def commit(self, cache: Cache, draft: ModelDraft, num_accepted: ArrayLike) -> Cache:
        """The cache that `verify` saw, advanced by each row's first `num_accepted` [B] tokens, masked ones counted."""
        check_draft(draft, ModelDraft)
        self._check_cache(cache, len(draft.valid))
        added = jnp.sum(accepted_tokens(draft.valid, num_accepted), 1, jnp.int32)

        def step(block: Block, counts: Any, own: tuple[Any, Any]) -> tuple[Array, Any]:
            return counts, block.commit(*own, counts)

        own = list(zip(cache.layers, draft.layers, strict=True))
        _, layers = self.blocks.apply(step, num_accepted, own, scan=False)
        return dataclasses.replace(cache, layers=tuple(layers), lengths=cache.lengths + added)

    def compact(self, cache: Cache) -> Cache:
        """End each row's turn, and free the slots of all but the state tokens in mixers with `turn_state`."""
        self._require_turn_state("compact")
        layers = tuple(mixer.compact(own) for mixer, own in zip(self.blocks.mixers(), cache.layers, strict=True))
        return dataclasses.replace(cache, layers=layers)

    def check_room(self, cache: Cache, added: ArrayLike | None) -> None:
        """Raise if `added` more tokens, a number or [B], are known not to fit in the cache or the learned positions."""
        for mixer, own in zip(self.blocks.mixers(), cache.layers, strict=True):
            mixer.check_room(own, added)
        if self.position_embed is not None and added is not None:
            lengths = concrete(cache.lengths)
            needed = np.max(np.asarray(added) + (0 if lengths is None else lengths), initial=1)
            check_positions(needed - 1, self.position_embed)

    def unstacked(self) -> Self:
        """This model as if created with `scan_layers=False`. Copies the blocks' parameters."""
        model = detached(self)
        model.config, model.blocks = self.config, self.blocks.unstacked()
        return model

    def _check_cache(self, cache: Cache, batch: int) -> None:
        if not isinstance(cache, Cache):
            raise TypeError(f"cache must come from init_cache, extend or generate, got {type(cache).__name__}")
        if (len(cache.lengths), len(cache.layers)) != (batch, len(self.blocks)):
            found = f"{len(cache.lengths)} rows and {len(cache.layers)} layers"
            raise ValueError(f"the cache must have {batch} rows and {len(self.blocks)} layers, got {found}")

    def _required_head(self, what: str) -> PredictionHead:
        if self.prediction_head is None:
            raise ValueError(f"{what} needs a model with a prediction head, as from load_pretrained(..., mtp=True)")
        return self.prediction_head

    def _require_turn_state(self, what: str) -> None:
        if not self._has_turn_state:
            raise ValueError(f"{what} needs a model with a mixer that has turn_state=True")

    @property
    def _has_turn_state(self) -> bool:
        return any("turn_ids" in layer.mixer.token_arguments for layer in self.config.layers)

    @property
    def _compute_dtype(self) -> Any:
        return self.embed.embedding.dtype if self.dtype is None else self.dtype

    def _embedded(
        self, input_ids: Any, mask: ArrayLike | None, turn_ids: Any, is_state: Any, embeddings: ArrayLike | None = None
    ) -> tuple[Array, dict[str, Any]]:
        """The embeddings, and the blocks' per-token arguments."""
        config = self.config
        if turn_ids is not None or is_state is not None:
            self._require_turn_state("is_state" if turn_ids is None else "turn_ids")
        if embeddings is None:
            ids, valid = checked_tokens(input_ids, mask, config.vocab_size + config.num_state_tokens)
            x = token_embeddings(ids, self.embed, self.state_embed)
            is_state = ids >= config.vocab_size if self.state_embed is not None and is_state is None else is_state
        else:
            x, valid = checked_embeddings(embeddings, mask, config.hidden_size)
        x = x.astype(self._compute_dtype) * config.embedding_scale
        x = x.astype(accumulator_dtype(x)) if config.float32_residual else x
        return x, {"mask": valid, "turn_ids": turn_ids, "is_state": is_state}

    def _continued(
        self, method: Callable[..., tuple[Array, Any]], input_ids: ArrayLike, cache: Cache, mask: Any, *turns: Any
    ) -> tuple[Array, tuple[Any, ...], Array]:
        """The head's input, what `method` of each block returns besides, and the valid tokens."""
        x, tokens = self._embedded(input_ids, mask, *turns)
        self._check_cache(cache, len(x))
        if method is Block.extend:
            self.check_room(cache, known_counts(mask, x.shape[1]))
        valid, x = valid_tokens(x, mask), self._placed(x, mask, cache.lengths)

        def step(block: Block, x: Array, own_cache: Any) -> tuple[Array, Any]:
            return method(block, x, own_cache, **tokens)

        if self.blocks.copies is not None:  # The decoding loop is unrolled, but traces each kind of block only once.
            step = keeping_updates(jax.jit, step)
        x, results = self._through_blocks(step, x, cache.layers, scan=x.shape[1] > _UNROLLED_TOKENS, inference=True)
        return x, tuple(results), valid

    def _placed(self, x: Array, mask: ArrayLike | None, lengths: Array) -> Array:
        """With any learned positions of tokens that follow `lengths` [B] others, and NaN in spoiled rows."""
        x = spoiled(x, lengths < 0)
        if self.position_embed is None:
            return x
        places = lengths[:, None] + jnp.cumsum(valid_tokens(x, mask), 1, jnp.int32) - 1
        return with_positions(x, self.position_embed, mask, None, places)

    def _through_blocks(
        self, step: Step, x: Array, inputs: Any, *, scan: bool, inference: bool = False
    ) -> tuple[Array, list]:
        """The head's input, and each layer's own output."""
        if self.depth_weight is None:
            x, outputs = self.blocks.apply(step, x, inputs, scan=scan, inference=inference)
        else:
            weights, sources = self.depth_weight[...], [x]

            def mixing_step(block: Block, x: Array, own: Any) -> tuple[Array, Any]:
                y, output = step(block, x, own)
                sources.append(y - x)
                return _mixture(sources, weights[len(sources) - 2], self.config.norm.eps), output

            x, outputs = self.blocks.apply(mixing_step, x, inputs, scan=False, inference=inference)
        return self._head_input(x), outputs

    def _head_input(self, x: Array) -> Array:
        x, scale = unsplit_hidden(self.norm(x)), self.config.logit_scale
        return (x if scale == 1 else x * scale).astype(self._compute_dtype)


@functools.lru_cache(maxsize=64)
def _with_layers(config: Config, layers: tuple[LayerConfig, ...]) -> Config:
    fields = {"mixers": "mixer", "mlps": "mlp", "norm_placement": "norm_placement", "quantization": "quantization"}
    values = {plural: [getattr(layer, name) for layer in layers] for plural, name in fields.items()}
    return dataclasses.replace(config, num_layers=len(layers), **values)  # type: ignore[arg-type]


# Recomputed in the backward pass: keeping every layer's stack of sources would take memory quadratic in the depth.
@functools.partial(jax.checkpoint, static_argnums=2)
def _mixture(sources: list[Array], weight: Array, eps: float) -> Array:
    return depth_attention(jnp.stack(sources), weight, eps=eps)


def _stacked(arrays: list[Array]) -> Array:
    """Counts of different lengths are padded with zeros."""
    size = max(a.size for a in arrays)
    return jnp.stack([a if a.size == size else jnp.pad(a, (0, size - a.size)) for a in arrays])


def last_valid(x: Array, valid: Array) -> Array:
    last = jnp.max(jnp.where(valid, jnp.arange(x.shape[1], dtype=jnp.int32)[None], 0), 1)
    return jnp.take_along_axis(x, last[:, None, None], 1)
