"""Taking over a run folder, and choosing the checkpoint to resume from."""

import logging
import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from skerry.checkpoint import folder
from skerry.checkpoint.folder import Damaged
from skerry.checkpoint.remote import Remote
from skerry.checkpoint.store import Saved
from skerry.checkpoint.together import on_rank_zero, together
from skerry.config import Config
from skerry.data.files import is_remote
from skerry.errors import InputError
from skerry.models.spec import ModelSpec
from skerry.parallel.world import World

log = logging.getLogger(__name__)
_KEYS_OF_THE_ORDER = {"data": ("train", "seq_len", "pack", "shuffle_window", "limit"), "run": ("seed",)}
"""By section, the settings to look at for why the data's fingerprint has changed."""


def claim_folder(config: Config, world: World, stack: ExitStack, restarted: bool) -> None:
    """Locks the run folder until `stack` closes, and checks that every rank can use it. Collective."""
    run_dir = Path(config.run.dir)
    home = run_dir / "checkpoints"

    def claim() -> None:
        try:
            home.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(run_dir / ".lock", timeout=2))
        except Timeout:
            raise InputError(f"another job is writing to {run_dir}. Stop it, or choose another run.dir.") from None
        except OSError as error:
            raise InputError(f"cannot write to run.dir = {str(run_dir)!r}: {error.strerror}. Choose another.") from None
        for leftover in home.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        # After a restart, the checkpoints are this job's own.
        if config.checkpoint.resume == "never" and not restarted and folder.steps_in(home):
            earlier = [path for path in (home, run_dir / "metrics.jsonl") if path.exists()]
            aside = folder.set_aside(run_dir, earlier)
            log.warning("checkpoint.resume = 'never': the earlier run is now in %s.", aside)
            home.mkdir()

    def check_shared() -> None:
        if config.checkpoint.enabled and not os.access(home, os.W_OK):
            raise InputError(f"rank {world.rank} cannot write to {run_dir}. Put run.dir where all ranks share it.")

    on_rank_zero(world.host, world.rank, claim)
    together(world.host, check_shared)


def _open(path: Path, world: World) -> Saved:
    """The ranks share the hashing of its files. Collective."""
    manifest = on_rank_zero(world.host, world.rank, lambda: folder.read_manifest(path))
    together(world.host, lambda: folder.verify(path, manifest, world.rank, world.size))
    return Saved(path, manifest)


class _Candidate(NamedTuple):
    step: int
    is_local: bool


def _candidates(home: Path, remote: Remote | None) -> list[_Candidate]:
    """Newest first, and a local checkpoint before its remote copy."""
    found = []
    if remote:
        found += [_Candidate(step, is_local=False) for step in remote.steps()]
    found += [_Candidate(step, is_local=True) for step in folder.steps_in(home)]
    return sorted(found, reverse=True)


def _fetch(remote: Remote | None, path: Path) -> None:
    """Puts the remote copy of a checkpoint at `path`. A local one that is there was damaged, and is set aside."""
    assert remote
    home = path.parent
    download = home / f".{path.name}.partial"
    remote.download(path.name, download)
    if path.exists():
        folder.set_aside(home.parent, [path])
    download.rename(path)


def _newest(config: Config, world: World, use_remote: bool) -> Saved | None:
    """The run's own newest checkpoint that is whole. Collective."""
    home = Path(config.run.dir) / "checkpoints"
    url = config.checkpoint.remote
    remote = Remote(url, config.data.retries) if url and use_remote else None

    failures = []
    for step, is_local in on_rank_zero(world.host, world.rank, lambda: _candidates(home, remote)):
        path = home / f"step-{step}"
        try:
            if not is_local:
                on_rank_zero(world.host, world.rank, partial(_fetch, remote, path))
            return _open(path, world)
        except Damaged as reason:
            where = path if is_local else f"{url}/{path.name}"
            failures.append(f"{where}: {reason}")
            if world.rank == 0:
                log.warning("passing over %s. Falling back to the checkpoint before.", failures[-1])

    # Starting afresh is safe only if no checkpoint was ever finished.
    if any("never finished" not in failure for failure in failures):
        raise InputError(
            f"no checkpoint is whole ({'; '.join(failures)}). Restore one, or set checkpoint.resume = 'never'."
        )
    return None


def _named(config: Config, world: World) -> Saved:
    """What `checkpoint.resume` names: a checkpoint's URL, its folder, or a run's folder. Collective."""
    resume = config.checkpoint.resume
    path = Path(resume).expanduser()
    if is_remote(resume):
        base, _, name = resume.rstrip("/").rpartition("/")
        path = Path(config.run.dir) / "checkpoints" / ".step-fetched"
        on_rank_zero(world.host, world.rank, lambda: Remote(base, config.data.retries).download(name, path))
    elif not path.is_dir():
        raise Damaged("there is no such folder")
    elif steps := folder.steps_in(path / "checkpoints"):
        path = path / "checkpoints" / f"step-{steps[0]}"
    return _open(path, world)


def find_resume(config: Config, world: World, restarted: bool) -> Saved | None:
    """A named checkpoint gives way to the run's own once the run has gone on from it. Collective."""
    resume = config.checkpoint.resume
    if resume == "auto":
        return _newest(config, world, use_remote=True)
    if resume == "never":
        # The remote copies may be an earlier run's, which `claim_folder` does not set aside.
        return _newest(config, world, use_remote=False) if restarted else None

    try:
        own = _newest(config, world, use_remote=True)
    except InputError:
        own = None
    if own and own.meta["origin"] == resume:
        return own
    try:
        return _named(config, world)
    except Damaged as reason:
        raise InputError(f"cannot resume from checkpoint.resume = {resume!r}: {reason}.") from None


def _differences(before: Mapping[str, object], now: Mapping[str, object], prefix: str) -> list[str]:
    changes = []
    for key in {**before, **now}:
        # `code_from` says where a model's code is kept, which may move.
        if key != "code_from" and before.get(key) != now.get(key):
            changes.append(f"{prefix}{key} was {before.get(key)!r} and is now {now.get(key)!r}")
    return changes


def check_model(saved: Saved, config: Config, spec: ModelSpec, tokenizer: str | None) -> None:
    """Refuses a config that would change the model, or that its optimizer's state does not fit."""
    changes = _differences(saved.meta["model"], spec.describe(), "model.")
    optim = saved.meta["config"]["optim"]
    if optim["name"] != config.optim.name:
        changes.append(f"optim.name was {optim['name']!r} and is now {config.optim.name!r}")
    if tokenizer and saved.meta["tokenizer"] not in (None, tokenizer):
        changes.append("data.tokenizer is another")
    if changes:
        raise InputError(
            f"cannot resume from {saved.path}: {'; '.join(changes)}. Change it back, or choose another run.dir."
        )


def _order_settings(sections: Mapping[str, Mapping[str, object]]) -> dict[str, object]:
    settings = {}
    for section, keys in _KEYS_OF_THE_ORDER.items():
        for key in keys:
            settings[f"{section}.{key}"] = sections[section].get(key)
    return settings


def check_data(saved: Saved, config: Config, fingerprint: str) -> None:
    """Refuses data in which the saved position would mean other rows."""
    if saved.meta["data"] == fingerprint or config.data.allow_change:
        return
    before = _order_settings(saved.meta["config"])
    now = _order_settings(config.model_dump(mode="json", exclude_none=True))
    changes = _differences(before, now, "")
    raise InputError(
        f"the training data is not what {saved.path} was trained on: {'; '.join(changes) or 'its content changed'}. "
        "Restore it, or set data.allow_change = true to go on from the same position in the new data."
    )
