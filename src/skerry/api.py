"""What Python users call. Each function imports what it needs, so that `import skerry` stays quick.

They raise InputError for bad input, and RunError for a run that cannot go on.
"""

import functools
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from pydantic import ConfigDict, InstanceOf, TypeAdapter, ValidationError

from skerry.config import Config
from skerry.config.changes import dotted
from skerry.config.complaints import shown
from skerry.config.load import Exactly, Flag, sections_from
from skerry.errors import InputError
from skerry.metrics.events import METRICS, Event, read_events
from skerry.metrics.fields import EvalFields
from skerry.storage.bucket import folder_of

if TYPE_CHECKING:
    from skerry.inference import ModelLocation

Where = str | os.PathLike[str]
Settings = Mapping[str, Any]
"""By section, as a run file has them, or by dotted key."""
P = ParamSpec("P")
T = TypeVar("T")

_DATA_KEYS = ("data.train", "data.val")


def _checked(function: Callable[P, T]) -> Callable[P, T]:
    """An argument that is unknown, or not of its annotated type, is bad input like any other."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            given = signature.bind(*args, **kwargs)
        except TypeError as error:
            takes = ", ".join(signature.parameters)
            raise InputError(f"skerry.{function.__name__}: {error}. It takes {takes}.") from None
        for name, value in given.arguments.items():
            annotation = signature.parameters[name].annotation
            try:
                adapter = TypeAdapter(annotation, config=ConfigDict(arbitrary_types_allowed=True))
                given.arguments[name] = adapter.validate_python(value)
            except ValidationError:
                wanted = inspect.formatannotation(annotation).replace("collections.abc.", "")
                raise InputError(f"{name} = {shown(value)} is not valid: it should be {wanted}.") from None
        return function(*given.args, **given.kwargs)

    return call


def _by_key(settings: Settings) -> dict[str, object]:
    """By dotted key. What is no section stays as it is, for the config to name."""
    sections = sections_from(settings)
    tables = {name: keys for name, keys in sections.items() if isinstance(keys, dict)}
    return {name: value for name, value in sections.items() if name not in tables} | dotted(tables)


def _flags(values: Mapping[str, object]) -> list[Flag]:
    return [(key, Exactly(value)) for key, value in values.items()]


def _config_of(where: str | None, settings: Mapping[str, object]) -> Config:
    from skerry.cli.arguments import config_at
    from skerry.data.sources.given import GIVEN_DATA, as_sources, is_in_memory

    in_memory = [key for key in _DATA_KEYS if is_in_memory(settings.get(key))]
    if not in_memory:
        return config_at(where, _flags(settings))
    # Its copy goes in the run folder, which is known only once the rest has been found valid.
    folder = Path(config_at(where, _flags({**settings, **dict.fromkeys(in_memory, "builtin")})).run.dir) / GIVEN_DATA
    return config_at(where, _flags({**settings, **{key: as_sources(settings[key], folder) for key in in_memory}}))


@_checked
def train(
    config: InstanceOf[Config] | Where | Settings,
    overrides: Settings | None = None,
    *,
    trackers: Sequence[Any] = (),
    tune_allocator: bool = False,
) -> int:
    """Train one island, as `skerry train` does, and return that command's exit status.

    `config` may be a dict, or the path of a run file, a run folder or a store. `overrides` act as flags do.
    `trackers` are fed beside those that it names.
    `tune_allocator` gives this process the command's allocator for good, which is faster on a CPU.
    """
    from skerry.cli.train import train
    from skerry.launch.watch import Caller
    from skerry.metrics.following import following
    from skerry.parallel.device import as_a_guest

    for tracker in trackers:
        if isinstance(tracker, type) or not callable(getattr(tracker, "log", None)):
            raise InputError(f"{tracker!r} is no tracker. Pass an object with a method log(step, values).")
    where = None
    settings = _by_key(overrides or {})
    if isinstance(config, Config):
        settings = _by_key(config.model_dump(exclude_unset=True)) | settings
    elif isinstance(config, Mapping):
        settings = _by_key(config) | settings
    else:
        where = os.fspath(config)
    config = _config_of(where, settings)

    caller = Caller()
    first_island = _islands_of(config.run.dir)[0]
    with following(first_island, trackers, config.log.tracker_timeout, caller.asks_to_stop), as_a_guest(tune_allocator):
        return train(where, config, caller)


def _islands_of(run: Where) -> list[Path]:
    from skerry.cli.run_folder import islands_in

    run_dir = Path(run).expanduser()
    return islands_in(run_dir) or [run_dir]


@contextmanager
def _placed(
    model: Where, step: int | None, best: bool, base: Where | None, trust_remote_code: bool
) -> Iterator["ModelLocation"]:
    from skerry.cli.stores import weights_in
    from skerry.inference import ModelLocation
    from skerry.parallel.device import as_a_guest

    with as_a_guest(tune_allocator=False), weights_in(os.fspath(model), step, best, trust_remote_code) as where:
        yield ModelLocation(where, trust_remote_code, os.fspath(base) if base else None)


@_checked
def evaluate(
    model: Where,
    data: Any = None,
    *,
    rewards: str | Sequence[str] | None = None,
    compute: Mapping[str, object] | None = None,
    step: int | None = None,
    best: bool = False,
    base: Where | None = None,
    trust_remote_code: bool = False,
) -> EvalFields:
    """The fields of an `eval` event, as `skerry eval --json` gives them.

    `data` is what `data.val` takes, a `datasets.Dataset`, a list of rows, or a dict of keys of that section.
    Unset, it is the run's validation data. `rewards` are as `objective.rewards`.
    """
    from skerry import inference
    from skerry.data.sources.given import as_sources, is_in_memory

    section = {} if data is None else {"val": data} if is_in_memory(data) or not isinstance(data, Mapping) else {**data}
    with _placed(model, step, best, base, trust_remote_code) as place, tempfile.TemporaryDirectory() as folder:
        if "val" in section:
            section["val"] = as_sources(section["val"], Path(folder))
        sections = {"data": section, "compute": compute or {}, "objective": {"rewards": rewards} if rewards else {}}
        return inference.evaluate(place, _flags(dotted(sections)))


@_checked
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
    step: int | None = None,
    best: bool = False,
    base: Where | None = None,
    trust_remote_code: bool = False,
) -> str:
    """The prompt and what follows it. With `chat`, or for a list of messages, the reply alone."""
    from skerry.inference import Sampling, Speaker, load

    sampling = Sampling(tokens, temperature, top_k, top_p, seed)
    with _placed(model, step, best, base, trust_remote_code) as place:
        speaker = Speaker(load(place, device), sampling)
        if not isinstance(prompt, str):
            return speaker.reply([dict(message) for message in prompt])
        return speaker.reply([{"role": "user", "content": prompt}]) if chat else speaker.continued(prompt)


@_checked
def load_model(
    model: Where,
    *,
    device: str = "cpu",
    step: int | None = None,
    best: bool = False,
    base: Where | None = None,
    trust_remote_code: bool = False,
) -> tuple[Any, Any]:
    """The model and its tokenizer, both of `transformers`, with any adapters merged. A run on ids has no tokenizer."""
    from transformers import AutoTokenizer

    from skerry.inference import load

    with _placed(model, step, best, base, trust_remote_code) as place:
        loaded = load(place, device)
    if loaded.tokenizer is None:
        return loaded.model, None
    with tempfile.TemporaryDirectory() as folder:
        loaded.tokenizer.save(folder)
        return loaded.model, AutoTokenizer.from_pretrained(folder)


@_checked
def export(
    run: Where,
    out: Where,
    *,
    step: int | None = None,
    best: bool = False,
    adapter: bool = False,
    dtype: str | None = None,
    shard_gb: float | None = None,
    public: bool = False,
    base: Where | None = None,
    trust_remote_code: bool = False,
) -> Path | str:
    """Write a run's model, as `skerry export` does, and return its folder or its URL."""
    from skerry.cli.export import export

    out = os.fspath(out)
    export(
        os.fspath(run),
        out,
        step=step,
        best=best,
        adapter=adapter,
        dtype=dtype,
        shard_gb=shard_gb,
        public=public,
        base=os.fspath(base) if base else None,
        trust_remote_code=trust_remote_code,
    )
    return folder_of(out) or out


@_checked
def read_metrics(run: Where, event: str | None = None) -> list[Event]:
    """A run's events, or those of one kind, without the steps that a resume or a rollback has abandoned.

    For a folder of islands, those of the first.
    """
    from skerry.report.history import living

    run_dir = _islands_of(run)[0]
    if not (run_dir / METRICS).is_file():
        raise InputError(f"{run_dir} has no {METRICS}. Name a run folder.")
    return [own for own in living(read_events(run_dir)) if event in (None, own["event"])]
