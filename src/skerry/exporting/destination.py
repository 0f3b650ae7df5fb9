"""Where an export goes: a folder, a bucket, or a repository on Hugging Face's Hub."""

import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

from skerry.cache import cache_dir
from skerry.errors import InputError, RunError, first_line
from skerry.models import peft
from skerry.models.hub import CARD, MODEL_FILES
from skerry.storage import bucket
from skerry.storage.retrying import retried
from skerry.storage.urls import TIMEOUT

log = logging.getLogger(__name__)

_REPOSITORY = re.compile(r"hf://(\w[\w.-]*/\w[\w.-]*)/?")
_RETRIES = 6
_CONFIGS = ("config.json", peft.CONFIG)
_OF_AN_EXPORT = (*MODEL_FILES, peft.CONFIG, "*.safetensors", "*.safetensors.index.json", "pytorch_model*")


def _files_in(folder: Path) -> dict[str, Path]:
    """With the config last, since that is what makes a place look like a model."""
    files = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    return {name: files[name] for name in sorted(files, key=lambda name: (name in _CONFIGS, name))}


def _is_of_an_export(name: str) -> bool:
    """Not so what a repository keeps in folders of its own, though a `*` would match those too."""
    return any(fnmatch(name, pattern) and name.count("/") == pattern.count("/") for pattern in _OF_AN_EXPORT)


@contextmanager
def _new_folder(out: Path) -> Iterator[Path]:
    """It appears whole, or not at all."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not empty. Choose a new folder for --out.")
    partial = out.resolve().with_name(f".{out.resolve().name}.{os.getpid()}")
    try:
        partial.mkdir(parents=True)
    except OSError as error:
        raise InputError(f"cannot write {out}: {error.strerror}. Choose another --out.") from None
    try:
        yield partial
        partial.rename(out)
    except OSError as error:
        raise RunError(f"cannot write {out}: {error.strerror}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


@contextmanager
def _staged() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="export-", dir=cache_dir()) as folder:
        try:
            yield Path(folder)
        except OSError as error:
            raise RunError(f"cannot write {folder}: {error.strerror}. Set SKERRY_CACHE to a disk with room.") from None


@contextmanager
def _in_bucket(url: str) -> Iterator[Path]:
    """An upload that was cut short has no config, and the same command replaces it."""
    objects = bucket.Bucket(url, TIMEOUT)
    there = retried(objects.sizes, url, _RETRIES, "write to")
    not_empty = InputError(f"{url} is not empty. Choose a new prefix for --out.")
    if there.keys() & set(_CONFIGS) or (there and CARD not in there):
        raise not_empty
    with _staged() as folder:
        yield folder
        files = _files_in(folder)
        sizes = {name: path.stat().st_size for name, path in files.items()}
        if not there.items() <= sizes.items():
            raise not_empty
        for name in dict.fromkeys([CARD, *files]):
            retried(partial(objects.upload, name, files[name]), url, _RETRIES, "write to")


@contextmanager
def _asking_the_hub(repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The client raises its own errors, its HTTP library's, and OSError.
        raise InputError(
            f"cannot write to {repository} on the Hub: {first_line(error)}. Check the name and the network, "
            "and set HF_TOKEN to an access token that may write there."
        ) from None


@contextmanager
def _on_the_hub(repository: str, is_public: bool) -> Iterator[Path]:
    """One commit, which takes the place of any earlier export. The repository's history keeps that."""
    import huggingface_hub as hub

    api = hub.HfApi()
    with _asking_the_hub(repository):
        api.create_repo(repository, private=not is_public, exist_ok=True)
        found = api.model_info(repository)
    if not found.private and not is_public:
        raise InputError(f"{repository} is a public repository. Give --public to publish there, or choose another.")
    if found.private and is_public:
        log.warning("%s is a private repository, and stays so. Its settings on the Hub can change that.", repository)
    with _staged() as folder:
        yield folder
        files = _files_in(folder)
        others = [own.rfilename for own in found.siblings or [] if own.rfilename not in files]
        stale = [name for name in others if _is_of_an_export(name)]
        with _asking_the_hub(repository):
            added = [hub.CommitOperationAdd(name, path) for name, path in files.items()]
            deleted = [hub.CommitOperationDelete(name) for name in stale]
            api.create_commit(repository, [*added, *deleted], commit_message="Export from Skerry")


def destination(out: str, is_public: bool) -> AbstractContextManager[Path]:
    """A folder to fill, whose files are at `out` once it is closed. What can be refused is, when it is opened."""
    if repository := _REPOSITORY.fullmatch(out):
        return _on_the_hub(repository[1], is_public)
    if is_public:
        raise InputError("--public is for --out hf://USER/NAME. Remove it.")
    if not out:
        raise InputError("--out is empty. Name a folder, a bucket's URL or hf://USER/NAME.")
    if folder := bucket.folder_of(out):
        return _new_folder(folder)
    if not bucket.is_bucket(out):
        raise InputError("--out takes a folder, an s3://, gs:// or az:// URL, or hf://USER/NAME.")
    return _in_bucket(out)
