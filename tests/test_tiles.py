"""The products, copies and sums of `mosaic/tiles`: on a GPU as each architecture has them, and else interpreted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from lax_linear.pallas_kernels.mosaic.launch import TILE, launch, plgpu, unavailable
from lax_linear.pallas_kernels.mosaic.tiles import vectors
from lax_linear.pallas_kernels.mosaic.tiles.copies import Window, write_tile
from lax_linear.pallas_kernels.mosaic.tiles.fragments import load_per_row, narrow, ones_before, row_indices, zeros
from lax_linear.pallas_kernels.mosaic.tiles.matmul import matmul, matmul_each
from lax_linear.pallas_kernels.mosaic.tiles.smem import TileArray, synchronize
from lax_linear.pallas_kernels.mosaic.tiles.stream import Reads, TileStream
from lax_linear.pallas_kernels.target import current_target
from tests.support import assert_close, lower_for

STEPS, ROWS, COLUMNS, WRITTEN = 3, 150, 40, 50
KEPT = np.random.default_rng(0).random(TILE) < 0.8


def products(a, b, limits):
    """Four sums over tiles of `a`, which ends early both ways, and of `b`, some of whose rows do not count."""

    def kernel(inputs, outs, shared, _):
        a, b, limits = inputs

        def reads(i):
            top, bits = i * TILE, (limits[0], limits[1])
            return Reads([Window(a, top, rows=ROWS - top, columns=COLUMNS), Window(b, top, TILE, row_bits=bits)])

        def add(_, sums):
            x, y = stream.next(), stream.next(keep_earlier=True)
            causal = narrow(matmul((x, y.T))) * ones_before(row_indices())
            return [*matmul_each([x, x.T], y, onto=sums[:2]), matmul((causal, y), (x.T, y.T), onto=sums[2])]

        stream = TileStream(shared.ring, STEPS, reads)
        sums = stream.loop(add, [zeros()] * 3)
        for out, total in zip(outs, sums, strict=False):
            write_tile(Window(out), shared.out[0], total)
        write_tile(Window(outs[3]), shared.out[0], zeros())
        write_tile(Window(outs[3], rows=limits[2], columns=COLUMNS), shared.out[0].T, sums[0])

    shared = {"ring": TileArray((3,), a.dtype), "out": TileArray((1,))}
    outputs = [jax.ShapeDtypeStruct((TILE, TILE), jnp.bfloat16)] * 4
    return launch(kernel, (a, b, limits), outputs, shared, name="products", grid=(1,))


def operands():
    rng = np.random.default_rng(1)
    a, b = rng.normal(size=(ROWS, COLUMNS)), rng.normal(size=(STEPS * TILE, 2 * TILE))
    b[~np.tile(KEPT, STEPS)] = np.nan
    limits = np.append(np.packbits(KEPT, bitorder="little").view(np.int32), np.int32(WRITTEN))
    return jnp.asarray(a, jnp.bfloat16), jnp.asarray(b, jnp.bfloat16), limits


@pytest.mark.parametrize(
    "architecture", ["sm_80", *(pytest.param(f"sm_{n}", marks=pytest.mark.gpu) for n in (90, 100))]
)
def test_mosaic_masked_copies_and_products_of_either_operand_transposed(architecture):
    if reason := unavailable(current_target(), "tensor_cores"):
        pytest.skip(reason)
    a, b, limits = operands()
    x = np.pad(np.float64(a), ((0, STEPS * TILE - ROWS), (0, TILE - COLUMNS))).reshape(STEPS, TILE, TILE)
    y = np.nan_to_num(np.float64(b))[:, TILE:].reshape(STEPS, TILE, TILE)
    want = [(x @ y).sum(0), (x.mT @ y).sum(0), (np.tril(x @ y.mT, -1) @ y + x.mT @ y.mT).sum(0)]
    want.append(np.pad(want[0].T[:WRITTEN, :COLUMNS], ((0, TILE - WRITTEN), (0, TILE - COLUMNS))))
    with lower_for(architecture):
        assert_close(jax.jit(products)(a, b, limits), want, 5e-3)


@pytest.mark.parametrize("segmented", [False, True])
def test_mosaic_running_sums_go_either_way_within_segments(segmented):
    if reason := unavailable(current_target(), "tensor_cores"):
        pytest.skip(reason)
    forms = [{"reverse": reverse, "own": own} for reverse in (False, True) for own in (True, False)]

    def kernel(rows, out, shared, _):
        for n in range(3):
            vectors.post(shared.rows.at[n], load_per_row(rows.at[n]))
        synchronize()
        terms, segments = [shared.rows.at[n] for n in range(2)], shared.rows.at[2] if segmented else None
        for n, form in enumerate(forms):
            out[n] = vectors.running_sums(terms, segments, **form)
        out[len(forms)] = vectors.total(terms)

    terms = np.random.default_rng(0).integers(-99, 99, (2, TILE))
    ids = np.repeat(range(7), [1, 2, 1, 1, 37, 21, 1]) * segmented
    later, same = np.subtract.outer(range(TILE), range(TILE)), np.equal.outer(ids, ids)
    want = [(same & counts) @ terms.sum(0) for counts in (later >= 0, later > 0, later <= 0, later < 0)]
    shape, shared = jax.ShapeDtypeStruct((len(forms) + 1, TILE), "f"), {"rows": plgpu.SMEM((3, TILE), jnp.float32)}
    got = jax.jit(lambda rows: launch(kernel, rows, shape, shared, name="sums", grid=(1,)))(np.float32([*terms, ids]))
    np.testing.assert_array_equal(got, [*want, np.full(TILE, terms.sum())])
