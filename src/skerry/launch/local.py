"""A coordinator and several islands on this machine."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack

from skerry.config import Config
from skerry.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_PREEMPTED
from skerry.launch.commands import cores_here
from skerry.launch.island import Island, Outcome, end_children, local_commands, start_child
from skerry.launch.supervise import say
from skerry.launch.watch import EXIT_INTERRUPTED, stop_signals

_HEARTBEAT_SECONDS = 10.0


def free_address() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def run_islands(configs: Sequence[Config], ranks: Sequence[int]) -> int:
    """Returns the exit status. An island that fails after the start is reported, and the others go on."""
    diloco, minutes, started = configs[0].diloco, configs[0].run.time_limit, time.monotonic()
    threads = {} if "OMP_NUM_THREADS" in os.environ else {"OMP_NUM_THREADS": str(max(1, cores_here() // sum(ranks)))}
    timeout = str(min(_HEARTBEAT_SECONDS, diloco.stall_timeout))
    command = [
        sys.executable,
        "-m",
        "skerry",
        "coordinator",
        "--bind",
        str(diloco.coordinator),
        "--heartbeat-timeout",
        timeout,
    ]
    running: dict[str, Island] = {}
    outcomes: list[Outcome] = []

    def stop() -> None:
        for island in running.values():
            island.stop()

    def quit() -> None:
        stack.close()
        os._exit(EXIT_INTERRUPTED)

    with ExitStack() as stack, stop_signals(stop, quit):
        coordinator = start_child(command, os.environ, stdout=subprocess.DEVNULL)
        stack.callback(end_children, [coordinator])
        for number, (config, size) in enumerate(zip(configs, ranks, strict=True)):
            env = threads | ({"SKERRY_PROGRESS": "off"} if number else {})
            running[str(config.diloco.island)] = island = Island(config, local_commands(size), size, True, env)
            stack.callback(island.close)
        while running:
            time.sleep(0.05)
            if minutes and time.monotonic() - started > 60 * minutes:
                stop()
            if coordinator.poll() is not None and not any(island.stopping for island in running.values()):
                outcomes.append(Outcome(EXIT_FAILED))
                say("error: the coordinator has ended, so the islands save and stop.")
                stop()
            for name, island in list(running.items()):
                if (outcome := island.poll()) is None:
                    continue
                del running[name]
                if outcome.error and outcome.error not in [other.error for other in outcomes]:
                    say(
                        f"error: {outcome.error}"
                        if outcome.status == EXIT_BAD_INPUT
                        else f"error: {name}: {outcome.error}"
                    )
                outcomes.append(outcome)
                if outcome.error and (not outcome.step or not diloco.carry_on):
                    stop()  # The others would wait for it for ever.
    statuses = {outcome.status for outcome in outcomes}
    return next((status for status in (EXIT_BAD_INPUT, EXIT_FAILED, EXIT_PREEMPTED) if status in statuses), 0)
