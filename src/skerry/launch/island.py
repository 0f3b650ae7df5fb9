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
from enum import IntEnum
from pathlib import Path
from typing import Any, NamedTuple

from skerry.config import Config, dump_config
from skerry.errors import EXIT_BAD_INPUT, EXIT_FAILED, EXIT_PREEMPTED, InputError
from skerry.launch.control import ControlFolder, Notes, RankRecord
from skerry.launch.placement import without_placement

Commands = Callable[[Path], list[list[str]]]
"""From a control folder to the commands that start all the ranks."""
EXIT_HUNG = 124  # As `timeout` exits.
_PR_SET_PDEATHSIG = 1
_KILL_SECONDS = 30.0
_PULSE_SECONDS = 2.0
_SETTLE_SECONDS = 3.0
"""For what the ranks write to reach the launcher, over a shared file system."""
_LOCAL_SETTLE_SECONDS = 0.3
_POLLED_RANKS = 8
"""The ranks whose records are read with each pulse. When any rank fails, its peers soon do."""


class Outcome(NamedTuple):
    status: int
    error: str = ""
    host: str | None = None
    """Where the first real error was, if that is known. A rank that never said where it ran is `#RANK`."""
    step: int = 0
    starts_over: bool = False
    """The ranks ran out of memory, and new ones will take smaller settings. That is no failure to count."""
    is_final: bool = False
    """Another try would do harm."""


class _Blame(IntEnum):
    """How likely a rank is to be the cause of a failure, the likeliest first."""

    OWN_ERROR = 0
    VANISHED = 1
    SECONDARY_ERROR = 2
    NONE = 3


def start_child(
    command: Sequence[str], env: Mapping[str, str], gentle: bool = False, **options: Any
) -> subprocess.Popen[bytes]:
    """A process that a terminal's Ctrl-C does not reach, and that dies with this one, even by SIGKILL.

    A `gentle` one gets SIGTERM then, so that it can take its own children along.
    """
    parent = os.getpid()
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None

    def die_with_parent() -> None:
        if libc:
            libc.prctl(_PR_SET_PDEATHSIG, signal.SIGTERM if gentle else signal.SIGKILL)
        if os.getppid() != parent:  # It died before that request.
            os._exit(1)

    return subprocess.Popen(
        command,
        env=env,
        stdin=subprocess.DEVNULL,
        start_new_session=True,
        preexec_fn=die_with_parent,
        **options,
    )


def end_children(processes: Sequence[subprocess.Popen[bytes]], seconds: float = 0.0) -> None:
    """Ends each process and its group; with `seconds`, it is first asked to."""
    if seconds:
        _signal_and_wait(processes, signal.SIGTERM, seconds)
    _signal_and_wait(processes, signal.SIGKILL, _KILL_SECONDS)


def _signal_and_wait(processes: Sequence[subprocess.Popen[bytes]], number: int, seconds: float) -> None:
    for process in processes:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, number)
    deadline = time.monotonic() + seconds
    for process in processes:
        with suppress(subprocess.TimeoutExpired):
            process.wait(max(0.0, deadline - time.monotonic()))


def rank_command(control: Path, *place: object) -> list[str]:
    """`place` is the rank, the size and the ranks on its machine; left out, the rank's launcher says."""
    return [sys.executable, "-m", "skerry.run.worker", str(control), *map(str, place)]


def local_commands(size: int) -> Commands:
    return lambda control: [rank_command(control, rank, size, size) for rank in range(size)]


