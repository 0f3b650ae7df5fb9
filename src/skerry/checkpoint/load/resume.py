"""Taking over a run folder, and choosing the checkpoint to begin from. Nothing here changes the run's history."""

import logging
import os
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import JsonValue

from skerry.checkpoint.format.lineage import FORMAT_1, JobRequest, Lineage, Point, Reason, Stretch
from skerry.checkpoint.format.manifest import UNFINISHED, Manifest
from skerry.checkpoint.history import folder
from skerry.checkpoint.history.catalogue import step_of
from skerry.checkpoint.history.folder import HOME, Folder
from skerry.checkpoint.history.history import History, new_stretch
from skerry.checkpoint.history.remote import Remote
from skerry.checkpoint.load.checkpoint import Checkpoint, checkpoints_in
from skerry.config import Config
from skerry.config.changes import training_digest
from skerry.errors import Damaged, InputError
from skerry.parallel.world import World
from skerry.redaction import redacted
from skerry.storage import locks
from skerry.storage.bucket import is_url
from skerry.typed_json import from_plain, to_plain

log = logging.getLogger(__name__)


def claim_folder(config: Config, world: World, stack: ExitStack) -> None:
    """Locks the run folder until `stack` closes, and checks that every rank can use it. Collective."""
    run_dir = Path(config.run.dir)
    home = run_dir / HOME

    def claim() -> None:
        if (run_dir / "island-0" / HOME).is_dir():
            raise InputError(
                f"{run_dir} holds a run of islands, which `skerry train {run_dir}` goes on with. For one island, "
                f"choose another run.dir, and add `--checkpoint.resume {run_dir}` to start from theirs."
            )
        locks.claim(run_dir, "run.dir", stack)
        home.mkdir(exist_ok=True)
        Folder(home).tidy()

    def check_shared() -> None:
        if config.checkpoint.enabled and not os.access(home, os.W_OK):
            raise InputError(f"rank {world.rank} cannot write to {run_dir}. Put run.dir where all ranks share it.")

    world.host.on_rank_zero(claim)
    world.host.on_all_ranks(check_shared)


@dataclass(frozen=True)
class Start:
    """How a job begins."""

    saved: Checkpoint | None
    stretch: Stretch
    """Yet to be added to the lineage."""
    lineage: Lineage
    """With that stretch."""
    is_new_run: bool
    """What the folder holds is of another run."""
    is_stored: bool
    """`saved` is in the run folder, and on the remote if there is one."""

    def is_stored_at(self, step: int, done: bool) -> bool:
        """Whether a job that ends like this has nothing new to save."""
        saved = self.saved
        return self.is_stored and saved is not None and (step, done) == (saved.step, saved.manifest.sync.done)

    @property
    def went_back_at(self) -> float:
        """When the run was last told to give up steps or to start again, or 0."""
        return self.stretch.time if self.is_new_run and not self.saved else self.lineage.rolled_back_at()


class _Copy(NamedTuple):
    step: int
    kind: Literal["local", "remote", "source"]
    where: str


def request_of(config: Config) -> JobRequest:
    resume = config.checkpoint.resume
    return JobRequest(
        resume=redacted(resume).rstrip("/") if is_url(resume) else os.path.normpath(resume),
        settings=training_digest(config),
        island=config.diloco.island,
        dir=str(Path(config.run.dir).resolve()),
        cwd=os.getcwd(),
    )


def _open(path: Path, world: World) -> Checkpoint:
    """The ranks share the hashing of its files. Collective."""
    plain = world.host.on_rank_zero(lambda: asdict(folder.read_manifest(path)))
    manifest = from_plain(Manifest, plain)
    world.host.on_all_ranks(lambda: folder.verify(path, manifest, world.rank, world.size))
    return Checkpoint(path, manifest)


