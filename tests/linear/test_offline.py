"""The kernels compile, and fit in shared memory, on GPUs that CI does not have."""

import json
import re
from pathlib import Path

import jax
import pytest

import lax_linear as ll
from benchmarks import linear_cases
from benchmarks.linear_attention import forward_function
from benchmarks.offline import GPUS, compile_for, mosaic_usage
from tests.linear.problems import OPS, make_inputs, skip_without_mosaic

pytestmark = pytest.mark.offline


def differentiated(implementation, x, packing):
    def forward_and_backward(x, packing):
        options = {"qk_l2norm": True, "implementation": implementation}
        outputs, vjp = jax.vjp(lambda x: ll.linear_attention(**x, **packing, **options), x)
        return vjp(outputs)

    return forward_and_backward, x, {name: jax.numpy.asarray(a) for name, a in packing.items()}


def on_gpus(usual, *case):
    """An A100 takes an L4's tiles and has more shared memory, so the L4 mostly speaks for it."""
    return [pytest.param(gpu, *case, marks=() if gpu in usual else pytest.mark.exhaustive) for gpu in GPUS]


@pytest.mark.parametrize(
    ("gpu", "op", "dtype", "key_dim", "value_dim", "packing"),
    [
        *on_gpus(GPUS, "simple_gla", "bfloat16", 128, 128, {}),
        *on_gpus(["l4", "h100"], "gdn", "bfloat16", 256, 512, {"mask": [[True] * 200]}),
        *on_gpus(["h100"], "gdn", "bfloat16", 256, 64, {}),
        *on_gpus(["l4"], "gla", "bfloat16", 512, 24, {"segment_ids": [[0] * 200]}),
        *on_gpus(["l4", "h100"], "kda", "bfloat16", 128, 128, {"cu_seqlens": [0, 200]}),
        *on_gpus(["h100"], "gla", "bfloat16", 256, 128, {"mask": [[True] * 200]}),
        *on_gpus(["l4"], "kda", "float32", 64, 64, {}),
    ],
)
def test_triton_kernels_compile(gpu, op, dtype, key_dim, value_dim, packing):
    gate, delta = OPS[op]
    x = make_inputs(f"raw_{gate}", delta, shape=(1, 200, 1, 2, key_dim, value_dim), dtype=dtype)
    program = compile_for(gpu, *differentiated("triton", x, packing))
    for kernel in ("fwd_intra", "fwd_state", "bwd_state", "bwd_intra"):
        assert f"linear_attention_{kernel}" in program.as_text()


@pytest.mark.parametrize(
    ("gate", "sizes", "packing", "launches"),
    [
        ("scalar", (128, 128), {"segment_ids": [[0] * 200]}, 2),
        ("raw_channel", (128, 128), {"cu_seqlens": [0, 200]}, 4),
        ("raw_scalar", (512, 256), {"cu_seqlens": [0, 200]}, 4),
    ],
)
def test_mosaic_kernels_compile(gate, sizes, packing, launches, capfd):
    skip_without_mosaic()
    x = make_inputs(gate, True, shape=(1, 200, 1, 2, *sizes), dtype="bfloat16")
    program = compile_for("h100", *differentiated("mosaic", x, packing))
    assert program.as_text().count('custom_call_target="mosaic_gpu') == launches
    assert "DynamicSliceFusion" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("implementation", "gate", "delta", "shape", "launches"),
    [
        ("mosaic", "scalar", True, (1, 8192, 16, 16, 128, 128), 7),
        ("triton", "scalar", True, (1, 4200, 1, 1, 128, 128), 7),
        pytest.param("mosaic", "channel", False, (1, 4200, 1, 1, 128, 64), 8, marks=pytest.mark.exhaustive),
        pytest.param("mosaic", "channel", True, (1, 4200, 1, 1, 256, 128), 8, marks=pytest.mark.exhaustive),
    ],
)
def test_the_kernels_of_a_split_sequence_compile(implementation, gate, delta, shape, launches):
    """Unsplit, these calls take two to five launches."""
    if implementation == "mosaic":
        skip_without_mosaic()
    x = make_inputs(gate, delta, shape=shape, dtype="bfloat16")
    program = compile_for("h100", *differentiated(implementation, x, {})).as_text()
    assert len(re.findall(r'custom_call_target="[^"]*(?:triton|mosaic)', program)) == launches


def benchmarked(shape):
    """GDN's forward and backward pass, and their arguments."""
    case = linear_cases.Case("mosaic", "gdn", shape)

    def forward_and_backward(x, packing, do):
        o, vjp = jax.vjp(lambda x: forward_function(case)(x, packing), x)
        return o, vjp(do)

    return forward_and_backward, *jax.eval_shape(lambda: linear_cases.make_inputs(case))


def test_hopper_s_scans_hardly_spill():
    """Their shared memory leaves little L1 cache, so a spilled register comes back from L2."""
    skip_without_mosaic()
    usage = mosaic_usage("h100", *benchmarked("train"))
    assert len(usage) == 2 and all(kernel.spilled_bytes <= 64 for kernel in usage.values()), usage


@pytest.mark.parametrize("shape", ["qwen", "wide"])
def test_gdn_needs_no_more_temporary_memory_than_its_peer(shape):
    skip_without_mosaic()
    records = json.loads((Path(linear_cases.__file__).parent / "results/linear_attention.json").read_text())["results"]
    (peer,) = (r for r in records if (r["implementation"], r["op"], r["shape"]) == ("jla", "gdn", shape))
    program = compile_for("h100", *benchmarked(shape))
    assert program.memory_analysis().temp_size_in_bytes <= peer["temp_mb"] * 1e6


@pytest.mark.parametrize(("implementation", "launches"), [("triton", 4), ("mosaic", 2)])
def test_a_scan_over_layers_launches_each_kernel_once(implementation, launches):
    if implementation == "mosaic":
        skip_without_mosaic()

    def layer(x, _):
        return ll.linear_attention(x, x, x, implementation=implementation)[0] * x, None

    gradient = jax.grad(lambda x: jax.lax.scan(layer, x, length=3)[0].sum())
    program = compile_for("h100", gradient, jax.ShapeDtypeStruct((1, 128, 1, 64), jax.numpy.bfloat16)).as_text()
    assert len(re.findall(r'custom_call_target="[^"]*(?:triton|mosaic)', program)) == launches
