"""Where every parameter is created, and which of them weight decay applies to."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from lax_linear._ops.derivatives import differentiable_as
from lax_linear._ops.fp8 import fp8_products
from lax_linear._ops.products import inner_product
from lax_linear.models.quantized import QuantizedKernel


class Linear(nnx.Linear):
    """Flax's, but its kernel may be a `QuantizedKernel`."""

    def __call__(self, inputs: Array, *args: Any, **options: Any) -> Array:
        is_scalar = inputs.size == self.in_features and self.out_features == 1
        if not isinstance(self.kernel, QuantizedKernel) and not is_scalar:
            return super().__call__(inputs, *args, **options)
        x = inputs.astype(self.dtype or jnp.result_type(inputs, self.kernel.dtype))
        y = inner_product(x, self.kernel[...].astype(x.dtype)) if is_scalar else self.kernel.product(x)
        return y if self.bias is None else y + lax.broadcast_to_rank(self.bias[...].astype(y.dtype), y.ndim)


class MergedLinear(Linear):
    """Several projections of one input in one kernel. `parts` gives their names and widths, in column order."""

    def __init__(self, in_features: int, parts: dict[str, int], **options: Any) -> None:
        self.parts = tuple((name, width) for name, width in parts.items() if width)
        super().__init__(in_features, sum(parts.values()), **options)

    def split(self, x: Array) -> dict[str, Array]:
        """The output's parts. Only a backward pass gains from cutting the kernel: its gradients need no joining."""
        if not self.cuts_kernel(x):
            return self.named(self(x))
        names, widths = zip(*self.parts, strict=True)
        call = differentiable_as(lambda own, x: own.slices(x, widths), lambda own, x: cut(own(x), widths))
        return dict(zip(names, call(self, x), strict=True))

    def named(self, output: Array) -> dict[str, Array]:
        names, widths = zip(*self.parts, strict=True)
        return dict(zip(names, cut(output, widths), strict=True))

    def cuts_kernel(self, x: Array) -> bool:
        """Whether `x` has so many tokens that the kernel is cheaper to copy than the output."""
        plain = not isinstance(self.kernel, QuantizedKernel)
        return plain and not jax.export.is_symbolic_dim(x.size) and x.size > self.in_features**2

    def slices(self, x: Array, widths: Sequence[int]) -> list[Array]:
        """The output, cut into arrays of these widths."""
        if not self.cuts_kernel(x):
            return cut(self(x), widths)
        bias = None if self.bias is None else self.bias[...]
        x, kernel, bias = self.promote_dtype((x, self.kernel[...], bias), dtype=self.dtype)
        if isinstance(self.dot_general, Fp8Columns):
            return _biased(self.dot_general.slices(x, kernel, widths), bias)
        # Neighbours that are too narrow to pay for reading `x` again share a product.
        groups: list[list[int]] = []
        for width in widths:
            if groups and 4 * max(width, *groups[-1]) < self.in_features:
                groups[-1].append(width)
            else:
                groups.append([width])
        totals = [sum(group) for group in groups]
        outputs = [jnp.dot(*pair) for pair in zip(_chained(x, len(totals)), cut(kernel, totals), strict=True)]
        return [part for y, group in zip(_biased(outputs, bias), groups, strict=True) for part in cut(y, group)]


@dataclasses.dataclass(frozen=True)
class Fp8Columns:
    """A projection's `dot_general` that multiplies by the kernel's first `count` columns in FP8."""

    count: int
    implementation: str | None

    def __call__(self, x: Array, kernel: Array, *_: Any, **__: Any) -> Array:
        widths = [width for width in (self.count, kernel.shape[1] - self.count) if width]
        return jnp.concatenate(self.slices(x, kernel, widths), -1)

    def slices(self, x: Array, kernel: Array, widths: Sequence[int]) -> list[Array]:
        leading = sum(end <= self.count for end in itertools.accumulate(widths))
        *in_fp8, rest = cut(kernel, [*widths[:leading], sum(widths[leading:])])
        others = cut(jnp.dot(x, rest), widths[leading:]) if rest.size else []
        return fp8_products(x, in_fp8, self.implementation) + others


def _biased(outputs: list[Array], bias: Array | None) -> list[Array]:
    if bias is None:
        return outputs
    parts = cut(bias, [y.shape[-1] for y in outputs])
    return [y + lax.broadcast_to_rank(part, y.ndim) for y, part in zip(outputs, parts, strict=True)]


def _chained(x: Array, count: int) -> list[Array]:
    """`x` several times, such that its gradients add up as `a + (b + …)`. Only then does cuBLAS do every addition."""
    return list(itertools.accumulate(range(count - 1), lambda earlier, _: earlier.copy(), initial=x))


