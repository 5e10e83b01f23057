"""Mamba-3's recurrence.

A token's k vᵀ enters the state twice: times λΔ with the token itself, and times the next token's (1−λ)Δ just before
that token's decay. So it is written once, with the sum, and the token's own output lacks the second part.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from lax_linear._ops.backends import passed_on
from lax_linear._ops.checks import at_most, check_rank, check_shape, float_array, is_traced
from lax_linear._ops.decoding.api import decode
from lax_linear._ops.derivatives import tangent_only
from lax_linear._ops.family.documents import WholeRows, at_last_valid, following, whole_rows
from lax_linear._ops.family.rotation import Pairs, angles_so_far, interleave
from lax_linear._ops.family.steps import as_tokens, at_step, by_step, for_steps, refuse_options
from lax_linear._ops.linear.api import attend, linear_attention, takes_kernel, takes_weights
from lax_linear._ops.linear.inputs import checked_operands, refuse_growth, split_scale
from lax_linear._ops.scans.recurrence import checked_state
from lax_linear._ops.sharding.sequence import describe_tokens
from lax_linear.pallas_kernels.operands import Operands, TokenWeights
from lax_linear.pallas_kernels.packing import Packing

# Up to this many steps, going through them is less work than a padded chunk.
_STEPPED = 16


class Mamba3State(NamedTuple):
    """What `mamba3` carries, in float32. The leading axis is B, or N with `cu_seqlens`; R is 1 for SISO.

    Attributes:
        state: [·,HV,K,V].
        k, v: [·,R,HV,K] and [·,R,HV,V], of the last token; k is rotated.
        angle: [·,HV,A], by which q and k have turned so far.
    """

    state: Array
    k: Array
    v: Array
    angle: Array


def mamba3(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    g: ArrayLike,
    dt: ArrayLike,
    trapezoid: ArrayLike,
    *,
    angles: ArrayLike | None = None,
    interleaved: bool = True,
    scale: ArrayLike | None = None,
    initial_state: Mamba3State | None = None,
    **options: Any,
) -> tuple[Array, Mamba3State]:
    """Mamba-3 (arXiv:2603.15569): Mamba-2 with the trapezoidal rule, a state that rotates, and R inputs a token.

    With Δ = `dt`, λ = `trapezoid`, and q and k turned by the sum of Δ·angles so far::

        S ← exp(g_t) (S + (1 − λ_t) Δ_t k_{t−1} v_{t−1}ᵀ) + λ_t Δ_t k_t v_tᵀ
        o_t = scale · Sᵀ q_t

    For MIMO, k vᵀ sums over a token's R pairs, each of its R queries has an output, and the cost is that of R·T tokens.

    Args:
        q, k: the paper's C and B, [B,T,H,K] or for MIMO [B,T,R,H,K].
        v: its x, [B,T,HV,V] or [B,T,R,HV,V].
        g, dt, trapezoid: [B,T,HV]: the log decay Δ·A ≤ 0, the step Δ > 0, and λ in [0, 1].
        angles: [B,T,HV,A] in radians per unit of Δ, for the first A ≤ K/2 pairs of channels. None turns nothing.
        interleaved: whether pair j is channels 2j and 2j + 1, or j and j + K/2.
        scale: defaults to 1.
        initial_state: a `Mamba3State`. Defaults to zeros.
        options: as in `linear_attention`, without `qk_l2norm` and `read_key`.

    Returns:
        The output, with `v`'s shape and dtype, and the final state.

    Example:
        >>> ones, gates = jnp.ones((1, 3, 1, 1)), jnp.ones((1, 3, 1))
        >>> ll.mamba3(ones, ones, ones, 0 * gates, gates, gates / 2)[0].ravel().tolist()
        [0.5, 1.5, 2.5]
    """
    refuse_options("mamba3", options, "qk_l2norm", "read_key")
    x = _checked(q, k, v, g, dt, trapezoid, angles)
    refuse_growth(g, options.get("mask"), options.get("cu_seqlens"))
    forms = (options.get(name) for name in ("mask", "segment_ids", "cu_seqlens"))
    packing, piece = describe_tokens(options.get("sequence_axis"), x.q.shape, *forms)
    start, rows = _checked_state(initial_state, x, packing), whole_rows(x.q.shape[0], x.q.shape[1], options)
    x, wide = _Tokens._make(map(packing.keep_valid, x)), start.state.dtype
    dt, trapezoid = x.dt.astype(wide), x.trapezoid.astype(wide)
    from_next, from_first = following(rows.packing, rows.gather((1 - trapezoid) * dt))
    own = trapezoid * dt
    call = _Call(own, own + rows.own(from_next), from_first, initial_state is not None, rows, options)
    scale, pairs = 1.0 if scale is None else scale, Pairs(x.angles.shape[3], interleaved)
    if not pairs.number:
        o, end = call.run(x, start, scale)
        return o.reshape(jnp.shape(v)), end

    steps = x.angles.astype(wide) * dt[..., None]
    turned, angle = angles_so_far(steps, start.angle, packing, piece)
    q, k = (jnp.repeat(a, x.v.shape[3] // a.shape[3], 3) for a in (x.q, x.k))
    if call.rounds_gradients(x):
        q, k = (pairs.rotated(a, lax.stop_gradient(turned)[:, :, None]) for a in (q, k))
        x, start = x._replace(q=q, k=k), _turned(start, pairs, -tangent_only(start.angle))
        o, end = _with_angle_gradient(call, x, start, scale, pairs, steps)
        end = _turned(end, pairs, tangent_only(angle))
    else:
        q, k = (pairs.rotated(a.astype(wide), turned[:, :, None]) for a in (q, k))
        o, end = call.run(x._replace(q=q, k=k), start, scale)
    return o.reshape(jnp.shape(v)), end._replace(angle=angle)


class _Tokens(NamedTuple):
    q: Array  # [B,T,R,H,K]
    k: Array
    v: Array  # [B,T,R,HV,V]
    g: Array  # [B,T,HV]
    dt: Array
    trapezoid: Array
    angles: Array  # [B,T,HV,A], where A may be 0


def _checked(q: Any, k: Any, v: Any, g: Any, dt: Any, trapezoid: Any, angles: Any) -> _Tokens:
    q, k, v, *gates = map(float_array, _Tokens._fields, (q, k, v, g, dt, trapezoid))
    lead = "B,T,R" if q.ndim >= 5 else "B,T"
    check_rank("q", q, f"{lead},H,K")
    check_shape("k", k, {f"{lead},H,K": q.shape})
    check_rank("v", v, f"{lead},HV,V")
    check_shape("v", v, {f"{lead},HV,V": q.shape[:-2] + v.shape[-2:]})
    if 0 in q.shape[2:] or v.shape[-2] % q.shape[-2]:
        raise ValueError(f"v's heads must be a multiple of q's, and no size 0: got {list(v.shape)} and {list(q.shape)}")
    tokens = (*v.shape[:2], v.shape[-2])
    for name, gate in zip(_Tokens._fields[3:], gates, strict=False):
        check_shape(name, gate, {"B,T,HV": tokens})
    angles = gates[0][..., None][..., :0] if angles is None else float_array("angles", angles)
    check_rank("angles", angles, "B,T,HV,A")
    check_shape("angles", angles, {"B,T,HV,A": (*tokens, angles.shape[3])})
    if angles.shape[3] and (2 * angles.shape[3] > q.shape[-1] or q.shape[-1] % 2):
        raise ValueError(f"{angles.shape[3]} angles need an even K of at least twice that, got {q.shape[-1]}")
    return _Tokens._make((*(a if a.ndim == 5 else a[:, :, None] for a in (q, k, v)), *gates, angles))


def _checked_state(given: Mamba3State | None, x: _Tokens, packing: Packing) -> Mamba3State:
    if not isinstance(given, Mamba3State | None):
        raise TypeError(f"initial_state must be the Mamba3State that mamba3 returned, got {type(given).__name__}")
    sizes = dict(zip(("R", "HV", "V", "K", "A"), (*x.v.shape[2:], x.k.shape[4], x.angles.shape[3]), strict=True))
    axes = ("HV", "K", "V"), ("R", "HV", "K"), ("R", "HV", "V"), ("HV", "A")
    return Mamba3State._make(
        checked_state(f"initial_state.{name}", value, x.q, packing, **{axis: sizes[axis] for axis in own})
        for name, value, own in zip(Mamba3State._fields, given or (None,) * 4, axes, strict=True)
    )


class _Call(NamedTuple):
    """Linear attention in which a token's pairs weigh `own` [B,T,HV] for its own queries, and `later` for the rest."""

    own: Array
    later: Array
    carried: Array  # [·,HV]: what the pairs of the token before this call have yet to weigh
    continues: bool
    rows: WholeRows
    options: dict[str, Any]

    def run(
        self, x: _Tokens, start: Mamba3State, scale: ArrayLike, turns: Array | None = None
    ) -> tuple[Array, Mamba3State]:
        """`turns` are those of `Operands`, and need `weighs`."""
        o, state = self._outputs(x, self.entering(start), scale, turns)
        last_k = at_last_valid(self.rows, jnp.repeat(x.k, x.v.shape[3] // x.k.shape[3], 3), start.k)
        return o, Mamba3State(state, last_k, at_last_valid(self.rows, x.v, start.v), start.angle)

    def rounds_gradients(self, x: _Tokens) -> bool:
        """Whether a kernel would give dq and dk in 16 bits."""
        operands = _operands(x, None)
        narrow = operands.q.dtype.itemsize == 2
        return narrow and not self._steps(x) and takes_kernel(operands, self.options.get("implementation"))

    def weighs(self, x: _Tokens) -> bool:
        """Whether the kernel applies the weights itself."""
        name = self.options.get("implementation")
        return x.q.shape[2] == 1 and not self._steps(x) and takes_weights(_operands(x, x.g), name)

    def entering(self, start: Mamba3State) -> Array | None:
        if not self.continues:
            return None
        return start.state + self.carried[..., None, None] * jnp.sum(start.k[..., None] * start.v[..., None, :], 1)

    def written(self, v: Array) -> Array:
        return (v.astype(self.later.dtype) * self.later[:, :, None, :, None]).astype(v.dtype)

    def step_options(self, x: _Tokens) -> dict[str, Any]:
        options = for_steps(self.options, x.q.shape[1], x.q.shape[2])
        return {name: value for name, value in options.items() if value is not None}

    def _steps(self, x: _Tokens) -> bool:
        name = self.options.get("implementation")
        whole = self.options.get("segment_ids") is None and self.options.get("sequence_axis") is None
        few = at_most(x.q.shape[1] * x.q.shape[2], _STEPPED)
        return self.continues and few and whole and passed_on("decode", name) == name

    def _outputs(self, x: _Tokens, state: Array | None, scale: ArrayLike, turns: Array | None) -> tuple[Array, Array]:
        own, later, rank, wide, options = self.own, self.later, x.q.shape[2], self.own.dtype, self.step_options(x)
        if self.weighs(x):
            operands = _operands(x, x.g)._replace(weights=TokenWeights(later, own), turns=turns)
            o, state = attend(operands, scale, state, **options)
            return by_step(o, 1).astype(x.v.dtype), state
        tokens = map(as_tokens, (x.q, x.k, self.written(x.v), at_step(x.g, 0, rank)))
        if state is not None and self._steps(x):
            o, state = decode(*tokens, state=state, scale=scale, **options)
        else:
            o, state = linear_attention(*tokens, initial_state=state, scale=scale, **options)
        # Query r has seen the token's pairs up to r, with the wrong weight, and not yet the others.
        seen = np.tri(rank, dtype=wide)[None, None, :, :, None]
        static, traced = split_scale(scale, x.q.shape[4])
        weights = own[:, :, None, None] - seen * later[:, :, None, None]
        weights *= static if traced is None else traced.astype(wide)
        scores = jnp.sum(x.q.astype(wide)[:, :, :, None] * x.k.astype(wide)[:, :, None], 5)
        weights *= jnp.repeat(scores, x.v.shape[3] // x.k.shape[3], 4)
        missing = jnp.sum(weights[..., None] * x.v.astype(wide)[:, :, None], 3)
        return (by_step(o, rank).astype(wide) + missing).astype(o.dtype), state


def _operands(x: _Tokens, g: Array | None) -> Operands:
    return checked_operands(as_tokens(x.q), as_tokens(x.k), as_tokens(x.v), g, None)


def _interleaved(state: Mamba3State, parts: int) -> Mamba3State:
    return state._replace(state=interleave(state.state.mT, parts).mT, k=interleave(state.k, parts))


def _turned(state: Mamba3State, pairs: Pairs, angle: Array) -> Mamba3State:
    turned = pairs.rotated(state.state.mT, angle[:, :, None]).mT
    return state._replace(state=turned, k=pairs.rotated(state.k, angle[:, None]))


def _with_angle_gradient(
    call: _Call, x: _Tokens, start: Mamba3State, scale: ArrayLike, pairs: Pairs, steps: Array
) -> tuple[Array, Mamba3State]:
    """`call.run` for a q and k that are already rotated, with the derivatives in each token's `steps` of the angles.

    Through q and k they would be sums over the rest of the document, in which all but the rounding cancels. But a turn
    is an imaginary decay. So they are a per-channel gate's, with keys turned back by a right angle, and the kernels
    form those locally: the one that applies the weights in the same call, and any other in a second.
    """
    if call.weighs(x) and call.rows.axis is None:
        key_dim, parts = x.q.shape[4], 1 if pairs.interleaved else 2
        turns = jnp.pad(jnp.repeat(tangent_only(steps), 2, 3), [(0, 0)] * 3 + [(0, key_dim - 2 * pairs.number)])
        x = x._replace(q=interleave(x.q, parts), k=interleave(x.k, parts))
        o, end = call.run(x, _interleaved(start, parts), scale, turns.astype(x.q.dtype))
        return o, _interleaved(end, key_dim // parts)
    o, end = call.run(x, start, scale)
    q, k, v, g, state = lax.stop_gradient((x.q, x.k, call.written(x.v), x.g, call.entering(start)))

    def turned_back(keys: Array) -> Array:
        a, b = pairs.of(keys)
        return jnp.concatenate([b, -a], -1)

    rank, gate = q.shape[2], g.astype(steps.dtype)[..., None] + jnp.tile(tangent_only(steps), (1, 1, 1, 2))
    tokens = map(as_tokens, (jnp.concatenate(pairs.of(q), 4), turned_back(k), v, at_step(gate, 0, rank)))
    state = None if state is None else turned_back(state.mT).mT
    scale = lax.stop_gradient(scale) if is_traced(scale) else scale
    do, d_state = tangent_only(linear_attention(*tokens, initial_state=state, scale=scale, **call.step_options(x)))
    (a, b), (da, db) = pairs.of(end.state.mT), jnp.split(d_state.mT, 2, 3)
    return o + by_step(do, rank), end._replace(state=pairs.replaced(end.state.mT, a + da, b + db).mT)
