"""Calls that between them launch every kernel in each of its main variants. `tests/gpu_record.py` digests them.

A new kernel or variant needs one more entry in `CASES`. Lowering takes seconds a kernel, whatever the sizes.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import lax_linear as ll
from lax_linear import models
from lax_linear._ops.fp8 import rounded_gradient
from lax_linear._ops.grouped.local import ExpertOperands
from lax_linear._ops.prompt_conv import prompt_conv
from lax_linear._ops.quantized import block_scaled_matmul, quantized
from lax_linear._ops.swiglu import swiglu_product
from tests.decoding.problems import problem as decoding_problem
from tests.experts.problems import layer as expert_layer
from tests.experts.problems import problem as expert_problem
from tests.family import papers
from tests.hybrid import paged_problems
from tests.linear.problems import make_inputs, with_read_key
from tests.transforms.ops import split_floats


class Case(NamedTuple):
    op: Callable  # called as op(**arrays, implementation=…)
    arrays: Callable[[], dict]
    implementation: str
    dtype: str = "bfloat16"  # whose bounds apply
    reference: str = "reference"  # the implementation that judges it, on the same inputs in float32
    gradients: bool = True  # of every floating-point array
    architecture: str | None = None  # that a Hopper GPU stands in for

    def program(self, implementation):
        """From the arrays to (results, gradients)."""

        def run(arrays):
            floats, rest = split_floats(arrays)
            call = functools.partial(self.op, **rest, implementation=implementation)
            with jax.default_matmul_precision("highest"):
                if not self.gradients:
                    return call(**floats), None
                results, vjp = jax.vjp(lambda floats: call(**floats), floats)
                return results, vjp(jax.tree.map(_cotangent, results))[0]

        return run


def _cotangent(result):
    """Eighths, which every dtype holds exactly."""
    return (jax.random.randint(jax.random.key(1), result.shape, -8, 9) / 8).astype(result.dtype)


def _normal(dtype, **shapes):
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape).astype(jnp.dtype(dtype)) for name, shape in shapes.items()}


def _packing(forms, batch, length):
    tokens = np.arange(length, dtype=np.int32)[None].repeat(batch, 0)
    every = {
        "mask": (tokens < 64) | (tokens % 7 > 0),
        "segment_ids": tokens // (length * 9 // 20),
        "cu_seqlens": np.int32([0, 0, 65, length - 10]),
        "turn_ids": tokens // 70,
        "is_state": tokens % 150 == 1,
    }
    return {form: every[form] for form in forms}


def linear(implementation, gate, delta, shape, *forms, dtype="bfloat16", qk_l2norm=True, gradients=True):
    """`shape` is (B, T, H, HV, K, V). Raw gates need many heads, or a_log's gradient may cancel in all of them."""
    long = shape[1] > 1000

    def arrays():
        x = make_inputs(gate, delta, shape=shape, dtype=dtype, states=3 if "cu_seqlens" in forms else None)
        if long:  # forget slowly, so that the first tokens still matter to the last
            x |= {name: x[name] / 200 for name in ("g", "beta") if name in x}
        return x | _packing(forms, *shape[:2])

    op = functools.partial(ll.linear_attention, qk_l2norm=qk_l2norm)
    return Case(op, arrays, implementation, dtype, "xla" if long else "reference", gradients)


def read_key(*arguments, **options):
    case = linear("mosaic", *arguments, **options)
    return case._replace(arrays=lambda: with_read_key(case.arrays()))


def family(name, sizes, *forms):
    def arrays():
        return papers.make_inputs(name, 2, 200, sizes, "bfloat16") | _packing(forms, 2, 200)

    return Case(papers.PAPERS[name].op, arrays, "mosaic")


def decode(op, gate, beta, shape, *, state_layout="kv", **indices):
    def arrays():
        x, pool = decoding_problem(gate, beta, shape=shape, dtype="bfloat16", slots=4)
        pool = pool.swapaxes(2, 3) if state_layout == "vk" else pool
        return x | {"state": pool} | {name: np.int32(a) for name, a in indices.items()}

    return Case(functools.partial(op, qk_l2norm=True, state_layout=state_layout), arrays, "triton", gradients=False)


