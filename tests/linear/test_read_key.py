"""The delta rule that reads with one key and writes with another."""

import jax
import numpy as np
import pytest

import lax_linear as ll
from tests.decoding import problems as decoding
from tests.linear.problems import OPS, check, make_inputs, poisoned, run, with_read_key
from tests.linear.test_values import gates
from tests.support import BOUNDS, assert_close, assert_same_bits

LENGTH = 200
exhaustive = pytest.mark.exhaustive


def inputs(op, dtype, per_value_head, **options):
    x = make_inputs(*OPS[op], shape=(1, LENGTH, 2, 4, 16, 8), dtype=dtype, **options)
    return with_read_key(x, per_value_head)


@pytest.mark.parametrize(
    ("implementation", "op", "dtype", "per_value_head"),
    [
        ("xla", "kda", "float32", True),
        pytest.param("xla", "gdn", "bfloat16", False, marks=exhaustive),
        pytest.param("reference", "kda", "float32", False, marks=exhaustive),
    ],
)
class TestOneProgram:
    """Always with a mask and ids, so that one compiled program serves."""

    whole = {"mask": np.ones((1, LENGTH), bool), "segment_ids": np.zeros((1, LENGTH), int)}  # noqa: RUF012

    def test_decay_of_any_strength(self, implementation, op, dtype, per_value_head):
        x = inputs(op, dtype, per_value_head)
        for name, g in gates(x["g"]):
            print(name)
            check(implementation, x | {"g": g}, **self.whole)

    def test_packed_documents_with_nan_in_the_padding(self, implementation, op, dtype, per_value_head):
        x, token = inputs(op, dtype, per_value_head), np.arange(LENGTH)[None]
        packing = {"mask": token % 7 > 0, "segment_ids": np.searchsorted([2, 65, 129, 194], token, "right")}
        clean, _ = check(implementation, x, **packing)
        assert_same_bits(run(implementation, poisoned(x, packing["mask"]), **packing), clean)

    def test_repeated_keys_and_a_read_key_of_zero(self, implementation, op, dtype, per_value_head):
        x = inputs(op, dtype, per_value_head)
        repeated = {name: x[name][:, :1].repeat(LENGTH, 1) for name in ("k", "read_key")}
        check(implementation, x | repeated, **self.whole)
        check(implementation, x | {"read_key": np.zeros_like(x["read_key"])}, **self.whole)


@pytest.mark.parametrize("implementation", ["reference", pytest.param("xla", marks=exhaustive)])
def test_qk_l2norm_leaves_it_alone_in_documents_with_their_own_states(implementation):
    x = inputs("gdn", "float32", False, states=4)
    check(implementation, x | {"k": 3 * x["k"]}, qk_l2norm=True, cu_seqlens=np.array([0, 1, 1, 66, 190]))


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
