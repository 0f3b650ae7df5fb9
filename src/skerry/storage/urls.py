"""Files at a URL. A bucket's go through `bucket`, and those of any other kind of URL through fsspec."""

import glob
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from skerry.errors import InputError
from skerry.redaction import HIDDEN
from skerry.storage.bucket import Bucket, Facts, is_bucket
from skerry.storage.retrying import retried

TIMEOUT = 60.0
"""Seconds with no progress."""
_VERSION_KEYS = ("ETag", "etag", "md5Hash", "blob_id", "LastModified", "mtime", "updated", "created")
"""What fsspec's file systems call a fact that changes with a file's content, best first."""


class Matches(NamedTuple):
    files: dict[str, Facts]
    """By URL."""
    folder: str | None = None
    """Its URL, if what was named is a folder."""


def without_query(path: str) -> tuple[str, str]:
    """A URL up to its query or fragment, and those. In a path or a bucket's key they are ordinary characters."""
    match = re.fullmatch(r"(https?://[^?#]*)(.*)", path, re.IGNORECASE)
    return (match[1], match[2]) if match else (path, "")


def filesystem_of(url: str) -> tuple[Any, str]:
    """fsspec's file system for a URL that is no bucket's, and the path in it."""
    import fsspec

    if f":{HIDDEN}@" in url or f"={HIDDEN}" in url:
        raise InputError(f"a run's folder keeps no password, so {url} lacks its own. Give that URL again.")
    scheme = url.partition("://")[0]
    if scheme in ("http", "https"):
        import aiohttp

        # Unless it is told, aiohttp gives a whole download five minutes, and ignores the proxy's variables.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=TIMEOUT, sock_read=TIMEOUT)
        return fsspec.filesystem(scheme, client_kwargs={"timeout": timeout, "trust_env": True}), url
    try:
        return fsspec.core.url_to_fs(url)
    except (ValueError, ImportError) as error:
        raise InputError(f"cannot use {url}: {str(error).rstrip('.')}.") from None


def _bucket_of(url: str) -> tuple[Bucket, str]:
    """And the key in it."""
    scheme, _, rest = url.partition("://")
    name, _, key = rest.partition("/")
    return Bucket(f"{scheme}://{name}", TIMEOUT), key


# ---- Listing


def matches(url: str) -> Matches:
    """Of a file, a folder or a glob. Raises FileNotFoundError if a file or a folder is not there."""
    return _matches_in_bucket(url) if is_bucket(url) else _matches_elsewhere(url)


def _matches_in_bucket(url: str) -> Matches:
    from fsspec.utils import glob_translate

    bucket, key = _bucket_of(url)
    folder = None
    if glob.has_magic(key):
        fixed = re.split(r"[*?[]", key)[0].rpartition("/")[0]
        found = {own: facts for own, facts in bucket.listing(fixed).items() if re.match(glob_translate(key), own)}
    elif key and not key.endswith("/") and (facts := bucket.facts(key)):
        found = {key: facts}
    elif found := bucket.listing(key.rstrip("/")):
        folder = url.rstrip("/")
    else:
        raise FileNotFoundError(url)
    return Matches({f"{bucket.where}/{own}": facts for own, facts in sorted(found.items())}, folder)


def _url_of(name: str, filesystem: Any, url: str, path: str) -> str:
    """Of an entry that was found under `url`, which fsspec calls `path`. It would forget the host, or the archive."""
    first, chained, rest = url.partition("::")
    scheme, _, after = first.partition("://")
    host, _, inside = after.partition("/")
    whole = filesystem.unstrip_protocol(name)
    if chained:
        return f"{scheme}://{name}::{rest}"
    if host in whole or scheme.startswith("http"):
        return whole
    root = path.rstrip("/").removesuffix(inside.rstrip("/"))
    return f"{scheme}://{host}/{name.removeprefix(root).lstrip('/')}"


