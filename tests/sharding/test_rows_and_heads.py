"""Rows and heads split over devices: the same results, and nothing gathered."""

import functools

import jax
import numpy as np
import pytest

import lax_linear as ll
from lax_linear._ops.decoding.plain import with_held
from lax_linear._ops.decoding.step import delta_step
from lax_linear.pallas_kernels.decoding import StepOptions
from tests.decoding.problems import needs_mosaic, step_problem
from tests.sharding.meshes import make_mesh, place, result_specs, run_compiled
from tests.support import BOUNDS, assert_close, runs_kernel
from tests.transforms.ops import OPS, PER_TOKEN, assert_matches, every_op, expected, linear, reading, with_gradients

KINDS = ["auto", "explicit", "shard_map"]
NAMES = {"b": "rows", "h": "heads"}


def on_mesh(kind, op, implementation, **names):
    call = op.bound(implementation)
    if kind != "shard_map":
        return call
    return jax.shard_map(call, in_specs=(op.specs(**names),), out_specs=result_specs(op, **names))


@pytest.mark.parametrize("kind", KINDS)
@every_op("gdn-triton", "conv-xla", slow=["gdn-xla", "softmax-triton", "stateless_conv-triton", *PER_TOKEN])
def test_each_device_works_on_its_own_shard(name, implementation, kind):
    op, mesh, want = OPS[name], make_mesh(kind, rows=2, heads=2), expected(name)
    if name == "loss" and kind == "shard_map":  # It would see only its own part of the vocabulary.
        op = op._replace(axes=op.axes | {"weight": ""})
    call = with_gradients(on_mesh(kind, op, implementation, **NAMES))
    with jax.set_mesh(mesh):
        arrays = place(op.arrays, op.specs(**NAMES), mesh)
        got, sent = run_compiled(call, arrays)
        assert implementation != "triton" or name == "decode" or runs_kernel(call, arrays)
    assert_matches(got, want)
    assert set(sent) <= {"all-reduce"}  # the gradients of what several shards read
    assert not jax.tree.leaves(got)[0].is_fully_replicated


@pytest.mark.parametrize("kind", KINDS)
@every_op("decode-triton", where=lambda name, implementation: name == "decode")
def test_decoding_sends_nothing(name, implementation, kind):
    op, mesh, (want, _) = OPS[name], make_mesh(kind, rows=2, heads=2), expected(name)
    call = on_mesh(kind, op, implementation, **NAMES)
    with jax.set_mesh(mesh):
        got, sent = run_compiled(call, place(op.arrays, op.specs(**NAMES), mesh))
    assert_close(got, want, 5e-5)
    assert not sent


