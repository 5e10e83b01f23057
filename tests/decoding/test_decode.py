"""`decode` against the recurrence, and what it does to a pool."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from tests.decoding.problems import (
    MOSAIC,
    MOSAIC_AT_LEISURE,
    TRITON,
    decode,
    every_implementation,
    fast_implementations,
    problem,
    tokens,
    truth,
)
from tests.support import BOUNDS, assert_close, assert_same_bits

GOLDEN = Path(__file__).parents[1] / "golden" / "ops"
EXACT = BOUNDS["float32"][0]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def check(implementation, x, pool, **options):
    got, want = decode(implementation, x, pool, **options), truth(x, pool, **options)
    assert_close(got, want, EXACT)
    untouched = (want[1] == pool).all((1, 2, 3))
    assert_same_bits(got[1][untouched], pool[untouched])
    return got


@fast_implementations
@pytest.mark.parametrize(
    ("gate", "beta", "dtype", "layout", "heads"),
    [
        (None, None, "float32", "kv", (1, 1, 16, 8)),
        ("fixed", "scalar", "float16", "vk", (1, 3, 24, 40)),
        ("raw_scalar", "scalar", "bfloat16", "kv", (2, 4, 128, 64)),
        ("raw_bounded_channel", "channel", "float32", "kv", (3, 6, 24, 96)),
        slow("raw_channel", None, "float32", "vk", (1, 2, 192, 96)),
        slow("raw_bounded_scalar", None, "bfloat16", "kv", (1, 1, 1, 1)),
        slow("scalar", "channel", "float32", "vk", (1, 1, 512, 512)),
        slow("channel", "scalar", "float32", "kv", (1, 1, 512, 512)),
    ],
)
def test_the_gate_table_matches_the_recurrence(implementation, gate, beta, dtype, layout, heads):
    x, pool = problem(gate, beta, shape=(2, 3, *heads), dtype=dtype)
    turn = (lambda a: a.swapaxes(2, 3)) if layout == "vk" else (lambda a: a)
    o, after = decode(implementation, x, turn(pool), qk_l2norm=True, state_layout=layout)
    assert (o.dtype, after.dtype) == (x["v"].dtype, np.float32)
    want_o, want_pool = truth(x, pool, qk_l2norm=True)
    assert_close(o, want_o, BOUNDS[dtype][0])
    assert_close(turn(after), want_pool, EXACT)


@pytest.mark.quick
@every_implementation
def test_recorded_speculative_pool(implementation):
    z = np.load(GOLDEN / "kda_speculative_pool.npz")
    table, x = z["ssm_state_indices"], {name: z[name] for name in ("q", "k", "v", "g", "beta")}
    slots = table[np.arange(3), z["num_accepted_tokens"] - 1]
    options = {"slots": slots, "write_slots": table, "cu_seqlens": z["cu_seqlens"], "qk_l2norm": True}
    assert_close(decode(implementation, x, z["pool_before"], **options), (z["o"], z["pool_after"]), EXACT)


@every_implementation
def test_recorded_channel_beta_with_values_first(implementation):
    z = np.load(GOLDEN / "kda_channel_beta_v_first.npz")
    x = {name: z[name] for name in ("q", "k", "v", "g", "beta")}
    got = decode(implementation, x, z["initial_state"], qk_l2norm=True, state_layout="vk")
    assert_close(got, (z["o"], z["final_state"]), EXACT)


@fast_implementations
@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize(
    ("slots", "write_slots"),
    [
        ([4, 0, 2], [4, 0, 2]),
        ([-1, 1, -3], [2, -1, -1]),  # a reused slot starts clean, and −1 is not the last slot
        ([3, 3, 3], [0, 1, 2]),  # a shared prefix
        ([6, 1, 2], [0, 99, 2]),  # traced, so they cannot be refused
    ],
)
def test_only_the_named_slots_change(implementation, length, slots, write_slots):
    check(implementation, *problem(shape=(3, length, 1, 2, 32, 16), slots=6), slots=slots, write_slots=write_slots)


@pytest.mark.parametrize("implementation", [MOSAIC])
@pytest.mark.parametrize(("read_heads", "dtype"), [(4, "float32"), slow(2, "bfloat16")])
def test_a_kernel_reads_with_the_read_key_over_several_rounds_of_tokens(implementation, read_heads, dtype):
    x, pool = problem("raw_channel", shape=(2, 6, 2, 4, 24, 70))
    x["read_key"] = (np.random.default_rng(1).standard_normal((2, 6, read_heads, 24)) / 8).astype(jnp.dtype(dtype))
    check(implementation, x, pool, mask=np.arange(12).reshape(2, 6) % 5 > 0, qk_l2norm=True)


@fast_implementations
def test_a_negative_slot_ignores_nan_in_the_pool(implementation):
    x, pool = problem(shape=(3, 1, 1, 2, 32, 16), slots=6)
    o, after = decode(implementation, x, pool * np.nan, slots=[-1] * 3, write_slots=[0, 1, 5])
    assert_close((o, after[np.array([0, 1, 5])]), truth(x, 0 * pool[:3]), EXACT)


@fast_implementations
@pytest.mark.parametrize("write_slots", [[3, 4, 5], np.arange(3, 15).reshape(3, 4)])
def test_masked_tokens_are_skipped_and_write_nothing(implementation, write_slots):
    x, pool = problem("raw_channel", slots=15)
    mask = np.array([[0, 1, 0, 1], [0, 0, 0, 0], [1, 1, 0, 0]], bool)
    for a in (x["q"], x["k"], x["v"], x["g"].x, x["beta"]):
        a[~mask] = np.nan
    with np.errstate(invalid="ignore"):
        check(implementation, x, pool, write_slots=write_slots, mask=mask, qk_l2norm=True)


@fast_implementations
@pytest.mark.parametrize("cu_seqlens", [[0, 0, 5, 6, 6], [0, 3, 3, 4, 9], [0, 0, 0, 0, 0]])
def test_packed_sequences_may_be_empty_or_leave_tokens_over(implementation, cu_seqlens):
    x, pool = problem(shape=(1, 9, 1, 2, 32, 16), slots=8)
    check(implementation, x, pool, slots=[3, 2, 1, 0], write_slots=[4, 5, 6, 7], cu_seqlens=cu_seqlens)


@fast_implementations
@pytest.mark.parametrize("g", [0.0, -20.0, -2700.0, -np.inf])
def test_extreme_decays_and_zero_keys(implementation, g):
    x, pool = problem()
    x["g"][:, 1::2], x["q"][0, 0], x["k"][1] = g, 0, 0
    check(implementation, x, pool, qk_l2norm=True)


@fast_implementations
def test_a_bfloat16_pool_is_rounded_once_per_call(implementation):
    x, pool = problem(slots=4)
    pool = pool.astype(jnp.bfloat16)
    (o, after), (want_o, want_pool) = decode(implementation, x, pool), truth(x, pool)
    assert after.dtype == jnp.bfloat16
    assert_close(o, want_o, EXACT)
    assert_close(after, want_pool, 3e-3)
    assert_same_bits(after[3], pool[3])


@fast_implementations
def test_4096_steps_after_a_prefill_stay_in_bounds(implementation):
    x, pool = problem("scalar", shape=(1, 4096 + 70, 1, 1, 32, 16), dtype="bfloat16")
    x["g"] /= 100

    @jax.jit
    def generate(x):
        def step(state, token):
            return ll.decode(**token, state=state, implementation=implementation)[::-1]

        _, state = ll.linear_attention(**tokens(x, times=slice(70)), initial_state=pool, implementation="reference")
        return jax.lax.scan(step, state, jax.tree.map(lambda a: a[0, 70:, None, None], x))

    (state, o), (want_o, want_state) = generate(x), truth(x, pool)
    assert_close(state, want_state, EXACT)
    assert_close(o[-64:, 0, 0], want_o[0, -64:], BOUNDS["bfloat16"][0])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_donated_pool_is_updated_in_place(dtype):
    x, pool = problem(shape=(3, 1, 1, 2, 32, 16), slots=1000)
    pool = jnp.asarray(pool, dtype)
    step = jax.jit(lambda pool, x, slots: ll.decode(**x, state=pool, slots=slots), donate_argnums=0)
    memory = step.lower(pool, x, np.arange(3)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == pool.nbytes
    assert memory.temp_size_in_bytes < pool.nbytes / 10


@pytest.mark.parametrize("implementation", [slow("xla"), TRITON, MOSAIC_AT_LEISURE])
def test_gradients_vmap_and_a_traced_scale_under_strict_promotion(implementation):
    x, pool = problem("raw_channel", shape=(2, 2, 1, 2, 16, 8))

    def results(op):
        def loss(x, pool, scale):
            o, state = op(x, pool, scale)
            return jnp.sum(o**2) + jnp.sum(state**2)

        with jax.enable_x64(), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
            mapped = jax.vmap(op, (None, 0, None))
            return jax.jit(lambda s: (jax.grad(loss, (0, 1, 2))(x, pool, s), mapped(x, np.stack([pool, -pool]), s)))(
                0.3
            )

    got = results(lambda x, pool, scale: ll.decode(**x, state=pool, scale=scale, implementation=implementation))
    want = results(lambda x, pool, s: ll.linear_attention(**x, initial_state=pool, scale=s, implementation="reference"))
    assert_close(got, want, EXACT)


@pytest.mark.gpu
@fast_implementations
def test_a_scan_over_stacked_pools_returns_new_ones_and_leaves_the_stack_alone(implementation):
    x, pool = problem()
    pools = np.stack([pool, -pool])
    stack = jnp.array(pools)

    def each(name, pools):
        return jax.lax.map(lambda pool: ll.decode(**x, state=pool, implementation=name), pools)

    assert_close(jax.jit(each, static_argnums=0)(implementation, stack), each("reference", pools), EXACT)
    assert_same_bits(stack, pools)


@pytest.mark.parametrize("shape", [(0, 2), (2, 0)])
def test_no_tokens_leave_the_pool_alone(shape):
    x, pool = problem(shape=(*shape, 1, 2, 16, 8), slots=2)
    o, after = ll.decode(**x, state=pool)
    assert o.shape == x["v"].shape
    assert_same_bits((after, ll.commit(pool, ll.verify(**x, state=pool)[1], np.zeros(shape[0], int))), (pool, pool))


@pytest.mark.gpu
@pytest.mark.xdist_group("large")
@pytest.mark.parametrize("implementation", [TRITON, MOSAIC])
def test_slots_beyond_two_billion_elements(implementation):
    x, small = problem(shape=(1, 2, 1, 2, 128, 128))
    last = 2**31 // small.size + 5

    @jax.jit
    def run(x, small):
        pool = jnp.zeros((last + 1, *small.shape[1:]), jnp.bfloat16).at[last].set(small[0])
        o, pool = ll.decode(**x, state=pool, slots=[last], write_slots=[last - 1], implementation=implementation)
        return o, pool[last - 1 : last]

    small = small.astype(jnp.bfloat16)
    assert_close(run(x, small), truth(x, small), 3e-3)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"slots": [0, 1, 5]}, ValueError, "slots must be below the pool's 5 slots"),
        ({"slots": [0, 1]}, ValueError, r"slots must have shape \[N\] = \[3\]"),
        ({"slots": [0.0, 1.0, 2.0]}, TypeError, "slots must hold integers"),
        ({"slots": [0, 1, 1]}, ValueError, "sequence 1 writes slot 1, which sequence 2 writes"),
        ({"write_slots": [1, 3, 4]}, ValueError, "sequence 0 writes slot 1, which sequence 1 reads"),
        ({"write_slots": [[0], [1], [2]]}, ValueError, "a column for each of 4 tokens, got 1"),
        ({"state_layout": "vk"}, ValueError, r"state must have shape \[slots,HV,V,K\]"),
        ({"state_layout": "k"}, ValueError, "state_layout must be 'kv' or 'vk'"),
        ({"state": np.zeros((2, 2, 32, 16), np.float32)}, ValueError, "2 slots, too few for 3 sequences"),
        ({"state": np.zeros((3, 2, 32, 16), np.float16)}, TypeError, "float32 or bfloat16, got float16"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be None or one of"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    x, pool = problem(slots=5)
    with pytest.raises(error, match=message):
        ll.decode(**x, **{"state": pool} | options)
