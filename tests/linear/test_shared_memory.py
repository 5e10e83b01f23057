"""Every launch that Mosaic can be asked for fits in its GPU's shared memory. They are too many to compile."""

import itertools
import math

import jax
import jax.numpy as jnp
import pytest

import lax_linear as ll
from benchmarks.offline import CARDS
from lax_linear.pallas_kernels.mosaic.launch import plgpu
from tests.linear.problems import OPS, skip_without_mosaic
from tests.support import pretend_device

ALIGNMENT, BARRIERS = 1024, 256

# Rows, length and heads: whole scans; split ones; pieces that fill the GPU; pieces that do not.
SIZES = [(8, 4096, 16), (2, 8192, 32), (1, 32768, 16), (1, 4096, 1)]
WIDTHS = [(64, 64), (64, 128), (128, 64), (128, 128), (256, 128), (512, 128)]  # a block holds no more values


@pytest.mark.parametrize(
    ("gpu", "op"),
    [
        pytest.param(gpu, op, marks=() if gpu == "h100" or (gpu, op) == ("l4", "kda") else pytest.mark.exhaustive)
        for gpu in ("h100", "a100", "l4", "b200")
        for op in OPS
    ],
)
def test_every_mosaic_launch_fits(gpu, op, monkeypatch):
    skip_without_mosaic("tensor_cores")
    needs, (kind, *_, limit) = set(), CARDS[gpu]

    def kernel(_, *, out_type, scratch_types, compiler_params, kernel_name, **options):
        buffers = [spec for spec in scratch_types.values() if hasattr(spec, "dtype")]
        blocks = sum(-(-math.prod(spec.shape) * jnp.dtype(spec.dtype).itemsize // ALIGNMENT) for spec in buffers)
        need = blocks * ALIGNMENT + BARRIERS + compiler_params.reduction_scratch_bytes
        needs.add((need, kernel_name))
        return lambda *_: [jnp.zeros(a.shape, a.dtype) for a in out_type]

    def loss(q, v, raw, beta, packing):
        g = ll.RawDecay(raw, jnp.zeros(raw.shape[2]), jnp.zeros(raw.shape[2:]))
        return ll.linear_attention(q, q, v, g, beta, qk_l2norm=True, **packing, implementation="mosaic")[0].sum()

    jax.clear_caches()
    monkeypatch.setattr(plgpu, "kernel", kernel)
    gate, delta = OPS[op]
    shapes = (SIZES, WIDTHS) if gpu == "h100" else (SIZES[-1:], [(width, 128) for width in range(64, 513, 64)])
    for (rows, length, heads), widths in itertools.product(*shapes):
        q, v = (jax.ShapeDtypeStruct((rows, length, heads, width), jnp.bfloat16) for width in widths)
        scalar = jax.ShapeDtypeStruct(q.shape[:3], jnp.float32)
        raw = jax.ShapeDtypeStruct(q.shape, jnp.float32) if gate == "channel" else scalar
        packing = {"segment_ids": jax.ShapeDtypeStruct((rows, length), jnp.int32)}
        with pretend_device(kind):
            jax.eval_shape(jax.grad(loss), q, v, raw, scalar if delta else None, packing)
    jax.clear_caches()  # they hold programs without kernels
    assert {"fwd_state", "bwd_state"} <= {name[-len("fwd_state") :] for _, name in needs}
    assert limit / (2 if gpu == "h100" else 4) < max(needs)[0] <= limit, max(needs)
