"""Between choosing where a job begins and its first step: the checks, the lineage, and saying what has changed."""

import json
import logging
from contextlib import suppress
from typing import Any

from skerry.checkpoint.format.manifest import Provenance, SyncRecord
from skerry.checkpoint.history.history import History
from skerry.checkpoint.load import checks
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.checkpoint.load.provenance import first_provenance, resumed_provenance
from skerry.checkpoint.load.resume import Start, open_named
from skerry.checkpoint.load.trained import TrainedModel
from skerry.config import Config
from skerry.config.defaults import BALANCE_LOSS_OF_OTHERS, with_defaults_of_its_run
from skerry.config.optim import OptimConfig
from skerry.config.run import RunConfig
from skerry.data.sampling.loader import Data
from skerry.data.sampling.sizing import Census
from skerry.errors import Damaged, InputError
from skerry.fitting.host import check_memory, checkpoint_bytes
from skerry.metrics.observer import Observer
from skerry.models.spec import ModelSpec
from skerry.models.unread import check_all_is_read
from skerry.models.untrained import has_untrained
from skerry.optim.schedule import Schedule
from skerry.parallel.all_ranks import on_all_ranks, on_rank_zero
from skerry.parallel.world import World
from skerry.run.sync import Solo, planned_steps
from skerry.text import printable

log = logging.getLogger(__name__)


def with_its_defaults(config: Config, spec: ModelSpec, saved: Checkpoint | None) -> Config:
    """Says which it has chosen for fine-tuning."""
    chosen = with_defaults_of_its_run(
        config, saved.meta["config"] if saved else None, spec.dim if spec.weights else None
    )
    if config.lora.rank and not (spec.weights or config.checkpoint.init_from or config.diloco.store or saved):
        log.warning(
            "%s has no pretrained weights here, so LoRA adapts random ones. To fine-tune, name a model on the Hub or "
            "in a folder.", config.model.name,
        )  # fmt: skip
    if spec.is_fine_tuned(config) and not saved:
        keys = [key for key in ("name", "lr", "weight_decay") if key not in config.optim.model_fields_set]
        if settings := ", ".join(f"optim.{key} = {getattr(chosen.optim, key)!r}" for key in keys):
            log.info("This run fine-tunes, so it gets %s.", settings)
    if spec.experts and spec.balance_loss is None and chosen.optim.balance_loss is None:
        weight = saved.meta["config"]["optim"].get("balance_loss") if saved else BALANCE_LOSS_OF_OTHERS
        chosen = chosen.replace(optim={"balance_loss": weight})
    return chosen


def check_weights(world: World, spec: ModelSpec) -> None:
    """Those that a new run begins with. Collective."""
    if spec.weights:
        on_rank_zero(world.host, world.rank, lambda: check_all_is_read(spec))


def tokens_to_train(config: Config, world: World, spec: ModelSpec, data: Data) -> list[int]:
    """For a new run with LoRA: the chat template's tokens, if its replies have one that is untrained. Collective."""
    chat = data.chat
    is_open = config.lora.rank and config.lora.train_tokens is None and not spec.trains(spec.head)
    if not (is_open and chat and spec.weights):
        return []

    def find() -> list[int]:
        written, learnt = chat.added_tokens()
        if not learnt or not has_untrained(spec, learnt):
            return []
        spelt = " ".join(printable(chat.tokenizer.backend.id_to_token(token)) for token in sorted(written))
        log.info("The model's chat tokens are untrained, so their rows are trained beside the adapters: %s", spelt)
        return sorted(written)

    return on_rank_zero(world.host, world.rank, find)


def _what_it_trains_on(config: Config, census: Census, examples_held_out: int) -> str:
    if census.has_text:  # Long documents are held out in pieces.
        words = f"text of {census.tokens:,} tokens"
        held_out = f"{100 * (config.data.val_fraction or 0):.2g}%"
    else:
        words = f"{census.documents - examples_held_out:,} examples"
        held_out = f"{examples_held_out:,} more"
    return f"{words}, with {held_out} held out" if examples_held_out else words


def say_size(config: Config, data: Data, steps: int) -> None:
    """Of a fine-tune, in one line."""
    who = "This island" if config.diloco.has_islands else "It"
    rows = config.data.batch_size
    seq_len = config.data.seq_len
    length = f"{steps:,} steps of {rows:,} x {seq_len:,} tokens, {steps * rows * seq_len:,} tokens in all"
    if data.census is None or data.rows_per_epoch is None:
        log.info("%s trains for %s.", who, length)
        return
    epochs = steps * rows / data.rows_per_epoch
    examples = _what_it_trains_on(config, data.census, data.examples_held_out)
    log.info("%s trains on %s: %s epochs, %s.", who, examples, f"{round(epochs, 1 if epochs > 1 else 3):g}", length)


def first_weights(config: Config, world: World, saved: Checkpoint | None) -> TrainedModel | None:
    """What `checkpoint.init_from` names, for a run with no checkpoint. Collective."""
    name = config.checkpoint.init_from
    if saved:
        checks.check_init_from(saved, config)
    if saved or not name:
        return None
    try:
        weights, _ = open_named(name, config, world)
    except Damaged as reason:
        raise InputError(f"cannot start from checkpoint.init_from = {name!r}: {reason}.") from None
    log.info("Starting from the weights of %s, at step 0 and with a fresh optimizer.", weights.path)
    return TrainedModel(weights, config.model.trust_remote_code)


