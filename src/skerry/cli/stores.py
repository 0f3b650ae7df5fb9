"""A store's URL in place of a run file or a run folder."""

import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from skerry.arithmetic import round_up
from skerry.config import Config, load_config
from skerry.config.data import Reading
from skerry.config.diloco import COORDINATOR_SCHEME, split_address
from skerry.errors import InputError
from skerry.storage import bucket
from skerry.text import printable

if TYPE_CHECKING:
    from skerry.diloco.invitation import Copies
    from skerry.diloco.log.records import Invitation, Run
    from skerry.diloco.transport.store import Store

Flags = list[tuple[str, str]]
_TO_REACH_IT = ("diloco.secret_file", "diloco.stall_timeout")


def store_url(where: str) -> str:
    """A coordinator's HOST:PORT gets its scheme. A folder wins over an address of the same name."""
    try:
        split_address(where)
    except ValueError:
        return where
    return where if Path(where).exists() else COORDINATOR_SCHEME + where


def is_store(where: str | None) -> bool:
    return where is not None and (bucket.is_url(store_url(where)) or (Path(where).expanduser() / "run").is_file())


def open_store(where: str, flags: Flags | None = None) -> "Store":
    from skerry.diloco.transport.store import Store

    own = [(key, text) for key, text in flags or [] if key.replace("-", "_") in _TO_REACH_IT]
    return Store(load_config(None, own, {"diloco": {"store": store_url(where)}}).diloco)


def name_of(where: str) -> str:
    """For a folder or a title."""
    return re.sub(r"[^\w.-]", "-", where.rstrip("/").rpartition("/")[2]).strip(".") or "run"


def _say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def config_to_join(where: str, flags: Flags, patient: bool = False) -> Config:
    """The run's own settings, with the site's flags on top. If `patient`, it waits for the run to be founded."""
    from skerry.diloco.invitation import provenance_of
    from skerry.diloco.log.reading import LONGEST_PAUSE

    given = {key.replace("-", "_"): text for key, text in flags}
    if "diloco.store" in given:
        raise InputError("the store is named twice. Remove --diloco.store.")
    load_config(None, [flag for flag in flags if flag[0].startswith(("run.", "compute.", "log."))])  # Before any wait.
    store = open_store(where, flags)
    if patient and not store.find_run():
        key = "coordinator" if store.coordinator else "store"
        _say(f"Waiting for a run in {where}. `skerry train RUN.toml --diloco.{key} {where}` founds it.")
        while not store.find_run():
            time.sleep(LONGEST_PAUSE)
    run = store.run()
    invitation = store.invitation(run)

    name = f"{name_of(where)}-{name_of(run.origin.run or run.id)[:6]}" if store.coordinator else name_of(where)
    run_dir = given.get("run.dir", f"runs/joined-{name}")
    copies = _copies_of_shared_data(store, run, invitation, Path(run_dir), set(given))
    settings = _joiners_settings(where, store, run, invitation, run_dir, set(given), copies)
    config = load_config(None, flags, settings)
    if "data.train" not in given:
        _check_data(config, invitation)
        config = _following_the_founder(config, invitation)
    elif not _can_read(config):  # The founder's keys for reading its files may not suit this site's.
        settings["data"] = {key: value for key, value in settings["data"].items() if key not in Reading.model_fields}
        config = load_config(None, flags, settings)
    chosen = set(provenance_of(invitation).chosen) - given.keys()
    if "data.batch_size" in chosen:
        config = _with_a_row_for_each_rank(config)
    if "data.seq_len" in chosen and "data.train" in given:
        config = _with_room_for_its_data(config)
    if invitation.config.get("data", {}).get("val") and config.data.val is None:
        _say("The founder validates on files of its own. To validate here too, give --data.val.")
    return config


@contextmanager
def config_to_plan(where: str, flags: Flags) -> Iterator[Config]:
    """A joiner's, without the run's data. The files that it names last as long as this is open."""
    store = open_store(where, flags)
    run = store.run()
    given = {key.replace("-", "_") for key, _ in flags}
    with tempfile.TemporaryDirectory(prefix="skerry-") as run_dir:
        settings = _joiners_settings(where, store, run, store.invitation(run), run_dir, given, copies={})
        yield load_config(None, flags, settings)


def _joiners_settings(
    where: str, store: "Store", run: "Run", invitation: "Invitation", run_dir: str, given: set[str], copies: "Copies"
) -> dict[str, dict[str, object]]:
    from skerry.diloco.invitation import settings_from
    from skerry.diloco.log.reading import Reader

    last = store.run_steps(Reader().last_record(run))
    agreed = last.after.settings if last else run.settings
    settings = settings_from(invitation, agreed, Path(run_dir), given, copies)
    settings.setdefault("run", {})["dir"] = run_dir
    settings.setdefault("diloco", {}).update(store=store_url(where), join=True)
    return settings


