"""The small problems on which each family of kernels is compared with its reference."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from lax_linear._ops.conv import causal_conv1d
from lax_linear._ops.cross_entropy import linear_cross_entropy
from lax_linear._ops.decoding.api import decode
from lax_linear._ops.decoding.plain import with_held
from lax_linear._ops.decoding.step import HELD_UPDATES, choose, delta_step, nothing_held
from lax_linear._ops.fp8 import rounded_gradient
from lax_linear._ops.grouped.api import expert_mlp
from lax_linear._ops.grouped.local import ExpertOperands
from lax_linear._ops.linear.api import linear_attention
from lax_linear._ops.norms import add_rms_norm, gated_rms_norm
from lax_linear._ops.prompt_conv import prompt_conv
from lax_linear._ops.quantized import FP8, block_scaled_matmul
from lax_linear._ops.scans.selective import selective_scan
from lax_linear._ops.selfcheck import PROBES
from lax_linear._ops.softmax.api import softmax_attention
from lax_linear._ops.softmax.latent import latent_attention
from lax_linear._ops.softmax.paged import Pages, paged_attention
from lax_linear._ops.swiglu import swiglu_product
from lax_linear.pallas_kernels.decoding import Columns, StepInputs, StepMemory, StepOptions
from lax_linear.pallas_kernels.groups import Matrices

# Several chunks with a partial one, at the head size that models use most.
_LENGTH, _DIM = 200, 128


def _normal(*shapes: tuple[int, ...], dtype: Any = jnp.bfloat16) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def _with_gradients(op: Callable[..., Any], *args: Any) -> Any:
    def both(*args: Any) -> Any:
        outputs, vjp = jax.vjp(op, *args)
        return outputs, vjp(jax.tree.map(lambda a: _normal(a.shape, dtype=a.dtype)[0], outputs))

    return jax.jit(both)(*args)


def _recurrence(length: int, per_channel: bool) -> tuple[np.ndarray, ...]:
    """q, k, v, g, beta and a state."""
    tokens = (2, length, 2)
    q, k, v = _normal(*[(*tokens, _DIM)] * 3)
    g, beta, state = _normal((*tokens, _DIM) if per_channel else tokens, tokens, (2, 2, _DIM, _DIM), dtype=np.float32)
    return q, k, v, -np.abs(g) / 16, 1 / (1 + np.exp(-beta)), state


def _linear_attention(per_channel: bool, name: str) -> Any:
    def op(*x: Any) -> Any:
        return linear_attention(*x[:5], initial_state=x[5], qk_l2norm=True, implementation=name)

    return _with_gradients(op, *_recurrence(_LENGTH, per_channel))


def _decode(per_channel: bool, name: str) -> Any:
    *x, state = _recurrence(3, per_channel)
    return decode(*x, state=state, slots=np.array([1, 0]), qk_l2norm=True, implementation=name)


def _decode_step(name: str) -> Any:
    """Enough tokens for the held updates to be folded in."""
    channels = 4 * _DIM
    projected, conv, weight = _normal((HELD_UPDATES + 2, 2, channels + 2 * _DIM + 4), (2, 3, channels), (4, channels))
    state, a_log, dt_bias, norm = _normal((2, 2, _DIM, _DIM), (2,), (2,), (_DIM,), dtype=np.float32)
    name = choose(state, name)

    def step(memory: StepMemory, token: jax.Array) -> Any:
        qkv, decay, beta, gate = (Columns(token, start) for start in (0, channels, channels + 2, channels + 4))
        x = StepInputs(qkv, decay, beta, gate, None, weight, None, a_log - 3, dt_bias, norm)  # type: ignore[arg-type]
        return delta_step(x, memory, StepOptions(1e-6), name)[::-1]

    start = StepMemory(jnp.asarray(state), nothing_held(state.shape, 1), jnp.asarray(conv))
    memory, o = jax.lax.scan(step, start, jnp.asarray(projected))
    return o, with_held(memory.state, memory.held), memory.conv


def _causal_conv1d(name: str) -> Any:
    documents = np.arange(2 * _LENGTH).reshape(2, _LENGTH) // 65
    op = functools.partial(causal_conv1d, activation="silu", segment_ids=documents, implementation=name)
    return _with_gradients(op, *_normal((2, _LENGTH, 8 * _DIM), (4, 8 * _DIM), (8 * _DIM,)))


def _prompt_conv(name: str) -> Any:
    x, weight, state = map(jnp.asarray, _normal((1, 70, 2 * _DIM), (4, _DIM), (1, 3, _DIM)))
    return prompt_conv(x, weight, None, state, jnp.arange(70)[None] % 9 > 0, (_DIM,), name)


def _gated_norm(name: str) -> Any:
    op = functools.partial(gated_rms_norm, eps=1e-6, implementation=name)
    return _with_gradients(op, *_normal((_LENGTH, _DIM), (_LENGTH, _DIM), (_DIM,)))


def _add_norm(name: str) -> Any:
    op = functools.partial(add_rms_norm, eps=1e-6, implementation=name)
    return _with_gradients(op, *_normal((_LENGTH, 16 * _DIM), (_LENGTH, 16 * _DIM), (16 * _DIM,)))


def _swiglu(name: str) -> Any:
    gate_up, weight = _normal((4 * _DIM, 6 * _DIM), (3 * _DIM, 4 * _DIM))
    return _with_gradients(functools.partial(swiglu_product, implementation=name), gate_up, weight)


def _fp8_rounding(name: str) -> Any:
    return jax.jit(functools.partial(rounded_gradient, implementation=name))(*_normal((2 * _LENGTH, 3 * _DIM)))


def _cross_entropy(name: str) -> Any:
    hidden, weight = _normal((2, _LENGTH, _DIM), (_DIM, _LENGTH))
    labels = np.tile(np.arange(_LENGTH), (2, 1))
    op = functools.partial(linear_cross_entropy, labels=labels, reduction="sum", implementation=name)
    return _with_gradients(op, hidden, weight / 8)


def _selective_scan(name: str) -> Any:
    x, dt, b, c = _normal(*[(2, _LENGTH, size) for size in (_DIM, _DIM, 16, 16)])
    a = -np.abs(_normal((_DIM, 16), dtype=np.float32)[0])
    return _with_gradients(functools.partial(selective_scan, implementation=name), x, dt, a, b, c)


def _softmax_attention(name: str) -> Any:
    q, k, v = _normal(*[(2, _LENGTH, heads, _DIM) for heads in (4, 2, 2)])
    return _with_gradients(functools.partial(softmax_attention, implementation=name), q, k, v)


def _latent_attention(name: str) -> Any:
    tokens, up = (2, _LENGTH), (_DIM, 2, _DIM)
    q, latent, key_up, value_up, *rope = _normal(
        (*tokens, 2, _DIM), (*tokens, _DIM), up, up, (*tokens, 2, 64), (*tokens, 64)
    )
    op = functools.partial(latent_attention, scale=1 / _DIM, implementation=name)
    return _with_gradients(op, q, latent, key_up, value_up, *rope)


def _paged_attention(name: str) -> Any:
    q, pool = map(jnp.asarray, _normal((1, 2, 4, _DIM), (4, 64, 2, _DIM)))
    pages = Pages(jnp.array([[2, 0, 3, 1]]), jnp.array([[_LENGTH - 1, _LENGTH]]))
    return paged_attention(q, pool, pool[::-1], pages=pages, implementation=name)


def _experts(name: str) -> Any:
    x, up, down = _normal((_LENGTH, _DIM), (1, 3, _DIM, 2 * _DIM), (1, 3, _DIM, _DIM))
    chosen, weights = np.arange(2 * _LENGTH, dtype=np.int32).reshape(-1, 2) % 3, np.ones((_LENGTH, 2), np.float32)

    def op(x: Any, up: Any, down: Any) -> Any:
        operands = ExpertOperands._make((x, chosen, weights, Matrices(up / 16), Matrices(down), np.int32(0)))
        return expert_mlp(operands, jax.nn.silu, 1, name)

    return _with_gradients(op, x, up, down)


def _fp8_matmul(name: str) -> Any:
    x, values = map(jnp.asarray, _normal((3, 2 * _DIM), (2 * _DIM, 2 * _DIM)))
    return block_scaled_matmul(x, values.astype(FP8), jnp.array([[0.1, 0.2], [0.3, 0.4]]), implementation=name)


def _both_gates(case: Callable[[bool, str], Any]) -> tuple[Callable[[str], Any], ...]:
    return functools.partial(case, False), functools.partial(case, True)


PROBES.update(
    linear_attention=_both_gates(_linear_attention),
    decode=_both_gates(_decode),
    decode_step=(_decode_step,),
    causal_conv1d=(_causal_conv1d,),
    prompt_conv=(_prompt_conv,),
    rms_norm=(_gated_norm, _add_norm),
    swiglu=(_swiglu,),
    linear_cross_entropy=(_cross_entropy,),
    selective_scan=(_selective_scan,),
    softmax_attention=(_softmax_attention,),
    latent_attention=(_latent_attention,),
    paged_attention=(_paged_attention,),
    grouped_matmul=(_experts,),
    fp8_matmul=(_fp8_matmul,),
    fp8_rounding=(_fp8_rounding,),
)