def open_named(name: str, config: Config, world: World) -> tuple[Checkpoint, str]:
    """A checkpoint's URL or folder, or a run's folder. Also says where that is, for good. Collective."""
    if is_url(name):
        url = name.rstrip("/")
        base, _, last = url.rpartition("/")
        path = Path(config.run.dir) / HOME / ".step-fetched"
        world.host.on_rank_zero(lambda: Remote(base, config.data.retries).download(last, path))
        return _open(path, world), url
    where = Path(name).expanduser()

    def newest() -> str:
        if not where.is_dir():
            raise Damaged("there is no such folder")
        if not (paths := checkpoints_in(where)):
            raise Damaged("there is no checkpoint in it")
        return str(paths[0])

    path = Path(world.host.on_rank_zero(newest))
    return _open(path, world), str(path.resolve())


class _Chooser:
    """Every rank has one, and all come to the same choice. Its methods are collective."""

    def __init__(self, config: Config, world: World, history: History) -> None:
        self._config = config
        self._world = world
        self._history = history
        self.request = request_of(config)
        lineage, candidates = world.host.on_rank_zero(self._take_stock)
        self.lineage = from_plain(Lineage, lineage)
        self._candidates = [_Copy(*candidate) for candidate in candidates]

    def _take_stock(self) -> tuple[JsonValue, list[_Copy]]:
        """The living checkpoints, newest first. One whose manifest is damaged may be living, so it is among them."""
        history = self._history
        local, remote = history.take_stock(self.request)
        lineage = history.lineage
        found = []
        for step in [*local.living(lineage), *local.damaged]:
            found.append(_Copy(step, "local", str(history.folder.path(step))))
        for step in [*remote.living(lineage), *(step for step, why in remote.damaged.items() if why != UNFINISHED)]:
            found.append(_Copy(step, "remote", f"{history.remote}/step-{step}"))
        if source := lineage.source():
            step, where = source
            found.append(_Copy(step, "source", where))
        return to_plain(lineage), sorted(found, key=lambda candidate: -candidate.step)  # The nearest copy first.

    def _open(self, candidate: _Copy) -> Checkpoint:
        world = self._world
        if candidate.kind == "source":
            saved, _ = open_named(candidate.where, self._config, world)
            return saved
        if candidate.kind == "remote":
            world.host.on_rank_zero(partial(self._fetch, candidate.step))
        return _open(self._history.folder.path(candidate.step), world)

    def _fetch(self, step: int) -> None:
        """Puts the remote copy in the run folder. One that is there is damaged or dead, and is set aside."""
        local, remote = self._history.folder, self._history.remote
        assert remote
        remote.download(local.path(step).name, local.partial(step))
        if local.path(step).exists():
            local.set_aside([local.path(step)], f"{time.strftime('%Y%m%d-%H%M%S')}-{time.time_ns() % 10**6:06}")
        local.partial(step).rename(local.path(step))

    def newest(self, step: int | None = None) -> Checkpoint | None:
        """Of the living checkpoints that are whole; with `step`, of the copies of that one."""
        failures = []
        for candidate in self._candidates:
            if step in (None, candidate.step):
                try:
                    return self._open(candidate)
                except Damaged as reason:
                    failures.append(f"{candidate.where}: {reason}")
                    if self._world.rank == 0:
                        log.warning("passing over %s. Falling back to the checkpoint before.", failures[-1])
        # Starting afresh is safe only if no checkpoint was ever finished.
        if any(UNFINISHED not in failure for failure in failures):
            raise InputError(
                f"no checkpoint is whole ({'; '.join(failures)}). Restore one, or set checkpoint.resume = 'never'."
            )
        return None

    def start(self, reason: Reason, saved: Checkpoint | None, parent: Point | None, source: str | None = None) -> Start:
        stretch = new_stretch(reason, parent, self.request, source)
        stretch = replace(stretch, **self._world.host.broadcast({"id": stretch.id, "time": stretch.time}))
        is_new_run = reason == "branched" or (reason == "started" and self.request.resume == "never")
        is_stored = saved is not None and saved.path == self._history.folder.path(saved.step)
        if saved and self._history.remote:
            is_stored &= any(own.step == saved.step and own.kind == "remote" for own in self._candidates)
        return Start(saved, stretch, self.lineage.followed_by(stretch), is_new_run, is_stored)

    def going_on(self, saved: Checkpoint | None) -> Start:
        if saved:
            return self.start("resumed", saved, self.lineage.at(saved.step))
        # With no checkpoint yet, the lineage may still have rows to skip, or a rollback to tell the others of.
        if self.lineage.head:
            return self.start("resumed", None, self.lineage.at(0))
        return self.start("started", None, None)

    def was_asked_before(self, restarted: bool) -> bool:
        """Whether the living history already comes of this request, so that the job is only another try at it."""
        stretches = self.lineage.living() if restarted else self.lineage.living()[:1]
        asked = [(stretch.request.resume, stretch.request.settings) for stretch in stretches]
        return (self.request.resume, self.request.settings) in asked

    def named(self) -> Start:
        given = self._config.checkpoint.resume
        resume = given.rstrip("/") if is_url(given) else self.request.resume  # The request has no password.
        step = step_of(resume)
        if step is not None and not Path(resume).exists():
            saved = self.newest(step)
            if saved is None:
                steps = ", ".join(map(str, sorted({candidate.step for candidate in self._candidates}))) or "none"
                raise Damaged(f"the run has no such checkpoint. Its steps are: {steps}")
            if saved.path != self._history.folder.path(step):  # It is the one that the run branched from.
                return self.start("rolled back", saved, self.lineage.at(step))
            where = str(saved.path.resolve())
        else:
            saved, where = open_named(resume, self._config, self._world)

        parent = Point(saved.manifest.stretch, saved.step)
        is_in_place = Path(where) == self._history.folder.path(saved.step).resolve()
        if is_in_place:
            saved = Checkpoint(self._history.folder.path(saved.step), saved.manifest)
        if self._is_of_this_run(parent, where):
            return self.start("rolled back", saved, parent, None if is_in_place else where)
        if is_in_place:
            raise Damaged(f"it is of another run. Move it out of {self._history.folder.home}, and name it there")
        return self.start("branched", saved, parent, where)

    def _is_of_this_run(self, point: Point, where: str) -> bool:
        if point.stretch != FORMAT_1:
            return self.lineage.is_of_this_run(point.stretch)
        own = [candidate.where for candidate in self._candidates if candidate.kind != "source"]
        return where in [place if is_url(place) else str(Path(place).resolve()) for place in own]


def _has_ended(saved: Checkpoint, config: Config) -> bool:
    """At its length, or where this very command told it to stop."""
    stop_after = saved.manifest.settings.run.stop_after
    return saved.manifest.sync.done or saved.step == stop_after == config.run.stop_after


def choose_start(config: Config, world: World, history: History, restarted: bool) -> Start:
    """`never` and a named checkpoint are carried out once. The same command then goes on. Collective."""
    chooser = _Chooser(config, world, history)
    resume = config.checkpoint.resume
    if resume == "auto":
        return chooser.going_on(chooser.newest())
    if chooser.was_asked_before(restarted):
        try:
            saved = chooser.newest()
        except InputError:  # Nothing is whole, so all there is to do is what was asked.
            saved = None
        if saved and (resume != "never" or restarted or not _has_ended(saved, config)):
            log.info("checkpoint.resume = %r has been carried out, with these settings, so the run goes on.", resume)
            return chooser.going_on(saved)
        if resume == "never" and not saved and chooser.lineage.skipped():
            return chooser.going_on(None)

    if resume == "never":
        return chooser.start("started", None, None)
    try:
        return chooser.named()
    except Damaged as reason:
        raise InputError(f"cannot resume from checkpoint.resume = {resume!r}: {reason}.") from None
