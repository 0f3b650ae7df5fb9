"""What is settled before a rank starts: how many there are, and whether the run can work at all."""

import glob

from skerry.config import Config
from skerry.errors import InputError
from skerry.models.spec import ModelSpec
from skerry.parallel.mesh import mesh_of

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
    by_mesh = parallel.replicate * (parallel.shard or 1) * parallel.tp
    return parallel.nproc or (by_mesh if parallel.shard else max(by_mesh, devices))


def _keys_for_islands(config: Config) -> list[str]:
    harmless = ["island"]
    if config.diloco.codec == "int4":  # The config.toml of every run folder of format 1 has it.
        harmless.append("codec")
    return [key for key in config.diloco.changed() if key not in harmless]


def check(config: Config, ranks: int, read_data: bool) -> ModelSpec:
    """Raises all the InputErrors that can be known before a rank starts. With `read_data` it tokenises too."""
    from skerry.data.corpus import Corpus
    from skerry.data.sources import Inputs
    from skerry.metrics.trackers import require_trackers
    from skerry.models.registry import model_spec

    if config.log.eval_every and config.data.val is None and not config.log.prompts:
        raise InputError("log.eval_every has nothing to validate on. Set data.val, or remove it.")
    require_trackers(config)
    inputs = Inputs(config)
    spec = model_spec(config, inputs.vocab_size)
    mesh_of(config, ranks)
    if config.diloco.has_islands:
        from skerry.diloco.connect import check_islands

        check_islands(config, spec)
    elif changed := _keys_for_islands(config):
        raise InputError(
            f"diloco.{changed[0]} does nothing on one plain island. "
            "Set diloco.store or diloco.coordinator, use `skerry local N`, or remove it."
        )
    if read_data and not any(source.streamed for source in inputs.train):
        Corpus(config, inputs, spec.vocab_size, {}).close()
    return spec