@pytest.mark.parametrize(
    ("kind", "implementation", "key_heads"),
    [
        pytest.param("auto", "triton", 2, marks=pytest.mark.slow),
        pytest.param("auto", "mosaic", 1, marks=[needs_mosaic, pytest.mark.exhaustive]),
        pytest.param("explicit", "triton", 2, marks=pytest.mark.exhaustive),
    ],
)
def test_the_fused_step_leaves_a_state_that_is_split_by_head_where_it_is(kind, implementation, key_heads):
    x, memory = step_problem((2, key_heads, 4, 64, 64), per_channel=key_heads == 1)

    step, mesh = functools.partial(delta_step, options=StepOptions(1e-6)), make_mesh(kind, rows=2, heads=2)
    want, wanted = step(x, memory, name="reference")
    specs = jax.tree.map(lambda a: jax.P("rows", "heads") if a.shape[1] == 4 else jax.P("rows"), memory)
    with jax.set_mesh(mesh):
        placed = jax.device_put(x, jax.P()), place(memory, specs, mesh)
        (o, after), sent = run_compiled(functools.partial(step, name=implementation), *placed)
    assert after.state.addressable_shards[0].data.size == memory.state.size // 4
    assert sum(sent.values()) <= memory.conv.size < memory.state.size // 8, sent
    after = jax.device_get(after)
    assert_close((o, with_held(after.state, after.held), after.conv), (want, wanted.state, wanted.conv), 5e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize("per_value_head", [False, True])
def test_a_read_key_is_split_with_its_heads(per_value_head):
    op, mesh = reading(linear("scalar", True), per_value_head), make_mesh("explicit", rows=2, heads=2)
    call = with_gradients(op.bound("reference"))
    want = jax.jit(call)(op.arrays)
    with jax.set_mesh(mesh):
        assert_matches(run_compiled(call, place(op.arrays, op.specs(**NAMES), mesh))[0], want)


@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_pool_with_slots_is_split_by_head(kind):
    op, mesh = OPS["decode"], make_mesh(kind, heads=2)
    call = op.bound("triton", slots=np.array([1, 0]))
    want = jax.jit(op.bound("reference", slots=np.array([1, 0])))(op.arrays)
    with jax.set_mesh(mesh):
        got, sent = run_compiled(call, place(op.arrays, op.specs(h="heads"), mesh))
    assert_close(got, want, 5e-5)
    assert not sent


@pytest.mark.parametrize("kind", KINDS[:2])
@pytest.mark.parametrize(
    "key_heads", [pytest.param(1, marks=pytest.mark.slow), pytest.param(2, marks=pytest.mark.exhaustive)]
)
def test_shards_may_share_a_key_head_and_the_mesh_need_not_be_set(kind, key_heads):
    op = linear("scalar", False, (1, 24, key_heads, 4, 16, 8), packing={"cu_seqlens": np.array([0, 5, 22])})
    specs = op.specs(h="heads") | {"q": jax.P(), "k": jax.P()}
    got, sent = run_compiled(with_gradients(op.bound("triton")), place(op.arrays, specs, make_mesh(kind, heads=4)))
    assert_matches(got, jax.jit(with_gradients(op.bound("reference")))(op.arrays))
    # Nothing is sent but the gradients of q and k, which every device holds whole.
    assert 0 < max(sent.values()) <= 2 * op.arrays["q"].size


@pytest.mark.parametrize(
    "name", [pytest.param("raw_channel", marks=pytest.mark.slow), pytest.param("softmax", marks=pytest.mark.exhaustive)]
)
def test_the_backward_pass_reads_the_residuals_however_it_is_sharded(name):
    if name == "softmax":
        op = OPS[name]._replace(arrays=jax.tree.map(lambda a: np.concatenate([a, a[:, ::-1]], 1), OPS[name].arrays))
    else:
        op = linear(name, True, (2, 70, 1, 2, 64, 64), "bfloat16", {})
    mesh = make_mesh("auto", rows=2, heads=2)
    specs = op.specs(**NAMES) | ({} if name == "softmax" else dict.fromkeys("qk", jax.P("rows")))
    arrays = {key: a for key, a in op.arrays.items() if key not in ("mask", "segment_ids")}
    results, pull_back = jax.jit(lambda x: jax.vjp(op.bound("reference"), x))(arrays)
    with jax.set_mesh(mesh):
        placed = place(arrays, {key: specs[key] for key in arrays}, mesh)
        kept = jax.jit(lambda x: jax.vjp(op.bound("triton"), x)[1])(placed)
        whole = jax.device_put(jax.device_get((kept, results)), jax.P())
        got = jax.jit(lambda kept, cotangents: kept(cotangents))(*whole)
    assert len(jax.tree.leaves(kept)) > len(jax.tree.leaves(arrays))
    assert_close(got, pull_back(results), BOUNDS[arrays["q"].dtype.name][1])


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_vmap_and_checkpoint_work_on_a_mesh(kind):
    op, mesh = linear("scalar", False, packing={}), make_mesh(kind, rows=2, heads=2)

    def for_two_values(implementation):
        def call(x):
            one = jax.checkpoint(lambda v: ll.linear_attention(**x | {"v": v}, implementation=implementation))
            return jax.tree.map(lambda a: a[0] * a[1], jax.vmap(one)(jax.numpy.stack([x["v"], x["v"] ** 2])))

        return call

    want = jax.jit(with_gradients(for_two_values("reference")))(op.arrays)
    mapped = op._replace(function=lambda implementation, **x: for_two_values(implementation)(x))
    call = with_gradients(on_mesh(kind, mapped, "triton", **NAMES))
    with jax.set_mesh(mesh):
        got, sent = run_compiled(call, place(op.arrays, op.specs(**NAMES), mesh))
    assert_matches(got, want)
    assert not sent


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "implementation"), [("auto", "triton"), ("explicit", "xla")])
def test_the_mapped_axis_may_be_sharded(kind, implementation):
    op, mesh = linear("scalar", False, packing={}), make_mesh(kind, members=2, heads=2)
    arrays = jax.tree.map(lambda a: np.stack([a, a / 2]), op.arrays)
    specs = jax.tree.map(lambda spec: jax.P("members", *spec), op.specs(h="heads"))
    want = jax.jit(with_gradients(jax.vmap(op.bound("reference"))))(arrays)
    with jax.set_mesh(mesh):
        got, sent = run_compiled(with_gradients(jax.vmap(op.bound(implementation))), place(arrays, specs, mesh))
    assert_matches(got, want)
    assert not sent


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS[:2])
def test_a_shard_map_may_leave_axes_to_the_mesh(kind):
    op, mesh, want = OPS["gdn"], make_mesh(kind, rows=2, heads=2), expected("gdn")
    specs = {"in_specs": (op.specs(b="rows"),), "out_specs": jax.P("rows")}
    call = with_gradients(jax.shard_map(op.bound("triton"), axis_names={"rows"}, **specs))
    with jax.set_mesh(mesh):
        got, sent = run_compiled(call, place(op.arrays, op.specs(**NAMES), mesh))
    assert_matches(got, want)
    assert kind == "explicit" or set(sent) <= {"all-reduce"}  # A residual loses its Explicit sharding on the way.


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", KINDS[:2])
def test_tokens_that_are_split_without_sequence_axis_are_gathered(kind):
    op, mesh, want = OPS["gdn"], make_mesh(kind, rows=2, tokens=2), expected("gdn")
    with jax.set_mesh(mesh):
        arrays = place(op.arrays, op.specs(b="rows", t="tokens") | {"mask": jax.P(), "segment_ids": jax.P()}, mesh)
        assert_matches(jax.jit(with_gradients(op.bound("triton")))(arrays), want)
