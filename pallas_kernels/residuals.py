"""Residuals that can pass from a forward pass to a backward pass that is traced, and sharded, apart from it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

T = TypeVar("T")

_MARK = "residual by "


def shardable(residuals: T, label: str) -> T:
    """Mark arrays whose leading axes split as `label` says, in `per_shard`'s letters. The others are computed again.

    A pass must mark the same arrays for any number of rows and heads, and outside any `jit` of its own.
    """
    return checkpoint_name(residuals, _MARK + label)


def with_residuals(fn: Callable[..., Any], arrays: Sequence[Array]) -> tuple[Any, list[tuple[Array, str]]]:
    """`fn(*arrays)`, and each array that it marks with its label."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*arrays)
    jaxpr = traced.jaxpr
    marks = [equation for equation in jaxpr.eqns if _label(equation)]
    jaxpr = jaxpr.replace(outvars=[*(mark.outvars[0] for mark in marks), *jaxpr.outvars])
    values = jax.core.eval_jaxpr(jaxpr, traced.consts, *arrays)
    results = jax.tree.unflatten(jax.tree.structure(shapes), values[len(marks) :])
    return results, list(zip(values, map(_label, marks), strict=False))


def given_residuals(fn: Callable[..., Any], arrays: Sequence[Array], residuals: Sequence[Callable[..., Array]]) -> Any:
    """`fn(*arrays)`, with each array that it marks replaced by the next of `residuals`, called with its label."""
    traced, shapes = jax.make_jaxpr(fn, return_shape=True)(*arrays)
    jaxpr = traced.jaxpr
    marks = [equation for equation in jaxpr.eqns if _label(equation)]
    known = [residual(_label(mark)) for residual, mark in zip(residuals, marks, strict=True)]
    others = [equation for equation in jaxpr.eqns if not _label(equation)]
    jaxpr = jaxpr.replace(invars=[*jaxpr.invars, *(mark.outvars[0] for mark in marks)], eqns=others)
    return jax.tree.unflatten(jax.tree.structure(shapes), jax.core.eval_jaxpr(jaxpr, traced.consts, *arrays, *known))


def _label(equation: core.JaxprEqn) -> str:
    name = equation.params["name"] if equation.primitive.name == "name" else ""
    return name.removeprefix(_MARK) if name.startswith(_MARK) else ""
