"""From a run file and dotted flags to a Config, with every error reported at once, and back."""

import io
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import tomli_w

from skerry.charset import as_text, where_it_fails
from skerry.config.complaints import types_of
from skerry.config.reference import keys
from skerry.config.schema import Config
from skerry.errors import InputError
from skerry.redaction import redacted

MAX_FILE_BYTES = 1 << 20


class Exactly(str):
    """A flag's text that stands for a Python caller's value, which need have no spelling in TOML."""

    value: object

    def __new__(cls, value: object) -> Self:
        text = super().__new__(cls, value)
        text.value = value
        return text


Flag = tuple[str, str]
"""A dotted key, and its text."""


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """A small file in any of Unicode's encodings, with any line endings."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the {what} {path}: {error.strerror}. Check the path.") from None
    if len(raw) > MAX_FILE_BYTES:
        raise InputError(f"{path} is over 1 MiB, too large for a {what}. Check the path.")
    text = as_text(io.BufferedReader(io.BytesIO(raw)), None)
    try:
        return text.read()
    except UnicodeError:
        problem = where_it_fails(io.BytesIO(raw), text.encoding)
        raise InputError(f"cannot read the {what} {path}: {problem}. Save it as UTF-8.") from None


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, "run file"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f'{path} is not valid TOML: {error}. Text needs quotes, as in name = "debug".') from None


def _flag_value(key: str, text: str) -> object:
    """A flag's text as a TOML value, except that a key that takes text keeps `007` or `true` as typed."""
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except ValueError:
        return text
    kinds = types_of(key, keys())
    if str not in kinds or type(value) in kinds:
        return value
    only_text = all(kind in (str, type(None)) for kind in kinds)
    if isinstance(value, list | dict) and not only_text:
        return value
    return text


def _merge(into: dict[str, object], values: Mapping[str, object], origin: str) -> None:
    """Lays `values` over `into`, table by table. `origin` names them in an error."""
    seen = set()
    for written, value in values.items():
        key = str(written).replace("-", "_")
        if key in seen:
            raise InputError(f"{origin} sets {key} twice, once with - and once with _. Remove one.")
        seen.add(key)
        if isinstance(value, Mapping) and key not in ("train", "val"):  # Those may be a caller's own mapping.
            table = into.get(key)
            if not isinstance(table, dict):
                table = {}
                into[key] = table
            _merge(table, value, origin)
        else:
            into[key] = value


def _nested(key: str, value: object) -> dict[str, object]:
    *tables, name = key.split(".")
    nested = {name: value}
    for table in reversed(tables):
        nested = {table: nested}
    return nested


def sections_from(settings: Mapping[str, object]) -> dict[str, Any]:
    """From a Python caller's dict, whose keys may be dotted."""
    values: dict[str, object] = {}
    for key, value in settings.items():
        _merge(values, _nested(key, value), "the dict")
    return values


def load_config(
    path: str | os.PathLike[str] | None = None,
    flags: Iterable[Flag] = (),
    defaults: Mapping[str, object] | None = None,
) -> Config:
    """Flags override the file, and the file overrides `defaults`."""
    values: dict[str, Any] = {}
    _merge(values, defaults or {}, "the defaults")
    if path is not None:
        _merge(values, read_toml(path), str(path))
    for written, given in flags:
        key = written.replace("-", "_")
        value = given.value if isinstance(given, Exactly) else _flag_value(key, given)
        _merge(values, _nested(key, value), f"--{written}")
    return Config(**values)


def dump_config(config: Config, *, only_given: bool = False, with_passwords: bool = False) -> str:
    """TOML that loads back into an equal Config, but for the passwords in its URLs."""
    values = config.model_dump(mode="json", exclude_none=True, exclude_unset=only_given)
    if not with_passwords:
        values = redacted(values)
    return tomli_w.dumps({name: section for name, section in values.items() if section})


def is_as_dumped(path: Path) -> bool:
    """Whether a file has nothing that `dump_config` would lose, such as a comment."""
    try:
        return tomli_w.dumps(read_toml(path)).encode() == path.read_bytes()
    except InputError:
        return False
