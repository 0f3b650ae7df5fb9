"""The training thread's side of DiLoCo: it does with the weights what `schedule` says is due."""

import logging
import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from skerry import ranges
from skerry.checkpoint.format.lineage import Abandoned
from skerry.checkpoint.format.manifest import Validation
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.checkpoint.save.state import SyncState
from skerry.diloco.audit import Audit
from skerry.diloco.events import RoundWriter
from skerry.diloco.exchange import Exchange
from skerry.diloco.exchange_thread import ExchangeThread, Submission
from skerry.diloco.island import Island, LoopHooks
from skerry.diloco.log import defaults, length
from skerry.diloco.log.header import Pool
from skerry.diloco.log.records import Offer
from skerry.diloco.merge.gather import LocalWeights
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.resume import Checkpointing, Flight
from skerry.diloco.schedule import InFlight
from skerry.errors import CutOff, Diverged, StartOver
from skerry.metrics.events import Counters
from skerry.models.build import Model
from skerry.optim.merging import Merging
from skerry.parallel.world import World

log = logging.getLogger(__name__)
_SECONDS_TO_ASK_AGAIN = 5.0


class _StepTimer:
    def __init__(self, timeout: float) -> None:
        self.seconds: float | None = None
        """What a step takes, as the ranks last agreed."""
        self._timeout = timeout
        self._recent: deque[float] = deque(maxlen=9)
        self._is_warm = False
        self._began = self._last_alive = time.monotonic()

    def begin(self) -> None:
        self._began = time.monotonic()

    def end(self, is_timed: bool) -> None:
        self.note_alive()
        # A job's first step may compile, and would make a fast island seem the slowest.
        if is_timed and self._is_warm:
            self._recent.append(self._last_alive - self._began)
        self._is_warm = True

    def agree(self, world: World) -> None:
        if self._recent:
            self.seconds = world.host.broadcast(round(statistics.median(self._recent), 5))

    def note_alive(self) -> None:
        self._last_alive = time.monotonic()

    def is_healthy(self) -> bool:
        """For any thread. False once training has hung, when the others should go on without this island."""
        return time.monotonic() - self._last_alive < self._timeout


