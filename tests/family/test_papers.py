"""`delta_product`, `rwkv7`, `mlstm` and `mamba3` against their papers.

States are private to each side. So a short prompt makes the initial ones, and a short continuation reads the last.
"""

import functools

import jax
import numpy as np
import pytest

import lax_linear as ll
from lax_linear._ops.family.steps import RWKV7_MIN_LOG_DECAY
from tests.family.papers import PAPERS, follow, make_inputs, schedule
from tests.linear.problems import ON_GPU, poisoned, skip_without_mosaic
from tests.linear.test_values import gates
from tests.sharding.meshes import make_mesh
from tests.support import BOUNDS, assert_close, assert_same_bits, runs_kernel

LENGTH = 200
TOKEN = np.arange(LENGTH)
WHOLE = {"mask": np.ones((2, LENGTH), bool), "segment_ids": np.zeros((2, LENGTH), int)}
BOUNDARIES = np.array([0, 0, 1, 64, 64, 128, 193])
exhaustive = pytest.mark.exhaustive


def problem(name, implementation="xla", dtype="float32", batch=2, states=2):
    sizes = (1, 64, 64) if implementation == "mosaic" else (1, 16, 8)
    parts = (states, 2), (batch, LENGTH), (states, 1)
    return [make_inputs(name, *tokens, sizes, dtype, seed) for seed, tokens in enumerate(parts)]


def with_gradients(outputs, parts, dtype):
    results, vjp = jax.vjp(outputs, parts)
    random = np.random.default_rng(1)
    cotangents = [random.standard_normal(a.shape).astype(dtype).astype(a.dtype) for a in results]
    gradients = vjp(cotangents)[0]
    # One array for each argument, as a few tokens' share of a gradient may be all rounding.
    return results, {key: jax.numpy.concatenate([part[key].ravel() for part in gradients]) for key in parts[0]}


@functools.partial(jax.jit, static_argnums=(0, 1))
def ours(name, implementation, parts, packing):
    def outputs(parts):
        op = PAPERS[name].op
        state = op(**parts[0], implementation="reference")[1]
        o, state = op(**parts[1], initial_state=state, implementation=implementation, **packing)
        return [o, op(**parts[2], initial_state=state, implementation="reference")[0]]

    return with_gradients(outputs, parts, parts[0]["v"].dtype)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _theirs(name, dtype, parts, schedules):
    def outputs(parts):
        o, states = follow(name, parts[1], follow(name, parts[0], None, schedules[0])[1], schedules[1])
        return [o, follow(name, parts[2], states, schedules[2])[0]]

    return with_gradients(outputs, parts, dtype)


def theirs(name, parts, packing):
    schedules = schedule(parts[0]), schedule(parts[1], **packing), schedule(parts[2])
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda a: a.astype(np.float64), parts)
        return jax.device_get(_theirs(name, parts[0]["v"].dtype, wide, schedules))


def check(name, implementation, parts, packing=WHOLE, bounds=None, **changes):
    parts = [parts[0], parts[1] | changes, parts[2]]
    if implementation == "mosaic":
        skip_without_mosaic("tensor_cores")
        assert runs_kernel(functools.partial(ours, name, implementation), parts, packing)
    got = jax.device_get(ours(name, implementation, parts, packing))
    bounds = bounds or BOUNDS[parts[0]["v"].dtype.name]
    for result, expected, bound in zip(got, theirs(name, parts, packing), bounds, strict=True):
        assert_close(result, expected, bound)
    return got


def cases(names=PAPERS):
    every = [("reference", "float32"), ("xla", "float32"), ("xla", "bfloat16"), ("mosaic", "bfloat16")]
    params = [pytest.param(name, *case, marks=[] if ON_GPU else [exhaustive]) for name in names for case in every]
    return pytest.mark.parametrize(("name", "implementation", "dtype"), params)


