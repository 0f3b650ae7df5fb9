"""The one writer of a run's history, in its folder and on its remote. Only rank 0 calls it.

These hold whenever the process is killed:

- The lineage is written before anything is done on its word. Dead checkpoints that are left go at the next start.
- The run folder's lineage and the remote's are the same log, though one may be further on.
- The newest living checkpoint and the last healthy one are never removed.
"""

import errno
import logging
import secrets
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from skerry.checkpoint.format.lineage import Abandoned, JobRequest, Lineage, Point, Reason, Stretch
from skerry.checkpoint.format.manifest import MANIFEST, UNFINISHED, Manifest
from skerry.checkpoint.history import retention
from skerry.checkpoint.history.catalogue import Catalogue, stored_lineage, survey
from skerry.checkpoint.history.folder import ASIDE, HOME, Folder, write_whole
from skerry.checkpoint.history.remote import Remote
from skerry.config import Config, dump_config
from skerry.config.load import is_as_dumped
from skerry.errors import InputError, RunError
from skerry.ranges import Ranges
from skerry.redaction import redacted

log = logging.getLogger(__name__)
DISK_FULL = (errno.ENOSPC, errno.EDQUOT)
_TRACKER_IDS = (".wandb-id", ".mlflow-id")
SHORTAGE = "out-of-memory.json"
"""In a run folder, once a job has run out of device memory."""
_OF_ONE_RUN = (
    SHORTAGE,
    "config.toml",
    "metrics.jsonl",
    "metrics.csv",
    "samples.csv",
    "report.html",
    "trace.json",
    "tensorboard",
    "ranks",
)
"""With the trackers' ids, what a new run in the same folder must not add to."""


def new_stretch(reason: Reason, parent: Point | None, request: JobRequest, source: str | None = None) -> Stretch:
    return Stretch(secrets.token_hex(6), reason, parent, request, time.time(), redacted(source))


def _label(stretch: Stretch) -> str:
    """Of the folder for what a stretch sets aside."""
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{stretch.id[:6]}"


