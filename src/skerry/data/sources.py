"""From what `data.train` and `data.val` say to lists of files, and to the tokenizer that goes with them."""

import glob
import os
import re
import sysconfig
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from skerry.bucket import is_url
from skerry.config import Config
from skerry.config.data import SourceConfig
from skerry.config.model import ModelConfig
from skerry.data.chat.marking import Chat, templates_named
from skerry.data.files import File, filesystem_of, format_of, retried
from skerry.data.store import MANIFEST, tokenizer_folder
from skerry.data.tokenizer import Tokenizer, load_tokenizer
from skerry.errors import InputError
from skerry.models.hub import HUB_ID, vocabulary_in
from skerry.models.hub import Source as ModelSource
from skerry.models.registry import is_preset, model_spec, with_adapter_settings

Role = Literal["train", "val"]
TOKENISED = ("bin", "nanogpt", "zeroband", "megatron", "npy", "store")
_STREAM_BYTES = 4e9
"""A source with more remote data than this is streamed, unless `data.stream` says."""
_VERSION_KEYS = ("ETag", "etag", "e_tag", "md5Hash", "blob_id", "LastModified", "mtime", "updated", "created")
"""What remote stores call a fact that changes with a file's content, best first."""
_SPLITS = {
    "train": "train|training",
    "validation": "val|valid|validation|dev|eval",
    "test": "test|testing",
}
_NOT_DATA = re.compile(
    r"(readme|licen[sc]e|copying)(\.\w+)?|(state|dataset_(info|infos|dict)|(meta|meta_?data|manifest))\.json"
    r"|.*labels.*ubyte.*|.*\.idx",
    re.IGNORECASE,
)
_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist"
# The formats that read each key. Set for a source that has none of them, the key would do nothing.
_READ_BY = {
    "text_column": ("json", "csv", "parquet", "arrow"),
    "text_unit": ("text",),
    "loss_on": ("json", "csv", "parquet", "arrow"),
    "special_tokens": ("text", "json", "csv", "parquet", "arrow"),
    "encoding": ("text", "json", "csv"),
    "delimiter": ("csv",),
    "skip_broken": ("text", "json", "csv", "parquet", "arrow"),
    "max_document_chars": ("text", "json", "csv", "parquet", "arrow"),
    "token_bits": ("bin", "nanogpt", "zeroband"),
    "byte_order": ("bin", "nanogpt", "zeroband"),
    "eos_id": ("bin", "nanogpt", "zeroband", "megatron", "npy"),
}


@dataclass(frozen=True)
class Source:
    """`files` is empty for `random`."""

    name: str
    settings: SourceConfig
    files: list[File]

    @property
    def is_random(self) -> bool:
        return not self.files

    @property
    def streamed(self) -> bool:
        if self.settings.stream is not None:
            return self.settings.stream
        remote_bytes = sum(file.size for file in self.files if is_url(file.path))
        return remote_bytes > _STREAM_BYTES


class _Listing(NamedTuple):
    """What a path, glob or folder names."""

    files: list[File]
    """With their formats left empty."""
    folder: str | None
    """The folder, if it is one."""


def _listing(path: str, retries: int) -> _Listing:
    if is_url(path):
        return retried(lambda: _remote_listing(path), path, retries)
    return _local_listing(os.path.expanduser(path))


def _local_listing(path: str) -> _Listing:
    named = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    found = [name for name in named if not os.path.isdir(name)]
    for folder in set(named) - set(found):
        inside = glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)
        found += filter(os.path.isfile, inside)
    if not named and os.path.exists(path + ".idx"):  # Megatron names a data set by its prefix.
        found = glob.glob(glob.escape(path) + ".bin")
    for name in found:
        if not os.path.isfile(name):
            raise InputError(f"{name} is not a regular file. Data is read more than once, so save it first.")
    files = [File(name, os.path.getsize(name), format="") for name in sorted(set(found))]
    return _Listing(files, path if os.path.isdir(path) else None)


def _remote_listing(url: str) -> _Listing:
    try:
        filesystem, path = filesystem_of(url)
    except ValueError as error:
        raise InputError(f"cannot read {url}: {error}.") from None

    # In a web address a `?` starts a query, so only `*` makes it a glob.
    is_glob = "*" in path if url.startswith("http") else glob.has_magic(path)
    folder = None
    if is_glob:
        entries = filesystem.glob(path, detail=True)
    else:
        entries = {path: filesystem.info(path)}
        if entries[path]["type"] == "directory":
            entries = filesystem.find(path, detail=True)
            folder = filesystem.unstrip_protocol(path)

    files = []
    for name, info in sorted(entries.items()):
        if info["type"] == "file":
            version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
            files.append(File(filesystem.unstrip_protocol(name), info["size"] or 0, format="", version=str(version)))
    return _Listing(files, folder)


