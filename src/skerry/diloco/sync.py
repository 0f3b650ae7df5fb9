"""The training thread's side of DiLoCo: it does with the weights what `schedule` says is due."""

import statistics
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import numpy as np

from skerry import ranges
from skerry.checkpoint.format.lineage import Abandoned
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.checkpoint.save.state import SyncState
from skerry.diloco.events import RoundWriter
from skerry.diloco.exchange import Exchange
from skerry.diloco.exchange_thread import ExchangeThread, Submission
from skerry.diloco.island import Island, LoopHooks
from skerry.diloco.merge.gather import LocalWeights
from skerry.diloco.merge.lanes import lanes_of
from skerry.diloco.resume import Checkpointing, Flight
from skerry.metrics.events import Counters
from skerry.models.build import Model
from skerry.parallel.world import World


class _StepTimer:
    def __init__(self, timeout: float) -> None:
        self.seconds: float | None = None
        """What a step takes, as the ranks last agreed."""
        self._timeout = timeout
        self._recent: deque[float] = deque(maxlen=9)
        self._began = self._last_alive = time.monotonic()

    def begin(self) -> None:
        self._began = time.monotonic()

    def end(self) -> None:
        self.note_alive()
        self._recent.append(self._last_alive - self._began)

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
        self._local = LocalWeights(lanes_of(island.spec), model.parts, world)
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
    def done(self) -> bool:
        return self._schedule.header.done and self._thread.standing.done

    @property
    def failure(self) -> BaseException | None:
        return self._thread.failure if self._is_interrupted else None

    @property
    def empty_merges(self) -> int:
        return self._schedule.header.empty_merges

    @property
    def global_version(self) -> int:
        return self._thread.standing.header.tokens

    @property
    def must_save(self) -> bool:
        return self._checkpointing.abandoned is not None

    @property
    def lr_scale(self) -> float:
        return self._schedule.lr_scale

    def rows(self, ahead: int = 0) -> np.ndarray:
        return np.array(ranges.rows_in(self._schedule.rows(self._island.member, ahead)), np.int64)

    def advance(self, targets: int, lr: float) -> None:
        me = self._island.member
        self._timer.end()
        is_waited_for = self._exchange.heartbeats.due_merge >= self._schedule.next_merge
        is_waited_for = (me.paces or self._schedule.is_late) and self._world.host.any(is_waited_for)[0]
        self._schedule.add_step(me, targets, lr, self._timer.seconds, is_waited_for)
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

    def state(self) -> SyncState:
        self._drain()
        return self._checkpointing.state(self._schedule, self._flights, self._thread.standing.header, self.done)

    def leave(self) -> None:
        if self.done:
            return
        self._drain()
        schedule = self._schedule
        if self._is_interrupted or self.done or not schedule.unsent_rows:
            return
        fragments = len(schedule.fragments)
        # The checkpoint has these, and logs their rounds when it is resumed.
        for sent, flight in zip(schedule.in_flight, self._flights, strict=True):
            self._local.add(flight.transit, sent.fragment, fragments)
        self._flights.clear()
        last = schedule.send()
        transit = self._local.start_reading(last.fragment, fragments)
        self._thread.wait_for(self._thread.submit(Submission(last.offer, self._generation, transit, is_last=True)))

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
        if self.failure:
            raise self.failure
        self._send_and_land()
        self._thread.waited_seconds = 0.0
        self._rounds.begin()
        self._timer.begin()

    def _send_and_land(self) -> None:
        while not self._is_interrupted and not self.done and (action := self._schedule.next_action()):
            if action == "land":
                self._land()
            else:
                self._send()

    def _send(self) -> None:
        self._hooks.await_written()  # This merge will change the global state.
        sent = self._schedule.send()
        fragments = len(self._schedule.fragments)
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
        settled = flight.so_far()  # A fragment that was sent after the run's last is never settled.
        if settled.header is None:
            self._restart()
            return
        sent = self._schedule.land(settled.header)
        self._flights.pop(0)
        if self.done:  # No later update will carry the residual.
            self._local.write(self._island.state.weights())
        else:
            self._local.add(flight.transit, sent.fragment, len(self._schedule.fragments))
        self._rounds.write(settled.round, self._thread.waited_seconds)

    def _restart(self) -> None:
        """Goes on from the shared state. The work since the island's last merge is lost, and its rows dealt again."""
        standing = self._thread.standing
        if standing.fork_step is None:  # Rounds that will now never land are in the run's history all the same.
            for flight in self._flights:
                self._rounds.write(flight.so_far().round, self._thread.waited_seconds)
            self._checkpointing.abandon(Abandoned(standing.header.step, is_set_aside=False))
        else:
            self._checkpointing.abandon(Abandoned(standing.fork_step, is_set_aside=True))
        self._local.write(self._island.state.weights())
        self._hooks.weights_replaced()
        self._schedule = self._schedule.restarted_at(standing.header)
        self._flights = []
        self._generation = standing.generation

    def _drain(self) -> None:
        """Waits until the exchange thread is idle. What it brought back still lands on its own step."""
        if self._flights and not self._is_interrupted:
            self._is_interrupted = not self._thread.wait_for(self._flights[-1].settled)
        if self._thread.standing.generation != self._generation:
            self._restart()

    def _while_waiting(self) -> None:
        self._timer.note_alive()
        if self._hooks.should_stop():
            self._island.cancelled.set()
