"""An object's bytes in the store: a format version, and a checksum or AES-GCM that binds the content to its key."""

import os

import xxhash
import zstandard

from skerry.diloco.log.records import FORMAT
from skerry.diloco.transport.secret import VARIABLE, Credentials

_MAGIC = b"skerry"
_PLAIN = 0
_ENCRYPTED = 1
_HEAD_BYTES = len(_MAGIC) + 2
_NONCE_BYTES = 12
_TAG_BYTES = 16
OVERHEAD = _HEAD_BYTES + _NONCE_BYTES + _TAG_BYTES
"""At most."""


class Sealer:
    """For any thread."""

    def __init__(self, credentials: Credentials | None) -> None:
        self._cipher = None
        if credentials:
            from cryptography.hazmat.primitives.ciphers.aead import AESGCM

            self._cipher = AESGCM(credentials.sealing)
        self._head = _MAGIC + bytes([FORMAT, _ENCRYPTED if credentials else _PLAIN])

    def seal(self, key: str, content: bytes | memoryview) -> bytes:
        if self._cipher is None:
            return b"".join([self._head, _checksum(key, content), content])
        nonce = os.urandom(_NONCE_BYTES)
        return b"".join([self._head, nonce, self._cipher.encrypt(nonce, content, self._head + key.encode())])

    def open(self, key: str, sealed: memoryview) -> bytes | memoryview:
        """Raises ValueError unless these bytes were sealed for this key."""
        head = bytes(sealed[:_HEAD_BYTES])
        self._check_head(head)
        body = sealed[_HEAD_BYTES:]
        if self._cipher is None:
            content = body[_TAG_BYTES:]
            if body[:_TAG_BYTES] != _checksum(key, content):
                raise ValueError("it does not match its checksum")
            return content
        from cryptography.exceptions import InvalidTag

        try:
            return self._cipher.decrypt(bytes(body[:_NONCE_BYTES]), body[_NONCE_BYTES:], head + key.encode())
        except InvalidTag:
            raise ValueError(f"it was sealed with another {VARIABLE}, or has been altered") from None

    def _check_head(self, head: bytes) -> None:
        if len(head) < _HEAD_BYTES or not head.startswith(_MAGIC):
            raise ValueError("Skerry did not write it")
        version, kind = head[len(_MAGIC) :]
        if not 1 <= version <= FORMAT:
            raise ValueError(f"it has format {version}, and this Skerry reads up to {FORMAT}, so upgrade Skerry")
        if kind == _PLAIN and self._cipher:
            raise ValueError(f"it is not encrypted, though {VARIABLE} is set here")
        if kind != _PLAIN and not self._cipher:
            raise ValueError(f"it is encrypted, and {VARIABLE} is not set here")


def format_of(sealed: memoryview) -> int:
    return sealed[len(_MAGIC)]


def _checksum(key: str, content: bytes | memoryview) -> bytes:
    hasher = xxhash.xxh3_128(key.encode() + b"\0")
    hasher.update(content)
    return hasher.digest()


def compressed(content: bytes | memoryview) -> bytes:
    return zstandard.ZstdCompressor(level=1).compress(content)


def decompressed(content: bytes | memoryview, limit: int) -> bytes:
    """Raises ValueError before it allocates more than `limit` bytes."""
    try:
        if not 0 <= zstandard.frame_content_size(content) <= limit:
            raise ValueError(f"it unpacks to more than {limit:,} bytes")
        return zstandard.ZstdDecompressor().decompress(content)
    except zstandard.ZstdError as error:
        raise ValueError(f"it cannot be unpacked: {error}") from None
