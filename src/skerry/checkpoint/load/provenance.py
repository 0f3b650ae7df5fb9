"""The model that a run began with: recording it, and finding that very one again."""

from dataclasses import replace

from skerry.cache import file_hash
from skerry.checkpoint.format.manifest import BaseRecord, Manifest, Provenance
from skerry.config import Config
from skerry.errors import InputError
from skerry.hashing import digest
from skerry.models import peft
from skerry.models.hub import HUB_ID, ModelSource
from skerry.models.registry import is_preset
from skerry.models.spec import ModelSpec

GENERATION = "generation_config.json"


def weights_hash(source: ModelSource) -> str:
    return digest([file_hash(path) for path in source.weight_files()])


def _record(source: ModelSource, weights: str | None) -> BaseRecord:
    pinned = source.pinned()
    return BaseRecord(pinned.name, pinned.revision, weights, source.config(), source.json(GENERATION))


def with_pinned_revision(config: Config, saved: Manifest | None) -> Config:
    """A run goes on with the commit that it began with, whatever has been pushed since."""
    base = saved.provenance.base if saved else None
    if saved is None or base is None or base.name != config.model.name:
        return config
    if config.model.revision != saved.settings.model.revision:
        return config
    return config.replace(model={"revision": base.revision})


def first_provenance(config: Config, spec: ModelSpec, first_weights: Manifest | None) -> Provenance:
    """Of a new run. `first_weights` is what `checkpoint.init_from` names."""
    inherited = first_weights.provenance if first_weights else Provenance()
    base = inherited.base
    if base is None and not is_preset(config.model.name):
        hashed = weights_hash(spec.weights) if spec.weights and not first_weights else None
        base = _record(ModelSource(config.model.name, config.model.revision), hashed)

    if first_weights and first_weights.model == spec.describe():
        frozen = inherited.frozen
    elif spec.counts.trained == spec.counts.parameters:
        frozen = None
    elif first_weights:
        frozen = digest(first_weights.files)
    elif spec.weights and base:
        frozen = base.weights
    else:
        frozen = f"drawn from seed {config.run.seed}"
    init_from = digest(first_weights.files) if first_weights else None
    adapter = file_hash(peft.weights_of(ModelSource(config.lora.adapter))) if config.lora.adapter else None
    return replace(inherited, base=base, frozen=frozen, init_from=init_from, adapter=adapter)


def resumed_provenance(config: Config, before: Provenance) -> Provenance:
    """The base may have moved, but where it holds the frozen weights it must be the same."""
    if is_preset(config.model.name):
        return before
    source = ModelSource(config.model.name, config.model.revision)
    base = before.base
    if base and before.leaves_frozen_to_base and weights_hash(source) != base.weights:
        raise InputError(
            f"the weights of {source.name} are not those that this run began with, and its checkpoints hold only "
            f"what is trained. Set model.name to a copy of {base.name} as it was, or choose another run.dir."
        )
    return replace(before, base=_record(source, base.weights if base else None))


def base_of(saved: Manifest) -> BaseRecord | None:
    """Where none is recorded, whatever the run's `model.name` leads to now."""
    model = saved.settings.model
    if saved.provenance.base or is_preset(model.name):
        return saved.provenance.base
    try:
        return _record(ModelSource(model.name, model.revision), None)
    except InputError:
        return None


def find_base(record: BaseRecord, given: str | None) -> ModelSource:
    """`given` says where it is now. Raises InputError unless it is the very model."""
    source = ModelSource(given) if given else ModelSource(record.name, record.revision)
    if not source.folder and not HUB_ID.fullmatch(source.name):
        raise InputError(f"there is no folder {source.name}.")
    is_pinned = not given and source.folder is None
    if record.weights and not is_pinned and weights_hash(source) != record.weights:
        raise InputError(f"{source.name} has other weights than the run began with.")
    if not record.weights and source.config() != record.config:
        raise InputError(f"{source.name} has another config.json than the run began with.")
    return source
