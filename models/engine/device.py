"""The engine's arrays and compiled programs. Each method queues work and returns without waiting for it."""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from lax_linear._ops.softmax.paged import Pages
from lax_linear.models.engine import state, steps
from lax_linear.models.engine.layers import Layout
from lax_linear.models.engine.parcel import Parcel, taking_parcel
from lax_linear.models.engine.placement import Placement
from lax_linear.models.engine.requests import Request
from lax_linear.models.engine.sizes import Sizes
from lax_linear.models.engine.state import Networks, Rows, Source
from lax_linear.models.engine.steps import Tokens, Weights
from lax_linear.models.mixers.base import starts_from_zeros
from lax_linear.models.sampling import GENERATED, IN_PROMPT, Sampling, checked_settings
from lax_linear.pallas_kernels import compat
from lax_linear.pallas_kernels.target import current_target

SCORED_TOKENS = 128  # whose logits are held at once


class Device:
    _memory: Any
    _snapshots: Any
    _rows: Any

    def __init__(self, networks: Networks, placement: Placement, sizes: Sizes) -> None:
        """`networks` are as `placement` has prepared them."""
        self._placement, self._sizes, self._vocab = placement, sizes, networks.model.config.vocab_size
        self._weights, self._programs = Weights.of(networks), dict[Any, Any]()
        self._blank = self._row(Request(-1, [], 0, 0, tuple(a[0] for a in checked_settings(Sampling(), 1))))
        self.allocate()

    def allocate(self) -> None:
        """Start from empty pools."""
        sizes, placement = self._sizes, self._placement
        self._memory = self._snapshots = self._rows = None  # There may be no room for both.

        def zeros(count: int, a: Any, sharding: Any) -> Array:
            return jnp.zeros((count, *a.shape[1:]), a.dtype, device=sharding)

        def pooled(a: Any, sharding: Any) -> Any:
            if state.is_paged(a):
                return jax.tree.map(functools.partial(zeros, sizes.pages), a, sharding)
            return zeros(sizes.slots, a, sharding)

        with placement.context():
            one_of_each = 1, sizes.max_length, (1, sizes.page_size), placement.shards
            shapes = jax.eval_shape(lambda weights: state.empty_memory(weights.networks, *one_of_each), self._weights)
            shardings = placement.of_memory(shapes)
            self._memory = jax.tree.map(pooled, shapes, shardings, is_leaf=state.is_paged)
            saved = map(state.without_pages, (shapes, shardings))
            self._snapshots = jax.tree.map(functools.partial(zeros, sizes.snapshots), *saved)
            self._rows = jax.tree.map(lambda a: zeros(sizes.slots, a[None], placement.whole), self._blank)
        self._empty = self._empty_row()

    def set_weights(self, networks: Networks) -> None:
        arrays = Weights.of(self._placement.prepared(networks)).arrays
        self._weights = Weights(jax.device_put(arrays, _shardings(self._weights.arrays)), self._weights.tree)
        self._empty = self._empty_row()

    def _empty_row(self) -> state.Memory | None:
        """None unless a mixer has an initial cache of its own, which may be learned."""
        networks = self._weights.networks
        if all(map(starts_from_zeros, networks.model.blocks.mixers() + networks.proposer_mixers())):
            return None

        def empty(weights: Weights) -> state.Memory:
            return state.without_pages(state.empty_memory(weights.networks, 1, self._sizes.max_length, (1, 1)))

        with self._placement.context():
            return jax.jit(empty)(self._weights)

    def start(self, request: Request, source: Source) -> None:
        arguments = self._snapshots, self._empty, Parcel.of(jax.tree.map(np.int32, source), self._row(request))
        self._memory, self._rows = self._programs["start"](self._memory, self._rows, *arguments)

    def save(self, slot: int, snapshot: int) -> None:
        places = Parcel.of(np.int32(slot), np.int32(snapshot))
        self._snapshots = self._programs["save"](self._snapshots, self._memory, places)

    def prefill(self, ids: np.ndarray, layout: Layout) -> Array:
        self._memory, before = self._programs[ids.shape[1]](self._weights, self._memory, Parcel.of(ids, layout))
        return before

    def score(self, before: Array, places: np.ndarray, ids: np.ndarray) -> Tokens:
        padded = (np.pad(a, (0, SCORED_TOKENS - len(a))).astype(np.int32) for a in (places, ids))
        return _on_its_way(self._programs["score"](self._weights, before, Parcel.of(*padded)))

    def choose(self, active: np.ndarray) -> Tokens:
        self._rows, tokens = self._programs["choose"](self._weights, self._rows, self._memory.hidden, Parcel.of(active))
        return _on_its_way(tokens)

    def advance(self, tables: np.ndarray, active: np.ndarray) -> Tokens | None:
        """Only speculation gives tokens here."""
        self._memory, self._rows, *tokens = self._programs["advance"](
            self._weights, self._memory, self._rows, Parcel.of(tables, active)
        )
        return _on_its_way(*tokens) if tokens else None

    def compile(self) -> None:
        """Every program, side by side, unless that is done. No other is ever needed."""
        if self._programs:
            return
        sizes, weights, memory, rows, whole = (
            self._sizes,
            self._weights,
            self._memory,
            self._rows,
            self._placement.whole,
        )
        kept, most = _shardings(memory), max(sizes.chunks)

        def ints(*shape: int) -> Any:
            return np.zeros(shape, np.int32)

        def lowered(fn: Any, donated: Any, results: Any, *arguments: Any, sent: tuple) -> Any:
            def shape(a: Any) -> Any:
                return jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding if isinstance(a, Array) else whole)

            jitted = jax.jit(taking_parcel(fn), donate_argnums=donated, out_shardings=results)
            return jitted.lower(*jax.tree.map(shape, (*arguments, Parcel.of(*sent))))

        active, width = np.zeros(sizes.slots, bool), sizes.pages_for(sizes.max_length)
        before = jax.ShapeDtypeStruct((most, memory.hidden.shape[1]), memory.hidden.dtype)
        saved, request = self._snapshots, (Source(*[ints()] * 4), self._blank)
        prefill = functools.partial(steps.prefill, width=most)
        advance, results = (steps.advance, (kept, whole))
        if sizes.step_tokens > 1:
            advance, results = steps.speculate, (kept, whole, whole)  # type: ignore[assignment]
        with self._placement.context():
            programs: dict[Any, Any] = {
                "start": lowered(state.start, (0, 1), (kept, whole), memory, rows, saved, self._empty, sent=request),
                "score": lowered(steps.score, (), whole, weights, before, sent=(ints(SCORED_TOKENS),) * 2),
                "choose": lowered(steps.choose, 1, whole, weights, rows, memory.hidden, sent=(active,)),
                "advance": lowered(
                    advance, (1, 2), results, weights, memory, rows, sent=(ints(sizes.slots, width), active)
                ),
            }
            if sizes.snapshots:
                programs["save"] = lowered(state.save, 0, _shardings(saved), saved, memory, sent=(ints(), ints()))
            for size, count in sizes.chunks.items():
                chunk = ints(1, size), Layout(Pages(ints(count, width), ints(1, size), ints(count + 1)), ints(count))
                programs[size] = lowered(prefill, 1, (kept, whole), weights, memory, sent=chunk)
            on_nvidia = current_target().capability

        def compiled(name: Any) -> Any:
            tokens = sizes.slots if name in ("choose", "advance") else most
            options = compat.decoding_options(tokens, stacked=True) | compat.branches_on_device()
            return programs[name].compile(options if on_nvidia else None)

        with ThreadPoolExecutor() as threads:
            self._programs = dict(zip(programs, threads.map(compiled, programs), strict=True))

    def _row(self, request: Request) -> Rows:
        tokens = np.array(request.tokens, np.int32)
        stops, seen = np.zeros(self._vocab, bool), np.zeros(self._vocab, np.uint8)
        stops[list(request.stop_tokens)] = True
        seen[tokens[tokens < self._vocab]] = IN_PROMPT
        seen[tokens[request.prompt_length :]] = GENERATED
        text = np.zeros(self._sizes.lookup_length, np.int32)
        text[: len(tokens)] = tokens[: len(text)]
        row: dict[str, Any] = {
            "settings": request.settings,
            "key": np.array(divmod(request.seed, 2**32), np.uint32),
            "limit": np.int32(request.limit),
            "stops": stops,
            "wants_top": np.bool_(request.top_log_probs),
            "seen": seen,
            "text": text,
            "length": np.int32(len(tokens)),
            "token": np.int32(0),
            "done": np.False_,
        }
        return Rows(**row)


def _shardings(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.sharding, tree)


def _on_its_way(tokens: Tokens) -> Tokens:
    jax.copy_to_host_async((tokens.ids, tokens.log_probs))
    return tokens
