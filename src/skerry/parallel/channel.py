"""Talking between the hosts of an island's ranks."""

import json
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from skerry.errors import Damaged, InputError, RunError, Unavailable

# Ranks wait here for tokenising, for storage and for other islands. A dead rank ends the wait at once by
# closing its sockets, and a hung one is the watchdog's job.
_PATIENT = timedelta(days=30)
T = TypeVar("T")
_PASSED_ON = {kind.__name__: kind for kind in (InputError, RunError, Damaged, Unavailable, OSError)}


def _described(error: Exception) -> tuple[str, list[object]]:
    """The name of an error's kind, and the arguments that make it again."""
    if isinstance(error, OSError) and error.errno:
        file = f": {error.filename}" if error.filename else ""
        return "OSError", [error.errno, f"{error.strerror}{file}"]
    if isinstance(error, Unavailable):
        return "Unavailable", [str(error), error.denied]
    for kind in (InputError, RunError, Damaged):
        if isinstance(error, kind):
            return kind.__name__, [str(error)]
    return "RunError", [f"{type(error).__name__}: {error}"]


class Channel:
    """Small JSON values between an island's hosts, never through a device. Every method is collective.

    Each thread that talks to the other ranks needs a channel of its own.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._group = dist.new_group(backend="gloo", timeout=_PATIENT) if size > 1 else None
        self._rank = dist.get_rank() if size > 1 else 0

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        if self._group is None:
            return [value]
        raw = bytearray(json.dumps(value).encode())
        longest = torch.tensor(len(raw))
        dist.all_reduce(longest, dist.ReduceOp.MAX, self._group)
        # The padding is spaces, which JSON ignores.
        own = torch.frombuffer(raw.ljust(int(longest)), dtype=torch.uint8)
        everyone = [torch.empty_like(own) for _ in range(self._size)]
        dist.all_gather(everyone, own, self._group)
        return [json.loads(text.numpy().tobytes()) for text in everyone]

    def broadcast(self, value: Any) -> Any:
        """Rank 0's value."""
        if self._group is None:
            return value
        raw = bytearray(json.dumps(value).encode())
        length = torch.tensor(len(raw))
        dist.broadcast(length, 0, self._group)
        text = torch.frombuffer(raw.ljust(int(length))[: int(length)], dtype=torch.uint8)
        dist.broadcast(text, 0, self._group)
        return json.loads(text.numpy().tobytes())

    def sum(self, count: int) -> int:
        if self._group is None:
            return count
        total = torch.tensor(count)
        dist.all_reduce(total, dist.ReduceOp.SUM, self._group)
        return int(total)

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        if self._group is None:
            return list(flags)
        raised = torch.tensor(flags, dtype=torch.int32)
        dist.all_reduce(raised, dist.ReduceOp.MAX, self._group)
        return [bool(flag) for flag in raised.tolist()]

    def on_all_ranks(self, action: Callable[[], T]) -> list[T]:
        """Each rank's answer, which must be JSON. If the action fails on one rank, it raises on all.

        All raise the same kind of error, so that all go the same way afterwards. An unforeseen one becomes a RunError.
        """
        cause = None
        outcome: dict[str, object]
        try:
            outcome = {"answer": action()}
        except Exception as error:
            cause = error
            outcome = {"failure": _described(error)}

        outcomes = self.gather(outcome)
        for reported in outcomes:
            if "failure" in reported:
                kind, arguments = reported["failure"]
                raise _PASSED_ON[kind](*arguments) from cause
        return [reported["answer"] for reported in outcomes]

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Runs the action on rank 0 alone. Every rank gets its answer, or its error."""
        answers = self.on_all_ranks(lambda: action() if self._rank == 0 else None)
        return cast(T, answers[0])
