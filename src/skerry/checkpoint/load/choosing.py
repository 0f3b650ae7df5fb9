"""Choosing one of a run's checkpoints by its step, or by its validation loss."""

import logging
import math
from pathlib import Path

from skerry.checkpoint.format.manifest import Validation
from skerry.checkpoint.history.catalogue import step_of
from skerry.checkpoint.load.checkpoint import checkpoints_in
from skerry.errors import InputError
from skerry.metrics.events import METRICS, read_events
from skerry.report.history import living

log = logging.getLogger(__name__)


def _all_validations(checkpoint: Path) -> list[tuple[int, Validation]]:
    run_dir = checkpoint.parent.parent
    if not (run_dir / METRICS).is_file():
        return []
    events = [event for event in living(read_events(run_dir)) if event["event"] == "eval"]
    return [(event["step"], own) for event in events if (own := Validation.in_event(event))]


def _comparable(found: list[tuple[int, Validation]]) -> dict[int, Validation]:
    return {step: own for step, own in found if own.is_like(found[-1][1]) and math.isfinite(own.loss)}


def validations(checkpoint: Path) -> dict[int, Validation]:
    """By step, in the run folder that a checkpoint lies in: those with the same data and rewards as the latest."""
    return _comparable(_all_validations(checkpoint))


def _by_step(where: str) -> dict[int, Path]:
    """Of several islands' at one step, that of the island which is furthest on."""
    paths = reversed(checkpoints_in(Path(where).expanduser()))
    found = {step: path for path in paths if (step := step_of(path.name)) is not None}
    if not found:
        raise InputError(f"there is no checkpoint in {where} to choose from. Name a run folder.")
    return found


def checkpoint_at(where: str, step: int) -> Path:
    found = _by_step(where)
    if step not in found:
        raise InputError(f"{where} has no checkpoint of step {step}. It has {', '.join(map(str, sorted(found)))}.")
    return found[step]


def best_checkpoint(where: str) -> Path:
    found = _by_step(where)
    history = _all_validations(found[max(found)])
    scores = _comparable(history)
    validated = sorted(found.keys() & scores.keys())
    if not validated:
        raise InputError(
            f"no checkpoint of {where} has a validation loss, so none is the best. Leave out --best, or give --step."
        )
    step = min(validated, key=lambda own: scores[own].loss)
    best = min(scores, key=lambda own: scores[own].loss)
    if scores[best].loss < scores[step].loss:
        why = "which is the model before training" if best == 0 else "which has no checkpoint"
        log.warning(
            "step %d has the best checkpoint, with a %s of %s. Step %d had %s, %s.",
            step, scores[step].name, scores[step].shown, best, scores[best].shown, why,
        )  # fmt: skip
    left_out = {own for own, score in history if not score.is_like(scores[step])} - scores.keys()
    if others := sorted(found.keys() & left_out):
        log.warning(
            "--best leaves out the checkpoints that were validated with other data or rewards: %s. "
            "`skerry eval` with --step scores one anew.", ", ".join(f"step {own}" for own in others),
        )  # fmt: skip
    return found[step]
