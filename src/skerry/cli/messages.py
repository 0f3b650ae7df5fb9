"""The package's log messages, for the commands that have no training console."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _Printer(logging.Handler):
    def __init__(self, is_aside: bool) -> None:
        super().__init__()
        self._is_aside = is_aside

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), file=sys.stderr if self._is_aside else sys.stdout, flush=True)


@contextmanager
def messages_shown(module: str = "skerry", is_aside: bool = False) -> Iterator[None]:
    """If they are an aside to the command's output, which a program may read, they go to stderr."""
    logger = logging.getLogger(module)
    level = logger.level
    printer = _Printer(is_aside)
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)
