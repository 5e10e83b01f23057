"""Lists the kernels that differ from those that last passed on a GPU, and exits 1 if any does. Needs no GPU.

The interpreter never reaches a kernel's PTX, so only a GPU vouches for it. There, `pytest tests/test_gpu_record.py`
checks each case of `tests/kernel_cases.py` and records a digest of its kernels as lowered for an H100.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import jax
from jax.interpreters import mlir
from jaxlib.mlir import ir

from benchmarks.offline import ARCHITECTURES, CARDS, mosaic_for
from tests.support import pretend_device

RECORD = Path(__file__).with_name("gpu_record.json")
PROPERTY = "gpu_record"  # under which a test reports (case, entry)

# For each backend's custom call, the setting that holds the kernel as MLIR bytecode.
_CODE = {"mosaic_gpu_v2": "module", "__gpu$xla.gpu.triton": "ir"}
_SETTINGS = "mhlo.backend_config"
_SERIAL_NUMBER = "mosaic_gpu.dump_basename"  # counts the kernels that the process has lowered


def lowered_kernels(function, *args, architecture=None):
    """{digest: name} of the kernels that `function(*args)` launches on an H100, or on that architecture."""
    kind, capability, _, shared_memory = CARDS[ARCHITECTURES[architecture or "sm_90"]]
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), args)
    with pretend_device(kind), mosaic_for(min(capability, (9, 0)), shared_memory):
        module = jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).compiler_ir()
    calls = []

    def visit(operation):
        if operation.name == "stablehlo.custom_call" and operation.attributes["call_target_name"].value in _CODE:
            calls.append(operation)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return dict(map(_digest, calls))


def _digest(call):
    """Of the kernel's code, launch settings and operand types, without its name and source locations."""
    settings = {entry.name: entry.attr for entry in call.attributes[_SETTINGS]}
    name, code = _parse(settings.pop(_CODE[call.attributes["call_target_name"].value]).value_bytes, "name" in settings)
    launch = [f"{key}={value}" for key, value in settings.items() if key not in ("name", "kernel_hash")]
    operands = [str(value.type) for value in (*call.operands, *call.results)]
    aliases = [str(call.attributes[key]) for key in call.attributes if key == "output_operand_aliases"]
    text = "\n".join([code.replace(name, ""), *launch, *operands, *aliases])
    return hashlib.sha256(text.encode()).hexdigest()[:16], name


def _parse(bytecode, is_triton):
    """A kernel's name and its IR as text, in which values are numbered."""
    with mlir.make_ir_context() as context:
        context.allow_unregistered_dialects = True
        if is_triton:
            from jaxlib.triton import dialect
        else:
            from jax.experimental.mosaic.gpu import dialect
        dialect.register_dialect(context)
        module = ir.Module.parse(bytecode)
        if _SERIAL_NUMBER in module.operation.attributes:
            del module.operation.attributes[_SERIAL_NUMBER]
        named = [op.attributes["sym_name"].value for op in module.body if op.regions and op.regions[0].blocks]
        return named[0].removesuffix("_mosaic_gpu"), module.operation.get_asm(print_generic_op_form=True)


def case_kernels(case):
    return lowered_kernels(case.program(case.implementation), case.arrays(), architecture=case.architecture)


def read(path):
    """{case: {"card": …, "jax": …, "kernels": {digest: name}}}"""
    return json.loads(path.read_text()) if path.exists() else {}


class Recorder:
    """A pytest plugin. Under xdist it runs in the main process, which alone writes the file.

    It writes after each case, so a run that is cut short keeps what passed. Cases that do not run keep what they had.
    """

    def __init__(self, path):
        self.path = path

    def pytest_runtest_logreport(self, report):
        if report.when == "call" and (result := dict(report.user_properties).get(PROPERTY)):
            from tests.kernel_cases import CASES

            name, entry = result
            record = read(self.path if self.path.exists() else RECORD) | {name: entry if report.passed else None}
            self.path.write_text(json.dumps({n: record[n] for n in CASES if record.get(n)}, indent=2) + "\n")


def differences(name, kernels, entry):
    """A line for each of a case's kernels that the recorded run did not launch."""
    if entry is None:
        return [f"{name}: {kernel} has no run on record" for kernel in kernels.values()]
    run = f"{entry['card']} under JAX {entry['jax']}"
    new = [kernel for digest, kernel in kernels.items() if digest not in entry["kernels"]]
    gone = [kernel for digest, kernel in entry["kernels"].items() if digest not in kernels and kernel not in new]
    return [
        *(f"{name}: {kernel} differs from what ran on {run}" for kernel in new),
        *(f"{name}: {kernel} ran on {run} and is no longer launched" for kernel in gone),
    ]


def main(argv=None):
    from tests.kernel_cases import CASES  # needs Flax, which conftest.py must do without

    parser = argparse.ArgumentParser(prog="python -m tests.gpu_record", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="only the cases whose names contain one of these")
    parser.add_argument("--record", type=Path, default=RECORD, help="default: tests/gpu_record.json")
    options = parser.parse_args(argv)
    names = [name for name in CASES if any(part in name for part in options.cases or [""])]
    if not names:
        parser.error(f"no such case; there are {', '.join(CASES)}")
    record, stale = read(options.record), 0
    for name in names:
        lines = differences(name, case_kernels(CASES[name]), record.get(name))
        stale += bool(lines)
        for line in lines:
            print(line, flush=True)
    print(f"{len(names) - stale} of {len(names)} cases match the record under JAX {jax.__version__}.")
    if stale:
        print("To renew it, run `pytest -n 12 tests/test_gpu_record.py` on a Hopper GPU.")
    return int(stale > 0)


if __name__ == "__main__":
    sys.exit(main())
