"""From a run file and dotted flags to a Config, with every error reported at once, and back."""

import difflib
import io
import os
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any, get_args

import tomli_w
from pydantic import ValidationError

from skerry.config.reference import keys
from skerry.config.schema import Config
from skerry.config.section import Section, alternatives
from skerry.config.synonyms import SYNONYMS
from skerry.decoding import AsUtf8
from skerry.errors import InputError
from skerry.redaction import redacted

MAX_FILE_BYTES = 1 << 20


def read_text(path: str | os.PathLike[str], what: str) -> str:
    """A small file in any encoding, with any line endings."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(MAX_FILE_BYTES + 1)
        if len(raw) > MAX_FILE_BYTES:
            raise InputError(f"{path} is over 1 MiB, too large for a {what}. Check the path.")
        return io.TextIOWrapper(io.BufferedReader(AsUtf8(io.BytesIO(raw), None)), "utf-8").read()
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not text")
        raise InputError(f"cannot read the {what} {path}: {reason}. Check the path.") from None


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, "run file"))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f'{path} is not valid TOML: {error}. Text needs quotes, as in name = "debug".') from None


def _types_of(key: str) -> list[Any]:
    """The types that a dotted key takes. There are none for an unknown key."""
    field = keys().get(key)
    return list(alternatives(field.annotation)) if field else []


def _flag_value(key: str, text: str) -> object:
    """A flag's text as a TOML value, except that a key that takes text keeps `007` or `true` as typed."""
    try:
        (value,) = tomllib.loads(f"value = {text}").values()
    except ValueError:
        return text
    kinds = _types_of(key)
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
        key = written.replace("-", "_")
        if key in seen:
            raise InputError(f"{origin} sets {key} twice, once with - and once with _. Remove one.")
        seen.add(key)
        if isinstance(value, Mapping):
            table = into.get(key)
            if not isinstance(table, dict):
                table = {}
                into[key] = table
            _merge(table, value, origin)
        else:
            into[key] = value


def load_config(
    path: str | os.PathLike[str] | None = None,
    flags: Iterable[tuple[str, str]] = (),
    defaults: Mapping[str, object] | None = None,
) -> Config:
    """Flags, given as ("section.key", text), beat the file, and the file beats `defaults`."""
    values: dict[str, object] = {}
    _merge(values, defaults or {}, "the defaults")
    if path is not None:
        _merge(values, read_toml(path), str(path))
    for written, text in flags:
        key = written.replace("-", "_")
        *tables, name = key.split(".")
        nested = {name: _flag_value(key, text)}
        for table in reversed(tables):
            nested = {table: nested}
        _merge(values, nested, f"--{written}")
    return validate(values)


def validate(values: Mapping[str, object]) -> Config:
    """A Config from nested dicts, or one InputError with a line for each bad key."""
    try:
        return Config.model_validate(values)
    except ValidationError as error:
        raise InputError("\nerror: ".join(_messages(error))) from None


def _messages(error: ValidationError) -> list[str]:
    lines: list[str] = []
    reasons: dict[str, list[str]] = {}  # A union type fails once for each of its members.
    for problem in error.errors():
        place = [str(part) for part in problem["loc"]]
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            lines += _unknown(place, problem["input"])
        elif key := _key_at(place):
            reasons.setdefault(f"{key} = {_shown(problem['input'])}", []).append(reason)
        elif problem["type"] == "model_type":
            lines.append(f"{'.'.join(place)} is a section, not a key. Set one of its keys instead.")
        else:
            lines.append(reason)
    for setting, found in reasons.items():
        wanted = [reason.removeprefix("Input should be ") for reason in dict.fromkeys(found)]
        should = "it should be " if found[0].startswith("Input should be ") else ""
        lines.append(f"{setting} is not valid: {should}{', or '.join(wanted).rstrip('.')}.")
    return lines


def _key_at(place: list[str]) -> str | None:
    """The dotted key that an error lies in. Pydantic's place goes on past it, into union members and list items."""
    for length in (3, 2):
        key = ".".join(place[:length])
        if key in keys():
            return key
    return None


def _shown(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else redacted(repr(value))
    return text if len(text) <= 80 else text[:77] + "..."


def _unknown(place: list[str], value: object) -> list[str]:
    """A message for an unknown key, or one for each key of an unknown section."""
    if isinstance(value, dict) and value and len(place) == 1:
        return [line for key in value for line in _unknown([*place, key], None)]
    key = ".".join(place)
    # A right name in the wrong section is likelier than a misspelling.
    leaf = place[-1].lower()
    if meant := next((own for own, others in SYNONYMS.items() if leaf in others.split()), None):
        return [f"there is no key {key}. Did you mean {meant}?"]
    known = [name for name in keys() if name.rpartition(".")[2] == leaf] or list(keys())
    if len(place) > 1 and (nested := _nested_keys(".".join(place[:2]))):
        known = nested
    nearest = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0)[0]
    return [f"there is no key {key}. Did you mean {nearest}?"]


def _nested_keys(key: str) -> list[str]:
    """The keys of the tables that `key` may hold, as in a list of sources."""
    kinds = _types_of(key)
    kinds += [member for kind in kinds for item in get_args(kind) for member in alternatives(item)]
    tables = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
    return [f"{key}.{name}" for table in tables for name in table.model_fields]


def dump_config(config: Config, *, only_given: bool = False, with_passwords: bool = False) -> str:
    """TOML that loads back into an equal Config, but for the passwords in its URLs."""
    values = config.model_dump(mode="json", exclude_none=True, exclude_unset=only_given)
    if not with_passwords:
        values = redacted(values)
    return tomli_w.dumps({name: section for name, section in values.items() if section})
