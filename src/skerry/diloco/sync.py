"""The training thread's side of DiLoCo: it sends a fragment when it falls due, and lands the result when that does.

Where a result lands depends on the step alone, never on when it arrived, so a run repeats exactly.
"""

import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

import numpy as np

from skerry import ranges
from skerry.checkpoint.format.manifest import Provenance, SyncRecord
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.config import Config
from skerry.data.sampling.loader import Data
from skerry.diloco.background import ExchangeThread, Outcome, Submission
from skerry.diloco.connect import island_name, open_exchange
from skerry.diloco.exchange import Exchange, Island, Origin
from skerry.diloco.merge import fused
from skerry.diloco.merge.gather import LocalWeights
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.merge.state import GlobalState
from skerry.diloco.plan import eras
from skerry.diloco.plan.messages import Header, Offer
from skerry.diloco.plan.planner import ModelSize, UpdateSize
from skerry.diloco.plan.settings import recipe_of, settings_of
from skerry.diloco.progress import PendingTurn, Progress, Work
from skerry.diloco.resume import Checkpointing
from skerry.diloco.round_log import RoundEvent, Stragglers
from skerry.errors import RunError
from skerry.metrics.events import Counters
from skerry.metrics.observer import Observer
from skerry.models.build import Model
from skerry.parallel.device import core_share
from skerry.parallel.parts import Part
from skerry.parallel.world import Channel, World

_PACING_SLACK = 1.1
"""An island is not paced unless it is this many times slower than the fastest."""
_POLL_SECONDS = 0.05
_MOST_WARMUP = 40
"""Steps. Adam's second moment takes about this long to settle, with its usual beta."""


class _Stored(NamedTuple):
    """The island's newest checkpoint."""

    step: int
    header: Header


