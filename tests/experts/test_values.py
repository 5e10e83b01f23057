import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lax_linear._ops.grouped import product, routing
from lax_linear._ops.grouped.choice import best_experts
from lax_linear._ops.quantized import BLOCK, block_scaled_matmul, quantized, widened
from tests.experts.problems import every_expert, layer, problem, truth, with_gradients
from tests.linear.problems import skip_without_mosaic
from tests.support import BOUNDS, assert_close, assert_same_bits, pretend_device, runs_kernel

slow, gpu = pytest.mark.slow, pytest.mark.gpu


def check(p, implementation):
    got = jax.jit(with_gradients(layer(implementation)))(p)
    for a, b, bound in zip(got, truth(p), BOUNDS[p.x.dtype.name], strict=True):
        assert_close(a, b, bound)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((13, 6, 2, 5, 3), {}),
        ((13, 6, 3, 5, 3), {"routing": "skewed", "layers": 2, "gated": False}),
        ((1, 6, 2, 5, 3), {}),
        ((3, 2, 2, 128, 128), {"fp8": True}),
    ],
)
def test_the_xla_path_gives_the_plain_formula(shape, options, monkeypatch):
    monkeypatch.setattr(product, "_WEIGHTS_AT_ONCE", 60)
    check(problem(*shape, dtype="float32", **options), "xla")


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        pytest.param((11, 4, 2, 64, 64), {"routing": "skewed", "layers": 2}, marks=slow),
        pytest.param((70, 2, 2, 64, 64), {"gated": False}, marks=pytest.mark.exhaustive),
        pytest.param((1, 3, 2, 128, 128), {"fp8": True, "gated": False}, marks=slow),
        *(
            pytest.param((tokens, 32, 4, 448, 192), {"routing": routing, "layers": 2}, marks=gpu)
            for tokens in (1, 7, 100, 200, 500, 3000)
            for routing in ("even", "skewed")
        ),
        *(pytest.param((n, 16, 4, 640, 384), {"fp8": True, "layers": 2}, marks=gpu) for n in (1, 60, 100, 200, 1500)),
        pytest.param((700, 8, 2, 128, 128), {"gated": False, "fp8": True}, marks=gpu),
        pytest.param((700, 8, 2, 64, 64), {"gated": False, "dtype": "float16"}, marks=gpu),
    ],
)
def test_the_kernels_give_the_plain_formula(shape, options):
    skip_without_mosaic("tensor_cores")
    p = problem(*shape, **options)
    assert runs_kernel(layer("mosaic"), p, name="grouped_matmul")
    assert runs_kernel(with_gradients(layer("mosaic")), p, name="grouped_matrix_gradients") != ("fp8" in options)
    check(p, "mosaic")


