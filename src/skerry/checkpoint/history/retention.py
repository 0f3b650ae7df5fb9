"""Which of the living checkpoints may go."""

import itertools
from collections.abc import Iterable, Mapping

from skerry.checkpoint.format.manifest import Manifest
from skerry.config.checkpoint import CheckpointConfig


def last_healthy(living: Mapping[int, Manifest], sound_until: int) -> int | None:
    """`sound_until` is the last step whose weights have given an ordinary loss."""
    sound = [step for step in living if step <= sound_until]
    # A merge that had not landed by then may be what did the harm.
    proven = [step for step in sound if living[step].sync.landed_by <= sound_until]
    return max(proven or sound, default=None)


def _multiples(steps: Iterable[int], every: int | None) -> set[int]:
    """The first at or after each multiple."""
    if not every:
        return set()
    return {step for before, step in itertools.pairwise([0, *sorted(steps)]) if step // every > before // every}


def _before_decay(living: Mapping[int, Manifest]) -> set[int]:
    """The last one at the full learning rate: for the present schedule, and for each that was seen through."""
    newest = max(living)
    decay_starts = []
    for step, manifest in living.items():
        if manifest.schedule and (step == newest or manifest.sync.done):
            decay_starts.append(manifest.schedule.decay_start)
    earlier = [[step for step in living if step <= start] for start in decay_starts if start is not None]
    return {max(steps) for steps in earlier if steps}


def _best(living: Mapping[int, Manifest]) -> set[int]:
    best = living[max(living)].best
    return {best.step, *best.earlier} if best else set()


def droppable(
    living: Mapping[int, Manifest], config: CheckpointConfig, sound_until: int, rollback_point: int | None
) -> list[int]:
    """Those that a full disk may claim, in the order in which it does."""
    if not living:
        return []
    finished = {step for step, manifest in living.items() if manifest.sync.done}
    needed = {max(living), last_healthy(living, sound_until), rollback_point}
    spare = living.keys() - needed - finished - _multiples(living, config.keep_every)
    best = _best(living)
    before_decay = _before_decay(living)
    return sorted(spare, key=lambda step: (step in best, step in before_decay, step))


def expendable(
    living: Mapping[int, Manifest], config: CheckpointConfig, sound_until: int, rollback_point: int | None
) -> list[int]:
    """Those that go after a save."""
    if not living:
        return []
    regular = [step for step in sorted(living) if not living[step].is_only_for_best]
    kept = set(regular[-config.keep :]) | _before_decay(living) | _best(living)
    return [step for step in droppable(living, config, sound_until, rollback_point) if step not in kept]
