"""What each round does: admit requests, read one chunk of their prompts, and add a token to every reply.

A round's last launch is still running when it returns, so the next is planned while the device works. The device takes
launches in order: a slot, page or snapshot may be handed on as soon as the last launch that uses it is queued.
"""

import collections
import dataclasses
import itertools
from typing import Any, NamedTuple

import numpy as np

from lax_linear._ops.softmax.paged import Pages
from lax_linear.models.engine.device import SCORED_TOKENS, Device
from lax_linear.models.engine.layers import Layout
from lax_linear.models.engine.prefixes import PrefixCache, common_length
from lax_linear.models.engine.requests import Request, Update
from lax_linear.models.engine.sizes import Sizes
from lax_linear.models.engine.state import Source
from lax_linear.models.engine.steps import Tokens

_LEAST_BRANCH = 16  # tokens that a snapshot within a prompt must save


@dataclasses.dataclass(eq=False)
class Run:
    """A request's stay in a slot. One that is set back gets another, and what was under way for this one is dropped."""

    request: Request
    slot: int
    pages: list[int]
    text: np.ndarray  # to read as a prompt
    known: int  # Any of it from here on is scored.
    read: int
    pauses: set[int]  # where reading stops for a snapshot
    replying: bool = False
    ended: bool = False


class Result(NamedTuple):
    tokens: Tokens
    owners: list[tuple[Run, Any]]  # each with its index into the arrays


