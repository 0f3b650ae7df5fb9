"""Running an island to its end: once, or with a watchdog, restarts and spare hosts."""

import math
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from skerry.errors import EXIT_BAD_INPUT, EXIT_PREEMPTED
from skerry.launch.island import Island, Outcome
from skerry.launch.watch import EXIT_INTERRUPTED, stop_signals

_LONGEST_PAUSE = 300.0


@dataclass
class Policy:
    retries: float = math.inf
    patience: float = 2
    """Tries in a row that may fail without getting further."""
    backoff: float = 5.0
    watchdog: float = math.inf
    minutes: float | None = None
    hosts: list[str] = field(default_factory=list)
    spares: list[str] = field(default_factory=list)
    per_host: int = 1


def say(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


class Supervisor:
    def __init__(self, start: Callable[[list[str], float | None], Island], policy: Policy, run_dir: str) -> None:
        """`start` takes the hosts, and the time at which the try before failed."""
        self._start, self._policy, self._run_dir = start, policy, Path(run_dir)
        self._island: Island | None = None
        self._stopping = False
        self._deadline = time.monotonic() + 60 * policy.minutes if policy.minutes else math.inf

    def _stop(self) -> None:
        self._stopping = True

    def _quit(self) -> None:
        if self._island:
            self._island.close()
        os._exit(EXIT_INTERRUPTED)

    def _told_to_stop(self) -> bool:
        return self._stopping or time.monotonic() > self._deadline

    def _attempt(self, hosts: list[str], failed_at: float | None) -> Outcome:
        island = self._island = self._start(hosts, failed_at)
        try:
            while (outcome := island.poll()) is None:
                if self._told_to_stop() and not island.stopping:
                    island.stop()
                if self._policy.watchdog < math.inf and island.idle_seconds() > self._policy.watchdog:
                    outcome, stacks = island.give_up_hung(self._policy.watchdog)
                    with suppress(OSError):
                        (self._run_dir / f"stacks-{time.strftime('%Y%m%d-%H%M%S')}.txt").write_text(stacks)
                    say(stacks)
                    break
                time.sleep(0.05)
            return outcome
        finally:
            island.close()

    def run(self) -> Outcome:
        """The last try's outcome, with the reason for giving up added to its error."""
        policy = self._policy
        hosts, spares = list(policy.hosts), list(policy.spares)
        tries = fruitless = furthest = 0
        failed_at = None
        with stop_signals(self._stop, self._quit):
            while True:
                outcome = self._attempt(hosts, failed_at)
                if outcome.status in (0, EXIT_PREEMPTED, EXIT_BAD_INPUT) or not policy.retries:
                    return outcome
                tries, failed_at = tries + 1, time.time()
                fruitless, furthest = (
                    0 if outcome.step > furthest else fruitless + 1,
                    max(furthest, outcome.step),
                )
                bad = self._index(hosts, outcome.host) if policy.spares else None
                reasons = {
                    "it was told to stop": self._told_to_stop(),
                    f"{fruitless} tries in a row made no progress": fruitless >= policy.patience,
                    f"its {tries - 1} retries are used up": tries > policy.retries,
                    "the spare hosts have run out": bad is not None and not spares,
                }
                if reason := next((reason for reason, holds in reasons.items() if holds), None):
                    return outcome._replace(error=f"{outcome.error}\nGiving up: {reason}.")
                say(f"error: {outcome.error}")
                if bad is not None:
                    say(f"Swapping {hosts[bad]} for the spare {spares[0]}.")
                    hosts[bad] = spares.pop(0)
                pause = min(_LONGEST_PAUSE, policy.backoff * 2 ** min(fruitless, 16))
                say(f"Restarting from the last checkpoint in {pause:g} s (retry {tries}).")
                while time.time() < failed_at + pause and not self._told_to_stop():
                    time.sleep(0.05)
                if self._told_to_stop():
                    return Outcome(EXIT_PREEMPTED)

    def _index(self, hosts: list[str], host: str | None) -> int | None:
        """A rank that never said where it ran is known as `#RANK`."""
        if host and host.startswith("#"):
            return int(host[1:]) // self._policy.per_host
        short = [name.partition(".")[0] for name in hosts]
        return short.index(name) if (name := (host or "").partition(".")[0]) in short else None
