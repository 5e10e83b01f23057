"""The laws that `selective_scan`, `lti_scan` and `channel_attention` share."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from tests.hybrid.gradients import assert_matches, widened, with_gradients
from tests.support import assert_close, assert_same_bits

LENGTH = 37
PER_TOKEN = {"selective_scan": ("x", "dt", "b", "c"), "lti_scan": ("u",), "channel_attention": ("q", "k", "v")}
FAST = [(op, "xla") for op in PER_TOKEN] + [("selective_scan", "triton")]
FAST += [pytest.param("selective_scan", "mosaic", marks=pytest.mark.exhaustive)]
ALL = FAST + [(op, "reference") for op in PER_TOKEN]

pytestmark = pytest.mark.usefixtures("small_blocks")


def problem(op, batch=2, length=LENGTH, states=None, channels=5, size=3):
    rng = np.random.default_rng(0)
    tokens, states = (batch, length, channels), batch if states is None else states

    def normal(*shape):
        return rng.normal(size=shape).astype(np.float32)

    if op == "selective_scan":
        return {
            "x": normal(*tokens),
            "dt": 2 * normal(*tokens) - 2,
            "a": -np.exp(normal(channels, size)),
            "b": normal(batch, length, size),
            "c": normal(batch, length, size),
            "d": normal(channels),
            "dt_bias": normal(channels),
            "initial_state": normal(states, channels, size),
        }
    if op == "lti_scan":
        a = 0.97 * np.linalg.qr(normal(channels, channels))[0]
        system = {"a": a, "b": normal(channels), "c": normal(channels), "d": normal()}
        return {"u": normal(*tokens), **system, "initial_state": normal(states, channels)}
    sums = normal(states, channels), np.exp(normal(states, channels))
    return {"q": normal(*tokens), "k": normal(*tokens), "v": normal(*tokens), "initial_state": sums}


def formula(op, p, s):
    """One token in float64."""
    if op == "selective_scan":
        delta = np.logaddexp(0, p["dt"] + p["dt_bias"])
        s = s * np.exp(delta[:, None] * p["a"]) + np.outer(delta * p["x"], p["b"])
        return s @ p["c"] + p["d"] * p["x"], s
    if op == "lti_scan":
        s = p["a"] @ s + p["b"] * p["u"]
        return p["c"] * s + p["d"] * p["u"], s
    q, k = (np.where(x > 0, x + 1, np.exp(x)) for x in (p["q"], p["k"]))
    s = s[0] + k * p["v"], s[1] + k
    return q * s[0] / np.maximum(s[1], 1e-6), s


def separately(op, inputs, mask=None, segment_ids=None, cu_seqlens=None):
    inputs = widened(inputs, np.float64)
    initial, out = inputs.pop("initial_state"), np.zeros(inputs[PER_TOKEN[op][0]].shape)
    if cu_seqlens is None:
        sequences = [(row, range(out.shape[1])) for row in range(len(out))]
    else:
        sequences = [(0, range(*span)) for span in itertools.pairwise(cu_seqlens)]
    finals = []
    for n, (row, tokens) in enumerate(sequences):
        state = jax.tree.map(lambda s: s[n], initial)  # noqa: B023
        tokens = [t for t in tokens if mask is None or mask[row, t]]
        for before, t in zip(tokens[:1] + tokens, tokens, strict=False):
            if segment_ids is not None and segment_ids[row, t] != segment_ids[row, before]:
                state = jax.tree.map(np.zeros_like, state)
            token = {name: x[row, t] if name in PER_TOKEN[op] else x for name, x in inputs.items()}
            out[row, t], state = formula(op, token, state)
        finals.append(state)
    return out, jax.tree.map(lambda *s: np.stack(s), *finals)


def packed_problem(op, form):
    """With NaN wherever a token is skipped."""
    mask = np.random.default_rng(1).random((3, LENGTH)) < 0.8
    mask[0, :3], mask[1, -9:], mask[2] = False, False, False
    if form == "plain":
        return problem(op), {}
    if form == "segments":
        ids = np.repeat([[4, 1, 4, 7, 0]], [9, 1, 6, 16, 5], 1).repeat(3, 0)
        inputs, packing, live = problem(op, 3), {"mask": mask, "segment_ids": np.where(mask, ids, 9)}, mask
    else:
        packing = {"mask": mask[:1], "cu_seqlens": np.array([0, 0, 2, 11, 12, 12, 35])}
        inputs, live = problem(op, 1, states=6), mask[:1] & (np.arange(LENGTH) < 35)
    return inputs | {name: np.where(live[..., None], inputs[name], np.nan) for name in PER_TOKEN[op]}, packing


def call(op, implementation, **options):
    return functools.partial(getattr(ll, op), implementation=implementation, **options)


@functools.cache
def reference(op, form):
    inputs, packing = packed_problem(op, form)
    return with_gradients(call(op, "reference", **packing), inputs)


FORMS = [pytest.param("plain", marks=pytest.mark.slow), pytest.param("segments", marks=pytest.mark.quick), "boundaries"]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("op", PER_TOKEN)
def test_reference_follows_the_formula_document_by_document(op, form):
    inputs, packing = packed_problem(op, form)
    assert_close(reference(op, form)[0], separately(op, inputs, **packing), 5e-6)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("op", "implementation"), FAST)
def test_outputs_and_gradients_match_the_reference(op, implementation, form):
    inputs, packing = packed_problem(op, form)
    got = with_gradients(call(op, implementation, **packing), inputs)
    assert_matches(got, reference(op, form))
    for name in PER_TOKEN[op]:
        assert not np.asarray(got[1][name])[np.isnan(inputs[name])].any()


@pytest.mark.slow
@pytest.mark.parametrize(("op", "implementation"), FAST)
def test_a_sequence_cut_anywhere_gives_the_same(op, implementation):
    inputs = problem(op, length=6)
    state, outputs = inputs["initial_state"], []
    for start, stop in itertools.pairwise([0, 0, 1, 6]):
        piece = {name: inputs[name][:, start:stop] for name in PER_TOKEN[op]}
        y, state = jax.jit(call(op, implementation))(**inputs | piece | {"initial_state": state})
        outputs.append(y)
    assert_close((np.concatenate(outputs, 1), state), separately(op, inputs), 5e-5)


@pytest.mark.parametrize("op", PER_TOKEN)
def test_one_token_at_a_time_follows_the_formula(op):
    inputs, step = problem(op, length=3), jax.jit(call(op, None))
    state, outputs = inputs["initial_state"], []
    for t in range(3):
        y, state = step(**inputs | {name: inputs[name][:, [t]] for name in PER_TOKEN[op]} | {"initial_state": state})
        outputs.append(y)
    assert_close((np.concatenate(outputs, 1), state), separately(op, inputs), 5e-5)


@pytest.mark.parametrize(("op", "implementation"), FAST)
def test_a_huge_document_leaves_the_next_one_alone(op, implementation):
    inputs, ids = problem(op, 1, 8), np.repeat([[0, 1]], [3, 5], 1)
    huge = inputs | {name: inputs[name] * np.where(ids, 1, 1e30).astype("f")[..., None] for name in PER_TOKEN[op]}
    fn = jax.jit(call(op, implementation, segment_ids=ids))
    (y, state), (want_y, want_state) = fn(**huge), fn(**inputs)
    assert_same_bits((np.asarray(y)[:, 3:], state), (np.asarray(want_y)[:, 3:], want_state))


@pytest.mark.parametrize(("op", "implementation"), ALL)
@pytest.mark.parametrize("x64", [False, True])
def test_traces_in_bfloat16_under_vmap_and_strict_promotion(op, implementation, x64):
    inputs, packing = packed_problem(op, "segments")
    inputs |= {name: inputs[name].astype(jnp.bfloat16) for name in PER_TOKEN[op]}
    stacked = jax.tree.map(lambda a: a[None], inputs)
    with jax.enable_x64(x64), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        (y, state), gradients = jax.eval_shape(
            jax.vmap(functools.partial(with_gradients, call(op, implementation, **packing))), stacked
        )
    assert y.dtype == jnp.bfloat16 and {s.dtype for s in jax.tree.leaves(state)} == {np.dtype("float32")}
    assert jax.tree.map(lambda a: a.shape, gradients) == jax.tree.map(np.shape, stacked)


def test_an_unstable_system_stays_finite_over_short_documents():
    inputs, ids = problem("lti_scan", 1, 40), np.arange(40)[None] // 2
    inputs["a"] *= 100
    got, want = (with_gradients(call("lti_scan", name, segment_ids=ids), inputs) for name in ("xla", "reference"))
    assert_matches(got, want)


def test_channel_attention_divides_by_the_floor_when_the_weights_are_smaller():
    one = np.ones((1, 1, 1), "f")
    o, (_, den) = ll.channel_attention(one, -20 * one, 3 * one, floor=1e-3)
    assert_close((o.item(), den.item()), (2 * 3 * np.exp(-20) / 1e-3, np.exp(-20)), 1e-6)


@pytest.mark.parametrize(
    ("op", "change", "error", "message"),
    [
        ("selective_scan", {"dt": np.ones((2, 3, 5), "f")}, ValueError, r"dt must have shape \[B,T,C\]"),
        ("selective_scan", {"a": np.ones((3, 5), "f")}, ValueError, r"a must have shape \[C,N\]"),
        ("selective_scan", {"c": np.ones((2, LENGTH, 4), "f")}, ValueError, r"c must have shape \[B,T,N\]"),
        ("selective_scan", {"d": np.ones(5, int)}, TypeError, "d must be bfloat16"),
        ("selective_scan", {"initial_state": np.ones((2, 3, 5), "f")}, ValueError, r"\[B,C,N\] = \[2, 5, 3\]"),
        ("lti_scan", {"a": np.ones(5, "f")}, ValueError, r"a must have shape \[N,N\]"),
        ("lti_scan", {"d": np.ones(5, "f")}, ValueError, "d must be a scalar"),
        ("lti_scan", {"implementation": "triton"}, NotImplementedError, "no such kernel"),
        ("channel_attention", {"floor": 0}, ValueError, "floor must be a positive"),
        ("channel_attention", {"initial_state": np.ones((2, 5), "f")}, TypeError, r"a pair \(num, den\)"),
    ],
)
def test_bad_arguments_are_named(op, change, error, message):
    with pytest.raises(error, match=message):
        getattr(ll, op)(**problem(op) | change)
