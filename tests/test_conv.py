import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lax_linear as ll
from benchmarks.offline import CARDS, GPUS, compile_for, mosaic_usage
from lax_linear.pallas_kernels.triton import conv as kernel
from tests.conftest import ON_GPU
from tests.decoding.problems import MOSAIC_AT_LEISURE, needs_mosaic
from tests.support import BOUNDS, assert_close, pretend_device, runs_kernel

IMPLEMENTATIONS = ["reference", "xla"]
LENGTH, CHANNELS = 12, 3
slow_on_a_cpu = [] if ON_GPU else [pytest.mark.slow]
exhaustive_on_a_cpu = [] if ON_GPU else [pytest.mark.exhaustive]


def convolve_documents(x, weight, bias, states, documents):
    """NumPy in float64. `documents` lists (row, valid tokens, state to read or None, state to write or None)."""
    y, final = np.zeros(x.shape), np.array(states, np.float64)
    for row, tokens, reads, writes in documents:
        inputs = np.concatenate([np.zeros(states.shape[1:]) if reads is None else states[reads], x[row, tokens]])
        for i, token in enumerate(tokens):
            z = (inputs[i : i + len(weight)] * weight).sum(0) + bias
            y[row, token] = z / (1 + np.exp(-z))
        if writes is not None:
            final[writes] = inputs[len(tokens) :]
    return y, final


def draw_case(rng, form, masked, width, length=LENGTH, channels=CHANNELS):
    batch = 1 if form == "cu_seqlens" else 2
    valid = rng.random((batch, length)) < (rng.choice([0, 0.3, 0.7, 0.7, 1]) if masked else 1)
    packing = {"mask": valid.copy()} if masked else {}
    if form == "cu_seqlens":
        ends = packing[form] = np.concatenate([[0], np.sort(rng.integers(0, length + 1, 5))])
        valid[:, ends[-1] :] = False
        documents = [(0, ends[n] + np.flatnonzero(valid[0, ends[n] : ends[n + 1]]), n, n) for n in range(5)]
    else:
        ids = np.zeros((batch, length), int)
        if form == "segment_ids":
            ids = packing[form] = np.cumsum(rng.random(ids.shape) < 0.3, 1) % 2
        documents = []
        for row in range(batch):
            tokens = np.flatnonzero(valid[row])
            pieces = np.split(tokens, 1 + np.flatnonzero(np.diff(ids[row, tokens])))
            documents += [(row, piece, None if n else row, row) for n, piece in enumerate(pieces)]
    shapes = (batch, length, channels), (width, channels), (channels,), (documents[-1][3] + 1, width - 1, channels)
    arrays = [rng.normal(size=shape).astype(np.float32) for shape in shapes]
    arrays[0][~valid] = np.nan
    return arrays, packing, documents


@functools.partial(jax.jit, static_argnums=0)
def outputs_and_gradients(implementation, arrays, packing):
    def run(x, weight, bias, state=None):
        options = {"activation": "silu", "initial_state": state, "implementation": implementation}
        return ll.causal_conv1d(x, weight, bias, **options, **packing)

    outputs, pullback = jax.vjp(run, *arrays)
    return outputs, pullback(jax.tree.map(jnp.cos, outputs))


@pytest.mark.parametrize(
    ("form", "masked", "width"),
    [
        ("rows", False, 4),
        ("rows", True, 2),
        ("segment_ids", False, 4),
        pytest.param("segment_ids", True, 4, marks=pytest.mark.quick),
        ("cu_seqlens", False, 3),
        ("cu_seqlens", True, 4),
        ("cu_seqlens", True, 1),
    ],
)
@settings(max_examples=30)
@given(seed=st.integers(0, 2**16))
def test_packed_and_padded_documents_match_separate_convolutions(form, masked, width, seed):
    arrays, packing, documents = draw_case(np.random.default_rng(seed), form, masked, width)
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        reference, xla = (outputs_and_gradients(name, arrays, packing) for name in IMPLEMENTATIONS)
    assert_close(reference[0], convolve_documents(*arrays, documents), 1e-5)
    assert_close(xla, reference, 1e-5)


