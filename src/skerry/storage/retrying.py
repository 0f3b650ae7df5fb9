"""Trying a request again. Each storage library has errors of its own, and wraps those of its HTTP client."""

import logging
import re
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from skerry.errors import InputError, RunError, Unavailable
from skerry.redaction import redacted

log = logging.getLogger(__name__)
T = TypeVar("T")

_LONGEST_ASKED_PAUSE = 330.0
"""The Hub counts its calls in windows of five minutes."""


def _causes(error: BaseException | None) -> Iterator[Any]:
    while error is not None:
        yield error
        error = error.__cause__


def _answer_in(error: BaseException) -> tuple[int | None, Any]:
    """The status and the headers of the HTTP answer behind an error, from httpx or aiohttp."""
    for cause in _causes(error):
        answer = getattr(cause, "response", cause)
        status = getattr(answer, "status_code", None) or getattr(answer, "status", None)
        if isinstance(status, int):
            return status, getattr(answer, "headers", None) or {}
    return None, {}


def is_busy(error: BaseException) -> bool:
    """Whether a server has answered that it cannot serve the request just now."""
    status, _ = _answer_in(error)
    return status is not None and (status in (408, 429) or status >= 500)


def _may_pass(error: BaseException) -> bool:
    if isinstance(error, InputError | RunError) or not isinstance(error, Exception):
        return False
    if isinstance(error, Unavailable):
        return not error.denied
    if _answer_in(error)[0] is not None:
        return is_busy(error)
    # fsspec says that a file is missing when it could not reach a web server.
    is_unreached = any(map(_is_of_the_network, _causes(error)))
    return is_unreached or not isinstance(error, FileNotFoundError | PermissionError)


def _is_of_the_network(error: BaseException) -> bool:
    return isinstance(error, ConnectionError | TimeoutError) or type(error).__module__.startswith("aiohttp")


def _pause(state: Any) -> float:
    _, headers = _answer_in(state.outcome.exception())
    asked = re.search(r"^\d+$|(?<=\bt=)\d+", headers.get("Retry-After") or headers.get("RateLimit") or "")
    return min(_LONGEST_ASKED_PAUSE, float(asked[0])) if asked else min(60.0, 0.25 * 2**state.attempt_number)


def _reason(error: BaseException) -> str:
    status, _ = _answer_in(error)
    *_, first = _causes(error)
    return f"HTTP {status}" if status else redacted(str(first).partition("\n")[0] or type(first).__name__)


def retrying(
    action: Callable[[], T], what: str, retries: int, when: Callable[[BaseException], bool], verb: str = "read"
) -> T:
    """Raises RunError once the tries are used up. An error that `when` declines is raised as it is."""
    import tenacity

    def warn(state: Any) -> None:
        reason = _reason(state.outcome.exception())
        log.warning(
            "a request to %s failed (%s). Trying again in %g s.", redacted(what), reason, state.next_action.sleep
        )

    def give_up(state: Any) -> None:
        raise RunError(f"cannot {verb} {what}, after {retries + 1} tries: {_reason(state.outcome.exception())}")

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(when),
        stop=tenacity.stop_after_attempt(retries + 1),
        wait=_pause,
        before_sleep=warn,
        retry_error_callback=give_up,
    )(action)


def retried(action: Callable[[], T], what: str, retries: int, verb: str = "read") -> T:
    """For a file at any URL. One that is missing or forbidden is bad input."""
    try:
        return retrying(action, what, retries, _may_pass, verb)
    except Exception as error:
        if isinstance(error, InputError | RunError):
            raise
        status, _ = _answer_in(error)
        is_missing = status == 404 or (status is None and isinstance(error, FileNotFoundError))
        reason = "there is no such file" if is_missing else f"access is denied ({_reason(error)})"
        raise InputError(f"cannot {verb} {what}: {reason}. Check the URL and your credentials.") from None
