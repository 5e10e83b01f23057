"""Mosaic's softmax attention. `--lower-for` runs these with the products and copies of another architecture."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from lax_linear.pallas_kernels.mosaic.flash import plan
from lax_linear.pallas_kernels.mosaic.launch import unavailable
from lax_linear.pallas_kernels.target import current_target
from tests.hybrid.attention_problems import as_cache, normal, patterns, problem, with_nan_in_padding
from tests.hybrid.gradients import assert_matches, check_kernel, with_gradients
from tests.support import assert_same_bits, lower_for

exhaustive = pytest.mark.exhaustive
WINDOW = {"window": 130, "sinks": 4, "softcap": 50.0}


@pytest.fixture(autouse=True)
def _needs_mosaic():
    if reason := unavailable(current_target(), "tensor_cores"):
        pytest.skip(reason)


def check(op, inputs, dtype="bfloat16", **options):
    return check_kernel(op, inputs, dtype, "flash_key_gradients", implementation="mosaic", **options)


@pytest.mark.parametrize(
    ("dtype", "shape", "options"),
    [
        pytest.param(
            "bfloat16", (1, 70, 1, 1, 24, 64), {"window": 30, "sinks": 2}, marks=pytest.mark.quick, id="small"
        ),
        pytest.param("bfloat16", (1, 520, 2, 1, 128, 128), WINDOW, marks=exhaustive, id="window"),
        pytest.param("bfloat16", (1, 512, 1, 1, 64, 64), {}, marks=exhaustive, id="causal"),
        pytest.param("bfloat16", (1, 128, 1, 1, 192, 128), {"softcap": 500.0}, marks=exhaustive, id="two-parts"),
        pytest.param("float16", (2, 130, 3, 1, 64, 64), {"window": 1, "sinks": 70, "softcap": 30.0}, marks=exhaustive),
        pytest.param("bfloat16", (1, 130, 1, 1, 256, 256), {}, marks=exhaustive, id="wide"),
        pytest.param("bfloat16", (1, 70, 1, 1, 512, 512), {}, marks=exhaustive, id="widest"),
        pytest.param("float16", (1, 7, 3, 1, 20, 9), {}, marks=exhaustive, id="few-tokens"),
    ],
)
def test_outputs_and_gradients_match_the_reference(dtype, shape, options):
    check(ll.softmax_attention, problem(*shape), dtype, **options)


@exhaustive
@pytest.mark.parametrize("name", ["packed", "turns"])
def test_skipped_tokens_may_hold_nan_and_get_no_gradient(name):
    pattern = patterns(200)[name]
    pattern["mask"][1, 64:128] = True  # a block that TMA can copy
    inputs = with_nan_in_padding(problem(2, 200, 2, 1), **pattern)
    _, gradients = check(ll.softmax_attention, inputs, **pattern)
    assert not any(np.asarray(gradients[x])[np.isnan(inputs[x])].any() for x in inputs)


@exhaustive
def test_one_block_sums_over_a_whole_group_of_heads(monkeypatch):
    monkeypatch.setattr(plan, "TUNING", plan.Tuning(key_gradient_programs=1))
    check(ll.softmax_attention, problem(1, 100, 6, 2), cu_seqlens=np.array([0, 0, 30, 90]))


@exhaustive
@pytest.mark.parametrize(("queries", "rank"), [(1, 512), (1, 24), (300, 24)])
def test_latent_attention_on_a_partly_empty_cache(queries, rank):
    rows = np.where(np.arange(330) < 300, np.arange(330), -1)
    inputs = normal(0, q=(1, queries, 2, 8), q_rope=(1, queries, 2, 4))
    inputs |= as_cache(normal(1, latent=(1, 300, rank), k_rope=(1, 300, 4)), rows)
    inputs |= {name: w / rank**0.5 for name, w in normal(2, key_up=(rank, 2, 8), value_up=(rank, 2, 6)).items()}
    check(ll.latent_attention, inputs, query_positions=np.arange(300)[None, -queries:], key_positions=rows[None])


@exhaustive
@pytest.mark.parametrize(("architecture", "dim"), [("sm_80", 64), ("sm_89", 256), ("sm_120", 128)])
def test_other_architectures(architecture, dim):
    with lower_for(architecture):
        check(ll.softmax_attention, problem(1, 330, 1, 1, dim, dim), **WINDOW)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [WINDOW | {"window": 1000}, {}], ids=["window", "causal"])
def test_a_full_gpu_repeats_its_bits(options):
    inputs = {name: jnp.asarray(x, jnp.bfloat16) for name, x in problem(2, 4000, 8, 4, 128, 128).items()}
    fn = functools.partial(ll.softmax_attention, **options)
    run = jax.jit(functools.partial(with_gradients, functools.partial(fn, implementation="mosaic")))
    first = run(inputs)
    for _ in range(3):
        assert_same_bits(run(inputs), first)
    assert_matches(first, with_gradients(functools.partial(fn, implementation="xla"), inputs), "bfloat16")


@exhaustive
@pytest.mark.parametrize("x64", [False, True])
def test_traces_under_vmap_and_strict_promotion(x64):
    inputs = {name: x[None].astype(jnp.bfloat16) for name, x in problem().items()}
    options = patterns()["packed"] | patterns()["turns"]
    fn = functools.partial(ll.softmax_attention, **options, softcap=5, implementation="mosaic")
    with jax.enable_x64(x64), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        o, gradients = jax.eval_shape(jax.vmap(functools.partial(with_gradients, fn)), inputs)
    assert (o.shape, o.dtype, gradients["k"].dtype) == ((1, 2, 85, 4, 20), jnp.bfloat16, jnp.bfloat16)


def test_float32_is_refused():
    with pytest.raises(NotImplementedError, match="it takes bfloat16 and float16, not float32"):
        ll.softmax_attention(**problem(), implementation="mosaic")
