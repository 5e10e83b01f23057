"""Arguments, errors and the choice of implementation."""

import functools
import logging
import subprocess
import sys
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from lax_linear._ops import backends
from lax_linear.pallas_kernels.compat import MOSAIC_SUPPORTED
from lax_linear.pallas_kernels.target import Target
from tests.linear.problems import make_inputs
from tests.support import assert_close, pretend_device, runs_kernel

pytestmark = pytest.mark.quick

X = make_inputs("scalar", True, shape=(1, 6, 2, 4, 8, 5))


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": zeros(6, 2, 8)}, ValueError, r"q must have shape \[B,T,H,K\], got \[6, 2, 8\]"),
        ({"q": "text"}, TypeError, "q must be an array, got str"),
        ({"k": zeros(1, 6, 2, 7)}, ValueError, r"k must have shape .* got \[1, 6, 2, 7\]"),
        ({"v": zeros(1, 6, 3, 5)}, ValueError, "v has 3 heads, which is not a multiple of the 2 heads"),
        ({"v": zeros(1, 6, 4, 5, dtype=np.int32)}, TypeError, "v must be bfloat16, float16 or float32, got int32"),
        ({"g": zeros(1, 6, 2)}, ValueError, r"g must have shape \[HV\] = \[4\] or"),
        ({"g": ll.RawDecay(zeros(1, 6, 4), zeros(2))}, ValueError, "g.a_log must have shape"),
        ({"g": ll.RawDecay(zeros(1, 6, 4, 8), zeros(4), zeros(32))}, ValueError, r"g.dt_bias .* \[HV,K\] = \[4, 8\]"),
        ({"g": ll.RawDecay(zeros(1, 6, 4), zeros(4), lower_bound=5.0)}, ValueError, "lower_bound .* negative"),
        ({"g": zeros(4) + 0.9}, ValueError, "g is a log decay and must not be above 0, got 0.9"),
        ({"beta": zeros(1, 6)}, ValueError, "beta must have shape"),
        ({"initial_state": zeros(1, 4, 5, 8)}, ValueError, r"initial_state .* \[B,HV,K,V\] = \[1, 4, 8, 5\]"),
        ({"scale": zeros(4)}, ValueError, "scale must be a scalar"),
        ({"mask": zeros(6)}, ValueError, "mask must have shape"),
        ({"mask": np.array([[0, 0, 0, 0, 0, -1e9]])}, ValueError, "mask must be boolean or hold only 0 and 1"),
        ({"segment_ids": zeros(1, 6)}, TypeError, "segment_ids must hold integers"),
        ({"segment_ids": zeros(1, 6, dtype=int), "cu_seqlens": [0, 6]}, ValueError, "only one of them"),
        ({"cu_seqlens": [1, 6]}, ValueError, "must start at 0"),
        ({"cu_seqlens": [0, 4, 3]}, ValueError, "must not decrease, got 4 then 3"),
        ({"cu_seqlens": [0, 7]}, ValueError, "must end at or before T = 6"),
        ({"cu_seqlens": [0, 3, 6]}, ValueError, r"initial_state must have shape \[N,HV,K,V\]"),
        ({"implementation": "cuda"}, ValueError, "implementation must be None or one of 'reference', 'xla'"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        ll.linear_attention(**X | change)


@pytest.mark.parametrize("op", [ll.linear_attention, ll.decode, ll.verify])
def test_a_decay_in_place_of_its_log_is_refused_unless_it_may_be_padding(op):
    x, g = jnp.ones((1, 2, 1, 4)), jnp.array([[[-1.0], [0.5]]], jnp.bfloat16)
    call = functools.partial(op, x, x, x, g, **{} if op is ll.linear_attention else {"state": zeros(1, 1, 4, 4)})
    with pytest.raises(ValueError, match=r"got 0.5: pass log\(decay\)"):
        call()
    assert np.isfinite(call(mask=[[1, 0]])[0]).all()


def test_named_forms_need_their_gate_and_beta():
    with pytest.raises(TypeError, match="beta must be an array, got None"):
        ll.kda(X["q"], X["k"], X["v"], X["g"], None)


def test_scale_may_be_traced():
    def call(scale):
        return ll.linear_attention(**X, scale=scale, implementation="reference")[0]

    assert_close(jax.jit(call)(0.5), call(None) * 0.5 * 8**0.5, 1e-6)


def test_the_output_has_the_dtype_of_v():
    def call(x):
        return ll.linear_attention(**x, implementation="xla")

    assert jax.eval_shape(call, X | {"v": X["v"].astype(jnp.bfloat16)})[0].dtype == jnp.bfloat16
    assert jax.eval_shape(call, X | {"q": X["q"].astype(jnp.bfloat16)})[0].dtype == jnp.float32


def choice(caplog, kind, x=X, **options):
    caplog.clear()
    with pretend_device(kind), caplog.at_level(logging.INFO, "lax_linear"):
        kernel = runs_kernel(lambda x: ll.linear_attention(**x, **options), x, name="linear_attention")
    (record,) = caplog.records
    assert kernel == (record.implementation not in ("xla", "reference"))
    return record


def test_the_fastest_implementation_is_chosen_and_logged(caplog):
    assert choice(caplog, "NVIDIA A100-SXM4-80GB").implementation == "triton"
    assert "not mosaic: " in choice(caplog, "NVIDIA H100 80GB HBM3").getMessage()
    wide = make_inputs("scalar", True, shape=(1, 64, 1, 1, 64, 64), dtype="bfloat16")
    assert choice(caplog, "NVIDIA H100 80GB HBM3", wide).implementation == ("mosaic" if MOSAIC_SUPPORTED else "triton")
    on_cpu = choice(caplog, "cpu")
    assert on_cpu.implementation == "xla"
    assert "not triton: a CPU can only interpret it" in on_cpu.getMessage()


@pytest.mark.skipif(not MOSAIC_SUPPORTED, reason="the Mosaic kernels do not support this JAX")
@pytest.mark.parametrize("kind", ["NVIDIA A100-SXM4-80GB", "NVIDIA H100 80GB HBM3"])
def test_mosaic_pads_small_heads_only_where_there_is_no_triton(kind, caplog, monkeypatch):
    x = make_inputs(None, False, shape=(1, 64, 1, 1, 24, 24), dtype="bfloat16")
    triton = backends.kernels("linear_attention", "triton")
    if triton.unavailable(Target("gpu", kind, (8, 0))) is None:
        assert choice(caplog, kind, x).implementation == "triton"
    monkeypatch.setattr(triton, "unavailable", lambda _: "this JAX lacks it")
    assert choice(caplog, kind, x).implementation == "mosaic"


def test_a_gpu_without_a_kernel_warns_once(caplog):
    with pytest.warns(RuntimeWarning, match="Tesla T4 is older than Ampere"):
        assert choice(caplog, "Tesla T4").implementation == "xla"
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        choice(caplog, "Tesla T4")


def test_a_named_implementation_never_falls_back(caplog):
    with pytest.raises(NotImplementedError, match="older than Ampere"):
        choice(caplog, "Tesla T4", implementation="triton")
    with pytest.raises(NotImplementedError, match=r"K = 520 .* at most 512"):
        ll.linear_attention(**make_inputs(None, False, shape=(1, 2, 1, 1, 520, 4)), implementation="triton")


def test_imports_without_flax_or_the_kernel_backends():
    program = """
import sys
for name in ("flax", "jax.experimental.pallas.triton", "jax.experimental.pallas.mosaic_gpu"):
    sys.modules[name] = None
import numpy as np, lax_linear as ll
x = np.ones((1, 2, 1, 4), np.float32)
print(ll.linear_attention(x, x, x)[0][0, 1, 0, 0])
ll.linear_attention(x, x, x, implementation="triton")
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.strip() == "4.0"
    assert "has no Pallas Triton backend" in result.stderr