def cut(a: Array, widths: Sequence[int]) -> list[Array]:
    """Consecutive slices of the last axis."""
    return list(lax.split(a, widths, a.ndim - 1))


def side_implementation(implementation: str | None) -> str | None:
    """For convolutions, norms and the like. A kernel backend is named for a mixer's main op; they pick their own."""
    return implementation if implementation in ("reference", "xla") else None


@dataclasses.dataclass(frozen=True)
class Builder:
    """What the layers of a model share. The fields are a mixer's constructor arguments."""

    hidden_size: int
    dtype: Any
    param_dtype: Any
    init_std: float
    implementation: str | None
    rngs: nnx.Rngs

    def __post_init__(self) -> None:
        if not isinstance(self.rngs, nnx.Rngs):
            raise TypeError(f"rngs must be an nnx.Rngs, such as nnx.Rngs(0), got {type(self.rngs).__name__}")

    @property
    def side_implementation(self) -> str | None:
        return side_implementation(self.implementation)

    def linear(self, in_features: int, out_features: int, *, bias: bool = False) -> nnx.Linear:
        return Linear(in_features, out_features, **self._linear_options(bias))

    def merged_linear(self, *, bias: bool = False, **parts: int) -> MergedLinear:
        """Projections of the hidden state. A part of width 0 is left out."""
        return MergedLinear(self.hidden_size, parts, **self._linear_options(bias))

    def embedding(self, count: int) -> nnx.Embed:
        """Looks up in `param_dtype`, so that the gradients of a repeated token add up in it."""
        init = _Normal(self.init_std)
        return nnx.Embed(count, self.hidden_size, embedding_init=init, param_dtype=self.param_dtype, rngs=self.rngs)

    def normal(self, *shape: int) -> nnx.Param:
        return nnx.Param(_Normal(self.init_std)(self.rngs.params(), shape, self.param_dtype))

    def constant(self, value: float, *shape: int) -> nnx.Param:
        return nnx.Param(jnp.full(shape, value, self.param_dtype))

    def exact(self, values: Array) -> nnx.Param:
        """A parameter that 16 bits would spoil. Always float32."""
        return nnx.Param(values.astype(jnp.float32))

    def layer_norm(self, size: int, eps: float, bias: bool) -> nnx.LayerNorm:
        options: dict[str, Any] = {"use_fast_variance": False, "param_dtype": self.param_dtype, "rngs": self.rngs}
        dtype = jnp.float64 if self.param_dtype == jnp.float64 else jnp.float32
        return nnx.LayerNorm(size, epsilon=eps, use_bias=bias, dtype=dtype, **options)

    def a_log(self, heads: int, least: float, most: float) -> nnx.Param:
        """The log of a decay rate drawn uniformly. Always float32."""
        return nnx.Param(jnp.log(jax.random.uniform(self.rngs.params(), (heads,), jnp.float32, least, most)))

    def dt_bias(self, *shape: int) -> nnx.Param:
        """The inverse softplus of a step drawn log-uniformly from 0.001 to 0.1. Always float32."""
        step = 0.001 * 100.0 ** jax.random.uniform(self.rngs.params(), shape, jnp.float32)
        return nnx.Param(jnp.log(jnp.expm1(step)))

    def _linear_options(self, bias: bool) -> dict[str, Any]:
        dtypes = {"dtype": self.dtype, "param_dtype": self.param_dtype}
        return {"use_bias": bias, "kernel_init": _Normal(self.init_std), "rngs": self.rngs, **dtypes}


@dataclasses.dataclass(frozen=True)
class _Normal:
    """Draws in float32, as 16-bit draws are coarse and biased. Compares by value, so equal models share jit caches."""

    std: float

    def __call__(self, key: Array, shape: Any, dtype: Any = jnp.float32, out_sharding: Any = None) -> Array:
        return (self.std * jax.random.normal(key, shape, jnp.float32, out_sharding=out_sharding)).astype(dtype)


def weight_decay_mask(params: Any) -> Any:
    """True for kernels and embeddings; False for norms, biases, `a_log` and `dt_bias`.

    Pass the function itself to optax: `optax.adamw(1e-3, weight_decay=0.1, mask=weight_decay_mask)`.
    """
    return jax.tree.map_with_path(lambda path, _: parameter_name(path).endswith(("kernel", "embedding")), params)


def parameter_name(path: tuple[Any, ...]) -> str:
    """A leaf's dotted path, without the step into its `nnx.Variable`."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def total_bytes(tree: Any) -> int:
    """Of its arrays, which may be mere shapes."""
    return sum(a.size * a.dtype.itemsize for a in jax.tree.leaves(tree))
