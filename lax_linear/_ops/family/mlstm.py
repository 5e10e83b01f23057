"""xLSTM's matrix memory."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from lax_linear._ops.backends import PLAIN
from lax_linear._ops.checks import accumulator_dtype, check_rank, check_shape, float_array
from lax_linear._ops.family.documents import WholeRows, at_ends, openings, scan_documents, whole_rows
from lax_linear._ops.family.steps import refuse_options, token_packing
from lax_linear._ops.linear.api import linear_attention
from lax_linear._ops.scans.recurrence import checked_state, choose

# Up to here float32 holds the running maximum to a thousandth, so the decays made from it stay ≤ 0 but for rounding.
_MAX_GATE = 1e4
# The square of a denominator as small as e^−40 is still a float32, which its gradient needs.
_MAX_FLOOR_EXPONENT = 40.0


class MLSTMState(NamedTuple):
    """What `mlstm` carries, in float32. Leading axes are [B,H], or [N,H] with `cu_seqlens`.

    Attributes:
        memory: [·,·,K,V], C divided by `exp(log_scale)`.
        normalizer: [·,·,K], n divided by the same.
        log_scale: the running maximum that keeps both finite.
    """

    memory: Array
    normalizer: Array
    log_scale: Array


def mlstm(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    i: ArrayLike,
    f: ArrayLike,
    *,
    initial_state: MLSTMState | None = None,
    **options: Any,
) -> tuple[Array, MLSTMState]:
    """The mLSTM of xLSTM (arXiv:2405.04517), with its exponential input gate.

    ::

        C ← σ(f_t) C + exp(i_t) k_t v_tᵀ
        n ← σ(f_t) n + exp(i_t) k_t
        o_t = scale · Cᵀ q_t / max(|scale · n·q_t|, 1)

    The result is finite for any gates; beyond ±10,000 they count as that. It takes two calls of `linear_attention`, in
    float32, as the gradients cancel between them. A kernel named in `implementation` makes the first in the inputs'
    dtype instead, which is less accurate where input gates differ by tens.

    Args:
        q, k: [B,T,H,K].
        v: [B,T,H,V].
        i, f: [B,T,H], the input and forget gates before their activations.
        initial_state: an `MLSTMState`. Defaults to zeros.
        options: as in `linear_attention`, without `qk_l2norm` and `read_key`.

    Returns:
        The output, with `v`'s shape and dtype, and the final state.

    Example:
        >>> ones, v = jnp.ones((1, 2, 1, 1)), jnp.array([1.0, 4.0]).reshape(1, 2, 1, 1)
        >>> o, state = ll.mlstm(ones, ones, v, i=jnp.full((1, 2, 1), 500.0), f=jnp.zeros((1, 2, 1)))
        >>> [round(x, 2) for x in o.ravel().tolist()]
        [1.0, 3.0]
    """
    refuse_options("mlstm", options, "qk_l2norm", "read_key")
    q, k, v, i, f = map(float_array, "qkvif", (q, k, v, i, f))
    check_rank("q", q, "B,T,H,K")
    check_rank("v", v, "B,T,H,V")
    (batch, length, heads, key_dim), wide = q.shape, accumulator_dtype(q, k, v)
    check_shape("k", k, {"B,T,H,K": q.shape})
    check_shape("v", v, {"B,T,H,V": (batch, length, heads, v.shape[3])})
    for name, gate in (("i", i), ("f", f)):
        check_shape(name, gate, {"B,T,H": q.shape[:3]})
    if not isinstance(initial_state, MLSTMState | None):
        raise TypeError(f"initial_state must be the MLSTMState that mlstm returned, got {type(initial_state).__name__}")
    packing, rows = token_packing(q, options), whole_rows(batch, length, options)
    memory, normalizer, log_scale = initial_state or (None,) * 3
    normalizer = checked_state("initial_state.normalizer", normalizer, q, packing, H=heads, K=key_dim)
    log_scale = checked_state("initial_state.log_scale", log_scale, q, packing, H=heads)

    i, f = (packing.keep_valid(gate).astype(wide).clip(-_MAX_GATE, _MAX_GATE) for gate in (i, f))
    log_forget = packing.keep_valid(jax.nn.log_sigmoid(f))
    before, after, log_scale = _running_maximum(rows, log_forget, i, log_scale)
    g = log_forget + (before - after)
    keys = packing.keep_valid(k).astype(wide) * jnp.exp(packing.keep_valid(i - after))[..., None]

    # A gate's gradient is a difference between the two calls, so they must see the same keys, and round little else.
    first = dict(options)
    if options.get("implementation") not in (None, *PLAIN):
        keys, options["implementation"] = keys.astype(k.dtype).astype(wide), None
        tokens = q, keys.astype(k.dtype), v
    else:
        tokens = q, keys, v.astype(wide)
    read, memory = linear_attention(*tokens, g, initial_state=memory, **first)
    ones = jnp.ones_like(keys[..., :1])
    total, normalizer = linear_attention(q.astype(wide), keys, ones, g, initial_state=normalizer[..., None], **options)
    floor = jnp.exp(-jnp.minimum(after, _MAX_FLOOR_EXPONENT))[..., None]
    o = read.astype(wide) / jnp.maximum(jnp.abs(total), floor)
    return o.astype(v.dtype), MLSTMState(memory, normalizer[..., 0], log_scale)


def _running_maximum(rows: WholeRows, log_forget: Array, i: Array, initial: Array) -> tuple[Array, Array, Array]:
    """m ← max(m + log_forget, i, 0) before and after each token, and at the end.

    The result does not depend on m, so only the initial one has a gradient.
    """
    packing, (decay, gate) = rows.packing, rows.gather(lax.stop_gradient((log_forget, i)))
    opens, start = openings(packing, initial, *gate.shape[:2])
    least = jnp.maximum(gate, 0.0)
    least = least if packing.valid is None else choose(packing.valid, least, -jnp.inf)
    least = choose(opens, jnp.maximum(lax.stop_gradient(start) + decay, least), least)

    def join(early: tuple[Array, Array], late: tuple[Array, Array]) -> tuple[Array, Array]:
        return early[0] + late[0], jnp.maximum(early[1] + late[0], late[1])

    after = scan_documents(join, opens, (decay, least))[1]
    if packing.valid is not None:
        # Sums in another order round differently, and a skipped token's step is never taken: it must not move m.
        after = scan_documents(lambda early, late: early, opens | packing.valid, choose(packing.valid, after, start))
    before = choose(opens, start, jnp.roll(after, 1, 1))
    own_before, own_after = rows.own((before, after))
    return own_before, own_after, rows.shared(at_ends(packing, after, initial))
