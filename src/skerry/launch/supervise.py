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
from skerry.launch.island import Outcome, Ranks
from skerry.launch.watch import EXIT_INTERRUPTED, Caller, Watch, stop_signals

STARTING_OVER = "warning: a device ran out of memory, so the ranks start again with smaller settings."
_LONGEST_PAUSE = 300.0
_POLL_SECONDS = 0.05


@dataclass
class Policy:
    retries: float = math.inf
    patience: float = 2
    """Tries in a row that may fail without getting further."""
    backoff: float = 5.0
    """Seconds before a restart. It doubles with each try that gets no further."""
    watchdog: float = math.inf
    """Seconds without progress before an island counts as hung."""
    minutes: float | None = None
    """The time limit, over all tries."""
    hosts: list[str] = field(default_factory=list)
    spares: list[str] = field(default_factory=list)
    per_host: int = 1
    caller: Caller | None = None


def say(message: str) -> None:
    with suppress(OSError):
        print(message, file=sys.stderr, flush=True)


class Supervisor:
    """Lives on one thread. `_quit` is a signal handler, so it may run between any two of its lines."""

    def __init__(self, start: Callable[[list[str], float | None], Ranks], policy: Policy, run_dir: str) -> None:
        """`start` takes the hosts, and the time at which the try before failed."""
        self._start = start
        self._policy = policy
        self._run_dir = Path(run_dir)
        self._island: Ranks | None = None
        self._watch = Watch(policy.minutes, caller=policy.caller)

    def _quit(self) -> None:
        if self._island:
            self._island.close()
        os._exit(EXIT_INTERRUPTED)

    def _attempt(self, hosts: list[str], failed_at: float | None) -> Outcome:
        island = self._island = self._start(hosts, failed_at)
        try:
            while (outcome := island.poll()) is None:
                if self._watch.should_stop():
                    island.stop()
                if self._policy.watchdog < math.inf and island.idle_seconds() > self._policy.watchdog:
                    return self._end_hung(island)
                time.sleep(_POLL_SECONDS)
            return outcome
        finally:
            island.close()

    def _end_hung(self, island: Ranks) -> Outcome:
        outcome, stacks = island.give_up_hung(self._policy.watchdog)
        with suppress(OSError):
            (self._run_dir / f"stacks-{time.strftime('%Y%m%d-%H%M%S')}.txt").write_text(stacks)
        say(stacks)
        return outcome

    def run(self) -> Outcome:
        """The last try's outcome, with the reason for giving up added to its error."""
        policy = self._policy
        hosts = list(policy.hosts)
        spares = list(policy.spares)
        failures = 0
        fruitless = 0  # Failures in a row that got no further than `furthest_step`.
        furthest_step = 0
        failed_at = None
        with stop_signals(self._watch.stop, self._quit):
            while True:
                outcome = self._attempt(hosts, failed_at)
                if outcome.starts_over:
                    say(STARTING_OVER)
                    failed_at = time.time()
                    continue
                if outcome.status in (0, EXIT_PREEMPTED, EXIT_BAD_INPUT) or outcome.is_final or not policy.retries:
                    return outcome
                failures += 1
                failed_at = time.time()
                if outcome.step > furthest_step:
                    furthest_step = outcome.step
                    fruitless = 0
                else:
                    fruitless += 1
                culprit = self._host_index(hosts, outcome.host) if policy.spares else None
                lacks_spare = culprit is not None and not spares
                if reason := self._reason_to_give_up(failures, fruitless, lacks_spare):
                    return outcome._replace(error=f"{outcome.error}\nGiving up: {reason}.")
                say(f"error: {outcome.error}")
                if culprit is not None:
                    say(f"Swapping {hosts[culprit]} for the spare {spares[0]}.")
                    hosts[culprit] = spares.pop(0)
                pause = min(_LONGEST_PAUSE, policy.backoff * 2 ** min(fruitless, 16))
                say(f"Restarting from the last checkpoint in {pause:g} s (retry {failures}).")
                while time.time() < failed_at + pause and not self._watch.should_stop():
                    time.sleep(_POLL_SECONDS)
                if self._watch.should_stop():
                    return Outcome(EXIT_PREEMPTED)

    def _reason_to_give_up(self, failures: int, fruitless: int, lacks_spare: bool) -> str | None:
        if self._watch.should_stop():
            return "it was told to stop"
        if fruitless >= self._policy.patience:
            return f"{fruitless} tries in a row made no progress"
        if failures > self._policy.retries:
            return f"its {failures - 1} retries are used up"
        if lacks_spare:
            return "the spare hosts have run out"
        return None

    def _host_index(self, hosts: list[str], host: str | None) -> int | None:
        """A rank that never said where it ran is known as `#RANK`."""
        if host and host.startswith("#"):
            rank = int(host.removeprefix("#"))
            return rank // self._policy.per_host
        # A host and its scheduler may differ on the domain.
        short_names = [name.partition(".")[0] for name in hosts]
        wanted = (host or "").partition(".")[0]
        return short_names.index(wanted) if wanted in short_names else None