class History:
    """The training thread uses it at the start and the end, and the writer thread in between."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.folder = Folder(Path(config.run.dir) / HOME)
        url = config.checkpoint.remote
        self.remote = Remote(url, config.data.retries) if url else None
        self.lineage = Lineage()
        self.abandoned: Abandoned | None = None
        """It takes effect with the next checkpoint, so that the run is never without one."""
        self._has_lost_remote = False

    # ---- Starting

    def take_stock(self, request: JobRequest) -> tuple[Catalogue, Catalogue]:
        """Finds the lineage. Returns what the run folder holds, and what the remote does."""
        local = survey(self.folder)
        self.lineage = local.lineage
        if not self.remote:
            return local, Catalogue()
        self.remote.check_writable()
        remote = survey(self.remote)
        if not local.lineage.extends(remote.lineage):
            self._check_remote_is_ours(local, remote.lineage, request)
            self.lineage = remote.lineage
        return local, remote

    def _check_remote_is_ours(self, local: Catalogue, theirs: Lineage, request: JobRequest) -> None:
        """The remote knows of stretches that the run folder does not. That is right after a move or a lost disk."""
        assert theirs.head
        writer = theirs.head.request
        is_ours = theirs.extends(local.lineage)
        if not local.lineage.head and writer.dir != request.dir:
            is_ours = request.resume in ("auto", writer.resume) and not local.manifests
            is_ours &= request.resume == "auto" or request.settings == writer.settings
        if not local.lineage.head and writer.island and request.island and writer.island != request.island:
            is_ours = False
        if not is_ours:
            island = f"the island {writer.island} in " if writer.island else ""
            raise InputError(
                f"checkpoint.remote = {str(self.remote)!r} holds another history, written by {island}{writer.dir}. "
                "Give each run and each island a remote of its own. To go on with that one, use an empty run.dir."
            )

    def begin(self, stretch: Stretch, is_new_run: bool, resolved: Config | None) -> None:
        """Makes a job's stretch the living one, sets aside all that this leaves dead, and writes `config.toml`."""
        label = _label(stretch)
        run_dir = self.folder.run_dir
        stale: tuple[str, ...] = ()
        if is_new_run:
            stale = (*_OF_ONE_RUN, *_TRACKER_IDS)
        elif self._is_a_copy(stretch.request):
            stale = _TRACKER_IDS
        moved = [run_dir / name for name in stale if (run_dir / name).exists()]
        self.folder.set_aside(moved, label)

        lineage = self.lineage.followed_by(stretch)
        if self.remote:
            self.remote.write_lineage(lineage)
        self._on_a_full_disk(lambda: self.folder.write_lineage(lineage))
        self.lineage = lineage

        local = survey(self.folder)
        dead = [self.folder.path(step) for step in sorted([*local.dead(lineage), *local.damaged])]
        aside = self.folder.set_aside(dead, label)
        if is_new_run and (moved or dead):
            log.warning("the earlier run is now in %s.", aside)
        elif dead:
            names = ", ".join(path.name for path in dead)
            log.warning("what is no part of this history is now in %s: %s.", aside / HOME, names)
        if self.remote:
            self._clear_remote(self.remote, label)
        if resolved:
            self.write_config(resolved, is_first_job=len(lineage.stretches) == 1 and not local.manifests)

    def write_config(self, resolved: Config, is_first_job: bool = False) -> None:
        """A run file may lie in the folder that it names, and Skerry's own may have been given comments."""
        path = self.folder.run_dir / "config.toml"
        assert self.lineage.head
        if path.exists() and (is_first_job or not is_as_dumped(path)):
            aside = self.folder.set_aside([path], _label(self.lineage.head))
            log.warning("Skerry keeps the run's settings in %s, so the file that was there is now in %s.", path, aside)
        self._on_a_full_disk(lambda: write_whole(path, dump_config(resolved).encode()))

    def _is_a_copy(self, request: JobRequest) -> bool:
        """Then the run that it was copied from may go on writing to its trackers."""
        head = self.lineage.head
        return head is not None and head.request.dir != request.dir and Path(head.request.dir).is_dir()

    def _clear_remote(self, remote: Remote, label: str) -> None:
        found = survey(remote)
        dead = found.dead(self.lineage)
        for step, reason in found.damaged.items():
            if reason == UNFINISHED:
                remote.remove(step)
            else:
                dead.append(step)
        for step in dead:
            remote.set_aside(step, label)
        if dead:
            log.info("The remote's abandoned checkpoints are now in %s/%s/%s.", remote, ASIDE, label)

    # ---- Room

    def _living(self) -> dict[int, Manifest]:
        return survey(self.folder).living(self.lineage)

    def _droppable(self, living: dict[int, Manifest], sound_until: int) -> list[int]:
        return retention.droppable(living, self._config.checkpoint, sound_until, self.lineage.rollback_point())

    def check_room(self, stretch: Stretch, each: int, steps_left: int) -> bool:
        """Refuses a disk that cannot hold a new checkpoint, of about `each` bytes, beside the one before.

        Returns False if it holds the run's only one, but none of those that the defaults would add on the way.
        """
        config = self._config.checkpoint
        living = survey(self.folder).living(self.lineage.followed_by(stretch))
        free = self.folder.free_bytes()
        room = free + sum(living[step].bytes for step in self._droppable(living, max(living, default=0)))
        saves = 1 + (steps_left - 1) // config.every if config.every else 1
        saves_again = saves > 1 or bool(config.keep_best) or bool(config.minutes and "minutes" in config.changed())
        # A run's first checkpoint has to stay until its second is whole.
        needed = each * (2 if saves_again and not living else 1)
        if room < needed:
            aside = self.folder.run_dir / ASIDE
            once = "checkpoint.every = 0, and no checkpoint.minutes or checkpoint.keep_best"
            saving_once = f" With {once}, it would fit." if room >= each else ""
            raise InputError(
                f"a checkpoint takes about {each / 1e6:,.1f} MB, and the last one stays until the next is whole. "
                f"That needs {needed / 1e6:,.1f} MB more in {self.folder.home}, which has {room / 1e6:,.1f} MB. "
                f"Make room{f', as by emptying {aside}' if aside.exists() else ''}, or choose another run.dir."
                + saving_once
            )
        permanent = min(saves, steps_left // config.keep_every) if config.keep_every else 0
        if permanent and room < each * (permanent + 1):
            log.warning(
                "checkpoint.keep_every will keep %d more checkpoints, and %s has room for %d. The run stops when it "
                "is full.", permanent, self.folder.home, room // each,
            )  # fmt: skip
        elif saves_again and room < each * min(saves, config.keep + (0 if living else 1)):
            log.warning("%s has no room for all of checkpoint.keep, so fewer may stay.", self.folder.home)
        if living or room >= 2 * each:
            return True
        log.warning("%s has room for one checkpoint, so the run saves only when it ends.", self.folder.home)
        return False

    def make_room(self, needed: int, sound_until: int) -> None:
        """Drops the oldest checkpoints, if that leaves `needed` bytes free."""
        lacking = needed - self.folder.free_bytes()
        living = self._living() if lacking > 0 else {}
        droppable = self._droppable(living, sound_until)
        if lacking > sum(living[step].bytes for step in droppable):
            return
        while lacking > 0:
            self._drop(step := droppable.pop(0))
            lacking -= living[step].bytes

    def drop_one(self, sound_until: int) -> bool:
        """For a disk that is fuller than it says, as under a quota. False if none can go."""
        if droppable := self._droppable(self._living(), sound_until):
            self._drop(droppable[0])
        return bool(droppable)

    def _drop(self, step: int) -> None:
        log.debug("The disk is full, so step-%d goes early.", step)
        self.folder.remove(step)

    def _on_a_full_disk(self, write: Callable[[], None]) -> None:
        """Writes a small file, at the price of a checkpoint if need be."""
        try:
            write()
        except OSError as error:
            living = self._living()
            # Nothing is known here of the newest one's health, so the one before it stays too.
            if error.errno not in DISK_FULL or not self.drop_one(sound_until=max(living, default=0) - 1):
                raise
            write()

    # ---- Saving

    def _fork(self, reason: Reason, step: int) -> Stretch:
        head = self.lineage.head
        assert head, "begin() comes first"
        return new_stretch(reason, self.lineage.at(step), head.request)

    def publish(self, manifest: Manifest, sound_until: int) -> None:
        """Makes a checkpoint of the partial folder, and prunes."""
        if not self.lineage.extends(stored_lineage(self.folder)):
            raise RunError(f"another job has taken over {self.folder.run_dir}. Give each job a run.dir of its own")
        lineage = self.lineage
        if self.abandoned:
            lineage = lineage.followed_by(self._fork("healed", self.abandoned.after))
            if self.abandoned.is_set_aside:
                self._set_aside_dead(lineage)
        self.folder.publish(replace(manifest, lineage=lineage))
        self.lineage = lineage
        self.abandoned = None
        self._prune(self.folder, sound_until)

    def _set_aside_dead(self, lineage: Lineage) -> None:
        """They are of merges that the run has given up, and may be the only copy of those."""
        assert lineage.head
        dead = [self.folder.path(step) for step in survey(self.folder).dead(lineage)]
        aside = self.folder.set_aside(dead, _label(lineage.head))
        if dead:
            log.warning("this island's checkpoints from after the split are now in %s.", aside / HOME)

    def _prune(self, shelf: Folder | Remote, sound_until: int) -> None:
        found = survey(shelf)
        living = found.living(self.lineage)
        expendable = retention.expendable(living, self._config.checkpoint, sound_until, self.lineage.rollback_point())
        unfinished = [step for step, reason in found.damaged.items() if reason == UNFINISHED]
        for step in [*found.dead(self.lineage), *expendable, *unfinished]:
            shelf.remove(step)
        if stored_lineage(shelf) != self.lineage:
            shelf.write_lineage(self.lineage)

    def _check_remote_is_still_ours(self, remote: Remote) -> None:
        if not self._has_lost_remote and not self.lineage.extends(stored_lineage(remote)):
            self._has_lost_remote = True
            # From here the two logs differ, so that a later start does not take the other writer's for its own.
            self.lineage = self.lineage.followed_by(self._fork("parted", max(self._living(), default=0)))
            self.folder.write_lineage(self.lineage)
        if self._has_lost_remote:
            raise RunError("another job has taken it over. Give each run and each island a remote of its own")

    def begin_upload(self, step: int) -> None:
        assert self.remote
        self._check_remote_is_still_ours(self.remote)
        self.remote.remove(step)  # Under an older manifest, the new files would pass for damage.

    def finish_upload(self, step: int, sound_until: int) -> None:
        assert self.remote
        self._check_remote_is_still_ours(self.remote)
        self.remote.upload(self.folder.path(step), [MANIFEST])
        self._prune(self.remote, sound_until)

    def go_back(self, sound_until: int, skipped: Ranges) -> int | None:
        """After a divergence, makes the last healthy checkpoint the newest. Returns its step, if there is one."""
        if self.abandoned:
            sound_until = min(sound_until, self.abandoned.after)
        step = retention.last_healthy(self._living(), sound_until)
        source_step, _ = self.lineage.source() or (0, "")
        step = max(step or 0, source_step) or None
        stretch = replace(self._fork("skipped" if skipped else "diverged", step or 0), skipped=skipped)
        self.lineage = self.lineage.followed_by(stretch)
        self._on_a_full_disk(lambda: self.folder.write_lineage(self.lineage))
        if self.remote:
            try:
                self._check_remote_is_still_ours(self.remote)
                self.remote.write_lineage(self.lineage)
            except (InputError, RunError) as error:
                log.warning("checkpoint.remote has not heard of the divergence: %s.", error)
        return step
