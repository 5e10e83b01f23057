"""Prefill, the gradient and decoding of published hybrids, against the card's floors and checked against the XLA path.

Several copies may run side by side, each with its `XLA_PYTHON_CLIENT_MEM_FRACTION`: they compile together, and take
turns to be timed.
"""

import argparse
import contextlib
import fcntl
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import lax_linear as ll
from benchmarks import model_shapes as shapes
from benchmarks.timing import kernel_milliseconds, milliseconds, report, side_by_side
from lax_linear import models
from lax_linear._ops.grouped.choice import best_experts
from lax_linear.models.experts import MoE
from lax_linear.pallas_kernels import compat

FLOPS_PER_MS, BYTES_PER_MS = 989e9, 3e9  # an H100's
NEW_TOKENS = 64
SAMPLED = {"sampling": models.Sampling(temperature=1.0, top_k=20, top_p=0.95)}


class Job(NamedTuple):
    call: Callable[[], Any]
    floor_ms: float
    checked: Callable[[models.CausalLM, Any], Any]  # of a model and `inputs`: what is compared with the XLA path
    inputs: Any
    steps: int = 1


class DrawnExperts(MoE):
    """Chosen at random. With random weights, rounding would tip so many of a router's near ties as to hide a fault."""

    def _route(self, tokens: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        scores = super()._route(tokens)[0]
        return scores, *best_experts(jax.random.uniform(jax.random.key(0), scores.shape), self.config.experts_per_token)


class Subject:
    """A model and a prompt."""

    def __init__(self, shape: str, options: argparse.Namespace) -> None:
        config = shapes.config(shape, options.layers, options.fp8)
        self.create = functools.partial(shapes.create, config, remat=True, scan_layers=not options.unstacked)
        self.shape, self.length, self.model = shape, options.tokens, jax.block_until_ready(self.create())
        self.work = shapes.Work.of(shape, self.model)
        self.ids = jnp.asarray(np.random.default_rng(0).integers(config.vocab_size, size=(1, self.length)), jnp.int32)

    def sampler(self, job: Job, implementation: str | None) -> Callable[[], np.ndarray]:
        """Compiled, the first million elements of each of the job's results, for the same weights on any path."""
        like = jax.eval_shape(functools.partial(self.create, implementation=implementation))
        for _, module in nnx.iter_modules(like):
            if isinstance(module, MoE):
                object.__setattr__(module, "__class__", DrawnExperts)
        arguments = jax.tree.unflatten(jax.tree.structure(like), jax.tree.leaves(self.model)), job.inputs
        heads = jax.jit(lambda *args: [a.ravel()[: 2**20] for a in jax.tree.leaves(job.checked(*args))])
        untuned = {"xla_gpu_autotune_level": 0} | compat.library_products()  # which saves minutes of compiling
        program = heads.lower(*arguments).compile(untuned)
        return lambda: np.concatenate([np.asarray(a, np.float64) for a in program(*arguments)])


@jax.jit
def _extend(model: models.CausalLM, ids: jax.Array, cache: models.Cache) -> Any:
    return model.extend(ids, cache, last_only=True)


@jax.jit
@jax.value_and_grad
def _gradient(model: models.CausalLM, ids: jax.Array, documents: jax.Array) -> jax.Array:
    hidden, _ = model.hidden_states(ids, segment_ids=documents)
    options: dict[str, Any] = {"reduction": "mean", "implementation": model.implementation}
    return ll.linear_cross_entropy(hidden, model.head_kernel, jnp.roll(ids, -1, 1), **options)


def prefill(s: Subject) -> Job:
    empty = s.model.init_cache(1, s.length + NEW_TOKENS)
    floor = s.work.flops(s.length, 1, head=False) / FLOPS_PER_MS
    return Job(lambda: _extend(s.model, s.ids, empty)[0], floor, _logits, (s.ids, empty))


def _logits(model: models.CausalLM, inputs: Any) -> jax.Array:
    return _extend(model, *inputs)[0]


def gradient(s: Subject) -> Job:
    floor = 3 * s.work.flops(s.length, 2, head=True) / FLOPS_PER_MS
    inputs = s.ids, jnp.arange(s.length)[None] // (s.length // 2)

    def call() -> jax.Array:
        return jax.block_until_ready(_gradient(s.model, *inputs))[0]

    return Job(call, floor, lambda model, inputs: _gradient(model, *inputs)[1], inputs)


def decode(s: Subject, rows: int) -> Job:
    """Greedy for one row. Several are sampled, so that they part ways and use different experts."""
    logits, cache = _extend(s.model, s.ids, s.model.init_cache(1, s.length + NEW_TOKENS))
    cache, logits = cache.take_rows([0] * rows), jnp.repeat(logits.reshape(1, -1), rows, 0)
    options: dict[str, Any] = {"max_new_tokens": NEW_TOKENS, "cache": cache, "next_logits": logits}
    options |= SAMPLED | {"key": jax.random.key(1)} if rows > 1 else {}
    return Job(
        lambda: models.generate(s.model, np.zeros((rows, 0), np.int32), **options).tokens,
        shapes.step_bytes(s.shape, s.model, cache) / BYTES_PER_MS,
        _logits,
        (s.ids[0, :rows, None], cache),
        NEW_TOKENS,
    )


JOBS: dict[str, Callable[[Subject], Job]] = {
    "prefill": prefill,
    "decode-1": functools.partial(decode, rows=1),
    "decode-32": functools.partial(decode, rows=32),
    "gradient": gradient,
}


@contextlib.contextmanager
def turn(kind: int) -> Iterator[None]:
    with (Path(tempfile.gettempdir()) / "lax-linear-benchmark.lock").open("w") as lock:
        fcntl.flock(lock, kind)
        yield


def first_calls(s: Subject) -> dict[str, Any]:
    """What a user waits for and what `generate` needs, before anything is compiled."""

    def call(length: int) -> models.Generation:
        return models.generate(s.model, np.asarray(s.ids)[:, :length], max_new_tokens=NEW_TOKENS)

    def seconds(length: int) -> float:
        start = time.perf_counter()
        jax.block_until_ready(call(length))
        return round(time.perf_counter() - start, 3)

    row: dict[str, Any] = {"job": "first-calls", "first_call_s": seconds(100), "longer_prompt_s": seconds(1000)}
    row["compiled_call_s"] = min(seconds(100) for _ in range(2))
    row["peak_gb"] = round((jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", 0) / 1e9, 2)
    return row | {"weights_gb": _gigabytes(s.model), "cache_gb": _gigabytes(call(1000).cache)}


def _gigabytes(tree: Any) -> float:
    return round(sum(a.nbytes for a in jax.tree.leaves(tree)) / 1e9, 2)


def measure(shape: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    with turn(fcntl.LOCK_SH):
        subject = Subject(shape, options)
        if options.first_calls:
            yield first_calls(subject)
        jobs = {name: JOBS[name](subject) for name in options.jobs}
        tasks: dict[Any, Any] = {name: job.call for name, job in jobs.items()}
        if not options.no_check:
            tasks |= {(n, p): functools.partial(subject.sampler, jobs[n], p) for n in jobs for p in (None, "xla")}
        done = side_by_side(tasks)
        for failure in (result for result in done.values() if isinstance(result, Exception)):
            raise failure
        jax.block_until_ready([done[name] for name in jobs])
    with turn(fcntl.LOCK_EX):
        for name, job in jobs.items():
            ms = milliseconds(job.call, calls=2) / job.steps
            row = {"job": name, "ms": round(ms, 3), "share_of_floor": round(job.floor_ms / ms, 3)}
            if not options.no_check:
                got, want = (done[name, path]() for path in (None, "xla"))
                row["error"] = round(float(np.linalg.norm(got - want) / np.linalg.norm(want)), 5)
            if options.profile:
                row["kernels"] = {
                    kernel: round(t / job.steps, 4) for kernel, t in kernel_milliseconds(job.call).items()
                }
            yield row


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.models", description=__doc__)
    published = [name for name in shapes.SHAPES if name != "tiny"]
    parser.add_argument("--shapes", nargs="+", choices=shapes.SHAPES, default=published)
    parser.add_argument("--jobs", nargs="*", choices=JOBS, default=list(JOBS))
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=8192, help="of the prompt and of the gradient's row")
    parser.add_argument("--fp8", action="store_true", help="Qwen3.5's weights as in its FP8 releases")
    parser.add_argument("--unstacked", action="store_true", help="scan_layers=False")
    parser.add_argument(
        "--first-calls", action="store_true", help="also time generate's compiling, and give its memory"
    )
    parser.add_argument("--no-check", action="store_true", help="skip the relative error against the XLA path")
    parser.add_argument("--profile", action="store_true", help="record the time by kernel")
    parser.add_argument("--out", help="a JSON file for the results")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    settings = {key: getattr(options, key) for key in ("layers", "tokens", "fp8", "unstacked")}
    report(({"shape": s, **settings, **row} for s in options.shapes for row in measure(s, options)), options.out)


if __name__ == "__main__":
    main()
