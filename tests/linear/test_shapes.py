"""The rest of the gate table, and sizes that are awkward or very large."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lax_linear as ll
from lax_linear.pallas_kernels import split_sequence
from lax_linear.pallas_kernels.mosaic.tiles.generation import on_hopper
from tests.linear.problems import (
    CHUNKED,
    IMPLEMENTATIONS,
    ON_GPU,
    OPS,
    check,
    equations,
    make_inputs,
    poisoned,
    skip_without_mosaic,
)
from tests.support import BOUNDS, assert_close, runs_kernel

slow, quick = pytest.mark.slow, pytest.mark.quick


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize(
    ("gate", "delta", "dtype", "shape"),
    [
        pytest.param(None, True, "float16", (2, 64, 3, 6, 24, 40), marks=quick),
        pytest.param("raw_bounded_channel", True, "bfloat16", (1, 70, 1, 3, 96, 192), marks=quick),
        ("fixed", False, "bfloat16", (1, 128, 2, 2, 128, 128)),
        pytest.param(None, False, "float32", (3, 1, 24, 24, 1, 3), marks=slow),
        pytest.param("fixed", True, "bfloat16", (1, 65, 1, 1, 192, 24), marks=slow),
        pytest.param("scalar", True, "bfloat16", (1, 130, 1, 1, 192, 64), marks=[] if ON_GPU else slow),
        pytest.param("raw_bounded_scalar", False, "float32", (1, 63, 1, 2, 40, 72), marks=slow),
        pytest.param("raw_channel", False, "float16", (1, 65, 1, 1, 24, 8), marks=slow),
        pytest.param("scalar", True, "bfloat16", (1, 130, 1, 1, 512, 512), marks=pytest.mark.exhaustive),
        pytest.param("channel", True, "bfloat16", (1, 130, 1, 1, 256, 512), marks=slow),
    ],
)
def test_gate_kinds_and_awkward_sizes(implementation, gate, delta, dtype, shape):
    check(implementation, make_inputs(gate, delta, shape=shape, dtype=dtype), qk_l2norm=delta)


@slow
@pytest.mark.parametrize("implementation", CHUNKED)
@settings(max_examples=4)
@given(
    op=st.sampled_from(list(OPS)),
    sizes=st.tuples(*(st.integers(1, most) for most in (3, 150, 2, 3, 80, 80))),
    dtype=st.sampled_from(["float32", "bfloat16"]),
)
def test_random_shapes(implementation, op, sizes, dtype):
    batch, length, heads, group, key_dim, value_dim = sizes
    shape = (batch, length + 7, heads, heads * group, key_dim + 7, value_dim)
    check(implementation, make_inputs(*OPS[op], shape=shape, dtype=dtype))


@pytest.mark.parametrize(
    ("gate", "delta", "shape", "options"),
    [
        pytest.param("raw_bounded_channel", True, (1, 128, 1, 2, 128, 128), {"qk_l2norm": True}, marks=quick),
        ("fixed", False, (1, 70, 1, 2, 128, 64), {"qk_l2norm": True}),
        pytest.param(
            None, True, (1, 128, 1, 1, 128, 128), {"cu_seqlens": np.array([0, 65])}, marks=[] if ON_GPU else slow
        ),
        pytest.param("raw_scalar", True, (2, 1, 2, 4, 64, 128), {}, marks=pytest.mark.many_launches),
        pytest.param("raw_channel", False, (1, 65, 3, 3, 64, 128), {}, marks=pytest.mark.many_launches),
        pytest.param("raw_scalar", True, (1, 40, 1, 2, 64, 256), {}, marks=[] if ON_GPU else slow),
        pytest.param("raw_channel", False, (2, 65, 1, 1, 128, 512), {}, marks=pytest.mark.many_launches),
    ],
)
def test_mosaic_with_each_count_of_tiles(gate, delta, shape, options):
    check("mosaic", make_inputs(gate, delta, shape=shape, dtype="bfloat16"), **options)


@pytest.mark.parametrize(
    ("implementation", "op"),
    [
        ("triton", "gdn"),
        pytest.param("triton", "gla", marks=slow),
        *(pytest.param("mosaic", op, marks=[] if ON_GPU else pytest.mark.exhaustive) for op in OPS),
    ],
)
def test_a_long_row_is_scanned_in_pieces_that_join_exactly(implementation, op):
    size, dtype = ((128, 64), "bfloat16") if implementation == "mosaic" else ((24, 16), "float32")
    x = make_inputs(*OPS[op], shape=(1, 4200, 1, 1, *size), dtype=dtype)
    # Slow forgetting, so that every piece's state matters to the last.
    x |= {name: x[name] / 200 for name in ("g", "beta") if name in x}
    check(implementation, x, segment_ids=(np.arange(4200) > 3000)[None].astype(int))
    program = str(jax.make_jaxpr(lambda x: ll.linear_attention(**x, implementation=implementation))(x))
    assert len(re.findall("name=linear_attention_(?:streamed_)?(?:fwd_state|piece_maps)", program)) > 1


@pytest.mark.gpu
@pytest.mark.parametrize("op", ["gdn", "kda"])
def test_pieces_that_fill_the_gpu_join_exactly(op, monkeypatch):
    """Each block then holds both tiles of values, which takes the most shared memory."""
    monkeypatch.setattr(split_sequence, "TUNING", split_sequence.Tuning(least_chunks=1))
    jax.clear_caches()
    x = make_inputs(*OPS[op], shape=(1, 512, 1, 16, 128, 128), dtype="bfloat16")
    x |= {name: x[name] / 20 for name in ("g", "beta")}
    check("mosaic", x)
    jax.clear_caches()


@pytest.mark.parametrize(
    ("gate", "delta", "least_chunks", "launches", "packing"),
    [
        pytest.param("raw_scalar", True, 5, 4, {}, id="gdn in halves", marks=[] if ON_GPU else slow),
        *(
            pytest.param(*case, marks=[] if ON_GPU else pytest.mark.exhaustive)
            for case in (
                ("scalar", False, 5, 3, {"segment_ids": (np.arange(260) > 200)[None].astype(int)}),
                ("scalar", True, 5, 4, {"segment_ids": (np.arange(260) > 200)[None].astype(int)}),
                ("channel", False, 5, 5, {}),
                ("raw_channel", True, 2, 5, {"cu_seqlens": np.array([0, 30, 260])}),
                ("raw_scalar", True, 1, 7, {"cu_seqlens": np.array([0, 250])}),
                ("channel", False, 1, 8, {"cu_seqlens": np.array([0, 130])}),
            )
        ),
    ],
)
def test_mosaic_spreads_few_scans_over_more_blocks(monkeypatch, gate, delta, least_chunks, launches, packing):
    monkeypatch.setattr(split_sequence, "TUNING", split_sequence.Tuning(least_chunks=least_chunks))
    jax.clear_caches()
    states = len(packing.get("cu_seqlens", "01")) - 1
    x = make_inputs(gate, delta, shape=(1, 260, 1, 1, 64, 128), dtype="bfloat16", states=states)
    x |= {name: x[name] / 20 for name in ("g", "beta") if isinstance(x.get(name), np.ndarray)}
    check("mosaic", x, **packing)
    gradient = jax.grad(lambda x: ll.linear_attention(**x, **packing, implementation="mosaic")[1].sum())
    counted = sum(e.primitive.name == "mpmd_map" for e in equations(jax.make_jaxpr(gradient)(x)))
    assert counted == launches or not on_hopper()  # Other GPUs have passes of their own.
    jax.clear_caches()


@pytest.mark.parametrize(
    ("shape", "packing", "one_pass"),
    [
        ((8, 4096, 16, 16, 128, 128), {}, True),
        ((1, 100, 1, 2, 128, 128), {"mask": np.arange(100)[None] > 5}, True),
        ((1, 4096, 32, 32, 128, 128), {}, False),
        ((1, 100, 1, 1, 128, 128), {"cu_seqlens": np.array([0, 5, 100])}, False),
    ],
)
def test_mosaic_takes_a_gate_per_channel_in_one_pass_unless_a_few_scans_are_long(shape, packing, one_pass):
    skip_without_mosaic()
    q, v = (jax.ShapeDtypeStruct((*shape[:2], heads, 128), jnp.bfloat16) for heads in shape[2:4])
    program = jax.make_jaxpr(lambda q, v: ll.gla(q, q, v, v, **packing, implementation="mosaic"))(q, v)
    names = set(re.findall(r"name=linear_attention_(fwd\w+)", str(program)))
    assert names == ({"fwd_one_pass"} if one_pass else {"fwd_intra", "fwd_state"})


@pytest.mark.parametrize("op", ["kda", "gla"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.many_launches
def test_mosaic_in_one_pass_whatever_each_tile_of_keys_forgets(op, dtype):
    x = make_inputs(*OPS[op], shape=(1, 150, 1, 1, 128, 128), dtype="bfloat16")
    x["g"][..., 3] -= 20  # so that only the first tile takes several rounds
    mask = np.arange(150)[None] % 7 > 0
    x = poisoned(x | {"g": x["g"].astype(jnp.dtype(dtype))}, mask)
    check("mosaic", x, qk_l2norm=True, mask=mask, segment_ids=np.arange(150)[None] // 80)


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_no_tokens_leave_the_state_alone(implementation):
    x = make_inputs("channel", True, shape=(1, 0, 1, 2, 8, 4))
    for packing in ({}, {"segment_ids": np.zeros((1, 0), int)}, {"cu_seqlens": [0, 0]}):
        o, state = ll.linear_attention(**x, **packing, implementation=implementation)
        assert o.shape == (1, 0, 2, 4)
        np.testing.assert_array_equal(state, x["initial_state"])


def test_beta_per_value_channel_runs_on_the_reference_only():
    x = make_inputs("channel", True, shape=(1, 9, 1, 2, 8, 4))
    x["beta"] = np.random.default_rng(0).random((1, 9, 2, 4), np.float32)
    check(None, x)
    for implementation in CHUNKED:
        with pytest.raises(NotImplementedError, match="beta per value channel"):
            ll.linear_attention(**x, implementation=implementation)


@pytest.mark.parametrize("implementation", CHUNKED)
def test_memory_is_linear_in_length(implementation):
    def largest_array(length):
        x = make_inputs("channel", True, shape=(8, length, 1, 8, 16, 16))
        loss = jax.grad(lambda x: ll.linear_attention(**x, implementation=implementation)[0].sum())
        return max(np.prod(getattr(v.aval, "shape", ())) for e in equations(jax.make_jaxpr(loss)(x)) for v in e.outvars)

    assert largest_array(2560) <= 11 * largest_array(256)


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("implementation", ["triton", "mosaic"])
@pytest.mark.parametrize(
    ("op", "shape"),
    [
        pytest.param("simple_gla", (33, 4096, 128, 128), id="over 2^31 elements"),
        pytest.param("kda", (4200, 64, 16, 64), id="over 65,535 rows x heads"),
        pytest.param("gdn", (1, 4_200_000, 1, 64), id="over 65,535 chunks"),
    ],
)
def test_very_large_inputs(implementation, op, shape):
    """The last 64 tokens start a document, so that a small call gives their outputs and gradients."""
    if implementation == "mosaic":
        skip_without_mosaic("tensor_cores")
    if jax.devices()[0].memory_stats()["bytes_limit"] < 55e9:
        pytest.skip("needs 55 GB of GPU memory")
    batch, length, heads, size = shape
    small = make_inputs(*OPS[op], shape=(1, 64, heads, heads, size, size), dtype="bfloat16")
    del small["initial_state"]

    def last_tokens(x, implementation, **packing):
        o, vjp = jax.vjp(lambda x: ll.linear_attention(**x, **packing, implementation=implementation)[0], x)
        return jax.tree.map(lambda a: a[-1:, -64:], (o, vjp(x["v"])[0]))

    def large(small):
        x = jax.tree.map(lambda a: jnp.tile(a, (batch, length // 64) + (1,) * (a.ndim - 2)), small)
        x["k"] = x["q"]  # one array fewer
        ids = jnp.broadcast_to(jnp.arange(length) >= length - 64, (batch, length)).astype(int)
        return last_tokens(x, implementation, segment_ids=ids)

    assert runs_kernel(large, small, name="linear_attention")
    want = jax.jit(lambda x: last_tokens(x | {"k": x["q"]}, "reference"))(small)
    for got, expected, bound in zip(jax.jit(large)(small), want, BOUNDS["bfloat16"], strict=True):
        assert_close(got, expected, bound)
