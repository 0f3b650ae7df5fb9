"""The rows of a JSON file that are not one to a line: the items of an array, or objects that each span lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

MOST_VALUES = 1_000_000
"""In one row. Parsed, a value takes up to thirty times the room of its text."""
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
_READ_CHARS = 1 << 16
_LONGEST_WORD = 64
"""A number or a word like `false` that ends this near the end of what has been read may be cut short."""


class TooLarge(Exception):
    pass


def has_too_many_values(text: str) -> bool:
    return len(text) > MOST_VALUES and _STRING.sub("", text, count=2 * MOST_VALUES).count(",") > MOST_VALUES


def rows_in(file: TextIO, most_chars: int) -> Iterator[Any]:
    """As Python reads them, with NaN and raw line breaks, in flat memory.

    Raises JSONDecodeError, RecursionError or TooLarge.
    """
    decoder = json.JSONDecoder(strict=False)
    text = ""
    at = 0
    has_ended = False
    in_array = False
    while True:
        at = _BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        if text.startswith("]" if in_array else "[", at):
            in_array = not in_array
            at += 1
            continue
        if has_ended and at == len(text) and not in_array:
            return

        certain_until = len(text) if has_ended else len(text) - _LONGEST_WORD
        is_in_string = False
        try:
            row, end = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            is_in_string = error.msg.startswith("Unterminated string")
            if has_ended or (error.pos < certain_until and not is_in_string):
                raise
            end = len(text)
        if end - at > most_chars or (not is_in_string and has_too_many_values(text[at:end])):
            raise TooLarge
        if end <= certain_until:
            at = end
            yield row
            continue

        more = file.read(max(_READ_CHARS, len(text) - at))  # Doubling, so that a long row is parsed only a few times.
        text = text[at:] + more
        at = 0
        has_ended = not more
