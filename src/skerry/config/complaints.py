"""What is wrong with a config, in words: a line for each bad key, with the likely fix."""

import difflib
import functools
from typing import Any, get_args

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from skerry.config.section import Section, alternatives
from skerry.config.synonyms import SYNONYMS
from skerry.errors import InputError
from skerry.redaction import redacted

Keys = dict[str, FieldInfo]
_LIKENESS = 0.75
"""Below this a key is no misspelling of another, and a hint would mislead."""


@functools.cache
def keys_of(schema: type[Section]) -> Keys:
    """Every dotted key, in the schema's order."""
    keys = {}
    for name, section in schema():
        for key, field in type(section).model_fields.items():
            keys[f"{name}.{key}"] = field
    return keys


def types_of(key: str, keys: Keys) -> list[Any]:
    """The types that a dotted key takes. There are none for an unknown key."""
    return list(alternatives(keys[key].annotation)) if key in keys else []


def complaint(error: ValidationError, keys: Keys) -> InputError:
    lines: list[str] = []
    reasons: dict[str, list[str]] = {}  # A union type fails once for each of its members.
    for problem in error.errors():
        place = [str(part) for part in problem["loc"]]
        key = ".".join(place[:2])  # Pydantic's place goes on past the key, into union members and list items.
        reason = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            lines += _unknown(place, problem["input"], keys)
        elif key in keys:
            reasons.setdefault(f"{key} = {shown(problem['input'])}", []).append(reason)
        elif problem["type"] == "model_type":
            lines.append(f"{'.'.join(place)} is a section, not a key. Set one of its keys instead.")
        else:
            lines.append(reason)
    for setting, found in reasons.items():
        wanted = [reason.removeprefix("Input should be ") for reason in dict.fromkeys(found)]
        should = "it should be " if found[0].startswith("Input should be ") else ""
        lines.append(f"{setting} is not valid: {should}{', or '.join(wanted).rstrip('.')}.")
    return InputError("\nerror: ".join(lines))


def shown(value: object) -> str:
    text = str(value).lower() if isinstance(value, bool) else redacted(repr(value))
    return text if len(text) <= 80 else text[:77] + "..."


def _unknown(place: list[str], value: object, keys: Keys) -> list[str]:
    """A message for an unknown key, or one for each key of an unknown section."""
    if isinstance(value, dict) and value and len(place) == 1:
        return [line for key in value for line in _unknown([*place, str(key)], None, keys)]
    meant = _meant(place, keys)
    fix = f"Did you mean {meant}?" if meant else "Remove it. `skerry train --help` lists the keys."
    return [f"there is no key {'.'.join(place)}. {fix}"]


def _meant(place: list[str], keys: Keys) -> str | None:
    leaf = place[-1].lower()
    known = _nested_keys(".".join(place[:2]), keys) if len(place) > 2 else []
    if not known and (synonym := next((own for own, others in SYNONYMS.items() if leaf in others.split()), None)):
        return synonym
    known = known or list(keys)
    # The name is compared without its section, since the right name in a wrong section is as likely as a misspelling.
    leaves = {key.rpartition(".")[2] for key in known}
    near = difflib.get_close_matches(leaf, sorted(leaves), n=3, cutoff=_LIKENESS)
    near = [leaf] if leaf in leaves else near
    candidates = [key for key in known if key.rpartition(".")[2] in near]
    return next(iter(difflib.get_close_matches(".".join(place).lower(), candidates, n=1, cutoff=0)), None)


def _nested_keys(key: str, keys: Keys) -> list[str]:
    """The keys of the tables that `key` may hold, as in a list of sources."""
    kinds = types_of(key, keys)
    kinds += [member for kind in kinds for item in get_args(kind) for member in alternatives(item)]
    tables = [kind for kind in kinds if isinstance(kind, type) and issubclass(kind, Section)]
    return [f"{key}.{name}" for table in tables for name in table.model_fields]
