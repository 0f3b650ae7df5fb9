"""Several islands on this machine, with their coordinator if they have one."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from skerry.arithmetic import ceil_div
from skerry.config import Config
from skerry.config.diloco import DilocoConfig
from skerry.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_PREEMPTED
from skerry.launch.commands import cores_here
from skerry.launch.island import Island, Outcome, end_children, local_commands, start_child
from skerry.launch.supervise import STARTING_OVER, say
from skerry.launch.watch import EXIT_INTERRUPTED, Caller, is_asked_to_stop, stop_signals

OWN_STORE = ".store"
"""In the run folder, while islands that cannot have a coordinator run."""
RANKS_A_DEVICE = "SKERRY_RANKS_A_DEVICE"
"""The variable that tells a rank how many, of all the islands here, share its GPU or the CPU."""
_HEARTBEAT_SECONDS = 10.0


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def _coordinator_command(config: DilocoConfig) -> list[str]:
    heartbeat_timeout = min(_HEARTBEAT_SECONDS, config.stall_timeout)
    options = ["--bind", str(config.coordinator), "--heartbeat-timeout", str(heartbeat_timeout)]
    return [sys.executable, "-m", "skerry", "coordinator", *options]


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


def _worst_status(outcomes: list[Outcome]) -> int:
    statuses = {outcome.status for outcome in outcomes}
    for status in (EXIT_BAD_INPUT, EXIT_FAILED, EXIT_PREEMPTED):
        if status in statuses:
            return status
    return 0


def run_islands(
    configs: Sequence[Config],
    ranks: Sequence[int],
    devices: int,
    founder: int | None = None,
    caller: Caller | None = None,
) -> int:
    """Returns the exit status. An island that fails after the start is reported, and the others go on.

    A CPU counts as one of the `devices`.
    With a `founder`, the others start once that one has founded the run in its folder.
    """
    diloco = configs[0].diloco
    minutes = configs[0].run.time_limit
    started = time.monotonic()
    running: dict[int, Island] = {}
    outcomes: list[Outcome] = []

    unstarted = list(range(len(configs)))

    def start(number: int, failed_at: float | None = None) -> None:
        size = ranks[number]
        env = _island_env(number, sum(ranks), devices)
        island = Island(configs[number], local_commands(size), size, direct=True, env=env, failed_at=failed_at)
        running[number] = island
        stack.callback(island.close)

    def stop() -> None:
        unstarted.clear()
        for island in running.values():
            island.stop()

    def quit() -> None:
        stack.close()
        os._exit(EXIT_INTERRUPTED)

    with ExitStack() as stack, stop_signals(stop, quit):
        coordinator = None
        if diloco.coordinator:
            coordinator = start_child(_coordinator_command(diloco), os.environ, stdout=subprocess.DEVNULL)
            stack.callback(end_children, [coordinator])
        start(unstarted.pop(founder or 0))
        while running or unstarted:
            if founder is None or not running or (Path(str(diloco.store)) / "run").exists():
                while unstarted:
                    start(unstarted.pop(0))
            time.sleep(0.05)
            if is_asked_to_stop(caller) or (minutes and time.monotonic() - started > 60 * minutes):
                stop()
            has_ended = coordinator is not None and coordinator.poll() is not None
            if has_ended and not any(island.stopping for island in running.values()):
                outcomes.append(Outcome(EXIT_FAILED))
                say("error: the coordinator has ended, so the islands save and stop.")
                stop()
            for number, island in list(running.items()):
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
                        stop()  # The others would wait for it for ever.
                outcomes.append(outcome)
    return _worst_status(outcomes)
