"""What every section of the config has in common."""

import os
from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Literal, Self, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from skerry.storage.bucket import is_url


def _at_commas(value: object) -> object:
    return [word.strip() for word in value.split(",")] if isinstance(value, str) else value


def _not_a_url(path: str) -> str:
    if is_url(path):
        raise ValueError("it takes a folder on this machine. checkpoint.remote and diloco.store take a URL")
    return path


Text = Annotated[str, Field(min_length=1)]
LocalPath = Annotated[Text, AfterValidator(_not_a_url)]
AT_COMMAS = BeforeValidator(_at_commas)
"""For a list that may also be written as `q_proj,v_proj`, or as one word."""
Patterns = Annotated[list[Text], AT_COMMAS]


def alternatives(annotation: Any) -> Iterator[Any]:
    """The members of a union type, without their constraints."""
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        for member in get_args(annotation):
            yield from alternatives(member)
    elif origin is Annotated:
        yield from alternatives(get_args(annotation)[0])
    else:
        yield annotation


def words(annotation: Any) -> list[Any]:
    """The literal values that a type admits."""
    return [word for kind in alternatives(annotation) if get_origin(kind) is Literal for word in get_args(kind)]


class Section(BaseModel):
    """Immutable, with no unknown keys. The string under a field is its help and its reference entry."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @field_validator("*", mode="before")
    @classmethod
    def _plain(cls, value: object, info: ValidationInfo) -> object:
        """Paths become text, and booleans do not pass for numbers."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in alternatives(annotation):
            choices = f". Use {' or '.join(map(str, words(annotation)))}" if words(annotation) else ""
            raise ValueError(f"this key does not take true or false{choices}")
        if isinstance(value, list):
            return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in value]
        return os.fspath(value) if isinstance(value, os.PathLike) else value

    def _problems(self) -> Iterator[str]:
        """A message for each key that disagrees with another, or that would do nothing."""
        yield from ()

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if problems := list(self._problems()):
            raise ValueError("\nerror: ".join(problems))
        return self

    def changed(self) -> list[str]:
        """The keys that differ from their defaults.

        Unlike `model_fields_set`, this survives a trip through the resolved `config.toml`.
        """
        return [
            key
            for key, field in type(self).model_fields.items()
            if getattr(self, key) != field.get_default(call_default_factory=True)
        ]
