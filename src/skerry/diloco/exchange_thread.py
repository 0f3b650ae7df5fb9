"""The exchange thread: it encodes what the training thread submits, and settles it, one merge at a time."""

import math
import queue
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, wait
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from skerry.diloco.events import RoundEvent
from skerry.diloco.exchange import Exchange
from skerry.diloco.island import Island
from skerry.diloco.log.header import Header
from skerry.diloco.log.protocol import Outcome
from skerry.diloco.log.records import NOT_FINITE, Offer
from skerry.diloco.merge.gather import Transit
from skerry.diloco.merge.updates import Update, agreement_of, sample_of
from skerry.errors import InputError, RunError

_POLL_SECONDS = 0.05
_OPPOSED = -0.25
"""A cosine. An honest one is near 1, and with an error buffer at worst near 0."""


class Standing(NamedTuple):
    """Where the exchange stood when it was last at rest."""

    header: Header
    done: bool
    generation: int = 0
    """Rises whenever the island is outdated. Work from an earlier generation is void."""
    outcome: Outcome = Outcome()
    """Of the latest call that left it outdated."""


@dataclass(frozen=True)
class Settled:
    header: Header | None = None
    """What the merge led to. None if the island's work is not in it, and it must go on from the global weights."""
    round: RoundEvent | None = None


@dataclass(frozen=True)
class Submission:
    offer: Offer | None
    """None only asks to be let into the run. The exchange thread fills in the id, the norm and the time."""
    generation: int
    transit: Transit | None = None
    """The island's own weights. If they are merged, it then holds the change to land."""
    step_seconds: float | None = None
    is_last: bool = False
    """It is only to be left behind. Nothing lands."""
    is_appeal: bool = False
    """It has no update, and only gives a verdict on the run's last merge."""


class ExchangeThread:
    """Its methods are for the training thread. Only the exchange thread writes `standing` and `failure`."""

    def __init__(self, exchange: Exchange, island: Island, while_waiting: Callable[[], None]) -> None:
        self.standing = Standing(exchange.membership.header, exchange.membership.done)
        self.failure: BaseException | None = None
        self.waited_seconds = 0.0
        self._exchange = exchange
        self._island = island
        self._while_waiting = while_waiting
        self._ended = threading.Event()
        self._queue: queue.SimpleQueue[tuple[Submission, Future[Settled]] | None] = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True, name="skerry-exchange").start()

    def submit(self, submission: Submission) -> Future[Settled]:
        """It is never settled if the thread ends first."""
        settled: Future[Settled] = Future()
        self._queue.put((submission, settled))
        return settled

    def wait_for(self, settled: Future[Settled]) -> bool:
        """False if the thread ended first."""
        started = time.monotonic()
        while wait([settled], _POLL_SECONDS).not_done and not self._ended.is_set():
            self._while_waiting()
        self.waited_seconds += time.monotonic() - started
        if self.failure and not isinstance(self.failure, InputError | RunError):  # After those the loop still saves.
            raise self.failure
        return settled.done()

    def finish(self) -> None:
        """A run that is done is waited for, as a late island may need its final weights."""
        self._queue.put(None)
        if not self.standing.done:
            self._island.cancelled.set()
        while self.standing.done and not self._ended.wait(_POLL_SECONDS):
            self._while_waiting()

    # ---- On the exchange thread

    def _run(self) -> None:
        try:
            if self.standing.done:
                self._exchange.hand_over()
            while self._settle_next():
                pass
        except CancelledError:
            pass
        except BaseException as error:
            self.failure = error
        finally:
            self._ended.set()

    def _settle_next(self) -> bool:
        """False when there will be no more. In a call of its own, so that its weights are freed before the next."""
        queued = self._queue.get()
        if queued is None:
            return False
        submission, settled = queued
        is_void = submission.generation != self.standing.generation or (self.standing.done and not submission.is_appeal)
        settled.set_result(Settled() if is_void else self._settle(submission))
        return True

    def _settle(self, submission: Submission) -> Settled:
        membership = self._exchange.membership
        offer = self._encoded(submission.offer, submission) if submission.offer else None
        if offer and submission.is_last:
            self._exchange.leave(offer)
            return Settled()
        try:
            round = self._exchange.settle(offer)
        finally:
            # Even a call that was cancelled may have replaced the state, and the last save has to know.
            standing = self.standing._replace(header=membership.header, done=membership.done)
            if membership.outcome.is_outdated:
                standing = standing._replace(generation=standing.generation + 1, outcome=membership.outcome)
            self.standing = standing
        return Settled(None if membership.outcome.is_outdated else membership.header, round)

    def _encoded(self, offer: Offer, submission: Submission) -> Offer:
        island = self._island
        id, now = island.channel.broadcast([secrets.token_hex(6), time.time()])
        codec = island.state.codec_after(self._exchange.membership.header)
        sent = submission.transit.arrays() if submission.transit and not offer.fault else {}
        with island.observer.section("encode"):
            with np.errstate(all="ignore"):
                samples = {index: sample_of(island.state.states[index].weights, own) for index, own in sent.items()}
            updates = island.state.encode(codec, sent)
        norm = math.sqrt(sum(island.channel.gather(sum(update.squared_norm for update in updates.values()))))
        fault = offer.fault or (self._misencoded(updates, samples) if math.isfinite(norm) else NOT_FINITE)
        self._exchange.hold(id, codec.name, {} if fault else updates, submission.step_seconds)
        return replace(offer, id=id, norm=None if fault else norm, time=now, fault=fault)

    def _misencoded(self, updates: dict[int, Update], samples: dict[int, np.ndarray]) -> str | None:
        products = self._island.state.each(lambda index: agreement_of(updates[index], samples[index]), updates)
        by_rank = self._island.channel.gather(sum(products.values(), np.zeros(3)).tolist())
        product, true, decoded = np.sum(by_rank, axis=0)
        is_opposed = product < _OPPOSED * math.sqrt(true * decoded)
        return "what it has encoded is the opposite of what it has trained" if is_opposed else None