class Scheduler:
    def __init__(self, device: Device, sizes: Sizes) -> None:
        self.updates: list[Update] = []  # until they are taken
        self._device, self._sizes = device, sizes
        self._waiting: collections.OrderedDict[int, Request] = collections.OrderedDict()
        self._running: dict[int, Run] = {}  # oldest first
        self._tables = np.zeros((sizes.slots, sizes.pages_for(sizes.max_length)), np.int32)
        self.forget()

    def forget(self) -> None:
        """Drop all that the device has computed. Requests keep the tokens that have been received."""
        started = {number: run.request for number, run in self._running.items()}
        self._waiting, self._running = collections.OrderedDict(started | self._waiting), {}
        self._cache = PrefixCache(self._sizes.pages, self._sizes.snapshots)
        self._awaited: dict[int, tuple[Run, int]] = {}  # a run that will save a request's prefix, and its length
        self._free_slots = list(range(self._sizes.slots))
        self._under_way: list[Result] = []

    def __len__(self) -> int:
        return len(self._waiting) + len(self._running)

    def add(self, request: Request) -> None:
        if len(request.tokens) < request.limit:
            self._waiting[request.id] = request
        else:
            self.updates.append(request.extended([], [], []))

    def cancel(self, request: int) -> None:
        self.updates = [update for update in self.updates if update.request != request]
        self._waiting.pop(request, None)
        self._awaited.pop(request, None)
        if request in self._running:
            self._end(self._running[request])

    def round(self) -> None:
        self._device.compile()
        due, self._under_way = self._under_way, []
        try:
            self._admit()
            self._read_prompts()
            for result in due + self._decode():
                self._receive(result)
        except BaseException:  # After an interrupt, the device may be ahead of the host and the pools donated.
            self.forget()
            self._device.allocate()
            raise

    def _admit(self) -> None:
        """In order. One that waits for another to read its prefix lets later ones pass, but keeps a slot free."""
        for request in list(itertools.islice(self._waiting.values(), len(self._free_slots))):
            leader, length = self._awaited.get(request.id, (None, 0))
            if leader is None or leader.ended or leader.read >= length:
                self._awaited.pop(request.id, None)
                if not self._try_to_start(request):
                    return

    def _try_to_start(self, request: Request) -> bool:
        """False if pages are short."""
        sizes, cache, text, known = self._sizes, self._cache, request.text(), len(request.tokens)
        match = cache.match(text[:known], anywhere=not sizes.needs_snapshots)

        def worth_saving(length: int) -> bool:
            return length >= match.length + _LEAST_BRANCH or length == known > match.length

        for run in self._reading() if sizes.snapshots else ():
            if run.read < (length := common_length(run.text, text[:known])) and worth_saving(length):
                run.pauses.add(length)
                self._awaited[request.id] = run, length
                return True
        shared, partly = divmod(match.length, sizes.page_size)
        pages = list(match.pages[:shared])
        cache.share(pages)
        lacking = max(self._pages_needed(request), sizes.pages_for(len(text))) - shared
        if cache.available() < lacking + len(self._running):  # Each of the others will soon need one more.
            cache.release(pages)
            return False
        pages += cache.allocate(lacking)
        pauses = {len(text), match.branch} if worth_saving(match.branch) else {len(text)}
        run = Run(request, self._free_slots.pop(), pages, text, known, match.length, pauses)
        self._running[request.id] = run
        del self._waiting[request.id]
        self._tables[run.slot, : len(pages)] = pages
        if request.cached_tokens is None:
            request.cached_tokens = match.length
        copy = (match.pages[shared], pages[shared]) if partly else (0, 0)
        snapshot = sizes.snapshots if match.snapshot is None else match.snapshot
        self._device.start(request, Source(run.slot, snapshot, *copy))
        return True

    def _reading(self) -> list[Run]:
        return [run for run in self._running.values() if run.read < len(run.text)]

    def _read_prompts(self) -> None:
        if not (reading := self._reading()):
            return
        wanted = [min(pause for pause in run.pauses if pause > run.read) - run.read for run in reading]
        # The largest chunk that would be more than half full.
        chunks = self._sizes.chunks
        size = max((size for size, count in chunks.items() if 2 * sum(wanted[:count]) > size), default=min(chunks))
        count = chunks[size]
        ends = np.minimum(np.cumsum([0, *wanted, *[0] * count], dtype=np.int32)[: count + 1], size)
        ids, positions = np.zeros((1, size), np.int32), np.full((1, size), -1, np.int32)
        slots, pieces = np.full(count, self._sizes.slots, np.int32), []
        for n, (run, start, stop) in enumerate(zip(reading, ends.tolist(), ends[1:].tolist(), strict=False)):
            if start < stop:
                slots[n], positions[0, start:stop] = run.slot, np.arange(run.read, run.read + stop - start)
                ids[0, start:stop] = run.text[positions[0, start:stop]]
                pieces.append((run, start + max(run.known - run.read, 0), stop))
                run.read += stop - start
        layout = Layout(Pages._make((self._tables.take(slots, 0, mode="clip"), positions, ends)), slots)  # type: ignore[arg-type]
        before = self._device.prefill(ids, layout)
        for run, _, _ in pieces:
            if run.read in run.pauses:
                self._save(run, run.text[: run.read])
        scored = [(run, place) for run, start, stop in pieces for place in range(start, stop)]
        for first in range(0, len(scored), SCORED_TOKENS):
            runs, places = zip(*scored[first : first + SCORED_TOKENS], strict=True)
            owners = [(run, slice(runs.index(run), runs.index(run) + runs.count(run))) for run in dict.fromkeys(runs)]
            self._under_way.append(Result(self._device.score(before, np.array(places), ids[0, list(places)]), owners))

    def _decode(self) -> list[Result]:
        """Returns what is ready before this round's last launch ends."""
        for run in list(self._running.values()):
            self._make_room(run)
        runs = [run for run in self._running.values() if run.read == len(run.text) == run.known]
        speculates = self._sizes.step_tokens > 1
        choosing, due = [run for run in runs if not (speculates and run.replying)], []
        if choosing:
            due.append(Result(self._device.choose(self._mask(choosing)), [(run, run.slot) for run in choosing]))
        if any((speculates and run.replying) or len(run.request.tokens) + 1 < run.request.limit for run in runs):
            tokens = self._device.advance(self._tables, self._mask(runs))
            if tokens is not None:
                self._under_way.append(Result(tokens, [(run, run.slot) for run in runs]))
        for run in choosing:
            run.replying = True
        return due

    def _mask(self, runs: list[Run]) -> np.ndarray:
        mask = np.zeros(self._sizes.slots, bool)
        mask[[run.slot for run in runs]] = True
        return mask

    def _pages_needed(self, request: Request) -> int:
        """For this step, and the one whose tokens the host has not yet seen."""
        return self._sizes.pages_for(min(len(request.tokens) + 2 * self._sizes.step_tokens, request.limit))

    def _make_room(self, run: Run) -> None:
        """At the cost of the youngest, so that the oldest always gets to its end."""
        if (lacking := self._pages_needed(run.request) - len(run.pages)) <= 0:
            return
        while not run.ended and self._cache.available() < lacking:
            self._set_back(next(reversed(self._running.values())))
        if not run.ended:
            run.pages += self._cache.allocate(lacking)
            self._tables[run.slot, : len(run.pages)] = run.pages

    def _receive(self, result: Result) -> None:
        tokens = result.tokens
        ids, log_probs = np.asarray(tokens.ids).tolist(), np.asarray(tokens.log_probs).tolist()
        for run, index in result.owners:
            if run.ended:
                continue
            request, top = run.request, []
            if count := request.top_log_probs:
                pairs = (np.asarray(a)[index][:, :count].tolist() for a in (tokens.top_ids, tokens.top_log_probs))
                top = [dict(zip(*pair, strict=True)) for pair in zip(*pairs, strict=True)]
            self.updates.append(request.extended(ids[index], log_probs[index], top))
            if (reason := self.updates[-1].finish_reason) is not None:
                self._end(run)
                if reason != "error" and run.replying:  # The model has read all but the last token.
                    self._save(run, request.text()[:-1])

    def _save(self, run: Run, tokens: np.ndarray) -> None:
        if (snapshot := self._cache.keep(tokens, run.pages[: self._sizes.pages_for(len(tokens))])) is not None:
            self._device.save(run.slot, snapshot)

    def _set_back(self, run: Run) -> None:
        self._end(run)
        self.add(run.request)
        self._waiting.move_to_end(run.request.id, last=False)

    def _end(self, run: Run) -> None:
        run.ended = True
        del self._running[run.request.id]
        self._free_slots.append(run.slot)
        self._cache.release(run.pages)
