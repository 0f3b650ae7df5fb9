"""Taking over a run folder, and choosing the checkpoint to resume from."""

import logging
import os
import shutil
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from skerry.checkpoint import folder
from skerry.checkpoint.folder import Damaged
from skerry.checkpoint.remote import Remote
from skerry.checkpoint.store import Saved
from skerry.config import Config
from skerry.data.files import is_remote
from skerry.errors import InputError, RunError
from skerry.models.spec import ModelSpec
from skerry.parallel.world import Channel, World

log = logging.getLogger(__name__)
T = TypeVar("T")
_ERRORS = {kind.__name__: kind for kind in (InputError, RunError, Damaged, OSError)}


def together(channel: Channel, action: Callable[[], T] | None) -> list[T]:
    """Each rank's answer. If the action fails on one, it raises on all, so that none is left waiting. Collective."""
    outcome: list[Any]
    try:
        outcome = [None, action and action()]
    except tuple(_ERRORS.values()) as error:
        outcome = [next(name for name, kind in _ERRORS.items() if isinstance(error, kind)), str(error)]
    outcomes = channel.gather(outcome)
    for kind, message in outcomes:
        if kind:
            raise _ERRORS[kind](message)
    return [answer for _, answer in outcomes]


def claim_folder(config: Config, world: World, stack: ExitStack, restarted: bool) -> None:
    """Locks the run folder until `stack` closes, and checks that every rank can use it. Collective."""
    run_dir = Path(config.run.dir)

    def claim() -> None:
        try:
            (run_dir / "checkpoints").mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(run_dir / ".lock", timeout=2))
        except Timeout:
            raise InputError(f"another job is writing to {run_dir}. Stop it, or choose another run.dir.") from None
        except OSError as error:
            raise InputError(f"cannot write to run.dir = {str(run_dir)!r}: {error.strerror}. Choose another.") from None
        for leftover in (run_dir / "checkpoints").glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
        if config.checkpoint.resume == "never" and not restarted and folder.steps_in(run_dir / "checkpoints"):
            old = [path for path in (run_dir / "checkpoints", run_dir / "metrics.jsonl") if path.exists()]
            log.warning("checkpoint.resume = 'never': the earlier run is now in %s.", folder.set_aside(run_dir, old))
            (run_dir / "checkpoints").mkdir()

    def see() -> None:
        if config.checkpoint.enabled and not os.access(run_dir / "checkpoints", os.W_OK):
            raise InputError(f"rank {world.rank} cannot write to {run_dir}. Put run.dir where all ranks share it.")

    together(world.host, claim if world.rank == 0 else None)
    together(world.host, see)


def _open(path: Path, world: World) -> Saved:
    manifest = together(world.host, (lambda: folder.read_manifest(path)) if world.rank == 0 else None)[0]
    together(world.host, lambda: folder.verify(path, manifest, world.rank, world.size))
    return Saved(path, manifest)


def _newest(config: Config, world: World, use_remote: bool) -> Saved | None:
    home, url = Path(config.run.dir) / "checkpoints", config.checkpoint.remote
    remote = Remote(url, config.data.retries) if url and use_remote else None

    def listing() -> list[tuple[int, bool]]:
        far = [(step, False) for step in remote.steps()] if remote else []
        return sorted([(step, True) for step in folder.steps_in(home)] + far, reverse=True)

    def fetch() -> None:
        assert remote
        remote.download(path.name, partial := home / f".{path.name}.partial")
        if path.exists():
            folder.set_aside(home.parent, [path])
        partial.rename(path)

    failed = []
    for step, here in together(world.host, listing if world.rank == 0 else None)[0]:
        path = home / f"step-{step}"
        try:
            together(world.host, fetch if world.rank == 0 and not here else None)
            return _open(path, world)
        except Damaged as reason:
            failed.append(f"{path if here else f'{url}/{path.name}'}: {reason}")
            if world.rank == 0:
                log.warning("passing over %s. Falling back to the checkpoint before.", failed[-1])
    if any("never finished" not in reason for reason in failed):
        raise InputError(
            f"no checkpoint is whole ({'; '.join(failed)}). Restore one, or set checkpoint.resume = 'never'."
        )
    return None


def find_resume(config: Config, world: World, restarted: bool) -> Saved | None:
    """A named checkpoint gives way to the run's own once the run has gone on from it. Collective."""
    resume = config.checkpoint.resume
    if resume in ("auto", "never"):
        return _newest(config, world, resume == "auto") if resume == "auto" or restarted else None
    try:
        own = _newest(config, world, use_remote=True)
    except InputError:
        own = None
    if own and own.meta["origin"] == resume:
        return own
    path = Path(resume).expanduser()
    try:
        if is_remote(resume):
            base, _, name = resume.rstrip("/").rpartition("/")
            path = Path(config.run.dir) / "checkpoints" / ".step-fetched"
            together(
                world.host,
                None if world.rank else lambda: Remote(base, config.data.retries).download(name, path),
            )
        elif not path.is_dir():
            raise Damaged("there is no such folder")
        elif steps := folder.steps_in(path / "checkpoints"):
            path = path / "checkpoints" / f"step-{steps[0]}"
        return _open(path, world)
    except Damaged as reason:
        raise InputError(f"cannot resume from checkpoint.resume = {resume!r}: {reason}.") from None


def _differences(before: dict[str, Any], now: dict[str, Any], prefix: str) -> list[str]:
    keys = [key for key in before | now if before.get(key) != now.get(key) and key != "code_from"]
    return [f"{prefix}{key} was {before.get(key)!r} and is now {now.get(key)!r}" for key in keys]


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


def check_data(saved: Saved, config: Config, fingerprint: str) -> None:
    if saved.meta["data"] == fingerprint or config.data.allow_change:
        return
    before, now = saved.meta["config"], config.model_dump(mode="json", exclude_none=True)
    keys = {"data": ("train", "seq_len", "pack", "shuffle_window", "limit"), "run": ("seed",)}
    old, new = ({f"{s}.{k}": own[s].get(k) for s in keys for k in keys[s]} for own in (before, now))
    changes = _differences(old, new, "")
    raise InputError(
        f"the training data is not what {saved.path} was trained on: {'; '.join(changes) or 'its content changed'}. "
        "Restore it, or set data.allow_change = true to go on from the same position in the new data."
    )
