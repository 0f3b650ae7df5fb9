"""A job's first change to its run: the last checks, the lineage, and saying what it is about to do."""

import logging

from skerry.checkpoint.history.history import History
from skerry.checkpoint.load import checks
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.checkpoint.load.resume import Start
from skerry.config import Config
from skerry.data.sampling.loader import Data
from skerry.data.sampling.sizing import Census
from skerry.errors import InputError
from skerry.fitting.host import check_memory, checkpoint_bytes
from skerry.metrics.observer import Observer
from skerry.parallel.world import World
from skerry.run.resolve import ResolvedRun
from skerry.run.sync import planned_steps

log = logging.getLogger(__name__)
_EXAMPLES: dict[str | None, str] = {"dpo": "pairs", "grpo": "prompts"}


def _what_it_trains_on(config: Config, census: Census, examples_held_out: int) -> str:
    if census.has_text:  # Long documents are held out in pieces.
        words = f"text of {census.tokens:,} tokens"
        held_out = f"{100 * (config.data.val_fraction or 0):.2g}%"
    else:
        words = f"{census.documents - examples_held_out:,} {_EXAMPLES.get(config.objective.name, 'examples')}"
        held_out = f"{examples_held_out:,} more"
    return f"{words}, with {held_out} held out" if examples_held_out else words


def say_size(config: Config, data: Data, steps: int) -> None:
    """Of a fine-tune, in one line."""
    who = "This island" if config.diloco.has_islands else "It"
    rows = config.data.batch_size
    seq_len = config.data.seq_len
    length = f"{steps:,} steps of {rows:,} x {seq_len:,} tokens, {steps * rows * seq_len:,} tokens in all"
    if config.objective.name == "grpo":
        answers = f"{config.objective.group_size} answers of up to {config.objective.max_tokens:,} tokens"
        length = f"{steps:,} steps, each with {answers} to each of {rows:,} prompts"
    if data.census is None or data.rows_per_epoch is None:
        log.info("%s trains for %s.", who, length)
        return
    epochs = steps * rows / data.rows_per_epoch
    examples = _what_it_trains_on(config, data.census, data.examples_held_out)
    log.info("%s trains on %s: %s epochs, %s.", who, examples, f"{round(epochs, 1 if epochs > 1 else 3):g}", length)


def _steps_left(run: ResolvedRun) -> int:
    """Among islands only roughly, but 0 only for a run that has ended."""
    saved = run.saved
    left = max(0, planned_steps(run.config, run.data.rows_per_epoch, run.alone) - run.alone.step)
    if not run.config.diloco.has_islands:
        return left
    has_ended = (
        saved and saved.manifest.sync.done and not run.is_reopened and not checks.length_changes(saved, run.config)
    )
    return 0 if has_ended else max(left, 1)


def _awaits_its_store(run: ResolvedRun) -> bool:
    """The store may yet refuse the job's settings, and then the folder has to keep those that it has."""
    return run.config.diloco.has_islands and not run.start.is_new_run and len(run.start.lineage.stretches) > 1


def note_let_in(run: ResolvedRun, world: World, history: History) -> None:
    """Collective."""
    if _awaits_its_store(run) and _steps_left(run):
        world.host.on_rank_zero(lambda: history.write_config(run.config))


def begin(run: ResolvedRun, world: World, history: History, observer: Observer) -> bool:
    """Returns whether the disk has room to save before the end. Collective."""
    config = run.config
    start = run.start
    saved = run.saved
    steps_left = _steps_left(run)
    if saved and not steps_left:
        checks.check_nothing_is_ignored(saved, config, run.data.fingerprint)
    is_idle = not steps_left and start.stretch.reason == "resumed"

    on_cpu = world.device.type == "cpu"
    world.host.on_all_ranks(lambda: check_memory(config, run.spec, world.mesh, world.local_size, on_cpu))

    def commit() -> bool:
        has_room = True
        if config.checkpoint.enabled and steps_left:
            until_stop = (config.run.stop_after or float("inf")) - (saved.step if saved else 0)
            steps = int(max(1, min(steps_left, until_stop)))
            has_room = history.check_room(start.stretch, checkpoint_bytes(config, run.spec), steps)
        try:
            history.begin(start.stretch, start.is_new_run, None if is_idle or _awaits_its_store(run) else config)
        except OSError as error:
            raise InputError(
                f"cannot write to run.dir = {config.run.dir!r}: {error.strerror}. Make room, or choose another."
            ) from None
        return has_room

    has_room = world.host.on_rank_zero(commit)
    observer.open(config)
    stretch = start.stretch
    observer.event("lineage", reason=stretch.reason, step=saved.step if saved else 0, source=stretch.source)
    if saved:
        _say_what_changed(start, saved, config, run.data)
    if is_idle:
        log.info("The run has ended, so there is nothing to train. Raise its length to extend it.")
    return has_room


def _say_what_changed(start: Start, saved: Checkpoint, config: Config, data: Data) -> None:
    log.info("Resuming from %s.", saved.path)
    if start.stretch.reason == "rolled back":
        log.info("The run is rolled back to step %d.", saved.step)
    elif start.stretch.reason == "branched":
        log.info("This run is a branch from step %d. The one that it comes from is left as it is.", saved.step)
    had_islands = saved.manifest.sync.diloco is not None
    if config.diloco.has_islands and not had_islands:
        log.info("The run has been one island's. From here it is merged with others'.")
    elif had_islands and not config.diloco.has_islands:
        log.warning(
            "the run had islands, and this command names no store. It goes on alone from their global weights, with "
            "the data they had not merged."
        )
    for change in checks.length_changes(saved, config) + checks.training_changes(saved, config, data.fingerprint):
        log.info("Changed: %s.", change)
