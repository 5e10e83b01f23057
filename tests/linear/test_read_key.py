"""The delta rule that reads with one key and writes with another."""

import contextlib

import jax
import numpy as np
import pytest

import lax_linear as ll
from tests.decoding import problems as decoding
from tests.linear.problems import ON_GPU, OPS, check, make_inputs, poisoned, run, with_read_key
from tests.linear.test_values import gates
from tests.support import BOUNDS, assert_close, assert_same_bits, lower_for

LENGTH = 200
VARLEN = {"qk_l2norm": True, "cu_seqlens": np.array([0, 0, 65, 140]), "mask": np.arange(150)[None] % 7 > 0}
exhaustive = pytest.mark.exhaustive
interpreted = [] if ON_GPU else [exhaustive]


def inputs(op, dtype, per_value_head, implementation=None, **options):
    sizes = (2, 4, 16, 8) if implementation != "mosaic" else (2, 4, 128, 128) if ON_GPU else (1, 2, 64, 64)
    x = make_inputs(*OPS[op], shape=(1, LENGTH, *sizes), dtype=dtype, **options)
    return with_read_key(x, per_value_head)


@pytest.mark.parametrize(
    ("implementation", "op", "dtype", "per_value_head"),
    [
        ("xla", "kda", "float32", True),
        pytest.param("xla", "gdn", "bfloat16", False, marks=exhaustive),
        pytest.param("reference", "kda", "float32", False, marks=exhaustive),
        pytest.param("mosaic", "kda", "bfloat16", False, marks=interpreted),
        pytest.param("mosaic", "gdn", "bfloat16", True, marks=interpreted),
    ],
)
class TestOneProgram:
    """Always with a mask and ids, so that one compiled program serves."""

    whole = {"mask": np.ones((1, LENGTH), bool), "segment_ids": np.zeros((1, LENGTH), int)}  # noqa: RUF012

    def test_decay_of_any_strength(self, implementation, op, dtype, per_value_head):
        x = inputs(op, dtype, per_value_head, implementation)
        for name, g in gates(x["g"]):
            print(name)
            check(implementation, x | {"g": g}, **self.whole)

    def test_packed_documents_with_nan_in_the_padding(self, implementation, op, dtype, per_value_head):
        x, token = inputs(op, dtype, per_value_head, implementation), np.arange(LENGTH)[None]
        packing = {"mask": token % 7 > 0, "segment_ids": np.searchsorted([2, 65, 129, 194], token, "right")}
        clean, _ = check(implementation, x, **packing)
        assert_same_bits(run(implementation, poisoned(x, packing["mask"]), **packing), clean)

    def test_repeated_keys_and_a_read_key_of_zero(self, implementation, op, dtype, per_value_head):
        x = inputs(op, dtype, per_value_head, implementation)
        repeated = {name: x[name][:, :1].repeat(LENGTH, 1) for name in ("k", "read_key")}
        check(implementation, x | repeated, **self.whole)
        check(implementation, x | {"read_key": np.zeros_like(x["read_key"])}, **self.whole)


@pytest.mark.parametrize("implementation", ["reference", pytest.param("xla", marks=exhaustive)])
def test_qk_l2norm_leaves_it_alone_in_documents_with_their_own_states(implementation):
    x = inputs("gdn", "float32", False, states=4)
    check(implementation, x | {"k": 3 * x["k"]}, qk_l2norm=True, cu_seqlens=np.array([0, 1, 1, 66, 190]))


@pytest.mark.parametrize(
    ("architecture", "gate", "shape", "per_value_head", "options"),
    [
        pytest.param(None, "channel", (1, 64, 1, 1, 64, 64), False, {}, marks=pytest.mark.quick),
        *(
            pytest.param(*case, marks=interpreted)
            for case in (
                (None, "raw_channel", (1, 150, 1, 2, 128, 64), False, VARLEN),
                (None, "channel", (1, 150, 1, 2, 512, 256), True, VARLEN),
                (None, "scalar", (1, 4200, 1, 1, 64, 64), False, {}),
                ("sm_80", "channel", (1, 150, 1, 2, 96, 64), True, VARLEN),
            )
        ),
    ],
)
def test_mosaic_with_each_count_of_tiles(architecture, gate, shape, per_value_head, options):
    x = with_read_key(
        make_inputs(gate, True, shape=shape, dtype="bfloat16", states=3 if options else 1), per_value_head
    )
    with lower_for(architecture) if architecture else contextlib.nullcontext():
        check("mosaic", x | {"k": 3 * x["k"]} if options else x, **options)


def test_decoding_verifying_and_committing():
    x, pool = decoding.problem(slots=5)
    x, slots = with_read_key(x, per_value_head=True), [4, 0, 2]
    o, after = decoding.decode("xla", x, pool, slots=slots)
    assert_close((o, after), decoding.truth(x, pool, slots), BOUNDS["float32"][0])
    verified, draft = decoding.verify("xla", x, pool, slots=slots)
    assert_same_bits(verified, o)
    accepted = np.array([0, 2, 4])
    want = decoding.truth(x, pool, slots, mask=np.arange(4) < accepted[:, None])[1]
    assert_close(decoding.commit(pool, draft, accepted), want, BOUNDS["float32"][0])


def test_what_cannot_take_it_says_why():
    x = inputs("gdn", "float32", False)
    pool = x.pop("initial_state")
    for call, state in ((ll.linear_attention, {}), (ll.decode, {"state": pool}), (ll.verify, {"state": pool})):
        with pytest.raises(ValueError, match=r"read_key .* needs beta"):
            call(**x | {"beta": None}, **state)
        with pytest.raises(ValueError, match="read_key must have shape"):
            call(**x | {"read_key": x["v"]}, **state)
        with pytest.raises(NotImplementedError, match="no read_key"):
            jax.eval_shape(lambda x, call=call, state=state: call(**x, **state, implementation="triton"), x)
