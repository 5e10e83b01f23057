"""The devices of a run: `--mesh`, and the options that join several hosts."""

import argparse
import math
import re
import signal
from typing import Any

import jax
import numpy as np

from lax_linear.cli.options import number

AXES = ("data", "model", "sequence")


def add_arguments(parser: argparse._ActionsContainer) -> None:
    default = "default: one device, or with several processes all of them for data"
    parser.add_argument("--mesh", type=parse_mesh, metavar="data=N,model=N,sequence=N", help=default)
    parser.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens, in a run on several hosts")
    parser.add_argument("--processes", type=number(int, 1), metavar="N", help="how many there are")
    parser.add_argument("--process-id", type=number(int, 0), metavar="I", help="which this is, from 0")


def parse_mesh(text: str) -> dict[str, int]:
    """An argparse type for sizes such as "data=2,model=4"."""
    sizes: dict[str, int] = {}
    for name, _, size in (part.strip().partition("=") for part in text.split(",")):
        if name not in AXES or name in sizes:
            raise argparse.ArgumentTypeError(f"expected each of {', '.join(AXES)} at most once, got {text!r}")
        sizes[name] = int(number(int, 1)(size))
    return sizes


def join_hosts(coordinator: str | None, processes: int | None, process_id: int | None) -> None:
    """Before anything uses a device."""
    if coordinator is None and processes is None and process_id is None:
        return
    if coordinator is None or processes is None or process_id is None:
        raise ValueError("a run on several hosts needs all of --coordinator, --processes and --process-id")
    if not re.fullmatch(r".+:\d+", coordinator):
        raise ValueError(f"--coordinator must be HOST:PORT, got {coordinator!r}")
    if process_id >= processes:
        raise ValueError(f"--process-id counts from 0, so it must be below --processes {processes}, got {process_id}")
    # A process that fails alone waits this long for the others before it takes them down.
    options: dict[str, Any] = {"cluster_detection_method": "deactivate", "shutdown_timeout_seconds": 30}
    jax.distributed.initialize(coordinator, processes, process_id, **options)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # JAX would only note it, and a cancelled job would go on.


def make_mesh(sizes: dict[str, int] | None, rows: int, length: int) -> jax.sharding.Mesh | None:
    """A mesh with all three axes for batches of this shape, or None for one device."""
    found, several_hosts = jax.device_count(), jax.process_count() > 1
    if sizes is None and not several_hosts:
        return None
    sizes = dict.fromkeys(AXES, 1) | (sizes or {"data": found})
    for name, total, what in (("data", rows, "rows of a batch"), ("sequence", length, "tokens of a row")):
        if total % sizes[name]:
            raise ValueError(f"--mesh {name}={sizes[name]} does not divide the {total} {what}")
    if sizes["model"] > 1 and sizes["sequence"] > 1:
        raise ValueError("--mesh takes model or sequence, not both")
    if (needed := math.prod(sizes.values())) > found:
        hint = f"; for virtual ones set JAX_NUM_CPU_DEVICES={needed}" if jax.default_backend() == "cpu" else ""
        raise ValueError(f"--mesh needs {needed} devices, but there are {found}{hint}")
    if several_hosts and needed < found:
        raise ValueError(f"--mesh has {needed} devices, but must use all {found} that the processes have")
    shape, types = tuple(sizes.values()), (jax.sharding.AxisType.Auto,) * len(AXES)
    if several_hosts:  # `jax.make_mesh` refuses GPUs on separate hosts. In this order "data" is the axis between them.
        return jax.sharding.Mesh(np.reshape(jax.devices(), shape), AXES, axis_types=types)
    return jax.make_mesh(shape, AXES, axis_types=types, devices=jax.devices()[:needed])


def shardings(tree: Any) -> Any:
    """Where the arrays of a model, or of its optimizer, lie on the current mesh, or on the one device."""
    from lax_linear import models

    if (mesh := jax.sharding.get_mesh()).empty:
        return jax.tree.map(lambda _: jax.sharding.make_single_device_sharding(jax.devices()[0]), tree)
    return models.parameter_shardings(tree, mesh, fsdp="data", tensor="model")
