"""The model that a run began with: recording it, and finding that very one again."""

from skerry.cache import file_hash
from skerry.checkpoint.format.manifest import BaseRecord, Manifest, Provenance
from skerry.config import Config
from skerry.errors import InputError
from skerry.hashing import digest
from skerry.models.hub import HUB_ID, Source
from skerry.models.registry import is_preset
from skerry.models.spec import ModelSpec

GENERATION = "generation_config.json"


def weights_hash(source: Source) -> str:
    return digest([file_hash(path) for path in source.weight_files()])


def _record(source: Source, weights: str | None) -> BaseRecord:
    pinned = source.pinned()
    return BaseRecord(
        name=pinned.name,
        revision=pinned.revision,
        weights=weights,
        config=source.config(),
        generation=source.json(GENERATION),
    )


def leaves_frozen_to_base(provenance: Provenance) -> bool:
    return "base" in provenance and provenance.get("frozen", "") == provenance["base"]["weights"]


def with_pinned_revision(config: Config, saved: Manifest | None) -> Config:
    """A run goes on with the commit that it began with, whatever has been pushed since."""
    base = saved.get("provenance", {}).get("base") if saved else None
    if saved is None or base is None or base["name"] != config.model.name:
        return config
    if config.model.revision != saved["config"]["model"].get("revision"):
        return config
    return config.replace(model={"revision": base["revision"]})


def first_provenance(config: Config, spec: ModelSpec, first_weights: Manifest | None) -> Provenance:
    """Of a new run. `first_weights` is what `checkpoint.init_from` names."""
    provenance = first_weights.get("provenance", {}).copy() if first_weights else Provenance()
    if not is_preset(config.model.name) and "base" not in provenance:
        hashed = weights_hash(spec.weights) if spec.weights and not first_weights else None
        provenance["base"] = _record(Source(config.model.name, config.model.revision), hashed)
    if first_weights and first_weights["model"] == spec.describe():
        return provenance
    provenance.pop("frozen", None)
    if spec.trained_parameters == spec.parameters:
        return provenance
    if first_weights:
        provenance["frozen"] = digest(first_weights["files"])
    elif spec.weights:
        provenance["frozen"] = str(provenance["base"]["weights"])
    else:
        provenance["frozen"] = f"drawn from seed {config.run.seed}"
    return provenance


def resumed_provenance(config: Config, saved: Manifest) -> Provenance:
    """The base may have moved, but where it holds the frozen weights it must be the same."""
    provenance = saved.get("provenance", {}).copy()
    if is_preset(config.model.name):
        return provenance
    source = Source(config.model.name, config.model.revision)
    before = provenance.get("base")
    if before and leaves_frozen_to_base(provenance) and weights_hash(source) != before["weights"]:
        raise InputError(
            f"the weights of {source.name} are not those that this run began with, and its checkpoints hold only "
            f"what is trained. Set model.name to a copy of {before['name']} as it was, or choose another run.dir."
        )
    provenance["base"] = _record(source, before["weights"] if before else None)
    return provenance


def base_of(saved: Manifest) -> BaseRecord | None:
    if "provenance" in saved:
        return saved["provenance"].get("base")
    # Before format 3 there is only the name that the run was given.
    model = saved["config"]["model"]
    name = model.get("name", "debug")
    try:
        return None if is_preset(name) else _record(Source(name, model.get("revision")), None)
    except InputError:
        return None


def find_base(record: BaseRecord, given: str | None) -> Source:
    """`given` says where it is now. Raises InputError unless it is the very model."""
    source = Source(given) if given else Source(record["name"], record["revision"])
    if not source.folder and not HUB_ID.fullmatch(source.name):
        raise InputError(f"there is no folder {source.name}.")
    is_pinned = not given and source.folder is None
    if record["weights"] and not is_pinned and weights_hash(source) != record["weights"]:
        raise InputError(f"{source.name} has other weights than the run began with.")
    if not record["weights"] and source.config() != record["config"]:
        raise InputError(f"{source.name} has another config.json than the run began with.")
    return source
