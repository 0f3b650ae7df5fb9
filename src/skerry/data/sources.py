"""From what `data.train` and `data.val` say to lists of files, and to the tokenizer that goes with them."""

import glob
import os
import re
import sysconfig
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Literal

from skerry.config import Config
from skerry.config.data import SourceConfig
from skerry.data.files import File, format_of, is_remote, retried
from skerry.data.tokenizer import Tokenizer, load_tokenizer
from skerry.errors import InputError
from skerry.models.native.presets import preset_name

Role = Literal["train", "val"]
MANIFEST = "store.json"
TOKENISED = ("bin", "nanogpt", "zeroband", "megatron", "npy", "store")
_STREAM_BYTES = 4e9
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
    def streamed(self) -> bool:
        remote = sum(file.size for file in self.files if is_remote(file.path))
        return remote > _STREAM_BYTES if self.settings.stream is None else self.settings.stream


def _listing(path: str, retries: int) -> tuple[list[File], str | None]:
    """The files that a path, glob or folder names, and the folder if it is one. Formats are left empty."""
    if not is_remote(path):
        path = os.path.expanduser(path)
        named = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
        found = [name for name in named if not os.path.isdir(name)]
        for folder in set(named) - set(found):
            found += filter(os.path.isfile, glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True))
        if not named and os.path.exists(path + ".idx"):  # Megatron names a data set by its prefix.
            found = glob.glob(glob.escape(path) + ".bin")
        for name in found:
            if not os.path.isfile(name):
                raise InputError(f"{name} is not a regular file. Data is read more than once, so save it first.")
        files = [File(name, os.path.getsize(name), "") for name in sorted(set(found))]
        return files, path if os.path.isdir(path) else None

    def ask() -> tuple[list[File], str | None]:
        import fsspec

        try:
            filesystem, inner = fsspec.core.url_to_fs(path)
        except ValueError as error:
            raise InputError(f"cannot read {path}: {error}.") from None
        web = path.startswith("http")
        if glob.has_magic(inner) and not (web and "*" not in inner):
            entries, folder = filesystem.glob(inner, detail=True), None
        elif (info := filesystem.info(inner))["type"] == "directory":
            entries, folder = filesystem.find(inner, detail=True), filesystem.unstrip_protocol(inner)
        else:
            entries, folder = {inner: info}, None
        keys = ("ETag", "etag", "md5Hash", "blob_id", "LastModified", "mtime", "updated", "created")
        return [
            File(
                filesystem.unstrip_protocol(name),
                info["size"] or 0,
                "",
                str(next(filter(None, map(info.get, keys)), "")),
            )
            for name, info in sorted(entries.items())
            if info["type"] == "file"
        ], folder

    return retried(ask, path, retries)


def _in_split(files: list[File], folder: str, split: str) -> list[File]:
    words = re.compile(rf"(?<![a-z])({_SPLITS.get(split, re.escape(split))})(?![a-z])", re.IGNORECASE)
    return [f for f in files if words.search(f.path.removeprefix(folder).replace("t10k", "test"))]


def _data_in(files: list[File], folder: str, settings: SourceConfig, role: Role) -> list[File]:
    """A folder's data files. Where their names tell splits apart, those of the right one."""
    paths = [PurePosixPath(file.path) for file in files]
    tokenizers = {path.parent for path in paths if path.name == "tokenizer_config.json"}
    files = [
        file
        for file, path in zip(files, paths, strict=True)
        if (settings.format or format_of(file.path))
        and not _NOT_DATA.fullmatch(path.name)
        and not (path.parent in tokenizers and re.search("token|vocab|merges|config", path.name))
    ]
    if settings.split:
        if chosen := _in_split(files, folder, settings.split):
            return chosen
        there = [split for split in _SPLITS if _in_split(files, folder, split)]
        raise InputError(f"{folder} has no split {settings.split!r}. It has: {', '.join(there) or 'none'}.")
    held_out = _in_split(files, folder, "validation") or _in_split(files, folder, "test")
    if role == "val":
        return held_out or files
    return (held_out and _in_split(files, folder, "train")) or files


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
    wanted = [settings.split] if settings.split else ["train"] if role == "train" else ["validation", "test"]
    split = next((split for split in wanted if split in splits), None)
    if split is None:
        key = "data.split" if role == "train" else "data.val_split"
        raise InputError(f"{name} has no split {wanted[0]!r}. Set {key} to one of: {', '.join(splits)}.")
    files = [file for url in splits[split] for file in _listing(str(url), retries)[0]]
    if builder.name == "text" and not settings.text_unit:
        settings = settings.model_copy(update={"text_unit": "line"})
    return files, settings


