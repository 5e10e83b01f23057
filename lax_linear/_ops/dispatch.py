"""The choice of implementation, shared by every op."""

import logging
import warnings
from collections.abc import Callable
from typing import Any

from lax_linear._ops import backends, selfcheck
from lax_linear._ops.backends import BACKENDS, IMPLEMENTATIONS, PLAIN, Needs
from lax_linear.pallas_kernels.target import Target, current_target

logger = logging.getLogger("lax_linear")

_warned: set[str] = set()


def choose_implementation(
    op: str, requested: str | None, *operands: Any, needs: Needs | None = None, warn: bool = True
) -> str:
    """The implementation to run `op` with: "reference", "xla" or one of its backends.

    Args:
        op: its name in `BACKENDS` and in messages.
        requested: the user's `implementation`. A named one is returned or refused, never replaced.
        operands: what the backends' `unsupported` takes before the target.
        needs: the capabilities without which a backend is refused.
        warn: whether ending up without a kernel on a GPU costs enough to say so.
    """
    known = dict.fromkeys((*IMPLEMENTATIONS, *BACKENDS[op]))
    if requested is not None and requested not in known:
        raise ValueError(f"implementation must be None or one of {', '.join(map(repr, known))}, got {requested!r}")
    target = current_target()

    def unsupported(name: str) -> str | None:
        if name not in BACKENDS[op]:
            return "this op has no such kernel"
        if (module := backends.installed(op, name)) is None:
            return "it is not part of this installation"
        lacking = (reason for need, reason in (needs or {}).items() if not backends.can(op, name, need))
        return next(lacking, None) or module.unsupported(*operands, target)

    def passed_over(name: str) -> str | None:
        """A backend whose `slower` gives a reason is the default only where no other can run."""
        if reason := unsupported(name):
            return reason
        slower = getattr(backends.kernels(op, name), "slower", None)
        reason = slower(*operands, target) if slower else None
        return reason if reason and not all(unsupported(other) for other in BACKENDS[op] if other != name) else None

    if requested is None:
        return _fastest(op, passed_over, target, warn)
    if requested not in PLAIN and (reason := unsupported(requested)) is not None:
        raise NotImplementedError(f"{op} cannot run with implementation={requested!r}: {reason}")
    _log(op, requested, target, "as requested")
    return requested


def _fastest(op: str, unsupported: Callable[[str], str | None], target: Target, warn: bool) -> str:
    reasons: list[str] = []
    for name in BACKENDS[op]:
        reason = "a CPU can only interpret it" if target.interpreted else unsupported(name)
        if reason is None and (reason := selfcheck.objection(op, name, target)):
            _warn_once(f"{op} does not use its {name} kernel: {reason}")
        if reason is None:
            _log(op, name, target, "; ".join(reasons) or "the fastest")
            return name
        reasons.append(f"not {name}: {reason}")
    why = "; ".join(reasons)
    _log(op, "xla", target, why or "the fastest")
    if warn and reasons and target.platform == "gpu":
        _warn_once(f"{op} runs without a GPU kernel, which is slower ({why})")
    return "xla"


def _warn_once(message: str) -> None:
    if message not in _warned:
        _warned.add(message)
        warnings.warn(message, RuntimeWarning, stacklevel=5)


def _log(op: str, chosen: str, target: Target, why: str) -> None:
    logger.info("%s: %s on %s (%s)", op, chosen, target.kind, why, extra={"op": op, "implementation": chosen})
