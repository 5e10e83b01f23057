"""The decoding kernels compile, and update in place, on GPUs that CI does not have."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import lax_linear as ll
from benchmarks.offline import GPUS, compile_for
from lax_linear import models
from tests.decoding.problems import problem

pytestmark = [pytest.mark.offline, pytest.mark.parametrize("gpu", GPUS)]


@pytest.mark.parametrize(
    ("gate", "beta", "layout", "dtype", "key_dim", "value_dim"),
    [("raw_scalar", "scalar", "kv", jnp.float32, 512, 512), ("raw_channel", "channel", "vk", jnp.bfloat16, 24, 200)],
)
def test_the_token_kernel_compiles(gpu, gate, beta, layout, dtype, key_dim, value_dim):
    x, pool = problem(gate, beta, shape=(1, 4, 1, 2, key_dim, value_dim), dtype="bfloat16", slots=2)
    pool = (pool.swapaxes(2, 3) if layout == "vk" else pool).astype(dtype)

    def speculate(x, pool, boundaries):
        o, draft = ll.verify(**x, state=pool, cu_seqlens=boundaries, state_layout=layout, qk_l2norm=True)
        return o, ll.commit(pool, draft, boundaries[1:])

    assert "decode_tokens" in compile_for(gpu, speculate, x, pool, np.arange(3)).as_text()


@pytest.mark.parametrize("over", [jax.vmap, lambda f: lambda pools: jax.lax.map(f, pools)], ids=["vmap", "scan"])
def test_the_token_kernel_never_updates_a_slice_of_a_stack(gpu, over):
    """XLA would write into the caller's stack, and return pools that nothing wrote."""
    x, pool = problem()
    program = compile_for(gpu, over(lambda pool: ll.decode(**x, state=pool)), np.stack([pool, pool])).as_text()
    (launching,) = (computation for computation in program.split("\n\n") if '_target="mosaic_gpu' in computation)
    assert not launching.startswith("%dynamic-slice-fusion")


def test_a_step_on_given_slots_is_one_launch_and_layers_share_the_check_of_traced_slots(gpu):
    x, pool = problem("raw_scalar", "scalar", shape=(4, 1, 1, 2, 128, 128), dtype="bfloat16", slots=4)
    slots = np.int32([2, 0, 3, 1])

    def launches(fn, *args):
        return re.findall(r" (fusion|custom-call|copy)\(", compile_for(gpu, fn, *args, donate=(0,)).as_text())

    def layers(pools, x, slots):
        o = x["v"]
        for n, pool in enumerate(pools):
            o, pools[n] = ll.decode(**x | {"v": jax.nn.silu(o)}, state=pool, slots=slots)
        return o, pools

    assert launches(lambda pool, x: ll.decode(**x, state=pool, slots=slots), pool, x) == ["custom-call"]
    assert launches(layers, [pool] * 3, x, slots) == ["fusion"] + ["fusion", "custom-call"] * 3  # with their SiLU


@pytest.mark.parametrize(
    "config",
    [
        models.GatedDeltaNetConfig(num_heads=1, num_v_heads=2, head_dim=256, expand_v=2),
        models.KimiDeltaAttentionConfig(num_heads=2, head_dim=24, expand_v=4, conv_bias=True),
    ],
)
def test_a_loop_of_fused_steps_compiles_without_copying_the_state(gpu, config):
    layer = jax.eval_shape(
        lambda: config.build(models.parameters.Builder(16, None, jnp.bfloat16, 1, None, nnx.Rngs(0)))
    )

    def steps(layer, x, masks):
        return jax.lax.scan(lambda cache, mask: layer.extend(x, cache, mask=mask)[::-1], layer.init_cache(4), masks)

    compiled = compile_for(gpu, steps, layer, np.zeros((4, 1, 16), jnp.bfloat16), np.ones((3, 4, 1), bool))
    assert "decode_step" in compiled.as_text()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * 4 * np.prod(config.state_shape(16)) / 2