@pytest.mark.parametrize(
    ("form", "masked", "width", "length", "channels", "dtype"),
    [
        pytest.param("segment_ids", False, 4, 2 * kernel.TUNING.tokens, 16, "float32", marks=pytest.mark.quick),
        ("cu_seqlens", True, 2, kernel.TUNING.tokens + 3, kernel.TUNING.channels + 3, "float32"),
        pytest.param("rows", False, 1, 1, 3, "float32", marks=slow_on_a_cpu),
        pytest.param("rows", True, kernel.MOST_TAPS, kernel.TUNING.tokens - 1, 3, "float32", marks=slow_on_a_cpu),
        pytest.param("segment_ids", True, 4, 300, 2 * kernel.TUNING.channels, "bfloat16", marks=slow_on_a_cpu),
        pytest.param("cu_seqlens", False, 3, 2, 48, "float16", marks=slow_on_a_cpu),
    ],
)
@given(seed=st.integers(0, 2**16))
def test_the_kernels_match_separate_convolutions(form, masked, width, length, channels, dtype, seed):
    (x, *taps, states), packing, documents = draw_case(
        np.random.default_rng(seed), form, masked, width, length, channels
    )
    x = x.astype(dtype)
    assert runs_kernel(lambda: outputs_and_gradients("triton", [x, *taps], packing), name="causal_conv1d_backward")
    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        got, want = (outputs_and_gradients(name, [x, *taps], packing) for name in ("triton", "reference"))
    assert_close(got[0], convolve_documents(x.astype(np.float32), *taps, 0 * states, documents), BOUNDS[dtype][0])
    assert_close(got[1], want[1], BOUNDS[dtype][1])


@needs_mosaic
@pytest.mark.parametrize(
    ("form", "masked", "continues", "width", "length", "channels", "dtype"),
    [
        pytest.param("segment_ids", False, False, 4, 140, 16, "float32", marks=pytest.mark.quick),
        pytest.param("cu_seqlens", True, True, 3, 67, 131, "float32", marks=slow_on_a_cpu),
        pytest.param("segment_ids", True, True, 4, 300, 1024, "bfloat16", marks=exhaustive_on_a_cpu),
        pytest.param("segment_ids", False, True, 4, 130, 520, "bfloat16", marks=exhaustive_on_a_cpu),
        pytest.param("segment_ids", True, False, 2, 70, 3, "float32", marks=exhaustive_on_a_cpu),
        pytest.param("rows", False, True, 1, 1, 3, "float32", marks=exhaustive_on_a_cpu),
        pytest.param("rows", True, True, kernel.MOST_TAPS, 5, 300, "float32", marks=exhaustive_on_a_cpu),
        pytest.param("rows", False, False, kernel.MOST_TAPS, 200, 777, "bfloat16", marks=exhaustive_on_a_cpu),
        pytest.param("cu_seqlens", False, False, 3, 2, 48, "float16", marks=exhaustive_on_a_cpu),
    ],
)
@jax.numpy_rank_promotion("raise")
@jax.numpy_dtype_promotion("strict")
def test_the_mosaic_kernels_match_separate_convolutions(form, masked, continues, width, length, channels, dtype):
    random = np.random.default_rng(0)
    for _ in range(8):
        (x, *taps, states), packing, documents = draw_case(random, form, masked, width, length, channels)
        arrays = [x.astype(dtype), *taps, states][: 3 + continues]
        got, want = (outputs_and_gradients(name, arrays, packing) for name in ("mosaic", "reference"))
        exact = convolve_documents(arrays[0].astype(np.float32), *taps, continues * states, documents)
        assert_close(got[0], exact, BOUNDS[dtype][0])
        assert_close(got[1], want[1], BOUNDS[dtype][1])
    assert runs_kernel(lambda: outputs_and_gradients("mosaic", arrays, packing), name="causal_conv1d_backward")