def _copies_of_shared_data(
    store: "Store", run: "Run", invitation: "Invitation", run_dir: Path, given: set[str]
) -> "Copies":
    """Of those that the site has none of its own for."""
    from skerry.diloco.invitation import FOLDER
    from skerry.diloco.log.reading import LONGEST_PAUSE
    from skerry.diloco.log.records import SharedData
    from skerry.diloco.sharing import copy_of

    read = partial(store.read, run.keys.shared_data(invitation.data), SharedData)
    shared = store.retried(read)
    if shared is None and invitation.config.get("data", {}).get("share") and "data.train" not in given:
        _say("Waiting for the founder to put its data into the store.")
        while (shared := store.retried(read)) is None:
            time.sleep(LONGEST_PAUSE)
    if not isinstance(shared, SharedData):
        return {}

    home = run_dir.expanduser() / FOLDER / "data"
    copies: Copies = {}
    for role, sources in shared.sources.items():
        if sources and f"data.{role}" not in given:
            _say(f"This site takes data.{role} from the store, into {home}.")
            copies[role] = [copy_of(store, run, own, invitation.tokenizer, home) if own else None for own in sources]
    return copies


def _following_the_founder(config: Config, invitation: "Invitation") -> Config:
    """A site that has trained on the founder's data goes on with whatever the founder has changed that to."""
    from skerry.run.preflight import likely_start

    saved = likely_start(config)
    return config.replace(data={"allow_change": True}) if saved and saved.data in invitation.earlier_data else config


def _can_read(config: Config) -> bool:
    from skerry.data.sources.inputs import Inputs

    try:
        Inputs(config)
    except InputError:
        return False
    return True


def _with_a_row_for_each_rank(config: Config) -> Config:
    """A batch that followed the founder's data may have fewer."""
    from skerry.run.preflight import gpus, ranks_here

    ranks = ranks_here(config, len(gpus(config)[1])) // (config.parallel.cp * config.parallel.tp)
    return config.replace(data={"batch_size": round_up(config.data.batch_size, max(1, ranks))})


def _with_room_for_its_data(config: Config) -> Config:
    """A sequence length that followed the founder's conversations may be too short for this site's."""
    from skerry.data.sampling.corpus import Corpus
    from skerry.data.sampling.sizing import WholeConversations
    from skerry.data.sources.inputs import Inputs
    from skerry.models.registry import model_spec

    inputs = Inputs(config)
    spec = model_spec(config, inputs.vocab_size)
    with closing(Corpus(config, inputs, spec.vocab_size, {}, True, WholeConversations(spec.context))) as corpus:
        return corpus.config


def _check_data(config: Config, invitation: "Invitation") -> None:
    """A path from the store counts only if it leads to the founder's very data."""
    from skerry.data.sampling.corpus import Corpus
    from skerry.data.sources.inputs import Inputs
    from skerry.diloco.invitation import BUILT_IN_DATA, paths_in
    from skerry.models.registry import model_spec

    paths = list(paths_in(invitation.config.get("data", {}).get("train")))
    if all(path in BUILT_IN_DATA for path in paths):
        return
    fix = "Give --data.train a copy, or this site's own data; or restart the founder with --data.share true."
    named = printable(", ".join(map(str, paths)))
    # The fingerprint covers the order too, so the site's own choice of that is left out.
    theirs = invitation.config.get("data", {})
    order: dict[str, object] = {key: theirs[key] for key in ("seq_len", "pack") if key in theirs}
    order |= {key: theirs.get(key) for key in ("shuffle_window", "limit", "val_fraction")}
    order |= {"val": None, "val_split": None, "val_tokens": None}
    founders = config.replace(data=order, run={"seed": invitation.config.get("run", {}).get("seed", 0)})
    try:
        inputs = Inputs(founders)
    except InputError as error:
        raise InputError(f"the run trains on {named}, which this site cannot read ({error}) {fix}") from None
    corpus = Corpus(founders, inputs, model_spec(founders, inputs.vocab_size).vocab_size, {})
    corpus.close()
    if corpus.fingerprint != invitation.data:
        raise InputError(f"the run trains on {named}, which holds other data here. {fix}")


@contextmanager
def weights_in(
    where: str, step: int | None, best: bool, trust_remote_code: bool, beside: Path | None = None
) -> Iterator[str]:
    """The checkpoint that `step` or `best` chooses, or else `where` itself. A store's lasts as long as this is open."""
    if step is not None and best:
        raise InputError("--step and --best each choose a checkpoint. Remove one.")
    if not is_store(where):
        from skerry.checkpoint.load.choosing import best_checkpoint, checkpoint_at

        if best:
            yield str(best_checkpoint(where))
        elif step is not None:
            yield str(checkpoint_at(where, step))
        else:
            yield where
        return
    from skerry.cache import cache_dir
    from skerry.diloco.weights import fetch_checkpoint

    store = open_store(where)
    home = beside if beside and beside.is_dir() else cache_dir()
    with tempfile.TemporaryDirectory(prefix=".skerry-", dir=home) as folder:
        fetch_checkpoint(store, Path(folder), trust_remote_code, step, best)
        yield folder
