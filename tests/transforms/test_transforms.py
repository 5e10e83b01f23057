"""Every op and implementation under JAX's transforms and modes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import export, lax

from lax_linear.pallas_kernels.compat import MOSAIC_SUPPORTED
from tests.support import assert_close, live_equations, pretend_card, pretend_device
from tests.transforms.ops import (
    OPS,
    OTHER_KERNELS,
    PER_TOKEN,
    assert_matches,
    every_op,
    expected,
    linear,
    split_floats,
    with_gradients,
)

KERNELS = ("triton", "mosaic")
RESIDUALS = {
    "gdn": "linear_attention",
    "kda": "linear_attention",
    "selective": "selective_scan",
    "softmax": "softmax_attention",
    "latent": "softmax_attention",
}


def is_plain(name, implementation):
    return implementation not in KERNELS


def other(a):
    """Another valid value of the same shape."""
    return a[::-1] if np.ndim(a) else a / 2


def stack(*trees):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


@pytest.mark.parametrize("subset", [0, pytest.param(1, marks=pytest.mark.exhaustive)])
@every_op("gdn-triton", "conv-xla", slow=[*OTHER_KERNELS, "decode-triton", "stateless_conv-triton"])
def test_vmap_over_half_of_the_arguments(name, implementation, subset):
    """Between them, the two halves map every argument, each while its neighbours stay unmapped."""
    arrays = OPS[name].arrays
    first = {key: arrays[key] for key in list(arrays)[subset::2]}
    second, call = jax.tree.map(other, first), with_gradients(OPS[name].bound(implementation))
    got = jax.jit(jax.vmap(lambda mapped: call(arrays | mapped)))(stack(first, second))
    assert_matches(got, stack(expected(name), expected(name, arrays | second)))


@pytest.mark.exhaustive
@pytest.mark.parametrize("implementation", ["xla", "triton"])
def test_vmap_over_the_boundaries_alone(implementation):
    boundaries = np.array([[0, 5, 22], [0, 0, 24]])
    op = linear("scalar", True, (1, 24, 1, 1, 16, 8), packing={"cu_seqlens": boundaries[0]})

    def mapped(implementation):
        call = with_gradients(op.bound(implementation))
        return jax.jit(jax.vmap(lambda own: call(op.arrays | {"cu_seqlens": own})))(boundaries)

    assert_matches(mapped(implementation), mapped("reference"))


@every_op("gdn-xla", slow=["gdn-triton", "softmax-triton", "conv-xla", *PER_TOKEN])
def test_checkpointed_layers_in_a_scan_with_strict_promotion_and_x64(name, implementation):
    op = OPS[name]
    second = jax.tree.map(other, op.arrays)
    want = stack(expected(name), expected(name, second))
    layer = jax.checkpoint(op.bound(implementation))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        got = jax.jit(with_gradients(lambda layers: lax.map(layer, layers)))(stack(op.arrays, second))
    assert_matches(got, want)
    assert {a.dtype for a in jax.tree.leaves(got)} == {np.dtype("float32")}


@every_op("gdn-triton", slow=OTHER_KERNELS, where=lambda name, i: name in RESIDUALS and i in KERNELS)
def test_a_checkpoint_policy_can_keep_the_kernels_residuals(name, implementation):
    call = OPS[name].bound(implementation)

    def launches(function):
        with pretend_device("NVIDIA A100"):
            traced = jax.jit(with_gradients(function)).trace(OPS[name].arrays)
            return sum(e.primitive.name == "pallas_call" for e in live_equations(traced.jaxpr))

    keep = jax.checkpoint_policies.save_only_these_names(RESIDUALS[name])
    assert launches(jax.checkpoint(call, policy=keep)) == launches(call) < launches(jax.checkpoint(call))


@every_op("conv-xla", "decode-triton")
def test_eval_shape_and_donation(name, implementation):
    op, (want, _) = OPS[name], expected(name)
    call, arrays = op.bound(implementation), jax.tree.map(jnp.array, op.arrays)
    shapes = jax.eval_shape(call, arrays)
    assert [(a.shape, a.dtype) for a in jax.tree.leaves(shapes)] == [(a.shape, a.dtype) for a in jax.tree.leaves(want)]
    given = [key for key in ("state", "initial_state") if key in arrays] or [next(iter(op.arrays))]
    donated = {key: arrays.pop(key) for key in given if name not in ("depth", "loss")}  # no result of that shape
    assert_close(jax.jit(lambda a, b: call(a | b), donate_argnums=0)(donated, arrays), want, 5e-5)
    assert all(a.is_deleted() for a in donated.values())


@every_op(
    "conv-xla", slow=["gdn-xla"], where=lambda name, i: i != "reference" and (is_plain(name, i) or name == "decode")
)
def test_forward_mode_and_hessian_vector_products(name, implementation):
    op = OPS[name]
    floats, rest = split_floats(op.arrays)
    direction = jax.tree.map(np.sin, floats)
    call = with_gradients(op.bound(implementation))
    got = jax.jit(lambda x, d: jax.jvp(lambda x: call(x | rest), (x,), (d,))[1])(floats, direction)
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        ahead, behind = (
            expected(name, rest | jax.tree.map(lambda a, d, h=h: np.float64(a) + h * np.float64(d), floats, direction))
            for h in (1e-6, -1e-6)
        )
    assert_matches(got, jax.tree.map(lambda a, b: (a - b) / 2e-6, ahead, behind))


@every_op(
    "conv-xla",
    slow=["gdn-xla", "softmax-xla", "decode-xla"],
    where=lambda name, i: is_plain(name, i) and i != "reference",
)
def test_one_export_serves_every_batch_size_and_length(name, implementation):
    op = OPS[name]
    sizes = dict(zip("bt", export.symbolic_shape("b, t"), strict=True))
    axes = jax.tree.broadcast({key: op.axes.get(key, "bt") for key in op.arrays}, op.arrays)

    def symbolic(a, label):
        return jax.ShapeDtypeStruct(
            [sizes.get(c, n) for c, n in zip(label.ljust(a.ndim), a.shape, strict=True)], a.dtype
        )

    exported = export.export(jax.jit(op.bound(implementation)))(jax.tree.map(symbolic, op.arrays, axes))
    assert_close(exported.call(op.arrays), expected(name)[0], 5e-5)
    smaller = jax.tree.map(lambda a, label: a[tuple(slice({"b": 1, "t": 2}.get(c)) for c in label)], op.arrays, axes)
    assert_close(exported.call(smaller), jax.jit(op.bound(op.implementations[0]))(smaller), 5e-5)


@every_op("gdn-triton", slow=OTHER_KERNELS, where=lambda name, implementation: implementation != "reference")
def test_export_for_cuda_from_any_machine(name, implementation):
    call = OPS[name].bound(implementation)
    module = export_for_h100(call if name == "decode" else with_gradients(call), OPS[name].arrays)
    assert ("triton" in module) == (implementation == "triton")


@pytest.mark.slow
@pytest.mark.skipif(not MOSAIC_SUPPORTED, reason="the Mosaic kernels do not support this JAX")
def test_mosaic_kernels_export_under_every_transform_at_once():
    op = linear("scalar", False, (2, 64, 1, 1, 64, 64), "bfloat16", {})
    keep = jax.checkpoint_policies.save_only_these_names("linear_attention")
    layer = jax.checkpoint(jax.vmap(op.bound("mosaic")), policy=keep)
    pair = stack(op.arrays, op.arrays)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        assert "mosaic_gpu" in export_for_h100(with_gradients(lambda x: lax.map(layer, x)), stack(pair, pair))


def export_for_h100(function, arrays):
    unstable = map(export.DisabledSafetyCheck.custom_call, ("__gpu$xla.gpu.triton", "triton_kernel_call_ffi"))
    with pretend_card("h100"):
        exported = export.export(jax.jit(function), platforms=["cuda"], disabled_checks=list(unstable))(arrays)
    return "".join(re.findall(r"custom_call @\S+", exported.mlir_module()))
