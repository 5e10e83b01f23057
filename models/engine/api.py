"""`Engine`."""

import itertools
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from lax_linear._ops.checks import python_int
from lax_linear.models.causal_lm import CausalLM
from lax_linear.models.engine.device import Device
from lax_linear.models.engine.placement import Placement
from lax_linear.models.engine.requests import Request, Update, checked_ids, joined
from lax_linear.models.engine.scheduler import Scheduler
from lax_linear.models.engine.sizes import Sizes
from lax_linear.models.engine.state import Networks
from lax_linear.models.sampling import Sampling, checked_settings
from lax_linear.models.speculation import Speculation, check_speculation
from lax_linear.models.truncation import LEADERS

Ids = Sequence[int] | ArrayLike


class Engine:
    """Generate for many requests at once, which join and leave at any step. Each gets the tokens it would get alone.

    The first step compiles a few programs; after it no length, count or setting compiles anything.

    Args:
        model: on one device or sharded over a mesh. The engine uses its arrays as they are now.
        max_requests: how many run at once. Each has a slot for its recurrent states; the others wait.
        max_tokens: the room in the pool of keys and values that all share. By default it takes up to half of the
            device's free memory. A model without softmax attention has no such pool.
        max_length: of the longest request, prompt and reply together. By default 8,192, or less if `max_tokens` or
            the model's learned positions are.
        prefix_cache_bytes: for the snapshots of states that let a prompt skip a known prefix; 0 turns that off. By
            default up to an eighth of the free memory.
        speculation: how to propose tokens that the model then verifies several at a time.
        prefill_size: the most prompt tokens that a step reads. Fewer shorten the pauses in running replies.
        page_size: the tokens in a page of the pool. The GPU kernel needs 64.

    Example:
        >>> config = models.Config(vocab_size=256, hidden_size=32, num_layers=1, mixers=models.AttentionConfig())
        >>> engine = models.Engine(models.CausalLM(config, rngs=nnx.Rngs(0)), max_requests=2, max_length=32)
        >>> [(len(done.tokens), done.cached_tokens) for done in engine.generate([[1, 2, 3]] * 2, max_new_tokens=[4, 9])]
        [(4, 0), (9, 3)]
    """

    def __init__(
        self,
        model: CausalLM,
        max_requests: int = 64,
        max_tokens: int | None = None,
        max_length: int | None = None,
        prefix_cache_bytes: int | None = None,
        speculation: Speculation | None = None,
        *,
        prefill_size: int = 2048,
        page_size: int = 64,
    ) -> None:
        self._form = _form(model)
        if speculation is not None:
            check_speculation(speculation, model)
        networks = Networks(model, speculation)
        placement = Placement(networks)
        networks = placement.prepared(networks)
        with placement.context():
            self._sizes = Sizes.fitted(
                networks,
                placement.free_bytes(),
                max_requests=max_requests,
                max_tokens=max_tokens,
                max_length=max_length,
                prefix_cache_bytes=prefix_cache_bytes,
                prefill_size=prefill_size,
                page_size=page_size,
            )
        self._config, self._speculation, self._ids = model.config, speculation, itertools.count()
        self._device = Device(networks, placement, self._sizes)
        self._scheduler = Scheduler(self._device, self._sizes)

    @property
    def max_length(self) -> int:
        """Of the longest request that `add` takes."""
        return min(self._sizes.max_length, self._sizes.max_tokens or self._sizes.max_length)

    @property
    def pending(self) -> int:
        """How many requests `step` has yet to report the end of."""
        return len(self._scheduler) + sum(update.finish_reason is not None for update in self._scheduler.updates)

    def add(
        self,
        prompt_ids: Ids,
        max_new_tokens: int = 100,
        sampling: Sampling = Sampling(),  # noqa: B008 (frozen)
        seed: int | None = None,
        stop_tokens: Iterable[int] | int = (),
        top_log_probs: int = 0,
    ) -> int:
        """Queue a request and return its number. One that could never fit is refused.

        Args:
            prompt_ids: at least one token id.
            max_new_tokens: the most tokens to add.
            sampling: how they are chosen; greedy by default.
            seed: gives the tokens of `generate` for this prompt alone with `key=jax.random.key(seed)`. None draws one.
            stop_tokens: ids that end the reply.
            top_log_probs: for how many of the likeliest tokens at each place to report them, up to 128.
        """
        settings = _each_setting(sampling, 1)[0]
        request = self._request("prompt_ids", prompt_ids, max_new_tokens, settings, seed, stop_tokens, top_log_probs)
        self._scheduler.add(request)
        return request.id

    def step(self) -> list[Update]:
        """One round of scheduling, and the tokens that have come since the last. It may bring none."""
        if len(self._scheduler):
            self._scheduler.round()
        updates, self._scheduler.updates = self._scheduler.updates, []
        return updates

    def cancel(self, request: int) -> None:
        """Drop a request: no more is heard of it. Nothing happens if it has ended."""
        self._scheduler.cancel(python_int("request", request, 0))

    def generate(
        self,
        prompts: Sequence[Ids],
        max_new_tokens: int | Sequence[int] = 100,
        sampling: Sampling | Sequence[Sampling] = Sampling(),  # noqa: B008 (frozen)
        seed: int | Sequence[int | None] | None = None,
        stop_tokens: Iterable[int] | Sequence[Iterable[int]] | int = (),
        top_log_probs: int | Sequence[int] = 0,
    ) -> list[Update]:
        """Run a request for each prompt to its end, and return an `Update` with all the tokens of each.

        Each argument of `add` is one value or has one for each prompt; a flat `stop_tokens` is shared. If one request
        is refused, none is run. Requests from `add` go on meanwhile, and the next `step` reports on them.
        """
        prompts = list(prompts)
        count, stops = len(prompts), _listed(stop_tokens)
        if isinstance(sampling, Sequence):
            settings = [_each_setting(own, 1)[0] for own in _each("sampling", sampling, count)]
        else:
            settings = _each_setting(sampling, count)
        arguments = zip(
            prompts,
            _each("max_new_tokens", max_new_tokens, count),
            settings,
            _each("seed", seed, count),
            _each("stop_tokens", stops, count) if any(map(_is_list, stops)) else [stops] * count,
            _each("top_log_probs", top_log_probs, count),
            strict=True,
        )
        return self._finished([self._request(f"prompts[{n}]", *own) for n, own in enumerate(arguments)])

    def score(self, contexts: Sequence[Ids], continuations: Sequence[Ids]) -> list[np.ndarray]:
        """For each pair, the float32 log probability of each token of the continuation.

        A context needs at least one token. From logits that are not finite on, a pair's results are NaN.
        """
        continuations = list(continuations)
        pairs = zip(self._scored(contexts, continuations), map(np.size, continuations), strict=True)
        return [np.array(done.log_probs + [np.nan] * (size - len(done.tokens)), np.float32) for done, size in pairs]

    def set_model(self, model: CausalLM) -> None:
        """Use new weights of the same shapes, without compiling.

        The prefix cache is dropped. Running requests keep their tokens, read them again and go on.
        """
        if _form(model) != self._form:
            raise ValueError(
                "set_model needs a model with the config, options, shapes and dtypes of the engine's first; "
                "create a new Engine for any other"
            )
        self._device.set_weights(Networks(model, self._speculation))
        self._scheduler.forget()

    def _scored(self, contexts: Sequence[Ids], continuations: Sequence[Ids]) -> list[Update]:
        """With the likeliest token at each place."""
        contexts, (greedy,), requests = list(contexts), _each_setting(Sampling(), 1), []
        if len(contexts) != len(continuations):
            raise ValueError(f"got {len(contexts)} contexts and {len(continuations)} continuations; they come in pairs")
        for n, (context, continuation) in enumerate(zip(contexts, continuations, strict=True)):
            reply = checked_ids(f"continuations[{n}]", continuation, self._config.vocab_size, empty=True)
            requests.append(self._request(f"contexts[{n}]", context, len(reply), greedy, 0, (), 1))
            requests[-1].given_reply = reply
        return self._finished(requests)

    def _request(
        self, name: str, ids: Any, new_tokens: Any, settings: tuple, seed: Any, stops: Any, top: Any
    ) -> Request:
        vocab = self._config.vocab_size
        prompt = checked_ids(name, ids, vocab + self._config.num_state_tokens)
        limit = len(prompt) + python_int("max_new_tokens", new_tokens, 0)
        for option in ("max_tokens", "max_length"):
            if limit > (most := getattr(self._sizes, option) or limit):
                raise ValueError(
                    f"{name} has {len(prompt)} tokens and {new_tokens} are to follow, but the engine's {option} is "
                    f"{most}; ask for fewer, or create it with a larger one"
                )
        seed = secrets.randbits(64) if seed is None else python_int("seed", seed, 0)
        if seed >= 2**64:
            raise ValueError(f"seed must be below 2^64, got {seed}")
        if python_int("top_log_probs", top, 0) > min(LEADERS, vocab):
            raise ValueError(f"top_log_probs must be at most {min(LEADERS, vocab)}, got {top}")
        stops = frozenset(checked_ids("stop_tokens", _listed(stops), vocab, empty=True))
        return Request(next(self._ids), prompt, len(prompt), limit, settings, seed, stops, int(top))

    def _finished(self, requests: list[Request]) -> list[Update]:
        own: dict[int, list[Update]] = {request.id: [] for request in requests}
        others: list[Update] = []
        unfinished = set(own)
        try:
            for request in requests:
                self._scheduler.add(request)
            while unfinished:
                for update in self.step():
                    own.get(update.request, others).append(update)
                    if update.finish_reason is not None:
                        unfinished.discard(update.request)
        finally:
            for number in unfinished:
                self.cancel(number)
            self._scheduler.updates[:0] = others
        return [joined(updates) for updates in own.values()]


def _form(model: CausalLM) -> Any:
    if not isinstance(model, CausalLM):
        raise TypeError(f"model must be a lax_linear.models.CausalLM, got {type(model).__name__}")
    arrays, tree = jax.tree.flatten(model)
    return tree, [(a.shape, a.dtype) for a in arrays]


def _is_list(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _listed(value: Any) -> list[Any]:
    return list(value.tolist() if hasattr(value, "tolist") else value) if _is_list(value) else [value]


def _each(name: str, value: Any, count: int) -> list[Any]:
    values = _listed(value) if _is_list(value) else [value] * count
    if len(values) != count:
        raise ValueError(f"{name} must be one value or have one for each of the {count} prompts, got {len(values)}")
    return values


def _each_setting(sampling: Any, count: int) -> list[tuple]:
    return list(zip(*checked_settings(sampling, count), strict=True))
