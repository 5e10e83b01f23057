"""Linear attention for JAX. Flax layers and models are in `lax_linear.models`."""

from lax_linear._ops import probes as _probes  # noqa: F401  (hands the self-check its problems)
from lax_linear._ops.conv import causal_conv1d
from lax_linear._ops.cross_entropy import linear_cross_entropy
from lax_linear._ops.decoding.api import Draft, commit, decode, verify
from lax_linear._ops.depth_attention import depth_attention
from lax_linear._ops.family.mamba3 import Mamba3State, mamba3
from lax_linear._ops.family.mlstm import MLSTMState, mlstm
from lax_linear._ops.family.steps import delta_product, rwkv7
from lax_linear._ops.linear.api import gated_delta_rule, gla, kda, linear_attention, retention
from lax_linear._ops.norms import add_rms_norm, gated_rms_norm
from lax_linear._ops.rope import rope
from lax_linear._ops.scans.channel import channel_attention
from lax_linear._ops.scans.lti import lti_scan
from lax_linear._ops.scans.selective import selective_scan
from lax_linear._ops.softmax.api import softmax_attention
from lax_linear._ops.softmax.latent import latent_attention
from lax_linear.pallas_kernels.decay import RawDecay

__version__ = "0.1.0"

__all__ = [
    "Draft",
    "MLSTMState",
    "Mamba3State",
    "RawDecay",
    "add_rms_norm",
    "causal_conv1d",
    "channel_attention",
    "commit",
    "decode",
    "delta_product",
    "depth_attention",
    "gated_delta_rule",
    "gated_rms_norm",
    "gla",
    "kda",
    "latent_attention",
    "linear_attention",
    "linear_cross_entropy",
    "lti_scan",
    "mamba3",
    "mlstm",
    "retention",
    "rope",
    "rwkv7",
    "selective_scan",
    "softmax_attention",
    "verify",
]
