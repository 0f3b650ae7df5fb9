"""One attempt at running an island's ranks as processes, and working out how it ended."""

import ctypes
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from skerry.config import Config, dump_config
from skerry.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_PREEMPTED, InputError
from skerry.launch.placement import without_placement

Commands = Callable[[Path], list[list[str]]]
"""From a control folder to the commands that start all the ranks."""
_SETTLE_SECONDS = 3.0


class Outcome(NamedTuple):
    status: int
    error: str = ""
    host: str | None = None
    """Where the first real error was, if that is known."""
    step: int = 0


def start_child(command: Sequence[str], env: Mapping[str, str], gentle: bool = False, **options: Any) -> Any:
    """A process that a terminal's Ctrl-C does not reach, and that dies with this one, even by SIGKILL.

    A `gentle` one gets SIGTERM then, so that it can take its own children along.
    """
    parent, libc = os.getpid(), ctypes.CDLL(None) if sys.platform == "linux" else None

    def die_with_parent() -> None:
        if libc:
            libc.prctl(1, signal.SIGTERM if gentle else signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    return subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=die_with_parent,
        **options,
    )


def end_children(processes: Sequence[Any], seconds: float = 0.0) -> None:
    """Ends each process and its group; with `seconds`, it is first asked to."""
    for number in [signal.SIGTERM] * bool(seconds) + [signal.SIGKILL]:
        for process in processes:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, number)
        deadline = time.monotonic() + (seconds if number == signal.SIGTERM else 30)
        for process in processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0.0, deadline - time.monotonic()))


def rank_command(control: Path, *place: object) -> list[str]:
    """`place` is the rank, the size and the ranks on its machine; left out, the rank's launcher says."""
    return [sys.executable, "-m", "skerry.training.worker", str(control), *map(str, place)]


def local_commands(size: int) -> Commands:
    return lambda control: [rank_command(control, rank, size, size) for rank in range(size)]


class Island:
    """`direct` says that each command is one rank here. Otherwise they are launchers, such as srun."""

    def __init__(
        self,
        config: Config,
        commands: Commands,
        size: int,
        direct: bool,
        env: Mapping[str, str] | None = None,
        **notes: Any,
    ) -> None:
        self._size, self._direct = size, direct
        home = Path(tempfile.gettempdir()) if direct else Path(config.run.dir).resolve()
        self._control = home / f".skerry-{Path(config.run.dir).name[:40]}-{secrets.token_hex(4)}"
        try:
            self._control.mkdir(0o700, parents=True)
            (self._control / "config.toml").write_text(dump_config(config), encoding="utf-8")
            (self._control / "notes.json").write_text(json.dumps({"direct": direct, "cwd": os.getcwd(), **notes}))
        except OSError as error:
            raise InputError(f"cannot write to {home}: {error.strerror}. Choose another run.dir.") from None
        self._processes: list[Any] = []
        self._failed_at: float | None = None
        self._pulse, self._progress = 0.0, (None, time.monotonic())
        self.stopping = False
        try:
            for command in commands(self._control):
                self._processes.append(
                    start_child(command, without_placement(os.environ) | dict(env or {}), not direct)
                )
        except OSError as error:
            self.close()
            raise InputError(f"cannot run {command[0]}: {error.strerror}. Choose another --launcher.") from None

    def stop(self) -> None:
        """Asks the ranks to save and exit."""
        self.stopping = True
        with suppress(OSError):
            (self._control / "stop").touch()

    def _record(self, rank: int) -> dict[str, Any]:
        with suppress(OSError, ValueError):
            return json.loads((self._control / f"rank-{rank}.json").read_text())
        return {}

    @property
    def step(self) -> int:
        return self._record(0).get("step", 0)

    def idle_seconds(self) -> float:
        """Since the ranks last made progress."""
        if (ticks := self._record(0).get("ticks")) != self._progress[0] and ticks is not None:
            self._progress = ticks, time.monotonic()
        return time.monotonic() - self._progress[1]

    def poll(self) -> Outcome | None:
        """None while it runs. Once one process has failed, the others get a moment to say what they saw."""
        now = time.monotonic()
        if not self._direct and now - self._pulse > 2:
            self._pulse = now
            with suppress(OSError):
                (self._control / "launcher").write_text(str(now))
            if any(self._record(rank).get("error") for rank in range(min(self._size, 8))):
                self._failed_at = self._failed_at or now
        codes = [process.poll() for process in self._processes]
        if any(code not in (None, 0, EXIT_PREEMPTED) for code in codes):
            self._failed_at = self._failed_at or now
        patience = 0.3 if self._direct else _SETTLE_SECONDS
        if None in codes and not (self._failed_at and now - self._failed_at > patience):
            return None
        outcome = self._outcome(codes)
        self.close()
        return outcome

    def _outcome(self, codes: list[int | None]) -> Outcome:
        records = [self._record(rank) for rank in range(self._size)]
        step, statuses = records[0].get("step", 0), {record.get("status") for record in records}
        if statuses <= {0, EXIT_PREEMPTED}:
            return Outcome(max(statuses), step=step)  # type: ignore[type-var, arg-type]

        def suspicion(rank: int) -> tuple[int, float]:
            record = records[rank]
            vanished = "status" not in record and not (self._direct and codes[rank] is None)
            real = record.get("error") and not record["secondary"]
            return 0 if real else 1 if vanished else 2 if record.get("error") else 3, record.get("time", 0)

        rank = min(range(self._size), key=suspicion)
        record = records[rank]
        if record.get("status") == EXIT_BAD_INPUT:
            return Outcome(EXIT_BAD_INPUT, record["error"], None, step)
        code = codes[rank] if self._direct else next((code for code in codes if code), None)
        if self.stopping and not record and code in (-signal.SIGTERM, -signal.SIGUSR1):
            return Outcome(EXIT_PREEMPTED, step=step)
        ending = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"ended with status {code}"
        what = (
            f"failed: {record['error']}" if record.get("error") else ending if record else f"never started; it {ending}"
        )
        host = record.get("host")
        return Outcome(EXIT_FAILED, f"rank {rank}{f' on {host}' * bool(host)} {what}", host or f"#{rank}", step)

    def give_up_hung(self, seconds: float) -> tuple[Outcome, str]:
        """Ends a hung island. Returns its outcome, and every rank's stacks."""
        (self._control / "dump").touch()
        time.sleep(_SETTLE_SECONDS if self._direct else 3 * _SETTLE_SECONDS)
        records, dumps, silent = [self._record(rank) for rank in range(self._size)], [], []
        for rank, record in enumerate(records):
            stack = ""
            with suppress(OSError):
                stack = (self._control / f"rank-{rank}.stack").read_text()
            dumps.append(f"=== rank {rank} on {record.get('host', 'an unknown host')} ===\n{stack or 'no answer'}\n")
            silent += [rank] * (not stack)
        self.close()
        host = records[silent[0]].get("host", f"#{silent[0]}") if silent else None
        error = f"no step for {seconds:g} s" + (f"; rank {silent[0]} on {host} does not answer" if silent else "")
        return Outcome(124, error, host, records[0].get("step", 0)), "".join(dumps)

    def close(self) -> None:
        shutil.rmtree(self._control, ignore_errors=True)
        end_children(self._processes, 0 if self._direct else 5)
        self._processes = []