class Ranks:
    """`direct` says that each command is one rank here. Otherwise they are launchers, such as srun."""

    def __init__(
        self,
        config: Config,
        commands: Commands,
        size: int,
        direct: bool,
        env: Mapping[str, str] | None = None,
        failed_at: float | None = None,
        bind: bool = False,
    ) -> None:
        self._size = size
        self._direct = direct
        # Ranks on other hosts share only the run folder with this one.
        home = Path(tempfile.gettempdir()) if direct else Path(config.run.dir).resolve()
        name = f".skerry-{Path(config.run.dir).name[:40]}-{secrets.token_hex(4)}"
        self._control = ControlFolder(home / name)
        try:
            self._control.path.mkdir(0o700, parents=True)
            # Some defaults depend on the checkpoint that the ranks will find.
            self._control.config.write_text(dump_config(config, only_given=True, with_passwords=True), encoding="utf-8")
            notes = Notes(direct=direct, cwd=os.getcwd(), size=size, failed_at=failed_at, bind=bind)
            self._control.notes.write_text(json.dumps(notes))
        except OSError as error:
            raise InputError(f"cannot write to {home}: {error.strerror}. Choose another run.dir.") from None
        self._processes: list[subprocess.Popen[bytes]] = []
        self._failed_at: float | None = None  # When a failure was first seen.
        self._pulsed_at = 0.0
        self._ticks: int | None = None  # Rank 0's, as last read.
        self._ticked_at = time.monotonic()
        self._stopping = False
        environment = without_placement(os.environ) | dict(env or {})
        try:
            for command in commands(self._control.path):
                self._processes.append(start_child(command, environment, gentle=not direct))
        except OSError as error:
            self.close()
            raise InputError(f"cannot run {command[0]}: {error.strerror}. Choose another --launcher.") from None

    def stop(self) -> None:
        """Asks the ranks to save and exit."""
        if not self._stopping:
            self._stopping = True
            with suppress(OSError):
                self._control.stop.touch()

    def _records(self) -> list[RankRecord]:
        return [self._control.read_record(rank) for rank in range(self._size)]

    def idle_seconds(self) -> float:
        """Since the ranks last made progress."""
        ticks = self._control.read_record(0).get("ticks")
        if ticks is not None and ticks != self._ticks:
            self._ticks = ticks
            self._ticked_at = time.monotonic()
        return time.monotonic() - self._ticked_at

    def poll(self) -> Outcome | None:
        """None while it runs. Once one process has failed, the others get a moment to say what they saw."""
        now = time.monotonic()
        if not self._direct and now - self._pulsed_at > _PULSE_SECONDS:
            self._pulsed_at = now
            with suppress(OSError):
                self._control.pulse.write_text(str(now))
            # srun or mpiexec may outlive a failed rank, so its exit cannot be waited for.
            polled = range(min(self._size, _POLLED_RANKS))
            if any(self._control.read_record(rank).get("error") for rank in polled):
                self._failed_at = self._failed_at or now
        codes = [process.poll() for process in self._processes]
        if any(code not in (None, 0, EXIT_PREEMPTED) for code in codes):
            self._failed_at = self._failed_at or now
        patience = _LOCAL_SETTLE_SECONDS if self._direct else _SETTLE_SECONDS
        running = None in codes
        out_of_patience = self._failed_at and now - self._failed_at > patience
        if running and not out_of_patience:
            return None
        outcome = self._outcome(codes)
        self.close()
        return outcome

    def _outcome(self, codes: list[int | None]) -> Outcome:
        """`codes` has each process's exit code, or None for one that still runs."""
        records = self._records()
        step = records[0].get("step", 0)
        statuses = {record.get("status") for record in records}
        if statuses <= {0, EXIT_PREEMPTED}:
            return Outcome(EXIT_PREEMPTED if EXIT_PREEMPTED in statuses else 0, step=step)

        rank = self._culprit(records, codes)
        record = records[rank]
        if record.get("status") == EXIT_BAD_INPUT:
            return Outcome(EXIT_BAD_INPUT, record["error"], step=step)
        code = codes[rank] if self._direct else next((code for code in codes if code), None)
        if self._stopping and not record and code in (-signal.SIGTERM, -signal.SIGUSR1):
            return Outcome(EXIT_PREEMPTED, step=step)  # The signal came before the rank could handle it.
        host = record.get("host")
        who = f"rank {rank} on {host}" if host else f"rank {rank}"
        starts_over = not self._stopping and any(own.get("starts_over") for own in records)
        error = f"{who} {_what_happened(record, code)}"
        return Outcome(EXIT_FAILED, error, host or f"#{rank}", step, starts_over, record.get("is_final", False))

    def _culprit(self, records: list[RankRecord], codes: list[int | None]) -> int:
        """The rank that is most to blame, and of those the one that fell silent first."""

        def blame(rank: int) -> _Blame:
            record = records[rank]
            if record.get("error") and not record["secondary"]:
                return _Blame.OWN_ERROR
            known_to_run = self._direct and codes[rank] is None
            if "status" not in record and not known_to_run:
                return _Blame.VANISHED
            if record.get("error"):
                return _Blame.SECONDARY_ERROR
            return _Blame.NONE

        return min(range(self._size), key=lambda rank: (blame(rank), records[rank].get("time", 0)))

    def give_up_hung(self, seconds: float) -> tuple[Outcome, str]:
        """Ends a hung island. Returns its outcome, and every rank's stacks."""
        self._control.dump.touch()
        time.sleep(_SETTLE_SECONDS if self._direct else 3 * _SETTLE_SECONDS)
        records = self._records()
        dumps = []
        silent = []
        for rank, record in enumerate(records):
            stacks = self._control.read_stacks(rank)
            if not stacks:
                silent.append(rank)
            dumps.append(f"=== rank {rank} on {record.get('host', 'an unknown host')} ===\n{stacks or 'no answer'}\n")
        self.close()
        error = f"no step for {seconds:g} s"
        host = None
        if silent:
            rank = silent[0]
            host = records[rank].get("host", f"#{rank}")
            error += f"; rank {rank} on {host} does not answer"
        return Outcome(EXIT_HUNG, error, host, records[0].get("step", 0)), "".join(dumps)

    def close(self) -> None:
        # The folder goes first: a remote rank that no signal reaches ends when it finds the folder gone.
        shutil.rmtree(self._control.path, ignore_errors=True)
        end_children(self._processes, seconds=0 if self._direct else 5)
        self._processes = []


def _what_happened(record: RankRecord, code: int | None) -> str:
    if record.get("error"):
        return f"failed: {record['error']}"
    ending = f"was killed by {signal.Signals(-code).name}" if code and code < 0 else f"ended with status {code}"
    return ending if record else f"never started; it {ending}"
