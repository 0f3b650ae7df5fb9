"""From the config, the run folder and the machine to one frozen value, which says all that a job is to do.

Nothing here changes the run, so a job that is refused leaves it as it was. All of it is collective.
"""

import logging
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from typing import Any

from skerry.checkpoint.format.manifest import Manifest, Provenance, SyncRecord
from skerry.checkpoint.history.history import History
from skerry.checkpoint.load import checks
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.checkpoint.load.provenance import first_provenance, resumed_provenance
from skerry.checkpoint.load.resume import Start, choose_start, open_named
from skerry.checkpoint.load.trained import TrainedModel
from skerry.config import Config
from skerry.config.defaults import chosen_keys, with_defaults_of_its_run
from skerry.data.sampling.loader import Data, open_data
from skerry.data.sampling.sizing import sizing_of
from skerry.data.sources.lookups import Lookups
from skerry.errors import Damaged, InputError
from skerry.metrics.observer import Observer
from skerry.models.build import compilation_for
from skerry.models.spec import ModelSpec
from skerry.models.tuning import tuned
from skerry.models.unread import check_all_is_read
from skerry.models.untrained import has_untrained
from skerry.objectives.rewards import Reward, fingerprint_of, rewards_of
from skerry.objectives.vllm import check_can_be_served
from skerry.parallel.compiler import Compilation
from skerry.parallel.mesh import check_rows
from skerry.parallel.world import World
from skerry.run.answering import sample_room
from skerry.run.fitter import Fitted, Fitter
from skerry.run.lookup import LookedUp, look_up, with_model
from skerry.run.preflight import check_model_settings, check_validation
from skerry.run.sync import planned_steps
from skerry.text import printable

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvedRun:
    config: Config
    """With every default that depends on the model, the data or the checkpoint. It is what the run folder gets."""
    start: Start
    first_weights: TrainedModel | None
    """What `checkpoint.init_from` names, for a run with no checkpoint."""
    spec: ModelSpec
    data: Data
    prompts: list[list[int]]
    """The ids of `log.prompts`."""
    rewards: list[Reward]
    provenance: Provenance
    alone: SyncRecord
    """Where it stands, as a plain island would take it on."""
    is_reopened: bool
    """Its checkpoint is of a run's end, and the store's log has gone on from there, as with a rollback."""
    compilation: Compilation
    fitted: Fitted
    """What depends on the devices."""

    @property
    def saved(self) -> Checkpoint | None:
        return self.start.saved


def resolve(
    given: Config,
    world: World,
    history: History,
    fitter: Fitter,
    observer: Observer,
    is_restart: bool,
    stack: ExitStack,
) -> ResolvedRun:
    """The data and the fitting stay open until `stack` closes."""
    with observer.phase("resume"):
        start = choose_start(given, world, history, is_restart)
        first_weights = _first_weights(given, world, start.saved)
    saved = start.saved.manifest if start.saved else None
    first = first_weights.saved.manifest if first_weights else None

    with observer.phase("data"):
        found = _look_up_once(given, world, saved, first)
        _check_weights(found, world, start.saved, first_weights)
        data = stack.enter_context(closing(_open_data(found, world, saved)))
        _check_data(data, world, start.saved)
        alone = _as_one_island(saved)
        if saved and saved.mix:
            is_same = saved.data == data.fingerprint
            data.follow(saved.mix if is_same else saved.mix.followed_by(data.mix, alone.position) or data.mix)
        prompts = _prompts(data.config, data, found.spec)
        rewards = _rewards(data.config, world)

    with observer.phase("model"):
        tokens = [] if saved or first else _untrained_tokens(data, world, found.spec)
        config = data.config.replace(lora={"train_tokens": tokens}) if tokens else data.config
        spec = tuned(found.spec.untuned, config) if tokens else found.spec
        if config.objective.server:
            check_can_be_served(spec)
        provenance = _provenance(found.pinned, world, spec, data, saved, first)
        chosen = chosen_keys(given, config, saved.config if saved else {}, provenance.chosen if saved else [])

        compilation = compilation_for(config, spec, world, planned_steps(config, data.rows_per_epoch, alone))
        is_compiled = compilation is not Compilation.EAGER
        fitted = stack.enter_context(fitter.fitting(config, spec, is_compiled, start.is_new_run))
    provenance = replace(provenance, chosen=chosen)
    is_reopened = world.host.on_rank_zero(lambda: _is_reopened(config, saved))
    return ResolvedRun(
        config, start, first_weights, spec, data, prompts, rewards, provenance, alone, is_reopened, compilation, fitted
    )


def _is_reopened(config: Config, saved: Manifest | None) -> bool:
    if not (saved and saved.sync.done and saved.sync.diloco and config.diloco.has_islands):
        return False
    from skerry.diloco.checks import has_moved_on
    from skerry.diloco.resume import latest_header_in

    return has_moved_on(config, latest_header_in(saved.sync))


def _first_weights(config: Config, world: World, saved: Checkpoint | None) -> TrainedModel | None:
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


def _look_up_once(given: Config, world: World, saved: Manifest | None, first: Manifest | None) -> LookedUp:
    """One rank asks, since the Hub allows 500 calls in five minutes. The others find the files in the cache."""
    own: list[LookedUp] = []

    def ask() -> list[Any]:
        found = look_up(given, saved, first)
        check_model_settings(found.config, found.spec)
        own.append(found)
        sections = found.config.model_dump(include={"model", "lora", "objective"}, exclude_unset=True)
        return [sections, found.pinned.model.revision, found.inputs.lookups.commits, found.inputs.lookups.answers]

    sections, revision, commits, answers = world.host.on_rank_zero(ask)
    config = given.replace(**sections)
    if own:
        return own[0]
    return with_model(config, config.replace(model={"revision": revision}), Lookups(commits, answers), saved)