@pytest.mark.parametrize("name", ["delta_product", "rwkv7", "mlstm", "mamba3_mimo"])
def test_a_prompt_and_its_continuation(name):
    """Values alone, on the implementation that compiles soonest: the functions are the same code for all."""
    x, op = make_inputs(name, 2, 12), functools.partial(PAPERS[name].op, implementation="reference")
    packing = {"mask": TOKEN[:24].reshape(2, 12) % 5 > 0, "segment_ids": TOKEN[:24].reshape(2, 12) // 9}

    @jax.jit
    def twice(x):
        return op(**x, **packing, initial_state=op(**x)[1])[0]

    @jax.jit
    def by_the_paper(x):
        return follow(name, x, follow(name, x, None, schedule(x))[1], schedule(x, **packing))[0]

    with jax.enable_x64():
        want = jax.device_get(by_the_paper(jax.tree.map(lambda a: a.astype(np.float64), x)))
    assert_close(twice(x), want, BOUNDS["float32"][0])


@cases()
def test_packed_documents_with_nan_in_the_padding(name, implementation, dtype):
    parts, ids = problem(name, implementation, dtype), np.searchsorted(BOUNDARIES, TOKEN, "right")
    check(name, implementation, parts)
    check(name, implementation, parts, WHOLE | {"segment_ids": np.stack([ids, np.minimum(TOKEN, 100)])})
    for mask in (np.stack([TOKEN >= 70, TOKEN < 129]), np.stack([TOKEN < 0, TOKEN % 3 > 0])):
        packing = {"mask": mask, "segment_ids": np.stack([TOKEN // 130, ids])}
        clean = check(name, implementation, parts, packing)
        assert_same_bits(ours(name, implementation, [parts[0], poisoned(parts[1], mask), parts[2]], packing), clean)


@cases(["delta_product", "mamba3", "mamba3_mimo", "mamba3_unturned"])
def test_decay_of_any_strength(name, implementation, dtype):
    parts = problem(name, implementation, dtype)
    for label, g in gates(parts[1]["g"]):
        print(label)
        check(name, implementation, parts, g=g)


@pytest.mark.parametrize(
    ("name", "kernel", "options", "split"),
    [
        pytest.param("mamba3", "triton", {}, False, marks=pytest.mark.slow),
        pytest.param(
            "mamba3_mimo", "triton", {"cu_seqlens": BOUNDARIES, "interleaved": False}, False, marks=exhaustive
        ),
        pytest.param("mamba3", "triton", {}, True, marks=exhaustive),
        pytest.param("mamba3", "mosaic", {}, False, marks=pytest.mark.slow),
        pytest.param("mamba3", "mosaic", {"cu_seqlens": BOUNDARIES, "interleaved": False}, False, marks=exhaustive),
    ],
)
def test_on_a_kernel_the_angles_gradient_gathers_no_rounding_from_later_tokens(name, kernel, options, split):
    if kernel == "mosaic":
        skip_without_mosaic("tensor_cores")
    parts = problem(name, dtype="bfloat16", batch=1, states=len(BOUNDARIES) - 1 if "cu_seqlens" in options else 1)
    parts[1]["g"] = np.full_like(parts[1]["g"], -3)
    op = functools.partial(ll.mamba3, interleaved=options.get("interleaved", True))

    @functools.partial(jax.jit, static_argnums=0)
    def gradients(implementation, parts, scale):
        def piece(x, state, scale, axis=None):
            return op(
                **x, **options, scale=scale, initial_state=state, sequence_axis=axis, implementation=implementation
            )

        def outputs(parts):
            call, tokens = piece, jax.P(None, "tokens")
            if split:
                specs = {"in_specs": (tokens, jax.P(), jax.P()), "out_specs": (tokens, jax.P())}
                call = jax.shard_map(functools.partial(piece, axis="tokens"), **specs)
            o, state = call(parts[1], op(**parts[0], implementation="reference")[1], scale)
            return [o, op(**parts[2], initial_state=state, implementation="reference")[0]]

        return with_gradients(outputs, parts, "bfloat16")[1]

    with jax.set_mesh(make_mesh("auto", tokens=4) if split else None):
        assert runs_kernel(functools.partial(gradients, kernel), parts, 0.5)
        want = gradients("reference", jax.tree.map(lambda a: a.astype(np.float32), parts), 0.5)
        assert_close(gradients(kernel, parts, 0.5), want, BOUNDS["bfloat16"][1])


@cases(["rwkv7"])
def test_rwkv7_up_to_its_limit_and_with_one_removal_key(name, implementation, dtype):
    parts = problem(name, implementation, dtype)
    x = parts[1]
    for w in (0, -1e-6, -0.61, RWKV7_MIN_LOG_DECAY):
        print(w)
        check(name, implementation, parts, w=np.full_like(x["w"], w))
    check(name, implementation, parts, **{key: x[key][:, :1].repeat(LENGTH, 1) for key in "ab"})


@pytest.mark.parametrize(
    ("length", "sizes", "packing"),
    [
        pytest.param(*case, marks=[] if ON_GPU else [exhaustive])
        for case in (
            (4200, (1, 64, 64), {}),  # cut into pieces
            (1100, (3, 64, 64), {}),
            (LENGTH, (2, 48, 24), {"cu_seqlens": BOUNDARIES, "mask": TOKEN[None] % 7 > 0}),
            (LENGTH, (1, 128, 64), {}),  # too wide for a value key
        )
    ],
)
def test_rwkv7_on_mosaic_in_other_shapes(length, sizes, packing):
    states = len(BOUNDARIES) - 1 if packing else 1
    tokens = (states, 2), (1, length), (states, 1)
    check(
        "rwkv7", "mosaic", [make_inputs("rwkv7", *n, sizes, "bfloat16", seed) for seed, n in enumerate(tokens)], packing
    )


def test_rwkv7_refuses_a_decay_beyond_its_limit():
    x = make_inputs("rwkv7", 2, 3)
    x["w"][0, 1, 0, 0] = -2.1
    with pytest.raises(ValueError, match=r"w is a log decay and must be from -2 to 0, got -2\.1"):
        ll.rwkv7(**x)
    call = jax.jit(functools.partial(ll.rwkv7, implementation="reference"))
    o, state = call(**x)
    assert np.isnan(o[0, 1:]).all() and np.isnan(state[0]).all() and np.isfinite(o[1]).all()


def mlstm_problem(implementation, dtype):
    # Under large gates nothing bounds the denominator from below but the keys: these keep it from cancelling.
    return [x | {key: np.abs(x[key]) for key in "qk"} for x in problem("mlstm", implementation, dtype)]


@cases(["mlstm"])
def test_mlstm_under_gates_of_any_size(name, implementation, dtype):
    parts = mlstm_problem(implementation, dtype)
    i, f = parts[1]["i"], parts[1]["f"]
    for changes in ({"i": i + 300}, {"i": i - 15}, {"f": f + 30}, {"f": 10 * f - 30}):
        print(changes.keys())
        check(name, implementation, parts, **changes)
    for extreme in (np.inf, 1e30, -np.inf):
        changes = {"i": np.where(i > -1, np.float32(extreme), i), "f": np.where(f > 4, np.float32(-extreme), f)}
        changes["q"] = parts[1]["q"] * (TOKEN % 5 > 0)[None, :, None, None]
        results = ours(name, implementation, [parts[0], parts[1] | changes, parts[2]], WHOLE)
        assert all(np.isfinite(np.asarray(a, np.float32)).all() for a in jax.tree.leaves(results))


def outweighing(x, gates):
    burst = {"i": np.where(TOKEN[None, :, None] == 20, np.float32(300), x["i"]), "f": x["f"] - 6}
    return burst if gates == "burst" else {"i": 10 * x["i"]}


@cases(["mlstm"])
@pytest.mark.parametrize("gates", ["uneven", "burst"])
def test_mlstm_where_one_key_outweighs_the_rest(name, implementation, dtype, gates):
    parts = mlstm_problem(implementation, dtype)
    changes = outweighing(parts[1], gates)
    try:
        check(name, implementation, parts, **changes)
    except AssertionError:
        if implementation != "mosaic":
            raise
        check(name, implementation, parts, bounds=(BOUNDS[dtype][0], 0.12), **changes)
        pytest.xfail("the gradients miss their bound, by no more than docs/numerics.md says")


@pytest.mark.gpu
@pytest.mark.parametrize("gates", ["uneven", "burst"])
def test_by_default_mlstm_meets_its_bounds_there_on_a_kernel(gates):
    parts = mlstm_problem("mosaic", "bfloat16")
    assert runs_kernel(functools.partial(ours, "mlstm", None), parts, WHOLE)
    with jax.default_matmul_precision(None):
        check("mlstm", None, parts, **outweighing(parts[1], gates))


@exhaustive
@pytest.mark.parametrize("name", PAPERS)
def test_documents_with_their_own_states(name):
    packing = {"cu_seqlens": BOUNDARIES, "mask": (TOKEN[None] % 7 > 0) & (TOKEN[None] != 127)}
    check(name, "reference", problem(name, batch=1, states=len(BOUNDARIES) - 1), packing)


@exhaustive
@pytest.mark.parametrize("name", PAPERS)
def test_without_any_packing(name):
    check(name, "reference", problem(name), {})


@exhaustive
@pytest.mark.parametrize("name", PAPERS)
@pytest.mark.parametrize("form", ["segment_ids", "cu_seqlens"])
def test_a_sequence_split_over_devices(name, form):
    op, mask = (
        functools.partial(PAPERS[name].op, implementation="reference"),
        (TOKEN < 45) | (TOKEN > 100) & (TOKEN < 140),
    )
    own = {"mask": mask[None]} | ({"segment_ids": TOKEN[None] // 120} if form == "segment_ids" else {})
    shared = {"cu_seqlens": BOUNDARIES} if form == "cu_seqlens" else {}
    parts, tokens = problem(name, batch=1, states=len(BOUNDARIES) - 1 if shared else 1), jax.P(None, "tokens")

    def outputs(parts):
        def piece(x, state):
            return op(**x, **shared, initial_state=state, sequence_axis="tokens")

        split = jax.shard_map(piece, in_specs=(tokens, jax.P()), out_specs=(tokens, jax.P()))
        o, state = split(parts[1] | own, op(**parts[0])[1])
        return [o, op(**parts[2], initial_state=state)[0]]

    want = theirs(name, parts, own | shared)
    with jax.set_mesh(make_mesh("auto", tokens=4)):
        assert_close(
            jax.jit(lambda parts: with_gradients(outputs, parts, "float32"))(parts), want, BOUNDS["float32"][1]
        )


@pytest.mark.parametrize("name", PAPERS)
def test_dtypes_and_empty_calls_under_strict_promotion(name):
    for length in (0, 3):
        x = make_inputs(name, 2, length, dtype="bfloat16")
        with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"), jax.enable_x64():
            o, state = jax.eval_shape(
                functools.partial(PAPERS[name].op, implementation="reference"), **x, mask=np.ones((2, length), bool)
            )
        assert o.dtype == "bfloat16" and o.shape[:2] == (2, length)
        assert {a.dtype.name for a in jax.tree.leaves(state)} == {"float32"}


@pytest.mark.parametrize(
    ("name", "changes", "error", "message"),
    [
        ("delta_product", {"beta": np.ones((1, 3, 2), "float32")}, ValueError, r"beta must have shape \[B,T,n,HV\]"),
        ("delta_product", {"cu_seqlens": [0, 4]}, ValueError, "at or before T = 3, got 4"),
        ("delta_product", {"g": np.ones(2, "float32")}, ValueError, "g is a log decay"),
        ("rwkv7", {"mask": np.ones((1, 6), bool)}, ValueError, r"\[B,T\] = \[1, 3\]"),
        ("rwkv7", {"qk_l2norm": True}, TypeError, "rwkv7 takes no qk_l2norm"),
        ("mlstm", {"initial_state": np.zeros((1, 1, 16, 8))}, TypeError, "must be the MLSTMState"),
        ("mamba3", {"angles": np.ones((1, 3, 2, 9), "float32")}, ValueError, "9 angles need an even K"),
        ("mamba3", {"initial_state": np.zeros((1, 2, 16, 8))}, TypeError, "must be the Mamba3State"),
    ],
)
def test_bad_input_is_named_in_the_functions_own_terms(name, changes, error, message):
    with pytest.raises(error, match=message):
        PAPERS[name].op(**make_inputs(name, 1, 3) | changes)
