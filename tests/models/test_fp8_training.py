"""`fp8=True`: which products it rounds, and what it must leave alone."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from benchmarks.offline import compile_for
from lax_linear import models
from lax_linear._ops import fp8
from lax_linear.cli import main
from lax_linear.cli.corpus import Batch
from lax_linear.cli.metrics import Metrics
from lax_linear.cli.training import losses
from lax_linear.models import parameters
from tests.linear.problems import skip_without_mosaic
from tests.models.support import GDN, HIDDEN, KDA, extend, forward, small_config, small_model, token_ids
from tests.models.test_layer_laws import MIXERS
from tests.sharding.meshes import make_mesh
from tests.support import assert_close, assert_same_bits, live_equations, relative_error, runs_kernel
from tests.training.support import recorded, streamed_run

E4M3, E5M2 = jnp.float8_e4m3fn, jnp.float8_e5m2
X, W, DY = (np.random.default_rng(n).normal(size=s).astype("f") for n, s in enumerate([(24, 32), (32, 16), (24, 16)]))
IDS = token_ids(4, 12)  # more tokens than channels, so that kernels are cut into their parts
ONE_LAYER = small_config(num_layers=1)


@jax.jit
def products(x, kernel, dy):
    (y,), pull_back = jax.vjp(lambda x, kernel: fp8.fp8_products(x, [kernel]), x, kernel)
    return y, *pull_back([dy])


def rounded(a, dtype):
    scale = 2.0 ** np.ceil(np.log2(np.abs(a).max() / float(jnp.finfo(dtype).max)))
    return (a / scale).astype(dtype).astype(np.float64) * scale


def loss(model):
    return jnp.mean(model(IDS) ** 2)


def fp8_dots(function, *arguments):
    """The shape of each FP8 product's second operand."""
    dots = (e for e in live_equations(jax.make_jaxpr(function)(*arguments)) if e.primitive.name == "dot_general")
    return sorted(e.invars[1].aval.shape for e in dots if e.invars[1].aval.dtype.itemsize == 1)


@pytest.mark.parametrize(("x", "w", "dy"), [(1, 1, 1), (1e12, 1e-9, 1e-15), (3e-7, 500, 7e6)])
def test_products_are_those_of_the_rounded_operands_at_any_scale(x, w, dy):
    a, b, d = rounded(x * X, E4M3), rounded(w * W, E4M3), rounded(dy * DY, E5M2)
    for got, want in zip(products(x * X, w * W, dy * DY), (a @ b, d @ b.T, a.T @ d), strict=True):
        assert relative_error(got, want) < 1e-3  # Tensor cores add in 14 bits.


def test_several_kernels_share_an_input_and_a_checkpoint_may_keep_everything():
    call = jax.checkpoint(fp8.fp8_products, policy=jax.checkpoint_policies.everything_saveable)
    x = X * (440 / np.abs(X).max())  # at the top of E4M3's range
    dx, (first, second) = jax.jit(lambda *a: jax.vjp(call, *a)[1]([DY, 2 * DY]))(x, [W, 4 * W])
    assert_close((dx / 9, first, second / 2), (*products(x, W, DY)[1:], first), 1e-3)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_products_keep_their_dtype_and_do_not_overflow(dtype):
    got = products(*(a.astype(jnp.dtype(dtype)) for a in (X, W, DY)))
    assert {a.dtype.name for a in got} == {dtype}
    assert_close(got, (X @ W, DY @ W.T, X.T @ DY), 0.08)


@pytest.mark.parametrize(
    ("dtype", "shape"), [("bfloat16", (256, 128)), ("float16", (16, 144)), ("float32", (176, 32))], ids=str
)
def test_mosaic_rounds_a_gradient_both_ways_to_the_same_bits(dtype, shape):
    skip_without_mosaic()
    random = np.random.default_rng(0)
    dy = (random.normal(size=shape) * 2.0 ** random.integers(-36, 3, shape)).astype(jnp.dtype(dtype))
    dy[3, 5], dy[9, 2] = np.nan, -np.inf
    rounding = jax.jit(fp8.rounded_gradient, static_argnums=1)
    assert runs_kernel(lambda dy: rounding(dy, "mosaic"), dy, name="fp8_rounding")
    assert_same_bits(rounding(dy, "mosaic"), rounding(np.where(np.isfinite(dy), dy, dy[3, 5]), "xla"))


def test_zeros_give_zeros_and_a_bad_row_spoils_only_itself():
    assert not any(a.any() for a in products(0 * X, W, 0 * DY))
    bad = X.copy()
    bad[0, 0], bad[1, 0] = np.nan, np.inf
    y = np.asarray(products(bad, W, DY)[0])
    assert np.isnan(y[:2]).all()
    assert_same_bits(y[2:], np.asarray(products(X, W, DY)[0])[2:])


