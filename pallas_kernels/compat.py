"""Everything that differs between the supported JAX versions."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import jax

JAX_VERSION: tuple[int, ...] = jax.__version_info__[:3]


def pallas_backend(name: str) -> ModuleType | None:
    """`jax.experimental.pallas.<name>`, or None where this JAX lacks it."""
    try:
        return importlib.import_module(f"jax.experimental.pallas.{name}")
    except ImportError:
        return None


def mosaic_internals() -> tuple[Any, ...]:
    """Mosaic GPU's low-level interface, then MLIR's `ir`, `arith`, `llvm` and `vector`. All None where unsupported."""
    mlir = ("ir", "dialects.arith", "dialects.llvm", "dialects.vector")
    names = ("jax.experimental.mosaic.gpu", *(f"jaxlib.mlir.{name}" for name in mlir))
    usable = MOSAIC_SUPPORTED and pallas_backend("mosaic_gpu") is not None
    return tuple(importlib.import_module(name) if usable else None for name in names)


def inline_reference(*, writes: bool) -> Any:
    """The type of a reference for `inline_mgpu`. A JAX that can mark it read-only needs that mark on inputs."""
    backend: Any = pallas_backend("mosaic_gpu")
    return backend.RefType(write=writes) if hasattr(backend.RefType, "write") else backend.RefType()


# XLA refuses options whose names it does not know.
_KNOWS_OPTIONS = (0, 11, 2) <= JAX_VERSION < (0, 13)
_ONE_GRAPH: dict[str, Any] = {
    "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE"
}
_FOR_ONE_ROW: dict[str, Any] = _ONE_GRAPH | {
    # Small kernels that do not need each other run at once.
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
    # That pass would store the elementwise product of the row and a small matrix.
    "xla_disable_hlo_passes": "dot-strength-reduction",
}


def library_products() -> dict[str, Any]:
    """XLA's options that leave products to cuBLAS, without first compiling and timing kernels of its own."""
    return {"xla_gpu_enable_triton_gemm": False} if _KNOWS_OPTIONS else {}


def branches_on_device() -> dict[str, Any]:
    """XLA's options that put branches and loops into the CUDA graph. Outside it, the host waits for each condition."""
    return _ONE_GRAPH if _KNOWS_OPTIONS else {}


def decoding_options(batch: int, stacked: bool = False) -> dict[str, Any]:
    """XLA's options for a loop of one-token steps on an NVIDIA GPU."""
    if not _KNOWS_OPTIONS:
        return {}
    # For more rows cuBLAS is faster; and only cuBLAS reads one layer's matrix in a stack without a copy.
    return (_FOR_ONE_ROW if batch == 1 else {}) | (library_products() if batch > 1 or stacked else {})


@contextlib.contextmanager
def without_call_stacks() -> Iterator[None]:
    """JAX 0.12.1 hangs in a collective whose call stack differs between processes (say, a writer and the rest)."""
    limit = jax.config.values["jax_traceback_in_locations_limit"]
    jax.config.update("jax_traceback_in_locations_limit", 0)
    try:
        yield
    finally:
        jax.config.update("jax_traceback_in_locations_limit", limit)


def manual_checks() -> Any:
    """Whether `shard_map`'s checks are on, and a context that sets it. JAX has no public name for this."""
    return importlib.import_module("jax._src.config")._check_vma


# Unless a barrier follows a kernel, XLA launches it a second time for a result that a scan both uses and stacks.
# Later versions do not, and log a warning for each such barrier.
XLA_REPEATS_LAUNCHES = JAX_VERSION < (0, 12, 1)

# To write a slice of a bfloat16 array on a CPU, XLA widens all of it to float32 and narrows it into a copy.
CPU_COPIES_BFLOAT16_UPDATES = JAX_VERSION < (0, 11, 2)

# From 0.12 on, Mosaic GPU refuses a strided store to global memory unless it is marked as unoptimized.
MOSAIC_CHECKS_STORES = JAX_VERSION >= (0, 12)

# Mosaic GPU's interface changes with every release, so its kernels run only where they were tested.
MOSAIC_SUPPORTED = (0, 11, 2) <= JAX_VERSION < (0, 12, 3)