def provenance(
    config: Config, world: World, spec: ModelSpec, data: Data, saved: Checkpoint | None, first: TrainedModel | None
) -> Provenance:
    """Collective."""

    def find() -> Provenance:
        if saved:
            return resumed_provenance(config, saved.meta)
        if spec.weights and world.rank == 0:  # So that an export needs no network.
            with suppress(InputError):
                spec.weights.side_files()
        return first_provenance(config, spec, first.saved.meta if first else None)

    if world.size > 1:  # Its downloads then serve the others.
        on_rank_zero(world.host, world.rank, find)
    found, *others = on_all_ranks(world.host, find)
    if any(other.get("frozen") != found.get("frozen") for other in others):
        raise InputError(f"{config.model.name} has other weights on some ranks. Give every machine the same files.")
    found.pop("data_commits", None)  # They may be those of the run that gave the first weights.
    if data.commits:
        found["data_commits"] = data.commits
    if data.chat:
        found["end_of_turn"] = data.chat.end_of_turn
    return found


def solo(config: Config, data: Data, saved: Checkpoint | None) -> Solo:
    record: SyncRecord | None = saved.meta["sync"] if saved else None
    if record and "diloco" in record:
        from skerry.diloco.resume import as_plain  # Any other plain run does without the whole package.

        record = as_plain(record)
    return Solo(config, data.rows_per_epoch, record)


def _steps_left(config: Config, data: Data, saved: Checkpoint | None) -> int:
    """Among islands only roughly, but 0 only for a run that has ended."""
    alone = solo(config, data, saved)
    left = max(0, alone.steps - alone.progress)
    if not config.diloco.has_islands:
        return left
    has_ended = saved and saved.meta["sync"]["done"] and not checks.length_changes(saved, config)
    return 0 if has_ended else max(left, 1)


def begin(
    start: Start, history: History, config: Config, world: World, spec: ModelSpec, data: Data, observer: Observer
) -> bool:
    """Until this returns from its last check, a job has changed nothing of the run. Collective.

    Returns whether the disk has room to save before the end.
    """
    saved = start.saved
    steps_left = _steps_left(config, data, saved)
    if saved and not steps_left:
        checks.check_nothing_is_ignored(saved, config, data.fingerprint)
    is_idle = not steps_left and start.stretch.reason == "resumed"

    on_cpu = world.device.type == "cpu"
    on_all_ranks(world.host, lambda: check_memory(config, spec, world.mesh, world.local_size, on_cpu))

    def commit() -> bool:
        has_room = True
        if config.checkpoint.enabled and steps_left:
            until_stop = (config.run.stop_after or float("inf")) - (saved.step if saved else 0)
            steps = int(max(1, min(steps_left, until_stop)))
            has_room = history.check_room(start.stretch, checkpoint_bytes(config, spec), steps)
        try:
            history.begin(start.stretch, start.is_new_run, None if is_idle else config)
        except OSError as error:
            raise InputError(
                f"cannot write to run.dir = {config.run.dir!r}: {error.strerror}. Make room, or choose another."
            ) from None
        return has_room

    has_room = on_rank_zero(world.host, world.rank, commit)
    observer.open(config)
    stretch = start.stretch
    observer.event("lineage", reason=stretch.reason, step=saved.step if saved else 0, source=stretch.source)
    if saved:
        _say_what_changed(start, saved, config, data)
    if is_idle:
        log.info("The run has ended, so there is nothing to train. Raise its length to extend it.")
    return has_room


def _say_what_changed(start: Start, saved: Checkpoint, config: Config, data: Data) -> None:
    log.info("Resuming from %s.", saved.path)
    if start.stretch.reason == "rolled back":
        log.info("The run is rolled back to step %d.", saved.step)
    elif start.stretch.reason == "branched":
        log.info("This run is a branch from step %d. The one that it comes from is left as it is.", saved.step)
    had_islands = "diloco" in saved.meta["sync"]
    if config.diloco.has_islands and not had_islands:
        log.info("The run has been one island's. From here it is merged with others'.")
    elif had_islands and not config.diloco.has_islands:
        log.info("The run had islands. It goes on alone from their global weights, with the rows they had not merged.")
    for change in checks.length_changes(saved, config) + checks.training_changes(saved, config, data.fingerprint):
        log.info("Changed: %s.", change)


def schedule(config: Config, data: Data, saved: Checkpoint | None, steps: int) -> Schedule:
    if saved is None:
        return Schedule(config.optim, steps)
    if "schedule" in saved.meta:
        return Schedule(config.optim, steps, saved.meta["schedule"])

    # Format 1 has no schedule, but has all that its own followed from.
    sections = saved.meta["config"]
    record: Any = saved.meta["sync"]
    if "diloco" in record:
        old_steps = json.loads(record["diloco"]["landed"])["steps"] or steps
    else:
        rows = sections["data"]
        run = RunConfig(**sections["run"])
        old_steps = planned_steps(run, rows["batch_size"], rows["seq_len"], data.rows_per_epoch, record)
    old = Schedule(OptimConfig(**sections["optim"]), old_steps)
    old.rate(saved.step - 1, old_steps)
    return Schedule(config.optim, steps, old.state())
