"""Objects in a bucket or a folder, through obstore. For any thread, and with no waiting to try again."""

import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

from skerry.errors import InputError, Unavailable
from skerry.storage.folders import make_folders

T = TypeVar("T")
_S3 = ("s3", "s3a")
_AZURE = ("az", "azure", "abfs", "abfss")
SCHEMES = (*_S3, "gs", *_AZURE)
SLOWEST_UPLOAD = 25_000
"""Bytes a second on one connection. obstore shows no progress, so an upload's timeout follows its size."""
_PART_BYTES = 1 << 24
_LARGEST_COPY = 5 * 10**9
"""S3 copies no larger object in one request."""
_LONGEST_READ = timedelta(days=1)
_NO_BUCKET = re.compile("NoSuchBucket|ContainerNotFound")
_CLOSED = re.compile("IncompleteMessage|ConnectionReset|BrokenPipe|UnexpectedEof|Canceled|ChannelClosed")
_REFUSAL = re.compile(r"^(400|40[1345]|501)|region|bucket$|Permission denied")
_PASSING = re.compile(r"\((RequestTimeout|IncompleteBody|BadDigest|PriorRequestNotComplete|Throttl|\w+LimitExceeded)")
"""S3's codes that come with a status of 400, though another try may work."""
_BETWEEN_RENEWALS = timedelta(seconds=2)
_STALE_CONNECTIONS = 8
"""MinIO hangs up after a lost race. Through a proxy, that shows only when the connection is used again."""
_CA_VARIABLES = ("AWS_CA_BUNDLE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
"""obstore reads SSL_CERT_FILE by itself."""


class Oversized(ValueError):
    pass


class Facts(NamedTuple):
    size: int
    version: str
    """It changes with the content."""


class Objects(Protocol):
    """What a run needs of its store. `Bucket` says what each method does."""

    where: str

    def get(self, key: str, limit: int) -> memoryview | None: ...

    def get_range(self, key: str, start: int, stop: int) -> memoryview | None: ...

    def put(self, key: str, body: bytes) -> None: ...

    def create(self, key: str, body: bytes) -> bool: ...

    def sizes(self, prefix: str = "") -> dict[str, int]: ...

    def delete(self, keys: Sequence[str]) -> None: ...


def is_url(where: str) -> bool:
    return "://" in where


def is_bucket(where: str) -> bool:
    return is_url(where) and where.partition("://")[0] in SCHEMES


def check_url(where: str) -> None:
    """Raises ValueError. Its message never repeats the URL, which may hold a credential."""
    if not is_url(where):
        return
    url = urlsplit(where)
    if url.password or url.query or url.fragment:
        raise ValueError("a store's URL is logged and saved, so it takes no password or query. Use the usual variables")
    if url.scheme not in (*SCHEMES, "file"):
        raise ValueError(
            "a store is a folder, or an s3://, gs:// or az:// URL. For R2 or MinIO, use s3:// and set AWS_ENDPOINT_URL"
        )
    if url.scheme != "file" and not url.netloc:
        raise ValueError("a store's URL names a bucket, as in s3://bucket/my-run")


def folder_of(where: str) -> Path | None:
    """None for a bucket."""
    path = where.removeprefix("file://")
    return None if is_url(path) else Path(path).expanduser()


def _s3_options(client: dict[str, Any]) -> dict[str, Any]:
    """obstore reads only variables. botocore knows the rest of what `aws` does: profiles, SSO and roles."""
    options: dict[str, Any] = {"config": {"disable_bulk_delete": True}}  # Not every server has it.
    settings = {}
    if "AWS_ACCESS_KEY_ID" not in os.environ or "AWS_PROFILE" in os.environ:
        import botocore.exceptions
        import botocore.session

        session = botocore.session.Session()
        try:
            settings = session.get_scoped_config()
            credentials = session.get_credentials()
        except botocore.exceptions.BotoCoreError as error:
            raise InputError(f"cannot find credentials for the store: {error}.") from None
        if credentials is None:
            raise InputError(
                "there are no credentials for the store. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or name a profile in AWS_PROFILE."
            )

        def provide() -> dict[str, Any]:
            now = credentials.get_frozen_credentials()
            # obstore asks again five minutes before this, and botocore renews ten minutes before the real expiry.
            expiry = datetime.now(UTC) + timedelta(minutes=9)
            keys = {"access_key_id": now.access_key, "secret_access_key": now.secret_key, "token": now.token}
            return keys | {"expires_at": expiry}

        options["credential_provider"] = provide

    def first(variables: Sequence[str], key: str) -> str | None:
        return next(filter(None, map(os.environ.get, variables)), settings.get(key))

    if region := first(["AWS_REGION", "AWS_DEFAULT_REGION"], "region"):
        options["config"]["region"] = region
    if endpoint := first(["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"], "endpoint_url"):
        options["config"]["endpoint"] = endpoint
        client["allow_http"] = endpoint.startswith("http://")
    if authority := settings.get("ca_bundle"):
        client["root_certificate"] = client.get("root_certificate", b"") + _certificates(authority)
    return options


def _certificates(path: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes() + b"\n"
    except OSError as error:
        raise InputError(f"cannot read the CA bundle {path}: {error.strerror}. Check the path.") from None


def _options_for(url: str) -> dict[str, Any]:
    """What obstore needs beside the URL and the variables that it reads."""
    client: dict[str, Any] = {}
    if authority := next(filter(None, map(os.environ.get, _CA_VARIABLES)), None):
        client["root_certificate"] = _certificates(authority)
    options = _s3_options(client) if urlsplit(url).scheme in _S3 else {}
    return options | {"client_options": client}


def _reason(error: Exception) -> str:
    """Without the query of a signed URL, or the body of an answer, which may quote a key."""
    text = str(error)
    if _NO_BUCKET.search(text):
        return "there is no such bucket"
    if status := re.search(r"status code: (\d{3}[\w ]*)", text):
        code = re.search(r"<Code>(\w+)</Code>", text)
        return f"{status[1].strip()} ({code[1]})" if code else status[1].strip()
    if "redirect without LOCATION" in text:
        return "the bucket is in another region, so set AWS_REGION"
    if cause := re.search(r"Connection ?refused|dns error|InvalidCertificate|TimedOut|timed out|Tunnel\w+", text, re.I):
        return f"no connection ({cause[0]})"
    return re.sub(r"\?\S*", "", text.partition("\n")[0])[:300]


def _request(action: Callable[[], T]) -> T:
    """Lets through FileNotFoundError, for a missing key, and FileExistsError."""
    from obstore import exceptions

    for connections_left in reversed(range(_STALE_CONNECTIONS)):
        try:
            return action()
        except (exceptions.AlreadyExistsError, exceptions.PreconditionError):
            raise FileExistsError from None
        except (FileNotFoundError, exceptions.NotFoundError) as error:
            if _NO_BUCKET.search(str(error)):
                raise Unavailable(_reason(error), denied=True) from None
            raise FileNotFoundError from None
        except (exceptions.BaseError, OSError, NotImplementedError) as error:
            if connections_left and _CLOSED.search(str(error)):
                continue
            reason = _reason(error)
            refusals = exceptions.PermissionDeniedError | exceptions.UnauthenticatedError | NotImplementedError
            is_refusal = isinstance(error, refusals) or _REFUSAL.search(reason)
            raise Unavailable(reason, denied=bool(is_refusal) and not _PASSING.search(reason)) from None
    raise AssertionError


def _facts(meta: dict[str, Any]) -> Facts:
    return Facts(meta["size"], meta["e_tag"] or "")


class Bucket:
    """Its methods raise Unavailable. It never asks about the bucket itself, so rights to the prefix are enough."""

    def __init__(self, where: str, timeout: float) -> None:
        """A request fails after `timeout` seconds with no progress."""
        try:
            check_url(where)
        except ValueError as error:
            raise InputError(f"{error}.") from None
        self.where = where
        self._timeout = timeout
        self._folder = folder_of(where)
        self._options = {} if self._folder else _options_for(where)
        self._clients: dict[float, Any] = {}
        self._renewed_at = datetime.now(UTC)

    def _request(self, action: Callable[[], T]) -> T:
        try:
            return _request(action)
        except Unavailable as error:
            if error.denied:
                self._read_credentials_again()
            raise

    def _read_credentials_again(self) -> None:
        """A file of them may have been renewed. While it is being rewritten, the old ones stay."""
        if self._folder or abs(datetime.now(UTC) - self._renewed_at) < _BETWEEN_RENEWALS:
            return
        self._renewed_at = datetime.now(UTC)
        with suppress(InputError):
            self._options = _options_for(self.where)
            self._clients = {}

    def _client(self, upload_bytes: int = 0) -> Any:
        """The read timeout runs during an upload too, so each size of upload has a client with its own."""
        doublings = round(math.log2(1 + upload_bytes / SLOWEST_UPLOAD / self._timeout))
        seconds = self._timeout * 2**doublings
        clients = self._clients  # Another thread may replace them.
        if seconds not in clients:
            clients[seconds] = self._open(timedelta(seconds=seconds))
        return clients[seconds]

    def _open(self, read_timeout: timedelta) -> Any:
        from obstore import exceptions, store

        if self._folder:
            if not self._folder.is_dir():
                raise FileNotFoundError
            return store.LocalStore(self._folder, automatic_cleanup=True)
        client = self._options["client_options"] | {"timeout": _LONGEST_READ, "read_timeout": read_timeout}
        options: Any = self._options | {"client_options": client, "retry_config": {"max_retries": 0}}
        try:
            return store.from_url(self.where.rstrip("/"), **options)
        except (exceptions.BaseError, ValueError) as error:
            raise InputError(f"cannot open the store {self.where}: {_reason(error)}.") from None

    def _refresh(self, key: str) -> None:
        """NFS remembers for a minute that a file is missing, unless its folder is opened again."""
        if self._folder:
            for parent in reversed(Path(key).parents):
                os.close(os.open(self._folder / parent, os.O_RDONLY))

    def get(self, key: str, limit: int) -> memoryview | None:
        """None if there is no such object. Raises Oversized before it reads more than `limit` bytes."""

        def read() -> memoryview:
            self._refresh(key)
            found = self._client().get(key)
            if found.meta["size"] > limit:
                raise Oversized(f"it has {found.meta['size']:,} bytes, and may have {limit:,}")
            return memoryview(found.bytes())

        return self._unless_missing(key, read)

    def _unless_missing(self, key: str, read: Callable[[], T]) -> T | None:
        try:
            return _request(read)
        except FileNotFoundError:
            return None
        except Unavailable as error:
            # S3 denies a missing key to one who may not list the whole bucket.
            if error.denied and not self._folder and not self._is_listed(key):
                return None
            raise

    def _is_listed(self, key: str) -> bool:
        before_last = chr(ord(key[-1]) - 1).replace("/", ".")  # A slash there could make an empty folder's name.
        folder = key.rpartition("/")[0] or None

        def first_from_key_on() -> str | None:
            listing = self._client().list(folder, offset=f"{key[:-1]}{before_last}~", chunk_size=1)
            return next((own["path"] for own in chain.from_iterable(listing) if own["path"] >= key), None)

        return self._request(first_from_key_on) == key

    def get_range(self, key: str, start: int, stop: int) -> memoryview | None:
        """Shorter, if the object is."""

        def read() -> memoryview:
            self._refresh(key)
            return memoryview(self._client().get_range(key, start=start, end=stop))

        try:
            return self._unless_missing(key, read)
        except Unavailable as error:
            if re.search(r"^416|[Rr]ange", str(error)):
                return memoryview(b"")
            raise

    def _put(self, key: str, body: bytes, mode: str) -> bool:
        def write() -> None:
            if self._folder:
                make_folders(self._folder, key)
            self._client(len(body)).put(key, body, mode=mode, use_multipart=False)
            if self._folder:  # obstore does not sync, and a record that a power cut has emptied would end the run.
                with suppress(FileNotFoundError), open(self._folder / key, "rb") as file:
                    os.fsync(file.fileno())

        try:
            self._request(write)
        except FileExistsError:
            return False
        except FileNotFoundError:
            raise Unavailable("there is no such bucket or folder", denied=True) from None
        return True

    def put(self, key: str, body: bytes) -> None:
        if not self._put(key, body, "overwrite"):
            raise Unavailable("another request is writing the same key")

    def create(self, key: str, body: bytes) -> bool:
        """False if the key is taken. S3 also says so while a rival's request is under way, and that may yet fail."""
        return self._put(key, body, "create")

    def upload(self, key: str, file: Path) -> None:
        """Of any size, in parts."""
        self._request(lambda: self._client(4 * _PART_BYTES).put(key, file, chunk_size=_PART_BYTES, max_concurrency=4))

    def stream(self, key: str, start: int = 0) -> Iterator[bytes]:
        """An object of any size, from a byte on. Raises FileNotFoundError if there is none."""
        found = self._request(lambda: self._client().get(key, options={"range": {"offset": start}} if start else {}))
        chunks = found.stream(min_chunk_size=1 << 16)
        try:
            yield from chunks
        except Exception as error:  # obstore's own, or OSError.
            raise Unavailable(_reason(error)) from None

    def copy(self, key: str, to: str) -> None:
        from obstore import open_writer

        size = facts.size if (facts := self.facts(key)) else 0

        def through_this_host() -> None:
            with open_writer(self._client(4 * _PART_BYTES), to, buffer_size=_PART_BYTES, max_concurrency=4) as writer:
                for chunk in self.stream(key):
                    writer.write(chunk)

        self._request(through_this_host if size > _LARGEST_COPY else lambda: self._client(size).copy(key, to))

    def facts(self, key: str) -> Facts | None:
        return self._unless_missing(key, lambda: _facts(self._client().head(key)))

    def listing(self, prefix: str = "") -> dict[str, Facts]:
        """The objects under a prefix, by key."""
        with suppress(FileNotFoundError):
            return {
                own["path"]: _facts(own) for own in self._request(lambda: self._client().list(prefix or None).collect())
            }
        return {}

    def sizes(self, prefix: str = "") -> dict[str, int]:
        return {key: facts.size for key, facts in self.listing(prefix).items()}

    def delete(self, keys: Sequence[str]) -> None:
        """Those that have gone already are no error."""
        for key in keys:
            with suppress(FileNotFoundError):
                self._request(lambda: self._client().delete(key))  # noqa: B023
