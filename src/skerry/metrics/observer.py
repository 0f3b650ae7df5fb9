"""The loop's one handle on metrics, messages, diagnostics, trackers and profilers."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import psutil
import torch

from skerry.batch import StepBatches
from skerry.config import Config
from skerry.config.changes import sections_of
from skerry.data.sampling.loader import Data
from skerry.errors import InputError
from skerry.metrics import experts, ranks, startup
from skerry.metrics.console import Console
from skerry.metrics.diagnostics import Diagnostics
from skerry.metrics.events import METRICS, Counters, Event, EventFile, plain
from skerry.metrics.fields import (
    EvalFields,
    FitFields,
    RankMeasures,
    ReadyFields,
    RewardScores,
    Sample,
    StepFields,
    Training,
)
from skerry.metrics.lines import eval_status, sample_status, startup_summary
from skerry.metrics.meter import Meter, scores
from skerry.metrics.profilers import Profilers
from skerry.metrics.sections import Sections
from skerry.metrics.trackers import Trackers, named_in
from skerry.models.build import Model
from skerry.objectives.objective import Sums
from skerry.parallel.world import World
from skerry.redaction import redacted

log = logging.getLogger(__name__)


class _Warnings(logging.Handler):
    """Passes on the `skerry` loggers' warnings, until it is closed."""

    def __init__(self, take: Callable[[str], None]) -> None:
        super().__init__(logging.WARNING)
        self._take = take
        logging.getLogger("skerry").addHandler(self)

    def handle(self, record: logging.LogRecord) -> bool:
        """Without a handler's own lock, which two threads would take in other orders with the observer's."""
        self._take(redacted(record.getMessage()))
        return True

    def close(self) -> None:
        logging.getLogger("skerry").removeHandler(self)
        super().close()


