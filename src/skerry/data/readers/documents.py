"""The documents in a file of text, JSON, CSV, Parquet, Arrow or MNIST images, however it was saved."""

import csv
import io
import itertools
import json
import re
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from skerry.charset import as_text, where_it_fails
from skerry.config.data import SourceConfig
from skerry.data.chat.formats import Conversation, Wanted, conversation_of, is_marked_bad
from skerry.data.chat.marking import Chat
from skerry.data.chat.messages import Malformed
from skerry.data.chat.pairs import Pair, conversations_of
from skerry.data.chat.prompts import PromptText, Question, before_last_reply, question_of, row_of
from skerry.data.chat.replies import Marked
from skerry.data.files import unpacked
from skerry.data.readers.arrow_rows import values_in
from skerry.data.readers.columns import ChatFields, ColumnFinder
from skerry.data.readers.csv_form import find_header, has_bare_quotes
from skerry.data.readers.json_rows import MOST_VALUES, TooLarge, has_too_many_values, rows_in
from skerry.data.tokens.prepared import Doubt, Tally
from skerry.errors import InputError

MAX_DOCUMENT_CHARS = 16_000_000
Example = Marked | Pair | PromptText
Document = str | bytes | Example
_IDX_IMAGES_MAGIC = 0x803
_SURROGATE = re.compile("[\ud800-\udfff]")


