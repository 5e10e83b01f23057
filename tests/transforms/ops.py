"""One small call of every op, with what the transforms and the meshes need to know about it."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from lax_linear.pallas_kernels.compat import MOSAIC_SUPPORTED
from tests.linear.problems import make_inputs, with_read_key
from tests.support import BOUNDS, assert_close


class Op(NamedTuple):
    """`axes` has a letter for each leading axis of each argument: b for rows, t for tokens and h for heads."""

    function: Callable
    arrays: dict
    axes: dict
    implementations: tuple = ("reference", "xla")

    def bound(self, implementation, **options):
        """A function of one dict of arrays."""
        options |= {} if implementation is None else {"implementation": implementation}
        return lambda arrays: self.function(**arrays, **options)

    def specs(self, **names):
        """The arrays' partition specs, given the mesh axes for some of the letters."""
        axes = {name: self.axes.get(name, "bt") for name in self.arrays}
        return jax.tree.map(lambda label: jax.P(*map(names.get, label)), jax.tree.broadcast(axes, self.arrays))


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def packed(batch, length):
    """Documents that end inside and at the edges of quarters of a row, an id that returns, and an empty quarter."""
    quarter, token = length // 4, np.arange(length)
    rows = [token >= 2 * quarter, (token > 2) & (token < 3 * quarter + 1), token * 0, token // 3]
    mask = normal(batch, length) > -0.8
    mask[1, quarter : 2 * quarter] = False
    return {"mask": mask, "segment_ids": np.stack(rows[:batch]).astype(np.int32)}


def linear(gate, delta, shape=(2, 24, 2, 4, 16, 8), dtype="float32", packing=None):
    packing = packed(*shape[:2]) if packing is None else packing
    states = len(packing["cu_seqlens"]) - 1 if "cu_seqlens" in packing else None
    x = make_inputs(gate, delta, shape=shape, dtype=dtype, states=states)
    g = ll.RawDecay("bth", "h", "h", x["g"].lower_bound) if gate.startswith("raw") else "bth"
    axes = dict.fromkeys(("q", "k", "v", "beta"), "bth") | {"g": g, "initial_state": "bh", "cu_seqlens": ""}
    return Op(ll.linear_attention, x | packing, axes, ("reference", "xla", "triton"))


def reading(op, per_value_head):
    """The same with a read key."""
    return op._replace(arrays=with_read_key(op.arrays, per_value_head), axes=op.axes | {"read_key": "bth"})


def _decode():
    op = linear("raw_scalar", True, (2, 3, 2, 4, 16, 16), packing={})
    op.arrays["state"] = op.arrays.pop("initial_state")
    return op._replace(function=ll.decode, axes=op.axes | {"state": "bh"})


def _op(function, implementations=("reference", "xla"), packing=True, **arguments):
    """Each argument is its axes followed by its shape."""
    arrays = {name: normal(*shape, seed=n) / 2 for n, (name, (_, *shape)) in enumerate(arguments.items())}
    axes = {name: label for name, (label, *_) in arguments.items()}
    return Op(function, arrays | (packed(2, 24) if packing else {}), axes, implementations)


def _norm(function, **second):
    """test_norms.py transforms the kernels."""
    return _op(functools.partial(function, eps=1e-6), ("xla",), False, x=_KEYS, **second, weight=("", 16))


def _selective_scan(a, **arguments):
    return ll.selective_scan(a=-jnp.exp(a), **arguments)


_CHANNELS, _WITH_KERNEL = ("bth", 2, 24, 8), ("reference", "xla", "triton")
_QUERIES, _KEYS = ("bth", 2, 24, 4, 16), ("bth", 2, 24, 2, 16)
_ROPE = _op(ll.rope, (None,), False, x=_QUERIES)
_LOSS = _op(ll.linear_cross_entropy, (None,), False, hidden=("bt", 2, 24, 8), weight=(".h", 8, 48))
_COUNTING = np.arange(48, dtype=np.int32).reshape(2, 24)

OPS = {
    "gdn": linear("raw_scalar", True),
    "kda": linear("raw_channel", True),
    "decode": _decode(),
    "conv": _op(
        ll.causal_conv1d,
        ("reference", "xla", *["mosaic"] * MOSAIC_SUPPORTED),
        x=_CHANNELS,
        weight=(".h", 4, 8),
        bias=("h", 8),
        initial_state=("b.h", 2, 3, 8),
    ),
    "stateless_conv": _op(
        functools.partial(ll.causal_conv1d, activation="silu"),
        _WITH_KERNEL,
        x=_CHANNELS,
        weight=(".h", 3, 8),
        bias=("h", 8),
    ),
    "selective": _op(
        _selective_scan, _WITH_KERNEL, x=_CHANNELS, dt=_CHANNELS, a=("h", 8, 4), b=("bt", 2, 24, 4), c=("bt", 2, 24, 4)
    ),
    "lti": _op(ll.lti_scan, u=("bt", 2, 24, 2), a=("", 2, 2), b=("", 2), c=("", 2), d=("",)),
    "channel": _op(ll.channel_attention, q=_CHANNELS, k=_CHANNELS, v=_CHANNELS),
    "softmax": _op(
        functools.partial(ll.softmax_attention, window=9, sinks=1), _WITH_KERNEL, q=_QUERIES, k=_KEYS, v=_KEYS
    ),
    "latent": _op(
        ll.latent_attention,
        _WITH_KERNEL,
        q=_QUERIES,
        latent=("bt", 2, 24, 8),
        key_up=(".h", 8, 4, 16),
        value_up=(".h", 8, 4, 16),
        q_rope=("bth", 2, 24, 4, 4),
        k_rope=("bt", 2, 24, 4),
    ),
    "depth": _op(ll.depth_attention, (None,), False, sources=(".bt", 3, 2, 24, 8), weight=("", 8)),
    "rope": _ROPE._replace(arrays=_ROPE.arrays | {"positions": _COUNTING}),
    "loss": _LOSS._replace(arrays=_LOSS.arrays | {"labels": _COUNTING}),
    "gated_norm": _norm(ll.gated_rms_norm, gate=_KEYS),
    "add_norm": _norm(ll.add_rms_norm, residual=_KEYS),
}


def every_op(*default, slow=(), where=lambda name, implementation: True):
    """Parametrise over ops and implementations. Those not in `default` or `slow`, as "gdn-xla", are exhaustive."""
    marks = dict.fromkeys(default, ()) | dict.fromkeys(slow, pytest.mark.slow)
    pairs = [(name, i) for name, op in OPS.items() for i in op.implementations if where(name, i)]
    params = [pytest.param(name, i, marks=marks.get(f"{name}-{i}", pytest.mark.exhaustive)) for name, i in pairs]
    return pytest.mark.parametrize(("name", "implementation"), params)


PER_TOKEN = [f"{name}-{op.implementations[0]}" for name, op in OPS.items() if len(op.implementations) == 1]
OTHER_KERNELS = ["selective-triton", "softmax-triton"]


def split_floats(arrays):
    floats = {name: a for name, a in arrays.items() if jnp.issubdtype(jax.tree.leaves(a)[0].dtype, jnp.floating)}
    return floats, {name: a for name, a in arrays.items() if name not in floats}


def with_gradients(call):
    """From arrays to (results, gradients of the floats), for cotangents that depend on the results."""

    def both(arrays):
        floats, rest = split_floats(arrays)
        results, vjp = jax.vjp(lambda floats: call(floats | rest), floats)
        return results, vjp(jax.tree.map(jnp.cos, results))[0]

    return both


@functools.cache
def _reference(name):
    return jax.jit(with_gradients(OPS[name].bound(OPS[name].implementations[0])))


def expected(name, arrays=None):
    """(results, gradients) of the reference on one device, with no other transform."""
    return jax.device_get(_reference(name)(OPS[name].arrays if arrays is None else arrays))


def assert_matches(got, want, dtype="float32"):
    for result, wanted, bound in zip(got, want, BOUNDS[dtype], strict=True):
        assert_close(result, wanted, bound)
