"""The shapes and inputs that `benchmarks.linear_attention` times."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from benchmarks.family_cases import FAMILY, family_inputs

OPS = ("simple_gla", "gdn", "gla", "kda")
PER_CHANNEL, DELTA = ("gla", "kda"), ("gdn", "kda")

SHAPES = {  # B, T, H, HV, K, V
    "train": (8, 4096, 16, 16, 128, 128),
    "long": (1, 32768, 16, 16, 128, 128),
    "qwen": (2, 8192, 16, 32, 128, 128),
    "prefill": (1, 8192, 16, 48, 128, 128),
    "wide": (8, 2048, 4, 4, 256, 512),
    "values": (8, 4096, 8, 8, 128, 256),
    "narrow": (8, 4096, 32, 32, 64, 64),
    "mamba": (8, 4096, 16, 16, 128, 64),  # JLA's Mamba-3 takes no wider values
    "short": (4, 2048, 16, 16, 128, 128),
    "tenfold": (4, 20480, 16, 16, 128, 128),
    "padded": (8, 4096, 16, 16, 96, 192),
    "tiny": (1, 128, 1, 1, 64, 64),  # to try the command without a GPU
}


class Case(NamedTuple):
    implementation: str  # one of ours, "jla", "fla" or "cudnn"
    op: str
    shape: str
    variant: str = ""  # "packed", "strong", or an architecture to lower for, such as "sm_80"

    def __str__(self) -> str:
        return ":".join(filter(None, self))


def all_cases() -> Iterator[Case]:
    for name in ("jla", "mosaic", "triton"):
        for op in OPS:
            yield from (Case(name, op, shape) for shape in ("train", "long", "qwen", "wide"))
            yield Case(name, op, "train", "packed")
        yield from (Case(name, op, "train", "strong") for op in PER_CHANNEL)
        yield from (Case(name, op, "values") for op in ("gdn", "gla"))
    yield from (Case(name, "gdn", "prefill") for name in ("jla", "mosaic"))
    yield from (Case("mosaic", op, "train", "sm_80") for op in OPS)
    yield from (Case("xla", op, "train") for op in ("gdn", "kda"))
    yield from (Case(name, "gdn", shape) for name in ("mosaic", "triton", "xla") for shape in ("short", "tenfold"))
    yield from (Case(name, op, shape) for name in ("jla", "mosaic") for op, shape in FAMILY.items())
    yield from (Case("cudnn", op, "train") for op in DELTA)
    # FLA compiles and tunes for minutes at each shape.
    yield from (Case("fla", op, "train") for op in OPS)
    yield Case("fla", "gla", "wide")
    yield from (Case("fla", op, shape) for op, shape in FAMILY.items() if "mamba3" not in op)


def make_inputs(case: Case) -> tuple[dict[str, Array], dict[str, Array], Array]:
    """The differentiable arguments, the packing, and the output's cotangent."""
    batch, length, key_heads, heads, key_dim, value_dim = SHAPES[case.shape]
    keys = iter(jax.random.split(jax.random.key(0, impl="rbg"), 8 if case.op in FAMILY else 7))

    def normal(*shape: int) -> Array:
        return jax.random.normal(next(keys), (batch, length, *shape))

    def unit() -> Array:
        x = normal(key_heads, key_dim)
        return (x / jnp.linalg.norm(x, axis=-1, keepdims=True)).astype(jnp.bfloat16)

    x = {"q": unit(), "k": unit(), "v": normal(heads, value_dim).astype(jnp.bfloat16)}
    x["g"] = jax.nn.log_sigmoid(normal(heads, key_dim) if case.op in PER_CHANNEL else normal(heads)) / 16
    if case.variant == "strong":
        x["g"] = x["g"].at[..., ::4].add(-5.0)
    if case.op in DELTA:
        x["beta"] = jax.nn.sigmoid(normal(heads))
    if case.op in FAMILY:
        x = family_inputs(case.op, x, normal)
    packing = {"segment_ids": jnp.cumsum(normal() > 2.878, 1)} if case.variant == "packed" else {}  # one in 500
    return x, packing, normal(heads, value_dim).astype(jnp.bfloat16)
