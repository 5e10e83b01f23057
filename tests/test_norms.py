import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from benchmarks.offline import CARDS, mosaic_usage
from tests.decoding.problems import MOSAIC, MOSAIC_AT_LEISURE
from tests.sharding.meshes import make_mesh, place, run_compiled
from tests.support import BOUNDS, assert_close, runs_kernel

X, OTHER = np.random.default_rng(0).normal(size=(2, 2, 3, 8))
WEIGHT = np.linspace(0.5, 2, 8, dtype=np.float32)


def rms_norm(x, eps):
    return WEIGHT * x / np.sqrt((x * x).mean(-1, keepdims=True) + eps)


@pytest.mark.quick
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_the_gate_applies_after_the_norm(dtype, activation):
    x, gate = (300 * X).astype(jnp.dtype(dtype)), OTHER.astype(jnp.dtype(dtype))  # x² overflows float16
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.jit(functools.partial(ll.gated_rms_norm, eps=1e4, activation=activation))(x, gate, WEIGHT)
    x, gate = x.astype(np.float64), gate.astype(np.float64)
    assert got.dtype == dtype
    assert_close(got, rms_norm(x, 1e4) * (gate if activation == "silu" else 1) / (1 + np.exp(-gate)), BOUNDS[dtype][0])


def norm_gradients(kind, implementation, eps=1e-3):
    def call(x, other, weight):
        options = {"eps": eps, "implementation": implementation}
        if kind == "add":
            return ll.add_rms_norm(x, other, weight, **options)
        return ll.gated_rms_norm(x, other, weight, activation=kind, **options)

    def gradients(*arrays):
        results, vjp = jax.vjp(call, *arrays)
        return vjp(jax.tree.map(lambda a: jnp.flip(arrays[1], -1).astype(a.dtype), results))

    return gradients


def norm_inputs(shape, dtype="float32", other_dtype=None):
    x, other = np.random.default_rng(0).normal(size=(2, *shape))
    weight = np.linspace(0.5, 2, shape[-1], dtype=np.float32)
    return (300 * x).astype(jnp.dtype(dtype)), other.astype(jnp.dtype(other_dtype or dtype)), weight


@pytest.mark.parametrize(
    ("kind", "shape", "dtype", "other_dtype", "eps"),
    [
        pytest.param("silu", (3, 50, 2, 128), "bfloat16", None, 1e-6, marks=pytest.mark.quick),
        ("sigmoid", (7, 24), "float32", None, 0.0),
        ("silu", (5,), "float16", None, 1e4),
        ("add", (2, 9, 2048), "bfloat16", "float32", 1e-6),
        ("add", (3, 5000), "float32", None, 1e4),
    ],
)
@pytest.mark.parametrize("implementation", ["triton", MOSAIC])
def test_the_backward_kernel_gives_the_formula_s_gradients(implementation, kind, shape, dtype, other_dtype, eps):
    arrays, kernel = norm_inputs(shape, dtype, other_dtype), norm_gradients(kind, implementation, eps)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got = jax.jit(kernel)(*arrays)
    with jax.enable_x64():
        want = jax.device_get(jax.jit(norm_gradients(kind, "xla", eps))(*(a.astype(np.float64) for a in arrays)))
    assert runs_kernel(kernel, *arrays, name="rms_norm_backward")
    assert [a.dtype for a in got] == [a.dtype for a in arrays]
    assert_close(got, want, BOUNDS[dtype][1])


@pytest.mark.offline
@pytest.mark.parametrize(
    "gpu", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "a100")) for name in CARDS]
)
@pytest.mark.parametrize(("kind", "shape"), [("silu", (999, 16, 128)), ("add", (999, 8192))])
def test_the_mosaic_kernel_compiles_without_spills(gpu, kind, shape):
    x = jax.ShapeDtypeStruct(shape, jnp.float16)
    usage = mosaic_usage(gpu, norm_gradients(kind, "mosaic"), x, x, np.ones(shape[-1], np.float32))
    assert [each.spilled_bytes for each in usage.values()] == [0]


