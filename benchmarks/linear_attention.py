"""Time `linear_attention` on every op and shape, beside whichever peers are installed.

usage: python -m benchmarks.linear_attention --out FILE.json [--profile] [IMPLEMENTATION:OP:SHAPE[:VARIANT] ...]

Each case runs in a process of its own. A group of them compiles side by side; when all are done, they take turns on the
GPU to check their output against the scan reference and then to be timed.
FLA_CANDIDATES=N limits FLA's tuner to N settings of each kernel, which saves most of its minutes of compiling.
"""

import argparse
import contextlib
import fcntl
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import jax
import numpy as np

import lax_linear as ll
from benchmarks.family_cases import FAMILY, jla_call, our_call
from benchmarks.linear_cases import Case, all_cases, make_inputs
from benchmarks.offline import ARCHITECTURES, lower_for
from benchmarks.timing import kernel_milliseconds, milliseconds, temp_megabytes, write_results

TOLERANCE = 1e-2
TIMEOUT_SECONDS = 240
SETTLING_SECONDS = 0.4  # the previous case's process is still releasing the GPU
TORCH_PEERS = ("fla", "cudnn")
PEERS = ("jla", *TORCH_PEERS)


@contextlib.contextmanager
def machine(*, shared: bool) -> Iterator[None]:
    """Compiling shares the machine. Timing does not: short kernels suffer when the host is busy."""
    with (Path(tempfile.gettempdir()) / "lax-linear-benchmark.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield


def forward_function(case: Case) -> Callable[[dict, dict], jax.Array]:
    if case.op in FAMILY:
        call = jla_call if case.implementation == "jla" else partial(our_call, implementation=case.implementation)
        return lambda x, _: call(case.op, **x)
    if case.implementation != "jla":
        return lambda x, packing: ll.linear_attention(**x, **packing, implementation=case.implementation)[0]
    from jla.ops import linear_attention

    kind = "gated_deltanet" if case.op == "gdn" else case.op
    return lambda x, packing: linear_attention(kind, **x, **packing, impl="mosaic_gpu")[0]


def last_head(a: Any) -> Any:
    return a[-1:, :, -1:]


def inputs_and_truth(case: Case) -> tuple[Any, jax.Array]:
    """The inputs, and the reference's output for the last head of the last row."""
    x, packing, do = make_inputs(case)
    part = {name: last_head(a).astype("float32") for name, a in x.items()}
    ids = {name: a[-1:] for name, a in packing.items()}
    return (x, packing, do), forward_function(case._replace(implementation="reference"))(part, ids)


def checked_error(got: Any, want: jax.Array) -> float:
    got, want = np.asarray(got).astype(np.float64), np.asarray(want)
    error = float(np.linalg.norm(got - want) / np.linalg.norm(want))
    if not error <= TOLERANCE:
        raise ArithmeticError(f"the output is off by {error:.1e}")
    return error


def measure_jax(case: Case, *, profile: bool) -> dict[str, Any]:
    forward = forward_function(case)

    def with_backward(x: dict, packing: dict, do: jax.Array) -> Any:
        o, vjp = jax.vjp(lambda x: forward(x, packing), x)
        return o, vjp(do.astype(o.dtype))

    with machine(shared=True):
        shapes = jax.eval_shape(lambda: make_inputs(case))
        start = time.process_time()  # the clock would count the neighbours' compiling too
        training = jax.jit(with_backward).lower(*shapes).compile()
        compile_seconds = time.process_time() - start
        inference = jax.jit(forward).lower(*shapes[:2]).compile()
        prepare = jax.jit(lambda: inputs_and_truth(case)).lower().compile()
        select = jax.jit(last_head).lower(inference.out_info).compile()
    with machine(shared=False):
        args, truth = prepare()
        calls = 3 if case.implementation == "xla" else 20
        error = checked_error(select(inference(*args[:2])), truth)
        time.sleep(SETTLING_SECONDS)
        total = milliseconds(training, *args, calls=calls)
        return {
            "error": error,
            "forward_ms": milliseconds(inference, *args[:2], calls=3 * calls),
            "total_ms": total,
            "temp_mb": temp_megabytes(training),
            "compile_s": compile_seconds,
            **({"ms_by_kernel": kernel_milliseconds(lambda: training(*args))} if profile else {}),
            **({"forward_ms_by_kernel": kernel_milliseconds(lambda: inference(*args[:2]))} if profile else {}),
        }


def measure_torch(case: Case, *, only_compile: bool) -> dict[str, Any]:
    import torch

    def wait(_: Any) -> None:
        torch.cuda.synchronize()

    peer = importlib.import_module(f"benchmarks.{case.implementation}_peer")
    if case.implementation == "fla":
        if most := os.environ.get("FLA_CANDIDATES"):
            peer.limit_candidates(int(most))
        if only_compile:
            peer.only_compile_candidates()
    if only_compile:
        x, _, do = jax.block_until_ready(jax.jit(lambda: make_inputs(case))())
        wait([call() for call in peer.calls(case.op, x, do)[::-1]])
        return {}
    with machine(shared=True):
        prepare = jax.jit(lambda: inputs_and_truth(case)).lower().compile()
    with machine(shared=False):
        (x, _, do), truth = jax.block_until_ready(prepare())
        forward, with_backward = peer.calls(case.op, x, do)
        return {
            "error": checked_error(last_head(forward()).float().cpu().numpy(), truth),
            "forward_ms": milliseconds(forward, wait=wait),
            "total_ms": milliseconds(with_backward, wait=wait),
        }


def measure(case: Case, *, only_compile: bool, profile: bool) -> dict[str, Any]:
    warnings.simplefilter("ignore", DeprecationWarning)
    try:
        if case.implementation in TORCH_PEERS:
            return measure_torch(case, only_compile=only_compile)
        with lower_for(case.variant) if case.variant in ARCHITECTURES else contextlib.nullcontext():
            return measure_jax(case, profile=profile)
    except Exception as error:
        return {"refused": f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"}


def in_own_process(case: Case, *flags: str) -> dict[str, Any]:
    command = [sys.executable, "-m", "benchmarks.linear_attention", "--worker", *flags, str(case)]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
        result = json.loads(done.stdout.splitlines()[-1]) if done.returncode == 0 else {"refused": done.stderr[-200:]}
    except subprocess.TimeoutExpired:
        result = {"refused": f"no result after {TIMEOUT_SECONDS} s"}
    result = {name: float(f"{x:.4g}") if isinstance(x, float) else x for name, x in result.items()}
    if result:
        print(case, *result.values(), flush=True)
    return case._asdict() | result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", type=lambda text: Case(*text.split(":")), help="default: all")
    parser.add_argument("--out", type=Path, default=Path("linear_attention.json"))
    parser.add_argument("--profile", action="store_true", help="also record each kernel's time")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--only-compile", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ["FLA_CACHE_RESULTS"] = "0"  # or its tuner would keep the made-up times of `--only-compile`
    if args.worker:
        if args.cases[0].implementation != "xla":  # Tuning takes long, and matters only where XLA has the products.
            os.environ.setdefault("XLA_FLAGS", "--xla_gpu_autotune_level=0")
        print(json.dumps(measure(args.cases[0], only_compile=args.only_compile, profile=args.profile)), flush=True)
        os._exit(0)  # unloading CUDA takes seconds, during which the next case needs the memory
    missing = [peer for peer in PEERS if importlib.util.find_spec(peer) is None]
    cases = args.cases or [case for case in all_cases() if case.implementation not in missing]
    on_torch = [case for case in cases if case.implementation in TORCH_PEERS]
    others, workers = [case for case in cases if case not in on_torch], max(1, (os.cpu_count() or 1) - 1)
    results: list[dict[str, Any]] = []
    with ThreadPoolExecutor(workers) as pool:
        for first in range(0, len(others), workers):
            results += pool.map(
                lambda case: in_own_process(case, *["--profile"] * args.profile), others[first : first + workers]
            )
            write_results(args.out, results)
        list(pool.map(lambda case: in_own_process(case, "--only-compile"), (on_torch * workers)[:workers]))
        write_results(args.out, results + list(pool.map(in_own_process, on_torch)))


if __name__ == "__main__":
    main()
