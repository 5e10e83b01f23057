"""Time the ops beside linear attention against their XLA paths, the memory floor, jax-linear-attention and cuDNN.

usage: python -m benchmarks.hybrid_ops --out FILE.json [--tiny] [--only WORD ...]
"""

import argparse
import functools
import importlib.util
import math
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

import lax_linear as ll
from benchmarks.timing import milliseconds, side_by_side, temp_megabytes, write_results
from lax_linear._ops.norms import rms_norm
from lax_linear._ops.swiglu import swiglu_product

TOLERANCE = 2e-2
BYTES_PER_MS = 3.0e9
_IMPORTING = threading.Lock()  # cases compile in threads, and a circular import is not safe there


@dataclass(frozen=True)
class Case:
    fn: Callable[..., Array]
    make_inputs: Callable[[], tuple[Array, ...]]  # the arguments, then the output's cotangent
    backward: bool = True
    same_as: str | None = None  # the case whose outputs and gradients this one must reproduce
    calls: int = 20
    passes: int | None = None  # the floor, in arrays as large as the first input that are read or written

    def run(self, *inputs: Array) -> Any:
        if not self.backward:
            return (self.fn(*inputs[:-1]),)
        output, pull = jax.vjp(self.fn, *inputs[:-1])
        return output, *pull(inputs[-1])


def noise(seed: int, *shape: int) -> Array:
    """Uniform with unit variance, from an integer hash: `jax.random` takes seconds to compile at each shape."""
    bits = jnp.arange(math.prod(shape), dtype=jnp.uint32) + jnp.uint32(seed * 0x9E3779B9 % 2**32)
    for _ in range(3):
        bits = (bits ^ bits >> 16) * jnp.uint32(0x45D9F3B)
    return ((bits / 2.0**32 - 0.5) * 12**0.5).astype(jnp.bfloat16).reshape(shape)


def scan_inputs(batch: int, length: int, channels: int) -> tuple[Array, ...]:
    """Steps and decays as Mamba initialises them."""
    x, dt, dy = (noise(seed, batch, length, channels) for seed in range(3))
    a = -jnp.broadcast_to(jnp.arange(1.0, 17.0), (channels, 16))
    return x, dt - 4, a, noise(3, batch, length, 16), noise(4, batch, length, 16), jnp.ones(channels), dy


def attention_inputs(length: int, heads: int) -> tuple[Array, ...]:
    return tuple(noise(seed, 1, length, heads, 128) for seed in range(4))


def decode_inputs(batch: int, length: int) -> tuple[Array, ...]:
    q = noise(0, batch, 1, 32, 128)
    positions = jnp.broadcast_to(jnp.arange(length), (batch, length))
    return q, noise(1, batch, length, 8, 128), noise(2, batch, length, 8, 128), positions, q


def scan(implementation: str, *arguments: Array) -> Array:
    return ll.selective_scan(*arguments, implementation=implementation)[0]


def jla_scan(x: Array, dt: Array, a: Array, b: Array, c: Array, d: Array) -> Array:
    with _IMPORTING:
        from jla.ops.mosaic_gpu.mamba1 import mamba1

    return mamba1(c, b, x, dt, a, d=d, dt_softplus=True)[0]


def decode(implementation: str, q: Array, k: Array, v: Array, positions: Array) -> Array:
    where = {"query_positions": positions[:, -1:], "key_positions": positions}
    return ll.softmax_attention(q, k, v, **where, implementation=implementation)


def cases(tiny: bool) -> dict[str, Case]:
    batch, length, channels = (1, 16, 32) if tiny else (8, 2048, 1536)
    tokens, heads, window = (64, 1, 16) if tiny else (16384, 16, 1024)
    scans, long_scans = (functools.partial(scan_inputs, batch, n * length, channels) for n in (1, 10))
    qkv, long_qkv = (functools.partial(attention_inputs, n * tokens, heads) for n in (1, 10))
    cache = functools.partial(decode_inputs, batch, tokens)

    def attention(implementation: str, **options: Any) -> Callable[..., Array]:
        return functools.partial(ll.softmax_attention, window=window, **options, implementation=implementation)

    table = {
        "scan, xla": Case(functools.partial(scan, "xla"), scans, calls=2),
        "window, cudnn": Case(attention("cudnn"), qkv),
        "window, cudnn, forward": Case(attention("cudnn"), qkv, False),
        "sinks and softcap, xla": Case(attention("xla", sinks=4, softcap=50.0), qkv, calls=1),
        "decode, xla": Case(functools.partial(decode, "xla"), cache, False),
    }
    if importlib.util.find_spec("jla"):
        table["scan, jla"] = Case(jla_scan, scans, same_as="scan, xla")
        table["scan, jla, forward"] = Case(jla_scan, scans, False, "scan, xla")
    for name in ("mosaic", "triton"):
        kernel, capped = functools.partial(scan, name), attention(name, sinks=4, softcap=50.0)
        table |= {
            f"scan, {name}": Case(kernel, scans, same_as="scan, xla"),
            f"scan, {name}, forward": Case(kernel, scans, False, "scan, xla"),
            f"scan, {name}, 10x length": Case(kernel, long_scans, calls=5),
            f"window, {name}": Case(attention(name), qkv, same_as="window, cudnn"),
            f"sinks and softcap, {name}": Case(capped, qkv, same_as="sinks and softcap, xla"),
            f"sinks and softcap, {name}, forward": Case(capped, qkv, False, "sinks and softcap, xla"),
            f"sinks and softcap, {name}, 10x length": Case(capped, long_qkv, calls=5),
            f"decode, {name}": Case(functools.partial(decode, name), cache, False, "decode, xla"),
        }
    return table


