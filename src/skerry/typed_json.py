"""Dataclasses to and from JSON, through pydantic. Reading raises ValueError for anything that is not of the type."""

import functools
from typing import Any, TypeVar

from pydantic import JsonValue, TypeAdapter

T = TypeVar("T")


@functools.cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def to_json(value: object) -> str:
    kind: Any = type(value)
    return _adapter(kind).dump_json(value).decode()


def from_json(kind: type[T], text: str | bytes) -> T:
    return _adapter(kind).validate_json(text)  # type: ignore[arg-type]


def to_plain(value: object) -> JsonValue:
    """As dicts and lists."""
    kind: Any = type(value)
    return _adapter(kind).dump_python(value, mode="json")


def from_plain(kind: type[T], plain: object) -> T:
    return _adapter(kind).validate_python(plain)  # type: ignore[arg-type]
