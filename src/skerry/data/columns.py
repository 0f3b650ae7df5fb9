"""Which of a file's columns hold its text or its conversations."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from skerry.config.data import SourceConfig
from skerry.data.chat.formats import COLUMNS_WANTED, chat_columns
from skerry.data.store import Tally
from skerry.errors import InputError


class ChatFields(dict[str, Any]):
    """A row's values, by the names that `chat_columns` gives."""


class Columns(NamedTuple):
    text: Any
    """None if there is none."""
    chat: dict[str, Any]

    @property
    def names(self) -> list[Any]:
        return list(dict.fromkeys(name for name in (self.text, *self.chat.values()) if name is not None))


class ColumnFinder:
    """For one file. `name` is what errors call it."""

    def __init__(self, name: str, settings: SourceConfig, tally: Tally) -> None:
        self._name = name
        self._settings = settings
        self._doubts = tally.doubts
        self.text_name = settings.text_column or "text"

    def _text_column(self, names: Iterable[Any]) -> Any:
        """The name that means the text column, whatever its letter case. None if there is none."""
        names = list(names)
        if self.text_name in names:
            return self.text_name
        wanted = self.text_name.strip().lower()
        return next((name for name in names if str(name).strip().lower() == wanted), None)

    def among(self, names: Iterable[Any]) -> Columns:
        names = list(names)
        if self._settings.format == "chat":
            return Columns(None, chat_columns(names, messages_in=self._settings.text_column))
        return Columns(self._text_column(names), {} if self._settings.text_column else chat_columns(names))

    def value(self, row: Mapping[Any, Any], columns: Columns) -> Any:
        """A row's text, or failing that its conversation."""
        text = row.get(columns.text)
        if not columns.chat:
            return text
        fields = ChatFields({usual: row.get(name) for usual, name in columns.chat.items()})
        if text is None or text == "":
            return fields
        if any(fields.values()):
            self._doubts["both"] += 1
        return text

    def missing(self, names: Iterable[Any]) -> InputError:
        there = ", ".join(repr(str(name)[:40]) for name in itertools.islice(names, 30)) or "none"
        wanted = f"column {self.text_name!r}"
        if not self._settings.text_column:
            chat = f"columns of a conversation ({COLUMNS_WANTED})"
            wanted = chat if self._settings.format == "chat" else f"{wanted}, nor the {chat}"
        return InputError(f"{self._name} has no {wanted}. Set data.text_column. It has: {there}.")

    def required_among(self, names: list[str]) -> Columns:
        columns = self.among(names)
        if not columns.names:
            raise self.missing(names)
        return columns
