"""A large matrix product whose blocks are used up where they are made, and never reach memory as they are.

Two warpgroups take blocks in turn, so that one multiplies while the other finishes its last block. A third copies.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl

from lax_linear.pallas_kernels.mosaic.hopper.pipeline import rendezvous
from lax_linear.pallas_kernels.mosaic.launch import TILE, Ref, interpreted, launch, plgpu, warpgroup

BLOCK = 2 * TILE
ROWS = 2 * BLOCK  # the left factor's rows come in multiples of this
CORNERS = [(top, left) for top in (0, TILE) for left in (0, TILE)]  # of a block's tiles
_CONSUMERS, _MULTIPROCESSORS = 2, 132


@dataclass(frozen=True)
class Tuning:
    stages: int
    slots: int  # sets of tiles that each warpgroup can have on their way to or from memory
    band: int = 2048  # rows that go through every column together, and so stay in the L2 cache
    cluster: int = 2  # blocks that share each copy of the right factor


class Block(NamedTuple):
    top: Array
    left: Array
    multiply: Callable[[], Array]  # waits for the block's turn, and gives it in float32
    shared: SimpleNamespace

    def place(self, top: int, left: int) -> tuple[Any, Any]:
        return pl.ds(self.top + top, TILE), pl.ds(self.left + left, TILE)

    def fetch(self, n: int, sources: Sequence[Ref]) -> None:
        """Start reading the `n`th set of tiles."""
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for which, source in enumerate(sources):
            plgpu.copy_gmem_to_smem(source, self._tile(n, which), self._landed(n))

    def fetched(self, n: int, count: int) -> list[Array]:
        plgpu.barrier_wait(self._landed(n))
        return [self._tile(n, which)[...].astype(jnp.float32) for which in range(count)]

    def store(self, n: int, values: Sequence[Array], destinations: Sequence[Ref]) -> None:
        """Start writing the `n`th set of tiles."""
        plgpu.wait_smem_to_gmem((self.shared.tiles.shape[1] - 1) * len(values), wait_read_only=True)
        for which, value in enumerate(values):
            self._tile(n, which)[...] = value.astype(self.shared.tiles.dtype)
        plgpu.commit_smem()
        for which, destination in enumerate(destinations):
            plgpu.copy_smem_to_gmem(self._tile(n, which), destination)

    def _tile(self, n: int, which: int) -> Ref:
        return self.shared.tiles.at[warpgroup(), n % self.shared.tiles.shape[1], which]

    def _landed(self, n: int) -> Ref:
        return self.shared.landed.at[n % self.shared.tiles.shape[1] * _CONSUMERS + warpgroup()]


def product(
    finish: Callable[[Block, Any, Any], None],
    factors: tuple[Array, Array],
    inputs: Any,
    outputs: Any,
    *,
    name: str,
    tuning: Tuning,
    stored: int,
    fetched: int = 0,
    transposed: bool = False,
) -> Any:
    """Run `finish(block, input_refs, output_refs)` for each block of the product of `factors`, [N,K] and [K,C].

    The second is [C,K] if `transposed`. `stored` and `fetched` count the tiles of a set.
    """
    stages, cluster = tuning.stages, 1 if interpreted() else tuning.cluster
    (rows, depth), columns, dtype = factors[0].shape, factors[1].shape[not transposed], factors[0].dtype
    down, across, steps = rows // (cluster * BLOCK), columns // BLOCK, depth // TILE
    band = max(n for n in range(1, tuning.band // (cluster * BLOCK) + 1) if down % n == 0)
    clusters = min(down * across, 1 if interpreted() else _MULTIPROCESSORS // cluster)
    together = {"collective_axes": "cluster"} if cluster > 1 else {}

    def kernel(refs: tuple[Ref, Ref, Any], out: Any, shared: SimpleNamespace, first: Array) -> None:
        count = lax.div(down * across - first + (clusters - 1), jnp.int32(clusters))

        def corner(job: Array) -> tuple[Array, Array]:
            rest, row = _divmod(first + job * clusters, band)
            bands, column = _divmod(rest, across)
            row = (bands * band + row) * cluster + (lax.axis_index("cluster") if cluster > 1 else 0)
            return row * BLOCK, column * BLOCK

        def reclaim(step: Array) -> None:
            pl.when(step >= stages)(lambda: plgpu.barrier_wait(shared.free.at[_divmod(step, stages)[1]]))

        def copy(job: Array) -> None:
            top, left = corner(job)

            @pl.loop(jnp.int32(0), jnp.int32(steps))
            def _step(step: Array) -> None:
                slot, inner = _divmod(job * steps + step, stages)[1], pl.ds(step * TILE, TILE)
                ready = shared.ready.at[_divmod(job, _CONSUMERS)[1] * stages + slot]
                reclaim(job * steps + step)
                plgpu.copy_gmem_to_smem(refs[0].at[pl.ds(top, BLOCK), inner], shared.left.at[slot], ready)
                right = refs[1].at[pl.ds(left, BLOCK), inner] if transposed else refs[1].at[inner, pl.ds(left, BLOCK)]
                plgpu.copy_gmem_to_smem(right, shared.right.at[slot], ready, **together)

        def multiply(job: Array, total: Ref) -> Array:
            def release(step: Array) -> None:
                if interpreted():
                    plgpu.commit_smem()
                plgpu.barrier_arrive(shared.free.at[_divmod(job * steps + step, stages)[1]])

            @pl.loop(jnp.int32(0), jnp.int32(steps))
            def _step(step: Array) -> None:
                slot = _divmod(job * steps + step, stages)[1]
                plgpu.barrier_wait(shared.ready.at[warpgroup() * stages + slot])
                right = shared.right.at[slot]
                plgpu.wgmma(total, shared.left.at[slot], right.transpose((1, 0)) if transposed else right)
                plgpu.wgmma_wait(1)
                pl.when(step > 0)(lambda: release(step - 1))

            result = total[...]
            release(jnp.int32(steps - 1))
            return result

        def take(turn: Array) -> None:
            job = turn * _CONSUMERS + warpgroup()
            whole = functools.partial(pl.run_scoped, functools.partial(multiply, job), plgpu.ACC((BLOCK, BLOCK)))
            finish(Block(*corner(job), whole, shared), refs[2], out)

        def produce() -> None:
            plgpu.set_max_registers(40, action="decrease")
            pl.loop(jnp.int32(0), count)(copy)
            pl.loop(count * steps, count * steps + stages)(reclaim)

        def consume() -> None:
            plgpu.set_max_registers(232, action="increase")
            pl.loop(jnp.int32(0), lax.div(count - warpgroup() + (_CONSUMERS - 1), jnp.int32(_CONSUMERS)))(take)
            plgpu.wait_smem_to_gmem(0)

        lax.cond(warpgroup() == _CONSUMERS, produce, consume)
        rendezvous(shared.finished)

    def swizzled(*shape: int) -> Any:
        transforms = () if interpreted() else (plgpu.TilingTransform((8, TILE)), plgpu.SwizzleTransform(128))
        return plgpu.SMEM(shape, dtype, transforms=transforms)

    free = functools.partial(plgpu.ClusterBarrier, collective_axes=("cluster",)) if cluster > 1 else plgpu.Barrier
    shared = {
        "left": swizzled(stages, BLOCK, TILE),
        "right": swizzled(stages, *((BLOCK, TILE) if transposed else (TILE, BLOCK))),
        "tiles": swizzled(_CONSUMERS, tuning.slots, stored, TILE, TILE),
        # A consumer has barriers of its own, as it would lose count of the other's turns.
        "ready": plgpu.Barrier(num_arrivals=2, num_barriers=_CONSUMERS * stages),
        "landed": plgpu.Barrier(num_arrivals=fetched, num_barriers=_CONSUMERS * tuning.slots) if fetched else None,
        "free": free(num_barriers=stages),
        "finished": plgpu.Barrier(num_arrivals=_CONSUMERS + 1),
    }
    sizes: dict[str, Any] = {"grid": (clusters,), "warpgroups": _CONSUMERS + 1, "cluster": cluster}
    return launch(kernel, (*factors, inputs), outputs, shared, name=name, **sizes)


def _divmod(n: Array, size: int) -> tuple[Array, Array]:
    return lax.div(n, jnp.int32(size)), lax.rem(n, jnp.int32(size))
