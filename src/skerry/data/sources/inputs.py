"""From what `data.train` and `data.val` say to lists of files, and to the tokenizer that goes with them."""

import os
import sysconfig
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from skerry.config import Config
from skerry.config.data import SourceConfig
from skerry.config.model import ModelConfig
from skerry.data.chat.marking import Chat, templates_named
from skerry.data.files import File, format_of
from skerry.data.sources.folders import Role, data_in
from skerry.data.sources.listing import Listing, data_set, has_configs, listing_of
from skerry.data.sources.lookups import Lookups
from skerry.data.tokens.prepared import MANIFEST, PLAN, tokenizer_folder
from skerry.data.tokens.tokenizer import Tokenizer, load_tokenizer
from skerry.errors import InputError
from skerry.models.hub import HUB_ID, ModelSource, vocabulary_in
from skerry.models.registry import is_preset, model_spec, with_adapter_settings
from skerry.redaction import redacted
from skerry.storage.bucket import is_url
from skerry.text import printable

_NAMED = 5
"""The most files that a message names."""
TOKENISED = ("bin", "nanogpt", "zeroband", "megatron", "npy", "prepared")
STREAM_BYTES = 4e9
"""A source with more remote data than this is streamed, unless `data.stream` says."""
_MNIST = "https://ossci-datasets.s3.amazonaws.com/mnist"
# The formats that read each key. Set for a source that has none of them, the key would do nothing.
_READ_BY = {
    "text_column": ("json", "csv", "parquet", "arrow"),
    "columns": ("json", "csv", "parquet", "arrow"),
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
    left_out: list[str] = field(default_factory=list)

    @property
    def is_random(self) -> bool:
        return not self.files

    @cached_property
    def streamed(self) -> bool:
        if self.settings.stream is not None:
            return self.settings.stream
        return sum(file.size for file in self.remote) > STREAM_BYTES

    @cached_property
    def remote(self) -> list[File]:
        return [file for file in self.files if is_url(file.path)]


def _some(names: Sequence[str], root: str = "") -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return printable(redacted(", ".join(name.removeprefix(root) for name in names[:_NAMED]) + more))


def files_used(source: Source) -> str | None:
    """Which files a folder or a glob has given, and which it has not. None if there is nothing to tell."""
    if (len(source.files) < 2 and not source.left_out) or source.settings.path == "builtin":
        return None
    used = [file.path for file in source.files]
    root = os.path.dirname(os.path.commonprefix(used + source.left_out)) + "/"  # noqa: RUF071
    words = f"using {len(used):,} of {len(used) + len(source.left_out):,} files: {_some(used, root)}"
    return f"{words}; left out: {_some(source.left_out, root)}" if source.left_out else words


def _builtin(role: Role) -> list[File]:
    """The modules at the top of Python's standard library, with every twentieth held out."""
    paths = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("[a-z]*.py"))
    held_out = paths[10::20]
    chosen = held_out if role == "val" else [path for path in paths if path not in held_out]
    return [File(str(path), path.stat().st_size, "text") for path in chosen]


def _mnist(role: Role) -> str:
    """A local copy if there is one in a usual place, and else the URL."""
    for folder in ("mnist", "data/MNIST"):
        if os.path.isdir(folder):
            return folder
    split = "train" if role == "train" else "t10k"
    return f"{_MNIST}/{split}-images-idx3-ubyte.gz"


def _named(name: str, files: list[File]) -> list[File]:
    ending = f"/{name}"
    return [file for file in files if file.path.endswith(ending)]


def _listing(path: str, settings: SourceConfig, role: Role, retries: int, lookups: Lookups) -> Listing:
    listing = lookups.url(path, retries) if is_url(path) else listing_of(path, retries)
    folder = listing.folder
    if not listing.files and not folder and HUB_ID.fullmatch(path) and not format_of(path):
        return lookups.on_hub(path, settings, role, retries)
    if settings.revision:
        raise InputError(f"data.revision is for a Hub id, and {path} is none. Give it in that source's own table.")
    if folder and (settings.hf_config or has_configs(folder)):
        return data_set(folder, None, settings, role, retries)
    if not folder and (settings.hf_config or settings.split) and not _named(MANIFEST, listing.files):
        key = "hf_config" if settings.hf_config else "split"
        raise InputError(f"data.{key} is for a data set or a folder, and {path} is neither. Remove it.")
    return listing


