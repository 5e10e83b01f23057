"""The tile sizes of each pass."""

import dataclasses
from dataclasses import dataclass

from jax import Array
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.attention import AttentionOperands
from lax_linear.pallas_kernels.flash.driver import WIDEST
from lax_linear.pallas_kernels.flash.splitting import Splitting
from lax_linear.pallas_kernels.target import current_target
from lax_linear.pallas_kernels.triton.backend import Schedule, tile_size

_SHARED_KB = {(8, 0): 150, (9, 0): 224, (10, 0): 180}  # for tiles, by compute capability


@dataclass(frozen=True)
class Tiling:
    """A program keeps `resident` tokens of one side and loops over the other side, `streamed` tokens at a time."""

    resident: int
    streamed: int
    warps: int
    stages: int

    @property
    def schedule(self) -> Schedule:
        return Schedule(self.warps, self.stages)


@dataclass(frozen=True)
class Tuning(Splitting):
    # For 16-bit heads of 128 channels on Hopper; `fitted` shrinks them for everything else.
    forward: Tiling = Tiling(resident=128, streamed=64, warps=8, stages=3)
    query_gradients: Tiling = Tiling(resident=128, streamed=64, warps=8, stages=3)
    key_gradients: Tiling = Tiling(resident=128, streamed=64, warps=8, stages=2)
    whole_rows: int = 320  # the most channels of which one warp sums 16 whole rows


TUNING = Tuning()


def leading(size: int, traced: Array) -> pl.Slice:
    """The slice `:size` for a masked access. Pallas lets it overhang the array only if its start is traced."""
    return pl.ds(traced * 0, size)


def widths(x: AttentionOperands) -> tuple[int, int]:
    """The channels that tiles of keys and of values take up."""
    return sum(tile_size(k.shape[3], WIDEST) for k in x.k), tile_size(x.values.shape[3], WIDEST)


def fitted(tiling: Tiling, x: AttentionOperands, tokens: int, *, summed: int, kept: int) -> Tiling:
    """Shrink `tiling` to hold `tokens` tokens, each with `summed` channels in registers and `kept` in shared memory."""
    resident, streamed, warps, stages = dataclasses.astuple(tiling)
    budget = 1024 * _SHARED_KB.get(current_target().capability or (9, 0), 90)
    channel_bytes = x.values.dtype.itemsize
    if channel_bytes > 2:  # an accurate product keeps two parts of each operand
        resident, streamed, stages, channel_bytes = min(resident, 32), min(streamed, 32), 1, 2 * channel_bytes
    if summed > TUNING.whole_rows:  # too many for a warp to sum 16 whole rows, so the warps split the channels
        resident = min(resident, 16 if summed > 512 else 32)
    elif summed > 256:
        streamed = min(streamed, 32)
    resident = tile_size(tokens, resident)

    def too_large() -> bool:
        return (resident * kept + stages * streamed * sum(widths(x))) * channel_bytes > budget

    if too_large():
        stages = min(stages, 2)
    for least_streamed, least_held in ((32, 64), (16, 16)):
        while too_large() and streamed > least_streamed:
            streamed //= 2
        while too_large() and resident > least_held:
            resident //= 2
    warps = 8 if summed > TUNING.whole_rows else min(warps, max(4, resident // 16))
    return Tiling(resident, streamed, warps, 1 if too_large() else stages)
