"""The device that the program being traced will run on."""

import re
from dataclasses import dataclass

import jax

# An abstract mesh names its device but not the compute capability.
_CAPABILITIES = {
    r"[VP]100": (7, 0),
    r"T4|RTX 20\d\d": (7, 5),
    r"A[18]00|A30": (8, 0),
    r"A10G?|A16|A40|RTX A\d+|RTX 30\d\d": (8, 6),
    r"L4|L20|L40S?|RTX 40\d\d|Ada": (8, 9),
    r"G?H[128]00|H20": (9, 0),
    r"G?B[123]00": (10, 0),
    r"RTX 50\d\d|RTX PRO|GB10": (12, 0),
}
# In KiB, the most that a block can have. Any other GPU from Ampere on has at least 99.
_SHARED_MEMORY = {(7, 5): 64, (8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}


@dataclass(frozen=True)
class Target:
    platform: str  # "cpu", "gpu" or "tpu"
    kind: str
    capability: tuple[int, int] | None = None  # known for NVIDIA GPUs only

    @property
    def interpreted(self) -> bool:
        """Whether kernels run in Pallas's interpreter here."""
        return self.platform == "cpu"

    @property
    def shared_memory(self) -> int:
        """The bytes that a block can have. The interpreter stands in for Hopper."""
        return 1024 * _SHARED_MEMORY.get(self.capability or (9, 0), 99)


def current_target() -> Target:
    """The abstract mesh's device if there is one, so that export sees the GPU path; else the default device."""
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    device = _default_device()
    if abstract is None or abstract.device_kind == device.device_kind:
        return Target(device.platform, device.device_kind, _capability(device))
    kind = abstract.device_kind
    for pattern, capability in _CAPABILITIES.items():
        if re.search(rf"\b({pattern})\b", kind):
            return Target("gpu", kind, capability)
    return Target("cpu" if kind == "cpu" else "tpu" if "TPU" in kind else "gpu", kind)


def _capability(device: jax.Device) -> tuple[int, int] | None:
    version = re.fullmatch(r"(\d+)\.(\d+)", str(getattr(device, "compute_capability", "")))
    return (int(version[1]), int(version[2])) if version else None


def _default_device() -> jax.Device:
    chosen = jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if chosen is None or isinstance(chosen, str) else chosen
