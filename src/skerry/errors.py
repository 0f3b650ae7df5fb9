"""The errors that users see without a traceback, and the exit statuses of the commands."""

from skerry.redaction import redacted

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_PREEMPTED = 75  # EX_TEMPFAIL: saved and stopped early; the same command resumes.


def first_line(error: Exception) -> str:
    """Of a library's error, to go inside a sentence of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


class InputError(ValueError):
    """Bad input. The message names the key or file, the value and the fix."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class Unscored(InputError):
    """Answers could not be sampled or scored. Every rank knows, and nothing has changed, so the run can be saved."""


class RunError(RuntimeError):
    """A run that cannot go on, for a known reason. The message says what was kept and what to do."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class StartOver(RunError):
    """The run is to be built again, and to go on from its newest living checkpoint."""

    def __init__(self, reason: str, needs_new_ranks: bool = False) -> None:
        """It `needs_new_ranks` if only some ranks know of it, while the others wait for them in a collective."""
        super().__init__(f"{reason}. The same command goes on with smaller settings." if needs_new_ranks else reason)
        self.needs_new_ranks = needs_new_ranks


class CutOff(RunError):
    """A running island has been without its store for long. It saves, and waits for the store."""


class Diverged(RunError):
    """Training has gone wrong since the last healthy checkpoint."""


class AtFault(Diverged):
    """An island's updates harm a shared run. No launcher starts it again, as that would harm the run again."""


class Damaged(Exception):
    """A checkpoint that is cut or altered. The message says how."""


class Unavailable(Exception):
    """A request to a store has failed, and may or may not have taken effect. The message holds no credential."""

    def __init__(self, reason: str, denied: bool = False) -> None:
        super().__init__(reason)
        self.denied = denied
        """The store has answered, with a refusal that another try will not change."""
