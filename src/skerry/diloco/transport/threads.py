"""Making several requests at once."""

import queue
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from skerry.errors import Unavailable

T = TypeVar("T")
Item = TypeVar("Item")


def in_parallel(
    job: Callable[[Item], T], items: Sequence[Item], threads: int, give_up: Callable[[], bool] = lambda: False
) -> list[T]:
    """Raises the first error. An executor's threads would hold the process up at its exit, until a request ends."""
    todo = iter(list(enumerate(items)))
    outcomes: queue.SimpleQueue[tuple[int, T | None, Exception | None]] = queue.SimpleQueue()
    ended = threading.Event()

    def work() -> None:
        for number, item in todo:
            if ended.is_set():
                return
            try:
                outcomes.put((number, job(item), None))
            except Exception as error:
                outcomes.put((number, None, error))

    for _ in range(min(threads, len(items))):
        threading.Thread(target=work, daemon=True, name="skerry-request").start()
    answers: dict[int, Any] = {}
    try:
        while len(answers) < len(items):
            try:
                number, answers[number], error = outcomes.get(timeout=0.1)
            except queue.Empty:
                error = Unavailable("the island is stopping") if give_up() else None
            if error:
                raise error
    finally:
        ended.set()
    return [answers[number] for number in range(len(items))]
