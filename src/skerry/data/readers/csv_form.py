"""How a CSV or TSV file was saved: where its header is, its delimiter, and whether it quotes."""

import csv
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from skerry.data.files import suffix
from skerry.data.readers.columns import ColumnFinder


class CsvHeader(NamedTuple):
    names: list[str]
    delimiter: str


def find_header(
    lines: Iterator[str], file_name: str, given_delimiter: str | None, finder: ColumnFinder
) -> CsvHeader | None:
    """The first line that names the columns to read. Titles may stand above it. None for an empty file."""
    widest: list[str] = []
    for line in itertools.islice(lines, 50):
        header = _best_split(line[:65536], given_delimiter, finder)
        if not finder.among(header.names).names:
            widest = max(widest, header.names, key=len)
        elif len(header.names) > 1 or given_delimiter:
            return header
        else:
            # A lone column shows no delimiter. The commas in its rows are text, so choose one that they lack.
            return CsvHeader(header.names, "\x1f" if suffix(file_name) == ".csv" else "\t")
    if widest:
        raise finder.missing(widest)
    return None


def _best_split(line: str, given_delimiter: str | None, finder: ColumnFinder) -> CsvHeader:
    """By a delimiter that brings out the columns to read, if one does; then by the one that gives most."""
    splits = []
    for delimiter in given_delimiter or ",\t;|":
        names = next(csv.reader([line], delimiter=delimiter), [])
        splits.append(CsvHeader(names, delimiter))
    return max(splits, key=lambda split: (bool(finder.among(split.names).names), len(split.names)))


def has_bare_quotes(lines: list[str]) -> bool:
    """Many TSV files quote nothing, so that a quotation mark at a field's start is only text."""
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False