def _speculate(accepted, **arguments):
    o, draft = ll.verify(**arguments)
    return o, ll.commit(arguments["state"], draft, accepted)


def fused_steps(layer_type, *forms, **options):
    """Enough single tokens for the held updates to be folded into the state, then several at once."""

    def op(x, implementation, mask=None):
        layer = layer_type(x.shape[2], rngs=nnx.Rngs(0), implementation=implementation, **options)

        def step(cache, token):
            return layer.extend(token[0], cache, mask=token[1])[::-1]

        tokens = jax.tree.map(lambda a: a.swapaxes(0, 1)[:, :, None], (x, mask))
        cache, y = jax.lax.scan(step, layer.init_cache(len(x)), tokens)
        last, cache = layer.extend(x[:, :3], cache)
        return y, last, cache.state

    def arrays():
        return _normal("float32", x=(2, 13, 32)) | dict.fromkeys(forms, np.arange(26).reshape(2, 13) % 5 > 0)

    return Case(op, arrays, "triton", "float32", gradients=False)


def conv(dtype, channels, *forms, **options):
    def arrays():
        return _normal(dtype, x=(2, 200, channels), weight=(4, channels), bias=(channels,)) | _packing(forms, 2, 200)

    return Case(functools.partial(ll.causal_conv1d, **options), arrays, "triton", dtype)


def norm(op, second, channels, **options):
    shapes = {"x": (200, channels), second: (200, channels), "weight": (channels,)}
    op = functools.partial(op, eps=1e-6, **options)
    return Case(op, lambda: _normal("bfloat16", **shapes), "triton", reference="xla")


def swiglu():
    return Case(swiglu_product, lambda: _normal("bfloat16", gate_up=(768, 768), weight=(384, 256)), "mosaic")


def fp8_rounding():
    return Case(rounded_gradient, lambda: _normal("bfloat16", dy=(400, 272)), "mosaic", gradients=False)


def loss():
    def arrays():
        x = _normal("bfloat16", hidden=(2, 300, 128), weight=(128, 1000))
        return x | {"weight": x["weight"] / 8, "labels": np.arange(600, dtype=np.int32).reshape(2, 300)}

    return Case(functools.partial(ll.linear_cross_entropy, reduction="sum"), arrays, "mosaic")


def selective(dtype, length, channels, size, *forms):
    def arrays():
        x, b = (1, length, channels), (1, length, size)
        a = -np.abs(_normal("float32", a=(channels, size))["a"])
        return _normal(dtype, x=x, dt=x, b=b, c=b) | {"a": a} | _packing(forms, 1, length)

    return Case(ll.selective_scan, arrays, "triton", dtype)


def flash(dtype, length, dim, *forms, **options):
    def arrays():
        keys = (2, length, 2, dim)
        return _normal(dtype, q=(2, length, 4, dim), k=keys, v=keys) | _packing(forms, 2, length)

    return Case(functools.partial(ll.softmax_attention, **options), arrays, "triton", dtype)


def latent_decoding():
    def arrays():
        cache, up, rows, last = (2, 700), (128, 4, 64), np.arange(700, dtype=np.int32), np.int32([[650], [40]])
        queries = {"q": (2, 1, 4, 64), "q_rope": (2, 1, 4, 32)}
        x = _normal("bfloat16", **queries, latent=(*cache, 128), k_rope=(*cache, 32), key_up=up, value_up=up)
        return x | {"query_positions": last, "key_positions": np.where(rows <= last, rows, np.int32(-1))}

    return Case(functools.partial(ll.latent_attention, scale=1 / 128), arrays, "triton", gradients=False)


def paged(spans, heads, dims, packed=None, **options):
    arrays = functools.partial(paged_problems.problem, spans, heads, dims, packed=packed)
    return Case(functools.partial(paged_problems.attend, **options), arrays, "mosaic", gradients=False)


