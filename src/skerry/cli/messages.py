"""The package's log messages, for the commands that have no training console."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class _Printer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


@contextmanager
def messages_shown() -> Iterator[None]:
    logger = logging.getLogger("skerry")
    level = logger.level
    printer = _Printer()
    logger.setLevel(logging.INFO)
    logger.addHandler(printer)
    try:
        yield
    finally:
        logger.removeHandler(printer)
        logger.setLevel(level)
