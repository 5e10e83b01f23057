"""Assertions shared by the tests."""

import contextlib
from unittest import mock

import jax
import jax.extend
import numpy as np

from benchmarks.offline import ARCHITECTURES as ARCHITECTURES
from benchmarks.offline import CARDS, mosaic_for
from benchmarks.offline import lower_for as lower_for
from lax_linear._ops.backends import BACKENDS

# ‖got − want‖ / ‖want‖ against float64, for (outputs and states, gradients).
BOUNDS = {"float32": (5e-5, 2e-4), "bfloat16": (1e-2, 2e-2), "float16": (1e-2, 2e-2)}


def relative_error(got, want):
    got, want = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    assert got.shape == want.shape, f"shape {got.shape}, expected {want.shape}"
    return np.linalg.norm(got - want) / max(np.linalg.norm(want), 1e-300)


def assert_close(got, want, bound):
    """Compare two pytrees leaf by leaf. A leaf that is truly below 1e-9 need only come out below 1e-6."""
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, a), b in zip(jax.tree.leaves_with_path(got), jax.tree.leaves(want), strict=True):
        error = relative_error(a, b)
        negligible = _largest(b) < 1e-9 and _largest(a) < 1e-6
        assert error <= bound or negligible, f"{jax.tree_util.keystr(path)}: error {error:.2e}, bound {bound:.0e}"


def assert_same_bits(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(_wide(a), _wide(b)), got, want)


def runs_kernel(fn, *args, name=""):
    """Whether `fn(*args)` launches a Pallas kernel whose name starts with `name`."""
    program = str(jax.make_jaxpr(fn)(*args))
    return ("pallas_call" in program or "mpmd_map" in program) and f"name={name}" in program


def live_equations(jaxpr):
    """Those whose results are used, outside kernels. JAX leaves the others in for the compiler to drop."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    used = {id(v) for v in jaxpr.outvars}
    for equation in reversed(jaxpr.eqns):
        if used & set(map(id, equation.outvars)):
            used |= set(map(id, equation.invars))
            yield equation
            if equation.primitive.name != "pallas_call":
                for inner in jax.extend.core.jaxprs_in_params(equation.params):
                    yield from live_equations(inner)


def count_flops(jitted, *args):
    """By XLA's count for the CPU, the only backend that gives one before compiling."""
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        return jitted.lower(*jax.device_put(args, cpu)).cost_analysis()["flops"]


def pretend_device(kind):
    """A context in which programs are traced for a device of this kind."""
    device = jax.sharding.AbstractDevice(kind, None, "cpu" if kind == "cpu" else "gpu")
    auto = (jax.sharding.AxisType.Auto,)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((1,), ("device",), auto, abstract_device=device))


@contextlib.contextmanager
def pretend_card(card):
    """A context in which programs are traced, and Mosaic's kernels lowered, for one of `CARDS`."""
    kind, capability, _, shared_memory = CARDS[card]
    with pretend_device(kind), mosaic_for(capability, shared_memory):
        yield


@contextlib.contextmanager
def only_mosaic():
    """A context without the other backends. JAX's caches are cleared."""
    tables = {op: {name: table[name] for name in table.keys() & {"mosaic"}} for op, table in BACKENDS.items()}
    with mock.patch.dict(BACKENDS, tables):
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()


def _wide(x):
    return np.asarray(x).astype(np.float64)


def _largest(x):
    return np.abs(_wide(x)).max(initial=0)