def _matches_elsewhere(url: str) -> Matches:
    filesystem, path = filesystem_of(url)
    # In a web address only `*` makes a glob, and not within its query.
    is_glob = "*" in without_query(path)[0] if url.startswith("http") else glob.has_magic(path)
    folder = None
    if is_glob:
        entries = filesystem.glob(path, detail=True)
    else:
        entries = {path: filesystem.info(path)}
        if entries[path].get("mimetype") == "text/html" and entries[path]["url"].endswith("/"):
            raise InputError(f"{url} is a web page that lists a folder. Name its files, as in {url.rstrip('/')}/*.txt.")
        if entries[path]["type"] == "directory":
            entries = filesystem.find(path, detail=True)
            folder = _url_of(path, filesystem, url, path).partition("::")[0]
    files = {}
    for name, info in sorted(entries.items()):
        if info["type"] == "file":
            version = next((info[key] for key in _VERSION_KEYS if info.get(key)), "")
            files[_url_of(name, filesystem, url, path)] = Facts(info["size"] or 0, str(version))
    return Matches(files, folder)


def exists(url: str, retries: int) -> bool:
    if is_bucket(url):
        bucket, key = _bucket_of(url)
        return retried(lambda: bucket.facts(key), url, retries) is not None
    filesystem, path = filesystem_of(url)
    return retried(lambda: filesystem.exists(path), url, retries)


# ---- Downloading


def _chunks_from_web(url: str, start: int) -> tuple[int, Iterator[bytes]]:
    """And where they begin, since a server may ignore a range."""
    # A range counts the bytes as they are sent, so they must not be packed on the way.
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={start}-"} if start else {})
    # With no blocks and a size given, this is one plain request.
    remote = filesystem_of(url)[0].open(url, block_size=0, size=1, headers=headers)

    def chunks() -> Iterator[bytes]:
        with remote:
            yield from iter(lambda: remote.read(1 << 20), b"")

    return start if remote.r.status == 206 else 0, chunks()


def _fetch_rest(url: str, target: Path) -> None:
    with open(target, "ab") as file:
        start = max(0, file.tell() - 1)  # With the last byte again, as a server refuses a range that is empty.
        if is_bucket(url):
            bucket, key = _bucket_of(url)
            chunks = bucket.stream(key, start)
        else:
            start, chunks = _chunks_from_web(url, start)
        file.truncate(start)
        file.writelines(chunks)


def download(url: str, target: Path, retries: int) -> None:
    """From a bucket or a web server, it goes on from what `target` holds, with no time limit."""
    if not is_bucket(url) and not url.startswith(("http://", "https://")):
        filesystem, path = retried(lambda: filesystem_of(url), url, 0)
        retried(lambda: filesystem.get_file(path, str(target)), url, retries)
        return

    def fetch() -> bool:
        """False if it was cut off after getting further, which uses up no try."""
        before = target.stat().st_size if target.exists() else 0
        try:
            _fetch_rest(url, target)
        except Exception:
            if target.stat().st_size <= before:
                raise
            return False
        return True

    while not retried(fetch, url, retries):
        pass


# ---- Writing


class Filesystem:
    """A folder, or a URL that is no bucket's, with those methods of a `Bucket` that checkpoints need.

    Only calls that take a path as it is written are used: fsspec's `rm`, `mv` and `glob` read brackets as patterns.
    """

    def __init__(self, where: str) -> None:
        self._files, self._root = filesystem_of(where)

    def _path(self, key: str) -> str:
        return f"{self._root}/{key}"

    def _new_path(self, key: str) -> str:
        self._files.makedirs(self._path(key).rpartition("/")[0], exist_ok=True)
        return self._path(key)

    def sizes(self, prefix: str = "") -> dict[str, int]:
        self._files.invalidate_cache()
        with suppress(FileNotFoundError, NotADirectoryError):
            found = self._files.find(self._path(prefix), detail=True)
            return {path.removeprefix(self._path("")): info["size"] for path, info in found.items()}
        return {}

    def get(self, key: str, limit: int) -> bytes | None:
        self._files.invalidate_cache()
        with suppress(FileNotFoundError, NotADirectoryError):
            return self._files.cat_file(self._path(key))[:limit]
        return None

    def put(self, key: str, body: bytes) -> None:
        self._files.pipe_file(self._new_path(key), body)

    def upload(self, key: str, file: Path) -> None:
        self._files.put_file(str(file), self._new_path(key))

    def copy(self, key: str, to: str) -> None:
        self._files.cp_file(self._path(key), self._new_path(to))

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(FileNotFoundError):
                self._files.rm_file(self._path(key))
            for folder in Path(key).parents[:-1]:
                with suppress(Exception):  # It is not empty, and each library says so in its own way.
                    self._files.rmdir(self._path(folder.as_posix()))
