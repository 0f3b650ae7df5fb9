"""File operations on several ranks that fail together, so that no rank is left waiting for another."""

from collections.abc import Callable
from typing import TypeVar, cast

from skerry.checkpoint.folder import Damaged
from skerry.errors import InputError, RunError
from skerry.parallel.world import Channel

T = TypeVar("T")
_ERRORS: dict[str, type[Exception]] = {kind.__name__: kind for kind in (InputError, RunError, Damaged, OSError)}


def together(channel: Channel, action: Callable[[], T]) -> list[T]:
    """Each rank's answer, which must be JSON. If the action fails on one rank, it raises on all. Collective."""
    outcome: dict[str, object]
    try:
        outcome = {"answer": action()}
    except tuple(_ERRORS.values()) as error:
        name = next(name for name, kind in _ERRORS.items() if isinstance(error, kind))
        outcome = {"error": name, "message": str(error)}

    outcomes = channel.gather(outcome)
    for reported in outcomes:
        if "error" in reported:
            raise _ERRORS[reported["error"]](reported["message"])
    return [reported["answer"] for reported in outcomes]


def on_rank_zero(channel: Channel, rank: int, action: Callable[[], T]) -> T:
    """Runs the action on rank 0 alone. Every rank gets its answer, or its error. Collective."""
    answers = together(channel, lambda: action() if rank == 0 else None)
    return cast(T, answers[0])
