"""The inputs of the family's other members, and the calls that `benchmarks.linear_attention` times on them."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import lax_linear as ll

# Each with its shape. DeltaProduct takes two steps a token. "mamba3_rotary" has Mamba-3's rotation as well.
FAMILY = {"rwkv7": "narrow", "gdn2": "train", "delta_product": "train", "mamba3": "mamba", "mamba3_rotary": "mamba"}
RWKV7_LOWER_BOUND = -math.exp(-0.5)


def family_inputs(op: str, x: dict[str, Array], normal: Callable[..., Array]) -> dict[str, Array]:
    """From q, k, v and a decay per head, and a source of normal [B,T,…] arrays."""
    q, k, v, (heads, key_dim) = x["q"], x["k"], x["v"], x["q"].shape[2:]

    def gate(*shape: int) -> Array:
        return jax.nn.sigmoid(normal(*shape))

    def like_k(a: Array) -> Array:
        return a.astype(k.dtype)

    if op == "rwkv7":
        w, b = RWKV7_LOWER_BOUND * gate(heads, key_dim), like_k(k * gate(heads, key_dim))
        return {"q": q, "k": like_k(k * gate(heads, key_dim)), "v": v, "w": w, "a": -k, "b": b}
    if op == "gdn2":
        gates = {"b": like_k(gate(heads, key_dim)), "w": like_k(gate(*v.shape[2:]))}
        return x | gates | {"g": jnp.log(gate(heads, key_dim)) / 16}
    if op == "delta_product":  # The steps lie along T, as the peers take them.
        k, v = (jnp.concatenate([a, jnp.roll(a, 1, 3)], 1) for a in (k, v))
        return x | {"k": k, "v": v, "beta": gate(2, heads).reshape(len(q), -1, heads)}
    angles = {"angles": normal(heads, key_dim // 4)} if op == "mamba3_rotary" else {}
    return x | {"dt": gate(heads), "trapezoid": normal(heads)} | angles


def our_call(op: str, q: Array, k: Array, v: Array, implementation: str, **x: Any) -> Array:
    options: dict[str, Any] = {"implementation": implementation}
    if op == "rwkv7":
        return ll.rwkv7(q, k=k, v=v, **x, **options)[0]
    if op == "gdn2":
        return ll.kda(q, k, x["w"] * v, x["g"], jnp.ones(v.shape[:3]), read_key=x["b"] * k, **options)[0]
    if op == "delta_product":
        k, v, beta = (a.reshape(*q.shape[:2], 2, *a.shape[2:]) for a in (k, v, x["beta"]))
        return ll.delta_product(q, k, v, x["g"], beta, **options)[0]
    angles = math.pi * jnp.tanh(x["angles"]) if "angles" in x else None
    return ll.mamba3(q, k, v, x["g"], x["dt"], jax.nn.sigmoid(x["trapezoid"]), angles=angles, **options)[0]


def jla_call(op: str, q: Array, k: Array, v: Array, **x: Any) -> Array:
    from jla.ops import linear_attention
    from jla.ops.mosaic_gpu.mamba3_fused import mamba3_siso_fused

    if op == "mamba3_rotary":
        bias = jnp.zeros(q.shape[2:])
        return mamba3_siso_fused(q, k, v, x["g"], x["dt"], x["trapezoid"], bias, bias, x["angles"])[0]
    if op == "mamba3":
        own = x["dt"] * jax.nn.sigmoid(x["trapezoid"])
        x = {"g": x["g"], "beta": (x["dt"] - own) * jnp.exp(x["g"]), "gamma": own}
    bound = {"lower_bound": RWKV7_LOWER_BOUND} if op == "rwkv7" else {}
    kind = "gated_deltaproduct" if op == "delta_product" else op
    return linear_attention(kind, q, k, v, **x, **bound, impl="mosaic_gpu")[0]
