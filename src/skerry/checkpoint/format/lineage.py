"""A run's lineage: a log that only grows, of where each stretch of training began. It says which checkpoints live.

    started   0 ----- 20 ----- 40 ----- 60         40 and 60 are dead
    rolled back       20 ----- 30                  20 and 30 live
    resumed                    30 ----- 50         and so does 50, the newest

A step number alone says nothing of what is newest.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from skerry.ranges import Ranges

Reason = Literal["started", "branched", "resumed", "rolled back", "diverged", "skipped", "healed", "parted"]
NEW_RUN = ("started", "branched")
FORMAT_1 = ""
"""Stands for the stretch of every checkpoint that was written before runs had a lineage."""


class Point(NamedTuple):
    """A checkpoint, by the stretch that wrote it."""

    stretch: str
    step: int


@dataclass(frozen=True)
class JobRequest:
    """What a job was asked to do, and where."""

    resume: str
    settings: str
    """A digest of those that decide the training."""
    island: str | None
    dir: str
    cwd: str


@dataclass(frozen=True)
class Stretch:
    """Training that follows one line. Each job begins one, and another wherever it goes back."""

    id: str
    reason: Reason
    parent: Point | None
    """Where it began. For a branch, that is in another run."""
    request: JobRequest
    time: float
    source: str | None = None
    """The parent's path or URL, if that is not among the run's own checkpoints."""
    skipped: Ranges = field(default_factory=list)
    """Rows that are not to be trained on, from here on."""


class Abandoned(NamedTuple):
    """An island's earlier checkpoints beyond a step are no part of the history that it goes on with."""

    after: int
    is_set_aside: bool
    """They hold merges that the run does not. Otherwise they hold only steps that were never merged."""

    def together_with(self, earlier: "Abandoned | None") -> "Abandoned":
        earlier = earlier or self
        return Abandoned(min(self.after, earlier.after), self.is_set_aside or earlier.is_set_aside)


@dataclass(frozen=True)
class Lineage:
    """The last stretch is the living one. With none, all checkpoints of format 1 live."""

    stretches: tuple[Stretch, ...] = ()

    @property
    def head(self) -> Stretch | None:
        return self.stretches[-1] if self.stretches else None

    def at(self, step: int) -> Point:
        """A step of the living history."""
        return Point(self.head.id if self.head else FORMAT_1, step)

    def followed_by(self, stretch: Stretch) -> "Lineage":
        return Lineage((*self.stretches, stretch))

    def extends(self, other: "Lineage") -> bool:
        """Whether this is the same log, or a later state of it."""
        return [own.id for own in self.stretches[: len(other.stretches)]] == [own.id for own in other.stretches]

    def _ancestry(self) -> Iterator[tuple[Stretch | None, float]]:
        """From the head back, each stretch with its last step that lives. None stands for FORMAT_1."""
        by_id = {stretch.id: stretch for stretch in self.stretches}
        stretch = self.head
        until = float("inf")
        while stretch:
            yield stretch, until
            if stretch.reason in NEW_RUN or stretch.parent is None:
                return
            until = min(until, stretch.parent.step)
            stretch = by_id.pop(stretch.parent.stretch, None)
        yield None, until

    def living(self) -> list[Stretch]:
        """The head and its ancestors, newest first."""
        return [stretch for stretch, _ in self._ancestry() if stretch]

    def reach(self) -> dict[str, float]:
        """The last living step of each stretch that has any."""
        return {stretch.id if stretch else FORMAT_1: until for stretch, until in self._ancestry()}

    def is_of_this_run(self, stretch_id: str) -> bool:
        """Whether a stretch, living or dead, grew from the same start as the head."""
        for number, stretch in enumerate(self.stretches, 1):
            if stretch.id == stretch_id:
                return bool(Lineage(self.stretches[:number]).reach().keys() & self.reach().keys())
        return False

    def source(self) -> tuple[int, str] | None:
        """The step and the place of the newest living checkpoint that is kept somewhere else."""
        for stretch, until in self._ancestry():
            if stretch and stretch.source and stretch.parent and stretch.parent.step <= until:
                return stretch.parent.step, stretch.source
        return None

    def rollback_point(self) -> int | None:
        """The step that the run was last told to go back to."""
        parents = [stretch.parent for stretch in self.living() if stretch.reason == "rolled back"]
        return parents[0].step if parents and parents[0] else None

    def rolled_back_at(self) -> float:
        """When the run last gave up steps on purpose, or 0."""
        times = [own.time for own in self.living() if own.reason in ("rolled back", "diverged", "skipped")]
        return max(times, default=0.0)

    def skipped(self) -> Ranges:
        return [span for stretch in self.living() for span in stretch.skipped]