class DocumentReader:
    """Reads one local file. `name` is what errors call it."""

    def __init__(self, path: str, name: str, settings: SourceConfig, chat: Chat, tally: Tally, wanted: Wanted) -> None:
        self._path = path
        self._name = name
        self._settings = settings
        self._chat = chat
        self._skipped = tally.skipped
        self._doubts = tally.doubts
        self._limit = settings.max_document_chars or MAX_DOCUMENT_CHARS
        self._longest_json = 6 * self._limit + (1 << 20)  # An escape takes six characters.
        self._finder = ColumnFinder(name, settings, tally, wanted)
        self._wanted = wanted
        self._has_pairs = False
        self._first_unpaired: int | None = None
        self._unit = "line"
        self._line = 0
        """The line, or the row, that errors name."""

    def documents(self, format: str) -> Iterator[Document]:
        if format in ("mnist", "parquet", "arrow"):
            with unpacked(self._path, self._name) as file:
                yield from self._images(file) if format == "mnist" else self._checked(self._table(file, format))
            return
        parsers = {"text": self._plain, "json": self._json, "csv": self._csv}
        with self._opened_as_text() as text:
            yield from self._checked(parsers[format](text))

    def _checked(self, values: Iterable[Any]) -> Iterator[str | Example]:
        spelling = None if self._settings.special_tokens else self._chat.specials.pattern
        for value in values:
            if type(value) is list and self._settings.format == "chat":
                value = ChatFields({"messages": value}, {}, [])
            if type(value) in (str, list) and not self._wanted.replies:
                value = ChatFields({"prompt" if type(value) is str else "messages": value}, {}, [])
            if type(value) is ChatFields:
                yield from self._conversation(value) if self._wanted.replies else self._prompt(value)
                continue
            if type(value) in (int, float):
                is_nan = value != value
                value = None if is_nan else str(value)
            if value is None or value == "" or (type(value) is str and value.isspace()):
                self._skipped["empty"] += 1
            elif type(value) is not str:
                fix = "If it is a conversation, set data.format = 'chat'" if type(value) is list else "Mend it"
                self._broken(f"{self._finder.text_name} holds a {type(value).__name__}, not text", fix=fix)
            elif len(value) > self._limit:
                self._too_long()
            else:
                if spelling and spelling.search(value):
                    self._doubts["special"] += 1
                yield _mended(value)

    def _prompt(self, fields: ChatFields) -> Iterator[PromptText]:
        try:
            question = question_of(fields.values, is_formatted=bool(self._settings.special_tokens))
            prompt = self._prompt_text(question, fields) if question else None
        except (Malformed, RecursionError) as reason:
            self._broken(str(reason))
            return
        if prompt is None:
            self._skipped["empty"] += 1
        elif len(prompt.text) + len(prompt.row) > self._limit:
            self._too_long()
        else:
            yield prompt

    def _prompt_text(self, question: Question, fields: ChatFields) -> PromptText:
        doubts: Counter[Doubt] = Counter()
        text = self._chat.before_reply(question.conversation, bool(self._settings.special_tokens), doubts)
        self._doubts.update((+doubts).keys())
        row = row_of(question, fields.values.get("prompt"), fields.row, f"{self._unit} {self._line}")
        return PromptText(_mended(text), row)

    def _in_place_of(self, conversation: Conversation, fields: ChatFields) -> str | PromptText:
        """An example that has no prompt keeps its place, as a text."""
        question = before_last_reply(conversation)
        with suppress(Malformed):
            if question.conversation.messages:
                return self._prompt_text(question, fields)
        return "-"

    def _conversation(self, fields: ChatFields) -> Iterator[str | Example]:
        if is_marked_bad(fields.values):
            self._skipped["marked as bad"] += 1
            return
        doubts: Counter[Doubt] = Counter()
        try:
            conversations = self._conversations_in(fields)
            if not conversations or not all(own.messages for own in conversations):
                self._skipped["empty"] += 1
                return
            if sum(len(message["content"]) for own in conversations for message in own.messages) > self._limit:
                self._too_long()
                return
            examples = [self._examples(own, doubts) for own in conversations]
            if self._has_pairs and any(len(own) > 1 for own in examples):
                raise Malformed("its answers have several replies, which the chat template cannot write in one text")
        except (Malformed, RecursionError) as reason:
            self._broken(str(reason))
            return
        if any(len(example.text) > self._limit for own in examples for example in own):
            self._too_long()
        elif self._has_pairs and examples[0] == examples[1]:
            self._skipped["with equal answers"] += 1
        elif all(examples) and self._wanted.prompts:
            yield from [self._in_place_of(conversations[0], fields)] * len(examples[0])
        elif all(examples):
            unread = [*fields.others, *(fields.names[part] for part in conversations[0].unread)]
            doubts.update(f"column {name}" for name in unread)
            self._doubts.update((+doubts).keys())
            yield from [Pair(*(own for (own,) in examples))] if self._has_pairs else examples[0]
        else:
            self._skipped["with no reply to learn"] += 1

    def _conversations_in(self, fields: ChatFields) -> list[Conversation]:
        """A row's one, or a pair's two."""
        if "rejected" in fields.values:
            if self._first_unpaired is not None:
                raise InputError(
                    f"{self._name}, {self._unit} {self._first_unpaired}: it has no rejected answer, as {self._unit} "
                    f"{self._line} has. DPO takes only pairs, so mend it or remove it."
                )
            self._has_pairs = True
            if self._settings.loss_on == "all":
                raise InputError("data.loss_on = 'all' does not work with DPO, which compares answers. Remove it.")
            part = "prompt"
            conversations = conversations_of(fields.values)
        elif self._has_pairs:
            raise Malformed("it has no rejected answer, as the rows before it have")
        else:
            part = "completion"
            conversations = list(filter(None, [conversation_of(fields.values)]))
            if conversations and self._first_unpaired is None:
                self._first_unpaired = self._line
        for conversation in conversations:
            # A question and its answer need something between them, as a prompt and its completion do not.
            conversation.is_completion &= str(fields.names.get(part)).strip().lower() == part
        return conversations

    def _examples(self, conversation: Conversation, doubts: Counter[Doubt]) -> list[Marked]:
        settings = self._settings
        examples = self._chat.marked(conversation, settings.loss_on == "all", bool(settings.special_tokens), doubts)
        return [example._replace(text=_mended(example.text)) for example in examples]

    def _broken(self, reason: str, kind: str = "broken", fix: str = "Mend it") -> None:
        if not self._settings.skip_broken:
            raise InputError(
                f"{self._name}, {self._unit} {self._line}: {reason}. {fix}, or set data.skip_broken = true to skip it."
            )
        self._skipped[kind] += 1

    def _too_long(self) -> None:
        fix = "Split it (in plain text, data.text_unit does), raise data.max_document_chars"
        self._broken(f"a document is over the limit of {self._limit:,} characters", "too long", fix)

    @contextmanager
    def _opened_as_text(self) -> Iterator[TextIO]:
        with unpacked(self._path, self._name) as file:
            text = as_text(file, self._settings.encoding)
            try:
                yield text
            except UnicodeError:
                with unpacked(self._path, self._name) as again:
                    problem = where_it_fails(again, text.encoding)
                raise InputError(
                    f"{self._name}: {problem}. If all of the data has that encoding, set data.encoding to it. "
                    "If not, save all of it as UTF-8, or check data.format."
                ) from None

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
            self._line = 1
            most = self._limit + 4096
            whole = text.read(most)
            # A file that goes on is left unstripped, so that it stays over the limit.
            yield whole if len(whole) == most else whole.strip("\n")
            return
        for blank, lines in itertools.groupby(self._lines(text, self._limit + 2), str.isspace):
            if blank:
                continue
            if unit == "line":
                yield from (line.rstrip("\n") for line in lines)
            else:
                yield self._paragraph(lines)

    def _paragraph(self, lines: Iterable[str]) -> str:
        """The lines joined, or only enough of them to be over the limit."""
        paragraph = io.StringIO()
        for line in lines:
            paragraph.write(line)
            if paragraph.tell() > self._limit + 1:
                break
        return paragraph.getvalue().rstrip("\n")

    def _json(self, text: TextIO) -> Iterator[Any]:
        """Each object's value. A row that is no object is itself the value."""
        head = text.buffer.peek(4096)[:4096].decode(text.encoding, "ignore").lstrip()  # type: ignore[attr-defined]
        spans_lines = head.startswith("[") or re.match(r"\{\s*[\r\n]", head)
        rows = self._json_values(text) if spans_lines else self._json_lines(text)
        names: tuple[str, ...] = ()
        columns = self._finder.among(names)
        found = False
        other_keys: dict[str, None] = {}  # In order, for the error.
        for number, row in enumerate(rows):
            if type(row) is not dict:
                yield row
                continue
            if tuple(row) != names:
                names = tuple(row)
                columns = self._finder.among(names)
                found = found or bool(columns.names)
            if not found:
                other_keys |= dict.fromkeys(row)
                if number >= 1000:
                    break
            yield self._finder.value(row, columns)
        if other_keys and not found:
            raise self._finder.missing(other_keys)

    def _json_lines(self, text: TextIO) -> Iterator[Any]:
        for line in self._lines(text, self._longest_json):
            if has_too_many_values(line):
                self._broken(f"it has over {MOST_VALUES:,} values", "too long")
            elif line := line.strip().lstrip("\ufeff"):
                try:
                    yield json.loads(line, strict=False)
                except (ValueError, RecursionError) as error:
                    self._broken(f"it is not valid JSON ({getattr(error, 'msg', 'nested too deeply')})")

    def _json_values(self, text: TextIO) -> Iterator[Any]:
        self._unit = "row"
        try:
            for row in rows_in(text, self._longest_json):
                self._line += 1
                yield row
        except (json.JSONDecodeError, RecursionError, TooLarge) as error:
            why = f"is not valid JSON ({error.msg})" if isinstance(error, json.JSONDecodeError) else "is too large"
            raise InputError(
                f"{self._name}, row {self._line + 1}: it {why}, and nothing after it can be read. "
                "Mend it, or save the file as JSONL, whose rows can be skipped one by one."
            ) from None

    def _csv(self, text: TextIO) -> Iterator[Any]:
        csv.field_size_limit(self._limit + (1 << 20))
        lines = self._lines(text, 2 * self._limit + (1 << 20))
        header = find_header(lines, self._name, self._settings.delimiter, self._finder)
        if header is None:
            return
        names, delimiter = header
        columns = self._finder.among(names)
        places = {name: names.index(name) for name in columns.to_read}
        last_needed = max(map(names.index, columns.names)) if columns.text is None else places[columns.text]
        header_line = self._line

        sample = list(itertools.islice(lines, 200))
        quoting: Any = csv.QUOTE_NONE if delimiter == "\t" and has_bare_quotes(sample) else csv.QUOTE_MINIMAL
        spaced = {name[:1] for name in names[1:]} == {" "}  # As in "id, text": the spaces are part of the separator.
        rows = csv.reader(
            itertools.chain(sample, lines), delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True
        )
        while True:
            # Reading a row counts all its lines, and an error should name its first.
            first_line = header_line + rows.line_num + 1
            try:
                row = next(rows, None)
            except csv.Error as error:
                self._line = first_line
                if "limit" in str(error):
                    self._too_long()
                else:
                    self._broken(f"its quotes do not pair ({error})")
                continue
            self._line = first_line
            if row is None:
                return
            has_column = len(row) > last_needed
            too_many = any(row[len(names) :])
            too_few = not has_column and "".join(row).strip()  # A blank line is not an error.
            if too_many or too_few:
                self._broken(f"it has {len(row)} columns, and the header has {len(names)}")
            elif has_column:
                yield self._finder.value({name: row[at] for name, at in places.items() if at < len(row)}, columns)

    def _table(self, file: io.BufferedReader, format: str) -> Iterator[Any]:
        encoding = self._settings.encoding or "utf-8"
        try:
            for value in values_in(file, self._name, format, self._finder, encoding):
                self._line += 1
                yield value
        except UnicodeError:
            raise InputError(
                f"{self._name}, row {self._line + 1}: its bytes are not {encoding.upper()} text. Set data.encoding."
            ) from None

    def _images(self, file: io.BufferedReader) -> Iterator[bytes]:
        magic, count, height, width = struct.unpack(">4I", file.read(16).ljust(16, b"\0"))
        pixels = height * width
        if magic != _IDX_IMAGES_MAGIC or not 0 < pixels <= self._limit:
            raise InputError(f"{self._name} is not an IDX file of images, as train-images-idx3-ubyte is.")
        for _ in range(count):
            image = file.read(pixels)
            if len(image) < pixels:
                raise EOFError(f"it holds fewer than its {count} images")
            yield image


def _mended(text: str) -> str:
    """JSON may hold half of a surrogate pair, which a tokenizer would refuse."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)