@pytest.mark.parametrize(
    "shape",
    [pytest.param((3, 384, 128), marks=slow), *(pytest.param((n, 1664, 896), marks=gpu) for n in (1, 9, 64, 300))],
)
def test_the_fp8_kernel_gives_the_widened_product(shape):
    skip_without_mosaic("tensor_cores")
    (count, depth, width), random = shape, np.random.default_rng(0)
    factors = np.exp(random.uniform(-9, -6, (depth // 128, width // 128))).repeat(128, 0).repeat(128, 1)
    matrix = quantized(jnp.asarray(random.standard_normal((depth, width)) * factors, jnp.float32))
    x = jnp.asarray(random.standard_normal((count, depth)), jnp.bfloat16)

    def both(product):
        y, vjp = jax.vjp(product, x)
        return y, vjp(jnp.ones_like(y))

    def kernel(x):
        return block_scaled_matmul(x, *matrix, implementation="mosaic")

    assert runs_kernel(kernel, x, name="fp8_matmul")
    assert_close(both(kernel), both(lambda x: x @ widened(*matrix, BLOCK, jnp.float32)), 5e-3)


@gpu
def test_every_fp8_number_is_widened_exactly():
    skip_without_mosaic("tensor_cores")
    codes = np.arange(128 * 256).reshape(128, 256) * 37 % 257 % 256
    values = np.where(codes % 128 == 127, 0, codes).astype(np.uint8).view(jnp.float8_e4m3fn)  # all but NaN
    got = block_scaled_matmul(jnp.eye(128, dtype=jnp.bfloat16), values, jnp.full((1, 2), 0.25), implementation="mosaic")
    assert_same_bits(got, values.astype(np.float32) / 4)


@gpu
def test_the_kernels_repeat_their_bits_on_a_full_gpu():
    skip_without_mosaic("tensor_cores")
    p, run = problem(4096, 64, 4, 1024, 256), jax.jit(with_gradients(layer("mosaic")))
    same = jax.jit(lambda a, b: jnp.stack(jax.tree.leaves(jax.tree.map(jnp.array_equal, a, b))).all())
    first = run(p)
    assert all(same(run(p), first) for _ in range(30))


@pytest.mark.parametrize("implementation", ["xla", pytest.param("mosaic", marks=gpu)])
def test_a_nan_token_spoils_no_other_and_vmap_works(implementation):
    p = problem(9, 4, 2, 64, 64)
    clean, spoiled = jax.vmap(lambda x: layer(implementation)(p._replace(x=x)))(
        jnp.stack([p.x, p.x.at[0].set(jnp.nan)])
    )
    assert_close(clean, every_expert(p), 1e-2)
    assert_same_bits(spoiled[1:], clean[1:])
    assert jnp.isnan(spoiled[0]).all()


def test_the_xla_path_has_a_forward_mode():
    p = problem(7, 3, 2, 5, 3, dtype="float32")
    got, want = (jax.jvp(lambda x, f=f: f(p._replace(x=x)), (p.x,), (p.x,)) for f in (layer("xla"), every_expert))
    assert_close(got, want, 5e-5)


def test_ragged_dot_runs_on_a_tpu_and_gives_the_same():
    p = problem(9, 4, 2, 5, 3, dtype="float32", routing="skewed", layers=2)
    device = jax.sharding.AbstractDevice("TPU v5", None, "tpu")
    mesh = jax.sharding.AbstractMesh((1,), ("device",), (jax.sharding.AxisType.Auto,), abstract_device=device)
    with jax.sharding.use_abstract_mesh(mesh):
        assert "ragged_dot" in str(jax.make_jaxpr(layer(None))(p))
    with pretend_device("cpu"):
        assert "ragged_dot" not in str(jax.make_jaxpr(layer(None))(p))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(product, "current_target", lambda: type("Target", (), {"platform": "tpu"}))
        check(p, "reference")


@pytest.mark.parametrize("tokens", [2, 64, 1000])
def test_padding_at_most_doubles_the_rows_on_the_xla_path(tokens):
    chosen = jax.ShapeDtypeStruct((tokens, 2), jnp.int32)
    tile = product.tile_size(2 * tokens, 64, "xla")
    assert jax.eval_shape(lambda chosen: routing.plan_routes(chosen, 64, tile), chosen).choices.size <= 4 * tokens


def test_working_memory_follows_the_tokens_and_not_the_experts():
    def temporary_bytes(experts):
        p = jax.eval_shape(lambda: problem(64, 8, 8, 8, 4, dtype="float32"))
        p = p._replace(x=jax.ShapeDtypeStruct((64, 2048), jnp.float32))
        up, down = (jax.ShapeDtypeStruct((1, experts, *shape), jnp.float32) for shape in ((2048, 1024), (512, 2048)))
        p = p._replace(up=p.up._replace(values=up), down=p.down._replace(values=down))
        return jax.jit(layer("xla")).lower(p).compile().memory_analysis().temp_size_in_bytes

    assert temporary_bytes(512) < 1.2 * temporary_bytes(64) < 2e8


@pytest.mark.parametrize("tokens", [5, 1100])
def test_the_best_experts_are_top_ks_through_ties_and_nan(tokens):
    merits = np.random.default_rng(0).integers(1, 9, (tokens, 64)).astype(np.float32)
    merits[0], merits[1, 2:], merits[2, 7] = np.nan, -np.inf, np.nan
    chosen, picks = best_experts(jnp.asarray(merits), 6)
    assert_same_bits((chosen, picks), (jax.lax.top_k(merits, 6)[1], jax.nn.one_hot(chosen, 64)))
