"""What the engine keeps on the device, and the copies between slots and snapshots."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from lax_linear.models.causal_lm import CausalLM
from lax_linear.models.engine.layers import Paged, is_paged, takes_pages
from lax_linear.models.mixers.base import Mixer
from lax_linear.models.sampling import Sampler
from lax_linear.models.speculation import Speculation


class Networks(NamedTuple):
    model: CausalLM
    speculation: Speculation | None

    def proposer_mixers(self) -> list[Mixer]:
        speculation = self.speculation
        if speculation is not None and speculation.draft_model is not None:
            return speculation.draft_model.blocks.mixers()
        return [self.model._required_head("mtp").block.mixer] if self.has_head else []

    @property
    def has_head(self) -> bool:
        return self.speculation is not None and self.speculation.mtp


class Memory(NamedTuple):
    """What has been read of each slot's text. Snapshots have the same form, with None for the layers in pages."""

    hidden: Array  # [slots,hidden_size]: the head's input at the last token read
    model: tuple  # for each layer, `Paged` or the mixer's cache
    proposer: tuple  # the same for a draft model or a prediction head


class Rows(NamedTuple):
    """Each slot's request. Every array leads with the slots."""

    settings: tuple[Array, ...]  # those of a `Sampler`
    key: Array  # [·,2] uint32
    limit: Array  # the length at which the text ends
    stops: Array  # [·,vocab] bool
    wants_top: Array
    seen: Array  # [·,vocab], for the penalties
    text: Array  # [·,max_length] for prompt lookup, and otherwise empty
    length: Array  # of the text that the model has read, or will have once the prompt is in
    token: Array  # the one after that text, once chosen
    done: Array  # The device notes a reply's end itself, as the host hears of it a step later.

    def sampler(self, live: Array) -> Sampler:
        temperature, *others = self.settings
        key = jax.random.wrap_key_data(self.key, impl="threefry2x32")
        return Sampler._make((jnp.where(live, temperature, 0.0), *others, key))


class Source(NamedTuple):
    """What a slot starts from."""

    slot: Any
    snapshot: Any  # one past the last for nothing
    page: Any  # The prefix ends in this page, which its owner may still be filling,
    own_page: Any  # so the request goes on in a copy.


def empty_memory(networks: Networks, slots: int, max_length: int, pages: tuple[int, int], shards: int = 1) -> Memory:
    """`pages` is their number and their size, and `shards` that of the devices that heads are split over."""
    model, speculation = networks

    def pool(mixer: Mixer, cached: Array) -> Array:
        first, *rest = cached.shape[2:]
        # With too few heads to go round, each device keeps a copy. It would otherwise cut one out in every step.
        if rest and mixer.config.num_heads % (heads := math.lcm(first, shards)) == 0:
            first = heads
        return jnp.zeros((*pages, first, *rest), cached.dtype)

    def layers(mixers: list[Mixer], caches: tuple) -> tuple:
        return tuple(
            Paged(tuple(pool(mixer, a) for a in cache.entries.values)) if takes_pages(mixer) else cache
            for mixer, cache in zip(mixers, caches, strict=True)
        )

    proposer = networks.proposer_mixers()
    if speculation is not None and speculation.draft_model is not None:
        caches = speculation.draft_model.init_cache(slots, max_length).layers
    else:
        caches = tuple(mixer.init_cache(slots, max_length) for mixer in proposer)
    hidden = jnp.zeros((slots, model.config.hidden_size), model._compute_dtype)
    return Memory(
        hidden, layers(model.blocks.mixers(), model.init_cache(slots, max_length).layers), layers(proposer, caches)
    )


def without_pages(memory: Memory) -> Memory:
    return jax.tree.map(lambda node: None if is_paged(node) else node, memory, is_leaf=is_paged)


def start(
    memory: Memory, rows: Rows, snapshots: Memory, empty: Memory | None, source: Source, row: Rows
) -> tuple[Memory, Rows]:
    """Give a slot to a request. Nothing of its last owner stays. `empty` is a row to start from, if not zeros."""

    def restore(own: Any, saved: Any, initial: Any = None) -> Any:
        if is_paged(own):
            return Paged(tuple(pool.at[source.own_page].set(pool[source.page]) for pool in own.pools))
        found = saved.at[source.snapshot].get(mode="fill", fill_value=0) if len(saved) else jnp.zeros_like(own[0])
        found = found if initial is None else jnp.where(source.snapshot < len(saved), found, initial[0])
        return own.at[source.slot].set(found)

    rows = jax.tree.map(lambda a, value: a.at[source.slot].set(value), rows, row)
    return jax.tree.map(restore, memory, snapshots, *([] if empty is None else [empty]), is_leaf=is_paged), rows


def save(snapshots: Memory, memory: Memory, slot: Array, snapshot: Array) -> Memory:
    return jax.tree.map(lambda saved, own: saved.at[snapshot].set(own[slot]), snapshots, without_pages(memory))
