"""Bytes to text, in the encoding that chardet finds."""

import codecs
import io
from typing import IO, Any

_SAMPLE_BYTES = 1 << 16
_CONTEXT_BYTES = 32
_ASCII = bytes(range(128))
_SURE = 0.1
"""Below this confidence, chardet has seen too few letters to tell one encoding from another."""
_TOO_RARE = ["mac-latin2", "mac-iceland"]
"""chardet takes the curly quotes of Windows-1252 for their letters."""
STRAY_BYTES = "skerry-windows"
"""An error handler for UTF-8. Files that were joined from several are often a mixture."""


def _as_windows(error: Any) -> tuple[str, int]:
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error(STRAY_BYTES, _as_windows)


def _encoding_of(sample: bytes) -> str:
    import chardet

    # A long run of ASCII would drown the few bytes that tell. UTF-16 has no such run, and must stay aligned.
    lead = 0 if b"\0" in sample else len(sample) - len(sample.lstrip(_ASCII))
    found = chardet.detect(sample[max(0, lead - _CONTEXT_BYTES) :], exclude_encodings=_TOO_RARE)
    if found["encoding"] is None and b"\0" in sample:
        raise UnicodeError("it holds binary data")
    name = codecs.lookup(found["encoding"] or "utf-8").name
    if name in ("ascii", "utf-8", "utf-8-sig"):
        return "utf-8"
    return name if found["confidence"] >= _SURE and name != "iso8859-1" else "cp1252"


class AsUtf8(io.RawIOBase):
    """A file's text as UTF-8. Its encoding is judged where ASCII ends, however far in that is."""

    def __init__(self, file: IO[bytes], encoding: str | None) -> None:
        self._file = file
        self._decoder = codecs.getincrementaldecoder(encoding)() if encoding else None
        self._left = memoryview(b"")
        self._is_at_start = True
        self.found = "utf-8"
        """Its encoding, unless that was given."""

    def readable(self) -> bool:
        return True

    def _decoded(self, raw: bytes) -> str:
        if self._decoder is None:
            if raw.isascii() and not (self._is_at_start and b"\0" in raw):
                return raw.decode()
            raw += self._file.read(_SAMPLE_BYTES)
            self.found = _encoding_of(raw)
            if self.found in ("utf-8", "cp1252"):
                self._decoder = codecs.getincrementaldecoder("utf-8")(STRAY_BYTES)
            else:
                self._decoder = codecs.getincrementaldecoder(self.found)()
        return self._decoder.decode(raw, final=not raw)

    def readinto(self, buffer: Any) -> int:
        while not self._left:
            raw = self._file.read(_SAMPLE_BYTES)
            text = self._decoded(raw)
            self._left = memoryview((text.removeprefix("\ufeff") if self._is_at_start else text).encode())
            self._is_at_start = False
            if not raw:
                break
        count = min(len(buffer), len(self._left))
        buffer[:count] = self._left[:count]
        self._left = self._left[count:]
        return count