def experts(*shape, **options):
    def op(implementation, **arrays):
        return expert_layer(implementation)(ExpertOperands(**arrays))

    def arrays():
        return expert_problem(*shape, **options)._asdict()

    return Case(op, arrays, "mosaic", reference="xla", gradients="fp8" not in options)


def fp8_product(tokens):
    def arrays():
        values, scales = quantized(_normal("float32", matrix=(1664, 896))["matrix"] * np.linspace(0.1, 1, 896))
        return _normal("bfloat16", x=(tokens, 1664)) | {"values": values, "scales": scales}

    return Case(block_scaled_matmul, arrays, "mosaic", gradients=False)


def prompt(*forms):
    def op(x, weight, state, implementation, mask=None):
        return prompt_conv(x, weight, None, state, mask, (512, 128), implementation)

    def arrays():
        return _normal("bfloat16", x=(2, 203, 648), weight=(4, 640), state=(2, 3, 640)) | _packing(forms, 2, 203)

    return Case(op, arrays, "mosaic", gradients=False)


mosaic, triton = (functools.partial(linear, name) for name in ("mosaic", "triton"))

CASES = {
    "mosaic-gdn": mosaic("raw_scalar", True, (2, 256, 8, 16, 128, 128)),
    "mosaic-gdn-packed": mosaic("scalar", True, (1, 200, 2, 2, 64, 64), "mask", "segment_ids", qk_l2norm=False),
    "mosaic-gdn-halves": mosaic("scalar", True, (1, 1100, 2, 2, 64, 128)),
    "mosaic-gdn-split": mosaic("scalar", True, (1, 5200, 16, 16, 128, 128)),
    "mosaic-gdn-large-k": mosaic("raw_bounded_scalar", True, (1, 200, 8, 16, 512, 256), "cu_seqlens"),
    "mosaic-gdn-large-k-split": mosaic("scalar", True, (1, 4200, 1, 1, 256, 128), gradients=False),
    "mosaic-simple-gla": mosaic("scalar", False, (1, 200, 2, 2, 128, 256), "cu_seqlens", qk_l2norm=False),
    "mosaic-kda": mosaic("raw_channel", True, (2, 256, 16, 16, 128, 128)),
    "mosaic-kda-two-passes": mosaic("channel", True, (1, 200, 2, 4, 128, 128), "cu_seqlens"),
    "mosaic-kda-forward": mosaic("channel", True, (2, 200, 1, 2, 128, 128), "mask", "segment_ids", gradients=False),
    "mosaic-gla": mosaic("channel", False, (1, 200, 2, 2, 128, 128), "segment_ids", qk_l2norm=False),
    "mosaic-gdn-two-helpers": mosaic("scalar", True, (1, 1100, 25, 50, 64, 128), "segment_ids", qk_l2norm=False),
    "mosaic-kda-large-k": mosaic("channel", True, (1, 200, 1, 2, 256, 128), "mask", "segment_ids"),
    "mosaic-read-key": read_key("channel", True, (1, 200, 1, 2, 128, 128), "mask", "segment_ids"),
    "mosaic-mamba3": family("mamba3", (2, 128, 64), "mask", "segment_ids"),
    "mosaic-rwkv7": family("rwkv7", (2, 64, 64), "mask", "segment_ids"),
    "mosaic-gla-split": mosaic("channel", False, (1, 4200, 1, 1, 64, 64), qk_l2norm=False),
    "mosaic-gla-large-k-split": mosaic("channel", False, (1, 4200, 1, 1, 256, 64), qk_l2norm=False),
    "triton-gdn": triton("raw_scalar", True, (2, 256, 8, 16, 128, 128)),
    "triton-gdn-split": triton("scalar", True, (1, 4200, 1, 1, 24, 16), "segment_ids", dtype="float32"),
    "triton-simple-gla-large-k": triton("scalar", False, (1, 200, 1, 2, 512, 64), "mask", qk_l2norm=False),
    "triton-kda": triton("raw_channel", True, (1, 200, 16, 16, 128, 128), "cu_seqlens"),
    "triton-gla-split": triton("channel", False, (1, 4200, 1, 1, 64, 64), "mask", "segment_ids", qk_l2norm=False),
    "decode": decode(ll.decode, "raw_scalar", "scalar", (4, 1, 2, 4, 128, 128)),
    "decode-snapshots": decode(ll.decode, "channel", None, (1, 2, 1, 2, 64, 64), slots=[3], write_slots=[[0, 2]]),
    "decode-speculation": decode(
        _speculate,
        "raw_channel",
        "channel",
        (1, 7, 1, 2, 24, 200),
        state_layout="vk",
        cu_seqlens=[0, 3, 7],
        slots=[2, 0],
        accepted=[1, 4],
    ),
    "fused-step-gdn": fused_steps(models.GatedDeltaNet, num_heads=2, num_v_heads=4, head_dim=128),
    "fused-step-many": fused_steps(models.GatedDeltaNet, num_heads=24, num_v_heads=72, head_dim=128),
    "fused-step-kda": fused_steps(models.KimiDeltaAttention, "mask", num_heads=2, head_dim=24, conv_bias=True),
    "conv": conv("bfloat16", 1024, "segment_ids", activation="silu"),
    "conv-ragged": conv("float32", 200, "mask"),
    "prompt-conv": prompt(),
    "prompt-conv-masked": prompt("mask"),
    "experts": experts(1500, 16, 4, 448, 192, routing="skewed"),
    "experts-decoding": experts(9, 16, 4, 256, 192, layers=2),
    "experts-fp8": experts(600, 16, 4, 384, 128, fp8=True),
    "fp8-decoding": fp8_product(1),
    "fp8-prefill": fp8_product(300),
    "gated-norm": norm(ll.gated_rms_norm, "gate", 128),
    "sigmoid-gated-norm": norm(ll.gated_rms_norm, "gate", 24, activation="sigmoid"),
    "add-norm": norm(ll.add_rms_norm, "residual", 2048),
    "swiglu": swiglu(),
    "fp8-rounding": fp8_rounding(),
    "loss": loss(),
    "selective-scan-split": selective("bfloat16", 256, 64, 16),
    "selective-scan-packed": selective("float32", 100, 33, 6, "mask", "segment_ids"),
    "selective-scan-varlen": selective("bfloat16", 100, 32, 20, "cu_seqlens"),
    "flash": flash("bfloat16", 256, 128),
    "flash-window": flash("bfloat16", 520, 128, window=260, sinks=4, softcap=50.0),
    "flash-packed": flash("float32", 200, 24, "mask", "segment_ids", window=40, sinks=2),
    "flash-turns": flash("bfloat16", 300, 256, "turn_ids", "is_state"),
    "flash-latent-decoding": latent_decoding(),
    "paged-decoding": paged([(0, 0), (63, 64), (2900, 2901)], (24, 4), (256, 256)),
    "paged-packed": paged([(500, 700), (0, 5)], (8, 2), (128, 128), 256),
    "paged-wide": paged([(500, 700), (0, 5)], (12, 2), (256, 256), 256),
    "paged-window": paged([(0, 3), (700, 740)], (3, 1), (64, 64), window=200, sinks=3, softcap=5.0, start=1),
}
CASES |= {
    f"mosaic-{name}": case._replace(implementation="mosaic")
    for name, case in CASES.items()
    if name.startswith(("decode", "fused-step"))
}
CASES |= {
    f"mosaic-{name}": CASES[name]._replace(implementation="mosaic")
    for name in (
        "conv",
        "conv-ragged",
        "gated-norm",
        "add-norm",
        "selective-scan-split",
        "selective-scan-packed",
        "flash-window",
        "flash-turns",
        "flash-latent-decoding",
    )
}
CASES |= {
    f"{name}-{architecture}": CASES[name]._replace(architecture=architecture)
    for architecture, names in {
        "sm_80": ("mosaic-gdn", "mosaic-kda", "mosaic-gla-split", "experts", "fp8-decoding"),
        "sm_100": ("mosaic-gdn-packed", "mosaic-simple-gla", "experts-fp8"),
    }.items()
    for name in names
}