def _in_split(files: list[File], folder: str, split: str) -> list[File]:
    """The files whose paths within the folder have a word for the split. MNIST calls its test split `t10k`."""
    spellings = _SPLITS.get(split, re.escape(split))
    word = re.compile(rf"(?<![a-z])({spellings})(?![a-z])", re.IGNORECASE)
    return [file for file in files if word.search(file.path.removeprefix(folder).replace("t10k", "test"))]


def _data_files(files: list[File], settings: SourceConfig) -> list[File]:
    """Without what lies beside data: licences, metadata, labels, indexes, a tokenizer's files and unknown formats."""
    paths = [PurePosixPath(file.path) for file in files]
    tokenizer_folders = {path.parent for path in paths if path.name == "tokenizer_config.json"}
    kept = []
    for file, path in zip(files, paths, strict=True):
        has_format = settings.file_format or format_of(file.path)
        of_tokenizer = path.parent in tokenizer_folders and re.search("token|vocab|merges|config", path.name)
        if has_format and not of_tokenizer and not _NOT_DATA.fullmatch(path.name):
            kept.append(file)
    return kept


def _data_in(files: list[File], folder: str, settings: SourceConfig, role: Role) -> list[File]:
    """A folder's data files. Where their names tell splits apart, those of the right one."""
    files = _data_files(files, settings)
    if settings.split:
        if chosen := _in_split(files, folder, settings.split):
            return chosen
        there = [split for split in _SPLITS if _in_split(files, folder, split)]
        raise InputError(f"{folder} has no split {settings.split!r}. It has: {', '.join(there) or 'none'}.")
    held_out = _in_split(files, folder, "validation") or _in_split(files, folder, "test")
    if role == "val":
        return held_out or files
    if held_out:
        return _in_split(files, folder, "train") or files
    return files


def _data_set(name: str, settings: SourceConfig, role: Role, retries: int) -> tuple[list[File], SourceConfig]:
    """The files of a Hugging Face data set's split, as the `datasets` library resolves them."""
    import datasets

    try:
        builder = datasets.load_dataset_builder(name, settings.hf_config)
    except Exception as error:  # It raises a dozen kinds, among them its HTTP library's.
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(
            f"{name!r} is no file or folder here, and does not load as a Hugging Face data set: {reason}. "
            "Check the path; a private or gated data set needs HF_TOKEN."
        ) from None
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    usual = ["train"] if role == "train" else ["validation", "test"]
    wanted = [settings.split] if settings.split else usual
    split = next((split for split in wanted if split in splits), None)
    if split is None:
        key = "data.split" if role == "train" else "data.val_split"
        raise InputError(f"{name} has no split {wanted[0]!r}. Set {key} to one of: {', '.join(splits)}.")
    files = [file for url in splits[split] for file in _listing(str(url), retries).files]
    if builder.name == "text" and not settings.text_unit:
        settings = settings.model_copy(update={"text_unit": "line"})
    return files, settings


def _builtin(role: Role) -> list[File]:
    """The modules at the top of Python's standard library, with every twentieth held out."""
    paths = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("[a-z]*.py"))
    held_out = paths[10::20]
    chosen = held_out if role == "val" else [path for path in paths if path not in held_out]
    return [File(str(path), path.stat().st_size, "text") for path in chosen]


def _has_configs(folder: str) -> bool:
    """Whether a folder has a Hugging Face data set's card, which says which files make each split."""
    readme = Path(folder) / "README.md"
    return readme.is_file() and bool(re.match(rb"---\s.*?^configs:", readme.read_bytes(), re.S | re.M))


def _mnist(role: Role) -> str:
    """A local copy if there is one in a usual place, and else the URL."""
    for folder in ("mnist", "data/MNIST"):
        if os.path.isdir(folder):
            return folder
    split = "train" if role == "train" else "t10k"
    return f"{_MNIST}/{split}-images-idx3-ubyte.gz"


def _files_at(path: str, settings: SourceConfig, role: Role, retries: int) -> tuple[list[File], SourceConfig]:
    """One path's files with their formats, and the settings to read them with, which a data set may add to."""
    if path == "builtin":
        return _builtin(role), settings
    if path == "mnist":
        path = _mnist(role)
    found, folder = _listing(path, retries)

    manifests = [file for file in found if file.path.endswith("/" + MANIFEST)]
    if manifests:
        return [replace(file, format="store") for file in manifests], settings

    is_hub_id = not found and not folder and HUB_ID.fullmatch(path) and not format_of(path)
    is_data_set_folder = folder and (settings.hf_config or _has_configs(folder))
    if is_hub_id or is_data_set_folder:
        found, settings = _data_set(folder or path, settings, role, retries)
    elif folder:
        if any(file.path.endswith("/plan.json") for file in found):
            raise InputError(f"{path} is not prepared to the end. Run its `skerry prepare` command again.")
        found = _data_in(found, folder, settings, role)
    elif settings.hf_config or settings.split:
        key = "hf_config" if settings.hf_config else "split"
        raise InputError(f"data.{key} is for a data set or a folder, and {path} is neither. Remove it.")

    found = [file for file in found if not file.path.endswith(".idx")]
    if not found:
        raise InputError(f"data.{role} = {path!r} names no data file. Check the path, or set data.format.")
    usual = "json" if settings.format == "chat" else "text"
    files = [replace(file, format=settings.file_format or format_of(file.path) or usual) for file in found]
    for file in files:
        if settings.format == "chat" and file.format not in _READ_BY["loss_on"]:
            raise InputError(
                f"data.format = 'chat' reads JSON, CSV, Parquet and Arrow, and {file.path} is none of them. "
                "Give the format in the tables of those sources that have conversations."
            )
    return files, settings


