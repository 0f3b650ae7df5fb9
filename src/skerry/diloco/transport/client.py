"""The objects of a coordinator or of another island, as `server.py` serves them."""

import io
import ipaddress
import json
import socket
import ssl
from collections.abc import Sequence
from urllib.parse import urlencode

import urllib3

from skerry.config.diloco import split_address
from skerry.diloco.transport.secret import VARIABLE, Credentials
from skerry.errors import Unavailable
from skerry.storage.bucket import SLOWEST_UPLOAD, Oversized

_CONNECTIONS = 32
"""The most that stay open."""
_BUFFERED_BYTES = 1 << 22
"""At most this much of an upload is still on its way when the system has taken all of it."""
_TEXT_LIMIT = 1 << 26


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(socket.getaddrinfo(host, None)[0][4][0]).is_loopback
    except (OSError, ValueError):
        return False


def _reason(error: BaseException) -> str:
    while cause := error.__cause__ or error.__context__:
        error = cause
    return f"no connection ({getattr(error, 'strerror', None) or error})"


class Client:
    """A `bucket.Objects`, for any thread."""

    def __init__(self, address: str, credentials: Credentials | None, timeout: float) -> None:
        """A request fails after `timeout` seconds with no progress."""
        self.where = address
        self._host, self._port = split_address(address)
        self._credentials = credentials
        self._timeout = timeout
        self._pool: urllib3.HTTPConnectionPool | None = None

    def _connect(self) -> urllib3.HTTPConnectionPool:
        """A handshake shows whether the server has a secret, and whether that is this one."""
        credentials = self._credentials
        context = credentials.tls(is_server=False) if credentials else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname = False
        try:
            with socket.create_connection((self._host, self._port), self._timeout) as connection:
                context.wrap_socket(connection).close()
        except ssl.SSLCertVerificationError:
            reason = f"it has another {VARIABLE}" if credentials else f"it has a secret, and {VARIABLE} is not set here"
            raise Unavailable(reason, denied=True) from None
        except ssl.SSLError as error:
            if error.reason not in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):  # Those two mean plain HTTP.
                raise
            if credentials and not is_loopback(self._host):  # Anyone on the way could pose as such a server.
                raise Unavailable(f"it was started without the {VARIABLE} that is set here", denied=True) from None
            return urllib3.HTTPConnectionPool(self._host, self._port, maxsize=_CONNECTIONS)
        return urllib3.HTTPSConnectionPool(
            self._host, self._port, maxsize=_CONNECTIONS, ssl_context=context, assert_hostname=False
        )

    def _request(
        self, method: str, path: str, limit: int = 0, body: bytes = b"", headers: dict[str, str] | None = None
    ) -> bytes | None:
        """None for a key that is missing, or taken."""
        try:
            pool = self._pool = self._pool or self._connect()
            answer = pool.urlopen(
                method,
                path,
                io.BytesIO(body),  # The timeout is then for each block, and not for the whole.
                {"Content-Length": str(len(body)), **(headers or {})},
                retries=False,
                timeout=self._timeout + min(len(body), _BUFFERED_BYTES) / SLOWEST_UPLOAD,
                preload_content=False,
            )
            with answer:
                allowed = limit if answer.status == 200 else _TEXT_LIMIT
                content = answer.read(allowed + 1)
        except (OSError, urllib3.exceptions.HTTPError) as error:
            self._pool = None  # It may come back with another secret, or none.
            raise Unavailable(_reason(error)) from None

        if len(content) > allowed:
            raise Oversized(f"it has more than {limit:,} bytes")
        if answer.status == 200:
            return content
        if answer.status in (404, 412):
            return None
        text = content[:300].decode(errors="replace")
        if answer.status == 413:
            raise Oversized(text)
        raise Unavailable(f"{answer.status} ({text})", denied=answer.status == 403)

    def _json(self, path: str) -> dict:
        try:
            return dict(json.loads(self._request("GET", path, _TEXT_LIMIT) or b""))
        except (ValueError, TypeError):
            raise Unavailable("what answers there is no Skerry coordinator", denied=True) from None

    def heartbeat_timeout(self) -> float:
        return self._json("/")["heartbeat_timeout"]

    def get(self, key: str, limit: int) -> memoryview | None:
        content = self._request("GET", f"/object/{key}?limit={limit}", limit)
        return None if content is None else memoryview(content)

    def get_range(self, key: str, start: int, stop: int) -> memoryview | None:
        content = self._request("GET", f"/object/{key}?start={start}&stop={stop}", stop - start)
        return None if content is None else memoryview(content)

    def put(self, key: str, body: bytes) -> None:
        if self._request("PUT", f"/object/{key}", body=body) is None:
            raise Unavailable("what answers there is no Skerry coordinator", denied=True)

    def create(self, key: str, body: bytes) -> bool:
        return self._request("PUT", f"/object/{key}", body=body, headers={"If-None-Match": "*"}) is not None

    def sizes(self, prefix: str = "") -> dict[str, int]:
        return self._json(f"/list?{urlencode({'prefix': prefix})}")

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            self._request("DELETE", f"/object/{key}")
