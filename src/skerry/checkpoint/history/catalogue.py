"""What a place for checkpoints holds, be it the run folder or the remote: a lineage, and `step-N` folders."""

import json
import logging
import re
from dataclasses import asdict, dataclass, field
from typing import Protocol

from skerry.checkpoint.format.lineage import Lineage
from skerry.checkpoint.format.manifest import FORMAT, Manifest
from skerry.errors import Damaged, InputError
from skerry.typed_json import from_plain

log = logging.getLogger(__name__)
LINEAGE = "lineage.json"


def step_of(name: str) -> int | None:
    match = re.fullmatch(r"step-(0|[1-9][0-9]*)", name)
    return int(match[1]) if match else None


class Shelf(Protocol):
    """`folder.Folder`, or `remote.Remote`."""

    def steps(self) -> list[int]:
        """Of every `step-N` folder, whole or not."""

    def manifest(self, step: int) -> Manifest:
        """Raises Damaged."""

    def read_lineage(self) -> bytes | None: ...


@dataclass
class Catalogue:
    lineage: Lineage = field(default_factory=Lineage)
    manifests: dict[int, Manifest] = field(default_factory=dict)
    damaged: dict[int, str] = field(default_factory=dict)
    """Why a manifest cannot be used. Both are by step."""

    def living(self, lineage: Lineage) -> dict[int, Manifest]:
        reach = lineage.reach()
        return {step: own for step, own in self.manifests.items() if step <= reach.get(own.stretch, -1)}

    def dead(self, lineage: Lineage) -> list[int]:
        return sorted(self.manifests.keys() - self.living(lineage).keys())


def encode_lineage(lineage: Lineage) -> bytes:
    return json.dumps({"format": FORMAT, **asdict(lineage)}, indent=1).encode()


def stored_lineage(shelf: Shelf) -> Lineage:
    """What the shelf's own file says. Its checkpoints may know more."""
    raw = shelf.read_lineage()
    if raw is None:
        return Lineage()
    try:
        stored = json.loads(raw)
        if stored["format"] <= FORMAT:
            return from_plain(Lineage, {"stretches": stored["stretches"]})
    except (ValueError, KeyError, TypeError, RecursionError):
        log.warning("the %s of %s cannot be read, so the checkpoints' own copies of it count.", LINEAGE, shelf)
        return Lineage()
    raise InputError(f"{shelf} has format {stored['format']}, and this Skerry reads up to {FORMAT}. Upgrade Skerry.")


def survey(shelf: Shelf) -> Catalogue:
    found = Catalogue(stored_lineage(shelf))
    for step in sorted(shelf.steps(), reverse=True):
        try:
            found.manifests[step] = shelf.manifest(step)
        except Damaged as reason:
            found.damaged[step] = str(reason)
    # A checkpoint is published before the file is rewritten, and may be all that was copied to a new machine.
    for lineage in sorted((own.lineage for own in found.manifests.values()), key=lambda own: -len(own.stretches)):
        if lineage.extends(found.lineage):
            found.lineage = lineage
            break
    return found