@pytest.mark.parametrize("kind", ["silu", "add"])
@pytest.mark.parametrize("implementation", ["triton", MOSAIC_AT_LEISURE])
def test_the_backward_kernel_works_under_transforms(implementation, kind):
    arrays, kernel = norm_inputs((4, 3, 16)), norm_gradients(kind, implementation)
    want = jax.jit(norm_gradients(kind, "xla"))(*arrays)
    *mapped, d_weight = jax.jit(jax.vmap(kernel, (0, 0, None)))(*arrays)
    assert_close((*mapped, d_weight.sum(0)), want, 1e-5)
    with jax.enable_x64():
        assert_close(jax.jit(kernel)(*arrays), want, 1e-5)
    specs = jax.P("rows"), jax.P("rows"), jax.P()
    with jax.set_mesh(jax.sharding.Mesh(jax.devices()[:4], ("rows",))):
        assert_close(jax.jit(jax.shard_map(kernel, in_specs=specs, out_specs=specs))(*arrays), want, 1e-5)


@pytest.mark.parametrize(
    ("mesh_kind", "kind", "shape", "spec"),
    [
        ("auto", "silu", (2, 3, 2, 16), jax.P("rows", None, "heads")),
        ("auto", "add", (2, 6, 16), jax.P("rows", "heads")),
        ("explicit", "add", (2, 3, 16), jax.P("rows")),
    ],
)
def test_on_a_mesh_the_kernel_runs_on_each_shard(mesh_kind, kind, shape, spec):
    arrays, kernel = norm_inputs(shape), norm_gradients(kind, "triton")
    want, mesh = jax.jit(norm_gradients(kind, "xla"))(*arrays), make_mesh(mesh_kind, rows=2, heads=2)
    with jax.set_mesh(mesh), jax.default_device(jax.devices("cpu")[0]):
        placed = place(arrays, (spec, spec, jax.P()), mesh)
        got, sent = run_compiled(kernel, *placed)
        assert runs_kernel(kernel, *placed, name="rms_norm_backward")
    assert_close(got, want, 1e-5)
    assert set(sent) == {"all-reduce"} and sent["all-reduce"] <= 2 * shape[-1]  # the weight's gradient


def test_the_kernel_refuses_sharded_channels():
    mesh, spec = make_mesh("explicit", channels=2), jax.P(None, "channels")
    with jax.set_mesh(mesh), pytest.raises(NotImplementedError, match="only its rows and its heads or tokens"):
        jax.eval_shape(norm_gradients("add", "triton"), *place(norm_inputs((4, 16)), (spec, spec, jax.P()), mesh))


def test_a_float32_residual_stream_stays_float32():
    x, residual = X.astype(jnp.bfloat16), OTHER.astype(np.float32)
    normed, total = jax.jit(functools.partial(ll.add_rms_norm, eps=0.1))(x, residual, WEIGHT)
    want = x.astype(np.float64) + residual
    assert (normed.dtype, total.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close(total, want, 1e-6)
    assert_close(normed, rms_norm(want, 0.1), 1e-2)


def test_zero_inputs_have_the_gradient_that_eps_sets():
    gradient = jax.jit(jax.grad(lambda x: ll.add_rms_norm(x, jnp.zeros(8), WEIGHT, eps=1e-6)[0].sum()))(jnp.zeros(8))
    assert_close(gradient, 1e3 * WEIGHT, 1e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ll.gated_rms_norm(X, OTHER[0], WEIGHT, eps=0), "gate must have shape"),
        (lambda: ll.gated_rms_norm(X, OTHER, WEIGHT, eps=0, activation="relu"), "activation must be"),
        (lambda: ll.gated_rms_norm(X, OTHER, WEIGHT[:4], eps=0), r"weight must have shape \[D\] = \[8\]"),
        (lambda: ll.add_rms_norm(X, OTHER[0], WEIGHT, eps=0), "residual must have shape"),
        (lambda: ll.add_rms_norm(X, OTHER, WEIGHT, eps=-1), "eps must not be negative"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        jax.eval_shape(call)
