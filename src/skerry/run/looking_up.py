"""What a job's model and data are. One rank asks the network, since the Hub allows 500 calls in five minutes."""

from typing import Any, NamedTuple, TypedDict

from skerry.checkpoint.format.manifest import Manifest
from skerry.config import Config
from skerry.data.sources.inputs import Inputs
from skerry.data.sources.lookups import Lookups
from skerry.parallel.all_ranks import on_rank_zero
from skerry.parallel.world import World
from skerry.run.preflight import Resolved, resolve


class _Message(TypedDict):
    config: dict[str, Any]
    revision: str | None
    commits: dict[str, str]
    answers: dict[str, list[Any]]


class Found(NamedTuple):
    config: Config
    pinned: Config
    inputs: Inputs


def look_up(config: Config, world: World, saved: Manifest | None) -> Found:
    """As `preflight.resolve`. The other ranks then find the model's files in the cache. Collective."""
    own: Resolved | None = None

    def ask() -> _Message:
        nonlocal own
        own = resolve(config, saved)
        return _Message(
            config=own.config.model_dump(include={"model", "lora"}, exclude_unset=True),
            revision=own.pinned.model.revision,
            commits=own.inputs.lookups.commits,
            answers=own.inputs.lookups.answers,
        )

    told = on_rank_zero(world.host, world.rank, ask)
    if own:
        return Found(own.config, own.pinned, own.inputs)
    config = config.replace(**told["config"])
    pinned = config.replace(model={"revision": told["revision"]})
    return Found(config, pinned, Inputs(pinned, lookups=Lookups(told["commits"], told["answers"])))
