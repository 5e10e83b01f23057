"""Each case of the GPU record against its reference, and the record's own machinery."""

import contextlib
import json
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import lax_linear as ll
from lax_linear.pallas_kernels.mosaic.hopper import wgmma
from lax_linear.pallas_kernels.target import current_target
from lax_linear.pallas_kernels.triton import backend as triton
from tests import gpu_record
from tests.kernel_cases import CASES
from tests.linear.problems import skip_without_mosaic
from tests.support import BOUNDS, assert_close, lower_for, runs_kernel


def check(case):
    arrays, kernels = case.arrays(), jax.jit(case.program(case.implementation))
    assert runs_kernel(kernels, arrays)
    wide = jax.tree.map(lambda a: a.astype(np.float32) if jnp.issubdtype(a.dtype, jnp.floating) else a, arrays)
    got, want = kernels(arrays), jax.jit(case.program(case.reference))(wide)
    for result, expected, bound in zip(got, want, BOUNDS[case.dtype], strict=True):
        assert_close(result, expected, bound)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_case_matches_its_reference_on_the_gpu(name, record_property):
    case, target = CASES[name], current_target()
    if case.implementation == "mosaic":
        skip_without_mosaic()
    if target.capability == (9, 0):  # other cards run other code than the digests describe
        entry = {"card": target.kind, "jax": jax.__version__, "kernels": gpu_record.case_kernels(case)}
        record_property(gpu_record.PROPERTY, (name, entry))
        assert entry["kernels"]
    stands_in = case.architecture and target.capability == (9, 0)
    with lower_for(case.architecture) if stands_in else contextlib.nullcontext():
        check(case)


@pytest.mark.offline
@pytest.mark.parametrize("name", ["mosaic-mamba3", "mosaic-rwkv7"])
def test_the_family_s_further_buffers_fit_in_shared_memory(name):
    skip_without_mosaic()
    assert "linear_attention_bwd_state" in gpu_record.case_kernels(CASES[name]).values()


def scaling(name="scale", factor=2.0, warps=4):
    def kernel(x, y, _):
        y[...] = x[...] * factor

    def call(x):
        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return triton.launch(kernel, x, shape, name=name, grid=(1,), schedule=triton.Schedule(warps))

    return gpu_record.lowered_kernels(call, np.zeros(64, np.float32))


@pytest.mark.offline
def test_a_digest_follows_the_code_and_the_launch_but_not_the_name():
    ((digest, name),) = scaling().items()
    assert name == "scale" and scaling(name="double") == {digest: "double"}
    assert len({digest, *scaling(factor=3.0), *scaling(warps=8)}) == 3


@pytest.mark.offline
def test_a_broken_accumulation_in_ptx_changes_the_digest(monkeypatch):
    skip_without_mosaic()

    def digests():
        jax.clear_caches()
        x = jax.ShapeDtypeStruct((1, 64, 1, 64), jnp.bfloat16)
        return gpu_record.lowered_kernels(lambda x: ll.linear_attention(x, x, x, implementation="mosaic"), x)

    sound, assembly = digests(), wgmma.assembly
    assert sound and digests() == sound
    monkeypatch.setattr(
        wgmma, "assembly", lambda code, *a, **k: assembly(code.replace("1, 1, 1,", "0, 1, 1,"), *a, **k)
    )
    assert not digests().keys() & sound.keys()
    jax.clear_caches()


def entry(kernels):
    return {"card": "H100", "jax": "0.11.2", "kernels": kernels}


def test_a_run_records_what_passed_drops_what_failed_and_keeps_the_rest(tmp_path):
    path, old, new = tmp_path / "record.json", entry({"1": "old"}), entry({"2": "new"})
    path.write_text(json.dumps(dict.fromkeys(("conv", "flash", "decode", "a case that is gone"), old)))
    recorder = gpu_record.Recorder(path)
    for name, passed in (("conv", True), ("flash", False)):
        properties = [(gpu_record.PROPERTY, (name, new))]
        recorder.pytest_runtest_logreport(SimpleNamespace(when="call", passed=passed, user_properties=properties))
    assert gpu_record.read(path) == {"conv": new, "decode": old}


@pytest.mark.parametrize(
    ("recorded", "complaint"),
    [
        ({"1": "renamed"}, None),
        ({"2": "backward"}, "flash-packed: backward differs from what ran on H100 under JAX 0.11.2"),
        (
            {"1": "backward", "2": "forward"},
            "flash-packed: forward ran on H100 under JAX 0.11.2 and is no longer launched",
        ),
        (None, "flash-packed: backward has no run on record"),
    ],
)
def test_the_command_lists_the_kernels_that_differ(recorded, complaint, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu_record, "case_kernels", lambda _: {"1": "backward"})
    (path := tmp_path / "record.json").write_text(json.dumps({"flash-packed": entry(recorded)} if recorded else {}))
    assert gpu_record.main(["flash-packed", "--record", str(path)]) == (complaint is not None)
    assert capsys.readouterr().out.startswith(complaint or "1 of 1 cases match")
