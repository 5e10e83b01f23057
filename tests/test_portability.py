"""Mosaic GPU alone serves every op on every architecture, as it must where JAX has no Triton backend."""

import logging

import jax
import pytest

from benchmarks.offline import CARDS
from lax_linear._ops import backends, probes
from tests.decoding.problems import needs_mosaic
from tests.support import only_mosaic, pretend_card

pytestmark = needs_mosaic

FUSED_ON_HOPPER = {"prompt_conv", "swiglu", "linear_cross_entropy", "fp8_rounding"}  # elsewhere, step by step
ON_TURING = ("decode", "decode_step")  # of those whose probes need no bfloat16 arithmetic


class ChoiceError(Exception):
    """Ends a trace at the op's choice, before a kernel is traced."""


def ops_of(card):
    return ON_TURING if card == "t4" else [op for op in probes.PROBES if card == "h100" or op not in FUSED_ON_HOPPER]


@pytest.mark.quick
@pytest.mark.parametrize("card", CARDS)
def test_no_op_falls_to_xla_for_bfloat16_with_only_mosaic(card, caplog, monkeypatch):
    def stop(record):
        if record.op == op:
            raise ChoiceError(record.implementation, record.getMessage())

    caplog.set_level(logging.INFO, "lax_linear")
    monkeypatch.setattr(logging.getLogger("lax_linear"), "handle", stop)
    assert probes.PROBES.keys() >= {op for op, table in backends.BACKENDS.items() if table}
    with only_mosaic(), pretend_card(card):
        for op in set(ops_of(card)) - {"swiglu"}:  # whose default needs more tokens than a probe has
            for probe in probes.PROBES[op]:
                with pytest.raises(ChoiceError) as choice:
                    jax.eval_shape(lambda probe=probe: probe(None))
                assert choice.value.args[0] == "mosaic", choice.value.args[1]


@pytest.mark.exhaustive  # where there is a CUDA plugin, each op's offline tests compile its kernels too
@pytest.mark.parametrize(("card", "op"), [(card, op) for card in CARDS for op in ops_of(card)])
def test_every_mosaic_kernel_lowers(card, op):
    with only_mosaic(), pretend_card(card):
        lowered = jax.jit(lambda: probes.PROBES[op][0]("mosaic")).trace().lower(lowering_platforms=("cuda",))
    assert "mosaic_gpu" in lowered.as_text()
