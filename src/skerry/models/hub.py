"""A Hugging Face model's files, in a folder or on the Hub."""

import functools
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from skerry.errors import InputError, RunError, first_line
from skerry.storage.retrying import is_busy, retrying

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
"""The shape of a repository's name on Hugging Face's Hub."""
COMMIT = re.compile(r"[0-9a-f]{40}")
_RETRIES = 6
HfConfig = dict[str, Any]
"""JSON whose keys Hugging Face defines: a `config.json`, a part of one, or an index of weights."""


# Each form of weights has one file, or an index of several. An earlier form is preferred.
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
CARD = "README.md"
MODEL_FILES = (
    *("config.json", "generation_config.json", "*processor_config.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "tekken.json", "*.tiktoken", "*.model", "*.spm", "tokenizer.model.*"),
    *("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja"),
)
"""Beside its weights and its code. A model's folder may hold anything else too, such as private data."""
_LEGAL_FILES = ("LICEN[CS]E*", "NOTICE*", "USE_POLICY*", "Notice*", "Licen[cs]e*")


class Unreachable(InputError):
    """The Hub gave no answer, so the file may well be there."""


def vocabulary_in(settings: HfConfig) -> int | None:
    return (settings.get("text_config") or settings).get("vocab_size")


def _hub_error(name: str, what: str, error: Exception) -> InputError:
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        return InputError(
            f"{name} is gated. Accept its terms on its Hub page, then set HF_TOKEN to an access "
            "token of that account: `export HF_TOKEN=...`."
        )
    return Unreachable(
        f"cannot get {what} of {name!r} from the Hub: {first_line(error)}. "
        "Check the name and the network; a private or gated model needs HF_TOKEN."
    )


@functools.cache
def _download(name: str, revision: str | None, file: str) -> Path | None:
    import huggingface_hub as hub
    from huggingface_hub.errors import RemoteEntryNotFoundError

    # What the cache knows of a commit stays true, even that it has no such file.
    if COMMIT.fullmatch(revision or "") and (known := hub.try_to_load_from_cache(name, file, revision=revision)):
        return Path(known) if isinstance(known, str) else None
    try:
        return Path(retrying(lambda: hub.hf_hub_download(name, file, revision=revision), name, _RETRIES, is_busy))
    except RemoteEntryNotFoundError:
        return None
    except RunError:
        raise
    except Exception as error:  # The client raises its own errors, its HTTP library's, and OSError.
        raise _hub_error(name, file, error) from None


@dataclass(frozen=True)
class ModelSource:
    """`name` is a folder or a Hub id."""

    name: str
    revision: str | None = None

    @property
    def folder(self) -> Path | None:
        """None for a model on the Hub."""
        folder = Path(self.name).expanduser()
        return folder if folder.is_dir() else None

    def file(self, file: str) -> Path | None:
        """One of the model's files, downloaded if need be; None if it has no such file."""
        folder = self.folder
        if folder is None:
            return _download(self.name, self.revision, file)
        if self.revision:
            raise InputError(f"model.revision is for Hub models, and {folder} is a folder. Remove it.")
        return folder / file if (folder / file).is_file() else None

    def json(self, file: str) -> HfConfig | None:
        path = self.file(file)
        if path is None:
            return None
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise InputError(f"{path} is not a JSON object: {error}.") from None

    def config(self) -> HfConfig:
        settings = self.json("config.json")
        if not settings or "model_type" not in settings:
            raise InputError(
                f"{self.name} has no config.json with a model_type. Name a transformers model; "
                "`skerry export` makes one from a run."
            )
        return settings

    def pinned(self) -> "ModelSource":
        """The same files from any working directory, and after any later commit."""
        if folder := self.folder:
            return ModelSource(str(folder.resolve()))
        config = self.file("config.json")
        # The cache's folders are named by their commits.
        return ModelSource(self.name, config.parent.name if config else self.revision)

    def weight_files(self) -> list[Path]:
        # With no network, the cache may have the weights in a later form than the first that is asked for.
        failure = None
        for name in (f"{file}{ending}" for file in _WEIGHT_FILES for ending in ("", ".index.json")):
            try:
                path = self.file(name)
            except Unreachable as error:
                failure = failure or error
                continue
            if path:
                return self._shards(name) if name.endswith(".json") else [path]
        raise failure or InputError(
            f"{self.name} has no weights: there is no {' or '.join(_WEIGHT_FILES)}. "
            "Set model.pretrained = false to train from its config alone."
        )

    def weight_keys(self) -> set[str]:
        """Of its safetensors files. If they have an index, none of them is downloaded."""
        from safetensors import SafetensorError, safe_open

        if index := self.json(f"{_WEIGHT_FILES[0]}.index.json"):
            return set(index.get("weight_map", {}))
        if path := self.file(_WEIGHT_FILES[0]):
            with suppress(SafetensorError), safe_open(path, "np") as file:  # Loading it will say what is wrong.
                return set(file.keys())
        return set()

    def _shards(self, index: str) -> list[Path]:
        paths = []
        for name in sorted(set((self.json(index) or {}).get("weight_map", {}).values())):
            path = self.file(name)
            if path is None:
                raise InputError(f"{self.name} lacks {name}, which its {index} names. Download it again.")
            paths.append(path)
        return paths

    def side_files(self) -> dict[str, Path]:
        """Its own files but for the weights, by their paths within its folder. Its card is among them."""
        patterns = [*MODEL_FILES, *_LEGAL_FILES, CARD]
        folder = self.folder
        if folder is None:
            import huggingface_hub as hub
            from huggingface_hub.utils import disable_progress_bars

            try:
                with disable_progress_bars():  # It would show one even for files that are in the cache.
                    folder = Path(
                        hub.snapshot_download(self.name, revision=self.revision, allow_patterns=[*patterns, "*.py"])
                    )
            except Exception as error:
                raise _hub_error(self.name, "the files", error) from None
        paths = [path for pattern in patterns for path in sorted(folder.glob(pattern)) if path.is_file()]
        paths += _code_named_in([path for path in paths if path.name.endswith("config.json")])
        return {path.relative_to(folder).as_posix(): path for path in paths}


def _classes_in(config: Path) -> list[Any]:
    """An older tokenizer's config has a list in the place of the map."""
    auto_map = (ModelSource(str(config.parent)).json(config.name) or {}).get("auto_map") or []
    return list(auto_map.values() if isinstance(auto_map, dict) else auto_map)


def _code_named_in(configs: list[Path]) -> list[Path]:
    """The modules of their `auto_map`s, and those that these import."""
    modules = set()
    for config in configs:
        for named in _classes_in(config):
            places = filter(None, named if isinstance(named, list) else [named])
            modules |= {config.with_name(f"{Path(place).name.partition('.')[0]}.py") for place in places}
    found = [module for module in sorted(modules) if module.is_file()]
    if found:
        from transformers.dynamic_module_utils import get_relative_import_files

        found += [Path(imported) for module in found for imported in get_relative_import_files(module)]
    return found
