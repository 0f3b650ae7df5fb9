"""What is settled before a rank starts: how many there are, and whether the run can work at all."""

import glob
from contextlib import closing
from pathlib import Path

from skerry.checkpoint.format.manifest import Manifest
from skerry.config import Config
from skerry.config.diloco import USUAL_ROUND
from skerry.errors import InputError
from skerry.models.spec import ModelSpec
from skerry.objectives.rewards import Scorer, rewards_of
from skerry.parallel.mesh import check_rows, fewest_ranks, mesh_of

_GPU_FILES = ("/dev/nvidia*", "/dev/kfd", "/dev/dri/render*", "/dev/dxg")


def gpus(config: Config) -> tuple[str, list[int]]:
    """The kind of device, and the indices of those to use. Imports torch only where there may be some."""
    device = config.compute.device
    if device == "cpu" or (device == "auto" and not any(map(glob.glob, _GPU_FILES))):
        return "cpu", []
    from skerry.parallel.device import available

    return available(device)


def ranks_here(config: Config, devices: int) -> int:
    parallel = config.parallel
    by_mesh = fewest_ranks(config)
    return parallel.nproc or (by_mesh if parallel.shard else max(by_mesh, devices))


def _keys_for_islands(config: Config) -> list[str]:
    harmless = ["island"]
    if config.diloco.codec == "int4":  # The config.toml of every run folder of format 1 has it.
        harmless.append("codec")
    if config.diloco.inner_steps == USUAL_ROUND:  # And those of formats 1 to 3 have this.
        harmless.append("inner_steps")
    changed = [f"diloco.{key}" for key in config.diloco.changed() if key not in harmless]
    return [*changed, "data.share"] if config.data.share else changed


def check_settings(config: Config, ranks: int) -> None:
    """Raises the InputErrors that need neither the model nor the data."""
    from skerry.metrics.trackers import require_trackers

    require_trackers(config)
    mesh_of(config, ranks)
    if not config.diloco.has_islands and (changed := _keys_for_islands(config)):
        raise InputError(
            f"{changed[0]} does nothing on one plain island. "
            "Set diloco.store or diloco.coordinator, use `skerry local N`, or remove it."
        )


def check_validation(config: Config, has_val: bool) -> None:
    """Refuses settings that would have nothing to look at."""
    fix = "Set data.val or data.val_fraction, or remove it."
    if config.log.eval_every and not has_val and not config.log.prompts:
        raise InputError(f"log.eval_every has nothing to validate on. {fix}")
    by_best = {"run.patience": config.run.patience, "checkpoint.keep_best": config.checkpoint.keep_best}
    by_best["objective.rewards"] = bool(config.objective.rewards) and config.objective.name != "grpo"
    for key, is_set in by_best.items():
        if is_set and not has_val:
            raise InputError(f"{key} has no validation to go by. {fix}")
    if config.run.patience and config.log.eval_every == 0:
        raise InputError("run.patience counts validations, and log.eval_every = 0 leaves none. Remove one of them.")


def check_model_settings(config: Config, spec: ModelSpec) -> None:
    """Raises the InputErrors that need the model, but not the data."""
    data = config.data
    may_hold_out = data.val_fraction is None and spec.is_fine_tuned(config)
    check_validation(config, has_val=bool(data.val or data.val_fraction or may_hold_out))
    if config.diloco.has_islands:
        from skerry.diloco.checks import check_islands

        check_islands(config, spec)


def likely_start(config: Config) -> Manifest | None:
    """The run folder's newest checkpoint. The ranks choose with more care."""
    from skerry.checkpoint.history.catalogue import survey
    from skerry.checkpoint.history.folder import HOME, Folder

    found = survey(Folder(Path(config.run.dir) / HOME))
    living = found.living(found.lineage)
    return living[max(living)] if living and config.checkpoint.resume != "never" else None


def check(config: Config, ranks: int, read_data: bool) -> ModelSpec:
    """Raises all the InputErrors that can be known before a rank starts. With `read_data` it tokenises too."""
    from skerry.data.sampling.corpus import Corpus
    from skerry.data.sampling.sizing import sizing_of
    from skerry.run.lookup import look_up

    check_settings(config, ranks)
    if config.objective.rewards:
        with closing(Scorer(rewards_of(config.objective), config.objective.reward_timeout)) as scorer:
            scorer.load()
    saved = likely_start(config)
    config, _, inputs, spec = look_up(config, saved)
    check_model_settings(config, spec)
    if read_data and not any(source.streamed for source in inputs.train):
        mesh = mesh_of(config, ranks)
        sizing = sizing_of(config, spec, saved.config if saved else None, mesh.data_size)
        with closing(Corpus(config, inputs, spec.vocab_size, {}, sizing=sizing)) as corpus:
            check_rows(corpus.config, mesh)
    return spec
