"""Real islands as threads: their own sync, exchange thread, protocol and objects, in a real folder.

Only training is a stand-in: a step moves the weights by a function of its rows.
"""

import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from skerry.checkpoint.format.manifest import Manifest, Provenance, decode, encode
from skerry.checkpoint.format.tensors import write_parts
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.cli.stores import open_store
from skerry.config.diloco import LOCAL_STORE
from skerry.diloco.island import LoopHooks, island_of
from skerry.diloco.log.records import Record
from skerry.diloco.past import latest_header
from skerry.diloco.sync import DilocoSync
from skerry.models.registry import model_spec
from skerry.parallel.parts import Part
from skerry.parallel.world import World
from tests.ranks import configure

SETTINGS = {"diloco.inner_steps": 4, "run.steps": 12, "diloco.delay": 0}
SETTINGS |= {"diloco.outer_lr": 0.7, "diloco.outer_momentum": 0.6}
SPEC = model_spec(configure(), None)


def drawn(seed):
    generator = np.random.default_rng(seed)
    return {name: generator.standard_normal(shape, np.float32) for name, shape in SPEC.shapes().items()}


def train_on(weights, rows):
    """In place. It depends on the weights too, so that it matters when a result lands."""
    for name, noise in drawn([1, *rows]).items():
        weights[name] -= np.float32(0.1) * weights[name] + np.float32(0.1) * noise


def checkpoint_of(folder, name):
    path = folder / f"{name}.json"
    return Checkpoint(folder, decode(path.read_bytes(), path)) if path.exists() else None


class Sites(ExitStack):
    """Islands that meet in `folder`/store."""

    def __init__(self, folder, settings=None, store="store"):
        super().__init__()
        self.folder = folder / store
        self.settings = SETTINGS | {"diloco.store": self.folder} | (settings or {})
        self._pool = self.enter_context(ThreadPoolExecutor(16))
        self._ended = threading.Event()
        self.callback(self._ended.set)

    def rate(self, step):
        return 1.0

    def path(self, key):
        """Of one of the run's objects."""
        return self.folder / open_store(str(self.folder)).run().id / key

    def records(self):
        store = open_store(str(self.folder))
        run = store.find_run()
        count = latest_header(store, run).records if run else 0
        return [store.read(run.keys.record(number), Record) for number in range(count)]

    def merges(self):
        return [record.merge for record in self.records() if record.merge]

    def merged_rows(self):
        """By island. No row is there twice."""
        rows = {}
        for merge in self.merges():
            for name, own in merge.contributions.items():
                rows.setdefault(name, []).extend(row for span in own.rows for row in range(*span))
        everyones = [row for own in rows.values() for row in own]
        assert len(everyones) == len(set(everyones))
        return rows

    def start(self, name, *arguments, **options):
        """A future of `train`."""
        return self._pool.submit(self.train, name, *arguments, **options)

    def run(self, names, **options):
        """Islands that start together, each with one more row a step than the last."""
        options["all_joined"] = threading.Barrier(len(names), timeout=60)  # Or one might be gone before it is seen.
        started = {
            name: self.start(name, {"diloco.min_islands": len(names), "data.batch_size": batch}, **options)
            for batch, name in enumerate(names, 1)
        }
        return {name: island.result(60) for name, island in started.items()}

    def train(
        self,
        name,
        settings=None,
        folder=None,
        stop_at=None,
        after_step=lambda step: None,
        went_back_at=0,
        all_joined=None,
        data="data",
        rows_per_epoch=None,
        checks=None,
    ):
        """Trains to the end or to `stop_at`. With a `folder`, it resumes from there, and saves there.

        `checks` makes the audit's from the island.
        """
        config = configure(self.settings, {"diloco.island": name, "run.dir": tempfile.gettempdir()}, settings or {})
        island = SimpleNamespace(weights=drawn(0), steps=[], rates=[], events=[])
        parts = {key: Part.whole(torch.from_numpy(values)) for key, values in island.weights.items()}
        own = {f"model/{key}": part for key, part in parts.items()}
        if saved := folder and checkpoint_of(folder, name):
            saved.fill(own)
        observer = SimpleNamespace(
            event=lambda kind, **fields: island.events.append({"event": kind, **fields}),
            section=lambda name: nullcontext(),
            latest=lambda kinds: [],
            first=lambda kinds: [],
        )
        model = SimpleNamespace(spec=SPEC, trained=parts, buffers={})
        data = SimpleNamespace(fingerprint=data, tokenizer=None, rows_per_epoch=rows_per_epoch, mix=None)
        hooks = LoopHooks(
            self._ended.is_set, weights_replaced=lambda: None, follow_mix=lambda mix: None, await_written=lambda: None
        )
        me = island_of(config, model, World(), data, observer, Provenance(), went_back_at, checks and checks(island))
        sync = DilocoSync(me, model, World(), saved, hooks)
        with closing(sync):
            if all_joined:
                all_joined.wait()
            island.joined_with = {key: values.copy() for key, values in island.weights.items()}
            while (
                sync.await_rows()
                and not (sync.must_stop or self._ended.is_set())
                and sync.progress < (stop_at or np.inf)
            ):
                island.steps.append(sync.rows().tolist())
                island.rates.append(sync.lr_scale)
                train_on(island.weights, island.steps[-1])
                sync.advance(targets=config.data.batch_size, lr=self.rate(sync.progress))
                after_step(sync.progress)
            with sync.global_weights():
                island.global_weights = {key: values.copy() for key, values in island.weights.items()}
            if folder:
                island.state = sync.state()
                files = {f"{name}.safetensors": write_parts(folder / f"{name}.safetensors", own | island.state.lent)}
                manifest = Manifest({}, "data", None, {}, Provenance(), island.state.record, files=files)
                (folder / f"{name}.json").write_bytes(encode(manifest))
            sync.leave()
            island.lacking = sync.lacking
        island.rounds = [event for event in island.events if event["event"] == "round"]
        return island


class Hub(Sites):
    """Islands that meet as they do at a coordinator: they wait for each other, and one run may follow another."""

    def __init__(self, settings=None):
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        waiting = {"diloco.min_islands": 2, "diloco.pacing": False}
        super().__init__(Path(folder.name), waiting | (settings or {}), LOCAL_STORE)
        self.callback(folder.cleanup)
        self.callback(self._pool.shutdown)
        self.callback(self._ended.set)
