"""The sharded kernels compile for eight H100s, without one."""

import re

import jax
import pytest

from benchmarks.offline import gpu_devices
from tests.sharding.meshes import make_mesh, result_specs, traffic
from tests.transforms.ops import linear, with_gradients

pytestmark = pytest.mark.offline

NAMES = {"b": "rows", "h": "heads"}


def compiled(call, op, mesh, **names):
    def shape(a, spec):
        return jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=jax.NamedSharding(mesh, spec))

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        traced = jax.jit(with_gradients(call)).trace(jax.tree.map(shape, op.arrays, op.specs(**names)))
        return traced.lower(lowering_platforms=("cuda",)).compile({"xla_gpu_autotune_level": 0})


def launches(program, implementation):
    """The lines of the program that launch one of our kernels."""
    target = {"triton": "triton", "mosaic": "mosaic_gpu"}[implementation]
    return re.findall(rf'.*custom_call_target="[^"]*{target}.*', program.as_text())


@pytest.mark.parametrize("implementation", ["triton", "mosaic"])
@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_kernels_run_on_their_own_rows_and_heads(kind, implementation):
    op = linear("raw_scalar", True, (4, 128, 2, 4, 64, 64), "bfloat16", {})
    mesh = make_mesh(kind, gpu_devices("h100", 8), rows=4, heads=2)
    program = compiled(op.bound(implementation), op, mesh, **NAMES)
    assert set(traffic(program)) == {"all-reduce"}  # the gradients of a_log and dt_bias
    kernels = launches(program, implementation)
    assert any("f32[1,2,64,64]" in line for line in kernels) and not any("f32[4,4," in line for line in kernels)
    assert len(kernels) == {"triton": 4, "mosaic": 2}[implementation]  # No forward kernel runs twice.


@pytest.mark.exhaustive
@pytest.mark.parametrize("implementation", ["triton", "mosaic"])
def test_a_shard_that_splits_its_rows_keeps_the_same_residuals(implementation):
    op = linear("scalar", True, (4, 4096, 8, 8, 64, 64), "bfloat16", {})
    mesh = make_mesh("auto", gpu_devices("h100", 8), rows=4, heads=2)
    program = compiled(op.bound(implementation), op, mesh, **NAMES)
    assert launches(program, implementation) and not traffic(program)


@pytest.mark.parametrize("implementation", ["triton", "mosaic"])
def test_kernels_run_on_pieces_of_a_sequence(implementation):
    op = linear("scalar", False, (1, 1024, 1, 1, 64, 64), "bfloat16", {})
    mesh = make_mesh("explicit", gpu_devices("h100", 8), tokens=8)
    call = op.bound(implementation, sequence_axis="tokens")
    call = jax.shard_map(call, in_specs=(op.specs(t="tokens"),), out_specs=result_specs(op, t="tokens"))
    program = compiled(call, op, mesh, t="tokens")
    assert launches(program, implementation)
    assert traffic(program)["all-gather"] <= 2 * 8 * (64 * 64 + 64)  # An asynchronous gather lists its input too.


def test_mapped_mosaic_kernels_compile():
    op = linear("scalar", False, (1, 128, 1, 1, 64, 64), "bfloat16", {})

    def for_two_values(x):
        return jax.vmap(lambda v: op.bound("mosaic")(x | {"v": v}))(jax.numpy.stack([x["v"], -x["v"]]))

    assert launches(compiled(for_two_values, op, make_mesh("auto", gpu_devices("h100"), device=1)), "mosaic")
