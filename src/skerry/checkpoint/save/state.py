"""All that a checkpoint takes from the training loop."""

from dataclasses import dataclass, field
from typing import NamedTuple

from pydantic import JsonValue

from skerry.checkpoint.format.manifest import Best, SyncRecord, Validation
from skerry.optim.schedule import ScheduleRecord
from skerry.parallel.parts import Part


class Abandoned(NamedTuple):
    """An island's earlier checkpoints beyond a step are no part of the history that it goes on with."""

    after: int
    is_set_aside: bool
    """They hold merges that the run does not. Otherwise they hold only steps that were never merged."""


@dataclass(frozen=True)
class SyncState:
    record: SyncRecord
    lent: dict[str, Part] = field(default_factory=dict)
    """On the host already, and left as they are until `Saver.await_written` has returned."""
    abandoned: Abandoned | None = None


class TrainingState(NamedTuple):
    parts: dict[str, Part]
    sync: SyncState
    schedule: ScheduleRecord
    health: JsonValue
    sound_until: int
    """The last step whose weights are known to be healthy."""
    first_validation: Validation | None
    best: Best | None