def locate(settings: SourceConfig, role: Role, retries: int) -> Source:
    """Lists a source's files, and reads none."""
    paths = [settings.path] if isinstance(settings.path, str) else settings.path
    name = settings.name or ", ".join(paths)
    if paths == ["random"]:
        return Source(name, settings, [])
    files: list[File] = []
    for path in paths:
        found, settings = _files_at(path, settings, role, retries)
        files += found
    return Source(name, settings, files)


def check_keys(sources: list[Source]) -> None:
    """Refuses a reading key that no file of the sources that have it would read."""
    for key, formats in _READ_BY.items():
        having = [source for source in sources if getattr(source.settings, key) is not None]
        if having and not any(file.format in formats for source in having for file in source.files):
            raise InputError(f"data.{key} is for {', '.join(formats)} files, and {having[0].name} has none. Remove it.")
    for source in sources:
        if source.is_random and (source.settings.limit or source.settings.stream or source.settings.format):
            raise InputError("`random` data is endless and has no files. Remove data.limit, stream and format.")


def tokenizer_of_model(config: Config) -> Tokenizer:
    if config.lora.adapter:  # It may have come with added tokens, or with a template.
        with suppress(InputError):
            return load_tokenizer(config.lora.adapter)
    return load_tokenizer(config.model.name, config.model.revision)


def tokens_to_hold(model: ModelConfig, tokenizer: Tokenizer) -> int:
    """A model grows for tokens that have been added to its tokenizer, but not for spare ones that it came with."""
    if is_preset(model.name):
        return tokenizer.vocab_size
    rows = vocabulary_in(ModelSource(model.name, model.revision).config())
    if model.vocab_size or rows is None or tokenizer.vocab_size <= rows:
        return tokenizer.used_size
    try:
        own = load_tokenizer(model.name, model.revision)
    except InputError:
        return tokenizer.vocab_size
    if own.fingerprint == tokenizer.fingerprint:
        return tokenizer.used_size
    if model.pretrained and not tokenizer.extends(own):
        raise InputError(
            f"the tokenizer gives tokens other ids than {model.name}'s own does, so its weights would not fit them. "
            f"Use the model's own, with any tokens added; or set model.vocab_size = {tokenizer.vocab_size} to insist."
        )
    return tokenizer.vocab_size


class Inputs:
    """A run's sources and its tokenizer. Making this reads no data."""

    def __init__(self, config: Config, for_training: bool = True) -> None:
        config = with_adapter_settings(config)
        data = config.data
        self.for_training = for_training
        self.val = [locate(source, "val", data.retries) for source in data.sources("val")]
        self.train = self.val
        if for_training:
            self.train = [locate(source, "train", data.retries) for source in data.sources("train")]
            check_keys(self.train + self.val)
        self.tokenizer = self._tokenizer(config)
        if data.chat_template:
            if self.tokenizer is None:
                raise InputError("data.chat_template needs a tokenizer. Set data.tokenizer, or remove it.")
            self.tokenizer = self.tokenizer.with_templates(templates_named(data.chat_template))
        self.chat = Chat(self.tokenizer, data.chat_date) if self.tokenizer else None
        self.vocab_size = tokens_to_hold(config.model, self.tokenizer) if self.tokenizer else None

    def _tokenizer(self, config: Config) -> Tokenizer | None:
        """The one that the config names; else a prepared store's; else the model's, which for a preset is bytes."""
        if config.data.tokenizer:
            return load_tokenizer(config.data.tokenizer)

        files = [file for source in self.train + self.val for file in source.files]
        if not files:
            return None
        stores = [file for file in files if file.format == "store"]
        if stores:
            return load_tokenizer(tokenizer_folder(stores[0], config.data.retries))

        needed = any(file.format not in TOKENISED for file in files)
        if is_preset(config.model.name) or all(file.format == "mnist" for file in files):
            return load_tokenizer("bytes") if needed else None
        try:
            return tokenizer_of_model(config)
        except InputError:
            model_spec(config, None)  # If the model is at fault, its error says more.
            if needed:
                raise
            return None
