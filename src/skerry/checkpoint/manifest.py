"""What `checkpoint.json` holds."""

from typing import Any, NotRequired, TypedDict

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


class FileFacts(TypedDict):
    """What shows that a file of a checkpoint is whole."""

    bytes: int
    xxh3: str


class RunFacts(TypedDict):
    """What is the same in every checkpoint that one job saves."""

    model: dict[str, Any]
    """What `ModelSpec.describe` gave. Each model family has keys of its own."""
    data: str
    """The fingerprint of the training data and its order."""
    tokenizer: str | None
    """The tokenizer's fingerprint. None if the run has none, and then there is no `tokenizer` folder."""
    origin: str
    """The job's `checkpoint.resume`."""
    config: dict[str, dict[str, Any]]
    """The config by section. It stays JSON, as another version of Skerry may have written it."""


class Snapshot(RunFacts):
    """What is known of a checkpoint before its files are written."""

    step: int
    sync: SyncRecord
    shard_sizes: dict[str, list[int]]
    """`[tokens, documents]` of each streamed shard seen so far, by its key."""


class Manifest(Snapshot):
    """All of `checkpoint.json` but its `checksum`, which is the digest of this."""

    format: int
    files: dict[str, FileFacts]
    """By path within the checkpoint's folder."""
