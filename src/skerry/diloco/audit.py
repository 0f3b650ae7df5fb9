"""An island's checks of its own training and of each merge, by the loss on some rows that never change.

It is plain arithmetic on losses. Every rank sees the same ones, and so all decide alike.
"""

from collections.abc import Callable
from dataclasses import dataclass

from skerry.arithmetic import ceil_div
from skerry.diloco.log.header import Header
from skerry.diloco.log.records import Rollback, Verdict
from skerry.errors import AtFault

_LEAST_HARM = 0.5
"""In nats. Training alone leaves an island a few tenths above the average of several."""
_HARMFUL_PART = 0.25
_BLOWN = 1.5
_MOST_SETBACKS = 3


@dataclass(frozen=True)
class Checks:
    """What the training loop can tell of the weights that the island has now. Each is collective."""

    loss: Callable[[], float]
    """On the same rows every time."""
    untrained: float
    """The loss of a model that knows nothing."""
    is_calm: Callable[[], bool]
    """Whether its latest steps have had ordinary losses."""
    has_collapsed: Callable[[], bool]
    excuse: Callable[[], None]
    """Has the loop take its present losses for ordinary ones."""
    is_noise: bool | None
    """Of the island's data."""
    steps_apart: int = 1
    """Without cause, it looks once a round, but no more often than this."""
    symptom: Callable[[], str] | None = None
    """What the latest loss stands for, if it is not one that users know."""


class Audit:
    """For the training thread. With no `checks` it finds nothing, and only counts what others have found."""

    def __init__(self, checks: Checks | None, island: str) -> None:
        self.verdict: Verdict | None = None
        """None until it has landed a merge."""
        self.gain = 0.0
        """What training had taken off the loss, at the last update that it checked."""
        self._checks = checks
        self._island = island
        self._loss = 0.0  # After the latest landing that it checked.
        self._sound = 0  # The latest state that it found sound, as a count of records.
        self._sound_loss = 0.0
        self._refusals = 0  # In a row.
        self._undone_steps: list[int] = []  # Those to which the run was turned back, since it last got further.

    def begin(self, header: Header) -> None:
        """Call when the island has been let in, or has been given weights that it knows nothing of."""
        self.verdict = None
        self.gain = 0.0
        self._sound = header.records
        self._sound_loss = self._loss = self._checks.loss() if self._checks else 0.0

    def is_due(self, merge: int, header: Header) -> bool:
        """Whether a merge of this number is one to look at."""
        rounds = ceil_div(self._checks.steps_apart, header.in_force.inner_steps) if self._checks else 1
        return merge % (rounds * header.fragments) == 0

    def fault(self, is_due: bool) -> str | None:
        """Why the update that is about to be sent should not be merged. It looks if that is due, or there is cause."""
        checks = self._checks
        if checks is None or (checks.is_calm() and not is_due):
            return None
        if checks.has_collapsed() and self._loss < _BLOWN * checks.untrained:  # Otherwise a merge has done that.
            return "its training has diverged"
        loss = checks.loss()
        if loss <= self._loss + max(_LEAST_HARM, _HARMFUL_PART * self._loss):
            self.gain = round(self._loss - loss, 4)
            return None
        if checks.symptom:
            return f"after its training {checks.symptom()}"
        return f"its training has raised its own loss from {self._loss:.3g} to {loss:.3g}"

    def note_global_weights(self) -> None:
        """Call with them in the model, before the last merges. Unlike earlier ones, those keep no steps of its own."""
        if self._checks and self._checks.is_calm() and not (self.verdict and self.verdict.harmed):
            self._sound_loss = max(self._sound_loss, self._checks.loss())

    def landed(self, header: Header, is_due: bool) -> None:
        """Call when the island's update has been merged, and the result is in its weights."""
        self._refusals = 0
        checks = self._checks
        if checks and (is_due or not checks.is_calm()):
            self._judge(checks, header)
        if checks and header.done and len(header.members) > 1:  # The islands' verdicts have the last word.
            checks.excuse()

    def _judge(self, checks: Checks, header: Header) -> None:
        # If another island has found a later state sound, the run has only turned to other data than this one's.
        if header.sound > self._sound and self.verdict:
            self._sound = header.sound
            self._sound_loss = self._loss
            if not checks.is_calm():
                checks.excuse()

        self._loss = checks.loss()
        learnt = checks.untrained - self._sound_loss
        is_harmed = not self._loss <= self._sound_loss + max(_LEAST_HARM, _HARMFUL_PART * learnt)
        if checks.is_calm() and not is_harmed:
            self._sound = header.records
            self._sound_loss = self._loss
        self.verdict = Verdict(self._sound, header.records if is_harmed else None)

    def refused(self, reason: str, header: Header) -> None:
        """Call with the global weights in the model. They show whether its training or a merge has done the harm.

        Raises AtFault once refusals have become the rule.
        """
        if self._checks:
            self._judge(self._checks, header)
        self._refusals += 1
        if self._refusals == _MOST_SETBACKS:
            raise AtFault(f"this island's update has been left out of {_MOST_SETBACKS} merges in a row, as {reason}")

    def undone(self, rollback: Rollback, inner_steps: int) -> None:
        """Raises AtFault if this island is to blame, or if the run keeps coming back to where it is."""
        if rollback.by_owner:
            return
        if rollback.suspect == self._island:
            raise AtFault("a merge has harmed the model and is undone, and this island's update was much its largest")
        recent = rollback.step - _MOST_SETBACKS * inner_steps
        self._undone_steps = [step for step in self._undone_steps if step >= recent] + [rollback.step]
        if len(self._undone_steps) == _MOST_SETBACKS:
            raise AtFault(f"merges keep harming the model, and the run has been turned back to step {rollback.step}")
