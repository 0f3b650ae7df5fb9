"""Real islands as threads: their own sync, exchange thread, protocol and catching up, on a network in memory.

Only training is a stand-in: a step moves the weights by a function of its rows.
"""

import itertools
import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, nullcontext
from types import SimpleNamespace

import numpy as np
import torch

from skerry.checkpoint.format.manifest import FORMAT
from skerry.checkpoint.format.tensors import write_parts
from skerry.checkpoint.load.checkpoint import Checkpoint
from skerry.diloco.direct.blobs import Absent, BlobTable
from skerry.diloco.direct.driver import DirectExchange
from skerry.diloco.direct.network import Answer, FetchError
from skerry.diloco.sync import DilocoSync
from skerry.models.registry import model_spec
from skerry.parallel.parts import Part
from skerry.parallel.world import World
from tests.ranks import configure

SETTINGS = {"diloco.coordinator": "memory:1", "diloco.inner_steps": 4, "run.steps": 12, "diloco.delay": 0}
SETTINGS |= {"diloco.outer_lr": 0.7, "diloco.outer_momentum": 0.6}
SPEC = model_spec(configure(), None)


def drawn(seed):
    generator = np.random.default_rng(seed)
    return {name: generator.standard_normal(shape, np.float32) for name, shape in SPEC.shapes().items()}


def train_on(weights, rows):
    """In place. It depends on the weights too, so that it matters when a result lands."""
    for name, noise in drawn([1, *rows]).items():
        weights[name] -= np.float32(0.1) * weights[name] + np.float32(0.1) * noise


class Endpoint:
    """An island's Network, Fetcher and Coordinator."""

    keys = None
    bytes_sent = 0

    def __init__(self, hub, name):
        self.hub, self.name, self.address = hub, name, f"{name}:{next(hub.counter)}"
        self.blobs, self.fetcher = BlobTable(), self
        self.alive, self.asking, self.answer, self.disturbed = True, None, None, False
        hub.endpoints[self.address] = self

    def fetch(self, *batches):
        for request in itertools.chain(*batches):
            peer = self.hub.endpoints[request.address]
            self.hub.fetched.append((self.name, peer.name, request.key))
            self.hub.before_fetch(self.name, request)
            deadline, blob = time.monotonic() + 30, Absent.NOT_BEGUN
            while isinstance(blob, Absent):
                if not (self.alive and peer.alive) or time.monotonic() > deadline:
                    raise FetchError(request.address, "unavailable")
                blob = peer.blobs.get(request.key, 0.01)
                if blob is Absent.LACKING:
                    raise FetchError(request.address, "it does not have that", lacking=True)
            yield request, np.frombuffer(blob, np.uint8)[request.start : request.stop].copy()

    def disconnect_all_but(self, addresses):
        pass

    def call_coordinator(self, id, healthy):
        with self.hub.changed:
            self.hub.live.append(self)
        return self

    def quorum(self, data, round, note, give_up):
        hub = self.hub
        while True:
            with hub.changed:
                self.asking, self.answer = data, None
                while self.answer is None:
                    if not self.alive or give_up(float("inf"), True):
                        return None
                    if all(other.asking for other in hub.live):
                        everyone = [other.asking for other in hub.live]
                        for other in hub.live:
                            other.asking, other.answer = None, everyone
                        hub.changed.notify_all()
                    else:
                        hub.changed.wait(0.01)
            if not hub.loses_answer(self.name, json.loads(data["card"])):
                disturbed, self.disturbed = self.disturbed, False
                return Answer(self.answer, disturbed)
            self.disturbed = True

    def close(self):
        with self.hub.changed:
            self.alive = False
            self.hub.live = [other for other in self.hub.live if other is not self]


class Hub(ExitStack):
    """The network and the coordinator. A test may replace `before_fetch` and `loses_answer`."""

    def __init__(self, settings=None):
        super().__init__()
        self.settings = SETTINGS | (settings or {})
        self.counter, self.changed = itertools.count(), threading.Condition()
        self.endpoints, self.live, self.fetched = {}, [], []
        self._pool = self.enter_context(ThreadPoolExecutor(16))
        self._ended = threading.Event()
        self.callback(self._ended.set)

    def rate(self, step):
        return 1.0

    def before_fetch(self, name, request):
        pass

    def loses_answer(self, name, status):
        return False

    def connect(self, island, header):
        return DirectExchange(island, header, Endpoint(self, island.name))

    def start(self, name, *arguments, **options):
        """A future of `train`."""
        return self._pool.submit(self.train, name, *arguments, **options)

    def run(self, names, **options):
        """Islands that start together, each with one more row a step than the last."""
        started = {
            name: self.start(name, {"diloco.min_islands": len(names), "data.batch_size": batch}, **options)
            for batch, name in enumerate(names, 1)
        }
        return {name: island.result(60) for name, island in started.items()}

    def train(self, name, settings=None, folder=None, stop_at=None, after_step=lambda step: None):
        """Trains to the end or to `stop_at`. With a `folder`, it resumes from there, and saves there."""
        config = configure(self.settings, {"diloco.island": name, "run.dir": tempfile.gettempdir()}, settings or {})
        island = SimpleNamespace(weights=drawn(0), steps=[], rates=[], events=[])
        parts = {key: Part.whole(torch.from_numpy(values)) for key, values in island.weights.items()}
        own = {f"model/{key}": part for key, part in parts.items()}
        saved = None
        if folder and (folder / f"{name}.json").exists():
            saved = Checkpoint(folder, json.loads((folder / f"{name}.json").read_text()))
            saved.fill(own)
        observer = SimpleNamespace(
            event=lambda kind, **fields: island.events.append({"event": kind, **fields}),
            section=lambda name: nullcontext(),
            latest=lambda kinds: [],
        )
        sync = DilocoSync(
            config,
            SimpleNamespace(spec=SPEC, parts=parts, buffers={}),
            World(),
            SimpleNamespace(fingerprint="data", tokenizer=None, rows_per_epoch=None),
            observer,
            saved,
            should_stop=self._ended.is_set,
            weights_replaced=lambda: None,
            await_written=lambda: None,
            connect=self.connect,
        )
        with closing(sync):
            island.joined_with = {key: values.copy() for key, values in island.weights.items()}
            while not sync.done and not self._ended.is_set() and (stop_at is None or sync.progress < stop_at):
                island.steps.append(sync.rows().tolist())
                island.rates.append(sync.rate_scale)
                train_on(island.weights, island.steps[-1])
                sync.advance(targets=config.data.batch_size, lr=self.rate(sync.progress))
                after_step(sync.progress)
            if folder:
                lanes, record = sync.state()
                island.record = record
                files = {f"{name}.safetensors": write_parts(folder / f"{name}.safetensors", own | lanes)}
                (folder / f"{name}.json").write_text(
                    json.dumps({"format": FORMAT, "step": record["step"], "sync": record, "files": files})
                )
            sync.part()
        island.rounds = [event for event in island.events if event["event"] == "round"]
        return island
