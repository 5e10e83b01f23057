"""The sizes that the selective scan is tuned with."""

from dataclasses import dataclass

from lax_linear.pallas_kernels.selective.runs import Cutting
from lax_linear.pallas_kernels.triton.backend import Schedule


@dataclass(frozen=True)
class Tuning(Cutting):
    chunk: int = 8  # the backward pass holds a chunk of one group in registers
    programs: int = 4096
    warps: int = 1

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.warps)


TUNING = Tuning()
