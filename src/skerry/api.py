"""What Python users call. Each function imports what it needs, so that `import skerry` stays quick.

They raise InputError for bad input, and RunError for a run that cannot go on.
"""

import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from skerry.config import Config
from skerry.errors import InputError
from skerry.metrics.events import METRICS, Event, read_events
from skerry.metrics.fields import EvalFields
from skerry.metrics.trackers import Tracker

if TYPE_CHECKING:
    from skerry.inference import Place

Where = str | os.PathLike[str]


def train(config: Config | Where, *, trackers: Sequence[Tracker] = (), tune_allocator: bool = False) -> int:
    """Train one island, as `skerry train` does, and return that command's exit status.

    `config` may be the path of a run file, a run folder or a store. `trackers` are fed beside those that it names.
    `tune_allocator` gives this process the command's allocator for good, which is faster on a CPU.
    """
    from skerry.cli.arguments import config_at
    from skerry.cli.train import train_as_stored
    from skerry.metrics.following import following
    from skerry.parallel.device import as_a_guest
    from skerry.training.start import train_island

    for tracker in trackers:
        if isinstance(tracker, type) or not callable(getattr(tracker, "log", None)):
            raise InputError(f"{tracker!r} is no tracker. Pass an object with a method log(step, values).")
    where = None
    if not isinstance(config, Config):
        where = os.fspath(config)
        config = config_at(where, [])
    with following(_islands_of(config.run.dir)[0], trackers, config.log.tracker_timeout), as_a_guest(tune_allocator):
        status = train_as_stored(where, config)
        return train_island(config, is_guest=True) if status is None else status


def _islands_of(run: Where) -> list[Path]:
    from skerry.cli.run_folder import islands_in

    run_dir = Path(run).expanduser()
    return islands_in(run_dir) or [run_dir]


@contextmanager
def _placed(model: Where, base: Where | None, trust_remote_code: bool) -> Iterator["Place"]:
    from skerry.cli.stores import weights_in
    from skerry.inference import Place
    from skerry.parallel.device import as_a_guest

    with as_a_guest(tune_allocator=False), weights_in(os.fspath(model), trust_remote_code) as where:
        yield Place(where, trust_remote_code, os.fspath(base) if base else None)


def evaluate(
    model: Where,
    data: Where | Sequence[Where | Mapping[str, object]] | Mapping[str, object] | None = None,
    *,
    compute: Mapping[str, object] | None = None,
    base: Where | None = None,
    trust_remote_code: bool = False,
) -> EvalFields:
    """The fields of an `eval` event, as `skerry eval --json` gives them.

    `data` is what `data.val` takes, or a dict of keys of that section. Unset, it is the run's validation data.
    """
    from skerry import inference

    section = data if isinstance(data, Mapping) else {} if data is None else {"val": data}
    with _placed(model, base, trust_remote_code) as place:
        return inference.evaluate(place, [], {"data": section, "compute": compute or {}})


def generate(
    model: Where,
    prompt: str | Sequence[Mapping[str, Any]] = "",
    *,
    chat: bool = False,
    tokens: int = 200,
    temperature: float = 0.8,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int = 0,
    device: str = "auto",
    base: Where | None = None,
    trust_remote_code: bool = False,
) -> str:
    """The prompt and what follows it. With `chat`, or for a list of messages, the reply alone."""
    from skerry.inference import Sampling, Speaker, load

    sampling = Sampling(tokens, temperature, top_k, top_p, seed)
    with _placed(model, base, trust_remote_code) as place:
        speaker = Speaker(load(place, device), sampling)
        if not isinstance(prompt, str):
            return speaker.reply([dict(message) for message in prompt])
        return speaker.reply([{"role": "user", "content": prompt}]) if chat else speaker.continued(prompt)


def load_model(
    model: Where, *, device: str = "cpu", base: Where | None = None, trust_remote_code: bool = False
) -> tuple[Any, Any]:
    """The model and its tokenizer, both of `transformers`, with any adapters merged. A run on ids has no tokenizer."""
    from transformers import AutoTokenizer

    from skerry.inference import load

    with _placed(model, base, trust_remote_code) as place:
        loaded = load(place, device)
    if loaded.tokenizer is None:
        return loaded.model, None
    with tempfile.TemporaryDirectory() as folder:
        loaded.tokenizer.save(folder)
        return loaded.model, AutoTokenizer.from_pretrained(folder)


def export(
    run: Where,
    out: Where,
    *,
    adapter: bool = False,
    dtype: str | None = None,
    shard_gb: float | None = None,
    base: Where | None = None,
    trust_remote_code: bool = False,
) -> Path:
    """Write a run's model, as `skerry export` does, and return its folder."""
    from skerry.cli.export import export

    folder = Path(out).expanduser()
    export(os.fspath(run), folder, adapter, dtype, shard_gb, os.fspath(base) if base else None, trust_remote_code)
    return folder


def read_metrics(run: Where, event: str | None = None) -> list[Event]:
    """A run's events, or those of one kind, without the steps that a resume or a rollback has abandoned.

    For a folder of islands, those of the first.
    """
    from skerry.report.history import living

    run_dir = _islands_of(run)[0]
    if not (run_dir / METRICS).is_file():
        raise InputError(f"{run_dir} has no {METRICS}. Name a run folder.")
    return [own for own in living(read_events(run_dir)) if event in (None, own["event"])]
