"""Train a 1.3B model for a few steps, beside jax-linear-attention if that is installed.

usage: python -m benchmarks.training --out FILE.json [OP:jla[:fp8] | OP:REMAT[:MICRO_ROWS[:unrolled]][:fp8] ...]

Cases compile side by side and then run one at a time. A case counts only if its loss falls.
"""

import argparse
import functools
import importlib.util
import math
import os
import statistics
import time
from collections.abc import Iterator
from typing import Any

import jax

from benchmarks.offline import compile_for
from benchmarks.timing import kernel_milliseconds, side_by_side, write_results
from benchmarks.training_cases import FULL, MIXERS, TINY, Case, Size, Trainer, flops_per_token, make_batch, trainer

WARM_UP_STEPS, TIMED_STEPS = 2, 5
PEAK_FLOPS = 989e12  # an H100's or H200's, in bfloat16

# The first that occurs in a kernel's name is its part of the step.
PARTS = {
    "linear attention": ("linear_attention",),
    "convolution": ("causal_conv1d",),
    "norms, backward": ("rms_norm",),
    "matrix products": ("gemm", "nvjet", "cublas", "cutlass"),
    "the rest": ("",),
}


def default_cases(*, with_peer: bool) -> list[Case]:
    ours = [("full",), ("kernels", 8, "unrolled"), ("elementwise", 4, "unrolled")]
    peer = [("jla",)] if with_peer and importlib.util.find_spec("jla") else []
    cases = [Case(op, *settings) for op in MIXERS for settings in peer + ours]
    return cases + [case._replace(fp8=True) for case in cases if case.remat != "kernels"]


def planned(case: Case, size: Size) -> dict[str, Any]:
    run = trainer(case, size)
    arguments = jax.eval_shape(run.start), make_batch(size)
    return {"peak_gb": peak_gigabytes(compile_for("h100", run.step, *arguments, donate=(0,), **run.compiler_options))}


def compile_case(run: Trainer, batch: Any) -> tuple[Any, Any, float]:
    began = time.perf_counter()
    step = jax.jit(run.step, donate_argnums=0).lower(jax.eval_shape(run.start), batch).compile(run.compiler_options)
    return run.start, step, time.perf_counter() - began


def peak_gigabytes(step: Any) -> float:
    """By the compiler's plan: a process's own peak would also count the cases before."""
    plan = step.memory_analysis()
    held = plan.argument_size_in_bytes + plan.output_size_in_bytes - plan.alias_size_in_bytes
    return round((held + plan.temp_size_in_bytes) / 1e9, 1)


def measure(case: Case, size: Size, start: Any, step: Any, compile_seconds: float) -> dict[str, Any]:
    state, batch, losses, seconds = start(), jax.device_put(make_batch(size)), [], []

    def advance() -> None:
        nonlocal state
        began = time.perf_counter()
        state, loss = jax.block_until_ready(step(state, batch))
        seconds.append(time.perf_counter() - began)
        losses.append(round(float(loss), 4))

    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        advance()
    if not (all(map(math.isfinite, losses)) and min(losses) < losses[0]):
        raise ArithmeticError(f"the loss did not fall: {losses}")
    rate = size.rows * size.length / statistics.median(seconds[WARM_UP_STEPS:])
    kernels = kernel_milliseconds(advance)
    return {
        "tokens_per_second": round(rate),
        "mfu": round(rate * flops_per_token(case.op, size) / PEAK_FLOPS, 3),
        "peak_gb": peak_gigabytes(step),
        "compile_s": round(compile_seconds),
        "losses": losses,
        "ms_by_part": by_part(kernels),
        "ms_by_kernel": dict(list(kernels.items())[:25]),
    }


def measured(cases: list[Case], size: Size) -> Iterator[dict[str, Any]]:
    programs = side_by_side(
        {case: functools.partial(compile_case, trainer(case, size), make_batch(size)) for case in cases}
    )
    for case in cases:
        try:
            if isinstance(programs[case], Exception):
                raise programs[case]
            yield measure(case, size, *programs[case])
        except Exception as error:
            yield {"failed": repr(error)[:300]}


def by_part(kernels: dict[str, float]) -> dict[str, float]:
    totals = dict.fromkeys(PARTS, 0.0)
    for name, milliseconds in kernels.items():
        totals[next(part for part, marks in PARTS.items() if any(mark in name for mark in marks))] += milliseconds
    return {part: round(total, 1) for part, total in totals.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=Case.parse, help="default: both ops, five settings and the peer")
    parser.add_argument("--out", required=True, metavar="FILE.json")
    parser.add_argument("--tiny", action="store_true", help="a model small enough to try the script on a CPU")
    parser.add_argument("--offline", action="store_true", help="only compile for an H100, which need not be here")
    arguments = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")
    size, results = TINY if arguments.tiny else FULL, []
    cases = arguments.cases or default_cases(with_peer=not arguments.offline)
    rows = (planned(case, size) for case in cases) if arguments.offline else measured(cases, size)
    for case, row in zip(cases, rows, strict=True):
        print(case, {name: value for name, value in row.items() if name != "ms_by_kernel"}, flush=True)
        results.append({"case": str(case), **row})
        write_results(arguments.out, results)
    if any("failed" in row for row in results):
        raise SystemExit("some cases failed")


if __name__ == "__main__":
    main()
