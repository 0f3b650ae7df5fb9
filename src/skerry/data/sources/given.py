"""Data that a Python caller holds in memory: a `datasets.Dataset`, a DataFrame or a list of rows.

It is read from a copy in a file.
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from skerry.errors import InputError
from skerry.hashing import hash_stream
from skerry.storage.locks import private

GIVEN_DATA = "given-data"
"""In a run folder, for the copies."""


def _is_source_table(value: object) -> bool:
    """A row may have a `path` too, beside its text."""
    return isinstance(value, Mapping) and "path" in value and not value.keys() & {"text", "messages", "prompt"}


def _is_rows(value: object) -> bool:
    """Each is a dict, or a list of messages. A list of texts stays a list of paths."""
    pandas = sys.modules.get("pandas")
    if pandas and isinstance(value, pandas.DataFrame):
        return True
    if not isinstance(value, list) or not value:
        return False
    return all(isinstance(own, Mapping | list) and not _is_source_table(own) for own in value)


def _is_data_set(value: object) -> bool:
    datasets = sys.modules.get("datasets")  # It is slow to import, and whoever has one of its objects has done so.
    if datasets and isinstance(value, datasets.DatasetDict | datasets.IterableDataset | datasets.IterableDatasetDict):
        raise InputError(
            f"the data is a {type(value).__name__}. Give one split with all its rows at hand, as in dataset['train']."
        )
    return bool(datasets and isinstance(value, datasets.Dataset))


def _plain(value: Any) -> Any:
    """pandas has NumPy's arrays and numbers where a file had lists and numbers."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()


def _write_rows(rows: Any, path: Path) -> None:
    with open(path, "w") as file:
        for number, row in enumerate(rows if isinstance(rows, list) else rows.to_dict("records")):
            try:
                print(json.dumps(row, default=_plain), file=file)
            except (TypeError, ValueError) as error:
                raise InputError(f"row {number} of the data is not plain JSON: {error}. Convert it.") from None


def _saved(value: Any, folder: Path) -> str:
    """The file is named by its content, so that the same rows resume a run."""
    is_data_set = _is_data_set(value)
    partial = private(folder / "rows")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if is_data_set:
            _write_data_set(value, partial)
        else:
            _write_rows(value, partial)
        with open(partial, "rb") as file:
            path = folder / f"rows-{hash_stream(file)[:16]}.{'arrow' if is_data_set else 'jsonl'}"
        return str(partial.replace(path).resolve())
    except OSError as error:
        raise InputError(f"cannot write the data to {folder}: {error.strerror}.") from None
    finally:
        if partial.exists():
            partial.unlink()


def _write_data_set(data_set: Any, path: Path) -> None:
    """As its own order, filters and choice of columns have it."""
    import pyarrow.ipc

    if data_set.format["type"] == "custom":
        raise InputError("the data set has a transform, which is applied only as it is read. Use its `map` instead.")
    tables = data_set.with_format("arrow", columns=data_set.format["columns"])
    with pyarrow.ipc.new_stream(str(path), tables[:0].schema) as writer:
        for table in tables.iter(1000):
            writer.write_table(table.combine_chunks())


def is_in_memory(value: object) -> bool:
    """Whether a `data.train` or `data.val` has such a part."""
    if _is_rows(value) or _is_data_set(value):
        return True
    if isinstance(value, list | tuple):
        return any(map(is_in_memory, value))
    return isinstance(value, Mapping) and is_in_memory(value.get("path"))


def as_sources(value: Any, folder: Path) -> Any:
    """A `data.train` or `data.val`, with a file in `folder` in the place of each part that is held in memory."""
    if _is_rows(value) or _is_data_set(value):
        return _saved(value, folder)
    if isinstance(value, list | tuple):
        return [as_sources(own, folder) for own in value]
    if isinstance(value, Mapping) and "path" in value:
        return {**value, "path": as_sources(value["path"], folder)}
    return value
