"""Mosaic's chunked kernels as every GPU but Hopper runs them. `--lower-for` puts all other tests through them too."""

import jax
import numpy as np
import pytest

import lax_linear as ll
from benchmarks.offline import CARDS, mosaic_for, mosaic_usage
from lax_linear.pallas_kernels import split_sequence
from tests.linear.problems import ON_GPU, OPS, check, make_inputs, poisoned, run, skip_without_mosaic
from tests.linear.test_offline import differentiated
from tests.support import assert_same_bits, lower_for, pretend_device, runs_kernel

quick = pytest.mark.quick
slow, exhaustive = ([] if ON_GPU else [mark] for mark in (pytest.mark.slow, pytest.mark.exhaustive))

TOKENS = np.arange(150)[None]
MASK = {"mask": (TOKENS < 64) | (TOKENS % 7 > 0)}
SEGMENTS, VARLEN = MASK | {"segment_ids": TOKENS // 90}, MASK | {"cu_seqlens": np.array([0, 0, 65, 140])}
NORMALISED = {"qk_l2norm": True}


@pytest.mark.parametrize(
    ("architecture", "gate", "delta", "shape", "options"),
    [
        pytest.param("sm_80", "scalar", True, (1, 70, 1, 1, 40, 24), NORMALISED, marks=quick),
        pytest.param("sm_120", "channel", False, (1, 150, 1, 1, 64, 64), SEGMENTS, marks=slow),
        *(
            pytest.param(*case, marks=exhaustive)
            for case in (
                ("sm_80", "raw_scalar", True, (1, 150, 2, 4, 128, 128), VARLEN | NORMALISED),
                ("sm_100", "raw_channel", True, (1, 150, 1, 2, 128, 96), VARLEN | NORMALISED),
                ("sm_86", "scalar", False, (1, 150, 1, 2, 192, 128), SEGMENTS | NORMALISED),
                ("sm_89", "raw_bounded_channel", False, (2, 128, 1, 2, 100, 64), NORMALISED),
                ("sm_100", "fixed", False, (2, 128, 1, 1, 128, 192), {}),
                ("sm_89", "scalar", True, (1, 150, 1, 1, 512, 64), SEGMENTS | NORMALISED),
                ("sm_120", "channel", True, (1, 150, 1, 1, 320, 128), VARLEN | NORMALISED),
            )
        ),
    ],
)
def test_mosaic_matches_the_recurrence_whatever_the_padding_holds(architecture, gate, delta, shape, options):
    states = len(options["cu_seqlens"]) - 1 if "cu_seqlens" in options else None
    x = make_inputs(gate, delta, shape=shape, dtype="bfloat16", states=states)
    if delta:
        x["beta"][:, ::3] = 0  # its gradient is recovered from dv
    with lower_for(architecture):
        clean, _ = check("mosaic", x, **options)
        if "mask" in options:
            assert_same_bits(run("mosaic", poisoned(x, options["mask"]), **options), clean)
        call = jax.jit(lambda x: ll.linear_attention(**x, **options, implementation="mosaic"))
        assert runs_kernel(call, x, name="linear_attention_streamed")


@pytest.mark.parametrize("op", [pytest.param(op, marks=exhaustive) for op in OPS])
def test_mosaic_joins_pieces_exactly(op, monkeypatch):
    monkeypatch.setattr(split_sequence, "TUNING", split_sequence.Tuning(least_chunks=1))
    x = make_inputs(*OPS[op], shape=(1, 300, 1, 1, 128, 64), dtype="bfloat16")
    with lower_for("sm_80"):
        check("mosaic", x | {name: x[name] / 20 for name in ("g", "beta") if name in x})


@pytest.mark.parametrize(
    ("gate", "sizes"),
    [pytest.param("raw_channel", (24, 100), marks=exhaustive), pytest.param("scalar", (192, 40), marks=exhaustive)],
)
def test_mosaic_pads_heads_on_hopper_too(gate, sizes):
    check("mosaic", make_inputs(gate, True, shape=(1, 70, 1, 2, *sizes), dtype="bfloat16"), **NORMALISED)


@quick
def test_mosaic_lowers_for_ampere_without_the_cuda_plugin():
    skip_without_mosaic("tensor_cores")
    x = make_inputs("raw_channel", True, shape=(1, 150, 1, 1, 64, 64), dtype="bfloat16")
    function, *arguments = differentiated("mosaic", x, SEGMENTS)
    kind, capability, _, shared_memory = CARDS["a100"]
    with pretend_device(kind), mosaic_for(capability, shared_memory):
        program = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    assert program.as_text().count("custom_call @mosaic_gpu") == 5


@pytest.mark.offline
@pytest.mark.parametrize(
    ("gpu", "op"),
    [
        pytest.param(gpu, op, marks=() if (gpu, op) == ("a10", "gdn") else pytest.mark.exhaustive)
        for gpu in ("a100", "a10", "l4", "b200", "rtx5090")
        for op in OPS
    ],
)
def test_mosaic_compiles_without_serious_spills(gpu, op):
    skip_without_mosaic("tensor_cores")
    gate, delta = OPS[op]
    x = make_inputs(f"raw_{gate}", delta, shape=(1, 150, 1, 2, 128, 128), dtype="bfloat16")
    usage = mosaic_usage(gpu, *differentiated("mosaic", x, SEGMENTS))
    assert len(usage) == 4 + (gate == "channel")
    assert max(kernel.spilled_bytes for kernel in usage.values()) <= 464, usage
