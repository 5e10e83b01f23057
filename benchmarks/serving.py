"""`models.Engine` on requests of many lengths, against `generate` on batches sorted by prompt length.

Prompts have 100 to 4,000 tokens and replies 20 to 2,000, log-uniformly. All arrive at once. No time includes compiling.
Several copies may run side by side if their models fit: they compile together, and take turns to be timed.
"""

import argparse
import fcntl
import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import model_shapes as shapes
from benchmarks.models import turn
from benchmarks.timing import by_kernel, gpu_events, report, side_by_side
from lax_linear import models

SAMPLING = models.Sampling(temperature=1.0, top_k=20, top_p=0.95)
PROFILED_STEPS = 150
PIECE = 128  # tokens of a row that `generate` reads at a time, so that it pads little


class Workload(NamedTuple):
    prompts: list[np.ndarray]
    replies: list[int]
    longest_prompt: int
    max_length: int

    @classmethod
    def draw(cls, count: int, vocab: int, shrink: int) -> "Workload":
        random = np.random.default_rng(0)
        prompts, replies = (
            np.maximum(np.exp(random.uniform(*np.log(span), count)).astype(int) // shrink, 1)
            for span in ((100, 4000), (20, 2000))
        )
        ids = [random.integers(vocab, size=size, dtype=np.int32) for size in prompts]
        return cls(ids, replies.tolist(), 4000 // shrink, 6144 // shrink)

    def add_to(self, engine: models.Engine) -> list[int]:
        pairs = enumerate(zip(self.prompts, self.replies, strict=True))
        return [engine.add(prompt, reply, SAMPLING, seed) for seed, (prompt, reply) in pairs]


def seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def percentiles(times: Any) -> dict[str, float]:
    return {f"p{share}": round(float(np.percentile(times, share)) * 1e3, 2) for share in (50, 90, 99)}


def serve(engine: models.Engine, work: Workload) -> dict[str, Any]:
    start = time.perf_counter()
    arrivals: dict[int, list[float]] = {request: [] for request in work.add_to(engine)}
    while engine.pending:
        updates = engine.step()
        now = time.perf_counter() - start
        for update in updates:
            arrivals[update.request] += [now] * len(update.tokens)
    total = time.perf_counter() - start
    assert [len(times) for times in arrivals.values()] == work.replies
    return {
        "seconds": round(total, 2),
        "tokens_per_second": round(sum(work.replies) / total),
        "first_token_ms": percentiles([times[0] for times in arrivals.values()]),  # with the wait for a slot
        "between_tokens_ms": percentiles(np.concatenate([np.diff(times) for times in arrivals.values()])),
    }


def busy(engine: models.Engine, model: models.CausalLM, work: Workload) -> dict[str, Any]:
    """The share of the time that a kernel or a copy runs, over some steps after the slots have filled.

    The profiler slows the host, so the same steps are timed once more without it.
    """

    def steps() -> None:
        for _ in range(PROFILED_STEPS):
            engine.step()

    def observed(instrument: Callable[[Callable[[], None]], Any]) -> Any:
        engine.set_model(model)  # which forgets the prompts
        requests = work.add_to(engine)
        steps()
        result = instrument(steps)
        for request in requests:
            engine.cancel(request)
        return result

    total, events = observed(seconds), observed(gpu_events)
    if not events:
        return {}
    starts, ends = np.array(sorted((event.start_ns, event.end_ns) for event in events)).T / 1e9
    reached = np.maximum.accumulate(ends)
    profiled = reached[-1] - starts[0]
    working = profiled - np.maximum(starts[1:] - reached[:-1], 0).sum()
    per_step = {name: round(ms / PROFILED_STEPS, 4) for name, ms in list(by_kernel(events).items())[:40]}
    return {"busy": round(working / total, 3), "busy_while_profiled": round(working / profiled, 3), "kernels": per_step}


def first_tokens(engine: models.Engine, work: Workload, vocab: int) -> dict[str, Any]:
    """For a long prompt alone, and for one that adds 16 tokens to it."""
    random, new, cached = np.random.default_rng(1), [], []
    for _ in range(5):
        prompt = random.integers(vocab, size=work.longest_prompt + 16).tolist()
        new.append(seconds(functools.partial(engine.generate, [prompt[:-16]], 1)))
        cached.append(seconds(functools.partial(engine.generate, [prompt], 1)))
    return {"new_ms": round(statistics.median(new) * 1e3, 2), "cached_ms": round(statistics.median(cached) * 1e3, 2)}


def step_milliseconds(engine: models.Engine, work: Workload) -> float:
    """Of one request's steps, however many tokens they give."""
    count = work.max_length // 100
    request = engine.add(work.prompts[0], work.max_length - len(work.prompts[0]))
    while not engine.step():
        pass
    engine.step()
    total = seconds(lambda: [engine.step() for _ in range(count)])
    engine.cancel(request)
    return round(total / count * 1e3, 3)


class Batch(NamedTuple):
    """For `generate`, which runs it until its longest reply ends."""

    ids: np.ndarray  # −1 for padding
    replies: list[int]

    def generate(self, model: models.CausalLM, new_tokens: int) -> jax.Array:
        """In the least cache that `generate` would make for the whole batch."""
        cache = model.init_cache(len(self.ids), 1 << (self.ids.shape[1] + max(self.replies) - 1).bit_length())
        options: dict[str, Any] = {"sampling": SAMPLING, "key": jax.random.key(0), "prefill_size": PIECE}
        options |= {"mask": self.ids >= 0, "cache": cache}
        return models.generate(model, self.ids, max_new_tokens=new_tokens, **options).tokens


def sorted_batches(work: Workload, size: int, most: int | None) -> Iterator[Batch]:
    order = np.argsort([len(prompt) for prompt in work.prompts], kind="stable")
    groups = [order[start : start + size] for start in range(0, len(order), size)]
    count = min(most or len(groups), len(groups))
    for group in (groups[(2 * n + 1) * len(groups) // (2 * count)] for n in range(count)):
        ids = np.full((len(group), -(-len(work.prompts[group[-1]]) // PIECE) * PIECE), -1)
        for row, n in zip(ids, group, strict=True):
            row[: len(work.prompts[n])] = work.prompts[n]
        yield Batch(ids, [work.replies[n] for n in group])


def in_batches(model: models.CausalLM, batches: list[Batch]) -> dict[str, Any]:
    """Only the tokens that were asked for count."""
    total = sum(seconds(functools.partial(batch.generate, model, max(batch.replies))) for batch in batches)
    tokens = sum(sum(batch.replies) for batch in batches)
    return {"batches": len(batches), "seconds": round(total, 2), "tokens_per_second": round(tokens / total)}


def measure(shape: str, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    config, jobs = shapes.config(shape, options.layers), options.jobs
    work = Workload.draw(options.requests, config.vocab_size, 40 if shape == "tiny" else 1)
    batches = list(sorted_batches(work, options.batch, options.batches)) if "generate" in jobs else []
    with turn(fcntl.LOCK_SH):
        model, engines = shapes.create(config), {}
        engine = functools.partial(models.Engine, model, max_length=work.max_length)
        if "serve" in jobs:
            engines["serve"] = engine(options.batch, options.batch * work.max_length)
        if "verify" in jobs:
            alone = functools.partial(engine, 1, prefix_cache_bytes=0, prefill_size=PIECE)
            engines |= {"plain": alone(), "verify": alone(speculation=models.Speculation(num_tokens=3))}
        calls: dict[str, Any] = {name: functools.partial(own.generate, [[0]], 2) for name, own in engines.items()}
        calls["generate"] = lambda: [batch.generate(model, 1).block_until_ready() for batch in batches]
        start = time.perf_counter()
        for failure in (result for result in side_by_side(calls).values() if isinstance(result, Exception)):
            raise failure
        yield {"job": "compile", "seconds": round(time.perf_counter() - start, 1)}
    with turn(fcntl.LOCK_EX):
        if "verify" in jobs:
            times = {f"{name}_ms": step_milliseconds(engines[name], work) for name in ("plain", "verify")}
            yield {"job": "verify", **times}
        if "serve" in jobs:
            yield {"job": "first-token", **first_tokens(engines["serve"], work, config.vocab_size)}
            yield {"job": "serve", **serve(engines["serve"], work)}
            yield {"job": "profile", **busy(engines["serve"], model, work)}
        if batches:
            yield {"job": "generate", **in_batches(model, batches)}


def main() -> None:
    # Otherwise XLA launches kernel by kernel while it is profiled.
    os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_enable_command_buffers_during_profiling=true"
    parser = argparse.ArgumentParser(prog="python -m benchmarks.serving", description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=shapes.SHAPES, default=["qwen3.5-35b-a3b", "qwen3.5-27b"])
    jobs = ["serve", "verify", "generate"]
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=jobs, help="verify: 4 tokens against 1, at batch 1")
    parser.add_argument("--layers", type=int, default=8)
    parser.add_argument("--requests", type=int, default=512)
    parser.add_argument("--batch", type=int, default=64, help="the engine's max_requests, and the rows of generate")
    parser.add_argument("--batches", type=int, help="time generate on only so many batches, evenly spread")
    parser.add_argument("--out", help="a JSON file for the results")
    options = parser.parse_args()
    settings = {key: getattr(options, key) for key in ("layers", "requests", "batch")}
    report(({"shape": s, **settings, **row} for s in options.shapes for row in measure(s, options)), options.out)


if __name__ == "__main__":
    main()
