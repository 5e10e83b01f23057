"""Derivatives for kernels that have none of their own."""

from collections.abc import Callable
from typing import Any

import jax


def differentiable_as(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, except under differentiation, where `plain` takes its place."""
    wrapped = jax.custom_jvp(lambda *args: fast(*args))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return wrapped
