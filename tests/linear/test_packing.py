"""Masks, packed documents and carried state."""

import jax
import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import lax_linear as ll
from tests.linear.problems import (
    IMPLEMENTATIONS,
    OPS,
    cases,
    check,
    cotangents,
    make_inputs,
    poisoned,
    run,
    shape_for,
    truth,
)
from tests.support import BOUNDS, assert_close, assert_same_bits

LENGTH = 200
EDGE_LENGTHS = [0, 1, 63, 64, 65, 0]


def ids_of(lengths):
    ids = np.repeat(np.arange(len(lengths)), lengths)
    return np.pad(ids, (0, LENGTH - ids.size), constant_values=-7)[None]


@cases([("gdn", "bfloat16"), ("kda", "float32")], interpreted=["gdn"])
class TestSegments:
    """Rows of two, always with both a mask and ids, so that one compiled program serves."""

    @staticmethod
    def inputs(implementation, op, dtype, heads=None):
        (gate, delta), shape = OPS[op], shape_for(implementation, 2)
        shape = (*shape[:3], heads or shape[3], *shape[4:])
        return make_inputs(f"raw_{gate}" if delta else gate, delta, shape=shape, dtype=dtype)

    def test_documents_around_the_chunk_size_and_of_one_token(self, implementation, op, dtype):
        ids = np.concatenate([ids_of(EDGE_LENGTHS), ids_of([1] * 100)])
        check(implementation, self.inputs(implementation, op, dtype), segment_ids=ids, mask=np.ones_like(ids, bool))

    def test_a_returning_id_is_a_new_document_and_a_masked_id_is_ignored(self, implementation, op, dtype):
        token = np.arange(LENGTH)
        ids, mask = np.stack([token // 32 % 2, token % 2]), np.stack([token >= 0, token % 2 == 1])
        check(implementation, self.inputs(implementation, op, dtype), segment_ids=ids, mask=mask)

    @pytest.mark.many_launches
    def test_nan_in_padding_harms_nothing(self, implementation, op, dtype):
        x, token = self.inputs(implementation, op, dtype), np.arange(LENGTH)
        for mask in (np.stack([token >= 70, token < 129]), np.stack([token < 0, token % 3 > 0])):
            packing = {"mask": mask, "segment_ids": np.zeros((2, LENGTH), int)}
            clean, _ = check(implementation, x, **packing)
            do, d_state = cotangents(x)
            cotangent = poisoned({"do": do}, mask)["do"], d_state
            assert_same_bits(run(implementation, poisoned(x, mask), cotangent=cotangent, **packing), clean)
            (o, _), gradients = clean
            assert not any(a[~mask].any() for a in (o, gradients["q"], gradients["k"], gradients["v"]))

    @pytest.mark.many_launches
    def test_a_huge_neighbour_changes_nothing(self, implementation, op, dtype):
        x, ids = self.inputs(implementation, op, dtype), np.repeat(ids_of([50, 40, 110]), 2, 0)
        packing, neighbour = {"segment_ids": ids, "mask": np.ones_like(ids, bool)}, (ids == 1)[..., None, None]
        huge = x | {name: np.where(neighbour, x[name] * 1e12, x[name]).astype(x[name].dtype) for name in "qv"}

        def others(inputs):
            (o, state), gradients = run(implementation, inputs, **packing)
            per_token = [a for a in jax.tree.leaves((o, gradients)) if a.shape[:2] == ids.shape]
            return [a[ids != 1] for a in per_token], state, gradients["initial_state"]

        assert_same_bits(others(huge), others(x))

    @pytest.mark.many_launches
    @settings(max_examples=4)
    @example(seed=324, kept=0.8, cuts=0.3)
    @given(seed=st.integers(0, 1000), kept=st.sampled_from([0.1, 0.8, 1.0]), cuts=st.sampled_from([0.01, 0.3]))
    def test_random_packings(self, implementation, op, dtype, seed, kept, cuts):
        random = np.random.default_rng(seed).random((2, 2, LENGTH))
        # With few heads, some draws leave a_log's gradient near zero in all of them (docs/numerics.md).
        heads = 8 if dtype == "bfloat16" and OPS[op][1] else None
        check(
            implementation,
            self.inputs(implementation, op, dtype, heads),
            mask=random[0] < kept,
            segment_ids=np.cumsum(random[1] < cuts, 1),
        )


@cases([("simple_gla", "float32"), ("kda", "bfloat16")], interpreted=["gla"])
class TestBoundaries:
    @staticmethod
    def inputs(implementation, op, dtype):
        return make_inputs(*OPS[op], shape=shape_for(implementation), dtype=dtype, states=6)

    def test_documents_have_their_own_states(self, implementation, op, dtype):
        x, boundaries = self.inputs(implementation, op, dtype), np.cumsum([0, *EDGE_LENGTHS])
        options = {"cu_seqlens": boundaries, "mask": np.ones((1, LENGTH), bool), "qk_l2norm": True}
        clean, _ = check(implementation, x, **options)
        assert_same_bits(clean[0][1][[0, 5]], x["initial_state"][[0, 5]])
        assert_same_bits(run(implementation, poisoned(x, np.arange(LENGTH)[None] < boundaries[-1]), **options), clean)

    @pytest.mark.many_launches
    @settings(max_examples=4)
    @given(cuts=st.lists(st.integers(0, LENGTH), min_size=6, max_size=6), kept=st.sampled_from([0.7, 1.0]))
    def test_random_boundaries(self, implementation, op, dtype, cuts, kept):
        mask = np.random.default_rng(0).random((1, LENGTH)) < kept
        check(
            implementation,
            self.inputs(implementation, op, dtype),
            cu_seqlens=np.sort([0, *cuts]),
            mask=mask,
            qk_l2norm=True,
        )

    def test_zero_q_and_k_survive_normalisation(self, implementation, op, dtype):
        x = self.inputs(implementation, op, dtype)
        x["q"][:, ::3] = x["k"][:, ::5] = 0
        boundaries = np.array([0, 0, 0, 0, 0, 100, LENGTH])
        check(implementation, x, cu_seqlens=boundaries, mask=np.ones((1, LENGTH), bool), qk_l2norm=True)


@pytest.mark.slow
@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
def test_a_hundred_one_token_documents_have_their_own_states(implementation):
    check(
        implementation, make_inputs("scalar", True, shape=(1, 100, 1, 1, 16, 16), states=100), cu_seqlens=np.arange(101)
    )


@pytest.mark.parametrize("implementation", IMPLEMENTATIONS)
@pytest.mark.parametrize("op", ["gdn", pytest.param("kda", marks=pytest.mark.exhaustive)])
def test_a_sequence_cut_anywhere_gives_the_same_outputs_and_gradients(implementation, op):
    x = make_inputs(*OPS[op], shape=(1, 73, 1, 1, 32, 16))

    def in_pieces(x):
        tokens = dict(x)
        state, outputs = tokens.pop("initial_state"), []
        for start, end in ((0, 1), (1, 1), (1, 3), (3, 73)):
            piece = {name: a[:, start:end] for name, a in tokens.items()}
            o, state = ll.linear_attention(**piece, initial_state=state, implementation=implementation)
            outputs.append(o)
        return jax.numpy.concatenate(outputs, 1), state

    @jax.jit
    def differentiate(x, cotangent):
        outputs, vjp = jax.vjp(in_pieces, x)
        return outputs, vjp(cotangent)[0]

    for got, want, bound in zip(differentiate(x, cotangents(x)), truth(x), BOUNDS["float32"], strict=True):
        assert_close(got, want, bound)
