"""cuDNN's attention, the default on a GPU, at any size and on any mesh."""

import re

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax import P

import lax_linear as ll
from benchmarks.offline import gpu_devices
from lax_linear import models
from lax_linear._ops import selfcheck
from lax_linear._ops.softmax import cudnn
from tests.sharding.meshes import make_mesh
from tests.support import assert_close, pretend_device, runs_kernel


@pytest.fixture
def gpu_present(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(selfcheck, "unproven_device", lambda target: None)
    monkeypatch.setattr("jax._src.cudnn.fused_attention_stablehlo.check_cudnn_version", lambda: 91000)


def gradients(q, k, v, **options):
    return jax.grad(lambda *x: (ll.softmax_attention(*x, **options).astype(jnp.float32) ** 2).sum(), (0, 1, 2))(q, k, v)


def shaped(*shape, **placement):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, **placement)


@pytest.mark.offline
def test_a_query_too_large_for_cudnn_takes_our_kernel(gpu_present):
    with pretend_device("NVIDIA H100 80GB HBM3"):
        assert not runs_kernel(ll.softmax_attention, *[shaped(1, 2**19, 16, 128)] * 3)
        large = [shaped(1, 2**19 + 2, 16, 128)] * 3
        assert runs_kernel(ll.softmax_attention, *large)
        with pytest.raises(NotImplementedError, match="at most 1,073,741,824 elements"):
            jax.eval_shape(lambda *x: ll.softmax_attention(*x, implementation="cudnn"), *large)


@pytest.mark.offline
@pytest.mark.parametrize(("batch", "loops"), [(2, False), (3, True)])
def test_a_mapped_backward_pass_loops_past_the_limit(gpu_present, batch, loops):
    with pretend_device("NVIDIA H100 80GB HBM3"):
        program = str(jax.make_jaxpr(jax.vmap(gradients))(*[shaped(batch, 1, 2**18, 16, 128)] * 3))
    assert "dot_product_attention_bwd" in program and ("scan[" in program) == loops


def cudnn_calls(mesh, fn, *arguments):
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        lowered = jax.jit(fn).trace(*arguments).lower(lowering_platforms=("cuda",))
        try:
            program = lowered.compile({"xla_gpu_autotune_level": 0}).as_text()
        except jax.errors.JaxRuntimeError as error:
            if "deviceless cuDNN compilation is not enabled" not in str(error):
                raise
            pytest.skip("this JAX compiles cuDNN's calls only on a GPU")
    assert "CustomSPMDPartitioning" not in program
    return re.findall(r'.*custom_call_target="__cudnn\$fmha.*', program)


@pytest.mark.offline
@pytest.mark.parametrize(
    ("q_spec", "kv_spec", "local_q"),
    [(P(None, None, "x"), P(), "4,2,256,128"), (P("x"), P("x"), "1,8,256,128"), (P(None, "x"), P(None, "x"), "")],
    ids=["fewer key heads than devices", "rows", "tokens"],
)
def test_the_gradient_compiles_however_q_and_k_are_sharded(gpu_present, q_spec, kv_spec, local_q):
    mesh = make_mesh("auto", gpu_devices("h100", 4), x=4)
    q, k = (shaped(4, 256, n, 128, sharding=jax.NamedSharding(mesh, spec)) for n, spec in ((8, q_spec), (2, kv_spec)))
    calls = cudnn_calls(mesh, gradients, q, k, k)
    assert any("Backward" in call for call in calls) and all(f"bf16[{local_q}" in call for call in calls)


@pytest.mark.offline
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_layer_with_two_key_heads_compiles_for_four_devices(gpu_present, kind):
    mesh = make_mesh(kind, gpu_devices("h100", 4), x=4)
    options = {"num_heads": 8, "num_kv_heads": 2, "head_dim": 128, "param_dtype": jnp.bfloat16}
    layer = jax.eval_shape(lambda: models.Attention(512, rngs=nnx.Rngs(0), **options))
    shardings = models.parameter_shardings(layer, mesh, tensor="x")
    layer = jax.tree.map(lambda a, sharding: shaped(*a.shape, sharding=sharding), layer, shardings)
    assert cudnn_calls(
        mesh, lambda layer, x: layer(x), layer, shaped(4, 256, 512, sharding=jax.NamedSharding(mesh, P()))
    )


@pytest.mark.gpu
@pytest.mark.parametrize("limit", [2**30, 2**16])
def test_mapped_gradients_are_right_on_either_side_of_the_limit(monkeypatch, limit):
    monkeypatch.setattr(cudnn, "MOST_ELEMENTS", limit)
    jax.clear_caches()
    q, k, v = jax.random.normal(jax.random.key(0), (3, 3, 1, 256, 2, 128), jnp.bfloat16)
    got = jax.vmap(lambda q, k: gradients(q, k, v[0], implementation="cudnn"))(q, k)
    wide = (a.astype(jnp.float32) for a in (q, k, v[0]))
    assert_close(got, jax.vmap(lambda *x: gradients(*x, implementation="reference"), (0, 0, None))(*wide), 2e-2)
