"""The schema as text: `--help`, and docs/config.md."""

import json

from pydantic.fields import FieldInfo

from skerry.config.complaints import Keys, keys_of
from skerry.config.schema import Config
from skerry.config.section import words


def keys() -> Keys:
    return keys_of(Config)


def _default(field: FieldInfo) -> str:
    value = field.get_default(call_default_factory=True)
    return "" if value is None else json.dumps(value)


def _meaning(field: FieldInfo) -> str:
    text = " ".join((field.description or "").split())
    choices = words(field.annotation)
    if len(choices) > 1 and not all(f"`{word}`" in text for word in choices):
        text += " One of " + ", ".join(f"`{word}`" for word in choices) + "."
    return text


def flag_help() -> str:
    lines = ["settings (--section.key VALUE, or under [section] in the run file):"]
    for key, field in keys().items():
        default = f" [{_default(field)}]" if _default(field) else ""
        lines.append(f"  --{key}{default}\n        {_meaning(field)}")
    return "\n".join(lines)


_INTRODUCTION = """\
# Config reference

<!-- Generated: python -m skerry.config > docs/config.md -->

A key is set under its `[section]` in the run file, or as `--section.key VALUE`. Flags override the file.
`-` and `_` are the same in a key. Booleans and lists take TOML values: `--compute.compile false`,
`--log.trackers '["csv"]'`. A run file may be UTF-8, UTF-16 or UTF-32, and at most 1 MiB."""


def markdown() -> str:
    lines = [_INTRODUCTION]
    for name, section in Config.model_fields.items():
        lines += ["", f"## `{name}`", "", " ".join((section.annotation.__doc__ or "").split()), ""]
        lines += ["| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in keys().items():
            if key.startswith(f"{name}."):
                default = f"`{_default(field)}`" if _default(field) else ""
                lines.append(f"| `{key.partition('.')[2]}` | {default} | {_meaning(field)} |")
    return "\n".join(lines)
