"""All that a checkpoint takes from the training loop."""

from dataclasses import dataclass, field
from typing import NamedTuple

from skerry.checkpoint.format.lineage import Abandoned
from skerry.checkpoint.format.manifest import Manifest, SyncRecord
from skerry.parallel.parts import Part


@dataclass(frozen=True)
class SyncState:
    record: SyncRecord
    lent: dict[str, Part] = field(default_factory=dict)
    """On the host already, and left as they are until `Saver.await_written` has returned."""
    abandoned: Abandoned | None = None


class TrainingState(NamedTuple):
    parts: dict[str, Part]
    sync: SyncState
    manifest: Manifest
    """But for its files and its lineage."""
    sound_until: int
    """The last step whose weights are known to be healthy."""
