"""On a GPU that the suite has not passed on, kernels are checked before they are picked."""

import dataclasses
import functools
import warnings

import jax
import numpy as np
import pytest

import lax_linear as ll
from lax_linear._ops import dispatch, selfcheck
from lax_linear._ops.decoding import run
from lax_linear.cli import main
from lax_linear.pallas_kernels.target import Target
from lax_linear.pallas_kernels.triton.decode import tokens as kernel
from tests.conftest import ON_GPU
from tests.decoding.problems import problem, truth
from tests.support import assert_close, pretend_device, runs_kernel


@pytest.fixture
def checks(monkeypatch):
    """Treat this machine's device as an unproven GPU, and list the checks that run."""
    ran, check = [], selfcheck.check
    monkeypatch.setattr(dispatch, "current_target", lambda: Target("gpu", "NVIDIA L4", (8, 9)))
    monkeypatch.setitem(dispatch.BACKENDS, "decode", {"triton": dispatch.BACKENDS["decode"]["triton"]})
    monkeypatch.setattr(dispatch, "_warned", set())
    monkeypatch.setattr(selfcheck, "unproven_device", lambda target: jax.devices()[0])
    monkeypatch.setattr(selfcheck, "check", lambda *args: ran.append(args[:2]) or check(*args))
    jax.clear_caches()
    yield ran
    selfcheck._remembered.cache_clear()
    jax.clear_caches()


def test_a_sound_kernel_is_checked_once_outside_the_trace_and_then_used(checks):
    x, pool = problem()
    mapped = jax.vmap(lambda pool: ll.decode(**x, state=pool))
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        program = str(jax.make_jaxpr(mapped)(pool[None]))
        assert runs_kernel(lambda: ll.verify(**x, state=pool), name="decode_tokens")
    assert program.count("pallas_call") == 1
    assert checks == [("decode", "triton")]


def wrong_scale(sound, x, routes, held, options):
    return sound(x, routes, held, dataclasses.replace(options, scale=options.scale * 1.1))


def not_a_number(sound, x, routes, held, options):
    return sound(x, routes, held, dataclasses.replace(options, scale=np.nan))


def no_lowering(sound, *args, **options):
    raise NotImplementedError("Unimplemented primitive in Pallas GPU lowering")


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (wrong_scale, "differs from the reference by 0.1"),
        pytest.param(not_a_number, "differs from the reference by nan", marks=pytest.mark.slow),
        (no_lowering, "raised NotImplementedError: Unimplemented primitive"),
    ],
)
def test_a_faulty_kernel_is_replaced_with_a_warning(checks, monkeypatch, fault, message):
    sound = kernel.run
    monkeypatch.setattr(kernel, "run", lambda *args, **options: fault(sound, *args, **options))
    x, pool = problem()
    with pytest.warns(RuntimeWarning) as caught:
        got = jax.jit(lambda x: ll.decode(**x, state=pool))(x)
    assert any(
        f"does not use its triton kernel: its self-check on NVIDIA L4 {message}" in str(w.message) for w in caught
    )
    assert_close(got, truth(x, pool), 5e-5)


def test_the_command_reports_each_implementation_and_fails_with_one(checks, monkeypatch, capsys):
    assert main(["check", "--op", "decode", "--interpret"]) == 0
    device, versions, *rows = capsys.readouterr().out.splitlines()
    assert jax.devices()[0].device_kind in device and jax.__version__ in versions
    assert [row.split()[:4] for row in rows] == [["decode", name, "ok", "error"] for name in ("triton", "xla")]
    monkeypatch.setattr(kernel, "run", functools.partial(no_lowering, None))
    run.run.clear_cache()
    assert main(["check", "--op", "decode", "--interpret"]) == 1
    assert "failed       raised NotImplementedError" in capsys.readouterr().out


def test_a_named_implementation_is_not_checked(checks):
    x, pool = problem()
    assert runs_kernel(lambda: ll.decode(**x, state=pool, implementation="triton"))
    assert not checks


def test_proven_and_abstract_devices_are_not_checked(monkeypatch):
    monkeypatch.setattr(selfcheck, "check", lambda *args: pytest.fail("a check ran"))
    x, pool = problem()
    for kind in ("NVIDIA H100 80GB HBM3", "NVIDIA A30"):
        with pretend_device(kind):
            assert runs_kernel(lambda: ll.decode(**x, state=pool))


def test_only_cards_and_versions_that_the_suite_has_not_passed_on_are_checked(monkeypatch):
    device = jax.local_devices()[0]
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    kind, version = device.device_kind, jax.__version__
    for proven, checked in (([(kind, "0.1"), ("another", version)], device), ([(kind, version)], None)):
        monkeypatch.setattr(selfcheck, "PROVEN", proven)
        assert selfcheck.unproven_device(Target("gpu", device.device_kind, (9, 0))) == checked


def test_a_gpu_older_than_turing_takes_the_xla_path(monkeypatch):
    monkeypatch.setattr(dispatch, "_warned", set())
    x, pool = problem()
    with pretend_device("Tesla V100"), pytest.warns(RuntimeWarning, match="older than Ampere"):
        assert not runs_kernel(lambda: ll.decode(**x, state=pool))


@pytest.mark.many_launches
@pytest.mark.parametrize(
    ("op", "implementation"),
    [
        pytest.param(op, name, marks=[] if ON_GPU else [pytest.mark.slow])
        for op, names in selfcheck.families().items()
        for name in names
    ],
)
def test_every_family_passes_its_check(op, implementation):
    verdict = selfcheck.check(op, implementation, jax.devices()[0])
    assert verdict.status == "ok" or (verdict.status == "unsupported" and implementation != "triton"), verdict
