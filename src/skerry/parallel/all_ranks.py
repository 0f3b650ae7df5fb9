"""File operations on several ranks that fail together, so that no rank is left waiting for another."""

from collections.abc import Callable
from typing import NotRequired, TypedDict, TypeVar, cast

from skerry.errors import Damaged, InputError, RunError
from skerry.parallel.world import Channel

T = TypeVar("T")
_PASSED_ON: dict[str, type[Exception]] = {kind.__name__: kind for kind in (InputError, RunError, Damaged)}


class _Failure(TypedDict):
    kind: str
    message: str
    errno: NotRequired[int]


def _described(error: Exception) -> _Failure:
    if isinstance(error, OSError) and error.errno:
        file = f": {error.filename}" if error.filename else ""
        return _Failure(kind="OSError", message=f"{error.strerror}{file}", errno=error.errno)
    for name, kind in _PASSED_ON.items():
        if isinstance(error, kind):
            return _Failure(kind=name, message=str(error))
    return _Failure(kind="RunError", message=f"{type(error).__name__}: {error}")


def _rebuilt(failure: _Failure) -> Exception:
    if "errno" in failure:
        return OSError(failure["errno"], failure["message"])
    return _PASSED_ON[failure["kind"]](failure["message"])


def on_all_ranks(channel: Channel, action: Callable[[], T]) -> list[T]:
    """Each rank's answer, which must be JSON. If the action fails on one rank, it raises on all. Collective.

    All raise the same kind of error, so that all go the same way afterwards. An unforeseen one becomes a RunError.
    """
    cause = None
    outcome: dict[str, object]
    try:
        outcome = {"answer": action()}
    except Exception as error:
        cause = error
        outcome = {"failure": _described(error)}

    outcomes = channel.gather(outcome)
    for reported in outcomes:
        if "failure" in reported:
            raise _rebuilt(reported["failure"]) from cause
    return [reported["answer"] for reported in outcomes]


def on_rank_zero(channel: Channel, rank: int, action: Callable[[], T]) -> T:
    """Runs the action on rank 0 alone. Every rank gets its answer, or its error. Collective."""
    answers = on_all_ranks(channel, lambda: action() if rank == 0 else None)
    return cast(T, answers[0])