class Observer:
    """A context manager, entered on every rank. Rank 0 writes `metrics.jsonl`.

    Any thread may call `section` and `event`. The other methods are the training thread's.
    """

    def __init__(self, config: Config, world: World, conclude: Callable[[Path], str] | None = None) -> None:
        """`conclude` is called on rank 0 with the folder of a run that has trained, and gives a summary to show."""
        self._config = config
        self._world = world
        self._summarise = conclude
        self._dir = Path(config.run.dir)
        keeps_spans = config.profile.sections and (world.rank == 0 or config.profile.all_ranks)
        self._sections = Sections(world.device, keeps_spans, annotate=config.profile.torch)
        process_age = max(0.0, time.time() - psutil.Process().create_time())
        self._phases = {"import": round(process_age, 3)}
        self._metrics: EventFile | None = None  # On rank 0 only, as are the trackers.
        self._trackers: Trackers | None = None
        self._rank_metrics: EventFile | None = None
        self._diagnostics: Diagnostics | None = None
        # Keeps events in the order of their times, and guards `_unwritten`. Writing one may log a warning.
        self._lock = threading.RLock()
        self._latest: dict[str, Event] = {}  # By kind.
        self._first: dict[str, Event] = {}
        self._write_failed = False
        self._step: int | None = None  # None until start-up has ended.

    def __enter__(self) -> Self:
        config, world = self._config, self._world
        with ExitStack() as stack:
            self._console = stack.enter_context(closing(Console(config.log, world.rank, config.diloco.island)))
            # Written with the first other event, but timed from here.
            self._unwritten = [_event("start", **startup.start_fields(config, world))]
            self._latest["start"] = self._unwritten[0]
            self._outputs = stack.enter_context(ExitStack())
            profilers = Profilers(config.profile, self._dir, world, self._sections, self._console.say)
            self._profilers = stack.enter_context(closing(profilers))
            self._stack = stack.pop_all()
        return self

    def open(self, config: Config) -> None:
        """Begins to write in the run folder. Call once what an earlier run left there has been set aside."""
        world = self._world
        self._latest["start"]["config"] = sections_of(config)  # By now it has the defaults of its kind of run.
        if world.rank == 0:
            self._metrics = self._outputs.enter_context(closing(_open(self._dir / METRICS)))
            self._outputs.push(self._conclude)  # It runs once the profilers have written what the report reads.
            self._outputs.enter_context(closing(_Warnings(self._warned)))
            self._trackers = self._outputs.enter_context(
                closing(Trackers(named_in(config), config.log.tracker_timeout))
            )
        if "ranks" in config.log.diagnostics:
            path = self._dir / "ranks" / f"rank-{world.rank}.jsonl"
            self._rank_metrics = self._outputs.enter_context(closing(_open(path)))

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._console.end_bar()
        if self._metrics and not self._unwritten:
            reason = f"{type(error).__name__}: {error}" if error else None
            self.event("end", step=self._step, error=reason)
        self._stack.__exit__(kind, error, traceback)

    def _conclude(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._step is None or self._summarise is None:
            return
        summary = self._summarise(self._dir)
        if not error:
            self._console.say(summary)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Times a part of start-up."""
        started = time.perf_counter()
        with self._sections.section(f"start-up: {name}"):
            yield
        self._phases[name] = round(self._phases.get(name, 0) + time.perf_counter() - started, 3)

    def section(self, name: str) -> AbstractContextManager[None]:
        """Times a piece of work, on any thread. The training thread's outermost ones make the time split."""
        return self._sections.section(name)

    def event(self, name: str, /, **fields: Any) -> None:
        """Adds a line to `metrics.jsonl`, from any thread. Does nothing off rank 0."""
        if self._metrics is None:
            return
        with self._lock:
            event = _event(name, **fields)
            self._latest[name] = event
            self._first.setdefault(name, event)
            earlier = self._unwritten
            self._unwritten = []
            self._write(self._metrics, *earlier, event)
            if self._trackers:
                self._trackers.send(event)

    def _warned(self, message: str) -> None:
        self.event("warning", step=self._step, message=message)

    def latest(self, kinds: Iterable[str]) -> list[Event]:
        """The last event of each kind that there has been, as strict JSON allows it. For any thread."""
        return [plain(self._latest[kind]) for kind in kinds if kind in self._latest]

    def first(self, kinds: Iterable[str]) -> list[Event]:
        """As `latest`, but the first of this start."""
        return [plain(self._first[kind]) for kind in kinds if kind in self._first]

    def _write(self, file: EventFile, *events: Mapping[str, object]) -> None:
        try:
            file.write(*events)
        except OSError as error:
            if not self._write_failed:
                self._write_failed = True
                log.warning("cannot write metrics in %s: %s. Training goes on.", self._dir, error)

    def start(self, model: Model, fit: FitFields, data: Data, step: int, steps: int, failed_at: float | None) -> None:
        """Ends start-up, with `step` steps done already, and perhaps after a failure. Collective."""
        setup = startup.setup_fields(self._config, self._world, model)
        ready: ReadyFields = {**setup, "fit": fit, "step": step, "steps": steps, "phases": self._phases}
        if failed_at:
            ready["restart_s"] = round(time.time() - failed_at, 3)
        elif step:
            ready["restart_s"] = round(sum(self._phases.values()), 3)
        self.event("ready", **ready)
        self._console.say(startup_summary(ready))
        self._data = data
        self._balancer = model.network.balancer
        if self._balancer:
            self._balancer.take_load()  # That of a pass to compile with.
        self._hosts = ready["hosts"]
        self._step = step
        self._first_step = True
        self._sections.take_seconds()  # Start-up is no part of the first step's time split.
        self._meter = Meter(model.spec, ready["peak_tflops"], step)
        if set(self._config.log.diagnostics) - {"ranks", "experts"}:
            self._diagnostics = Diagnostics(self._config.log, model, self._world, self.event)
        self._profilers.start()

    def watching(self, step: int) -> AbstractContextManager[None]:
        """Open around a step's forward and backward passes."""
        return self._diagnostics.watching(step) if self._diagnostics else nullcontext()

    def gradients(self, grads: dict[str, torch.Tensor], finite: torch.Tensor) -> None:
        """Call after a step's last backward pass, before clipping. Collective."""
        if self._diagnostics:
            self._diagnostics.gradients(grads, finite)

    def step(
        self,
        step: int,
        steps: int,
        scalars: Mapping[str, torch.Tensor],
        lr: float,
        batches: StepBatches,
        counters: Counters,
        last: bool,
    ) -> None:
        """Call after every step. Collective, and waits for the device, only when it logs."""
        assert self._step is not None, "start() comes first"
        before = self._step
        self._step = step
        self._meter.add(scalars, batches)
        # Between islands the count can jump, so a line is due on passing a multiple, and not only on meeting one.
        every = self._config.log.every
        due = before // every < step // every
        if self._first_step or last or due:
            self._first_step = False
            self._log(step, steps, lr, counters)
            if batches.outcome and batches.outcome.best:
                self.event("answers", step=step, best=batches.outcome.best, worst=batches.outcome.worst)
        if self._diagnostics:
            self._diagnostics.stepped(step, batches)
        self._profilers.step(before, step)
        self._console.advance(step, steps, last)

    def _log(self, step: int, steps: int, lr: float, counters: Counters) -> None:
        progress, interval = self._meter.take(step, steps)
        split = ranks.split(self._sections.take_seconds(), interval.seconds, interval.steps)
        own: RankMeasures = {**split, **ranks.memory(self._world.device)}
        attended = interval.attended if self._world.speaks_for_its_rows else 0
        reports = self._world.host.gather({"measures": own, "attended": attended})
        utilisation = self._meter.utilisation(interval, sum(report["attended"] for report in reports))
        training: Training = {"step": step, "steps": steps, **progress, **utilisation, "lr": lr, **counters}
        loads = experts.take_loads(self._balancer, self._world) if self._balancer else None
        if self._rank_metrics:
            self._write(self._rank_metrics, _event("step", rank=self._world.rank, **training, **own))
        if not self._metrics:
            return
        island = ranks.combine([report["measures"] for report in reports], self._hosts)
        line: StepFields = {**training, **island}
        if "position" in counters and (epochs := self._data.epochs(counters["position"])):
            line["epochs"] = {source: round(count, 5) for source, count in epochs.items()}
        if loads is not None:
            line |= experts.summary(loads)
            if "experts" in self._config.log.diagnostics:
                self.event("experts", step=step, loads=loads.double().round(decimals=4).tolist())
        self.event("step", **line)
        self._console.logged(line)

    def evaluated(self, step: int, sums: Mapping[str, Sums], rewards: RewardScores | None = None) -> EvalFields:
        """Records a validation, given each source's sums."""
        by_reward = self._config.objective.goes_by_reward
        line: EvalFields = {"step": step, **scores(sums, self._data.val_bytes, rewards, by_reward)}
        self.event("eval", **line)
        self._console.say(eval_status(line))
        return line

    def sampled(self, step: int, samples: list[Sample]) -> None:
        self.event("sample", step=step, samples=samples)
        self._console.say("\n".join(sample_status(step, sample) for sample in samples))


def _event(name: str, /, **fields: Any) -> Event:
    return {"event": name, "time": time.time(), **fields}


def _open(path: Path) -> EventFile:
    try:
        return EventFile(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}. Choose another run.dir.") from None
