"""Keeping count of a conversion: every old setting is taken, or is reported, or is an error."""

import difflib
import textwrap
from collections.abc import Mapping
from typing import Any, TypeVar

from skerry.config import Config, dump_config
from skerry.errors import InputError
from skerry.text import printable

Word = TypeVar("Word", bound=str | bool)
Meaning = TypeVar("Meaning")


class Conversion:
    """An old tool's settings, read by indexing, and the run file and notes that are being made of them."""

    def __init__(self, tool: str, old: Mapping[str, object], defaults: Mapping[str, object]) -> None:
        """`defaults` has every key that the old tool knows. A default's type is the type of its key."""
        self.given = old
        self._tool = tool
        self._values = {**defaults, **old}
        self._new: dict[str, dict[str, object]] = {}  # By section, then by key.
        self._notes: list[str] = []
        for key, value in old.items():
            if key not in defaults:
                nearest = difflib.get_close_matches(key, defaults, n=1, cutoff=0)[0]
                raise InputError(f"{tool} has no setting {key}. Did you mean {nearest}?")
            kind = type(defaults[key])
            if kind is int and type(value) is not int:
                raise InputError(f"{key} = {value!r} should be a whole number.")
            if kind is float and type(value) not in (int, float):
                raise InputError(f"{key} = {value!r} should be a number.")

    def __getitem__(self, key: str) -> Any:
        """The given value, or the old tool's default. Only numbers are checked here; `text` validates the rest."""
        return self._values[key]

    def choice(self, key: str, meanings: Mapping[Word, Meaning]) -> Meaning:
        """What the setting's value means in Skerry. A value that is not in `meanings` is an error."""
        if not isinstance(self[key], str | bool) or self[key] not in meanings:
            raise InputError(f"{key} = {self[key]!r} is not one of {', '.join(map(str, meanings))}.")
        return meanings[self[key]]

    def set(self, section: str, **values: object) -> None:
        """Sets keys of the new run file. A value of None leaves its key alone."""
        keys = self._new.setdefault(section, {})
        for key, value in values.items():
            if value is not None:
                keys[key] = value

    def note(self, text: str) -> None:
        self._notes.append(text)

    def without_effect(self, reason: str, *prefixes: str) -> None:
        """Reports the given settings that start with one of these."""
        for key in self.given:
            if key.startswith(prefixes):
                self.note(f"{key} has no effect: {reason}.")

    def text(self) -> str:
        """The run file, with the notes as comments at its top."""
        config = Config(**self._new)
        notes = [f"Converted from {self._tool}.", *self._notes]
        lines = [line for note in notes for line in textwrap.wrap(printable(note), 100, subsequent_indent="  ")]
        comments = "".join(f"# {line}\n" for line in lines)
        return comments + "\n" + dump_config(config, only_given=True, with_passwords=True)
