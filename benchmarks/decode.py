"""Decoding, speculation, the fused step and `generate`.

usage: python -m benchmarks.decode --out FILE.json [--only WHAT] [--profile]

Kernels are timed inside one compiled loop, so that dispatch does not count. Each is first compared with the reference.
"""

import argparse
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array, lax

import lax_linear as ll
from benchmarks.timing import kernel_milliseconds, milliseconds, side_by_side, write_results
from benchmarks.training_cases import FULL, model_config
from lax_linear import models
from lax_linear._ops.backends import BACKENDS, is_kernel
from lax_linear._ops.decoding.plain import with_held
from lax_linear._ops.decoding.step import HELD_UPDATES, delta_step, nothing_held
from lax_linear.pallas_kernels.decoding import Columns, StepInputs, StepMemory, StepOptions

KEY_HEADS, HEADS, DIM, DRAFT = 16, 32, 128, 4
BYTES_PER_SECOND = 3.0e12  # what an H100 80GB HBM3 sustains
NEW_TOKENS = 128

MODEL = model_config("gdn", FULL)
LAYERS = {"Qwen3.5-27B's steps": (48, 48), "Qwen3.5-35B-A3B's steps": (30, 32)}  # linear layers, and their value heads
KINDS = ("generate", "decode", "fused step", "snapshots", "verify + commit", *LAYERS)

Timer = Callable[[], dict[str, Any]]


class Row(NamedTuple):
    what: str
    op: str
    batch: int
    implementation: str | None = None


class Case(NamedTuple):
    """`step(implementation, x, memory)` gives an output and the next memory; `state` finds the state in that."""

    step: Callable[[str, Any, Any], tuple[Array, Any]]
    x: Any
    memory: Any
    steps: int  # in the loop
    state: Callable[[Any], Array] = lambda pool: pool
    layers: int = 1


def loop_length(batch: int) -> int:
    return HELD_UPDATES * (16 if batch == 1 else 4)


def normal(*shape: int, dtype: Any = jnp.bfloat16) -> Array:
    return jnp.asarray(np.resize(np.random.default_rng(len(shape)).standard_normal(100_003).astype(dtype), shape))


@functools.cache
def random_pool(slots: int, heads: int = HEADS) -> Array:
    return jax.random.normal(jax.random.key(0), (slots, heads, DIM, DIM))


def pool_case(kind: str, op: str, batch: int, layout: str = "kv") -> Case:
    tokens, gate = (batch, 1 if kind == "decode" else DRAFT), (HEADS, DIM) if op == "kda" else (HEADS,)
    g = ll.RawDecay(normal(*tokens, *gate), normal(HEADS, dtype=np.float32), normal(*gate, dtype=np.float32) - 4)
    q, beta = normal(*tokens, KEY_HEADS, DIM), jax.nn.sigmoid(normal(*tokens, HEADS))
    table = np.arange(batch * tokens[1], dtype=np.int32).reshape(tokens)

    def step(implementation: str, x: Any, pool: Array) -> tuple[Array, Array]:
        (*inputs, first, snapshots), options = x, {"qk_l2norm": True, "state_layout": layout}
        shared: dict[str, Any] = {"state": pool, "slots": first, "implementation": implementation, **options}
        if kind != "verify + commit":
            return ll.decode(*inputs, write_slots=snapshots if kind == "snapshots" else None, **shared)
        o, draft = ll.verify(*inputs, **shared)
        return o, ll.commit(pool, draft, jnp.where(jnp.isfinite(o[:, 0, 0, 0]), DRAFT, 0))

    x = jax.device_put((q, q[..., ::-1], normal(*tokens, HEADS, DIM), g, beta, table[:, 0], table))
    return Case(step, x, random_pool(table.size), loop_length(batch))


def fused_case(op: str, batch: int, heads: int = HEADS) -> Case:
    """With a convolution of width 4 and the gated norm."""
    channels, gate = (2 * KEY_HEADS + heads) * DIM, (heads, DIM) if op == "kda" else (heads,)
    columns = [Columns(normal(batch, width)) for width in (channels, int(np.prod(gate)), heads, heads * DIM)]
    decay = normal(heads, dtype=np.float32), normal(*gate, dtype=np.float32) - 4
    x = StepInputs(*columns, None, normal(4, channels), None, *decay, normal(DIM))
    state = random_pool(batch, heads)
    memory = StepMemory(state, nothing_held(state.shape, KEY_HEADS), normal(batch, 3, channels))
    return Case(
        lambda implementation, x, memory: delta_step(x, memory, StepOptions(1e-6), implementation),
        x,
        memory,
        loop_length(batch),
        lambda memory: with_held(memory.state, memory.held),
    )


def layers_case(layers: int, heads: int, op: str, batch: int) -> Case:
    """A fused step for each of a model's layers, whose states together do not fit the L2 cache."""
    one = fused_case(op, batch, heads)

    def step(implementation: str, x: Any, memories: list[Any]) -> tuple[Array, list[Any]]:
        results = [one.step(implementation, x, memory) for memory in memories]
        return results[-1][0], [memory for _, memory in results]

    return Case(step, one.x, [one.memory] * layers, HELD_UPDATES, lambda memories: one.state(memories[-1]), layers)


