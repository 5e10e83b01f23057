"""Compile for a GPU on a machine without one. Needs the `cuda` extra and `JAX_PLATFORMS=cpu`."""

import contextlib
import functools
import multiprocessing
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
from jax.interpreters import mlir
from jaxlib import xla_client

from lax_linear.pallas_kernels import compat
from lax_linear.pallas_kernels.mosaic.launch import launch

# Device kind, compute capability, multiprocessors, shared memory per block.
CARDS = {
    "t4": ("Tesla T4", (7, 5), 40, 65536),
    "a100": ("NVIDIA A100-SXM4-80GB", (8, 0), 108, 166912),
    "a10": ("NVIDIA A10G", (8, 6), 80, 101376),
    "l4": ("NVIDIA L4", (8, 9), 58, 101376),
    "h100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 232448),
    "b200": ("NVIDIA B200", (10, 0), 148, 232448),
    "rtx5090": ("NVIDIA GeForce RTX 5090", (12, 0), 170, 101376),
}
GPUS = {name: CARDS[name] for name in ("a100", "l4", "h100")}  # those that the Triton kernels are compiled for


@contextlib.contextmanager
def mosaic_for(capability: tuple[int, int], shared_memory: int) -> Iterator[None]:
    """Left to itself, Mosaic lowers for the GPU that is there, and for Hopper if there is none."""
    if not compat.MOSAIC_SUPPORTED:
        yield
        return
    with (
        mock.patch("jax.experimental.mosaic.gpu.utils._infer_arch", lambda: capability),
        mock.patch("jax.experimental.mosaic.gpu.core._SMEM_SIZE_BOUND", shared_memory),
    ):
        yield


ARCHITECTURES = {f"sm_{major}{minor}": name for name, (_, (major, minor), *_) in CARDS.items()}


@contextlib.contextmanager
def lower_for(architecture: str) -> Iterator[None]:
    """A context in which a Hopper GPU or the interpreter chooses, lowers and limits its kernels as, say, "sm_80" would.

    For Blackwell the kernels are Blackwell's choice, with TMA, but lowered for Hopper. JAX's caches are cleared.
    """
    (_, capability, _, shared_memory), here = CARDS[ARCHITECTURES[architecture]], jax.default_backend()
    with (
        mock.patch(
            "lax_linear.pallas_kernels.target._capability", lambda d: capability if d.platform == here else None
        ),
        mosaic_for(min(capability, (9, 0)), shared_memory),
    ):
        jax.clear_caches()
        try:
            yield
        finally:
            jax.clear_caches()


def gpu_devices(gpu: str, count: int = 1) -> list[Any]:
    kind, (major, minor), cores, shared = CARDS[gpu]
    limits = {
        "threads_per_block_limit": 1024,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "shared_memory_per_block": 49152,
        "shared_memory_per_block_optin": shared,
        "shared_memory_per_core": shared + 1024,
        "core_count": cores,
        "fpus_per_core": 128,
        "registers_per_core_limit": 65536,
        "registers_per_block_limit": 65536,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 65535,
        "block_dim_limit_z": 65535,
        "clock_rate_ghz": 1.98,
        "memory_bandwidth": 3 * 10**12,
        "l2_cache_size": 50 * 2**20,
        "device_memory_size": 80 * 10**9,
    }
    features = "feature_extension: ACCELERATED_FEATURES" if major >= 9 else ""
    info = " ".join(f"{name}: {value}" for name, value in limits.items())
    config = (
        f'platform_name: "CUDA" device_description_str: "{kind}" dnn_version_info {{ major: 9 minor: 10 }} '
        "runtime_version { major: 13 } "  # without which XLA makes no FP8 products
        f"gpu_device_info {{ {info} cuda_compute_capability {{ major: {major} minor: {minor} {features} }} }}"
    )
    return topologies.get_topology_desc(gpu, "cuda", target_config=config, topology=f"1x1x{count}").devices


def _lowered(gpu: str, fn: Callable[..., Any], args: tuple[Any, ...], donate: tuple[int, ...] = ()) -> Any:
    mesh = jax.sharding.Mesh(gpu_devices(gpu), ("device",))
    sharding = jax.NamedSharding(mesh, jax.P())
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), args)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), mosaic_for(CARDS[gpu][1], CARDS[gpu][3]):
        jitted = jax.jit(fn, out_shardings=sharding, donate_argnums=donate)
        return jitted.trace(*shapes).lower(lowering_platforms=("cuda",))


def compile_for(gpu: str, fn: Callable[..., Any], *args: Any, donate: tuple[int, ...] = (), **options: Any) -> Any:
    """The compiled `fn(*args)`. Raises if a kernel does not compile or needs too much shared memory.

    Mosaic's kernels are lowered for `gpu` but assembled for Hopper. `mosaic_usage` assembles them for any card.
    """
    _assemble_for_hopper()
    return _lowered(gpu, fn, args, donate).compile({"xla_gpu_autotune_level": 0, **options})


@functools.cache
def _assemble_for_hopper() -> None:
    """A process assembles all of Mosaic's kernels for the architecture of its first, and fails on any later one."""
    if compat.MOSAIC_SUPPORTED:
        result = jax.ShapeDtypeStruct((1,), "float32")
        empty = functools.partial(launch, lambda *_: None, (), result, {}, name="empty", grid=(1,))
        _compile("h100", _lowered("h100", empty, ()).as_text())


class Usage(NamedTuple):
    registers: int  # of a thread
    spilled_bytes: int


def mosaic_usage(gpu: str, fn: Callable[..., Any], *args: Any) -> dict[str, Usage]:
    """What each Mosaic kernel of `fn(*args)` uses, unless it was compiled before. Each card gets its own process."""
    return _compiler(gpu).submit(_usage, gpu, _lowered(gpu, fn, args).as_text()).result()


@functools.cache
def _compiler(gpu: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _usage(gpu: str, program: str) -> dict[str, Usage]:
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder):
        _compile(gpu, program)
        logs = {path.stem: path.read_text() for path in Path(folder).glob("*.ptxas")}
    patterns = r"Used (\d+) registers", r"(\d+) bytes stack frame"
    return {name: Usage(*(int(re.findall(p, log)[0]) for p in patterns)) for name, log in logs.items()}


def _compile(gpu: str, program: str) -> None:
    """Past JAX's caches."""
    (device,) = gpu_devices(gpu)
    options = xla_client.CompileOptions()
    options.env_option_overrides = [("xla_gpu_autotune_level", 0)]
    with mlir.make_ir_context():
        device.client.compile(mlir.ir.Module.parse(program), xla_client.DeviceList((device,)), options)
