"""The Triton kernels at their real tile sizes, and the choice among implementations."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lax_linear as ll
from lax_linear._ops.softmax.visibility import Pattern, describe_visibility
from lax_linear.pallas_kernels.attention import NEVER, Visibility
from lax_linear.pallas_kernels.triton.flash import tuning
from lax_linear.pallas_kernels.triton.flash.block_ranges import find_ranges, read_ranges, visit_blocks
from tests.hybrid import attention_problems, test_latent_attention, test_scans
from tests.hybrid.gradients import assert_matches, check_kernel, widened, with_gradients
from tests.support import assert_same_bits, pretend_device

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("dtype", "length", "channels", "size", "softplus"),
    [
        ("bfloat16", 24, 64, 16, True),
        slow("bfloat16", 136, 64, 16, True),
        slow("float16", 24, 40, 8, True),
        slow("float32", 70, 33, 20, False),
        slow("float32", 1024, 96, 16, True),
    ],
)
def test_selective_scan(dtype, length, channels, size, softplus):
    inputs = test_scans.problem("selective_scan", 2, length, channels=channels, size=size)
    if not softplus:
        inputs |= {name: np.abs(inputs[name]) / 10 for name in ("dt", "dt_bias")}
    narrow = test_scans.PER_TOKEN["selective_scan"]
    check_kernel(ll.selective_scan, inputs, dtype, "selective_scan_backward", narrow, dt_softplus=softplus)


@pytest.mark.slow
@pytest.mark.parametrize("dt", [-12.0, -3.2, 40.0, 1e4])
def test_selective_scan_with_tiny_and_huge_steps(dt):
    inputs = test_scans.problem("selective_scan", 1, 16)
    inputs["dt"] = inputs["dt"] / 10 + np.float32(dt)
    inputs["a"] *= np.float32(min(1, 1 / abs(dt)))
    inputs |= {name: np.zeros_like(inputs[name]) for name in ("d", "initial_state")}
    check_kernel(ll.selective_scan, inputs, "float32", "selective_scan_backward")


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        ("bfloat16", (1, 520, 2, 1, 128, 128), {"window": 260, "sinks": 4, "softcap": 50.0}),
        slow("bfloat16", (1, 256, 2, 2, 192, 128), {"softcap": 500.0}),
        slow("float16", (2, 200, 6, 2, 64, 64), {"window": 1, "sinks": 70, "softcap": 30.0}),
        slow("bfloat16", (1, 130, 2, 2, 256, 256), {}),
        slow("float32", (1, 7, 3, 1, 24, 8), {}),
    ],
)
def test_flash_attention(dtype, shape, options):
    check_kernel(ll.softmax_attention, attention_problems.problem(*shape), dtype, "flash_key_gradients", **options)


@pytest.mark.slow
def test_flash_attention_with_one_program_for_a_whole_group_of_heads(monkeypatch):
    monkeypatch.setattr(tuning, "TUNING", tuning.Tuning(key_gradient_programs=1))
    check_kernel(ll.softmax_attention, attention_problems.problem(1, 33, 6, 2), "bfloat16", "flash_key_gradients")


@pytest.mark.slow
def test_latent_decoding_on_a_long_partly_empty_cache():
    inputs, rows = test_latent_attention.problem(700), np.arange(700)[None]
    inputs |= {name: inputs[name][:, :1] for name in ("q", "q_rope")}
    last = np.array([[650], [40]])
    positions = {"query_positions": last, "key_positions": np.where(rows <= last, rows, -1)}
    check_kernel(ll.latent_attention, inputs, "bfloat16", "flash_forward", **positions)


@jax.jit
def visits(visibility):
    """[2,query blocks,key blocks]: how often blocks of 4 are visited without a mask and with one, in two shares."""
    all_ranges = find_ranges(visibility, 4, 4)

    def row(block):
        counts = jnp.zeros((2, visibility.begin.shape[1] // 4), int)
        for split in range(2):
            ranges = read_ranges(all_ranges, 0, block)
            counts = visit_blocks(ranges, lambda j, n, masked: n.at[int(masked), j].add(1), counts, split=(split, 2))
        return counts

    return jax.lax.map(row, jnp.arange(visibility.time.shape[1] // 4)).swapaxes(0, 1)


def block_visibility(visibility):
    time, begin, end = (np.asarray(a)[0] for a in visibility)
    seen = ((begin <= time[:, None]) & (time[:, None] < end)).reshape(len(time) // 4, 4, -1, 4)
    return seen.any((1, 3)), seen.all((1, 3))


@settings(max_examples=200)
@given(st.lists(st.sampled_from([(NEVER, 0), (0, NEVER), (0, 6), (2, 9), (9, 20), (13, 15)]), min_size=9, max_size=9))
def test_the_ranges_hold_each_visible_block_once(lifetimes):
    begin, end = np.int32(lifetimes).repeat(4, 0).T
    visibility = Visibility(np.arange(-1, 15, dtype=np.int32)[None], begin[None], end[None])
    (unmasked, masked), (some, every) = np.asarray(visits(visibility)), block_visibility(visibility)
    assert (some <= unmasked + masked).all() and (unmasked + masked <= 1).all() and (unmasked <= every).all()


def test_a_window_with_sinks_visits_only_visible_blocks_and_masks_only_its_edges():
    visibility, _ = describe_visibility(Pattern(13, 2, *itertools.repeat(None, 8)), 1, 48, 48)
    some, every = block_visibility(visibility)
    assert_same_bits(tuple(visits(visibility)), (every, some & ~every))


@pytest.mark.parametrize(("length", "chosen"), [(132, "cudnn"), (131, "triton")])
def test_an_odd_length_is_kept_from_cudnn(length, chosen, caplog, monkeypatch):
    x = jax.ShapeDtypeStruct((1, length, 2, 64), jnp.bfloat16)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax.nn, "dot_product_attention", lambda q, *_, **__: q)
    monkeypatch.setattr("lax_linear._ops.selfcheck.objection", lambda *_: None)
    with pretend_device("NVIDIA A100-SXM4-80GB"), caplog.at_level("INFO", "lax_linear"):
        jax.eval_shape(ll.softmax_attention, x, x, x)
    assert [record.implementation for record in caplog.records] == [chosen]


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, 50])
def test_cudnn_takes_the_calls_that_it_can_express(window):
    inputs = {name: x.astype(jnp.bfloat16) for name, x in attention_problems.problem(2, 132, 4, 2, 64, 64).items()}
    fn = functools.partial(ll.softmax_attention, window=window)
    assert "cudnn" in jax.jit(fn).lower(**inputs).as_text()
    want = with_gradients(functools.partial(fn, implementation="reference"), widened(inputs))
    assert_matches(with_gradients(fn, inputs), want, "bfloat16")


@pytest.mark.gpu
def test_two_runs_give_the_same_bits():
    scan = test_scans.problem("selective_scan", 2, 1024, channels=96, size=16)
    attention = attention_problems.problem(2, 1024)
    for fn, inputs in (
        (ll.selective_scan, scan),
        (functools.partial(ll.softmax_attention, window=99, sinks=3), attention),
    ):
        run = jax.jit(functools.partial(with_gradients, fn))
        assert_same_bits(run(inputs), run(inputs))