def repeated(case: Case, implementation: str, x: Any, memory: Any) -> tuple[Array, Any]:
    def again(_: Array, carry: tuple[Array, Any]) -> tuple[Array, Any]:
        return case.step(implementation, x, carry[1])

    o = jnp.zeros_like(jax.eval_shape(functools.partial(case.step, implementation), x, memory)[0])
    unroll = 4 if is_kernel(implementation) and case.layers == 1 else 1
    return lax.fori_loop(0, case.steps, again, (o, memory), unroll=unroll)


def microseconds(loop: Callable[..., Any], case: Case) -> dict[str, float]:
    """Per step and layer: by the clock, and the time that the GPU spends in kernels."""
    memory = jax.tree.map(jnp.copy, case.memory)

    def call() -> Array:
        nonlocal memory
        o, memory = loop(case.x, memory)
        return o

    times = {"microseconds": milliseconds(call, calls=3), "in_kernels": sum(kernel_milliseconds(call).values())}
    return {name: round(time * 1e3 / case.steps / case.layers, 1) for name, time in times.items()}


def kernel_timer(make: Callable[[], Case], implementation: str, check: bool) -> Timer:
    case, record = make(), {}
    loop = jax.jit(functools.partial(repeated, case, implementation), donate_argnums=1)
    loop = loop.lower(case.x, case.memory).compile()
    if check:

        @jax.jit
        def error(got: Any, x: Any, memory: Any) -> Array:
            pairs = [(o.astype(jnp.float32), case.state(m)) for o, m in (got, repeated(case, "reference", x, memory))]
            return jnp.stack(
                [jnp.sqrt(jnp.sum((a - b) ** 2) / jnp.sum(b**2)) for a, b in zip(*pairs, strict=True)]
            ).max()

        record["error"] = float(error(loop(case.x, jax.tree.map(jnp.copy, case.memory)), case.x, case.memory))
        if not record["error"] < 1e-2:
            raise ArithmeticError(f"the kernel differs from the reference by {record['error']:.2g}")
    return lambda: microseconds(loop, case) | record


def generation_timer(model: models.CausalLM, batch: int, contexts: tuple[int, ...], profile: bool) -> Timer:
    """Whole calls of `generate` that continue a kept cache, against the time to read its weights and states once."""

    def after(context: int) -> Callable[[], Array]:
        ids = np.random.default_rng(0).integers(model.config.vocab_size, size=(batch, context))
        start = models.generate(model, ids, max_new_tokens=NEW_TOKENS, prefill_size=1024)
        kept = {"cache": start.cache, "next_logits": start.next_logits}
        return lambda: models.generate(model, ids[:, :0], max_new_tokens=NEW_TOKENS, **kept).log_probs

    calls = {context: after(context) for context in contexts}
    if not all(np.isfinite(call()).all() for call in calls.values()):
        raise ArithmeticError("generate gave log probabilities that are not finite")
    weights = sum(a.nbytes for a in jax.tree.leaves(model)) - model.embed.embedding[...].nbytes
    states = sum(4 * batch * int(np.prod(mixer.state_shape(MODEL.hidden_size))) for mixer in MODEL.mixers)
    floor = (weights + states) / BYTES_PER_SECOND * 1e3

    def timer() -> dict[str, Any]:
        times = {context: milliseconds(call, calls=1) / NEW_TOKENS for context, call in calls.items()}
        return {
            "milliseconds_per_token_after": {context: round(time, 3) for context, time in times.items()},
            "floor_milliseconds": round(floor, 3),
            "share_of_floor_rate": round(floor / max(times.values()), 3),
            **({"ms_by_kernel_in_a_call": kernel_milliseconds(calls[contexts[0]])} if profile else {}),
        }

    return timer


@functools.cache
def random_model() -> models.CausalLM:
    return models.CausalLM(MODEL, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))


def jobs(kinds: list[str], profile: bool) -> dict[Row, Callable[[], Timer]]:
    """By row: functions that compile and check, and return the function that times."""
    found = {
        Row("generate", "gdn", batch): functools.partial(generation_timer, random_model(), batch, contexts, profile)
        for batch, contexts in ((1, (1024, 65536)), (64, (32,)))
        if "generate" in kinds
    }
    for op in ("gdn", "kda"):
        for batch in (1, 64, 256):
            cases = {"decode": functools.partial(pool_case, "decode"), "fused step": fused_case}
            if batch == 64:
                cases |= {kind: functools.partial(pool_case, kind) for kind in ("snapshots", "verify + commit")}
            if (op, batch) == ("gdn", 1):
                cases |= {kind: functools.partial(layers_case, *sizes) for kind, sizes in LAYERS.items()}
            for (what, case), name in itertools.product(cases.items(), BACKENDS["decode"]):
                make = functools.partial(case, op, batch)
                found[Row(what, op, batch, name)] = functools.partial(kernel_timer, make, name, batch == 64)
    return {key: job for key, job in found.items() if key.what in kinds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", required=True, metavar="FILE.json")
    parser.add_argument("--only", choices=KINDS, action="append", help="may be repeated")
    parser.add_argument("--profile", action="store_true", help="also record each kernel's time in `generate`")
    arguments, results = parser.parse_args(), []
    for row, timer in side_by_side(jobs(arguments.only or list(KINDS), arguments.profile)).items():
        measured = {"failed": repr(timer)[:500]} if isinstance(timer, Exception) else timer()
        results.append(row._asdict() | measured)
        print(results[-1], flush=True)
    write_results(arguments.out, results)
    if any("failed" in result for result in results):
        raise SystemExit("some cases failed")


if __name__ == "__main__":
    main()
