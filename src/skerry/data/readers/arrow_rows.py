"""The rows of a Parquet file, an Arrow file or an Arrow stream."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from skerry.data.readers.columns import ColumnFinder, Columns
from skerry.errors import InputError


def values_in(file: io.BufferedReader, name: str, format: str, finder: ColumnFinder, encoding: str) -> Iterator[Any]:
    """Each row's text or conversation. `encoding` is that of columns of bytes, which may raise UnicodeError."""
    import pyarrow

    try:
        columns, batches = _record_batches(file, format, finder)
        for batch in batches:
            for first in range(0, len(batch), 256):
                for row in batch.select(columns.to_read).slice(first, 256).to_pylist():
                    yield finder.value(_from_arrow(row, encoding), columns)
    except pyarrow.ArrowException as error:
        raise InputError(f"{name} does not read as {format}: {error}. Check data.format.") from None


def _record_batches(file: io.BufferedReader, format: str, finder: ColumnFinder) -> tuple[Columns, Iterable[Any]]:
    """The columns to read, and the batches."""
    import pyarrow.ipc
    import pyarrow.parquet

    if format == "parquet":
        table = pyarrow.parquet.ParquetFile(_seekable(file))
        columns = finder.required_among(table.schema_arrow.names)
        return columns, table.iter_batches(256, columns=columns.to_read, use_threads=False)
    if file.peek(6).startswith(b"ARROW1"):
        table = pyarrow.ipc.open_file(_seekable(file))
        return finder.required_among(table.schema.names), map(table.get_batch, range(table.num_record_batches))
    stream = pyarrow.ipc.open_stream(file)
    return finder.required_among(stream.schema.names), stream


def _seekable(file: io.BufferedReader) -> Any:
    """The file itself if it is read straight from the disk. One that is being decompressed is read into memory."""
    import pyarrow

    if isinstance(file.raw, io.FileIO):
        return file
    return pyarrow.BufferReader(file.read())


def _from_arrow(value: Any, encoding: str) -> Any:
    """A struct has every key that any row's has, so those that are null were never there."""
    if type(value) is dict:
        return {key: _from_arrow(item, encoding) for key, item in value.items() if item is not None}
    if type(value) is list:
        return [_from_arrow(item, encoding) for item in value]
    return value.decode(encoding) if type(value) is bytes else value
