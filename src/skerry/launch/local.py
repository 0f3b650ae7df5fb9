"""Several islands on this machine."""

import os
import time
from collections.abc import Sequence
from contextlib import ExitStack

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_PREEMPTED
from skerry.launch.commands import cores_here
from skerry.launch.island import Outcome, Ranks, local_commands
from skerry.launch.supervise import STARTING_OVER, say
from skerry.launch.watch import EXIT_INTERRUPTED, Caller, Watch, stop_signals

RANKS_A_DEVICE = "SKERRY_RANKS_A_DEVICE"
"""The variable that tells a rank how many, of all the islands here, share its GPU or the CPU."""
_WORST_FIRST = (EXIT_BAD_INPUT, EXIT_FAILED, EXIT_PREEMPTED, 0)


def _island_env(number: int, all_ranks: int, devices: int) -> dict[str, str]:
    """The islands share the cores and the devices, and only the first shows its progress."""
    env = {RANKS_A_DEVICE: str(ceil_div(all_ranks, devices))}
    if "OMP_NUM_THREADS" not in os.environ:
        env["OMP_NUM_THREADS"] = str(max(1, cores_here() // all_ranks))
    if number > 0:
        env["SKERRY_PROGRESS"] = "off"
    return env


def _say_error(name: str, outcome: Outcome, earlier: list[Outcome]) -> None:
    """Islands often fail alike, and once is enough."""
    if any(other.error == outcome.error for other in earlier):
        return
    if outcome.status == EXIT_BAD_INPUT:
        say(f"error: {outcome.error}")
    else:
        say(f"error: {name}: {outcome.error}")


def run_islands(configs: Sequence[Config], ranks: Sequence[int], devices: int, caller: Caller | None = None) -> int:
    """Returns the exit status. An island that fails after the start is reported, and the others go on.

    A CPU counts as one of the `devices`.
    """
    diloco = configs[0].diloco
    watch = Watch(configs[0].run.time_limit, caller=caller)
    running: dict[int, Ranks] = {}
    outcomes: list[Outcome] = []

    def start(number: int, failed_at: float | None = None) -> None:
        size = ranks[number]
        env = _island_env(number, sum(ranks), devices)
        island = Ranks(configs[number], local_commands(size), size, direct=True, env=env, failed_at=failed_at)
        running[number] = island
        stack.callback(island.close)

    def quit() -> None:
        stack.close()
        os._exit(EXIT_INTERRUPTED)

    with ExitStack() as stack, stop_signals(watch.stop, quit):
        for number in range(len(configs)):
            start(number)

        while running:
            time.sleep(0.05)
            for number, island in list(running.items()):
                if watch.should_stop():
                    island.stop()
                outcome = island.poll()
                if outcome is None:
                    continue
                if outcome.starts_over:
                    say(STARTING_OVER)
                    start(number, failed_at=time.time())
                    continue
                del running[number]
                if outcome.error:
                    _say_error(str(configs[number].diloco.island), outcome, outcomes)
                    if not outcome.step or not diloco.carry_on:
                        watch.stop()  # The others would wait for it for ever.
                outcomes.append(outcome)
    return min((outcome.status for outcome in outcomes), key=_WORST_FIRST.index)
