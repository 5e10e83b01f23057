"""flash-linear-attention's kernels, on arrays made by JAX."""

import functools
import random
from collections.abc import Callable
from typing import Any

import torch
import triton.testing
from fla import ops
from fla.ops.common import chunk_o
from fla.ops.gated_delta_product import chunk_gated_delta_product
from fla.ops.gdn2 import chunk_gdn2
from triton.runtime.autotuner import Autotuner

from benchmarks.family_cases import RWKV7_LOWER_BOUND

# FLA refuses its scalar-gate backward on Hopper under Triton 3.4 to 3.7.0, whose values may be wrong.
# Only its time is used.
chunk_o.TRITON_ABOVE_3_7_1 = True
# Its tuner times hundreds of candidates; 10 ms each is some twenty calls at these shapes.
triton.testing.do_bench = functools.partial(triton.testing.do_bench, warmup=2, rep=10)

_OPS = {
    "simple_gla": ops.chunk_simple_gla,
    "gdn": ops.chunk_gated_delta_rule,
    "gla": ops.chunk_gla,
    "kda": ops.chunk_kda,
    "gdn2": chunk_gdn2,
    "delta_product": functools.partial(chunk_gated_delta_product, num_householder=2),
    # With the options of FLA's own layer.
    "rwkv7": lambda q, **x: ops.chunk_rwkv7(q, **x, safe_gate=True, lower_bound=RWKV7_LOWER_BOUND, chunk_size=64),
}


def calls(op: str, x: dict[str, Any], do: Any) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """The forward pass, and forward + backward."""
    args = {name: torch.from_dlpack(a).requires_grad_() for name, a in x.items()}
    cotangent = torch.from_dlpack(do)

    def forward() -> Any:
        with torch.no_grad():
            return _OPS[op](**args)[0]

    return forward, lambda: torch.autograd.grad(_OPS[op](**args)[0], list(args.values()), cotangent)


def limit_candidates(most: int) -> None:
    """The same ones in every process."""
    candidates = Autotuner.prune_configs

    def some(tuner: Any, kwargs: dict) -> list:
        configs = candidates(tuner, kwargs)
        return random.Random(0).sample(configs, min(most, len(configs)))

    Autotuner.prune_configs = some


def only_compile_candidates() -> None:
    """Make this process fill Triton's cache, in an order of its own, so that several processes share the work."""
    candidates = Autotuner.prune_configs

    def shuffled(tuner: Any, kwargs: dict) -> list:
        configs = candidates(tuner, kwargs)
        return random.SystemRandom().sample(configs, len(configs))

    def run_once(tuner: Any, *args: Any, config: Any, **meta: Any) -> list[float]:
        try:
            tuner.fn.run(*args, **meta, **config.all_kwargs())
        except Exception:
            return [float("inf")] * 3
        return [1.0] * 3

    Autotuner.prune_configs, Autotuner._bench = shuffled, run_once
