"""Real islands with a tiny real model, through seeded series of accidents. The rules are checked after each."""

import json
import random
import shutil
from contextlib import suppress

import pytest

from skerry import InputError, ranges
from skerry.checkpoint.format.manifest import decode
from skerry.cli import main
from skerry.cli.stores import open_store
from skerry.diloco.log.records import Record
from skerry.diloco.past import latest_header
from skerry.diloco.resume import latest_header_in
from tests.command import events
from tests.diloco.fleet import Fleet

ROUND = 5
EPOCHS = 3
SETTINGS = {"run.epochs": EPOCHS, "diloco.inner_steps": ROUND, "diloco.stall_timeout": 2, "data.batch_size": 8}
SETTINGS |= {"checkpoint.every": 7, "checkpoint.keep": 2, "data.val_tokens": 512, "optim.warmup_steps": 0}
SITES = "ab"


class Story:
    """A state goes by the set of updates that have been merged into it."""

    def __init__(self, fleet, seed):
        self.fleet = fleet
        self.random = random.Random(seed)
        self.store = fleet.settings["diloco.store"]
        self.backup = fleet.folder / "backup"
        self.states = {}  # By the id of a record, or by the digest of a checkpoint's lanes.
        self.jobs = 0

    # ---- Looking

    def log(self):
        """The store's latest header, and the merges that lead to it."""
        store = open_store(str(self.store))
        run = store.find_run()
        if run is None:
            return None, []
        header = latest_header(store, run)
        records = [store.read(run.keys.record(number), Record) for number in range(header.records)]
        for record in records:
            merges = [records[number].merge for number in ranges.rows_in(record.after.history)]
            updates = {update.offer for merge in merges if merge for update in merge.updates.values()}
            self.states[record.after.record_id] = self.states.get(run.origin.lanes_digest, frozenset()) | updates
        return header, list(filter(None, (records[number].merge for number in ranges.rows_in(header.history))))

    def on_disks(self):
        found = set()
        for path in self.fleet.folder.glob(f"[{SITES}]/**/checkpoint.json"):
            header = latest_header_in(decode(path.read_bytes(), path).sync)
            found.add(self.states.setdefault(header.lanes_digest, self.states.get(header.record_id, frozenset())))
        return found

    def step(self):
        header, _ = self.log()
        return header.step if header else 0

    def tokens(self):
        header, _ = self.log()
        return header and header.tokens

    def run(self, *names, steps=None, settings=None, join=False):
        """Returns the exit statuses."""
        own = {"run.stop_after": steps and self.step() + steps} | (settings or {})
        for name in names:
            (self.fleet.join if join and self.log()[0] else self.fleet.start)(name, own)
        return [self.fleet.status(name) for name in names]

    def train(self, *names, steps):
        """A site is turned away only if it has merges that the store has lost, or those of an earlier run."""
        for name, status in zip(names, self.run(*names, steps=steps), strict=True):
            last_line = self.fleet.log(name).splitlines()[-1]
            assert status == 0 or "lacks those merges" in last_line or "checkpoint is of run" in last_line, last_line

    def guest(self):
        self.jobs += 1
        return f"guest-{self.jobs}"

    # ---- Accidents

    def ordinary_job(self):
        self.train(self.random.choice(SITES), steps=self.random.randrange(2, 4 * ROUND))

    def two_at_once(self):
        self.train(*SITES, steps=2 * ROUND)

    def short_job_on_a_fresh_disk(self):
        assert self.run(self.guest(), steps=2, join=True) == [0]

    def bad_learning_rate(self):
        assert self.run(self.guest(), steps=1, join=True) == [0]  # It merges what others have left.
        before, _ = self.log()
        name = self.guest()
        assert self.run(name, settings={"optim.lr": 30}, join=True) == [0 if before.done else 1]
        assert all(not merge.contributions.get(name) for merge in self.log()[1])

    def reused_url(self):
        before = self.tokens()
        if before is not None:
            assert self.run(self.guest(), settings={"run.seed": 5}) == [2]
            assert self.tokens() == before

    def clone(self):
        """Of a site's disk, with the site's name. Either may be turned away, or both may run in turn."""
        name = self.random.choice(SITES)
        clone = self.guest()
        with suppress(FileNotFoundError):
            shutil.copytree(self.fleet.folder / name, self.fleet.folder / clone)
        stop = {"run.stop_after": self.step() + 2 * ROUND}
        self.fleet.start(name, stop)
        self.fleet.start(clone, stop | {"diloco.island": name})
        assert {self.fleet.status(name), self.fleet.status(clone)} <= {0, 2}

    def rollback(self):
        before, _ = self.log()
        step = self.random.randrange(max(0, self.step() - 2 * ROUND), self.step() + 1)
        if main(["rollback", str(self.store), "--to", str(step)]) == 0:
            after, _ = self.log()
            assert (after.step <= step, after.tokens < before.tokens) == (True, True)
            given_up = self.fleet.folder / self.guest()
            assert main(["export", str(self.store), "--step", str(before.step), "--out", str(given_up)]) == 0

    def store_is_copied(self):
        shutil.rmtree(self.backup, ignore_errors=True)
        with suppress(FileNotFoundError):
            shutil.copytree(self.store, self.backup)

    def store_is_put_back(self):
        if self.backup.exists():
            shutil.rmtree(self.store, ignore_errors=True)
            shutil.copytree(self.backup, self.store)

    def store_is_lost(self):
        shutil.rmtree(self.store, ignore_errors=True)
        self.ordinary_job()

    # ---- The rules

    def check(self, on_disks_before):
        header, merges = self.log()
        kept = self.on_disks() | ({self.states.get(header.record_id, frozenset())} if header else set())
        for state in on_disks_before:
            assert any(state <= own for own in kept), "the only copy of some merges has been deleted"
        if header is None:
            return
        rows = [row for merge in merges for own in merge.contributions.values() for row in ranges.rows_in(own.rows)]
        assert len(rows) == len(set(rows)), "a row was merged twice"
        assert header.tokens == 16 * sum(map(header.leases.merged, header.pools))
        assert main(["verify", str(self.store)]) == 0

    def finish(self, capsys):
        """The URL is enough to see the run to its end, and exit 0 means that it is done and sound."""
        name = self.guest()
        assert self.run(name, join=True) == [0]
        capsys.readouterr()
        assert main(["status", str(self.store), "--json"]) == 0
        status = json.loads(capsys.readouterr().out)
        assert status["state"] == "done"
        assert EPOCHS <= status["epochs"] < 1.01 * EPOCHS
        assert events(self.fleet.folder / name, "eval")[-1]["val_loss"] < 1.5


ACCIDENTS = [
    Story.ordinary_job,
    Story.two_at_once,
    Story.short_job_on_a_fresh_disk,
    Story.bad_learning_rate,
    Story.reused_url,
    Story.clone,
    Story.rollback,
    Story.store_is_copied,
    Story.store_is_put_back,
    Story.store_is_lost,
]


def tell(seed, corpus, folder, capsys):
    settings = SETTINGS | {"data.train": corpus, "data.val": corpus, "diloco.fragments": 1 + seed % 2}
    with Fleet(folder, settings | {"diloco.delay": seed % 3}, store=folder / "store") as fleet:
        story = Story(fleet, seed)
        story.train("a", steps=2 * ROUND)
        accidents = [*ACCIDENTS, Story.ordinary_job, Story.ordinary_job]
        story.random.shuffle(accidents)
        for accident in accidents:
            story.log()
            before = story.on_disks()
            try:
                accident(story)
                story.check(before)
            except (AssertionError, InputError) as error:
                raise AssertionError(f"{accident.__name__} of {[own.__name__ for own in accidents]}") from error
        story.finish(capsys)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_no_series_of_accidents_breaks_a_rule(seed, corpus, tmp_path, capsys):
    tell(seed, corpus, tmp_path, capsys)
