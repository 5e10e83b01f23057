"""Which of a block's products run in FP8 under `fp8=True`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

from flax import nnx

from lax_linear.models.parameters import Fp8Columns, MergedLinear
from lax_linear.models.updates import detached, keeping_updates

# All that is not named keeps its precision: decays, step sizes, beta, routers, and whatever a new mixer adds.
_PROJECTIONS = frozenset(("in_proj", "out_proj", "query_proj", "up_proj", "latent_in_proj", "latent_out_proj"))
_PARTS = frozenset(("qkv", "q", "k", "v", "query", "latent", "key", "x", "xbc", "gate", "up"))


def with_fp8_products(step: Callable[..., Any], implementation: str | None) -> Callable[..., Any]:
    """`step(block, ...)` on a copy of the block. The model's own stays as it is, for generating, editing and saving."""
    return keeping_updates(lambda pure: functools.partial(_on_fp8_copy, pure, implementation), step)


def _on_fp8_copy(step: Callable[..., Any], implementation: str | None, block: nnx.Module, *args: Any) -> Any:
    block = detached(block)
    for path, module in nnx.iter_modules(block):
        if isinstance(module, nnx.Linear) and _PROJECTIONS.intersection(path) and (count := _fp8_columns(module)):
            module.dot_general = Fp8Columns(count, implementation)
    return step(block, *args)


def _fp8_columns(projection: nnx.Linear) -> int:
    if not isinstance(projection, MergedLinear):
        return projection.out_features
    return sum(width for _, width in itertools.takewhile(lambda part: part[0] in _PARTS, projection.parts))