def _builtin(role: Role) -> list[File]:
    """The modules at the top of Python's standard library, with every twentieth held out."""
    paths = sorted(Path(sysconfig.get_paths()["stdlib"]).glob("[a-z]*.py"))
    chosen = [path for number, path in enumerate(paths) if (number % 20 == 10) == (role == "val")]
    return [File(str(path), path.stat().st_size, "text") for path in chosen]


def _has_configs(folder: str) -> bool:
    readme = Path(folder) / "README.md"
    return readme.is_file() and bool(re.match(rb"---\s.*?^configs:", readme.read_bytes(), re.S | re.M))


def locate(settings: SourceConfig, role: Role, retries: int) -> Source:
    paths = [settings.path] if isinstance(settings.path, str) else settings.path
    name = settings.name or ", ".join(paths)
    if paths == ["random"]:
        return Source(name, settings, [])
    files: list[File] = []
    for path in paths:
        if path == "builtin":
            files += _builtin(role)
            continue
        if path == "mnist":
            remote = f"{_MNIST}/{'train' if role == 'train' else 't10k'}-images-idx3-ubyte.gz"
            path = next(filter(os.path.isdir, ("mnist", "data/MNIST")), remote)
        found, folder = _listing(path, retries)
        hub_id = not found and not folder and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", path) and not format_of(path)
        if store := [file for file in found if file.path.endswith("/" + MANIFEST)]:
            files += [replace(file, format="store") for file in store]
            continue
        if hub_id or (folder and (settings.hf_config or _has_configs(folder))):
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
        files += [replace(file, format=settings.format or format_of(file.path) or "text") for file in found]
    return Source(name, settings, files)


def check_keys(sources: list[Source]) -> None:
    """Refuses a reading key that no file of the sources that have it would read."""
    for key, formats in _READ_BY.items():
        having = [source for source in sources if getattr(source.settings, key) is not None]
        if having and not any(file.format in formats for source in having for file in source.files):
            raise InputError(f"data.{key} is for {', '.join(formats)} files, and {having[0].name} has none. Remove it.")
    for source in sources:
        if not source.files and (source.settings.limit or source.settings.stream or source.settings.format):
            raise InputError("`random` data is endless and has no files. Remove data.limit, stream and format.")


class Inputs:
    """A run's sources and its tokenizer. Making this reads no data."""

    def __init__(self, config: Config, for_training: bool = True) -> None:
        data = config.data
        self.val = [locate(source, "val", data.retries) for source in data.sources("val")]
        self.train = self.val
        if for_training:
            self.train = [locate(source, "train", data.retries) for source in data.sources("train")]
            check_keys(self.train + self.val)
        self.tokenizer = self._tokenizer(config)
        self.vocab_size = self.tokenizer.vocab_size if self.tokenizer else None

    def _tokenizer(self, config: Config) -> Tokenizer | None:
        from skerry.data.store import tokenizer_folder

        files = [file for source in self.train + self.val for file in source.files]
        stores = [file for file in files if file.format == "store"]
        needed = any(file.format not in TOKENISED for file in files)
        if config.data.tokenizer:
            return load_tokenizer(config.data.tokenizer)
        if stores:
            return load_tokenizer(tokenizer_folder(stores[0], config.data.retries))
        if preset_name(config.model.name) or (files and all(file.format == "mnist" for file in files)):
            return load_tokenizer("bytes") if needed else None
        try:
            return load_tokenizer(config.model.name, config.model.revision) if files else None
        except InputError:
            from skerry.models.registry import model_spec

            model_spec(config, None)  # If the model is at fault, its error says more.
            if needed:
                raise
            return None
