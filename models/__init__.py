"""Flax NNX layers, language models, generation and checkpoints."""

import jax

try:
    import flax.nnx  # noqa: F401
    import safetensors  # noqa: F401
except (ImportError, AttributeError) as error:
    if isinstance(error, ModuleNotFoundError) and not (name := str(error.name).partition(".")[0]).startswith("jax"):
        message = f"lax_linear.models needs {name}; install it with: pip install 'lax-linear[models]'"
        raise ModuleNotFoundError(message, name=name) from error
    message = f"Flax cannot be imported with JAX {jax.__version__} ({error}). For versions that work together, run: "
    raise ImportError(message + "pip install --upgrade flax 'lax-linear[models]'", name="flax") from error

from lax_linear.models.block import Block
from lax_linear.models.cache import Cache
from lax_linear.models.causal_lm import CausalLM
from lax_linear.models.checkpoints.peft import load_adapter, save_adapter
from lax_linear.models.checkpoints.pretrained import load_pretrained, save_pretrained
from lax_linear.models.config import Config, PredictionHeadConfig
from lax_linear.models.conversion import convert
from lax_linear.models.engine.api import Engine
from lax_linear.models.engine.requests import Update
from lax_linear.models.experts import MoEConfig
from lax_linear.models.generation import Generation, generate, stream
from lax_linear.models.head_order import group_value_heads, split_interleaved
from lax_linear.models.lora import add_lora, merge_lora
from lax_linear.models.mixers.attention import Attention, AttentionConfig
from lax_linear.models.mixers.base import Mixer, MixerConfig
from lax_linear.models.mixers.channel import ChannelAttention, ChannelAttentionConfig
from lax_linear.models.mixers.delta import (
    GatedDeltaNet,
    GatedDeltaNetConfig,
    KimiDeltaAttention,
    KimiDeltaAttentionConfig,
)
from lax_linear.models.mixers.gla import GatedLinearAttention, GatedLinearAttentionConfig
from lax_linear.models.mixers.latent import LatentAttention, LatentAttentionConfig
from lax_linear.models.mixers.lti import LinearStateSpace, LinearStateSpaceConfig
from lax_linear.models.mixers.mamba import Mamba, Mamba2, Mamba2Config, MambaConfig
from lax_linear.models.mixers.mamba3 import Mamba3, Mamba3Config
from lax_linear.models.mixers.mixture_of_recursions import MixtureOfRecursions, MixtureOfRecursionsConfig
from lax_linear.models.mixers.read_key import Comba, CombaConfig, GatedDeltaNet2, GatedDeltaNet2Config
from lax_linear.models.mlp import DenseMLPConfig
from lax_linear.models.muon import muon_dimensions
from lax_linear.models.norms import LayerNormConfig, RMSNormConfig
from lax_linear.models.parameters import weight_decay_mask
from lax_linear.models.rotary import LinearScaling, Llama3Scaling, RotaryConfig, YarnScaling
from lax_linear.models.sampling import Sampling
from lax_linear.models.sharding import parameter_shardings, shard
from lax_linear.models.speculation import Speculation

__all__ = [
    "Attention",
    "AttentionConfig",
    "Block",
    "Cache",
    "CausalLM",
    "ChannelAttention",
    "ChannelAttentionConfig",
    "Comba",
    "CombaConfig",
    "Config",
    "DenseMLPConfig",
    "Engine",
    "GatedDeltaNet",
    "GatedDeltaNet2",
    "GatedDeltaNet2Config",
    "GatedDeltaNetConfig",
    "GatedLinearAttention",
    "GatedLinearAttentionConfig",
    "Generation",
    "KimiDeltaAttention",
    "KimiDeltaAttentionConfig",
    "LatentAttention",
    "LatentAttentionConfig",
    "LayerNormConfig",
    "LinearScaling",
    "LinearStateSpace",
    "LinearStateSpaceConfig",
    "Llama3Scaling",
    "Mamba",
    "Mamba2",
    "Mamba2Config",
    "Mamba3",
    "Mamba3Config",
    "MambaConfig",
    "Mixer",
    "MixerConfig",
    "MixtureOfRecursions",
    "MixtureOfRecursionsConfig",
    "MoEConfig",
    "PredictionHeadConfig",
    "RMSNormConfig",
    "RotaryConfig",
    "Sampling",
    "Speculation",
    "Update",
    "YarnScaling",
    "add_lora",
    "convert",
    "generate",
    "group_value_heads",
    "load_adapter",
    "load_pretrained",
    "merge_lora",
    "muon_dimensions",
    "parameter_shardings",
    "save_adapter",
    "save_pretrained",
    "shard",
    "split_interleaved",
    "stream",
    "weight_decay_mask",
]