class DilocoSync:
    """`run.sync.Solo` says what each member means."""

    def __init__(self, island: Island, model: Model, world: World, saved: Checkpoint | None, hooks: LoopHooks) -> None:
        """Waits until the island is part of the run, or is told to stop."""
        self._island = island
        self._world = world
        self._hooks = hooks
        self._timer = _StepTimer(island.config.diloco.step_timeout)
        self._audit = Audit(island.checks, island.name)
        self._local = LocalWeights(lanes_of(island.spec), model.trained, world)
        self._checkpointing = Checkpointing(island, self._local, world.host, saved)
        # Each of the schedule's fragments in flight has a flight, in the same order.
        self._schedule, self._flights, header = self._checkpointing.restore()
        self._generation = 0  # Of the exchange thread's `Standing`, when the island last had the global weights.
        self._is_interrupted = False  # The exchange thread has ended before the run.
        with ExitStack() as unless_joined:
            self._exchange = unless_joined.enter_context(closing(Exchange(island, header, self._timer.is_healthy)))
            self._thread = ExchangeThread(self._exchange, island, self._while_waiting)
            self._rounds = RoundWriter(island, world.host, self._exchange.store.bytes)
            self._join()
            unless_joined.pop_all()

    # ---- The Sync interface

    @property
    def progress(self) -> float:
        """Steps done. With pacing, one step can count for more than one."""
        return self._schedule.step

    @property
    def steps(self) -> int:
        return self._schedule.header.steps

    @property
    def inner_steps(self) -> int:
        chosen = self._schedule.header.chosen
        return chosen.inner_steps if chosen else 1

    @property
    def done(self) -> bool:
        return self._schedule.header.done and self._thread.standing.done

    @property
    def must_stop(self) -> bool:
        return self._is_interrupted or self._exchange.heartbeats.is_told_to_stop

    @property
    def lacking(self) -> str | None:
        pools = length.unread(self._schedule.header).values()
        names = ", ".join(sorted(pool.islands[-1] for pool in pools))
        if not names or not self.done:
            return None
        return (
            f"The run waits for {names}, whose own data has yet to be read for run.epochs. Once that is done, or "
            "`skerry expel` has given it up, the same command here gets the final weights."
        )

    @property
    def global_version(self) -> int:
        return self._thread.standing.header.tokens

    @property
    def must_save(self) -> bool:
        return self._checkpointing.abandoned is not None

    @property
    def lr_scale(self) -> float:
        return self._schedule.lr_scale

    @property
    def merging(self) -> Merging:
        header = self._schedule.header
        return defaults.for_inner_optimizer(header.merging, header.in_force, header.steps)

    def await_rows(self) -> bool:
        """A validation or a save may have put the island back on the global weights."""
        self._send_and_land()
        return not (self._is_interrupted or self.done)

    def rows(self, ahead: int = 0) -> np.ndarray:
        return np.array(ranges.rows_in(self._schedule.rows(self._island.member, ahead)), np.int64)

    def advance(self, targets: int, lr: float) -> None:
        me = self._island.member
        self._timer.end(self._schedule.is_timed(me))
        is_waited_for = self._exchange.heartbeats.due_merge >= self._schedule.next_merge
        is_waited_for = (me.paces or self._schedule.is_late) and self._world.host.any(is_waited_for)[0]
        self._schedule.add_step(me, targets, lr, is_waited_for)
        self._send_and_land()
        self._timer.begin()

    def counters(self) -> Counters:
        header = self._schedule.header
        workload = self._island.member.workload
        unmerged_rows = self._schedule.unmerged_rows
        return Counters(
            tokens=self._schedule.tokens,
            run_tokens=header.tokens + unmerged_rows * workload.seq_len,
            position=header.leases.merged(workload.data) + unmerged_rows,
            islands=len(header.members),
            outer_lr=header.chosen.outer_lr if header.chosen else None,
            waited_s=round(self._thread.waited_seconds, 3),
        )

    @contextmanager
    def global_weights(self) -> Iterator[None]:
        self._drain()
        if self.done:  # The last landing has left the island with them.
            yield
            return
        # CUDA graphs keep the gradients' memory to themselves.
        with self._local.replaced_by(self._island.state.weights(), on_host=self._island.config.compute.records_graphs):
            yield

    def validated(self, found: Validation) -> None:
        if self._world.rank == 0 and not self._is_interrupted:
            self._exchange.note_validation(found)

    def state(self) -> SyncState:
        self._drain()
        return self._checkpointing.state(self._schedule, self._flights, self._thread.standing.header, self.done)

    def leave(self) -> None:
        if not self.done:
            self._drain()
        if isinstance(self._thread.failure, CutOff):
            self._outlast(self._thread.failure)
        elif self._is_interrupted and self._thread.failure:
            raise self._thread.failure
        if self._exchange.heartbeats.is_told_to_stop:
            log.info("The run's owner has told every island to stop.")
        schedule = self._schedule
        if self._is_interrupted or self.done or not schedule.unsent_rows:
            return
        fault = self._audit.fault(is_due=True)
        fragments = len(schedule.fragments)
        # The checkpoint has these, and logs their rounds when it is resumed.
        for sent, flight in zip(schedule.in_flight, self._flights, strict=True):
            self._local.add(flight.transit, sent.fragment, fragments)
        self._flights.clear()
        last = self._next_offer(fault)
        transit = self._local.start_reading(last.fragment, fragments)
        self._thread.wait_for(self._thread.submit(Submission(last.offer, self._generation, transit, is_last=True)))

    def _outlast(self, failure: CutOff) -> None:
        """Raises StartOver once the store answers again, unless the island is told to stop first."""
        log.warning("%s This island has saved its work. It waits, and goes on when the store answers.", failure)
        while not self._world.host.any(self._hooks.should_stop())[0]:
            if self._world.host.on_rank_zero(self._exchange.store.answers):
                raise StartOver("the store answers again")
            time.sleep(_SECONDS_TO_ASK_AGAIN * self._exchange.store.pause_scale)

    def close(self) -> None:
        self._thread.finish()
        self._exchange.close()
        self._island.state.close()

    # ---- Joining, sending and landing

    def _join(self) -> None:
        if self._thread.standing.done and not self._flights:
            return
        # Merges that a checkpoint caught on their way are offered again, and that is asking to be let in too.
        offered = None
        for sent, flight in zip(self._schedule.in_flight, self._flights, strict=True):
            if not flight.settled.done():
                offered = flight.settled = self._thread.submit(Submission(sent.offer, self._generation, flight.transit))

        if not self._thread.wait_for(offered or self._thread.submit(Submission(None, self._generation))):
            self._is_interrupted = True
        elif self._thread.standing.generation != self._generation:
            self._restart()
        elif not self._flights:
            self._schedule.let_in(self._thread.standing.header)
        elif not offered:  # The renewed lease counts from the last landing on.
            self._flights[-1].lead_to(self._thread.standing.header)
        if self._is_interrupted and self._thread.failure:
            raise self._thread.failure
        self._follow_mix()
        if self._island.checks and not self._is_interrupted:
            with self.global_weights():  # Its own may have come from a checkpoint, with harm that is yet to be found.
                self._audit.begin(self._thread.standing.header)
        self._send_and_land()
        self._thread.waited_seconds = 0.0
        self._rounds.begin()
        self._timer.begin()

    def _follow_mix(self) -> None:
        if mix := self._thread.standing.header.pools.get(self._island.member.workload.data, Pool()).mix:
            self._hooks.follow_mix(mix)

    def _send_and_land(self) -> None:
        me = self._island.member
        while not self._is_interrupted and not self.done and (action := self._schedule.next_action(me)):
            if action == "land":
                self._land()
            elif action == "send":
                self._send()
            else:
                self._schedule.skip()

    def _next_offer(self, fault: str | None) -> InFlight:
        return self._schedule.send(self._island.config.optim.lr, fault, self._audit.verdict, self._audit.gain)

    def _send(self) -> None:
        self._hooks.await_written()  # This merge will change the global state.
        schedule = self._schedule
        fragments = len(schedule.fragments)
        is_last = schedule.due == self.steps  # Then nothing is in flight.
        if is_last and schedule.header.step < self.steps and self._island.checks:
            with self.global_weights():
                self._audit.note_global_weights()
        fault = self._audit.fault(is_due=self._audit.is_due(schedule.next_merge, schedule.header) or is_last)
        sent = self._next_offer(fault)
        transit = self._local.start_reading(sent.fragment, fragments)
        if self._island.config.diloco.delay_rule == "zeroband":  # It trains on from the global weights.
            self._local.write(self._island.state.weights(), sent.fragment, fragments)
        self._timer.agree(self._world)
        submission = Submission(sent.offer, self._generation, transit, self._timer.seconds)
        self._flights.append(Flight(transit, self._thread.submit(submission)))

    def _land(self) -> None:
        flight = self._flights[0]
        if not self._thread.wait_for(flight.settled):
            self._is_interrupted = True
            return
        settled = flight.so_far()
        if settled.header is None:
            self._restart()
            return
        sent = self._schedule.land(settled.header)
        self._flights.pop(0)
        if self.done:  # No later update will carry the residual.
            self._local.write(self._island.state.weights())
        else:
            self._local.add(flight.transit, sent.fragment, len(self._schedule.fragments))
        self._rounds.write(settled.round, self._thread.waited_seconds, self.inner_steps)
        header = settled.header
        self._audit.landed(header, is_due=self._audit.is_due(header.merges - 1, header) or self.done)
        if self.done and self._audit.verdict and self._audit.verdict.harmed:
            self._appeal()

    def _appeal(self) -> None:
        """Against the run's last merge. It is undone if the other islands find harm too."""
        offer = Offer("", self.steps, rows=0, targets=0, steps=0, norm=None, verdict=self._audit.verdict)
        if not self._thread.wait_for(self._thread.submit(Submission(offer, self._generation, is_appeal=True))):
            raise self._thread.failure or Diverged("the last merge has harmed the model")
        if self._thread.standing.generation != self._generation:
            self._restart()

    def _restart(self) -> None:
        """Goes on from the shared state. The work since the island's last merge is lost, and its rows dealt again."""
        standing = self._thread.standing
        header = standing.header
        outcome = standing.outcome
        if outcome.fork:
            self._checkpointing.abandon(Abandoned(outcome.fork.step, is_set_aside=True))
        else:  # Rounds that will now never land are in the run's history all the same.
            for flight in self._flights:
                self._rounds.write(flight.so_far().round, self._thread.waited_seconds, self.inner_steps)
            has_lost_merges = header.tokens < self._schedule.header.tokens
            self._checkpointing.abandon(Abandoned(header.step, is_set_aside=has_lost_merges))
        self._local.write(self._island.state.weights())
        self._hooks.weights_replaced()
        if outcome.fork and self._island.checks:  # An earlier state's loss is no spike.
            self._island.checks.excuse()
        self._schedule = self._schedule.restarted_at(header)
        self._flights = []
        self._generation = standing.generation
        self._follow_mix()
        if outcome.refusal and not self.done:
            self._audit.refused(outcome.refusal, header)
        else:
            self._audit.begin(header)
        if outcome.rollback:
            self._audit.undone(outcome.rollback, header.in_force.inner_steps)

    def _drain(self) -> None:
        """Waits until the exchange thread is idle. What it brought back still lands on its own step."""
        if self._flights and not self._is_interrupted:
            self._is_interrupted = not self._thread.wait_for(self._flights[-1].settled)
        if self._thread.standing.generation != self._generation:
            self._restart()

    def _while_waiting(self) -> None:
        self._timer.note_alive()
        if self._hooks.should_stop() or self._exchange.heartbeats.is_told_to_stop:
            self._island.cancelled.set()
