"""The files that lie beside a tokenizer's vocabulary: its settings and its chat templates."""

import json
from pathlib import Path
from typing import Any, TypedDict, cast

from skerry.config.load import read_text
from skerry.models.hub import HfConfig, ModelSource, Unreachable

Templates = dict[str, str]
"""Jinja, by name. Most tokenizers have none, or only a `default`; some have a `tool_use` too."""
TEMPLATE = "chat_template.jinja"
TEMPLATE_FILES = (TEMPLATE, "chat_template.json", "additional_chat_templates/*")
VOCABULARY_FILES = (
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json"),
    *("vocab*", "merges.txt", "*.model", "*.tiktoken", "tekken.json"),
)

_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "config.json")
"""An earlier file overrides a later one."""
_ON_THE_HUB = ("tokenizer.json", *_SETTINGS, TEMPLATE, "chat_template.json", "tokenizer.model", "spiece.model")
# These say how to build the tokenizer from its files, which a saved tokenizer.json makes needless.
_NOT_KEPT = (
    *("added_tokens_decoder", "auto_map", "backend", "chat_template", "from_slow", "is_local", "local_files_only"),
    *("name_or_path", "processor_class", "tokenizer_class"),
)


class Token(TypedDict):
    """A token as transformers writes it out in full. Its other keys are `tokenizers.AddedToken`'s."""

    content: str


class TokenizerSettings(TypedDict, total=False):
    """The keys that decide how text is encoded."""

    bos_token: str | Token
    eos_token: str | Token
    eos_token_id: int | list[int]
    add_bos_token: bool
    added_tokens_decoder: dict[str, Token]
    """By id."""
    skerry_tokenizer: str


def hub_folder(name: str, revision: str | None) -> Path:
    """A Hub repository's tokenizer files. What the local cache knows of costs no request."""
    import huggingface_hub as hub

    folder = None
    for file in _ON_THE_HUB:
        path: object = hub.try_to_load_from_cache(name, file, revision=revision)
        if path is None:
            try:
                path = ModelSource(name, revision).file(file)
            except Unreachable:  # The cache has to do.
                if folder is None:
                    raise
        if isinstance(path, str | Path):
            folder = Path(path).parent
    if folder is None:
        raise FileNotFoundError("the repository has no tokenizer")
    return folder


def _merged(folder: Path, names: tuple[str, ...]) -> HfConfig:
    settings = {}
    for name in reversed(names):
        if (folder / name).exists():
            own = json.loads((folder / name).read_bytes())
            settings.update({key: value for key, value in own.items() if value is not None})
    return settings


def read_settings(folder: Path) -> TokenizerSettings:
    return cast(TokenizerSettings, _merged(folder, _SETTINGS))


def spelling(token: Any) -> Any:
    if isinstance(token, list):
        return [spelling(item) for item in token]
    return token["content"] if isinstance(token, dict) and "content" in token else token


def settings_to_keep(folder: Path) -> HfConfig:
    """What a saved tokenizer's `tokenizer_config.json` repeats."""
    settings = _merged(folder, ("tokenizer_config.json", "special_tokens_map.json"))
    return {key: spelling(value) for key, value in settings.items() if not key.endswith(("_file", *_NOT_KEPT))}


def read_templates(folder: Path) -> Templates:
    files = {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if (folder / TEMPLATE).exists():
        files["default"] = folder / TEMPLATE
    if files:
        return {name: read_text(path, "chat template") for name, path in files.items()}
    stored = _merged(folder, ("tokenizer_config.json", "chat_template.json")).get("chat_template") or {}
    if isinstance(stored, list):
        return {entry["name"]: entry["template"] for entry in stored}
    return {"default": stored} if isinstance(stored, str) else stored


def with_templates(settings: HfConfig, templates: Templates) -> HfConfig:
    """A `tokenizer_config.json` that has these."""
    if not templates:
        return settings
    named = [{"name": name, "template": template} for name, template in templates.items()]
    return settings | {"chat_template": templates["default"] if templates.keys() == {"default"} else named}
