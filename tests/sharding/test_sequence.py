"""One sequence split over devices."""

import jax
import numpy as np
import pytest

import lax_linear as ll
from tests.decoding.problems import needs_mosaic
from tests.linear.problems import make_inputs
from tests.sharding.meshes import make_mesh, place, result_specs, run_compiled, traffic
from tests.support import runs_kernel
from tests.transforms.ops import OPS, assert_matches, every_op, linear, normal, packed, reading, with_gradients

slow, exhaustive = pytest.mark.slow, pytest.mark.exhaustive
# Documents that end at a piece's edge, lie inside one piece, span several or are empty, and tokens after the last.
BOUNDARIES = np.array([0, 6, 8, 8, 22])
PACKINGS = {
    "whole": {},
    "segments": {"segment_ids": packed(4, 24)["segment_ids"]},
    "masked_segments": packed(4, 24),
    "cu_seqlens": {"cu_seqlens": BOUNDARIES, "mask": packed(2, 24)["mask"][1:]},
}


def in_pieces(op, implementation, **names):
    call = op.bound(implementation, sequence_axis="tokens")
    specs = {"in_specs": (op.specs(t="tokens", **names),), "out_specs": result_specs(op, t="tokens", **names)}
    return with_gradients(jax.shard_map(call, **specs))


def check(op, implementation, dtype="float32", rows=1):
    want = jax.jit(with_gradients(op.bound("reference")))(op.arrays)
    names = {"b": "rows"} if rows > 1 else {}
    with jax.set_mesh(mesh := make_mesh("explicit", rows=rows, tokens=4 // rows)):
        call, arrays = in_pieces(op, implementation, **names), place(op.arrays, op.specs(t="tokens", **names), mesh)
        assert implementation != "triton" or runs_kernel(call, arrays)
        assert_matches(run_compiled(call, arrays)[0], want, dtype)


@pytest.mark.parametrize(
    ("implementation", "gate", "delta", "packing"),
    [
        pytest.param("xla", "raw_scalar", True, "masked_segments", marks=pytest.mark.quick),
        ("reference", "channel", False, "cu_seqlens"),
        pytest.param("triton", "raw_channel", True, "masked_segments", marks=slow),
        pytest.param("triton", "scalar", True, "cu_seqlens", marks=exhaustive),
        pytest.param("triton", "channel", False, "segments", marks=exhaustive),
        pytest.param("xla", "scalar", False, "whole", marks=slow),
    ],
)
def test_linear_attention_in_pieces_matches_the_whole(implementation, gate, delta, packing):
    batch = 1 if packing == "cu_seqlens" else 4
    check(linear(gate, delta, (batch, 24, 1, 2, 16, 8), packing=PACKINGS[packing]), implementation)


@pytest.mark.parametrize("packing", ["masked_segments", pytest.param("cu_seqlens", marks=exhaustive)])
def test_pieces_carry_a_read_key(packing):
    shape = (1 if packing == "cu_seqlens" else 4, 24, 1, 2, 16, 8)
    check(reading(linear("scalar", True, shape, packing=PACKINGS[packing]), per_value_head=True), "reference")


@exhaustive
def test_pieces_hold_the_bfloat16_bounds_with_rows_split_too():
    check(linear("scalar", True, (2, 160, 1, 2, 16, 16), "bfloat16", {}), "triton", "bfloat16", rows=2)


@pytest.mark.parametrize(
    ("packing", "width", "implementation"),
    [
        ("masked_segments", 9, "xla"),
        ("cu_seqlens", 4, "xla"),
        *(pytest.param(*case, "xla", marks=slow) for case in [("whole", 9), ("segments", 4)]),
        *(
            pytest.param(*case, "mosaic", marks=[exhaustive, needs_mosaic])
            for case in [("masked_segments", 8), ("cu_seqlens", 4)]
        ),
    ],
)
def test_the_convolution_in_pieces_matches_the_whole(packing, width, implementation):
    """A width of 9 reaches past the 6 tokens of a neighbour."""
    batch, states = (1, 4) if packing == "cu_seqlens" else (4, 4)
    arrays = {"x": normal(batch, 24, 8), "weight": normal(width, 8), "initial_state": normal(states, width - 1, 8)}
    op = OPS["conv"]._replace(arrays=arrays | PACKINGS[packing], axes=OPS["conv"].axes | {"cu_seqlens": ""})
    check(op, implementation)


def test_a_convolution_of_width_one_sends_nothing():
    x, weight, tokens = normal(1, 8, 2), np.full((1, 2), 2.0), jax.P(None, "tokens")
    with jax.set_mesh(make_mesh("auto", tokens=4)):
        specs = {"in_specs": tokens, "out_specs": tokens}
        double = jax.shard_map(lambda x: ll.causal_conv1d(x, weight, sequence_axis="tokens")[0], **specs)
        y, sent = run_compiled(double, jax.device_put(x, tokens))
    np.testing.assert_array_equal(y, 2 * x)
    assert not sent


@pytest.mark.parametrize(
    "packing", [pytest.param("masked_segments", marks=slow), pytest.param("cu_seqlens", marks=exhaustive)]
)
@pytest.mark.parametrize("name", ["selective", "lti", "channel"])
def test_the_small_scans_in_pieces_match_the_whole(name, packing):
    op = OPS[name]
    if packing == "cu_seqlens":
        row = {key: a[1:] if op.axes.get(key, "b").startswith("b") else a for key, a in op.arrays.items()}
        del row["segment_ids"]
        op = op._replace(arrays=row | {"cu_seqlens": BOUNDARIES}, axes=op.axes | {"cu_seqlens": ""})
    check(op, "xla")


@every_op(
    slow=["latent-xla"],
    where=lambda name, implementation: name in ("softmax", "latent") and implementation != "reference",
)
def test_softmax_attention_in_pieces_matches_the_whole(name, implementation):
    turns = {"turn_ids": np.arange(48).reshape(2, 24) // 5, "is_state": normal(2, 24) > 0}
    check(OPS[name]._replace(arrays=OPS[name].arrays | turns), implementation)


@pytest.mark.parametrize("name", ["gdn", pytest.param("conv", marks=slow)])
def test_the_traffic_does_not_depend_on_the_length(name):
    def sent(length):
        op = linear("scalar", True, (2, length, 1, 1, 8, 4))
        if name == "conv":
            op = OPS[name]._replace(arrays=OPS[name].arrays | packed(2, length) | {"x": normal(2, length, 8)})
        with jax.set_mesh(mesh := make_mesh("auto", tokens=4)):
            arrays = place(op.arrays, op.specs(t="tokens"), mesh)
            return traffic(jax.jit(in_pieces(op, "reference")).lower(arrays).compile())

    short = sent(8)
    assert short == sent(4096)
    # No device waits for its neighbour: the maps go to all at once.
    assert "collective-permute" not in short and "all-gather" in short


def test_a_wrong_sequence_axis_is_refused():
    x = make_inputs("scalar", True, shape=(1, 8, 1, 1, 4, 4))
    with pytest.raises(ValueError, match=r"sequence_axis must be an axis of the enclosing shard_map, \[\], got 'time'"):
        ll.linear_attention(**x, sequence_axis="time")
    with pytest.raises(NotImplementedError, match=r"sequence_axis needs a beta of shape \[B,T,HV\]"):
        jax.vmap(lambda _: ll.linear_attention(**x | {"beta": x["v"]}, sequence_axis="t"), axis_name="t")(np.ones(2))
