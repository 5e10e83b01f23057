"""`convert`: a model of another architecture that starts from this one's weights."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from lax_linear.models.block import Block
from lax_linear.models.block_list import BlockList
from lax_linear.models.causal_lm import CausalLM
from lax_linear.models.config import Config
from lax_linear.models.stack import BlockStack

_NORMS = ("mixer_norm", "mixer_post_norm", "mlp_norm", "mlp_post_norm")
# The settings that each part outside the blocks depends on.
_ENDS = {
    "embed": ("vocab_size",),
    "head": ("vocab_size",),
    "state_embed": ("num_state_tokens",),
    "position_embed": ("learned_positions",),
    "depth_weight": ("num_layers",),
    "norm": ("norm",),
    "prediction_head": ("prediction_layer", "logit_scale"),
}


def convert(model: CausalLM, config: Config, *, editable: bool | None = None, rngs: nnx.Rngs) -> CausalLM:
    """A model of `config` with a copy of each part of `model` whose config is unchanged. The others start afresh.

    The parts are each layer's mixer, MLP and norms, matched by layer number, and the embeddings, the last norm and
    the head. A head that is no longer tied starts as the embedding. The dtypes and the other options stay.

    Args:
        editable: as for `CausalLM`. By default the layout stays too.
    """
    if not isinstance(model, CausalLM) or not isinstance(config, Config):
        raise TypeError(f"expected a CausalLM and a Config, got {type(model).__name__} and {type(config).__name__}")
    if config.hidden_size != model.config.hidden_size:
        raise ValueError(f"hidden_size must stay {model.config.hidden_size}, or no weight could be kept")
    editable = isinstance(model.blocks, BlockList) if editable is None else editable
    options = {name: getattr(model, name) for name in ("dtype", "implementation", "remat", "fp8")}

    @nnx.jit  # which drops the initial values that are not used
    def build(old: CausalLM, rngs: nnx.Rngs) -> CausalLM:
        new = CausalLM(config, param_dtype=old.embed.embedding.dtype, editable=True, rngs=rngs, **options)
        for name, settings in _ENDS.items():
            if all(getattr(config, setting) == getattr(old.config, setting) for setting in settings):
                _keep(new, old, name)
        if new.head is not None and old.head is None and config.vocab_size == old.config.vocab_size:
            new.head.kernel[...] = old.head_kernel
        for layer in range(min(len(new.blocks), len(old.blocks))):
            _keep_parts(new.blocks[layer], old.blocks.block(layer))
        if not editable:
            new.blocks = BlockStack.of(list(new.blocks), old.blocks.scans)
        return new

    return build(model, rngs)


def _keep_parts(new: Block, old: Block) -> None:
    for name in ("mixer", "mlp"):
        if getattr(new.config, name) == getattr(old.config, name):
            if _fp8_kernels(new, name) != _fp8_kernels(old, name):
                raise ValueError(f"convert cannot change the quantization of a {name} that it keeps")
            _keep(new, old, name)
    for name in _NORMS if new.config.norm == old.config.norm else ():
        _keep(new, old, name)


def _fp8_kernels(block: Block, part: str) -> set[Any]:
    quantization = block.config.quantization
    return {kernel for kernel in (quantization.kernels if quantization else ()) if kernel.name.startswith(f"{part}.")}


def _keep(new: Any, old: Any, name: str) -> None:
    if getattr(new, name) is not None and getattr(old, name) is not None:
        setattr(new, name, jax.tree.map(jnp.copy, getattr(old, name)))
