"""Whether a config can go on from a checkpoint, and what it changes."""

import os

from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.config import Config
from skerry.config.changes import LENGTH, ORDER, differences, model_settings, recipe, sections_of, selected
from skerry.errors import InputError
from skerry.models.spec import Description, ModelSpec
from skerry.models.tuning import untuned
from skerry.redaction import redacted


def _model_changes(saved: Checkpoint, before: Description, now: Description, tokenizer: str | None) -> list[str]:
    changes = differences(model_settings(before), model_settings(now))
    if tokenizer and saved.manifest.tokenizer not in (None, tokenizer):
        changes.append("data.tokenizer is another")
    return changes


def _refuse(saved: Checkpoint, changes: list[str]) -> None:
    if changes:
        raise InputError(
            f"cannot resume from {saved.path}: {'; '.join(changes)}. Change it back, or choose another run.dir."
        )


def check_model(saved: Checkpoint, spec: ModelSpec, tokenizer: str | None) -> None:
    _refuse(saved, _model_changes(saved, saved.manifest.model, spec.describe(), tokenizer))


def check_objective(saved: Checkpoint, config: Config) -> None:
    before = saved.manifest.settings.objective.name or "likelihood"
    _refuse(saved, differences({"objective.name": before}, {"objective.name": config.objective.name}))


def check_optimizer(saved: Checkpoint, config: Config) -> None:
    _refuse(saved, differences({"optim.name": saved.manifest.settings.optim.name}, {"optim.name": config.optim.name}))


def check_first_weights(weights: Checkpoint, spec: ModelSpec, tokenizer: str | None) -> None:
    if changes := _model_changes(weights, untuned(weights.manifest.model), untuned(spec.describe()), tokenizer):
        raise InputError(f"checkpoint.init_from is another model: {'; '.join(changes)}. Give this run its settings.")


def check_init_from(saved: Checkpoint, config: Config) -> None:
    """Refuses first weights for a run that has begun from others."""
    now = redacted(config.checkpoint.init_from)
    before = redacted(saved.manifest.settings.checkpoint.init_from)
    if now in (None, before):
        return
    writer = saved.manifest.lineage.head
    if not (before and writer and os.path.abspath(now) == os.path.normpath(os.path.join(writer.request.cwd, before))):
        raise InputError(
            f"checkpoint.init_from = {now!r} gives a new run its first weights, and this one goes on from "
            f"{saved.path}. Remove it, or choose another run.dir."
        )


def check_data(saved: Checkpoint, config: Config, fingerprint: str) -> None:
    """Refuses data in which the saved position would mean other rows."""
    if saved.manifest.data == fingerprint or config.data.allow_change:
        return
    changes = differences(selected(saved.manifest.config, ORDER), selected(sections_of(config), ORDER))
    raise InputError(
        f"the training data is not what {saved.path} was trained on: {'; '.join(changes) or 'its content changed'}. "
        "Restore it, or set data.allow_change = true to go on with each source from where it was."
    )


def length_changes(saved: Checkpoint, config: Config) -> list[str]:
    return differences(selected(saved.manifest.config, LENGTH), selected(sections_of(config), LENGTH))


def training_changes(saved: Checkpoint, config: Config, fingerprint: str) -> list[str]:
    before = recipe(saved.manifest.config)
    now = recipe(sections_of(config))
    # A way of merging that is no longer given stays in force.
    before = {key: value for key, value in before.items() if key in now or not key.startswith("diloco.")}
    if not config.diloco.has_islands:  # One island does not merge, however the checkpoint's run did.
        before |= {key: value for key, value in now.items() if key.startswith("diloco.")}
    changes = differences(before, now)
    if saved.manifest.data != fingerprint:
        changes.append("the training data is another")
    return changes


def check_nothing_is_ignored(saved: Checkpoint, config: Config, fingerprint: str) -> None:
    """For a run with no step left to take."""
    if changes := training_changes(saved, config, fingerprint):
        raise InputError(
            f"the run in {config.run.dir} has ended, at step {saved.step}, so nothing would come of this: "
            f"{'; '.join(changes)}. Raise run.steps to extend it, set checkpoint.resume to an earlier checkpoint "
            "or to 'never', or choose another run.dir."
        )
