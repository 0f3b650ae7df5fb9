"""Bytes to text. Decoding is strict, since a wrong guess at an encoding garbles text with no sign."""

import codecs
import io
from typing import IO, TextIO

_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"]
"""Only these can be told from a file's bytes for certain."""
_SAMPLE_BYTES = 1 << 12


def _unicode_encoding(head: bytes) -> str:
    if b"\0" not in head and not head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-8"  # Importing chardet takes longer than many a command.
    import chardet

    return chardet.detect(head, include_encodings=_UNICODE, no_match_encoding="utf-8")["encoding"] or "utf-8"


def as_text(file: io.BufferedReader, encoding: str | None) -> TextIO:
    """With no `encoding`, in whichever of Unicode's it has. Reading raises UnicodeError."""
    head = file.peek(_SAMPLE_BYTES)[:_SAMPLE_BYTES]
    encoding = encoding or _unicode_encoding(head)
    if head.startswith(mark := "\ufeff".encode(encoding, "ignore")):
        file.read(len(mark))
    return io.TextIOWrapper(file, encoding)


def where_it_fails(file: IO[bytes], encoding: str) -> str:
    """Of a file that cannot be decoded: the line, and the encoding that the bytes there look like."""
    import chardet

    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while True:
        raw = file.read(1 << 16)
        try:
            line += decoder.decode(raw, final=not raw).count("\n")
        except UnicodeDecodeError as error:
            line += error.object[: error.start].count(b"\n")
            guess = chardet.detect(error.object[max(0, error.start - 32) :])["encoding"]
            return f"line {line} is not {encoding.upper()} text" + (f", and may be {guess}" if guess else "")
        if not raw:
            return f"it is not {encoding.upper()} text"