@pytest.mark.parametrize(
    ("mixer", "mlp", "shapes"),
    [
        (GDN, None, [(8, HIDDEN), *[(HIDDEN, 8)] * 4]),  # out; q, k, v and the output's gate
        (KDA, None, [(HIDDEN, 16)] * 3 + [(HIDDEN, 32), (32, HIDDEN)]),
        (MIXERS["mamba"], None, [(12, HIDDEN), (HIDDEN, 24)]),
        (MIXERS["mamba2"], None, [(HIDDEN, HIDDEN), (HIDDEN, 56)]),
        (
            MIXERS["lti"],
            models.MoEConfig(num_experts=3, intermediate_size=4, shared_size=5, shared_gate=True),
            [(5, HIDDEN), (6, HIDDEN), (HIDDEN, 6), (HIDDEN, 10)],
        ),
    ],
    ids=["gdn", "kda", "mamba", "mamba2", "experts"],
)
def test_decays_step_sizes_beta_routers_and_the_head_keep_their_precision(mixer, mlp, shapes):
    model = small_model(small_config(mixer, 1, mlps=mlp), fp8=True)
    assert fp8_dots(lambda model: model(IDS), model) == shapes


@functools.cache
def gradients(**options):
    """On a CPU, where the default precision is the full one."""
    model = jax.device_put(small_model(ONE_LAYER, **options, implementation="xla"), jax.devices("cpu")[0])
    return jax.tree.leaves(jax.jit(jax.value_and_grad(loss))(model))


def test_gradients_differ_by_the_rounding_alone(monkeypatch):
    assert min(map(relative_error, gradients(fp8=True)[1:], gradients()[1:])) > 1e-3
    monkeypatch.setattr(parameters, "fp8_products", lambda x, kernels, _: [jnp.dot(x, kernel) for kernel in kernels])
    assert_close(gradients.__wrapped__(fp8=True), gradients(), 1e-4)


@pytest.mark.parametrize("remat", ["elementwise", pytest.param(True, marks=pytest.mark.exhaustive)])
def test_remat_changes_no_gradient(remat):
    assert_close(gradients(fp8=True, remat=remat), gradients(fp8=True), 1e-4)


def test_elementwise_remat_repeats_no_product():
    plain, light = (fp8_dots(jax.grad(loss), small_model(fp8=True, remat=remat)) for remat in (False, "elementwise"))
    assert plain and light == plain


def test_generating_and_saving_ignore_it_and_new_models_keep_it(tmp_path):
    model = small_model(ONE_LAYER, fp8=True)
    assert fp8_dots(forward, model, IDS) and not fp8_dots(extend, model, IDS, model.init_cache(4))
    models.save_pretrained(model, tmp_path)
    assert not models.load_pretrained(tmp_path).fp8
    tuned = models.add_lora(models.load_pretrained(tmp_path, fp8=True), 2, rngs=nnx.Rngs(0))
    converted = jax.eval_shape(lambda model: models.convert(model, ONE_LAYER, rngs=nnx.Rngs(0)), model)
    assert all(fp8_dots(forward, other, IDS) for other in (tuned, converted, model.unstacked()))
    with pytest.raises(TypeError, match="fp8 must be True or False, got 'no'"):
        small_model(fp8="no")


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "sequence"), [("auto", 1), ("explicit", 1), ("auto", 2)])
def test_a_mesh_changes_no_gradient(kind, sequence):
    model, everywhere = small_model(ONE_LAYER, fp8=True, implementation="xla"), np.ones(IDS.shape, bool)
    batch = Batch(IDS, IDS[::-1], 0 * IDS, everywhere)
    step = jax.jit(jax.value_and_grad(loss if sequence == 1 else lambda model: losses(model, batch, True)[0]))
    with jax.default_device(jax.devices("cpu")[0]):
        model = jax.device_get(model)
        want = jax.tree.leaves(step(model))
        with jax.set_mesh(make_mesh(kind, data=2, sequence=sequence, model=2 // sequence)):
            got = jax.tree.leaves(step(models.shard(model, fsdp="data", tensor="model")))
    assert_close(got, want, 2e-2)  # Another order of additions can tip a rounding.


@pytest.mark.exhaustive
def test_the_command_accumulates_and_resumes_in_fp8_only(tmp_path, monkeypatch, capsys):
    command, write = [*streamed_run(tmp_path), "--micro-batches", "2", "--resume"], Metrics.write

    def full_at_step_6(self, step, values):
        if step == 6:
            raise OSError("the disk is full")
        write(self, step, values)

    with monkeypatch.context() as patch:
        patch.setattr(Metrics, "write", full_at_step_6)
        assert main([*command, "--fp8"]) != 0
    assert main(command) != 0 and "has --fp8" in capsys.readouterr().err
    assert main([*command, "--fp8"]) == 0 and "resuming after step 4" in capsys.readouterr().out
    assert main([*command, "--fp8", "--out", str(tmp_path / "whole")]) == 0
    assert main([*command, "--out", str(tmp_path / "plain")]) == 0
    resumed, whole, plain = (recorded(tmp_path / name, "loss") for name in ("out", "whole", "plain"))
    np.testing.assert_array_equal(resumed, whole)
    assert 0 < relative_error(whole, plain) < 1e-2


@pytest.mark.offline
def test_an_h100_runs_all_three_products_in_fp8():
    shapes = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(1024, 512), (512, 256), (1024, 256)])
    program = compile_for("h100", products, *shapes, xla_gpu_enable_triton_gemm=False).as_text()
    calls = sorted(re.findall(r'custom_call_target="(.*?)"', program))
    assert calls == [*["__cublas$lt$matmul$f8"] * 3, "mosaic_gpu_v2"]
