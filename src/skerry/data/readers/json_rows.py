"""The rows of a JSON file: its lines, the items of an array, or objects that each span lines."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

MOST_VALUES = 1_000_000
"""In one row. Parsed, a value takes up to thirty times the room of its text."""
_DEEPEST = 1000
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")


class TooLarge(Exception):
    pass


def has_too_many_values(text: str) -> bool:
    return len(text) > MOST_VALUES and _STRING.sub("", text, count=2 * MOST_VALUES).count(",") > MOST_VALUES


class _Bounded(io.RawIOBase):
    """Refuses to give more than `most` bytes for one row."""

    def __init__(self, file: IO[bytes], most: int) -> None:
        self._file = file
        self._most = most
        self.bytes = 0
        self.values = 0

    def read(self, size: int = -1) -> bytes:
        # The parser joins the pieces of a long string one by one, so they grow with it.
        raw = self._file.read(size and max(size, self.bytes))
        self.bytes += len(raw)
        if self.bytes > 2 * self._most:
            raise TooLarge
        return raw


def streamed_rows(file: IO[bytes], is_array: bool, most_bytes: int) -> Iterator[Any]:
    """In flat memory. Raises ValueError where the JSON is not strictly valid, and TooLarge."""
    import ijson

    parser = ijson.get_backend("python")  # The one in C turns half a surrogate pair into "?".
    bounded = _Bounded(file, most_bytes)

    def events() -> Iterator[tuple[str, object]]:
        depth = 0
        for kind, value in parser.basic_parse(bounded, multiple_values=True, use_float=True):
            bounded.values += 1
            depth += kind.startswith("start_") - kind.startswith("end_")
            if bounded.values > 2 * MOST_VALUES or depth > _DEEPEST:
                raise TooLarge
            yield kind, value

    try:
        for row in parser.items(parser.parse(events()), "item" if is_array else ""):
            bounded.bytes = 0
            bounded.values = 0
            yield row
    except ijson.JSONError as error:
        raise ValueError(str(error)) from None


def lax_rows(text: str) -> Iterator[Any]:
    """As Python reads them, with NaN and raw line breaks, and with any commas between rows. Raises ValueError."""
    decoder = json.JSONDecoder(strict=False)
    in_array = False
    at = 0
    while (at := _BETWEEN_ROWS.match(text, at).end()) < len(text) or in_array:  # type: ignore[union-attr]
        if text.startswith("]" if in_array else "[", at):
            in_array = not in_array
            at += 1
        else:
            row, at = decoder.raw_decode(text, at)
            yield row
