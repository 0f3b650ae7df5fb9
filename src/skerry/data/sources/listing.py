"""What a path, a glob, a URL or a data set names. Nothing here reads a file."""

import glob
import os
import re
import stat
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple, TypeVar

from skerry.cache import version_of
from skerry.config.data import SourceConfig
from skerry.data.files import File, format_of
from skerry.data.sources.folders import Role, chosen_split
from skerry.data.tokens.prepared import MANIFEST
from skerry.errors import InputError, RunError
from skerry.storage.bucket import is_url
from skerry.storage.retrying import is_busy, retried, retrying
from skerry.storage.urls import exists, matches
from skerry.text import printable

T = TypeVar("T")
_MANY_FILES = 10_000


class Listing(NamedTuple):
    files: list[File]
    """With the formats that their names give, or none."""
    folder: str | None = None
    """The folder, if it is one."""
    is_by_line: bool = False
    """Whether it is a data set of plain text, which has a document on each line."""


def _may_be_a_web_folder(url: str) -> bool:
    return bool(re.fullmatch(r"https?://[^?#*]+", url)) and not format_of(url)


def listing_of(path: str, retries: int) -> Listing:
    if is_url(path):
        manifest = f"{path.rstrip('/')}/{MANIFEST}"
        if _may_be_a_web_folder(path) and exists(manifest, retries):  # A web server cannot list a folder.
            path = manifest
        files, folder = retried(lambda: matches(path), path, retries)
        return Listing(
            [File(url, size, format_of(url) or "", version) for url, (size, version) in files.items()], folder
        )
    return _local(os.path.expanduser(path))


def _within(folder: str) -> Iterator[File]:
    """Without hidden files, as a glob."""
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if entry.is_file():
                yield _file(entry.path, entry.stat())
            elif entry.is_dir():
                yield from _within(entry.path)


def _file(path: str, status: os.stat_result) -> File:
    return File(path, status.st_size, format_of(path) or "", version_of(status))


def _local(path: str) -> Listing:
    named = [path] if os.path.exists(path) else glob.glob(path, recursive=True)
    if not named and os.path.exists(path + ".idx"):  # Megatron names a data set by its prefix.
        named = glob.glob(glob.escape(path) + ".bin")
    found: dict[str, File] = {}
    try:
        for name in named:
            status = os.stat(name)
            if stat.S_ISDIR(status.st_mode):
                for file in _within(name):
                    found[file.path] = file
                    if len(found) == _MANY_FILES:
                        print(f"listing the files of {printable(path)}", file=sys.stderr, flush=True)
            elif stat.S_ISREG(status.st_mode):
                found[name] = _file(name, status)
            else:
                raise InputError(f"{name} is not a regular file. Data is read more than once, so save it first.")
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}. Check the path.") from None
    return Listing([found[name] for name in sorted(found)], path if os.path.isdir(path) else None)


def has_configs(folder: str) -> bool:
    """Whether a folder has a Hugging Face data set's card, which says which files make each split."""
    with suppress(OSError), open(os.path.join(folder, "README.md"), "rb") as card:
        return bool(re.match(rb"---\s.*?^configs:", card.read(), re.S | re.M))
    return False


def _asked(action: Callable[[], T], name: str, retries: int) -> T:
    try:
        return retrying(action, name, retries, is_busy)
    except RunError:
        raise
    except Exception as error:  # There are a dozen kinds, among them the HTTP library's.
        reason = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(
            f"{name!r} is no file or folder here, and does not load as a Hugging Face data set: {reason}. "
            "Check the path; a private or gated data set needs HF_TOKEN."
        ) from None


def commit_of(name: str, revision: str | None, retries: int) -> str:
    import huggingface_hub as hub

    return str(_asked(lambda: hub.dataset_info(name, revision=revision), name, retries).sha)


def data_set(name: str, commit: str | None, settings: SourceConfig, role: Role, retries: int) -> Listing:
    """The files of a Hugging Face data set's split, as the `datasets` library resolves them."""
    import datasets

    builder = _asked(lambda: datasets.load_dataset_builder(name, settings.hf_config, revision=commit), name, retries)
    splits = {str(split): urls for split, urls in builder.config.data_files.items()}
    urls = splits[chosen_split(list(splits), name, settings, role)]
    files = [file for url in urls for file in listing_of(str(url), retries).files]
    return Listing(files, is_by_line=builder.name == "text")
