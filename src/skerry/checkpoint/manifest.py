"""What `checkpoint.json` holds."""

from typing import NotRequired, TypedDict

from pydantic import JsonValue


class SyncRecord(TypedDict):
    """Where a run stands. Either kind of sync can go on from the other's."""

    step: int
    tokens: int
    """Of this island."""
    run_tokens: int
    position: int
    """The first row of the data's order that no one has been dealt."""
    done: bool
    diloco: NotRequired[JsonValue]
    """Only of a run of islands. `diloco.resume` reads it."""
