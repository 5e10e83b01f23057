import jax
import pytest

from lax_linear._ops.softmax import blockwise
from lax_linear.pallas_kernels.mosaic.selective import block as mosaic_selective
from lax_linear.pallas_kernels.triton.flash import tuning as flash
from lax_linear.pallas_kernels.triton.selective import tuning as selective


@pytest.fixture(scope="module")
def small_blocks():
    """Blocks and runs so small that short sequences have many. JAX's caches do not know about these settings."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blockwise, "BLOCK", 16)
        patch.setattr(selective, "TUNING", selective.Tuning(shortest_run=12))
        patch.setattr(mosaic_selective, "TUNING", mosaic_selective.Tuning(chunk=8, shortest_run=12))
        small = flash.Tiling(resident=16, streamed=16, warps=4, stages=2)
        patch.setattr(flash, "TUNING", flash.Tuning(forward=small, query_gradients=small, key_gradients=small))
        jax.clear_caches()
        yield
    jax.clear_caches()