def layer_cases(tiny: bool) -> dict[str, Case]:
    """The rest of a layer, and the loss, at the sizes of `benchmarks.training`."""
    rows, length, width, inner, vocabulary = (1, 256, 128, 128, 128) if tiny else (4, 4096, 2048, 5632, 128256)

    def arrays(*shapes: tuple[int, ...], scales: dict[int, float] | None = None) -> Callable[[], tuple[Array, ...]]:
        return lambda: tuple(noise(n, *shape) * (scales or {}).get(n, 1) for n, shape in enumerate(shapes))

    def conv(name: str, x: Array, weight: Array, *state: Array) -> Array:
        documents = jnp.broadcast_to(jnp.arange(length) // 500, (rows, length))
        options: dict[str, Any] = {"initial_state": state[0]} if state else {"segment_ids": documents}
        return ll.causal_conv1d(x, weight, activation="silu", **options, implementation=name)[0]

    def loss(name: str, x: Array, weight: Array) -> Array:
        labels = jnp.arange(rows * length).reshape(rows, length) % vocabulary
        return ll.linear_cross_entropy(x, weight, labels, reduction="mean", implementation=name).astype(x.dtype)

    qkv, taps, halves = (rows, length, 3 * width), (4, 3 * width), (rows, length, 2 * inner)
    stream, heads, every = (4 * rows, length, width), (4 * rows, length, width // 128, 128), ("triton", "mosaic")
    narrow, convolved = (rows, length, width), arrays(qkv, taps, qkv)
    ops: dict[str, tuple[Case, tuple[str, ...]]] = {
        "conv": (Case(conv, convolved, passes=5), every),
        "conv forward": (Case(conv, convolved, False, passes=2), every),
        "conv from a state": (Case(conv, arrays(qkv, taps, (rows, 3, 3 * width), ()), False, passes=2), every[1:]),
        "norm": (
            Case(
                lambda name, *a: rms_norm(*a, eps=1e-6, implementation=name), arrays(stream, (width,), stream), passes=5
            ),
            every,
        ),
        "gated norm": (
            Case(
                lambda name, *a: ll.gated_rms_norm(*a, eps=1e-6, implementation=name),
                arrays(heads, heads, (128,), heads),
                passes=8,
            ),
            every,
        ),
        "swiglu": (
            Case(lambda name, *a: swiglu_product(*a, name), arrays(halves, (inner, width), narrow)),
            every[1:],
        ),
        "loss": (Case(loss, arrays(narrow, (width, vocabulary), (), scales={1: 0.02}), calls=3), every[1:]),
    }
    return {
        f"{op}, {name}": replace(case, fn=functools.partial(case.fn, name), same_as=baseline)
        for op, (case, kernels) in ops.items()
        for name, baseline in ({"xla": None} | dict.fromkeys(kernels, f"{op}, xla")).items()
    }


@jax.jit
def relative_error(got: Array, want: Array) -> Array:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.sqrt(jnp.sum((got - want) ** 2) / jnp.sum(want**2))


def build(fn: Callable[..., Any], *shapes: Any) -> Any:
    return jax.jit(fn).lower(*shapes).compile()


def measure(case: Case, compiled: Any, inputs: tuple[Array, ...], want: Any) -> tuple[dict[str, Any], Any]:
    if isinstance(compiled, Exception):
        raise compiled
    outputs, row = compiled(*inputs), {}
    if want is not None:
        errors = [float(relative_error(*pair)) for pair in zip(outputs, want, strict=False)]
        if not all(error <= TOLERANCE for error in errors):
            row["failed"] = f"differs from {case.same_as!r}"
        row["errors"] = [round(error, 5) for error in errors]
    elif case.same_as is not None:
        row["failed"] = f"unchecked, because {case.same_as!r} failed"
    row |= {"ms": round(milliseconds(compiled, *inputs, calls=case.calls), 4), "temp_mb": temp_megabytes(compiled)}
    if case.passes:
        row["share_of_floor"] = round(case.passes * inputs[0].nbytes / BYTES_PER_MS / row["ms"], 3)
    return row, outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True)
    parser.add_argument("--tiny", action="store_true", help="shapes small enough to try the script on a CPU")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD", help="cases with one of these in their name")
    arguments = parser.parse_args()
    table = cases(arguments.tiny) | layer_cases(arguments.tiny)
    table = {name: case for name, case in table.items() if any(word in name for word in arguments.only)}
    jobs: dict[Any, Callable[[], Any]] = {
        name: functools.partial(build, case.run, *jax.eval_shape(case.make_inputs)) for name, case in table.items()
    }
    compiled = side_by_side(jobs | {c.make_inputs: functools.partial(build, c.make_inputs) for c in table.values()})
    results, baselines = [], dict.fromkeys(case.same_as for case in table.values() if case.same_as)
    for name, case in table.items():
        try:
            row, outputs = measure(case, compiled[name], compiled[case.make_inputs](), baselines.get(case.same_as))
            if name in baselines:
                baselines[name] = outputs
        except Exception as error:
            row = {"failed": repr(error)[:300]}
        print(f"{name:40}", row, flush=True)
        results.append({"case": name, **row})
        write_results(arguments.out, results)


if __name__ == "__main__":
    main()
