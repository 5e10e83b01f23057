"""What layers need of their projections, from any callable that stands in for one, such as an `nnx.LoRA`."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from lax_linear.models.parameters import Linear, MergedLinear, cut


@dataclasses.dataclass(frozen=True)
class Parts:
    """The names and widths of a merged projection's outputs. Only an unchanged `MergedLinear` has its kernel cut."""

    widths: tuple[tuple[str, int], ...]

    def named(self, output: Array) -> dict[str, Array]:
        names, widths = zip(*self.widths, strict=True)
        return dict(zip(names, cut(output, widths), strict=True))

    def split(self, projection: Any, x: Array) -> dict[str, Array]:
        return projection.split(x) if cuts_kernel(projection, x) else self.named(projection(x))


def cuts_kernel(projection: Any, x: Array) -> bool:
    return type(projection) is MergedLinear and projection.cuts_kernel(x)


def slices(projection: Any, x: Array, widths: Sequence[int]) -> list[Array]:
    """The output, cut into arrays of these widths."""
    return projection.slices(x, widths) if cuts_kernel(projection, x) else cut(projection(x), widths)


def is_plain(projection: Any) -> bool:
    return type(projection) in (Linear, nnx.Linear)


def bare_matrix(projection: Any, dtype: Any) -> Array | None:
    """The kernel, if the projection does no more to inputs of `dtype` than multiply by it in that dtype."""
    if not is_plain(projection) or type(projection.kernel) is not nnx.Param or projection.bias is not None:
        return None
    own_dtype = projection.dtype or jnp.result_type(dtype, projection.kernel.dtype)
    usual = projection.dot_general is lax.dot_general and projection.preferred_element_type is None
    return projection.kernel[...] if usual and own_dtype == dtype else None


def matrix_of(projection: Any, in_features: int, dtype: Any) -> Array:
    """For ops that take a projection as a matrix. A wrapper must be linear, and is applied to the identity."""
    if is_plain(projection):
        return projection.kernel[...]
    return projection(jnp.eye(in_features, dtype=kernel_dtype(projection, dtype)))


def kernel_dtype(projection: Any, default: Any) -> Any:
    """That of the kernel, under whatever wraps it."""
    inner = jax.tree.leaves(projection, is_leaf=lambda node: isinstance(node, nnx.Linear))
    return next((node.kernel.dtype for node in inner if isinstance(node, nnx.Linear)), default)