def _chosen(path: str, listing: Listing, settings: SourceConfig, role: Role) -> tuple[list[File], list[str]]:
    """The files to read, with their formats, and the paths of those that are left out."""
    found = listing.files
    if manifests := [file._replace(format="prepared") for file in _named(MANIFEST, found)]:
        homes = tuple(file.path.removesuffix(MANIFEST) for file in manifests)
        return manifests, [file.path for file in found if not file.path.startswith(homes)]
    if listing.folder:
        if _named(PLAN, found):
            raise InputError(f"{path} is not prepared to the end. Run its `skerry prepare` command again.")
        found = data_in(found, listing.folder, settings, role)
    found = [file for file in found if not file.path.endswith(".idx")]
    if not found:
        raise InputError(f"data.{role} = {path!r} names no data file. Check the path, or set data.format.")
    usual = "json" if settings.format == "chat" else "text"
    given = settings.file_format
    files = [file._replace(format=given or usual) if given or not file.format else file for file in found]
    for file in files if settings.format == "chat" else []:
        if file.format not in _READ_BY["loss_on"]:
            raise InputError(
                f"data.format = 'chat' reads JSON, CSV, Parquet and Arrow, and {file.path} is none of them. "
                "Give the format in the tables of those sources that have conversations."
            )
    if len(files) == len(listing.files):
        return files, []
    used = {file.path for file in files}
    return files, [file.path for file in listing.files if file.path not in used and not file.path.endswith(".idx")]


_located: ContextVar[dict[str, Source]] = ContextVar("located")


@contextmanager
def listing_once() -> Iterator[None]:
    """For a job that looks at its data before it starts, and again when it does. A large folder takes a second."""
    token = _located.set({})
    try:
        yield
    finally:
        _located.reset(token)


def locate(settings: SourceConfig, role: Role, retries: int, lookups: Lookups) -> Source:
    """Lists a source's files, and reads none."""
    known = _located.get({})
    key = role + settings.model_dump_json()
    source = known.get(key) or _locate(settings, role, retries, lookups)
    if not source.remote:  # `lookups` sees to the others.
        known[key] = source
    return source


def _locate(settings: SourceConfig, role: Role, retries: int, lookups: Lookups) -> Source:
    paths = settings.paths
    name = settings.name or _some(paths)
    if paths == ["random"]:
        return Source(name, settings, [])
    files: list[File] = []
    left_out: list[str] = []
    for path in paths:
        if path == "builtin":
            files += _builtin(role)
            continue
        path = _mnist(role) if path == "mnist" else path
        listing = _listing(path, settings, role, retries, lookups)
        if listing.is_by_line and not settings.text_unit:
            settings = settings.model_copy(update={"text_unit": "line"})
        used, unused = _chosen(path, listing, settings, role)
        files += used
        left_out += unused
    return Source(name, settings, files, left_out)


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

    def __init__(self, config: Config, for_training: bool = True, lookups: Lookups | None = None) -> None:
        config = with_adapter_settings(config)
        data = config.data
        self.for_training = for_training
        self.lookups = lookups or Lookups()
        self.val = [locate(source, "val", data.retries, self.lookups) for source in data.sources("val")]
        self.train = self.val
        if for_training:
            self.train = [locate(source, "train", data.retries, self.lookups) for source in data.sources("train")]
            check_keys(self.train + self.val)
        self.tokenizer = self._tokenizer(config)
        if data.chat_template:
            if self.tokenizer is None:
                raise InputError("data.chat_template needs a tokenizer. Set data.tokenizer, or remove it.")
            self.tokenizer = self.tokenizer.with_templates(templates_named(data.chat_template))
        self.chat = Chat(self.tokenizer, data.chat_date) if self.tokenizer else None
        self.vocab_size = tokens_to_hold(config.model, self.tokenizer) if self.tokenizer else None

    def _tokenizer(self, config: Config) -> Tokenizer | None:
        """The one that the config names; else the prepared data's; else the model's, which for a preset is bytes."""
        if config.data.tokenizer:
            return load_tokenizer(config.data.tokenizer)

        files = [file for source in self.train + self.val for file in source.files]
        if not files:
            return None
        manifests = [file for file in files if file.format == "prepared"]
        if manifests:
            return load_tokenizer(tokenizer_folder(manifests[0], config.data.retries))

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
