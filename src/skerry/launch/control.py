"""The folder through which a launcher and its ranks talk. Files work through srun, mpiexec and ssh alike."""

import json
from contextlib import suppress
from pathlib import Path
from typing import TypedDict


class Notes(TypedDict):
    """What a launcher tells its ranks besides the config."""

    direct: bool
    """Whether the ranks are the launcher's own children."""
    cwd: str
    size: int
    failed_at: float | None
    """When the try before this one failed, in Unix seconds."""
    bind: bool
    """Whether a rank that is told its place takes its own cores. srun and mpiexec bind the others."""


class RankRecord(TypedDict, total=False):
    """What a rank says about itself. It is empty for one that has said nothing."""

    host: str
    ticks: int
    """Goes up for as long as the rank makes progress."""
    step: int
    time: float
    """Of the writing, in Unix seconds."""
    status: int
    """The exit status. This and the fields below appear when the rank has finished."""
    error: str
    secondary: bool
    """Whether the error only says that another rank has gone."""
    is_final: bool
    starts_over: bool
    """Whether the error is one that new ranks get past, with smaller settings."""


class ControlFolder:
    """Each file has one writer."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # The launcher writes these two before it starts the ranks.
        self.config = path / "config.toml"
        self.notes = path / "notes.json"
        # And these while they run: a sign of life, and the requests to save and stop, and to write their stacks.
        self.pulse = path / "launcher"
        self.stop = path / "stop"
        self.dump = path / "dump"
        # The ranks find each other through this one.
        self.rendezvous = path / "meet.json"

    def record(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.json"

    def stacks(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.stack"

    def read_notes(self) -> Notes:
        return json.loads(self.notes.read_text())

    def read_record(self, rank: int) -> RankRecord:
        with suppress(OSError, ValueError):
            return json.loads(self.record(rank).read_text())
        return {}

    def read_stacks(self, rank: int) -> str:
        with suppress(OSError):
            return self.stacks(rank).read_text()
        return ""