class DilocoSync:
    """A `training.sync.Sync`. All of it is the training thread's, but for `_healthy`."""

    def __init__(
        self,
        config: Config,
        model: Model,
        world: World,
        data: Data,
        observer: Observer,
        saved: Checkpoint | None,
        should_stop: Callable[[], bool],
        weights_replaced: Callable[[], None],
        await_written: Callable[[], None],
        rolled_back_at: float = 0.0,
        connect: Callable[[Island, Header], Exchange] = open_exchange,
        provenance: Provenance | None = None,
    ) -> None:
        """Waits until the island is part of the run, or `should_stop()`.

        `await_written` returns once no save is reading the tensors that `state` gave.
        """
        self._world = world
        self._should_stop = should_stop
        self._weights_replaced = weights_replaced
        self._await_written = await_written
        self._has_graphs = config.compute.records_graphs  # Those keep the gradients' memory to themselves.
        self._warmup_steps = min(config.diloco.inner_steps, _MOST_WARMUP)
        self._last_alive = time.monotonic()
        self._step_began = self._last_alive
        self._recent_steps: deque[float] = deque(maxlen=9)
        self._step_seconds: float | None = None
        self._blocked_seconds = 0.0  # Since the last round was logged.
        self._waited_seconds = 0.0  # In all.
        self._bytes_logged = 0
        self._generation = 0  # Of the exchange thread's `Standing`, when the island last had the global weights.
        self._interrupted = False  # The exchange thread has ended before the run.

        spec = model.spec
        provenance = provenance or Provenance()
        tokenizer = data.tokenizer.fingerprint if data.tokenizer else None
        lanes = lanes_of(spec)
        owned = [lane for lane in lanes if lane.owner(world.size) == world.rank]
        state = GlobalState(owned, config.diloco, config.compute.threads or core_share(world.local_size))
        if config.diloco.codec in (None, "entropy"):
            fused.kernels()  # Building them in the first turn would make this island late for it.
        updates = {
            name: UpdateSize(sum(codec.usual_size(lane.length) for lane in lanes), codec.has_shares)
            for name, codec in state.codecs.items()
        }
        self._island = Island(
            name=world.host.broadcast(island_name(config)),
            config=config.diloco,
            origin=Origin(
                config, spec, data.tokenizer, not model.buffers and all(map(spec.trains, spec.shapes())), provenance
            ),
            recipe=recipe_of(config, data.fingerprint),
            settings=settings_of(config, spec.describe(), tokenizer, provenance.get("frozen")),
            size=ModelSize(spec.layers, updates),
            data=data.fingerprint,
            batch=config.data.batch_size,
            seq_len=config.data.seq_len,
            token_limit=config.run.token_limit(data.rows_per_epoch, config.data.seq_len),
            rolled_back_at=rolled_back_at,
            rank=world.rank,
            ranks=world.size,
            channel=Channel(world.size),
            state=state,
            scratch=config.checkpoint.stage_dir or config.run.dir,
            observer=observer,
            cancelled=threading.Event(),
            healthy=self._healthy,
        )
        self._stragglers = Stragglers(self._island.name, config.diloco.inner_steps)
        self._local = LocalWeights(lanes, model.parts, world)
        self._checkpointing = Checkpointing(self._island, spec.shapes(), self._local, world.host)
        self._own, header = self._checkpointing.restore(saved)
        self._stored = _Stored(saved.step, header) if saved else None
        self._abandons_after: int | None = None  # The step beyond which its checkpoints are of a history that lost.
        with ExitStack() as unless_joined:
            self._exchange = unless_joined.enter_context(closing(connect(self._island, header)))
            self._thread = ExchangeThread(self._exchange, self._island)
            self._join()
            unless_joined.pop_all()

    # ---- The Sync interface

    @property
    def progress(self) -> float:
        return self._own.step

    @property
    def steps(self) -> int:
        return self._own.header.steps

    @property
    def done(self) -> bool:
        return self._own.header.done and self._thread.standing.done

    @property
    def failure(self) -> BaseException | None:
        return self._thread.failure if self._interrupted else None

    @property
    def barren_turns(self) -> int:
        return self._own.header.barren_turns

    @property
    def global_version(self) -> int:
        return self._thread.standing.header.tokens

    @property
    def must_save(self) -> bool:
        return self._abandons_after is not None

    @property
    def rate_scale(self) -> float:
        return 1 - self._own.warmup_left / (self._warmup_steps + 1)

    def rows(self, ahead: int = 0) -> np.ndarray:
        island = self._island
        lease = self._own.header.leases.rows_of(island.name, island.data)
        unused = ranges.after(lease, self._own.unmerged_rows + ahead * island.batch)
        return np.array(ranges.rows_in(ranges.first(unused, island.batch)), np.int64)

    def advance(self, targets: int, lr: float) -> None:
        own = self._own
        self._last_alive = time.monotonic()
        self._recent_steps.append(self._last_alive - self._step_began)
        own.warmup_left = max(0, own.warmup_left - 1)
        own.unsent_rows += self._island.batch
        own.tokens += self._island.batch * self._island.seq_len
        for work in own.fragments:
            work.targets += targets
            work.steps += 1
            work.summed_rate += lr

        stride = self._stride()
        own.step = min(own.step + stride, self.steps)
        due = own.header.due(own.next_turn)
        if own.step < due and self._offers_early(due - own.step, stride):
            own.step = due
        self._send_and_land()
        self._step_began = time.monotonic()

    def counters(self) -> Counters:
        own, header = self._own, self._own.header
        return Counters(
            tokens=own.tokens,
            run_tokens=header.tokens + own.unmerged_rows * self._island.seq_len,
            position=header.leases.merged(self._island.data) + own.unmerged_rows,
            islands=len(header.members),
            outer_lr=header.chosen.outer_lr if header.chosen else None,
            waited_s=round(self._waited_seconds, 3),
        )

    @contextmanager
    def global_weights(self) -> Iterator[None]:
        self._drain()
        if self.done:  # The last landing has left the island with them.
            yield
            return
        with self._local.replaced_by(self._island.state.weights(), on_host=self._has_graphs):
            yield

    def state(self) -> tuple[dict[str, Part], SyncRecord]:
        self._drain()
        latest = self._thread.standing.header
        parts, record = self._checkpointing.snapshot(self._own, latest, self.done)
        if self._abandons_after is not None:
            record["abandons_after"] = self._abandons_after
        self._abandons_after = None
        self._stored = _Stored(record["step"], latest)
        return parts, record

    def part(self) -> None:
        if not self._island.config.store or self.done:
            return
        self._drain()
        own = self._own
        if self._interrupted or self.done or not own.unsent_rows:
            return
        for turn in own.pending:  # The checkpoint has them, and logs their rounds when it is resumed.
            self._local.add(turn.transit, turn.fragment, len(own.fragments))
        own.pending.clear()
        fragment = own.next_turn % len(own.fragments)
        offer = self._offer(own.header.due(own.next_turn), fragment)
        transit = self._local.start_reading(fragment, len(own.fragments))
        self._wait(self._thread.submit(Submission(offer, self._generation, transit, is_last=True)))

    def close(self) -> None:
        if not self.done:
            self._island.cancelled.set()
        self._thread.finish()
        while self.done and not self._thread.ended.wait(_POLL_SECONDS):  # A late island may need the final weights.
            self._while_waiting()
        self._exchange.close()
        self._island.state.close()

    # ---- Joining

    def _join(self) -> None:
        own = self._own
        if self._thread.standing.done and not own.pending:
            return
        # Turns that a checkpoint caught on their way are offered again, and that is asking to be let in too.
        unsettled = [turn for turn in own.pending if not turn.outcome.done()]
        for turn in unsettled:
            turn.outcome = self._thread.submit(Submission(turn.offer, self._generation, turn.transit))
        last = unsettled[-1].outcome if unsettled else self._thread.submit(Submission(None, self._generation))

        if not self._wait(last):
            self._interrupted = True
        elif self._outdated:
            self._restart()
        elif not unsettled:
            self._take_lease(self._thread.standing.header)
        if self.failure:
            raise self.failure
        self._send_and_land()
        self._blocked_seconds = 0.0
        self._waited_seconds = 0.0
        self._step_began = time.monotonic()

    def _take_lease(self, header: Header) -> None:
        """Being let in may have renewed the island's lease, without a turn. It counts from the last landing on."""
        own = self._own
        if own.pending:
            last = own.pending[-1]
            last.outcome = PendingTurn.settled(Outcome(header, last.outcome.result().round))
            return
        own.header = header
        if not own.fragments:
            own.fragments = [Work() for _ in header.merged_at]

    # ---- Sending and landing

    def _stride(self) -> float:
        """How many of the fastest island's steps one of this island's stands for."""
        header = self._own.header
        fastest = header.in_force.step_s
        if not self._island.config.pacing or len(header.members) < 2 or not self._step_seconds or not fastest:
            return 1
        slower = self._step_seconds / fastest
        return slower if slower > _PACING_SLACK else 1

    def _offers_early(self, steps_left: float, stride: float) -> bool:
        """Whether to send now what is due after `steps_left` of the fastest island's steps."""
        config = self._island.config
        if not config.store:  # The others wait, so the nearer of the two steps is best.
            return steps_left < stride / 2
        if not config.pacing:
            return False
        (is_due,) = self._world.host.any(self._exchange.due_turn >= self._own.next_turn)
        return is_due or steps_left < max(stride / 2, stride - 1)  # It is never more than a step late.

    def _offer(self, step: int, fragment: int) -> Offer:
        work = self._own.fragments[fragment]
        ratio = round(work.mean_rate / work.rate_before, 4) if work.steps and work.rate_before else None
        return Offer("", step, self._own.unsent_rows, work.targets, work.steps, norm=None, rate_ratio=ratio)

    def _send_and_land(self) -> None:
        """Does all that is due at this step, in the order of the steps at which it fell due."""
        while not self._interrupted and not self.done:
            own = self._own
            due = own.header.due(own.next_turn)
            if own.pending and own.pending[0].lands_at <= min(own.step, due):
                self._land(own.pending[0])
            elif due <= own.step:
                self._send(due)
            else:
                return

    def _send(self, step: int) -> None:
        own = self._own
        fragments = len(own.fragments)
        fragment = own.next_turn % fragments
        self._await_written()  # This turn will change the global state.
        transit = self._local.start_reading(fragment, fragments)
        if self._island.config.delay_rule == "zeroband":  # It trains on from the global weights, and not its own.
            self._local.write(self._island.state.weights(), fragment, fragments)
        if self._recent_steps:
            self._step_seconds = self._world.host.broadcast(round(statistics.median(self._recent_steps), 5))

        offer = self._offer(step, fragment)
        lands_at = min(step + own.header.in_force.delay, self.steps)
        outcome = self._thread.submit(Submission(offer, self._generation, transit, self._step_seconds))
        own.pending.append(PendingTurn(offer, fragment, lands_at, transit, outcome))
        own.unsent_rows = 0
        own.fragments[fragment] = Work(rate_before=own.fragments[fragment].mean_rate)
        own.next_turn += 1

    def _land(self, turn: PendingTurn) -> None:
        if not self._wait(turn.outcome):
            self._interrupted = True
            return
        # A turn that was sent after the run's last has no outcome.
        outcome = turn.outcome.result() if turn.outcome.done() else Outcome(None)
        if outcome.header is None:
            self._restart()
            return

        own = self._own
        own.header = outcome.header
        own.pending.popleft()
        if self.done:  # No later update will carry the residual.
            self._local.write(self._island.state.weights())
        else:
            self._local.add(turn.transit, turn.fragment, len(own.fragments))
        self._log_round(outcome.round)

    def _log_round(self, event: RoundEvent | None) -> None:
        if event is None:
            return
        sent = self._world.host.sum(self._exchange.bytes_sent)
        self._island.observer.event(
            "round", **event, bytes_sent=sent - self._bytes_logged, blocked_s=round(self._blocked_seconds, 4)
        )
        config = self._island.config
        is_bounded = config.store and config.pacing  # Such a wait also says whom it is for.
        if self._island.rank == 0 and not is_bounded:
            self._stragglers.note(event, self._blocked_seconds)
        self._bytes_logged = sent
        self._blocked_seconds = 0.0

    @property
    def _outdated(self) -> bool:
        return self._thread.standing.generation != self._generation

    def _restart(self) -> None:
        """Goes on from the shared state. The work since the island's last merge is lost, and its rows dealt again."""
        standing = self._thread.standing
        self._log_unlanded_rounds(standing.header)
        self._note_abandoned(standing.header)
        self._local.write(self._island.state.weights())
        self._weights_replaced()
        self._own = Progress.at(standing.header, self._own.tokens)
        if standing.header.step:  # At the full rate, an empty optimizer would move much further than the others'.
            self._own.warmup_left = self._warmup_steps
        self._generation = standing.generation

    def _log_unlanded_rounds(self, header: Header) -> None:
        """Rounds that will now never land are in the shared history all the same, and may be in no other's ledger."""
        for turn in self._own.pending:
            outcome = turn.outcome.result() if turn.outcome.done() else Outcome(None)
            if outcome.header is None or eras.fork(outcome.header, header) is None:
                self._log_round(outcome.round)

    def _note_abandoned(self, header: Header) -> None:
        if self._stored is None:
            return
        fork = eras.fork(self._stored.header, header)
        # Even with no fork, a checkpoint of a later step would pass for the newest.
        kept_until = min(fork.step, header.step, self._stored.step - 1) if fork else header.step
        if kept_until < self._stored.step:
            earlier = self._abandons_after
            self._abandons_after = kept_until if earlier is None else min(earlier, kept_until)

    # ---- Waiting for the exchange thread

    def _drain(self) -> None:
        """Waits until the exchange thread is idle. What it brought back still lands on its own step."""
        if self._own.pending and not self._interrupted:
            self._interrupted = not self._wait(self._own.pending[-1].outcome)
        if self._outdated:
            self._restart()

    def _wait(self, outcome: Future[Outcome]) -> bool:
        """False if the exchange thread ended first, before the run did."""
        started = time.monotonic()
        while wait([outcome], _POLL_SECONDS).not_done and not self._thread.ended.is_set():
            self._while_waiting()
        waited = time.monotonic() - started
        self._blocked_seconds += waited
        self._waited_seconds += waited
        failure = self._thread.failure
        if failure and not isinstance(failure, RunError):  # After a RunError the loop still saves.
            raise failure
        return outcome.done() or self._thread.standing.done

    def _while_waiting(self) -> None:
        self._last_alive = time.monotonic()
        if self._should_stop():
            self._island.cancelled.set()

    def _healthy(self) -> bool:
        """For any thread."""
        return time.monotonic() - self._last_alive < self._island.config.step_timeout