@pytest.mark.parametrize("implementation", ["xla", "triton", MOSAIC_AT_LEISURE])
def test_nan_stays_in_its_document(implementation):
    x = np.where(np.arange(9) // 3 == 1, np.nan, 1).astype(np.float32).reshape(1, 9, 1)
    options = {"activation": "silu", "segment_ids": np.arange(9)[None] // 3, "implementation": implementation}
    y, pullback = jax.vjp(lambda x: ll.causal_conv1d(x, np.ones((4, 1), np.float32), **options)[0], x)
    np.testing.assert_array_equal(np.isnan([y, *pullback(y)]), np.isnan([x, x]))


def test_a_gpu_trains_on_the_kernels_and_continues_a_few_tokens_on_xla():
    x, weight, state = np.ones((1, 5, 3)), np.ones((4, 3)), np.ones((1, 3, 3))
    with pretend_device("NVIDIA A30"), warnings.catch_warnings(action="error", category=RuntimeWarning):
        assert runs_kernel(lambda: ll.causal_conv1d(x, weight), name="causal_conv1d_forward")
        assert not runs_kernel(lambda: ll.causal_conv1d(x, weight, initial_state=state))
    with pytest.raises(NotImplementedError, match="it takes no initial_state"):
        ll.causal_conv1d(x, weight, initial_state=state, implementation="triton")
    with pytest.raises(NotImplementedError, match="W = 9 is above 8"):
        ll.causal_conv1d(x, np.ones((9, 3)), implementation="triton")


@needs_mosaic
def test_a_gpu_continues_many_tokens_on_mosaic_and_keeps_forward_mode():
    x, weight, state = np.ones((1, 64, 3), np.float32), np.ones((4, 3)), np.ones((1, 3, 3))
    run = functools.partial(ll.causal_conv1d, weight=weight, initial_state=state)
    with pretend_device("NVIDIA A30"):
        assert runs_kernel(run, x, name="causal_conv1d_forward")
        assert not runs_kernel(lambda x: jax.jvp(run, (x,), (x,)), x)


@pytest.mark.offline
@pytest.mark.parametrize(
    "gpu", [pytest.param(name, marks=[pytest.mark.exhaustive] * (name != "a100")) for name in CARDS]
)
def test_the_mosaic_kernels_compile_without_spills(gpu):
    x, ids = jax.ShapeDtypeStruct((4, 4096, 2048), jnp.float16), jax.ShapeDtypeStruct((4, 4096), jnp.int32)
    arrays = [x, np.ones((4, 2048), np.float32), np.ones(2048, np.float32)]
    usage = mosaic_usage(gpu, functools.partial(outputs_and_gradients, "mosaic"), arrays, {"segment_ids": ids})
    assert [each.spilled_bytes for each in usage.values()] == [0, 0]


@pytest.mark.offline
@pytest.mark.parametrize(("gpu", "channels"), list(zip(GPUS, (100, 1536, 2048), strict=True)))
def test_the_kernels_compile(gpu, channels):
    x, ids = jax.ShapeDtypeStruct((4, 4096, channels), jnp.bfloat16), jax.ShapeDtypeStruct((4, 4096), jnp.int32)
    arrays = [x, np.ones((4, channels), np.float32), np.ones(channels, np.float32)]
    program = compile_for(gpu, functools.partial(outputs_and_gradients, None), arrays, {"segment_ids": ids}).as_text()
    assert "causal_conv1d_forward" in program and "causal_conv1d_backward" in program


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_pieces_shorter_than_the_window_continue_from_the_state(implementation):
    (x, weight, *_), _, _ = draw_case(np.random.default_rng(0), "rows", False, 4)
    run = functools.partial(ll.causal_conv1d, weight=weight, implementation=implementation)
    state, pieces = None, []
    for piece in np.split(x, [1, 1, 3, 4], 1):
        y, state = run(piece, initial_state=state)
        pieces.append(y)
    assert_close((np.concatenate(pieces, 1), state), run(x), 1e-6)


def test_a_masked_single_token_leaves_the_state_alone():
    state = np.arange(4, dtype=np.float32).reshape(2, 2, 1)
    y, after = ll.causal_conv1d(np.full((2, 1, 1), 9.0), np.ones((3, 1)), initial_state=state, mask=[[0], [1]])
    assert y.ravel().tolist() == [0, 14]
    assert after[..., 0].tolist() == [[0, 1], [3, 9]]


def test_bfloat16_inputs_accumulate_in_float32_and_the_state_keeps_its_dtype():
    x, weight = jnp.array([[[256.0], [1.0], [-256.0]]], jnp.bfloat16), jnp.ones((3, 1))
    y, state = ll.causal_conv1d(x, weight)
    assert (y.dtype, state.dtype, float(y[0, 2, 0])) == (jnp.bfloat16, jnp.bfloat16, 1.0)
    assert ll.causal_conv1d(x, weight, initial_state=jnp.zeros((1, 2, 1)))[1].dtype == jnp.float32


def test_packed_training_needs_no_gather_or_sort():
    def loss(x, weight, ids):
        return ll.causal_conv1d(x, weight, segment_ids=ids, implementation="xla")[0].sum()

    program = str(jax.make_jaxpr(jax.grad(loss, (0, 1)))(np.ones((2, 8, 3)), np.ones((4, 3)), np.ones((2, 8), int)))
    assert not any(name in program for name in ("gather", "scatter", "sort"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": np.ones((5, 3))}, r"x must have shape \[B,T,C\]"),
        ({"weight": np.ones((3, 4))}, r"weight must have shape \[W,C\]"),
        ({"weight": np.ones((0, 3))}, r"weight must have shape \[W,C\]"),
        ({"bias": np.ones(4)}, r"bias must have shape \[C\] = \[3\]"),
        ({"activation": "relu"}, "activation must be None or 'silu'"),
        ({"initial_state": np.ones((1, 4, 3))}, r"initial_state must have shape \[B,W−1,C\] = \[1, 3, 3\]"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        ll.causal_conv1d(**{"x": np.ones((1, 5, 3)), "weight": np.ones((4, 3))} | change)
