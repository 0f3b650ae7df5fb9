"""The errors that users see without a traceback, and the exit statuses of the commands."""

from skerry.redaction import redacted

EXIT_FAILED = 1
EXIT_BAD_INPUT = 2
EXIT_PREEMPTED = 75  # EX_TEMPFAIL: saved and stopped early; the same command resumes.


class InputError(ValueError):
    """Bad input. The message names the key or file, the value and the fix."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class RunError(RuntimeError):
    """A run that cannot go on, for a known reason. The message says what was kept and what to do."""

    def __str__(self) -> str:
        return redacted(super().__str__())


class Diverged(RunError):
    """Training has gone wrong since the last healthy checkpoint."""