def _check_weights(found: LookedUp, world: World, saved: Checkpoint | None, first: TrainedModel | None) -> None:
    """That those which the job begins with are of its model."""
    config, _, inputs, spec = found
    tokenizer = inputs.tokenizer.fingerprint if inputs.tokenizer else None
    if saved:
        checks.check_model(saved, spec, tokenizer)
        checks.check_objective(saved, config)
    elif first:
        checks.check_first_weights(first.saved, spec, tokenizer)
    elif spec.weights:
        world.host.on_rank_zero(lambda: check_all_is_read(spec))
    elif config.lora.rank and not config.diloco.store:
        log.warning(
            "%s has no pretrained weights here, so LoRA adapts random ones. To fine-tune, name a model on the Hub or "
            "in a folder.", config.model.name,
        )  # fmt: skip


def _open_data(found: LookedUp, world: World, saved: Manifest | None) -> Data:
    """Its `config` has the defaults that follow the data, and then those that follow the model."""
    given, _, inputs, spec = found
    if given.objective.rewards and given.objective.name != "grpo" and not saved:  # Before bare prompts are refused.
        log.info("The rewards only score validation. To learn from them, set objective.name = 'grpo'.")
    sizing = sizing_of(given, spec, saved.config if saved else None, world.dp_size)
    data = open_data(given, world, inputs, spec.vocab_size, saved.shard_sizes if saved else {}, spec.window, sizing)
    config = data.config = with_defaults_of_its_run(
        data.config,
        pretrained_dim=spec.dim if spec.weights else None,
        lacks_balance_loss=bool(spec.experts) and spec.balance_loss is None,
        saved=saved.config if saved else None,
        chosen=saved.provenance.chosen if saved else [],
    )
    if config.objective.name == "dpo" and not saved:
        log.info("The data has preference pairs, so this run trains with DPO, at a beta of %g.", config.objective.beta)
    if spec.is_fine_tuned(given) and not saved:
        keys = [key for key in ("name", "lr", "weight_decay") if key not in given.optim.model_fields_set]
        if settings := ", ".join(f"optim.{key} = {getattr(config.optim, key)!r}" for key in keys):
            log.info("This run fine-tunes, so it gets %s.", settings)
    return data


def _check_data(data: Data, world: World, saved: Checkpoint | None) -> None:
    config = data.config
    check_rows(config, world.mesh)
    check_validation(config, data.has_val)
    if saved:
        checks.check_optimizer(saved, config)
        checks.check_data(saved, config, data.fingerprint)


def _prompts(config: Config, data: Data, spec: ModelSpec) -> list[list[int]]:
    prompts = []
    for text in config.log.prompts:
        if data.tokenizer is None:
            raise InputError("log.prompts needs a tokenizer, and this run has none. Set data.tokenizer, or remove it.")
        prompts.append(data.chat.question(text) if data.chat else data.tokenizer.prompt(text))
        if len(prompts[-1]) > sample_room(config, spec):
            raise InputError(
                f"a prompt in log.prompts has {len(prompts[-1])} tokens, and data.seq_len is {config.data.seq_len}. "
                "Shorten the one, or raise the other."
            )
    return prompts


def _rewards(config: Config, world: World) -> list[Reward]:
    own: list[Reward] = []

    def read() -> str:
        own.extend(rewards_of(config.objective))
        return fingerprint_of(own)

    if len(set(world.host.on_all_ranks(read))) > 1:
        raise InputError("the files of objective.rewards differ between ranks. Give every machine the same ones.")
    return own


def _untrained_tokens(data: Data, world: World, spec: ModelSpec) -> list[int]:
    """For a new run with LoRA: the chat template's tokens, if its replies have one that is untrained."""
    chat = data.chat
    lora = data.config.lora
    if not (chat and spec.weights and lora.rank and lora.train_tokens is None) or spec.trains(spec.head):
        return []

    def find() -> list[int]:
        written, learnt = chat.added_tokens()
        if not learnt or not has_untrained(spec, learnt):
            return []
        spelt = " ".join(printable(chat.tokenizer.backend.id_to_token(token)) for token in sorted(written))
        log.info("The model's chat tokens are untrained, so their rows are trained beside the adapters: %s", spelt)
        return sorted(written)

    return world.host.on_rank_zero(find)


def _provenance(
    pinned: Config, world: World, spec: ModelSpec, data: Data, saved: Manifest | None, first: Manifest | None
) -> Provenance:
    own: list[Provenance] = []

    def find() -> str | None:
        if spec.weights and world.rank == 0 and not saved:  # So that an export needs no network.
            with suppress(InputError):
                spec.weights.side_files()
        own.append(resumed_provenance(pinned, saved.provenance) if saved else first_provenance(pinned, spec, first))
        return own[-1].frozen

    if world.size > 1:  # Its downloads then serve the others.
        world.host.on_rank_zero(find)
    if len(set(world.host.on_all_ranks(find))) > 1:
        raise InputError(f"{pinned.model.name} has other weights on some ranks. Give every machine the same files.")
    found = replace(own[-1], data_commits=data.commits)
    return replace(found, end_of_turn=data.chat.end_of_turn) if data.chat else found


def _as_one_island(saved: Manifest | None) -> SyncRecord:
    if saved is None or saved.sync.diloco is None:
        return saved.sync if saved else SyncRecord()
    from skerry.diloco.resume import as_plain  # Any other plain run does without the whole package.

    return as_plain(saved.sync)
