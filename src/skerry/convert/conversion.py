"""Keeping count of a conversion: every old setting is taken, or is reported, or is an error."""

import difflib
import textwrap
from typing import Any

from skerry.config import dump_config
from skerry.config.load import validate
from skerry.errors import InputError
from skerry.text import printable


class Conversion:
    def __init__(self, tool: str, old: dict[str, Any], defaults: dict[str, Any]) -> None:
        """`defaults` has every key that the old tool knows. A default's type is the type of its key."""
        self.given, self._tool, self._values = old, tool, defaults | old
        self._new: dict[str, dict[str, Any]] = {}
        self._notes: list[str] = []
        for key, value in old.items():
            if key not in defaults:
                nearest = difflib.get_close_matches(key, defaults, n=1, cutoff=0)[0]
                raise InputError(f"{tool} has no setting {key}. Did you mean {nearest}?")
            kind = type(defaults[key])
            if kind in (int, float) and type(value) not in (int, kind):
                raise InputError(f"{key} = {value!r} should be a {'whole ' * (kind is int)}number.")

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def choice(self, key: str, meanings: dict[Any, Any]) -> Any:
        if not isinstance(self[key], str | bool) or self[key] not in meanings:
            raise InputError(f"{key} = {self[key]!r} is not one of {', '.join(map(str, meanings))}.")
        return meanings[self[key]]

    def set(self, section: str, **values: Any) -> None:
        self._new.setdefault(section, {}).update({key: value for key, value in values.items() if value is not None})

    def unset(self, section: str, key: str) -> None:
        self._new[section].pop(key, None)

    def note(self, text: str) -> None:
        self._notes.append(text)

    def without_effect(self, reason: str, *prefixes: str) -> None:
        """Reports the given settings that start with one of these."""
        for key in self.given:
            if key.startswith(prefixes):
                self.note(f"{key} has no effect: {reason}.")

    def text(self) -> str:
        config = validate(self._new)
        notes = [f"Converted from {self._tool}.", *self._notes]
        lines = [line for note in notes for line in textwrap.wrap(printable(note), 100, subsequent_indent="  ")]
        return "".join(f"# {line}\n" for line in lines) + "\n" + dump_config(config, only_given=True)
