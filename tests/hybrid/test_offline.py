"""The kernels compile, within the shared memory, for GPUs that are not here."""

import functools

import jax
import jax.numpy as jnp
import pytest

import lax_linear as ll
from benchmarks.offline import GPUS, compile_for, mosaic_usage
from tests.hybrid import paged_problems

pytestmark = pytest.mark.offline


def shaped(dtype, *shapes):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def compile_both_passes(gpu, fn, arrays, compile_for=compile_for, **integers):
    def both(arrays, integers):
        outputs, pull = jax.vjp(functools.partial(fn, **integers), *arrays)
        return outputs, pull(outputs)

    integers = {name: jax.ShapeDtypeStruct(shape, jnp.int32) for name, shape in integers.items()}
    return compile_for(gpu, both, arrays, integers)


@pytest.mark.parametrize(
    ("gpu", "dtype", "channels", "packing"),
    [
        ("h100", jnp.bfloat16, 1536, {}),
        pytest.param("a100", jnp.float32, 1000, {"cu_seqlens": (9,)}, marks=pytest.mark.exhaustive),
        ("l4", jnp.float16, 1000, {"mask": (1, 2048), "segment_ids": (1, 2048)}),
    ],
)
def test_selective_scan_never_holds_the_states_of_all_tokens(gpu, dtype, channels, packing):
    x, b = (1, 2048, channels), (1, 2048, 16)
    compiled = compile_both_passes(gpu, ll.selective_scan, shaped(dtype, x, x, (channels, 16), b, b), **packing)
    assert "selective_scan_backward" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 2048 * channels * 16 * 4 / 3


@pytest.mark.parametrize(
    ("gpu", "dtype", "dim", "packing"),
    [
        *((gpu, jnp.bfloat16, 128, {}) for gpu in GPUS),
        ("h100", jnp.float16, 256, {"mask": (1, 4000), "turn_ids": (1, 4000), "is_state": (1, 4000)}),
        ("l4", jnp.float32, 96, {"segment_ids": (1, 4000)}),
    ],
)
def test_flash_attention(gpu, dtype, dim, packing):
    fn = functools.partial(ll.softmax_attention, window=1024, sinks=4, softcap=50.0)
    arrays = shaped(dtype, (1, 4000, 4, dim), (1, 4000, 2, dim), (1, 4000, 2, dim))
    assert "flash_key_gradients" in compile_both_passes(gpu, fn, arrays, **packing).as_text()


@pytest.mark.parametrize("gpu", ["l4", "h100"])
def test_latent_decoding_copies_no_cache(gpu):
    def decode(arrays, query_positions, key_positions):
        return ll.latent_attention(*arrays, query_positions=query_positions, key_positions=key_positions)

    cache, up = (8, 16384), (512, 16, 128)
    arrays = shaped(jnp.bfloat16, (8, 1, 16, 128), (*cache, 512), up, up, (8, 1, 16, 64), (*cache, 64))
    compiled = compile_for(gpu, decode, arrays, *shaped(jnp.int32, (8, 1), cache))
    assert "flash_forward" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 16384 * 512 * 2 / 4


def on_cards(*cases):
    """Only the first runs in CI."""
    return [cases[0], *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in cases[1:])]


def assert_fits(usage, kernels, spilled_bytes=64):
    assert len(usage) == kernels and all(kernel.spilled_bytes <= spilled_bytes for kernel in usage.values()), usage


@pytest.mark.parametrize(
    ("gpu", "dtype"),
    on_cards(("l4", jnp.bfloat16), ("t4", jnp.float16), *((gpu, jnp.float32) for gpu in ("a100", "b200", "rtx5090"))),
)
def test_mosaic_selective_scan_fits(gpu, dtype):
    x, b = (8, 2048, 1536), (8, 2048, 16)
    fn = functools.partial(ll.selective_scan, implementation="mosaic")
    assert_fits(compile_both_passes(gpu, fn, shaped(dtype, x, x, (1536, 16), b, b), mosaic_usage), 2, 256)


@pytest.mark.parametrize(
    ("gpu", "dim"),
    on_cards(("l4", 128), ("a100", 128), ("a10", 512), ("h100", 128), ("h100", 256), ("b200", 192), ("rtx5090", 128)),
)
def test_mosaic_flash_attention_fits(gpu, dim):
    fn = functools.partial(ll.softmax_attention, window=1024, sinks=4, softcap=50.0, implementation="mosaic")
    arrays = shaped(jnp.bfloat16, (1, 4000, 4, dim), (1, 4000, 2, dim), (1, 4000, 2, dim))
    assert_fits(compile_both_passes(gpu, fn, arrays, mosaic_usage, mask=(1, 4000)), 3, 64 if dim < 512 else 320)


@pytest.mark.parametrize(("gpu", "dim"), on_cards(("l4", 256), ("a100", 256), ("b200", 128), ("rtx5090", 192)))
def test_mosaic_paged_attention_fits(gpu, dim):
    x = paged_problems.problem([(0, 1), (296, 299)], (12, 2), (dim, dim))
    assert_fits(mosaic_usage(gpu, lambda x: paged_problems.attend(**x, implementation="mosaic"), x), 1)
