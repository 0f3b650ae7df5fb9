"""Which of a file's columns hold its text or its conversations."""

import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

from skerry.config.data import SourceConfig
from skerry.data.chat.formats import COLUMNS_WANTED, Wanted, chat_columns
from skerry.data.tokens.prepared import Tally
from skerry.errors import InputError

_INDEX = re.compile(r"|Unnamed: 0|__index_level_0__")


class ChatFields(NamedTuple):
    """A row that holds a conversation."""

    values: dict[str, Any]
    """By the parts that `chat_columns` gives."""
    names: Mapping[str, Any]
    """Their columns."""
    others: list[str]
    """The columns that play no part, and that no one has said are not wanted."""
    row: Mapping[Any, Any] = MappingProxyType({})
    """The columns that a prompt keeps."""


class Columns(NamedTuple):
    text: Any
    """None if there is none."""
    chat: dict[str, Any]
    others: list[Any]
    kept: tuple[Any, ...] = ()
    """By a prompt."""

    @property
    def names(self) -> list[Any]:
        """Those that make a document."""
        return list(dict.fromkeys(name for name in (self.text, *self.chat.values()) if name is not None))

    @property
    def to_read(self) -> list[Any]:
        return list(dict.fromkeys([*self.names, *self.kept]))


class ColumnFinder:
    """For one file. `name` is what errors call it."""

    def __init__(self, name: str, settings: SourceConfig, tally: Tally, wanted: Wanted) -> None:
        self._wanted = wanted
        self._name = name
        self._settings = settings
        self._doubts = tally.doubts
        self._given = settings.columns.model_dump(exclude_none=True) if settings.columns else {}
        self.text_name = settings.text_column or "text"

    def _text_column(self, names: list[Any]) -> Any:
        """The name that means the text column, whatever its letter case. None if there is none."""
        if self.text_name in names:
            return self.text_name
        wanted = self.text_name.strip().lower()
        return next((name for name in names if str(name).strip().lower() == wanted), None)

    def among(self, names: Iterable[Any]) -> Columns:
        names = list(names)
        settings = self._settings
        # pandas writes its index under no name.
        named = [name for name in names if not _INDEX.fullmatch(str(name))]
        kept = tuple(named) if self._wanted.prompts else ()
        if not self._wanted.replies:
            usual = {} if settings.text_column else chat_columns(names, self._given, self._wanted)
            return Columns(
                None, usual or chat_columns(names, {"prompt": self.text_name} | self._given, self._wanted), [], kept
            )
        text = None if settings.format == "chat" or self._given else self._text_column(names)
        if settings.text_column and settings.format != "chat" and not self._given:
            return Columns(text, {}, [])
        given = {"messages": settings.text_column} if settings.text_column else {}
        chat = chat_columns(names, given | self._given, self._wanted)
        others = [name for name in named if name not in chat.values()]
        return Columns(text, chat, [] if self._given else others, kept)

    def value(self, row: Mapping[Any, Any], columns: Columns) -> Any:
        """A row's text, or failing that its conversation. Of a table, the row has only the columns to read."""
        text = row.get(columns.text)
        if not columns.chat:
            return text
        values = {part: row.get(name) for part, name in columns.chat.items()}
        if text is None or text == "":
            others = [str(name) for name in columns.others if row.get(name, "unread") not in (None, "", [], {})]
            kept = {name: row.get(name) for name in columns.kept}
            if kept and "completion" in self._given:
                kept["answer"] = values.get("completion")
            return ChatFields(values, columns.chat, others, kept)
        if any(values.values()):
            self._doubts["both"] += 1
        return text

    def missing(self, names: Iterable[Any]) -> InputError:
        names = list(names)
        there = ", ".join(repr(str(name)[:40]) for name in names[:30]) or "none"
        if self._given:
            wanted = ", ".join(f"{part} = {name!r}" for part, name in self._given.items())
            return InputError(
                f"{self._name} lacks a column of data.columns ({wanted}), or those make no conversation. "
                f"That takes messages, a prompt and a completion, or a chosen and a rejected answer. It has: {there}."
            )
        if not self._wanted.replies:
            return InputError(
                f"{self._name} has no column of prompts, such as prompt, question or messages. "
                f"""Name it, as in data.columns = '{{prompt = "..."}}'. It has: {there}."""
            )
        wanted = f"column {self.text_name!r}"
        fix = "Set data.text_column."
        if not self._settings.text_column:
            chat = f"columns of a conversation ({COLUMNS_WANTED})"
            wanted = chat if self._settings.format == "chat" else f"{wanted}, nor the {chat}"
            fix = """Set data.text_column for text, or data.columns = '{prompt = "...", completion = "..."}'."""
            if chat_columns(names, {}, Wanted.by("grpo")):
                fix += " To learn from rewards on prompts alone, set objective.name = 'grpo'."
        return InputError(f"{self._name} has no {wanted}. {fix} It has: {there}.")

    def required_among(self, names: list[str]) -> Columns:
        columns = self.among(names)
        if not columns.names:
            raise self.missing(names)
        return columns
