"""A launch's small arrays from the host, sent as one: each transfer would cost the host as much as a launch."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Parcel:
    data: Any  # uint8
    tree: Any = dataclasses.field(metadata={"static": True})
    types: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, *contents: Any) -> Self:
        """A copy of trees of NumPy arrays and scalars."""
        arrays, tree = jax.tree.flatten(contents)
        data = np.frombuffer(b"".join(a.tobytes() for a in arrays), np.uint8)
        return cls(data, tree, tuple((a.shape, a.dtype) for a in arrays))

    def opened(self) -> tuple:
        parts = jnp.split(self.data, np.cumsum([math.prod(shape) * dtype.itemsize for shape, dtype in self.types[:-1]]))

        def array(part: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
            if dtype.itemsize == 1:
                return part.astype(dtype).reshape(shape)
            return lax.bitcast_convert_type(part.reshape(*shape, dtype.itemsize), dtype)

        return self.tree.unflatten(array(part, *own) for part, own in zip(parts, self.types, strict=True))


def taking_parcel(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` with its last arguments in a parcel."""

    def opening(*arguments: Any) -> Any:
        return fn(*arguments[:-1], *arguments[-1].opened())

    opening.__name__ = getattr(fn, "func", fn).__name__  # for profiles
    return opening
