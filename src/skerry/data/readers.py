"""The documents in a file of text, JSON, CSV, Parquet, Arrow or MNIST images, however it was saved."""

import codecs
import csv
import io
import itertools
import json
import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, TextIO

import orjson

from skerry.config.data import SourceConfig
from skerry.data.files import suffix, unpacked
from skerry.errors import InputError

MAX_DOCUMENT_CHARS = 16_000_000
_BOMS = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF32_BE: "utf-32"}
_BOMS |= {codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")


def _as_windows(error: Any) -> tuple[str, int]:
    """Bytes that are not UTF-8 are taken for Windows-1252."""
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("skerry-windows", _as_windows)


class Reader:
    """Reads one local file. `name` is what errors call it; `skipped` counts what is left out, by reason."""

    def __init__(self, path: str, name: str, settings: SourceConfig, skipped: Counter[str]) -> None:
        self._path, self._name, self._settings, self._skipped = path, name, settings, skipped
        self._limit = settings.max_document_chars or MAX_DOCUMENT_CHARS
        self._column = settings.text_column or "text"
        self._line = 0

    def documents(self, format: str) -> Iterator[str | bytes]:
        with unpacked(self._path, self._name) as file:
            if format == "mnist":
                yield from self._images(file)
                return
            if format in ("parquet", "arrow"):
                values = self._table(file, format)
            else:
                values = {"text": self._plain, "json": self._json, "csv": self._csv}[format](self._text(file))
            try:
                yield from self._checked(values)
            except UnicodeError as error:
                raise InputError(f"{self._name} is not valid text: {error}. Set data.encoding.") from None

    def _checked(self, values: Iterable[Any]) -> Iterator[str]:
        for value in values:
            if type(value) in (int, float):
                value = str(value) if value == value else None
            if value is None or value == "" or (type(value) is str and value.isspace()):
                self._skipped["empty"] += 1
            elif type(value) is not str:
                self._broken(f"{self._column} holds a {type(value).__name__}, not text")
            elif len(value) > self._limit:
                self._too_long()
            else:
                yield value

    def _broken(self, reason: str, kind: str = "broken", fix: str = "Mend it") -> None:
        if not self._settings.skip_broken:
            raise InputError(
                f"{self._name}, line {self._line}: {reason}. {fix}, or set data.skip_broken = true to skip it."
            )
        self._skipped[kind] += 1

    def _too_long(self) -> None:
        fix = "Split it (in plain text, data.text_unit does), raise data.max_document_chars"
        self._broken(f"a document is over the limit of {self._limit:,} characters", "too long", fix)

    def _named(self, names: Iterable[Any]) -> Any:
        """The name that means the text column, whatever its letter case."""
        names = list(names)
        wanted = self._column.strip().lower()
        alike = (name for name in names if str(name).strip().lower() == wanted)
        return self._column if self._column in names else next(alike, None)

    def _missing(self, names: Iterable[Any]) -> InputError:
        there = ", ".join(repr(str(name)[:40]) for name in itertools.islice(names, 30)) or "none"
        return InputError(f"{self._name} has no column {self._column!r}. Set data.text_column. It has: {there}.")

    def _text(self, file: Any) -> TextIO:
        head = file.peek(4096)[:4096]
        encoding = self._settings.encoding or next((v for k, v in _BOMS.items() if head.startswith(k)), None)
        if encoding is None and b"\0" in head:
            even, odd = head[::2].count(0), head[1::2].count(0)
            if min(even, odd) * 4 > max(even, odd) or max(even, odd) * 16 < len(head):
                raise InputError(f"{self._name} is not text. Set data.format, or data.encoding if it is.")
            encoding = "utf-16-le" if odd > even else "utf-16-be"
        if encoding and codecs.lookup(encoding).name != "utf-8":
            return io.TextIOWrapper(file, encoding)
        return io.TextIOWrapper(file, "utf-8-sig", "strict" if encoding else "skerry-windows")

    def _lines(self, text: TextIO, longest: int) -> Iterator[str]:
        """Lines, counted. One that is too long is never held whole."""
        while line := text.readline(longest):
            self._line += 1
            if len(line) < longest:
                yield line
                continue
            self._too_long()
            while line and not line.endswith("\n"):
                line = text.readline(1 << 20)

    def _plain(self, text: TextIO) -> Iterator[str]:
        unit = self._settings.text_unit or "file"
        if unit == "file":
            self._line, whole = 1, text.read(self._limit + 4096)
            yield whole if len(whole) == self._limit + 4096 else whole.strip("\n")
            return
        for blank, lines in itertools.groupby(self._lines(text, self._limit + 2), str.isspace):
            if not blank and unit == "line":
                yield from (line.rstrip("\n") for line in lines)
            elif not blank:
                paragraph = io.StringIO()
                for line in lines:
                    paragraph.write(line)
                    if paragraph.tell() > self._limit + 1:
                        break
                yield paragraph.getvalue().rstrip("\n")

    def _json(self, text: TextIO) -> Iterator[Any]:
        head = text.buffer.peek(4096)[:4096].decode(text.encoding, "ignore").lstrip()  # type: ignore[attr-defined]
        spread = head.startswith("[") or re.match(r"\{\s*[\r\n]", head)
        seen: dict[str, None] = {}
        found, key = False, self._column
        for number, row in enumerate(self._json_values(text) if spread else self._json_lines(text)):
            if type(row) is dict:
                if key not in row:
                    key = self._named(row) or key
                found = found or key in row
                if not found:
                    seen |= dict.fromkeys(row)
                    if number >= 1000:
                        break
                row = row.get(key)
            yield row
        if seen and not found:
            raise self._missing(seen)

    def _json_lines(self, text: TextIO) -> Iterator[Any]:
        for line in self._lines(text, 6 * self._limit + (1 << 20)):
            try:
                yield orjson.loads(line)
            except orjson.JSONDecodeError:  # It is strict about NaN, huge integers and lone surrogates.
                try:
                    if line := line.strip().lstrip("\ufeff"):
                        yield _mended(json.loads(line, strict=False))
                except (ValueError, RecursionError) as error:
                    self._broken(f"it is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")

    def _json_values(self, text: TextIO) -> Iterator[Any]:
        """An array's items, or objects that each span lines, without holding the file."""
        decode, longest = json.JSONDecoder(strict=False).raw_decode, 6 * self._limit + (1 << 20)
        buffer, at, ended, inside = "", 0, False, False
        self._line = 1
        while True:
            start = _BETWEEN_VALUES.match(buffer, at).end()  # type: ignore[union-attr]
            self._line += buffer.count("\n", at, start)
            at = start
            if buffer[at : at + 1] == "]["[not inside]:
                at, inside = at + 1, not inside
                continue
            try:
                value, end = decode(buffer, at)
                if end < len(buffer) or ended:
                    yield _mended(value)
                    self._line += buffer.count("\n", at, end)
                    at = end
                    continue
            except (ValueError, RecursionError) as error:
                if ended and at == len(buffer) and not inside:
                    return
                cut = getattr(error, "pos", 0) > len(buffer) - 8 or str(error).startswith("Unterminated")
                if ended or not cut or len(buffer) - at > longest:
                    why = "is too long" if cut and not ended else "is not valid JSON"
                    raise InputError(
                        f"{self._name}, line {self._line}: this value {why}, and nothing after it can be "
                        "read. Mend it, or save the file as JSONL, whose rows can be skipped one by one."
                    ) from None
            more = text.read(max(1 << 20, len(buffer) - at))
            buffer, at, ended = buffer[at:] + more, 0, not more

    def _csv(self, text: TextIO) -> Iterator[str | None]:
        csv.field_size_limit(self._limit + (1 << 20))
        lines = self._lines(text, 2 * self._limit + (1 << 20))
        header, delimiter = self._header(lines)
        if not header:
            return
        column, above = header.index(self._named(header)), self._line
        sample = list(itertools.islice(lines, 200))
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and _has_bare_quotes(sample) else csv.QUOTE_MINIMAL
        spaced = {name[:1] for name in header[1:]} == {" "}  # As in "id, text": the spaces are part of the separator.
        rows = csv.reader(
            itertools.chain(sample, lines), delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True
        )
        while True:
            first = above + rows.line_num + 1
            try:
                row = next(rows, None)
            except csv.Error as error:
                self._line = first
                self._too_long() if "limit" in str(error) else self._broken(f"its quotes do not pair ({error})")
                continue
            self._line = first
            if row is None:
                return
            if any(row[len(header) :]) or (len(row) <= column and "".join(row).strip()):
                self._broken(f"it has {len(row)} columns, and the header has {len(header)}")
            elif len(row) > column:
                yield row[column]

    def _header(self, lines: Iterator[str]) -> tuple[list[str], str]:
        """The first line that names the text column, and its delimiter. Titles may stand above it."""
        given, widest = self._settings.delimiter, list[str]()
        for line in itertools.islice(lines, 50):
            splits = {d: next(csv.reader([line[:65536]], delimiter=d), []) for d in given or ",\t;|"}
            delimiter = max(splits, key=lambda d: (self._named(splits[d]) is not None, len(splits[d])))
            names = splits[delimiter]
            if self._named(names) is not None:
                tabbed = suffix(self._name) != ".csv"
                return names, delimiter if len(names) > 1 or given else "\t" if tabbed else "\x1f"
            widest = max(widest, names, key=len)
        if widest:
            raise self._missing(widest)
        return [], ","

    def _table(self, file: Any, format: str) -> Iterator[Any]:
        import pyarrow
        import pyarrow.parquet

        try:
            if format == "parquet" or file.peek(6).startswith(b"ARROW1"):
                file = file if isinstance(file.raw, io.FileIO) else pyarrow.BufferReader(file.read())
                table = pyarrow.parquet.ParquetFile(file) if format == "parquet" else pyarrow.ipc.open_file(file)
            else:
                table = pyarrow.ipc.open_stream(file)
            names = (table.schema_arrow if format == "parquet" else table.schema).names
            if (column := self._named(names)) is None:
                raise self._missing(names)
            if format == "parquet":
                table = table.iter_batches(256, columns=[column], use_threads=False)
            elif hasattr(table, "get_batch"):
                table = map(table.get_batch, range(table.num_record_batches))
            for batch in table:
                for first in range(0, len(batch), 256):
                    for value in batch[column].slice(first, 256).to_pylist():
                        self._line += 1
                        yield value.decode("utf-8", "skerry-windows") if type(value) is bytes else value
        except pyarrow.ArrowException as error:
            raise InputError(f"{self._name} does not read as {format}: {error}. Check data.format.") from None

    def _images(self, file: Any) -> Iterator[bytes]:
        magic, count, height, width = struct.unpack(">4I", file.read(16).ljust(16, b"\0"))
        if magic != 0x803 or not 0 < height * width <= self._limit:
            raise InputError(f"{self._name} is not an IDX file of images, as train-images-idx3-ubyte is.")
        for _ in range(count):
            if len(image := file.read(height * width)) < height * width:
                raise EOFError(f"it holds fewer than its {count} images")
            yield image


def _has_bare_quotes(lines: list[str]) -> bool:
    """Many TSV files quote nothing, so that a quotation mark at a field's start is only text."""
    try:
        list(csv.reader(lines, delimiter="\t", strict=True))
    except csv.Error as error:
        return "expected after" in str(error)
    return False


def _mended(row: Any) -> Any:
    """A JSON row with no lone surrogates, which a tokenizer would refuse."""
    if type(row) is dict:
        return {key: _mended(value) if type(value) is str else value for key, value in row.items()}
    return row.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if type(row) is str else row
