"""`verify` and `commit` repeat `decode` to the bit."""

import jax
import numpy as np
import pytest

import lax_linear as ll
from tests.conftest import ON_GPU
from tests.decoding.problems import (
    KERNELS,
    MOSAIC,
    TRITON,
    commit,
    decode,
    fast_implementations,
    problem,
    tokens,
    truth,
    verify,
)
from tests.support import assert_close, assert_same_bits, runs_kernel

CASES = [
    ("raw_scalar", "scalar", "bfloat16", "kv", (2, 4, 128, 128)),
    ("raw_channel", "channel", "float32", "vk", (1, 2, 24, 40)),
    pytest.param("channel", None, "float32", "kv", (1, 1, 256, 64), marks=pytest.mark.slow),
    pytest.param("raw_bounded_channel", "scalar", "bfloat16", "vk", (4, 8, 128, 128), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("implementation", [pytest.param("reference", marks=pytest.mark.slow), "xla", TRITON, MOSAIC])
@pytest.mark.parametrize(("gate", "beta", "dtype", "layout", "heads"), CASES)
def test_steps_snapshots_and_drafts_agree_to_the_bit(implementation, gate, beta, dtype, layout, heads):
    rows, length = 4, 3
    x, pool = problem(gate, beta, shape=(rows, length, *heads), dtype=dtype, slots=rows * (length + 1))
    pool = pool.swapaxes(2, 3) if layout == "vk" else pool
    options = {"qk_l2norm": True, "state_layout": layout}
    table = np.arange(len(pool)).reshape(length + 1, rows).T
    o, snapshots = jax.device_get(decode(implementation, x, pool, write_slots=table[:, 1:], **options))

    # Row 1 with other neighbours, or with none where the batch's size cannot steer XLA's order of summation.
    alone = implementation in KERNELS or (implementation == "xla" and not ON_GPU)
    chosen = np.array([1] if alone else [1, 3, 3, 0])
    stepped = pool[chosen]
    for t in range(length):
        one, stepped = decode(implementation, tokens(x, chosen, slice(t, t + 1)), stepped, **options)
        assert_same_bits((one[0, 0], stepped[0]), (o[1, t], snapshots[table[1, t + 1]]))

    verified, draft = verify(implementation, x, pool, **options)
    assert_same_bits(verified, o)
    accepted = np.arange(rows)
    committed = np.asarray(commit(pool, draft, accepted))
    assert_same_bits(committed, np.concatenate([snapshots[table[np.arange(rows), accepted]], pool[rows:]]))
    assert runs_kernel(commit, pool, draft, accepted, name="decode_tokens") == (implementation in KERNELS)


@pytest.mark.quick
@fast_implementations
def test_a_draft_carries_its_packing_and_slots(implementation):
    x, pool = problem(shape=(1, 9, 1, 2, 32, 16), slots=6)
    mask = np.arange(9)[None] != 1
    options = {"slots": [5, 5, 5, -1], "write_slots": [0, 1, 2, 3], "cu_seqlens": [0, 4, 4, 6, 8]}
    o, draft = verify(implementation, x, pool, mask=mask, **options)
    assert_close(o, truth(x, pool, mask=mask, **options)[0], 5e-5)
    kept = np.isin(np.arange(9), [0, 2, 6, 7])[None]
    assert_close(commit(pool, draft, [3, 2, 0, 4]), truth(x, pool, mask=kept, **options)[1], 5e-5)


def test_a_draft_is_no_larger_than_its_tokens():
    x, pool = problem(shape=(2, 4, 1, 2, 128, 128))
    draft = jax.eval_shape(lambda: ll.verify(**x, state=pool)[1])
    assert sum(a.size for a in jax.tree.leaves(draft)) == sum(x[name].size for name in ("k", "v", "g", "beta"))


def test_bad_commits_are_named():
    x, pool = problem()
    _, draft = ll.verify(**x, state=pool, slots=[0, 0, 1])
    for error, message, arguments in [
        (ValueError, "num_accepted must be from 0 to T = 4", (pool, draft, [0, 5, 0])),
        (ValueError, r"num_accepted must have shape \[N\]", (pool, draft, 1)),
        (ValueError, "sequence 0 writes slot 0, which sequence 1 writes", (pool, draft, [1, 1, 0])),
        (ValueError, "the 3 slots that verify saw, got 2", (pool[:2], draft, [1, 0, 0])),
        (ValueError, r"pool must have shape \[slots,HV,K,V\]", (pool.swapaxes(2, 3), draft, [1, 0, 0])),
        (TypeError, "draft must be the Draft that verify returned", (pool, x, [1, 0, 0])),
    ]:
        with pytest.raises(error, match=message):
            ll.commit(*arguments)
