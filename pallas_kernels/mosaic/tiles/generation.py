"""Which instructions the target has. The interpreter stands in for Hopper unless it is given another capability."""

from lax_linear.pallas_kernels.target import Target, current_target

_AMPERE, _HOPPER = (8, 0), (9, 0)


def on_hopper(target: Target | None = None) -> bool:
    """Whether products are wgmma and copies TMA. All other GPUs take `mma.sync` and `cp.async`."""
    return ((target or current_target()).capability or _HOPPER) == _HOPPER


def before_hopper() -> bool:
    """Ampere and Ada lack `stmatrix` and all arithmetic on bfloat16 but `fma`."""
    return (current_target().capability or _HOPPER) < _HOPPER


def before_ampere() -> bool:
    """Turing's loads cannot ask the L2 cache for 256 bytes."""
    return (current_target().capability or _HOPPER) < _AMPERE
