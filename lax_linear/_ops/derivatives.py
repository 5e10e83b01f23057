"""Values from one computation, with the derivatives of another."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def differentiable_as(plain: Callable[..., Any], fast: Callable[..., Any]) -> Callable[..., Any]:
    """`fast`, except under differentiation, where `plain` takes its place."""
    wrapped = jax.custom_jvp(lambda *args: fast(*args))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return wrapped


@jax.custom_jvp
def tangent_only(tree: Any) -> Any:
    """Zeros with the derivatives of `tree`, which a program without derivatives therefore does not compute."""
    return jax.tree.map(jnp.zeros_like, tree)


tangent_only.defjvp(lambda primals, tangents: (tangent_only(*primals), *tangents))
